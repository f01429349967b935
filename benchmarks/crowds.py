"""python benchmarks/crowds.py: time and peak memory on crowded images, each head at its defaults."""

from itertools import islice

import torch
from common import in_fresh_process, peak_gb, seconds
from scenes import PREDICATES, random_scene
from tabulate import tabulate

from vrdzoo import Relation, Vocabulary
from vrdzoo.data.collation import TrainingCollator
from vrdzoo.models.registry import get_head_class
from vrdzoo.structures.example import build_example
from vrdzoo.structures.precision import get_autocast_dtype

LABELS = tuple(f"thing {number}" for number in range(100))
CHUNKS = 40  # of LPGA's and RVL-BERT's 3,903 on 1,000 objects: the rest would take up to hours


def build_dense_scene(objects: int) -> tuple:
    image, boxes, _ = random_scene(objects)
    return image, boxes, [LABELS[n % len(LABELS)] for n in range(objects)]


def time_prediction(name: str, objects: int) -> str:
    head = get_head_class(name)(Vocabulary(LABELS, PREDICATES), cache_gb=0)
    head.predict(*build_dense_scene(2))
    if shortened := name != "onepass" and objects == 1000:
        every = head.split_pairs
        head.split_pairs = lambda batch: islice(every(batch), CHUNKS)
        head.task.build_scene = lambda pair_scores, *_: pair_scores.query.example.scene
    duration = seconds(lambda: head.predict(*build_dense_scene(objects)))
    return f"{duration:.1f} s{' (1%)' * shortened}, {peak_gb():.1f} GB"


def time_training(name: str, objects: int) -> str:
    """A step on eight such images, each with as many relations as objects."""
    head = get_head_class(name)(Vocabulary(LABELS, PREDICATES), cache_gb=0).train()
    examples = [build_example(*build_dense_scene(objects - n)) for n in range(8)]
    for example in examples:
        example.scene.relations = [Relation(n, PREDICATES[n % 70], n + 1) for n in range(objects - 8)]

    def run_step() -> None:
        with head.build_predictor().autocast():
            loss = head.loss(
                *TrainingCollator(head.task, head.build_batch_builder(get_autocast_dtype(head.device)), None)(
                    examples
                )
            )
        loss.backward()

    return f"{seconds(run_step):.1f} s, {peak_gb():.1f} GB"


if __name__ == "__main__":
    print(f"torch {torch.__version__}")
    heads, cases = (
        ("onepass", "lpga", "rvl_bert"),
        ((time_prediction, 100), (time_prediction, 1000), (time_training, 500)),
    )
    rows = [
        [f"{work.__name__}, {n:,} objects", *(in_fresh_process(work, x, n) for x in heads)]
        for work, n in cases
    ]
    print(tabulate(rows, ["Work", *heads], "github"))
