"""Scene graph classification: given the boxes alone, a head names the objects and relates them."""

import random
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from support import (
    HEADS,
    QUICK,
    build_training_batch,
    find_metric,
    get_shapes_lines,
    read_lines,
    read_record,
    read_results,
    read_weights,
    write_lines,
)
from torch import nn

import vrdzoo as api
from vrdzoo.workflows.evaluate import evaluate
from vrdzoo.workflows.train import train

SHAPES = {"name": "shapes", "images": 24}
ACCURACY = {"protocol": "sgcls", "metric": "object_accuracy", "top": None, "k": None}


@pytest.fixture(scope="module")
def naming(tiny, tmp_path_factory):
    """Runs that were asked for sgcls, each on first use."""
    directory = tmp_path_factory.mktemp("naming")

    def train_head(name, **settings):
        model = {"name": name, "epochs": 1, **tiny.settings(name), **settings}
        output = directory / "-".join([name, *settings])
        train(model, SHAPES, output, words=tiny.words, protocols=["sgcls", "predcls"])
        return output

    return train_head


def predict_sgcls(checkpoint, lines, directory):
    write_lines(directory / "test.jsonl", lines)
    data = {"name": "jsonl", "root": directory}
    evaluate(checkpoint, data, directory / "out", protocols=["sgcls"], save_predictions=True)
    return read_lines(directory / "out/predictions.jsonl")


@pytest.mark.parametrize(
    ("name", "settings"), [*((x, {}) for x in HEADS), ("lpga", {"backbone_pass": "crop"})]
)
def test_no_true_label_reaches_the_model(naming, tmp_path, name, settings):
    checkpoint, lines, rng = (
        naming(name, **settings) / "best.ckpt",
        get_shapes_lines("test"),
        random.Random(0),
    )
    honest = predict_sgcls(checkpoint, lines, tmp_path / "honest")
    for item in (item for line in lines for item in line["objects"]):
        item |= {"label": rng.choice(["circle", "square", "diamond", "cat"]), "score": rng.random()}
    assert predict_sgcls(checkpoint, lines, tmp_path / "scrambled") == honest


def test_the_metrics_follow_scene_graph_benchmarks_rules(naming, tmp_path):
    """Triplets rank by the product of three probabilities, and need all three labels right."""
    run, truths = naming("onepass"), get_shapes_lines("test")
    head, recalls, right = api.load(run / "best.ckpt"), [], []
    for truth in truths:
        boxes = [item["box"] for item in truth["objects"]]
        named = head.predict(truth["image"], boxes)
        labels, scores = zip(*((item.label, item.score) for item in named.objects), strict=True)
        labeled = head.predict(truth["image"], boxes, labels).relations
        products = sorted((x.score * scores[x.subject] * scores[x.object] for x in labeled), reverse=True)
        assert [row.score for row in named.relations] == pytest.approx(products, abs=1e-6)
        assert all(1 / 3 <= score < 1 for score in scores)
        is_correct = [label == item["label"] for label, item in zip(labels, truth["objects"], strict=True)]
        predicted_triplets = {
            (x.subject, x.predicate, x.object)
            for x in labeled
            if is_correct[x.subject] and is_correct[x.object]
        }
        recalls.append(np.mean([tuple(row.values()) in predicted_triplets for row in truth["relations"]]))
        right += is_correct
    assert 0 < sum(right) < len(right) and any(recalls)
    assert find_metric(run, protocol="sgcls")["value"] == pytest.approx(100 * np.mean(recalls))
    assert (find_metric(run, **ACCURACY)["hits"], find_metric(run, **ACCURACY)["total"]) == (
        sum(right),
        len(right),
    )


def test_score_finds_the_same_accuracy_and_needs_every_box_for_it(vrdzoo, naming, tmp_path):
    lines = predict_sgcls(naming("onepass") / "best.ckpt", get_shapes_lines("test"), tmp_path)
    cut = lines[0] | {"objects": lines[0]["objects"][:2], "relations": []}
    for name, scenes in (("whole", lines), ("cut", [cut, *lines[1:]])):
        labeled = f"predictions={write_lines(f'{name}.jsonl', scenes)}"
        vrdzoo("score", labeled, "data=jsonl", "data.root=.", "protocols=[sgcls]", f"output={name}")
    assert find_metric("whole", **ACCURACY) == find_metric("out", **ACCURACY)
    assert "lacks some" in read_record("cut")["left_out"]["sgcls/object_accuracy"]


