"""Padding and graph replay change no result. A GPU captures real graphs, and a CPU emulates them."""

import copy
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from graph_emulation import enable_static_shapes, list_read_backs
from PIL import Image
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback
from support import build_tiny_detr, build_training_batch, compute_logits, mark_slow, read_lines

from vrdzoo import Relation, ShapesDataModule, Vocabulary, VRDDataModule
from vrdzoo.backbones.cache import FeatureCache
from vrdzoo.backbones.device_features import device_features
from vrdzoo.backbones.padding import iterate_padded_batches
from vrdzoo.inference.detectors.factory import build_detection_source
from vrdzoo.inference.detectors.hub_detector import BATCH_SIZE
from vrdzoo.inference.detectors.preprocessing import DetectorPreprocessor
from vrdzoo.inference.predictor import GPU_DETECTION_WINDOW_SIZE
from vrdzoo.structures import cuda_graphs
from vrdzoo.structures.cuda_graphs import EAGER_CALL_COUNT, GraphCache
from vrdzoo.structures.example import build_example, list_all_pairs
from vrdzoo.structures.precision import disable_tf32
from vrdzoo.training import feature_memory

LABELS = ("person", "circle", "a long label", "square")
PREDICATES = ("on", "larger than", "near")
CALL_COUNT = EAGER_CALL_COUNT + 3  # the last two replay a graph that was captured on other inputs
HEAD_CASES = [
    ("onepass", {"backbone": "siglip"}),
    ("onepass", {"pixels": False, "predicate_loss": "softmax"}),
    ("onepass", {"pixels": False, "task": "judge"}),
    ("ready", {}),
    ("lpga", {}),
    ("rvl_bert", {}),
    ("rvl_bert", {"backbone": "siglip", "task": "judge"}),
    ("rvl_bert", {"pixels": False}),
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    """Static shapes are off until a test calls `enable_static_shapes`."""
    monkeypatch.setattr(cuda_graphs, "STATIC_SHAPE_DEVICE_TYPES", set())
    with disable_tf32():
        yield torch.device(request.param)


def build_examples(seed, count=3):
    """Return images of different sizes, with 2 to 5 objects and two relations each."""
    rng = np.random.default_rng(seed)
    examples = []
    for index in range(count):
        width, height = rng.integers(70, 120), rng.integers(40, 66)
        pixels = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((width, height))
        corners = np.sort(rng.random((rng.integers(2, 6), 2, 2)), 1) * [width, height]
        example = build_example(pixels, corners.reshape(-1, 4), rng.choice(LABELS, len(corners)).tolist())
        example.scene.relations = [
            Relation(0, PREDICATES[seed % 3], 1),
            Relation(1, PREDICATES[index % 3], 0),
        ]
        example.seed = (seed, index)
        examples.append(example)
    return examples


def build_head(tiny, name, settings, device):
    settings = dict(settings, cache_gb=0)
    head = tiny.head(name, Vocabulary(LABELS, PREDICATES, settings.pop("task", "rank")), **settings)
    for parameter in head.parameters():  # some start at 0, which would hide their inputs
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return head.to(device).eval()


def build_detr(library="transformers"):
    model = build_tiny_detr(library)
    for parameter in model.parameters():  # at the default scale, the outputs hardly depend on the image
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=2 * parameter[0].numel() ** -0.5)
    for batch_norm_buffer in model.model.backbone.buffers():
        batch_norm_buffer.uniform_(0.5, 1)
    return model


def remove_randomness(head):
    """Padding changes which random number each value gets."""
    for module in head.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if hasattr(module, "_add_noise"):
            module._add_noise = lambda *inputs: inputs if len(inputs) > 1 else inputs[0]
    head.network.dropout = head.network.feature_dropout = 0.0
    head.network.has_region_dropout = False


