"""`subjects=`, `objects=` and `matches.csv`; and other libraries' detections in `head.predict`."""

import csv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from layouts import write_image
from PIL import Image
from support import build_scene, read_lines, write_lines

from vrdzoo import InputError, load
from vrdzoo.structures.batch import Batch

BOXES = [[0, 5, 15, 30], [20, 5, 35, 31], [40, 9, 70, 40]]
LABELS = ["circle", "square", "circle"]


def list_scores(scene):
    return {(row.subject, row.predicate, row.object): row.score for row in scene.relations}


def test_only_matching_pairs_are_scored_and_their_scores_do_not_change(checkpoints, monkeypatch):
    head = load(checkpoints("onepass", pixels=False))
    all_scores = list_scores(head.predict(None, BOXES, LABELS, k=3))
    scored_pairs = []
    from_queries = Batch.from_queries

    def record_pairs(queries):
        scored_pairs.extend(queries[0].pairs.tolist())
        return from_queries(queries)

    monkeypatch.setattr(Batch, "from_queries", record_pairs)
    scene = head.predict(None, BOXES, LABELS, k=3, subjects=["Circle"], objects=["square"])
    assert scored_pairs == [[0, 1], [2, 1]]
    expected = {triplet: score for triplet, score in all_scores.items() if triplet[2] == 1}
    assert list_scores(scene) == pytest.approx(expected, abs=1e-6)
    assert head.predict(None, BOXES, LABELS, subjects=["cat"]).relations == []


def test_a_true_false_head_classifies_only_the_matching_relations(vrdzoo):
    rows = [
        {"subject": 0, "predicate": "on", "object": 1, "holds": True},
        {"subject": 2, "predicate": "on", "object": 0, "holds": False},
    ]
    write_lines("data/train.jsonl", [build_scene("a") | {"relations": rows}])
    vrdzoo("train", "model=frequency", "data=jsonl", "data.root=data", "split=train", "output=run")
    for label, expected_subjects in (("hat", [2]), ("bike", [])):
        vrdzoo(
            "predict",
            "checkpoint=run/best.ckpt",
            "input=data/train.jsonl",
            f"subjects=[{label}]",
            f"output={label}",
        )
        assert [
            x["subject"] for x in read_lines(f"{label}/predictions.jsonl")[0]["relations"]
        ] == expected_subjects


def test_matches_rank_the_images_by_their_best_triplet(vrdzoo, checkpoints):
    write_image(Path("a.png"))
    scenes = [build_scene(name, [], LABELS, image="a.png") for name in ("weak", "=strong", "middle")]
    for scene, confidence in zip(scenes, (0.1, 1, 0.5), strict=True):
        scene["objects"][1]["score"] = confidence
    write_lines("in.jsonl", [build_scene("none", [], ["circle"] * 2, image="a.png"), *scenes])
    command = ("predict", f"checkpoint={checkpoints('boxes')}", "input=in.jsonl")
    assert "3 of them have a match" in vrdzoo(*command, "objects=[square]", "pictures=[scene]", "output=out")
    with Path("out/matches.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["rank"], row["id"]) for row in rows] == [("1", "'=strong"), ("2", "middle"), ("3", "weak")]
    assert {row["object"] for row in rows} == {"square"}
    assert float(rows[0]["score"]) == read_lines("out/predictions.jsonl")[2]["relations"][0]["score"]
    assert np.array(Image.open("out/pictures/matches.png")).std() > 5

    assert "has no label sqare. Choose objects from circle, square" in vrdzoo.get_error(
        *command, "objects=[sqare]"
    )
    vrdzoo(*command, "output=plain")
    assert not Path("plain/matches.csv").exists()


def test_scores_and_the_detections_of_other_libraries(checkpoints):
    head = load(checkpoints("boxes"))
    confidences = [0.5, 0.25, 1.0]
    expected = {
        (subject, predicate, target): score * confidences[subject] * confidences[target]
        for (subject, predicate, target), score in list_scores(head.predict(None, BOXES, LABELS)).items()
    }
    supervision = SimpleNamespace(
        xyxy=np.array(BOXES), confidence=np.array(confidences), data={"class_name": np.array(LABELS)}
    )
    boxes = SimpleNamespace(
        xyxy=torch.tensor(BOXES), conf=torch.tensor(confidences), cls=torch.tensor([7.0, 2, 7])
    )
    ultralytics = SimpleNamespace(boxes=boxes, names={2: "square", 7: "circle"})
    for scene in (
        head.predict(None, BOXES, LABELS, scores=confidences),
        head.predict(None, supervision),
        head.predict(None, ultralytics),
        head.predict(None, [ultralytics]),  # as its model returns it
        *head.predict([None, None], [ultralytics, supervision]),
    ):
        assert [item.label for item in scene.objects] == LABELS
        assert list_scores(scene) == pytest.approx(expected)
    for scores in ([0.5], [50, 25, 100], ["high"] * 3, [float("nan")] * 3):
        with pytest.raises(InputError, match="a score from 0 to 1 for each of the 3 boxes"):
            head.predict(None, BOXES, LABELS, scores=scores)


def test_the_ready_model_predicts_on_boxes_alone(vrdzoo, checkpoints):
    write_lines("in.jsonl", [build_scene("a", [], LABELS)])
    command = ("predict", f"checkpoint={checkpoints('ready')}", "input=in.jsonl")
    assert 'has no "image"' in vrdzoo.get_error(*command)
    vrdzoo(*command, "pixels=false", "output=out")
    assert len(read_lines("out/predictions.jsonl")[0]["relations"]) == 6
