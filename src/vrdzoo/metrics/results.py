"""Metric records, as stored in metrics.json, and their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vrdzoo.errors import InputError
from vrdzoo.metrics.protocols import ACCURACY, PREDICATE, SGCLS

# A JSON object. "protocol", "metric", "top" and "k" identify the metric, and "value" is a percentage.
MetricRecord = dict[str, Any]
MEAN_AP = "mean_ap"
OBJECT_ACCURACY = "object_accuracy"
METRICS = {  # from a metric's short name to its full name
    "r": "recall",
    "mr": "mean_recall",
    "zsr": "zero_shot_recall",
    "f1": "f1",
    "map": MEAN_AP,
    OBJECT_ACCURACY: OBJECT_ACCURACY,
    ACCURACY: ACCURACY,
}
DEFAULT_TOP = 50
DEFAULT_K = 1
METRIC_NAME_PATTERN = re.compile(
    r"(?:val/)?(?:(?P<protocol>\w+)/)?(?P<metric>\w+)(?:@(?P<top>\d+))?(?:/k=(?P<k>\d+))?"
)


@dataclass
class EvaluationResults:
    """The metrics of one split.

    Attributes:
        results: One record per metric.
        per_predicate: One record per metric and predicate.
        per_image: By metric name, each image's "hits" and "totals". The order depends only on the image ids.
        arrays: What a bootstrap of the other metrics needs. Images are numbered as in `per_image`.
            `Recall.build_arrays` and `MeanAP.compute_records` describe the entries.
        images: A digest of those image ids.
        image_count: The number of images that were evaluated.
        zero_shot_count: The number of ground-truth relations whose label triplet is not in the training data.
        detector_recall: Under a detection protocol, the percentage of ground-truth objects that a detection
            of the same label overlaps with an IoU of 0.5 or more.
    """

    results: list[MetricRecord] = field(default_factory=list)
    per_predicate: list[MetricRecord] = field(default_factory=list)
    per_image: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    images: str = ""
    image_count: int = 0
    zero_shot_count: int | None = None
    detector_recall: float | None = None


def format_metric_name(record: MetricRecord) -> str:
    """Return the record's full name, such as "predicate/recall@50/k=1"."""
    top_suffix = "" if record["top"] is None else f"@{record['top']}"
    k_suffix = "" if record["k"] is None else f"/k={record['k']}"
    return f"{record['protocol']}/{record['metric']}{top_suffix}{k_suffix}"


def parse_metric_name(
    name: str | None, protocol: str, setting: str = "monitor", other_names: Sequence[str] = ()
) -> MetricRecord:
    """Return the identifying fields of the metric that a setting names.

    Args:
        name: A metric name. It may omit its protocol, K (default 50) and k (default 1). None selects recall,
            or accuracy for binary classification.
        protocol: The name of the default protocol.
        setting: The name of the setting, for error messages.
        other_names: Further values that the setting accepts, for error messages.
    """
    default_metric = ACCURACY if protocol == ACCURACY else "recall"
    match = METRIC_NAME_PATTERN.fullmatch(str(name or default_metric).lower())
    metric = METRICS.get(match["metric"], match["metric"]) if match else None
    if not match or metric not in METRICS.values():
        raise InputError(
            f"{setting}={name} is not a metric name. Write one of {', '.join(METRICS.values())}, "
            "optionally with its protocol, K and k, as in predcls/mean_recall@100/k=1."
            + (f" It also takes {', '.join(other_names)}." if other_names else "")
        )
    if metric == MEAN_AP and protocol != ACCURACY:
        if match["protocol"] not in (None, PREDICATE) or match["top"] or match["k"]:
            raise InputError(
                f"{setting}={name}: {MEAN_AP} exists only under protocol {PREDICATE}, and has no K or k. "
                f"Write {setting}={MEAN_AP}."
            )
        protocol = PREDICATE
    elif metric == OBJECT_ACCURACY:
        protocol = SGCLS
    has_cutoffs = metric not in (MEAN_AP, ACCURACY, OBJECT_ACCURACY)
    return {
        "protocol": match["protocol"] or protocol,
        "metric": metric,
        "top": int(match["top"] or DEFAULT_TOP) if has_cutoffs else None,
        "k": int(match["k"] or DEFAULT_K) if has_cutoffs else None,
    }


def select_headline_record(results: Sequence[MetricRecord]) -> MetricRecord:
    """Return the primary metric: the first protocol's recall or accuracy, at its lowest k, nearest K=50."""

    def get_sort_key(record: MetricRecord) -> tuple[int, int]:
        top = record["top"] or DEFAULT_TOP
        return record["k"] or 0, abs(top - DEFAULT_TOP)

    candidates = [
        record
        for record in results
        if record["protocol"] == results[0]["protocol"] and record["metric"] in ("recall", ACCURACY)
    ]
    return min(candidates, key=get_sort_key)


def add_f1_records(results: Sequence[MetricRecord]) -> list[MetricRecord]:
    """Return `results` followed by each missing F1: the harmonic mean of a recall and its mean recall."""
    records_by_name = {format_metric_name(record): record for record in results}
    for record in results:
        if record["metric"] != "mean_recall":
            continue
        recall_name = format_metric_name(record | {"metric": "recall"})
        recall = records_by_name[recall_name]["value"]
        mean_recall = record["value"]
        f1 = 2 * recall * mean_recall / (recall + mean_recall) if recall + mean_recall else 0.0
        f1_record = record | {"metric": "f1", "value": f1}
        records_by_name.setdefault(format_metric_name(f1_record), f1_record)
    return list(records_by_name.values())
