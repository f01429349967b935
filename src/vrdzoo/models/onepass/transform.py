"""onepass's inputs, for B images with N objects and E ordered pairs of distinct objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vrdzoo.backbones.words import WordTable
from vrdzoo.data.transform import Transform
from vrdzoo.structures.batch import Batch


class OnePassInputs(NamedTuple):
    word_vectors: Tensor  # [N, word size]
    unit_boxes: Tensor  # [N, 4]
    image_of: Tensor  # [N]
    image_statistics: Tensor  # [B, 2] aspect ratio and number of objects
    edges: Tensor  # [E, 2] every pair within an image, whether or not it is scored


@dataclass
class OnePassTransform(Transform[Tensor, OnePassInputs, Tensor]):
    word_table: WordTable

    def encode_labels(self, labels: Sequence[str]) -> Tensor:
        return self.word_table(labels)

    def build_image_inputs(self, batch: Batch, label_tensors: Tensor) -> OnePassInputs:
        object_counts = torch.tensor(batch.object_counts)
        aspect_ratios = batch.image_sizes[:, 0] / batch.image_sizes[:, 1]
        image_statistics = torch.stack([aspect_ratios, object_counts.float()], 1)
        edges = list_edges(batch.image_of, object_counts, max(batch.object_counts))
        return OnePassInputs(label_tensors, batch.unit_boxes, batch.image_of, image_statistics, edges)

    def build_pair_inputs(self, batch: Batch) -> Tensor:
        return batch.pairs


def list_edges(image_of: Tensor, object_counts: Tensor, max_object_count: int) -> Tensor:
    """Return [E, 2], every ordered pair of distinct objects that share an image."""
    image_starts = (object_counts.cumsum(0) - object_counts)[image_of]  # [N] the first object of its image
    offsets = torch.arange(max_object_count)
    subject_offsets = torch.arange(image_of.shape[0]) - image_starts
    is_edge = (offsets < object_counts[image_of][:, None]) & (offsets != subject_offsets[:, None])
    subjects, object_offsets = is_edge.nonzero().unbind(1)
    return torch.stack([subjects, image_starts[subjects] + object_offsets], 1)
