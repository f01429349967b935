"""The gate that weighs a network's visual features by how well they generalize."""

import pytest
import torch
from pytorch_lightning import Trainer
from support import BENCHMARKED, build_training_batch, compute_logits
from torch import nn
from torch.nn import functional as F

from vrdzoo import ShapesDataModule
from vrdzoo.nn.visual_gate import VisualGate
from vrdzoo.structures.batch import ImageFlags
from vrdzoo.structures.example import Example

IMAGE_COUNT = 256


@pytest.mark.parametrize("is_informative", [True, False])
def test_the_gate_stays_open_only_for_features_that_generalize(is_informative):
    """With more features than images, either kind can fit the training labels exactly."""
    torch.manual_seed(0)
    labels = torch.randint(2, (IMAGE_COUNT,)).float()
    features = torch.randn(IMAGE_COUNT, 300) + 0.3 * is_informative * (2 * labels[:, None] - 1)
    indices = torch.arange(IMAGE_COUNT)
    flags = ImageFlags(torch.ones(IMAGE_COUNT, dtype=torch.bool), indices % 4 == 0)
    layer, gate = nn.Linear(300, 1), VisualGate(rate=10)
    optimizer = torch.optim.Adam([*layer.parameters(), *gate.parameters()], 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(gate(layer(features), flags, indices)[:, 0], labels).backward()
        optimizer.step()
    assert gate.weight > 1 if is_informative else gate.weight < 0.1


@pytest.mark.parametrize(
    ("name", "settings", "visual_layer"),
    [
        ("onepass", {}, "visual_projection.1"),
        ("lpga", {}, "reduce"),
        ("lpga", {"backbone_pass": "crop"}, "trunk.0"),
        ("rvl_bert", {}, "visual_embeddings.project"),
    ],
)
def test_an_image_trains_either_the_gate_or_the_visual_layers(
    tiny, monkeypatch, name, settings, visual_layer
):
    data = ShapesDataModule(images=24)
    head = tiny.head(name, data.vocabulary, **settings).train()
    parameters = [head.network.visual_gate.logit, head.network.get_submodule(visual_layer).weight]
    for is_held_out in (True, False):
        monkeypatch.setattr("vrdzoo.data.collation.is_held_out", lambda scene, value=is_held_out: value)
        batch, targets = build_training_batch(head, list(data.examples("train"))[:4])
        gradients = torch.autograd.grad(head.loss(batch, targets), parameters)
        assert [bool(gradient.any()) for gradient in gradients] == [is_held_out, not is_held_out]


@pytest.mark.parametrize("name", BENCHMARKED)
def test_a_closed_gate_hides_the_image(tiny, name):
    data = ShapesDataModule(images=24)
    head = tiny.head(name, data.vocabulary).eval()
    example, other = list(data.examples("train"))[:2]
    other.scene = example.scene
    for logit, is_equal in ((0, False), (-100, True)):
        head.network.visual_gate.logit.data.fill_(logit)
        logits = [compute_logits(head, (x, [(0, 1)])) for x in (example, other)]
        assert torch.allclose(*logits, rtol=0, atol=1e-6) == is_equal


@pytest.mark.parametrize("flip", [None, False])
def test_a_gated_head_drops_some_images_and_flips_only_their_scenes(tiny, flip):
    data = ShapesDataModule(images=24)
    head = tiny.head("lpga", data.vocabulary, flip=flip)
    head.trainer = Trainer(accelerator="cpu", logger=False)
    example = data.examples("train")[0]
    batch, _ = head.build_collator("train")(
        [Example(example.scene, example.photo, (seed,)) for seed in range(200)]
    )
    has_pixels = batch.image_flags.has_pixels
    assert has_pixels.float().mean() == pytest.approx(0.7, abs=0.1)
    boxes = batch.boxes.view(200, -1, 4)
    is_flipped = (boxes != torch.tensor([item.box for item in example.scene.objects])).any(2).any(1)
    assert torch.equal(is_flipped, ~has_pixels & (flip is None))
    assert not any(image.flipped for image in batch.photos)


@pytest.mark.parametrize(
    ("settings", "is_scaled"),
    [
        ({}, True),
        ({"language": False}, False),
        ({"channel_attention": False}, False),
        ({"language": False, "visual_gate": False}, True),
    ],
)
def test_lpga_does_not_scale_down_its_only_evidence_of_the_objects(tiny, settings, is_scaled):
    network = tiny.head("lpga", ShapesDataModule(images=24).vocabulary, **settings).network
    assert (network.visual_scale is not None) == is_scaled
