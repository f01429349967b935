"""The image-text similarity of each pair to each predicate's prompt. Any network can add it to its logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.backbones.siglip import PairPooling, Patches
from vrdzoo.nn.features import ImageFeatures
from vrdzoo.structures.precision import disable_autocast

SIMILARITY_STD = 0.02  # of one predicate's cosine similarities over pairs
SCALE_MULTIPLIER = 5  # speeds up learning the scale, which must fall within two epochs on spatial predicates


class PromptSimilarity(nn.Module):
    """`prompts` [K, C] are the predicates' text vectors. It learns one scalar, so little data suffices."""

    prompts: Tensor

    def __init__(self, pooling: PairPooling, prompts: Tensor, scale: float, has_background: bool) -> None:
        super().__init__()
        self.pooling = pooling
        self.scale = nn.Parameter(torch.tensor(scale / SCALE_MULTIPLIER))
        # The mean of the prompts distinguishes no predicate. The background class gets a row of zeros.
        centered_prompts = F.pad(prompts - prompts.mean(0), (0, 0, int(has_background), 0))
        self.register_buffer("prompts", centered_prompts / SIMILARITY_STD, persistent=False)

    def forward(self, patches: Patches, image_indices: Tensor, pair_boxes: Tensor) -> Tensor:
        """Each pair's image [P] and unit boxes [P, 2, 4] to logits [P, classes]."""
        pooled = self.pooling(patches, image_indices, pair_boxes)
        if patches.has_pixels is not None:  # a placeholder is no evidence for any predicate
            pooled = pooled * patches.has_pixels[image_indices, None]
        with disable_autocast(pooled.device):
            return SCALE_MULTIPLIER * self.scale * pooled.type_as(self.prompts) @ self.prompts.T


def encode_patches(similarity: PromptSimilarity | None, features: ImageFeatures | None) -> Patches | None:
    """Return the per-image input of `similarity`, or None for a network that has none."""
    if similarity is None or features is None:
        return None
    patches = similarity.pooling.encode_patches(features.maps)
    return patches if features.flags is None else patches._replace(has_pixels=features.flags.has_pixels)
