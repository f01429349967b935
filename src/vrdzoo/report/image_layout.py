"""Layout of a diagram on top of its image. The boxes are fixed, so a graph layout library does not apply.

The search is greedy. Each label in turn takes the lowest-cost candidate position that overlaps no other
label. Later passes repeat this, so that labels positioned early can make room for the others.

Points and sizes are complex numbers, as `vrdzoo.report.layout` describes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vrdzoo.report.diagram import Diagram, Pair
from vrdzoo.report.layout import (
    Corners,
    Layout,
    Route,
    Vectors,
    clip_points,
    compute_distance_to_box,
    evaluate_bezier,
    is_inside,
)

OBJECT_LABEL_PASSES = 3
ARROW_PASSES = 2
LABEL_GAP = 4 + 4j  # the minimum distance between two labels
MIN_SHAFT_LENGTH = 22  # how much of an arrow should be visible on each side of its predicate label
ARROW_COLLISION_SIZE = 10 + 10j  # another arrow within this rectangle around a point collides with it
PATH_T = np.linspace(0, 1, 28)  # the curve parameters at which an arrow is tested for collisions
LABEL_T = np.array([0.5, 0.42, 0.58, 0.34, 0.66, 0.25, 0.75])  # candidates for the predicate label
BEND_OFFSETS = np.array([0, 18, -18, 36, -36, 60, -60, 90, -90, 130, -130, 190, -190])  # of control points

OCCLUDED_BOX_COST = 1500  # a label covers an entire box; a partial cover costs its fraction of this
LABEL_CROSSING_COST = 250  # an arrow passes under a label that does not belong to it
ARROW_COLLISION_COST = 30  # per sampled point of an arrow that runs along or across another arrow
SHORT_SHAFT_COST = 8  # per unit of length that a visible shaft is too short
NEARBY_LABEL_COST = 40  # a label is close to another label
LEADER_LINE_COST = 1200  # an object label does not touch its box, so it needs a leader line
OTHER_BOX_COST = 120  # an object label lies on the box of another object
SIDE_POSITION_COST = 90  # an object label is to the left or right of its box


class _Rectangles(NamedTuple):
    centers: np.ndarray  # [N]
    sizes: np.ndarray  # [N]


def compute_image_layout(diagram: Diagram, boxes: dict[int, Corners], size: complex) -> Layout:
    """Position the labels and arrows of `diagram` in a frame of `size`, given each object's box in it."""
    solver = _LayoutSolver(diagram, boxes, size)
    # A small box has the fewest good label positions, so its label is positioned first.
    diagonals = {index: abs(bottom_right - top_left) for index, (top_left, bottom_right) in boxes.items()}
    object_indices = sorted(boxes, key=lambda index: diagonals[index])
    for _ in range(OBJECT_LABEL_PASSES):
        for index in object_indices:
            solver.position_object_label(index)
    for _ in range(ARROW_PASSES):
        for pair in diagram.arrows:
            solver.position_arrow(pair)
    routes = {pair: solver.build_route(pair) for pair in solver.arrow_curves}
    return Layout(size, solver.object_centers, routes)


