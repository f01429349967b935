"""The summary table of a multirun, and `benchmark()` in Python."""

import re
from pathlib import Path

import pytest
import yaml
from support import QUICK, find_metric, read_record

from vrdzoo import InputError
from vrdzoo.workflows.benchmark import benchmark

TRAIN_SETTINGS = {
    "data": {"name": "shapes", "images": 12},
    "pixels": False,
    "trainer": {"max_epochs": 1, "enable_progress_bar": False},
}


def read_configs(directory):
    return {path.parent.name: yaml.safe_load(path.read_text()) for path in directory.glob("*/config.yaml")}


def test_multirun_ends_with_a_summary_table(vrdzoo):
    with pytest.raises(SystemExit):
        vrdzoo("train", "-m", "model=boxes", "model.lr=1e30,0.01", "data.images=12", *QUICK, "output=out")
    lines = vrdzoo.capture.readouterr().out.strip().splitlines()
    header, _, failed_row, finished_row = (re.split(r"  +", line.strip()) for line in lines[-4:])
    job_directory = Path("out/model.lr=0.01")
    assert failed_row == ["model.lr=1e+30", "failed"]
    assert dict(zip(header, finished_row, strict=True)) == {
        "job": job_directory.name,
        "status": "finished",
        "validation score": f"{read_record(job_directory)['val_score']:.2f}",
        "split": "test",
        "protocol": "predicate",
        "metric": "recall@50/k=1",
        "value": f"{find_metric(job_directory)['value']:.2f}",
    }


def test_summary_of_jobs_without_metrics_has_only_their_status(vrdzoo):
    console_output = vrdzoo("inspect", "-m", "data.images=3,6", "output=out")
    assert re.search(r"(?m)^job +status$", console_output)


def test_benchmark_takes_the_settings_of_the_command(tmp_path):
    report_path = benchmark(
        models=[{"name": "boxes", "width": 4}],
        seeds=[0, 3],
        model={"epochs": 2},
        output=tmp_path,
        **TRAIN_SETTINGS,
    )
    configs = read_configs(tmp_path)
    assert set(configs) == {f"model={name},seed={seed}" for name in ("boxes", "frequency") for seed in (0, 3)}
    config = configs["model=boxes,seed=3"]
    assert (config["seed"], config["pixels"], config["data"]["images"]) == (3, False, 12)
    assert (config["model"]["width"], config["model"]["epochs"]) == (4, 2)
    assert report_path.is_file()


def test_benchmark_keeps_two_variants_of_one_head_apart(tmp_path):
    models = [{"name": "boxes", "width": 4}, {"name": "boxes", "width": 8}]
    benchmark(models=models, baselines=[], output=tmp_path, **TRAIN_SETTINGS)
    assert sorted(config["model"]["width"] for config in read_configs(tmp_path).values()) == [4, 8]


def test_benchmark_takes_named_jobs(tmp_path):
    benchmark({"small": TRAIN_SETTINGS | {"model": {"name": "boxes", "width": 4}}}, tmp_path)
    assert set(read_configs(tmp_path)) == {"small", "model=frequency,seed=0"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modles": ["boxes"]}, "no setting"),
        ({"model": {"name": "boxes"}}, "models="),
        ({"models": ["boxes", "unknown"]}, "unknown"),
        ({"models": []}, "empty"),
        ({"jobs": ["boxes"]}, "models="),
        ({"jobs": {}, "seeds": [1]}, "either"),
    ],
)
def test_benchmark_rejects_invalid_settings_before_any_job(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        benchmark(output=tmp_path / "out", **settings)
    assert not list(tmp_path.iterdir())
