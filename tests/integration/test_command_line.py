"""Argument parsing, error messages, help texts and sweeps."""

import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import yaml
from support import BASELINES, HEADS, QUICK, build_scene, read_results, write_lines

from vrdzoo.cli.main import SUBCOMMANDS
from vrdzoo.data.registry import list_dataset_names
from vrdzoo.workflows.sharing import partition_gpus

SMALL = ("data.images=12", *QUICK)


@pytest.mark.parametrize("name", ["café", "IMG (1)", "epoch=3", "a,b", "it's [x]", "${x}", "007", "~/home"])
def test_paths_with_special_characters_need_no_quoting(vrdzoo, checkpoints, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(checkpoints("frequency"), Path(f"{name}.ckpt").expanduser())
    vrdzoo("evaluate", f"checkpoint={name}.ckpt", "data.images=12", f"output={name}")
    assert read_results(Path(name).expanduser())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train modle=lpga", "Did you mean 'model'?"),
        ("train model=lpga model.epoch=3", "Did you mean 'model.epochs'?"),
        ("train model=lgpa", "lpga"),
        ("train model=lpga lpga.epoch=3", "Did you mean 'epochs'?"),
        ("train model.lr=fast", "lr"),
        ("train data=vrd", "data.root=DIR"),
        ("train data.images=12 words=word2vec", "words.path"),
        ("train data.images=12 protocols=[sgdet]", "detector="),
        ("train data.images=12 protocols=[recall]", "Unknown protocol"),
        ("train data.images=12 split=valid", "train, val, test"),
        ("train seed=0,1", "-m"),
        ("predict", "input=..."),
        ("benchmark model=lpga", "models=[...]"),
        ("report runs=nowhere", "no finished run"),
        ("fit", "no subcommand 'fit'"),
        ("predict input=a.jpg model=lpga", "has no setting 'model'"),
        ("train optimizer.lr=1", "has no setting 'optimizer.lr'"),
        ("train trainer.profiler=simple", "+trainer.profiler=..."),
        ("train hydra/launcher=unknown", "The extras optuna and slurm"),
        ("train -m logger=csv,null", "one of its options"),
        ("train logger=null --cfg job", "one of its options"),
    ],
)
def test_invalid_command_prints_an_error_and_writes_nothing(vrdzoo, arguments, message):
    assert message in vrdzoo.get_error(*arguments.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize("argument", ["--help", "modle=x"])
def test_help_and_unknown_settings_do_not_import_torch(argument):
    code = "import sys; from vrdzoo.cli.main import main\n"
    code += f"try: main(['train', {argument!r}])\nfinally: print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    module_names = process.stdout.splitlines()[-1].split()
    assert "hydra" in module_names
    assert "torch" not in module_names


def test_sweep_continues_after_a_failed_job_and_skips_finished_jobs(vrdzoo):
    sweep = ("train", "model=boxes", "model.lr=1e30,0.01", "-m", "seed=0,1", *SMALL, "output=out")
    assert "2 job(s) failed" in vrdzoo.get_error(*sweep)
    modification_times = {path: path.stat().st_mtime_ns for path in Path("out").glob("*/metrics.json")}
    assert sorted(path.parent.name for path in modification_times) == [
        "model.lr=0.01,seed=0",
        "model.lr=0.01,seed=1",
    ]
    assert "2 job(s) failed" in vrdzoo.get_error(*sweep)
    assert "model.width=256, now 8" in vrdzoo.get_error(*sweep, "model.width=8")
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}


def test_gpus_are_partitioned_among_workers():
    assert partition_gpus(["4", "5", "6", "7"], 2) == ["4,6", "5,7"]
    assert partition_gpus(["0", "1"], 3) == ["0", "1", "0"]
    assert partition_gpus(["0", "1", "2", "3"], 3, min_gpu_count=2) == ["0,2", "1,3", "0,2"]
    assert partition_gpus([], 2) == ["", ""]


def test_benchmark_adds_the_baseline_and_applies_per_head_settings(vrdzoo):
    vrdzoo("benchmark", "models=[boxes,language]", "seeds=[0,3]", "boxes.width=8", *SMALL, "output=out")
    configs = {
        path.parent.name: yaml.safe_load(path.read_text()) for path in Path("out").glob("*/config.yaml")
    }
    assert {name: (config["seed"], config["model"].get("width")) for name, config in configs.items()} == {
        f"model={model},seed={seed}": (seed, width)
        for model, width in (("boxes", 8), ("language", 256), ("frequency", None))
        for seed in (0, 3)
    }
    assert all(
        Path("out", name).exists() for name in ("report.html", "report.md", "report.tex", "results.csv")
    )


@pytest.mark.parametrize(
    ("arguments", "job_name"),
    [
        ("train -m model=boxes,language model.width=4", "model=language"),
        ("benchmark models=[boxes,language] model.width=4", "model=language,seed=0"),
    ],
)
def test_sweep_accepts_a_setting_that_the_default_head_lacks(vrdzoo, arguments, job_name):
    vrdzoo(*arguments.split(), *SMALL, "output=out")
    assert yaml.safe_load(Path("out", job_name, "config.yaml").read_text())["model"]["width"] == 4


@pytest.mark.parametrize(
    "arguments",
    [
        *sorted(set(SUBCOMMANDS) - {"train", "prepare"}),
        *(f"train model={name}" for name in HEADS + BASELINES),
        *(f"train data={name} words=word2vec" for name in list_dataset_names()),
    ],
)
def test_help_explains_every_setting(vrdzoo, capfd, arguments):
    vrdzoo.tiny = None
    with pytest.raises(SystemExit, match="0"):
        vrdzoo(*arguments.split(), "--help")
    settings = re.findall(r"^ *\w+: .*$", capfd.readouterr().out, re.MULTILINE)
    assert settings and [line for line in settings if "  # " not in line] == []


def test_redirected_output_has_one_line_per_epoch(vrdzoo):
    console_output = vrdzoo("train", "model=boxes", "data.images=12", "model.epochs=3")
    assert len(re.findall(r"^Epoch \d: loss .*validation", console_output, re.MULTILINE)) == 3
    assert "\r" not in console_output and len(console_output) < 2000


def test_characters_that_stdout_cannot_encode_are_escaped(vrdzoo):
    write_lines("data/train.jsonl", [build_scene("桌子")])
    with Path("log").open("w", encoding="cp1252") as file, redirect_stdout(file):
        vrdzoo.get_error("inspect", "data=jsonl", "data.root=data")
    assert r"Scene '\u684c\u5b50' has no" in Path("log").read_text()


@pytest.mark.parametrize(
    ("setting", "message"),
    [("trainer=tpu", "cpu ddp gpu"), ("logger=null", "one of its options"), ("protocols=3", "a protocol")],
)
def test_invalid_value_prints_an_error(vrdzoo, setting, message):
    assert message in vrdzoo.get_error("train", "model=frequency", "data.images=6", setting)
