"""VRD (Lu, Krishna, Bernstein and Fei-Fei, 2016)."""

import logging
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.reader import Reader
from vrdzoo.data.readers.box_formats import convert_yyxx_to_xyxy
from vrdzoo.errors import InputError
from vrdzoo.structures.image import is_image_file
from vrdzoo.structures.scene import Box, Scene, build_scene_from_rows, clean_label
from vrdzoo.structures.validation import fill_size, find_coordinate_errors

log = logging.getLogger(__name__)

PUBLISHED_RELATION_COUNTS = [30_355, 7_638]  # train, test
URL_TEMPLATE = "https://raw.githubusercontent.com/StanfordVL/ReferringRelationships/{commit}/data/VRD/{name}"
_ANNOTATIONS_COMMIT = "d27c9b299c0d2711488ef6ce183da6eefbea96e5"
_NAMES_COMMIT = "1f9eefa5563e1a73d3607a9de254be8884d7cd13"
# File name: (commit, SHA-256). annotations_train.json is last, because nothing is downloaded once it exists.
DOWNLOADS = {
    "objects.json": (_NAMES_COMMIT, "1c57d1730f9991ec8e11ee6dd42e05cb1497ced2126bb93feda91dd4fe627ef3"),
    "predicates.json": (_NAMES_COMMIT, "b16fc9f3ec075d0deb72cbaf251fdb39b9bc200624b8e51122f1c6e1b886287a"),
    "train_image_metadata.json": (
        _ANNOTATIONS_COMMIT,
        "f41ad05096683338f05482046e1a74f001053a3e3bbff83214ef6bb456da5578",
    ),
    "test_image_metadata.json": (
        "7d50fe4b71afd4170005bc16f6fa1d8a68aa7b27",
        "5559948643a3b6b5e81ddcca798075999ccefc2cd8c96fcb8443dd9d17977686",
    ),
    "annotations_test.json": (
        _ANNOTATIONS_COMMIT,
        "f3dc50010f4d3149ccc79a568c89ad46a617c9cb2c7f773d7ac0aed163eaf9c9",
    ),
    "annotations_train.json": (
        _ANNOTATIONS_COMMIT,
        "2e7404157ffc2022fb7230baf2ffd453d5a4dc5875cd5adbc688002a7d401d6c",
    ),
}


class _Object(Struct):
    category: int
    bbox: Box  # y0, y1, x0, x1

    def get_label_and_box(self, labels: dict[int, str]) -> tuple[str, Box]:
        return labels[self.category], convert_yyxx_to_xyxy(self.bbox)


class _Relation(Struct):
    subject: _Object
    predicate: int
    object: _Object


class _ImageSize(Struct):
    width: float
    height: float


class VRD(Reader):
    name = "vrd"
    published_image_counts = range(5000, 5001)
    layout = """\
  annotations_train.json, annotations_test.json, objects.json, predicates.json
      here or in json_dataset/; downloaded into an existing directory that has no annotations
  sg_dataset/sg_train_images/, sg_dataset/sg_test_images/     (or without sg_dataset/)
      your copy of sg_dataset.zip, from https://cs.stanford.edu/people/ranjaykrishna/vrd/"""

    def read(self) -> dict[str, PackedScenes]:
        train_files = ("annotations_train.json", "json_dataset/annotations_train.json")
        if self.root.is_dir() and not any((self.root / name).exists() for name in train_files):
            self._download_annotations()
        splits = {}
        for split in ("train", "test"):
            path = self._locate_json_file(f"annotations_{split}.json")
            splits[split] = self.pack_valid_scenes(self._build_scenes(path, split), path)
        return splits

    def has_benchmark_content(self, splits: Collection[PackedScenes]) -> bool:
        return [scenes.statistics.predicates.total() for scenes in splits] == PUBLISHED_RELATION_COUNTS

    def list_predicates(self) -> list[str]:
        return list(dict.fromkeys(self._predicate_names.values()))

    def _locate_json_file(self, name: str) -> Path:
        return self.locate(name, f"json_dataset/{name}")

    @cached_property
    def _label_names(self) -> dict[int, str]:
        return self._read_names("objects.json")

    @cached_property
    def _predicate_names(self) -> dict[int, str]:
        return self._read_names("predicates.json")

    def _read_names(self, file_name: str) -> dict[int, str]:
        """Return the names by index. A dict, unlike a list, rejects a negative index."""
        names = self.read_json(self._locate_json_file(file_name), list[str])
        return dict(enumerate(map(clean_label, names)))

    def _find_images_by_stem(self, split: str) -> dict[str, str]:
        """Return the paths of the split's image files, relative to the root."""
        return {
            path.stem: path.relative_to(self.root).as_posix()
            for prefix in ("", "sg_dataset/")
            for path in sorted(self.root.glob(f"{prefix}sg_{split}_images/*"))
            if is_image_file(path)
        }

    def _read_sizes_by_stem(self, split: str) -> dict[str, _ImageSize]:
        """Return the image sizes from the optional metadata file."""
        return {
            Path(file_name).stem: size
            for prefix in ("", "json_dataset/")
            for path in self.root.glob(f"{prefix}{split}_image_metadata.json")
            for file_name, size in self.read_json(path, dict[str, _ImageSize]).items()
        }

    def _build_scenes(self, path: Path, split: str) -> Iterator[Scene]:
        labels = self._label_names
        predicates = self._predicate_names
        # Some annotation keys end in .png or .gif although the file is a .jpg, so lookups use the stem.
        image_paths = self._find_images_by_stem(split)
        sizes = self._read_sizes_by_stem(split)
        for file_name, relations in self.read_json(path, dict[str, list[_Relation]]).items():
            rows = []
            try:
                for relation in relations:
                    subject = relation.subject.get_label_and_box(labels)
                    predicate = predicates[relation.predicate]
                    related_object = relation.object.get_label_and_box(labels)
                    rows.append((subject, predicate, related_object, None))
            except KeyError as error:
                self.on_error(
                    f"{path}, image {file_name}: index {error} is not in objects.json or predicates.json. "
                    "Use the lists that came with the annotations."
                )
                continue
            stem = Path(file_name).stem
            image_path = image_paths.get(stem, f"sg_dataset/sg_{split}_images/{file_name}")
            scene = build_scene_from_rows(rows, file_name, image_path)
            if stem in sizes:
                scene.width, scene.height = sizes[stem].width, sizes[stem].height
            # One size in the official metadata contradicts its boxes. Read it from the image file instead.
            if stem in image_paths and any(find_coordinate_errors(scene)):
                scene.width = scene.height = None
            fill_size(scene, self.open_image(self.root / image_path))
            yield scene

    def _download_annotations(self) -> None:
        import pooch

        log.info("Downloading VRD's annotations into %s", self.root)
        for name, (commit, checksum) in DOWNLOADS.items():
            if (self.root / name).exists():
                continue
            url = URL_TEMPLATE.format(commit=commit, name=name)
            try:
                pooch.retrieve(url, f"sha256:{checksum}", name, self.root)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"{self.root} has no {name}, and downloading {url} failed ({type(error).__name__}). "
                    f"Download it manually, or point data.root at this layout:\n{self.layout}"
                ) from error
