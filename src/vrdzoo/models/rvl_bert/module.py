"""RVL-BERT as a head."""

from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn import functional as F

from vrdzoo.backbones.bert import PADDING_ID, Bert, TokenEncoder
from vrdzoo.backbones.preprocessing import Preprocessing
from vrdzoo.backbones.regions import CAFFE_RESNET, MAP_GRID, RegionBackbone
from vrdzoo.backbones.vision import ImageEncoder, is_torchvision, resolve_repository_name
from vrdzoo.errors import InputError
from vrdzoo.models.rvl_bert.layers import average_pairs, build_mask_targets
from vrdzoo.models.rvl_bert.network import Outputs, RVLBert
from vrdzoo.models.rvl_bert.region_features import MAX_ONNX_UNIONS, RegionExtractor
from vrdzoo.models.rvl_bert.settings import PAPER, PAPER_BY_TASK, PRETRAINED_SHAPE, TRAINED_SHAPE, Settings
from vrdzoo.models.rvl_bert.text_features import PhraseExtractor
from vrdzoo.models.rvl_bert.transform import RVLBertPairInputs, RVLBertTransform, encode_names
from vrdzoo.nn.features import FeatureExtractor
from vrdzoo.storage.checkpoint import Checkpoint
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.boxes import compute_union
from vrdzoo.structures.scene import Vocabulary
from vrdzoo.training.module import AttentionMap
from vrdzoo.training.network_head import NetworkHead
from vrdzoo.training.optimization import ParameterGroup
from vrdzoo.training.settings import RunProperties, list_departures

# Prefixes of parameter names. At the full learning rate, the first group memorizes the training images.
INPUT_PARAMETERS = ("network.visual_embeddings.project.", "network.visual_embeddings.text_norm.weight")
VISUAL_PARAMETERS = (
    "network.visual_embeddings.region_norm.weight",
    "network.attention.",
    "network.bert.",
    "backbone.",
)


