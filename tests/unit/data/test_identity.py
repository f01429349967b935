"""Leakage detection: copies of an image match, even re-encoded or with pixels=false; others do not."""

import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from layouts import build_task, write_json
from PIL import Image
from support import QUICK, build_scene, find_metric, read_lines, read_record, write_lines

from vrdzoo import InputError
from vrdzoo.data.registry import open_reader
from vrdzoo.data.validation import count_trained_images, find_training_errors
from vrdzoo.models.registry import resolve_checkpoint
from vrdzoo.storage.checkpoint import read_checkpoint

DATA_ARGUMENTS = ("data=jsonl", "data.root=data")


def draw_frame(seed, shift=0):
    """Return a textured image, panned by `shift` pixels."""
    low_resolution_pixels = np.random.default_rng(seed).integers(256, size=(12, 20, 3), dtype=np.uint8)
    return Image.fromarray(low_resolution_pixels).resize((320, 192)).crop((shift, 0, 256 + shift, 192))


def write_split(path, frames, **save_options):
    """Write a scene file and its images. `frames` maps an image path to (image, offset of the first box)."""
    lines = []
    for name, (image, box_offset) in frames.items():
        image_path = Path(path).parent / name
        image_path.parent.mkdir(parents=True, exist_ok=True)
        image.save(image_path, **save_options)
        scene = build_scene(None, image=name)
        scene["objects"][0]["box"][2] += box_offset
        lines.append(scene)
    write_lines(path, lines)


def open_jsonl(root, pixels):
    return open_reader({"name": "jsonl", "root": root, "val_fraction": 0}, pixels, None)


@pytest.mark.parametrize(
    ("copy_path", "pixels"),
    [
        pytest.param("elsewhere/{}.png", True, id="moved"),
        pytest.param("elsewhere/{}.png", False, id="moved-without-pixels"),
        pytest.param("images/{}.jpg", True, id="reencoded"),
        pytest.param("images/{}.jpg", False, id="reencoded-without-pixels"),
        pytest.param("copies/copy-of-{}.webp", True, id="renamed-and-reencoded"),
    ],
)
def test_copy_of_training_image_in_test_split_is_detected(tmp_path, copy_path, pixels):
    training_frames = {f"images/{index}.png": (draw_frame(index), index) for index in range(4)}
    write_split(tmp_path / "data/train.jsonl", training_frames)
    training_record = open_jsonl(tmp_path / "data", pixels).build_training_record()
    frames = {copy_path.format(2): (draw_frame(2), 2), "images/new.png": (draw_frame(9), 9)}
    for root in ("data", "other"):
        write_split(tmp_path / root / "test.jsonl", frames, quality=70)
    (error,) = find_training_errors(open_jsonl(tmp_path / "data", pixels))
    assert f"images/2.png (as {copy_path.format(2)})" in error
    assert "new.png" not in error
    with pytest.raises(InputError, match="trained on 1 test image"):
        count_trained_images(open_jsonl(tmp_path / "other", pixels), "test", training_record)


@pytest.mark.parametrize("pixels", [True, False])
@pytest.mark.parametrize(
    ("shifts", "box_offsets"),
    [((0, 1), (0, 1)), ((0, 1), (0, 0)), ((0, 0, 0), (0, 0, 0))],
    ids=["moving boxes", "copied boxes", "static scene"],
)
def test_neighboring_frames_are_distinct(tmp_path, shifts, box_offsets, pixels):
    frames = []
    for index, (shift, box_offset) in enumerate(zip(shifts, box_offsets, strict=True)):
        noise = np.random.default_rng(index).normal(0, 3, (192, 256, 1))
        noisy_pixels = np.array(draw_frame(0, shift)) + noise
        image = Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8))
        frames.append((f"frame{index}.png", (image, box_offset)))
    write_split(tmp_path / "train.jsonl", dict(frames[:-1]))
    write_split(tmp_path / "test.jsonl", dict(frames[-1:]))
    data = open_jsonl(tmp_path, pixels)
    assert list(find_training_errors(data)) == []
    assert count_trained_images(data, "test", data.build_training_record()) == 0


