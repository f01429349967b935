import codecs
import csv
import pkgutil
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import msgspec
import networkx
import numpy as np
import pillow_heif
import pytest
import torch
from layouts import BLUE, RED, write_image
from PIL import Image
from support import build_scene, find_metric, read_lines, write_lines

from vrdzoo import InputError, Scene, load
from vrdzoo.data.image_directory import list_image_files
from vrdzoo.inference.detectors.hub_detector import ClosedSetDetector
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.example import build_example


@pytest.fixture
def detector(yolos_detector):
    return f"detector={yolos_detector}"


def test_predict_handles_a_directory_of_mixed_files(vrdzoo, checkpoints, detector):
    good = ["IMG (1).JPG", "café.png", "deep/a.webp"]
    for name in [*good, "cut.jpg"]:
        write_image(Path("photos", name))
    Path("photos/cut.jpg").write_bytes(Path("photos/cut.jpg").read_bytes()[:700])
    Path("photos/empty.png").touch()
    Path("photos/notes.txt").write_text("holiday")
    arguments = (
        "predict",
        f"checkpoint={checkpoints('onepass')}",
        "input=photos",
        detector,
        "k=3",
        "top=5",
        "output=out",
    )
    message = vrdzoo.get_error(*arguments)
    assert all(name in message for name in ("cut.jpg", "empty.png", "notes.txt"))
    scenes = read_lines("out/predictions.jsonl")
    assert [line["id"] for line in scenes] == good
    for line in scenes:
        assert Path("out", line["image"]).samefile(Path("photos", line["id"]))
        assert len(line["relations"]) == 5
        assert {item["label"] for item in line["objects"]} == {"teddy bear", "cat"}
        assert len(line["objects"]) == 2  # repeated finds are merged
        # The middle half of the 128 x 64 image.
        assert line["objects"][0]["box"] == pytest.approx([32, 16, 96, 48], abs=1)
    for name in ("cut.jpg", "empty.png"):
        write_image(Path("photos", name))
    vrdzoo(*arguments)
    assert len(read_lines("out/predictions.jsonl")) == 5


@pytest.mark.parametrize(("name", "count"), [("rvl_bert", 4), ("lpga", 4), ("onepass", 3)])
@pytest.mark.cpu_only
def test_python_and_the_command_agree_and_pictures_are_drawn(vrdzoo, checkpoints, name, count):
    write_image(path := Path("a.png"))
    objects = [{"label": "Circle", "box": RED, "extra": 1}, {"label": "$zebra$", "box": BLUE}]
    write_lines("in.jsonl", [{"image": "a.png", "objects": objects}])
    vrdzoo("predict", f"checkpoint={checkpoints(name)}", "input=in.jsonl", "pictures=true", "output=out")
    written = [row["score"] for row in read_lines("out/predictions.jsonl")[0]["relations"]]
    head, tensor = load(checkpoints(name)), torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)
    for image in (path, str(path), Image.open(path), tensor):
        predicted = head.predict(image, torch.tensor([RED, BLUE]), ["circle", "$zebra$"])
        assert isinstance(predicted, Scene)
        assert [row.score for row in predicted.relations] == written
    pictures = [np.array(Image.open(file)) for file in Path("out/pictures").iterdir()]
    assert len(pictures) == count and all(picture.std() > 5 for picture in pictures)


def test_faulty_lines_are_named_and_the_others_predicted(vrdzoo, checkpoints):
    write_image(Path("a.png"))
    lines = [
        build_scene("fine", image="a.png"),
        build_scene("none", [], labels=[], image="a.png"),
        build_scene("wrong size", image="a.png", width=64, height=128),
        build_scene("crowd", [], labels=["cat"] * 1001, image="a.png"),
        build_scene("no photograph", image="gone.png"),
    ]
    write_lines("in.jsonl", lines)
    message = vrdzoo.get_error("predict", f"checkpoint={checkpoints('lpga')}", "input=in.jsonl", "output=out")
    assert all(cause in message for cause in ("declares 64 x 128", "line 4: 1,001 objects", "gone.png"))
    assert [len(line["relations"]) for line in read_lines("out/predictions.jsonl")] == [6, 0]


