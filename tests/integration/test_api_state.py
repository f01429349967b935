"""No call of the Python API leaves state behind that changes a later result."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback
from support import build_scene, mark_slow, read_record, write_lines
from torchmetrics import MetricCollection

from vrdzoo import Graph, InputError, JsonlDataModule, Protocol, RecallAtK, ShapesDataModule, load
from vrdzoo.backbones.words import WordTable
from vrdzoo.storage.object_settings import describe_value
from vrdzoo.workflows.evaluate import evaluate
from vrdzoo.workflows.train import train

IMAGE = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
BOXES, LABELS = [[5, 5, 40, 40], [30, 20, 90, 60]], ["circle", "square"]
SHAPES = {"name": "shapes", "images": 24}
build_trainer = partial(
    pl.Trainer,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    limit_val_batches=0,
    devices=1,
)


def predict_scores(head, labels=LABELS):
    return [relation.score for relation in head.predict(IMAGE, BOXES, labels).relations]


@pytest.mark.parametrize("call", [predict_scores, lambda head, labels: head.word_table(labels).tolist()])
def test_threads_do_not_corrupt_the_word_table(checkpoints, monkeypatch, call):
    label_pairs = [[f"label {index}", "circle"] for index in range(8)]
    reference = load(checkpoints("language"))
    expected = [call(reference, labels) for labels in label_pairs]
    look_up = WordTable._compute_vectors
    monkeypatch.setattr(
        WordTable, "_compute_vectors", lambda *arguments: time.sleep(0.02) or look_up(*arguments)
    )
    head = load(checkpoints("language"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(partial(call, head), label_pairs)) == expected
    assert [call(head, labels) for labels in label_pairs] == expected


def test_predict_restores_the_mode_of_every_module(tiny):
    head = tiny.head("rvl_bert", ShapesDataModule(images=24).vocabulary, frozen_dropout=True).train()
    head.network.spatial.eval()
    modes = {name: module.training for name, module in head.named_modules()}
    assert predict_scores(head) == predict_scores(head)  # dropout is off during the call
    with pytest.raises(InputError):
        head.predict(IMAGE, BOXES, ["circle"])
    assert {name: module.training for name, module in head.named_modules()} == modes


def test_predict_notices_a_changed_file_of_detections(checkpoints, tmp_path):
    Image.fromarray(IMAGE).save(image := tmp_path / "a.png")
    head = load(checkpoints("boxes"))
    for labels in (("cat", "dog"), ("cup", "table", "spoon")):
        path = write_lines(tmp_path / "found.jsonl", [build_scene(str(image), (), labels)])
        assert tuple(item.label for item in head.predict(image, detector=path).objects) == labels


@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_predict_and_checkpoints_notice_changed_backbone_weights(checkpoints, tmp_path, precision):
    head = load(checkpoints("onepass"), precision=precision)
    original_scores = predict_scores(head)
    net = head.backbone.net
    net.load_state_dict({key: value + torch.randn_like(value) for key, value in net.state_dict().items()})
    changed_scores = predict_scores(head)
    torch.save(head.checkpoint(), tmp_path / "changed.ckpt")
    assert changed_scores != original_scores
    assert changed_scores == predict_scores(load(tmp_path / "changed.ckpt", precision=precision, cache_gb=0))


@pytest.mark.parametrize(
    "arguments",
    [
        {"boxes": [[1, 2, 3, 4], [1, 2, 3]]},
        {"boxes": [["a", "b", "c", "d"]] * 2},
        {"boxes": 5},
        {"boxes": [None, None]},
        {"boxes": {"x": 1}, "labels": None},
        {"labels": [1, 2]},
        {"labels": torch.tensor([1, 2])},
        {"labels": "ab"},
        {"labels": 2},
        {"image": [IMAGE, IMAGE], "boxes": [BOXES, None], "labels": [LABELS, LABELS]},
        {"image": [IMAGE], "boxes": 5, "labels": None},
        {"image": b"bytes"},
        {"image": Image.new("RGB", (0, 0))},
        {"top": "many"},
        {"k": None},
        {"min_score": "high"},
        {"predicates": 5},
        {"boxes": None, "labels": None, "detector": None},
        {"boxes": None, "labels": None, "threshold": [0.5]},
        {"boxes": None, "labels": None, "detector_labels": [["cat"]]},
    ],
    ids=lambda arguments: ",".join(arguments),
)
def test_bad_arguments_raise_input_error(checkpoints, arguments):
    with pytest.raises(InputError):
        load(checkpoints("boxes")).predict(**{"image": IMAGE, "boxes": BOXES, "labels": LABELS} | arguments)


def test_boxes_and_labels_may_be_arrays(checkpoints):
    head = load(checkpoints("language_boxes"))
    expected = head.predict(IMAGE, BOXES, LABELS)
    assert head.predict(IMAGE, list(torch.tensor(BOXES)), np.array(LABELS)) == expected
    assert head.predict([IMAGE], torch.tensor([BOXES]), np.array([LABELS])) == [expected]


def test_objects_in_settings_are_compared_by_their_arguments(checkpoints, tmp_path):
    run_evaluate = partial(evaluate, checkpoints("boxes"), SHAPES, tmp_path / "evaluated")
    run_evaluate(protocols=[Protocol("mine", overlap="union")])
    run_evaluate(protocols=[Protocol("mine", overlap="union")])
    with pytest.raises(InputError, match="other settings"):
        run_evaluate(protocols=[Protocol("mine", overlap="both")])

    run_train = partial(train, {"name": "boxes", "lr": 0}, SHAPES, tmp_path / "trained")
    for _ in range(2):
        run_train(trainer={"callbacks": [EarlyStopping("val/score", patience=1, mode="max")]})
    assert len(read_record(tmp_path / "trained")["history"]) == 2
    with pytest.raises(InputError, match="other settings"):
        run_train(trainer={"callbacks": [EarlyStopping("val/score", patience=3, mode="max")]})


def test_functions_and_own_classes_are_described_by_their_values():
    class Scale(pl.Callback):
        def __init__(self, factor):
            self.doubled_factor = 2 * factor

    def build_callbacks(factor):
        return [
            Scale(factor),
            LambdaCallback(on_fit_start=lambda *_: factor),
            partial(max, factor),
            np.int64(factor),
        ]

    first, same, other = (describe_value(build_callbacks(factor)) for factor in (1, 1, 2))
    assert first == same and all(a != b for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("name", ["boxes", "frequency"])
def test_fitting_on_unknown_predicates_is_rejected(checkpoints, tmp_path, name):
    write_lines(tmp_path / "train.jsonl", [build_scene("a", [(0, "darker than", 1), (0, "ride", 1)])])
    head = load(checkpoints(name))
    seen = head.training_record
    with pytest.raises(InputError, match=r"no output: ride\. .*init="):
        build_trainer(max_epochs=1).fit(head, JsonlDataModule(tmp_path, pixels=False))
    assert head.training_record == seen


@pytest.mark.parametrize("name", ["onepass", mark_slow("rvl_bert")])
def test_an_unfrozen_backbone_trains_and_is_saved(checkpoints, tmp_path, name):
    head = load(checkpoints(name))
    initial_weight = head.backbone.weight.clone()
    head.backbone.requires_grad_(True)
    trainer = build_trainer(max_steps=2)
    trainer.fit(head, ShapesDataModule(images=24))
    trainer.save_checkpoint(tmp_path / "tuned.ckpt")
    assert not torch.equal(head.backbone.weight, initial_weight)
    assert torch.equal(load(tmp_path / "tuned.ckpt").backbone.weight, head.backbone.weight)


def test_unfreezing_behind_a_built_loader_is_rejected(checkpoints):
    unfreeze = LambdaCallback(on_train_epoch_end=lambda _, head: head.backbone.requires_grad_(True))
    options = {"max_epochs": 2, "limit_train_batches": 1, "callbacks": [unfreeze]}
    with pytest.raises(InputError, match="reload_dataloaders_every_n_epochs=1"):
        build_trainer(**options).fit(load(checkpoints("onepass")), ShapesDataModule(images=24))
    trainer = build_trainer(**options, reload_dataloaders_every_n_epochs=1)
    trainer.fit(load(checkpoints("onepass")), ShapesDataModule(images=24))
    assert trainer.global_step == 2


def test_a_metric_collection_keeps_recalls_with_other_settings_apart():
    metrics = MetricCollection({f"k{k}": RecallAtK("predcls", top=50, k=k) for k in (1, 3)})
    for image_id, true_predicate in enumerate((0, 1, 2)):  # the first image gives both the same state
        prediction = Graph.from_scores([0, 1], BOXES, [[0, 1]], [[0.9, 0.5, 0.1]])
        metrics.update([prediction], [Graph([0, 1], BOXES, [[0, true_predicate, 1]], id=image_id)])
    recalls = {name: value.item() for name, value in metrics.compute().items() if "/recall" in name}
    assert recalls == pytest.approx({"predcls/recall@50/k=1": 100 / 3, "predcls/recall@50/k=3": 100})
