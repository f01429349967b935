"""LPGA as a head."""

from typing import Any

import msgspec
from torch import nn

from vrdzoo.backbones.vision import VisionBackbone
from vrdzoo.errors import InputError
from vrdzoo.models.lpga.crops import UnionCropExtractor
from vrdzoo.models.lpga.layers import GRID
from vrdzoo.models.lpga.network import LPGA
from vrdzoo.models.lpga.settings import PAPER, Settings
from vrdzoo.models.lpga.transform import LPGATransform
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.boxes import compute_union
from vrdzoo.structures.scene import Vocabulary
from vrdzoo.training.module import AttentionMap
from vrdzoo.training.network_head import NetworkHead
from vrdzoo.training.optimization import ParameterGroup
from vrdzoo.training.settings import RunProperties, list_departures


class LPGAModule(NetworkHead):
    """LPGA: a classifier per predicate, with attention that the pair's labels and positions guide."""

    name = "lpga"
    Settings = Settings
    supports_onnx = True
    supports_graphs = True
    chunk = 256
    gpu_chunks = 8
    network: LPGA

    def __init__(self, vocabulary: Vocabulary, **options: Any) -> None:
        super().__init__(vocabulary, **options)
        settings = self.settings
        if error := settings.find_error(self.pixels):
            raise InputError(error)
        backbone = self.build_backbone()
        word_table = self.get_word_table() if settings.language and settings.channel_attention else None
        image_extractor = pair_extractor = prompt_similarity = None
        if backbone and settings.backbone_pass == "crop":
            pair_extractor = UnionCropExtractor(backbone, self.cache, settings.crop_size)
        else:
            image_extractor = self.build_map_extractor(backbone)
            prompt_similarity = self.build_prompt_similarity(backbone)
        network = LPGA(
            settings,
            word_table.size if word_table else 0,
            backbone.channels if backbone else 0,
            self.classes,
            self.task.visual_gain,
            prompt_similarity,
        )
        self.model = self.compose_model(
            LPGATransform(word_table), backbone, network, image_extractor, pair_extractor
        )
        self.has_attention_maps = network.spatial is not None

    def compute_attention_maps(self, batch: Batch, predicate_ids: list[int]) -> list[AttentionMap]:
        encoded = self.model.encode_images(batch)
        crops = self.model.extract_pair_features(batch)
        masks = self.network.compute_attention(encoded, batch.pairs, crops).spatial_masks
        assert masks is not None
        predicate_masks = masks[0, self.background :].view(-1, GRID, GRID)
        union_box = compute_union(*batch.boxes[batch.pairs[0]]).tolist()
        names = self.vocabulary.predicates
        return [AttentionMap(names[index], predicate_masks[index], union_box) for index in predicate_ids]

    def build_parameter_groups(self) -> list[ParameterGroup]:
        visual_modules = [
            module for module in self.modules() if isinstance(module, nn.Conv2d | VisionBackbone)
        ]
        visual_parameters = {parameter for module in visual_modules for parameter in module.parameters()}
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return [
            {"params": [parameter for parameter in trainable if parameter not in visual_parameters]},
            {
                "params": [parameter for parameter in trainable if parameter in visual_parameters],
                "lr": self.settings.lr * self.settings.visual_lr,
            },
        ]

    def list_departures(self, run: RunProperties) -> list[str]:
        words = {"words": self.words.name} if self.word_table else {}
        return list_departures(PAPER, msgspec.structs.asdict(self.settings) | words | run)
