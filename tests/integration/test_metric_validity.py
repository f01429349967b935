"""Guards against misleading metrics: split leakage, invalid splits, k, zero-shot sets and latency."""

import json
import shutil
from pathlib import Path

import layouts
import pytest
from support import QUICK, build_scene, find_metric, read_lines, read_record, read_results, write_lines

from vrdzoo import Graph, RecallAtK, VRDDataModule
from vrdzoo.backbones.bert import Bert
from vrdzoo.data.readers.vrd import VRD
from vrdzoo.workflows.scoring import TIMED_IMAGES

JSONL_DATA = ("data=jsonl", "data.root=data")
NEGATIVE_RELATION = {"subject": 0, "predicate": "on", "object": 1, "holds": False}


def get_inspect_errors(vrdzoo, *arguments):
    """Run `vrdzoo inspect`, which must fail, and return the validation errors in its summary."""
    shutil.rmtree("inspected", ignore_errors=True)
    vrdzoo.get_error("inspect", *arguments, "output=inspected")
    summary = json.loads(Path("inspected/summary.json").read_text())
    return summary["problems"]


@pytest.mark.parametrize("split", ["test", "valid"])
def test_image_in_two_splits_is_rejected(vrdzoo, split):
    layouts.jsonl(Path("data"))
    shutil.copy("data/images/train3.jpg", "data/images/copy.jpg")
    write_lines(f"data/{split}.jsonl", [build_scene("renamed", image="images/copy.jpg")])
    message = vrdzoo.get_error("train", *JSONL_DATA)
    assert "images/train3.jpg (as renamed)" in message
    inspect_errors = get_inspect_errors(vrdzoo, *JSONL_DATA)
    assert inspect_errors
    assert all(error in message for error in inspect_errors)


def test_without_pixels_leakage_is_detected_by_id_and_annotations(vrdzoo):
    write_lines("data/train.jsonl", [build_scene(index) for index in range(4)])
    # The same id with other annotations is another image, since ids may restart in each split.
    write_lines("data/test.jsonl", [build_scene(2, [(1, "on", 0)]), build_scene("other")])
    vrdzoo("train", "model=frequency", *JSONL_DATA, "output=out")

    reordered_duplicate = build_scene(2, [(2, "on", 1)])
    reordered_duplicate["objects"].reverse()
    write_lines("data/test.jsonl", [reordered_duplicate])
    assert "1 image(s) are in both" in vrdzoo.get_error("train", "model=frequency", *JSONL_DATA)
    Path("data/train.jsonl").unlink()
    message = vrdzoo.get_error("evaluate", "checkpoint=out/best.ckpt", *JSONL_DATA)
    assert "was trained on 1 test image" in message


def test_split_overlap_is_allowed_only_if_small_and_in_the_official_files(vrdzoo, monkeypatch):
    layouts.vrd(Path("data"))
    shutil.copy("data/sg_dataset/sg_train_images/train0.jpg", "data/sg_dataset/sg_test_images/test0.jpg")
    arguments = ("train", "data=vrd", "data.root=data", "data.val_fraction=0", *QUICK, "output=out")

    # The overlap is within the limit, but only the image count matches the official files.
    monkeypatch.setattr(VRD, "published_image_counts", range(18, 19))
    with monkeypatch.context() as patch:
        patch.setattr("vrdzoo.data.validation.MAX_BENCHMARK_OVERLAP", 0.2)
        assert "are in both" in vrdzoo.get_error(*arguments)

    # The relation counts match too, but one image in nine exceeds the default limit.
    monkeypatch.setattr("vrdzoo.data.readers.vrd.PUBLISHED_RELATION_COUNTS", [8, 8])
    assert "are in both" in vrdzoo.get_error(*arguments)

    monkeypatch.setattr("vrdzoo.data.validation.MAX_BENCHMARK_OVERLAP", 0.2)
    vrdzoo(*arguments)
    assert read_record("out")["overlap"] == {"train/test": 1}
    assert find_metric("out")["total"] == 8


def test_only_the_official_vrd_files_count_as_published(shared):
    assert VRDDataModule(shared / "data/vrd", pixels=False).is_published() is True
    assert VRDDataModule(shared / "data/vrd-800", pixels=False).is_published() is False


def test_automatic_validation_split_shares_no_image_with_training(vrdzoo):
    layouts.jsonl(Path("data"))
    scenes = read_lines("data/train.jsonl")
    duplicates = [scene | {"id": f"again {index}"} for index, scene in enumerate(scenes)]
    write_lines("data/train.jsonl", scenes + duplicates)
    vrdzoo("train", *JSONL_DATA, *QUICK, "output=out")
    assert read_record("out")["overlap"] == {}


