"""The table that is printed at the end of a multirun."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from tabulate import tabulate

from vrdzoo.errors import InputError
from vrdzoo.metrics.results import format_metric_name, select_headline_record
from vrdzoo.storage.records import read_metrics, read_record

COLUMNS = ("job", "status", "validation score", "split", "protocol", "metric", "value")


def format_sweep_summary(
    output_directory: Path, job_names: Sequence[str], failed_names: Collection[str]
) -> str:
    """Return a table with one row for each job. Columns that are empty for every job are omitted."""
    rows = []
    for name in job_names:
        if name in failed_names:  # any results in its directory belong to an earlier run
            rows.append({"job": name, "status": "failed"})
        else:
            rows.append({"job": name, "status": "finished"} | _read_job_results(output_directory / name))
    columns = [column for column in COLUMNS if any(column in row for row in rows)]
    table_rows = [[row.get(column, "") for column in columns] for row in rows]
    return f"\nJobs in {output_directory}:\n{tabulate(table_rows, columns, disable_numparse=True)}\n"


def _read_job_results(job_directory: Path) -> dict[str, str]:
    """Return the validation score and the headline metric, as far as the job has them."""
    results = {}
    with suppress(InputError):  # not every subcommand writes run.json and metrics.json
        validation_score = read_record(job_directory).get("val_score")
        if validation_score is not None:
            results["validation score"] = f"{validation_score:.2f}"
        headline = select_headline_record(read_metrics(job_directory)["results"])
        results["split"] = headline["split"]
        if "limit" in headline:
            results["split"] += f" ({headline['limit']})"
        results["protocol"] = headline["protocol"]
        results["metric"] = format_metric_name(headline).removeprefix(f"{headline['protocol']}/")
        results["value"] = f"{headline['value']:.2f}"
    return results
