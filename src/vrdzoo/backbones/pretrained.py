"""The base of pretrained encoders, which stay frozen and which checkpoints reference instead of copying."""

import copy
import hashlib
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from vrdzoo.backbones.convolutions import build_faster_convolution
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.structures.cuda_graphs import GraphCache
from vrdzoo.structures.precision import get_autocast_dtype

WEIGHT_SAMPLE_SIZE = 16  # the leading values of each parameter that show whether it has changed
DEFAULT_BATCH_NORM_EPSILON = 1e-5


def _copy_sharing_weights(net: nn.Module, replacements: dict[int, object]) -> nn.Module:
    """Copy the modules but not their tensors. `replacements` maps ids of tensors or layers to substitutes."""
    shared_tensors: dict[int, object] = {id(tensor): tensor for tensor in (*net.parameters(), *net.buffers())}
    return copy.deepcopy(net, shared_tensors | replacements)


@torch.inference_mode(False)  # a copy that is made during validation must work in training too
def cast_linear_layers(net: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return a copy whose convolutions and linear layers have `dtype`. It shares the other weights."""
    layers = [layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    weights = [weight for layer in layers for weight in layer.parameters()]
    return _copy_sharing_weights(
        net, {id(weight): nn.Parameter(weight.detach().to(dtype), requires_grad=False) for weight in weights}
    )


def replace_convolutions(net: nn.Module) -> nn.Module:
    """Return a weight-sharing copy of a frozen net with faster convolutions, or `net` if none applies."""
    replacements: dict[int, object] = {
        id(layer): faster for layer in net.modules() if (faster := build_faster_convolution(layer))
    }
    return _copy_sharing_weights(net, replacements) if replacements else net


def fold_batch_norms(net: nn.Module) -> nn.Module:
    """Merge each batch norm into the convolution before it, which also freezes its statistics."""
    for parent in list(net.modules()):
        for (_, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            # The frozen batch norm of transformers' detectors has its own class, and no `eps`.
            is_batch_norm = type(norm) is nn.BatchNorm2d or type(norm).__name__.endswith("FrozenBatchNorm2d")
            if isinstance(conv, nn.Conv2d) and is_batch_norm:
                tensors = dict(norm.named_parameters()) | dict(norm.named_buffers())
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight,
                    conv.bias,
                    tensors["running_mean"],
                    tensors["running_var"],
                    getattr(norm, "eps", DEFAULT_BATCH_NORM_EPSILON),
                    tensors.get("weight"),
                    tensors.get("bias"),
                )
                setattr(parent, norm_name, nn.Identity())
    return net


class PretrainedEncoder(nn.Module):
    """Wraps a library's `net`. `description` must name all that affects its outputs but weights."""

    def __init__(self, net: nn.Module, description: str, finetune: bool) -> None:
        super().__init__()
        self.net: Any = net.requires_grad_(finetune).eval()
        self.description = description
        self.keeps_dropout = False  # in training, even while frozen
        self._has_hub_weights = not finetune
        self._cache_source: str | None = None
        self._runtime_nets: dict[torch.dtype | None, nn.Module] = {}  # by autocast dtype
        self.graphs = GraphCache()  # of the runtime nets
        self.record_weights()

    @property
    def finetune(self) -> bool:
        """Whether any weight trains, by the head's settings or by a later `requires_grad_`."""
        return any(parameter.requires_grad for parameter in self._net_parameters)

    @property
    def has_hub_weights(self) -> bool:
        self._detect_weight_changes()
        return self._has_hub_weights

    @property
    def weight(self) -> Tensor:
        """The first parameter, for its device and dtype."""
        return next(self.net.parameters())

    @property
    def cache_source(self) -> str:
        """The identifier of this encoder and its weights in the feature cache."""
        self._detect_weight_changes()
        if self._cache_source is None:
            digest = hashlib.sha256()
            for tensor in self.net.state_dict().values():
                digest.update(tensor.cpu().float().contiguous().numpy().data)
            self._cache_source = f"{self.description} weights={digest.hexdigest()[:16]}"
        return self._cache_source

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for net in (self.net, *self._runtime_nets.values()):
            net.train(mode and (self.finetune or self.keeps_dropout))
        return self

    def get_runtime_net(self) -> Any:
        """Return the net to call: if frozen, a faster copy. Autocast would cast the weights at every call."""
        if torch.compiler.is_compiling():
            return self.net
        self._detect_weight_changes()
        if self.finetune:
            return self.net
        dtype = get_autocast_dtype(self.weight.device)
        if dtype not in self._runtime_nets:
            runtime_net = cast_linear_layers(self.net, dtype) if dtype else replace_convolutions(self.net)
            self._runtime_nets[dtype] = runtime_net
        return self._runtime_nets[dtype]

    def validate_cache_source(self, source: str | None) -> None:
        """Reject cached features, which have no gradient, if the net trains."""
        if source is not None and self.finetune:
            raise InputError(
                "A backbone was unfrozen after its DataLoader was built, which still serves cached features. "
                "Unfreeze it before `fit`, or give the Trainer reload_dataloaders_every_n_epochs=1."
            )

    def rename_weights(self, stored_weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return weights of `net` under its current keys. `transformers` knows its own earlier names."""
        if not hasattr(self.net, "from_pretrained") or stored_weights.keys() <= self.net.state_dict().keys():
            return stored_weights
        with torch.random.fork_rng([]):
            net, loading_info = self.net.from_pretrained(
                None, config=self.net.config, state_dict=stored_weights, output_loading_info=True
            )
        if unknown_keys := sorted(loading_info["unexpected_keys"]):
            raise InputError(
                "This release of transformers does not know the checkpoint's "
                f"{format_truncated_list(unknown_keys, 3)} in a {type(net).__name__}. "
                "Upgrade transformers to the release that trained it, or a later one."
            )
        missing_keys = loading_info["missing_keys"]
        return {key: weight for key, weight in net.state_dict().items() if key not in missing_keys}

    def mark_replaced(self) -> None:
        """Call this when other weights are loaded."""
        self._has_hub_weights = False
        self._cache_source = None
        self._discard_runtime_nets()

    def record_weights(self) -> None:
        """Take the current weights as the reference for later in-place changes."""
        self._net_parameters = list(self.net.parameters())  # walking the modules at each call would be slow
        self._weight_version = self._get_weight_version()
        self._weight_sample = self._sample_weights()

    def _discard_runtime_nets(self) -> None:
        self._runtime_nets = {}
        self.graphs.clear()

    def _get_weight_version(self) -> int:
        """torch increments a tensor's version at every in-place write."""
        return sum(parameter._version for parameter in self._net_parameters if not parameter.is_inference())

    def _sample_weights(self) -> Tensor:
        return torch.cat(
            [parameter.detach().flatten()[:WEIGHT_SAMPLE_SIZE].float() for parameter in self._net_parameters]
        )

    def _detect_weight_changes(self) -> None:
        if self.finetune:
            self.mark_replaced()
        elif self._get_weight_version() != self._weight_version:
            # DDP's broadcast also writes in place, with the same values.
            self._has_hub_weights &= torch.equal(self._sample_weights(), self._weight_sample)
            self._cache_source = None
            self._discard_runtime_nets()
            self.record_weights()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and `cuda` all call this. It discards what depends on the device or the dtype."""
        self._detect_weight_changes()
        dtype, device = self.weight.dtype, self.weight.device
        super()._apply(fn, recurse)
        if (self.weight.dtype, self.weight.device) != (dtype, device):
            self._discard_runtime_nets()
        if self.weight.dtype != dtype:  # half precision rounds the weights irreversibly
            self._cache_source = None
        self.record_weights()
        return self
