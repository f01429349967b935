"""From examples to scored pairs and predicted scenes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, batched, chain, islice, pairwise, tee
from numbers import Real

import numpy as np
import torch

from vrdzoo.data.collation import BatchBuilder, ScoringBatch, ScoringCollator
from vrdzoo.errors import InputError
from vrdzoo.inference.backend import Backend
from vrdzoo.inference.detectors.base import DetectionSource
from vrdzoo.inference.detectors.hub_detector import Detector
from vrdzoo.inference.detectors.validation import detect_objects
from vrdzoo.inference.preloading import ImagePreloader, map_ahead
from vrdzoo.inference.selection import TripletSelection
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.cuda_graphs import uses_static_shapes
from vrdzoo.structures.example import Example, PairQuery, list_all_pairs, replace_objects
from vrdzoo.structures.precision import Precision, disable_autocast, get_autocast_dtype, uses_bf16
from vrdzoo.structures.scene import Object, Scene
from vrdzoo.structures.validation import MAX_REQUESTED_PREDICATES, parse_name_list
from vrdzoo.tasks.base import PairScores
from vrdzoo.tasks.object_classification import ObjectClassification

MAX_UNPRUNED_PAIRS = 32_768  # of one image, before those that cannot reach its top triplets are dropped
WINDOW_SIZE = 32  # images that are predicted together, while as many more are decoded
GPU_DETECTION_WINDOW_SIZE = 128  # enough to fill the batches of the detector's seven shapes
OBJECT_CLASSIFIER_HINT = (
    "train a head with pixels and model.name_objects=true, which protocols=[sgcls] implies"
)


def parse_balance(balance: object) -> float:
    if not (isinstance(balance, Real) and 0 <= float(balance) <= 1):
        raise InputError(f"balance must be a number from 0 to 1; got {balance!r}.")
    return float(balance)


class Predictor:
    """Runs a model with a choice of predicates, balance, precision and detector. It changes no module."""

    def __init__(
        self,
        backend: Backend,
        predicates: Sequence[str] | None = None,
        balance: float = 0.0,
        precision: Precision = "auto",
        detector: DetectionSource | None = None,
    ) -> None:
        self.backend = backend
        self.task = backend.task
        if predicates is not None:
            self.task = backend.select_predicates(
                parse_name_list(predicates, "predicates", MAX_REQUESTED_PREDICATES)
            )
        self.balance = parse_balance(balance)
        self.precision = precision
        self.detector = detector

    def autocast(self) -> torch.autocast:
        """Return the context for `precision`. Under "auto", a caller's own autocast or dtype is kept."""
        backend = self.backend
        device_type = backend.device.type
        dtype = {"32": None, "bf16": torch.bfloat16, "auto": get_autocast_dtype(backend.device)}[
            self.precision
        ]
        benefits_from_bf16 = backend.dtype == torch.float32 and (
            device_type != "cpu" or backend.benefits_from_cpu_bf16
        )
        if dtype is None and benefits_from_bf16 and uses_bf16(self.precision, device_type):
            dtype = torch.bfloat16
        return torch.autocast(device_type, dtype, enabled=dtype is not None)

    def predict_examples(self, examples: Sequence[Example], selection: TripletSelection) -> list[Scene]:
        """Detect the objects if there is a detector, classify any without a label, and relate them."""
        windows = self.iterate_windows(list(batched(examples, self.window_size)))
        return [scene for window in windows for scene in self.predict_window(window, selection)]

    @property
    def window_size(self) -> int:
        is_gpu_detection = isinstance(self.detector, Detector) and uses_static_shapes(self.backend.device)
        return GPU_DETECTION_WINDOW_SIZE if is_gpu_detection else WINDOW_SIZE

    def iterate_windows(
        self, windows: Iterable[Sequence[Example]], lookahead: int | None = None
    ) -> Iterator[list[Example]]:
        """Yield each window, decoded, for `predict_window`. Threads decode `lookahead` further examples.

        A GPU starts detecting a window's objects before it is yielded.
        """
        device = self.backend.device
        detector = self.detector if isinstance(self.detector, Detector) else None
        preloader = ImagePreloader(
            [x for x in self.backend.list_preprocessings() if not x.crops],
            detector if detector and detector.preprocessor.is_separable else None,
            allows_reduced_jpeg=get_autocast_dtype(device) is not None,
            is_exact=self.precision == "32",
            pins_memory=device.type == "cuda",
        )
        is_single_image = isinstance(windows, Sequence) and sum(map(len, windows)) == 1
        windows, input_windows = tee(windows)
        examples: Iterator[Example] = chain.from_iterable(input_windows)
        if is_single_image:  # nothing could run beside a thread
            examples = map(preloader, examples)
        elif preloader.preprocessings or preloader.detector:
            examples = map_ahead(preloader, examples, lookahead or self.window_size)
        for size in map(len, windows):
            window = list(islice(examples, size))
            if detector and window:
                detector.start_detection(window, device)
            yield window

    def predict_window(self, examples: Sequence[Example], selection: TripletSelection) -> list[Scene]:
        if self.detector:
            examples = detect_objects(self.detector, examples, self.backend.device)
        with self.backend.cache.skip_image_features():
            collator = self.build_collator(get_autocast_dtype(self.backend.device))
            collator.build_query = lambda example: selection.restrict_query(
                self.task.build_prediction_query(example)
            )
            batches = collator.iterate_batches(map(self.classify_objects, examples))
            return [scene for batch in batches for scene in self.predict_batch(batch, selection)]

    def predict_batch(self, batch: ScoringBatch, selection: TripletSelection) -> list[Scene]:
        return [
            selection.apply_min_score(self.task.build_scene(pair_scores, selection.top, selection.ks))
            for pair_scores in self.score_batch(batch, selection.top)
        ]

    def score_all_pairs(self, examples: Sequence[Example], top: int | None) -> list[PairScores]:
        batches = self.build_collator(get_autocast_dtype(self.backend.device)).iterate_batches(examples)
        return [pair_scores for batch in batches for pair_scores in self.score_batch(batch, top)]

    def score_query(self, query: PairQuery) -> PairScores:
        (pair_scores,) = self.score_batch(ScoringBatch(self.build_batch([query]), [query]))
        return pair_scores

    @torch.no_grad()
    def score_batch(self, scoring_batch: ScoringBatch, top: int | None = None) -> list[PairScores]:
        """Return each query's scores. With `top`, an image with very many pairs keeps only its best."""
        batch, queries = scoring_batch
        task = self.task
        with disable_autocast(self.backend.device):  # a matmul in the penalty would make the scores bf16
            penalty = self.balance * self.backend.compute_balance_penalty(task)
        # Decoding no pairs gives the shape of the scores.
        no_logits = penalty.new_zeros(0, task.class_count)
        chunk_scores = [task.decode(no_logits, penalty[:0].long(), penalty).cpu().numpy()]
        can_prune = len(queries) == 1 and queries[0].predicate_ids is None
        unpruned_count = 0
        for chunk, logits in self.backend.iterate_logits(batch.to(self.backend.device)) if batch else ():
            chunk_scores.append(task.decode(logits, chunk.queries, penalty).cpu().numpy())
            unpruned_count += len(logits)
            if top and can_prune and unpruned_count > MAX_UNPRUNED_PAIRS:
                query, scores = self._prune_scored_pairs(queries[0], np.concatenate(chunk_scores), top)
                queries, chunk_scores, unpruned_count = [query], [scores], 0
        scores = np.concatenate(chunk_scores)
        spans = pairwise(accumulate((len(query.pairs) for query in queries), initial=0))
        return [
            _build_pair_scores(query, scores[start:stop])
            for query, (start, stop) in zip(queries, spans, strict=True)
        ]

    @torch.no_grad()
    def classify_objects(self, example: Example) -> Example:
        """Return the example with a predicted label for each object that has none."""
        objects = example.scene.objects
        unlabeled_indices = [index for index, item in enumerate(objects) if not item.label]
        if not unlabeled_indices:
            return example
        if not (score_objects := self.backend.get_object_scorer()):
            raise InputError(
                f"Image {example.scene.name}: object {unlabeled_indices[0]} has no label, and this "
                f"model cannot classify objects. Give each box a label, or {OBJECT_CLASSIFIER_HINT}."
            )
        labels = self.backend.vocabulary.objects
        # The transform encodes every label, so all objects get a placeholder that it knows.
        placeholders = replace_objects(example, [Object(labels[0], item.box) for item in objects])
        batch = self._build_batch_builder().build_image_batch([PairQuery(placeholders, list_all_pairs(0))])
        logits = score_objects(batch.to(self.backend.device))
        return replace_objects(example, ObjectClassification(labels).fill_labels(objects, logits))

    def build_batch(self, queries: list[PairQuery]) -> Batch:
        """Return a batch on the model's device, for callers without a DataLoader."""
        return (
            self._build_batch_builder()
            .build_batch(queries, self.backend.pair_chunk_size)
            .to(self.backend.device)
        )

    def build_collator(self, autocast: torch.dtype | None) -> ScoringCollator:
        """Return a collator of all pairs; for true/false data, of a scene's relations if it has any."""
        builder = self.backend.build_batch_builder(autocast, self.task)
        collator = ScoringCollator.from_task(
            self.task, builder, self.backend.pair_chunk_size, annotated=False, all_pairs=True
        )
        collator.build_query = self.task.build_prediction_query
        return collator

    def _build_batch_builder(self) -> BatchBuilder:
        return self.backend.build_batch_builder(get_autocast_dtype(self.backend.device), self.task)

    def _prune_scored_pairs(
        self, query: PairQuery, scores: np.ndarray, top: int
    ) -> tuple[PairQuery, np.ndarray]:
        """Prune the first `len(scores)` pairs of `query`. Return the shorter query and its scores."""
        scored_pairs, unscored_pairs = np.split(query.pairs, [len(scores)])
        pruned = self.task.prune_pairs(
            _build_pair_scores(PairQuery(query.example, scored_pairs), scores), top
        )
        return PairQuery(query.example, np.concatenate([pruned.query.pairs, unscored_pairs])), pruned.scores


def _build_pair_scores(query: PairQuery, scores: np.ndarray) -> PairScores:
    if np.isnan(scores).any():
        raise InputError(
            f"Image {query.example.scene.name}: the model gives NaN. Train it with a lower model.lr."
        )
    return PairScores(query, scores)
