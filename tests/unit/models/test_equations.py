"""The fast forms of the papers' equations, against their plain forms."""

import copy
import math

import msgspec
import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file
from support import build_scene, compute_logits
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from vrdzoo import Batch, Scene, Vocabulary
from vrdzoo.backbones.bert import FastDropout, PackedLayout, mask_phrase_tokens
from vrdzoo.backbones.pretrained import fold_batch_norms, replace_convolutions
from vrdzoo.backbones.regions import RegionBackbone
from vrdzoo.models.lpga.layers import Classifiers, encode_positions, normalize_mask
from vrdzoo.models.motifs.network import BiLSTM
from vrdzoo.models.motifs.transform import sort_objects
from vrdzoo.models.onepass.transform import list_edges
from vrdzoo.models.rvl_bert.layers import Classifier, MaskAttention, build_mask_targets
from vrdzoo.models.rvl_bert.settings import Settings
from vrdzoo.models.vtranse.network import VTransE
from vrdzoo.models.vtranse.settings import Settings as VTransESettings
from vrdzoo.models.vtranse.transform import VTransEInputs
from vrdzoo.nn.features import pad_feature_maps
from vrdzoo.nn.frequency_table import FrequencyTable
from vrdzoo.nn.pooling import align_boxes
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.example import PairQuery, build_example, list_all_pairs
from vrdzoo.tasks.ranking import SoftmaxRanking


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_lpga_position_features():
    features = encode_positions(torch.tensor([[10.0, 20, 30, 60]]), torch.tensor([[20.0, 40, 60, 120]]))
    plain = [0, 0, 0.4, 0.4, 0.16, 0.2, 0.2, 1, 1, 0.64, -0.25, -0.25, math.log(0.5), math.log(0.5)]
    assert features[0].tolist() == pytest.approx([value / math.hypot(*plain) for value in plain], abs=1e-6)


def test_lpga_equation_5_against_a_loop_over_predicates():
    classifiers, trunk = Classifiers(channels=6, class_count=4), torch.randn(2, 6, 7, 7)
    classifiers.bias.data.normal_()
    spatial, channel = normalize_mask(torch.randn(2, 4, 49)), normalize_mask(torch.randn(2, 4, 6))
    logits = classifiers(trunk, spatial, channel)
    for pair in range(2):
        for i in range(4):
            pooled = (spatial[pair, i].view(7, 7) * trunk[pair]).sum((1, 2))
            plain = classifiers.weight[i] @ (channel[pair, i] * pooled) + classifiers.bias[i]
            assert torch.allclose(logits[pair, i], plain, atol=1e-6)


def test_mask_attention_against_equations_5_to_8():
    attention, maps, words = MaskAttention(8, 6, 2, released=False), torch.randn(2, 196, 8), torch.randn(3, 6)
    images = torch.tensor([1, 0, 1])
    masks, attended = attention(attention.project_maps(maps), torch.tensor([0, 1, 1]), images, words)
    for n, image in enumerate(images):
        projected = attention.project(maps[image]).relu()
        raw = attention.score(attention.fuse[0](projected + words[n]).relu())
        mask = (raw - raw.min()) / (raw.max() - raw.min())
        assert torch.allclose(masks[n], mask[:, 0], atol=1e-5)
        assert torch.allclose(attended[n], (projected * mask).mean(0), atol=1e-5)


@pytest.mark.parametrize("share", [0.1, 0.75])
def test_fast_dropout_drops_its_fraction_of_every_column_and_keeps_the_mean(share):
    dropout, x = FastDropout(share), torch.ones(40_001, 4)
    actual = dropout(x)
    assert actual.unique().tolist() == pytest.approx([0, 1 / (1 - share)])
    assert (actual == 0).float().mean(0).tolist() == pytest.approx([share] * 4, abs=0.01)
    assert torch.allclose(actual.T.corrcoef(), torch.eye(4), atol=0.03)
    assert torch.equal(dropout.eval()(x), x)


def test_a_flat_map_gives_no_nan():
    attention = MaskAttention(8, 6, 2, released=False)
    masks, _ = attention(
        attention.project_maps(torch.ones(1, 196, 8)), torch.tensor([0]), torch.tensor([0]), torch.ones(1, 6)
    )
    assert masks.isfinite().all()


