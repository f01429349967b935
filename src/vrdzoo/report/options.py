"""The settings that choose what a report shows and tests."""

from collections.abc import Sequence

from vrdzoo.errors import InputError, format_truncated_list, validate_settings
from vrdzoo.metrics.protocols import PREDICATE
from vrdzoo.metrics.results import MetricRecord, format_metric_name, parse_metric_name
from vrdzoo.report.run_groups import RunGroup, Variant

COST_COLUMNS = ("parameters", "trainable_parameters", "train_seconds", "latency_ms")

type Names = str | Sequence[str] | None
type Rows = Sequence[str | int] | None


class ReportOptions:
    """`report` documents the arguments. Invalid names are rejected here, before a benchmark trains."""

    def __init__(self, metric: Names = None, columns: Names = None, compare: Rows = None) -> None:
        self.metrics = _list_names(metric, "metric")
        self.columns = _list_names(columns, "columns")
        self.compared_rows = validate_settings(compare, tuple[str | int, str | int] | None, "compare")
        for setting, name in self._list_metric_names():
            parse_metric_name(name, PREDICATE, setting, COST_COLUMNS if setting == "columns" else ())

    def validate_groups(self, groups: Sequence[RunGroup]) -> None:
        """Raise for a metric or a row that no group has."""
        groups = [group for group in groups if not group.is_search]
        for setting, name in self._list_metric_names():
            if not any(find_metric(group, name) for group in groups):
                available_names = dict.fromkeys(name for group in groups for name in group.metrics_by_name)
                raise InputError(
                    f"{setting}={name}: no run has that metric. Choose among "
                    f"{format_truncated_list(list(available_names), 40)}."
                )
        if self.compared_rows and not any(self._find_requested_variants(group) for group in groups):
            row_names = dict.fromkeys(variant.name for group in groups for variant in group.variants)
            raise InputError(
                f"compare={list(self.compared_rows)}: no table has both rows. Give two row numbers, or two "
                f"of these names: {format_truncated_list(list(row_names), 20, '; ')}."
            )

    def select_tested_metrics(self, group: RunGroup) -> list[MetricRecord]:
        """Return those of `metric=`; or else the runs' monitor if they share one; or else the headline."""
        monitors = {run.record["monitor"] for run in group.runs if run.record.get("monitor")}
        for names in (self.metrics, monitors if len(monitors) == 1 else ()):
            if metrics := [metric for name in names if (metric := find_metric(group, name))]:
                return metrics
        return [group.headline_metric]

    def select_compared_variants(self, group: RunGroup) -> list[Variant]:
        """Return the rows of `compare=`, or else the two best by the tested metric; or fewer than two."""
        tested_metric = self.select_tested_metrics(group)[0]
        return (
            self._find_requested_variants(group) or group.rank_variants(format_metric_name(tested_metric))[:2]
        )

    def _find_requested_variants(self, group: RunGroup) -> list[Variant]:
        variants: dict[str | int, Variant] = dict(enumerate(group.variants, 1))
        variants |= {variant.name: variant for variant in group.variants}
        if self.compared_rows and all(row in variants for row in self.compared_rows):
            return [variants[row] for row in self.compared_rows]
        return []

    def _list_metric_names(self) -> list[tuple[str, str]]:
        """Return each metric name with the setting that lists it."""
        column_names = [("columns", name) for name in self.columns if name not in COST_COLUMNS]
        return [("metric", name) for name in self.metrics] + column_names


def find_metric(group: RunGroup, name: str) -> MetricRecord | None:
    """`name` may omit the protocol, K and k, which then are those of the group's headline metric."""
    if name in group.metrics_by_name:  # a custom protocol may have a name that cannot be parsed
        return group.metrics_by_name[name]
    headline = group.headline_metric
    metric = parse_metric_name(name, headline["protocol"])
    candidates = [metric]
    if metric["top"]:
        defaults = {key: headline[key] for key, marker in (("top", "@"), ("k", "/k=")) if marker not in name}
        candidates.append(metric | defaults)
    return next(filter(None, (group.metrics_by_name.get(format_metric_name(x)) for x in candidates)), None)


def _list_names(names: Names, setting: str) -> list[str]:
    names = [names] if isinstance(names, str) else names
    return list(dict.fromkeys(validate_settings(names, list[str] | None, setting) or ()))
