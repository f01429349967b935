"""GQA's scene graphs (Hudson and Manning, 2019)."""

from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.readers.annotation_files import AnnotationFiles, Record
from vrdzoo.data.readers.box_formats import convert_xywh_to_xyxy
from vrdzoo.data.readers.coco_file import Id
from vrdzoo.data.readers.scene_factory import SceneFactory
from vrdzoo.errors import InputError
from vrdzoo.structures.scene import Object, Relation, build_index


class _Relation(Struct, gc=False):
    name: str
    object: Id


class _Object(Struct, gc=False):
    name: str
    x: float
    y: float
    w: float
    h: float
    relations: list[_Relation] | dict[str, _Relation] = []  # a dict in the download page's example


class _Image(Struct, gc=False):
    width: float
    height: float
    objects: dict[str, _Object]


class _ImageKeys(Struct, gc=False):
    objects: Raw


PUBLISHED_IMAGE_COUNTS = [74_942, 10_696]  # train, val
_IMAGE_DECODER = msgspec.json.Decoder(_Image, strict=False)


class GQA(AnnotationFiles):
    name = "gqa"
    usual_protocol = "predcls"
    published_image_counts = range(85_638, 85_639)
    patterns = ("*scenegraphs*.json", "scenegraphs/*.json", "*.json")
    schema = dict[str, _ImageKeys]
    layout = """\
  train_sceneGraphs.json, val_sceneGraphs.json     either of them; or one file, which gets a seeded split
      by image id: width, height, and objects with their relations
  images/
      from https://cs.stanford.edu/people/dorarad/gqa/download.html"""

    def has_benchmark_content(self, splits: Collection[PackedScenes]) -> bool:
        return list(map(len, splits)) == PUBLISHED_IMAGE_COUNTS

    def read_records(self, path: Path, split: str | None) -> Iterator[Record]:
        factory = SceneFactory(self, "images", "../images", "")
        # Decode one image at a time, because the training file has millions of relations.
        for image_id, raw_image in self.read_json(path, dict[str, Raw]).items():
            with self.handle_record_errors(path, f"image {image_id}") as location:
                image = _IMAGE_DECODER.decode(raw_image)
                scene = factory.create_scene(
                    image_id, f"{image_id}.jpg", width=image.width, height=image.height
                )
                scene.objects = [
                    Object(entry.name, convert_xywh_to_xyxy((entry.x, entry.y, entry.w, entry.h)))
                    for entry in image.objects.values()
                ]
                scene.relations = _build_relations(image.objects)
                yield location, scene


def _build_relations(objects_by_id: dict[str, _Object]) -> list[Relation]:
    """Collect the relations of one image, which the file stores under their subjects."""
    index_by_id = build_index(list(objects_by_id))
    relations = []
    try:
        for subject_index, subject in enumerate(objects_by_id.values()):
            entries = subject.relations.values() if isinstance(subject.relations, dict) else subject.relations
            for entry in entries:
                relations.append(Relation(subject_index, entry.name, index_by_id[str(entry.object)]))
    except KeyError as error:
        raise InputError(
            f"a relation refers to object {error}, which is not in this image. Correct the id"
        ) from None
    return relations
