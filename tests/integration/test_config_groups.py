"""The generated files of conf/model/ and conf/data/, and the groups and settings that --help lists."""

import re
import runpy
from pathlib import Path

import pytest
import yaml
from support import QUICK, REPOSITORY, read_record

from vrdzoo.cli.arguments import Command
from vrdzoo.cli.compose import compose_jobs

CONFIG_DIRECTORY = REPOSITORY / "conf"


def read_group_files(config_directory, group):
    return {path.name: path.read_text(encoding="utf-8") for path in (config_directory / group).glob("*.yaml")}


def compose_model(*overrides, config_dir=None):
    return compose_jobs(Command("train", list(overrides), config_dir=config_dir))[0].arguments["model"]


def write_user_config(name, text):
    path = Path("configs", f"{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_generated_configs_are_current(tmp_path):
    generator = runpy.run_path(str(REPOSITORY / "tools/generate_configs.py"))
    generator["write_config_files"](tmp_path)
    for group in ("model", "data"):
        expected_files = read_group_files(tmp_path, group)
        assert expected_files
        assert read_group_files(CONFIG_DIRECTORY, group) == expected_files, "Run `make configs`."


def test_train_receives_only_the_explicit_model_settings():
    default_epochs = yaml.safe_load((CONFIG_DIRECTORY / "model/lpga.yaml").read_text())["epochs"]
    assert compose_model() == {"name": "lpga"}
    assert compose_model("model=boxes", "model.width=3") == {"name": "boxes", "width": 3}
    assert compose_model(f"model.epochs={default_epochs}") == {"name": "lpga", "epochs": default_epochs}


def test_copied_configs_are_selected_by_their_file_names(vrdzoo):
    for group, name, key, value in (("model", "boxes", "width", 5), ("data", "shapes", "images", 12)):
        text = (CONFIG_DIRECTORY / group / f"{name}.yaml").read_text()
        write_user_config(f"{group}/mine", re.sub(rf"(?m)^{key}: \d+", f"{key}: {value}", text))
    assert compose_model("model=mine", config_dir="configs") == {"name": "boxes", "width": 5}
    vrdzoo("train", "--config-dir", "configs", "model=mine", "data=mine", *QUICK, "output=out")
    assert read_record("out")["settings"]["width"] == 5
    assert yaml.safe_load(Path("out/config.yaml").read_text())["data"]["images"] == 12


def test_user_config_can_extend_a_builtin_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_user_config("model/mine", "defaults: [lpga, _self_]\nlr: 0.5\n")
    assert compose_model("model=mine", config_dir="configs") == {"name": "lpga", "lr": 0.5}


def read_help(vrdzoo, *arguments):
    with pytest.raises(SystemExit, match="0"):
        vrdzoo(*arguments, "--help")
    return vrdzoo.capture.readouterr().out


@pytest.mark.parametrize(
    ("subcommand", "expected_groups"),
    [
        ("train", "model data words trainer logger callbacks debug experiment recipe"),
        ("evaluate", "data trainer"),
        ("pretrain", "data trainer logger"),
        ("benchmark", "table"),
        ("score", "data"),
        ("predict", ""),
        ("cache", ""),
    ],
)
def test_help_lists_only_the_groups_of_the_subcommand(vrdzoo, subcommand, expected_groups):
    help_text = read_help(vrdzoo, subcommand)
    assert re.findall(r"(?m)^  (\w+)= ", help_text) == expected_groups.split()


def test_help_omits_the_settings_that_the_subcommand_does_not_use(vrdzoo):
    assert "max_epochs:" in read_help(vrdzoo, "train")
    evaluate_help = read_help(vrdzoo, "evaluate")
    assert "limit_test_batches:" in evaluate_help
    assert "max_epochs:" not in evaluate_help
    assert "workers:" not in read_help(vrdzoo, "score")
    assert "-m sweeps" not in read_help(vrdzoo, "cache")


PLUGIN_SOURCE = """
from vrdzoo.training.settings import HeadSettings

class Head:
    class Settings(HeadSettings, kw_only=True, frozen=True):
        depth: int = 2  # the number of layers
"""


def test_plugin_needs_no_config_file(vrdzoo, tmp_path, monkeypatch):
    Path("config_plugin.py").write_text(PLUGIN_SOURCE)
    metadata_directory = tmp_path / "config_plugin-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: config_plugin\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[vrdzoo.heads]\nconfig_plugin = config_plugin:Head\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert compose_model("model=config_plugin", "model.depth=3") == {"name": "config_plugin", "depth": 3}
    assert re.search(r"depth: 2 +# the number of layers", read_help(vrdzoo, "train", "model=config_plugin"))
