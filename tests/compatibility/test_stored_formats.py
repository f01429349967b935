"""What a release stored must open in every later one. A new format gets a new folder."""

import json
import re
import shutil
from pathlib import Path

import PIL
import pytest
import torch
from safetensors.torch import load_file
from support import REPOSITORY, copy_with_fixed_weights, read_lines, read_results, read_weights

from vrdzoo import InputError, Vocabulary, load

FORMAT_1, FORMAT_2 = sorted((REPOSITORY / "tests/stored").iterdir())


@pytest.mark.parametrize("name", ["frequency", "language_boxes", "lpga", "onepass"])
def test_checkpoints_predict_and_score_as_they_did(vrdzoo, name, directory=FORMAT_1):
    checkpoint = f"checkpoint={directory / name}/best.ckpt"
    vrdzoo("predict", checkpoint, f"input={directory}/test.jsonl", "output=predicted")
    for now, then in zip(
        read_lines("predicted/predictions.jsonl"), read_lines(directory / f"{name}.jsonl"), strict=True
    ):
        assert now["relations"] == [pytest.approx(row, abs=1e-4) for row in then["relations"]]
    vrdzoo("evaluate", checkpoint, "data=jsonl", f"data.root={directory}", "top=[50]", "output=scored")
    assert [row for row in read_results("scored") if row["metric"] not in ("f1", "mean_ap")] == read_results(
        directory / name
    )


def test_run_directories_are_reported(vrdzoo):
    printed = vrdzoo("report", f"runs=[{FORMAT_1},{FORMAT_2}]", "output=out")
    assert all(name in printed for name in ("frequency", "language_boxes", "lpga", "onepass", "motifs"))


PIXELS = FORMAT_1 / "pixels"  # format 2's runs read its data too
COMMANDS = json.loads((PIXELS / "commands.json").read_text())
COMMANDS_2 = json.loads((FORMAT_2 / "commands.json").read_text())


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    copy_with_fixed_weights(tiny, directory := tmp_path_factory.mktemp("fixed") / "models")
    # A checkpoint knows a folder by its files, into which transformers writes its own version.
    shutil.copytree(FORMAT_2 / "models", directory, dirs_exist_ok=True)
    return directory


@pytest.fixture
def stored(vrdzoo, models):
    shutil.copytree(PIXELS, ".", dirs_exist_ok=True)
    shutil.copytree(FORMAT_2, "2")
    Path("models").symlink_to(models)
    vrdzoo.tiny = None
    return vrdzoo


def read_triplet_scores(path):
    return {
        (index, row["subject"], row["predicate"], row["object"]): row["score"]
        for index, scene in enumerate(read_lines(path))
        for row in scene["relations"]
    }


def assert_predictions_match(command, checkpoint, expected_path):
    dataset = "judged" if "judged" in checkpoint else "ranked"
    inputs = f"checkpoint={checkpoint}", f"input={dataset}/test.jsonl"
    command("predict", *inputs, "k=3", "precision=32", "output=predicted")
    expected = read_triplet_scores(expected_path)
    tolerance = 2e-4 if int(PIL.__version__.split(".")[0]) >= 13 else 1e-3  # 13 resized the stored images
    assert read_triplet_scores("predicted/predictions.jsonl") == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("name", [*COMMANDS, *(f"2/{name}" for name in COMMANDS_2)])
def test_a_stored_checkpoint_gives_its_stored_predictions(stored, name):
    if "finetuned" in name:
        pytest.importorskip("transformers", "5.27")  # whose names its backbone's layers have
    file_name = "last.ckpt" if name == "unfinished" else "best.ckpt"
    assert_predictions_match(stored, f"{name}/{file_name}", f"{name}.jsonl")


@pytest.mark.parametrize("path", ["2/onepass-saved", "2/onepass.onnx"])
def test_a_saved_model_and_an_onnx_file_give_their_checkpoints_predictions(stored, path):
    assert_predictions_match(stored, path, "2/onepass.jsonl")


@pytest.mark.cpu_only
def test_a_format_2_run_resumes_with_its_optimizer_state(stored):
    stored("train", *COMMANDS_2["resumable"].split(), "model.epochs=4", "output=2/resumable")
    assert_predictions_match(stored, "2/resumable/last.ckpt", "2/resumable-continued.jsonl")


