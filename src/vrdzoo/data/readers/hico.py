"""HICO-DET (Chao et al., 2018), in hicodet's layout and in PPDM's."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Raw, Struct

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.readers import caveats
from vrdzoo.data.readers.annotation_files import AnnotationFiles, Record, UnsplitSettings
from vrdzoo.data.readers.hico_names import COCO_CLASSES, VERBS
from vrdzoo.data.readers.name_table import NameTable
from vrdzoo.data.readers.scene_factory import SceneFactory
from vrdzoo.errors import InputError
from vrdzoo.structures.scene import Box, Object, Relation, Scene, build_scene_from_rows

NO_INTERACTION = "no interaction"
IMAGE_NAME_PATTERN = re.compile(r"HICO_(train|test)2015_\d+", re.IGNORECASE)


class _Pairs(Struct):
    boxes_h: list[Box]
    boxes_o: list[Box]
    object: list[int]
    verb: list[int]


class _Instances(Struct):
    """hicodet's file. The first three lists have one entry per image."""

    filenames: list[str]
    size: list[tuple[float, float]]
    annotation: list[_Pairs]
    objects: list[str]
    verbs: list[str]


class _Box(Struct, gc=False):
    bbox: Box
    category_id: int


class _Interaction(Struct, gc=False):
    subject_id: int
    object_id: int
    category_id: int


class _Image(Struct):
    """An entry of PPDM's file."""

    file_name: str
    annotations: list[_Box]
    hoi_annotation: list[_Interaction]


class _InstancesKeys(Struct):
    filenames: Raw


class _ImageKeys(Struct, gc=False):
    hoi_annotation: Raw


class HicoSettings(UnsplitSettings, kw_only=True, frozen=True):
    labels: list[str] | None = None  # PPDM's layout: names of custom category ids, starting at id 1
    predicates: list[str] | None = None  # PPDM's layout: names of custom verb ids, starting at id 1


