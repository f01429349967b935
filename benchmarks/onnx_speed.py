"""ONNX Runtime beside torch in fp32, on an 800 x 600 image with nothing cached: onnx_speed.py [HEAD ...]

The heads are at their defaults, and untrained but for the ready model. Times are the process's CPU time.
"""

import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import in_fresh_process
from PIL import Image

import vrdzoo
from vrdzoo.models.registry import get_head_class, resolve_checkpoint
from vrdzoo.structures.predicates import VRD
from vrdzoo.workflows.export import export

LABELS = ("person", "bike", "hat", "traffic light", "dog", "street", "shirt", "sky")
REPEATS = 3


def time_call(work):
    started = time.process_time()
    result = work()
    return time.process_time() - started, result


def compare_runtimes(heads, objects):
    """Each head's median seconds, in turns, and the largest difference between their scores."""
    rng = np.random.default_rng(0)
    image = Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize((800, 600))
    boxes = np.sort(rng.uniform(0, [800, 600], (objects, 2, 2)), 1).reshape(-1, 4)
    inputs = image, boxes, np.resize(LABELS, objects).tolist()
    scores = [
        {(x.subject, x.predicate, x.object): x.score for x in head.predict(*inputs, None, len(VRD)).relations}
        for head in heads
    ]
    turns = [
        [time_call(lambda head=head: head.predict(*inputs))[0] for head in heads] for _ in range(REPEATS)
    ]
    difference = max(abs(score - scores[1][key]) for key, score in scores[0].items())
    return *map(statistics.median, zip(*turns, strict=True)), difference


def measure_head(name):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with TemporaryDirectory() as directory:
        checkpoint = resolve_checkpoint(None) if name == "ready" else Path(directory, "head.ckpt")
        if name != "ready":
            torch.save(get_head_class(name)(vrdzoo.Vocabulary(LABELS, VRD)).checkpoint(), checkpoint)
        taken, path = time_call(lambda: export(checkpoint, Path(directory, "out"), labels=LABELS))
        print(f"{name}: exported in {taken:.0f} s, {path.stat().st_size / 1e6:.0f} MB")
        heads = [vrdzoo.load(file, precision=32, cache_gb=0) for file in (checkpoint, path)]
        for objects in (8, 20):
            torch_seconds, exported, difference = compare_runtimes(heads, objects)
            print(
                f"  {objects} objects: torch {torch_seconds:.3f} s, ONNX Runtime {exported:.3f} s, "
                f"{torch_seconds / exported:.2f}x; scores within {difference:.0e}",
                flush=True,
            )


if __name__ == "__main__":
    for head in sys.argv[1:] or ("rvl_bert", "lpga", "onepass", "ready"):
        in_fresh_process(measure_head, head)
