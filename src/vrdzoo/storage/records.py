"""Reading and validating the files of a run directory, in any format version."""

import io
import zlib
from pathlib import Path
from typing import Annotated, Any
from zipfile import BadZipFile

import msgspec
import numpy as np
import yaml
from msgspec import Meta, Struct

from vrdzoo.errors import InputError
from vrdzoo.storage.migrations import (
    RUN_FORMAT_VERSION,
    add_model_settings,
    migrate_config,
    migrate_fingerprints,
    migrate_threshold,
)

BOOTSTRAP_FILE = "bootstrap.npz"
FORMAT_READERS = ("jsonl", "coco", "reltr", "label_studio")  # these name a file format, and no dataset


# The schemas list only the required keys. A file may have more.
class _RunSchema(Struct):
    format_version: int
    verb: str
    inputs: dict[str, str | None]
    finished: bool


class StoredResult(Struct):
    split: str
    protocol: str
    metric: str
    top: int | None
    k: int | None
    value: float


class _MetricsSchema(Struct):
    results: Annotated[list[StoredResult], Meta(min_length=1)]
    per_predicate: list[StoredResult]


class _DetailsSchema(Struct):
    images: str
    per_image: Annotated[dict[str, dict[str, list[int]]], Meta(min_length=1)]


def _read_validated_json(path: Path, schema: type[Struct], hint: str) -> dict[str, Any]:
    """Check a JSON file against `schema`, and return all its keys, including those not in the schema."""
    try:
        content = msgspec.json.decode(path.read_text(encoding="utf-8-sig"))
        msgspec.convert(content, schema)
    except (OSError, UnicodeError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged or not vrdzoo's ({error}). {hint}.") from None
    return content


def read_record(directory: Path) -> dict[str, Any]:
    """Return the content of run.json, with its fingerprints migrated to the current format."""
    record = _read_validated_json(
        directory / "run.json", _RunSchema, "Restore it, or choose another directory"
    )
    if record["format_version"] > RUN_FORMAT_VERSION:
        raise InputError(f"{directory} has the newer format {record['format_version']}. Upgrade vrdzoo.")
    return record | {"inputs": migrate_fingerprints(record["inputs"])}


def read_metrics(directory: Path) -> dict[str, Any]:
    return _read_validated_json(
        directory / "metrics.json", _MetricsSchema, "Delete it, and run its command again"
    )


def read_details(directory: Path) -> dict[str, Any]:
    return _read_validated_json(
        directory / "details.json", _DetailsSchema, "Delete metrics.json, and run its command again"
    )


def read_bootstrap_arrays(directory: Path) -> dict[str, np.ndarray]:
    """Return the `arrays` of `EvaluationResults`; none for a run of release 0.2.0 or earlier."""
    path = directory / BOOTSTRAP_FILE
    try:
        return dict(np.load(io.BytesIO(path.read_bytes())))
    except FileNotFoundError:
        return {}
    except (BadZipFile, EOFError, ValueError, zlib.error):
        raise InputError(f"{path} is damaged. Delete metrics.json, and run its command again.") from None


def format_dataset_title(record: dict[str, Any]) -> str:
    """Name a run's dataset by its directory, unless only the reader's name identifies it."""
    reader_name = record["dataset"]
    directory_name = record.get("dataset_directory") or reader_name
    return (
        directory_name
        if reader_name in FORMAT_READERS or reader_name in directory_name.lower()
        else reader_name
    )


def read_settings(directory: Path, record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of config.yaml, migrated to the current format. `record` is from `read_record`."""
    try:
        config = dict(yaml.safe_load((directory / "config.yaml").read_bytes()))
        config = migrate_threshold(config, record)
        return migrate_config(config, record) if record["format_version"] == 1 else add_model_settings(config)
    except (OSError, yaml.YAMLError, TypeError, ValueError, KeyError):
        raise InputError(
            f"{directory / 'config.yaml'} is damaged. Restore it, or delete the directory."
        ) from None
