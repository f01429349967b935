"""The frequency baseline."""

from typing import Any

import torch
from torch import Tensor, nn

from vrdzoo.models.frequency.settings import Settings
from vrdzoo.nn.frequency_table import FrequencyTable, encode_class_ids
from vrdzoo.structures.batch import Batch, move_to_device
from vrdzoo.structures.scene import Vocabulary
from vrdzoo.training.module import RelationModule


class FrequencyModule(RelationModule):
    """Predicts the training split's predicate counts for a pair's two labels, with one pseudo-count."""

    name = "frequency"
    Settings = Settings
    sees_pixels = False
    learns_from_steps = False

    def __init__(self, vocabulary: Vocabulary, **options: Any) -> None:
        super().__init__(vocabulary, **options)
        self.table = FrequencyTable(vocabulary.objects, self.task)
        # Optimizers and DDP reject a module without parameters.
        self.dummy_parameter = nn.Parameter(torch.zeros(()))

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.table.count_scenes(self.get_training_scenes())

    def encode(self, batch: Batch) -> Tensor:
        return move_to_device(encode_class_ids(batch.labels, self.table.class_ids), self.device)

    def pair_logits(self, batch: Batch, class_ids: Tensor) -> Tensor:
        return self.table(class_ids[batch.pairs])

    def loss(self, batch: Batch, targets: Tensor) -> Tensor:
        return super().loss(batch, targets) + 0 * self.dummy_parameter
