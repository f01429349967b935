"""python benchmarks/gpu_check.py [HEAD...]: a GPU's logits against the CPU's, and its speed against targets.

The models have their real sizes and random weights, so it downloads nothing, and it needs no Hydra. Without a
GPU the same code runs on the CPU, on a few images, and the speed targets are not applied.
"""

import logging
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from common import median_seconds, seconds
from random_models import get_image_size, write_detector, write_head_models, write_jpegs, write_training_data
from scenes import LABELS, PREDICATES, random_scene
from tabulate import tabulate
from torch.profiler import ProfilerActivity, profile

import vrdzoo
from vrdzoo.models.registry import get_head_class
from vrdzoo.structures.example import PairQuery, build_example, list_all_pairs
from vrdzoo.structures.precision import disable_tf32, has_bf16
from vrdzoo.training.batch_size import choose_batch_size
from vrdzoo.workflows.predict import predict

GPU_COUNT = torch.cuda.device_count()
DEVICE = "cuda" if GPU_COUNT else "cpu"
TRAINING_IMAGE_COUNT = 1600 * GPU_COUNT or 16
GIVEN_BOXES_IMAGE_COUNT = 256 if GPU_COUNT else 2
DIRECTORY_IMAGE_COUNTS = (384, 2432) if GPU_COUNT else (2, 4)  # the difference of the two runs is timed
DETECTION_COUNT = 12  # in an image, as DETR finds in VRD
MAX_LOGIT_ERRORS = {"fp32": 1e-3, "auto": 0.1}
MAX_GIVEN_BOXES_MS = {"rvl_bert": 2, "lpga": 1, "onepass": 1}
MIN_TRAINING_RATE = 3000
MAX_LATENCY_MS = 9
MIN_DIRECTORY_RATE = 400


class Row(NamedTuple):
    work: str
    value: float
    target: float | None
    is_met: bool
    busy_fraction: float | None = None


def wait_for_gpu() -> None:
    if GPU_COUNT:
        torch.cuda.synchronize()


def start_profile() -> profile:
    return profile(activities=[ProfilerActivity.CUDA if GPU_COUNT else ProfilerActivity.CPU])


def sum_kernel_seconds(profiler: profile) -> float:
    return sum(event.self_device_time_total for event in profiler.key_averages()) / 1e6


def measure(work: Callable[[], object], repeats: int) -> tuple[float, float, profile]:
    """Return the median seconds, and the fraction of them that the kernels of one more call take."""
    for _ in range(3 * bool(GPU_COUNT)):  # so that the graphs are captured
        work()
    duration = median_seconds(work, repeats if GPU_COUNT else 1)
    with start_profile() as profiler:
        seconds(work)
    return duration, sum_kernel_seconds(profiler) / duration, profiler


class EpochTimer(pl.Callback):
    """Times the epochs after the first two, which fill the caches, and profiles steps of the last one."""

    EPOCH_COUNT = 8 if GPU_COUNT else 4
    PROFILED_STEP_COUNT = 10 if GPU_COUNT else 1

    def __init__(self):
        self.durations = []

    def on_train_epoch_start(self, trainer, head):
        self.start_time = time.perf_counter()

    def on_train_batch_start(self, trainer, head, batch, batch_index):
        if trainer.current_epoch < self.EPOCH_COUNT - 1:
            return
        if batch_index == 0:
            self.profiler = start_profile()
            self.profiler.start()
        elif batch_index == self.PROFILED_STEP_COUNT:
            wait_for_gpu()
            self.profiler.stop()

    def on_train_epoch_end(self, trainer, head):
        wait_for_gpu()
        self.durations.append(time.perf_counter() - self.start_time)
        if len(self.durations) == self.EPOCH_COUNT:
            duration = statistics.median(self.durations[2:-1])
            step_seconds = sum_kernel_seconds(self.profiler) / self.PROFILED_STEP_COUNT
            busy_fraction = step_seconds * trainer.num_training_batches / duration
            head.log_dict({"rate": TRAINING_IMAGE_COUNT / duration, "busy": busy_fraction}, sync_dist=True)