@pytest.mark.parametrize(("name", "settings"), HEAD_CASES)
@torch.no_grad()
def test_replayed_logits_equal_unpadded_ones(tiny, monkeypatch, device, name, settings):
    head = build_head(tiny, name, settings, device)
    predictor = head.build_predictor()
    queries = [
        list(map(head.task.build_prediction_query, build_examples(seed))) for seed in range(CALL_COUNT)
    ]
    expected = [head(predictor.build_batch(batch_queries)) for batch_queries in queries]
    enable_static_shapes(monkeypatch)
    for batch_queries, expected_logits in zip(queries, expected, strict=True):
        # Features are rounded to fp16, and a near tie may round the other way.
        torch.testing.assert_close(
            head(predictor.build_batch(batch_queries)), expected_logits, atol=3e-3, rtol=0
        )
    assert head.model.graphs.graphs and head.model.graphs.is_enabled
    assert not head.pixels or (head.backbone.graphs.graphs and head.backbone.graphs.is_enabled)


@pytest.mark.parametrize(("name", "settings"), HEAD_CASES)
def test_replayed_training_steps_equal_unpadded_ones(tiny, monkeypatch, device, name, settings):
    def train_head():
        head = build_head(tiny, name, settings, device).train()
        remove_randomness(head)
        optimizer = torch.optim.SGD([x for x in head.parameters() if x.requires_grad], lr=0.01)
        losses = []
        for seed in range(CALL_COUNT):
            batch, targets = build_training_batch(head, build_examples(seed))
            losses.append(head.loss(batch.to(device), targets.to(device)))
            optimizer.zero_grad()
            (losses[-1] / 2).backward()  # as with accumulate_grad_batches=2
            optimizer.step()
        return head, torch.stack(losses).detach()

    expected_head, expected_losses = train_head()
    enable_static_shapes(monkeypatch)
    head, losses = train_head()
    assert len(head.model.graphs.graphs) == 1 and head.model.graphs.is_enabled
    torch.testing.assert_close(losses, expected_losses, atol=2e-3, rtol=0)
    torch.testing.assert_close(head.state_dict(), expected_head.state_dict(), atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["onepass", "lpga", "rvl_bert"])
def test_a_warm_step_reads_nothing_back_and_a_scored_batch_reads_once(tiny, tmp_path, monkeypatch, name):
    enable_static_shapes(monkeypatch)
    head = tiny.head(name, Vocabulary(LABELS, PREDICATES), cache=tmp_path).train()
    examples = build_examples(0)
    head.loss(*build_training_batch(head, examples))  # fills the cache
    training_batch = build_training_batch(head, examples)
    with list_read_backs() as read_backs:
        head.loss(*training_batch).backward()
    assert read_backs == []

    predictor = head.eval().build_predictor()
    collator = predictor.build_collator(None)
    predictor.score_batch(collator(examples))
    scoring_batch = collator(examples)
    with list_read_backs() as read_backs:
        predictor.score_batch(scoring_batch)
    assert read_backs == ["cpu"]


def test_a_replayed_step_draws_the_random_numbers_of_an_eager_one(tiny, monkeypatch, device):
    """A resumed run captures its graphs at other steps than an uninterrupted one."""
    enable_static_shapes(monkeypatch)
    head = build_head(tiny, "onepass", {"pixels": False}, device).train()
    batch, targets = build_training_batch(head, build_examples(0))

    def compute_losses():
        torch.manual_seed(0)
        return [head.loss(batch.to(device), targets.to(device)).item() for _ in range(CALL_COUNT)]

    first_losses = compute_losses()
    assert len(set(first_losses)) == CALL_COUNT
    assert compute_losses() == pytest.approx(first_losses, abs=1e-5)


