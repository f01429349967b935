"""`init=`, and Hub models that are only partly there."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from support import BASELINES, HEADS, QUICK, compute_logits, get_shapes_lines, read_record, write_lines
from torch import nn

from vrdzoo import InputError, RelationModule, ShapesDataModule, Vocabulary, load
from vrdzoo.storage.checkpoint import read_checkpoint
from vrdzoo.storage.hub import Hub
from vrdzoo.training.warm_start import build_head


@pytest.mark.parametrize("negatives", [1, 0])
@pytest.mark.parametrize("name", [*HEADS, BASELINES[-1]])
@torch.no_grad()
def test_predicates_carry_over_by_name(vrdzoo, checkpoints, name, negatives):
    for split in ("train", "test"):
        lines = get_shapes_lines(split)
        for row in (row for line in lines for row in line["relations"]):
            row["predicate"] = row["predicate"].replace("as bright as", "like")  # it sorts last, not first
        lines[0]["relations"][0]["predicate"] = "above"
        write_lines(f"data/{split}.jsonl", lines)
    arguments = (
        f"model={name}",
        "data=jsonl",
        "data.root=data",
        "model.lr=0",
        f"model.negatives={negatives}",
    )
    printed = vrdzoo("train", *arguments, *QUICK, f"init={checkpoints(name)}", "output=out")
    assert "knows 2 of the 4 predicates" in printed and "knows 3 of the 3 labels" in printed

    def compute_margin(head):
        logits = compute_logits(head, (ShapesDataModule(images=24).examples("test")[0], [[0, 1], [2, 0]]))
        darker, brighter = (
            head.background + head.task.predicate_ids[f"{x} than"] for x in ("darker", "brighter")
        )
        return logits[:, darker] - logits[:, brighter]

    before, after = load(checkpoints(name)), load("out/best.ckpt")
    if name == "rvl_bert":  # running statistics move even at lr=0
        after.network.classifier.standardize = before.network.classifier.standardize
    if name == "motifs":  # the frequency bias is counted anew
        after.network.frequency_scale = before.network.frequency_scale = 0
    assert torch.allclose(compute_margin(after), compute_margin(before), atol=1e-4)


def test_a_plugins_rows_for_labels_carry_over_by_name(tmp_path):
    class Embedding(RelationModule):
        def __init__(self, vocabulary, **options):
            super().__init__(vocabulary, **options)
            self.labels = nn.Embedding(len(vocabulary.objects), 3)  # as many columns as rows
            self.unclear = nn.Embedding(len(vocabulary.objects) + 1, 3)

    first = Embedding(Vocabulary(("a", "b", "c"), ("on",)))
    torch.save(first.checkpoint(), tmp_path / "a.ckpt")
    second = build_head(Embedding, Vocabulary(("b", "c", "d"), ("on",)), read_checkpoint(tmp_path / "a.ckpt"))
    assert torch.equal(second.labels.weight[:2], first.labels.weight[1:])
    assert not torch.isin(second.labels.weight[2], first.labels.weight).any()
    assert not torch.isin(second.unclear.weight, first.unclear.weight).any()


@pytest.mark.parametrize(("given", "ran"), [((), 1), (("model.layers=2",), 2), (("onepass.layers=2",), 2)])
def test_a_given_setting_beats_the_checkpoints_even_at_its_default(vrdzoo, given, ran):
    arguments = ("train", "model=onepass", "pixels=false", "data.images=6", *QUICK)
    vrdzoo(*arguments, "model.layers=1", "output=first")
    vrdzoo(*arguments, "init=first/best.ckpt", *given, "output=out")
    assert yaml.safe_load(Path("out/config.yaml").read_text())["model"]["layers"] == ran
    assert len(load("out/best.ckpt").network.context) == read_record("out")["settings"]["layers"] == ran


@pytest.mark.parametrize("model", ["language", "rvl_bert"])
def test_a_model_without_its_tokenizer_is_rejected(vrdzoo, tiny, model):
    shutil.copytree(tiny.directory / "bert", "bare", ignore=shutil.ignore_patterns("tokenizer*", "vocab*"))
    arguments = ("train", f"model={model}", "words.model=bare", "rvl_bert.bert=bare", "data.images=6")
    assert "no tokenizer files" in vrdzoo.get_error(*arguments)


@pytest.mark.network
def test_a_hub_cache_that_others_filled_is_completed(tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_hub_download

    name = "sentence-transformers/all-MiniLM-L6-v2"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    hf_hub_download(name, "config.json")
    assert Hub().load_tokenizer(name).tokenize("a bike") == ["a", "bike"]
    assert list(tmp_path.rglob("tokenizer.json"))


def test_weights_of_another_kind_or_changed_since_are_rejected(vrdzoo, tiny):
    with pytest.raises(InputError, match="stay random"):
        Hub().load_transformer(str(tiny.directory / "dino"), "BertModel")
    shutil.copytree(tiny.directory / "dino", "dino")
    arguments = ("train", "model=onepass", "onepass.backbone=dino", "data.images=6", *QUICK, "output=out")
    vrdzoo(*arguments)
    content = bytearray(Path("dino/model.safetensors").read_bytes())
    content[-2] ^= 1
    Path("dino/model.safetensors").write_bytes(content)
    assert "other local models" in vrdzoo.get_error(*arguments)
    assert "has changed" in vrdzoo.get_error("evaluate", "checkpoint=out/best.ckpt")


def test_transformers_fetches_no_kernels(tiny, monkeypatch):
    import transformers

    kernel_requests = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: kernel_requests.append(use)
    )
    Hub().load_transformer(str(tiny.directory / "dino"))
    assert kernel_requests and not any(kernel_requests)
