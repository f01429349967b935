"""VTransE (Zhang et al., 2017): a predicate is a translation from subject to object, in a space of width r.

N objects, P pairs.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vrdzoo.backbones.siglip import Patches
from vrdzoo.models.vtranse.settings import Settings
from vrdzoo.models.vtranse.transform import VTransEInputs
from vrdzoo.nn.features import ImageFeatures
from vrdzoo.nn.network import RelationNetwork
from vrdzoo.nn.pooling import pool_box_features
from vrdzoo.nn.prompt_similarity import PromptSimilarity, encode_patches
from vrdzoo.structures.boxes import compute_centers, compute_sizes

LOCATION_FEATURE_COUNT = 4


def encode_locations(boxes: Tensor, reference_boxes: Tensor) -> Tensor:
    """Section 3.2's (t_x, t_y, t_w, t_h), [P, 4]. asinh compresses the offsets, which a thin box inflates."""
    offsets = (compute_centers(boxes) - compute_centers(reference_boxes)) / compute_sizes(reference_boxes)
    log_size_ratios = (compute_sizes(boxes) / compute_sizes(reference_boxes)).log()
    return torch.cat([(2 * offsets).asinh(), log_size_ratios], 1)


class RoleProjection(nn.Module):
    """W_s or W_o. Its first layer is split, so that only the location is projected for each pair."""

    def __init__(self, feature_count: int, settings: Settings) -> None:
        super().__init__()
        first_width = settings.hidden or settings.width
        self.feature_layer = nn.Linear(feature_count, first_width)
        self.location_layer = nn.Linear(LOCATION_FEATURE_COUNT, first_width, bias=False)
        hidden_layers = [nn.GELU(), nn.Dropout(settings.dropout), nn.Linear(first_width, settings.width)]
        self.output_layers = nn.Sequential(*hidden_layers) if settings.hidden else nn.Sequential()

    def forward(self, projected_objects: Tensor, locations: Tensor) -> Tensor:
        """Each pair's row of `feature_layer`, and its location [P, 4], to [P, r]."""
        return self.output_layers(projected_objects + self.location_layer(locations))


class Encoded(NamedTuple):
    role_features: list[Tensor]  # each object as a subject and as an object, [N, hidden or r]
    inputs: VTransEInputs
    patches: Patches | None


class VTransE(RelationNetwork[VTransEInputs, Tensor, Encoded, Tensor]):
    """`visual_channels` is 0 without pixels."""

    uses_autocast = False

    def __init__(
        self,
        settings: Settings,
        word_size: int,
        visual_channels: int,
        class_count: int,
        prompt_similarity: PromptSimilarity | None = None,
    ) -> None:
        super().__init__()
        self.prompt_similarity = prompt_similarity
        self.dropout = nn.Dropout(settings.dropout)
        # The feature scaling layer: a learned weight for the classeme, the location and the visual feature.
        self.scales = nn.Parameter(torch.tensor([1.0, 1.0, settings.visual_scale]))
        self.subject_projection = RoleProjection(word_size + visual_channels, settings)
        self.object_projection = RoleProjection(word_size + visual_channels, settings)
        self.translations = nn.Linear(settings.width, class_count)  # its rows are the t_p
        self.distance_scale = nn.Parameter(torch.tensor(1.0))

    def encode(self, inputs: VTransEInputs, features: ImageFeatures | None) -> Encoded:
        word_vectors = inputs.word_vectors
        object_features = self.scales[0] * word_vectors * word_vectors.shape[1] ** 0.5  # to unit variance
        if features is not None:
            visual = self.scales[2] * pool_box_features(features, inputs.unit_boxes, inputs.image_of)
            object_features = torch.cat([object_features, visual], 1)
        object_features = self.dropout(object_features.type_as(self.scales))
        role_features = [
            role.feature_layer(object_features) for role in (self.subject_projection, self.object_projection)
        ]
        return Encoded(role_features, inputs, encode_patches(self.prompt_similarity, features))

    def score(self, encoded: Encoded, pairs: Tensor, features: None) -> Tensor:
        """Eq. 3's t_p . (W_o x_o - W_s x_s), [P, classes]."""
        pair_boxes = encoded.inputs.unit_boxes[pairs]  # [P, 2, 4]
        embeddings = []
        for role, projection in enumerate((self.subject_projection, self.object_projection)):
            locations = encode_locations(pair_boxes[:, role], pair_boxes[:, 1 - role]).type_as(self.scales)
            projected_objects = encoded.role_features[role].index_select(0, pairs[:, role])
            embeddings.append(projection(projected_objects, self.scales[1] * locations))
        difference = embeddings[1] - embeddings[0]
        # The remaining term of eq. 1's squared distance. A softmax cancels it, but a sigmoid needs it.
        logits = self.translations(difference) - self.distance_scale * difference.square().mean(
            1, keepdim=True
        )
        if self.prompt_similarity is None:
            return logits
        image_indices = encoded.inputs.image_of[pairs[:, 0]]
        return logits + self.prompt_similarity(encoded.patches, image_indices, pair_boxes)
