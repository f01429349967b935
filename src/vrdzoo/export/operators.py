"""Replacements for operators that the ONNX exporter or ONNX Runtime handles incorrectly."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


def _clamp(inputs: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """The exporter fails on one float bound beside one integer bound."""
    is_float = inputs.is_floating_point()
    return inputs.clamp(*(float(x) if is_float and isinstance(x, int) else x for x in (min, max)))


def _index_add(inputs: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """It would become ScatterND, in which ONNX Runtime's threads race for a repeated index."""
    index_shape = [-1 if axis == dim % inputs.ndim else 1 for axis in range(inputs.ndim)]
    return inputs.scatter_add(dim, index.view(index_shape).expand_as(source), source)


def _adaptive_max_pool2d(inputs: Tensor, output_size: int, return_indices: bool = False) -> Tensor:
    """ONNX has none. The map's size must be fixed, as a crop's is."""
    for axis in (-2, -1):
        size = inputs.shape[axis]
        spans = [
            (index * size // output_size, math.ceil((index + 1) * size / output_size))
            for index in range(output_size)
        ]
        inputs = torch.stack(
            [inputs.narrow(axis, start, end - start).amax(axis) for start, end in spans], axis
        )
    return inputs


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    torch.Tensor.clamp: _clamp,
    torch.Tensor.index_add: _index_add,
    F.adaptive_max_pool2d: _adaptive_max_pool2d,
}


class OnnxOperatorMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})
