"""fp32 and bf16 on any host. A CPU without native bf16 emulates it, with the same rounding."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    BASELINES,
    HEADS,
    QUICK,
    build_tiny_detr,
    get_shapes_lines,
    read_lines,
    read_record,
    read_results,
    write_lines,
)
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from vrdzoo import InputError, ShapesDataModule, Vocabulary, load
from vrdzoo.backbones.cache import FeatureCache
from vrdzoo.inference.detectors.factory import build_detection_source
from vrdzoo.structures.example import build_example

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no bf16 on this CPU")


@pytest.fixture
def in_bf16(monkeypatch):
    """Claims native bf16. Tells which kinds of layer have given bf16 since it was last asked."""
    kinds = set()

    def record_layer(layer, _, output):
        if isinstance(layer, nn.Conv2d | nn.Linear) and output.dtype == torch.bfloat16:
            kinds.add(nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.Linear)

    def pop_layer_kinds():
        results = set(kinds)
        kinds.clear()
        return results

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    with register_module_forward_hook(record_layer):
        yield pop_layer_kinds


def count_cached_images():
    """For each precision."""
    return {
        source.split()[-1]: count
        for source, count, _ in FeatureCache("own").list_sources()
        if "dino" in source
    }


@pytest.mark.parametrize("precision", ["32", "bf16"])
@pytest.mark.parametrize("name", [*HEADS, "ready", *BASELINES])
def test_every_head_trains_evaluates_and_predicts_in_each_precision(vrdzoo, name, precision):
    recorded = {"32": "32-true", "bf16": "bf16-mixed"}[precision]
    options = ("data.images=3", f"trainer.precision={precision}", "protocols=[predicate,predcls]")
    vrdzoo("train", f"model={name}", *options, *QUICK, "output=trained")
    vrdzoo("evaluate", "checkpoint=trained/best.ckpt", *options, "output=evaluated")
    assert read_results("evaluated")[0]["total"] == read_results("trained")[0]["total"] == 4

    write_lines("in.jsonl", get_shapes_lines("test")[:1])
    inputs = ("checkpoint=trained/best.ckpt", "input=in.jsonl", "k=3", "balance=0.5", "pictures=[pair]")
    vrdzoo("predict", *inputs, f"precision={precision}", "output=predicted")
    assert {read_record(run)["precision"] for run in ("trained", "evaluated", "predicted")} == {recorded}
    assert len(list(Path("predicted/pictures").iterdir())) == 1
    (line,) = read_lines("predicted/predictions.jsonl")
    command_scores = [row["score"] for row in line["relations"]]

    example = ShapesDataModule(images=24).examples("test")[0]
    boxes, labels = zip(*((item.box, item.label) for item in example.scene.objects), strict=True)
    python_scores = {}
    for requested in {"32", precision}:
        head = load("trained/best.ckpt", precision=requested)
        head.balance = 0.5
        scene = head.predict(example.photo.source, boxes, labels, k=3)
        python_scores[requested] = [row.score for row in scene.relations]
    assert len(command_scores) == 18
    assert command_scores == pytest.approx(python_scores["32"], abs=0.03)
    assert python_scores[precision] == pytest.approx(python_scores["32"], abs=0.03)
    if precision == "bf16" and name in HEADS:
        assert python_scores["bf16"] != python_scores["32"]  # the backbone ran in bf16
        assert torch.tensor(command_scores).bfloat16().tolist() != command_scores  # scores stay in fp32


def test_an_unknown_precision_is_rejected(checkpoints):
    with pytest.raises(InputError, match="auto, 32 or bf16; got 16"):
        load(checkpoints("frequency"), precision=16)


def test_auto_is_bf16_with_its_own_cache_entries_and_32_is_not(vrdzoo, in_bf16):
    arguments = ("train", "model=onepass", "data.images=6", "cache=own", "trainer.accelerator=cpu", *QUICK)
    vrdzoo(*arguments, "trainer.precision=32", "output=full")
    assert read_record("full")["precision"] == "32-true" and not in_bf16()
    assert count_cached_images() == {"torch.float32": 8}
    vrdzoo(*arguments, "trainer.precision=null", "output=half")
    assert read_record("half")["precision"] == "bf16-mixed" and in_bf16() == {nn.Conv2d, nn.Linear}
    assert count_cached_images() == {"torch.float32": 8, "torch.bfloat16": 8}

    write_lines("in.jsonl", get_shapes_lines("test")[:1])
    results = []
    for precision, recorded in (("auto", "bf16-mixed"), ("32", "32-true")):
        given = (
            "checkpoint=half/best.ckpt",
            "input=in.jsonl",
            "device=cpu",
            "k=3",
            "cache_gb=0",
            f"precision={precision}",
        )
        vrdzoo("predict", *given, f"output={precision}")
        assert read_record(precision)["precision"] == recorded and bool(in_bf16()) == (precision == "auto")
        results.append([row["score"] for row in read_lines(f"{precision}/predictions.jsonl")[0]["relations"]])
    assert results[0] == pytest.approx(results[1], abs=0.02)


def test_a_head_without_a_pretrained_network_stays_in_fp32(vrdzoo, in_bf16):
    arguments = ("model=boxes", "data.images=6", "trainer.accelerator=cpu", "trainer.precision=auto")
    vrdzoo("train", *arguments, *QUICK, "output=out")
    assert read_record("out")["precision"] == "32-true" and not in_bf16()


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_detector_runs_in_bf16_but_does_not_round_its_boxes(tmp_path, in_bf16, library):
    import transformers

    model = build_tiny_detr(library)
    # Halfway between two numbers of bf16, which lie 16 pixels apart in this image.
    box = torch.tensor([0.5 + 2**-9, 0.5 + 2**-9, 0.25, 0.25])
    model.bbox_predictor.layers[-1].weight.data.zero_()
    model.bbox_predictor.layers[-1].bias.data = box.logit()
    model.save_pretrained(tmp_path)
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 64}).save_pretrained(tmp_path)
    example = build_example(np.zeros((64, 64, 3), np.uint8), [], [])
    example.scene.width = example.scene.height = 4096
    for precision, layers in (
        ("auto", {nn.Conv2d, nn.Linear}),
        ("bf16", {nn.Conv2d, nn.Linear}),
        (32, set()),
    ):
        with torch.autocast("cpu", torch.bfloat16):  # the head's
            (results,) = build_detection_source(
                str(tmp_path), 0.0, None, Vocabulary((), ()), None, precision
            )([example], torch.device("cpu"))
        assert in_bf16() == layers
        assert results[0].box == (1544, 1544, 2568, 2568)
