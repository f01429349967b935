"""Mean average precision: how well each predicate's score ranks the annotated pairs of a split."""

from array import array
from statistics import fmean

import numpy as np

from vrdzoo.metrics.graph import Graph
from vrdzoo.metrics.protocols import PREDICATE
from vrdzoo.metrics.results import MEAN_AP, MetricRecord, format_metric_name
from vrdzoo.metrics.rows import gather_objects, hash_image_id

UNSCORED = -np.inf  # the score of a (pair, predicate) without a prediction


def compute_average_precision(scores: np.ndarray, positive_indices: np.ndarray) -> float:
    """Return the mean precision at the positives of `scores` [P]. Tied scores share their last rank."""
    sorted_scores = np.sort(scores)
    thresholds = np.sort(scores[positive_indices])
    # For each threshold, count the scores that are at least as high.
    true_positive_counts = len(thresholds) - np.searchsorted(thresholds, thresholds)
    prediction_counts = len(sorted_scores) - np.searchsorted(sorted_scores, thresholds)
    return float((true_positive_counts / prediction_counts).mean())


def get_annotated_scores(
    predicted: Graph, ground_truth: Graph, predicate_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Look up the predicted scores of an image's annotated pairs.

    Returns:
        The distinct annotated pairs [P, 2], and their scores [P, predicate_count]. A triplet that is not
        predicted has the score UNSCORED, and one that is predicted several times has its highest score.
    """
    annotated_pairs = np.unique(ground_truth.pairs, axis=0)
    object_count = len(ground_truth.labels)
    # Map the objects of both graphs to ground-truth indices.
    if predicted.has_objects_of(ground_truth):
        # Only the index distinguishes two objects with the same label and box, so preserve it.
        ground_truth_matches = predicted_matches = np.arange(object_count)
    else:
        ground_truth_matches = ground_truth.match_objects(ground_truth)
        predicted_matches = predicted.match_objects(ground_truth)

    pair_strides = [object_count, 1]  # a pair's key is subject_index * object_count + object_index
    annotated_keys = ground_truth_matches[annotated_pairs] @ pair_strides
    unique_keys, pair_rows = np.unique(annotated_keys, return_inverse=True)

    predicted_pairs = predicted_matches[predicted.pairs]  # [R, 2]; -1 for an unmatched object
    predicted_keys = predicted_pairs @ pair_strides
    predicate_ids = predicted.relations[:, 1]
    is_annotated = (predicted_pairs >= 0).all(1) & np.isin(predicted_keys, unique_keys)
    is_used = is_annotated & (predicate_ids < predicate_count)

    scores = np.full((len(unique_keys), predicate_count), UNSCORED, np.float32)
    score_rows = np.searchsorted(unique_keys, predicted_keys[is_used])
    np.maximum.at(scores, (score_rows, predicate_ids[is_used]), predicted.scores[is_used])
    return annotated_pairs, scores[pair_rows]


class MeanAP:
    """Accumulates one float32 per annotated pair and predicate, in the process that scored the pair."""

    def __init__(self, predicate_count: int) -> None:
        self.predicate_count = predicate_count
        # Flat buffers grow in place. A list of arrays would need a full copy to be concatenated.
        self._pair_keys = array("q")  # [P] the image's key plus the pair's index in the image
        self._scores = array("f")  # [P, predicate_count]
        self._positives = array("q")  # [R, 2] the pair key and predicate id of each ground-truth relation

    def add(
        self, ground_truth: Graph, pairs: np.ndarray, scores: np.ndarray, predicate_ids: np.ndarray
    ) -> None:
        """Add one image.

        Args:
            ground_truth: The image's annotations.
            pairs: [P, 2] its distinct annotated pairs.
            scores: [P, C] their predicate scores.
            predicate_ids: [C] the predicate of each column. Ids of `predicate_count` or more are ignored.
        """
        score_table = np.full((len(pairs), self.predicate_count), UNSCORED, np.float32)
        is_dataset_predicate = predicate_ids < self.predicate_count
        score_table[:, predicate_ids[is_dataset_predicate]] = scores[:, is_dataset_predicate]
        pair_keys = hash_image_id(ground_truth.id) + np.arange(len(pairs), dtype=np.int64)
        is_same_pair = (pairs[:, None] == ground_truth.pairs).all(-1)  # [P, R]
        pair_indices, relation_indices = is_same_pair.nonzero()
        positives = np.column_stack([pair_keys[pair_indices], ground_truth.relations[relation_indices, 1]])
        self._pair_keys.frombytes(pair_keys.tobytes())
        self._scores.frombytes(score_table.tobytes())
        self._positives.frombytes(positives.tobytes())

    def compute_records(
        self, image_keys: np.ndarray
    ) -> tuple[MetricRecord, list[MetricRecord], dict[str, np.ndarray]]:
        """Return the mean AP, the AP of each ground-truth predicate, and the arrays for a bootstrap.

        Every process must call this, with the sorted keys of all images. The arrays are the levels
        [predicates, pairs], each pair's image, and each positive's index into the levels. A pair's level is
        the number of distinct scores of positives that it reaches, which is all that AP depends on.
        """
        all_pair_keys = _gather_array(np.asarray(self._pair_keys))
        pair_keys, first_indices = np.unique(all_pair_keys, return_index=True)  # drops repeated images
        positives = _gather_array(np.asarray(self._positives)).reshape(-1, 2)
        positive_keys, positive_predicate_ids = positives.T
        local_scores = np.asarray(self._scores).reshape(-1, self.predicate_count)
        metric_fields: MetricRecord = {"protocol": PREDICATE, "metric": MEAN_AP, "top": None, "k": None}

        predicate_records = []
        levels: list[np.ndarray] = []
        positive_cells = []
        for predicate_id in np.unique(positive_predicate_ids).tolist():
            predicate_keys = np.unique(positive_keys[positive_predicate_ids == predicate_id])
            positive_indices = np.searchsorted(pair_keys, predicate_keys)
            if predicate_id < self.predicate_count:
                # Gather one column at a time, so that no process holds the other processes' full tables.
                scores = _gather_array(local_scores[:, predicate_id])[first_indices]
            else:
                scores = np.full(len(pair_keys), UNSCORED)
            value = 100 * compute_average_precision(scores, positive_indices)
            thresholds = np.unique(scores[positive_indices])
            positive_cells += [(len(levels), index) for index in positive_indices.tolist()]
            levels.append(
                np.searchsorted(thresholds, scores, "right").astype(np.min_scalar_type(len(thresholds)))
            )
            predicate_records.append(
                metric_fields | {"predicate": predicate_id, "value": value, "pairs": len(positive_indices)}
            )
        mean_value = fmean(record["value"] for record in predicate_records)
        name = format_metric_name(metric_fields)
        arrays = {
            name: np.stack(levels),
            f"{name}/images": np.searchsorted(image_keys, pair_keys, "right") - 1,
            f"{name}/positives": np.array(positive_cells),
        }
        return metric_fields | {"value": mean_value}, predicate_records, arrays


def _gather_array(values: np.ndarray) -> np.ndarray:
    """Concatenate the `values` of all processes."""
    return np.concatenate(gather_objects(values))
