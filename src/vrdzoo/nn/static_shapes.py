"""Padding a network's inputs to a few shapes, and a training step as one function of tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.nn.features import ImageFeatures
from vrdzoo.structures.batch import map_tensors
from vrdzoo.structures.precision import disable_autocast

MIN_OBJECT_ROWS = 32
MIN_PAIR_ROWS = 256
MAX_PAIR_ROWS = 8192  # a larger batch keeps a GPU busy without a graph


class NetworkInputs[ImageInputs, PairInputs](NamedTuple):
    """The arguments of a `RelationNetwork`'s `forward`."""

    image_inputs: ImageInputs
    pair_inputs: PairInputs
    image_features: ImageFeatures | None
    pair_features: Any


def get_bucket_size(count: int, min_size: int = 1, base: int = 2) -> int:
    """Return the first of `min_size` times the powers of `base` that is at least `count`."""
    size = min_size
    while size < count:
        size *= base
    return size


def pad_rows(tensor: Tensor, row_count: int, value: float = 0) -> Tensor:
    """Append rows of `value` along the first axis, up to `row_count`."""
    if len(tensor) == row_count:
        return tensor
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, row_count - len(tensor)), value=value)


def pad_image_features(features: ImageFeatures | None) -> ImageFeatures | None:
    """Pad the number of maps to a power of two, and maps of different sizes to a square."""
    if features is None:
        return None
    maps, map_sizes, region_features, flags = features
    image_count = get_bucket_size(len(maps))
    if map_sizes is not None:
        map_sizes = pad_rows(map_sizes, image_count)
        height, width = maps.shape[2:]
        if height != width:  # repeat the edges, as `pad_feature_maps` does
            maps = F.pad(maps, (0, max(0, height - width), 0, max(0, width - height)), "replicate")
    flags = map_tensors(flags, lambda rows: pad_rows(rows, image_count))
    return ImageFeatures(pad_rows(maps, image_count), map_sizes, region_features, flags)


class LossAndGradients(NamedTuple):
    loss: Tensor
    gradients: Tensor  # of all trainable parameters, flattened and concatenated


class _Call(nn.Module):
    """Lets `functional_call` substitute the parameters of `network` during any function."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


def compute_gradients(network: nn.Module, compute_loss: Callable[[], Tensor]) -> LossAndGradients:
    """Run the forward and the backward pass, without touching the parameters' `grad` or DDP's hooks."""
    module = _Call(network)
    aliases = {name: x.detach().requires_grad_() for name, x in module.named_parameters() if x.requires_grad}
    with torch.enable_grad():
        loss = torch.func.functional_call(module, aliases, (compute_loss,))
        with disable_autocast(loss.device):
            gradients = torch.autograd.grad(loss, list(aliases.values()), materialize_grads=True)
    return LossAndGradients(loss.detach(), torch.cat([gradient.flatten() for gradient in gradients]))


def attach_gradients(parameters: list[Tensor], result: LossAndGradients) -> Tensor:
    """Return the loss as a tensor whose `backward` gives `parameters` the computed gradients."""
    return _AttachGradients.apply(*result, *parameters)


class _AttachGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: Tensor, *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        context.shapes = [parameter.shape for parameter in parameters]
        return loss.clone()

    @staticmethod
    def backward(context: Any, loss_gradient: Tensor) -> Any:
        gradients = (context.gradients * loss_gradient).split([shape.numel() for shape in context.shapes])
        return None, None, *(x.view(shape) for x, shape in zip(gradients, context.shapes, strict=True))
