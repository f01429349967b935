"""Mean average precision, against scikit-learn and through the subcommands."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score
from support import QUICK, REPOSITORY, build_scene, find_metric, read_record, read_results, write_lines

from vrdzoo.metrics.average_precision import MeanAP
from vrdzoo.metrics.graph import Graph
from vrdzoo.metrics.rows import hash_image_id

DATA_ARGUMENTS = ("data=jsonl", "data.root=data")
STORED_DIRECTORY = REPOSITORY / "tests/stored/format-1"


def read_mean_ap(directory):
    return find_metric(directory, protocol="predicate", metric="mean_ap", top=None, k=None)["value"]


def read_predicate_aps(directory):
    records = json.loads(Path(directory, "metrics.json").read_text())["per_predicate"]
    return {record["predicate"]: record["value"] for record in records if record["metric"] == "mean_ap"}


@pytest.mark.parametrize("seed", range(20))
def test_equals_scikit_learn_with_ties_repeated_images_and_unknown_predicates(seed):
    rng = np.random.default_rng(seed)
    # The dataset lists predicates 0 to 4, and its ground truth also has 5. The head has four of 0 to 4 and 6.
    metric = MeanAP(5)
    head_predicate_ids = rng.permutation([0, 1, 2, 3, 4, 6])[:4]
    target_rows = []
    score_rows = []
    for image_id in range(rng.integers(1, 12)):
        relations = rng.integers([3, 6, 3], size=(rng.integers(1, 9), 3))
        ground_truth = Graph([0] * 3, np.zeros((3, 4)), relations, id=image_id)
        pairs = np.unique(relations[:, ::2], axis=0)
        head_scores = rng.integers(-2, 2 + seed**2, (len(pairs), 4)).astype(np.float32)
        for _ in range(rng.integers(1, 3)):
            metric.add(ground_truth, pairs, head_scores, head_predicate_ids)
        for (subject_index, object_index), pair_scores in zip(pairs.tolist(), head_scores, strict=True):
            triplets = [[subject_index, predicate_id, object_index] for predicate_id in range(6)]
            target_rows.append([triplet in relations.tolist() for triplet in triplets])
            score_by_predicate = dict(zip(head_predicate_ids, pair_scores, strict=True))
            score_rows.append([score_by_predicate.get(predicate_id, -9) for predicate_id in range(6)])
    targets = np.array(target_rows)  # [pairs, 6]
    scores = np.array(score_rows)  # [pairs, 6]
    expected = {
        predicate_id: 100 * average_precision_score(targets[:, predicate_id], scores[:, predicate_id])
        for predicate_id in range(6)
        if targets[:, predicate_id].any()
    }
    mean_record, predicate_records, _ = metric.compute_records(np.sort([hash_image_id(x) for x in range(12)]))
    assert {record["predicate"]: record["value"] for record in predicate_records} == pytest.approx(expected)
    assert mean_record["value"] == pytest.approx(np.mean(list(expected.values())))


def test_evaluate_and_score_agree_on_duplicate_objects_and_unknown_predicates(vrdzoo):
    write_lines("training/train.jsonl", [build_scene("a", [(0, "on", 1), (2, "by", 0), (1, "at", 2)])])
    write_lines("training/test.jsonl", [build_scene("b")])
    vrdzoo("train", "model=frequency", "data=jsonl", "data.root=training", "output=run")
    scene = build_scene(
        "c", [(0, "on", 1), (0, "on", 1), (0, "near", 1), (2, "by", 0), (3, "by", 1), (1, "by", 2)]
    )
    write_lines("data/test.jsonl", [scene | {"objects": [*scene["objects"], scene["objects"][0]]}])
    vrdzoo(
        "evaluate",
        "checkpoint=run/best.ckpt",
        *DATA_ARGUMENTS,
        "top=[1]",
        "save_predictions=true",
        "output=a",
    )
    vrdzoo("score", "predictions=a/predictions.jsonl", *DATA_ARGUMENTS, "top=[1]", "output=b")
    assert read_predicate_aps("a") == read_predicate_aps("b") and read_mean_ap("a") == read_mean_ap("b")
    assert read_predicate_aps("a").keys() == {"on", "near", "by"}
    assert read_predicate_aps("a")["near"] < 50  # no better than the fraction of pairs that have it


@pytest.fixture
def run_score(vrdzoo):
    """Return a function that runs `vrdzoo score` on predicted scenes, against two annotated images."""
    write_lines(
        "data/test.jsonl", [build_scene(image_id, [(0, "on", 1), (2, "near", 0)]) for image_id in range(2)]
    )

    def score_scenes(scenes, *arguments, run=vrdzoo):
        write_lines("p.jsonl", scenes)
        return run("score", "predictions=p.jsonl", *DATA_ARGUMENTS, *arguments, "output=out")

    return score_scenes


FULL_PREDICTIONS = [(0, "on", 1, 5), (0, "near", 1, 4), (2, "on", 0, -1), (2, "near", 0, 3)]


def test_an_external_file_may_reorder_objects_add_pairs_and_omit_an_image(run_score):
    relations = [*FULL_PREDICTIONS, (1, "on", 2, 9), (0, "near", 1, 0)]
    reindexed_relations = [
        (2 - subject_index, predicate, 2 - object_index, score)
        for subject_index, predicate, object_index, score in relations
    ]
    scene = build_scene(0, reindexed_relations)
    scene["objects"].reverse()
    assert "mean_ap" in run_score([scene])
    assert read_predicate_aps("out") == {"on": 75, "near": 50}


@pytest.mark.parametrize("scored", [None, {"pairs": "annotated", "top": 3}, {"pairs": "annotated", "k": [1]}])
def test_mean_ap_is_omitted_for_a_file_with_missing_scores(run_score, scored):
    output = run_score(
        [build_scene(image_id, FULL_PREDICTIONS[:3], scored=scored) for image_id in range(2)], "top=[3]"
    )
    assert "have gaps: predicate/mean_ap" in output
    assert "mean_ap" not in {record["metric"] for record in read_results("out")} and not read_predicate_aps(
        "out"
    )


def test_truncation_that_removed_nothing_keeps_mean_ap_if_a_recall_remains(vrdzoo, run_score):
    scenes = [
        build_scene(image_id, FULL_PREDICTIONS, scored={"pairs": "annotated", "top": 20})
        for image_id in range(2)
    ]
    assert "supports none" in run_score(scenes, "top=[50]", run=vrdzoo.get_error)
    run_score(scenes)
    assert read_mean_ap("out") == 75


def test_validation_computes_mean_ap_only_when_monitored(vrdzoo):
    arguments = ("train", "model=boxes", "data.images=24", "split=val", *QUICK)
    vrdzoo(*arguments, "monitor=mean_ap", "output=monitored")
    assert read_record("monitored")["monitor"] == "predicate/mean_ap"
    assert read_record("monitored")["val_score"] == pytest.approx(read_mean_ap("monitored"))
    vrdzoo(*arguments, "protocols=[predcls]", "output=plain")
    logs = {name: next(Path(name).rglob("metrics.csv")).read_text() for name in ("monitored", "plain")}
    assert "mean_ap" in logs["monitored"] and "mean_ap" not in logs["plain"]
    for name in ("predcls/mean_ap", "mean_ap@50"):
        assert "Write monitor=mean_ap" in vrdzoo.get_error(*arguments, f"monitor={name}")


def test_report_shows_mean_ap_beside_runs_without_it(vrdzoo):
    shutil.copytree(STORED_DIRECTORY / "lpga", "runs/old")
    arguments = (
        f"checkpoint={STORED_DIRECTORY}/onepass/best.ckpt",
        "data=jsonl",
        f"data.root={STORED_DIRECTORY}",
        "top=[50]",
    )
    vrdzoo("evaluate", *arguments, "output=runs/new")
    value = read_mean_ap("runs/new")
    assert "mean AP" in vrdzoo("report", "runs=runs", "output=out")
    text = Path("out/report.md").read_text()
    assert "Results: predicate" in text and "| mean AP |" in text and f"**{value:.2f}**" in text
    rows = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    assert [float(row["value"]) for row in rows if row["metric"] == "mean_ap"] == [value]
