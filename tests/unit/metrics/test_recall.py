"""RecallAtK against a slow reference implementation, and against cases with known results."""

import random
from collections import defaultdict
from itertools import permutations, product
from statistics import mean
from typing import NamedTuple

import numpy as np
import pytest
import torch

from vrdzoo import Graph, InputError, RecallAtK
from vrdzoo.metrics.graph import select_top_triplets
from vrdzoo.metrics.protocols import PROTOCOLS, Protocol

TOPS = (1, 3, 50)
KS = (1, 2, 9)  # there are 3 predicates
CUSTOM_PROTOCOLS = [
    Protocol("a", "annotated", "index", "any", "per_image"),
    Protocol("b", "all", "union", "greedy", cut=False),
]


class LabelledBox(NamedTuple):
    label: int
    box: tuple


class RandomImage(NamedTuple):
    objects: list  # of LabelledBox
    relations: list  # of (subject index, predicate id, object index)
    predicted_objects: list
    predicted_relations: list  # of (subject index, predicate id, object index, score)


def compute_area(box):
    return max(0, box[2] - box[0] + 1) * max(0, box[3] - box[1] + 1)


def compute_iou(first, second):
    intersection = compute_area([*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])])
    return intersection / (compute_area(first) + compute_area(second) - intersection)


def compute_union_box(first, second):
    return [*map(min, first[:2], second[:2]), *map(max, first[2:], second[2:])]


def resolve_relation(objects, relation):
    """Return (subject, predicate id, object), with a LabelledBox in place of each index."""
    return objects[relation[0]], relation[1], objects[relation[2]]


def get_label_triplet(triplet):
    return triplet[0].label, triplet[1], triplet[2].label


def rank_predictions(protocol, image, k):
    """Return the resolved predicted triplets by descending score, with at most k predicates per pair."""
    merges_equal_objects = protocol.candidates == "annotated" or protocol.overlap == "index"
    annotated_pairs = [resolve_relation(image.objects, relation)[::2] for relation in image.relations]
    ranked_triplets = []
    predicates_by_pair = defaultdict(list)
    for relation in sorted(image.predicted_relations, key=lambda relation: -relation[3]):
        subject_index, predicate_id, object_index, _ = relation
        triplet = resolve_relation(image.predicted_objects, relation)
        pair = triplet[::2] if merges_equal_objects else (subject_index, object_index)
        pair_predicates = predicates_by_pair[pair]
        if predicate_id not in pair_predicates and len(pair_predicates) < k:
            pair_predicates.append(predicate_id)
            repeat_count = annotated_pairs.count(triplet[::2]) if protocol.candidates == "annotated" else 1
            ranked_triplets += [triplet] * repeat_count
    return ranked_triplets


def compute_overlap(protocol, predicted, ground_truth):
    """Return the overlap of two resolved triplets, or 0 if their labels differ."""
    if get_label_triplet(predicted) != get_label_triplet(ground_truth):
        return 0
    if protocol.overlap == "index":
        return predicted == ground_truth
    predicted_boxes = (predicted[0].box, predicted[2].box)
    ground_truth_boxes = (ground_truth[0].box, ground_truth[2].box)
    if protocol.overlap == "union":
        return compute_iou(compute_union_box(*predicted_boxes), compute_union_box(*ground_truth_boxes))
    return min(map(compute_iou, predicted_boxes, ground_truth_boxes))


def compute_reference_hits(protocol, image, ground_truth_triplets, top, k):
    """Return whether each of the resolved `ground_truth_triplets` is recalled."""
    hits = [False] * len(ground_truth_triplets)
    for predicted in rank_predictions(protocol, image, k)[:top]:
        overlaps = [compute_overlap(protocol, predicted, triplet) for triplet in ground_truth_triplets]
        matched_indices = [
            index for index, overlap in enumerate(overlaps) if not hits[index] and overlap >= 0.5
        ]
        if matched_indices and protocol.matching == "greedy":
            matched_indices = [max(matched_indices, key=overlaps.__getitem__)]
        for index in matched_indices:
            hits[index] = True
    return hits


def compute_reference_metrics(protocol, images, seen):
    """Return each percentage by (metric name, K, k)."""
    metrics = {}
    for top, k in product(TOPS, KS) if protocol.cut else [(None, 1)]:
        hits_by_metric = defaultdict(list)  # one list of hits per image
        recalls_by_predicate = defaultdict(list)  # one recall per image
        for image in images:
            triplets = [resolve_relation(image.objects, relation) for relation in image.relations]
            unseen_triplets = [triplet for triplet in triplets if get_label_triplet(triplet) not in seen]
            hits = compute_reference_hits(protocol, image, triplets, top, k)
            if triplets:
                hits_by_metric["recall"].append(hits)
            if unseen_triplets:
                unseen_hits = compute_reference_hits(protocol, image, unseen_triplets, top, k)
                hits_by_metric["zero_shot_recall"].append(unseen_hits)
            hits_by_predicate = defaultdict(list)
            for is_hit, (_, predicate_id, _) in zip(hits, triplets, strict=True):
                hits_by_predicate[predicate_id].append(is_hit)
            for predicate_id, predicate_hits in hits_by_predicate.items():
                recalls_by_predicate[predicate_id].append(mean(predicate_hits))
        for metric_name, hits_by_image in hits_by_metric.items():
            if protocol.average == "pooled":
                recall = mean(is_hit for image_hits in hits_by_image for is_hit in image_hits)
            else:
                recall = mean(map(mean, hits_by_image))
            metrics[metric_name, top, k] = 100 * recall
        if recalls_by_predicate:
            metrics["mean_recall", top, k] = 100 * mean(map(mean, recalls_by_predicate.values()))
    return metrics


