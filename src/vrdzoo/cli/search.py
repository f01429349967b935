"""Hyperparameter search with a Hydra sweeper, such as Optuna's, on the validation score only."""

import logging
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from vrdzoo.cli.arguments import Command, get_override_key
from vrdzoo.cli.compose import compose_first_config, compose_job, expand_sweep, initialize_hydra
from vrdzoo.cli.groups import SETTINGS_GROUPS
from vrdzoo.cli.launch import create_worker_pool, run_multirun
from vrdzoo.cli.names import build_trial_directory_name
from vrdzoo.data.registry import open_reader
from vrdzoo.errors import InputError, show_log
from vrdzoo.files import write_json
from vrdzoo.storage.fingerprints import compute_short_hash
from vrdzoo.storage.records import read_record
from vrdzoo.workflows.sharing import WorkerPool
from vrdzoo.workflows.sweep import run_job
from vrdzoo.workflows.sweep_summary import format_sweep_summary

log = logging.getLogger(__name__)


def run_search(command: Command, hydra_config: DictConfig, sweeper_overrides: list[str]) -> None:
    """`hydra_config` is the first job's `hydra` node, and `sweeper_overrides` its `sweeper.params`."""
    if command.subcommand != "train":
        raise InputError("Only `vrdzoo train -m` can search: it returns a validation score.")
    command = _add_search_defaults(command, hydra_config.sweeper)
    with initialize_hydra(command):
        axes = {override: expand_sweep(override) for override in sweeper_overrides + command.overrides}
        first_arguments = compose_job(command, [axis[0] for axis in axes.values()]).arguments
    swept_keys = [get_override_key(override) for override, axis in axes.items() if axis != [override]]
    _require_validation_split(first_arguments)
    output = first_arguments["output"] or f"runs/search-{compute_short_hash(list(axes))}"
    output_directory = Path(output).expanduser().absolute()

    parallel = first_arguments["parallel"]
    if parallel > 1:
        command = command.prepend_overrides(
            ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={parallel}", f"hydra.sweeper.n_jobs={parallel}"]
        )
    launcher = compose_first_config(command).hydra.launcher
    pool = create_worker_pool(launcher, max(parallel, hydra_config.sweeper.get("n_jobs", 1)))

    def compute_objective(_: DictConfig) -> float:
        return _run_trial(command, output_directory, swept_keys, pool)

    run_multirun(command, output_directory, compute_objective)
    _print_search_results(output_directory)


def _add_search_defaults(command: Command, sweeper: DictConfig) -> Command:
    defaults = ["split=val"]  # trials are evaluated on the test split only on request
    if "Optuna" in sweeper._target_:
        defaults.append("hydra.sweeper.direction=maximize")
        if sweeper.sampler.get("seed", 0) is None:
            defaults.append("hydra.sweeper.sampler.seed=0")  # so that the same command repeats its trials
    return command.prepend_overrides(
        [override for override in defaults if get_override_key(override) not in command.override_keys]
    )


def _require_validation_split(arguments: dict[str, Any]) -> None:
    reader = open_reader(arguments["data"], False, arguments["cache"])
    validation_split = reader.splits.get("val")
    has_validation_images = validation_split and validation_split.statistics.annotated_image_count
    if not has_validation_images or arguments["trainer"]["limit_val_batches"] == 0:
        raise InputError("A search needs a validation split. Add one, or set data.val_fraction above 0.")


def _run_trial(
    command: Command, output_directory: Path, swept_keys: list[str], pool: WorkerPool | None
) -> float:
    """Train with the overrides of Hydra's current job. Return the validation score, or 0 on failure."""
    overrides = list(HydraConfig.get().overrides.task)
    with initialize_hydra(command):
        arguments = compose_job(command, overrides).arguments
    del arguments["parallel"]
    trial_directory = output_directory / build_trial_directory_name(overrides, swept_keys)
    record_path = trial_directory / "run.json"
    with show_log():
        try:
            run_job("train", arguments | {"output": trial_directory}, pool)
        except InputError as error:
            if not record_path.exists() or read_record(trial_directory)["finished"]:
                raise  # training never started, so a setting is invalid
            log.error("Trial %s failed, and scores 0: %s", trial_directory.name, error)
    record = read_record(trial_directory)
    write_json(record_path, record | {"search": [_to_config_key(key) for key in swept_keys]})
    if not record["finished"]:
        return 0.0
    return record["val_score"] or 0.0


def _print_search_results(output_directory: Path) -> None:
    record_paths = sorted(output_directory.glob("*/run.json"))
    records = {path.parent.name: read_record(path.parent) for path in record_paths}
    failed_names = [name for name, record in records.items() if not record["finished"]]
    scores = {
        name: record["val_score"]
        for name, record in records.items()
        if record["finished"] and record.get("val_score") is not None
    }
    if not scores:
        raise InputError(f"No trial in {output_directory} finished. Search other values.")
    best_name = max(scores, key=scores.__getitem__)
    print(format_sweep_summary(output_directory, list(records), failed_names))
    print(f"The best validation score is {scores[best_name]:.2f}, in {output_directory / best_name}")
    print(f"Compare the trials with: vrdzoo report runs={output_directory}")


def _to_config_key(override_key: str) -> str:
    """Return the key under which the run's config.yaml stores the setting."""
    if override_key.startswith("per_model."):
        _, _, setting_name = override_key.split(".", 2)
        return f"model.{setting_name}"
    return f"{override_key}.name" if override_key in SETTINGS_GROUPS else override_key
