"""One image's scene graph as arrays, and the ranking of its triplets."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from vrdzoo.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

BOX_TOLERANCE_PIXELS = 0.51  # a file may round its box coordinates to integers
ObjectIdentity = tuple[int, tuple[float, ...]]  # class id and box


class Graph:
    """The ground-truth or predicted scene graph of one image: the input of `RecallAtK`.

    Each array argument may be a tensor, a NumPy array or a list. It is stored as a NumPy array.

    Args:
        labels: [N] the class id of each object.
        boxes: [N, 4] the box of each object as x0, y0, x1, y1, in pixels.
        relations: [R, 3] subject index, predicate id and object index.
        scores: [R] the score of each predicted relation. The default is all zeros.
        id: The image's id. A ground-truth graph needs one, so that a repeated image counts once.

    Raises:
        InputError: If the lengths disagree, an index is out of range, or a score is NaN.

    Example:
        >>> labels, boxes = [0, 1], [[12, 30, 200, 410], [40, 220, 330, 470]]
        >>> ground_truth = Graph(labels, boxes, relations=[[0, 2, 1]], id="a.jpg")
        >>> predicted = Graph(labels, boxes, relations=[[0, 2, 1], [1, 0, 0]], scores=[0.7, 0.1])
    """

    def __init__(
        self,
        labels: ArrayLike,
        boxes: ArrayLike,
        relations: ArrayLike,
        scores: ArrayLike | None = None,
        id: str | int | None = None,
    ) -> None:
        self.id = id
        self.labels = _convert_to_array(labels, np.int64)
        self.boxes = _convert_to_array(boxes, np.float64).reshape(-1, 4)
        self.relations = _convert_to_array(relations, np.int64).reshape(-1, 3)
        object_count = len(self.labels)
        relation_count = len(self.relations)
        self.scores = np.zeros(relation_count, np.float32) if scores is None else _convert_scores(scores, id)
        if len(self.boxes) != object_count or self.scores.shape != (relation_count,):
            raise InputError(
                f"Image {id}: got {object_count} labels, {len(self.boxes)} boxes, {relation_count} relations "
                f"and scores of shape {self.scores.shape}. Pass one box per label and one score per relation."
            )
        if relation_count and (self.relations.min() < 0 or self.pairs.max() >= object_count):
            raise InputError(
                f"Image {id}: a relation has a negative value or an index outside its {object_count} objects."
            )

    @classmethod
    def from_scores(
        cls,
        labels: ArrayLike,
        boxes: ArrayLike,
        pairs: ArrayLike,
        scores: ArrayLike,
        id: str | int | None = None,
    ) -> "Graph":
        """Build a predicted graph with one relation for each pair and predicate.

        Args:
            labels: [N] the class id of each object.
            boxes: [N, 4] the box of each object as x0, y0, x1, y1, in pixels.
            pairs: [P, 2] subject index and object index.
            scores: [P, predicates] the score of each pair for each predicate id.
            id: The image's id, for error messages.

        Example:
            >>> boxes = [[12, 30, 200, 410], [40, 220, 330, 470]]
            >>> Graph.from_scores([0, 1], boxes, pairs=[[0, 1]], scores=[[0.2, 0.8]]).relations.tolist()
            [[0, 1, 1], [0, 0, 1]]
        """
        pair_array = _convert_to_array(pairs, np.int64)
        score_array = _convert_scores(scores, id)
        relations, relation_scores = select_top_triplets(pair_array, score_array)
        return cls(labels, boxes, relations, relation_scores, id=id)

    @property
    def pairs(self) -> np.ndarray:
        """[R, 2] the subject index and object index of each relation."""
        return self.relations[:, ::2]

    def get_label_triplets(self, relations: np.ndarray) -> np.ndarray:
        """Return `relations` [R, 3] with each object index replaced by that object's class id."""
        return map_object_indices(relations, self.labels)

    def match_objects(self, reference: "Graph", by_label: bool = True) -> np.ndarray:
        """Return [N], for each object, the index of the `reference` object with the same box, or -1.

        With `by_label` the labels must be equal too. Of several matches, the closest box is selected, then
        the lowest index.
        """
        if not len(reference.labels):
            return np.full(len(self.labels), -1)
        distances = np.abs(self.boxes[:, None] - reference.boxes).max(-1)  # [N, reference objects]
        if by_label:
            distances[self.labels[:, None] != reference.labels] = np.inf
        return np.where(distances.min(1) <= BOX_TOLERANCE_PIXELS, distances.argmin(1), -1)

    def merge_duplicate_objects(self, ground_truth: "Graph") -> "Graph":
        """Return a graph whose relations refer to the first occurrence of each duplicated object.

        Otherwise a prediction that repeats its objects for each triplet would get more than k predicates per
        pair. An object may occur as often as it does in `ground_truth`.
        """
        if self.has_objects_of(ground_truth):
            return self
        matches = self.match_objects(ground_truth).tolist()
        ground_truth_identities = ground_truth._list_identities()
        identities = [
            identity if match < 0 else ground_truth_identities[match]
            for identity, match in zip(self._list_identities(), matches, strict=True)
        ]
        if len(set(identities)) == len(identities):
            return self

        ground_truth_counts = Counter(ground_truth_identities)
        indices_by_identity: defaultdict[ObjectIdentity, list[int]] = defaultdict(list)
        merged_indices = []
        for index, identity in enumerate(identities):
            occurrences = indices_by_identity[identity]
            occurrences.append(index)
            allowed_count = max(1, ground_truth_counts[identity])
            # Further occurrences cycle through the first `allowed_count`.
            merged_indices.append(occurrences[(len(occurrences) - 1) % allowed_count])
        relations = map_object_indices(self.relations, np.array(merged_indices))
        return Graph(self.labels, self.boxes, relations, self.scores, self.id)

    def has_objects_of(self, ground_truth: "Graph") -> bool:
        """Return whether both graphs have exactly the same labels and boxes, in the same order."""
        has_same_boxes = np.array_equal(self.boxes, ground_truth.boxes)
        return has_same_boxes and np.array_equal(self.labels, ground_truth.labels)

    def has_boxes_of(self, ground_truth: "Graph") -> bool:
        """Return whether every box is a ground-truth box, with at most one label per ground-truth object."""
        box_indices = self.match_objects(ground_truth, by_label=False).tolist()
        labelled_boxes = set(zip(box_indices, self.labels.tolist(), strict=True))
        label_counts = Counter(box_index for box_index, _ in labelled_boxes)
        allowed_counts = Counter(ground_truth.match_objects(ground_truth, by_label=False).tolist())
        return label_counts <= allowed_counts

    def _list_identities(self) -> list[ObjectIdentity]:
        boxes = map(tuple, self.boxes.tolist())
        return list(zip(self.labels.tolist(), boxes, strict=True))


