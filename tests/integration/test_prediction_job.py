"""`vrdzoo predict` keeps its work across interruptions and changes of its input, and shards it."""

import errno
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import build_scene, mark_slow, read_lines, write_lines

from vrdzoo.inference.predictor import WINDOW_SIZE, Predictor
from vrdzoo.storage.result_store import ResultStore
from vrdzoo.structures.image import LazyImage

pytestmark = pytest.mark.cpu_only
SCENE_COUNT = 3 * WINDOW_SIZE + 5


def write_noise(path, seed):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(40, 120, 3), dtype=np.uint8)).save(path)


def write_input(scene_count=SCENE_COUNT):
    scenes = []
    for index in range(scene_count):
        write_noise(f"images/{index}.png", index)
        labels = ["circle", "square", "cat", "dog"][index % 3 :]
        scenes.append(build_scene(index, [], labels, image=f"images/{index}.png"))
    return write_lines("in.jsonl", scenes)


def read_outputs(directory):
    return [Path(directory, name).read_bytes() for name in ("predictions.jsonl", "triplets.csv")]


@pytest.fixture
def command(checkpoints):
    return "predict", f"checkpoint={checkpoints('onepass')}", "input=in.jsonl"


@pytest.fixture
def computed_names(monkeypatch):
    """The scenes that reach the model."""
    names = []
    predict_window = Predictor.predict_window

    def record_names(predictor, examples, selection):
        names.extend(example.scene.name for example in examples)
        return predict_window(predictor, examples, selection)

    monkeypatch.setattr(Predictor, "predict_window", record_names)
    return names


@pytest.mark.parametrize("error", [SystemExit(143), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupted_job_keeps_its_work_and_ends_with_the_same_files(
    vrdzoo, command, computed_names, monkeypatch, error
):
    write_input()
    vrdzoo(*command, "output=whole")
    commit = ResultStore.commit

    def fail_on_third_part(store, results):
        if len(list(Path("out/parts").glob("*"))) == 2:
            raise error
        return commit(store, results)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ResultStore, "commit", fail_on_third_part)
        vrdzoo(*command, "output=out")
    assert not Path("out/predictions.jsonl").exists()
    assert "other settings" in vrdzoo.get_error(*command, "output=out", "k=2")
    computed_names.clear()
    assert f"Computed {WINDOW_SIZE + 5}, and kept {2 * WINDOW_SIZE}" in vrdzoo(*command, "output=out")
    assert computed_names == [str(index) for index in range(2 * WINDOW_SIZE, SCENE_COUNT)]
    assert read_outputs("out") == read_outputs("whole")


def test_a_damaged_part_is_computed_again(vrdzoo, command):
    write_input(WINDOW_SIZE + 1)
    vrdzoo(*command, "output=out")
    expected = read_outputs("out")
    smallest_part = min(Path("out/parts").iterdir(), key=lambda path: path.stat().st_size)
    smallest_part.write_bytes(smallest_part.read_bytes()[:-40])
    Path("out/predictions.jsonl").unlink()
    assert "Computed 1," in vrdzoo(*command, "output=out")
    assert read_outputs("out") == expected


def test_only_added_and_changed_images_are_computed(vrdzoo, checkpoints, yolos_detector, computed_names):
    for index, name in enumerate("bcd"):
        write_noise(f"images/{name}.png", index)
    arguments = (
        f"checkpoint={checkpoints('boxes')}",
        "input=images",
        f"detector={yolos_detector}",
        "pictures=[scene]",
    )
    vrdzoo("predict", *arguments)
    assert "already in" in vrdzoo("predict", *arguments)
    write_noise("images/a.png", 7)
    write_noise("images/c.png", 8)
    Path("images/d.png").unlink()
    computed_names.clear()
    assert "Computed 2, and kept 1" in vrdzoo("predict", *arguments)
    assert computed_names == ["a.png", "c.png"]
    (directory,) = Path("runs").iterdir()
    assert [line["id"] for line in read_lines(directory / "predictions.jsonl")] == ["a.png", "b.png", "c.png"]
    assert {path.name for path in (directory / "pictures").iterdir()} == {f"{x}.png.scene.png" for x in "abc"}


def test_a_moved_input_continues_its_run_and_another_one_is_refused(
    vrdzoo, checkpoints, yolos_detector, computed_names
):
    write_noise("images/a.png", 0)
    write_noise("other/a.png", 1)
    arguments = ("predict", f"checkpoint={checkpoints('boxes')}", f"detector={yolos_detector}", "output=out")
    vrdzoo(*arguments, "input=images")
    assert "other input" in vrdzoo.get_error(*arguments, "input=other")
    Path("images").rename("moved")
    vrdzoo(*arguments, "input=moved")
    assert computed_names == ["a.png"]
    assert read_lines("out/predictions.jsonl")[0]["image"] == "../moved/a.png"


def test_results_are_committed_before_the_input_is_hashed(vrdzoo, command, monkeypatch):
    write_input()
    part_counts = []
    read_metadata = LazyImage.read_metadata

    def count_parts(image, decodes=True):
        if image.metadata is None:
            part_counts.append(len(list(Path("out").glob("parts/[!.]*"))))
        return read_metadata(image, decodes)

    monkeypatch.setattr(LazyImage, "read_metadata", count_parts)
    vrdzoo(*command, "output=out")
    assert len(part_counts) == SCENE_COUNT and part_counts[-1] > 0


def test_a_killed_job_resumes_on_two_processes(vrdzoo, command):
    write_input(12 * WINDOW_SIZE)
    vrdzoo(*command, "output=whole")
    with subprocess.Popen(vrdzoo.argv(*command, "output=out")) as process:
        while process.poll() is None and not any(Path("out").glob("parts/[!.]*")):
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    assert not Path("out/predictions.jsonl").exists()
    assert "from earlier runs" in vrdzoo.process(*command, "output=out", "devices=2")
    assert read_outputs("out") == read_outputs("whole")


@pytest.mark.parametrize("launcher", [mark_slow("torchrun"), mark_slow("srun")])
def test_a_launcher_shares_the_input_among_its_nodes(vrdzoo, command, launcher):
    write_input()
    Path("images/40.png").write_text("corrupt")  # in the second rank's window
    vrdzoo.get_error(*command, "output=whole")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = []
    for rank in (0, 1):
        argv = vrdzoo.argv(*command, "output=out")
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        if launcher == "torchrun":
            options = f"--nnodes=2 --node-rank={rank} --master-addr=127.0.0.1 --master-port={port}"
            argv = [sys.executable, "-m", "torch.distributed.run", *options.split(), *argv[1:]]
        else:
            variables |= dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_NNODES"), 2)
            variables |= {"SLURM_PROCID": rank, "SLURM_NODEID": rank, "SLURM_LOCALID": 0, "SLURM_JOB_ID": 7}
            variables["SLURM_NTASKS_PER_NODE"] = 1
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        processes.append(subprocess.Popen(argv, env=environment, stderr=subprocess.PIPE, text=True))
    first_stderr, _ = (process.communicate(timeout=200)[1] for process in processes)
    assert "40.png: not a readable image" in first_stderr
    assert read_outputs("out") == read_outputs("whole")
