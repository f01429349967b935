"""Each network is tensors in and tensors out, and the loader does the rest."""

import copy
import os
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from support import (
    HEADS,
    QUICK,
    build_training_batch,
    compute_logits,
    compute_scores,
    mark_slow,
    read_record,
    read_results,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from vrdzoo import InputError, ShapesDataModule, Vocabulary, load
from vrdzoo.backbones.bert import TokenEncoder
from vrdzoo.backbones.vision import VisionBackbone
from vrdzoo.inference import predictor
from vrdzoo.inference.selection import TripletSelection
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.batch import map_tensors
from vrdzoo.structures.example import PairQuery, build_example, list_all_pairs
from vrdzoo.structures.image import LazyImage

VOCABULARY = Vocabulary(("circle", "square"), ("on", "under", "next to"))
RELEASED = {
    "regions": "released",
    "mask_form": "released",
    "classifier": "released",
    "ordered_regions": False,
    "visual_layers": None,
    "mask_width": None,
}
FORMS = [
    *((name, {"pixels": pixels}) for name in HEADS for pixels in (True, False)),
    ("rvl_bert", RELEASED),
    ("rvl_bert", {"res5": False}),
    ("lpga", {"backbone_pass": "crop"}),
    *((name, {"backbone": "siglip"}) for name in HEADS),
]
QUICK_GRAPH_FORMS = [
    ("rvl_bert", {"pixels": True}),
    ("lpga", {"pixels": True}),
    ("onepass", {"backbone": "siglip"}),
]
each_form = pytest.mark.parametrize(("name", "settings"), FORMS, ids=str)
# Motifs keeps its LSTMs, which torch neither compiles as one graph nor exports at a dynamic length.
each_graph = pytest.mark.parametrize(
    ("name", "settings"),
    [x if x in QUICK_GRAPH_FORMS else mark_slow(*x) for x in FORMS if x[0] != "motifs"],
    ids=str,
)


def build_random_example(objects, size=(90, 60)):
    rng = np.random.default_rng(objects)
    corners = rng.uniform(0, 30, (objects, 2))
    labels = [("circle", "a longer name", "square", "person", "hat")[n % 5] for n in range(objects)]
    image = rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    return build_example(image, np.hstack([corners, corners + rng.uniform(5, 30, (objects, 2))]), labels)


def build_network_inputs(head, *counts):
    queries = [PairQuery(build_random_example(n, (60 + 8 * n, 70)), list_all_pairs(n)) for n in counts]
    return map_tensors(head.network_inputs(head.build_predictor().build_batch(queries)), torch.Tensor.clone)


@each_form
def test_forward_and_backward_on_the_meta_device(tiny, name, settings):
    head = tiny.head(name, VOCABULARY, **settings)
    network = copy.deepcopy(head.network).to("meta").train()
    actual = network(**map_tensors(build_network_inputs(head, 3, 4), lambda x: x.to("meta")))
    actual.sum().backward()
    assert actual.shape == (18, 4)
    assert all(x.grad is not None for x in network.parameters() if x.requires_grad)


@each_graph
def test_one_graph_serves_training(tiny, name, settings):
    torch.compiler.reset()
    head = tiny.head(name, VOCABULARY, **settings).train()
    eager, compiled = (
        copy.deepcopy(head.network),
        torch.compile(head.network, fullgraph=True, backend="aot_eager"),
    )
    given, actual = build_network_inputs(head, 3, 4), []
    for network in (eager, compiled):
        torch.manual_seed(0)
        actual.append(network(**given))
        actual[-1].square().sum().backward()
    assert torch.allclose(*actual, atol=1e-5)
    for a, b in zip(eager.parameters(), head.network.parameters(), strict=True):
        assert a.grad is None or torch.allclose(a.grad, b.grad, rtol=1e-3, atol=1e-4)


@each_graph
@torch.no_grad()
def test_export_takes_other_numbers_of_images_objects_and_pairs(tiny, name, settings):
    head = tiny.head(name, VOCABULARY, **settings).eval()
    given, other = build_network_inputs(head, 3, 4), build_network_inputs(head, 7, 2, 5)
    dynamic = tree_map(
        lambda x, y: (
            None
            if x is None
            else {n: torch.export.Dim.DYNAMIC for n in range(x.ndim) if x.shape[n] != y.shape[n]}
        ),
        given,
        other,
    )
    exported = torch.export.export(head.network, (), given, dynamic_shapes=dynamic).module()
    expected = compute_logits(
        head, *((build_random_example(n, (60 + 8 * n, 70)), list_all_pairs(n)) for n in (7, 2, 5))
    )
    assert torch.allclose(exported(**other), expected, atol=1e-5)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = [], set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        output = operator(*arguments, **options or {})
        self.names.append(operator.overloadpacket.__name__)
        self.dtypes |= {x.dtype for x in tree_leaves(output) if isinstance(x, torch.Tensor)}
        return output


@each_form
def test_a_step_reads_nothing_back_and_needs_no_float64(tiny, monkeypatch, name, settings):
    data = ShapesDataModule(images=24)
    head = tiny.head(name, data.vocabulary, **settings).train()
    examples = [data.examples("train")[index] for index in range(3)]
    with head.cache.disable():
        batch = build_training_batch(head, examples)
    head.cache.max_bytes = 0  # storing a feature copies it to the host
    # No operator shows these calls. SigLIP's pooling makes one, but only for tensors that are on a CPU.
    read_back_calls = []
    for method in ("tolist", "numpy") if settings.get("backbone") != "siglip" else ():
        monkeypatch.setattr(torch.Tensor, method, lambda _, method=method: read_back_calls.append(method))
    with Operators() as used:
        head.loss(*batch).backward()
    assert not read_back_calls
    assert not {"_local_scalar_dense", "nonzero", "_unique2", "unique_dim"} & set(used.names)
    assert torch.float64 not in used.dtypes  # Apple's MPS has none


@pytest.mark.parametrize("model", [*HEADS, "rvl_bert pixels=false"])
def test_with_workers_the_training_process_decodes_and_tokenises_nothing(vrdzoo, monkeypatch, model):
    def record_calls(original):
        def call(*arguments):
            with Path("calls").open("a") as file:
                print(os.getpid(), file=file)
            return original(*arguments)

        return call

    monkeypatch.setattr(LazyImage, "open", record_calls(LazyImage.open))
    monkeypatch.setattr(TokenEncoder, "encode_text", record_calls(TokenEncoder.encode_text))
    monkeypatch.setattr("vrdzoo.workflows.scoring.TIMED_IMAGES", 0)
    monkeypatch.setattr("vrdzoo.workflows.cache_estimate.log_cache_estimate", lambda *_: None)
    vrdzoo("train", *f"model={model}".split(), "data.images=12", "data.workers=1", "cache=own", *QUICK)
    callers = set(Path("calls").read_text().split())
    assert callers and str(os.getpid()) not in callers


@pytest.mark.parametrize(
    "name", [*map(mark_slow, ("rvl_bert", "lpga", "motifs", "vtranse")), "onepass", "language_boxes"]
)
def test_compile_compiles_the_training_and_changes_no_metric(vrdzoo, monkeypatch, name):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(
        "vrdzoo.nn.compilation._compile_function", lambda x: compile(x, dynamic=True, backend=backend)
    )
    for compiled in (False, True):
        vrdzoo(
            "train",
            f"model={name}",
            "data.images=12",
            f"model.compile={compiled}",
            *QUICK,
            f"output={compiled}",
        )
        assert bool(graphs) == compiled
    assert read_results("True") == read_results("False")
    assert read_record("True")["history"][0]["loss"] == pytest.approx(
        read_record("False")["history"][0]["loss"], rel=1e-4
    )


@pytest.mark.parametrize("name", HEADS)
def test_trainer_predict_agrees_with_predict(checkpoints, name):
    head, data = load(checkpoints(name), precision=32), ShapesDataModule(images=24)
    scenes = [
        x for group in pl.Trainer(logger=False, enable_progress_bar=False).predict(head, data) for x in group
    ]
    for actual, given in zip(scenes, data.examples("test"), strict=True):
        alone = head.predict(
            given.photo.source, *zip(*((x.box, x.label) for x in given.scene.objects), strict=True)
        )
        assert [x.score for x in actual.relations] == pytest.approx(
            [x.score for x in alone.relations], abs=1e-5
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "pixels"),
    [*((x, y) for x in HEADS for y in (True, False)), ("frequency", False), ("language_boxes", False)],
)
def test_a_warm_head_moves_between_dtypes(checkpoints, name, pixels, dtype):
    head, given = load(checkpoints(name, pixels)), build_random_example(3, (400, 300))
    exact = compute_scores(head, given, list_all_pairs(3))
    assert compute_scores(head.to(dtype), given, list_all_pairs(3)) == pytest.approx(exact, abs=0.03)
    assert compute_scores(head.float(), given, list_all_pairs(3)) == pytest.approx(exact, abs=0.03)
    assert np.array_equal(
        compute_scores(load(checkpoints(name, pixels)), given, list_all_pairs(3)), exact
    )  # cache unharmed


