"""The comparison of pairs with texts, and the loss under which predicates do not compete."""

import math
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from support import HEADS, build_scene, compute_scores, write_lines
from torch.nn import functional as F

from vrdzoo import ShapesDataModule, load
from vrdzoo.backbones.cache import FeatureCache
from vrdzoo.backbones.siglip import PairPooling, compute_cell_coverage, encode_prompts
from vrdzoo.storage.checkpoint import save_tensors
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.example import list_all_pairs
from vrdzoo.tasks.ranking import SigmoidRanking


def test_coverage_has_x_along_the_columns_and_is_never_empty():
    assert compute_cell_coverage(torch.tensor([0.25, 0.0, 1.0, 0.5]), 2).tolist() == pytest.approx(
        [0.5, 1, 0, 0]
    )
    for point in ([0, 0], [1, 1], [0.5, 0.5]):
        assert compute_cell_coverage(torch.tensor(point * 2).float(), 14).sum() > 0


@torch.no_grad()
def test_pooling_a_pair_is_siglips_own_pooling_of_the_patches_under_it(tiny):
    head = transformers.SiglipVisionModel.from_pretrained(tiny.directory / "siglip").head
    torch.nn.init.normal_(head.attention.in_proj_bias)
    maps, pooling = torch.randn(2, 32, 4, 4, generator=torch.manual_seed(0)), PairPooling(head, 4)
    boxes = torch.tensor([[[0, 0, 0.5, 0.25], [0.75, 0.5, 1, 1]]])  # two cells each
    under = maps[1].flatten(1).T[[0, 1, 11, 15]]
    actual = pooling(pooling.encode_patches(maps), torch.tensor([1]), boxes)
    assert torch.allclose(actual, F.normalize(head(under[None])), atol=1e-5)


@pytest.mark.parametrize("at_once", [3, 512])  # the values are projected last, or first
def test_a_cpu_pools_a_pair_and_its_reverse_once_and_as_a_graph_does(tiny, monkeypatch, at_once):
    monkeypatch.setattr("vrdzoo.backbones.siglip.PAIR_CHUNK_SIZE", at_once)
    head, generator = (
        transformers.SiglipVisionModel.from_pretrained(tiny.directory / "siglip").head,
        torch.manual_seed(0),
    )
    torch.nn.init.normal_(head.attention.in_proj_bias)
    pooling, maps = PairPooling(head, 4), torch.randn(3, 32, 4, 4, generator=generator, requires_grad=True)
    boxes = torch.rand(7, 2, 2).sort(1).values.flatten(1)[list_all_pairs(7)].repeat(2, 1, 1)
    images, rows = torch.tensor([2] * 42 + [0] * 42), []

    def pool_with_gradient():
        pooled = pooling(pooling.encode_patches(maps), images, boxes)
        return pooled, torch.autograd.grad(pooled[:, 0].sum(), maps)[0]

    with patch("torch.compiler.is_compiling", return_value=True):
        reference = pool_with_gradient()
    pooling.net.mlp.register_forward_hook(lambda _, __, output: rows.append(len(output)))
    torch.testing.assert_close(pool_with_gradient(), reference, atol=1e-4, rtol=0)
    assert sum(rows) == 42


@torch.no_grad()
def test_text_vectors_are_those_of_the_full_model(tiny):
    directory = tiny.directory / "siglip"
    texts = transformers.AutoTokenizer.from_pretrained(directory)(
        ["on", "next to"], padding="max_length", max_length=48, return_tensors="pt"
    )
    full_model = transformers.SiglipModel.from_pretrained(directory)(
        texts["input_ids"], torch.zeros(1, 3, 32, 32)
    )
    actual = encode_prompts(["on", "next to"], str(directory), Hub(), FeatureCache())
    assert torch.allclose(actual, full_model.text_embeds, atol=1e-3)


@pytest.mark.parametrize("name", HEADS)
def test_each_head_adds_the_comparison_and_stores_none_of_siglip(tiny, tmp_path, monkeypatch, name):
    data = ShapesDataModule(images=24)
    head, example = tiny.head(name, data.vocabulary, backbone="siglip").eval(), data.examples("test")[0]
    actual = compute_scores(head, example, list_all_pairs(3))
    save_tensors(head.checkpoint(), tmp_path / "head.ckpt")
    assert [key for key in head.state_dict() if "prompt_similarity" in key] == [
        "model.network.prompt_similarity.scale"
    ]
    monkeypatch.setattr("vrdzoo.training.network_head.encode_prompts", None)  # the checkpoint has them
    assert np.array_equal(compute_scores(load(tmp_path / "head.ckpt"), example, list_all_pairs(3)), actual)
    head.network.prompt_similarity.scale.data.zero_()
    assert np.abs(compute_scores(head, example, list_all_pairs(3)) - actual).max() > 0.01


def test_the_independent_loss_by_hand():
    task = SigmoidRanking(["a", "b"], 1.0, 8, 8)
    chances = torch.tensor([[0.2, 0.9, 0.6], [0.7, 0.5, 0.5]])  # unrelated, a, b
    logits = chances.logit() + torch.tensor([0, task.logit_offset, task.logit_offset])
    targets = torch.tensor(
        [[0.0, 2, 1], [1, 0, 0]]
    )  # a repeated row counts once; the second pair is unrelated
    expected = -math.log(0.9 * 0.6) - 0.5 * math.log(0.8 * 0.7) / 2
    assert task.compute_loss(logits, None, targets).item() == pytest.approx(expected, rel=1e-5)
    assert task.decode(logits, None, torch.zeros(2))[0].tolist() == pytest.approx([0.8, 0.9, 0.6])


@pytest.mark.parametrize(("more", "expected"), [((), 1), (("model.predicate_loss=softmax",), 0.5)])
def test_two_true_predicates_do_not_compete_by_default(vrdzoo, more, expected):
    rows = ((0, "hold", 1), (0, "look at", 1), (2, "on", 0))
    for split in ("train", "test"):
        write_lines(f"{split}.jsonl", [build_scene(f"{split}{n}", rows) for n in range(16)])
    overrides = ("data=jsonl", "data.root=.", "data.val_fraction=0", "model.negatives=0", "model.epochs=40")
    vrdzoo(
        "train",
        "model=onepass",
        "model.members=1",
        "model.lr=0.01",
        "pixels=false",
        *overrides,
        *more,
        "output=out",
    )
    objects = build_scene("a")["objects"]
    actual = load("out/best.ckpt").predict(
        None, [x["box"] for x in objects], [x["label"] for x in objects], k=3
    )
    pair = {x.predicate: x.score for x in actual.relations if (x.subject, x.object) == (0, 1)}
    assert pair == pytest.approx({"hold": expected, "look at": expected, "on": 0}, abs=0.15)
