"""The processes that share the input of `vrdzoo predict`. Lightning Fabric starts or joins them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning_fabric.strategies import DDPStrategy

from vrdzoo.errors import InputError, PositiveInt, validate_settings

TIMEOUT = timedelta(days=7)  # a rank that has nothing left to compute waits for the others


class Rank(NamedTuple):
    index_in_job: int
    process_count: int
    device: torch.device


def parse_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"device={name} is not available ({reason}). Use cpu, cuda or cuda:N.") from None


@contextmanager
def launch_ranks(devices: int, device_name: str | None) -> Iterator[Rank]:
    """Repeat the command in `devices` processes, unless srun or torchrun has started several already."""
    devices = validate_settings(devices, PositiveInt, "devices")
    device_name = device_name or ("cuda" if torch.cuda.is_available() else "cpu")
    launched_count, node_count = _count_launched_processes()
    if launched_count > 1:
        devices = launched_count // node_count
    elif devices == 1:
        yield Rank(0, 1, parse_device(device_name))
        return
    if device_name not in ("cpu", "cuda"):
        raise InputError(f"Several processes need device=cpu or device=cuda; got device={device_name}.")
    if device_name == "cuda" and devices > torch.cuda.device_count():
        raise InputError(
            f"{devices} processes need a GPU each, but {torch.cuda.device_count()} are visible. Lower "
            "devices=, make all of a node's GPUs visible to its tasks, or add device=cpu."
        )
    # The ranks exchange only keys and messages, so gloo serves GPUs too.
    strategy = DDPStrategy(process_group_backend="gloo", timeout=TIMEOUT)
    plugins = None if launched_count > 1 else LightningEnvironment()
    try:
        fabric = Fabric(
            accelerator=device_name, strategy=strategy, devices=devices, num_nodes=node_count, plugins=plugins
        )
    except (RuntimeError, ValueError) as error:  # such as srun without --ntasks-per-node
        raise InputError(f"The processes cannot be launched: {error}") from None
    try:
        fabric.launch()
        yield Rank(fabric.global_rank, fabric.world_size, fabric.device)
    except BaseException:
        for process in getattr(strategy.launcher, "procs", ()):
            process.terminate()
        raise


def _count_launched_processes() -> tuple[int, int]:
    """Return the numbers of processes and of nodes that torchrun or srun has started; else (1, 1)."""
    if TorchElasticEnvironment.detect():
        process_count = int(os.environ["WORLD_SIZE"])
        return process_count, process_count // int(os.environ["LOCAL_WORLD_SIZE"])
    # A batch script has SLURM_NTASKS too, but only srun sets the number of tasks of a step.
    if SLURMEnvironment.detect() and (process_count := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        return process_count, int(os.environ.get("SLURM_NNODES", 1))
    return 1, 1
