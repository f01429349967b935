"""Matching an image's ranked triplets to its ground-truth relations."""

from collections.abc import Sequence

import numpy as np

from vrdzoo.metrics.graph import Graph, map_object_indices, rank_triplets
from vrdzoo.metrics.protocols import Protocol

MIN_IOU = 0.5
MISSED = np.iinfo(np.int32).max  # the rank of a ground-truth relation that no triplet matches
Match = tuple[int, int]  # the rank of a predicted triplet, and the index of a ground-truth relation


def compute_pixel_iou(first_boxes: np.ndarray, second_boxes: np.ndarray) -> np.ndarray:
    """Return the IoU [...] of two broadcastable arrays of boxes [..., 4], given as x0, y0, x1, y1.

    A box's width is x1 - x0 + 1, and likewise its height, as in the standard evaluators of this task.
    """
    top_left = np.maximum(first_boxes[..., :2], second_boxes[..., :2])
    bottom_right = np.minimum(first_boxes[..., 2:], second_boxes[..., 2:])
    intersection_sizes = np.maximum(bottom_right - top_left + 1, 0)
    intersection = intersection_sizes[..., 0] * intersection_sizes[..., 1]
    union = _compute_pixel_area(first_boxes) + _compute_pixel_area(second_boxes) - intersection
    return intersection / union


def _compute_pixel_area(boxes: np.ndarray) -> np.ndarray:
    sizes = boxes[..., 2:] - boxes[..., :2] + 1
    return sizes[..., 0] * sizes[..., 1]


def compute_hit_ranks(
    predicted: Graph,
    ground_truth: Graph,
    protocol: Protocol,
    ks: Sequence[int],
    top: int | None,
    is_unseen: np.ndarray,
) -> np.ndarray:
    """Return the rank of the triplet that matches each ground-truth relation, or MISSED.

    Triplets are matched in rank order, so a relation is recalled at K exactly when its rank is below K.

    Args:
        predicted: The image's scored triplets.
        ground_truth: The image's R annotated relations.
        protocol: The rules for candidates, overlap and matching.
        ks: Each value is a maximum number of predicates per pair.
        top: The largest K. None means no limit.
        is_unseen: [R] whether the relation's label triplet is absent from the training data.

    Returns:
        [R, len(ks), 2]. The last axis has the rank when all relations are matched, then the rank when only
        the unseen relations are.
    """
    if protocol.candidates == "annotated" or protocol.overlap == "index":
        predicted = _reindex_to_ground_truth(predicted, ground_truth)
        ground_truth = _reindex_to_ground_truth(ground_truth, ground_truth)
    elif not protocol.needs_detections:
        predicted = predicted.merge_duplicate_objects(ground_truth)

    order, ranks_in_pair = rank_triplets(predicted.relations, predicted.scores)
    ranked_triplets = predicted.relations[order]
    if protocol.candidates == "annotated":
        # A pair is a candidate once for each ground-truth relation that it has.
        is_same_pair = (ranked_triplets[:, None, ::2] == ground_truth.pairs).all(-1)  # [triplets, R]
        annotation_counts = is_same_pair.sum(1)
        ranked_triplets = ranked_triplets.repeat(annotation_counts, 0)
        ranks_in_pair = ranks_in_pair.repeat(annotation_counts)

    # Compute the overlaps once, for the triplets that any k selects.
    triplet_indices_by_k = [np.flatnonzero(ranks_in_pair < k)[:top] for k in ks]
    candidate_indices = np.unique(np.concatenate(triplet_indices_by_k))
    candidate_matches = _find_matches(predicted, ranked_triplets[candidate_indices], ground_truth, protocol)
    all_matches = [
        (int(candidate_indices[candidate_rank]), relation_index)
        for candidate_rank, relation_index in candidate_matches
    ]

    hit_ranks = np.full((len(ground_truth.relations), len(ks), 2), MISSED)
    for k_index, triplet_indices in enumerate(triplet_indices_by_k):
        rank_by_triplet = dict(zip(triplet_indices.tolist(), range(len(triplet_indices)), strict=True))
        matches = [
            (rank_by_triplet[triplet_index], relation_index)
            for triplet_index, relation_index in all_matches
            if triplet_index in rank_by_triplet
        ]
        unseen_matches = [
            (rank, relation_index) for rank, relation_index in matches if is_unseen[relation_index]
        ]
        _assign_ranks(hit_ranks[:, k_index, 0], matches, protocol)
        _assign_ranks(hit_ranks[:, k_index, 1], unseen_matches, protocol)
    return hit_ranks


