"""Random perturbations of a network's inputs in training, so that it cannot memorize labels and boxes."""

import torch
from torch import Tensor

from vrdzoo.structures.boxes import compute_sizes


def jitter_boxes(boxes: Tensor, jitter: float) -> Tensor:
    """Move each coordinate of `boxes` [..., 4] with a standard deviation of `jitter` times the box's size."""
    return boxes + jitter * torch.randn_like(boxes) * compute_sizes(boxes).tile(2)