class Hico(AnnotationFiles):
    Settings = HicoSettings
    schema = _InstancesKeys | list[_ImageKeys]
    name = "hico"
    caveat = caveats.HICO
    published_image_counts = range(47_000, 47_777)  # PPDM's files omit some of the 47,776 images
    patterns = ("instances_*.json", "*_hico.json", "annotations/*_hico.json", "*.json")
    layout = """\
  instances_train2015.json, instances_test2015.json     filenames, size, annotation, objects and verbs
      from https://github.com/fredzzhang/hicodet
  or trainval_hico.json, test_hico.json, here or in annotations/     file_name, annotations, hoi_annotation
      from https://github.com/YueLiao/PPDM
  images/train2015/, images/test2015/     here or in hico_20160224_det/"""

    def has_benchmark_content(self, splits: Collection[PackedScenes]) -> bool:
        return all(
            IMAGE_NAME_PATTERN.search(path) for scenes in splits for path in scenes.statistics.image_paths
        )

    def read_records(self, path: Path, split: str | None) -> Iterator[Record]:
        file: _Instances | list[_Image] = self.read_json(path, _Instances | list[_Image])  # type: ignore[arg-type]
        parents = ("images", "hico_20160224_det/images", "../images", ".")
        split_names = [split] if split else ["train", "test"]
        split_directories = [f"{parent}/{name}2015" for parent in parents for name in split_names]
        factory = SceneFactory(self, *split_directories, "images", "")
        if isinstance(file, list):
            records = self._read_ppdm_records(path, split, file, factory)
        else:
            records = self._read_hicodet_records(path, file, factory)
        for location, scene in records:
            interactions = [relation for relation in scene.relations if relation.predicate != NO_INTERACTION]
            self.count_omitted("no_interaction pair(s)", location, len(scene.relations) - len(interactions))
            scene.relations = interactions
            yield location, scene

    def _declare_verbs(self, names: list[str], first_id: int) -> NameTable[int]:
        """Add the verbs to `declared_predicates`, and return them by id."""
        entries = enumerate(_replace_underscores(names), first_id)
        verbs = NameTable(f"the verbs, whose ids start at {first_id}", entries)
        self.declared_predicates += [verb for verb in verbs.values() if verb != NO_INTERACTION]
        return verbs

    def _read_hicodet_records(self, path: Path, file: _Instances, factory: SceneFactory) -> Iterator[Record]:
        if not len(file.filenames) == len(file.size) == len(file.annotation):
            raise InputError(f"{path}: filenames, size and annotation differ in length. Restore the file.")
        labels = NameTable("the objects", enumerate(_replace_underscores(file.objects)))
        verbs = self._declare_verbs(file.verbs, first_id=0)
        entries = zip(file.filenames, file.size, file.annotation, strict=True)
        for index, (file_name, (width, height), pairs) in enumerate(entries):
            with self.handle_record_errors(path, f"image {file_name} (entry {index})") as location:
                if not len(pairs.boxes_h) == len(pairs.verb) == len(pairs.object) == len(pairs.boxes_o):
                    raise InputError(
                        "boxes_h, boxes_o, object and verb differ in length. Each needs one entry per pair"
                    )
                rows = []
                for person_box, verb_id, label_id, object_box in zip(
                    pairs.boxes_h, pairs.verb, pairs.object, pairs.boxes_o, strict=True
                ):
                    verb = verbs[verb_id]
                    person = ("person", _convert_to_zero_based(person_box))
                    labeled_object = (labels[label_id], _convert_to_zero_based(object_box))
                    rows.append((person, verb, labeled_object, None))
                scene = factory.create_scene(file_name, file_name, width=width, height=height)
                graph = build_scene_from_rows(rows, "", "")
                scene.objects = graph.objects
                scene.relations = graph.relations
                yield location, scene

    def _read_ppdm_records(
        self, path: Path, split: str | None, images: list[_Image], factory: SceneFactory
    ) -> Iterator[Record]:
        label_names = self.settings.labels
        verb_names = self.settings.predicates
        has_hico_images = all(IMAGE_NAME_PATTERN.search(image.file_name) for image in images)
        if has_hico_images or self.is_declared_published():
            label_names = label_names or COCO_CLASSES
            verb_names = verb_names or VERBS
        if not (label_names and verb_names):
            raise InputError(
                f"{path} has ids without names, and its images are not HICO-DET's. List the names in id "
                "order, starting at 1, as in data.labels=[person,drill] data.predicates=[hold,climb]; "
                "or, if it uses HICO-DET's ids, add data.published=true."
            )
        # An empty name marks an unused id.
        label_entries = [(label_id, name) for label_id, name in enumerate(label_names, 1) if name]
        labels = NameTable("data.labels, or COCO's ids, which start at 1", label_entries)
        verbs = self._declare_verbs(verb_names, first_id=1)
        for index, image in enumerate(images):
            with self.handle_record_errors(path, f"image {image.file_name} (entry {index})") as location:
                scene = factory.create_scene(image.file_name, image.file_name)
                scene.objects = [
                    Object(labels[annotation.category_id], _convert_to_zero_based(annotation.bbox))
                    for annotation in image.annotations
                ]
                scene.relations = [
                    Relation(interaction.subject_id, verbs[interaction.category_id], interaction.object_id)
                    for interaction in image.hoi_annotation
                ]
                if split == "train":
                    self._drop_dangling_relations(scene, location)
                yield location, scene

    def _drop_dangling_relations(self, scene: Scene, location: str) -> None:
        """Drop relations with an out-of-range object index. PPDM's official training file has a few."""
        object_count = len(scene.objects)
        valid_relations = [
            relation for relation in scene.relations if max(relation.subject, relation.object) < object_count
        ]
        dangling_count = len(scene.relations) - len(valid_relations)
        self.count_omitted("pair(s) that point past their image's boxes", location, dangling_count)
        scene.relations = valid_relations


def _replace_underscores(names: list[str]) -> list[str]:
    """Return the names with spaces, as detectors and word vectors spell them."""
    return [name.replace("_", " ") for name in names]


def _convert_to_zero_based(box: Box) -> Box:
    """Convert a box from 1-based pixel indices that include the last pixel."""
    return box[0] - 1, box[1] - 1, box[2], box[3]
