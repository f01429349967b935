"""Bounding the memory of computations that grow with the square of the number of objects."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def map_chunks[Result](function: Callable[..., Result], chunk_size: int, *rows: Tensor) -> Iterator[Result]:
    """Apply `function` to `chunk_size` rows at a time, with activation checkpointing in training."""
    # A compiled graph cannot loop over a dynamic size.
    if torch.compiler.is_compiling() or rows[0].shape[0] <= chunk_size:
        yield function(*rows)
        return
    for chunk in zip(*(tensor.split(chunk_size) for tensor in rows), strict=True):
        yield (
            checkpoint(function, *chunk, use_reentrant=False) if torch.is_grad_enabled() else function(*chunk)
        )


def sum_chunks(
    function: Callable[[Tensor], Tensor], chunk_size: int, rows: Tensor, dependencies: Sequence[Tensor]
) -> Tensor:
    """Return the sum of `map_chunks`, for hundreds of chunks.

    `function` must be deterministic, and gradients flow only to `dependencies`. A checkpoint for each chunk
    would fragment the heap, which then grows by gigabytes.
    """
    if torch.compiler.is_compiling() or rows.shape[0] <= chunk_size:
        return function(rows)
    trainable = [tensor for tensor in dependencies if tensor.requires_grad]
    return _ChunkSum.apply(function, rows.split(chunk_size), *trainable)


class _ChunkSum(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, function: Callable[[Tensor], Tensor], chunks: Sequence[Tensor], *dependencies: Tensor
    ) -> Any:
        context.function = function
        context.chunks = chunks
        context.dependencies = dependencies
        return sum(map(function, chunks))

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> Any:
        totals = [torch.zeros_like(tensor) for tensor in context.dependencies]
        for chunk in context.chunks:
            with torch.enable_grad():
                gradients = torch.autograd.grad(
                    context.function(chunk), context.dependencies, output_gradient
                )
            for total, gradient in zip(totals, gradients, strict=True):
                total += gradient
        return None, None, *totals
