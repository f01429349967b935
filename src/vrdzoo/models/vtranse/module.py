"""VTransE as a head."""

from typing import Any

import msgspec

from vrdzoo.models.vtranse.network import VTransE
from vrdzoo.models.vtranse.settings import PAPER, Settings
from vrdzoo.models.vtranse.transform import VTransETransform
from vrdzoo.structures.scene import Vocabulary
from vrdzoo.training.network_head import NetworkHead
from vrdzoo.training.settings import RunProperties, list_departures


class VTransEModule(NetworkHead):
    """VTransE (Zhang et al., 2017): each predicate is a translation from the subject to the object."""

    name = "vtranse"
    Settings = Settings
    supports_onnx = True

    def __init__(self, vocabulary: Vocabulary, **options: Any) -> None:
        super().__init__(vocabulary, **options)
        backbone = self.build_backbone()
        word_table = self.get_word_table()
        visual_channels = backbone.channels if backbone else 0
        prompt_similarity = self.build_prompt_similarity(backbone)
        network = VTransE(self.settings, word_table.size, visual_channels, self.classes, prompt_similarity)
        self.model = self.compose_model(
            VTransETransform(word_table), backbone, network, self.build_map_extractor(backbone)
        )

    def list_departures(self, run: RunProperties) -> list[str]:
        return list_departures(
            PAPER, msgspec.structs.asdict(self.settings) | {"classeme": "word vector"} | run
        )