def test_mask_targets_have_x_along_the_columns_and_are_never_empty():
    wide, dot = build_mask_targets(torch.tensor([[0.5, 0, 1, 1 / 7], [1, 1, 1, 1]])).view(2, 14, 14)
    assert torch.equal(wide, F.pad(torch.ones(2, 7), (7, 0, 0, 12)))
    assert dot.nonzero().tolist() == [[13, 13]]


@torch.no_grad()
def test_the_packed_encoder_matches_transformers(tiny):
    head = tiny.head("rvl_bert", Vocabulary((), ("on",)), pixels=False).eval()
    bert, tokenizer, phrases = (
        head.network.bert,
        head.token_encoder.tokenizer,
        ["circle square", "a much longer phrase"],
    )
    words = head.token_encoder(phrases)
    layout = PackedLayout.from_mask(mask_phrase_tokens(words))
    plain = [
        bert.net(**tokenizer(text, "[MASK]", return_tensors="pt")).last_hidden_state[0] for text in phrases
    ]
    assert torch.allclose(bert(bert.embed_phrases(words), layout), torch.cat(plain), atol=1e-5)
    example = build_example(None, [[0, 0, 9, 9]] * 4, ["circle", "square", "a much", "longer phrase"])
    batch = head.build_predictor().build_batch([PairQuery(example, np.array([[0, 1], [2, 3]]))])
    mask_states = head.model.extract_pair_features(batch)
    assert torch.allclose(mask_states, torch.stack([states[-2] for states in plain]), atol=5e-3)
    assert tokenizer.mask_token_id not in head.token_encoder(["[MASK]"])


def test_bert_at_one_position_equals_the_full_output(tiny):
    bert = (
        tiny.head("rvl_bert", Vocabulary((), ("on",)), pixels=False, finetune_bert=True).eval().network.bert
    )
    last = list(bert.net.encoder.layer[-1].attention.self.parameters())
    for tensor in last:
        torch.nn.init.normal_(tensor, std=0.3)  # as they start, the biases are 0 and attention is even
    present = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 0, 1]]).bool()
    embedded, layout = torch.randn(2, 5, bert.width, requires_grad=True), PackedLayout.from_mask(present)
    one, all_positions = bert(embedded, layout, output_position=2), bert(embedded, layout)[[2, 6]]
    assert torch.allclose(one, all_positions, atol=1e-5)
    gradients = [torch.autograd.grad(x[:, 0].sum(), [embedded, *last]) for x in (one, all_positions)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("alpha", [0.0, 0.3, 1.0])
def test_equation_12_adds_with_the_weight_alpha(alpha):
    classifier = Classifier(6, 4, Settings(fusion="add", alpha=alpha, standardise=False)).eval()
    answer, spatial = torch.randn(2, 5, 6)
    plain = classifier.out(classifier.fuse[0](alpha * spatial + (1 - alpha) * answer).relu())
    assert torch.allclose(classifier(answer, spatial), plain, atol=1e-6)


@pytest.mark.parametrize("training", [False, True])
def test_pooling_on_padded_maps_equals_pooling_each_map_alone(training):
    maps = [torch.randn(3, *size, requires_grad=training) for size in ((4, 9), (7, 5), (7, 9))]
    boxes = torch.tensor([[0.3, 0.1, 1, 1], [0, 0.5, 1, 1], [0, 0, 0.4, 0.1]])
    pooled = align_boxes(pad_feature_maps(maps), boxes, torch.arange(3), 7)
    for item, box, actual in zip(maps, boxes, pooled, strict=True):
        corners = box * torch.tensor(item.shape[:0:-1] * 2)
        plain = torchvision.ops.roi_align(item[None], [corners[None]], 7, sampling_ratio=1, aligned=True)
        assert torch.allclose(actual, plain[0], atol=1e-5)


@pytest.fixture
def cpu_without_bf16(monkeypatch):
    monkeypatch.setattr("vrdzoo.backbones.convolutions.has_bf16", lambda _: False)


def test_a_cpu_with_bf16_keeps_torchs_convolutions(monkeypatch):
    monkeypatch.setattr("vrdzoo.backbones.convolutions.has_bf16", lambda _: True)
    assert replace_convolutions(conv := torch.nn.Conv2d(6, 4, 1)) is conv


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("count, height, width", [(1, 15, 20), (4, 7, 7), (2, 41, 65), (1, 1, 70)])
@torch.no_grad()
def test_winograd_is_the_convolution_with_fewer_products(cpu_without_bf16, bias, count, height, width):
    conv, x = torch.nn.Conv2d(128, 96, 3, padding=1, bias=bias), torch.randn(count, 128, height, width)
    with FlopCounterMode(display=False) as plain:
        reference_output = conv(x)
    faster = replace_convolutions(conv)
    assert torch.allclose(faster(x), reference_output, atol=2e-5)
    with FlopCounterMode(display=False) as fast:
        faster(x)
    assert fast.get_total_flops() < 0.6 * plain.get_total_flops() or height == 1


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("stride", [1, 2, (1, 3)])
@torch.no_grad()
def test_a_pointwise_convolution_is_one_matmul(cpu_without_bf16, bias, stride):
    conv, x = torch.nn.Conv2d(6, 4, 1, stride, bias=bias), torch.randn(2, 5, 7, 6).permute(0, 3, 1, 2)
    faster = replace_convolutions(conv)
    with FlopCounterMode(display=False) as counted:
        actual = faster(x)
    assert torch.allclose(actual, conv(x), atol=1e-5)
    assert torch.ops.aten.convolution not in counted.get_flop_counts()["Global"]
    assert faster(x.contiguous()).stride() == conv(x.contiguous()).stride()


def test_winograd_leaves_other_convolutions_and_gradients_to_torch(cpu_without_bf16):
    for options in (
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"padding": 0},
        {"padding_mode": "reflect"},
    ):
        conv = torch.nn.Conv2d(128, 64, 3, **{"padding": 1} | options)
        assert replace_convolutions(conv) is conv
    conv, x = torch.nn.Conv2d(128, 64, 3, padding=1), torch.randn(1, 128, 16, 16, requires_grad=True)
    assert torch.allclose(
        *(torch.autograd.grad(net(x).sum(), x)[0] for net in (conv, replace_convolutions(conv)))
    )


