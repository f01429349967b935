"""What Lightning's users expect to work."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import QUICK, build_scene, find_metric, has_same_weights, read_record, read_results, write_lines

from vrdzoo import HeadSettings

SMALL = ("train", "model=boxes", "data.images=24")
STOPPING = (
    "+trainer.callbacks=[{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val/score,mode:max}]"
)
SWEEP = (*SMALL, "-m", "model.lr=0.01,0.02", "model.epochs=2", "output=out")


@pytest.mark.parametrize(
    ("how", "epochs"),
    [((STOPPING,), 4), (("callbacks=early_stopping", "callbacks.early_stopping.patience=1"), 2)],
)
def test_early_stopping_persists_after_a_kill(vrdzoo, how, epochs):
    for _ in range(2):
        vrdzoo(*SMALL, "model.lr=0", *how, "output=out")
        assert len(read_record("out")["history"]) == epochs
        Path("out/metrics.json").unlink()  # as if killed before its test


def test_strategies_plugins_and_profilers_by_target(vrdzoo):
    vrdzoo(
        *(*SMALL, *QUICK, "output=out"),
        "trainer.strategy={_target_:pytorch_lightning.strategies.SingleDeviceStrategy}",
        "+trainer.plugins=[{_target_:pytorch_lightning.plugins.MixedPrecision,precision:bf16-mixed,device:cpu}]",
        "+trainer.profiler={_target_:pytorch_lightning.profilers.SimpleProfiler,dirpath:.,filename:profile}",
        "+trainer.callbacks=[{_target_:pytorch_lightning.callbacks.ModelCheckpoint,dirpath:own}]",
        "+trainer.gradient_clip_val=0.5",
    )
    assert read_record("out")["precision"] == "bf16-mixed"
    assert "training_step" in Path("fit-profile.txt").read_text() and list(Path("own").glob("*.ckpt"))
    assert "NoSuch" in vrdzoo.get_error(*SMALL, "+trainer.callbacks=[{_target_:pytorch_lightning.NoSuch}]")


@pytest.mark.parametrize(
    ("monitor", "wanted"),
    [
        ("mean_recall", {"metric": "mean_recall"}),
        ("R@1", {"top": 1}),
        ("predcls/f1@2/k=3", {"protocol": "predcls", "metric": "f1", "top": 2, "k": 3}),
        ("zero_shot_recall", {"metric": "zero_shot_recall"}),
    ],
)
def test_monitor_picks_the_best_checkpoint(vrdzoo, monitor, wanted):
    protocols = ("protocols=[predicate,predcls]", "top=[1,2,50]", "data.val_fraction=0.7", "model.lr=0.1")
    vrdzoo(*SMALL, "model.epochs=5", f"monitor={monitor}", *protocols, "split=val", "output=out")
    scores = [epoch["val_score"] for epoch in read_record("out")["history"]]
    assert len(set(scores)) > 1
    assert find_metric("out", **{"protocol": "predicate"} | wanted)["value"] == pytest.approx(max(scores))
    assert read_record("out")["val_score"] == max(scores)


def test_zero_shot_on_validation_data_is_what_the_training_part_lacks(vrdzoo):
    write_lines("data/train.jsonl", [build_scene("a")])
    write_lines("data/val.jsonl", [build_scene("b", [(0, "on", 1), (2, "on", 0)])])
    vrdzoo("train", "model=frequency", "data=jsonl", "data.root=data", "split=val", "output=out")
    assert find_metric("out", metric="zero_shot_recall")["total"] == 1


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("monitor=loss", "is not a metric name"),
        ("monitor=accuracy", "true/false"),
        ("monitor=mR data.val_fraction=0", "needs a validation"),
    ],
)
def test_a_monitor_that_cannot_work_is_rejected(vrdzoo, more, cause):
    assert cause in vrdzoo.get_error(*SMALL, *more.split())


def test_sgd_and_the_cosine_schedule(vrdzoo):
    cosine = HeadSettings(schedule="cosine", warmup_steps=0)
    assert [cosine.compute_lr_factor(n, 60, 10) for n in (0, 20, 30, 60)] == pytest.approx([1, 0.75, 0.5, 0])
    vrdzoo(
        *SMALL, "model.optimizer=sgd", "model.schedule=cosine", "model.lr=0.1", "model.epochs=6", "output=out"
    )
    losses = [epoch["loss"] for epoch in read_record("out")["history"]]
    assert losses[-1] < losses[0]


@pytest.mark.cpu_only
def test_more_epochs_continue_a_finished_run_even_after_a_move(vrdzoo):
    arguments = (*SMALL, "model.schedule=constant", "model.warmup_steps=0", "model.lr=0.1")
    vrdzoo(*arguments, "model.epochs=3", "output=first")
    shutil.move("first", "out")
    assert "model.epochs=3, now 2" in vrdzoo.get_error(*arguments, "model.epochs=2", "output=out")
    assert "model.width" in vrdzoo.get_error(*arguments, "model.epochs=6", "model.width=3", "output=out")
    vrdzoo(*arguments, "model.epochs=6", "output=out")
    vrdzoo(*arguments, "model.epochs=6", "output=fresh")
    assert read_record("out")["continued"] == [3] and "continued" not in read_record("fresh")
    assert has_same_weights("out/best.ckpt", "fresh/best.ckpt") and has_same_weights(
        "out/last.ckpt", "fresh/last.ckpt"
    )
    assert read_results("out") == read_results("fresh") and not Path("first").exists()


def test_tensorboard_has_each_jobs_settings_and_metrics(vrdzoo):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    vrdzoo(*SWEEP, "logger=tensorboard")
    for lr in (0.01, 0.02):
        logs = Path(f"out/model.lr={lr}/logs/version_0")
        events = EventAccumulator(str(logs)).Reload()
        assert f"model.lr: {lr}" in (logs / "hparams.yaml").read_text()
        assert {"lr-AdamW", "val/score", "test/predicate/recall@50/k=1"} < set(events.Tags()["scalars"])
        assert events.Scalars("hp_metric")[-1].value == pytest.approx(
            read_record(logs.parents[1])["val_score"]
        )


@pytest.mark.slow
def test_mlflow_has_a_run_for_each_job(vrdzoo):
    vrdzoo.process(*SWEEP, "logger=mlflow")
    code = "import json, mlflow; c = mlflow.MlflowClient('sqlite:///mlflow.db')\n"
    code += "e = c.get_experiment_by_name('vrdzoo')\n"
    code += "print(json.dumps([x.to_dictionary() for x in c.search_runs([e.experiment_id])]))"
    runs = json.loads(subprocess.check_output([sys.executable, "-c", code]).splitlines()[-1])
    assert sorted(run["info"]["run_name"] for run in runs) == ["model.lr=0.01", "model.lr=0.02"]
    for run in runs:
        name, metrics = run["info"]["run_name"], run["data"]["metrics"]
        assert (run["info"]["status"], f"model.lr={run['data']['params']['model.lr']}") == ("FINISHED", name)
        assert metrics["test/predicate/recall50/k1"] == pytest.approx(find_metric(f"out/{name}")["value"])
        assert {"lr-AdamW", "val/score"} < metrics.keys()


def test_wandb_has_a_run_for_each_job(vrdzoo):
    vrdzoo.process(*SWEEP, "logger=wandb", "logger.offline=true")
    for lr in (0.01, 0.02):
        (file,) = Path(f"out/model.lr={lr}/wandb").glob("offline-run-*/*.wandb")
        content = file.read_bytes()
        assert all(
            x.encode() in content
            for x in (f"model.lr={lr}", "model.width", "lr-AdamW", "val/score", "test/predicate/recall@50")
        )


def test_early_stopping_without_its_metric_is_rejected(vrdzoo):
    assert "validation split" in vrdzoo.get_error(*SMALL, "callbacks=early_stopping", "data.val_fraction=0")
    assert "`val/score`" in vrdzoo.get_error(*SMALL, STOPPING.replace("val/score", "val/typo"))


@pytest.mark.parametrize(
    ("flag", "printed"),
    [
        ("fast_dev_run=true", "Epoch 1"),
        ("overfit_batches=1", "Epoch 1"),
        ("profiler=simple", "Profiler Report"),
    ],
)
def test_the_trainers_debugging_flags(vrdzoo, caplog, flag, printed):
    assert printed in vrdzoo(*SMALL, *QUICK, f"+trainer.{flag}", "output=out") + caplog.text
    assert find_metric("out")["total"] == 32


def test_accumulating_gradients_does_not_shrink_the_recorded_loss(vrdzoo):
    for batches in (1, 2):
        vrdzoo(
            *SMALL, *QUICK, "model.lr=0", f"trainer.accumulate_grad_batches={batches}", f"output={batches}"
        )
    assert read_record("2")["history"][0]["loss"] == pytest.approx(read_record("1")["history"][0]["loss"])


def test_averaged_weights_are_saved_tested_and_resumed(vrdzoo):
    averaging = "+trainer.callbacks=[{_target_:pytorch_lightning.callbacks.EMAWeightAveraging}]"
    arguments = ("train", "model=onepass", "data.images=12", "data.batch_size=2", averaging, "output=out")
    for epochs in (1, 2):
        vrdzoo(*arguments, f"model.epochs={epochs}")
    best = torch.load("out/best.ckpt")
    saved, raw = best["state_dict"], best["current_model_state"]
    assert any(not torch.equal(saved[key], raw[key]) for key in raw)
    # The saved average must be the weights that were validated, and also those that were tested.
    for split in ("val", "test"):
        vrdzoo("evaluate", "checkpoint=out/best.ckpt", "data.images=12", f"split={split}", f"output={split}")
    assert find_metric("val")["value"] == pytest.approx(read_record("out")["val_score"])
    assert read_results("test") == read_results("out")