@torch.no_grad()
def test_graphs_follow_new_weights_and_hooks(tiny, monkeypatch, device):
    enable_static_shapes(monkeypatch)
    head = build_head(tiny, "lpga", {}, device)
    example = build_examples(0)[0]
    query = example, list_all_pairs(len(example.scene.objects))

    def assert_equals_new_copy():
        logits = [compute_logits(head, query) for _ in range(CALL_COUNT)]
        expected = compute_logits(copy.deepcopy(head), query)
        torch.testing.assert_close(logits, [expected] * CALL_COUNT, atol=1e-4, rtol=0)

    assert_equals_new_copy()
    assert head.model.graphs.graphs and not head.cpu().to(device).model.graphs.graphs
    head.network.classifiers.bias = torch.nn.Parameter(head.network.classifiers.bias + 1)
    assert_equals_new_copy()
    head.backbone.net[0].weight = torch.nn.Parameter(head.backbone.net[0].weight.clone(), False)
    head.backbone.mark_replaced()
    head.backbone.net[0].weight.mul_(3)
    assert_equals_new_copy()
    head.network.classifiers.register_forward_hook(lambda module, inputs, logits: -logits)
    assert_equals_new_copy()


@torch.no_grad()
def test_a_function_that_cannot_be_captured_runs_eagerly_with_one_warning(monkeypatch, device, caplog):
    enable_static_shapes(monkeypatch)
    graphs = GraphCache()

    def scale_by_maximum(values):
        return values * values.max().item()

    results = [graphs.run(scale_by_maximum, torch.full((1,), 1.0 * x, device=device)) for x in range(6)]
    assert torch.cat(results).tolist() == [0, 1, 4, 9, 16, 25]
    assert caplog.text.count("The run continues without it") == 1
    assert torch.rand(2, device=device).shape == (2,)  # the generator has left the capture too


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_padded_detections_equal_unpadded_ones(tmp_path, monkeypatch, device, library):
    build_detr(library).save_pretrained(tmp_path)
    transformers.DetrImageProcessor().save_pretrained(tmp_path)
    detector = build_detection_source(f"{tmp_path}:70", 0.0, None, Vocabulary((), ()), None, 32)
    batches = [build_examples(seed, 4) for seed in range(CALL_COUNT)]

    def list_values():
        objects = [x for batch in batches for image in detector.find_candidates(batch, device) for x in image]
        return np.array([[*item.box, 100 * item.score] for item in objects])

    expected = list_values()
    enable_static_shapes(monkeypatch)
    assert list_values() == pytest.approx(expected, abs=0.005)
    assert detector.graphs.graphs and detector.graphs.is_enabled


def test_predict_gives_the_same_scenes_when_it_starts_each_window_early(
    vrdzoo, checkpoints, tmp_path, monkeypatch, device
):
    build_detr().save_pretrained("detector")
    transformers.DetrImageProcessor().save_pretrained("detector")
    Path("images").mkdir()
    for index, example in enumerate(build_examples(0, 7)):
        example.photo.open().save(f"images/{index}.png")
    Path("images/3.png").write_bytes(Path("images/3.png").read_bytes()[:500])
    arguments = f"checkpoint={checkpoints('boxes')}", "input=images", "detector=detector:70", "threshold=0"

    def predict_scenes(output):
        assert "3.png" in vrdzoo.get_error("predict", *arguments, f"device={device}", f"output={output}")
        return {
            x["id"]: [item["score"] for item in x["objects"]]
            for x in read_lines(f"{output}/predictions.jsonl")
        }

    expected = predict_scenes("eager")
    enable_static_shapes(monkeypatch)
    monkeypatch.setattr("vrdzoo.inference.predictor.GPU_DETECTION_WINDOW_SIZE", 2)
    scores = predict_scenes("static")
    assert list(scores) == list(expected) and len({tuple(x) for x in expected.values()}) == 6
    assert scores == {name: pytest.approx(values, abs=1e-4) for name, values in expected.items()}


