"""Decoding each image once, in threads that run ahead of the networks."""

import copy
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torch import Tensor
from torchvision.io import decode_jpeg, read_file

from vrdzoo.backbones.preprocessing import Preprocessing, convert_to_tensor, resize_image, resize_pixels
from vrdzoo.inference.detectors.hub_detector import Detector
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import LazyImage

MAX_THREADS = 12  # beyond this, they only wait for the GIL


@dataclass
class ImagePreloader:
    """Resizes one decoded image for the detector and for each backbone. The full size is then freed."""

    preprocessings: Sequence[Preprocessing]
    detector: Detector | None
    allows_reduced_jpeg: bool  # for the backbones; see `decode_image`
    is_exact: bool  # resize for the backbones with Pillow, as in training, even after the detector's decode
    pins_memory: bool

    def __call__(self, example: Example) -> Example:
        """Return the example with its `photo.preloaded` filled.

        After any error it is returned unchanged: the step that needs the pixels then reports the error.
        """
        if self.detector or (self.preprocessings and example.scene.objects):
            with suppress(Exception):
                return self._preload(example)
        return example

    def _preload(self, example: Example) -> Example:
        image = copy.copy(example.photo)
        sizes = {x.size or x.compute_size(image.size()) for x in self.preprocessings}
        min_sizes = [2 * min(size) if self.allows_reduced_jpeg else None for size in sizes]
        if self.detector:
            min_sizes.append(self.detector.min_decoded_size)
        min_size = None if None in min_sizes else max(filter(None, min_sizes))
        if self.detector:
            pixels = decode_pixels(image, min_size)
            image.preloaded = {size: self._resize_for_backbone(pixels, size) for size in sizes}
            image.preloaded[self.detector.name] = self.detector.preprocessor.resize(pixels)
        else:  # converting the full size to a tensor would hold the GIL
            decoded = image.open(min_size)
            image.preloaded = {size: resize_image(decoded, size) for size in sizes}
        if self.pins_memory:
            image.preloaded = {key: resized.pin_memory() for key, resized in image.preloaded.items()}
        return Example(example.scene, image)

    def _resize_for_backbone(self, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        if self.is_exact:
            return resize_image(Image.fromarray(pixels.numpy()), size)
        return resize_pixels(pixels, size)


def decode_pixels(image: LazyImage, min_size: int | None) -> Tensor:
    """Return `image.open(min_size)` as uint8 [height, width, 3].

    For a plain JPEG, torchvision gives the same pixels without holding the GIL.
    """
    header = image.read_header()
    is_reduced = min_size is not None and min(header.width, header.height) >= 2 * min_size
    is_jpeg = isinstance(image.source, Path) and image.source.suffix.lower() in (".jpg", ".jpeg")
    if is_jpeg and header.orientation == 1 and not (is_reduced or image.flipped):
        with suppress(RuntimeError):  # Pillow reads another format, or reports the error
            pixels = decode_jpeg(read_file(str(image.source)))
            if len(pixels) == 3:
                return pixels.permute(1, 2, 0)
    return convert_to_tensor(image.open(min_size))


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], lookahead: int
) -> Iterator[Result]:
    """Like `map`, but threads compute up to `lookahead` results before they are requested."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(max(1, min(MAX_THREADS, core_count - 1)))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > lookahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