def sample_image(rng, has_detections):
    def sample_objects(max_count):
        # There are few distinct values, so that boxes overlap and objects repeat.
        return [
            LabelledBox(rng.randrange(2), (rng.choice([0, 2, 5]), 0, rng.choice([9, 12]), 9))
            for _ in range(rng.randint(0, max_count))
        ]

    def sample_relations(objects, max_count):
        indices = range(len(objects))
        relation_count = rng.randint(0, max_count) * bool(objects)
        return [(rng.choice(indices), rng.randrange(3), rng.choice(indices)) for _ in range(relation_count)]

    objects = sample_objects(4)
    predicted_objects = sample_objects(5) if has_detections else rng.sample(objects, len(objects))
    relations = sample_relations(objects, 6)
    predicted_relations = [
        (*relation, rng.randint(-2, 2)) for relation in sample_relations(predicted_objects, 25)
    ]
    return RandomImage(objects, relations, predicted_objects, predicted_relations)


def build_graph(objects, relations, **options):
    labels = [item.label for item in objects]
    boxes = [item.box for item in objects]
    return Graph(labels, boxes, [relation[:3] for relation in relations], **options)


@pytest.mark.parametrize(
    "protocol", [*PROTOCOLS.values(), *CUSTOM_PROTOCOLS], ids=lambda protocol: protocol.name
)
def test_metrics_equal_the_reference_implementation(protocol):
    for seed in range(40):
        rng = random.Random(seed)
        images = [sample_image(rng, protocol.needs_detections) for _ in range(rng.randint(1, 6))]
        seen = {(rng.randrange(2), rng.randrange(3), rng.randrange(2)) for _ in range(8)}
        metric = RecallAtK(protocol, TOPS, KS, seen)
        for image_id, image in [*enumerate(images), (0, images[0])]:  # the first image is added twice
            scores = [relation[3] for relation in image.predicted_relations]
            predicted = build_graph(image.predicted_objects, image.predicted_relations, scores=scores)
            ground_truth = build_graph(image.objects, image.relations, id=image_id)
            metric.update([predicted], [ground_truth])
        actual = {
            (record["metric"], record["top"], record["k"]): record["value"] for record in metric.figures()
        }
        assert actual == pytest.approx(compute_reference_metrics(protocol, images, seen)), seed


@pytest.mark.parametrize("seed", range(10))
def test_select_top_triplets_preserves_the_metrics(seed):
    rng = np.random.default_rng(seed)
    pairs = np.array(list(permutations(range(6), 2)))
    scores = rng.integers(0, 6, (len(pairs), 4)).astype(np.float32)
    labels = np.arange(6)
    boxes = np.tile([0, 0, 9, 9], (6, 1))
    predicate_ids = rng.integers(0, 4, len(pairs))
    ground_truth = Graph(labels, boxes, np.insert(pairs, 1, predicate_ids, 1), id=0)

    full_metric = RecallAtK("predcls", (3, 7), (1, 2, 4))
    full_metric.update([Graph.from_scores(labels, boxes, pairs, scores)], [ground_truth])
    truncated_metric = RecallAtK("predcls", (3, 7), (1, 2, 4))
    top_triplets, top_scores = select_top_triplets(pairs, scores, 7, (1, 2, 4))
    truncated_metric.update([Graph(labels, boxes, top_triplets, top_scores)], [ground_truth])
    assert truncated_metric.figures() == full_metric.figures()


LABELS = [0, 1]
BOXES = [[0, 0, 9, 9], [20, 0, 29, 9]]


@pytest.mark.parametrize(("protocol", "expected"), [("predicate", 10), ("predcls", 50)])
def test_pooled_and_per_image_averages_differ(protocol, expected):
    metric = RecallAtK(protocol, 50)
    scores = torch.tensor([[-1.0, -5.0]], dtype=torch.bfloat16)
    predicted = Graph.from_scores(LABELS, BOXES, torch.tensor([[0, 1]]), scores)
    one_hit = Graph(LABELS, BOXES, [[0, 0, 1]], id="a")
    nine_misses = Graph(LABELS, BOXES, [[0, 1, 1]] * 9, id="b")
    metric.update([predicted, predicted], [one_hit, nine_misses])
    assert metric.compute()[f"{protocol}/recall@50/k=1"] == pytest.approx(expected)


def test_a_metric_without_ground_truth_is_omitted():
    metric = RecallAtK(top=50, seen=[(0, 0, 1)]).to(torch.bfloat16)
    assert metric.figures() == []
    predicted = Graph(LABELS, BOXES, [[0, 0, 1]], [0.5])
    ground_truth = Graph(LABELS, BOXES, [[0, 0, 1]], id=1)
    batch_metrics = metric([predicted], [ground_truth])
    assert batch_metrics == {"predicate/recall@50/k=1": 100, "predicate/mean_recall@50/k=1": 100}


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Graph(LABELS, BOXES, [[0, 0, 1]], [float("nan")]), "NaN"),
        (lambda: Graph(LABELS, BOXES, [[0, 0, 2]]), "outside"),
        (lambda: RecallAtK(top=0), "positive"),
        (lambda: RecallAtK("predcsl"), "Choose from"),
        (lambda: RecallAtK({"name": "predcls", "average": "pooled"}), "another name"),
        (lambda: RecallAtK().update([Graph(LABELS, BOXES, [])], [Graph(LABELS, BOXES, [])]), "an id"),
    ],
)
def test_invalid_input_raises_input_error(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()
