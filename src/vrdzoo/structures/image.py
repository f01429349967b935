"""Lazily decoded images: pixels are read only when a feature is missing from the cache."""

import copy
import hashlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from vrdzoo.errors import InputError
from vrdzoo.files import AnyPath
from vrdzoo.structures.image_conversion import convert_array_to_image, convert_to_8_bit
from vrdzoo.structures.image_signature import compute_signature
from vrdzoo.structures.scene import Box

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 150_000_000
PLACEHOLDER_SIZE = (224, 224)
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".jp2", ".ppm", ".pgm", ".pnm", ".tga"),
    *HEIF_SUFFIXES,
)
TRANSPOSED_ORIENTATIONS = {5, 6, 7, 8}  # EXIF orientations that swap width and height
# Pillow raises the first three for a corrupt file, and libheif the last two.
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError)
# A caller may pass one unloaded PIL image to several threads, and `Image.load` is not thread-safe.
_LOAD_LOCK = threading.Lock()
type ImageSource = AnyPath | Image.Image | np.ndarray | Tensor

# `LazyImage` enforces MAX_PIXELS, which is above the size at which Pillow starts to warn. The filter has to
# be process-wide: `Image.open` has no per-call limit, `Image.MAX_IMAGE_PIXELS` is global too and would weaken
# the limit for other code, and `warnings.catch_warnings` is not thread-safe, while images are opened in
# threads. test_image.py fails if Pillow's limits or the signature of `Image.open` change.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageMetadata(NamedTuple):
    """The properties of an image as stored, before any EXIF rotation."""

    digest: str  # hash of the content
    width: int
    height: int
    orientation: int  # the EXIF tag, from 1 to 8; 1 means that the stored pixels are upright
    signature: bytes = b""  # see `compute_signature`

    def size(self, upright: bool) -> tuple[int, int]:
        """Return the width and height: after the EXIF rotation if `upright`, otherwise as stored."""
        is_transposed = upright and self.orientation in TRANSPOSED_ORIENTATIONS
        return (self.height, self.width) if is_transposed else (self.width, self.height)


