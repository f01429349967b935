"""Conversion of arrays, tensors and high-bit-depth images to 8-bit PIL images."""

from typing import Any

import numpy as np
from PIL import Image

from vrdzoo.errors import InputError


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Rescale a 16-bit or 32-bit grayscale image to 0-255, and return any other image unchanged.

    Pillow's `convert` would clip the values instead. A 32-bit file does not store its white level, so the
    smallest of 1, 255 and 65535 that covers the pixel values is used.

    Raises:
        ValueError: No white level covers the pixel values.
    """
    if image.mode[0] not in "IF":
        return image
    pixels = np.asarray(image, np.float32)
    min_value = pixels.min()
    max_value = pixels.max()
    candidate_levels = [65535] if image.mode.startswith("I;16") else [1, 255, 65535]
    # Allow a 10% margin, because resampling leaves float pixels slightly outside their range.
    white_levels = [
        level for level in candidate_levels if min_value >= -0.1 * level and max_value <= 1.1 * level
    ]
    if not white_levels or (min_value < 0 and white_levels[0] > 1):
        raise ValueError(f"its values range from {min_value:g} to {max_value:g}; scale them to 0-255")
    scaled_pixels = pixels * (255 / white_levels[0])
    return Image.fromarray(scaled_pixels.round().clip(0, 255).astype(np.uint8))


def convert_array_to_image(array: Any) -> Image.Image:
    """Convert a [height, width, channels] array or a [channels, height, width] tensor to a PIL image.

    The channel axis has size 1, 3 or 4, or is absent. Integers range from 0 to 255, and floats from 0 to 1.
    """
    is_tensor = hasattr(array, "is_floating_point")  # An isinstance check would have to import torch.
    if is_tensor:
        tensor = array.float() if array.is_floating_point() else array
        array = tensor.numpy(force=True)
    try:
        pixels = np.asarray(array)
    except ValueError:  # The rows have unequal lengths.
        pixels = np.asarray(array, object)
    input_shape = list(pixels.shape)

    if is_tensor and pixels.ndim == 3:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim == 2:
        pixels = pixels[..., None]

    is_float = pixels.dtype.kind == "f"
    is_numeric = pixels.dtype.kind in "fiu"
    has_image_shape = pixels.ndim == 3 and pixels.size > 0 and pixels.shape[2] in (1, 3, 4)
    white_level = 1 if is_float else 255
    if not (has_image_shape and is_numeric and pixels.min() >= 0 and pixels.max() <= white_level):
        raise InputError(
            "An image is a path, a PIL image, a [height, width, channels] array or a [channels, height, "
            f"width] tensor, as uint8 or floats from 0 to 1; got {input_shape} of {pixels.dtype}."
        )

    if is_float:
        pixels = (pixels * 255).round()
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return Image.fromarray(pixels.astype(np.uint8))
