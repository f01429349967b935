"""Zero-shot detectors, stored detections, and the `detector_labels` setting."""

import json
import shutil
import string
from pathlib import Path

import layouts
import pytest
import torch
import transformers
import yaml
from layouts import write_image, write_json
from PIL import Image
from support import build_scene, build_tiny_detr, find_metric, read_lines, write_lines
from torchvision.ops import batched_nms

from vrdzoo import InputError, load
from vrdzoo.inference.detectors.factory import build_detection_source, compute_detector_fingerprint
from vrdzoo.inference.detectors.hub_detector import NMS_IOU_THRESHOLD
from vrdzoo.inference.detectors.validation import bind_detections
from vrdzoo.inference.detectors.zero_shot import ZeroShotDetector
from vrdzoo.structures.example import Example, build_example
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.scene import Scene, Vocabulary
from vrdzoo.workflows.evaluate import evaluate
from vrdzoo.workflows.train import train

CPU = torch.device("cpu")
NO_LABELS = Vocabulary((), ())
DATA_ARGUMENTS = ("data=jsonl", "data.root=data")


@pytest.fixture(scope="module")
def owl_directory(tmp_path_factory):
    """Return a directory with a tiny random model in each of the subdirectories OwlViT and Owlv2."""
    directory = tmp_path_factory.mktemp("owl")
    tokens = ["!", *string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    token_ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.CLIPTokenizer(token_ids, [], pad_token="!")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    for architecture in ("OwlViT", "Owlv2"):
        torch.manual_seed(0)
        config = getattr(transformers, f"{architecture}Config")(
            text_config=sizes | {"vocab_size": len(tokens), "max_position_embeddings": 24},
            vision_config=sizes | {"image_size": 64, "patch_size": 16},
            projection_dim=16,
        )
        model = getattr(transformers, f"{architecture}ForObjectDetection")(config)
        for weight in (*model.box_head.parameters(), *model.class_head.parameters()):
            torch.nn.init.normal_(weight, std=0.1)  # the default saturates every box and score
        processor = getattr(transformers, f"{architecture}ImageProcessor")(size={"height": 64, "width": 64})
        for component in (model, processor, tokenizer):
            component.save_pretrained(directory / architecture)
    return directory


@pytest.mark.parametrize("architecture", ["OwlViT", "Owlv2"])
def test_zero_shot_detections_equal_transformers_and_labels_are_encoded_once(
    owl_directory, tmp_path, architecture
):
    write_image(tmp_path / "a.png")
    image = Image.open(tmp_path / "a.png").convert("RGB")
    labels = ["cat", "teddy bear", "ox"]
    model_directory = owl_directory / architecture
    processor = getattr(transformers, f"{architecture}Processor").from_pretrained(model_directory)
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(model_directory)
    outputs = model(**processor(text=[labels], images=image, padding=True, return_tensors="pt"))
    (expected,) = processor.post_process_grounded_object_detection(outputs, 0.3, [image.size[::-1]])
    nms_indices = batched_nms(expected["boxes"], expected["scores"], expected["labels"], NMS_IOU_THRESHOLD)
    in_image_indices = [index for index in nms_indices if expected["boxes"][index, 1] < image.height]
    has_boxes_in_padding = len(in_image_indices) < len(nms_indices)
    assert in_image_indices and has_boxes_in_padding == (architecture == "Owlv2")

    detector = build_detection_source(model_directory, 0.3, ["Cat", *labels], NO_LABELS, None)
    getattr(detector.model, architecture.lower()).text_model = None  # encoding text again would now raise
    with torch.autocast("cpu", torch.bfloat16):
        (objects,) = detector([build_example(image, [], [])], CPU)
    for item, index in zip(objects, in_image_indices, strict=True):
        expected_box = expected["boxes"][index].clamp(min=0).minimum(torch.tensor(image.size * 2))
        assert item.label == labels[expected["labels"][index]]
        assert item.box == pytest.approx(expected_box.tolist(), abs=0.06)
        assert item.score == pytest.approx(expected["scores"][index].item(), abs=1e-5)


@pytest.mark.parametrize("library", ["timm", "transformers"])
@torch.no_grad()
def test_a_resnet_detector_with_folded_batch_norms_equals_transformers(tmp_path, library):
    model = build_tiny_detr(library)
    processor = transformers.DetrImageProcessor(size={"height": 128, "width": 160})
    for batch_norm_buffer in model.model.backbone.buffers():
        batch_norm_buffer.uniform_(0.5, 1)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    write_image(tmp_path / "a.png")
    example = build_example(tmp_path / "a.png", [], [])
    detector = build_detection_source(tmp_path, 0.0, None, NO_LABELS, None, 32)
    assert not list(detector.model.buffers())
    expected = model(**processor(images=example.photo.open(), return_tensors="pt"))
    actual = detector.model(detector.preprocessor.normalize(detector._load_resized_image(example)[None]))
    assert torch.allclose(actual.encoder_last_hidden_state, expected.encoder_last_hidden_state, atol=1e-3)
    expected_score = expected.logits.softmax(2)[..., :-1].max().item()
    assert detector([example], CPU)[0][0].score == pytest.approx(expected_score, abs=1e-4)


def test_a_size_suffix_sets_the_input_size(tmp_path, owl_directory):
    build_tiny_detr("transformers").save_pretrained(tmp_path)
    transformers.DetrImageProcessor().save_pretrained(tmp_path)
    examples = [build_example(Image.new("RGB", (width, 30)), [], []) for width in (40, 90)]
    sizes_by_name = {tmp_path: [(800, 1066), (444, 1333)], f"{tmp_path}:120": [(120, 160), (66, 199)]}
    for name, expected_sizes in sizes_by_name.items():
        detector = build_detection_source(name, 0.0, None, NO_LABELS, None)
        assert [detector._load_resized_image(example).shape[:2] for example in examples] == expected_sizes

    names = [tmp_path, f"{tmp_path}:120", f"{tmp_path}:160"]
    old_fingerprints = {compute_detector_fingerprint(name, None) for name in names}
    (tmp_path / "more.json").write_text("{}")
    new_fingerprints = {compute_detector_fingerprint(name, None) for name in names}
    assert len(old_fingerprints | new_fingerprints) == 6

    errors_by_name = {
        f"{tmp_path}:9": "a size of 64 to 2000",
        f"{owl_directory}/OwlViT:128": "fixed input size",
    }
    for name, message in errors_by_name.items():
        with pytest.raises(InputError, match=message):
            build_detection_source(name, 0.0, ["cat"], None, None)


def read_predicted_labels(directory):
    scenes = read_lines(f"{directory}/predictions.jsonl")
    return {item["label"] for scene in scenes for item in scene["objects"]}


def read_threshold(directory):
    return yaml.safe_load(Path(directory, "config.yaml").read_text())["threshold"]


@pytest.fixture
def run_predict(vrdzoo, checkpoints):
    """Return a function that runs `vrdzoo predict` on one image."""
    write_image(Path("a.png"))

    def predict_image(*arguments, run=vrdzoo):
        return run("predict", f"checkpoint={checkpoints('boxes')}", "input=a.png", *arguments)

    return predict_image


def test_a_zero_shot_detector_uses_the_head_labels_or_detector_labels(
    run_predict, checkpoints, owl_directory
):
    detector_argument = f"detector={owl_directory}/OwlViT"
    run_predict(detector_argument, "output=default")
    assert set() < read_predicted_labels("default") <= set(load(checkpoints("boxes")).vocabulary.objects)
    assert read_threshold("default") == ZeroShotDetector.default_threshold
    long_label = "a label that is longer than the model can read"
    run_predict(detector_argument, f"detector_labels=['{long_label}']", "output=custom")
    assert read_predicted_labels("custom") == {long_label}
    run_predict(detector_argument, "threshold=0.99", "output=strict")
    assert not read_predicted_labels("strict")


def test_train_evaluate_and_prepare_accept_detector_labels(vrdzoo, owl_directory):
    write_image(Path("data/a.png"))
    write_lines("data/train.jsonl", [build_scene("t")])
    write_lines("data/test.jsonl", [build_scene("a", [(0, "on", 1), (0, "on", 2)], image="a.png")])
    shutil.copy("data/test.jsonl", "detections.jsonl")
    stored_arguments = (*DATA_ARGUMENTS, "protocols=[phrase]", "detector=detections.jsonl")
    vrdzoo("train", "model=frequency", *stored_arguments, "detector_labels=[person,hat]", "output=run")
    vrdzoo(
        "evaluate", "checkpoint=run/best.ckpt", *stored_arguments, "detector_labels=[bike,hat]", "output=out"
    )
    assert (find_metric("run")["hits"], find_metric("out")["hits"]) == (1, 0)
    evaluate_arguments = ("evaluate", "checkpoint=run/best.ckpt", *DATA_ARGUMENTS, "protocols=[phrase]")
    vrdzoo(*evaluate_arguments, f"detector={owl_directory}/Owlv2", "output=zero_shot")
    assert read_threshold("zero_shot") == ZeroShotDetector.default_threshold
    shutil.copytree(owl_directory / "OwlViT", "no_tokenizer", ignore=shutil.ignore_patterns("tokenizer.json"))
    assert "no tokenizer files" in vrdzoo.get_error("prepare", *evaluate_arguments, "detector=no_tokenizer")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("detector=dino", "of type grounding-dino"),
        ("detector=empty", "must be an object detector"),
        ("detector=dino threshold=2", "Bad setting for threshold"),
        ("detector=empty detector_labels=[]", "detector_labels is a list"),
        ("detector=empty detector_labels=[3]", "detector_labels is a list"),
    ],
)
def test_invalid_detector_settings_are_errors(vrdzoo, run_predict, arguments, message):
    Path("empty").mkdir()
    write_lines("dino/config.json", [{"model_type": "grounding-dino"}])
    assert message in run_predict(*arguments.split(), "output=out", run=vrdzoo.get_error)
    assert not Path("out").exists()


