"""Scoring the pairs that each protocol needs, and accumulating the metrics."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import msgspec
import numpy as np
import torch

from vrdzoo.data.collation import ScoringBatch, ScoringCollator
from vrdzoo.data.module import SceneDataModule
from vrdzoo.data.reader import Reader
from vrdzoo.errors import InputError
from vrdzoo.files import AnyPath
from vrdzoo.inference.backend import Backend
from vrdzoo.inference.detectors.factory import needs_images
from vrdzoo.inference.detectors.stored import StoredDetections
from vrdzoo.inference.detectors.validation import count_matched_objects
from vrdzoo.inference.predictor import OBJECT_CLASSIFIER_HINT, Predictor
from vrdzoo.metrics.graph import Graph, select_top_triplets
from vrdzoo.metrics.protocols import (
    ACCURACY,
    PREDICATE,
    SGCLS,
    Protocol,
    ProtocolLike,
    list_protocols,
    resolve_protocol,
)
from vrdzoo.metrics.results import MEAN_AP, EvaluationResults, MetricRecord, parse_metric_name
from vrdzoo.metrics.rows import gather_objects
from vrdzoo.metrics.suite import MetricSuite
from vrdzoo.structures.example import Example, replace_objects, strip_annotations
from vrdzoo.structures.scene import Scene, TrainingRecord
from vrdzoo.tasks.base import PairScores
from vrdzoo.tasks.factory import validate_task


class ObjectSource(Enum):
    """Where a protocol's boxes and labels come from."""

    GROUND_TRUTH = auto()
    CLASSIFIER = auto()  # the true boxes, with the head's labels
    STORED_LABELS = auto()  # the true boxes, with the labels of a file of detections
    DETECTOR = auto()


@dataclass
class EvaluationConfig:
    """The defaults are the dataset's protocol, and the standard K and k."""

    protocols: Sequence[ProtocolLike] | None = None
    top: Sequence[int] | None = None
    k: Sequence[int] | None = None
    split: str = "test"  # the split name in the metric records
    keep_predictions: bool = False  # those of the first protocol
    monitor: str | None = None  # the validation metric that selects the best checkpoint

    def restrict_to_metric(self, metric: MetricRecord) -> "EvaluationConfig":
        """Return the config of validation, which computes only the monitored `metric`."""
        custom_protocols = [
            protocol
            for protocol in msgspec.to_builtins(list_protocols(self.protocols))
            if isinstance(protocol, dict) and protocol.get("name") == metric["protocol"]
        ]
        protocols = custom_protocols or [metric["protocol"]]
        return EvaluationConfig(protocols, [metric["top"] or 50], [metric["k"] or 1], "val")


def find_training_record(backend: Backend, reader: Reader | None) -> TrainingRecord | None:
    """Return what the model was trained on. Without a stored record, its predicate counts may tell."""
    if backend.training_record is not None or not reader or "train" not in reader.splits:
        return backend.training_record
    predicates = backend.vocabulary.predicates
    counts = +Counter(dict(zip(predicates, backend.predicate_counts.tolist(), strict=True)))
    if counts:
        training_splits = reader.splits["train"], reader.official["train"]
        is_match = any(counts == scenes.statistics.predicates for scenes in training_splits)
    else:  # imported, or untrained
        is_match = set(predicates) == set(reader.vocabulary.predicates)
    return reader.build_training_record() if is_match else None


def list_relabeling_protocols(
    protocols: Sequence[ProtocolLike] | None, detector: AnyPath | None
) -> list[ProtocolLike]:
    """Return the protocols under which the head must classify the objects itself."""
    if detector is not None and not needs_images(detector):
        return []
    return [x for x in list_protocols(protocols) if x != ACCURACY and resolve_protocol(x).relabels]


def get_implied_settings(
    protocols: Sequence[ProtocolLike] | None, monitor: str | None, detector: AnyPath | None
) -> dict[str, bool]:
    """Return the head settings that the requested metrics need."""
    monitored_protocols = [SGCLS] if parse_metric_name(monitor, PREDICATE)["protocol"] == SGCLS else []
    needs_classifier = list_relabeling_protocols([*list_protocols(protocols), *monitored_protocols], detector)
    return {"name_objects": True} if needs_classifier else {}


