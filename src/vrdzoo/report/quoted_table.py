"""The table of metric values quoted from papers, which are stored in quoted.csv."""

import csv
from collections import defaultdict
from importlib.resources import files

from vrdzoo.metrics.results import MetricRecord, format_metric_name
from vrdzoo.report.run_groups import RunGroup
from vrdzoo.report.table import Table
from vrdzoo.report.text import format_metric_title

# The annotated images and relations of each official test split. A subset under the same dataset name is
# not comparable with the papers.
OFFICIAL_TEST_IMAGE_COUNTS = {"vrd": 955, "vg150": 26446}
OFFICIAL_TEST_RELATION_COUNTS = {"vrd": 7638, "spatialsense": 3622}


def build_quoted_table(group: RunGroup, protocol: str, columns: list[MetricRecord]) -> Table | None:
    """Tabulate the papers' values of `columns`. There is no table unless the test split is official."""
    values_by_paper: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    if _is_official_test_split(group):
        for metric in _read_quoted_metrics():
            if (metric["dataset"], metric["protocol"]) == (group.dataset, protocol):
                values_by_paper[metric["model"], metric["source"]][format_metric_name(metric)] = metric[
                    "value"
                ]
    quoted_names = {name for values in values_by_paper.values() for name in values}
    columns = [column for column in columns if format_metric_name(column) in quoted_names]
    if not columns:
        return None
    rows = []
    for (model, source), values in values_by_paper.items():
        cells = [values.get(format_metric_name(column), "") for column in columns]
        rows.append([f"{model} (quoted)", *cells, source])
    return Table(
        title=f"Quoted: protocol {protocol}",
        header=["Model", *map(format_metric_title, columns), "Source"],
        rows=rows,
        note="Values as published in the papers; not measured by vrdzoo.",
    )


def _is_official_test_split(group: RunGroup) -> bool:
    """Return whether the runs scored a full test split whose size matches every known official count."""
    if group.split != "test" or group.first_run.limit:
        return False
    expected_image_count = OFFICIAL_TEST_IMAGE_COUNTS.get(group.dataset, group.image_count)
    expected_relation_count = OFFICIAL_TEST_RELATION_COUNTS.get(group.dataset, group.relation_count)
    return group.image_count == expected_image_count and group.relation_count == expected_relation_count


def _read_quoted_metrics() -> list[MetricRecord]:
    """Parse quoted.csv. `value` stays a string, so that it keeps the digits that the paper prints."""
    text = (files("vrdzoo.report") / "quoted.csv").read_text(encoding="utf-8")
    metrics: list[MetricRecord] = list(csv.DictReader(text.splitlines()))
    for metric in metrics:
        for key in ("top", "k"):
            metric[key] = int(metric[key]) if metric[key] else None
    return metrics
