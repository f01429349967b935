"""A GPU gives what the CPU does. The quick tests run on the CPU too, so that their bodies stay right."""

import numpy as np
import pytest
import torch
from support import HEADS, QUICK, compute_logits, compute_scores, read_record, read_results

from vrdzoo import ShapesDataModule, load
from vrdzoo.structures.example import list_all_pairs
from vrdzoo.structures.precision import has_bf16

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
# Features are rounded to fp16, and a near tie may round the other way.
FP32_LOGITS = 0.02
BF16_SCORES = 0.05
FLIPPED_RELATIONS = 1  # of the 32 in the test split: a near tie may fall the other way


def get_device_name(device):
    return torch.cuda.get_device_name() if device == "cuda" else device


@each_device
@pytest.mark.parametrize("name", [*HEADS, "frequency"])
@torch.no_grad()
def test_logits_are_those_of_the_cpu(checkpoints, name, device):
    """Without the cache, or the device would be served the CPU's features."""
    head, examples = load(checkpoints(name), cache_gb=0), ShapesDataModule(images=24).examples("test")
    queries = [(examples[row], list_all_pairs(3)) for row in range(2)]
    expected = torch.cat([compute_logits(head, one) for one in queries])
    actual = compute_logits(head.to(device), *queries)
    assert (actual.device.type, actual.dtype) == (device, torch.float32)
    assert torch.allclose(actual.cpu(), expected, atol=FP32_LOGITS)
    assert torch.equal(torch.cat([compute_logits(head.cpu(), one) for one in queries]), expected)


@each_device
@pytest.mark.parametrize("name", HEADS)
def test_bf16_scores_are_close_to_fp32(checkpoints, name, device):
    head, example = load(checkpoints(name), cache_gb=0), ShapesDataModule(images=24).examples("test")[0]
    exact = compute_scores(head, example, list_all_pairs(3))
    with torch.autocast(device, torch.bfloat16):
        half = compute_scores(head.to(device), example, list_all_pairs(3))
    assert half == pytest.approx(exact, abs=BF16_SCORES) and not np.array_equal(half, exact)


@pytest.mark.parametrize(
    ("name", "device"),
    [pytest.param(name, "cuda", marks=needs_cuda) for name in (*HEADS, "frequency")],
)
def test_counts_are_those_of_the_cpu(vrdzoo, checkpoints, name, device):
    arguments = (f"checkpoint={checkpoints(name)}", "data.images=24", "trainer.precision=32", "cache_gb=0")
    for output, accelerator in (("expected", "cpu"), ("found", device)):
        vrdzoo("evaluate", *arguments, f"trainer.accelerator={accelerator}", f"output={output}")
    assert read_record("found")["device"] == get_device_name(device)
    counted = [
        pair
        for pair in zip(read_results("found"), read_results("expected"), strict=True)
        if "hits" in pair[1]
    ]
    assert counted
    for actual, expected in counted:
        assert actual["total"] == expected["total"]
        assert abs(actual["hits"] - expected["hits"]) <= FLIPPED_RELATIONS


@pytest.mark.parametrize(
    ("device", "compiled"),
    [("cpu", False), *(pytest.param("cuda", compiled, marks=needs_cuda) for compiled in (False, True))],
)
@pytest.mark.parametrize("name", HEADS)
def test_the_loss_falls_under_bf16(vrdzoo, name, device, compiled):
    epochs = 4 if device == "cpu" else 30  # a CPU may only emulate bf16
    vrdzoo(
        *("train", f"model={name}", f"model.compile={compiled}", "model.negatives=0", "model.lr=0.003"),
        *(
            "data.images=3",
            "data.val_fraction=0",
            f"model.epochs={epochs}",
            "model.warmup_steps=0",
            "output=out",
        ),
        *(f"trainer.accelerator={device}", "trainer.precision=bf16-mixed"),
    )
    run = read_record("out")
    assert (run["device"], run["precision"]) == (get_device_name(device), "bf16-mixed")
    assert run["history"][-1]["loss"] < 0.99 * run["history"][0]["loss"]


@needs_cuda
@pytest.mark.parametrize("name", [*HEADS, "frequency"])
def test_the_gpu_and_its_bf16_are_the_default(vrdzoo, restore_cuda_bf16, name):
    vrdzoo("train", f"model={name}", "data.images=24", "trainer.precision=null", *QUICK, "output=out")
    assert read_record("out")["device"] == torch.cuda.get_device_name()
    assert read_record("out")["precision"] == ("bf16-mixed" if has_bf16("cuda") else "32-true")
    assert load("out/best.ckpt").device.type == "cpu"
