"""python benchmarks/large_job.py [COUNT...]: `predict` on directories of tiny images, with tiny models.

It prints when the first results are committed, the total time and the peak memory. It needs Linux.
"""

import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from PIL import Image

from vrdzoo.storage.result_store import PARTS_PATTERN
from vrdzoo.workflows.train import train

FILES_PER_DIRECTORY = 1000


def write_models(directory: Path) -> list[str]:
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.YolosConfig(**sizes, image_size=[32, 32], num_detection_tokens=4)
    transformers.YolosForObjectDetection(config).save_pretrained(directory / "detector")
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 32})
    processor.save_pretrained(directory / "detector")
    train({"name": "frequency"}, {"name": "shapes", "images": 24}, directory / "head")
    return [f"checkpoint={directory}/head/best.ckpt", f"detector={directory}/detector", "threshold=0"]


def measure_job(directory: Path, image_count: int, arguments: list[str]) -> None:
    for index in range(image_count):
        path = directory / "images" / str(index // FILES_PER_DIRECTORY) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), index).save(path)
    paths = [f"input={directory}/images", f"output={directory}/output", f"cache={directory}/cache"]
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "vrdzoo", "predict", *arguments, *paths])
    first_seconds = peak_kilobytes = 0.0
    while process.poll() is None:
        if not first_seconds and any((directory / "output").glob(PARTS_PATTERN)):
            first_seconds = time.perf_counter() - start_time
        # `getrusage` would include the peak of this process, from before the child's exec.
        if match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak_kilobytes = int(match[1])
        time.sleep(0.1)
    if process.returncode:
        sys.exit("The job failed.")
    print(
        f"{image_count:,} images: first results after {first_seconds:.0f} s, "
        f"all after {time.perf_counter() - start_time:.0f} s, peak memory {peak_kilobytes / 1e6:.2f} GB",
        flush=True,
    )


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        model_arguments = write_models(Path(temporary_directory))
        for count in list(map(int, sys.argv[1:])) or [1000, 100_000]:
            measure_job(Path(temporary_directory, str(count)), count, model_arguments)
