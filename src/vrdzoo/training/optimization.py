"""A head's optimizer and learning-rate schedule."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig

from vrdzoo.training.settings import HeadSettings

type ParameterGroup = dict[str, Any]

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}
MAX_TOTAL_STEPS = 1e12  # replaces the infinity of a Trainer without a limit


def build_optimizer(
    settings: HeadSettings, groups: list[ParameterGroup], trainer: Trainer
) -> OptimizerLRSchedulerConfig:
    # A fused optimizer unscales fp16 gradients itself, which is too late for clipping. Lightning's own
    # clipping rejects one under any autocast.
    is_fused = trainer.precision != "16-mixed" and not trainer.gradient_clip_val
    optimizer = OPTIMIZERS[settings.optimizer](
        groups, lr=settings.lr, weight_decay=settings.weight_decay, fused=is_fused
    )
    trainer.fit_loop.setup_data()  # a Trainer with only max_steps has not done this yet
    total_steps = int(min(trainer.estimated_stepping_batches, MAX_TOTAL_STEPS))
    steps_per_epoch = max(1, math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: settings.compute_lr_factor(step, total_steps, steps_per_epoch)
    )
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
