"""A run's output directory: locked while in use, resumed only with the same settings, never overwritten."""

import json
import logging
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.files import AnyPath, flatten_settings, write_json, write_text
from vrdzoo.storage.fingerprints import compute_short_hash
from vrdzoo.storage.migrations import RUN_FORMAT_VERSION
from vrdzoo.storage.object_settings import describe_value
from vrdzoo.storage.records import BOOTSTRAP_FILE, read_record, read_settings
from vrdzoo.storage.result_store import PARTS_PATTERN
from vrdzoo.storage.run_log import start_run_log

log = logging.getLogger(__name__)

BASE_BATCH_SIZE = 8  # what data.batch_size=null means, and what the heads' default learning rates are for
LIBRARIES = ("vrdzoo", "torch", "torchvision", "pytorch-lightning", "torchmetrics", "transformers", "numpy")
# The files that each subcommand writes in addition to run.json and config.yaml.
OUTPUT_FILES = {
    "train": ("metrics.json", "details.json", "best.ckpt", "last.ckpt"),
    "evaluate": ("metrics.json", "details.json"),
    "score": ("metrics.json", "details.json"),
    "predict": ("predictions.jsonl",),
    "inspect": ("summary.json", "predicates.png", "samples.png"),
    "pretrain": ("model.ckpt", "best.ckpt", "last.ckpt"),
    "import": ("model.ckpt",),
    "export": ("model.onnx",),
}
# Settings that cannot change a result. Input files are compared by fingerprint, so their paths may change.
INCIDENTAL_KEYS = (
    *("output", "cache", "cache_gb", "logger", "data.workers", "trainer.enable_progress_bar"),
    *("devices", "trainer.profiler", "trainer.log_every_n_steps"),
    *("data.root", "words.path", "init", "checkpoint", "input", "source", "predictions", "detector"),
)
EPOCH_KEYS = {"model.epochs", "model.max_steps", "trainer.max_epochs"}  # Increasing these continues a run.


def is_first_rank() -> bool:
    """Return whether this process has global rank 0, according to the launcher's environment variables."""
    # Launchers set different variables. Lightning's own sets only NODE_RANK for a node's first process.
    for variable_names in (["RANK"], ["LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID"]):
        ranks = [int(os.environ[name]) for name in variable_names if os.environ.get(name)]
        if ranks:
            return all(rank == 0 for rank in ranks)
    return True


