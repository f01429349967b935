"""All the metrics of one split, computed from scenes."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from vrdzoo.errors import InputError
from vrdzoo.metrics.accuracy import Accuracy
from vrdzoo.metrics.average_precision import MeanAP
from vrdzoo.metrics.graph import Graph
from vrdzoo.metrics.object_accuracy import ObjectAccuracy
from vrdzoo.metrics.protocols import (
    ACCURACY,
    PREDICATE,
    PROTOCOLS,
    Protocol,
    ProtocolLike,
    list_protocols,
    resolve_protocol,
)
from vrdzoo.metrics.recall import DEFAULT_TOPS, Recall, parse_positive_integers
from vrdzoo.metrics.results import EvaluationResults, MetricRecord, add_f1_records, format_metric_name
from vrdzoo.metrics.rows import count_hits_by_image
from vrdzoo.structures.scene import Relation, Scene, TaskName, Triplet, build_index


class MetricSuite:
    """Holds one metric per protocol, and the mapping from label and predicate names to ids.

    Args:
        protocols: The protocols to evaluate. Binary classification takes only "accuracy".
        predicates: The dataset's predicates. Any other predicate gets the next free id on first use.
        task: "rank" for predicate ranking, or "judge" for binary classification.
        seen: The label triplets of the training data, for zero-shot recall.
        top: The values of K. The default is 20, 50 and 100.
        k: The values of k. The default is 1 and the number of predicates ("all").
        model_predicate_count: The number of predicates that the model scores. k=all must include them all.
        mean_ap: Whether to compute the mean average precision, if `protocols` includes "predicate".
    """

    def __init__(
        self,
        protocols: Sequence[ProtocolLike],
        predicates: Sequence[str],
        task: TaskName,
        seen: Iterable[Triplet] | None = None,
        top: int | Sequence[int] | None = None,
        k: int | Sequence[int] | None = None,
        model_predicate_count: int = 1,
        mean_ap: bool = True,
    ) -> None:
        protocols = list_protocols(protocols)
        _validate_protocols(protocols, task)
        max_k = max(model_predicate_count, len(predicates), 1)
        self.tops = parse_positive_integers(DEFAULT_TOPS if top is None else top, "top")
        self.ks = parse_positive_integers([1, max_k] if k is None else k, "k")
        self.predicates = build_index(list(predicates))
        self._class_ids: dict[str, int] = {}
        seen_ids = [
            (
                self._get_class_id(subject_label),
                self.get_predicate_id(predicate),
                self._get_class_id(object_label),
            )
            for subject_label, predicate, object_label in seen or ()
        ]

        self.accuracy = Accuracy() if task == "judge" else None
        self.recalls: dict[Protocol, Recall] = {}
        if task == "rank":
            for protocol in map(resolve_protocol, protocols):
                self.recalls[protocol] = Recall(protocol, self.tops, self.ks, seen_ids or None)
        self.mean_ap = MeanAP(len(predicates)) if mean_ap and PROTOCOLS[PREDICATE] in self.recalls else None
        self.object_accuracies = {
            protocol.name: ObjectAccuracy() for protocol in self.recalls if protocol.relabels
        }

    def _get_class_id(self, label: str) -> int:
        """Return the id of an object label. A new label gets the next free id."""
        return self._class_ids.setdefault(label, len(self._class_ids))

    def get_predicate_id(self, name: str) -> int:
        """Return the id of a predicate. A new predicate gets the next free id."""
        return self.predicates.setdefault(name, len(self.predicates))

    def build_graph(self, scene: Scene, scored: bool = False) -> Graph:
        """Convert a scene to a graph with this suite's ids. With `scored`, every relation needs a score."""
        labels = [self._get_class_id(item.label) for item in scene.objects]
        boxes = [item.box for item in scene.objects]
        relations = [
            (relation.subject, self.get_predicate_id(relation.predicate), relation.object)
            for relation in scene.relations
        ]
        scores = None
        if scored:  # None becomes NaN, for which Graph raises
            scores = np.array([relation.score for relation in scene.relations], np.float32)
        return Graph(labels, boxes, relations, scores, scene.name)

    def add_binary_predictions(self, predicted: Scene, ground_truth: Scene) -> int:
        """Add one image's true/false predictions, matched to the ground truth by labels and boxes.

        Returns:
            The number of ground-truth relations without a prediction. They count as incorrect.
        """
        assert self.accuracy is not None
        ground_truth_graph = self.build_graph(ground_truth)
        # Map the objects of both scenes to ground-truth indices.
        ground_truth_matches = ground_truth_graph.match_objects(ground_truth_graph)
        predicted_matches = self.build_graph(predicted).match_objects(ground_truth_graph)

        prediction_by_triplet = {}
        for relation in predicted.relations:
            triplet = _build_index_triplet(relation, predicted_matches)
            prediction_by_triplet[triplet] = _get_binary_prediction(relation, ground_truth.name)
        predictions = [
            prediction_by_triplet.get(_build_index_triplet(relation, ground_truth_matches))
            for relation in ground_truth.relations
        ]
        is_correct = [
            prediction == (relation.holds is not False)
            for prediction, relation in zip(predictions, ground_truth.relations, strict=True)
        ]
        self.accuracy.add(ground_truth.name, ground_truth_graph.relations[:, 1].tolist(), is_correct)
        return predictions.count(None)

    def compute_results(self, split: str) -> EvaluationResults:
        """Compute every metric over the images of all processes. Every process must call this."""
        evaluation = EvaluationResults()
        predicate_names = list(self.predicates)
        metrics: list[Accuracy | Recall] = [self.accuracy] if self.accuracy else [*self.recalls.values()]
        for metric in metrics:
            image_keys, values = metric.gather_table()
            if not len(image_keys):
                continue
            unique_keys = np.unique(image_keys)
            evaluation.images = hashlib.sha256(unique_keys.tobytes()).hexdigest()[:16]
            evaluation.image_count = len(unique_keys)
            if isinstance(metric, Recall) and metric.seen is not None:
                evaluation.zero_shot_count = metric.count_unseen_relations(values)

            records, predicate_records, arrays = self._compute_records(metric, image_keys, values)
            evaluation.arrays |= arrays
            evaluation.results += [{"split": split} | record for record in records]
            for record in predicate_records:
                predicate_name = predicate_names[record["predicate"]]
                evaluation.per_predicate.append({"split": split} | record | {"predicate": predicate_name})
            for metric_fields, is_hit in metric.iterate_hits(values):
                hit_counts, relation_counts = count_hits_by_image(image_keys, is_hit)
                evaluation.per_image[format_metric_name(metric_fields)] = {
                    "hits": hit_counts.tolist(),
                    "totals": relation_counts.tolist(),
                }
        return evaluation

    def _compute_records(
        self, metric: Accuracy | Recall, image_keys: np.ndarray, values: np.ndarray
    ) -> tuple[list[MetricRecord], list[MetricRecord], dict[str, np.ndarray]]:
        """Return one protocol's overall records, its per-predicate records and its `arrays`."""
        records = add_f1_records(metric.compute_records(image_keys, values))
        predicate_records = metric.compute_predicate_records(image_keys, values)
        arrays = {}
        if isinstance(metric, Recall):
            arrays = metric.build_arrays(image_keys, values)
            protocol_name = metric.protocol.name
            if self.mean_ap and protocol_name == PREDICATE:
                mean_ap_record, average_precision_records, mean_ap_arrays = self.mean_ap.compute_records(
                    np.unique(image_keys)
                )
                arrays |= mean_ap_arrays
                records.append(mean_ap_record)
                predicate_records += average_precision_records
            if object_accuracy := self.object_accuracies.get(protocol_name):
                records += object_accuracy.compute_records(protocol_name)
        return records, predicate_records, arrays


def _validate_protocols(protocols: list[ProtocolLike], task: TaskName) -> None:
    """Require a protocol, and require that accuracy is used if and only if the task is binary."""
    is_binary = task == "judge"
    if not protocols or any((protocol == ACCURACY) != is_binary for protocol in protocols):
        data_description = "True/false data" if is_binary else 'Only true/false data (with "holds")'
        raise InputError(f"{data_description} is scored by protocols=[accuracy]; got {protocols}.")


def _build_index_triplet(relation: Relation, matches: np.ndarray) -> tuple[int, str, int]:
    """Return the relation's subject, predicate and object, with the indices mapped by `matches` [N]."""
    return matches[relation.subject], relation.predicate, matches[relation.object]


def _get_binary_prediction(relation: Relation, image_name: str) -> bool:
    """Return `relation.holds`, or else whether its probability is above 0.5."""
    if relation.holds is not None:
        return relation.holds
    if relation.score is None or not 0 <= relation.score <= 1:
        raise InputError(
            f'Image {image_name}: give each classified relation "holds", or a probability as "score".'
        )
    return relation.score > 0.5