def test_labels_need_a_detector_and_a_zero_shot_detector_needs_labels(owl_directory):
    with pytest.raises(InputError, match="needs a detector"):
        build_detection_source(None, 0.7, ["cat"], NO_LABELS, None)
    with pytest.raises(InputError, match="Add detector_labels"):
        build_detection_source(owl_directory / "OwlViT", 0.1, None, NO_LABELS, None)


def read_detections(path, images, threshold=0.0, labels=None, categories=None):
    """Return the (label, box, score) lists for scenes of 200 x 100 pixels. `images` maps ids to paths."""
    source = build_detection_source(path, threshold, labels, NO_LABELS, None)
    bind_detections(source, images, categories or {})
    scenes = [
        Scene(id=image_id, image=image_path, width=200, height=100, objects=[], relations=[])
        for image_id, image_path in images.items()
    ]
    detections = source([Example(scene, LazyImage(scene.image)) for scene in scenes], CPU)
    return [[(item.label, item.box, item.score) for item in objects] for objects in detections]


def build_coco_result(image_id, category_id=3, score=0.5):
    return {"image_id": image_id, "category_id": category_id, "bbox": [10, 20, 30, 40], "score": score}


def test_coco_results_take_labels_from_an_annotation_file_or_the_dataset(tmp_path):
    path = tmp_path / "detections.json"
    images = {"1": "a.jpg", "2": "b.jpg"}
    box = (10, 20, 40, 60)
    write_json(path, [build_coco_result(1, 0, 0.2) | {"bbox": [0, 0, 5, 5]}, build_coco_result(1)])
    with pytest.raises(InputError, match=r"category_id\(s\) 0, 3"):
        read_detections(path, images)
    dataset_categories = {"0": "cat", "3": "dog"}
    assert read_detections(path, images, categories=dataset_categories) == [
        [("dog", box, 0.5), ("cat", (0, 0, 5, 5), 0.2)],
        [],
    ]
    assert read_detections(path, images, 0.3, categories=dataset_categories) == [[("dog", box, 0.5)], []]
    old_fingerprint = compute_detector_fingerprint(path, None)
    categories = [{"id": 3, "name": "Ox"}, {"id": 0, "name": "hen"}]
    write_json(
        tmp_path / "annotations.json", {"categories": categories, "images": [{"id": 1, "file_name": "b.jpg"}]}
    )
    assert read_detections(path, images, labels=["ox"], categories=dataset_categories) == [
        [],
        [("ox", box, 0.5)],
    ]
    assert compute_detector_fingerprint(path, None) != old_fingerprint
    write_json(tmp_path / "other.json", {"categories": [{"id": 3, "name": "yak"}]})
    with pytest.raises(InputError, match="conflicting category ids"):
        read_detections(path, images)