@torch.no_grad()
def test_res5_on_14_cells_is_dilated_and_follows_its_weights(cpu_without_bf16, tiny):
    backbone, pooled = (
        RegionBackbone(str(tiny.directory / "resnet"), Hub(), 14, False),
        torch.randn(2, 14, 14, 256),
    )
    for _ in range(2):
        plain = copy.deepcopy(backbone.net.layer4)
        for conv in (x for x in plain.modules() if getattr(x, "kernel_size", None) == (3, 3)):
            conv.dilation = conv.padding = (2, 2)
        reference_output = plain(pooled.permute(0, 3, 1, 2)).flatten(2).mT
        assert torch.allclose(backbone.compute_region_maps(pooled), reference_output, atol=1e-3)
        assert torch.allclose(backbone.compute_region_means(pooled), reference_output.mean(1), atol=1e-3)
        backbone.net.layer4[0].conv1.weight.neg_()
        backbone.mark_replaced()


@torch.no_grad()
def test_folding_batch_norms_changes_nothing(tiny):
    net, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 64, 64)
    net.load_state_dict(load_file(tiny.directory / "resnet/model.safetensors"))
    before = net(x)
    assert torch.allclose(fold_batch_norms(net)(x), before, atol=1e-4)
    assert not list(net.buffers())


@torch.no_grad()
def test_the_image_enters_bert_after_layers_that_read_the_words_alone(tiny):
    """Against transformers' own layers, run on one sequence at a time."""
    head = tiny.head("rvl_bert", Vocabulary(("circle",), ("on",)), visual_layers=1).eval()
    example = build_example(torch.rand(3, 40, 60), [[0, 0, 20, 20], [9, 9, 50, 30]], ["circle", "odd name"])
    bert, seen = head.network.bert, []
    bert.register_forward_hook(lambda _, arguments, answer: seen.append((arguments, answer)))
    compute_logits(head, (example, [[0, 1], [1, 0], [0, 0]]))
    (embedded, (present, _), *_), outputs = seen[-1]
    for row, names in enumerate(["circle odd name", "odd name circle", "circle circle"]):
        ids = torch.tensor([head.token_encoder.tokenizer(names, "[MASK]")["input_ids"]])
        segments = (torch.arange(ids.shape[1]) >= ids.shape[1] - 2).long()[None]
        start, first, _ = bert.net(ids, token_type_ids=segments, output_hidden_states=True).hidden_states
        x = bert.net.embeddings.LayerNorm(embedded[row, present[row]])[None]
        x[:, : ids.shape[1]] += first - start
        assert torch.allclose(outputs[row], bert.net.encoder.layer[1](x)[0, ids.shape[1] - 2], atol=1e-2)


