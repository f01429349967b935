"""Callbacks and plugins that let a killed run resume, and end as an uninterrupted one would."""

import logging
import signal
import threading
import time
from os import PathLike
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.utilities.types import STEP_OUTPUT

from vrdzoo.errors import exit_on_sigterm
from vrdzoo.storage.checkpoint import load_tensors, save_tensors
from vrdzoo.storage.run_directory import RunDirectory
from vrdzoo.training.evaluation import get_evaluation
from vrdzoo.training.loss_check import get_step_loss
from vrdzoo.training.settings import HeadSettings
from vrdzoo.workflows.lightning_workarounds import suppress_lightning_messages

log = logging.getLogger(__name__)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save is not atomic if TMPDIR is on another file system."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | PathLike, storage_options: object = None
    ) -> None:
        # After a requeue, Lightning would load this mid-epoch state automatically, even for the final test.
        if not Path(path).name.startswith("hpc_ckpt_"):
            save_tensors(checkpoint, Path(path))

    def load_checkpoint(self, path: str | PathLike, *arguments: object, **options: object) -> dict[str, Any]:
        return load_tensors(path)


class SingleCheckpoint(ModelCheckpoint):
    """Keeps one file: that of the best epoch by `monitor`, or without one, that of the last."""

    def __init__(
        self, directory: Path, name: str, monitor: str | None = None, weights_only: bool = False
    ) -> None:
        super().__init__(
            directory,
            name,
            monitor,
            mode="max",
            save_weights_only=weights_only,
            save_on_train_epoch_end=True,
            enable_version_counter=False,
        )

    @property
    def state_key(self) -> str:
        return f"vrdzoo {self.filename}"

    def check_monitor_top_k(self, trainer: Trainer, current: torch.Tensor | None = None) -> bool:
        """Of equal scores the later one wins. An epoch that was not validated never does."""
        if get_evaluation(trainer).val_score is None or current is None:
            return False
        return self.best_model_score is None or bool(current >= self.best_model_score)

    def state_dict(self) -> dict[str, Any]:
        """Omits the path: Lightning discards a score whose path differs, as after a move of the directory."""
        return {"score": self.best_model_score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_model_score = state["score"]
        self.best_model_path = f"{self.dirpath}/{self.filename}.ckpt"


class History(Callback):
    """Seeds each epoch, and records it in run.json. `batch_size` is that of one process."""

    def __init__(self, run: RunDirectory, seed: int, settings: HeadSettings, batch_size: int) -> None:
        self.run = run
        self.seed = seed
        self.settings = settings
        self.batch_size = batch_size
        self.epochs: list[dict[str, Any]] = []

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning does not save a decision to stop early, and would continue training after a kill.
        checkpoint["history"] = {"epochs": self.epochs, "stopped": trainer.should_stop}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.epochs = checkpoint["history"]["epochs"]
        trainer.should_stop = checkpoint["history"]["stopped"]
        if trainer.should_stop and trainer.is_global_zero:
            log.warning("This run stopped early, after epoch %d, and trains no further.", len(self.epochs))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        torch.manual_seed(hash((self.seed, trainer.current_epoch, trainer.global_rank)))
        self._start_time = time.perf_counter()
        self._losses: list[torch.Tensor] = []

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: object,
        batch_idx: int,
    ) -> None:
        self._losses.append(get_step_loss(trainer, outputs))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss = torch.stack(self._losses).mean().item()
        seconds = time.perf_counter() - self._start_time
        epoch = trainer.current_epoch + 1
        score = get_evaluation(trainer).val_score
        self.epochs.append({"epoch": epoch, "loss": loss, "val_score": score, "seconds": seconds})
        if trainer.is_global_zero and not trainer.progress_bar_callback:
            validation = "" if score is None else f", validation {self.run.record['monitor']} {score:.2f}"
            log.info("Epoch %d: loss %.4f, %.1f s%s", epoch, loss, seconds, validation)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scores = [epoch["val_score"] for epoch in self.epochs if epoch["val_score"] is not None]
        if self.epochs and (not scores or trainer.fast_dev_run):  # type: ignore[attr-defined]
            trainer.save_checkpoint(
                self.run.path / "best.ckpt", weights_only=True
            )  # no callback has saved one
        schedule = {
            "epochs": len(self.epochs),
            "steps": trainer.global_step,
            "batch_size": self.batch_size * trainer.world_size * trainer.accumulate_grad_batches,
            "warmup_steps": self.settings.compute_warmup_steps(int(trainer.estimated_stepping_batches)),
        }
        self.run.update(history=self.epochs, schedule=schedule, val_score=max(scores, default=None))


class ProcessSetup(Callback):
    """Configures logging, threads and SIGTERM in each rank's process."""

    def __init__(self, uses_fork: bool) -> None:
        self.uses_fork = uses_fork
        self.shows_log = log.isEnabledFor(logging.INFO)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        suppress_lightning_messages()  # a spawned rank inherits neither this nor our log's handler
        if self.shows_log and not log.isEnabledFor(logging.INFO):
            log.addHandler(logging.StreamHandler())
            log.setLevel(logging.INFO)
        if self.uses_fork:  # OpenMP hangs in a fork of a process that has used its threads
            torch.set_num_threads(1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning's SIGTERM handler exits with status 0, after a collective that ranks may never join."""

        def handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
            if trainer.strategy.launcher:
                trainer.strategy.launcher.kill(signal_number)
            exit_on_sigterm(signal_number, frame)

        if threading.current_thread() is threading.main_thread():
            signal.signal(
                signal.SIGTERM, handle_sigterm
            )  # Lightning restores the previous handler at its end

    on_test_start = on_train_start
