"""Faster frozen convolutions for a CPU without bf16. On other hardware, torch's kernels are faster."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.structures.precision import get_autocast_dtype, has_bf16

OUTPUT_TILE_SIZE = 4
INPUT_TILE_SIZE = 6
INTERPOLATION_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)  # and infinity: the common choice with the lowest error
MIN_KERNEL_COUNT = 64 * 128  # input times output channels. Below it, the transforms cost what they save
MIN_TILE_COUNT = 16  # below it, reading the larger kernels costs what they save
TILE_CHUNK_SIZE = 256  # so that the tiles stay in the CPU's cache


def _build_evaluation_matrix(term_count: int) -> np.ndarray:
    """Return [36, term_count ** 2], which evaluates a polynomial in two variables at every pair of points."""
    powers = np.vstack([np.vander(INTERPOLATION_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])
    return np.kron(powers, powers)


def _to_tensor(matrix: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(matrix, np.float32))


_INPUT_TRANSFORM = _to_tensor(np.linalg.inv(_build_evaluation_matrix(INPUT_TILE_SIZE)).T)
_KERNEL_TRANSFORM = _to_tensor(_build_evaluation_matrix(3))
_OUTPUT_TRANSFORM = _to_tensor(_build_evaluation_matrix(OUTPUT_TILE_SIZE).T)


def build_faster_convolution(layer: nn.Module) -> nn.Module | None:
    """Return a replacement that shares the weights of `layer`, or None if there is none."""
    if has_bf16("cpu"):  # on such AMD CPUs, torch's convolutions use AVX-512 and are faster than its matmul
        return None
    if type(layer) is not nn.Conv2d or (layer.groups, layer.padding_mode) != (1, "zeros"):
        return None
    if (layer.kernel_size, layer.padding) == ((1, 1), (0, 0)):
        return PointwiseConv2d(layer)
    is_dense_3x3 = layer.kernel_size == (3, 3) and layer.stride == layer.dilation == layer.padding == (1, 1)
    is_large = layer.in_channels * layer.out_channels >= MIN_KERNEL_COUNT
    return WinogradConv2d(layer) if is_dense_3x3 and is_large else None


def _is_fp32_cpu_inference(inputs: Tensor) -> bool:
    is_fp32 = inputs.dtype == torch.float32 and not get_autocast_dtype(inputs.device)
    return inputs.is_cpu and is_fp32 and not inputs.requires_grad


class SharedConv2d(nn.Conv2d):
    """A convolution that shares the weights of `source`."""

    def __init__(self, source: nn.Conv2d) -> None:
        shape = source.in_channels, source.out_channels, source.kernel_size, source.stride, source.padding
        super().__init__(*shape, device="meta")  # type: ignore[arg-type]
        self.weight = source.weight
        self.bias = source.bias


class PointwiseConv2d(SharedConv2d):
    """A 1 x 1 convolution as one matmul. torch's spends up to a third of its time on copying the bias."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not (_is_fp32_cpu_inference(inputs) and inputs.is_contiguous(memory_format=torch.channels_last)):
            return super().forward(inputs)
        strided = inputs[..., :: self.stride[0], :: self.stride[1]].permute(0, 2, 3, 1).contiguous()
        return F.linear(strided, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class WinogradConv2d(SharedConv2d):
    """A 3 x 3 convolution with a quarter of the multiplications: F(4 x 4, 3 x 3) of Lavin and Gray, 2016.

    A map of C channels is cut into T overlapping 6 x 6 tiles, each of which gives 4 x 4 outputs.
    """

    @cached_property
    def transformed_kernels(self) -> Tensor:
        """[36, C, output channels]"""
        kernels = self.weight.detach().permute(2, 3, 1, 0).reshape(9, -1)
        return (_KERNEL_TRANSFORM @ kernels).unflatten(1, (self.in_channels, -1))

    def forward(self, inputs: Tensor) -> Tensor:
        batch_size, channels, height, width = inputs.shape
        step = OUTPUT_TILE_SIZE
        rows, columns = math.ceil(height / step), math.ceil(width / step)
        if not _is_fp32_cpu_inference(inputs) or batch_size * rows * columns < MIN_TILE_COUNT:
            return super().forward(inputs)
        padding = (0, 0, 1, columns * step + 1 - width, 1, rows * step + 1 - height)
        padded = F.pad(inputs.permute(0, 2, 3, 1), padding)
        tiles = padded.unfold(1, INPUT_TILE_SIZE, step).unfold(2, INPUT_TILE_SIZE, step)
        output = inputs.new_empty(batch_size, rows, step, columns, step, self.out_channels)
        chunk_rows = max(1, TILE_CHUNK_SIZE // (batch_size * columns))
        for tile_chunk, output_chunk in zip(
            tiles.split(chunk_rows, 1), output.split(chunk_rows, 1), strict=True
        ):
            flat_tiles = tile_chunk.permute(4, 5, 0, 1, 2, 3).reshape(INPUT_TILE_SIZE**2, -1)  # [36, T * C]
            transformed_tiles = (_INPUT_TRANSFORM @ flat_tiles).unflatten(1, (-1, channels))
            products = transformed_tiles @ self.transformed_kernels  # [36, T, output channels]
            destination = output_chunk.permute(2, 4, 0, 1, 3, 5)
            output_tiles = (_OUTPUT_TRANSFORM @ products.flatten(1)).view(destination.shape)
            torch.add(output_tiles, 0 if self.bias is None else self.bias, out=destination)
        output = output.view(batch_size, rows * step, columns * step, -1)[:, :height, :width]
        return output.contiguous().permute(0, 3, 1, 2)
