"""`train` chooses a batch size, scales the learning rate, and records both."""

from collections import Counter
from pathlib import Path

import pytest
import yaml
from support import build_scene, has_same_weights, read_record, write_lines

from vrdzoo import LPGAModule, OnePassModule, RVLBertModule, VTransEModule
from vrdzoo.data.packed import SplitStatistics
from vrdzoo.training import batch_size
from vrdzoo.training.batch_size import choose_batch_size
from vrdzoo.workflows.trainer import count_batches_per_step

TRAIN = ("train", "data=jsonl", "data.root=data", "data.val_fraction=0", "pixels=false", "model.epochs=1")


@pytest.mark.parametrize(
    ("settings", "image_count", "relations_per_image", "on_gpu", "process_count", "expected"),
    [
        (OnePassModule.Settings(), 300, 8, True, 1, 8),
        (OnePassModule.Settings(), 1600, 8, False, 1, 64),
        (OnePassModule.Settings(), 1600, 8, False, 4, 16),
        (OnePassModule.Settings(), 100_000, 50, True, 1, 16),
        (OnePassModule.Settings(finetune_backbone=True), 100_000, 8, True, 1, 8),
        (OnePassModule.Settings(optimizer="sgd"), 100_000, 8, True, 1, 8),
        (LPGAModule.Settings(), 1600, 8, True, 1, 32),
        (RVLBertModule.Settings(), 1600, 8, True, 1, 32),
        (RVLBertModule.Settings(), 1600, 8, False, 1, 8),
        (LPGAModule.Settings(backbone_pass="crop"), 100_000, 8, True, 1, 8),
        (VTransEModule.Settings(), 100_000, 8, True, 1, 8),
    ],
)
def test_the_batch_size_follows_the_data_the_device_and_the_head(
    settings, image_count, relations_per_image, on_gpu, process_count, expected
):
    predicates = Counter(on=image_count * relations_per_image)
    statistics = SplitStatistics(predicates=predicates, annotated_image_count=image_count)
    assert choose_batch_size(settings, statistics, on_gpu, process_count) == expected


def test_every_process_and_accumulated_batch_counts():
    assert count_batches_per_step({}) == 1
    assert count_batches_per_step({"devices": [0, 3], "num_nodes": 3, "accumulate_grad_batches": 5}) == 30


@pytest.fixture
def large_data(vrdzoo):
    scenes = [build_scene(index, [(0, "on" if index % 3 else "near", 1)]) for index in range(800)]
    write_lines("data/train.jsonl", scenes)
    write_lines("data/test.jsonl", [build_scene("test")])


def read_config(directory):
    return yaml.safe_load(Path(directory, "config.yaml").read_text())


@pytest.mark.cpu_only
def test_the_recorded_settings_repeat_the_run_and_hold_on_another_device(vrdzoo, large_data, monkeypatch):
    assert "data.batch_size=32 and model.lr=0.003" in vrdzoo(*TRAIN, "model=onepass", "output=chosen")
    config = read_config("chosen")
    assert (config["data"]["batch_size"], config["model"]["lr"]) == (32, 0.003)
    assert (config["model"]["max_steps"], config["model"]["warmup_steps"]) == (3000, 125)
    assert read_record("chosen")["schedule"]["steps"] == 25
    vrdzoo(*TRAIN, "model=onepass", "data.batch_size=32", "model.lr=0.003", "output=explicit")
    assert has_same_weights("chosen/best.ckpt", "explicit/best.ckpt")

    monkeypatch.setattr(batch_size, "MAX_BATCH_SIZE", 16)
    vrdzoo(*TRAIN, "model=onepass", "model.epochs=2", "output=chosen")
    assert read_record("chosen")["schedule"]["steps"] == 50


def test_frequency_takes_one_step_and_counts_every_image(vrdzoo, large_data):
    vrdzoo(*TRAIN, "model=frequency", "output=short")
    vrdzoo(*TRAIN, "model=frequency", "trainer.limit_train_batches=1.0", "output=full")
    assert [read_record(name)["schedule"]["steps"] for name in ("short", "full")] == [1, 100]
    assert Path("short/metrics.json").read_text() == Path("full/metrics.json").read_text()
