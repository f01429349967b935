"""VTransE's inputs, for N objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vrdzoo.backbones.words import WordTable
from vrdzoo.data.transform import Transform
from vrdzoo.structures.batch import Batch


class VTransEInputs(NamedTuple):
    word_vectors: Tensor  # [N, word size]
    unit_boxes: Tensor  # [N, 4]
    image_of: Tensor  # [N]


@dataclass
class VTransETransform(Transform[Tensor, VTransEInputs, Tensor]):
    word_table: WordTable

    def encode_labels(self, labels: Sequence[str]) -> Tensor:
        return self.word_table(labels)

    def build_image_inputs(self, batch: Batch, label_tensors: Tensor) -> VTransEInputs:
        return VTransEInputs(label_tensors, batch.unit_boxes, batch.image_of)

    def build_pair_inputs(self, batch: Batch) -> Tensor:
        return batch.pairs
