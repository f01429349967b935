"""A learned weight for a network's visual features, which only held-out training images can change."""

import torch
from torch import Tensor, nn

from vrdzoo.structures.batch import ImageFlags

MAX_WEIGHT = 2


class VisualGate(nn.Module):
    """Multiplies visual features by a scalar from 0 to 2, which starts at 1.

    The training loss always favors visual features, because they can memorize an image. So the layers before
    the gate learn only from the images that are not held out, and the gate only from those that are. It then
    opens as far as the features generalize. A placeholder image gets the weight 0.

    Args:
        rate: Multiplies the gate's logit, and so its learning rate.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.logit = nn.Parameter(torch.zeros(()))

    @property
    def weight(self) -> Tensor:
        return MAX_WEIGHT * (self.rate * self.logit).sigmoid()

    def forward(self, visual: Tensor, flags: ImageFlags | None, image_indices: Tensor) -> Tensor:
        """`visual` is [rows, ...], and `image_indices` [rows] gives each row's image."""
        weight = self.weight
        if flags is None or not self.training:
            return weight * visual
        row_weights = torch.where(flags.is_held_out[image_indices], weight, weight.detach())
        row_weights = row_weights * flags.has_pixels[image_indices]
        return _expand_rows(row_weights.type_as(visual), visual) * detach_held_out(
            visual, flags, image_indices
        )


def detach_held_out(visual: Tensor, flags: ImageFlags | None, image_indices: Tensor) -> Tensor:
    """Stop the gradient of the held-out images' rows. Every path around a gate needs this."""
    if flags is None:
        return visual
    return torch.where(_expand_rows(flags.is_held_out[image_indices], visual), visual.detach(), visual)


def _expand_rows(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
