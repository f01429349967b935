"""Plain-text formatting of metrics and settings."""

import math
from collections import defaultdict
from collections.abc import Sequence

from tabulate import tabulate

from vrdzoo.metrics.results import METRIC_NAME_PATTERN, MetricRecord

_METRIC_TITLES = {
    "recall": "R",
    "zero_shot_recall": "zsR",
    "mean_recall": "mR",
    "f1": "F1",
    "mean_ap": "mean AP",
    "accuracy": "accuracy",
    "object_accuracy": "object accuracy",
}


def format_metric_title(metric: MetricRecord) -> str:
    """Return a short column heading, such as "R@50, k=1"."""
    title = _METRIC_TITLES[metric["metric"]]
    if metric["top"] is not None:
        title += f"@{metric['top']}"
    if metric["k"] is not None:
        title += f", k={metric['k']}"
    return title


def format_name_as_title(metric_name: str) -> str:
    """Turn "predicate/recall@50/k=1" into "predicate R@50, k=1". Any other text is returned unchanged."""
    match = METRIC_NAME_PATTERN.fullmatch(metric_name)
    if not (match and match["protocol"] and match["metric"] in _METRIC_TITLES):
        return metric_name
    return f"{match['protocol']} {format_metric_title(match.groupdict())}"


def format_setting_value(value: object) -> str:
    """Return a config value in compact form, such as "[EarlyStopping(patience=3)]" for a callback list."""
    if isinstance(value, list):
        return f"[{', '.join(map(format_setting_value, value))}]"
    if isinstance(value, dict):
        class_name = str(value.get("_target_", "")).rpartition(".")[2]
        arguments = [
            f"{key}={format_setting_value(item)}" for key, item in value.items() if key != "_target_"
        ]
        return f"{class_name}({', '.join(arguments)})"
    if isinstance(value, float):
        return str(float(f"{value:.6g}"))  # six significant digits
    return str(value)


def format_setting(key: str, value: object) -> str:
    """Return "key=value" without the "model." prefix of `key`."""
    return f"{key.removeprefix('model.')}={format_setting_value(value)}"


def format_metrics_table(results: Sequence[MetricRecord]) -> str:
    """Return one run's metrics, in percent, as a text table with one column for each cutoff K."""
    key_columns = ("split", "protocol", "metric", "k")
    values_by_row: dict[tuple[object, ...], dict[int | None, float]] = defaultdict(dict)
    for metric in results:
        row_key = tuple(metric[column] for column in key_columns)
        values_by_row[row_key][metric["top"]] = metric["value"]

    cutoffs = sorted({metric["top"] for metric in results}, key=lambda cutoff: cutoff or math.inf)
    cutoff_headings = ["no K" if cutoff is None else f"K={cutoff}" for cutoff in cutoffs]
    rows = [[*row_key, *map(values.get, cutoffs)] for row_key, values in values_by_row.items()]
    return tabulate(rows, [*key_columns, *cutoff_headings], floatfmt=".2f")
