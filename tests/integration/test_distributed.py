"""Several processes, on CPU with gloo."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import QUICK, build_scene, find_metric, get_shapes_lines, mark_slow, read_results, write_lines

pytestmark = pytest.mark.cpu_only
CPU = ("trainer.accelerator=cpu", "trainer.enable_progress_bar=false")


@pytest.mark.parametrize(("images", "processes"), [(1, 2), mark_slow(8, 3)])
def test_counts_are_the_same_at_any_batch_size_on_any_number_of_processes(
    vrdzoo, checkpoints, images, processes
):
    write_lines("data/test.jsonl", get_shapes_lines("test")[:images])
    arguments = ("evaluate", f"checkpoint={checkpoints('lpga')}", "data=jsonl", "data.root=data", *CPU)
    arguments += ("protocols=[predicate,predcls]", "top=[2,50]", "save_predictions=true")
    vrdzoo(*arguments, "data.batch_size=1", "output=one")
    vrdzoo(*arguments, "data.batch_size=7", "output=seven")
    vrdzoo.process(*arguments, "data.batch_size=2", f"trainer.devices={processes}", "output=many")
    assert read_results("one")[0]["total"] == 4 * images
    assert 0 < find_metric("many", metric="mean_ap", top=None, k=None)["value"] <= 100
    for name in ("metrics.json", "details.json", "predictions.jsonl"):
        assert len({Path(directory, name).read_text() for directory in ("one", "seven", "many")}) == 1


@pytest.mark.slow
def test_ddp_inside_a_sweep_with_ranks_that_get_no_pairs(vrdzoo):
    rows = [[(0, "on", 1)], [(1, "near", 2)]]
    write_lines("data/train.jsonl", [build_scene(n, rows[n] if n < 2 else []) for n in range(7)])
    for split in ("val", "test"):
        write_lines(
            f"data/{split}.jsonl", [build_scene(f"{split}{n}", rows[n % 2] * (n + 1)) for n in range(3)]
        )
    data = ("data=jsonl", "data.root=data", "data.batch_size=1", "pixels=false")
    vrdzoo(
        "train",
        "-m",
        "model=rvl_bert,frequency",
        *data,
        *CPU,
        *QUICK,
        "trainer.devices=2",
        "split=val",
        "output=out",
    )
    assert sorted(path.name for path in Path("out").iterdir()) == ["model=frequency", "model=rvl_bert"]
    for cell in Path("out").iterdir():
        (epoch,) = json.loads((cell / "run.json").read_text())["history"]
        recall = read_results(cell)[1]
        assert recall["total"] == 6  # the image that the sampler repeats counts once, during fit as well
        assert epoch["val_score"] == recall["value"]


def test_two_torchrun_nodes_share_a_run_and_its_cache(vrdzoo):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = ("train", "model=lpga", "data.images=12", "cache=own", *CPU, *QUICK)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command = ["-m", "vrdzoo", *vrdzoo.arguments(*arguments, "trainer.num_nodes=2", "output=out")]
    nodes = [
        subprocess.Popen([*launcher, f"--master-port={port}", f"--node-rank={n}", *command]) for n in (0, 1)
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    (maps,) = [line for line in vrdzoo("cache", "cache=own").splitlines() if "vgg" in line]
    assert maps.split()[-2] == "16"  # one for each image
    vrdzoo("evaluate", "checkpoint=out/best.ckpt", "data.images=12", "output=alone")
    assert read_results("out") == read_results("alone")