def _convert_to_array(values: ArrayLike, dtype: type) -> np.ndarray:
    if hasattr(values, "is_floating_point"):  # detects a tensor without importing torch
        tensor = cast("Tensor", values).detach().cpu()
        if tensor.is_floating_point():
            tensor = tensor.double()  # NumPy has no bfloat16
        values = tensor.numpy()
    return np.asarray(values, dtype)


def _convert_scores(values: ArrayLike, image_id: str | int | None) -> np.ndarray:
    scores = _convert_to_array(values, np.float32)
    if np.isnan(scores).any():
        raise InputError(f"Image {image_id}: a score is NaN or missing. Give every relation a numeric score.")
    return scores


def map_object_indices(relations: np.ndarray, mapping: np.ndarray) -> np.ndarray:
    """Return a copy of `relations` [R, 3] with each subject and object index i replaced by `mapping[i]`."""
    mapped_relations = relations.copy()
    mapped_relations[:, ::2] = mapping[relations[:, ::2]]
    return mapped_relations


def rank_triplets(relations: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort `relations` [R, 3] by descending `scores` [R], and drop duplicates. Ties keep their input order.

    Returns:
        The indices [U] of the distinct relations in rank order, and the rank [U] of each one among the
        predicates of its pair, from 0.
    """
    order = np.argsort(-scores, kind="stable")
    ranked_relations = relations[order]
    # Pack each triplet into one integer: 20 bits for the object index, and 22 for the predicate id.
    pair_keys = ranked_relations[:, 0] << 20 | ranked_relations[:, 2]
    triplet_keys = pair_keys << 22 | ranked_relations[:, 1]
    _, first_indices = np.unique(triplet_keys, return_index=True)
    if len(first_indices) < len(order):
        first_indices.sort()
        order = order[first_indices]
        pair_keys = pair_keys[first_indices]

    # Group by pair. A triplet's offset from the start of its group is its rank within the pair.
    pair_order = np.argsort(pair_keys, kind="stable")
    grouped_keys = pair_keys[pair_order]
    group_starts = np.searchsorted(grouped_keys, grouped_keys)
    ranks_in_pair = np.empty(len(order), np.int64)
    ranks_in_pair[pair_order] = np.arange(len(order)) - group_starts
    return order, ranks_in_pair


def select_top_triplets(
    pairs: np.ndarray, scores: np.ndarray, top: int | None = None, ks: Sequence[int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Select the triplets that are among an image's `top` best for at least one k in `ks`.

    Args:
        pairs: [P, 2] subject index and object index.
        scores: [P, predicates] the score of each pair for each predicate id.
        top: The maximum number of triplets for each k. None means no limit.
        ks: Each value is a maximum number of predicates per pair. None means all predicates.

    Returns:
        The triplets [R, 3] and their scores [R], by descending score.
    """
    predicate_count = scores.shape[1]
    ks = ks or [predicate_count]
    if top is not None and len(pairs) > top:
        # Only the `top` pairs with the highest maximum score can have a triplet among the `top` best.
        pair_order = np.argsort(-scores.max(1), kind="stable")
        best_pair_indices = np.sort(pair_order[:top])
        pairs = pairs[best_pair_indices]
        scores = scores[best_pair_indices]

    if max(ks) == 1 and predicate_count:  # ties go to the first predicate either way
        best_predicate_ids = scores.argmax(1, keepdims=True)
    else:
        best_predicate_ids = np.argsort(-scores, axis=1, kind="stable")[:, : max(ks)]  # [P, k]
    candidate_scores = np.take_along_axis(scores, best_predicate_ids, 1).ravel()  # [P * k]
    order = np.argsort(-candidate_scores, kind="stable")
    pair_indices, ranks_in_pair = np.divmod(order, best_predicate_ids.shape[1])

    ranks_by_k = [np.flatnonzero(ranks_in_pair < k)[:top] for k in ks]
    selected_ranks = np.unique(np.concatenate(ranks_by_k))
    pair_indices = pair_indices[selected_ranks]
    predicate_ids = best_predicate_ids[pair_indices, ranks_in_pair[selected_ranks]]
    triplets = np.column_stack([pairs[pair_indices, 0], predicate_ids, pairs[pair_indices, 1]])
    return triplets, candidate_scores[order[selected_ranks]]
