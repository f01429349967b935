"""python benchmarks/released_rvl_bert.py: seconds of RVL-BERT as its authors released it, printed as JSON.

It uses only what release 0.2.0 also has, so that `against_release.py` can run it on both.
"""

import json
import sys
from contextlib import chdir, redirect_stdout
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import median_seconds
from scenes import LABELS, PREDICATES, random_scene

import vrdzoo
from vrdzoo.models.rvl_bert.settings import RELEASED
from vrdzoo.workflows.train import train

CHECKPOINT = "released.ckpt"
TRAINING_IMAGE_COUNT = 6
OBJECT_COUNT = 8
PAIR_COUNT = 32


def write_checkpoint() -> None:
    """The network of the authors' VRD checkpoint, with a random ResNet: speed does not depend on weights."""
    head = vrdzoo.RVLBertModule(vrdzoo.Vocabulary(LABELS, PREDICATES), frozen_dropout=True, **RELEASED)
    for parameter in head.backbone.parameters():
        torch.nn.init.normal_(parameter, std=0.5 / parameter[0].numel() ** 0.5)
    head.backbone.mark_replaced()
    torch.save(head.checkpoint(), CHECKPOINT)


def write_split(split: str, seeds: range, pair_count: int) -> None:
    pairs = list(permutations(range(OBJECT_COUNT), 2))
    with Path(f"{split}.jsonl").open("w") as file:
        for seed in seeds:
            image, boxes, labels = random_scene(OBJECT_COUNT, seed=seed)
            image.save(f"{seed}.jpg")
            objects = [{"label": x, "box": box} for x, box in zip(labels, boxes.tolist(), strict=True)]
            relations = [
                {"subject": pairs[index][0], "predicate": PREDICATES[index], "object": pairs[index][1]}
                for index in np.random.default_rng(seed).permutation(len(pairs))[:pair_count]
            ]
            print(json.dumps({"image": f"{seed}.jpg", "objects": objects, "relations": relations}), file=file)


def time_prediction() -> float:
    head = vrdzoo.load(CHECKPOINT, cache_gb=0).to("cuda" if torch.cuda.is_available() else "cpu")
    scene = random_scene(OBJECT_COUNT)
    return median_seconds(lambda: head.predict(*scene))


def time_steps() -> tuple[float, float]:
    """Every image has the same pairs in each epoch, so the first epoch is cold and the others are warm."""
    write_split("train", range(TRAINING_IMAGE_COUNT), PAIR_COUNT)
    write_split("test", range(TRAINING_IMAGE_COUNT, TRAINING_IMAGE_COUNT + 1), 1)
    model = {"name": "rvl_bert", "epochs": 3, "max_pairs": PAIR_COUNT, "frozen_dropout": True} | RELEASED
    data = {"name": "jsonl", "root": ".", "batch_size": 1, "val_fraction": 0}
    train(model, data, "run", init=CHECKPOINT, cache="cache")
    cold, *warm = (epoch["seconds"] for epoch in json.loads(Path("run/run.json").read_text())["history"])
    return cold / TRAINING_IMAGE_COUNT, min(warm) / TRAINING_IMAGE_COUNT


if __name__ == "__main__":
    with TemporaryDirectory() as directory, chdir(directory), redirect_stdout(sys.stderr):
        write_checkpoint()
        timings = dict(
            zip(("predict", "cold step", "warm step"), (time_prediction(), *time_steps()), strict=True)
        )
    print(json.dumps(timings))
