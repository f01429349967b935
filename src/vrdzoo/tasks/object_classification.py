"""Object classification: predict each box's label. It runs beside a head's relation task."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from vrdzoo.structures.batch import move_to_device
from vrdzoo.structures.scene import Object, build_index

UNKNOWN_CLASS_ID = -1


class ObjectClassification:
    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self.class_ids = build_index(list(labels))

    def compute_loss(self, logits: Tensor, labels: list[str]) -> Tensor:
        """Return the cross-entropy of logits [..., N, classes], averaged over any leading axes."""
        targets = torch.tensor([self.class_ids.get(label, UNKNOWN_CLASS_ID) for label in labels])
        if (targets == UNKNOWN_CLASS_ID).all():  # their mean would be NaN
            return 0 * logits.sum()
        targets = move_to_device(targets, logits.device).expand(logits.shape[:-1])
        return F.cross_entropy(
            logits.flatten(0, -2).float(), targets.flatten(), ignore_index=UNKNOWN_CLASS_ID
        )

    def fill_labels(self, objects: list[Object], logits: Tensor) -> list[Object]:
        """Give each unlabeled object its most probable label, and multiply its score by that probability."""
        probabilities, class_ids = logits.float().softmax(1).max(1)
        labeled_objects = []
        for item, probability, class_id in zip(
            objects, probabilities.tolist(), class_ids.tolist(), strict=True
        ):
            confidence = 1 if item.score is None else item.score
            predicted = Object(self.labels[class_id], item.box, probability * confidence)
            labeled_objects.append(item if item.label else predicted)
        return labeled_objects
