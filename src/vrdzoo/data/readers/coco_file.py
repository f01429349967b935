"""COCO's detection format, which the `coco` and `reltr` formats extend with relations."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from msgspec import Raw, Struct

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.readers import caveats
from vrdzoo.data.readers.annotation_files import AnnotationFiles
from vrdzoo.data.readers.box_formats import convert_xywh_to_xyxy, enclose_rotated_box
from vrdzoo.data.readers.name_table import NameTable
from vrdzoo.data.readers.scene_factory import SceneFactory
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.structures.scene import Box, Object, Scene

Id = int | str  # compared as strings, because tools mix the two types
BACKGROUND = "__background__"


class Category(Struct):
    id: Id
    name: str


class Image(Struct, gc=False):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class ImageReference(Struct, gc=False):
    image_id: Id


class _Attributes(Struct, gc=False):
    rotation: float | None = None  # written by CVAT: degrees clockwise about the box's center


class CocoBox(ImageReference, gc=False):
    category_id: Id
    bbox: Box  # x, y, width, height
    attributes: _Attributes | list[object] | str | int | None = None

    def get_corners(self) -> Box:
        """Return the box as (x0, y0, x1, y1). A rotated box becomes its enclosing axis-aligned box."""
        box = convert_xywh_to_xyxy(self.bbox)
        if not (isinstance(self.attributes, _Attributes) and self.attributes.rotation):
            return box
        center = complex(box[0] + box[2], box[1] + box[3]) / 2
        return enclose_rotated_box(box, self.attributes.rotation, center)


class Annotation(CocoBox, gc=False):
    id: Id | None = None


class CocoFile(Struct):
    images: list[Image]
    annotations: list[Annotation]
    categories: list[Category]


class _TopLevel(Struct):
    images: Raw
    annotations: Raw
    categories: Raw


def group_by_image[Entry: ImageReference](entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    entries_by_image = defaultdict(list)
    for entry in entries:
        entries_by_image[str(entry.image_id)].append(entry)
    return entries_by_image


def build_name_table(
    path: Path, field_name: str, categories: Iterable[Category], keep_background: bool = False
) -> NameTable[str]:
    """Return the category names sorted by id, which is not always their order in the file.

    `path` and `field_name` identify the list in error messages.
    """
    names: dict[str, str] = {}
    for category in categories:
        first_name = names.setdefault(str(category.id), category.name)
        if first_name != category.name:
            raise InputError(
                f"{path}: {field_name} has the id {category.id} twice. Give each name a unique id."
            )
    # Sorting by length first puts decimal ids in numeric order.
    sorted_ids = sorted(names, key=lambda class_id: (len(class_id), class_id))
    if not keep_background:
        sorted_ids = [class_id for class_id in sorted_ids if names[class_id] != BACKGROUND]
    return NameTable(field_name, [(class_id, names[class_id]) for class_id in sorted_ids])


class CocoFiles(AnnotationFiles):
    """Base class of the readers whose images and boxes are in COCO's detection format."""

    usual_protocol = "predcls"
    schema: ClassVar[object] = _TopLevel

    def read(self) -> dict[str, PackedScenes]:
        self._label_tables: list[NameTable[str]] = []  # one per file
        splits = super().read()
        merged_labels: dict[str, str] = {}
        for table in self._label_tables:
            merged_labels.update(table)
        # If the files disagree on a category id, the id is ambiguous and `categories` stays empty.
        if all(table.items() <= merged_labels.items() for table in self._label_tables):
            self.categories = merged_labels
        self.caveat = caveats.infer_caveat(self.declared_predicates)
        return splits

    def read_objects(
        self, path: Path, split: str | None, file: CocoFile
    ) -> Iterator[tuple[str, Scene, list[Annotation]]]:
        """Yield each image's location, its scene without relations, and its annotations in file order."""
        labels = build_name_table(path, "categories", file.categories)
        self._label_tables.append(labels)
        annotations_by_image = group_by_image(file.annotations)
        self.validate_image_ids(path, "annotations", annotations_by_image, file)

        annotation_directory = path.parent.relative_to(self.root).as_posix()
        format_directories = self.list_image_directories(annotation_directory)
        split_directories = [split, f"images/{split}", f"{split}2017"] if split else []
        factory = SceneFactory(self, *format_directories, *split_directories, "images", "")
        for index, image in enumerate(file.images):
            with self.handle_record_errors(path, f"image {image.id} (entry {index})") as location:
                file_name = image.file_name.replace("\\", "/")
                scene = factory.create_scene(image.id, file_name, width=image.width, height=image.height)
                annotations = annotations_by_image.get(scene.name, [])
                scene.objects = [
                    Object(labels[str(annotation.category_id)], annotation.get_corners())
                    for annotation in annotations
                ]
                yield location, scene, annotations

    def list_image_directories(self, annotation_directory: str) -> list[str]:
        """Return the format's default image directories for a file in `annotation_directory`."""
        raise NotImplementedError

    def validate_image_ids(
        self, path: Path, field_name: str, image_ids: Collection[str], file: CocoFile
    ) -> None:
        """Report the `image_ids` that the list `field_name` refers to but "images" does not define."""
        defined_ids = {str(image.id) for image in file.images}
        if unknown_ids := sorted(set(image_ids) - defined_ids):
            self.on_error(
                f"{path}: {field_name} has the image id(s) {format_truncated_list(unknown_ids)}, "
                'which are not in "images". Add those images, or remove their entries.'
            )
