"""A detector's image processor, split into a resize of uint8 pixels and a normalization on the device."""

from typing import Any

import torch
from torch import Tensor

from vrdzoo.backbones.padding import Shape, round_up
from vrdzoo.backbones.preprocessing import normalize_pixels, resize_pixels

MIN_INPUT_SIZE = 32  # of the shortest edge after resizing; a processor may round a smaller one to 0
RESNET_STRIDE = 32
BUCKET_ASPECT_RATIOS = (1, 4 / 3, 3 / 2)  # those of most cameras; the processor's limit is one more
PROBE_SHAPE = (48, 80, 3)


class DetectorPreprocessor:
    """Wraps a `transformers` image processor.

    Attributes:
        is_separable: Whether `resize` and then `normalize` give the processor's output. They do not if it
            also pads or crops, as OWLv2's does; `process` is then the only way.
    """

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        normalizes = getattr(processor, "do_normalize", False)
        self.mean = torch.tensor(processor.image_mean if normalizes else 0.0).expand(3)
        self.std = torch.tensor(processor.image_std if normalizes else 1.0).expand(3)
        self.is_separable = self._check_separable()

    def to(self, device: torch.device) -> None:
        self.mean, self.std = self.mean.to(device), self.std.to(device)

    def resize(self, pixels: Tensor) -> Tensor:
        """uint8 [height, width, 3] to the same at the detector's input size."""
        processor = self.processor
        channels_first = self._stretch_thin_image(pixels).permute(2, 0, 1)
        resized = processor.resize(channels_first, size=processor.size, resample=processor.resample)
        return resized.permute(1, 2, 0).contiguous()

    def normalize(self, pixels: Tensor) -> Tensor:
        """uint8 [B, height, width, 3] to the model's input [B, 3, height, width]."""
        return normalize_pixels(pixels, self.mean, self.std)

    def process(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the processor's "pixel_values" [1, 3, H, W] and, if it pads, "pixel_mask" [1, H, W]."""
        channels_first = self._stretch_thin_image(pixels).permute(2, 0, 1)
        return self.processor(images=channels_first, input_data_format="channels_first", return_tensors="pt")

    def get_bucket(self, shape: Shape) -> Shape:
        """Return the shape to pad a resized image to: one of seven, by its orientation and aspect ratio."""
        size = self.processor.size
        if not (size.shortest_edge and size.longest_edge):
            return round_up(shape[0], RESNET_STRIDE), round_up(shape[1], RESNET_STRIDE)
        lengths = [*(round(size.shortest_edge * ratio) for ratio in BUCKET_ASPECT_RATIOS), size.longest_edge]
        padded_lengths = sorted(round_up(length, RESNET_STRIDE) for length in lengths)
        height, width = (
            next((length for length in padded_lengths if length >= side), round_up(side, RESNET_STRIDE))
            for side in shape
        )
        return height, width

    def _stretch_thin_image(self, pixels: Tensor) -> Tensor:
        """Boxes are fractions of the image size, so stretching does not move them."""
        height, width, _ = pixels.shape
        size = self.processor.size
        max_input_size = size.longest_edge or size.max_width
        min_size = max(height, width) * MIN_INPUT_SIZE // max_input_size if max_input_size else 0
        if min(height, width) >= min_size:
            return pixels
        return resize_pixels(pixels, (max(width, min_size), max(height, min_size)))

    def _check_separable(self) -> bool:
        probe = torch.randint(256, PROBE_SHAPE, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        expected = self.process(probe)["pixel_values"]
        try:
            actual = self.normalize(self.resize(probe)[None])
        except (AttributeError, RuntimeError, TypeError, ValueError):  # its `resize` has another interface
            return False
        return actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-4)
