"""A CUDA graph's semantics on a CPU, so that tests can run the code that a GPU runs."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vrdzoo.structures import cuda_graphs

# On a GPU, these make the host wait for the device, or copy from unpinned memory.
SYNCHRONIZING_OPERATORS = (
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select"),
    *("_unique2", "unique_dim", "lift_fresh"),
)
READ_BACK_METHODS = (
    "cpu",
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "nonzero",
    "unique",
    "equal",
)


def list_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def get_address(tensor):
    return tensor.untyped_storage().data_ptr()


class Recording(TorchDispatchMode):
    """Records operators with their tensors. Like a graph, it fixes every address and every Python value."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        name = operator.overloadpacket.__name__
        has_mask_index = name == "index" and any(x.dtype == torch.bool for x in list_tensors(arguments[1]))
        if name in SYNCHRONIZING_OPERATORS or has_mask_index:
            raise RuntimeError(f"{name} is not permitted during a capture")
        if torch.Tag.inplace_view in operator.tags:  # it changes no data
            return operator(*arguments, **options)
        if operator._schema.is_mutable:
            self.overwritten.append((arguments[0].detach(), arguments[0].clone()))
        outputs = operator(*arguments, **options)
        call = torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.Tensor.detach, (arguments, options, outputs)
        )
        self.calls.append((operator, *call))
        return outputs

    @torch.no_grad()
    def undo_writes(self):
        for tensor, previous_values in reversed(self.overwritten):
            tensor.copy_(previous_values)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for operator, arguments, options, outputs in self.calls:
            results = operator(*arguments, **options)
            for buffer, result in zip(list_tensors(outputs), list_tensors(results), strict=True):
                if get_address(buffer) != get_address(result):
                    buffer.copy_(result)


def reject_read_back(*_):
    raise RuntimeError("reading a tensor is not permitted during a capture")


def capture_on_cpu(self, function, device):
    with (
        torch.random.fork_rng([]),
        patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),  # transformers asks this
        patch.multiple(torch.Tensor, tolist=reject_read_back, numpy=reject_read_back),
        Recording() as recording,
    ):
        outputs = function()
    recording.undo_writes()

    def replay():
        recording.replay()
        return outputs

    return replay


def enable_static_shapes(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "STATIC_SHAPE_DEVICE_TYPES", {"cpu", "cuda"})
    capture_on_gpu = cuda_graphs.GraphCache.capture

    def capture(self, function, device):
        return (capture_on_cpu if device.type == "cpu" else capture_on_gpu)(self, function, device)

    monkeypatch.setattr(cuda_graphs.GraphCache, "capture", capture)


class ReadBackLog(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in READ_BACK_METHODS and arguments[0].numel():
            self.names.append(function.__name__)
        return function(*arguments, **options or {})


@contextmanager
def list_read_backs():
    """Yield the names of the calls that would make the host wait for a GPU."""
    with ReadBackLog() as log:
        yield log.names
