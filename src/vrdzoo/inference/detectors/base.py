"""The base class of detection sources. It applies the same filters to all of them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import torch

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.structures.background import is_background_name
from vrdzoo.structures.example import Example
from vrdzoo.structures.scene import Box, Object

MAX_DETECTIONS = 100
ZERO_SHOT_EXAMPLE = "google/owlvit-base-patch32"


class DetectionSource(ABC):
    """A detector or a file of detections. Subclasses produce candidates, and `__call__` filters them.

    Args:
        name: The model's name or the file's path, for messages.
        threshold: The minimum confidence of a detection.
    """

    def __init__(self, name: object, threshold: float) -> None:
        self.name = str(name)
        self.threshold = threshold
        self.requested_labels: Sequence[str] = ()  # the `detector_labels` setting; empty means all
        self.head_labels: Collection[str] = ()  # never dropped as background, whatever their names

    @property
    @abstractmethod
    def labels(self) -> list[str]:
        """The labels that this source can output."""

    @abstractmethod
    def find_candidates(self, examples: Sequence[Example], device: torch.device) -> list[list[Object]]:
        """Return each image's objects, unfiltered, with boxes in the coordinates of its scene."""

    def __call__(
        self, examples: Sequence[Example], device: torch.device, on_true_boxes: bool = False
    ) -> list[list[Object]]:
        """Return each image's objects, the most confident first.

        With `on_true_boxes` the source labels the ground-truth boxes, so their number is not limited.
        """
        detections = [self.select_objects(objects) for objects in self.find_candidates(examples, device)]
        if on_true_boxes:
            return detections
        return [limit_detections(objects) for objects in detections]

    def select_objects(self, candidates: list[Object]) -> list[Object]:
        """Apply `threshold` and `detector_labels`, drop the background class, and sort by confidence."""
        labels = {item.label for item in candidates}
        if self.requested_labels:
            labels.intersection_update(self.requested_labels)
        else:
            labels = {label for label in labels if label in self.head_labels or not is_background_name(label)}
        objects = [
            item for item in candidates if item.label in labels and get_confidence(item) >= self.threshold
        ]
        return sorted(objects, key=get_confidence, reverse=True)

    def validate_requested_labels(self) -> None:
        """Raise InputError if `detector_labels` has a label that this source cannot output."""
        known_labels = set(self.labels)
        if unknown_labels := [label for label in self.requested_labels if label not in known_labels]:
            raise InputError(
                f"{self.name} does not know {format_truncated_list(unknown_labels, 20)}. "
                f"Choose detector_labels from {format_truncated_list(sorted(known_labels), 100)}; "
                f"or use a zero-shot detector, such as {ZERO_SHOT_EXAMPLE}."
            )


def get_confidence(item: Object) -> float:
    """Return the object's score, or 1 if it has none."""
    return 1.0 if item.score is None else item.score


def limit_detections(objects: list[Object]) -> list[Object]:
    """Keep each box's best label, and MAX_DETECTIONS boxes. `objects` must be sorted by confidence.

    Detectors such as RT-DETR return one box under several labels, which would then form a pair. Objects of
    equal or no confidence cannot be ranked, and are kept.
    """
    best_by_box: dict[Box, Object] = {}
    distinct_objects = []
    for item in objects:
        best_object = best_by_box.setdefault(item.box, item)
        if item.label == best_object.label or get_confidence(item) == get_confidence(best_object):
            distinct_objects.append(item)
    has_scores = any(item.score is not None for item in distinct_objects)
    return distinct_objects[:MAX_DETECTIONS] if has_scores else distinct_objects