def test_a_format_2_run_is_recognized_after_the_upgrade_step(stored):
    command = ("train", *COMMANDS_2["onepass"].split(), "output=2/onepass")
    assert "model.visual_gate=False, now True" in stored.get_error(*command)
    record_before = Path("2/onepass/run.json").read_bytes()
    stored(*command, "model.visual_gate=false")
    assert Path("2/onepass/run.json").read_bytes() == record_before


def test_a_format_2_checkpoint_of_the_documented_plugin_loads(stored):
    source = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/plugins.md").read_text(), re.DOTALL)[1]
    exec(source, namespace := {})
    head = namespace["BilinearHead"].load_from_checkpoint("2/plugin.ckpt")
    (expected,) = read_lines("2/plugin.jsonl")
    boxes, labels = ([item[key] for item in expected["objects"]] for key in ("box", "label"))
    scores = [row.score for row in head.predict(None, boxes, labels, k=3).relations]
    assert scores == pytest.approx([row["score"] for row in expected["relations"]], abs=2e-4)


@pytest.mark.parametrize("name", ["rvl_bert", "lpga-crop-judged"])
def test_a_format_1_run_directory_is_not_overwritten(stored, name):
    record_before = Path(name, "run.json").read_bytes()
    assert "other settings" in stored.get_error("train", *COMMANDS[name].split(), f"output={name}")
    assert Path(name, "run.json").read_bytes() == record_before


def test_a_format_2_directory_names_objects_and_shows_its_results(stored):
    overrides = ("data=jsonl", "data.root=ranked", "protocols=[sgcls]", "top=[50]", "trainer.precision=32")
    for name, checkpoint in (("run", "2/motifs/best.ckpt"), ("saved", "2/motifs-saved")):
        stored("evaluate", f"checkpoint={checkpoint}", *overrides, f"output={name}")
        assert read_results(name) == read_results("2/motifs")
    before = Path("2/motifs/run.json").read_bytes()
    stored("train", *COMMANDS_2["motifs"].split(), "output=2/motifs")
    assert Path("2/motifs/run.json").read_bytes() == before


def test_an_unfinished_format_1_directory_names_its_upgrade_step(stored):
    arguments = ("train", *COMMANDS["unfinished"].split())
    assert "init=unfinished/last.ckpt" in stored.get_error(*arguments, "output=unfinished")
    stored(*arguments, "init=unfinished/last.ckpt", "model.lr=0", "output=out")
    then, now = read_weights("unfinished/last.ckpt"), read_weights("out/best.ckpt")
    assert torch.equal(now["model.network.branches.1.0.weight"], then["branches.branches.1.0.weight"])


def test_a_format_1_onepass_with_no_visual_scale_keeps_its_layers(stored):
    name = next(name for name, command in COMMANDS.items() if "model=onepass" in command)
    content = torch.load(f"{name}/best.ckpt")
    content["settings"]["visual_scale"] = 0.0
    torch.save(content, "blind.ckpt")
    assert load("blind.ckpt").network.visual_projection is not None


def test_a_fine_tuned_backbone_loads_after_transformers_has_renamed_its_layers(tiny, tmp_path):
    vocabulary, prefix, path = Vocabulary(("a",), ("on",)), "model.backbone.net.", tmp_path / "head.ckpt"
    head = tiny.head("onepass", vocabulary, backbone=str(tiny.directory / "dino"), finetune_backbone=True)
    content = head.checkpoint()
    rest = {key: x for key, x in content["state_dict"].items() if not key.startswith(prefix)}
    # The Hub's files keep the names that the layers had in transformers 5.17.
    earlier = load_file(tiny.directory / "dino/model.safetensors")
    tuned = {prefix + key: x + 1 for key, x in earlier.items() if "mask_token" not in key}
    assert any("attention.attention.query" in key for key in tuned)
    torch.save(content | {"state_dict": rest | tuned}, path)
    reference = {key: x + 1 for key, x in head.backbone.net.state_dict().items()}
    torch.testing.assert_close(load(path).backbone.net.state_dict(), reference)

    later = {key.replace("query", "question"): x for key, x in tuned.items()}
    torch.save(content | {"state_dict": rest | later}, path)
    with pytest.raises(InputError, match=r"head.ckpt.*question.*Upgrade transformers"):
        load(path)
