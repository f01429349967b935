"""Create the Lightning logger of a run. Each run directory gets one run in the logger's dashboard."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from hydra.utils import get_class, instantiate
from pytorch_lightning.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from vrdzoo.errors import InputError
from vrdzoo.storage.run_directory import RunDirectory, is_first_rank

CSV_LOGGER = {"_target_": "pytorch_lightning.loggers.CSVLogger", "name": "logs"}


@contextmanager
def open_logger(config: Mapping[str, Any] | None, run: RunDirectory) -> Iterator[Logger | Literal[False]]:
    """Yield the Lightning logger that `config["_target_"]` names, or False if it names none."""
    if not config or not config.get("_target_"):
        yield False
        return
    try:
        logger = _create_logger(config, run.path.absolute())
    except Exception as error:  # each logger's package raises different exception classes
        raise InputError(
            f"Cannot start the logger {config['_target_']}: {error.__cause__ or error}. "
            "The extras tensorboard, wandb and mlflow install those loggers."
        ) from error
    exit_code = 1
    try:
        yield logger
        exit_code = 0
    finally:
        if isinstance(logger, WandbLogger) and is_first_rank():
            logger.experiment.finish(exit_code)  # otherwise the next job would log into this run


def _create_logger(config: Mapping[str, Any], run_directory: Path) -> Logger:
    """`name` and `run_name` default to the name of `run_directory`, and `group` to that of its parent."""
    default_names = {
        "name": run_directory.name,
        "run_name": run_directory.name,
        "group": run_directory.parent.name,
    }
    options: dict[str, Any] = {
        key: default_names.get(key) if value is None else value for key, value in config.items()
    }
    logger_class = get_class(options.pop("_target_"))
    if "save_dir" in inspect.signature(logger_class).parameters:
        options.setdefault("save_dir", str(run_directory))
    if issubclass(logger_class, MLFlowLogger) and is_first_rank():
        # Accessing `experiment` creates the store and the experiment, for which concurrent jobs would race.
        with FileLock(run_directory.parent / ".mlflow.lock"):
            logger = logger_class(**options)
            _ = logger.experiment
        return logger
    return logger_class(**{key: instantiate_config(value) for key, value in options.items()})


def instantiate_config(value: Any) -> Any:
    """Instantiate a mapping that has a `_target_`, also inside lists. Return other values unchanged."""
    if isinstance(value, list):
        return [instantiate_config(item) for item in value]
    if isinstance(value, Mapping) and "_target_" in value:
        return instantiate(value, _convert_="all")
    return value


def log_final_score(logger: Logger | Literal[False], score: float | None) -> None:
    """Log `score` as `hp_metric`, the metric column of TensorBoard's hyperparameter table."""
    if isinstance(logger, TensorBoardLogger) and score is not None:
        logger.log_metrics({"hp_metric": score}, step=1)
        logger.finalize("success")