def check_training(name: str, options: dict, directory: Path) -> Row:
    data = vrdzoo.JsonlDataModule(directory / "data", val_fraction=0, cache=options["cache"])
    head = get_head_class(name)(data.vocabulary, **options)
    split_statistics = data.splits["train"].statistics
    data.batch_size = choose_batch_size(head.settings, split_statistics, bool(GPU_COUNT), GPU_COUNT or 1)
    trainer = pl.Trainer(
        accelerator=DEVICE,
        devices=GPU_COUNT or 1,
        strategy="ddp_spawn" if GPU_COUNT > 1 else "auto",
        precision="bf16-mixed" if has_bf16(DEVICE) else 32,
        max_epochs=EpochTimer.EPOCH_COUNT,
        callbacks=[EpochTimer()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(head, data)
    rate, busy_fraction = (float(trainer.callback_metrics[key]) for key in ("rate", "busy"))
    work = f"{name}: training images/s, batches of {data.batch_size}"
    return Row(work, rate, MIN_TRAINING_RATE, not GPU_COUNT or rate >= MIN_TRAINING_RATE, busy_fraction)


@torch.no_grad()
def check_logits(head: vrdzoo.RelationModule) -> Iterator[Row]:
    """Compare the last of five calls, which replays graphs, with the CPU's logits. It moves `head`."""
    queries = [PairQuery(build_example(*random_scene(8, seed=seed)), list_all_pairs(8)) for seed in range(2)]
    predictor = head.build_predictor()
    expected = head(predictor.build_batch(queries))
    head.to(DEVICE)
    for precision, max_error in MAX_LOGIT_ERRORS.items():
        with predictor.autocast() if precision == "auto" else disable_tf32():
            logits = [head(predictor.build_batch(queries)) for _ in range(5 if GPU_COUNT else 1)][-1]
        error = float((logits.cpu() - expected).abs().max())
        yield Row(f"{head.name}: logit error, {precision}", error, max_error, error <= max_error)


def check_given_boxes(head: vrdzoo.RelationModule) -> Row:
    scenes = [random_scene(8, get_image_size(seed, 800), seed) for seed in range(GIVEN_BOXES_IMAGE_COUNT)]
    duration, busy_fraction, _ = measure(lambda: head.predict(*zip(*scenes, strict=True)), 3)
    milliseconds = 1000 * duration / len(scenes)
    target = MAX_GIVEN_BOXES_MS.get(head.name)
    is_met = not (GPU_COUNT and target) or milliseconds <= target
    return Row(f"{head.name}: ms an image of 8 given boxes", milliseconds, target, is_met, busy_fraction)


def check_detection(head: vrdzoo.RelationModule, directory: Path) -> Iterator[Row]:
    detector = write_detector(directory / "detector")
    for count in DIRECTORY_IMAGE_COUNTS:
        write_jpegs(directory / str(count), count)
    paths = sorted((directory / str(DIRECTORY_IMAGE_COUNTS[0])).iterdir())
    scenes = head.predict(paths[:20], detector=detector, threshold=0)
    scores = sorted((item.score for scene in scenes for item in scene.objects), reverse=True)
    options = {"detector": detector, "threshold": scores[: DETECTION_COUNT * len(scenes)][-1]}

    sample = paths[:20]
    duration, busy_fraction, _ = measure(lambda: [head.predict(path, **options) for path in sample], 3)
    milliseconds = 1000 * duration / len(sample)
    object_count = sum(len(scene.objects) for scene in head.predict(sample, **options)) / len(sample)
    work = f"ms from one JPEG to its graph, {object_count:.0f} detections"
    yield Row(
        work, milliseconds, MAX_LATENCY_MS, not GPU_COUNT or milliseconds <= MAX_LATENCY_MS, busy_fraction
    )

    torch.save(head.checkpoint(), checkpoint := directory / "head.ckpt")

    def predict_directory(count: int) -> None:
        output = mkdtemp(dir=directory)
        predict(checkpoint, directory / str(count), output, cache=mkdtemp(dir=directory), **options)

    small_count, large_count = DIRECTORY_IMAGE_COUNTS
    with start_profile() as profiler:  # this run also warms the libraries up
        predict_directory(small_count)
    small_duration, large_duration = (
        seconds(lambda x=x: predict_directory(x)) for x in DIRECTORY_IMAGE_COUNTS
    )
    rate = (large_count - small_count) / (large_duration - small_duration)
    busy_fraction = sum_kernel_seconds(profiler) / small_count * rate
    print(f"The profile of `predict` on {small_count} JPEGs:")
    sort_key = "self_device_time_total" if GPU_COUNT else "self_cpu_time_total"
    events = sorted(profiler.key_averages(), key=lambda event: -getattr(event, sort_key))[:15]
    rows = [(event.key[:90], event.count, getattr(event, sort_key) / small_count) for event in events]
    print(tabulate(rows, ["Kernel", "Calls", "Microseconds an image"], "github", floatfmt=".0f"))
    is_met = not GPU_COUNT or rate >= MIN_DIRECTORY_RATE
    yield Row("`predict` on a directory: images/s", rate, MIN_DIRECTORY_RATE, is_met, busy_fraction)


def run_checks(directory: Path, selected_names: list[str]) -> Iterator[Row]:
    write_training_data(directory / "data", TRAINING_IMAGE_COUNT)
    for name, options in write_head_models(directory).items():
        if selected_names and name not in selected_names:
            continue
        head = get_head_class(name)(vrdzoo.Vocabulary(LABELS, PREDICATES), cache_gb=0, **options).eval()
        yield from check_logits(head)
        yield check_given_boxes(head)
        if name in MAX_GIVEN_BOXES_MS:
            yield check_training(name, options, directory)
        if name == "onepass":
            yield from check_detection(head, directory)


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    pl.seed_everything(0, verbose=False)
    results = []
    with TemporaryDirectory() as temporary_directory:
        for result in run_checks(Path(temporary_directory), sys.argv[1:]):
            print(f"{result.work}: {result.value:.4g}", flush=True)
            results.append(result)
    print(
        f"\n{GPU_COUNT} x {torch.cuda.get_device_name()}" if GPU_COUNT else "\nNo GPU: this ran on the CPU."
    )
    table = [
        (*row[:3], "" if row.is_met else "MISSED", f"{row.busy_fraction:.0%}" if row.busy_fraction else "")
        for row in results
    ]
    print(tabulate(table, ["Work", "Measured", "Target", "", "GPU busy"], "github", floatfmt=".4g"))
    sys.exit(not all(row.is_met for row in results))
