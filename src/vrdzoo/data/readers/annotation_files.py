"""Base class of the readers of other tools' formats: file discovery, validation and error reporting."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.reader import SPLIT_NAMES, DataSettings, Fraction, Reader
from vrdzoo.data.readers.merging import is_same_image, merge_scenes
from vrdzoo.data.readers.seeded_split import compute_test_mask
from vrdzoo.data.scene_file import validate_scenes
from vrdzoo.errors import InputError, NonNegativeInt, format_truncated_list
from vrdzoo.files import glob_ignoring_case, matches_schema
from vrdzoo.structures.background import is_background_name
from vrdzoo.structures.scene import Scene
from vrdzoo.structures.validation import find_coordinate_errors

log = logging.getLogger(__name__)

Record = tuple[str, Scene]  # the location in the file, such as "image 7", and the scene read from it
_SPLIT_BY_ALIAS = {alias: split for split, aliases in SPLIT_NAMES.items() for alias in aliases}
_SPLIT_BY_ALIAS["trainval"] = "train"


class FileSettings(DataSettings, kw_only=True, frozen=True):
    upright: bool | None = None  # boxes refer to the images after EXIF rotation; null: infer from the sizes
    published: bool | None = None  # a benchmark's official files, whose errors are accepted; null: detect


class UnsplitSettings(FileSettings, kw_only=True, frozen=True):
    test_fraction: Fraction = 0.2  # fraction of the images used for testing if the files define no split
    split_seed: NonNegativeInt = 0  # seed that selects those test images


class AnnotationFiles(Reader):
    """Reads one annotation file per split, or a single file that is then split.

    A file's split is inferred from its name or its directory's name. `root` is a directory or one file.
    A subclass sets `patterns` and implements `read_records`.
    """

    Settings: ClassVar[type[DataSettings]] = UnsplitSettings
    patterns: ClassVar[tuple[str, ...]]  # lowercase glob patterns; the first that matches any file is used
    schema: ClassVar[object] = None  # msgspec type of the top level, to tell this format from other JSON
    upright_hint = "add data.upright={}"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.upright = self.settings.upright
        self.declared_predicates: list[str] = []  # `read_records` appends the files' predicate lists
        # Error messages, by split and then by scene name.
        self._out_of_bounds_errors: dict[str | None, dict[str, list[str]]] = {}
        # Counts of omitted annotations, by description and then by location.
        self._omitted_counts: dict[str, Counter[str]] = defaultdict(Counter)

    def read_records(self, path: Path, split: str | None) -> Iterator[Record]:
        """Yield one record per image of the file. `split` is None if the file's name gives no split."""
        raise NotImplementedError

    def split_scenes(self, scenes: PackedScenes) -> dict[str, PackedScenes]:
        """Divide the scenes of a file whose name gives no split into "train" and "test"."""
        self.has_seeded_test_split = True
        is_test = compute_test_mask(scenes, self.settings.test_fraction, self.settings.split_seed)
        return {"train": scenes.select(~is_test), "test": scenes.select(is_test)}

    @cached_property
    def root(self) -> Path:
        return self.configured_root.parent if self.configured_root.is_file() else self.configured_root

    def find_candidate_files(self, pattern: str) -> list[Path]:
        """Return the files that match `pattern`, except unrelated JSON files such as a tool's summary."""
        paths = glob_ignoring_case(self.root, pattern)
        if len(paths) < 2 or self.schema is None or not pattern.endswith("*.json"):
            return paths
        annotation_paths = [
            path for path in paths if path.stem.lower() in _SPLIT_BY_ALIAS or self.is_annotation_file(path)
        ]
        if not annotation_paths:
            return paths
        if skipped_names := [path.name for path in paths if path not in annotation_paths]:
            log.warning(
                "Skipping %s, which is not in the format of data=%s.",
                format_truncated_list(skipped_names),
                self.name,
            )
        return annotation_paths

    def is_annotation_file(self, path: Path) -> bool:
        return matches_schema(path, self.schema)

    def infer_split(self, path: Path) -> str | None:
        """Return the one split that the file's name contains, or else the one its directory is named for."""
        words = re.findall("[a-z]+", path.stem.lower())
        splits = {_SPLIT_BY_ALIAS[word] for word in words if word in _SPLIT_BY_ALIAS}
        if len(splits) == 1:
            return splits.pop()
        return _SPLIT_BY_ALIAS.get(path.parent.name.lower())

    def find_split_files(self) -> dict[str | None, Path]:
        """Return each split's annotation file. The key is None for a single file that has no split."""
        paths_by_split = defaultdict(list)
        for path in self._find_annotation_files():
            paths_by_split[self.infer_split(path)].append(path)
        # Next to files that are named for their split, a file without a split is unrelated.
        if len(paths_by_split) > 1 and None in paths_by_split:
            skipped_names = [path.name for path in paths_by_split.pop(None)]
            log.warning("Skipping %s, whose name contains no split.", format_truncated_list(skipped_names))
        for split, paths in paths_by_split.items():
            if len(paths) > 1:
                scope = f"the {split} split" if split else "one dataset"
                file_list = format_truncated_list([path.relative_to(self.root) for path in paths])
                raise InputError(
                    f"{self.root} has several files for {scope}: {file_list}. "
                    f"Select one with data.root=FILE, or remove the others. Expected:\n{self.layout}"
                )
        return {split: paths_by_split[split][0] for split in (*SPLIT_NAMES, None) if split in paths_by_split}

    def _find_annotation_files(self) -> list[Path]:
        if self.configured_root.is_file():
            return [self.configured_root]
        for pattern in self.patterns:
            if paths := self.find_candidate_files(pattern):
                return paths
        raise self.build_missing_file_error(self.patterns[0])

    def read(self) -> dict[str, PackedScenes]:
        file_scenes = {split: self._read_file(path, split) for split, path in self.find_split_files().items()}
        self.declared_predicates = [name for name in self.declared_predicates if not is_background_name(name)]
        self._published: bool = self.settings.published
        if self.settings.published is None:
            self._published = self.is_benchmark(file_scenes.values())
        self.exact_sizes = not (self._published or self.nominal_sizes)

        splits: dict[str, PackedScenes] = {}
        for split, scenes in file_scenes.items():
            if self._out_of_bounds_errors[split] and not self._published:
                scenes = self._drop_out_of_bounds_scenes(scenes, self._out_of_bounds_errors[split])
            if split:
                splits[split] = scenes
            else:
                splits |= self.split_scenes(scenes)
        self._report_omitted_counts()
        return {split: scenes for split, scenes in splits.items() if len(scenes)}

    def _read_file(self, path: Path, split: str | None) -> PackedScenes:
        """Return the file's valid scenes, with the entries of an image that is listed twice merged."""
        first_headers: dict[str, Scene] = {}  # each image's first entry, without its annotations
        repeated_entries: dict[str, list[Scene]] = defaultdict(list)
        self._out_of_bounds_errors[split] = {}

        def iterate_first_entries() -> Iterator[Record]:
            for location, scene in self.read_records(path, split):
                header = Scene(
                    image=scene.image, width=scene.width, height=scene.height, objects=[], relations=[]
                )
                first_header = first_headers.setdefault(scene.name, header)
                if first_header is not header and scene.image and is_same_image(first_header, header):
                    repeated_entries[scene.name] += self._validate_records(path, split, [(location, scene)])
                else:
                    yield location, scene

        scenes = PackedScenes.from_scenes(self._validate_records(path, split, iterate_first_entries()))
        if not repeated_entries:
            return scenes
        log.warning(
            "%s lists these images more than once, so their entries are merged: %s",
            path,
            format_truncated_list(list(repeated_entries)),
        )
        merged_scenes = (
            reduce(merge_scenes, repeated_entries.get(scene.name, []), scene) for scene in scenes
        )
        return PackedScenes.from_scenes(merged_scenes)

    def _validate_records(self, path: Path, split: str | None, records: Iterable[Record]) -> Iterator[Scene]:
        """Yield the valid scenes, without their relations of the background class.

        Out-of-bounds boxes are recorded but not yet reported: a benchmark's official files may have them.
        """
        for scene in validate_scenes(path, records, self.on_error, None):
            relations = [
                relation for relation in scene.relations if not is_background_name(relation.predicate)
            ]
            background_count = len(scene.relations) - len(relations)
            self.count_omitted("relation(s) of the background class", f"image {scene.name}", background_count)
            scene.relations = relations
            if scene.objects and (errors := list(find_coordinate_errors(scene))):
                messages = [f"{path}, image {scene.name}: {error}." for error in errors]
                self._out_of_bounds_errors[split][scene.name] = messages
            yield scene

    def _drop_out_of_bounds_scenes(
        self, scenes: PackedScenes, errors_by_scene: dict[str, list[str]]
    ) -> PackedScenes:
        """Report each scene that has a box outside its image, and return the other scenes."""
        is_valid = np.array([scene.name not in errors_by_scene for scene in scenes], bool)
        for example in self.build_examples(scenes.select(~is_valid)):
            is_measured = self.upright is None and example.scene.image in self.measured_images
            hint = ""
            if is_measured and example.scene.width and example.photo.read_header().orientation != 1:
                hint = " Its image has an EXIF rotation: if the boxes fit it upright, add data.upright=true."
            for message in errors_by_scene[example.scene.name]:
                self.on_error(message + hint)
        return scenes.select(is_valid)

    @contextmanager
    def handle_record_errors(self, path: Path, location: str) -> Iterator[str]:
        """Wrap the reading of one image, and prefix its errors with `path` and `location`.

        An invalid value goes to `on_error` and skips the image. A decoding error always raises, because
        it means that the whole file has another format or encoding.
        """
        try:
            yield location
        except msgspec.DecodeError as error:
            hint = self.describe_expected_layout("UTF-8 JSON")
            raise InputError(f"{path}, {location}: {error}. {hint}") from None
        except UnicodeError as error:
            raise InputError(f"{path}, {location}: {error}. Save it as UTF-8.") from None
        except InputError as error:
            self.on_error(f"{path}, {location}: {error}.")

    def count_omitted(self, description: str, location: str, count: int = 1) -> None:
        """Count annotations that no scene includes. `description` is their `left_out` key in summary.json."""
        if count:
            self._omitted_counts[description][location] += count

    def _report_omitted_counts(self) -> None:
        for description, counts_by_location in self._omitted_counts.items():
            total = counts_by_location.total()
            self.left_out[description] = total
            locations = format_truncated_list(list(counts_by_location), 3)
            log.warning("Omitted %s %s (%s).", f"{total:,}", description, locations)

    def list_predicates(self) -> list[str]:
        _ = self.official  # reading the files fills `declared_predicates`
        unique_predicates = dict.fromkeys(name for name in self.declared_predicates if name)
        return list(unique_predicates) or super().list_predicates()

    def is_published(self) -> bool:
        _ = self.official  # reading the files sets `_published`
        return self._published

    def is_declared_published(self) -> bool:
        return bool(self.settings.published)
