"""Replaying functions as CUDA graphs, which launch hundreds of kernels for the host's cost of one."""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vrdzoo.structures.batch import map_tensors
from vrdzoo.structures.precision import get_autocast_dtype

log = logging.getLogger(__name__)

STATIC_SHAPE_DEVICE_TYPES = {"cuda"}  # on these, inputs are padded to a few shapes, and graphs are replayed
EAGER_CALL_COUNT = 2  # of one shape before it is captured, so that a short job captures nothing
MAX_GRAPH_COUNT = 32  # of one `GraphCache`; further shapes run eagerly


def uses_static_shapes(device: torch.device) -> bool:
    return device.type in STATIC_SHAPE_DEVICE_TYPES


class Graph(NamedTuple):
    inputs: list[Tensor]  # the buffers that `replay` reads
    replay: Callable[[], Any]  # returns the buffers that it wrote


class GraphCache:
    """Runs functions of tensors without gradients, and replays each that recurs with the same shapes.

    A function must read no value back to the host, and may depend only on its inputs and on weights that
    stay at their addresses: its owner calls `clear` when they move. A pickled cache is empty.
    """

    def __init__(self) -> None:
        self.is_enabled = os.environ.get("VRDZOO_CUDA_GRAPHS") != "0"  # and false after a failed capture
        self.mode: Hashable = None  # any other state that the functions read, such as training mode
        self.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return GraphCache, ()

    def clear(self) -> None:
        self.graphs: dict[Hashable, Graph] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._capture_options: dict[str, Any] = {}

    def run[Result](self, function: Callable[..., Result], *inputs: Any) -> Result:
        """Return `function(*inputs)`. Each input is a tensor, a named tuple of tensors, or None."""
        tensors = list_tensors(inputs)
        device = tensors[0].device
        if not self.is_enabled or torch.is_grad_enabled() or not uses_static_shapes(device):
            return function(*inputs)
        key = self.mode, describe_call(function, tensors)
        self._call_counts[key] += 1
        if self._call_counts[key] == EAGER_CALL_COUNT + 1 and len(self.graphs) < MAX_GRAPH_COUNT:
            self._add_graph(key, function, inputs)
        if not (graph := self.graphs.get(key)):
            return function(*inputs)
        for buffer, tensor in zip(graph.inputs, tensors, strict=True):
            buffer.copy_(tensor)
        return map_tensors(graph.replay(), Tensor.clone)  # the graphs share their memory

    def _add_graph(self, key: Hashable, function: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        # Buffers that are created during validation must be writable afterwards too.
        with torch.inference_mode(False), torch.no_grad():
            buffers = [map_tensors(value, Tensor.clone) for value in inputs]
            tensors = list_tensors(buffers)
            try:
                self.graphs[key] = Graph(
                    tensors, self.capture(partial(function, *buffers), tensors[0].device)
                )
            except RuntimeError as error:
                self.is_enabled = False
                reason = str(error).strip().partition("\n")[0]
                log.warning("A CUDA graph could not be captured (%s). The run continues without it.", reason)

    def capture[Result](self, function: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
        """Record the kernels of `function`, and return a function that launches them again."""
        graph = torch.cuda.CUDAGraph()
        dtype = get_autocast_dtype(device)
        with (
            torch.cuda.device(device),
            # A graph must not read autocast's cached weights, which are freed when the context exits.
            torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False),
            torch.cuda.stream(torch.cuda.current_stream(device)),  # restores it if the capture fails
        ):
            self._capture_options = self._capture_options or {
                "pool": torch.cuda.graph_pool_handle(),
                "stream": torch.cuda.Stream(),
                "capture_error_mode": "thread_local",  # other threads go on pinning memory
            }
            with torch.cuda.graph(graph, **self._capture_options), _reject_synchronization():
                outputs = function()

        def replay() -> Result:
            graph.replay()
            return outputs

        return replay


@contextmanager
def _reject_synchronization() -> Iterator[None]:
    """Raise before a read-back reaches CUDA. That would leave torch's generator and allocator unusable."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def list_tensors(values: tuple[Any, ...] | list[Any]) -> list[Tensor]:
    tensors: list[Tensor] = []

    def collect_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    for value in values:
        map_tensors(value, collect_tensor)
    return tensors


def describe_call(function: Callable[..., Any], tensors: list[Tensor]) -> Hashable:
    """Return what two calls must share for one graph to serve both."""
    device = tensors[0].device
    signatures = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
    return function.__name__, device, get_autocast_dtype(device), signatures