class _LayoutSolver:
    """Holds the positions selected so far, and selects one more at a time.

    `candidates` is always an array of possible centers for the label that is being positioned.
    """

    def __init__(self, diagram: Diagram, boxes: dict[int, Corners], frame_size: complex) -> None:
        self.frame_size = frame_size
        self.pairs = list(diagram.arrows)
        self.boxes = boxes
        self.top_lefts, self.bottom_rights = np.array(list(boxes.values()), complex).reshape(-1, 2).T
        self.object_label_sizes = {index: label.size for index, label in diagram.objects.items()}
        self.predicate_label_sizes = {pair: label.size for pair, label in diagram.arrows.items()}
        self.object_centers: dict[int, complex] = {}
        self.predicate_centers: dict[Pair, complex] = {}
        self.arrow_curves: dict[Pair, np.ndarray] = {}  # four Bezier control points each

    def position_object_label(self, index: int) -> None:
        """Select the center of the label of object `index`. It gets none if no position is free."""
        self.object_centers.pop(index, None)
        label_size = self.object_label_sizes[index]
        candidates = self._find_object_label_candidates(index)
        if not len(candidates):
            return
        cost = self._compute_ambiguity_cost(candidates, index)
        cost += self._compute_occlusion_cost(candidates, label_size)

        # Arrows are positioned later. Assume for now that each is straight, with its label at the midpoint.
        anchored_pairs = [pair for pair in self.pairs if self._has_both_object_labels(pair)]
        endpoints = np.array([self._get_endpoints(pair) for pair in anchored_pairs], complex).reshape(-1, 2)
        midpoints = dict(zip(anchored_pairs, endpoints.mean(1), strict=True))
        expected_labels = self._get_label_rectangles(midpoints)
        arrow_points = _sample_lines(endpoints[:, 0], endpoints[:, 1]).ravel()
        covers_arrow = is_inside(arrow_points - candidates[:, None], label_size + 3 * LABEL_GAP).any(1)
        cost += LABEL_CROSSING_COST * covers_arrow
        cost += _compute_proximity_cost(candidates, label_size, expected_labels)

        for pair in self.pairs:
            if index not in pair:
                continue
            other_index = pair[1] if pair[0] == index else pair[0]
            if other_index in self.object_centers:
                cost += self._compute_straight_arrow_cost(
                    candidates, index, other_index, pair, expected_labels
                )
        self.object_centers[index] = candidates[cost.argmin()]

    def position_arrow(self, pair: Pair) -> None:
        """Select the curve of an arrow together with the center of its predicate label, if one is free."""
        if not self._has_both_object_labels(pair):
            return
        self.arrow_curves.pop(pair, None)
        self.predicate_centers.pop(pair, None)
        label_size = self.predicate_label_sizes[pair]
        start, end = self._get_endpoints(pair)
        if start == end:
            curves = _build_loop_curves(start, self.object_label_sizes[pair[0]] + label_size)
        else:
            curves = _build_arc_curves(start, end)
        candidates = evaluate_bezier(curves, LABEL_T)  # [curves, len(LABEL_T)]
        other_curves = np.array(list(self.arrow_curves.values())).reshape(-1, 4)
        other_arrow_points = evaluate_bezier(other_curves, PATH_T[2:-2]).ravel()

        path_cost = self._compute_path_cost(curves, pair, other_arrow_points)
        off_center_cost = 150 * abs(LABEL_T - 0.5)
        cost = path_cost[:, None] + off_center_cost + self._compute_occlusion_cost(candidates, label_size)
        covers_arrow = is_inside(candidates[..., None] - other_arrow_points, label_size + LABEL_GAP).any(2)
        cost += LABEL_CROSSING_COST * covers_arrow
        for index in pair:
            offsets = candidates - self.object_centers[index]
            shaft_length = _compute_visible_length(offsets, label_size, self.object_label_sizes[index])
            cost += SHORT_SHAFT_COST * (MIN_SHAFT_LENGTH - shaft_length).clip(0) ** 1.5

        is_free = self._is_free(candidates, label_size)
        if is_free.any():
            curve_index, t_index = np.unravel_index(np.where(is_free, cost, np.inf).argmin(), cost.shape)
            self.arrow_curves[pair] = curves[curve_index]
            self.predicate_centers[pair] = candidates[curve_index, t_index]

    def build_route(self, pair: Pair) -> Route:
        """Sample the selected curve densely, without the points under its two object labels."""
        path = evaluate_bezier(self.arrow_curves[pair], np.linspace(0, 1, 400))
        is_hidden = np.zeros(len(path), bool)
        for index in pair:
            padded_size = self.object_label_sizes[index] + LABEL_GAP / 2
            is_hidden |= is_inside(path - self.object_centers[index], padded_size)
        return Route(path[~is_hidden], self.predicate_centers[pair])

    def _find_object_label_candidates(self, index: int) -> np.ndarray:
        """Return the free centers around the object's box or, if there are none, anywhere in the frame."""
        label_size = self.object_label_sizes[index]
        min_center = label_size / 2
        max_center = self.frame_size - label_size / 2
        candidates = _build_centers_around_box(self.boxes[index], label_size)
        candidates = clip_points(candidates, min_center, max_center)
        is_free = self._is_free(candidates, label_size)
        if not is_free.any():
            candidates = _build_grid(min_center, max_center, 24).ravel()
            is_free = self._is_free(candidates, label_size)
        return candidates[is_free]

    def _compute_ambiguity_cost(self, candidates: np.ndarray, index: int) -> np.ndarray:
        """Penalize positions where the label of object `index` could be read as that of another box."""
        top_left, bottom_right = self.boxes[index]
        box_size = bottom_right - top_left
        all_box_centers = (self.top_lefts + self.bottom_rights) / 2
        all_box_sizes = self.bottom_rights - self.top_lefts

        # A far larger box is background and causes no confusion. While the label lies on its own box, only a
        # smaller box does.
        is_on_labelled_box = is_inside(candidates - (top_left + bottom_right) / 2, box_size)
        max_confusable_area = np.where(is_on_labelled_box, 0.8, 5) * _compute_area(box_size)
        is_confusable = _compute_area(all_box_sizes) < max_confusable_area[:, None]  # [candidates, boxes]
        is_on_box = is_inside(candidates[:, None] - all_box_centers, all_box_sizes)  # [candidates, boxes]
        is_on_other_box = (is_on_box & is_confusable).any(1)

        distance = compute_distance_to_box(candidates, self.object_label_sizes[index], self.boxes[index])
        is_at_side = (candidates.real < top_left.real) | (candidates.real > bottom_right.real)
        return (
            LEADER_LINE_COST * (distance > 1)
            + 10 * distance
            + OTHER_BOX_COST * is_on_other_box
            + SIDE_POSITION_COST * is_at_side
            + 0.1 * abs(candidates - top_left)  # a slight preference for the top left corner
        )

    def _compute_straight_arrow_cost(
        self, candidates: np.ndarray, index: int, other_index: int, pair: Pair, expected_labels: _Rectangles
    ) -> np.ndarray:
        """Return the cost of a straight arrow between each candidate and the label of `other_index`."""
        other_center = self.object_centers[other_index]
        label_size = self.predicate_label_sizes[pair]
        is_obstacle = expected_labels.centers != other_center
        obstacles = _Rectangles(expected_labels.centers[is_obstacle], expected_labels.sizes[is_obstacle])

        midpoints = (candidates + other_center) / 2  # where the predicate label would be
        offsets = midpoints - other_center
        shaft_length = np.minimum(
            _compute_visible_length(offsets, label_size, self.object_label_sizes[index]),
            _compute_visible_length(offsets, label_size, self.object_label_sizes[other_index]),
        )
        cost = 0.15 * abs(candidates - other_center)  # Prefer short arrows.
        cost += SHORT_SHAFT_COST * (1.5 * MIN_SHAFT_LENGTH - shaft_length).clip(0)
        cost += LABEL_CROSSING_COST / 2 * _count_crossings(_sample_lines(candidates, other_center), obstacles)
        cost += _compute_proximity_cost(midpoints, label_size, obstacles)
        cost += self._compute_occlusion_cost(midpoints, label_size) / 2
        return cost

    def _compute_path_cost(
        self, curves: np.ndarray, pair: Pair, other_arrow_points: np.ndarray
    ) -> np.ndarray:
        """Penalize each of `curves` for its length, for leaving the frame and for its collisions."""
        paths = evaluate_bezier(curves, PATH_T)  # [curves, len(PATH_T)]
        lengths = abs(np.diff(paths)).sum(1)
        out_of_frame_counts = (~self._is_in_frame(paths, LABEL_GAP)).sum(1)
        obstacles = self._get_label_rectangles(self.predicate_centers, excluded_objects=pair)
        # The two points at each end are skipped, because arrows may share an object label.
        collides = is_inside(paths[:, 2:-2, None] - other_arrow_points, ARROW_COLLISION_SIZE).any(2)
        return (
            2 * lengths
            + LABEL_CROSSING_COST * out_of_frame_counts
            + LABEL_CROSSING_COST * _count_crossings(paths, obstacles)
            + ARROW_COLLISION_COST * collides.sum(1)
        )

    def _compute_occlusion_cost(self, candidates: np.ndarray, label_size: complex) -> np.ndarray:
        """Penalize a label for the fraction of each box that it covers."""
        centers = candidates[..., None]
        overlap_top_lefts = clip_points(centers - label_size / 2, self.top_lefts, self.bottom_rights)
        overlap_bottom_rights = clip_points(centers + label_size / 2, self.top_lefts, self.bottom_rights)
        overlap_areas = _compute_area(overlap_bottom_rights - overlap_top_lefts)
        box_areas = _compute_area(self.bottom_rights - self.top_lefts) + 1  # A box can have zero area.
        return OCCLUDED_BOX_COST * (overlap_areas / box_areas).sum(-1)

    def _has_both_object_labels(self, pair: Pair) -> bool:
        return all(index in self.object_centers for index in pair)

    def _get_endpoints(self, pair: Pair) -> tuple[complex, complex]:
        subject_index, object_index = pair
        return self.object_centers[subject_index], self.object_centers[object_index]

    def _get_label_rectangles(
        self, predicate_centers: dict[Pair, complex], excluded_objects: Sequence[int] = ()
    ) -> _Rectangles:
        """Return the object labels positioned so far, and predicate labels at `predicate_centers`."""
        labels = [
            (center, self.object_label_sizes[index])
            for index, center in self.object_centers.items()
            if index not in excluded_objects
        ]
        labels += [(center, self.predicate_label_sizes[pair]) for pair, center in predicate_centers.items()]
        centers, sizes = np.array(labels, complex).reshape(-1, 2).T
        return _Rectangles(centers, sizes)

    def _is_in_frame(self, centers: np.ndarray, size: complex) -> np.ndarray:
        """Return whether a rectangle of `size` at each of `centers` lies entirely inside the frame."""
        tolerance = LABEL_GAP / 100  # A rectangle may touch the edge.
        return is_inside(centers - self.frame_size / 2, self.frame_size - size + tolerance)

    def _is_free(self, candidates: np.ndarray, label_size: complex) -> np.ndarray:
        """Return whether a label at each candidate is inside the frame and clear of all other labels."""
        labels = self._get_label_rectangles(self.predicate_centers)
        overlaps = is_inside(candidates[..., None] - labels.centers, labels.sizes + label_size + LABEL_GAP)
        return self._is_in_frame(candidates, label_size) & ~overlaps.any(-1)


