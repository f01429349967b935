"""The callback that keeps cached features in a GPU's memory during training."""

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from vrdzoo.backbones.device_features import device_features

MEMORY_FRACTION = 0.25  # of the GPU's free memory at the start


def get_feature_budget(device: torch.device) -> int:
    """Return a number of bytes. On a CPU it is 0: the operating system already caches the files."""
    return int(MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else 0


class FeatureMemory(Callback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and (max_bytes := get_feature_budget(trainer.strategy.root_device)):
            device_features.open(max_bytes)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        device_features.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        device_features.close()
