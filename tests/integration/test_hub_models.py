"""save_pretrained, push_to_hub and loading by name. The Hub is a mock inside its client: nothing is sent."""

import base64
import hashlib
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import huggingface_hub
import pytest
import pytorch_lightning as pl
import torch
from huggingface_hub.utils._http import default_client_factory
from safetensors.torch import load_file
from support import HEADS, QUICK, REPOSITORY, find_metric, read_lines, read_record, read_results, read_weights

from vrdzoo import InputError, LPGAModule, OnePassModule, ShapesDataModule, Vocabulary, load
from vrdzoo.storage.locations import is_hub_name

STORED = REPOSITORY / "tests/stored/format-1"
httpx = import_module(type(huggingface_hub.get_session()).__module__.partition(".")[0])  # or its successor


class MockHub:
    def __init__(self):
        self.requests, self.revisions = [], {}

    def __call__(self, request):
        path = request.url.path
        self.requests.append(path)
        if path == "/api/repos/create":
            return httpx.Response(
                200,
                json={
                    "url": "{}/{organization}/{name}".format(
                        huggingface_hub.constants.ENDPOINT, **json.loads(request.read())
                    )
                },
            )
        if path == "/api/validate-yaml":
            return httpx.Response(200, json={})
        if "/preupload/" in path:
            files = json.loads(request.read())["files"]
            modes = [{"path": x["path"], "uploadMode": "regular", "shouldIgnore": False} for x in files]
            return httpx.Response(200, json={"files": modes})
        if parts := re.fullmatch("/api/models/(.+)/commit/main", path):
            return self.commit(parts[1], request.read())
        if (parts := re.fullmatch("/(.+)/resolve/(.+)/(.+)", path)) and (
            parts[1],
            parts[2],
        ) in self.revisions:
            commit, files = self.revisions[parts[1], parts[2]]
            content = files[parts[3]]
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
            return httpx.Response(200, headers=headers, content=content)
        return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})

    def commit(self, name, body):
        rows = [x["value"] for x in map(json.loads, body.splitlines()) if x["key"] == "file"]
        commit, files = (
            hashlib.sha1(body).hexdigest(),
            {x["path"]: base64.b64decode(x["content"]) for x in rows},
        )
        self.revisions[name, "main"] = self.revisions[name, commit] = commit, files
        url = f"{huggingface_hub.constants.ENDPOINT}/{name}/commit/{commit}"
        return httpx.Response(200, json={"commitUrl": url, "commitOid": commit})


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,  # which has a client of its own
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    mock = MockHub()
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(mock)))
    yield mock
    huggingface_hub.set_client_factory(default_client_factory)


def answer(head):
    example = ShapesDataModule(images=24).examples("test")[0]
    boxes, labels = zip(*((x.box, x.label) for x in example.scene.objects), strict=True)
    return [x.score for x in head.predict(example.photo.source, boxes, labels).relations]


@pytest.mark.parametrize(
    ("name", "settings"), [*((x, {}) for x in (*HEADS, "ready")), ("lpga", {"finetune_backbone": True})]
)
def test_a_saved_directory_gives_the_same_head(tiny, hub, name, settings):
    head = tiny.head(name, ShapesDataModule(images=24).vocabulary, **settings)
    head.save_pretrained("saved")
    assert {x.name for x in Path("saved").iterdir()} == {"README.md", "config.json", "model.safetensors"}
    has_backbone = any(key.startswith("model.backbone.") for key in load_file("saved/model.safetensors"))
    assert has_backbone == bool(settings)  # frozen weights are only named
    assert answer(load("saved")) == pytest.approx(answer(head), abs=1e-6)
    assert all(
        str(tiny.directory) not in Path("saved", file).read_text() for file in ("README.md", "config.json")
    )
    assert not hub.requests