def _compute_area(size: Vectors) -> np.ndarray:
    return np.multiply(size.real, size.imag)


def _sample_lines(starts: np.ndarray, ends: Vectors) -> np.ndarray:
    """Return [lines, samples] points along the straight lines from `starts` to `ends`."""
    return starts[:, None] + np.outer(ends - starts, PATH_T[1::2])


def _count_crossings(paths: np.ndarray, labels: _Rectangles) -> np.ndarray:
    """Count the `labels` that each of `paths` [paths, samples] passes under."""
    is_under_label = is_inside(paths[..., None] - labels.centers, labels.sizes + LABEL_GAP)
    return is_under_label.any(1).sum(1)


def _compute_proximity_cost(candidates: np.ndarray, label_size: complex, labels: _Rectangles) -> np.ndarray:
    """Penalize each candidate once for each of `labels` that is near it, and twice for each overlap."""
    offsets = candidates[:, None] - labels.centers
    overlap_sizes = labels.sizes + label_size + LABEL_GAP
    overlap_counts = is_inside(offsets, overlap_sizes).sum(1)
    nearby_counts = is_inside(offsets, overlap_sizes + 7 * LABEL_GAP).sum(1)
    return NEARBY_LABEL_COST * (overlap_counts + nearby_counts)


def _compute_visible_length(offsets: np.ndarray, first_size: complex, second_size: complex) -> np.ndarray:
    """Return the length of the line between two label centers, `offsets` apart, that neither label covers.

    The result is negative if the labels overlap.
    """
    dx = abs(offsets.real) + 1e-6
    dy = abs(offsets.imag) + 1e-6
    hidden_fraction = sum(
        np.minimum(size.real / dx, size.imag / dy) / 2 for size in (first_size, second_size)
    )
    return np.hypot(dx, dy) * (1 - hidden_fraction)


