"""LPGA: language- and position-guided attention. N objects, P pairs, K classes, C channels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.backbones.siglip import Patches
from vrdzoo.models.lpga.crops import CropFeatures
from vrdzoo.models.lpga.layers import (
    GRID,
    POSITION_FEATURE_COUNT,
    ChannelAttention,
    Classifiers,
    SpatialAttention,
    build_conv_block,
    encode_positions,
)
from vrdzoo.models.lpga.settings import Settings
from vrdzoo.models.lpga.transform import LPGAInputs
from vrdzoo.nn.augmentation import jitter_boxes
from vrdzoo.nn.features import ImageFeatures
from vrdzoo.nn.network import RelationNetwork
from vrdzoo.nn.pooling import align_boxes
from vrdzoo.nn.prompt_similarity import PromptSimilarity, encode_patches
from vrdzoo.nn.static_shapes import (
    MIN_OBJECT_ROWS,
    NetworkInputs,
    get_bucket_size,
    pad_image_features,
    pad_rows,
)
from vrdzoo.nn.visual_gate import VisualGate, detach_held_out
from vrdzoo.structures.batch import ImageFlags, map_tensors
from vrdzoo.structures.boxes import compute_union, to_relative_boxes
from vrdzoo.structures.precision import disable_autocast

UNION_BRANCH, SUBJECT_BRANCH, OBJECT_BRANCH = range(3)
GATE_RATE = 2


class Encoded(NamedTuple):
    inputs: LPGAInputs
    features: ImageFeatures | None  # after the bottleneck
    role_features: list[Tensor]  # each object after the subject and the object branch, [N, channels, 7, 7]
    patches: Patches | None


class Attention(NamedTuple):
    trunk: Tensor | None  # F_T [P, C, 7, 7]
    spatial_masks: Tensor | None  # [P, K, 49]
    channel_masks: Tensor | None  # [P, K, C]


class LPGA(RelationNetwork[LPGAInputs, Tensor, Encoded, Tensor]):
    """A `word_size` or `visual_channels` of 0 omits that input.

    Visual features are either one map per image or, as in the paper, one per crop of a pair's union box.
    """

    def __init__(
        self,
        settings: Settings,
        word_size: int,
        visual_channels: int,
        class_count: int,
        visual_gain: float = 1,
        prompt_similarity: PromptSimilarity | None = None,
    ) -> None:
        super().__init__()
        self.prompt_similarity = prompt_similarity
        self.dropout = settings.dropout
        self.feature_dropout = settings.feature_dropout
        self.label_noise = settings.label_noise
        self.jitter = settings.jitter
        self.visual_scale = settings.visual_scale
        if self.visual_scale is not None and not settings.visual_gate:  # a gate learns the task's gain itself
            self.visual_scale *= visual_gain
        has_spatial_attention = settings.spatial_attention and visual_channels > 0
        uses_positions = settings.position and (settings.channel_attention or has_spatial_attention)
        language_size = settings.guide_size if word_size else 0
        position_size = settings.guide_size if uses_positions else 0
        self.language = nn.Linear(2 * word_size, language_size) if language_size else None  # eq. 1
        self.position = nn.Linear(POSITION_FEATURE_COUNT, position_size) if position_size else None  # eq. 2
        self.channel = None
        if settings.channel_attention:
            self.channel = ChannelAttention(language_size + position_size, settings.channels, class_count)
        self.classifiers = Classifiers(settings.channels, class_count, settings.logit_scale)
        self.spatial = None
        self.visual_gate = None
        if visual_channels and settings.visual_gate:
            if language_size and self.visual_scale is not None:
                self.visual_gate = VisualGate(GATE_RATE)
            else:  # only the pixels tell what the objects are, so they must not be scaled down
                self.visual_scale = None
        if visual_channels:
            pooled_channels = settings.bottleneck or visual_channels
            branch_channels = settings.branch_channels
            self.reduce = (
                nn.Conv2d(visual_channels, pooled_channels, 1) if settings.bottleneck else nn.Identity()
            )
            # Section 2.1: the union, the subject and the object each pass through two convolutions.
            self.branches = nn.ModuleList(
                build_conv_block(pooled_channels, branch_channels) for _ in range(3)
            )
            self.trunk = build_conv_block(3 * branch_channels, settings.channels)
            if has_spatial_attention:
                self.spatial = SpatialAttention(
                    3 * branch_channels, branch_channels, position_size, class_count
                )

    def encode(self, inputs: LPGAInputs, features: ImageFeatures | None) -> Encoded:
        if self.training:
            inputs = self._add_noise(inputs)
        patches = encode_patches(self.prompt_similarity, features)
        if features is None:
            return Encoded(inputs, None, [], patches)
        features = features._replace(maps=self._reduce_channels(features.maps))
        objects = align_boxes(features, inputs.unit_boxes, inputs.image_of, GRID)
        role_features = [self._run_branch(branch, objects) for branch in (SUBJECT_BRANCH, OBJECT_BRANCH)]
        return Encoded(inputs, features, role_features, patches)

    def score(self, encoded: Encoded, pairs: Tensor, features: CropFeatures | None) -> Tensor:
        """Return logits [P, K]."""
        attention = self.compute_attention(encoded, pairs, features)
        weight = self.classifiers.weight
        with disable_autocast(pairs.device):
            logits = self.classifiers(*(None if x is None else x.type_as(weight) for x in attention))
        if self.prompt_similarity is None:
            return logits
        inputs = encoded.inputs
        return logits + self.prompt_similarity(
            encoded.patches, inputs.image_of[pairs[:, 0]], inputs.unit_boxes[pairs]
        )

    def pad_inputs(
        self, inputs: NetworkInputs[LPGAInputs, Tensor], pair_count: int
    ) -> NetworkInputs[LPGAInputs, Tensor] | None:
        if inputs.pair_features is not None:  # the backbone's work on the crops keeps a GPU busy
            return None
        object_count = get_bucket_size(len(inputs.image_inputs.boxes), MIN_OBJECT_ROWS)
        objects = map_tensors(inputs.image_inputs, lambda rows: pad_rows(rows, object_count))
        pairs = pad_rows(inputs.pair_inputs, pair_count)
        return NetworkInputs(objects, pairs, pad_image_features(inputs.image_features), None)

    def compute_attention(self, encoded: Encoded, pairs: Tensor, crops: CropFeatures | None) -> Attention:
        inputs = encoded.inputs
        weight = self.classifiers.weight
        guidance = []
        positions = trunk = spatial_masks = None
        if self.language is not None and inputs.word_vectors is not None:
            guidance.append(self.language(inputs.word_vectors[pairs].flatten(1).type_as(weight)))  # R_l
        if self.position is not None:
            positions = self.position(encode_positions(*inputs.boxes[pairs].unbind(1)).type_as(weight))  # R_p
            guidance.append(positions)
        if branches := self._run_branches(encoded, pairs, crops):
            concatenated = torch.cat(branches, 1).relu()  # F_concat
            features = encoded.features if crops is None else crops
            assert features is not None
            image_indices = inputs.image_of[pairs[:, 0]]
            trunk = self._regularize_trunk(self.trunk(concatenated), features.flags, image_indices)
            if self.visual_gate:
                concatenated = detach_held_out(concatenated, features.flags, image_indices)
            spatial_masks = None if self.spatial is None else self.spatial(concatenated, positions)
        channel_masks = None if self.channel is None else self.channel(torch.cat(guidance, 1))
        return Attention(trunk, spatial_masks, channel_masks)

    def _reduce_channels(self, maps: Tensor) -> Tensor:
        maps = maps.type_as(self.classifiers.weight)
        return self.reduce(F.dropout2d(maps, self.feature_dropout, self.training))

    def _add_noise(self, inputs: LPGAInputs) -> LPGAInputs:
        """Perturb the guidance. The visual features are still pooled from the true boxes."""
        if self.label_noise and inputs.word_vectors is not None:
            noise = torch.randn_like(inputs.word_vectors) / inputs.word_vectors.shape[1] ** 0.5
            inputs = inputs._replace(word_vectors=inputs.word_vectors + self.label_noise * noise)
        return inputs._replace(boxes=jitter_boxes(inputs.boxes, self.jitter)) if self.jitter else inputs

    def _run_branches(self, encoded: Encoded, pairs: Tensor, crops: CropFeatures | None) -> list[Tensor]:
        """Return the union's, the subject's and the object's features, [P, channels, 7, 7]; or none."""
        if crops is not None:
            return self._run_branches_on_crops(encoded.inputs.unit_boxes[pairs], crops)
        if encoded.features is None:
            return []
        union_boxes = compute_union(*encoded.inputs.unit_boxes[pairs].unbind(1))
        unions = align_boxes(encoded.features, union_boxes, encoded.inputs.image_of[pairs[:, 0]], 2 * GRID)
        unions = F.max_pool2d(unions.contiguous(memory_format=torch.channels_last), 2)
        # The permutations keep the channels-last memory format through `index_select`.
        role_features = [
            features.permute(0, 2, 3, 1).index_select(0, pairs[:, role]).permute(0, 3, 1, 2)
            for role, features in enumerate(encoded.role_features)
        ]
        return [self._run_branch(UNION_BRANCH, unions), *role_features]

    def _run_branches_on_crops(self, pair_boxes: Tensor, crops: CropFeatures) -> list[Tensor]:
        subjects, objects = pair_boxes.unbind(1)
        union_boxes = compute_union(subjects, objects)
        maps = self._reduce_channels(crops.maps)  # [distinct unions, channels, 14, 14]
        features = ImageFeatures(maps, crops.crop_indices.new_full((maps.shape[0], 2), maps.shape[2]))
        pooled = [F.adaptive_max_pool2d(maps, GRID).index_select(0, crops.crop_indices)]
        for boxes in (subjects, objects):
            pooled.append(
                align_boxes(features, to_relative_boxes(boxes, union_boxes), crops.crop_indices, GRID)
            )
        return [self._run_branch(branch, regions) for branch, regions in enumerate(pooled)]

    def _run_branch(self, branch: int, regions: Tensor) -> Tensor:
        return self.branches[branch](regions.contiguous(memory_format=torch.channels_last))

    def _regularize_trunk(self, trunk: Tensor, flags: ImageFlags | None, image_indices: Tensor) -> Tensor:
        """Raw features overfit small datasets, so with a `visual_scale` they only modulate a constant."""
        if self.visual_scale is None:
            return F.dropout2d(trunk.relu(), self.dropout, self.training)
        modulation = F.dropout2d(trunk.tanh(), self.dropout, self.training)
        if self.visual_gate:
            modulation = self.visual_gate(modulation, flags, image_indices)
        return 1 + self.visual_scale * modulation
