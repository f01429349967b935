"""Running images of different sizes through a convolutional network in one batch, with unchanged outputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vrdzoo.structures.batch import move_to_device

type Shape = tuple[int, int]  # height and width


class PaddedImages(NamedTuple):
    pixels: Tensor  # uint8 [B, height, width, 3], with each image in the top left corner
    shapes: Tensor  # [B, 2] each image's own height and width

    def build_mask(self) -> Tensor:
        """Return [B, height, width], true on the images and false on the padding."""
        _, height, width, _ = self.pixels.shape
        is_image_row = torch.arange(height, device=self.pixels.device) < self.shapes[:, :1]
        is_image_column = torch.arange(width, device=self.pixels.device) < self.shapes[:, 1:]
        return is_image_row[:, :, None] & is_image_column[:, None, :]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def iterate_padded_batches(
    images: Sequence[Tensor],
    get_bucket: Callable[[Shape], Shape],
    batch_sizes: Sequence[int],
    device: torch.device,
) -> Iterator[tuple[tuple[int, ...], PaddedImages]]:
    """Yield the indices of images [height, width, 3] that share a bucket, and their batch on `device`.

    A batch is filled with black images up to the smallest of the ascending `batch_sizes` that holds it.
    """
    indices_by_bucket = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_bucket[get_bucket((image.shape[0], image.shape[1]))].append(index)
    for bucket, bucket_indices in indices_by_bucket.items():
        for indices in batched(bucket_indices, batch_sizes[-1]):
            batch_size = next(size for size in batch_sizes if size >= len(indices))
            shapes = [images[index].shape[:2] for index in indices]
            if shapes == [bucket] * batch_size:
                rows = [move_to_device(images[index], device) for index in indices]
                pixels = torch.stack(rows) if batch_size > 1 else rows[0][None]
            else:
                pixels = torch.zeros(batch_size, *bucket, 3, dtype=torch.uint8, device=device)
                for row, (index, (height, width)) in enumerate(zip(indices, shapes, strict=True)):
                    pixels[row, :height, :width] = move_to_device(images[index], device)
            all_shapes = torch.tensor([*shapes, *[bucket] * (batch_size - len(indices))])
            yield indices, PaddedImages(pixels, move_to_device(all_shapes, device))


@contextmanager
def mask_padding(net: nn.Module, mask: Tensor) -> Iterator[None]:
    """Zero the padding in the input of every layer of a ResNet or a VGG that reads neighboring locations.

    A convolution pads with zeros itself, and a max pooling follows a ReLU, so each image gets the outputs
    that it would get alone. The sides of `mask` [B, height, width] must be multiples of the net's stride.
    """

    def zero_padding(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (features,) = inputs
        stride = mask.shape[1] // features.shape[2]
        return features * mask[:, None, ::stride, ::stride]

    with ExitStack() as hooks:
        for layer in net.modules():
            if isinstance(layer, nn.Conv2d | nn.MaxPool2d) and layer.padding not in (0, (0, 0)):
                hooks.enter_context(layer.register_forward_pre_hook(zero_padding))
        yield
