"""Recomputing a metric on resampled images, from the arrays that a run stores.

A statistic maps `weights` [images, resamples], the number of times that each resample contains each image, to
the metric's percentages [resamples]. With weights of 1 it gives the metric itself.
"""

from collections.abc import Callable, Mapping

import numpy as np
from scipy.sparse import csr_array

from vrdzoo.metrics.results import MEAN_AP, MetricRecord, format_metric_name

type Statistic = Callable[[np.ndarray], np.ndarray]
type PerImageCounts = Mapping[str, Mapping[str, list[int]]]
type Arrays = Mapping[str, np.ndarray]


def build_statistic(
    name: str, metrics_by_name: Mapping[str, MetricRecord], per_image: PerImageCounts, arrays: Arrays
) -> Statistic | None:
    """Return None if the run did not store what the metric `name` needs. See `EvaluationResults`."""
    metric = metrics_by_name[name]
    protocol = metric["protocol"]
    image_count = len(next(iter(per_image.values()))["totals"])
    is_pooled = "total" in metric  # a ratio of sums, and not a mean of each image's ratio
    if name in per_image:
        hits, totals = (np.array(per_image[name][key]) for key in ("hits", "totals"))
        return _build_ratio_statistic(csr_array(hits[None]), csr_array(totals[None]), is_pooled)
    match metric["metric"]:
        case "zero_shot_recall" if name in arrays:
            images = arrays[f"{protocol}/images"][arrays[f"{protocol}/is_unseen"]]
            return _build_recall_statistic(
                np.zeros_like(images), images, arrays[name], image_count, is_pooled
            )
        case "mean_recall" if name in arrays:
            predicates, images = arrays[f"{protocol}/predicates"], arrays[f"{protocol}/images"]
            return _build_recall_statistic(predicates, images, arrays[name], image_count, is_pooled=False)
        case "f1":
            recall, mean_recall = (
                build_statistic(
                    format_metric_name(metric | {"metric": part}), metrics_by_name, per_image, arrays
                )
                for part in ("recall", "mean_recall")
            )
            return _build_f1_statistic(recall, mean_recall) if recall and mean_recall else None
        case metric_kind if metric_kind == MEAN_AP and name in arrays:
            return _build_mean_ap_statistic(arrays, name, image_count)
    return None


def _count_by_image(
    rows: np.ndarray, images: np.ndarray, counts: np.ndarray, shape: tuple[int, int]
) -> csr_array:
    """Sum `counts` into a table [rows, images]."""
    return csr_array((counts.astype(float), (rows, images)), shape)


def _build_recall_statistic(
    groups: np.ndarray, images: np.ndarray, is_hit: np.ndarray, image_count: int, is_pooled: bool
) -> Statistic:
    """The arrays are [relations]. The result is the mean over the groups of their recalls."""
    shape = int(groups.max()) + 1, image_count
    hits = _count_by_image(groups, images, is_hit, shape)
    return _build_ratio_statistic(
        hits, _count_by_image(groups, images, np.ones(len(is_hit)), shape), is_pooled
    )


def _build_ratio_statistic(hits: csr_array, totals: csr_array, is_pooled: bool) -> Statistic:
    """`hits` and `totals` are [groups, images]."""
    if not is_pooled:
        reciprocals = totals.astype(float)
        reciprocals.data **= -1
        hits, totals = hits * reciprocals, totals * reciprocals
    return lambda weights: _average_ratios(hits @ weights, totals @ weights)


def _average_ratios(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return the mean percentage of the rows, without those whose denominator is 0 in a resample."""
    return 100 * _divide(_divide(numerators, denominators).sum(0), (denominators > 0).sum(0))


def _divide(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return 0 where the denominator is 0."""
    return numerators / np.where(denominators > 0, denominators, np.inf)


def _build_f1_statistic(recall: Statistic, mean_recall: Statistic) -> Statistic:
    def compute_f1(weights: np.ndarray) -> np.ndarray:
        recalls, mean_recalls = recall(weights), mean_recall(weights)
        return _divide(2 * recalls * mean_recalls, recalls + mean_recalls)

    return compute_f1


def _build_mean_ap_statistic(arrays: Arrays, name: str, image_count: int) -> Statistic:
    pair_images = arrays[f"{name}/images"]
    positive_rows, positive_pairs = arrays[f"{name}/positives"].T
    tables = []  # for each predicate, the pairs and the positives [levels, images], highest level first
    for row, levels in enumerate(arrays[name]):
        shape = int(levels.max()), image_count
        tables.append(
            [
                _count_by_image(shape[0] - levels[pairs], pair_images[pairs], np.ones(len(pairs)), shape)
                for pairs in (np.flatnonzero(levels), positive_pairs[positive_rows == row])
            ]
        )

    def compute_mean_ap(weights: np.ndarray) -> np.ndarray:
        precision_sums, positive_totals = [], []
        for pair_counts, positive_counts in tables:
            positives = positive_counts @ weights  # [levels, resamples]
            precisions = _divide(positives.cumsum(0), (pair_counts @ weights).cumsum(0))
            precision_sums.append((positives * precisions).sum(0))
            positive_totals.append(positives.sum(0))
        return _average_ratios(np.array(precision_sums), np.array(positive_totals))

    return compute_mean_ap
