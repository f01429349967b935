"""Hydra's sweepers, launchers and user configs, and `vrdzoo prepare`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import layouts
import pytest
import yaml
from support import BENCHMARKED, QUICK, mark_slow, read_lines, read_record, read_results

from vrdzoo.backbones.cache import FeatureCache

SMALL = ("model=boxes", "data.images=24", *QUICK)
SEARCH = (
    "train",
    "-m",
    "hydra/sweeper=optuna",
    "hydra.sweeper.n_trials=4",
    *SMALL,
    "data.val_fraction=0.7",
    "data.batch_size=1",
    "output=out",
)
GPU_RECORDER_SOURCE = """
import os, time, pathlib, pytorch_lightning
class GpuRecorder(pytorch_lightning.Callback):
    def on_fit_start(self, trainer, module):
        pathlib.Path(f"gpus-{os.getpid()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        while len(list(pathlib.Path().glob("gpus-*"))) < 2:  # wait until both jobs are running
            time.sleep(0.05)
"""


def test_search_maximises_the_validation_score(vrdzoo):
    search = (*SEARCH, "model.lr=interval(1e-4,1e-1)", "monitor=mean_ap")  # a metric without ties
    vrdzoo(*search)
    trials = {path: read_record(path) for path in Path("out").glob("model.lr=*")}
    scores = [trial["val_score"] for trial in trials.values()]
    assert len(trials) == 4 and len(set(scores)) > 1
    assert yaml.safe_load(Path("out/optimization_results.yaml").read_text())["best_value"] == max(scores)
    assert all(trial["search"] == ["model.lr"] for trial in trials.values())
    assert {record["split"] for path in trials for record in read_results(path)} == {"val"}
    vrdzoo(*search)  # repeats the same trials, which are already finished
    assert set(Path("out").glob("model.lr=*")) == set(trials)


def test_search_continues_after_a_diverged_trial_and_needs_validation_data(vrdzoo):
    assert "validation split" in vrdzoo.get_error(*SEARCH, "model.lr=interval(0,1)", "data.val_fraction=0")
    console_output = vrdzoo(*SEARCH, "model.lr=choice(1e30,0.01)")
    assert "scores 0" in console_output and re.search(
        r"best validation score .*model.lr=0.01", console_output
    )


def test_example_search_records_its_swept_settings(vrdzoo):
    vrdzoo(
        "train",
        "-m",
        "experiment=search_onepass",
        "hydra.sweeper.n_trials=2",
        "pixels=false",
        *SMALL[1:],
        "output=out",
    )
    assert [read_record(path.parent)["search"] for path in Path("out").glob("*/run.json")] == [
        ["model.lr", "model.dropout", "model.width"]
    ] * 2


@pytest.mark.parametrize(
    "launcher_override",
    [mark_slow("hydra/launcher=submitit_local"), mark_slow("hydra/launcher=joblib"), "parallel=2"],
)
@pytest.mark.cpu_only
def test_launched_benchmark_partitions_gpus_and_writes_the_report(vrdzoo, launcher_override):
    Path("recorder.py").write_text(GPU_RECORDER_SOURCE)
    python_path = os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "4,5", "PYTHONPATH": python_path}
    overrides = ["+trainer.callbacks=[{_target_:recorder.GpuRecorder}]"]
    if "joblib" in launcher_override:
        overrides.append("hydra.launcher.n_jobs=2")
    vrdzoo.process(
        "benchmark",
        "models=[boxes]",
        *SMALL[1:],
        "trainer.accelerator=cpu",
        launcher_override,
        *overrides,
        "output=out",
        env=environment,
    )
    assert sorted(path.read_text() for path in Path().glob("gpus-*")) == ["4", "5"]
    assert all(name in Path("out/report.md").read_text() for name in ("boxes", "frequency"))
    vrdzoo("train", *SMALL, "output=local")
    assert read_results("out/model=boxes,seed=0") == read_results("local")


def test_failed_launcher_job_is_reported(vrdzoo):
    message = vrdzoo.get_error(
        "train",
        "-m",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=1",
        *SMALL,
        "model.lr=1e30,0.01",
        "output=out",
    )
    assert "1 job(s) failed" in message and read_results("out/model.lr=0.01")


@pytest.mark.parametrize("sweep_template", ["{},{}", "choice({},{})", "choice('{}', '{}')", "[{},{}]"])
def test_sweep_over_paths_that_contain_commas(vrdzoo, checkpoints, sweep_template):
    paths = [Path("model=a,seed=0 (1)/best.ckpt"), Path("b,c.ckpt")]
    paths[0].parent.mkdir()
    for path, name in zip(paths, ("boxes", "frequency"), strict=True):
        path.write_bytes(checkpoints(name).read_bytes())
    vrdzoo("evaluate", "-m", f"checkpoint={sweep_template.format(*paths)}", "data.images=24", "output=out")
    assert sorted(read_record(path.parent)["model"] for path in Path("out").glob("*/run.json")) == [
        "boxes",
        "frequency",
    ]


def test_input_accepts_a_list_of_paths(vrdzoo, checkpoints):
    for name in ("a/1.jpg", "b/2.jpg", "b/3.jpg", "not listed.jpg"):
        layouts.write_image(Path(name))
    Path("detections.jsonl").write_text('{"image": "a/1.jpg", "objects": []}')
    vrdzoo(
        "predict",
        f"checkpoint={checkpoints('boxes')}",
        "input=[a/1.jpg, b]",
        "detector=detections.jsonl",
        "output=out",
    )
    assert [line["id"] for line in read_lines("out/predictions.jsonl")] == ["a/1.jpg", "b/2.jpg", "b/3.jpg"]


def test_config_dir_adds_user_configs(vrdzoo):
    files = {
        "experiment/mine.yaml": "defaults:\n  - override /model: boxes\nmodel:\n  width: 5\n",
        "experiment/grid.yaml": "defaults: [mine]\nhydra: {mode: MULTIRUN, sweeper: {params: {seed: '3,4'}}}",
        "table/custom.yaml": "experiments: [mine]\n",
    }
    for name, text in files.items():
        Path("configs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("configs", name).write_text(f"# @package _global_\n{text}")
    vrdzoo("train", "--config-dir", "configs", "experiment=mine", *SMALL[1:], "output=one")
    vrdzoo("train", "experiment=grid", "--config-dir=configs", *SMALL[1:], "output=grid")
    vrdzoo("benchmark", "table=custom", *SMALL[1:], "-cd", "configs", "output=table")
    for run_directory in ("one", "grid/seed=3", "grid/seed=4", "table/experiment=mine,seed=0"):
        assert read_record(run_directory)["settings"]["width"] == 5
    assert "width: 5" in vrdzoo("train", "-cd", "configs", "experiment=mine", "--cfg", "job")


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        mark_slow(("rvl_bert.regions=released", "lpga.backbone_pass=crop", "model.flip=true")),
        mark_slow(("pixels=false",)),
    ],
    ids=str,
)
def test_after_prepare_no_job_computes_a_feature(vrdzoo, monkeypatch, overrides):
    monkeypatch.setattr("vrdzoo.backbones.cache._memory_cache", {})
    arguments = ("benchmark", "seeds=[0,1]", "data.images=9", "cache=features", *overrides, *QUICK)
    vrdzoo("prepare", *vrdzoo.arguments(*arguments))
    assert not Path("runs").exists()
    monkeypatch.setattr("vrdzoo.workflows.scoring.TIMED_IMAGES", 0)  # latency is timed without the cache
    monkeypatch.setattr("vrdzoo.backbones.cache._memory_cache", {})
    monkeypatch.setattr(FeatureCache, "write", lambda _, source, *rest: pytest.fail(f"{source} ran"))
    vrdzoo(*arguments)
    assert len(list(Path("runs").glob("*/*/metrics.json"))) == 2 * (len(BENCHMARKED) + 1)


@pytest.mark.network
@pytest.mark.slow
def test_after_prepare_no_job_accesses_the_network(vrdzoo):
    vrdzoo.tiny = None
    arguments = [
        "benchmark",
        "rvl_bert.layers=1",
        "data.images=3",
        "detector=facebook/detr-resnet-50",
        "cache=features",
        *QUICK,
    ]
    vrdzoo("prepare", *arguments)
    code = "import os, sys; from vrdzoo.cli.main import main\n"
    code += "network_events = ('socket.connect', 'socket.getaddrinfo')\n"
    code += "sys.addaudithook(lambda event, _: event in network_events and os._exit(7))\n"
    assert subprocess.run([sys.executable, "-c", f"{code}main({arguments})"]).returncode == 0
