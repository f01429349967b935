"""A 64-byte signature of an image's pixels that changes little when the image is re-encoded.

It is a random projection of a thumbnail, so it preserves distances but cannot be inverted.
"""

from functools import cache

import numpy as np
from PIL import Image

BLOCK_SIZE = 8  # JPEG preserves the mean of each 8 x 8 block
THUMBNAIL_SIZE = 32
DIMENSION_COUNT = 32
STEPS_PER_GRAY_LEVEL = 4


@cache
def get_projection() -> np.ndarray:
    """Return the fixed random projection matrix, of shape [THUMBNAIL_SIZE ** 2, DIMENSION_COUNT]."""
    # Unlike Generator, RandomState gives the same stream in every NumPy release.
    signs = np.random.RandomState(0).choice([-1, 1], (THUMBNAIL_SIZE**2, DIMENSION_COUNT))
    return signs.astype(np.float32) / THUMBNAIL_SIZE


def compute_signature(image: Image.Image, full_size: tuple[int, int]) -> bytes:
    """Return the signature of `image`: DIMENSION_COUNT little-endian int16 values.

    Args:
        image: The image at `full_size`, or a JPEG that was decoded at one pixel per block.
        full_size: The width and height of the stored image.
    """
    block_means = image.convert("L")
    if image.size == full_size:
        block_means = block_means.reduce(BLOCK_SIZE)
    # Encoders pad an incomplete block in different ways, so use only the complete blocks.
    width, height = (max(1, size // BLOCK_SIZE) for size in full_size)
    block_means = block_means.crop((0, 0, width, height)).convert("F")
    thumbnail = block_means.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX)
    projected = np.asarray(thumbnail).ravel() @ get_projection()
    return (STEPS_PER_GRAY_LEVEL * projected).round().astype("<i2").tobytes()


def measure_distances(signature: bytes, other_signatures: list[bytes]) -> np.ndarray:
    """Estimate the root mean square difference between the thumbnails, in gray levels from 0 to 255."""
    other_values = np.frombuffer(b"".join(other_signatures), "<i2").reshape(-1, DIMENSION_COUNT)
    differences = other_values.astype(np.float32) - np.frombuffer(signature, "<i2")
    return np.sqrt(np.square(differences).mean(1)) / STEPS_PER_GRAY_LEVEL
