"""The modules that RVL-BERT adds to VL-BERT.

B images, P pairs, M terms, d is BERT's width, and a map has 14 * 14 = 196 locations.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.backbones.regions import MAP_GRID
from vrdzoo.models.rvl_bert.settings import Settings
from vrdzoo.structures.boxes import PAIR_FEATURE_COUNT, encode_box_pairs
from vrdzoo.structures.precision import disable_autocast

RELATIVE_FEATURE_SCALE = 3  # to the magnitude of eq. 10's units, whose weights start large


class ProjectedMaps(NamedTuple):
    values: Tensor  # [B, 196, width] eq. 5
    fused: Tensor  # [number of W2 * B, 196, width] the image's term of eq. 7: W2 (v + w) = W2 v + W2 w


class MaskAttention(nn.Module):
    """Eqs. 5-8. Their 1 x 1 convolutions are linear layers over the locations.

    In the `released` form, a batch norm replaces eq. 5's ReLU and each role has its own W2.
    With an `inner_width`, the equations run at that width, between two more linear layers.
    """

    def __init__(
        self, channels: int, width: int, role_count: int, released: bool, inner_width: int | None = None
    ) -> None:
        super().__init__()
        self.word_projection: nn.Module = nn.Identity()
        self.output_projection: nn.Module = nn.Identity()
        if inner_width:
            # Without the norm, a word's embedding is too small relative to the map to affect its mask.
            self.word_projection = nn.Sequential(
                nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, inner_width)
            )
            self.output_projection = nn.Linear(inner_width, width, bias=False)
        width = inner_width or width
        self.project = nn.Linear(channels, width)
        self.activation = nn.BatchNorm1d(width) if released else nn.ReLU()
        self.fuse = nn.ModuleList(nn.Linear(width, width) for _ in range(role_count if released else 1))
        self.score = nn.Linear(width, 1, bias=False)  # eq. 8's bias cancels in the min-max scaling

    def project_maps(self, maps: Tensor) -> ProjectedMaps:
        """Compute what all terms of an image share, from the maps [B, 196, channels]."""
        values = self.activation(self.project(maps).flatten(0, 1)).unflatten(0, maps.shape[:2])
        return ProjectedMaps(values, torch.cat([fuse(values) for fuse in self.fuse]))

    def forward(
        self, maps: ProjectedMaps, roles: Tensor, images: Tensor, words: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The terms' roles [M], images [M] and embeddings [M, d] to masks [M, 196] and features [M, d]."""
        image_count = maps.values.shape[0]
        fuse_indices = roles % len(self.fuse)
        words = self.word_projection(words)
        fused_words = torch.stack([F.linear(words, fuse.weight) for fuse in self.fuse], 1)  # type: ignore[arg-type]
        fused_words = fused_words.gather(1, fuse_indices[:, None, None].expand(-1, 1, words.shape[1]))
        fused_maps = maps.fused.index_select(0, fuse_indices * image_count + images)
        logits = self.score(fused_maps.add_(fused_words).relu_())[..., 0].float()  # eqs. 6 and 7
        minimum, maximum = logits.amin(1, keepdim=True), logits.amax(1, keepdim=True)
        masks = (logits - minimum) / (maximum - minimum).clamp(min=1e-6)  # eq. 8
        is_in_image = images[:, None] == torch.arange(image_count, device=images.device)
        batch_masks = (is_in_image[..., None] * masks[:, None]).type_as(maps.values)  # [M, B, 196]
        attended = batch_masks.flatten(1) @ maps.values.flatten(0, 1) / masks.shape[1]
        return masks, self.output_projection(attended)


def build_mask_targets(unit_boxes: Tensor) -> Tensor:
    """Eq. 9's b, [P, 4] to [P, 196]: 1 where the box covers a location's center, or at the nearest one."""
    indices = torch.arange(MAP_GRID, device=unit_boxes.device)
    starts = (unit_boxes[:, :2] * MAP_GRID).round().clamp(max=MAP_GRID - 1)
    stops = (unit_boxes[:, 2:] * MAP_GRID).round().maximum(starts + 1)
    columns, rows = ((indices >= starts[..., None]) & (indices < stops[..., None])).unbind(1)
    return (rows[:, :, None] & columns[:, None, :]).flatten(1).float()


