import csv
from pathlib import Path

import pytest
from support import QUICK, get_shapes_lines, write_lines


def read_losses(column):
    with Path("out/logs/version_0/metrics.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


def write_shapes(captions=False, **changes):
    lines = [line | changes for line in get_shapes_lines("train")]
    for number, line in enumerate(lines):  # the text tells what a masked region or word is
        label = ("circle", "square")[number % 2]
        line["objects"] = [item | {"label": label} for item in line["objects"]]
        line |= {"relations": [], "caption": f"{label} on {label}"} if captions else {}
    write_lines("data/train.jsonl", lines)


@pytest.mark.parametrize("captions", [False, True])
def test_both_pretext_losses_fall_on_phrases_and_on_captions(vrdzoo, captions):
    write_shapes(captions)
    schedule = (
        "trainer.max_epochs=40",
        "+trainer.log_every_n_steps=1",
        "model.lr=0.003",
        "model.visual_gain=1",
    )
    vrdzoo("pretrain", "data=jsonl", "data.root=data", *schedule, "output=out")
    for column in ("train/words", "train/regions"):
        assert sum(read_losses(column)[-15:]) < 0.9 * sum(read_losses(column)[:15])
    assert Path("out/model.ckpt").exists()


def test_scenes_without_any_text_are_rejected(vrdzoo):
    write_shapes(relations=[])
    assert '"caption"' in vrdzoo.get_error("pretrain", "data=jsonl", "data.root=data", *QUICK)
