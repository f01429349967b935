"""results.csv: one row for each metric of each run."""

import csv
import io
from collections.abc import Iterator, Sequence

from vrdzoo.report.escaping import escape_for_spreadsheet
from vrdzoo.report.run_groups import Run
from vrdzoo.report.section import Section

COLUMNS = (
    *("dataset", "data_fingerprint", "model", "variant", "seed", "split", "protocol", "metric", "top", "k"),
    *("value", "hits", "total", "trainable_parameters", "train_seconds", "latency_ms", "run"),
    *("limit", "val_score", "caveat", "dataset_directory"),
)


def render_csv(sections: Sequence[Section]) -> str:
    """Return the CSV text. It holds measured metrics only, and none quoted from papers."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(COLUMNS)
    for section in sections:
        for variant in section.group.variants:
            for run in variant.runs:
                writer.writerows(_build_rows(run, variant.name))
    return buffer.getvalue()


def _build_rows(run: Run, variant_name: str) -> Iterator[list[object]]:
    run_fields = run.record | {
        "data_fingerprint": f"sha256:{run.data_fingerprint}",
        "variant": variant_name,
        "seed": run.settings.get("seed"),
        "train_seconds": run.train_seconds,
        "run": run.directory.name,
        "val_score": run.val_score,
    }
    for metric in run.metrics["results"]:
        fields = run_fields | metric
        yield [escape_for_spreadsheet(fields.get(column)) for column in COLUMNS]
