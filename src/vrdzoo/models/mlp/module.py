"""SpatialSense's L, S and L+S baselines (Yang et al., 2019): an MLP on word vectors, boxes or both."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vrdzoo.models.mlp.settings import Settings
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.boxes import PAIR_FEATURE_COUNT, encode_box_pairs
from vrdzoo.structures.precision import disable_autocast
from vrdzoo.structures.scene import Vocabulary
from vrdzoo.training.module import RelationModule


class LanguageBoxesModule(RelationModule):
    """A baseline without pixels: an MLP on a pair's two word vectors and its box geometry."""

    name = "language_boxes"
    Settings = Settings
    sees_pixels = False
    uses_labels: ClassVar[bool] = True
    uses_boxes: ClassVar[bool] = True

    def __init__(self, vocabulary: Vocabulary, **options: Any) -> None:
        super().__init__(vocabulary, **options)
        self.word_vectors = self.label_vectors() if self.uses_labels else None
        label_feature_count = 2 * self.word_vectors.size if self.word_vectors else 0
        box_feature_count = PAIR_FEATURE_COUNT if self.uses_boxes else 0
        width, dropout = self.settings.width, self.settings.dropout
        self.layers = nn.Sequential(
            nn.Linear(label_feature_count + box_feature_count, width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, self.classes),
        )

    def pair_logits(self, batch: Batch, encoded: None) -> Tensor:
        features = []
        if self.word_vectors:  # scaled to the norm of the box features
            features.append(PAIR_FEATURE_COUNT**0.5 * self.word_vectors(batch.labels)[batch.pairs].flatten(1))
        if self.uses_boxes:
            features.append(encode_box_pairs(*batch.unit_boxes[batch.pairs].unbind(1)))
        hidden = self.layers[:-1](torch.cat(features, 1).to(self.dtype))
        with disable_autocast(self.device):
            return self.layers[-1](hidden.to(self.dtype))


class LanguageModule(LanguageBoxesModule):
    """A baseline without pixels or boxes: an MLP on a pair's two word vectors."""

    name = "language"
    uses_boxes = False


class BoxesModule(LanguageBoxesModule):
    """A baseline without pixels or labels: an MLP on a pair's box geometry."""

    name = "boxes"
    uses_labels = False
