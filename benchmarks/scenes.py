"""Seeded inputs for timing. Speed does not depend on what a photograph shows."""

import numpy as np
from PIL import Image

LABELS = ("person", "bike", "hat", "street", "tree", "car", "sky", "dog")
PREDICATES = tuple(f"verb {number}" for number in range(70))


def random_scene(
    objects: int, size: tuple[int, int] = (800, 600), seed: int = 0
) -> tuple[Image.Image, np.ndarray, list[str]]:
    """The image, the boxes and the labels that `head.predict` takes."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 0.7, (objects, 2))
    boxes = (np.hstack([corners, corners + rng.uniform(0.05, 0.3, (objects, 2))]) * (size * 2)).round()
    coarse = Image.fromarray(rng.integers(256, size=(size[1] // 16, size[0] // 16, 3), dtype=np.uint8))
    return coarse.resize(size), boxes, [LABELS[n % len(LABELS)] for n in range(objects)]
