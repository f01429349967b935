"""A scene with its image, and the pairs of its objects that a head must score."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike

from vrdzoo.errors import InputError
from vrdzoo.structures.image import ImageSource, LazyImage
from vrdzoo.structures.scene import Object, Scene, clean_label
from vrdzoo.structures.validation import find_coordinate_errors, find_structure_errors


# These are Structs because Lightning would search dataclasses for tensors to move.
class Example(Struct):
    scene: Scene
    photo: LazyImage
    seed: tuple[int, ...] | None = None  # of its flip and its pair sampling, in whichever process they run


class PairQuery(Struct):
    example: Example
    pairs: np.ndarray  # [P, 2] subject and object, as indices into the scene's objects
    predicate_ids: np.ndarray | None = None  # [P] the predicate to classify, for true/false data


def is_sequence(value: object) -> bool:
    """Return whether `value` is a list, a tuple, or an array or tensor with at least one axis."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def build_example(
    image: ImageSource | None,
    boxes: ArrayLike,
    labels: Sequence[str | None] | None,
    scores: ArrayLike | None = None,
) -> Example:
    """Validate and wrap a caller's image, boxes [N, 4], labels and scores. A label may be None."""
    corners = _parse_boxes(boxes)
    labels = [None] * len(corners) if labels is None else labels
    if not (is_sequence(labels) and all(isinstance(label, str | None) for label in labels)):
        raise InputError(
            f'Give the labels as a list of strings, such as ["person"]; got {str(labels)[:200]}.'
        )
    if (len(labels) or corners.size) and corners.shape != (len(labels), 4):
        raise InputError(
            f"Give one box of four numbers for each of the {len(labels)} labels; got {corners.shape}."
        )
    objects = [
        Object(clean_label(label or ""), tuple(box), score)
        for label, box, score in zip(
            labels, corners.reshape(-1, 4).tolist(), _parse_scores(scores, len(labels)), strict=True
        )
    ]
    scene = Scene(id="image", objects=objects, relations=[])
    lazy_image = LazyImage("" if image is None else image)
    if image is not None:
        scene.width, scene.height = lazy_image.size()
        if isinstance(lazy_image.source, Path):
            scene.id = scene.image = str(lazy_image.source)
    for error in (*find_structure_errors(scene, None in labels), *find_coordinate_errors(scene)):
        raise InputError(f"{scene.name}: {error}.")
    return Example(scene, lazy_image)


def _parse_boxes(boxes: ArrayLike) -> np.ndarray:
    try:
        # `tolist` also reads tensors that are on a GPU or require a gradient.
        rows = [box.tolist() if hasattr(box, "tolist") else box for box in boxes]  # type: ignore[union-attr]
        return np.array(rows, float)
    except (TypeError, ValueError):
        raise InputError(f"Give each box as four numbers, x0, y0, x1, y1; got {str(boxes)[:200]}.") from None


def _parse_scores(scores: ArrayLike | None, box_count: int) -> Sequence[float | None]:
    if scores is None:
        return [None] * box_count
    with suppress(TypeError, ValueError):
        values = [float(x) for x in (scores.tolist() if hasattr(scores, "tolist") else scores)]  # type: ignore[union-attr, arg-type]
        if len(values) == box_count and all(0 <= value <= 1 for value in values):
            return values
    raise InputError(f"Give a score from 0 to 1 for each of the {box_count} boxes; got {str(scores)[:200]}.")


def replace_objects(example: Example, objects: list[Object]) -> Example:
    return Example(replace(example.scene, objects=objects), example.photo)


def strip_annotations(example: Example) -> Example:
    """Keep only the image and the boxes, which are the inputs of protocol sgcls."""
    objects = [Object("", item.box) for item in example.scene.objects]
    return Example(replace(example.scene, objects=objects, relations=[], caption=None), example.photo)


def list_all_pairs(object_count: int) -> np.ndarray:
    """Return every ordered pair of distinct objects, [N * (N - 1), 2]."""
    return np.argwhere(~np.eye(object_count, dtype=bool))
