"""State dicts that reference frozen Hub weights instead of copying them."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from vrdzoo.backbones.pretrained import PretrainedEncoder
from vrdzoo.storage.migrations import migrate_state_dict

type StateDict = dict[str, Any]  # tensors, and the extra state of a module such as the frequency table


def find_encoders(module: nn.Module) -> dict[str, PretrainedEncoder]:
    """Return the pretrained encoders, by the state-dict prefix of their weights."""
    return {
        f"{name}.net.": submodule
        for name, submodule in module.named_modules()
        if isinstance(submodule, PretrainedEncoder)
    }


def get_full_state_dict(module: nn.Module) -> StateDict:
    """Return the state dict including the Hub weights, which a head's own `state_dict` omits."""
    return nn.Module.state_dict(module)


def remove_hub_weights(module: nn.Module, state_dict: StateDict) -> None:
    prefixes = tuple(prefix for prefix, encoder in find_encoders(module).items() if encoder.has_hub_weights)
    for key in [key for key in state_dict if key.startswith(prefixes)]:
        del state_dict[key]


def load_with_hub_weights(
    module: nn.Module, state_dict: Mapping[str, Any], strict: bool, assign: bool
) -> Any:
    """Load `state_dict`. An encoder that it omits keeps its Hub weights."""
    full_state_dict = dict(state_dict)
    encoders = find_encoders(module)
    for prefix, encoder in encoders.items():
        if any(key.startswith(prefix) for key in state_dict):
            encoder.mark_replaced()
        elif encoder.has_hub_weights:
            full_state_dict |= encoder.net.state_dict(prefix=prefix)
    incompatible_keys = nn.Module.load_state_dict(module, full_state_dict, strict, assign)
    for encoder in encoders.values():
        encoder.record_weights()
    return incompatible_keys


def upgrade_state_dict(module: nn.Module, state_dict: StateDict, format_version: int) -> StateDict:
    """Return a stored state dict with the keys of this release of vrdzoo, and of `transformers`."""
    state_dict = migrate_state_dict(state_dict, format_version, get_full_state_dict(module).keys())
    for prefix, encoder in find_encoders(module).items():
        keys = [key for key in state_dict if key.startswith(prefix)]
        encoder_weights = encoder.rename_weights(
            {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
        )
        state_dict |= {prefix + key: weight for key, weight in encoder_weights.items()}
    return state_dict
