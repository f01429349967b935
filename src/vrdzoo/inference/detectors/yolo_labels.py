"""A directory of YOLO label files, as stored detections."""

import logging
from pathlib import Path

import msgspec
import yaml
from msgspec.structs import replace

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.files import glob_ignoring_case
from vrdzoo.inference.detectors.stored import (
    ImageKeys,
    Images,
    StoredDetections,
    build_scenes,
    get_stem,
    scale_object,
)
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import map_to_stored_frame
from vrdzoo.structures.scene import Object, Scene, clean_label

log = logging.getLogger(__name__)

CLASSES_FILE_NAME = "classes.txt"
CLASS_NAMES_PATTERNS = ("*.yaml", "*.yml", CLASSES_FILE_NAME)
MAX_NAMES_BYTES = 10**6  # YAML is slow to parse
LINE_HINT = "Write class, centre x, centre y, width and height, as fractions, and optionally a confidence."


class YoloLabels(StoredDetections):
    """One text file per image. The boxes are stored as fractions, and scaled once the image size is known."""

    matching_hint = "name each file after its image"

    def __init__(self, directory: Path, threshold: float) -> None:
        text_paths = glob_ignoring_case(directory, "*.txt")
        label_paths = [path for path in text_paths if path.name.lower() != CLASSES_FILE_NAME]
        if not label_paths:
            raise InputError(
                f"{directory} directly contains no label files. Pass the directory of one split."
            )
        names_path, self.class_names = find_class_names(directory)
        log.info("The detector's classes are those of %s.", names_path)
        objects_by_key = (
            (path.stem, _read_label_file(path, names_path, self.class_names)) for path in label_paths
        )
        super().__init__(directory, threshold, build_scenes(directory, objects_by_key))

    @property
    def labels(self) -> list[str]:
        return list(self.class_names.values())

    def find_keys(self, images: Images) -> ImageKeys:
        """Match by the stem of the image's file name. If no stem matches, match by the scene's id."""
        stems = {name: get_stem(image or name) for name, image in images.items()}
        if self.index_by_key.keys() & stems.values():
            return stems
        return {name: name for name in images}

    def convert_objects(self, stored_scene: Scene, example: Example) -> list[Object]:
        """Scale the boxes to pixels, and undo the EXIF rotation if the dataset's boxes ignore it.

        YOLO boxes always refer to the upright image.
        """
        scene = example.scene
        image = example.photo
        if not (scene.width and scene.height):
            raise InputError(f"Image {scene.name} has no size, which {self.path} needs. Add its image file.")
        orientation = 1  # the EXIF value for no rotation
        if not image.upright and isinstance(image.source, Path) and image.source.is_file():
            orientation = image.read_header().orientation
        objects = [
            replace(item, box=map_to_stored_frame(item.box, orientation)) for item in stored_scene.objects
        ]
        return [scale_object(item, scene.width, scene.height) for item in objects]


def is_yolo_directory(path: Path) -> bool:
    """Return whether the directory or a subdirectory has text files, and it is not a model directory."""
    if not path.is_dir() or (path / "config.json").exists():  # a model can have text files too
        return False
    return bool(glob_ignoring_case(path, "*.txt") or glob_ignoring_case(path, "*/*.txt"))


def find_class_names(directory: Path) -> tuple[Path, dict[int, str]]:
    """Return the nearest file that defines class names, and its names by class id.

    The search includes two parent directories, because a dataset's YAML file is two levels above labels/val.
    """
    directory = directory.absolute()
    for search_directory in (directory, *directory.parents[:2]):
        names_by_path = {}
        for pattern in CLASS_NAMES_PATTERNS:
            for path in glob_ignoring_case(search_directory, pattern):
                if class_names := _read_class_names(path):
                    names_by_path[path] = class_names
        if not names_by_path:
            continue
        names_path, class_names = next(iter(names_by_path.items()))
        if any(other_names != class_names for other_names in names_by_path.values()):
            file_names = format_truncated_list([path.name for path in names_by_path])
            raise InputError(
                f"{file_names} in {search_directory} define different classes. "
                f"Copy the correct one into {directory}."
            )
        return names_path, class_names
    raise InputError(
        f"No file defines the class names of {directory}. Put the detector's YAML file with `names` there, "
        f"or a {CLASSES_FILE_NAME} with a name on each line."
    )


def _read_class_names(path: Path) -> dict[int, str]:
    """Return the names by class id from classes.txt or a YAML file. It is empty if the file has none."""
    if path.stat().st_size > MAX_NAMES_BYTES:
        raise InputError(
            f"{path}: over the limit of {MAX_NAMES_BYTES:,} bytes for class names. Move it elsewhere."
        )
    text = _read_text(path)
    try:
        if path.name.lower() == CLASSES_FILE_NAME:
            names = text.strip().splitlines()
        else:
            content = yaml.load(text, yaml.BaseLoader)  # reads every scalar as a string, also "no" and "007"
            names = content.get("names", []) if isinstance(content, dict) else []
        names_by_id = dict(enumerate(names)) if isinstance(names, list) else names
        class_names = msgspec.convert(names_by_id, dict[int, str], strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{path}: {error}. Write `names` as a list, or as 0: person and so on.") from None
    if not all(name.strip() for name in class_names.values()):
        raise InputError(
            f"{path} has a blank class name, which may shift the later class ids. Remove it, or fill it in."
        )
    return {class_id: clean_label(name) for class_id, name in class_names.items()}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path}: {error}. Save it as UTF-8.") from None


def _read_label_file(path: Path, names_path: Path, class_names: dict[int, str]) -> list[Object]:
    """Return the file's objects without duplicates. A second run of the detector appends the same lines."""
    objects_by_values = {}
    for line_number, line in enumerate(_read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            values = tuple(map(float, line.split()))
            objects_by_values[values] = _parse_object(values, names_path, class_names)
        except InputError as error:
            raise InputError(f"{path}, line {line_number}: {error}") from None
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}: {error}. {LINE_HINT}") from None
    return list(objects_by_values.values())


def _parse_object(values: tuple[float, ...], names_path: Path, class_names: dict[int, str]) -> Object:
    """Convert the numbers of one line to an object whose box is x0, y0, x1, y1 as fractions of the image."""
    if len(values) not in (5, 6):
        raise InputError(
            f"{len(values)} numbers; masks, poses, oriented boxes and tracks are not supported. {LINE_HINT}"
        )
    class_id, center_x, center_y, width, height = values[:5]
    score = values[5] if len(values) == 6 else None
    if class_id not in class_names:
        raise InputError(
            f"the class {class_id:g} is not in {names_path}. Number the classes from 0, as that file does."
        )
    if not all(0 <= value <= 1.1 for value in (center_x, center_y, width, height)):
        raise InputError(f"the box is not in fractions of the image's size. {LINE_HINT}")
    if score is not None and not 0 <= score <= 1:
        raise InputError(f"{score:g} is not a confidence from 0 to 1, and may be a track id. {LINE_HINT}")
    box = (center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2)
    return Object(class_names[int(class_id)], box, score)
