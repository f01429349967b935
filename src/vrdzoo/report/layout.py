"""The positions of a diagram's labels and arrows, and the 2D geometry that computes them.

All drawing code represents 2D vectors as complex numbers, so that NumPy arithmetic handles both coordinates
at once. A point is x + y * 1j, with y pointing down, and a size is width + height * 1j. `abs` gives a
vector's length, and multiplying by 1j rotates it by 90 degrees.
"""

from typing import NamedTuple

import numpy as np

from vrdzoo.report.diagram import Pair

Corners = tuple[complex, complex]  # a rectangle's top left and bottom right
Vectors = complex | np.ndarray  # one point or size, or an array of them. Arguments broadcast.


class Route(NamedTuple):
    """The geometry of one arrow."""

    path: np.ndarray  # points from the subject's label to the object's label
    label_center: complex  # of the predicate label


class Layout(NamedTuple):
    """The positions for a `Diagram`. Labels and arrows that did not fit are absent."""

    size: complex
    objects: dict[int, complex]  # the center of each object label
    arrows: dict[Pair, Route]


def is_inside(offsets: np.ndarray, size: Vectors) -> np.ndarray:
    """Return whether points lie inside a rectangle of `size`, given their `offsets` from its center."""
    return (2 * abs(offsets.real) < size.real) & (2 * abs(offsets.imag) < size.imag)


def clip_points(points: Vectors, top_left: Vectors, bottom_right: Vectors) -> np.ndarray:
    """Move each of `points` to the nearest point of a rectangle."""
    x = np.clip(points.real, top_left.real, bottom_right.real)
    y = np.clip(points.imag, top_left.imag, bottom_right.imag)
    return x + 1j * y


def compute_distance_to_box(label_centers: Vectors, label_size: complex, box: Corners) -> np.ndarray:
    """Return the distance between each label's edge and `box`, which is 0 where they touch or overlap."""
    top_left, bottom_right = box
    nearest_centers = clip_points(label_centers, top_left - label_size / 2, bottom_right + label_size / 2)
    return abs(label_centers - nearest_centers)


def evaluate_bezier(control_points: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Evaluate cubic Bezier curves, `control_points` [..., 4], at `t` [T] in [0, 1]. Returns [..., T]."""
    one_minus_t = 1 - t
    basis = np.stack([one_minus_t**3, 3 * one_minus_t**2 * t, 3 * one_minus_t * t**2, t**3])
    return control_points @ basis
