"""The metrics of the run that trained a model, which its model card shows."""

from contextlib import suppress
from pathlib import Path, PurePath

from msgspec import Struct

from vrdzoo.errors import InputError, validate_settings
from vrdzoo.storage.locations import is_hub_name
from vrdzoo.storage.records import StoredResult, read_metrics, read_record, read_settings


class MetricRecord(StoredResult, omit_defaults=True):
    limit: str | None = None  # set if only a part of the split was scored


class ModelMetrics(Struct):
    """The metrics of a training run, as a checkpoint and its model card store them."""

    dataset: str
    detector: str | None
    results: list[MetricRecord]
    caveat: str | None = None  # set if the results could be mistaken for the dataset's official metric


def read_run_metrics(checkpoint_path: Path) -> ModelMetrics | None:
    """Return the metrics of the finished training run whose best.ckpt is `checkpoint_path`, or None.

    Missing or corrupt run files give None too, because a checkpoint must load without its run directory.
    """
    if checkpoint_path.name != "best.ckpt":
        return None
    run_directory = checkpoint_path.parent
    with suppress(InputError):
        record = read_record(run_directory)
        if record["verb"] == "train" and record["finished"]:
            detector = read_settings(run_directory, record).get("detector")
            fields = {
                "dataset": record.get("dataset"),
                "caveat": record.get("caveat"),
                "detector": detector and get_public_name(detector),
                "results": read_metrics(run_directory)["results"],
            }
            return validate_settings(fields, ModelMetrics, "metrics")
    return None


def get_public_name(model_name: str) -> str:
    """Return a Hub id unchanged, and only the last component of a local path, which may be private."""
    return model_name if is_hub_name(model_name) else PurePath(model_name).name