@pytest.mark.parametrize(
    ("scenes_by_split", "expected_message"),
    [
        ({"train": [build_scene("a")]}, "no test images"),
        ({"train": [build_scene("a", [])], "test": [build_scene("b")]}, "train split"),
        ({"train": [build_scene("a")], "test": [build_scene("b", [])]}, "has no relations"),
        (
            {"train": [build_scene("a")], "test": [build_scene("b") | {"relations": [NEGATIVE_RELATION]}]},
            '"holds"',
        ),
    ],
)
def test_inspect_reports_the_same_error_as_train(vrdzoo, scenes_by_split, expected_message):
    for split, scenes in scenes_by_split.items():
        write_lines(f"data/{split}.jsonl", scenes)
    (error,) = get_inspect_errors(vrdzoo, *JSONL_DATA, "pixels=false")
    assert expected_message in error
    assert error in vrdzoo.get_error("train", "model=boxes", *JSONL_DATA)


def test_file_named_valid_is_read_as_the_val_split(vrdzoo):
    for split, scene_count in (("train", 9), ("Valid", 3), ("test", 1)):
        write_lines(f"data/{split}.jsonl", [build_scene(f"{split}{index}") for index in range(scene_count)])
    vrdzoo("train", "model=frequency", *JSONL_DATA, "split=val", "output=out")
    assert find_metric("out")["total"] == 3
    shutil.copy("data/Valid.jsonl", "data/val.jsonl")
    assert "both name the val split" in vrdzoo.get_error("train", "model=frequency", *JSONL_DATA)


def test_duplicated_objects_do_not_bypass_the_k_limit(vrdzoo):
    write_lines("data/test.jsonl", [build_scene("a", [(0, "near", 1)], ("cup", "table"))])
    prediction = build_scene("a", [(0, "on", 1, 0.9), (2, "near", 3, 0.1)], ("cup", "table"))
    write_lines("p.jsonl", [prediction | {"objects": prediction["objects"] * 2}])
    protocols = ["predicate", "predcls", "indexed", "sgcls", "sgdet", "relationship", "phrase"]
    vrdzoo("score", "predictions=p.jsonl", *JSONL_DATA, f"protocols=[{','.join(protocols)}]", "output=out")
    for protocol in protocols:
        assert [find_metric("out", protocol=protocol, k=k)["value"] for k in (1, 2)] == [0, 100]

    # A duplicate whose box is shifted by a fraction of a pixel does not bypass it either.
    boxes = [[0, 0, 9, 9], [20, 0, 29, 9]]
    duplicate_boxes = [[0.3, 0, 9, 9], boxes[1]]
    predicted = Graph([0, 1] * 2, boxes + duplicate_boxes, [[0, 0, 1], [2, 1, 3]], [0.9, 0.1])
    ground_truth = Graph([0, 1], boxes, [[0, 1, 1]], id="a")
    metric = RecallAtK("predcls", 50)
    metric.update([predicted], [ground_truth])
    assert metric.compute()["predcls/recall@50/k=1"] == 0


def test_sgcls_rejects_two_labels_for_one_box(vrdzoo):
    write_lines("data/test.jsonl", [build_scene("a")])
    prediction = build_scene("a", [(0, "on", 1, 0.9)])
    prediction["objects"].append(prediction["objects"][0] | {"label": "cat"})
    write_lines("p.jsonl", [prediction])
    message = vrdzoo.get_error("score", "predictions=p.jsonl", *JSONL_DATA, "protocols=[sgcls]")
    assert "one label each" in message


@pytest.mark.parametrize(
    ("predicates", "is_flip_safe"), [(["on", "ride", "under"], True), (["on", "ride", "links von"], False)]
)
def test_flip_safety_depends_on_the_predicates_and_not_the_dataset_format(tmp_path, predicates, is_flip_safe):
    layouts.vrd(tmp_path)
    (tmp_path / "predicates.json").write_text(json.dumps(predicates))
    assert VRDDataModule(tmp_path, pixels=False).vocabulary.flip_safe == is_flip_safe


def test_flip_augmentation_does_not_corrupt_predicates_written_as_joined_words(vrdzoo, shared):
    data = ("data=vg150", f"data.root={shared}/cases/flip-joined-words/data", "pixels=false")
    vrdzoo.tiny = None
    vrdzoo("train", "model=onepass", *data, "model.epochs=2", "output=out")
    assert find_metric("out")["value"] == 100


