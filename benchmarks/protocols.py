"""python benchmarks/protocols.py CHECKPOINT VRD_DIRECTORY: evaluate one model under every protocol.

The detections are simulated: the ground-truth boxes, with 20% of the labels sampled at random.
"""

import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from vrdzoo import Scene, VRDDataModule
from vrdzoo.data.scene_file import write_scenes
from vrdzoo.metrics.protocols import PROTOCOLS
from vrdzoo.workflows.evaluate import evaluate

if __name__ == "__main__":
    checkpoint, root = sys.argv[1:]
    data = VRDDataModule(root, pixels=False)
    rng = random.Random(0)

    def corrupt_labels(scene: Scene) -> Scene:
        for item in scene.objects:
            if rng.random() < 0.2:
                item.label = rng.choice(data.vocabulary.objects)
        return scene

    with TemporaryDirectory() as output_directory:
        detections_path = Path(output_directory, "detections.jsonl")
        write_scenes(detections_path, map(corrupt_labels, data.official["test"]))
        data_config = {"name": "vrd", "root": root}
        evaluate(
            checkpoint, data_config, output_directory, protocols=list(PROTOCOLS), detector=detections_path
        )