class RVLBertModule(NetworkHead):
    """RVL-BERT (Chiou et al., 2021): BERT reads a pair's labels and regions, and predicts at [MASK]."""

    name = "rvl_bert"
    Settings = Settings
    supports_onnx = True
    supports_graphs = True
    chunk = 256
    gpu_chunks = 8
    network: RVLBert

    def __init__(self, vocabulary: Vocabulary, **options: Any) -> None:
        super().__init__(vocabulary, **options)
        settings = self.settings
        role_count = self.task.role_count
        has_predicate_role = role_count == 3
        uses_unions = self.pixels and (has_predicate_role or settings.regions == "released")
        backbone, image_extractor = self._build_image_features(uses_unions)
        self.token_encoder = TokenEncoder(self.hub.load_tokenizer(settings.bert))
        bert = Bert(
            settings.bert,
            self.hub,
            self.token_encoder,
            settings.layers,
            settings.finetune_bert,
            settings.frozen_dropout,
        )
        visual_channels = backbone.channels if backbone else 0
        prompt_similarity = self.build_prompt_similarity(backbone)
        network = RVLBert(
            settings, bert, visual_channels, max(1, self.classes), role_count, prompt_similarity
        )
        context_layers = network.text_layer_count if backbone else None
        pair_extractor = None if context_layers == 0 else PhraseExtractor(bert, self.cache, context_layers)
        transform = RVLBertTransform(
            self.token_encoder,
            encode_names(vocabulary.predicates, self.token_encoder) if has_predicate_role else None,
            uses_phrases=pair_extractor is not None,
            uses_regions=self.pixels,
            uses_unions=uses_unions,
            uses_image_region=settings.regions == "released",
        )
        self.model = self.compose_model(transform, backbone, network, image_extractor, pair_extractor)
        self.has_attention_maps = network.attention is not None
        self.has_vl_weights = False
        if settings.classifier == "released" and vocabulary.predicates:
            self._initialize_output_layer()

    def loss(self, batch: Batch, targets: Tensor) -> Tensor:
        return self.model.compute_loss(batch, targets, self.compute_output_loss)

    def compute_output_loss(
        self, outputs: Outputs, pair_inputs: RVLBertPairInputs, queries: Tensor | None, targets: Tensor
    ) -> Tensor:
        logits, masks, has_pixels = outputs
        loss = self.task.compute_loss(logits.float(), queries, targets)
        if masks is None:
            return loss
        subjects, objects = pair_inputs.pair_boxes.unbind(1)
        role_boxes = torch.stack(self._list_roles(subjects, compute_union(subjects, objects), objects), 1)
        mask_targets = build_mask_targets(role_boxes.flatten(0, 1)).view(masks.shape)
        # Eq. 9. The authors' BCE variant treats the 0-1 mask as logits.
        criterion = F.mse_loss if self.settings.mask_loss == "mse" else F.binary_cross_entropy_with_logits
        pair_losses = criterion(masks, mask_targets, reduction="none").mean((1, 2))
        if has_pixels is not None:
            pair_losses = pair_losses * has_pixels
        return loss + self.settings.mask_weight * average_pairs(pair_losses, pair_inputs.is_real_pair)

    def compute_attention_maps(self, batch: Batch, predicate_ids: list[int]) -> list[AttentionMap]:
        masks = self._compute_outputs(batch).masks
        assert masks is not None
        subject_label, object_label = (batch.labels[index] for index in batch.pairs[0].tolist())
        titles = self._list_roles(subject_label, self.vocabulary.predicates[predicate_ids[0]], object_label)
        image_box = [0, 0, *batch.image_sizes[0].tolist()]
        role_masks = masks[0].view(-1, MAP_GRID, MAP_GRID)
        return [AttentionMap(title, mask, image_box) for title, mask in zip(titles, role_masks, strict=True)]

    def build_parameter_groups(self) -> list[ParameterGroup]:
        parameters_by_factor: dict[float, list[Tensor]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                factor = self._get_lr_factor(name.removeprefix("model."))
                parameters_by_factor.setdefault(factor, []).append(parameter)
        return [
            {"params": parameters, "lr": factor * self.settings.lr}
            for factor, parameters in parameters_by_factor.items()
        ]

    def list_departures(self, run: RunProperties) -> list[str]:
        # The paper trains both tasks with a softmax. Its code, like ours, classifies by one logit's sigmoid.
        actual = msgspec.structs.asdict(self.settings) | {"loss": "sigmoid"} | run
        return list_departures(PAPER | PAPER_BY_TASK[self.vocabulary.task], actual)

    @classmethod
    def get_inherited_settings(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        names = PRETRAINED_SHAPE + (TRAINED_SHAPE if checkpoint.vocabulary.predicates else ())
        return {name: checkpoint.settings[name] for name in names}

    def should_inherit_weight(self, key: str) -> bool:
        return self.settings.init_parts == "all" or key.startswith("model.backbone.")

    def on_warm_start(self, checkpoint: Checkpoint, unused_modules: list[str]) -> None:
        lacks_visual_embeddings = not checkpoint.pixels or any(
            name.startswith("model.network.visual_embeddings") for name in unused_modules
        )
        is_complete = self.settings.init_parts == "all" and not (self.pixels and lacks_visual_embeddings)
        self.has_vl_weights = checkpoint.settings["vl_knowledge"] and is_complete

    def validate_initial_weights(self) -> None:
        backbone = self.backbone
        lacks_resnet = backbone and self.settings.backbone == CAFFE_RESNET and not backbone.weight.any()
        if (self.settings.vl_knowledge and not self.has_vl_weights) or lacks_resnet:
            raise InputError(
                "This setting needs visual-linguistic weights. Add init=FILE, where FILE comes from "
                "`vrdzoo import` (VL-BERT's weights) or, on an ImageNet ResNet, from `vrdzoo pretrain`."
            )

    def _build_image_features(self, uses_unions: bool) -> tuple[ImageEncoder | None, FeatureExtractor | None]:
        """Return the backbone and its extractor. A ResNet runs its last stage on each region."""
        if not self.pixels:
            return None, None
        settings = self.settings
        name = resolve_repository_name(settings.backbone)
        if not (name == CAFFE_RESNET or (settings.res5 and is_torchvision(self.hub, name, "resnet"))):
            backbone = self.build_backbone()
            return backbone, self.build_map_extractor(backbone, settings.short_side)
        resnet = RegionBackbone(name, self.hub, settings.region_grid, settings.finetune_backbone)
        # `least_side` enlarges a small image, in which a region's receptive field would cover its neighbors.
        preprocessing = Preprocessing(None, settings.image_size, settings.short_side, 1, settings.least_side)
        return resnet, RegionExtractor(
            resnet, self.cache, preprocessing, MAX_ONNX_UNIONS if uses_unions else None
        )

    def _initialize_output_layer(self) -> None:
        """As released, each class starts as the mean word embedding of its name."""
        token_ids = self.token_encoder(["__background__"] * self.background + [*self.vocabulary.predicates])
        token_counts = (token_ids != PADDING_ID).sum(1, keepdim=True)
        layer = self.network.classifier.out
        layer.weight.data = self.network.bert.sum_word_embeddings(token_ids).data / token_counts
        layer.bias.data.zero_()

    def _compute_outputs(self, batch: Batch) -> Outputs:
        return self.model.run_network(self.model.extract_inputs(batch))

    def _list_roles[T](self, for_subject: T, for_predicate: T, for_object: T) -> list[T]:
        return [for_subject, *[for_predicate] * (self.task.role_count - 2), for_object]

    def _get_lr_factor(self, parameter_name: str) -> float:
        if parameter_name.startswith(INPUT_PARAMETERS):
            return self.settings.inputs_lr
        return self.settings.visual_lr if parameter_name.startswith(VISUAL_PARAMETERS) else 1.0
