"""python benchmarks/recall.py VRD_DIRECTORY PREDICTIONS: time the 18 predcls metrics on in-memory tensors."""

import sys
from pathlib import Path

import torch
from common import median_seconds, show

from vrdzoo import Graph, RecallAtK, Scene, VRDDataModule
from vrdzoo.data.scene_file import read_scenes
from vrdzoo.metrics.suite import MetricSuite

SCENE_GRAPH_BENCHMARK_U = 210  # its evaluator's time on two cores; docs/speed.md has the method

if __name__ == "__main__":
    data = VRDDataModule(sys.argv[1], pixels=False)
    suite = MetricSuite(["predcls"], data.predicates, "rank", data.seen_triplets)
    (seen,) = [metric.seen for metric in suite.recalls.values()]

    def convert_to_tensors(scene: Scene, scored: bool) -> list[torch.Tensor]:
        graph = suite.build_graph(scene, scored)
        arrays = (graph.labels, graph.boxes, graph.relations, graph.scores)
        return [torch.from_numpy(array) for array in arrays]

    ground_truth = {scene.name: convert_to_tensors(scene, scored=False) for scene in data.official["test"]}
    predicted_scenes = read_scenes(Path(sys.argv[2]), skip_box_checks=True)
    predictions = {scene.name: convert_to_tensors(scene, scored=True) for scene in predicted_scenes}

    def compute_metrics() -> dict[str, torch.Tensor]:
        metric = RecallAtK("predcls", (20, 50, 100), (1, 70), seen)
        for name, prediction in predictions.items():
            metric.update([Graph(*prediction)], [Graph(*ground_truth[name], id=name)])
        return metric.compute()

    show(
        f"{len(compute_metrics())} predcls metrics", median_seconds(compute_metrics), SCENE_GRAPH_BENCHMARK_U
    )
