"""Partition one machine's GPUs and CPU cores among concurrent jobs, under any launcher."""

import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Self
from uuid import uuid4

from filelock import BaseFileLock, FileLock, Timeout

# By sweep id. A worker holds its lock until it exits, because CUDA cannot change devices once initialized.
_slot_locks: dict[str, BaseFileLock] = {}


@dataclass(frozen=True)
class WorkerPool:
    """The worker processes of one sweep on one machine."""

    gpu_ids: list[str]
    worker_count: int
    sweep_id: str  # distinguishes this sweep's lock files from those of other sweeps

    @classmethod
    def from_visible_gpus(cls, worker_count: int) -> Self:
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible_devices is None:
            import torch

            gpu_ids = [str(index) for index in range(torch.cuda.device_count())]
        else:
            gpu_ids = [gpu_id for gpu_id in visible_devices.split(",") if gpu_id]
        return cls(gpu_ids, worker_count, uuid4().hex)

    def claim_resources(self, devices: int | str | list[int]) -> None:
        """Restrict this worker to its GPUs and threads. Call it before the worker imports torch.

        `devices` is the job's `trainer.devices`.
        """
        if self.sweep_id in _slot_locks:
            return
        slot_index = self._lock_first_free_slot()
        min_gpu_count = devices if isinstance(devices, int) else 1
        partitions = partition_gpus(self.gpu_ids, self.worker_count, min_gpu_count)
        os.environ["CUDA_VISIBLE_DEVICES"] = partitions[slot_index % len(partitions)]
        thread_count = max(1, (os.cpu_count() or 1) // self.worker_count)
        os.environ.setdefault("OMP_NUM_THREADS", str(thread_count))

    def _lock_first_free_slot(self) -> int:
        slot_index = 0
        while True:
            lock_path = Path(gettempdir(), f"vrdzoo-{self.sweep_id}-{slot_index}.lock")
            lock = FileLock(lock_path, timeout=0, thread_local=False)
            try:
                lock.acquire()
            except Timeout:
                slot_index += 1
            else:
                _slot_locks[self.sweep_id] = lock
                return slot_index


def partition_gpus(gpu_ids: list[str], worker_count: int, min_gpu_count: int = 1) -> list[str]:
    """Return each worker's CUDA_VISIBLE_DEVICES.

    The GPUs are divided evenly into partitions of at least `min_gpu_count`. If there are more workers than
    partitions, several workers use the same partition.
    """
    max_partition_count = len(gpu_ids) // max(1, min_gpu_count)
    partition_count = max(1, min(worker_count, max_partition_count))
    return [",".join(gpu_ids[index % partition_count :: partition_count]) for index in range(worker_count)]
