"""`data.allow_missing_images`: training scenes without their image files."""

import shutil
from pathlib import Path

import pytest
import torch
from support import QUICK, build_training_batch, get_shapes_lines, mark_slow, read_record, write_lines

from vrdzoo import JsonlDataModule, load
from vrdzoo.backbones.cache import FeatureCache
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import LazyImage

DATA = ("data=jsonl", "data.root=data")
ALLOW = "data.allow_missing_images=true"


@pytest.fixture
def missing_names(vrdzoo):
    """Write a dataset in which two thirds of the training images are missing, and return their names."""
    Path("data").mkdir()
    missing_names = set()
    for split in ("train", "test"):
        scenes = get_shapes_lines(split)
        for index, scene in enumerate(scenes):
            name = f"{split}{index}.png"
            if split == "train" and index % 3:
                missing_names.add(name)
            else:
                shutil.copy(scene["image"], f"data/{name}")
            scene.update(id=name, image=name)
        write_lines(f"data/{split}.jsonl", scenes)
    return missing_names


def count_cached_features():
    return sum(count for source, count, _ in FeatureCache("cache").list_sources() if "mean=" in source)


@pytest.mark.parametrize(
    "model",
    [
        ("model=rvl_bert", "protocols=[predicate,sgcls]", "data.batch_size=2"),
        ("model=lpga", "model.backbone_pass=crop"),
        mark_slow(("model=lpga",)),
        mark_slow(("model=onepass",)),
        mark_slow(("model=motifs", "protocols=[sgcls]", "data.batch_size=1")),
        mark_slow(("model=vtranse",)),
    ],
    ids=" ".join,
)
def test_a_run_learns_from_every_scene_and_counts_the_missing_images(vrdzoo, missing_names, model):
    vrdzoo("train", *model, *DATA, ALLOW, *QUICK, "output=out")
    assert read_record("out")["missing_images"] == len(missing_names)
    data = JsonlDataModule("data", allow_missing_images=True)
    assert missing_names < {scene.name for scene in data.splits["train"]}
    relation_count = sum(len(scene.relations) for scene in data.splits["train"])
    assert load("out/best.ckpt").predicate_counts.sum() == relation_count


def test_missing_images_cost_the_backbone_almost_nothing(vrdzoo, missing_names):
    vrdzoo("prepare", "train", "model=onepass", *DATA, ALLOW, "cache=cache")
    assert count_cached_features() == len(list(Path("data").glob("*.png"))) + 1


def test_only_training_images_may_be_missing_and_only_on_request(vrdzoo, missing_names):
    command = ("train", "model=lpga", *DATA, *QUICK, "output=out")
    assert ALLOW in vrdzoo.get_error(*command)
    assert "no such image file" in vrdzoo.get_error(*command, ALLOW, "split=train")
    Path("data/train0.png").write_text("corrupt")
    assert "train0.png: not a readable image" in vrdzoo.get_error(*command, ALLOW)
    Path("data/train0.png").unlink()
    Path("data/test0.png").rename("test0.png")
    assert "test0.png: no such image file" in vrdzoo.get_error(*command, ALLOW)
    Path("test0.png").rename("data/test0.png")
    for path in Path("data").glob("train*.png"):  # as after a wrong path
        path.unlink()
    assert "no such image file" in vrdzoo.get_error(*command, ALLOW)
    assert not Path("out").exists()


def test_validation_images_are_the_same_with_and_without_pixels(missing_names):
    names = [
        {
            x.name
            for x in JsonlDataModule(
                "data", allow_missing_images=True, pixels=pixels, val_fraction=0.5
            ).splits["val"]
        }
        for pixels in (True, False)
    ]
    assert names[0] == names[1]
    assert names[0] and names[0].isdisjoint(missing_names)


def test_a_placeholder_trains_neither_the_prompt_scale_nor_the_object_classifier(tiny, missing_names):
    data = JsonlDataModule("data", allow_missing_images=True)
    head = tiny.head("onepass", data.vocabulary, backbone="siglip", name_objects=True)
    example = data.examples("test")[0]
    parameters = [head.network.prompt_similarity.scale, head.model.object_classifier.weight]
    for image, is_trained in ((example.photo, True), (LazyImage.create_placeholder(), False)):
        batch, targets = build_training_batch(head, [Example(example.scene, image)])
        gradients = torch.autograd.grad(
            head.loss(batch, targets) + head.compute_object_loss(batch), parameters
        )
        assert [bool(gradient.any()) for gradient in gradients] == [is_trained] * 2
