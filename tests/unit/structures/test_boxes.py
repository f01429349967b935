"""Property tests of the box arithmetic."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vrdzoo.metrics.matching import compute_pixel_iou
from vrdzoo.structures.boxes import PAIR_FEATURE_COUNT, compute_union, encode_box_pairs

# Two sorted coordinates on one axis.
interval_strategy = st.tuples(st.integers(0, 12), st.integers(0, 12)).map(sorted)
box_strategy = st.builds(
    lambda x_range, y_range: (x_range[0], y_range[0], x_range[1], y_range[1]),
    interval_strategy,
    interval_strategy,
)
deterministic = settings(derandomize=True, deadline=None, max_examples=100)


def collect_pixels(box):
    """Return the set of (x, y) pixels in `box`, whose bounds are inclusive."""
    x0, y0, x1, y1 = box
    return {(x, y) for x in range(x0, x1 + 1) for y in range(y0, y1 + 1)}


@deterministic
@given(box_strategy, box_strategy)
def test_iou_equals_ratio_of_pixel_counts(box1, box2):
    pixels1 = collect_pixels(box1)
    pixels2 = collect_pixels(box2)
    expected = len(pixels1 & pixels2) / len(pixels1 | pixels2)
    assert compute_pixel_iou(np.array(box1, float), np.array(box2, float)) == pytest.approx(expected)


@deterministic
@given(box_strategy, box_strategy)
def test_union_is_the_smallest_enclosing_box(box1, box2):
    x_values, y_values = zip(*(collect_pixels(box1) | collect_pixels(box2)), strict=True)
    expected = [min(x_values), min(y_values), max(x_values), max(y_values)]
    assert compute_union(torch.tensor(box1), torch.tensor(box2)).tolist() == expected


@deterministic
@given(box_strategy, box_strategy)
def test_pair_features_are_bounded_even_for_zero_area_boxes(box1, box2):
    features = encode_box_pairs(torch.tensor(box1) / 12, torch.tensor(box2) / 12)
    assert features.shape == (PAIR_FEATURE_COUNT,)
    assert features.abs().max() < 20
