"""onepass as a head."""

from typing import Any

from torch import Tensor

from vrdzoo.backbones.vision import VisionBackbone
from vrdzoo.models.onepass.network import OnePass
from vrdzoo.models.onepass.settings import Settings
from vrdzoo.models.onepass.transform import OnePassTransform
from vrdzoo.nn.network import RelationNetwork
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.scene import Vocabulary
from vrdzoo.training.network_head import NetworkHead


class OnePassModule(NetworkHead):
    """onepass: one backbone pass per image, and an ensemble of small attention networks over its objects."""

    name = "onepass"
    Settings = Settings
    supports_onnx = True
    supports_graphs = True
    max_onnx_objects = 500  # a graph cannot process its edges in chunks, and this many objects need 5 GB

    def __init__(self, vocabulary: Vocabulary, **options: Any) -> None:
        super().__init__(vocabulary, **options)
        backbone = self.build_backbone()
        word_table = self.get_word_table()
        network = self.build_network(word_table.size, backbone)
        self.model = self.compose_model(
            OnePassTransform(word_table), backbone, network, self.build_map_extractor(backbone)
        )

    def build_network(self, word_size: int, backbone: VisionBackbone | None) -> RelationNetwork:
        return OnePass(
            self.settings,
            word_size,
            backbone.channels if backbone else 0,
            self.classes,
            normalizes_predicates=self.background and self.task.uses_softmax,
            prompt_similarity=self.build_prompt_similarity(backbone),
        )

    def loss(self, batch: Batch, targets: Tensor) -> Tensor:
        return self.model.compute_loss(batch, targets, self.compute_output_loss)

    def compute_output_loss(
        self, outputs: Tensor, pair_inputs: Tensor, queries: Tensor | None, targets: Tensor
    ) -> Tensor:
        """Each member has its own loss: trained on their mean, they would act as one wider network."""
        return self.task.compute_factored_loss(outputs.float(), queries, targets)