def test_real_images_fill_the_batches_of_at_most_eight_detector_shapes(shared):
    metadata = json.loads((shared / "data/vrd/test_image_metadata.json").read_text())
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 576, "longest_edge": 959})
    shapes = [
        transformers.image_transforms.get_size_with_aspect_ratio((row["height"], row["width"]), 576, 959)
        for row in metadata.values()
    ]
    images = [torch.empty(*shape, 3, dtype=torch.uint8, device="meta") for shape in shapes]
    get_bucket = DetectorPreprocessor(processor).get_bucket
    batch_counts = Counter(
        batch.pixels.shape
        for start in range(0, len(images), GPU_DETECTION_WINDOW_SIZE)
        for _, batch in iterate_padded_batches(
            images[start : start + GPU_DETECTION_WINDOW_SIZE], get_bucket, [BATCH_SIZE], torch.device("meta")
        )
    )
    assert len(images) == 1000 and len(set(shapes)) > 100
    assert len(batch_counts) <= 8
    assert len(images) / (BATCH_SIZE * batch_counts.total()) >= 0.8


@pytest.mark.parametrize("name", ["onepass", "lpga", "rvl_bert"])
@pytest.mark.parametrize("batch_size", [mark_slow(8), 32, mark_slow(64)])
def test_an_epoch_of_vrd_has_at_most_eight_training_shapes(tiny, shared, monkeypatch, name, batch_size):
    enable_static_shapes(monkeypatch)
    data = VRDDataModule(shared / "data/vrd", pixels=False, batch_size=batch_size)
    head = tiny.head(name, data.vocabulary, pixels=False).train()
    calls = Counter()

    def count_call(function, *inputs):
        calls[cuda_graphs.describe_call(function, cuda_graphs.list_tensors(inputs))] += 1
        return torch.zeros(()), None

    head.model.graphs.run = count_call
    loader = data.train_dataloader()
    for examples in loader:
        head.loss(*build_training_batch(head, examples))
    assert calls.total() == len(loader) and len(calls) <= 8


@pytest.mark.parametrize(
    ("name", "max_bytes", "is_over_budget"),
    [("onepass", 10**9, False), ("onepass", 1000, True), mark_slow("rvl_bert", 10**9, False)],
)
def test_features_on_the_device_save_reads_and_change_no_weight(
    tiny, tmp_path, monkeypatch, device, name, max_bytes, is_over_budget
):
    """The workers log each read of the disk cache, with the epoch that the main process is in."""
    read_from_disk = FeatureCache.read

    def log_read(cache, source, key):
        with (tmp_path / "reads").open("a") as file:
            print("last" if (tmp_path / "is-last-epoch").exists() else "earlier", file=file)
        return read_from_disk(cache, source, key)

    def mark_last_epoch(trainer, head):
        if trainer.current_epoch == 2:
            (tmp_path / "is-last-epoch").touch()

    def train_head(budget):
        monkeypatch.setattr(feature_memory, "get_feature_budget", lambda _: budget)
        data = ShapesDataModule(images=16, val_fraction=0, workers=1)
        head = tiny.head(name, data.vocabulary, cache=tmp_path / "cache", negatives=0)
        callbacks = [LambdaCallback(on_train_epoch_end=mark_last_epoch)]
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        Trainer(accelerator=device.type, devices=1, max_epochs=4, callbacks=callbacks, **options).fit(
            head, data
        )
        read_count = (tmp_path / "reads").read_text().count("last")
        for file_name in ("reads", "is-last-epoch"):
            (tmp_path / file_name).unlink()
        return head.state_dict(), read_count

    monkeypatch.setattr(FeatureCache, "read", log_read)
    # With dropout, an image may first be read in the last epoch.
    monkeypatch.setattr("vrdzoo.training.module.IMAGE_DROPOUT", 0)
    expected_weights, full_read_count = train_head(0)
    weights, read_count = train_head(max_bytes)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0 if device.type == "cpu" else 1e-2)
    assert full_read_count >= 16 and not device_features.features
    assert (read_count >= 16) if is_over_budget else (read_count == 0), read_count
