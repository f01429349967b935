"""Time this checkout beside release 0.2.0, one after the other, both with default settings.

usage: python benchmarks/against_release.py WORK [ARGUMENT ...]

    predict DIRECTORY    `predict` with the default detector and onepass: on one image, and on more
    train KEY=VALUE...   `train` with a warm feature cache, and the accuracy that it reaches
    released             RVL-BERT as its authors released it
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from tabulate import tabulate

RELEASE = "bf1acc1"
BENCHMARK_DIRECTORY = Path(__file__).parent.absolute()
IMAGE_COUNT = 41
WRITE_CHECKPOINT = """
import sys, torch, vrdzoo
vocabulary = vrdzoo.Vocabulary(("person",), tuple(f"predicate {index}" for index in range(8)))
torch.save(vrdzoo.OnePassModule(vocabulary).checkpoint(), sys.argv[1])
"""

type Measurements = dict[str, float]


class Version:
    """Runs Python with vrdzoo from `site_directory`, or without one, with the installed vrdzoo."""

    def __init__(self, work_directory: Path, site_directory: Path | None) -> None:
        self.work_directory = work_directory
        self.environment = os.environ | {"PYTHONPATH": str(site_directory or "")}

    def run_python(self, *arguments: object) -> str:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if process.returncode:
            raise SystemExit(process.stderr)
        return process.stdout

    def time_command(self, *arguments: str) -> tuple[float, Path]:
        """Return the seconds of `vrdzoo ARGUMENTS`, and its output directory."""
        output = Path(mkdtemp(dir=self.work_directory))
        start_time = time.perf_counter()
        self.run_python("-m", "vrdzoo", *arguments, f"output={output}")
        return time.perf_counter() - start_time, output


def install_release(directory: Path) -> Path:
    archive = directory / "release.zip"
    site_directory = directory / "site"
    git_arguments = ["archive", "--prefix=release/", "-o", archive, RELEASE]
    subprocess.run(["git", *git_arguments], cwd=BENCHMARK_DIRECTORY.parent, check=True)
    pip_options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", site_directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *pip_options, archive], check=True)
    return site_directory


def measure_prediction(version: Version, image_directory: str) -> Measurements:
    """The first command caches the word vectors. No timed image has cached features."""
    paths = [f"'{path}'" for path in sorted(Path(image_directory).absolute().iterdir())]
    directory = mkdtemp(dir=version.work_directory)
    version.run_python("-c", WRITE_CHECKPOINT, f"{directory}/head.ckpt")
    settings = f"checkpoint={directory}/head.ckpt", f"cache={directory}/cache"

    def time_images(image_paths: list[str]) -> float:
        return version.time_command("predict", f"input=[{','.join(image_paths)}]", *settings)[0]

    time_images(paths[-8:])
    single_seconds = sorted(time_images([path]) for path in paths[:3])[1]
    total_seconds = time_images(paths[3 : 3 + IMAGE_COUNT])
    return {
        "one image, the whole command (s)": single_seconds,
        "each further image (s)": (total_seconds - single_seconds) / (IMAGE_COUNT - 1),
    }


def measure_training(version: Version, *settings: str) -> Measurements:
    version.run_python("-m", "vrdzoo", "prepare", "train", *settings)
    seconds, output = version.time_command("train", *settings)
    results = json.loads((output / "metrics.json").read_text())["results"]
    values = {(row["metric"], row["top"], row["k"]): row["value"] for row in reversed(results)}
    return {
        "the whole command (s)": seconds,
        "validation score": json.loads((output / "run.json").read_text())["val_score"],
        "test R@50, k=1": values["recall", 50, 1],
        "test mean AP": values.get(("mean_ap", None, None), float("nan")),
    }


def measure_released_model(version: Version) -> Measurements:
    timings = json.loads(version.run_python(BENCHMARK_DIRECTORY / "released_rvl_bert.py"))
    return {f"{name} (s)": seconds for name, seconds in timings.items()}


WORKLOADS: dict[str, Callable[..., Measurements]] = {
    "predict": measure_prediction,
    "train": measure_training,
    "released": measure_released_model,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in WORKLOADS:
        sys.exit(__doc__)
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        versions = Version(directory, install_release(directory)), Version(directory, None)
        before, now = (WORKLOADS[sys.argv[1]](version, *sys.argv[2:]) for version in versions)
    rows = [
        (name, value, now[name], f"{value / now[name]:.2f}x" if name.endswith("(s)") else "")
        for name, value in before.items()
    ]
    print(tabulate(rows, [" ".join(sys.argv[1:]), "0.2.0", "Now", "Ratio"], "github", floatfmt=".2f"))