def _reindex_to_ground_truth(graph: Graph, ground_truth: Graph) -> Graph:
    """Return `graph` with relations that refer to the ground-truth objects of the same label and box.

    The result lists the ground-truth objects first, then those of `graph`.
    """
    matches = graph.match_objects(ground_truth)
    # An unmatched object gets a distinct index, so that its triplets still occupy ranks.
    appended_indices = len(ground_truth.labels) + np.arange(len(matches))
    new_indices = np.where(matches < 0, appended_indices, matches)
    labels = np.concatenate([ground_truth.labels, graph.labels])
    boxes = np.vstack([ground_truth.boxes, graph.boxes])
    return Graph(labels, boxes, map_object_indices(graph.relations, new_indices), graph.scores)


def _find_matches(
    predicted: Graph, ranked_triplets: np.ndarray, ground_truth: Graph, protocol: Protocol
) -> list[Match]:
    """Return all matches of `ranked_triplets` [T, 3], sorted by rank, descending overlap, relation index."""
    if protocol.overlap == "index":
        ranks, relation_indices = (ranked_triplets[:, None] == ground_truth.relations).all(-1).nonzero()
        return list(zip(ranks.tolist(), relation_indices.tolist(), strict=True))

    predicted_labels = predicted.get_label_triplets(ranked_triplets).T[:, :, None]  # [3, T, 1]
    ground_truth_labels = ground_truth.get_label_triplets(ground_truth.relations).T  # [3, R]
    is_same_subject = predicted_labels[0] == ground_truth_labels[0]  # [T, R]
    is_same_predicate = predicted_labels[1] == ground_truth_labels[1]
    is_same_object = predicted_labels[2] == ground_truth_labels[2]
    ranks, relation_indices = (is_same_subject & is_same_predicate & is_same_object).nonzero()  # [M] each

    predicted_boxes = predicted.boxes[ranked_triplets[ranks, ::2]]  # [M, 2, 4]
    ground_truth_boxes = ground_truth.boxes[ground_truth.relations[relation_indices, ::2]]  # [M, 2, 4]
    if protocol.overlap == "union":
        overlaps = compute_pixel_iou(
            _compute_union_boxes(predicted_boxes), _compute_union_boxes(ground_truth_boxes)
        )
    else:
        overlaps = compute_pixel_iou(predicted_boxes, ground_truth_boxes).min(1)
    order = np.lexsort((-overlaps, ranks))
    order = order[overlaps[order] >= MIN_IOU]
    return list(zip(ranks[order].tolist(), relation_indices[order].tolist(), strict=True))


def _compute_union_boxes(box_pairs: np.ndarray) -> np.ndarray:
    """Return the smallest box [M, 4] that encloses each of `box_pairs` [M, 2, 4]."""
    return np.hstack([box_pairs[..., :2].min(1), box_pairs[..., 2:].max(1)])


def _assign_ranks(hit_ranks: np.ndarray, matches: list[Match], protocol: Protocol) -> None:
    """Write each relation's first matching rank into `hit_ranks` [R]. `matches` must be sorted by rank."""
    consumed_rank = -1  # under greedy matching, a triplet matches at most one relation
    for rank, relation_index in matches:
        if rank != consumed_rank and hit_ranks[relation_index] == MISSED:
            hit_ranks[relation_index] = rank
            if protocol.matching == "greedy":
                consumed_rank = rank
