"""Writing a run's metric files, and printing its metrics."""

from collections.abc import Mapping

import numpy as np

from vrdzoo.data.reader import Reader
from vrdzoo.files import write_atomically, write_json
from vrdzoo.metrics.results import EvaluationResults, MetricRecord
from vrdzoo.report.text import format_metrics_table
from vrdzoo.storage.migrations import RUN_FORMAT_VERSION
from vrdzoo.storage.records import BOOTSTRAP_FILE, format_dataset_title, read_metrics
from vrdzoo.storage.run_directory import RunDirectory


def write_results(
    run: RunDirectory,
    evaluation: EvaluationResults,
    reader: Reader,
    extra_details: Mapping[str, object],
    **metadata: object,
) -> None:
    """Write details.json, bootstrap.npz and metrics.json, mark the run as finished, and print its metrics.

    Args:
        run: The run's output directory.
        evaluation: The metrics to store.
        reader: The evaluated dataset.
        extra_details: Further fields of details.json.
        **metadata: Further fields of run.json.
    """
    details = {"images": evaluation.images, "per_image": evaluation.per_image, **extra_details}
    write_json(run.path / "details.json", details, 0)
    with write_atomically(run.path / BOOTSTRAP_FILE) as partial_path, partial_path.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **evaluation.arrays)
    metrics = {
        "format_version": RUN_FORMAT_VERSION,
        "results": evaluation.results,
        "per_predicate": evaluation.per_predicate,
    }
    write_json(run.path / "metrics.json", metrics)
    if evaluation.detector_recall is not None:
        metadata["detector_recall"] = evaluation.detector_recall
    run.update(
        dataset=reader.name,
        dataset_directory=reader.directory_name,
        finished=True,
        zero_shot_relations=evaluation.zero_shot_count,
        **metadata,
    )
    print_results(run)


def print_results(run: RunDirectory) -> list[MetricRecord]:
    """Print a finished run's metrics as a table, and return their records."""
    records = read_metrics(run.path)["results"]
    title = f"{run.record['model']} on {format_dataset_title(run.record)}"
    limit_note = f" (limited to {records[0]['limit']})" if "limit" in records[0] else ""
    print(f"\n{title}{limit_note}: {run.path}\n{format_metrics_table(records)}\n", flush=True)
    if (detector_recall := run.record.get("detector_recall")) is not None:
        print(
            f"The detector found {detector_recall:.2f}% of the true objects (same label, IoU of 0.5 or more)."
        )
    if caveat := run.record.get("caveat"):
        print(caveat)
    return records
