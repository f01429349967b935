"""COCO JSON with a rel.json, as RelTR (Cong, Yang and Rosenhahn, 2023) and EGTR use."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from vrdzoo.data.readers.annotation_files import FileSettings, Record
from vrdzoo.data.readers.coco_file import CocoFile, CocoFiles
from vrdzoo.data.readers.name_table import NameTable
from vrdzoo.errors import InputError
from vrdzoo.files import glob_ignoring_case
from vrdzoo.structures.scene import Relation

# For each image id, the (subject, object, predicate) indices of its relations.
_RelationsByImage = dict[str, list[tuple[int, int, int]]]


class _RelationFile(Struct):
    rel_categories: list[str]
    train: _RelationsByImage = {}
    val: _RelationsByImage = {}
    test: _RelationsByImage = {}


class RelTR(CocoFiles):
    Settings = FileSettings
    name = "reltr"
    patterns = ("*.json",)
    layout = """\
  train.json, val.json, test.json     any of them: COCO's images, annotations and categories
  rel.json                            rel_categories, and each split's [subject, object, predicate] rows
  images/
      as in https://github.com/yrcong/RelTR; add data.published=true for official benchmark files"""

    def list_image_directories(self, annotation_directory: str) -> list[str]:
        return ["images"]

    def is_annotation_file(self, path: Path) -> bool:
        return path.name.lower() == "rel.json" or super().is_annotation_file(path)

    def find_candidate_files(self, pattern: str) -> list[Path]:
        return [path for path in super().find_candidate_files(pattern) if path.name.lower() != "rel.json"]

    @cached_property
    def _relation_path(self) -> Path:
        paths = glob_ignoring_case(self.root, "rel.json")
        if not paths:
            raise self.build_missing_file_error("rel.json")
        return paths[0]

    @cached_property
    def _relation_file(self) -> _RelationFile:
        return self.read_json(self._relation_path, _RelationFile)

    def read_records(self, path: Path, split: str | None) -> Iterator[Record]:
        relation_file = self._relation_file
        if not split:
            raise InputError(f"{path}: its name contains no split of rel.json. Expected:\n{self.layout}")
        file = self.read_json(path, CocoFile)
        relations_by_image: _RelationsByImage = getattr(relation_file, split)
        predicates = NameTable("rel_categories", enumerate(relation_file.rel_categories))
        self.declared_predicates += predicates.values()

        defined_ids = {str(image.id) for image in file.images}
        for image_id in sorted(relations_by_image.keys() - defined_ids):
            count = len(relations_by_image[image_id])
            self.count_omitted(f"relation(s) of images that {path.name} lacks", f"image {image_id}", count)

        for location, scene, _ in self.read_objects(path, split, file):
            with self.handle_record_errors(self._relation_path, f"{split} image {scene.name}"):
                scene.relations = [
                    Relation(subject_index, predicates[predicate_id], object_index)
                    for subject_index, object_index, predicate_id in relations_by_image.get(scene.name, ())
                ]
                yield location, scene
