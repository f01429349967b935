"""Schedulers, signals and strategies, on the CPU."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
from support import QUICK, REPOSITORY, find_metric, has_same_weights, mark_slow, read_record, read_results
from torch.utils.data import DataLoader, Subset

from vrdzoo import InputError, ShapesDataModule, load
from vrdzoo.data.loading import count_cores_per_process, get_default_worker_count

SINGLE_TASK_ENVIRONMENT = {
    "SLURM_NTASKS": "1",
    "SLURM_NTASKS_PER_NODE": "1",
    "SLURM_NNODES": "1",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_JOB_ID": "4242",
    "SLURM_JOB_NAME": "job",
    "SLURM_NODELIST": "127.0.0.1",
}
SMALL = ("train", "model=boxes", "data.images=120")


def start_training(vrdzoo, *arguments, **environment):
    """Start the command, and return its process once it has written the first last.ckpt."""
    process = subprocess.Popen(
        vrdzoo.argv(*arguments), env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )
    while process.poll() is None and not list(Path("out").rglob("last.ckpt")):
        time.sleep(0.02)
    return process


@pytest.mark.cpu_only
@pytest.mark.slow
def test_one_slurm_task_uses_every_device(vrdzoo):
    vrdzoo.process(
        *SMALL, *QUICK, "trainer.devices=2", "output=out", env=os.environ | SINGLE_TASK_ENVIRONMENT
    )
    assert find_metric("out")["total"] == 160
    assert read_record("out")["schedule"]["batch_size"] == 16


@pytest.mark.cpu_only
def test_slurm_task_count_must_match_the_device_count(vrdzoo, monkeypatch):
    for name, value in (
        SINGLE_TASK_ENVIRONMENT | {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}
    ).items():
        monkeypatch.setenv(name, value)
    assert "--ntasks-per-node=2" in vrdzoo.get_error(*SMALL, "trainer.devices=4")
    monkeypatch.setenv("SLURM_PROCID", "1")
    assert "Several tasks" in vrdzoo.get_error(*SMALL)


def test_metrics_of_a_partial_split_are_rejected_or_marked_as_limited(vrdzoo, checkpoints):
    class FirstBatchDataModule(ShapesDataModule):
        def test_dataloader(self):
            loader = super().test_dataloader()
            return DataLoader(Subset(loader.dataset, [0]), None, collate_fn=loader.collate_fn)

    with pytest.raises(InputError, match="Only 32 of 40 images"):
        pl.Trainer(logger=False, enable_progress_bar=False).test(
            load(checkpoints("boxes")), FirstBatchDataModule(images=120)
        )
    assert "limited to 32 of 40 images" in vrdzoo(*SMALL, "debug=one_batch", "output=out")
    assert {record["limit"] for record in read_results("out")} == {"32 of 40 images"}


@pytest.mark.cpu_only
def test_requeued_run_equals_an_uninterrupted_run(vrdzoo, tmp_path):
    (tmp_path / "scontrol").write_text("#!/bin/sh\nkill -KILL $PPID\n")
    (tmp_path / "scontrol").chmod(0o755)
    arguments = (*SMALL, "model.epochs=30")
    process = start_training(
        vrdzoo, *arguments, "output=out", **SINGLE_TASK_ENVIRONMENT, PATH=f"{tmp_path}:{os.environ['PATH']}"
    )
    process.send_signal(signal.SIGUSR1)
    assert process.wait(60) == -9
    Path("out/hpc_ckpt_1.ckpt").write_bytes(Path("out/last.ckpt").read_bytes())  # as written by 0.1.0
    vrdzoo.process(*arguments, "output=out", env=os.environ | SINGLE_TASK_ENVIRONMENT)
    vrdzoo(*arguments, "output=uninterrupted")
    vrdzoo("evaluate", "checkpoint=out/best.ckpt", "data.images=120", "output=evaluation")
    assert read_results("out") == read_results("evaluation") == read_results("uninterrupted")
    assert has_same_weights("out/last.ckpt", "uninterrupted/last.ckpt")


@pytest.mark.parametrize(
    "overrides", [(), mark_slow(("trainer.devices=2",)), mark_slow(("-m", "seed=0,1"))], ids=str
)
@pytest.mark.cpu_only
def test_sigterm_exits_with_status_143(vrdzoo, overrides):
    process = start_training(
        vrdzoo, *SMALL, "model.epochs=5000", "model.max_steps=null", *overrides, "output=out"
    )
    process.terminate()
    assert "Stopped by SIGTERM" in process.communicate(timeout=60)[1]
    assert process.returncode in (143, -9)  # Lightning kills the first rank if another ends before it
    assert not list(Path("out").rglob("metrics.json")) and not Path("out/seed=1").exists()


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
@pytest.mark.cpu_only
@pytest.mark.slow
def test_training_with_spawned_and_forked_ranks(vrdzoo, strategy):
    arguments = ("train", "model=lpga", "data.images=24", "model.epochs=2", "trainer.devices=2")
    process = subprocess.run(
        vrdzoo.argv(*arguments, f"trainer.strategy={strategy}", "output=out"),
        capture_output=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count(b"Epoch 2: loss") == 1 and b"sync_dist" not in process.stderr
    vrdzoo("evaluate", "checkpoint=out/best.ckpt", "data.images=24", "output=evaluation")
    assert read_results("out") == read_results("evaluation") and len(read_record("out")["history"]) == 2


@pytest.mark.cpu_only
@pytest.mark.slow
def test_documented_sbatch_script_runs(vrdzoo, tmp_path):
    """A fake srun starts each task on this machine. The script runs with one device per node, not four."""
    scripts = REPOSITORY.joinpath("docs/runs.md").read_text().split("#!/bin/bash")[1:]
    assert len(scripts) == 2
    overrides = " ".join(vrdzoo.arguments(*SMALL, *QUICK, "data=shapes", "data.root=null")[1:])
    Path("vrdzoo").write_text(f'#!/bin/sh\nexec {sys.executable} -m vrdzoo "$@" {overrides}\n')
    Path("srun").write_text(
        "#!/bin/bash\nfor n in $(seq 0 $((SLURM_NTASKS - 1))); do SLURM_PROCID=$n "
        "SLURM_LOCALID=$((n % SLURM_NTASKS_PER_NODE)) SLURM_NODEID=$((n / SLURM_NTASKS_PER_NODE)) "
        '"$@" & done\n'
        "for job in $(jobs -p); do wait $job || exit 1; done\n"
    )
    for name in ("vrdzoo", "srun"):
        Path(name).chmod(0o755)
    script = scripts[1].split("```")[0].replace("=4", "=1").replace("output=OUT", "output=out")
    environment = SINGLE_TASK_ENVIRONMENT | {
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "2",
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    subprocess.run(["bash", "-c", script], env=os.environ | environment, check=True, timeout=200)
    assert find_metric("out")["total"] == 160 and read_record("out")["schedule"]["batch_size"] == 16


def test_loader_workers_survive_the_requeue_signal():
    batches = iter(ShapesDataModule(images=120, workers=1, batch_size=1).train_dataloader())
    next(batches)
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, signal.SIGUSR1)
    assert len(list(batches)) == 107


@pytest.mark.parametrize(
    ("visible_cores", "environment", "is_slurm_task"),
    [
        (8, {"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "32"}, True),  # bound by srun
        (32, {"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "32"}, True),  # not bound
        (8, {"SLURM_CPUS_ON_NODE": "32"}, True),
        (32, {"SLURM_CPUS_PER_TASK": "32"}, False),  # one task starts all four ranks
    ],
)
def test_each_of_four_gpus_gets_seven_workers(monkeypatch, visible_cores, environment, is_slurm_task):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(visible_cores))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert get_default_worker_count(True, count_cores_per_process(4, is_slurm_task)) == 7


def start_nodes(vrdzoo, *arguments):
    """Start two nodes as Lightning's documentation does on a cluster without a scheduler."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    argv = vrdzoo.argv(*arguments, "trainer.num_nodes=2", "trainer.strategy=ddp", "output=out")
    return [
        subprocess.Popen(argv, env=environment | {"NODE_RANK": str(rank)}, stderr=subprocess.PIPE, text=True)
        for rank in (0, 1)
    ]


@pytest.mark.cpu_only
@pytest.mark.slow
def test_nodes_launched_by_node_rank_train_and_report_a_killed_rank(vrdzoo):
    nodes = start_nodes(vrdzoo, *SMALL, "model.epochs=5000", "model.max_steps=null")
    try:
        while all(node.poll() is None for node in nodes) and not Path("out/last.ckpt").exists():
            time.sleep(0.02)
        assert [node.poll() for node in nodes] == [None, None]
        nodes[1].kill()
        message = nodes[0].communicate(timeout=60)[1]
    finally:
        for node in nodes:
            node.kill()
    assert nodes[0].returncode == 1
    assert "connection to another rank was lost" in message and "Traceback" not in message
