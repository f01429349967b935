"""The authors' checkpoint format, against the logits of the authors' code."""

import json
import os
import runpy

import pytest
import support
import torch
from support import read_lines

from vrdzoo import load
from vrdzoo.data.scene_file import read_scenes
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import LazyImage
from vrdzoo.workflows.import_weights import import_weights

RVL_BERT_ONLY = ("vlbert.obj_feat", "vlbert.lan_img", "simple_spatial", "spa_", "final_mlp.2")


@pytest.fixture(scope="module")
def oracle(shared):
    return shared / "oracles/rvl-bert"


@pytest.fixture(scope="module")
def released(oracle):
    return runpy.run_path(str(oracle / "make_checkpoint.py"))["state_dict"](0)


@pytest.fixture
def source(tmp_path):
    """A path for a large file, whose folder is emptied after the test."""
    yield tmp_path / "source.model"
    for path in [*tmp_path.rglob("*.model"), *tmp_path.rglob("*.ckpt")]:
        path.unlink()


@pytest.mark.network
def test_the_authors_logits_and_softmax(vrdzoo, oracle, released, source):
    torch.save({"state_dict": released}, source)
    vrdzoo("import", f"source={source}", "output=imported")
    vrdzoo(
        "predict",
        "checkpoint=imported/model.ckpt",
        f"input={oracle}/scene.jsonl",
        "top=null",
        "k=70",
        "precision=32",
        "output=out",
    )

    expected = json.loads((oracle / "expected.json").read_text())
    pairs, logits = [tuple(pair) for pair in expected["pairs"]], torch.tensor(expected["logits"])
    head, (scene,) = load("imported/model.ckpt"), read_scenes(oracle / "scene.jsonl")
    with torch.no_grad():
        head.to("cuda" if torch.cuda.is_available() else "cpu")
        actual_logits = support.compute_logits(
            head, (Example(scene, LazyImage(oracle / scene.image)), pairs)
        ).cpu()
    assert (actual_logits - logits).abs().max() < 1e-3
    assert round(sum(p.numel() for p in head.parameters() if p.requires_grad) / 1e6, 1) == 6.4

    rows = read_lines("out/predictions.jsonl")[0]["relations"]
    assert len(rows) == 70 * len(pairs)
    for row in rows:
        cell = pairs.index((row["subject"], row["object"])), expected["columns"].index(row["predicate"])
        assert row["score"] == pytest.approx(logits.softmax(1)[cell].item(), rel=2e-3)


@pytest.mark.network
@pytest.mark.slow
def test_vl_berts_file_initialises_the_released_setting(vrdzoo, released, source):
    state = {
        "module." + key.replace("final_mlp.0.", "vlbert.mlm_head.predictions.transform."): value.half()
        for key, value in released.items()
        if not key.startswith(RVL_BERT_ONLY)
    }
    torch.save(
        {"state_dict": state | {"module.vlbert.mvrc_head.region_cls_pred.bias": torch.zeros(1601)}}, source
    )
    path = import_weights(source, "imported")
    vrdzoo.tiny = None
    small = ("data=shapes", "data.images=3", "model.short_side=64", "debug=one_batch", "protocols=[top1]")
    vrdzoo("train", "experiment=rvl_bert_released", f"init={path}", *small, "output=out")
    head = load("out/best.ckpt")
    released_weight = released["vlbert.encoder.layer.7.output.dense.weight"]
    assert torch.equal(
        head.network.bert.net.encoder.layer[7].output.dense.weight, released_weight.half().float()
    )


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"vlbert.lan_img_conv4.weight": torch.zeros(1)}, "SpatialSense checkpoint. It depends on a bug"),
        ({"fc.weight": torch.zeros(1)}, "unexpected: fc.weight"),
        ({"fc.weight": torch.zeros(1)}, "missing: vlbert.word_embeddings.weight"),
        (
            {"vlbert.end_embedding.weight": torch.zeros(1, 5)},
            "wrong shape: vlbert.end_embedding.weight [1, 5]",
        ),
        ({"spa_fusion_linear.weight": torch.zeros(2, 2)}, "alpha="),
    ],
)
def test_a_file_that_does_not_fit_is_rejected(vrdzoo, tiny, source, state, reason):
    torch.save({"state_dict": state}, source)
    assert reason in vrdzoo.get_error(
        "import", f"source={source}", f"bert={tiny.directory}/bert", "output=out"
    )
    assert not source.with_name("out").exists()


def test_pickled_code_is_not_run(vrdzoo, source, tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "monitor": MakesDirectory()}, source)
    for arguments in (("import", f"source={source}"), ("evaluate", f"checkpoint={source}")):
        assert "pickled objects" in vrdzoo.get_error(*arguments)
    assert not (tmp_path / "ran").exists()