class LazyImage:
    """An image that is decoded on demand.

    Args:
        source: A path, a PIL image, a [height, width, channels] array or a [channels, height, width] tensor.
        upright: Apply the EXIF rotation, as annotation tools do. Benchmark datasets are read as stored.
        metadata: The result of an earlier `read_metadata`, which avoids reading the file again.

    Attributes:
        preloaded: Resized pixels as uint8 [height, width, 3], by their size or by the detector they are for.
        is_placeholder: It stands for a missing file; see `create_placeholder`.
    """

    def __init__(
        self, source: ImageSource, upright: bool = True, metadata: ImageMetadata | None = None
    ) -> None:
        self.source: Path | Image.Image
        if isinstance(source, str | os.PathLike):
            self.source = Path(source).expanduser()
        else:
            self.source = source if isinstance(source, Image.Image) else convert_array_to_image(source)
            if 0 in self.source.size:
                raise InputError(f"An image needs at least one pixel; got the size {self.source.size}.")
        self.upright = upright
        self.metadata = metadata
        self.flipped = False
        self.is_placeholder = False
        self.preloaded: dict[tuple[int, int] | str, Tensor] = {}

    @classmethod
    def create_placeholder(cls) -> "LazyImage":
        """Return a gray image. Every missing file gets the same one, so a backbone runs on it only once."""
        metadata = ImageMetadata("placeholder", *PLACEHOLDER_SIZE, orientation=1)
        image = cls(Image.new("RGB", PLACEHOLDER_SIZE, "gray"), metadata=metadata)
        image.is_placeholder = True
        return image

    def flip(self) -> "LazyImage":
        """Return a horizontally flipped copy, without decoding the pixels."""
        flipped_image = copy.copy(self)
        flipped_image.flipped = not self.flipped
        flipped_image.preloaded = {}
        return flipped_image

    def compute_cache_key(self) -> str:
        """Return a key that changes whenever the pixels that `open` returns change."""
        digest = self.metadata.digest if self.metadata else self._compute_digest()
        # Preloading may resize with torch, which rounds a few pixels otherwise than Pillow does.
        return f"{digest} {self.upright} {self.flipped}" + (" preloaded" if self.preloaded else "")

    def size(self) -> tuple[int, int]:
        """Return the width and height of the image that `open` returns."""
        return self.read_header().size(self.upright)

    def read_header(self) -> ImageMetadata:
        """Return the stored size and the orientation. Only `read_metadata` adds the digest and signature."""
        if self.metadata:
            return self.metadata
        with self._open_source() as image:
            return ImageMetadata("", *image.size, get_orientation(image))

    def read_metadata(self, decodes: bool = True) -> ImageMetadata:
        """Return the complete metadata. This decodes the entire file, so a truncated file raises an error.

        Without `decodes`, the signature stays empty, and only `open` finds a truncated file.
        """
        if self.metadata is None:
            with self._open_source() as image:
                stored_size = image.size
                orientation = get_orientation(image)
                signature = b""
                if decodes and isinstance(self.source, Path):
                    image.draft(None, (1, 1))  # Decode a JPEG at its lowest resolution.
                    signature = compute_signature(convert_to_8_bit(image), stored_size)
            self.metadata = ImageMetadata(self._compute_digest(), *stored_size, orientation, signature)
        return self.metadata

    def open(self, at_least: int | None = None) -> Image.Image:
        """Decode the image to RGB, with transparent pixels on a white background.

        Args:
            at_least: The minimum width and height that the caller needs. A larger JPEG is then decoded at a
                reduced resolution, which is faster.
        """
        with self._open_source() as image:
            if not isinstance(self.source, Path):
                with _LOAD_LOCK:
                    image.load()
            else:
                image.draft(None, (at_least, at_least) if at_least else None)
                image.load()
            if self.upright and get_orientation(image) != 1:
                image = ImageOps.exif_transpose(image)
            image = convert_to_8_bit(image)
            if image.has_transparency_data:
                background = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(background, image.convert("RGBA"))
            if image.mode != "RGB" or image is self.source:  # never return the caller's own image
                image = image.convert("RGB")
        return ImageOps.mirror(image) if self.flipped else image

    def _compute_digest(self) -> str:
        """Hash the bytes of the file, or the size and pixels of an in-memory image."""
        if isinstance(self.source, Path):
            with self._translate_errors(), self.source.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:32]
        image = self.open()
        return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:32]

    @contextmanager
    def _open_source(self) -> Iterator[Image.Image]:
        """Yield the source as a PIL image. For a file, only the header has been read at that point."""
        with self._translate_errors():
            if not isinstance(self.source, Path):
                yield self.source
                return
            if self.source.suffix.lower() in HEIF_SUFFIXES:
                register_heif_format()
            with Image.open(self.source) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise file and decoder errors as an `InputError` that names the source."""
        try:
            yield
        except InputError:
            raise
        except FileNotFoundError:
            raise InputError(f"{self.source}: no such image file. Restore it or correct its path.") from None
        except Image.DecompressionBombError:
            raise InputError(f"{self.source}: over {MAX_PIXELS:,} pixels. Scale it down.") from None
        except _DECODING_ERRORS as error:
            raise InputError(f"{self.source}: not a readable image ({error}). Replace it.") from None


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@cache
def register_heif_format() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if the tag is missing or invalid."""
    # Pillow rotates a TIFF itself, and its size is already the rotated one.
    orientation = 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def map_to_stored_frame(normalized_box: Box, orientation: int) -> Box:
    """Map a box from the upright image to the stored one. Coordinates are fractions of the image's size."""
    x0, y0, x1, y1 = normalized_box
    if orientation in TRANSPOSED_ORIENTATIONS:
        x0, y0, x1, y1 = y0, x0, y1, x1
    if orientation in (2, 3, 7, 8):
        x0, x1 = 1 - x1, 1 - x0
    if orientation in (3, 4, 6, 7):
        y0, y1 = 1 - y1, 1 - y0
    return x0, y0, x1, y1
