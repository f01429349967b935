"""OpenPSG's psg.json (Yang et al., 2022). Only the boxes are read, not the segmentation masks."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Raw, Struct

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.readers import caveats
from vrdzoo.data.readers.annotation_files import AnnotationFiles, FileSettings, Record
from vrdzoo.data.readers.box_formats import convert_xywh_to_xyxy
from vrdzoo.data.readers.coco_file import Id
from vrdzoo.data.readers.name_table import NameTable
from vrdzoo.data.readers.scene_factory import SceneFactory
from vrdzoo.structures.scene import Box, Object, Relation


class _Annotation(Struct, gc=False):
    bbox: Box
    category_id: int
    bbox_mode: Annotated[int, Meta(ge=0, le=1)] = 0  # as in Detectron2: 0 is xyxy, 1 is xywh


class _Image(Struct, gc=False):
    image_id: Id
    file_name: str
    width: float
    height: float
    annotations: list[_Annotation] = []
    relations: list[tuple[int, int, int]] = []  # subject, object and predicate indices


class _File(Struct):
    data: list[_Image]
    thing_classes: list[str]
    stuff_classes: list[str]
    predicate_classes: list[str]
    test_image_ids: list[Id] = []


class _TopLevel(Struct):
    data: Raw
    predicate_classes: Raw


class PSG(AnnotationFiles):
    Settings = FileSettings
    name = "psg"
    usual_protocol = "predcls"
    caveat = caveats.PSG
    published_image_counts = range(48_749, 48_750)
    patterns = ("psg.json", "psg/psg.json", "*psg*.json", "*.json")
    schema = _TopLevel
    layout = """\
  psg.json, here or in psg/     data, thing_classes, stuff_classes, predicate_classes and test_image_ids
  coco/train2017/, coco/val2017/     here, or next to this directory
      from https://github.com/Jingkang50/OpenPSG"""

    def has_benchmark_content(self, splits: Collection[PackedScenes]) -> bool:
        return caveats.infer_caveat(self.declared_predicates) == caveats.PSG

    def infer_split(self, path: Path) -> None:
        """Ignore the file's name: its `test_image_ids` define the split."""

    def split_scenes(self, scenes: PackedScenes) -> dict[str, PackedScenes]:
        is_test = np.array([scene.name in self._test_ids for scene in scenes], bool)
        return {"train": scenes.select(~is_test), "test": scenes.select(is_test)}

    def read_records(self, path: Path, split: str | None) -> Iterator[Record]:
        file = self.read_json(path, _File)
        class_names = file.thing_classes + file.stuff_classes
        labels = NameTable("thing_classes or stuff_classes", enumerate(class_names))
        predicates = NameTable("predicate_classes", enumerate(file.predicate_classes))
        self.declared_predicates += predicates.values()
        self._test_ids = set(map(str, file.test_image_ids))

        image_directories = ["coco", "", "images"]
        if path.parent == self.root:
            image_directories.insert(0, "../coco")
        factory = SceneFactory(self, *image_directories)
        for index, image in enumerate(file.data):
            with self.handle_record_errors(path, f"image {image.image_id} (entry {index})") as location:
                scene = factory.create_scene(
                    image.image_id, image.file_name, width=image.width, height=image.height
                )
                for annotation in image.annotations:
                    box = convert_xywh_to_xyxy(annotation.bbox) if annotation.bbox_mode else annotation.bbox
                    scene.objects.append(Object(labels[annotation.category_id], box))
                # PSG's official evaluation also counts a repeated relation once.
                unique_relations = dict.fromkeys(image.relations)
                duplicate_count = len(image.relations) - len(unique_relations)
                self.count_omitted("exact repeat(s) of a relation", location, duplicate_count)
                scene.relations = [
                    Relation(subject_index, predicates[predicate_id], object_index)
                    for subject_index, object_index, predicate_id in unique_relations
                ]
                yield location, scene
