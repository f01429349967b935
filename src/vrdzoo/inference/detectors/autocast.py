"""Running one part of a detector in bf16, while its box and class heads stay in fp32."""

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from vrdzoo.backbones.pretrained import cast_linear_layers
from vrdzoo.structures.precision import Precision, uses_bf16


class AutocastModule(nn.Module):
    """Wraps a frozen module whose first argument is the images [B, 3, H, W]. Its outputs are in fp32."""

    def __init__(self, module: nn.Module, precision: Precision) -> None:
        super().__init__()
        self.module = module
        self.precision: Precision = precision
        self.training = module.training
        self._bf16_copies: dict[torch.device, nn.Module] = {}  # autocast would cast the weights at every call

    def get_runtime_module(self, device: torch.device) -> nn.Module:
        if not uses_bf16(self.precision, device.type):
            return self.module
        if device not in self._bf16_copies:
            self._bf16_copies = {device: cast_linear_layers(self.module, torch.bfloat16)}
        return self._bf16_copies[device]

    def forward(self, pixel_values: Tensor, *args: object, **kwargs: object) -> object:
        module = self.get_runtime_module(pixel_values.device)
        pixel_values = pixel_values.contiguous(memory_format=torch.channels_last)
        with torch.autocast(pixel_values.device.type, torch.bfloat16, enabled=module is not self.module):
            outputs = module(pixel_values, *args, **kwargs)
        return apply_to_collection(outputs, Tensor, _upcast_to_float32)


def _upcast_to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor  # masks keep their dtype
