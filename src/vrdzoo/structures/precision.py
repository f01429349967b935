"""Choosing between fp32 and bf16. Emulated bf16 is slower than fp32, so it is never the default."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from vrdzoo.errors import InputError

Precision = Literal["auto", "32", "bf16"]  # auto: bf16 where the hardware supports it natively
AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}  # by Lightning's names
PRECISION_NAMES: dict[str, Precision] = {
    "auto": "auto",
    "32": "32",
    "32-true": "32",
    "bf16": "bf16",
    "bf16-mixed": "bf16",
}


def parse_precision(value: object) -> Precision:
    """Validate the `precision` setting of `predict` and `load`. Lightning's spellings are accepted."""
    if str(value) not in PRECISION_NAMES:
        raise InputError(f"precision must be auto, 32 or bf16; got {value!r}.")
    return PRECISION_NAMES[str(value)]


def has_bf16(device_type: str) -> bool:
    """Return whether the device type computes in bf16 natively."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    is_native = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return device_type == "cpu" and is_native and torch.backends.mkldnn.is_available()


def uses_bf16(precision: Precision, device_type: str) -> bool:
    return precision == "bf16" or (precision == "auto" and has_bf16(device_type))


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


@contextmanager
def disable_tf32() -> Iterator[None]:
    """By default, a GPU convolves fp32 with a mantissa of 10 bits."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


@contextmanager
def disable_autocast(device: torch.device) -> Iterator[None]:
    if device.type == "meta":  # which has no autocast
        yield
        return
    with torch.autocast(device.type, enabled=False):
        yield
