"""Choosing the batch size of `train` from the dataset's size and the device."""

import math
from collections.abc import Mapping
from typing import Any

from vrdzoo.data.packed import SplitStatistics
from vrdzoo.storage.run_directory import BASE_BATCH_SIZE
from vrdzoo.training.settings import HeadSettings

MAX_BATCH_SIZE = 64
MAX_BATCH_RELATIONS = 1024  # on average; this bounds the memory of a step on crowded images


def choose_batch_size(
    settings: HeadSettings, statistics: SplitStatistics, on_gpu: bool, batches_per_step: int
) -> int:
    """Return the largest power of two within the limits. `batches_per_step` counts those of all processes."""
    if not settings.is_lightweight() or settings.optimizer == "sgd":  # `scale_settings` is for Adam
        return BASE_BATCH_SIZE
    image_count = statistics.annotated_image_count
    limit = min(
        MAX_BATCH_SIZE if on_gpu or settings.gains_from_cpu_batches else BASE_BATCH_SIZE,
        image_count / batches_per_step / settings.min_steps_per_epoch,
        MAX_BATCH_RELATIONS * image_count / max(1, statistics.predicates.total()),
    )
    return 2 ** int(math.log2(max(BASE_BATCH_SIZE, limit)))


def scale_settings(settings: Mapping[str, Any], batch_size: int) -> dict[str, Any]:
    """Convert a head's settings from batches of BASE_BATCH_SIZE to those of `batch_size`.

    Adam's learning rate grows with the square root of the batch size. The step counts shrink so that they
    cover the same number of images.
    """
    ratio = batch_size / BASE_BATCH_SIZE
    if ratio == 1:
        return dict(settings)
    learning_rates = {name: float(f"{settings[name] * ratio**0.5:.4g}") for name in ("lr", "naming_lr")}
    step_counts = {
        name: math.ceil(settings[name] / ratio) for name in ("max_steps", "warmup_steps") if settings[name]
    }
    return {**settings, **learning_rates, **step_counts}
