"""Running an encoder, or a decoding function, on many inputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import torch
from torch import Tensor

MAX_BATCH_SIZE = 128


def run_grouped_by_shape(
    forward: Callable[[Tensor], Tensor], inputs: list[Tensor], cpu_batch_size: int | None = 1
) -> list[Tensor]:
    """Return each input's output, which must not depend on the other inputs.

    Only equal shapes are batched. On a CPU, rounding depends on the batch size, so every batch is padded to
    `cpu_batch_size`. A GPU selects kernels anew for each batch size, so there it is padded to a power of
    two, unless gradients are needed.
    """
    indices_by_shape = defaultdict(list)
    for index, tensor in enumerate(inputs):
        indices_by_shape[tensor.shape].append(index)
    outputs: dict[int, Tensor] = {}
    for indices in indices_by_shape.values():
        on_cpu = inputs[0].is_cpu
        fixed_size = cpu_batch_size if on_cpu else None
        for chunk in batched(indices, fixed_size or MAX_BATCH_SIZE):
            next_power_of_two = 2 ** (len(chunk) - 1).bit_length()
            batch_size = fixed_size or (
                len(chunk) if on_cpu or torch.is_grad_enabled() else next_power_of_two
            )
            padded_chunk = chunk + chunk[-1:] * (batch_size - len(chunk))
            batch = torch.stack([inputs[index] for index in padded_chunk])
            outputs.update(zip(chunk, forward(batch), strict=False))
    return [outputs[index] for index in range(len(inputs))]


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Use as many threads as torch does, which in a DataLoader worker is one. Pillow releases the GIL."""
    thread_count = min(len(items), torch.get_num_threads())
    if thread_count < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))
