"""LPGA's attention modules and classifiers. P pairs, K classes, C channels, and a 7 x 7 grid."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.structures.boxes import compute_sizes, compute_union, to_relative_boxes

GRID = 7
POSITION_FEATURE_COUNT = 14


def encode_positions(subjects: Tensor, objects: Tensor) -> Tensor:
    """Section 2.2: the subjects' and objects' pixel boxes [P, 4] to unit vectors [P, 14]."""
    unions = compute_union(subjects, objects)
    subject_sizes, object_sizes, union_sizes = (compute_sizes(x, 1) for x in (subjects, objects, unions))
    features = [
        to_relative_boxes(subjects, unions),
        subject_sizes.prod(1, True) / union_sizes.prod(1, True),
        to_relative_boxes(objects, unions),
        object_sizes.prod(1, True) / union_sizes.prod(1, True),
        (subjects[:, :2] - objects[:, :2]) / object_sizes,
        (subject_sizes / object_sizes).log(),
    ]
    return F.normalize(torch.cat(features, 1), dim=1)


def normalize_mask(mask: Tensor) -> Tensor:
    """The paper does not specify this. Its first author's next model uses softplus + 0.1 over its sum."""
    positive_mask = F.softplus(mask.float()) + 0.1
    return positive_mask / positive_mask.sum(-1, keepdim=True)


def build_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(out_channels, out_channels, 3, padding=1),
    )


class BottomUpTopDown(nn.Module):
    """The soft-mask branch of Figure 2: pool, convolve, upsample, convolve."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.down = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.up = nn.Conv2d(channels, channels, 1)

    def forward(self, concatenated: Tensor) -> Tensor:
        """F_concat to the mean over channels of F_M, [P, 49]. Eq. 3's sum differs by a constant factor."""
        coarse = self.down(F.max_pool2d(concatenated, 3, 2, 1)).relu()
        upsampled = F.interpolate(coarse, GRID, mode="bilinear", align_corners=True)
        return self.up(upsampled).sigmoid().mean(1).flatten(1)


class SpatialAttention(nn.Module):
    """Without positions (the paper's "LR" row, `position_size` 0), each predicate learns a fixed map."""

    def __init__(self, in_channels: int, channels: int, position_size: int, class_count: int) -> None:
        super().__init__()
        map_size = class_count * GRID**2
        self.visual = BottomUpTopDown(in_channels, channels)
        self.project = nn.Linear(position_size, map_size, bias=False) if position_size else None  # V_sp
        self.fixed = None if position_size else nn.Parameter(0.1 * torch.randn(1, map_size))

    def forward(self, concatenated: Tensor, positions: Tensor | None) -> Tensor:
        """Eq. 3, normalized over the grid: [P, K, 49]."""
        guidance = self.project(positions) if self.project else self.fixed
        assert guidance is not None
        return normalize_mask(guidance.unflatten(1, (-1, GRID**2)) * self.visual(concatenated)[:, None])


class ChannelAttention(nn.Module):
    def __init__(self, guidance_size: int, channels: int, class_count: int) -> None:
        super().__init__()
        self.class_count = class_count
        self.project = nn.Linear(guidance_size, class_count * channels, bias=False)  # v_cl and v_cp

    def forward(self, guidance: Tensor) -> Tensor:
        """Eq. 4, normalized over the channels: [R_l; R_p] to [P, K, C]."""
        return normalize_mask(self.project(guidance).unflatten(1, (self.class_count, -1)))


class Classifiers(nn.Module):
    """Eq. 5, for all predicates together."""

    def __init__(self, channels: int, class_count: int, scale: float = 1) -> None:
        super().__init__()
        # The masks sum to 1, so a logit is a weighted mean of its weights, which must therefore start large.
        self.weight = nn.Parameter(torch.randn(class_count, channels))
        self.bias = nn.Parameter(torch.zeros(class_count))
        self.scale = scale

    def forward(
        self, trunk: Tensor | None, spatial_masks: Tensor | None, channel_masks: Tensor | None
    ) -> Tensor:
        """F_T [P, C, 7, 7] and the masks to logits [P, K]. A missing F_T is 1; a missing mask is uniform."""
        weights = self.weight * (1 / self.weight.shape[1] if channel_masks is None else channel_masks)
        if trunk is not None:
            locations = trunk.flatten(2).transpose(1, 2)  # [P, 49, C]
            # The matmul sums over the grid without forming a [P, K, C, 7, 7] tensor.
            pooled = locations.mean(1, keepdim=True) if spatial_masks is None else spatial_masks @ locations
            weights = weights * pooled
        return self.scale * (weights.sum(-1) + self.bias)
