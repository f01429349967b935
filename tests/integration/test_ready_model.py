"""The ready model, and asking any head about chosen predicates. No test here needs the real SigLIP."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import (
    build_scene,
    find_metric,
    get_shapes_lines,
    read_lines,
    read_record,
    read_results,
    write_lines,
)

from vrdzoo import InputError, ShapesDataModule, load
from vrdzoo.models.registry import resolve_checkpoint
from vrdzoo.structures.predicates import VRD

RIDER = ([[100, 20, 200, 260], [60, 140, 260, 330], [125, 15, 175, 60]], ["person", "bicycle", "helmet"])


def collect_scores(scores):
    return {(row.subject, row.predicate, row.object): row.score for row in scores.relations}


@pytest.fixture(scope="module")
def photo():
    example = ShapesDataModule(images=24).examples("test")[0]
    return example.photo.source, *zip(*((x.box, x.label) for x in example.scene.objects), strict=True)


@pytest.fixture
def tiny_ready(checkpoints, monkeypatch):
    for verb in ("predict", "evaluate"):
        monkeypatch.setattr(
            f"vrdzoo.workflows.{verb}.resolve_checkpoint", lambda x: x or checkpoints("ready")
        )


@pytest.mark.network
def test_the_packaged_weights_predict_a_rider():
    assert Path(resolve_checkpoint(None)).stat().st_size <= 5e6
    head = load(pixels=False)
    assert head.vocabulary.predicates == VRD and head.prompt_vectors.shape == (70, 768)
    scores = collect_scores(
        head.predict(None, *RIDER, predicates=["riding", "wearing", "eating", "swim under"])
    )
    assert {(0, "riding", 1), (0, "wearing", 2)} <= scores.keys()


@pytest.mark.network
def test_the_packaged_weights_on_vrd_800(vrdzoo, shared):
    vrdzoo("evaluate", "data=vrd", f"data.root={shared}/data/vrd-800", "pixels=false", "output=out")
    assert find_metric("out")["value"] > 59 and "images_trained_on" not in read_record("out")


@pytest.mark.parametrize("name", ["ready", "onepass", "frequency"])
@pytest.mark.parametrize("balance", [0, 0.5])
def test_a_score_does_not_depend_on_which_others_are_requested(checkpoints, photo, name, balance):
    head = load(checkpoints(name), precision=32)
    head.balance, new = balance, ["next to", "hold"] * (name == "ready")
    baseline = collect_scores(head.predict(*photo, top=None, k=9))
    many = collect_scores(
        head.predict(*photo, top=None, k=9, predicates=[*new, "Darker  than", "brighter than"])
    )
    for predicate in ("darker than", *new):
        alone = collect_scores(head.predict(*photo, top=None, predicates=[predicate]))
        assert len(alone) == 6 and alone == pytest.approx({key: many[key] for key in alone}, abs=1e-5)
    assert {key: many[key] for key in baseline if key in many} == pytest.approx(
        {key: baseline[key] for key in baseline if key in many}, abs=1e-5
    )
    assert collect_scores(head.predict(*photo, top=None, k=9)) == baseline  # asking changed nothing


def test_a_new_predicate_depends_on_the_pixels(checkpoints, photo):
    head, blank = load(checkpoints("ready")), np.zeros_like(Image.open(photo[0]))
    seen, unseen = (
        collect_scores(head.predict(x, *photo[1:], predicates=["hold"])) for x in (photo[0], blank)
    )
    assert seen != pytest.approx(unseen, rel=0.01)


def test_other_heads_reject_new_predicates_by_name(vrdzoo, checkpoints):
    write_lines("in.jsonl", [build_scene("a")])
    inputs = (f"checkpoint={checkpoints('frequency')}", "input=in.jsonl", "output=out")
    assert "'ride'" in vrdzoo.get_error("predict", *inputs, 'predicates=["darker than",ride]')
    for wrong in ("predicates=[]", "predicates=[1]", "min_score=30"):
        assert wrong.split("=")[0] in vrdzoo.get_error("predict", *inputs, wrong)
    assert not Path("out").exists()


def test_predict_without_a_checkpoint_and_with_a_lowest_score(vrdzoo, tiny_ready):
    write_lines("test.jsonl", get_shapes_lines("test"))
    command = ("predict", "input=test.jsonl", 'predicates=[hold,"darker than"]', "k=2")
    vrdzoo(*command, "output=all")
    every = read_lines("all/predictions.jsonl")
    lowest = float(np.median([row["score"] for x in every for row in x["relations"]]))
    vrdzoo(*command, f"min_score={lowest:.12f}", "output=cut")
    assert {row["predicate"] for x in every for row in x["relations"]} == {"hold", "darker than"}
    for uncut, cut in zip(every, read_lines("cut/predictions.jsonl"), strict=True):
        assert cut["relations"] == [row for row in uncut["relations"] if row["score"] >= lowest]
    scoring = (
        "score",
        "predictions=cut/predictions.jsonl",
        "data=jsonl",
        "data.root=.",
        "protocols=[predcls]",
    )
    assert "cut at top" in vrdzoo.get_error(*scoring, "k=2")


def test_evaluate_runs_the_ready_model_on_the_datas_predicates(vrdzoo, tiny_ready):
    lines = get_shapes_lines("test")
    for line in lines:
        line["relations"] = [row | {"predicate": row["predicate"].split()[0]} for row in line["relations"]]
    write_lines("test.jsonl", lines)
    vrdzoo("evaluate", "data=jsonl", "data.root=.", "output=out")
    assert "unknown_predicates" not in read_record("out") and find_metric("out", k=3)["value"] == 100
    assert "mean_ap" in {row["metric"] for row in read_results("out")}


def test_a_list_of_images_gives_each_ones_scene(checkpoints):
    head, examples = (
        load(checkpoints("ready"), precision=32),
        list(ShapesDataModule(images=24).examples("test")),
    )
    inputs = [
        (x.photo.source, *zip(*((o.box, o.label) for o in x.scene.objects), strict=True)) for x in examples
    ]
    for scores, baseline in zip(head.predict(*zip(*inputs, strict=True)), inputs, strict=True):
        assert collect_scores(scores) == pytest.approx(collect_scores(head.predict(*baseline)), abs=1e-5)
    with pytest.raises(InputError, match="for each of the 2 images"):
        head.predict([inputs[0][0]] * 2, *inputs[0][1:])
    with pytest.raises(InputError, match="Give each box a label"):
        head.predict(*inputs[0][:2])
    with pytest.raises(InputError, match="both boxes and labels"):
        head.predict(inputs[0][0], labels=inputs[0][2])
