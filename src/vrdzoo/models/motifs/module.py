"""Motifs as a head."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from vrdzoo.models.motifs.network import LabelDecoder, Motifs
from vrdzoo.models.motifs.settings import ARCHITECTURE, PAPER, Settings
from vrdzoo.models.motifs.transform import MotifsTransform, sort_objects
from vrdzoo.nn.frequency_table import FrequencyTable
from vrdzoo.structures.batch import Batch, map_tensors
from vrdzoo.structures.precision import disable_autocast
from vrdzoo.structures.scene import Vocabulary
from vrdzoo.training.network_head import NetworkHead
from vrdzoo.training.settings import RunProperties, list_departures


class MotifsModule(NetworkHead):
    """Neural Motifs (Zellers et al., 2018): LSTM context over an image's objects, and a frequency bias."""

    name = "motifs"
    Settings = Settings
    network: Motifs

    def __init__(self, vocabulary: Vocabulary, **options: Any) -> None:
        super().__init__(vocabulary, **options)
        settings = self.settings
        backbone = self.build_backbone()
        word_table = self.get_word_table()
        label_decoder = LabelDecoder(settings.width, word_table.vectors) if settings.name_objects else None
        frequency_table = FrequencyTable(vocabulary.objects, self.task)
        network = Motifs(
            settings,
            word_table.size,
            backbone.channels if backbone else 0,
            self.classes,
            frequency_table,
            self.build_prompt_similarity(backbone),
            label_decoder,
        )
        transform = MotifsTransform(word_table, frequency_table.class_ids)
        self.model = self.compose_model(transform, backbone, network, self.build_map_extractor(backbone))

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.network.frequency_table.count_scenes(self.get_training_scenes())

    def object_logits(self, batch: Batch) -> Tensor:
        return self._classify_in_two_stages(batch)[1]

    def compute_object_loss(self, batch: Batch) -> Tensor:
        return self.object_task.compute_loss(self._classify_in_two_stages(batch), batch.visible_labels)

    def list_departures(self, run: RunProperties) -> list[str]:
        return list_departures(PAPER, msgspec.structs.asdict(self.settings) | ARCHITECTURE | run)

    def _classify_in_two_stages(self, batch: Batch) -> Tensor:
        """Return [2, N, labels]: the object classifier's logits, and the decoder's. Neither reads a label."""
        proposal_logits = self.model.classify_objects(batch)
        order = map_tensors(sort_objects(batch.host_batch or batch), lambda tensor: tensor.to(self.device))
        inputs = batch.image_inputs._replace(order=order)
        features = self.model.extract_image_features(batch)
        with disable_autocast(self.device):
            decoded_logits = self.network.decode_labels(proposal_logits.detach(), inputs, features)
        return torch.stack([proposal_logits, decoded_logits])
