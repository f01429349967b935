"""The interface of a task: which pairs to score, the training targets, the loss and the decoding.

P is the number of pairs, K that of predicates, and C that of a head's logits: K, plus any background class.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional as F

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.metrics.graph import select_top_triplets
from vrdzoo.structures.example import Example, PairQuery
from vrdzoo.structures.scene import Relation, Scene, Scored, build_index

MIN_PROBABILITY = 1e-7  # keeps the logarithm of an fp32 probability finite
IGNORED_TARGET = -1  # every target of a padded pair, which adds nothing to a loss


class PairScores(Struct):
    query: PairQuery
    scores: np.ndarray  # [P, ...] the output of the task's `decode`


class Task(ABC):
    default_protocol: ClassVar[str]
    role_count: ClassVar[int]  # names in a query: subject and object, or subject, predicate and object
    visual_gain: ClassVar[float] = 1  # how far visual features must move a logit, relative to ranking
    uses_softmax: ClassVar[bool] = False  # a pair's predicates are normalized together
    logit_offset = 0.0  # subtracted from every predicate's logit
    has_background = False  # logit 0 is the class "no relationship"

    def __init__(self, predicates: Sequence[str]) -> None:
        self.predicates = predicates
        self.predicate_ids = build_index(list(predicates))
        self.selected_ids = np.arange(len(predicates))  # the predicates that a prediction may contain

    @property
    def class_count(self) -> int:
        return len(self.predicates) + self.has_background

    def select_predicates(self, names: list[str]) -> Self:
        """Return a task that predicts only `names`. Their scores do not change."""
        if unknown_names := [repr(name) for name in names if name not in self.predicate_ids]:
            raise InputError(
                f"This model does not know the predicate(s) {format_truncated_list(unknown_names)}. "
                f"Choose among {format_truncated_list(self.predicates, 100)}; or omit checkpoint=, since "
                "the ready model accepts any predicate."
            )
        task = copy.copy(self)
        task.selected_ids = np.array([self.predicate_ids[name] for name in names])
        return task

    def replace_predicates(self, names: list[str]) -> Self:
        """Return the same task for logits whose columns are `names`."""
        task = copy.copy(self)
        Task.__init__(task, names)
        return task

    def list_required_ids(self) -> list[int]:
        """Return the predicates whose logits the selected predicates' scores depend on, selected first."""
        normalized_ids = range(len(self.predicates)) if self.uses_softmax else ()
        return list(dict.fromkeys([*self.selected_ids.tolist(), *normalized_ids]))

    def get_relation_rows(self, scene: Scene) -> np.ndarray:
        """Return [R, 3] subject index, object index and predicate id. Unknown predicates are skipped."""
        rows = [
            (relation.subject, relation.object, self.predicate_ids[relation.predicate])
            for relation in scene.relations
            if relation.predicate in self.predicate_ids
        ]
        return np.array(rows, np.int64).reshape(-1, 3)

    # Training

    def validate_training_predicates(self, names: Iterable[str]) -> None:
        if unknown_names := sorted({name for name in names if name not in self.predicate_ids}):
            raise InputError(
                "The training data has predicates for which this head has no output: "
                f"{format_truncated_list(unknown_names)}. "
                "Start a new head from its weights, with init=CHECKPOINT in `train`."
            )

    @abstractmethod
    def sample_pairs(self, example: Example, rng: np.random.Generator) -> tuple[PairQuery, np.ndarray]:
        """Return the pairs of one image for a training step, and their targets."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, queries: Tensor | None, targets: Tensor) -> Tensor:
        """Return the loss of logits [..., P, C], averaged over any leading axes."""

    def compute_factored_loss(self, logits: Tensor, queries: Tensor | None, targets: Tensor) -> Tensor:
        """Like `compute_loss`, for a background logit that is a separate related/unrelated classifier."""
        return self.compute_loss(logits, queries, targets)

    @abstractmethod
    def compute_annotation_losses(self, pair_scores: PairScores) -> np.ndarray:
        """Return the terms of the predicate loss on the image's annotations. Their mean is `val/loss`."""

    @abstractmethod
    def convert_counts_to_logits(self, counts: Tensor, totals: Tensor, pseudo_count: float) -> Tensor:
        """Return logits [P, C] from true and false counts [P, 2, C], smoothed towards `totals` [2, C]."""

    def normalize_logits(self, logits: Tensor) -> Tensor:
        """Remove from logits [P, C] any constant per pair that the scores do not depend on."""
        return logits

    # Queries

    @abstractmethod
    def build_query(self, example: Example, annotated: bool, all_pairs: bool) -> PairQuery:
        """Query the scene's `annotated` relations, `all_pairs` of its objects, or both."""

    def build_prediction_query(self, example: Example) -> PairQuery:
        """Return the query of `predict`."""
        return self.build_query(example, annotated=False, all_pairs=True)

    def build_single_pair_query(
        self, example: Example, subject_index: int, object_index: int, predicate_ids: Iterable[int]
    ) -> PairQuery:
        relations = [Relation(subject_index, self.predicates[index], object_index) for index in predicate_ids]
        scene = replace(example.scene, relations=relations)
        return self.build_query(Example(scene, example.photo), annotated=True, all_pairs=False)

    def count_max_pairs(self, scene: Scene, annotated: bool, all_pairs: bool) -> int:
        """Return an upper bound on the length of `build_query`'s result."""
        object_count = len(scene.objects)
        return annotated * len(scene.relations) + all_pairs * object_count * (object_count - 1)

    # Decoding

    @abstractmethod
    def decode(self, logits: Tensor, queries: Tensor | None, penalty: Tensor) -> Tensor:
        """Return probabilities [P, ...] from fp32 logits, after subtracting `penalty` [K] from them."""

    @abstractmethod
    def combine_probabilities(self, probabilities: Tensor, predicate_count: int) -> Tensor:
        """Return final scores from the output of `decode`, for its first `predicate_count` predicates."""

    @abstractmethod
    def get_score_table(
        self, pair_scores: PairScores, annotated: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return pairs [P, 2] and their predicates' scores [P, K], for all pairs or the `annotated` ones."""

    @abstractmethod
    def get_single_pair_scores(self, pair_scores: PairScores, annotated: bool) -> np.ndarray:
        """Return the scores [K] of a `build_single_pair_query` about every predicate."""

    def prune_pairs(self, pair_scores: PairScores, top: int) -> PairScores:
        """Drop the pairs that cannot be among the `top` triplets."""
        return pair_scores

    def build_scene(
        self, pair_scores: PairScores, top: int | None, ks: list[int], annotated: bool = False
    ) -> Scene:
        """Return the queried scene with its `top` triplets for each k of `ks` as its relations."""
        pairs, scores = self.get_score_table(pair_scores, annotated)
        triplets, triplet_scores = select_top_triplets(pairs, scores[:, self.selected_ids], top, ks)
        triplets[:, 1] = self.selected_ids[triplets[:, 1]]
        relations = [
            Relation(subject_index, self.predicates[predicate_id], object_index, score)
            for (subject_index, predicate_id, object_index), score in zip(
                triplets.tolist(), triplet_scores.tolist(), strict=True
            )
        ]
        scored = Scored("annotated" if annotated else "all", top, ks)
        return replace(pair_scores.query.example.scene, relations=relations, scored=scored)


def compute_pair_confidence(scene: Scene, pairs: np.ndarray) -> np.ndarray:
    """Return the product of the detector's scores for each pair's two objects, [P, 1]."""
    scores = np.array([1 if item.score is None else item.score for item in scene.objects], np.float32)
    return scores[pairs].prod(1, keepdims=True)


def compute_binary_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean binary cross-entropy of logits [..., P] over the `targets` [P] that are not ignored."""
    is_counted = (targets != IGNORED_TARGET).type_as(logits)
    losses = F.binary_cross_entropy_with_logits(
        logits, targets.expand_as(logits), is_counted, reduction="none"
    )
    return losses.sum(-1).mean() / is_counted.sum()


def compute_negative_log(probabilities: np.ndarray) -> np.ndarray:
    return -np.log(probabilities.clip(MIN_PROBABILITY))