def test_different_pixels_override_equal_names_and_annotations(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_split(tmp_path / f"{split}.jsonl", {f"{split}/0.png": (draw_frame(seed), 0)})
    data = open_jsonl(tmp_path, pixels=True)
    assert list(find_training_errors(data)) == []
    assert count_trained_images(data, "test", data.build_training_record()) == 0


@pytest.mark.parametrize("pixels", [True, False])
def test_ready_model_detects_its_training_scenes(shared, tmp_path, pixels):
    vrd = open_reader({"name": "vrd", "root": shared / "data/vrd"}, False, None)
    training_scene = next(scene for scene in vrd.official["train"] if scene.relations)
    draw_frame(0).resize(map(int, training_scene.size)).save(tmp_path / "a.jpg")
    line = msgspec.to_builtins(training_scene) | {"image": "a.jpg"}
    write_lines(tmp_path / "test.jsonl", [line])
    training_record = read_checkpoint(resolve_checkpoint(None)).training_record
    with pytest.raises(InputError, match="trained on 1 test image"):
        count_trained_images(open_jsonl(tmp_path, pixels), "test", training_record)


def test_onnx_file_stores_training_record_and_checksum(vrdzoo):
    write_lines("data/train.jsonl", [build_scene("a"), build_scene("b", [(1, "near", 0)])])
    write_lines("data/test.jsonl", [build_scene("c", [(2, "on", 0)])])
    vrdzoo(
        "train", "model=vtranse", "pixels=false", *DATA_ARGUMENTS, "data.val_fraction=0", *QUICK, "output=run"
    )
    vrdzoo("export", "checkpoint=run/best.ckpt", "labels=[person,bike,hat]", "output=onnx")
    Path("data/train.jsonl").rename("training-scenes.jsonl")
    vrdzoo("evaluate", "checkpoint=onnx/model.onnx", *DATA_ARGUMENTS, "output=out")
    assert find_metric("out", metric="zero_shot_recall")["total"] == 1
    shutil.copy("training-scenes.jsonl", "data/test.jsonl")
    assert "trained on 2 test image" in vrdzoo.get_error(
        "evaluate", "checkpoint=onnx/model.onnx", *DATA_ARGUMENTS
    )

    content = bytearray(Path("onnx/model.onnx").read_bytes())
    weights = torch.load("run/best.ckpt")["state_dict"]["model.network.translations.bias"].numpy().tobytes()
    content[content.index(weights)] ^= 1  # Flip one bit of a weight.
    Path("damaged.onnx").write_bytes(content)
    assert "is damaged" in vrdzoo.get_error("evaluate", "checkpoint=damaged.onnx", *DATA_ARGUMENTS)


def build_tasks(image_indices):
    """Return Label Studio tasks without ids."""
    return [
        build_task(index) | {"id": None, "data": {"image": f"/data/local-files/?d=shots/{index}.png"}}
        for index in image_indices
    ]


def list_split_ids(root):
    splits = open_reader({"name": "label_studio", "root": root}, False, None).splits
    return {split: [scene.name for scene in scenes] for split, scenes in splits.items()}


def test_seeded_split_does_not_depend_on_which_image_files_exist(tmp_path):
    write_json(tmp_path / "export.json", build_tasks(range(20)))
    ids_without_images = list_split_ids(tmp_path)
    (tmp_path / "shots").mkdir()
    for index in range(20):
        Image.new("RGB", (128, 64)).save(tmp_path / f"shots/{index}.png")
    assert list_split_ids(tmp_path) == ids_without_images
    assert len(ids_without_images) == 3


def test_seeded_split_excludes_duplicates_of_held_out_images_from_training(vrdzoo):
    Path("data").mkdir()
    for index in range(20):
        for name in (f"{index}.png", f"upload-{index}.png"):
            draw_frame(index).resize((128, 64)).save(f"data/{name}")
    names = [f"{prefix}{index}.png" for prefix in ("", "", "upload-") for index in range(20)]
    tasks = [build_task(task_id) | {"data": {"image": name}} for task_id, name in enumerate(names)]
    write_json(Path("data/export.json"), tasks)
    vrdzoo("convert", "data=label_studio", "data.root=data", "output=scenes")
    train_images = {scene["image"] for scene in read_lines("scenes/train.jsonl")}
    test_images = {scene["image"] for scene in read_lines("scenes/test.jsonl")}
    assert test_images
    assert train_images.isdisjoint(test_images)
    vrdzoo("train", "model=vtranse", "data=label_studio", "data.root=data", *QUICK, "output=out")
    assert read_record("out")["overlap"] == {}
