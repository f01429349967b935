"""The datasets, the sampler and the worker settings behind the DataModule's loaders."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator

from torch.utils.data import Dataset, DistributedSampler

from vrdzoo.data.reader import Examples
from vrdzoo.structures.example import Example

MAX_WORKERS = 8
CPU_CORES_PER_WORKER = 8  # without a GPU, the other cores run the network

type SampleKey = tuple[int, int, int]  # seed, epoch, index


class GroupDataset(Dataset[list[Example]]):
    """Each item is a group of examples that are scored together."""

    def __init__(self, examples: Examples, groups: list[list[int]]) -> None:
        self.examples = examples
        self.groups = groups

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, group_index: int) -> list[Example]:
        return [self.examples[index] for index in self.groups[group_index]]


class TrainingDataset(Dataset[Example]):
    """Stores its key in each example, as the seed of the example's flip and pair sampling."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, key: SampleKey | int) -> Example:
        if isinstance(key, int):  # with overfit_batches, Lightning replaces the sampler
            key = (0, 0, key)
        example = self.examples[key[-1]]
        example.seed = key
        return example


class SeedSampler(DistributedSampler):
    """Yields (seed, epoch, index), which determine every random draw, in a resumed run too."""

    def __iter__(self) -> Iterator[SampleKey]:
        return ((self.seed, self.epoch, index) for index in super().__iter__())


def count_cores_per_process(process_count: int, is_slurm_task: bool) -> int:
    """Return the number of cores for one of the `process_count` processes that train on this node."""
    visible_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    if is_slurm_task:  # srun may have bound the task to its own cores, which must not be divided again
        node_cores = int(os.environ.get("SLURM_CPUS_ON_NODE") or visible_cores)
        return min(visible_cores, int(os.environ.get("SLURM_CPUS_PER_TASK") or node_cores // process_count))
    return visible_cores // process_count


def get_default_worker_count(on_gpu: bool, core_count: int) -> int:
    # Only Linux forks. Elsewhere a worker imports the user's script again, and runs it if it has no guard.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    return max(0, min(MAX_WORKERS, core_count - 1 if on_gpu else core_count // CPU_CORES_PER_WORKER))


def initialize_worker(worker_id: int) -> None:
    # A forked worker's garbage collector would write to, and so copy, every object that it inherited.
    gc.freeze()
    # SLURM sends its requeue signal to every process of a task, and only the training process handles it.
    for name in ("SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
