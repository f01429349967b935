"""From a dataset with its own labels to a detector: the export of its boxes, and the checks of a detector."""

import json
import re
import shlex
import textwrap
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image, ImageOps
from support import QUICK, REPOSITORY, build_scene, get_shapes_lines, read_lines, read_record, write_lines

from vrdzoo import InputError, JsonlDataModule, load

DATA = ("data=jsonl", "data.root=data")
RED_BOX = [10, 5, 30, 15]


@pytest.fixture
def shapes_files(vrdzoo):
    for split in ("train", "test"):
        write_lines(f"data/{split}.jsonl", get_shapes_lines(split))


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_exported_boxes_are_a_perfect_detector(vrdzoo, checkpoints, shapes_files, format):
    vrdzoo("convert", *DATA, f"format={format}", "output=boxes")
    if format == "coco":
        annotations = json.loads(Path("boxes/test/_annotations.coco.json").read_text())["annotations"]
        Path(detector := "boxes/test/results.json").write_text(
            json.dumps([x | {"score": 1} for x in annotations])
        )
        validation_images = Path("boxes/valid").glob("*.png")
    else:
        detector = "boxes/labels/test"
        validation_images = Path(
            "boxes", yaml.safe_load(Path("boxes/data.yaml").read_text())["val"]
        ).iterdir()
    expected_names = {Path(scene.image).name for scene in JsonlDataModule("data").splits["val"]}
    assert {path.name for path in validation_images} == expected_names != set()
    arguments = (f"checkpoint={checkpoints('boxes')}", *DATA, "protocols=[sgdet]", f"detector={detector}")
    assert "The detector found 100.00%" in vrdzoo("evaluate", *arguments)
    assert "already holds" in vrdzoo.get_error("convert", *DATA, f"format={format}", "output=boxes")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("upright", [True, False])
def test_exported_boxes_cover_their_objects_after_any_rotation(vrdzoo, orientation, upright):
    pixels = np.zeros((40, 60, 3), np.uint8)
    pixels[RED_BOX[1] : RED_BOX[3], RED_BOX[0] : RED_BOX[2]] = (255, 0, 0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Path("data").mkdir()
    Image.fromarray(pixels).save("data/a.png", exif=exif)
    annotated_image = (
        ImageOps.exif_transpose(Image.open("data/a.png")) if upright else Image.fromarray(pixels)
    )
    objects = [{"label": "red", "box": annotated_image.getbbox()}]
    write_lines("data/test.jsonl", [{"image": "a.png", "objects": objects, "relations": []}])
    Path("data/dataset.json").write_text(json.dumps({"upright": upright}))

    vrdzoo("convert", *DATA, "format=yolo", "output=yolo")
    image = ImageOps.exif_transpose(Image.open("yolo/images/test/a.png"))
    center, size = np.loadtxt("yolo/labels/test/a.txt")[1:].reshape(2, 2) * image.size
    assert [*center - size / 2, *center + size / 2] == pytest.approx(image.getbbox(), abs=0.01)

    vrdzoo("convert", *DATA, "format=coco", "output=coco")
    x, y, width, height = json.loads(Path("coco/test/_annotations.coco.json").read_text())["annotations"][0][
        "bbox"
    ]
    image = Image.open("coco/test/a.png")
    assert (x, y, x + width, y + height) == image.getbbox() == ImageOps.exif_transpose(image).getbbox()


def test_images_with_one_name_are_kept_apart_and_scenes_of_one_image_are_merged(vrdzoo):
    for index, directory in enumerate("ab"):
        Path("data", directory).mkdir(parents=True)
        Image.new("RGB", (60, 40), (index, 0, 0)).save(f"data/{directory}/1.png")
    scenes = [("a", ["cat"]), ("b", ["dog"]), ("a", ["cat", "hat"])]
    write_lines(
        "data/test.jsonl",
        [build_scene(n, [], labels, image=f"{x}/1.png") for n, (x, labels) in enumerate(scenes)],
    )
    assert "2 images, 3 boxes" in vrdzoo("convert", *DATA, "format=yolo", "output=out")
    assert len(list(Path("out/images/test").iterdir())) == 2
    Path("data/b/1.png").unlink()
    assert "1.png: no such image file" in vrdzoo.get_error("convert", *DATA, "format=coco", "output=failed")
    assert "jsonl, coco or yolo" in vrdzoo.get_error("convert", *DATA, "format=voc", "output=failed")
    assert not Path("failed").exists()


def test_the_detectors_recall_counts_objects_with_the_right_label_and_box(vrdzoo, checkpoints):
    truth = build_scene("a", [(0, "darker than", 1)], ["a", "b", "c", "d"])
    write_lines("data/test.jsonl", [truth])
    write_lines("found.jsonl", [build_scene("a", [], ["a", "wrong", "c"])])
    arguments = (f"checkpoint={checkpoints('boxes')}", *DATA, "protocols=[sgdet]", "detector=found.jsonl")
    vrdzoo("evaluate", *arguments, "output=out")
    assert read_record("out")["detector_recall"] == 50


def test_the_default_detector_must_know_the_heads_labels_unless_it_is_named(
    vrdzoo, checkpoints, yolos_detector, monkeypatch
):
    for module in ("workflows.predict", "inference.api"):
        monkeypatch.setattr(f"vrdzoo.{module}.DEFAULT_DETECTOR", str(yolos_detector))
    Image.new("RGB", (60, 40)).save("a.png")
    command = ("predict", f"checkpoint={checkpoints('boxes')}", "input=a.png")
    assert "knows 0 of this head's 3 labels" in vrdzoo.get_error(*command)
    with pytest.raises(InputError, match="zero-shot detector"):
        load(checkpoints("boxes")).predict("a.png")
    vrdzoo(*command, f"detector={yolos_detector}")

    write_lines("data/train.jsonl", [build_scene("a", labels=["cat", "teddy bear", "sofa"])])
    vrdzoo("train", "model=frequency", *DATA, "split=train", "output=run")
    assert load("run/best.ckpt").predict("a.png").objects


def test_the_documented_path_runs_on_shapes(vrdzoo, shapes_files, yolos_detector):
    text = (REPOSITORY / "docs/own-labels.md").read_text()
    text = text.replace("data=label_studio data.root=MY_DATA", " ".join(DATA))
    convert, train, predict = (
        shlex.split(line) for line in re.findall(r"^ +vrdzoo (.*)", text, re.MULTILINE)
    )
    script = textwrap.dedent(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    vrdzoo(*convert)
    exec(script.replace("facebook/detr-resnet-50", str(yolos_detector)).replace("= 50", "= 2"), {})
    vrdzoo(*train, *QUICK)
    Path("boxes/test").rename("photos")
    vrdzoo(*predict, "threshold=0")
    labels = {item["label"] for scene in read_lines("graphs/predictions.jsonl") for item in scene["objects"]}
    assert set() < labels <= {"circle", "square", "diamond"}