@torch.no_grad()
def test_vtranse_scores_a_translation_between_two_projections():
    network = VTransE(
        VTransESettings(hidden=None, width=5), word_size=4, visual_channels=0, class_count=3
    ).eval()
    words, boxes = torch.randn(2, 4), torch.tensor([[0.1, 0.2, 0.3, 0.6], [0.2, 0.4, 0.6, 0.9]])
    locations = [
        [-0.2 / 0.4, -0.25 / 0.5, 0.2 / 0.4, 0.4 / 0.5],
        [0.2 / 0.2, 0.25 / 0.4, 0.4 / 0.2, 0.5 / 0.4],
    ]
    embeddings = []
    for role, word, (x, y, w, h) in zip(
        (network.subject_projection, network.object_projection), words, locations, strict=True
    ):
        features = torch.tensor([*(2 * word), math.asinh(2 * x), math.asinh(2 * y), math.log(w), math.log(h)])
        embeddings.append(
            torch.cat([role.feature_layer.weight, role.location_layer.weight], 1) @ features
            + role.feature_layer.bias
        )
    actual = network(VTransEInputs(words, boxes, torch.zeros(2).long()), torch.tensor([[0, 1]]))
    # Minus the squared distance from W_s x_s + t_p to W_o x_o, and a constant for each predicate.
    translations = network.translations.weight * 5 / 2
    distances = (embeddings[0] + translations - embeddings[1]).square().mean(1)
    expected = network.translations.bias + translations.square().mean(1) - distances
    assert torch.allclose(actual[0], expected, atol=1e-5)


@torch.no_grad()
def test_motifs_reads_each_image_from_left_to_right_as_torchs_bilstm_does():
    lefts = ([30, 0, 10], [5], [20, 40, 10, 0])
    examples = [build_example(None, [[x, 0, x + 9, 9] for x in item], ["a"] * len(item)) for item in lefts]
    batch = Batch.from_queries([PairQuery(example, list_all_pairs(0)) for example in examples])
    bilstm, x, reference = BiLSTM(3, 2, 0.0), torch.randn(8, 3), torch.nn.LSTM(3, 2, bidirectional=True)
    directions = zip(bilstm.directions, ("", "_reverse"), strict=True)
    reference.load_state_dict(
        {key + end: value for way, end in directions for key, value in way.state_dict().items()}
    )
    actual = bilstm(x, sort_objects(batch))
    for rows in ([1, 2, 0], [3], [7, 6, 4, 5]):
        assert torch.allclose(actual[rows], reference(x[rows])[0], atol=1e-6)


def test_the_frequency_bias_is_what_two_labels_add_to_the_overall_counts():
    task = SoftmaxRanking(("on", "ride"), 0, 9, 9)
    table, rows = FrequencyTable(("person", "bike", "hat"), task), [(0, "ride", 1)] * 2 + [(2, "on", 0)] * 6
    table.count_scenes([msgspec.convert(build_scene("a", rows), Scene)])
    ridden = [(0 + 4 * 0.75) / 6 / 0.75, (2 + 4 * 0.25) / 6 / 0.25]
    lift = table.compute_bias(torch.tensor([[0, 1], [1, 0], [3, 3]])).exp()
    assert lift.tolist() == [pytest.approx(x, abs=1e-3) for x in (ridden, [1, 1], [1, 1])]


def test_onepass_edges_are_all_pairs_within_each_image():
    object_counts = torch.tensor([3, 1, 0, 2])
    edges = list_edges(torch.repeat_interleave(object_counts), object_counts, 3)
    assert edges.tolist() == [[0, 1], [0, 2], [1, 0], [1, 2], [2, 0], [2, 1], [4, 5], [5, 4]]
