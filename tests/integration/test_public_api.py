"""What a Lightning user expects of the public names."""

import inspect
import pydoc
import re

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from support import HEADS, REPOSITORY, build_training_batch, compute_logits, read_record

import vrdzoo
from vrdzoo.data.registry import list_dataset_names
from vrdzoo.models.registry import get_head_class, list_head_names
from vrdzoo.structures.example import PairQuery, list_all_pairs
from vrdzoo.workflows.train import train

PUBLIC_OBJECTS = {name: getattr(vrdzoo, name) for name in vrdzoo.__all__}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "devices": 1}


class FakeKeyedVectors:
    def __init__(self, **vectors):
        self.vectors = vectors

    def has_index_for(self, key):
        return key in self.vectors

    def get_vector(self, key):
        return np.array(self.vectors[key], np.float32)


def test_every_built_in_head_and_dataset_is_public_and_documented():
    assert {get_head_class(name) for name in list_head_names()} <= set(PUBLIC_OBJECTS.values())
    readers = [value.reader_class for value in PUBLIC_OBJECTS.values() if hasattr(value, "reader_class")]
    assert sorted(reader.name for reader in readers) == list_dataset_names()
    assert set(PUBLIC_OBJECTS) <= set(dir(vrdzoo))
    api_page = (REPOSITORY / "docs/api.md").read_text()
    for name, value in PUBLIC_OBJECTS.items():
        assert ">>>" in value.__doc__ and name in api_page, name


@pytest.mark.parametrize(
    ("public_class", "setting", "default", "description"),
    [
        (vrdzoo.LPGAModule, "lr", 0.01, "the learning rate"),
        (vrdzoo.RVLBertModule, "mask_attention", True, "eqs. 5-9"),
        (vrdzoo.VRDDataModule, "batch_size", None, "images"),
    ],
)
def test_signature_and_help_show_each_setting(public_class, setting, default, description):
    parameters = inspect.signature(public_class).parameters
    assert parameters[setting].default == default and "pixels" in parameters
    assert re.search(f"{setting}={default}: .*{description}", pydoc.render_doc(public_class))


def test_a_plain_trainer_chooses_its_protocols(tiny):
    data = vrdzoo.ShapesDataModule(images=24)
    trainer = pl.Trainer(callbacks=[vrdzoo.Evaluation(["predcls"], top=[2], k=[1])], **QUIET)
    (metrics,) = trainer.test(tiny.head("boxes", data.vocabulary), data, verbose=False)
    assert {name for name in metrics if "/recall" in name} == {"test/predcls/recall@2/k=1"}


@pytest.mark.parametrize(("loss", "true_false"), [("softmax", False), ("sigmoid", False), ("sigmoid", True)])
@torch.no_grad()
def test_val_loss_is_the_training_loss_on_the_annotated_pairs(tiny, loss, true_false):
    data = vrdzoo.ShapesDataModule(images=24, true_false=true_false)
    head = tiny.head("boxes", data.vocabulary, predicate_loss=loss, negatives=0).eval()
    expected = head.loss(*build_training_batch(head, list(data.examples("val"))))
    (metrics,) = pl.Trainer(**QUIET).validate(head, data, verbose=False)
    assert metrics["val/loss"] == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_the_relation_model_gives_the_heads_logits(tiny, name):
    data = vrdzoo.ShapesDataModule(images=24)
    head = tiny.head(name, data.vocabulary).eval()
    example = data.examples("test")[0]
    batch = head.model.build_batch_builder(None).build_batch([PairQuery(example, list_all_pairs(3))])
    assert torch.equal(head.model(batch), compute_logits(head, (example, list_all_pairs(3))))


def test_the_documented_network_head_trains_and_reloads(tiny, tmp_path):
    sources = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/plugins.md").read_text(), re.DOTALL)
    exec(sources[-1], namespace := {"__name__": "box_head"})
    data = vrdzoo.ShapesDataModule(images=24)
    head = namespace["BoxHead"](data.vocabulary, backbone=str(tiny.directory / "dino"), image_size=56)
    initial_weight = head.network.classifier.weight.clone()
    trainer = pl.Trainer(max_epochs=1, **QUIET)
    trainer.fit(head, data)
    trainer.save_checkpoint(tmp_path / "head.ckpt")
    restored = namespace["BoxHead"].load_from_checkpoint(tmp_path / "head.ckpt")
    assert not torch.equal(restored.network.classifier.weight, initial_weight)
    assert trainer.test(restored, data, verbose=False) == trainer.test(head, data, verbose=False)


def test_a_plugin_may_use_common_attribute_names(tmp_path):
    class Plugin(vrdzoo.RelationModule):
        def __init__(self, vocabulary, **options):
            super().__init__(vocabulary, **options)
            self.model = torch.nn.ModuleDict({"network": torch.nn.Linear(8, 8)})
            self.network = torch.nn.Linear(8, self.classes)
            self.backbone = self.backend = None

        def pair_logits(self, batch, encoded):
            return self.network(self.model["network"](batch.unit_boxes[batch.pairs].flatten(1)))

    head = Plugin(vrdzoo.Vocabulary(("a",), ("on",)), pixels=False)
    torch.save(head.checkpoint() | {"format_version": 2}, tmp_path / "head.ckpt")
    inputs = None, [[0, 0, 5, 5], [3, 3, 9, 9]], ["a", "a"]
    assert Plugin.load_from_checkpoint(tmp_path / "head.ckpt").predict(*inputs) == head.predict(*inputs)


def test_words_takes_keyed_vectors(tmp_path):
    words = FakeKeyedVectors(traffic=[2, 0], light=[0, 5], Paris=[3, 4])
    head = vrdzoo.LanguageModule(vrdzoo.Vocabulary(("traffic light", "paris"), ("on",)), words=words)
    torch.save(head.checkpoint(), tmp_path / "head.ckpt")
    expected = torch.tensor([[0.5**0.5, 0.5**0.5], [0.6, 0.8]])
    assert torch.allclose(vrdzoo.load(tmp_path / "head.ckpt").word_table.vectors, expected, atol=1e-3)
    with pytest.raises(vrdzoo.InputError, match="no vector for 'zebra'"):
        vrdzoo.LanguageModule(vrdzoo.Vocabulary(("zebra",), ("on",)), words=words)


def test_a_run_identifies_keyed_vectors_by_their_values(tmp_path):
    def train_with(circle):
        words = FakeKeyedVectors(circle=circle, square=[0, 1], diamond=[1, 1])
        train({"name": "language", "epochs": 1}, {"name": "shapes", "images": 24}, tmp_path, words=words)

    train_with([1, 0])
    train_with([1, 0])
    assert read_record(tmp_path)["finished"]
    with pytest.raises(vrdzoo.InputError, match="word vectors"):
        train_with([1, -1])
