"""A custom dataset stored as scene files (JSON Lines)."""

from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from vrdzoo.data.description import Description, read_description
from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.reader import SPLIT_NAMES, DataSettings, Reader
from vrdzoo.data.scene_file import read_scenes
from vrdzoo.errors import InputError


class JsonlSettings(DataSettings, kw_only=True, frozen=True):
    flip_safe: bool | None = False  # only "left" and "right" change under a flip; also in dataset.json


class Jsonl(Reader):
    Settings: ClassVar[type[DataSettings]] = JsonlSettings
    name = "jsonl"
    upright = True
    upright_hint = 'write "upright": {} in dataset.json'
    layout = """\
  train.jsonl, test.jsonl     scene files, plain or .gz (see docs/data.md)
  val.jsonl or valid.jsonl    optional; otherwise held out from train.jsonl
  dataset.json                optional; `vrdzoo convert` writes one
  the images, at the paths given in the scenes"""

    @cached_property
    def description(self) -> Description:
        return read_description(self.root)

    def read(self) -> dict[str, PackedScenes]:
        paths_by_split = find_split_files(self.root)
        if not paths_by_split:
            raise self.build_missing_file_error("train.jsonl")
        description = self.description
        self.usual_protocol = description.protocol
        self.caveat = description.caveat
        self.categories = description.categories
        self.upright = description.upright
        self.exact_sizes = description.exact_sizes
        self.nominal_sizes = description.nominal_sizes
        read_file = partial(
            read_scenes,
            skip_box_checks=description.stray_boxes,
            on_error=self.on_error,
            open_image=self.open_image,
        )
        return {split: PackedScenes.from_scenes(read_file(path)) for split, path in paths_by_split.items()}

    def list_predicates(self) -> list[str]:
        return list(dict.fromkeys([*self.description.predicates, *super().list_predicates()]))

    def is_flip_safe(self, predicates: Iterable[str]) -> bool:
        return self.description.flip_safe or super().is_flip_safe(predicates)

    def is_declared_published(self) -> bool:
        return self.description.published


def find_split_files(directory: Path) -> dict[str, Path]:
    """Return the scene file of each split in `directory`. A plain file takes precedence over its .gz."""
    paths_by_name = {path.name.lower(): path for path in directory.glob("*")}
    paths_by_split = {}
    for split, aliases in SPLIT_NAMES.items():
        paths = []
        for alias in aliases:
            if path := paths_by_name.get(f"{alias}.jsonl") or paths_by_name.get(f"{alias}.jsonl.gz"):
                paths.append(path)
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1].name} both name the {split} split. Keep one.")
        if paths:
            paths_by_split[split] = paths[0]
    return paths_by_split