@pytest.mark.parametrize(
    "boxes", [[[0, 0, 0.5, 0.5], [0.2, 0.2, 1, 1]], [[9, 9, 2, 2], RED], [RED], [RED, [500] * 4]]
)
def test_python_rejects_bad_boxes(checkpoints, boxes):
    with pytest.raises(InputError, match="box"):
        load(checkpoints("boxes")).predict(Image.new("RGB", (128, 64)), boxes, ["a", "b"])


def test_evaluate_takes_a_detector_or_stored_detections(vrdzoo, checkpoints, detector):
    write_image(Path("data/a.png"))
    truth = build_scene("a", [(0, "darker than", 1)], image="a.png")
    write_lines("data/test.jsonl", [truth, truth | {"id": "b"}])
    write_lines("found.jsonl", [truth])
    arguments = ("evaluate", f"checkpoint={checkpoints('boxes')}", "data=jsonl", "data.root=data", "k=3")
    arguments += ("protocols=[relationship,phrase,sgdet,sgcls]",)
    vrdzoo(*arguments, "detector=found.jsonl", "output=stored")
    for protocol in ("relationship", "phrase", "sgdet", "sgcls"):
        assert find_metric("stored", protocol=protocol, k=3)["value"] == 50  # image b has no detections
    assert "cannot classify objects" in vrdzoo.get_error(*arguments, detector)
    vrdzoo(*arguments, "protocols=[phrase]", detector, "output=detected")
    assert find_metric("detected", k=3)["hits"] == 0


def test_damaged_and_newer_checkpoints_are_rejected(vrdzoo, checkpoints):
    write_lines("in.jsonl", [build_scene("a")])
    shutil.copy(checkpoints("boxes"), "whole.ckpt")
    Path("cut.ckpt").write_bytes(Path("whole.ckpt").read_bytes()[:5000])
    torch.save(torch.load("whole.ckpt") | {"format_version": 99}, "newer.ckpt")
    torch.save(torch.load("whole.ckpt") | {"head": "os.system"}, "path.ckpt")
    for name, cause in (
        ("cut", "truncated"),
        ("newer", "Upgrade vrdzoo"),
        ("path", "No head"),
        ("no", "no such"),
    ):
        assert cause in vrdzoo.get_error("predict", f"checkpoint={name}.ckpt", "input=in.jsonl")


def test_a_vocabulary_in_another_order_is_matched_by_name(vrdzoo):
    for split, rows in (("train", [(0, "ride", 1), (1, "above", 0)]), ("test", [(0, "ride", 1)])):
        write_lines(f"own/{split}.jsonl", [build_scene(split, rows)])  # above, ride
    vrdzoo("train", "model=frequency", "data=jsonl", "data.root=own", "output=own-run")
    write_lines("other/test.jsonl", [build_scene("a", [(0, "ride", 1), (2, "about", 1), (2, "across", 1)])])
    vrdzoo("evaluate", "checkpoint=own-run/best.ckpt", "data=jsonl", "data.root=other", "output=out")
    assert (find_metric("out")["hits"], find_metric("out")["total"]) == (1, 3)


