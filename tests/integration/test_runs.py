"""Runs are reproducible, and hard to lose."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import QUICK, build_scene, find_metric, has_same_weights, read_results, write_lines

SMALL = ("model=lpga", "data.images=24", "trainer.enable_progress_bar=false")
# Dies in the middle of writing the given file for the second time.
KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from vrdzoo.cli.main import main
save, saved = torch.save, []
def dying(content, path):
    save(content, path)
    saved.append(str(path).endswith(sys.argv[1]))
    if sum(saved) == 2:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = dying
main(sys.argv[2:])
"""


@pytest.mark.cpu_only
def test_a_seed_fixes_the_run_with_any_number_of_workers(vrdzoo):
    for name, more in (("a", "data.workers=0"), ("b", "data.workers=2"), ("c", "seed=1")):
        vrdzoo("train", *SMALL, "model.epochs=2", more, f"output={name}")
    assert read_results("a") == read_results("b")
    assert has_same_weights("a/last.ckpt", "b/last.ckpt")
    assert not has_same_weights("a/last.ckpt", "c/last.ckpt")


@pytest.mark.parametrize(
    ("file", "more"), [("last.ckpt", "model=rvl_bert"), ("best.ckpt", "data.val_fraction=0")]
)
@pytest.mark.cpu_only
def test_a_run_killed_while_saving_ends_as_an_unbroken_one(vrdzoo, file, more):
    arguments = ("train", *SMALL, more, "model.epochs=3")
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_SAVING, file, *vrdzoo.arguments(*arguments), "output=a"]
    )
    assert killed.returncode == -9
    assert not Path("a/metrics.json").exists()
    vrdzoo(*arguments, "output=a")
    vrdzoo(*arguments, "output=b")
    assert read_results("a") == read_results("b")
    assert has_same_weights("a/last.ckpt", "b/last.ckpt")
    assert has_same_weights("a/best.ckpt", "b/best.ckpt")
    assert not list(Path("a").glob(".partial*"))


def test_a_run_records_itself_is_never_overwritten_and_may_move(vrdzoo):
    arguments = ("train", *SMALL, *QUICK)
    vrdzoo(*arguments, "output=out")
    record = json.loads(Path("out/run.json").read_text())
    assert yaml.safe_load(Path("out/config.yaml").read_text())["model"]["lr"] == 0.01
    assert record["versions"]["torch"] and record["inputs"]["data"]
    assert list(Path("out/logs").rglob("metrics.csv"))

    written = Path("out/best.ckpt").stat().st_mtime_ns
    assert f"{find_metric('out')['value']:.2f}" in vrdzoo(*arguments, "output=out")
    assert "model.lr=0.01, now 0.5" in vrdzoo.get_error(*arguments, "model.lr=0.5", "output=out")
    assert "vrdzoo train" in vrdzoo.get_error(
        "evaluate", "checkpoint=out/best.ckpt", "data.images=24", "output=out"
    )
    assert Path("out/best.ckpt").stat().st_mtime_ns == written

    shutil.move("out", "elsewhere")
    vrdzoo("evaluate", "checkpoint=elsewhere/best.ckpt", "data.images=24", "output=again")
    assert read_results("again") == read_results("elsewhere")


def test_changed_data_or_foreign_files_are_not_taken_for_a_finished_run(vrdzoo):
    arguments = ("train", "model=frequency", "data=jsonl", "data.root=data")
    write_lines("data/train.jsonl", [build_scene("a")])
    write_lines("data/test.jsonl", [build_scene("b")])
    vrdzoo(*arguments, "output=out")
    write_lines("data/test.jsonl", [build_scene("b", [(1, "on", 0)])])
    assert "other data" in vrdzoo.get_error(*arguments, "output=out")
    write_lines("mine/metrics.json", [{"mine": 1}])
    assert "already holds metrics.json" in vrdzoo.get_error(*arguments, "output=mine")


def test_the_best_checkpoint_is_chosen_on_validation_data(vrdzoo):
    vrdzoo("train", *SMALL, "model.epochs=5", "model.lr=0.3", "split=val", "output=out")
    history = json.loads(Path("out/run.json").read_text())["history"]
    assert find_metric("out", split="val")["value"] == max(epoch["val_score"] for epoch in history)


def test_a_non_finite_loss_stops_the_run(vrdzoo):
    message = vrdzoo.get_error("train", "model=boxes", "data.images=24", "model.lr=1e30", "output=out")
    assert "The loss became" in message and "model.lr" in message
    assert not Path("out/metrics.json").exists()


def test_init_starts_from_an_earlier_run(vrdzoo, checkpoints):
    vrdzoo("train", *SMALL, *QUICK, f"init={checkpoints('lpga')}", "model.lr=0", "seed=5", "output=out")
    assert has_same_weights("out/best.ckpt", checkpoints("lpga"))
    assert "model=lpga" in vrdzoo.get_error(
        "train", "model=onepass", "data.images=24", f"init={checkpoints('lpga')}"
    )
