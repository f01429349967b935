"""Decoding and resizing images for a backbone, and the cache keys of the results."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from vrdzoo.backbones.batching import map_in_threads
from vrdzoo.backbones.cache import CacheNamespace, FeatureRequest
from vrdzoo.structures.image import LazyImage

MIN_IMAGE_SIZE = 32


class Preprocessing(Struct, frozen=True):
    """How images are resized, always bilinearly. An ONNX file stores these fields in its metadata."""

    size: tuple[int, int] | None = None  # a fixed width and height, which overrides the next four
    long_side: int = 0  # the maximum
    short_side: int | None = None  # scale to this, as far as `long_side` allows; None: only shrink
    multiple: int = 1  # round each side to a multiple of this
    least_side: int | None = None  # without `short_side`, enlarge a smaller short side to this
    crops: bool = False  # the input is each pair's union box, not the full image

    def compute_size(self, image_size: Sequence[float]) -> tuple[int, int]:
        """Return the width and height to which an image of `image_size` is resized."""
        if self.size:
            return self.size
        short_side = self.short_side or max(min(image_size), self.least_side or 0)
        scale = min(self.long_side / max(image_size), short_side / min(image_size))
        if self.multiple > 1:
            width, height = (max(2, round(x * scale / self.multiple)) * self.multiple for x in image_size)
        else:
            width, height = (max(MIN_IMAGE_SIZE, int(x * scale + 1e-6)) for x in image_size)
        return width, height


def convert_to_tensor(image: Image.Image) -> Tensor:
    """Return uint8 [height, width, 3]."""
    return torch.from_numpy(np.array(image))


def resize_image(image: Image.Image, size: tuple[int, int]) -> Tensor:
    """Return uint8 [height, width, 3]."""
    return convert_to_tensor(image.resize(size, Image.Resampling.BILINEAR))


def decode_image(image: LazyImage, size: tuple[int, int], allows_reduced_jpeg: bool) -> Tensor:
    """Return uint8 [height, width, 3] of `size`.

    Decoding a large JPEG at only twice that size changes features less than half precision does.
    """
    if size in image.preloaded:
        return image.preloaded[size]
    return resize_image(image.open(2 * min(size) if allows_reduced_jpeg else None), size)


def resize_pixels(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize uint8 [height, width, 3] five times as fast as `resize_image`, and to within 1 of its values."""
    resized = F.interpolate(pixels[None].permute(0, 3, 1, 2), size[::-1], mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).contiguous()


def normalize_pixels(pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """uint8 [B, height, width, 3] to [B, 3, height, width], in channels-last memory format."""
    width = pixels.shape[2]
    rows = pixels.flatten(2).to(mean.dtype)  # a CPU broadcasts over rows ten times as fast as over 3 channels
    rows = rows.sub_((255 * mean.flatten()).repeat(width)).div_((255 * std.flatten()).repeat(width))
    return rows.view(pixels.shape).permute(0, 3, 1, 2)


def crop_image(image: Image.Image, unit_box: Sequence[float], size: tuple[int, int]) -> Tensor:
    """Return the region of `unit_box`, rounded to pixels, as uint8 [height, width, 3] of `size`."""
    x0, y0, x1, y1 = (round(value * extent) for value, extent in zip(unit_box, image.size * 2, strict=True))
    return resize_image(image.crop((x0, y0, max(x1, x0 + 1), max(y1, y0 + 1))), size)


def choose_map_function(images: Sequence[LazyImage]) -> Callable[..., Iterable[Any]]:
    """Return the function that maps a decoding function over `images`. Preloaded ones need no threads."""
    return map if all(image.preloaded for image in images) else map_in_threads


def compute_image_keys(images: list[LazyImage], namespace: CacheNamespace) -> list[str]:
    """Return one cache key per image: its content hash, or its batch index if nothing is stored."""
    if namespace.uses_disk:
        return map_in_threads(LazyImage.compute_cache_key, images)
    return [str(index) for index in range(len(images))]  # hashing can take longer than a GPU's forward pass


def request_image_maps(
    namespace: CacheNamespace, images: list[LazyImage], preprocessing: Preprocessing
) -> FeatureRequest:
    """Request each image's feature map. Heads with the same backbone and sizes share their entries."""

    def load_pixels(index: int) -> Tensor:
        image = images[index]
        size = preprocessing.size or preprocessing.compute_size(image.size())
        return decode_image(image, size, namespace.autocast is not None)

    size_key = preprocessing.size or (preprocessing.long_side, preprocessing.short_side)
    keys = [f"{image_key} {size_key}" for image_key in compute_image_keys(images, namespace)]
    return namespace.request_features(keys, load_pixels, choose_map_function(images))
