"""Precomputed detections: the base class of all file formats, and the scene file format."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from msgspec.structs import replace

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.scene_file import raise_input_error, read_scenes, validate_scenes
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.inference.detectors.base import DetectionSource, get_confidence
from vrdzoo.structures.example import Example
from vrdzoo.structures.scene import Object, Scene
from vrdzoo.structures.validation import MAX_OBJECTS

Images = Mapping[str, str | None]  # from a scene's name to the path of its image
ImageKeys = dict[str, str]  # from a scene's name to the key of its detections in the file
MAX_ASPECT_RATIO_ERROR = 0.02  # between two sizes of one image


class StoredDetections(DetectionSource):
    """Detections read from a file. An image that is absent from the file has no objects.

    Args:
        path: The file or directory.
        threshold: The minimum confidence of a detection.
        scenes: The detections, one scene per image. A scene's name is the key by which the file refers to its
            image. Subclasses match these keys to the dataset's images.
    """

    matching_hint: str  # the fix to suggest if the file has none of the dataset's images

    def __init__(self, path: Path, threshold: float, scenes: Iterable[Scene]) -> None:
        super().__init__(path, threshold)
        self.path = path
        self.scenes = PackedScenes.from_scenes(scenes)
        self.index_by_key = {scene.name: index for index, scene in enumerate(self.scenes)}
        # From a dataset scene's name and image path to its key, or to None if it has no detections.
        self.key_by_image: dict[tuple[str, str | None], str | None] = {}
        # The possible mappings from the file's class ids to labels. The first is the one in use.
        self.class_mappings: list[dict[str, str]] = []

    @property
    def labels(self) -> list[str]:
        return list(self.scenes.statistics.objects)

    def match_images(self, images: Images, categories: Mapping[str, str]) -> list[str]:
        """Find each scene's detections. Return the names of the scenes that have none.

        `categories` are the dataset's labels by COCO category id.
        """
        keys = {name: key for name, key in self.find_keys(images).items() if key in self.index_by_key}
        for key, image_count in Counter(keys.values()).most_common(1):
            if image_count > 1:
                names = format_truncated_list([name for name in keys if keys[name] == key])
                raise InputError(
                    f"{key!r} in {self.path} could be any of {names}. Give each image a unique name."
                )
        self.key_by_image |= {(name, image): keys.get(name) for name, image in images.items()}
        return [name for name in images if name not in keys]

    def find_keys(self, images: Images) -> ImageKeys:
        """Return the key under which the file would store each scene's detections."""
        raise NotImplementedError

    def convert_objects(self, stored_scene: Scene, example: Example) -> list[Object]:
        """Return the stored objects with their labels, and boxes in the example's coordinates."""
        raise NotImplementedError

    def find_candidates(self, examples: Sequence[Example], device: torch.device) -> list[list[Object]]:
        candidates: list[list[Object]] = []
        for example in examples:
            key = self.key_by_image[example.scene.name, example.scene.image]
            if key is None:
                candidates.append([])
            else:
                stored_scene = self.scenes[self.index_by_key[key]]
                candidates.append(self.convert_objects(stored_scene, example))
        return candidates


class SceneFileDetections(StoredDetections):
    """Detections in a scene file, keyed by the dataset's image ids."""

    matching_hint = "give its scenes the data's ids"

    def __init__(self, path: Path, threshold: float) -> None:
        super().__init__(path, threshold, read_scenes(path, skip_box_checks=True))

    def find_keys(self, images: Images) -> ImageKeys:
        """Match by id. Raise InputError if the file assigns an id to another of the dataset's images."""
        stems = {name: get_stem(image) for name, image in images.items() if image}
        known_stems = set(stems.values())
        for scene in self.scenes:
            stem = get_stem(scene.image or "")
            if stem in known_stems and stems.get(scene.name, stem) != stem:
                raise InputError(
                    f"{self.path} gives the id {scene.name!r} to {scene.image}, but the data gives it to "
                    f"{images[scene.name]}. Give its scenes the data's ids."
                )
        return {name: name for name in images}

    def convert_objects(self, stored_scene: Scene, example: Example) -> list[Object]:
        """Rescale the boxes if the stored scene declares another size, as it does for a resized image."""
        scene = example.scene
        if not (stored_scene.width and stored_scene.height and scene.width and scene.height):
            return stored_scene.objects
        x_scale = scene.width / stored_scene.width
        y_scale = scene.height / stored_scene.height
        if not math.isclose(x_scale, y_scale, rel_tol=MAX_ASPECT_RATIO_ERROR):
            raise InputError(
                f"{self.path}: image {scene.name} is {stored_scene.width:g} x {stored_scene.height:g} pixels "
                f"there, but {scene.width:g} x {scene.height:g} in the data. "
                "Store the detections in the data's coordinates."
            )
        return [scale_object(item, x_scale, y_scale) for item in stored_scene.objects]


def scale_object(item: Object, x_scale: float, y_scale: float) -> Object:
    """Return the object with its box coordinates multiplied by the scales."""
    x0, y0, x1, y1 = item.box
    return replace(item, box=(x0 * x_scale, y0 * y_scale, x1 * x_scale, y1 * y_scale))


def build_scenes(path: Path, objects_by_key: Iterable[tuple[str, list[Object]]]) -> Iterator[Scene]:
    """Build one scene per key, and validate it as a line of a scene file. `path` is for error messages."""

    def build_scene(key: str, objects: list[Object]) -> Scene:
        # A file that was written without a threshold can exceed the limit. Keep its most confident objects.
        if len(objects) > MAX_OBJECTS and objects[0].score is not None:
            objects = sorted(objects, key=get_confidence, reverse=True)[:MAX_OBJECTS]
        return Scene(id=key, objects=objects, relations=[])

    records = ((f"image {key}", build_scene(key, objects)) for key, objects in objects_by_key)
    return validate_scenes(path, records, raise_input_error, None)


def get_stem(file_name: str) -> str:
    """Return the file name without directory and extension. Backslashes also separate directories."""
    return Path(file_name.replace("\\", "/")).stem
