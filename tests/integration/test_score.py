"""`vrdzoo score`: agreement with reference evaluators, and omission of metrics that a file does not cover."""

import json
from pathlib import Path

import pytest
from support import build_scene, find_metric, read_lines, read_results, write_lines

IMAGE_COUNT_ARGUMENT = "data.images=60"


@pytest.mark.parametrize(
    ("file_stem", "metric_count"), [("annotated", 8), ("all-pairs", 18), ("detected", 34)]
)
def test_metrics_equal_the_reference_evaluators(vrdzoo, shared, file_stem, metric_count):
    oracle_records = read_lines(shared / "oracles/recall/expected.jsonl")
    expected_records = [record for record in oracle_records if record.pop("file") == file_stem]
    assert len(expected_records) == metric_count
    protocols = ",".join({record["protocol"] for record in expected_records})
    predictions = shared / f"oracles/recall/{file_stem}.jsonl.gz"
    vrdzoo(
        "score",
        f"predictions={predictions}",
        "data=vrd",
        f"data.root={shared}/data/vrd",
        f"protocols=[{protocols}]",
        "output=out",
    )
    for record in expected_records:
        expected_value = record.pop("value")
        # `find_metric` also matches the record's hits and total, if it has them.
        assert find_metric("out", **record)["value"] == pytest.approx(expected_value, abs=1e-3)


@pytest.mark.parametrize("protocol", ["predicate", "predcls", "top1"])
def test_score_reproduces_evaluate_from_saved_predictions(vrdzoo, checkpoints, protocol):
    shared_arguments = ("data.images=24", f"protocols=[{protocol}]", "top=[2,5]")
    vrdzoo(
        "evaluate",
        f"checkpoint={checkpoints('boxes')}",
        *shared_arguments,
        "save_predictions=true",
        "output=a",
    )
    vrdzoo("score", "predictions=a/predictions.jsonl", *shared_arguments, "output=b")
    assert read_results("a") == read_results("b")


def test_truncated_predictions_give_only_the_metrics_that_they_cover(vrdzoo, checkpoints, cache):
    vrdzoo(
        "evaluate",
        f"checkpoint={checkpoints('boxes')}",
        IMAGE_COUNT_ARGUMENT,
        "protocols=[predcls]",
        "top=[3]",
        "output=full",
    )
    vrdzoo(
        "predict",
        f"checkpoint={checkpoints('boxes')}",
        f"input={cache}/shapes-v1-60/test.jsonl",
        "top=3",
        "output=p",
    )
    output = vrdzoo(
        "score",
        "predictions=p/predictions.jsonl",
        IMAGE_COUNT_ARGUMENT,
        "protocols=[predcls,predicate,top1]",
        "top=[3,5]",
        "output=truncated",
    )
    metric_fields = {(record["protocol"], record["top"], record["k"]) for record in read_results("truncated")}
    assert metric_fields == {("predcls", 3, 1)}
    assert find_metric("truncated", top=3) == find_metric("full", top=3)
    for expected_text in ("cut at top=3", "cut at k=1", "predicate/recall@3/k=1", "top1/recall/k=1"):
        assert expected_text in output


@pytest.fixture
def run_score(vrdzoo):
    """Return a function that scores scenes without a `scored` record, against 60 identical images."""
    write_lines(
        "data/test.jsonl", [build_scene(image_id, [(0, "on", 1), (2, "near", 0)]) for image_id in range(60)]
    )

    def score_scenes(scenes, protocol, run=vrdzoo):
        write_lines("p.jsonl", scenes)
        return run(
            "score",
            "predictions=p.jsonl",
            "data=jsonl",
            "data.root=data",
            f"protocols=[{protocol}]",
            "output=out",
        )

    return score_scenes


@pytest.mark.parametrize(
    ("relations", "protocol", "reason"),
    [
        ([(0, "on", 1, 0.9), (2, "near", 0, 0.8)], "predcls", "only the annotated pairs"),
        ([(0, "on", 1, 0.9), (1, "on", 2, 0.8)], "predicate", "needs every annotated pair"),
        ([(0, "on", 1, 0.9), (1, "on", 2, 0.8)], "predcls", "appear to be cut at 2"),
        ([(0, "on", 1)], "predicate", "score is NaN or missing"),
    ],
)
def test_coverage_of_an_external_file_is_inferred_from_its_content(
    vrdzoo, run_score, relations, protocol, reason
):
    assert reason in run_score(
        [build_scene(image_id, relations) for image_id in range(60)], protocol, vrdzoo.get_error
    )
    assert not Path("out/metrics.json").exists()


def test_objects_are_matched_by_label_and_box_and_missing_images_count_as_missed(run_score):
    predicted = build_scene(0, [(2, "on", 1, 0.9), (0, "on", 2, 0.8)])
    predicted["objects"].reverse()
    assert "59 annotated image(s) have no predictions" in run_score([predicted], "predicate")
    assert (find_metric("out")["hits"], find_metric("out")["total"]) == (1, 120)


def test_predcls_is_omitted_if_the_objects_are_not_the_ground_truth(vrdzoo, run_score):
    predicted = build_scene(0, [(0, "on", 1, 0.9)], labels=("cat", "bike", "hat"))
    assert "needs the ground-truth objects" in run_score([predicted], "predcls,sgcls")
    assert {record["protocol"] for record in read_results("out")} == {"sgcls"}


def test_predictions_for_other_images_are_an_error(vrdzoo, run_score):
    assert "has no image of this split" in run_score(
        [build_scene("other", [(0, "on", 1, 1)])], "phrase", vrdzoo.get_error
    )


def test_accuracy_overall_and_per_predicate(vrdzoo):
    def build_binary_scenes(*relation_fields):
        scene = build_scene("a", [(0, "on", 1), (1, "on", 2), (0, "under", 1)])
        for relation, fields in zip(scene["relations"], relation_fields, strict=True):
            relation.update(fields)
        return [scene]

    write_lines("data/test.jsonl", build_binary_scenes({"holds": True}, {"holds": False}, {"holds": False}))
    write_lines("p.jsonl", build_binary_scenes({"score": 0.9}, {"holds": True}, {"score": 0.2}))
    vrdzoo("score", "predictions=p.jsonl", "data=jsonl", "data.root=data", "output=out")
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert [(record["metric"], record["hits"], record["total"]) for record in metrics["results"]] == [
        ("accuracy", 2, 3)
    ]
    assert {record["predicate"]: record["value"] for record in metrics["per_predicate"]} == {
        "on": 50,
        "under": 100,
    }