def select_essential_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that can change a result, under dotted keys."""
    flat_settings = flatten_settings(settings)
    # null (infer the EXIF frame) is equivalent to false wherever false is accepted.
    if flat_settings.get("data.upright", False) is None:
        flat_settings["data.upright"] = False
    if flat_settings.get("data.batch_size", 0) is None:  # `train` records any other size that it chooses
        flat_settings["data.batch_size"] = BASE_BATCH_SIZE
    if not flat_settings.get("data.allow_missing_images"):  # as in a run of release 0.2.0, which lacks it
        flat_settings.pop("data.allow_missing_images", None)
    ignored_prefixes = tuple(f"{key}." for key in INCIDENTAL_KEYS)
    return {key: value for key, value in flat_settings.items() if not f"{key}.".startswith(ignored_prefixes)}


def _get_epoch_count(essential_settings: Mapping[str, Any]) -> int:
    return essential_settings.get("trainer.max_epochs") or essential_settings["model.epochs"]


class RunDirectory:
    """Context manager for the output directory of one run.

    Entering it raises `InputError` if the directory has files that this run may not replace. Unless the run
    is already finished, rank 0 then holds a lock on the directory until the block ends.

    Args:
        subcommand: The subcommand that runs; a key of `OUTPUT_FILES`.
        output: The directory. None derives a name under runs/ from the settings and inputs.
        settings: The run's settings, which are written to config.yaml.
        inputs: The fingerprints of the run's inputs, which are written to run.json.
        extra_patterns: Glob patterns of the files that the run writes in addition to `OUTPUT_FILES`.
        extends_previous_run: Called if only the "input" fingerprint differs from that of the previous run.
            It returns whether the new input covers all that run's results, which may then be replaced.

    Attributes:
        path: The directory.
        record: The content of run.json; empty if there is no previous run to resume.
    """

    def __init__(
        self,
        subcommand: str,
        output: AnyPath | None,
        settings: Mapping[str, Any],
        inputs: dict[str, Any],
        extra_patterns: Sequence[str] = (),
        extends_previous_run: Callable[["RunDirectory"], bool] = lambda _: False,
    ) -> None:
        self.settings = json.loads(json.dumps(describe_value(settings)))
        self.subcommand = subcommand
        self.inputs = inputs
        self.extends_previous_run = extends_previous_run
        self.output_patterns = [*OUTPUT_FILES[subcommand], *extra_patterns]
        if "metrics.json" in self.output_patterns:  # not in OUTPUT_FILES, which a run of format 1 must have
            self.output_patterns.append(BOOTSTRAP_FILE)

        group_names = [settings[group]["name"] for group in ("model", "data") if group in settings]
        run_hash = compute_short_hash([select_essential_settings(self.settings), inputs])
        default_path = Path("runs", "-".join([subcommand, *group_names, run_hash]))
        self.path = Path(default_path if output is None else output).expanduser()
        if self.path.is_file():
            raise InputError(f"output={self.path} is a file. Name a directory.")

        self.record: dict[str, Any] = {}
        self._lock = FileLock(self.path / ".vrdzoo.lock", timeout=0)
        self._created_directories: list[Path] = []  # innermost first

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for spawned ranks. They write under their parent's lock, so they get none."""
        return {
            key: value for key, value in vars(self).items() if key not in ("_lock", "extends_previous_run")
        }

    @property
    def finished(self) -> bool:
        """Whether the run has completed and its output files still exist."""
        return bool(self.record.get("finished")) and not self.find_missing_files()

    def find_missing_files(self) -> list[str]:
        """Return the names or patterns of the files that the run wrote, but that were deleted since."""
        expected_counts = self.record.get("file_counts")
        if not expected_counts:
            # Without "file_counts", only the fixed names can be checked, which every such run writes.
            patterns = self.record.get("writes", OUTPUT_FILES[self.subcommand])
            expected_counts = {pattern: 1 for pattern in patterns if "*" not in pattern}
        optional_files = [
            "last.ckpt",
            "best.ckpt" if self.subcommand == "pretrain" else BOOTSTRAP_FILE,
            PARTS_PATTERN,
        ]
        return [
            pattern
            for pattern, expected_count in expected_counts.items()
            if pattern not in optional_files and len(self._list_files([pattern])) < expected_count
        ]

    def __enter__(self) -> Self:
        self.record = self._load_previous_record()
        if not self.finished:  # A finished directory needs no lock, and may be read-only.
            self._acquire_lock()
        return self

    def reopen(self) -> None:
        """Lock a finished run's directory, so that the run can be brought up to date."""
        self._acquire_lock()
        self.record["finished"] = False

    def _acquire_lock(self) -> None:
        if not is_first_rank():
            return
        self._created_directories = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
            self.record = self._load_previous_record()  # Another process may have run before we got the lock.
        except Timeout:
            raise InputError(f"Another process is running in {self.path}. Choose another output=.") from None
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        # If the run failed before `start`, remove the directories that `__enter__` created.
        if self._lock.is_locked and self._created_directories and not (self.path / "run.json").exists():
            with suppress(OSError):
                Path(self._lock.lock_file).unlink()
                for directory in self._created_directories:
                    directory.rmdir()
        self._lock.release()

    def start(self, **fields: Any) -> None:
        """On rank 0, write config.yaml and run.json, with `fields` added to the latter.

        Call this after validating the settings and before writing any output.
        """
        if not is_first_rank():
            return
        start_run_log(self.path)
        self._remove_partial_files()
        if self.record.get("finished"):
            missing_files = format_truncated_list(self.find_missing_files())
            log.warning("%s lacks %s, so its run is repeated.", self.path, missing_files)

        versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
        self.record.update(format_version=RUN_FORMAT_VERSION, verb=self.subcommand, inputs=self.inputs)
        if self.settings.get("detector"):
            self.record["threshold"] = self.settings["threshold"]
        self.record.update(writes=self.output_patterns, versions=versions, finished=False)
        self.record.update(fields)
        write_json(self.path / "run.json", self.record)
        config_text = yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", config_text)

    def update(self, **fields: Any) -> None:
        """On rank 0, merge `fields` into run.json. `finished=True` also records the output file counts."""
        if not is_first_rank():
            return
        self.record = read_record(self.path) | fields  # Read it again: a spawned rank may have updated it.
        if fields.get("finished"):
            self.record["file_counts"] = {
                pattern: len(self._list_files([pattern])) for pattern in self.output_patterns
            }
        write_json(self.path / "run.json", self.record)

    def _remove_partial_files(self) -> None:
        """Delete the temporary files of `write_atomically` that a killed run left behind."""
        for pattern in ("run.json", "config.yaml", *self.output_patterns):
            for partial_path in self.path.glob(f".partial-*-{pattern}"):
                partial_path.unlink()

    def _list_files(self, patterns: Sequence[str]) -> list[str]:
        """Return the names of the existing files that match `patterns`."""
        return [path.name for pattern in patterns for path in self.path.glob(pattern)]

    def _load_previous_record(self) -> dict[str, Any]:
        """Return the record of the previous run in this directory, or {} if no run has left outputs.

        Raises:
            InputError: This run would overwrite unrelated files or the outputs of a different run.
        """
        # List the files before reading run.json. A concurrent run writes run.json first, so its files cannot
        # appear without their record.
        existing_files = self._list_files(["config.yaml", *self.output_patterns])
        record = read_record(self.path) if (self.path / "run.json").exists() else {}
        previous_outputs = self._list_files(self._get_recorded_patterns(record))
        if previous_outputs and record["verb"] != self.subcommand:
            raise InputError(
                f"{self.path} holds the results of `vrdzoo {record['verb']}`. Choose another output=."
            )
        replaceable_files = {"config.yaml", *previous_outputs} if record else set()
        unrelated_files = [name for name in existing_files if name not in replaceable_files]
        if unrelated_files:
            raise InputError(
                f"{self.path} already holds {format_truncated_list(unrelated_files)}. Choose another output=."
            )
        if not previous_outputs:  # There was no run, or it failed before it wrote an output.
            return {}

        self.record = record  # The checks below read it.
        has_last_checkpoint = "last.ckpt" in previous_outputs
        if record["format_version"] == 1 and has_last_checkpoint and not self.finished:
            raise InputError(
                f"{self.path} holds an unfinished run of vrdzoo 0.1.0, which this release cannot resume. "
                f"Continue from its weights with init={self.path / 'last.ckpt'} and another output=."
            )
        changes = self._describe_changes()
        if not changes:
            return record
        if set(changes) <= EPOCH_KEYS and self._has_more_epochs() and has_last_checkpoint:
            # "continued" lists the epoch counts at which the run had finished before it was extended.
            finished_epoch_counts = list(record.get("continued", []))
            if record["finished"]:
                finished_epoch_counts.append(record["schedule"]["epochs"])
            return record | {"finished": False, "continued": finished_epoch_counts}
        change_list = format_truncated_list(list(changes.values()), separator="; ")
        raise InputError(
            f"{self.path} holds a run with other settings ({change_list}). "
            "Choose another output=, or delete that directory."
        )

    def _get_recorded_patterns(self, record: dict[str, Any]) -> Sequence[str]:
        """Return the output patterns of the run that `record` describes."""
        if "writes" in record:
            return record["writes"]
        # Format 1 has no "writes" key.
        if record.get("verb") == self.subcommand:
            return self.output_patterns
        return OUTPUT_FILES.get(record.get("verb", ""), ())

    def _read_previous_settings(self) -> dict[str, Any]:
        return select_essential_settings(read_settings(self.path, self.record))

    def _has_more_epochs(self) -> bool:
        """Return whether this run requests more epochs than a previous run of a resumable format."""
        previous_epochs = _get_epoch_count(self._read_previous_settings())
        requested_epochs = _get_epoch_count(select_essential_settings(self.settings))
        return self.record["format_version"] > 1 and requested_epochs > previous_epochs

    def _describe_changes(self) -> dict[str, str]:
        """Describe each essential setting and each input that differs from the previous run, by key."""
        previous_settings = self._read_previous_settings()
        current_settings = select_essential_settings(self.settings)
        changes = {
            key: f"{key}={previous_settings.get(key)}, now {current_settings.get(key)}"
            for key in sorted(previous_settings.keys() | current_settings.keys())
            if previous_settings.get(key) != current_settings.get(key)
        }
        previous_inputs = self.record["inputs"]
        changed_inputs = [key for key, value in self.inputs.items() if previous_inputs.get(key) != value]
        if self.record["format_version"] == 1:  # Format 1 records fewer fingerprints.
            changed_inputs = [key for key in changed_inputs if key in previous_inputs]
        if changed_inputs == ["input"] and self.extends_previous_run(self):
            changed_inputs = []
        return changes | {key: f"other {key}" for key in changed_inputs}