def _build_grid(top_left: complex, bottom_right: complex, points_per_axis: int) -> np.ndarray:
    """Return evenly spaced points that span a rectangle, indexed as [x, y]."""
    x = np.linspace(top_left.real, bottom_right.real, points_per_axis)
    y = np.linspace(top_left.imag, bottom_right.imag, points_per_axis)
    return np.add.outer(x, 1j * y)


def _build_centers_around_box(box: Corners, label_size: complex) -> np.ndarray:
    """Return candidate label centers along the inside and outside of the edges of `box`, then further out."""
    top_left, bottom_right = box
    inner_grid = _build_grid(top_left + label_size / 2, bottom_right - label_size / 2, 5)
    centers = [
        inner_grid[0],  # inside the left edge
        inner_grid[-1],  # inside the right edge
        inner_grid[1:-1, 0],  # inside the top edge
        inner_grid[1:-1, -1],  # inside the bottom edge
        inner_grid[:, 0] - 1j * label_size.imag,  # above the box
        inner_grid[:, -1] + 1j * label_size.imag,  # below the box
    ]
    for margin in (0, 18 + 18j, 45 + 45j):
        outer_grid = _build_grid(
            top_left - label_size / 2 - margin, bottom_right + label_size / 2 + margin, 5
        )
        centers += [outer_grid[0, 1:-1], outer_grid[-1, 1:-1]]  # left and right of the box
        if margin:  # The rows directly above and below the box are already included.
            centers += [outer_grid[:, 0], outer_grid[:, -1]]
    return np.concatenate(centers)


def _build_arc_curves(start: complex, end: complex) -> np.ndarray:
    """Return the Bezier control points [curves, 4] of one arc from `start` to `end` per BEND_OFFSETS."""
    unit_normal = 1j * (end - start) / abs(end - start)
    straight_line = np.linspace(start, end, 4)
    return straight_line + np.outer(BEND_OFFSETS * unit_normal, [0, 1, 1, 0])


def _build_loop_curves(start: complex, combined_label_size: complex) -> np.ndarray:
    """Return the Bezier control points [curves, 4] of self-loops in twelve directions and three sizes.

    `combined_label_size` is the sum of the sizes of the object label and the predicate label.
    """
    directions = np.exp(2j * np.pi * np.arange(12) / 12)
    # How far apart the two label centers must be in each direction to leave a visible shaft.
    distances = 1.5 * MIN_SHAFT_LENGTH - _compute_visible_length(directions, combined_label_size, 0)
    loop_vectors = np.outer([0.9, 1.2, 1.8], directions * distances).ravel()
    # The two inner control points lie 45 degrees to either side of the loop's direction.
    return start + np.outer(loop_vectors, [0, 1.3 + 1.3j, 1.3 - 1.3j, 0])
