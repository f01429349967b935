"""LPGA's inputs, for N objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vrdzoo.backbones.words import WordTable
from vrdzoo.data.transform import Transform
from vrdzoo.structures.batch import Batch


class LPGAInputs(NamedTuple):
    word_vectors: Tensor | None  # [N, word size]; None without language guidance
    boxes: Tensor  # [N, 4] in pixels
    unit_boxes: Tensor  # [N, 4]
    image_of: Tensor  # [N]


@dataclass
class LPGATransform(Transform[Tensor | None, LPGAInputs, Tensor]):
    word_table: WordTable | None

    def encode_labels(self, labels: Sequence[str]) -> Tensor | None:
        return self.word_table(labels) if self.word_table else None

    def build_image_inputs(self, batch: Batch, label_tensors: Tensor | None) -> LPGAInputs:
        return LPGAInputs(label_tensors, batch.boxes, batch.unit_boxes, batch.image_of)

    def build_pair_inputs(self, batch: Batch) -> Tensor:
        return batch.pairs
