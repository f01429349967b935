"""A metric recomputed from image weights equals the metric of a dataset that repeats those images."""

import numpy as np
import pytest
from msgspec.structs import replace

from vrdzoo import Object, Relation, Scene
from vrdzoo.metrics.average_precision import get_annotated_scores
from vrdzoo.metrics.resampling import build_statistic
from vrdzoo.metrics.results import format_metric_name
from vrdzoo.metrics.rows import hash_image_id
from vrdzoo.metrics.suite import MetricSuite

PREDICATES = ["on", "near", "under", "holds"]
PAIRS = [(0, 1), (1, 2), (2, 0), (1, 0)]
SEEN_TRIPLETS = [(a, predicate, b) for a in "ab" for predicate in PREDICATES[:2] for b in "ab"]


def generate_scenes(rng, name):
    """Return a true and a predicted scene. The scores are coarse, so that many are tied."""
    objects = [Object(str(rng.choice(["a", "b"])), (20 * index, 0, 20 * index + 9, 9)) for index in range(3)]
    relations = [
        Relation(PAIRS[index][0], str(rng.choice(PREDICATES, p=[0.5, 0.3, 0.15, 0.05])), PAIRS[index][1])
        for index in rng.integers(len(PAIRS), size=rng.integers(1, 6))
    ]
    scored = [Relation(s, p, o, score=int(rng.integers(8)) / 8) for s, o in PAIRS for p in PREDICATES]
    return Scene(id=name, objects=objects, relations=relations), Scene(
        id=name, objects=objects, relations=scored
    )


def evaluate_scenes(scene_pairs):
    suite = MetricSuite(["predicate", "predcls"], PREDICATES, "rank", SEEN_TRIPLETS, top=[2, 5], k=[1, 4])
    for true_scene, predicted_scene in scene_pairs:
        ground_truth, predicted = (
            suite.build_graph(true_scene),
            suite.build_graph(predicted_scene, scored=True),
        )
        for recall in suite.recalls.values():
            recall.add(predicted, ground_truth)
        suite.mean_ap.add(ground_truth, *get_annotated_scores(predicted, ground_truth, 4), np.arange(4))
    return suite.compute_results("test")


@pytest.mark.parametrize("seed", range(5))
def test_weights_equal_repeated_images_for_every_metric(seed):
    rng = np.random.default_rng(seed)
    scene_pairs = [generate_scenes(rng, name) for name in sorted(range(14), key=hash_image_id)]
    evaluation = evaluate_scenes(scene_pairs)
    repeat_counts = rng.integers(3, size=len(scene_pairs))
    resampled = evaluate_scenes(
        [replace(scene, id=f"{scene.id} {copy}") for scene in scenes]
        for scenes, repeat_count in zip(scene_pairs, repeat_counts, strict=True)
        for copy in range(repeat_count)
    )
    expected_values = {format_metric_name(record): record["value"] for record in resampled.results}
    kinds = {record["metric"] for record in evaluation.results}
    assert kinds == {"recall", "zero_shot_recall", "mean_recall", "f1", "mean_ap"}
    weights = np.column_stack([np.ones(len(scene_pairs)), repeat_counts])
    records_by_name = {format_metric_name(record): record for record in evaluation.results}
    for name, record in records_by_name.items():
        statistic = build_statistic(name, records_by_name, evaluation.per_image, evaluation.arrays)
        assert statistic(weights) == pytest.approx([record["value"], expected_values[name]]), name
