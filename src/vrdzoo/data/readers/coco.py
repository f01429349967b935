"""COCO JSON with `rel_annotations`, as SGG-Benchmark (Neau et al.) writes it."""

from collections.abc import Iterator
from pathlib import Path

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.readers.annotation_files import Record
from vrdzoo.data.readers.coco_file import (
    Annotation,
    Category,
    CocoFile,
    CocoFiles,
    Id,
    ImageReference,
    build_name_table,
    group_by_image,
)
from vrdzoo.errors import InputError
from vrdzoo.structures.background import is_background_name
from vrdzoo.structures.scene import Relation, clean_label


class _Relation(ImageReference, gc=False):
    subject_id: Id
    object_id: Id
    predicate_id: Id


class _File(CocoFile):
    rel_annotations: list[_Relation] | None = None
    rel_categories: list[Category | str] | None = None


class Coco(CocoFiles):
    name = "coco"
    patterns = ("*/*annotations.coco.json", "*.coco.json", "annotations/*.json", "*.json")
    layout = """\
  train/, val/, test/     any of them, each with _annotations.coco.json and its images;
      or train.json, val.json, test.json; or one file, which gets a seeded split
  a file has images, annotations, categories, rel_annotations and rel_categories
      as in https://github.com/Maelic/SGG-Benchmark; add data.published=true for official benchmark files"""

    def list_image_directories(self, annotation_directory: str) -> list[str]:
        if annotation_directory == ".":
            return []
        return [annotation_directory, Path(annotation_directory, "images").as_posix()]

    def read(self) -> dict[str, PackedScenes]:
        splits = super().read()
        if not self.declared_predicates:
            raise InputError(
                f"{self.configured_root} has COCO boxes, but no rel_categories. "
                f"If it has a rel.json, use data=reltr. Expected for data=coco:\n{self.layout}"
            )
        return splits

    def read_records(self, path: Path, split: str | None) -> Iterator[Record]:
        file = self.read_json(path, _File)
        relations_by_image = group_by_image(file.rel_annotations or ())
        predicates = build_name_table(
            path, "rel_categories", _assign_predicate_ids(file), keep_background=True
        )
        self.declared_predicates += predicates.values()
        self.validate_image_ids(path, "rel_annotations", relations_by_image, file)
        for location, scene, annotations in self.read_objects(path, split, file):
            with self.handle_record_errors(path, location):
                if relations := relations_by_image.get(scene.name):
                    object_indices = _ObjectIndices(annotations)
                    scene.relations = [
                        Relation(
                            object_indices[str(relation.subject_id)],
                            predicates[str(relation.predicate_id)],
                            object_indices[str(relation.object_id)],
                        )
                        for relation in relations
                    ]
                yield location, scene


def _assign_predicate_ids(file: _File) -> list[Category]:
    """Return `rel_categories` with an id for each entry that is only a name.

    The ids start at 1, as in SGG-Benchmark, unless the file shows that they start at 0.
    """
    entries = file.rel_categories
    if not entries:
        return []
    used_ids = {str(relation.predicate_id) for relation in file.rel_annotations or ()}
    starts_with_background = isinstance(entries[0], str) and is_background_name(clean_label(entries[0]))
    is_zero_based = (starts_with_background or "0" in used_ids) and str(len(entries)) not in used_ids
    first_id = 0 if is_zero_based else 1
    return [
        Category(predicate_id, entry) if isinstance(entry, str) else entry
        for predicate_id, entry in enumerate(entries, first_id)
    ]


class _ObjectIndices(dict[str, int]):
    """Maps annotation ids to object indices within one image, because other images may reuse the ids."""

    def __init__(self, annotations: list[Annotation]) -> None:
        super().__init__((str(annotation.id), index) for index, annotation in enumerate(annotations))
        if len(self) < len(annotations):
            raise InputError("two of its annotations have the same id, or no id. Give each a unique id")

    def __missing__(self, annotation_id: str) -> int:
        raise InputError(
            f"a relation refers to annotation id {annotation_id}, which is not in this image. Correct the id"
        )
