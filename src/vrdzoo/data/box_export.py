"""Writing a dataset's images and boxes in the layouts that detector training tools read."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from vrdzoo.data.reader import Reader
from vrdzoo.files import choose_file_stems, write_json, write_text
from vrdzoo.structures.image import LazyImage, map_to_stored_frame
from vrdzoo.structures.scene import Box

COCO_SPLIT_DIRECTORIES = {"train": "train", "val": "valid", "test": "test"}
COCO_ANNOTATION_FILE = "_annotations.coco.json"
INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other EXIF orientation is its own inverse
MAX_STEM_LENGTH = 200


class AnnotatedImage(NamedTuple):
    path: Path
    image: LazyImage
    stem: str  # unique within its split
    unit_boxes: list[tuple[int, Box]]  # each object's class id from 0, and its box as fractions of the image


def collect_images(reader: Reader, split: str) -> list[AnnotatedImage]:
    """Merge the scenes that share an image file. Boxes are clipped, and those left empty are dropped."""
    class_ids = {label: index for index, label in enumerate(reader.vocabulary.objects)}
    images: dict[Path, LazyImage] = {}
    boxes: dict[Path, list[tuple[int, Box]]] = {}
    for example in reader.build_training_examples() if split == "train" else reader.examples(split):
        path = example.photo.source
        if not (example.scene.objects and isinstance(path, Path)):  # a placeholder has no path
            continue
        images[path] = example.photo
        boxes.setdefault(path, [])
        for item in example.scene.objects:
            x0, y0, x1, y1 = np.divide(item.box, example.scene.size * 2).clip(0, 1).tolist()
            if x0 < x1 and y0 < y1:
                boxes[path].append((class_ids[item.label], (x0, y0, x1, y1)))
    stems = choose_file_stems({str(path): path.stem[-MAX_STEM_LENGTH:] for path in images})
    return [
        AnnotatedImage(path, image, stems[str(path)], list(dict.fromkeys(boxes[path])))
        for path, image in images.items()
    ]


def write_yolo(directory: Path, labels: Sequence[str], splits: Mapping[str, list[AnnotatedImage]]) -> None:
    """Write Ultralytics' layout. Its boxes refer to the image after the EXIF rotation."""
    for split, images in splits.items():
        (directory / "images" / split).mkdir(parents=True)
        for path, image, stem, unit_boxes in images:
            shutil.copyfile(path, directory / "images" / split / f"{stem}{path.suffix}")
            orientation = 1 if image.upright else image.read_header().orientation
            lines = []
            for class_id, box in unit_boxes:
                x0, y0, x1, y1 = map_to_stored_frame(box, INVERSE_ORIENTATIONS.get(orientation, orientation))
                lines.append(
                    f"{class_id} {(x0 + x1) / 2:.6f} {(y0 + y1) / 2:.6f} {x1 - x0:.6f} {y1 - y0:.6f}\n"
                )
            write_text(directory / "labels" / split / f"{stem}.txt", "".join(lines))
    description = {split: f"images/{split}" for split in splits} | {"names": dict(enumerate(labels))}
    write_text(directory / "data.yaml", yaml.safe_dump(description, sort_keys=False, allow_unicode=True))


def write_coco(directory: Path, labels: Sequence[str], splits: Mapping[str, list[AnnotatedImage]]) -> None:
    """Write Roboflow's layout: a directory for each split, with its images and one annotation file."""
    categories = [
        {"id": index, "name": label, "supercategory": "object"} for index, label in enumerate(labels, 1)
    ]
    for split, images in splits.items():
        split_directory = directory / COCO_SPLIT_DIRECTORIES[split]
        split_directory.mkdir(parents=True)
        image_records = []
        annotations: list[dict[str, object]] = []
        for image_id, item in zip(_choose_image_ids(images), images, strict=True):
            file_name = _copy_without_rotation(item, split_directory)
            width, height = item.image.size()
            image_records.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
            for class_id, (x0, y0, x1, y1) in item.unit_boxes:
                bbox = np.multiply([x0, y0, x1 - x0, y1 - y0], [width, height] * 2).round(2).tolist()
                annotation = {"id": len(annotations) + 1, "image_id": image_id, "category_id": class_id + 1}
                annotations.append({**annotation, "bbox": bbox, "area": bbox[2] * bbox[3], "iscrowd": 0})
        content = {"info": {}, "images": image_records, "annotations": annotations, "categories": categories}
        write_json(split_directory / COCO_ANNOTATION_FILE, content, 0)


def _choose_image_ids(images: list[AnnotatedImage]) -> list[int]:
    """Some tools write a numeric file stem as the id in their results, so such a stem is the id here too."""
    numbers = [int(item.stem) for item in images if item.stem.isdecimal()]
    return numbers if len(set(numbers)) == len(images) else list(range(1, len(images) + 1))


def _copy_without_rotation(item: AnnotatedImage, directory: Path) -> str:
    """Readers of COCO disagree on EXIF rotation, so such an image is saved as the boxes see it, as a PNG."""
    if item.image.read_header().orientation == 1:
        return Path(shutil.copyfile(item.path, directory / f"{item.stem}{item.path.suffix}")).name
    item.image.open().save(directory / f"{item.stem}.png", exif=b"")
    return f"{item.stem}.png"
