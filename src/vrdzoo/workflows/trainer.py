"""Lightning's Trainer, from plain settings."""

import inspect
import logging
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.callbacks import (
    EarlyStopping,
    LearningRateMonitor,
    ProgressBar,
    TQDMProgressBar,
    WeightAveraging,
)
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import CheckpointIO, Precision
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from vrdzoo.data.module import SceneDataModule
from vrdzoo.errors import InputError
from vrdzoo.inference.backend import Backend
from vrdzoo.storage.run_directory import RunDirectory, is_first_rank, select_essential_settings
from vrdzoo.structures.precision import has_bf16
from vrdzoo.training.module import RelationModule
from vrdzoo.workflows.cache_estimate import CacheEstimate
from vrdzoo.workflows.callbacks import (
    AtomicCheckpointIO,
    History,
    ProcessSetup,
    SingleCheckpoint,
)
from vrdzoo.workflows.lightning_workarounds import (
    is_fork_strategy,
    suppress_messages_temporarily,
    translate_trainer_errors,
)
from vrdzoo.workflows.loggers import instantiate_config

log = logging.getLogger(__name__)

DEFAULT_OPTIONS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}

type TrainerOptions = dict[str, Any]


def resolve_trainer_options(settings: Mapping[str, Any] | None, head: Backend) -> TrainerOptions:
    """Return the Trainer's arguments: `settings`, with each `_target_` instantiated, over our defaults."""
    overrides = {name: value for name, value in (settings or {}).items() if value is not None}
    if unknown_names := overrides.keys() - inspect.signature(Trainer).parameters.keys():
        raise InputError(f"Lightning's Trainer has no setting {sorted(unknown_names)}. Correct or remove it.")
    options: TrainerOptions = dict(DEFAULT_OPTIONS)
    with _translate_setting_errors():
        options |= {name: instantiate_config(value) for name, value in overrides.items()}
    for name in ("callbacks", "plugins"):
        value = options.get(name, [])
        options[name] = list(value) if isinstance(value, list | tuple) else [value]
    if options.get("accelerator", "auto") == "auto" and not CUDAAccelerator.is_available():
        options["accelerator"] = "cpu"
    if options.get("precision") == "auto":  # `predict`'s name for the default
        del options["precision"]
    if options.get("precision") == "bf16":  # Lightning warns about this spelling
        options["precision"] = "bf16-mixed"
    if "precision" not in options and not _contains_instance(options["plugins"], Precision):
        options["precision"] = "bf16-mixed" if _should_use_bf16(options, head) else "32-true"
    return options


def uses_gpu(settings: Mapping[str, Any]) -> bool:
    return settings.get("accelerator") in (None, "auto", "gpu", "cuda") and CUDAAccelerator.is_available()


def count_batches_per_step(settings: Mapping[str, Any]) -> int:
    """Count the batches of all processes in one optimizer step. The Trainer reports invalid settings."""
    devices = settings.get("devices") or 1
    if isinstance(devices, list | tuple):
        devices = len(devices)
    elif not (isinstance(devices, int) and devices > 0):  # "auto" or -1
        devices = CUDAAccelerator.auto_device_count() if uses_gpu(settings) else 1
    factors = [settings.get(name) for name in ("num_nodes", "accumulate_grad_batches")]
    return devices * math.prod(factor for factor in factors if isinstance(factor, int) and factor > 0)


def _should_use_bf16(options: TrainerOptions, head: Backend) -> bool:
    if not uses_gpu(options):
        return options.get("accelerator") == "cpu" and head.benefits_from_cpu_bf16 and has_bf16("cpu")
    if not is_fork_strategy(options.get("strategy")):
        return has_bf16("cuda")
    # The query initializes CUDA, after which this process could not fork.
    with ProcessPoolExecutor(1, get_context("fork")) as executor:
        return executor.submit(has_bf16, "cuda").result()


def build_trainer(
    options: TrainerOptions, directory: Path, callbacks: Sequence[Callback], logger: Logger | bool = False
) -> Trainer:
    callbacks = [ProcessSetup(is_fork_strategy(options.get("strategy"))), *options["callbacks"], *callbacks]
    plugins = list(options["plugins"])
    # In a file, a progress bar would fill hundreds of kilobytes.
    shows_progress = options.get("enable_progress_bar", True) and sys.stdout.isatty()
    if shows_progress and not _contains_instance(callbacks, ProgressBar):
        callbacks.append(TQDMProgressBar())
    if not _contains_instance(plugins, CheckpointIO):
        plugins.append(AtomicCheckpointIO())
    if _must_start_ranks(options) and not _contains_instance(plugins, ClusterEnvironment):
        plugins.append(LightningEnvironment())
    fixed_options: TrainerOptions = {
        "default_root_dir": directory / "logs",
        "logger": logger,
        "callbacks": callbacks,
        "plugins": plugins,
        "enable_progress_bar": _contains_instance(callbacks, ProgressBar),
        "enable_checkpointing": _contains_instance(callbacks, SingleCheckpoint),
    }
    with suppress_messages_temporarily(), _translate_setting_errors():
        trainer = Trainer(**options | fixed_options)
        if trainer.world_size > 1:
            trainer.strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)  # type: ignore[attr-defined]
    if trainer.world_size == 1 and not is_first_rank():
        raise InputError(
            "Several tasks run this command, but it requests one. Set trainer.devices and num_nodes."
        )
    return trainer


