"""A checkpoint in the Hub's layout: tensors in model.safetensors, and all other values in config.json."""

import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from lightning_utilities import apply_to_collection
from safetensors import SafetensorError
from torch import Tensor

from vrdzoo.errors import InputError
from vrdzoo.files import write_atomically, write_json
from vrdzoo.storage.locations import CONFIG_FILE, WEIGHTS_FILE, read_config

# In config.json, {REFERENCE_KEY: name} refers to a tensor that is not a direct value of the state dict.
REFERENCE_KEY = "$tensor"
CHECKSUM_KEY = "weights_crc32"  # in config.json, because safetensors has no checksum


def write_model_directory(content: dict[str, Any], directory: Path) -> None:
    """Write a checkpoint's content. Weights keep their state-dict keys, so other tools can read them."""
    state_dict = content["state_dict"]
    tensors = {key: value for key, value in state_dict.items() if isinstance(value, Tensor)}
    non_tensor_state = {key: value for key, value in state_dict.items() if key not in tensors}

    def replace_with_reference(tensor: Tensor) -> dict[str, str]:
        name = f"{REFERENCE_KEY}.{len(tensors)}"
        tensors[name] = tensor
        return {REFERENCE_KEY: name}

    config = apply_to_collection(content | {"state_dict": non_tensor_state}, Tensor, replace_with_reference)
    # Clone the tensors, because safetensors rejects shared memory and the channels-last format.
    contiguous_tensors = {
        key: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    with write_atomically(directory / WEIGHTS_FILE) as temporary_path:
        weights_bytes = safetensors.torch.save(contiguous_tensors, {"format": "pt"})
        temporary_path.write_bytes(weights_bytes)
        write_json(directory / CONFIG_FILE, config | {CHECKSUM_KEY: zlib.crc32(weights_bytes)})


def read_model_directory(directory: Path) -> dict[str, Any]:
    """Return the checkpoint content that `write_model_directory` wrote, after verifying its checksum."""
    config = read_config(directory, directory)
    weights_path = directory / WEIGHTS_FILE
    try:
        weights_bytes = weights_path.read_bytes()
        if CHECKSUM_KEY in config and config[CHECKSUM_KEY] != zlib.crc32(weights_bytes):
            raise SafetensorError(f"its CRC-32 is not {CHECKSUM_KEY}")
        tensors = safetensors.torch.load(weights_bytes)
        content = _resolve_references(config, tensors)
        state_dict = tensors | content["state_dict"]  # Only the unreferenced tensors are left in `tensors`.
        return content | {"state_dict": state_dict}
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise InputError(
            f"{weights_path} is missing, damaged or does not match its {CONFIG_FILE} ({error}). "
            "Copy both again."
        ) from None


def _resolve_references(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return the JSON `value` with each reference replaced by its tensor, which is popped from `tensors`."""
    if isinstance(value, list):
        return [_resolve_references(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if REFERENCE_KEY in value:
        return tensors.pop(value[REFERENCE_KEY])
    return {key: _resolve_references(item, tensors) for key, item in value.items()}
