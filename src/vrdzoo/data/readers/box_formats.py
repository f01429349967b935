"""Conversion of the box formats of annotation files to (x0, y0, x1, y1)."""

import cmath
import math

from vrdzoo.structures.scene import Box


def convert_xywh_to_xyxy(box: Box) -> Box:
    x, y, width, height = box
    return x, y, x + width, y + height


def convert_yyxx_to_xyxy(box: Box) -> Box:
    y0, y1, x0, x1 = box
    return x0, y0, x1, y1


def enclose_rotated_box(box: Box, degrees: float, pivot: complex) -> Box:
    """Rotate `box` clockwise about `pivot`, which is x + yj, and return the enclosing axis-aligned box."""
    rotation = cmath.rect(1, math.radians(degrees))
    corners = [pivot + rotation * (complex(x, y) - pivot) for x in box[::2] for y in box[1::2]]
    # Rounding removes the floating-point error of sines and percentages.
    x_values = [round(corner.real, 4) for corner in corners]
    y_values = [round(corner.imag, 4) for corner in corners]
    return min(x_values), min(y_values), max(x_values), max(y_values)
