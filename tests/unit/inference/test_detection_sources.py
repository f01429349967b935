"""Matching each type of detection source to the data, and the settings and validation that they share."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from layouts import convert_to_xywh, write_json
from PIL import ExifTags, Image, ImageOps
from support import build_scene, build_tiny_detr, find_metric, read_lines, read_record, write_lines

from vrdzoo import InputError, Vocabulary, load
from vrdzoo.inference.detectors.factory import build_detection_source
from vrdzoo.structures.example import build_example

IMAGE_IDS = {"1.jpg": 3, "2.jpg": 1, "3.jpg": 4, "4.jpg": 2}
LABELS = ("person", "helmet", "dog")  # no image has a dog
TRAIN_ARGUMENTS = (
    "train",
    "model=frequency",
    "data=coco",
    "data.root=data",
    "pixels=false",
    "protocols=[sgdet]",
)
CPU = torch.device("cpu")
NO_LABELS = Vocabulary((), ())


def get_ground_truth_boxes(file_name):
    left = 90 * (int(Path(file_name).stem) % 10)
    return [(left, 5, left + 40, 85), (left + 10, 5, left + 30, 20)]


def build_coco_file(image_ids, first_category_id):
    return {
        "images": [
            {"id": image_id, "file_name": name, "width": 900, "height": 100}
            for name, image_id in image_ids.items()
        ],
        "annotations": [
            {
                "id": index,
                "image_id": image_id,
                "category_id": first_category_id + index,
                "bbox": convert_to_xywh(box),
            }
            for name, image_id in image_ids.items()
            for index, box in enumerate(get_ground_truth_boxes(name))
        ],
        "categories": [
            {"id": category_id, "name": name} for category_id, name in enumerate(LABELS, first_category_id)
        ],
        "rel_annotations": [
            {"image_id": image_id, "subject_id": 0, "object_id": 1, "predicate_id": 1}
            for image_id in image_ids.values()
        ],
        "rel_categories": [{"id": 1, "name": "wear"}],
    }


def write_dataset(first_category_id=1, image_ids=IMAGE_IDS):
    write_json(Path("data/train.json"), build_coco_file({"15.jpg": 50, "16.jpg": 60}, first_category_id))
    write_json(Path("data/test.json"), build_coco_file(image_ids, first_category_id))


def write_results(get_keys, first_category_id=1, names=IMAGE_IDS):
    """Write the ground-truth boxes as COCO results, and return the `detector=` argument.

    `get_keys` maps a file name to the fields that identify its image in a result.
    """
    results = [
        get_keys(name)
        | {"category_id": first_category_id + index, "bbox": convert_to_xywh(box), "score": 0.9}
        for name in names
        for index, box in enumerate(get_ground_truth_boxes(name))
    ]
    write_json(Path("results/detections.json"), results)
    return "detector=results/detections.json"


def get_ultralytics_keys(name):
    return {"image_id": int(Path(name).stem), "file_name": name}


def test_results_match_by_file_name_and_ambiguous_image_ids_are_an_error(vrdzoo):
    write_dataset()
    assert "file_name" in vrdzoo.get_error(
        *TRAIN_ARGUMENTS, write_results(lambda name: {"image_id": int(name[0])})
    )
    vrdzoo(*TRAIN_ARGUMENTS, write_results(get_ultralytics_keys), "output=out")
    assert find_metric("out")["value"] == 100


def test_the_annotation_file_beside_results_overrides_the_dataset_ids(vrdzoo):
    write_dataset(image_ids={"11.jpg": 1, "12.jpg": 2, "13.jpg": 3, "14.jpg": 4})
    detector_ids = {"11.jpg": 2, "12.jpg": 3, "13.jpg": 4, "19.jpg": 1}  # it lacks one of the data's images
    write_json(Path("results/instances.json"), build_coco_file(detector_ids, 1))
    vrdzoo(
        *TRAIN_ARGUMENTS,
        write_results(lambda name: {"image_id": detector_ids[name]}, 1, detector_ids),
        "output=out",
    )
    assert find_metric("out")["value"] == 75 and read_record("out")["images_without_detections"] == 1


@pytest.mark.parametrize("first_result_id", [0, 1])
def test_ground_truth_boxes_select_zero_or_one_based_category_ids(vrdzoo, first_result_id):
    write_dataset(first_category_id=0)
    vrdzoo(*TRAIN_ARGUMENTS, write_results(get_ultralytics_keys, first_result_id), "output=out")
    assert find_metric("out")["value"] == 100


def test_ambiguous_category_ids_are_an_error_without_ground_truth(vrdzoo, checkpoints):
    for name in IMAGE_IDS:
        Image.new("RGB", (900, 100)).save(name)
    arguments = (
        "predict",
        f"checkpoint={checkpoints('boxes')}",
        "input=.",
        write_results(get_ultralytics_keys),
    )
    write_json(Path("results/names.json"), build_coco_file({}, 0))
    assert "'helmet' by the categories" in vrdzoo.get_error(*arguments)
    write_json(Path("results/names.json"), build_coco_file({}, 1))
    vrdzoo(*arguments, "output=out")
    objects = read_lines("out/predictions.jsonl")[0]["objects"]
    assert [item["label"] for item in objects] == ["person", "helmet"]


def write_scene_detections(convert_box=lambda box: box, labels=LABELS[:2], **fields):
    """Write the ground-truth boxes as a scene file, and return the `detector=` argument."""
    scenes = []
    for name, image_id in IMAGE_IDS.items():
        objects = [
            {"label": label, "box": convert_box(box), "score": score}
            for label, box, score in zip(labels, get_ground_truth_boxes(name), (0.9, 0.4), strict=True)
        ]
        scenes.append({"id": image_id, "objects": objects} | fields)
    return f"detector={write_lines('detections.jsonl', scenes)}"


@pytest.mark.parametrize(
    "corruption",
    [{"labels": ("helmet", "person")}, {"convert_box": lambda box: [value / 900 for value in box]}],
    ids=["labels", "boxes"],
)
def test_detections_that_overlap_no_ground_truth_are_an_error_before_training(vrdzoo, corruption):
    write_dataset()
    message = vrdzoo.get_error(*TRAIN_ARGUMENTS, write_scene_detections(**corruption), "output=out")
    assert "0 of a possible 8" in message and "off by one" in message and not Path("out").exists()


def test_a_model_whose_detections_overlap_no_ground_truth_is_an_error(vrdzoo, yolos_detector):
    write_dataset()
    for index, name in enumerate([*IMAGE_IDS, "15.jpg", "16.jpg"]):
        Image.new("RGB", (900, 100), (40 * index, 0, 0)).save(f"data/{name}")
    assert "Almost no detection" in vrdzoo.get_error(
        *TRAIN_ARGUMENTS, f"detector={yolos_detector}", "threshold=0"
    )


def test_scene_file_detections_are_thresholded_and_rescaled(vrdzoo):
    write_dataset()
    detector = write_scene_detections(lambda box: [value / 2 for value in box], width=450, height=50)
    vrdzoo(*TRAIN_ARGUMENTS, detector, "output=all")
    vrdzoo(*TRAIN_ARGUMENTS, detector, "threshold=0.5", "output=confident")
    assert (find_metric("all")["value"], find_metric("confident")["value"]) == (100, 0)
    assert "is 100 x 900 pixels there" in vrdzoo.get_error(
        *TRAIN_ARGUMENTS, write_scene_detections(width=100, height=900)
    )
    assert "gives the id '3' to 4.jpg" in vrdzoo.get_error(
        *TRAIN_ARGUMENTS, write_scene_detections(image="4.jpg")
    )


def test_a_run_that_ignored_the_threshold_of_a_scene_file_is_still_finished(vrdzoo):
    write_dataset()
    arguments = (*TRAIN_ARGUMENTS, write_scene_detections(), "output=out")
    vrdzoo(*arguments)
    Path("out/config.yaml").write_text(
        Path("out/config.yaml").read_text().replace("threshold: 0.0", "threshold: 0.7")
    )
    old_record = json.dumps({key: value for key, value in read_record("out").items() if key != "threshold"})
    Path("out/run.json").write_text(old_record)
    vrdzoo(*arguments)
    assert Path("out/run.json").read_text() == old_record


def test_a_monitored_detection_protocol_uses_the_detector(vrdzoo):
    write_dataset()
    write_json(Path("data/val.json"), build_coco_file({"7.jpg": 7, "8.jpg": 8}, 1))
    detector = write_results(get_ultralytics_keys, names=[*IMAGE_IDS, "7.jpg"])
    vrdzoo(*TRAIN_ARGUMENTS, detector, "monitor=sgdet/recall", "output=out")
    assert (read_record("out")["val_score"], find_metric("out")["value"]) == (50, 100)


@pytest.mark.parametrize("background", ["__background__", "N/A", "no object", "BG", "background"])
def test_background_and_second_labels_are_dropped(checkpoints, tmp_path, background):
    image_path = tmp_path / "a.png"
    Image.new("RGB", (100, 100)).save(image_path)
    label_directory = tmp_path / "labels"
    label_directory.mkdir()
    (label_directory / "classes.txt").write_text(f"{background}\ncat\ndog\nsofa")
    (label_directory / "a.txt").write_text(
        "0 .5 .5 1 1 .99\n2 .2 .2 .2 .2 .6\n1 .2 .2 .2 .2 .7\n3 .5 .5 .8 .8 .5"
    )
    predicted = load(checkpoints("boxes")).predict(image_path, detector=label_directory)
    assert [item.label for item in predicted.objects] == ["cat", "sofa"]


def test_predict_rejects_stored_boxes_that_are_not_in_pixels(vrdzoo, checkpoints):
    Image.new("RGB", (100, 100)).save("a.png")
    write_lines(
        "detections.jsonl", [{"image": "a.png", "objects": [{"label": "cat", "box": [0, 0, 0.5, 0.5]}]}]
    )
    arguments = (f"checkpoint={checkpoints('boxes')}", "input=a.png", "detector=detections.jsonl")
    assert "detections.jsonl, image a.png: every box lies between 0 and 1" in vrdzoo.get_error(
        "predict", *arguments
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_yolo_boxes_are_converted_when_the_dataset_ignores_exif_orientation(vrdzoo, checkpoints, orientation):
    stored_boxes = [(4, 2, 24, 12), (40, 20, 56, 44)]
    stored_image = Image.new("L", (64, 48))
    for value, box in enumerate(stored_boxes, 1):
        stored_image.paste(value, box)
    stored_image.getexif()[ExifTags.Base.Orientation] = orientation
    Path("data").mkdir()
    stored_image.save("data/a.png", exif=stored_image.getexif())
    upright_pixels = np.array(ImageOps.exif_transpose(Image.open("data/a.png")))
    lines = []
    for class_id in (0, 1):
        rows, columns = np.nonzero(upright_pixels == class_id + 1)
        x0, x1 = np.array([columns.min(), columns.max() + 1]) / upright_pixels.shape[1]
        y0, y1 = np.array([rows.min(), rows.max() + 1]) / upright_pixels.shape[0]
        lines.append(f"{class_id} {(x0 + x1) / 2} {(y0 + y1) / 2} {x1 - x0} {y1 - y0}\n")
    Path("labels").mkdir()
    Path("labels/a.txt").write_text("".join(lines))
    Path("labels/classes.txt").write_text("circle\nsquare")
    objects = [
        {"label": label, "box": box} for label, box in zip(("circle", "square"), stored_boxes, strict=True)
    ]
    write_lines(
        "data/test.jsonl", [build_scene("a", [(0, "darker than", 1)], image="a.png") | {"objects": objects}]
    )
    write_json(Path("data/dataset.json"), {"upright": False})
    options = (
        "data=jsonl",
        "data.root=data",
        "protocols=[sgdet]",
        "detector=labels",
        "save_predictions=true",
    )
    vrdzoo("evaluate", f"checkpoint={checkpoints('boxes')}", *options, "output=out")
    (predicted,) = read_lines("out/predictions.jsonl")
    assert np.allclose([item["box"] for item in predicted["objects"]], stored_boxes)


def test_a_padding_processor_does_not_distort_boxes(tmp_path):
    """The processor's own conversion of a training annotation gives the box that a perfect model predicts."""
    processor = transformers.DetrImageProcessor(
        size={"max_height": 96, "max_width": 96}, do_pad=True, pad_size={"height": 96, "width": 96}
    )
    image = Image.new("RGB", (480, 320))
    ground_truth_box = (100, 25, 300, 290)
    annotation = {
        "image_id": 0,
        "annotations": [{"bbox": convert_to_xywh(ground_truth_box), "category_id": 0, "area": 1}],
    }
    inputs = processor(images=image, annotations=annotation, return_tensors="pt")
    model = build_tiny_detr("transformers")
    model.bbox_predictor.layers[-1].weight.data.zero_()
    model.bbox_predictor.layers[-1].bias.data = inputs["labels"][0]["boxes"][0].logit()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    detector = build_detection_source(tmp_path, 0.0, None, NO_LABELS, None, 32)
    (objects,) = detector([build_example(image, [], [])], CPU)
    assert objects[0].box == pytest.approx(ground_truth_box, abs=0.2)
    logits = model(pixel_values=inputs["pixel_values"], pixel_mask=inputs["pixel_mask"]).logits
    assert objects[0].score == pytest.approx(logits.softmax(2)[..., :-1].max().item(), abs=1e-5)


def test_one_query_gives_one_object(tmp_path):
    config = transformers.ConditionalDetrConfig(
        backbone_config=build_tiny_detr("transformers").config.backbone_config,
        d_model=32,
        num_queries=1,
        encoder_layers=1,
        decoder_layers=1,
        num_labels=3,
    )
    transformers.ConditionalDetrForObjectDetection(config).save_pretrained(tmp_path)
    transformers.ConditionalDetrImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    detector = build_detection_source(tmp_path, 0.0, None, NO_LABELS, None)
    example = build_example(np.zeros((64, 64, 3)), [], [])
    (candidates,) = detector.find_candidates([example], CPU)
    assert len(candidates) == 3  # like RT-DETR, it scores each class of a query with an independent sigmoid
    assert [item.score for item in detector([example], CPU)[0]] == [max(item.score for item in candidates)]


def test_stored_detections_of_an_in_memory_image_are_an_error(checkpoints, tmp_path):
    path = write_lines(tmp_path / "detections.jsonl", [build_scene("a.png")])
    with pytest.raises(InputError, match="has no image of this data"):
        load(checkpoints("boxes")).predict(Image.new("RGB", (9, 9)), detector=path)
