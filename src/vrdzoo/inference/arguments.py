"""From the images, boxes, labels and scores that a caller gives `head.predict` to examples."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from vrdzoo.errors import InputError
from vrdzoo.structures.example import Example, build_example, is_sequence
from vrdzoo.structures.image import ImageSource


def build_examples(
    images: Sequence[ImageSource | None], boxes: Any, labels: Any, scores: Any, pixels: bool
) -> list[Example]:
    """`boxes`, `labels` and `scores` are None, or have an entry for each image."""
    if boxes is None and (labels is not None or scores is not None):
        raise InputError("Give both boxes and labels, or neither, so that the detector finds the objects.")
    if any(image is None for image in images) and (pixels or boxes is None):
        raise InputError("This model, or its detector, reads pixels. Give it the image.")
    if boxes is None:
        return [build_example(image, [], []) for image in images]
    columns = [[None] * len(images) if entries is None else entries for entries in (boxes, labels, scores)]
    if not all(is_sequence(entries) and len(entries) == len(images) for entries in columns):
        raise InputError(
            f"Give a list of boxes and a list of labels for each of the {len(images)} images, and any scores "
            "likewise."
        )
    return list(map(_build_example, images, *columns))


def _build_example(
    image: ImageSource | None, boxes: Any, labels: Sequence[str | None] | None, scores: ArrayLike | None
) -> Example:
    """`boxes` may be another library's detections. Explicit `labels` and `scores` take precedence."""
    detected_labels = detected_scores = None
    if is_ultralytics_result(boxes):
        detected_labels = [boxes.names[int(class_id)] for class_id in boxes.boxes.cls.tolist()]
        detected_scores = boxes.boxes.conf
        boxes = boxes.boxes.xyxy
    elif hasattr(boxes, "xyxy") and hasattr(boxes, "confidence"):  # supervision.Detections
        class_names = boxes.data.get("class_name")
        detected_labels = None if class_names is None else list(map(str, class_names))
        detected_scores = boxes.confidence
        boxes = boxes.xyxy
    labels = detected_labels if labels is None else labels
    return build_example(image, boxes, labels, detected_scores if scores is None else scores)


def is_ultralytics_result(value: object) -> bool:
    return hasattr(value, "names") and hasattr(getattr(value, "boxes", None), "xyxy")
