"""The text log that a command keeps in its run directory."""

import logging
from pathlib import Path

from support import QUICK

from vrdzoo.storage.run_log import capture_run_log, start_run_log

TRAIN = ("train", "model=boxes", "data.images=12", *QUICK)


def read_log(run_directory):
    return Path(run_directory, "vrdzoo.log").read_text(encoding="utf-8")


def test_log_is_appended_on_resume_and_unchanged_once_finished(vrdzoo):
    vrdzoo(*TRAIN, "output=out")
    first_log = read_log("out")
    assert "INFO Epoch 1: loss" in first_log
    assert first_log.endswith("Run finished.\n")

    vrdzoo(*TRAIN, "output=out")
    vrdzoo.get_error(*TRAIN, "model.width=4", "output=out")
    assert read_log("out") == first_log

    vrdzoo(*TRAIN, "trainer.max_epochs=2", "output=out")
    assert "Epoch 2: loss" in read_log("out").removeprefix(first_log)
    assert read_log("out").startswith(first_log)


def test_each_job_of_a_sweep_has_its_log(vrdzoo):
    vrdzoo.get_error(*TRAIN, "-m", "model.lr=1e30,0.01", "output=out")
    assert "ERROR Run stopped by InputError" in read_log("out/model.lr=1e+30")
    assert "ERROR" not in read_log("out/model.lr=0.01")
    assert read_log("out/model.lr=0.01").count("Epoch 1") == 1


def test_evaluate_and_pretrain_keep_a_log(vrdzoo, checkpoints):
    vrdzoo("evaluate", f"checkpoint={checkpoints('frequency')}", "data.images=12", "output=evaluation")
    vrdzoo("pretrain", "data.images=6", *QUICK, "output=pretraining")
    assert "Run finished." in read_log("evaluation")
    assert "Epoch 1: loss" in read_log("pretraining")


def test_rejected_command_writes_no_log(vrdzoo):
    vrdzoo.get_error(*TRAIN, "protocols=[unknown]", "output=out")
    assert not Path("out").exists()


def test_only_the_first_rank_writes_and_early_messages_are_kept(tmp_path):
    def log_run(is_first_rank):
        with capture_run_log(lambda: is_first_rank):
            logging.getLogger("vrdzoo.test").warning("before the start")
            start_run_log(tmp_path)

    log_run(is_first_rank=False)
    assert not list(tmp_path.iterdir())
    log_run(is_first_rank=True)
    assert "WARNING before the start" in read_log(tmp_path)