def test_linked_directories_and_rarer_formats_are_found(tmp_path):
    for name in ("photos/a.jfif", "photos/b.AVIF", "elsewhere/c.jpg", "photos/._a.jpg", "photos/Thumbs.db"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "photos/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "photos")
    assert list_image_files(tmp_path / "photos", pytest.fail) == ["a.jfif", "b.AVIF", "linked/c.jpg"]


def test_the_detector_ignores_autocast(detector):
    detect = ClosedSetDetector(Hub(), detector.partition("=")[2], 0.0)
    given = build_example(np.zeros((64, 128, 3)), [], [])
    with torch.autocast("cpu", torch.bfloat16):
        predicted_scene = detect([given, given], torch.device("cpu"))
    assert predicted_scene[0] and predicted_scene == 2 * detect([given], torch.device("cpu"))


def test_a_closed_detector_keeps_the_labels_given_and_rejects_others(vrdzoo, checkpoints, detector):
    write_image(Path("a.png"))
    arguments = ("predict", f"checkpoint={checkpoints('boxes')}", "input=a.png", detector)
    vrdzoo(*arguments, "detector_labels=['Teddy bear']", "output=out")
    assert [item["label"] for item in read_lines("out/predictions.jsonl")[0]["objects"]] == ["teddy bear"]
    message = vrdzoo.get_error(*arguments, "detector_labels=[cat,sky,road]")
    assert "does not know sky, road" in message and "cat, teddy bear" in message


def test_python_finds_the_objects_as_the_command_does(vrdzoo, checkpoints, detector):
    Image.new("RGB", (80, 60), "red").save("a.png")
    vrdzoo(
        "predict",
        f"checkpoint={checkpoints('onepass')}",
        "input=a.png",
        detector,
        "threshold=0.1",
        "output=out",
    )
    (expected,) = read_lines("out/predictions.jsonl")
    head, options = load(checkpoints("onepass")), {"detector": detector.partition("=")[2], "threshold": 0.1}
    for predicted_scene in (
        head.predict("a.png", **options),
        *head.predict([Image.open("a.png")] * 2, **options),
    ):
        assert [x.label for x in predicted_scene.objects] == [x["label"] for x in expected["objects"]] != []
        assert [x.score for x in predicted_scene.relations] == pytest.approx(
            [x["score"] for x in expected["relations"]], rel=0.05
        )
    assert [x.label for x in head.predict("a.png", detector_labels=["cat"], **options).objects] == ["cat"]


def test_the_triplets_are_a_table_whose_labels_stay_text(vrdzoo, checkpoints):
    labels = ("=1+1", 'café, "big"; @home')
    given = build_scene("-1", (), labels)
    given["objects"][1]["score"] = 0.5
    write_lines("in.jsonl", [given, build_scene("alone", (), ["cat"])])
    vrdzoo("predict", f"checkpoint={checkpoints('frequency', False)}", "input=in.jsonl", "output=out")
    assert Path("out/triplets.csv").read_bytes().startswith(codecs.BOM_UTF8)
    with Path("out/triplets.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    relations = read_lines("out/predictions.jsonl")[0]["relations"]
    assert [(x["subject_index"], x["predicate"], x["score"]) for x in rows] == [
        (x["subject"], x["predicate"], pytest.approx(x["score"])) for x in relations
    ]
    (row,) = (x for x in rows if x["subject_index"] == 0)
    assert (row["id"], row["subject"], row["object"]) == ("'-1", "'=1+1", labels[1])
    assert [row[f"object_{key}"] for key in ("index", "score", "x0", "y0", "x1", "y1")] == [
        1,
        0.5,
        20,
        5,
        35,
        31,
    ]
    assert row["subject_score"] == row["holds"] == ""


def test_a_scene_as_a_networkx_graph(tmp_path):
    given = build_scene("a", [(0, "on", 1, 0.75), (0, "near", 1)], ("cat", "cat", "hat"), width=90)
    networkx.write_graphml(msgspec.convert(given, Scene).to_networkx(), tmp_path / "a.graphml")
    graph = networkx.read_graphml(tmp_path / "a.graphml", int)
    assert list(graph.nodes(data="label")) == [(0, "cat"), (1, "cat"), (2, "hat")]
    assert graph.nodes[1] == {"label": "cat", "x0": 20, "y0": 5, "x1": 35, "y1": 31}
    assert graph.is_directed() and list(graph.edges(data=True)) == [
        (0, 1, {"predicate": "on", "score": 0.75}),
        (0, 1, {"predicate": "near"}),
    ]
    assert (graph.name, graph.graph["width"]) == ("a", 90)


@pytest.mark.parametrize("weights_path", ["best.ckpt", "saved/model.safetensors"])
def test_zeros_inside_the_weights_are_rejected(vrdzoo, checkpoints, weights_path):
    shutil.copy(checkpoints("boxes"), "best.ckpt")
    load("best.ckpt").save_pretrained("saved")
    content = bytearray(Path(weights_path).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    Path(weights_path).write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load(weights_path.split("/")[0])


@pytest.mark.parametrize(
    "setting", ["balance=7", "balance=-1", "balance=high", "device=tpu9", "device=cuda:99"]
)
def test_a_setting_out_of_range_is_rejected(vrdzoo, checkpoints, setting):
    write_lines("in.jsonl", [build_scene("a")])
    message = vrdzoo.get_error("predict", f"checkpoint={checkpoints('boxes')}", "input=in.jsonl", setting)
    assert setting.split("=")[0] in message


def test_thin_images_and_heic_files_are_predicted(vrdzoo, checkpoints, detector):
    Path("photos").mkdir()
    for name, size in (("row.png", (1920, 1)), ("column.png", (1, 1920)), ("pixel.png", (1, 1))):
        Image.new("RGB", size).save(f"photos/{name}")
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), "red")).save("photos/IMG_1.HEIC")
    vrdzoo(
        "predict",
        f"checkpoint={checkpoints('lpga')}",
        "input=photos",
        detector,
        "pictures=true",
        "output=out",
    )
    sizes = {line["id"]: (line["width"], line["height"]) for line in read_lines("out/predictions.jsonl")}
    assert sizes == {
        "IMG_1.HEIC": (64, 48),
        "column.png": (1, 1920),
        "pixel.png": (1, 1),
        "row.png": (1920, 1),
    }