@pytest.mark.parametrize("name", ["frequency", "lpga"])
def test_a_pushed_head_serves_by_its_name(vrdzoo, hub, name):
    load(STORED / name / "best.ckpt").push_to_hub("me/head-v1.5", model_card_kwargs={"license": "mit"})
    card = huggingface_hub.ModelCard(hub.revisions["me/head-v1.5", "main"][1]["README.md"].decode())
    assert (card.data.library_name, card.data.license) == ("vrdzoo", "mit")
    assert re.search(
        rf"test +predicate/recall@50/k=1 +{find_metric(STORED / name)['value']:.2f}\n", card.text
    )
    vrdzoo("predict", "checkpoint=me/head-v1.5", f"input={STORED}/test.jsonl", "output=out")
    for now, then in zip(
        read_lines("out/predictions.jsonl"), read_lines(STORED / f"{name}.jsonl"), strict=True
    ):
        assert now["relations"] == [pytest.approx(row, abs=1e-4) for row in then["relations"]]


def test_a_run_notices_that_the_repository_changed(vrdzoo, hub):
    command = "predict", "checkpoint=me/head", f"input={STORED}/test.jsonl", "output=out"
    load(STORED / "lpga/best.ckpt").push_to_hub("me/head")
    first = hub.revisions["me/head", "main"][0]
    vrdzoo(*command)
    load(STORED / "onepass/best.ckpt").push_to_hub("me/head")
    assert "other checkpoint" in vrdzoo.get_error(*command)
    assert (load("me/head").name, load(f"hf://me/head@{first}").name) == ("onepass", "lpga")
    assert LPGAModule.from_pretrained("me/head", revision=first).name == "lpga"
    with pytest.raises(InputError, match="holds a onepass head"):
        LPGAModule.from_pretrained("me/head")


def test_a_saved_directory_keeps_the_metrics_and_what_was_trained_on(vrdzoo):
    data = "data=shapes", "data.images=12"
    vrdzoo("train", "model=onepass", "pixels=false", *data, *QUICK, "output=run")
    load("run/best.ckpt").save_pretrained("first")
    head = load("first")
    head.save_pretrained("second")
    assert Path("second/README.md").read_text() == Path("first/README.md").read_text()
    assert f"{find_metric('run')['value']:.2f}" in Path("second/README.md").read_text()
    assert head.training_record == load("run/best.ckpt").training_record and head.training_record.triplets
    vrdzoo("evaluate", "checkpoint=second", *data, "output=scored")
    assert read_results("scored") == read_results("run") and read_record("scored")["model"] == "onepass"
    vrdzoo(
        "train", "model=onepass", "pixels=false", *data, *QUICK, "init=second", "model.lr=0", "output=more"
    )
    assert torch.equal(
        *(read_weights(f"{x}/best.ckpt")["model.network.box_projection.weight"] for x in ("run", "more"))
    )

    assert "None were recorded" in load("run/last.ckpt").generate_model_card().text
    options = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    pl.Trainer(max_epochs=1, **options).fit(head, ShapesDataModule(images=12, pixels=False))
    assert "None were recorded" in head.generate_model_card().text


def test_the_card_has_the_datasets_caveat():
    shutil.copytree(STORED / "lpga", "run")
    Path("run/run.json").write_text(json.dumps(read_record("run") | {"caveat": "This is <b>not</b> mAP."}))
    assert "\n\n    This is <b>not</b> mAP.\n\n    split" in load("run/best.ckpt").generate_model_card().text


def test_a_checkpoint_loads_beside_damaged_metrics():
    shutil.copytree(STORED / "lpga", "run")
    Path("run/metrics.json").write_text("{")
    assert "None were recorded" in load("run/best.ckpt").generate_model_card().text


