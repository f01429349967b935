"""Prediction decodes each image once, in threads, and stores none of its features."""

import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile
from support import read_lines
from torchvision.io import read_file

from vrdzoo import load
from vrdzoo.backbones.cache import FeatureCache
from vrdzoo.inference.detectors.hub_detector import Detector
from vrdzoo.inference.preloading import decode_pixels, map_ahead
from vrdzoo.structures.image import LazyImage


def write_jpegs(count):
    Path("images").mkdir()
    for index in range(count):
        pixels = np.random.default_rng(index).integers(256, size=(30, 40, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((400, 300)).save(f"images/{index}.jpg")
    return sorted(Path("images").iterdir())


@pytest.mark.parametrize("name", ["onepass", "lpga", "rvl_bert"])
def test_predict_decodes_each_image_once_and_caches_none(
    vrdzoo, checkpoints, yolos_detector, monkeypatch, name
):
    checkpoint = checkpoints(name)
    paths = write_jpegs(3)
    decode_counts = Counter()
    load_pixels = ImageFile.ImageFile.load

    def count_decodes(image):
        decode_counts[Path(image.filename).name] += bool(image.tile)
        return load_pixels(image)

    def count_reads(path):
        decode_counts[Path(path).name] += 1
        return read_file(path)

    monkeypatch.setattr("vrdzoo.inference.preloading.read_file", count_reads)
    monkeypatch.setattr(ImageFile.ImageFile, "load", count_decodes)
    arguments = (f"checkpoint={checkpoint}", f"detector={yolos_detector}", "threshold=0", "cache=cache")
    vrdzoo("predict", *arguments, "input=images", "output=out")
    assert all(scene["relations"] for scene in read_lines("out/predictions.jsonl"))
    assert decode_counts == {path.name: 1 for path in paths}
    assert not [source for source, _, _ in FeatureCache("cache").list_sources() if "mean=" in source]


def test_a_truncated_file_is_named_and_spares_the_others(vrdzoo, checkpoints, yolos_detector):
    truncated_path = write_jpegs(3)[1]
    truncated_path.write_bytes(truncated_path.read_bytes()[:5000])
    arguments = (f"checkpoint={checkpoints('lpga')}", f"detector={yolos_detector}", "input=images")
    assert "1.jpg: not a readable image" in vrdzoo.get_error("predict", *arguments, "output=out")
    assert [scene["id"] for scene in read_lines("out/predictions.jsonl")] == ["0.jpg", "2.jpg"]


def test_detected_boxes_score_as_given_ones_exactly_in_fp32_and_nearly_by_default(
    checkpoints, yolos_detector, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (path,) = write_jpegs(1)
    for precision, tolerance in ((32, 1e-7), ("auto", 1e-3)):
        head = load(checkpoints("onepass"), precision=precision)
        detected = head.predict(path, detector=yolos_detector, threshold=0)
        confidence = np.prod([item.score for item in detected.objects])
        expected = head.predict(path, *zip(*((x.box, x.label) for x in detected.objects), strict=True))
        assert len(detected.objects) == 2
        assert [x.score for x in detected.relations] == pytest.approx(
            [confidence * x.score for x in expected.relations], abs=tolerance
        )


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {"subsampling": 2}),
        ("RGB", {"progressive": True, "subsampling": 0}),
        ("RGB", {"format": "PNG"}),
        ("RGB", {"exif": b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0"}),
        ("L", {}),
        ("CMYK", {}),
    ],
    ids=["plain", "progressive", "misnamed", "rotated", "gray", "cmyk"],
)
@pytest.mark.parametrize("min_size", [None, 100])
def test_decoded_pixels_are_those_of_pillow(tmp_path, monkeypatch, mode, options, min_size):
    monkeypatch.chdir(tmp_path)
    Image.open(write_jpegs(1)[0]).convert(mode).save("a.jpg", **options)
    image = LazyImage("a.jpg")
    assert image.size() == ((300, 400) if "exif" in options else (400, 300))
    assert np.array_equal(decode_pixels(image, min_size), image.open(min_size))


def test_a_detector_is_moved_to_its_device_once(checkpoints, yolos_detector, monkeypatch):
    devices = []
    monkeypatch.setattr(
        Detector,
        "find_candidates",
        lambda self, examples, device: devices.append(device) or [[]] * len(examples),
    )
    load(checkpoints("boxes")).predict(Image.new("RGB", (64, 48)), detector=yolos_detector)
    assert len(devices) == 1  # a check against no ground truth would first run it on the CPU


def test_map_ahead_keeps_the_order_bounds_its_lead_and_stops_its_threads():
    consumed = []
    thread_count = threading.active_count()
    results = map_ahead(lambda value: -value, (consumed.append(x) or x for x in range(1000)), lookahead=4)
    assert [next(results) for _ in range(3)] == [0, -1, -2]
    assert len(consumed) == 3 + 4
    results.close()
    assert threading.active_count() == thread_count
