"""onepass: objects and pairs attend to one another, in an ensemble of M networks that run as one.

N objects, P pairs to score.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vrdzoo.backbones.siglip import Patches
from vrdzoo.models.onepass import layers
from vrdzoo.models.onepass.layers import (
    ContextLayer,
    EnsembleLinear,
    RoleProjections,
    SharedDropout,
    build_mlp,
    sum_role_features,
)
from vrdzoo.models.onepass.settings import Settings
from vrdzoo.models.onepass.transform import OnePassInputs
from vrdzoo.nn.augmentation import jitter_boxes
from vrdzoo.nn.features import ImageFeatures
from vrdzoo.nn.network import RelationNetwork
from vrdzoo.nn.pooling import pool_box_features
from vrdzoo.nn.prompt_similarity import PromptSimilarity, encode_patches
from vrdzoo.nn.static_shapes import (
    MIN_OBJECT_ROWS,
    MIN_PAIR_ROWS,
    NetworkInputs,
    get_bucket_size,
    pad_image_features,
    pad_rows,
)
from vrdzoo.nn.visual_gate import VisualGate
from vrdzoo.structures.boxes import (
    BOX_FEATURE_COUNT,
    PAIR_FEATURE_COUNT,
    encode_box_pairs,
    encode_boxes,
)
from vrdzoo.structures.precision import disable_autocast

IMAGE_STATISTIC_COUNT = 2
TYPICAL_OBJECT_COUNT = 6
VISUAL_DROPOUT = 0.5
GATE_RATE = 10


class Encoded(NamedTuple):
    role_features: list[
        Tensor
    ]  # each object in its context, as a subject and as an object: [M, N, 2 * width]
    unit_boxes: Tensor  # [N, 4] jittered in training
    image_of: Tensor  # [N]
    patches: Patches | None


class OnePass(RelationNetwork[OnePassInputs, Tensor, Encoded, Tensor]):
    """`visual_channels` is 0 without pixels.

    With `normalizes_predicates`, the logits are meant for one softmax with the background class.
    Only SigLIP's pooling uses autocast: the other layers are so small that casts cost more than they save.
    """

    def __init__(
        self,
        settings: Settings,
        word_size: int,
        visual_channels: int,
        class_count: int,
        normalizes_predicates: bool,
        prompt_similarity: PromptSimilarity | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.normalizes_predicates = normalizes_predicates
        self.prompt_similarity = prompt_similarity
        members, width, dropout = settings.members, settings.width, settings.dropout
        self.label_projection = nn.Sequential(
            SharedDropout(dropout), EnsembleLinear(members, word_size, width)
        )
        self.box_projection = EnsembleLinear(members, BOX_FEATURE_COUNT + IMAGE_STATISTIC_COUNT, width)
        self.visual_projection = None
        if visual_channels:
            self.visual_projection = nn.Sequential(
                SharedDropout(VISUAL_DROPOUT), EnsembleLinear(members, visual_channels, width)
            )
        self.visual_gate = VisualGate(GATE_RATE) if visual_channels and settings.visual_gate else None
        self.context = nn.ModuleList(
            ContextLayer(members, width, settings.pair_width, dropout) for _ in range(settings.layers)
        )
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.geometry = build_mlp(members, PAIR_FEATURE_COUNT, width, 2 * width, 0.0)
        self.role_projections = RoleProjections(members, width, 2 * width)
        self.classifier = nn.Sequential(
            nn.GELU(), SharedDropout(dropout), build_mlp(members, 2 * width, width, class_count, dropout)
        )

    def encode(self, inputs: OnePassInputs, features: ImageFeatures | None) -> Encoded:
        with disable_autocast(inputs.unit_boxes.device):
            role_features, boxes = self._encode_objects(inputs, features)
        return Encoded(
            role_features, boxes, inputs.image_of, encode_patches(self.prompt_similarity, features)
        )

    def _encode_objects(
        self, inputs: OnePassInputs, features: ImageFeatures | None
    ) -> tuple[list[Tensor], Tensor]:
        """Return the `role_features` and the `unit_boxes` of `Encoded`."""
        word_vectors = inputs.word_vectors * inputs.word_vectors.shape[1] ** 0.5  # to unit variance
        boxes = inputs.unit_boxes
        if self.training:
            word_vectors, boxes = self._add_noise(word_vectors, boxes)
        aspect_ratios, object_counts = inputs.image_statistics.unbind(1)
        ratios = torch.stack([aspect_ratios, object_counts / TYPICAL_OBJECT_COUNT], 1)
        image_statistics = 2 * ratios.clamp(0.2, 5).log()
        box_features = torch.cat([encode_boxes(boxes), image_statistics[inputs.image_of]], 1)
        objects = self.label_projection(word_vectors) + 0.5 * self.box_projection(
            box_features
        )  # [M, N, width]
        if self.visual_projection is not None and features is not None:
            visual = pool_box_features(features, inputs.unit_boxes, inputs.image_of)
            visual = self.visual_projection(self.settings.visual_scale * visual)  # [M, N, width]
            if self.visual_gate:
                visual = self.visual_gate(visual.transpose(0, 1), features.flags, inputs.image_of).transpose(
                    0, 1
                )
            objects = objects + visual

        # The geometry of very many edges is too large to keep, so each layer recomputes it in chunks.
        is_chunked = not torch.compiler.is_compiling() and inputs.edges.shape[0] > layers.get_edge_chunk_size(
            boxes
        )
        edge_geometry = None if is_chunked else encode_box_pairs(*boxes[inputs.edges].unbind(1))
        for layer in self.context:
            objects = layer(objects, boxes, inputs.edges, edge_geometry)
        return self.role_projections(self.norm(objects)), boxes

    def score(self, encoded: Encoded, pairs: Tensor, features: None) -> Tensor:
        """Return each member's logits, [M, P, classes]."""
        pair_boxes = encoded.unit_boxes[pairs]
        role_sum = sum_role_features(encoded.role_features, pairs)
        with disable_autocast(pairs.device):
            logits = self.classifier(role_sum + 2 * self.geometry(encode_box_pairs(*pair_boxes.unbind(1))))
        if self.prompt_similarity is None:
            return logits
        return logits + self.prompt_similarity(encoded.patches, encoded.image_of[pairs[:, 0]], pair_boxes)

    def pad_inputs(
        self, inputs: NetworkInputs[OnePassInputs, Tensor], pair_count: int
    ) -> NetworkInputs[OnePassInputs, Tensor] | None:
        """The padded edges join the last object to itself, and that object is always padding."""
        word_vectors, unit_boxes, image_of, image_statistics, edges = inputs.image_inputs
        if len(edges) > layers.GPU_EDGE_CHUNK_SIZE:
            return None
        object_count = get_bucket_size(len(unit_boxes) + 1, MIN_OBJECT_ROWS)
        padded_inputs = OnePassInputs(
            pad_rows(word_vectors, object_count),
            pad_rows(unit_boxes, object_count),
            pad_rows(image_of, object_count),
            pad_rows(image_statistics, get_bucket_size(len(image_statistics))),
            pad_rows(edges, get_bucket_size(len(edges), MIN_PAIR_ROWS), object_count - 1),
        )
        pairs = pad_rows(inputs.pair_inputs, pair_count)
        return NetworkInputs(padded_inputs, pairs, pad_image_features(inputs.image_features), None)

    def get_logits(self, outputs: Tensor) -> Tensor:
        logits = outputs.float().mean(0)
        if not self.normalizes_predicates:
            return logits
        # Column 0 is a separate classifier. The softmax of this is P(unrelated), P(related) P(predicate).
        return torch.cat([logits[:, :1], logits[:, 1:].log_softmax(1)], 1)

    def _add_noise(self, word_vectors: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Noisy labels make the network rely on geometry, which generalizes to unseen triplets."""
        settings = self.settings
        word_vectors = word_vectors * (torch.rand_like(word_vectors[:, :1]) >= settings.label_dropout)
        word_vectors = word_vectors + settings.label_noise * torch.randn_like(word_vectors)
        return word_vectors, jitter_boxes(boxes, settings.jitter).clamp(0, 1)
