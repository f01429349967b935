"""The sequence of tables for a run group, and those of schedules, zero-shot recalls and trials."""

import math
from collections import defaultdict
from collections.abc import Iterator

from vrdzoo.metrics.results import MetricRecord, format_metric_name
from vrdzoo.report.comparison_tables import MetricTest, build_ablation_tables, build_differences_table
from vrdzoo.report.main_table import build_main_table, select_usual_metrics
from vrdzoo.report.options import ReportOptions
from vrdzoo.report.quoted_table import build_quoted_table
from vrdzoo.report.run_groups import RunGroup, Variant
from vrdzoo.report.setting_changes import find_swept_keys
from vrdzoo.report.table import Table, format_mean, format_mean_and_std
from vrdzoo.report.text import format_metric_title, format_name_as_title, format_setting_value

SCHEDULE_HEADINGS = {
    "epochs": "Epochs",
    "steps": "Steps",
    "batch_size": "Global batch size",
    "precision": "Precision",
}


def build_tables(group: RunGroup, options: ReportOptions) -> Iterator[Table]:
    """Yield all tables of `group` in the order of the report."""
    if group.is_search:
        yield _build_trials_table(group)
        return
    yield build_main_table(group, options)
    for protocol, metrics in group.metrics_by_protocol.items():
        usual_metrics = select_usual_metrics(metrics, is_detailed=True)
        for metric in usual_metrics:
            if metric["metric"] == "zero_shot_recall" and not group.has_comparable_zero_shot_recalls:
                yield from _build_zero_shot_tables(group, metric)
        if quoted_table := build_quoted_table(group, protocol, usual_metrics):
            yield quoted_table
    tests = list(map(MetricTest, options.select_tested_metrics(group)))
    yield from build_ablation_tables(group, tests)
    yield from filter(None, (build_differences_table(group, test) for test in tests))
    if schedules_table := _build_schedules_table(group):
        yield schedules_table


def _build_schedules_table(group: RunGroup) -> Table | None:
    """Tabulate the training schedules, or return None if steps, batch size and precision all match."""
    variants = [variant for variant in group.variants if variant.model != "frequency"]
    cells_by_key = {
        key: [_format_schedule_cell(variant, key) for variant in variants] for key in SCHEDULE_HEADINGS
    }
    differing_headings = [
        SCHEDULE_HEADINGS[key].lower()
        for key, cells in cells_by_key.items()
        if key != "epochs" and len(set(cells) - {""}) > 1
    ]
    if not differing_headings:
        return None
    names = [variant.name for variant in variants]
    return Table(
        title=f"Schedules: the rows differ in {', '.join(differing_headings)}",
        header=["Model", *SCHEDULE_HEADINGS.values()],
        rows=[list(row) for row in zip(names, *cells_by_key.values(), strict=True)],
        note=(
            "Each head has its own default training length, so step counts may differ by design. A "
            "difference in a metric can be caused by the schedules as well as by the models. An empty cell "
            "means that the value was not recorded."
        ),
    )


def _format_schedule_cell(variant: Variant, key: str) -> str:
    """Return the recorded value of `key`, or its range such as "7 to 10" if the seeds differ."""
    values = []
    for run in variant.runs:
        fields = run.record | (run.record.get("schedule") or {})
        if fields.get(key) is not None:
            values.append(fields[key])
    if not values:
        return ""
    lowest, highest = min(values), max(values)
    return str(lowest) if lowest == highest else f"{lowest} to {highest}"


def _build_zero_shot_tables(group: RunGroup, metric: MetricRecord) -> Iterator[Table]:
    """Yield one table per set of zero-shot relations, since recalls on different sets are not comparable."""
    rows_by_count = defaultdict(list)
    for variant in group.variants:
        if values := variant.get_values(format_metric_name(metric)):
            row = [variant.name, str(len(variant.runs)), format_mean_and_std(values)]
            rows_by_count[variant.first_run.zero_shot_count].append(row)
    for count, rows in rows_by_count.items():
        yield Table(
            title=f"Zero-shot: protocol {metric['protocol']}, on {count or 'an unknown number of'} relations",
            header=["Model", "Seeds", format_metric_title(metric)],
            rows=rows,
            note="The models were trained on different triplets, so each table covers different relations.",
        )


def _build_trials_table(group: RunGroup) -> Table:
    """Rank the trials of a hyperparameter search by validation score. Trials without one come last."""
    runs = sorted(group.runs, key=lambda run: math.inf if run.val_score is None else -run.val_score)
    keys = find_swept_keys(runs)
    rows = []
    for rank, run in enumerate(runs, 1):
        setting_cells = [format_setting_value(run.settings.get(key)) for key in keys]
        rows.append([str(rank), *setting_cells, format_mean([run.val_score], decimals=2), run.directory.name])
    return Table(
        title="Trials, by validation score",
        header=["Rank", *keys, f"Validation {format_name_as_title(group.first_run.monitor)}", "Run"],
        rows=rows,
        note=(
            "The maximum of many validation scores is biased upwards. Retrain with the selected settings, "
            "and evaluate that run on the test split."
        ),
    )
