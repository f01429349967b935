"""A callback that stops a diverged run."""

import math
from collections.abc import Mapping

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities.types import STEP_OUTPUT
from torch import Tensor

from vrdzoo.errors import InputError

CHECK_INTERVAL = 50  # in steps: reading a loss makes the host wait for the device


def get_step_loss(trainer: Trainer, outputs: STEP_OUTPUT) -> Tensor:
    """Return a training step's loss, which Lightning has divided by `accumulate_grad_batches`."""
    assert isinstance(outputs, Mapping)
    return outputs["loss"].detach().float() * trainer.accumulate_grad_batches


class LossCheck(Callback):
    """Raises on a non-finite loss, and shows the recent mean loss in the progress bar."""

    def __init__(self) -> None:
        self._pending_losses: list[Tensor] = []

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: object,
        batch_idx: int,
    ) -> None:
        if outputs:  # a plugin's step may return None
            self._pending_losses.append(get_step_loss(trainer, outputs))
        if len(self._pending_losses) == CHECK_INTERVAL:
            self._check_losses(trainer, pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_losses(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_losses(trainer, pl_module)

    def _check_losses(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._pending_losses:
            return
        losses = torch.stack(self._pending_losses).tolist()
        self._pending_losses = []
        if non_finite := [loss for loss in losses if not math.isfinite(loss)]:
            raise InputError(
                f"The loss became {non_finite[0]} by step {trainer.global_step}: training diverged at "
                f"model.lr={trainer.optimizers[0].defaults['lr']:g}. Lower it, or set trainer.precision=32."
            )
        # As a number: a logged tensor would be read back at every refresh of the bar.
        trainer.progress_bar_metrics["train/loss"] = sum(losses) / len(losses)