def fit_head(
    head: RelationModule,
    data: SceneDataModule,
    run: RunDirectory,
    seed: int,
    options: TrainerOptions,
    logger: Logger | bool,
    callbacks: Sequence[Callback] = (),
) -> Trainer:
    """Train, or resume from last.ckpt. run.json gets each epoch, and the schedule as it ran."""
    reader = data.reader
    if not head.learns_from_steps:  # one step makes Lightning validate and save a checkpoint
        options = {"limit_train_batches": 1} | options
    user_callbacks = options["callbacks"]
    has_validation = "val" in reader.splits and options.get("limit_val_batches") != 0
    monitors = [callback.monitor for callback in user_callbacks if isinstance(callback, EarlyStopping)]
    if not has_validation and any(name.startswith("val/") for name in monitors):
        raise InputError("Early stopping needs a validation split. Set data.val_fraction above 0.")
    # Lightning lets a callback put its averaged weights, which were validated, only into a full checkpoint.
    weights_only = not _contains_instance(user_callbacks, WeightAveraging)
    callbacks = [
        History(run, seed, head.settings, data.batch_size),
        CacheEstimate(data),
        # best.ckpt comes first, so that a kill between the two only repeats an epoch.
        SingleCheckpoint(run.path, "best", "val/score" if has_validation else None, weights_only),
        SingleCheckpoint(run.path, "last"),
        *callbacks,
    ]
    if logger and not _contains_instance(user_callbacks, LearningRateMonitor):
        callbacks.append(LearningRateMonitor())
    trainer = build_trainer(options, run.path, callbacks, logger)
    steps_per_epoch = len(reader.splits["train"]) / data.batch_size / trainer.world_size
    if trainer.max_epochs is None:
        trainer.fit_loop.max_epochs = head.settings.compute_epoch_count(steps_per_epoch)
    if "log_every_n_steps" not in options:  # log at least once per epoch
        limits = [trainer.log_every_n_steps, math.ceil(steps_per_epoch)]  # type: ignore[attr-defined]
        limits += [trainer.limit_train_batches] if isinstance(trainer.limit_train_batches, int) else []
        trainer.log_every_n_steps = max(1, min(limits))  # type: ignore[attr-defined]
    head.hparams.clear()
    head.save_hyperparameters(select_essential_settings(run.settings))
    best_path, last_path = run.path / "best.ckpt", run.path / "last.ckpt"
    can_resume = last_path.exists() and best_path.exists()  # otherwise the best epoch must be trained again
    run.update(precision=trainer.precision)
    if missing_count := len(reader.missing_image_indices):
        message = "%d of the %d training scenes have no image file, and give only their labels and boxes."
        log.info(message, missing_count, len(reader.splits["train"]))
        run.update(missing_images=missing_count)
    if "continued" in run.record and not can_resume:
        run.update(continued=[])
    with translate_trainer_errors():
        trainer.fit(head, datamodule=data, ckpt_path=last_path if can_resume else None, weights_only=True)
        trainer.strategy.barrier()
    if not best_path.exists():
        raise InputError("The trainer's settings allow no training step. Raise trainer.max_epochs.")
    return trainer


@contextmanager
def _translate_setting_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Lightning and Hydra reject settings through several classes
        raise InputError(f"Bad trainer setting: {error}") from error


def _contains_instance(items: Sequence[object], kind: type) -> bool:
    return any(isinstance(item, kind) for item in items)


def _must_start_ranks(options: TrainerOptions) -> bool:
    """In a SLURM job, Lightning leaves that to srun, even if the job has one task for several devices."""
    is_slurm_job = SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
    is_single_task = is_slurm_job and os.environ["SLURM_NTASKS"] == "1"
    if is_single_task and options.get("num_nodes", 1) > 1:
        raise InputError(
            "This SLURM job has one task. For several nodes, use srun with a task for each device."
        )
    return is_single_task and options["devices"] != 1
