"""Detection of the unit of a VG-SGG file's boxes. Some converters store pixels in boxes_1024."""

from pathlib import Path

import numpy as np

from vrdzoo.data.readers.vg_sgg import Table
from vrdzoo.data.readers.visual_genome import ImageEntry
from vrdzoo.errors import InputError

EDGE_TOLERANCE = 0.02  # a box that ends within this fraction of an image's edge touches it
MIN_SCALE_DIFFERENCE = 0.05  # an image whose longer side is closer than this to the scale is uninformative
MIN_FIT_RATE = 0.9  # fraction of the images; a few have a wrong size or an out-of-bounds box
MIN_TOUCHING_IMAGES = 3
MAX_NORMALIZED_COORDINATE = 2  # if no coordinate is larger, the boxes are fractions of the image size


def infer_pixel_boxes(path: Path, table: Table, images: list[ImageEntry]) -> bool:
    """Return whether the boxes are in pixels, by testing in which unit they stay inside their images."""
    sizes = np.array([(entry.width, entry.height) for entry in images])
    has_boxes = table.box_spans[:, 1] > table.box_spans[:, 0]
    differs_from_scale = np.abs(sizes.max(1) / table.scale - 1) > MIN_SCALE_DIFFERENCE
    is_informative = has_boxes & differs_from_scale
    if not is_informative.any() or table.corners.max() <= MAX_NORMALIZED_COORDINATE:
        return False
    sizes = sizes[is_informative]
    scaled_sizes = sizes * table.scale / sizes.max(1, keepdims=True)
    span_boundaries = table.box_spans[is_informative].ravel()
    # reduceat reduces between consecutive indices, so every second result belongs to a span.
    padded_corners = np.vstack([table.corners, np.zeros(4)])
    min_xy = np.minimum.reduceat(padded_corners[:, :2], span_boundaries)[::2]  # [images, 2]
    max_xy = np.maximum.reduceat(padded_corners[:, 2:], span_boundaries)[::2]

    def do_boxes_fit(image_sizes: np.ndarray) -> bool:
        is_inside = (min_xy >= -EDGE_TOLERANCE * image_sizes) & (max_xy <= (1 + EDGE_TOLERANCE) * image_sizes)
        return bool(is_inside.all(1).mean() >= MIN_FIT_RATE)

    if not do_boxes_fit(sizes):
        return False
    if not do_boxes_fit(scaled_sizes):
        return True
    # The boxes fit in both units.
    is_small = sizes.max(1) < table.scale
    if not is_small.any():  # as pixels, every box would be in the top left part of its image
        return False
    touches_edge = (max_xy >= (1 - EDGE_TOLERANCE) * sizes).any(1)
    if (touches_edge & is_small).sum() < MIN_TOUCHING_IMAGES:
        raise InputError(
            f"{path}: its boxes fit the images both as pixels and with the longer side scaled to "
            f"{table.scale}. Add data.pixel_boxes=true if they are pixels, or else data.pixel_boxes=false."
        )
    return True


def validate_scaled_boxes(path: Path, table: Table) -> None:
    """Raise `InputError` if the boxes are normalized, or if more than a fifth are out of bounds.

    A valid file may have a few such boxes. There are many if the file stores corners, or pixel coordinates
    of large images.
    """
    is_outside = (table.corners < -0.05 * table.scale) | (table.corners > 1.05 * table.scale)
    outside_rows = np.flatnonzero(is_outside.any(1))
    is_normalized = 0 < table.corners.max(initial=0) <= MAX_NORMALIZED_COORDINATE
    if len(outside_rows) > len(table.corners) / 5 or is_normalized:
        example_row = min(outside_rows, default=0)
        raise InputError(
            f"{path}: boxes such as row {example_row} are not centre x, centre y, width and height "
            f"with the image's longer side scaled to {table.scale}. Correct the converter; or, if they are "
            "in pixels, add data.pixel_boxes=true."
        )
