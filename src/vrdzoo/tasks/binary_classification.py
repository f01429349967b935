"""Binary classification: is a triplet true? Its probability is the sigmoid of its predicate's logit."""

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.metrics.protocols import ACCURACY
from vrdzoo.structures.example import Example, PairQuery, list_all_pairs
from vrdzoo.structures.scene import Relation, Scene, Scored
from vrdzoo.tasks.base import (
    PairScores,
    Task,
    compute_binary_loss,
    compute_negative_log,
    compute_pair_confidence,
)


class BinaryClassification(Task):
    """A query has a row for each triplet. Targets and decoded scores are [P]."""

    default_protocol = ACCURACY
    role_count = 3
    visual_gain = 5  # a logit must cross zero, whereas in ranking it only has to pass another logit

    def sample_pairs(self, example: Example, rng: np.random.Generator) -> tuple[PairQuery, np.ndarray]:
        is_true = [relation.holds is not False for relation in example.scene.relations]
        return self.build_query(example, annotated=True, all_pairs=False), np.array(is_true, np.float32)

    def compute_loss(self, logits: Tensor, queries: Tensor | None, targets: Tensor) -> Tensor:
        return compute_binary_loss(_gather_queried_logits(logits, queries), targets)

    def compute_annotation_losses(self, pair_scores: PairScores) -> np.ndarray:
        relations = self._list_known_relations(pair_scores.query.example.scene)
        is_true = [relation.holds is not False for relation in relations]
        probabilities = pair_scores.scores.ravel()
        return compute_negative_log(np.where(is_true, probabilities, 1 - probabilities))

    def convert_counts_to_logits(self, counts: Tensor, totals: Tensor, pseudo_count: float) -> Tensor:
        prior = (totals + 1) / (totals + 1).sum(0)
        true_counts, false_counts = (counts + pseudo_count * prior).unbind(1)
        return true_counts.log() - false_counts.log()

    def build_query(self, example: Example, annotated: bool, all_pairs: bool) -> PairQuery:
        if annotated:
            rows = self.get_relation_rows(example.scene)
            return PairQuery(example, rows[:, :2], rows[:, 2])
        pairs = list_all_pairs(len(example.scene.objects))
        predicate_count = len(self.predicates)
        predicate_ids = np.tile(np.arange(predicate_count), len(pairs))
        return PairQuery(example, pairs.repeat(predicate_count, 0), predicate_ids)

    def build_prediction_query(self, example: Example) -> PairQuery:
        """Query the scene's relations or, if it has none, every possible triplet."""
        scene = example.scene
        if unknown_names := sorted({row.predicate for row in scene.relations} - self.predicate_ids.keys()):
            raise InputError(
                f"Image {scene.name}: the model cannot classify the predicate(s) {unknown_names}. "
                f"Use {format_truncated_list(self.predicates, 20)}."
            )
        return self.build_query(example, annotated=bool(scene.relations), all_pairs=True)

    def count_max_pairs(self, scene: Scene, annotated: bool, all_pairs: bool) -> int:
        return len(scene.relations) or super().count_max_pairs(scene, False, all_pairs) * len(self.predicates)

    def decode(self, logits: Tensor, queries: Tensor | None, penalty: Tensor) -> Tensor:
        return _gather_queried_logits(logits, queries).sigmoid()

    def combine_probabilities(self, probabilities: Tensor, predicate_count: int) -> Tensor:
        return probabilities

    def get_score_table(
        self, pair_scores: PairScores, annotated: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        pairs = pair_scores.query.pairs[:: len(self.predicates)]
        scores = pair_scores.scores.reshape(len(pairs), len(self.predicates))
        return pairs, scores * compute_pair_confidence(pair_scores.query.example.scene, pairs)

    def get_single_pair_scores(self, pair_scores: PairScores, annotated: bool) -> np.ndarray:
        if annotated:  # the probability of a given triplet does not include the detector's scores
            return pair_scores.scores.ravel()
        _, scores = self.get_score_table(pair_scores)
        return scores[0]

    def build_scene(
        self, pair_scores: PairScores, top: int | None, ks: list[int], annotated: bool = False
    ) -> Scene:
        scene = pair_scores.query.example.scene
        if not scene.relations:
            return super().build_scene(pair_scores, top, ks)
        selected_names = {self.predicates[index] for index in self.selected_ids.tolist()}
        scores = pair_scores.scores.ravel().tolist()
        relations = [
            replace(relation, score=score, holds=score > 0.5)
            for relation, score in zip(self._list_known_relations(scene), scores, strict=True)
            if relation.predicate in selected_names
        ]
        return replace(scene, relations=relations, scored=Scored("annotated"))

    def _list_known_relations(self, scene: Scene) -> list[Relation]:
        return [relation for relation in scene.relations if relation.predicate in self.predicate_ids]


def _gather_queried_logits(logits: Tensor, queries: Tensor | None) -> Tensor:
    """Select from logits [..., P, K] the predicate that `queries` [P] gives for each pair."""
    assert queries is not None
    return logits.gather(-1, queries.expand(logits.shape[:-1])[..., None])[..., 0]
