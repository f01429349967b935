"""Motifs' inputs, for B images with N objects in total and at most T each."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vrdzoo.backbones.words import WordTable
from vrdzoo.data.transform import Transform
from vrdzoo.nn.frequency_table import encode_class_ids
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.boxes import compute_centers


class SequenceOrder(NamedTuple):
    """Each image's objects from left to right (direction 0), and from right to left (direction 1)."""

    object_indices: Tensor  # [2, B, T] into the N objects; padding comes last, so it affects no object
    positions: Tensor  # [2, N] each object's index into the flattened [B * T]


class LabelTensors(NamedTuple):
    word_vectors: Tensor  # [N, word size]
    class_ids: Tensor  # [N] in the frequency table
    alphabetical_ranks: Tensor  # [N]


class MotifsInputs(NamedTuple):
    word_vectors: Tensor  # [N, word size]
    class_ids: Tensor  # [N]
    unit_boxes: Tensor  # [N, 4]
    image_of: Tensor  # [N]
    order: SequenceOrder


@dataclass
class MotifsTransform(Transform[LabelTensors, MotifsInputs, Tensor]):
    """It sorts with NumPy, so it cannot be traced. Nor can torch export LSTMs of a dynamic length."""

    word_table: WordTable
    class_ids: dict[str, int]

    def encode_labels(self, labels: Sequence[str]) -> LabelTensors:
        _, ranks = np.unique(labels, return_inverse=True)
        class_ids = encode_class_ids(labels, self.class_ids)
        return LabelTensors(self.word_table(labels), class_ids, torch.from_numpy(ranks))

    def build_image_inputs(self, batch: Batch, label_tensors: LabelTensors) -> MotifsInputs:
        word_vectors, class_ids, ranks = label_tensors
        return MotifsInputs(
            word_vectors, class_ids, batch.unit_boxes, batch.image_of, sort_objects(batch, ranks)
        )

    def build_pair_inputs(self, batch: Batch) -> Tensor:
        return batch.pairs


def sort_objects(batch: Batch, label_ranks: Tensor | None = None) -> SequenceOrder:
    """Sort by the boxes' centers. Their corners and then `label_ranks` break ties, not the file's order."""
    keys = [*batch.boxes.T, compute_centers(batch.boxes)[:, 0], batch.image_of]  # the last is the primary key
    if label_ranks is not None:
        keys.insert(0, label_ranks)
    sorted_indices = np.lexsort([key.numpy() for key in keys])
    max_count = max(batch.object_counts)
    object_indices = np.zeros((2, len(batch.object_counts), max_count), np.int64)
    positions = np.zeros((2, len(sorted_indices)), np.int64)
    starts = accumulate(batch.object_counts, initial=0)
    for image_index, (count, start) in enumerate(zip(batch.object_counts, starts, strict=False)):
        left_to_right = sorted_indices[start : start + count]
        for direction, indices in enumerate((left_to_right, left_to_right[::-1])):
            object_indices[direction, image_index, :count] = indices
            positions[direction, indices] = image_index * max_count + np.arange(count)
    return SequenceOrder(torch.from_numpy(object_indices), torch.from_numpy(positions))