def test_names_stay_text_in_the_card_and_local_paths_are_kept_out(tiny, tmp_path, caplog):
    name = "<img src=x>\n# {{ 7 * 7 }} [a](b)"
    head = tiny.head("onepass", Vocabulary(("a",), (name,)), pixels=False)
    head.save_pretrained("saved")
    lines = [x for x in Path("saved/README.md").read_text().splitlines() if "<img" in x or "7 * 7" in x]
    assert len(lines) == 2 and all(line.startswith("    ") for line in lines)
    assert str(tiny.directory / "bert") in caplog.text
    (tmp_path / "private.txt").write_text("1 2\na 1 0\n")
    words = {"name": "word2vec", "path": str(tmp_path / "private.txt")}
    OnePassModule(Vocabulary(("a",), ("on",)), pixels=False, words=words).save_pretrained("other")
    assert str(tmp_path) not in Path("other/config.json").read_text()


def test_another_machine_finds_a_local_backbone_by_its_name_and_content(tiny, tmp_path, monkeypatch):
    head = tiny.head("onepass", ShapesDataModule(images=24).vocabulary)
    head.save_pretrained("saved")
    monkeypatch.setenv("VRDZOO_CACHE", str(tmp_path / "other-cache"))
    shutil.copytree(tiny.directory / "bert", "saved/bert")
    shutil.copytree(tiny.directory / "bert", "dino")  # the right name, but other weights
    with pytest.raises(InputError, match="needs the local model directory 'dino'"):
        load("saved")
    shutil.copytree(tiny.directory / "dino", "saved/dino")
    assert answer(load("saved")) == pytest.approx(answer(head), abs=1e-6)


def test_saving_replaces_nothing():
    head = load(STORED / "lpga/best.ckpt")
    Path("saved").mkdir()
    Path("saved/README.md").write_text("mine")
    head.save_pretrained("saved")
    before = {path: path.read_bytes() for path in Path("saved").iterdir()}
    for target, cause in (("saved", "already holds config.json"), ("saved/README.md", "is a file")):
        with pytest.raises(InputError, match=cause):
            load(STORED / "onepass/best.ckpt").save_pretrained(target)
    assert before == {path: path.read_bytes() for path in Path("saved").iterdir()}
    assert Path("saved/README.md").read_text() == "mine"


@pytest.mark.parametrize(
    "path",
    [
        *("typo/best.ckpt", "typo/best.ckp", "typo/model.onnx", "here/typo", "runs/typo", "typo", "a/b/c"),
        *("./me/head", "../head", "/me/head", "~/no-such-head", "me/head/", "C:\\me\\head", Path("me/head")),
    ],
    ids=str,
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    Path("here").mkdir()
    for opener in (load, LPGAModule.from_pretrained):
        with pytest.raises(InputError, match="Correct the path"):
            opener(path)
    assert not hub.requests


def test_a_hub_name_may_have_dots_and_a_revision():
    assert all(
        map(is_hub_name, ["timm/vgg16.tv_in1k", "me/head-v1.5", "me/head@v1.x", "hf://runs/head.ckpt"])
    )


def test_an_absent_repository_and_another_kind_of_model_are_explained(hub):
    with pytest.raises(InputError, match="me/absent is not a local path"):
        load("me/absent")
    hub.revisions["me/bert", "main"] = 40 * "a", {"config.json": b'{"model_type": "bert"}'}
    with pytest.raises(InputError, match="me/bert is not a vrdzoo model"):
        load("me/bert")
    assert not any("safetensors" in path for path in hub.requests)
    with pytest.raises(InputError, match=r"Name the file, as in .*lpga.best\.ckpt"):
        load(STORED / "lpga")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head": "os.system"}, "No head is named"),
        ({"format_version": 99}, "Upgrade vrdzoo"),
        ({"settings": {"cache": "elsewhere"}}, "unknown field `cache`"),
        ({"vocabulary": 1}, "is damaged"),
        ({"word_vectors": {"$tensor": "absent"}}, "Copy both again"),
        (None, "Copy both again"),
    ],
)
def test_a_damaged_directory_is_rejected(change, cause):
    load(STORED / "lpga/best.ckpt").save_pretrained("saved")
    config = Path("saved/config.json")
    if change:
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    else:
        Path("saved/model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=cause):
        load("saved")
