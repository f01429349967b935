"""The commands of the README, read from it and run on tiny models. `make smoke-test` uses real ones."""

import re
import shlex
import shutil
from pathlib import Path

import layouts
import pytest
from support import QUICK, REPOSITORY, build_scene, read_lines, read_results, write_lines

README_COMMANDS = [
    shlex.split(line, comments=True)[1:]
    for line in re.findall(r"^vrdzoo .*", (REPOSITORY / "README.md").read_text(), re.MULTILINE)
]
EXPECTED_FILES = {
    "predict": "predictions.jsonl",
    "train": "best.ckpt",
    "export": "model.onnx",
    "benchmark": "report.html",
    "score": "metrics.json",
}


@pytest.fixture
def readme_inputs(vrdzoo, checkpoints, yolos_detector, monkeypatch):
    """Write the files that the commands name, and replace the default model and detector with tiny ones."""
    for name in ("photo.jpg", "photos/a.jpg", "photos/b.png"):
        layouts.write_image(Path(name))
    layouts.label_studio(Path("MY_DATA"))
    layouts.vrd(Path("DIR"))
    predictions = [build_scene(f"test{index}.png", [(0, "on", 1, 0.9)]) for index in range(layouts.COUNT)]
    write_lines("theirs.jsonl", predictions)
    monkeypatch.setattr("vrdzoo.workflows.predict.resolve_checkpoint", lambda _: checkpoints("ready"))
    monkeypatch.setattr("vrdzoo.workflows.predict.DEFAULT_DETECTOR", str(yolos_detector))
    monkeypatch.setattr("vrdzoo.workflows.export.DETR", str(yolos_detector))


@pytest.mark.parametrize("command", README_COMMANDS, ids=lambda command: " ".join(command[:2]))
def test_readme_command_writes_its_output(vrdzoo, readme_inputs, checkpoints, command):
    subcommand = command[0]
    if subcommand == "export":  # the README's previous command trains this checkpoint
        shutil.copytree(checkpoints("onepass").parent, "runs/mine")
    vrdzoo(*command, *(QUICK if subcommand in ("train", "benchmark") else ()))
    (output_file,) = Path("runs").glob(f"*/{EXPECTED_FILES[subcommand]}")
    if subcommand == "predict":
        assert all(line["objects"] for line in read_lines(output_file))
    if subcommand in ("train", "score"):
        assert read_results(output_file.parent)[0]["total"] == layouts.COUNT


def test_first_readme_command_draws_a_scene_graph_in_bf16(vrdzoo, readme_inputs):
    vrdzoo(*README_COMMANDS[0], "precision=bf16", "output=out")
    assert read_lines("out/predictions.jsonl")[0]["relations"]
    assert {"photo.jpg.scene.png", "photo.jpg.graph.png"} < {x.name for x in Path("out/pictures").iterdir()}
