"""Box arithmetic and geometric features for the heads. Boxes have shape [..., 4], as x0, y0, x1, y1."""

import torch
from torch import Tensor

BOX_FEATURE_COUNT = 11
PAIR_FEATURE_COUNT = 2 * BOX_FEATURE_COUNT + 32


def compute_union(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the smallest box that encloses both boxes of each pair."""
    top_left = boxes1[..., :2].minimum(boxes2[..., :2])
    bottom_right = boxes1[..., 2:].maximum(boxes2[..., 2:])
    return torch.cat([top_left, bottom_right], -1)


def compute_sizes(boxes: Tensor, floor: float = 1e-3) -> Tensor:
    """Return widths and heights [..., 2] of at least `floor`, so that ratios and logarithms stay finite."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=floor)


def compute_centers(boxes: Tensor) -> Tensor:
    """Return the centers [..., 2] as x, y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def to_relative_boxes(boxes: Tensor, reference_boxes: Tensor) -> Tensor:
    """Express `boxes` in coordinates in which the corresponding reference box is the unit square."""
    origins = reference_boxes[..., :2].tile(2)
    return (boxes - origins) / compute_sizes(reference_boxes).tile(2)


def encode_boxes(boxes: Tensor) -> Tensor:
    """Encode boxes with coordinates from 0 to 1 as features [..., BOX_FEATURE_COUNT].

    The constants shift and scale each feature to roughly unit variance.
    """
    sizes = compute_sizes(boxes)
    features = [
        4 * (boxes - 0.5),
        4 * (compute_centers(boxes) - 0.5),
        4 * (sizes - 0.35),
        sizes.log() + 1.4,
        sizes[..., :1].log() - sizes[..., 1:].log(),  # log aspect ratio
    ]
    return torch.cat(features, -1)


def encode_box_pairs(subject_boxes: Tensor, object_boxes: Tensor) -> Tensor:
    """Encode pairs of boxes with coordinates from 0 to 1 as features [..., PAIR_FEATURE_COUNT].

    The constants shift and scale each feature to roughly unit variance; asinh compresses unbounded ratios.
    """
    subject_sizes = compute_sizes(subject_boxes)
    object_sizes = compute_sizes(object_boxes)
    union_boxes = compute_union(subject_boxes, object_boxes)
    overlap_end = subject_boxes[..., 2:].minimum(object_boxes[..., 2:])
    overlap_start = subject_boxes[..., :2].maximum(object_boxes[..., :2])
    overlap_sizes = overlap_end - overlap_start  # negative along an axis on which the boxes are disjoint
    subject_area = subject_sizes.prod(-1, keepdim=True)
    object_area = object_sizes.prod(-1, keepdim=True)
    intersection_area = overlap_sizes.clamp(min=0).prod(-1, keepdim=True)
    center_offset = compute_centers(subject_boxes) - compute_centers(object_boxes)
    features = [
        encode_boxes(subject_boxes),
        encode_boxes(object_boxes),
        3 * (to_relative_boxes(subject_boxes, union_boxes) - 0.5),
        3 * (to_relative_boxes(object_boxes, union_boxes) - 0.5),
        (to_relative_boxes(subject_boxes, object_boxes) - 0.5).asinh(),
        (to_relative_boxes(object_boxes, subject_boxes) - 0.5).asinh(),
        4 * center_offset,
        (center_offset / (subject_sizes + object_sizes)).asinh() * 2,
        subject_sizes.log() - object_sizes.log(),
        (overlap_sizes / subject_sizes).asinh(),
        (overlap_sizes / object_sizes).asinh(),
        2 * intersection_area / subject_area,
        2 * intersection_area / object_area,
        4 * intersection_area / (subject_area + object_area - intersection_area),  # IoU
        4 * center_offset.norm(dim=-1, keepdim=True) - 1,
        4 * overlap_sizes - 0.5,
    ]
    return torch.cat(features, -1)