@pytest.mark.parametrize("name", ["rvl_bert", "lpga", "onepass"])
def test_object_classification_changes_nothing_else_and_costs_other_runs_nothing(naming, checkpoints, name):
    with_naming, without = read_weights(naming(name) / "best.ckpt"), read_weights(checkpoints(name))
    assert with_naming.keys() - without.keys() == {
        "model.object_classifier.weight",
        "model.object_classifier.bias",
    }
    assert all(torch.allclose(with_naming[key], value, atol=1e-6) for key, value in without.items())


class Plugin(api.RelationModule):
    def __init__(self, vocabulary, **options):
        super().__init__(vocabulary, **options)
        self.layer = nn.Linear(8, self.classes)

    def pair_logits(self, batch, encoded):
        return self.layer(batch.unit_boxes[batch.pairs].flatten(1))


@pytest.mark.parametrize("backbone", ["vgg", "siglip"])
def test_a_plugin_learns_to_classify_objects_with_no_code_of_its_own(tiny, backbone):
    data = api.ShapesDataModule(images=6, val_fraction=0)
    head = Plugin(
        data.vocabulary, name_objects=True, naming_backbone=str(tiny.directory / backbone), naming_lr=1
    )
    evaluation = api.Evaluation(["sgcls"], split="train")
    trainer = pl.Trainer(
        max_epochs=40,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[evaluation],
    )
    trainer.fit(head, data)
    data.test_split = "train"
    assert trainer.test(head, data, verbose=False)[0]["train/sgcls/object_accuracy"] > 80


def test_predict_takes_boxes_without_labels(vrdzoo, naming, checkpoints):
    line = get_shapes_lines("test")[0]
    boxes = [{"box": item["box"]} for item in line["objects"]]
    write_lines("in.jsonl", [{"image": line["image"], "objects": [boxes[0] | {"label": "Cat"}, *boxes[1:]]}])
    vrdzoo("predict", f"checkpoint={naming('motifs')}/best.ckpt", "input=in.jsonl", "output=out")
    labeled, *named = (scene := read_lines("out/predictions.jsonl")[0])["objects"]
    assert (
        labeled == boxes[0] | {"label": "cat", "box": list(labeled["box"])} and len(scene["relations"]) == 6
    )
    assert all(x["label"] in ("circle", "square", "diamond") and 0 < x["score"] < 1 for x in named)
    refusal = vrdzoo.get_error("predict", f"checkpoint={checkpoints('lpga')}", "input=in.jsonl", "output=no")
    assert "object 1 has no label" in refusal and "name_objects=true" in refusal


def test_sgcls_without_a_classifier_is_rejected_but_a_benchmarks_baseline_stays(vrdzoo, checkpoints):
    overrides = ("data.images=24", "protocols=[predcls,sgcls]")
    assert "detector=FILE" in vrdzoo.get_error("train", "pixels=false", *overrides)
    assert "name_objects=true" in vrdzoo.get_error(
        "evaluate", f"checkpoint={checkpoints('lpga')}", *overrides
    )
    vrdzoo("benchmark", "models=[vtranse]", *overrides, *QUICK, "monitor=object_accuracy", "output=out")
    assert {row["protocol"] for row in read_results("out/model=frequency,seed=0")} == {"predcls"}
    assert read_record("out/model=vtranse,seed=0")["monitor"] == "sgcls/object_accuracy"
    assert "object accuracy" in Path("out/report.md").read_text()


@pytest.mark.parametrize("name", HEADS)
def test_object_classification_under_bf16_keeps_its_layers_in_fp32(tiny, name):
    data = api.ShapesDataModule(images=24)
    head = tiny.head(name, data.vocabulary, name_objects=True)
    batch, _ = build_training_batch(head, [data.examples("train")[0]])  # with features in fp32
    for parameter in head.parameters():  # the last layers start at zero
        parameter.data.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    exact = head.eval().object_logits(batch)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.allclose(head.object_logits(batch), exact, atol=1e-5)