@pytest.mark.parametrize(
    "failing_function",
    ["inference.detectors.hub_detector.Detector._load_resized_image", "report.explanations.draw_graph"],
)
def test_any_failure_on_one_image_names_it_and_does_not_affect_the_others(
    vrdzoo, checkpoints, detector, monkeypatch, failing_function
):
    original = pkgutil.resolve_name(f"vrdzoo.{failing_function}")

    def fail_on_second_image(*arguments):
        if getattr(arguments[-1], "scene", arguments[-1]).name == "b.png":
            raise RuntimeError("a library's fault")
        return original(*arguments)

    monkeypatch.setattr(f"vrdzoo.{failing_function}", fail_on_second_image)
    for name in "abc":
        write_image(Path(f"photos/{name}.png"))
    arguments = (
        f"checkpoint={checkpoints('boxes')}",
        "input=photos",
        detector,
        "pictures=[graph]",
        "output=out",
    )
    assert re.search(r"b\.png: .*a library's fault", vrdzoo.get_error("predict", *arguments))
    assert {"a.png", "c.png"} <= {line["id"] for line in read_lines("out/predictions.jsonl")}
    assert len(list(Path("out/pictures").iterdir())) == 2


def test_an_interrupted_run_does_not_read_its_own_pictures(vrdzoo, checkpoints, detector, monkeypatch):
    for name in ("a.png", "pictures/b.png"):
        write_image(Path(name))
    arguments = ("predict", f"checkpoint={checkpoints('boxes')}", "input=.", detector, "pictures=[scene]")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(
            "vrdzoo.workflows.prediction_output.relocate_scene", Mock(side_effect=KeyboardInterrupt)
        )
        vrdzoo(*arguments)
    assert list(Path("runs").glob("*/pictures/*.png"))
    vrdzoo(*arguments)
    (predictions,) = Path("runs").glob("*/predictions.jsonl")
    assert [line["id"] for line in read_lines(predictions)] == ["a.png", "pictures/b.png"]
