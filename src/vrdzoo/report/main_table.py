"""The main table of a run group: one row for each variant, with its metrics and its costs."""

from collections import defaultdict
from typing import NamedTuple

from vrdzoo.metrics.results import (
    MEAN_AP,
    OBJECT_ACCURACY,
    MetricRecord,
    format_metric_name,
    select_headline_record,
)
from vrdzoo.report.options import COST_COLUMNS, ReportOptions, find_metric
from vrdzoo.report.run_groups import RunGroup, Variant
from vrdzoo.report.table import Table, format_mean, format_mean_and_std
from vrdzoo.report.text import format_metric_title

METRIC_ORDER = ("recall", "zero_shot_recall", "mean_recall", MEAN_AP, OBJECT_ACCURACY, "accuracy")


class Cost(NamedTuple):
    heading: str
    decimals: int
    divisor: float = 1
    note: str = ""


COSTS = {
    "parameters": Cost("Params (M)", 1, 1e6),
    "trainable_parameters": Cost("Trainable params (M)", 2, 1e6),
    "train_seconds": Cost("Training time (s)", 0, note="Training time includes any uncached features."),
    "latency_ms": Cost(
        "Latency (ms)", 1, note="Latency is for one image's annotated pairs, without the cache."
    ),
}


class Column(NamedTuple):
    heading: str
    cells: list[str]
    protocol: str = ""  # of a metric


def build_main_table(group: RunGroup, options: ReportOptions) -> Table:
    columns = [Column("Model", [variant.name for variant in group.variants])]
    seed_counts = [len(variant.runs) for variant in group.variants]
    if len(set(seed_counts)) > 1:
        columns.append(Column("Seeds", list(map(str, seed_counts))))
        seed_note = "mean ± standard deviation over seeds"
    else:
        seed_note = (
            f"mean ± standard deviation over {seed_counts[0]} seeds" if seed_counts[0] > 1 else "one seed"
        )
    notes = [f"Measured, in percent; {seed_note}. The best mean of each metric is in bold."]

    metric_columns = _build_metric_columns(group, select_main_metrics(group, options))
    bold_cells = {
        (row_index, column_index)
        for column_index, column in enumerate(metric_columns, len(columns))
        for row_index in _find_best_rows(column.cells)
    }
    columns += metric_columns
    for name in options.columns or COST_COLUMNS:
        if name in COSTS and any(cells := [_format_cost(variant, name) for variant in group.variants]):
            columns.append(Column(COSTS[name].heading, cells))
            notes.append(COSTS[name].note)

    protocols = dict.fromkeys(column.protocol for column in metric_columns)
    return Table(
        title=f"Results: {', '.join(protocols) or 'costs'}",
        header=[column.heading for column in columns],
        rows=[list(row) for row in zip(*(column.cells for column in columns), strict=True)],
        note=" ".join(filter(None, notes)),
        column_groups=[column.protocol for column in columns] if len(protocols) > 1 else [],
        bold_cells=bold_cells,
    )


def select_main_metrics(group: RunGroup, options: ReportOptions) -> list[MetricRecord]:
    """Return those of `columns=`, or else the usual ones of each protocol and the tested ones."""
    if options.columns:
        names = [name for name in options.columns if name not in COSTS]
        metrics = [metric for name in names if (metric := find_metric(group, name))]
    else:
        tested_metrics = options.select_tested_metrics(group)
        metrics = []
        for index, protocol_metrics in enumerate(group.metrics_by_protocol.values()):
            metrics += select_usual_metrics(protocol_metrics, is_detailed=index == 0)
            metrics += [metric for metric in tested_metrics if metric in protocol_metrics]
    if not group.has_comparable_zero_shot_recalls:
        metrics = [metric for metric in metrics if metric["metric"] != "zero_shot_recall"]
    return list({format_metric_name(metric): metric for metric in metrics}.values())


def select_usual_metrics(metrics: list[MetricRecord], is_detailed: bool) -> list[MetricRecord]:
    """Select what papers report of one protocol: recall and mean recall from the headline K upwards.

    `is_detailed` adds the recall at every other k, and the zero-shot recall at the headline K.
    """
    headline = select_headline_record(metrics)

    def is_selected(metric: MetricRecord) -> bool:
        is_below_headline = metric["top"] is not None and metric["top"] < headline["top"]
        if is_below_headline or metric["metric"] not in METRIC_ORDER:
            return False
        if metric["metric"] == "zero_shot_recall":
            return is_detailed and (metric["top"], metric["k"]) == (headline["top"], headline["k"])
        return metric["k"] in (headline["k"], None) or (is_detailed and metric["metric"] == "recall")

    return sorted(filter(is_selected, metrics), key=lambda metric: METRIC_ORDER.index(metric["metric"]))


def _build_metric_columns(group: RunGroup, metrics: list[MetricRecord]) -> list[Column]:
    """Merge the cutoffs at which a metric is equal in every row, as in "R@50/100"."""
    metrics_by_content = defaultdict(list)
    for metric in metrics:
        name = format_metric_name(metric)
        cells = tuple(format_mean_and_std(variant.get_values(name)) for variant in group.variants)
        metrics_by_content[format_metric_name(metric | {"top": None}), cells].append(metric)
    columns = []
    for (_, cells), (metric, *equal_metrics) in metrics_by_content.items():
        if equal_metrics:
            metric = metric | {"top": "/".join(str(x["top"]) for x in (metric, *equal_metrics))}
        columns.append(Column(format_metric_title(metric), list(cells), metric["protocol"]))
    return columns


def _find_best_rows(cells: list[str]) -> list[int]:
    """Compare the formatted means, so that values that round to the same text tie."""
    means = {row_index: float(cell.split()[0]) for row_index, cell in enumerate(cells) if cell}
    return [row_index for row_index, mean in means.items() if mean == max(means.values())]


def _format_cost(variant: Variant, name: str) -> str:
    values = [run.train_seconds if name == "train_seconds" else run.record.get(name) for run in variant.runs]
    return format_mean(values, COSTS[name].decimals, COSTS[name].divisor)
