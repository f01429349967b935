"""Validation of scenes and name lists. Each error message says how to fix the error."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from vrdzoo.errors import InputError
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.scene import Scene, clean_label

MAX_OBJECTS = 1000
MAX_LABEL_LENGTH = 100
MAX_COORDINATE = 1e7
MAX_NAME_COUNT = 100_000
MAX_REQUESTED_PREDICATES = 2000


def find_structure_errors(scene: Scene, unlabelled: bool = False) -> Iterator[str]:
    """Yield a message for each error that makes the scene invalid for any use.

    With `unlabelled`, objects may have an empty label, which the head's object classifier then predicts.
    """
    object_count = len(scene.objects)
    if object_count > MAX_OBJECTS:
        yield f"{object_count:,} objects, over the limit of {MAX_OBJECTS:,}. Split the image into tiles"
    for dimension in (scene.width, scene.height):
        if dimension is not None and not 0 < dimension < MAX_COORDINATE:
            yield f"a width or height of {dimension:g}. Give the size in pixels, or leave it out"
    for index, obj in enumerate(scene.objects):
        x0, y0, x1, y1 = obj.box
        if not all(abs(value) < MAX_COORDINATE for value in obj.box):
            yield f"object {index} has the box {list(obj.box)}. Give finite pixel coordinates"
        if x1 < x0 or y1 < y0:
            yield (
                f"object {index} has the reversed box {list(obj.box)} as x0, y0, x1, y1. "
                "Give it a width and a height that are not negative"
            )
        if len(obj.label) > MAX_LABEL_LENGTH or not (obj.label or unlabelled):
            yield f"object {index} needs a label of 1 to {MAX_LABEL_LENGTH} characters"
        if obj.score is not None and not 0 <= obj.score < math.inf:
            yield f"object {index} has the score {obj.score}. Give a probability"
    for index, relation in enumerate(scene.relations):
        if not (0 <= relation.subject < object_count and 0 <= relation.object < object_count):
            yield (
                f"relation {index} joins objects {relation.subject} and {relation.object}, "
                f"but there are {object_count}. Count objects from 0"
            )
        if not 0 < len(relation.predicate) <= MAX_LABEL_LENGTH:
            yield f"relation {index} needs a predicate of 1 to {MAX_LABEL_LENGTH} characters"


def find_coordinate_errors(scene: Scene) -> Iterator[str]:
    """Yield a message for each sign that the boxes are not in the image's pixel coordinates.

    A box may extend past the edge of the image, but may not lie entirely outside it.
    """
    width, height = scene.size
    max_coordinate = max((value for obj in scene.objects for value in obj.box), default=0)
    if 0 < max_coordinate <= 1 and scene.width != 1:
        yield "every box lies between 0 and 1. Multiply the boxes by the width and height in pixels"
    for index, obj in enumerate(scene.objects):
        x0, y0, x1, y1 = obj.box
        if x0 > width or y0 > height or x1 < 0 or y1 < 0:
            yield (
                f"object {index} has the box {list(obj.box)}, outside the {width:g} x {height:g} image. "
                "Correct the box or the size"
            )


def find_image_error(
    scene: Scene,
    image: LazyImage,
    check_size: bool = True,
    upright_hint: str = "convert them to the other frame",
) -> str | None:
    """Return an error message if the scene's image is missing, unreadable or of another size, else None.

    Args:
        scene: The scene that declares the image path and size.
        image: The scene's image.
        check_size: Compare the declared size with the size of the image.
        upright_hint: How to select the other EXIF frame. "{}" in it is replaced by "true" or "false".
    """
    if scene.image is None:
        return f'Scene {scene.name!r} has no "image". Add the path of its image file.'
    try:
        metadata = image.read_metadata()
    except InputError as error:
        return str(error)
    width, height = metadata.size(image.upright)
    if not check_size or has_matching_size(scene, (width, height)):
        return None

    frame_names = {True: "after its EXIF rotation", False: "as stored"}
    other_upright = not image.upright
    if has_matching_size(scene, metadata.size(other_upright)):
        frame_hint = upright_hint.format(str(other_upright).lower())
        hint = (
            f"That is its size {frame_names[other_upright]}: if all the boxes fit that frame, {frame_hint}."
        )
    else:
        hint = "Give the size and the boxes in the frame of the image file."
    declared_width, declared_height = scene.size
    return (
        f"{image.source} is {width} x {height} pixels {frame_names[not other_upright]}, "
        f"but its scene declares {declared_width:g} x {declared_height:g}. {hint}"
    )


def has_matching_size(scene: Scene, size: tuple[int, int]) -> bool:
    """Return whether the scene's size, where it has one, is within a pixel of `size`."""
    return all(
        abs((declared or actual) - actual) <= 1
        for declared, actual in zip((scene.width, scene.height), size, strict=True)
    )


def fill_size(scene: Scene, image: LazyImage) -> None:
    """Set the scene's missing width or height from the image header.

    An unreadable image is ignored here. The code that needs its pixels reports it.
    """
    if scene.image is not None and not (scene.width and scene.height):
        with suppress(InputError):
            width, height = image.size()
            scene.width = scene.width or width
            scene.height = scene.height or height


def parse_name_list(raw_names: Sequence[str], setting: str, max_count: int = MAX_NAME_COUNT) -> list[str]:
    """Normalize the labels or predicates of a setting with `clean_label`, and remove duplicates.

    Raises:
        InputError: There are no names or more than `max_count`, or one is not a string of a valid length.
    """
    entries = raw_names if isinstance(raw_names, list | tuple) else [raw_names]
    # An entry that is not a string becomes "", which fails the length check.
    normalized_names = [clean_label(entry) if isinstance(entry, str) else "" for entry in entries]
    names = list(dict.fromkeys(normalized_names))
    has_valid_lengths = all(0 < len(name) <= MAX_LABEL_LENGTH for name in names)
    if not (0 < len(names) <= max_count and has_valid_lengths):
        raise InputError(
            f"{setting} is a list of 1 to {max_count:,} strings of 1 to {MAX_LABEL_LENGTH} characters, "
            f'such as [one,"two words","747"]; got {str(raw_names)[:200]}.'
        )
    return names