def test_evaluation_on_another_dataset_uses_the_training_vocabulary(vrdzoo):
    predicate_counts = {"on": 4, "over": 3, "by": 2, "at": 1}
    relations = [(0, predicate, 1) for predicate, count in predicate_counts.items() for _ in range(count)]
    for split in ("train", "test"):
        write_lines(f"source/{split}.jsonl", [build_scene(split, relations)])
    vrdzoo("train", "model=frequency", "data=jsonl", "data.root=source", "output=run")

    write_lines("data/train.jsonl", [build_scene("c", [(1, "at", 2)])])
    write_lines("data/test.jsonl", [build_scene("d", [(0, "at", 1), (1, "at", 2), (0, "near", 2)])])
    stdout = vrdzoo("evaluate", "checkpoint=run/best.ckpt", *JSONL_DATA, "output=out")
    assert "knows 1 of the data's 2 predicates" in stdout
    assert read_record("out")["unknown_predicates"] == ["near"]
    assert {metric["k"] for metric in read_results("out")} == {1, 4, None}  # The head has four predicates.
    assert find_metric("out", k=4)["hits"] == 2
    # Zero-shot is defined by the head's training data, not by this dataset's train split.
    zero_shot = find_metric("out", metric="zero_shot_recall", k=4)
    assert (zero_shot["hits"], zero_shot["total"]) == (1, 2)


@pytest.mark.parametrize("subcommand", ["evaluate", "predict"])
def test_images_missing_from_stored_detections_are_reported(vrdzoo, checkpoints, subcommand):
    scenes = [build_scene(name, [(0, "darker than", 1)]) for name in "abc"]
    write_lines("data/test.jsonl", scenes)
    source = ("input=data/test.jsonl",) if subcommand == "predict" else (*JSONL_DATA, "protocols=[sgdet]")
    checkpoint = checkpoints("boxes")
    arguments = (subcommand, f"checkpoint={checkpoint}", *source, "detector=detections.jsonl", "output=out")

    write_lines("detections.jsonl", [build_scene("a.jpg")])
    assert "has no image of this data" in vrdzoo.get_error(*arguments)
    assert not Path("out").exists()

    write_lines("detections.jsonl", scenes[:1])
    assert "2 of the 3 images are absent" in vrdzoo(*arguments)
    assert read_record("out")["images_without_detections"] == 2


def test_validation_triplet_is_not_zero_shot_in_the_test_split(vrdzoo):
    write_lines("data/train.jsonl", [build_scene("a")])
    write_lines("data/val.jsonl", [build_scene("b", [(2, "on", 0)])])
    write_lines("data/test.jsonl", [build_scene("c", [(0, "on", 1), (2, "on", 0), (1, "on", 2)])])
    vrdzoo("train", "model=frequency", *JSONL_DATA, "output=out")
    assert find_metric("out", metric="zero_shot_recall")["total"] == 1


def test_zero_shot_recalls_on_different_relations_get_separate_tables(vrdzoo):
    write_lines("data/test.jsonl", [build_scene("test", [(0, "on", 1), (1, "on", 2), (2, "on", 0)])])
    for name, relations in (("few", [(0, "on", 1)]), ("more", [(0, "on", 1), (1, "on", 2)])):
        write_lines(f"{name}/train.jsonl", [build_scene("train", relations)])
        training_data = ("data=jsonl", f"data.root={name}", "split=train")
        vrdzoo("train", "model=frequency", *training_data, f"output={name}/run")
        checkpoint = f"{name}/run/best.ckpt"
        vrdzoo(
            "evaluate", f"checkpoint={checkpoint}", *JSONL_DATA, "protocols=[predcls]", f"output=runs/{name}"
        )
    vrdzoo("report", "runs=runs")
    blocks = Path("runs/report.md").read_text().split("### ")
    tables_by_title = {block.splitlines()[0]: block for block in blocks}
    assert "zsR" not in tables_by_title["Results: predcls"]
    assert {f"Zero-shot: protocol predcls, on {count} relations" for count in (1, 2)} < tables_by_title.keys()


def test_latency_is_measured_without_cached_features(vrdzoo, checkpoints, monkeypatch):
    arguments = ("evaluate", f"checkpoint={checkpoints('rvl_bert', pixels=False)}", "data.images=24")
    vrdzoo(*arguments, "output=warm")  # fills the feature cache
    call_count = 0
    original_forward = Bert.forward

    def count_and_forward(*inputs):
        nonlocal call_count
        call_count += 1
        return original_forward(*inputs)

    monkeypatch.setattr(Bert, "forward", count_and_forward)
    vrdzoo(*arguments, "output=out")
    assert call_count >= TIMED_IMAGES