@each_form
def test_chunking_gives_the_same_scores_and_gradients(tiny, monkeypatch, name, settings):
    head, dense_example = tiny.head(name, VOCABULARY, **settings).eval(), build_random_example(7)

    def compute_outputs():
        head.zero_grad()
        compute_logits(head, (dense_example, list_all_pairs(7))).square().sum().backward()
        gradients = torch.cat([x.grad.flatten() for x in head.parameters() if x.grad is not None])
        return head.build_predictor().predict_examples([dense_example], TripletSelection(5, 2))[
            0
        ].relations, gradients

    unchunked, gradients = compute_outputs()
    monkeypatch.setattr(head, "chunk", 4)
    monkeypatch.setattr(predictor, "MAX_UNPRUNED_PAIRS", 6)
    for limit in (
        "models.onepass.layers.EDGE_CHUNK_SIZE",
        "models.rvl_bert.network.MASK_CHUNK_SIZE",
        "backbones.bert.MAX_STORED_ACTIVATIONS",
    ):
        monkeypatch.setattr(f"vrdzoo.{limit}", 3)
    chunked, again = compute_outputs()
    assert [x.score for x in chunked] == pytest.approx([x.score for x in unchunked], abs=1e-5)
    assert torch.allclose(again, gradients, rtol=1e-3, atol=1e-3 * gradients.abs().max())