class Evaluator:
    """Accumulates one split's metrics. `data` is None if the Trainer was given plain DataLoaders."""

    def __init__(
        self,
        predictor: Predictor,
        data: SceneDataModule | None,
        config: EvaluationConfig,
        is_validation: bool,
    ) -> None:
        backend, task = predictor.backend, predictor.task
        self.predictor = predictor
        self.reader = reader = data.reader if data else None
        if reader:
            validate_task(backend.vocabulary, reader.vocabulary)
        predicates = reader.predicates if reader else task.predicates
        if not set(predicates) & set(task.predicates):
            raise InputError(
                "The model and the data have no predicate in common. Check data= and checkpoint=."
            )
        default_protocol = reader.default_protocol if reader else task.default_protocol
        self.monitored_metric = parse_metric_name(config.monitor, default_protocol)
        monitored_name = self.monitored_metric["metric"]
        self.is_validation = is_validation
        self.config = config = config.restrict_to_metric(self.monitored_metric) if is_validation else config
        self._data_split = "val" if is_validation or not data else data.test_split
        needs_record = not is_validation or monitored_name == "zero_shot_recall"
        record = find_training_record(backend, reader) if needs_record else None
        self.suite = MetricSuite(
            config.protocols or [default_protocol],
            predicates,
            backend.vocabulary.task,
            record.get_seen_triplets(config.split) if record else None,
            config.top,
            config.k,
            len(task.predicates),
            not is_validation or monitored_name == MEAN_AP,
        )
        self._sources = {protocol: self._choose_source(protocol) for protocol in self.suite.recalls}
        tops = [metric.tops[-1] for metric in self.suite.recalls.values()]
        self._max_top = None if None in tops else max(filter(None, tops), default=None)
        self._suite_predicate_ids = np.array([self.suite.get_predicate_id(name) for name in task.predicates])
        # These are keyed by image name, so that an image that a distributed sampler repeats counts once.
        self._predictions: dict[str, bytes] = {}
        self._top_predicates: dict[str, list[str | None]] = {}  # for each true relation's pair
        self._losses: dict[str, tuple[float, int]] = {}  # the sum and the number of terms
        self._detection_counts: dict[str, tuple[int, int]] = {}  # the detected and all true objects

    @property
    def uses_detections(self) -> bool:
        return bool({ObjectSource.DETECTOR, ObjectSource.STORED_LABELS}.intersection(self._sources.values()))

    def build_collator(self, autocast: torch.dtype | None) -> ScoringCollator:
        backend, task = self.predictor.backend, self.predictor.task
        candidates = {protocol.candidates for protocol in self.suite.recalls}
        return ScoringCollator.from_task(
            task,
            backend.build_batch_builder(autocast, task),
            backend.pair_chunk_size,
            annotated="annotated" in candidates or not candidates,
            all_pairs="all" in candidates,
        )

    def add_batch(self, batch: ScoringBatch) -> None:
        task = self.predictor.task
        true_scores = self.predictor.score_batch(batch, self._max_top)
        true_scores = [scores for scores in true_scores if scores.query.example.scene.relations]
        examples = [scores.query.example for scores in true_scores]
        scores_by_source = {ObjectSource.GROUND_TRUTH: true_scores}
        for source in dict.fromkeys(self._sources.values()):
            if source is not ObjectSource.GROUND_TRUTH:
                predicted_objects = self._predict_objects(source, examples)
                scores_by_source[source] = self.predictor.score_all_pairs(predicted_objects, self._max_top)
        for index, example in enumerate(examples):
            if self.is_validation:
                losses = task.compute_annotation_losses(true_scores[index])
                self._losses[example.scene.name] = float(losses.sum()), len(losses)
            if self.suite.accuracy:
                prediction = task.build_scene(true_scores[index], None, [1])
                self.suite.add_binary_predictions(prediction, example.scene)
                self._store_prediction(prediction)
            else:
                self._add_rankings(
                    example.scene, {key: scores[index] for key, scores in scores_by_source.items()}
                )

    def compute_results(self, is_limited: bool) -> EvaluationResults:
        """Gather from all processes, each of which must call this. Only a limited loop may skip images."""
        self._predictions = _gather_by_image(self._predictions)
        self._top_predicates = _gather_by_image(self._top_predicates)
        self._losses = _gather_by_image(self._losses)
        results = self.suite.compute_results(self.config.split)
        if detection_counts := _gather_by_image(self._detection_counts):
            detected_count, object_count = np.sum(list(detection_counts.values()), 0).tolist()
            results.detector_recall = 100 * detected_count / object_count
        scenes = self.reader.splits.get(self._data_split) if self.reader else None
        expected_count = scenes.statistics.annotated_image_count if scenes else 0
        if results.image_count < expected_count:
            limit = f"{results.image_count:,} of {expected_count:,} images"
            if not is_limited:
                raise InputError(
                    f"Only {limit} were scored, so no metric is reported. Did every process start? "
                    "trainer.devices and trainer.num_nodes must agree with the job's tasks."
                )
            results.results = [record | {"limit": limit} for record in results.results]
        return results

    def compute_loss(self) -> float | None:
        """Return the mean predicate loss on the annotations, after `compute_results`."""
        term_count = sum(count for _, count in self._losses.values())
        return sum(total for total, _ in self._losses.values()) / term_count if term_count else None

    def get_monitored_value(self, results: EvaluationResults) -> float | None:
        name = self.monitored_metric["metric"]
        return next((record["value"] for record in results.results if record["metric"] == name), None)

    def get_prediction(self, image_name: str) -> Scene | None:
        packed = self._predictions.get(image_name)
        return msgspec.msgpack.decode(packed, type=Scene) if packed else None

    def get_top_predicates(self, scene: Scene) -> list[str | None]:
        """Return the best-scoring predicate for the pair of each of the scene's relations."""
        return self._top_predicates.get(scene.name, [])

    def _choose_source(self, protocol: Protocol) -> ObjectSource:
        detector = self.predictor.detector
        if protocol.relabels:
            if isinstance(detector, StoredDetections):
                return ObjectSource.STORED_LABELS
            if not self.predictor.backend.get_object_scorer():
                raise InputError(
                    f"Protocol {protocol.name} needs a label for each true box, and this model cannot "
                    f"classify objects. Give the labels as detector=FILE, or {OBJECT_CLASSIFIER_HINT}."
                )
            return ObjectSource.CLASSIFIER
        if not protocol.needs_detections:
            return ObjectSource.GROUND_TRUTH
        if not detector:
            raise InputError(
                f"Protocol {protocol.name} scores detected objects. Add "
                "detector=facebook/detr-resnet-50, or detector=FILE for stored detections."
            )
        return ObjectSource.DETECTOR

    def _predict_objects(self, source: ObjectSource, examples: list[Example]) -> list[Example]:
        unlabeled_examples = list(map(strip_annotations, examples))
        if source is ObjectSource.CLASSIFIER:
            return list(map(self.predictor.classify_objects, unlabeled_examples))
        assert self.predictor.detector
        on_true_boxes = source is ObjectSource.STORED_LABELS
        detections = self.predictor.detector(examples, self.predictor.backend.device, on_true_boxes)
        if not on_true_boxes:
            for scene, objects in zip((x.scene for x in examples), detections, strict=True):
                self._detection_counts[scene.name] = (
                    count_matched_objects(scene.objects, objects),
                    len(scene.objects),
                )
        return list(map(replace_objects, unlabeled_examples, detections))

    def _add_rankings(self, scene: Scene, scores_by_source: dict[ObjectSource, PairScores]) -> None:
        suite, task = self.suite, self.predictor.task
        ground_truth = suite.build_graph(scene)
        for protocol_index, (protocol, metric) in enumerate(suite.recalls.items()):
            source = self._sources[protocol]
            pair_scores = scores_by_source[source]
            has_true_objects = source is ObjectSource.GROUND_TRUTH
            objects = ground_truth if has_true_objects else suite.build_graph(pair_scores.query.example.scene)
            if protocol.relabels:
                if not objects.has_boxes_of(ground_truth):
                    raise InputError(
                        f"Image {scene.name}: {protocol.name} needs the true boxes with a label each, but "
                        "the detections have other boxes. Store those in the detector file, or use sgdet."
                    )
                suite.object_accuracies[protocol.name].add(objects, ground_truth)
            annotated = protocol.candidates == "annotated"
            pairs, scores = task.get_score_table(pair_scores, annotated)
            saved_top, saved_ks = metric.tops[-1], metric.ks
            if suite.mean_ap and protocol.name == PREDICATE:
                suite.mean_ap.add(ground_truth, pairs, scores, self._suite_predicate_ids)
                saved_top, saved_ks = None, [len(suite.predicates)]  # `score` needs every score for mean AP
            if protocol_index == 0 and self.config.keep_predictions:
                self._store_prediction(task.build_scene(pair_scores, saved_top, saved_ks, annotated))
            if has_true_objects and scene.name not in self._top_predicates:
                self._store_top_predicates(scene, pairs, scores)
            triplets, triplet_scores = select_top_triplets(pairs, scores, metric.tops[-1], metric.ks)
            triplets[:, 1] = self._suite_predicate_ids[triplets[:, 1]]
            metric.add(
                Graph(objects.labels, objects.boxes, triplets, triplet_scores, scene.name), ground_truth
            )

    def _store_top_predicates(self, scene: Scene, pairs: np.ndarray, scores: np.ndarray) -> None:
        best_ids = dict(zip(map(tuple, pairs.tolist()), scores.argmax(1).tolist(), strict=True))
        predicate_ids = (best_ids.get((relation.subject, relation.object)) for relation in scene.relations)
        names = self.predictor.task.predicates
        self._top_predicates[scene.name] = [
            None if index is None else names[index] for index in predicate_ids
        ]

    def _store_prediction(self, scene: Scene) -> None:
        if self.config.keep_predictions:
            self._predictions[scene.name] = msgspec.msgpack.encode(scene)


def _gather_by_image[Value](values: dict[str, Value]) -> dict[str, Value]:
    return {name: value for rank_values in gather_objects(values) for name, value in rank_values.items()}
