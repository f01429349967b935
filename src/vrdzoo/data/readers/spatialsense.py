"""SpatialSense (Yang, Russakovsky and Deng, 2019): binary classification of triplets."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, Literal

from msgspec import Struct

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.reader import DataSettings, Reader
from vrdzoo.data.readers.box_formats import convert_yyxx_to_xyxy
from vrdzoo.structures.predicates import SPATIALSENSE
from vrdzoo.structures.scene import Box, Scene, build_scene_from_rows, clean_label

PUBLISHED_TEST_RELATIONS = 3_622


class _Object(Struct):
    name: str
    bbox: Box  # y0, y1, x0, x1

    def get_label_and_box(self) -> tuple[str, Box]:
        return clean_label(self.name), convert_yyxx_to_xyxy(self.bbox)


class _Relation(Struct):
    subject: _Object
    predicate: str
    object: _Object
    label: bool


class _Image(Struct):
    url: str
    width: float
    height: float
    split: Literal["train", "valid", "test"]
    annotations: list[_Relation]


class SpatialSenseSettings(DataSettings, kw_only=True, frozen=True):
    train_on_valid: bool = False  # also train on the valid split, as the papers do; keeps the last epoch


class SpatialSense(Reader):
    Settings = SpatialSenseSettings
    name = "spatialsense"
    published_image_counts = range(10_000, 11_570)  # some of its 11,569 images have no annotation
    layout = """\
  annotations.json
  images/flickr/, images/nyu/
      all from https://doi.org/10.5281/zenodo.8104370"""

    def read(self) -> dict[str, PackedScenes]:
        path = self.locate("annotations.json")
        valid_destination = "train" if self.settings.train_on_valid else "val"
        images_by_split: dict[str, list[_Image]] = {"train": [], "val": [], "test": []}
        for image in self.read_json(path, list[_Image]):
            split = valid_destination if image.split == "valid" else image.split
            images_by_split[split].append(image)
        return {
            split: self.pack_valid_scenes(_build_scenes(images), path)
            for split, images in images_by_split.items()
        }

    def has_benchmark_content(self, splits: Collection[PackedScenes]) -> bool:
        return any(scenes.statistics.predicates.total() == PUBLISHED_TEST_RELATIONS for scenes in splits)

    def describe_training_split(self) -> dict[str, Any]:
        return super().describe_training_split() | {"train_on_valid": self.settings.train_on_valid}

    def list_predicates(self) -> list[str]:
        return list(dict.fromkeys([*SPATIALSENSE, *super().list_predicates()]))


def _build_scenes(images: list[_Image]) -> Iterator[Scene]:
    """Yield one scene per URL, merging the entries of an image that is listed more than once."""
    entries_by_url = defaultdict(list)
    for image in images:
        entries_by_url[image.url].append(image)
    for url, entries in entries_by_url.items():
        rows = []
        for entry in entries:
            for relation in entry.annotations:
                subject = relation.subject.get_label_and_box()
                related_object = relation.object.get_label_and_box()
                rows.append((subject, clean_label(relation.predicate), related_object, relation.label))
        image_directory = "flickr" if url.startswith("http") else "nyu"
        file_name = url.rpartition("/")[2]
        scene = build_scene_from_rows(rows, url, f"images/{image_directory}/{file_name}")
        scene.width, scene.height = entries[0].width, entries[0].height
        yield scene