def test_coco_results_match_file_stems_instead_of_ids(tmp_path):
    path = tmp_path / "detections.json"
    write_json(path, [build_coco_result(2, score=0.1), build_coco_result(7, score=0.2)])
    detections = read_detections(path, {"1": "val/0002.jpg", "2": "val/0007.jpg"}, categories={"3": "dog"})
    assert [objects[0][2] for objects in detections] == [0.1, 0.2]
    write_json(path, [build_coco_result("a", score=index / 200) for index in range(150)])
    (objects,) = read_detections(path, {"1": "a.jpg"}, categories={"3": "dog"})
    assert (len(objects), objects[-1][2]) == (100, 0.25)
    with pytest.raises(InputError, match="could be any of 1, 2"):
        read_detections(path, {"1": "x/a.jpg", "2": "y/a.jpg"}, categories={"3": "dog"})


@pytest.fixture
def yolo_directory(tmp_path):
    (tmp_path / "labels/val").mkdir(parents=True)
    (tmp_path / "data.yaml").write_text("path: .\nnames:\n  0: Person\n  1: no\n")
    return tmp_path / "labels/val"


def test_yolo_boxes_are_scaled_to_pixels(yolo_directory):
    (yolo_directory / "a.b.txt").write_text(
        "1 .25 .5 0.25 5e-1 0.4\r\n\r\n0 .5 .5 1 1 0.9\r\n" * 2, "utf-8-sig"
    )
    (yolo_directory / "c.TXT").write_text("0 .5 .5 .5 .5")
    (yolo_directory / "d.txt").touch()
    images = {"1": "x/a.b.jpg", "2": "c.png", "3": "d.jpg", "4": "e.jpg"}
    first_objects = [("person", (0, 0, 200, 100), 0.9), ("no", (25, 25, 75, 75), 0.4)]
    assert read_detections(yolo_directory, images) == [
        first_objects,
        [("person", (50, 25, 150, 75), None)],
        [],
        [],
    ]
    old_fingerprint = compute_detector_fingerprint(yolo_directory, None)
    (yolo_directory.parent / "classes.txt").write_text("cat\ndog\n")
    assert [label for label, *_ in read_detections(yolo_directory, images)[0]] == ["cat", "dog"]
    assert compute_detector_fingerprint(yolo_directory, None) != old_fingerprint
    with pytest.raises(InputError, match="directory of one split"):
        read_detections(yolo_directory.parent, images)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 .5 .5 .1 .1", "class 2 is not in"),
        ("0 50 50 10 10", "not in fractions"),
        ("0 .5 .5 .1 .1 17", "track"),
        ("0 .1 .1 .2 .1 .2 .2 .1 .2", "9 numbers"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
    ],
)
def test_an_invalid_yolo_line_is_reported_with_its_number(yolo_directory, line, message):
    (yolo_directory / "a.txt").write_text(f"0 .5 .5 .1 .1\n{line}")
    with pytest.raises(InputError, match=rf"a\.txt, line 2: .*{message}"):
        read_detections(yolo_directory, {"1": "a.jpg"})


def test_ground_truth_boxes_give_equal_metrics_as_yolo_labels_and_coco_results(tmp_path, yolo_directory):
    layouts.coco(tmp_path / "data")
    data = {"name": "coco", "root": tmp_path / "data"}
    (tmp_path / "data.yaml").write_text("names: [bike, person]")
    for image_id in range(8, 14):  # six of the eight test images
        (yolo_directory / f"{image_id}.txt").write_text(
            "0 0.1875 0.6875 0.25 0.375\n1 0.78125 0.25 0.3125 0.25"
        )
    annotations = json.loads((tmp_path / "data/test/_annotations.coco.json").read_text())["annotations"]
    results = [annotation | {"score": 0.1} for annotation in annotations if annotation["image_id"] < 14]
    write_json(tmp_path / "detections.json", results)
    options = {"protocols": ["relationship"], "k": [3], "pixels": False}
    yolo_records = train({"name": "frequency"}, data, tmp_path / "run", detector=yolo_directory, **options)
    coco_records = evaluate(
        tmp_path / "run/best.ckpt", data, tmp_path / "out", detector=tmp_path / "detections.json", **options
    )
    assert yolo_records == coco_records and (yolo_records[0]["hits"], yolo_records[0]["total"]) == (6, 8)
