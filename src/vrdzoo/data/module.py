"""The LightningDataModule that every dataset uses."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader, Dataset, Sampler

from vrdzoo.data.collation import BuildsCollators, ScoringCollator, Stage
from vrdzoo.data.loading import (
    GroupDataset,
    SeedSampler,
    TrainingDataset,
    count_cores_per_process,
    get_default_worker_count,
    initialize_worker,
)
from vrdzoo.data.reader import Reader
from vrdzoo.data.validation import find_image_errors, find_training_errors, raise_validation_errors
from vrdzoo.storage.run_directory import BASE_BATCH_SIZE
from vrdzoo.structures.example import Example

MIN_BATCHES_FOR_WORKERS = 8  # with fewer, starting workers takes longer than they save


class SceneDataModule(LightningDataModule):
    """The DataModule of a `Reader`, whose attributes it exposes, such as `vocabulary` and `root`.

    Under a Trainer, its loaders build the inputs of the Trainer's head in their workers. Without one, they
    yield lists of examples, which any head accepts too.

    Args:
        reader: The dataset.

    Example:
        >>> data = SceneDataModule(MyReader("DIR", batch_size=16))
        >>> Trainer().fit(LPGAModule(data.vocabulary), data)
    """

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.reader = reader
        self.name = reader.name
        self.batch_size = reader.settings.batch_size or BASE_BATCH_SIZE
        self.test_split = "test"  # the split of `test_dataloader` and `predict_dataloader`
        self._completed_checks: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "reader":  # unpickling looks attributes up before there is one
            raise AttributeError(name)
        return getattr(self.reader, name)

    def validate_splits(self, scored_split: str | None, for_training: bool) -> None:
        """Raise for every error in the data now, before hours of training."""
        checks = {scored_split or "training"}
        if for_training:
            checks |= {"val", "training"}
        if checks <= self._completed_checks:
            return
        if for_training:
            errors = find_training_errors(self.reader, scored_split)
        else:
            errors = find_image_errors(self.reader, [scored_split or "train"])
        raise_validation_errors(self.reader, errors)
        self._completed_checks |= checks

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.validate_splits(None, for_training=True)

    def train_dataloader(self) -> DataLoader:
        self.validate_splits(None, for_training=True)
        trainer = self.trainer
        dataset = TrainingDataset(self.reader.build_training_examples())
        world_size, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        # The sampler adds the epoch to its seed, so the shift keeps the orders of different seeds apart.
        sampler = SeedSampler(dataset, world_size, rank, seed=int(os.environ.get("PL_GLOBAL_SEED", 0)) << 20)
        sampler.set_epoch(trainer.current_epoch if trainer else 0)
        collator = self._build_collator("train")
        return self._build_loader(
            dataset, collator, len(sampler) // self.batch_size, self.batch_size, sampler
        )

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._build_scoring_loader("val", "val") if "val" in self.reader.splits else []

    def test_dataloader(self) -> DataLoader:
        return self._build_scoring_loader(self.test_split, "test")

    def predict_dataloader(self) -> DataLoader:
        return self._build_scoring_loader(self.test_split, "predict")

    def _build_collator(self, stage: Stage) -> Callable[[list[Example]], object]:
        module = self.trainer.lightning_module if self.trainer else None
        return module.build_collator(stage) if isinstance(module, BuildsCollators) else list

    def _build_scoring_loader(self, split: str, stage: Stage) -> DataLoader:
        """Groups depend only on the data, so no count depends on the batch size or the number of ranks."""
        self.validate_splits(split, for_training=False)
        examples = self.reader.examples(split)
        collator = self._build_collator(stage)
        indices = [
            index for index, scene in enumerate(examples.scenes) if scene.relations or stage == "predict"
        ]
        if isinstance(collator, ScoringCollator):
            groups = list(collator.group_items(indices, examples.scenes.__getitem__))
        else:
            groups = [[index] for index in indices]
        return self._build_loader(GroupDataset(examples, groups), collator, len(groups))

    def _build_loader(
        self,
        dataset: Dataset,
        collator: Callable[[list[Example]], object],
        batch_count: int,
        batch_size: int | None = None,
        sampler: Sampler | None = None,
    ) -> DataLoader:
        on_gpu = bool(self.trainer and self.trainer.strategy.root_device.type == "cuda")
        worker_count = self.reader.settings.workers
        if worker_count is None:
            worker_count = self._choose_worker_count(on_gpu) if batch_count >= MIN_BATCHES_FOR_WORKERS else 0
        return DataLoader(
            dataset,
            batch_size,
            sampler=sampler,
            num_workers=worker_count,
            collate_fn=collator,
            pin_memory=on_gpu,
            # Inside a joblib worker, the default start method would be joblib's.
            multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
            persistent_workers=worker_count > 0,
            worker_init_fn=initialize_worker,
            generator=torch.Generator(),  # so that starting workers does not advance the global generator
        )

    def _choose_worker_count(self, on_gpu: bool) -> int:
        process_count = self.trainer.num_devices if self.trainer else 1
        environment = getattr(self.trainer.strategy, "cluster_environment", None) if self.trainer else None
        core_count = count_cores_per_process(process_count, isinstance(environment, SLURMEnvironment))
        return get_default_worker_count(on_gpu, core_count)