class SpatialModule(nn.Module):
    def __init__(self, width: int, dropout: float, uses_relative_boxes: bool) -> None:
        super().__init__()
        self.relative = nn.Linear(PAIR_FEATURE_COUNT, width) if uses_relative_boxes else None
        self.subject = nn.Linear(4, width)
        self.object = nn.Linear(4, width)
        for layer in (self.subject, self.object):
            # Each ReLU starts with a large slope and its kink inside the image. The default learns slowly.
            nn.init.normal_(layer.weight, std=2.0)
            layer.bias.data = -(layer.weight.data * torch.rand(width, 4)).sum(1)
        self.hidden = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(width, width)

    def forward(self, pair_boxes: Tensor) -> Tensor:
        """Eqs. 10 and 11: the subjects' and objects' unit boxes [P, 2, 4] to C_so [P, d]."""
        subjects, objects = pair_boxes.type_as(self.out.weight).unbind(1)
        fused = self.subject(subjects).relu() + self.object(objects).relu()
        if self.relative is not None:
            fused = fused + RELATIVE_FEATURE_SCALE * self.relative(encode_box_pairs(subjects, objects)).relu()
        return self.out(self.dropout(self.hidden(fused).relu()))


def average_pairs(values: Tensor, is_real_pair: Tensor | None) -> Tensor:
    """Return the mean of `values` [P, ...] over the pairs that are not padding."""
    if is_real_pair is None:
        return values.mean(0)
    return (values.movedim(0, -1) * is_real_pair).sum(-1) / is_real_pair.sum()


class RunningStandardization(nn.Module):
    """A batch norm without parameters that relies on its running statistics when a batch has few pairs.

    Text BERT's [MASK] states vary little between pairs, which slows learning. The next layer could absorb
    this affine map, so it changes the optimization and not the model.
    """

    PRIOR_COUNT = 8  # the weight of the running statistics, in pairs of the batch
    WINDOW = 500  # the number of pairs that the running statistics average
    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.full((width,), 0.1))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, states: Tensor, is_real_pair: Tensor | None = None) -> Tensor:
        states = states.type_as(self.mean)
        mean, variance = self.mean, self.variance
        if self.training:
            batch_size = states.shape[0] if is_real_pair is None else is_real_pair.sum()
            average = partial(average_pairs, is_real_pair=is_real_pair)
            with torch.no_grad():
                self.count.add_(batch_size).clamp_(max=self.WINDOW).clamp_(min=batch_size)
                mean.lerp_(average(states), batch_size / self.count)
                variance.lerp_(
                    average((states - mean).square()), batch_size / (self.count + self.PRIOR_COUNT)
                )
            batch_weight = batch_size / (batch_size + self.PRIOR_COUNT)
            mean = (1 - batch_weight) * mean + batch_weight * average(states)
            variance = (1 - batch_weight) * variance + batch_weight * average((states - mean).square())
        return 0.5 * (states - mean) * (variance + 1e-4).rsqrt()


class Classifier(nn.Module):
    """Eq. 12 and the two layers after it. The released form has two more layers."""

    def __init__(self, width: int, class_count: int, settings: Settings) -> None:
        super().__init__()
        self.alpha = settings.alpha if settings.fusion == "add" else None
        in_features = 2 * width if settings.spatial and settings.fusion == "concat" else width
        hidden = [nn.Linear(in_features, width), nn.ReLU(), nn.Dropout(settings.dropout)]
        if settings.classifier == "paper":
            self.fuse = nn.Sequential(*hidden)
            self.transform = nn.Sequential()
        else:
            self.fuse = (
                nn.Sequential(*hidden, nn.Linear(width, width)) if settings.spatial else nn.Sequential()
            )
            # The first half of BERT's masked-word head.
            self.transform = nn.Sequential(
                nn.Linear(width, width),
                nn.GELU(),
                nn.LayerNorm(width, eps=1e-12),
                nn.Dropout(settings.dropout),
            )
        self.standardize = RunningStandardization(width) if settings.standardise else None
        self.out = nn.Linear(width, class_count)

    def forward(
        self, mask_states: Tensor, spatial: Tensor | None, is_real_pair: Tensor | None = None
    ) -> Tensor:
        """h_so and C_so [P, d] to logits [P, classes]."""
        features = self.standardize(mask_states, is_real_pair) if self.standardize else mask_states
        if spatial is not None and self.alpha is not None:
            features = self.alpha * spatial + (1 - self.alpha) * features
        elif spatial is not None:
            features = torch.cat([features, spatial], 1)
        hidden = self.transform(self.fuse(features))
        with disable_autocast(hidden.device):
            return self.out(hidden.type_as(self.out.weight))
