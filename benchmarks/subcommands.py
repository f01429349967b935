"""python benchmarks/subcommands.py: time each subcommand from the shell and from Python, at several sizes.

The feature cache is warm, and the Python calls are made with the libraries already imported.
"""

import json
import random
import subprocess
import sys
from collections import defaultdict
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common import seconds
from scenes import LABELS, PREDICATES, random_scene
from tabulate import tabulate

from vrdzoo.files import flatten_settings
from vrdzoo.workflows.sweep import import_workflow

SWEEP_JOB_COUNT = 24


@dataclass(frozen=True)
class Workload:
    scene_count: int
    objects_per_scene: int
    image_size: tuple[int, int] | None  # None: no image files
    head_name: str


WORKLOADS = {
    "24 scenes": Workload(24, 8, (400, 300), "onepass"),
    "24 of 12 megapixels": Workload(24, 8, (4000, 3000), "onepass"),
    "24 of 100 objects": Workload(24, 100, (400, 300), "onepass"),
    "10,000 scenes": Workload(10_000, 6, None, "language_boxes"),
    "100,000 scenes": Workload(100_000, 6, None, "language_boxes"),
}


def generate_scene(scene_id: int, object_count: int, rng: random.Random) -> dict[str, Any]:
    corners = [(rng.randrange(200), rng.randrange(150)) for _ in range(object_count)]
    objects = [
        {"label": rng.choice(LABELS), "box": [left, top, left + 99, top + 99]} for left, top in corners
    ]
    relations = [
        {"subject": index, "predicate": rng.choice(PREDICATES), "object": index + 1} for index in range(5)
    ]
    return {"id": scene_id, "objects": objects, "relations": relations}


def write_dataset(workload: Workload) -> None:
    """Write train.jsonl, test.jsonl and the images into the working directory."""
    rng = random.Random(0)
    test_count = workload.scene_count // 4
    scene_ids_by_split = {"train": range(test_count, workload.scene_count), "test": range(test_count)}
    for split, scene_ids in scene_ids_by_split.items():
        with Path(f"{split}.jsonl").open("w") as file:
            for scene_id in scene_ids:
                scene = generate_scene(scene_id, workload.objects_per_scene, rng)
                if workload.image_size:
                    scene["image"] = f"{scene_id}.jpg"
                    image = random_scene(0, workload.image_size, scene_id)[0]
                    image.save(scene["image"])
                print(json.dumps(scene), file=file)


def build_subcommand_settings(workload: Workload) -> dict[str, dict[str, Any]]:
    """Return each subcommand's settings. Later subcommands read the output of earlier ones."""
    data = {"name": "jsonl", "root": "."}
    checkpoint = "train/best.ckpt"
    has_images = workload.image_size is not None
    return {
        "inspect": {"data": data, "pixels": has_images},
        "train": {"data": data, "model": {"name": workload.head_name, "epochs": 1}},
        "evaluate": {"data": data, "checkpoint": checkpoint},
        "predict": {"input": "test.jsonl", "checkpoint": checkpoint},
        "score": {"data": data, "predictions": "predict/predictions.jsonl", "protocols": ["predcls"], "k": 1},
        "report": {"runs": "train"},
        "convert": {"data": data, "pixels": has_images},
    }


def time_python_call(subcommand: str, settings: dict[str, Any], output: str) -> float:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        return seconds(partial(import_workflow(subcommand), **settings, output=output))


def time_command(*arguments: str, check: bool = True) -> float:
    argv = [sys.executable, "-m", "vrdzoo", *arguments]
    return seconds(lambda: subprocess.run(argv, capture_output=True, check=check))


def print_startup_times() -> None:
    help_seconds = time_command("--help")
    error_seconds = time_command("train", "modle=x", check=False)
    print(f"--help: {help_seconds:.2f} s; an unknown setting: {error_seconds:.2f} s")


def print_subcommand_times() -> None:
    timings = defaultdict(list)
    for workload in WORKLOADS.values():
        with TemporaryDirectory() as directory, chdir(directory):
            write_dataset(workload)
            for subcommand, settings in build_subcommand_settings(workload).items():
                time_python_call(subcommand, settings, output=subcommand)  # warm-up
                overrides = [
                    f"{key.removesuffix('.name')}={value}"
                    for key, value in flatten_settings(settings).items()
                ]
                command_seconds = time_command(subcommand, *overrides, f"output=command-{subcommand}")
                python_seconds = time_python_call(subcommand, settings, output=f"python-{subcommand}")
                timings[subcommand].append(f"{command_seconds:.1f} / {python_seconds:.1f}")
    rows = [[subcommand, *row] for subcommand, row in timings.items()]
    print(tabulate(rows, ["Subcommand", *WORKLOADS], "github"))


def print_sweep_overhead() -> None:
    """Compare a sweep of very short jobs with the same jobs as Python calls."""
    sweep = (
        "train",
        "-m",
        "model=boxes",
        "data.images=24",
        "model.epochs=2",
        f"seed=range({SWEEP_JOB_COUNT})",
    )
    settings = {"model": {"name": "boxes", "epochs": 2}, "data": {"name": "shapes", "images": 24}}
    with TemporaryDirectory() as directory, chdir(directory):
        serial_seconds = time_command(*sweep, "parallel=1", "output=sweep-1")
        parallel_seconds = time_command(*sweep, "parallel=2", "output=sweep-2")
        python_seconds = sum(
            time_python_call("train", settings | {"seed": seed}, f"jobs/{seed}")
            for seed in range(SWEEP_JOB_COUNT)
        )
    print(
        f"{SWEEP_JOB_COUNT} short jobs: {serial_seconds:.1f} s as a sweep, {parallel_seconds:.1f} s with "
        f"parallel=2, {python_seconds:.1f} s as Python calls"
    )


if __name__ == "__main__":
    print_startup_times()
    print_subcommand_times()
    print_sweep_overhead()