def save_backbone(kind, directory):
    import timm
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    square = sizes | {"image_size": 32, "patch_size": 8}
    stages = {"hidden_sizes": [8, 8, 8, 16], "depths": [1] * 4}
    configs = {
        "vit": lambda: transformers.ViTConfig(**square),
        "clip": lambda: transformers.CLIPConfig(vision_config=square, text_config=sizes),
        "siglip": lambda: transformers.SiglipConfig(vision_config=square, text_config=sizes),
        "resnet": lambda: transformers.ResNetConfig(embedding_size=8, layer_type="basic", **stages),
        "swin": lambda: transformers.SwinConfig(embed_dim=8, depths=[1, 1], num_heads=[1, 1]),
    }
    if kind in configs:
        transformers.AutoModel.from_config(configs[kind]()).save_pretrained(directory)
    else:
        timm.models._hub.save_for_hf(timm.create_model(kind), directory, safe_serialization=True)
    return str(directory)


@pytest.mark.parametrize(
    ("kind", "stride", "channels"),
    [
        *((kind, 8, 16) for kind in ("vit", "clip", "siglip", "swin")),
        ("resnet", 32, 16),
        ("test_vit", 16, 64),
        ("test_convnext", 32, 64),
        mark_slow("swin_tiny_patch4_window7_224", 32, 768),
    ],
)
def test_any_vision_model_serves_every_head(tiny, tmp_path, kind, stride, channels):
    directory = save_backbone(kind, tmp_path)
    backbone = VisionBackbone(directory, Hub(), finetune=False)
    width, height = backbone.fixed_size or (96, 64)
    actual = backbone(torch.zeros(1, height, width, 3, dtype=torch.uint8))
    assert actual.shape == (1, channels, height // stride, width // stride)
    data = ShapesDataModule(images=24)
    for name in HEADS:
        head = tiny.head(
            name, data.vocabulary, backbone=directory, finetune_backbone=True, prompt=None
        ).train()
        head.loss(*build_training_batch(head, [data.examples("train")[0]])).backward()
        assert all(x.grad is not None for x in head.parameters() if x.requires_grad)
        assert any(x.requires_grad for x in head.backbone.parameters())


def test_a_text_model_is_no_backbone(tiny):
    with pytest.raises(InputError, match="does not output a spatial feature map"):
        VisionBackbone(str(tiny.directory / "bert"), Hub(), finetune=False)
