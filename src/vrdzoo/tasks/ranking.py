"""Predicate ranking: score all K predicates of each pair."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vrdzoo.metrics.protocols import PREDICATE
from vrdzoo.structures.example import Example, PairQuery
from vrdzoo.structures.scene import Scene
from vrdzoo.tasks.base import (
    PairScores,
    Task,
    compute_binary_loss,
    compute_negative_log,
    compute_pair_confidence,
)

BACKGROUND_LOSS_WEIGHT = 0.5  # of the related/unrelated loss


class Ranking(Task):
    """Pair sampling and score tables. A subclass chooses a softmax or sigmoids over the predicates.

    Targets are [P, 1 + K]: column 0 marks a negative pair, and the others count its annotations.
    Decoded scores are [P, 1 + K]: P(related), then P(predicate | related).
    """

    default_protocol = PREDICATE
    role_count = 2

    def __init__(
        self, predicates: Sequence[str], negative_ratio: float, max_positives: int, max_pairs: int
    ) -> None:
        super().__init__(predicates)
        self.negative_ratio = negative_ratio
        self.max_positives = max_positives
        self.max_pairs = max_pairs
        self.has_background = negative_ratio > 0

    def sample_pairs(self, example: Example, rng: np.random.Generator) -> tuple[PairQuery, np.ndarray]:
        rows = self.get_relation_rows(example.scene)
        object_count = len(example.scene.objects)
        relation_keys = rows[:, 0] * object_count + rows[:, 1]  # indices into the flattened [N, N] pairs
        positives = np.unique(relation_keys)
        if len(positives) > self.max_positives:
            positives = np.sort(rng.choice(positives, self.max_positives, replace=False))

        is_negative = ~np.eye(object_count, dtype=bool).ravel()
        is_negative[relation_keys] = False
        negative_count = int(self.negative_ratio * len(positives) + rng.random())  # stochastic rounding
        negative_count = max(0, min(negative_count, self.max_pairs - len(positives)))
        negatives = rng.permutation(np.flatnonzero(is_negative))[:negative_count]

        targets = np.zeros((len(positives) + len(negatives), 1 + len(self.predicates)), np.float32)
        pair_indices, relation_indices = (positives[:, None] == relation_keys).nonzero()
        np.add.at(targets, (pair_indices, 1 + rows[relation_indices, 2]), 1)
        targets[len(positives) :, 0] = 1
        pairs = np.column_stack(np.divmod(np.concatenate([positives, negatives]), object_count))
        return PairQuery(example, pairs), targets

    def compute_predicate_loss(self, logits: Tensor, counts: Tensor) -> Tensor:
        """Return the cross-entropy of logits [..., P, K] for annotation counts [P, K]."""
        counts = counts.clamp(min=0)  # ignores the padding
        return -(logits.log_softmax(-1) * counts).sum((-2, -1)).mean() / counts.sum()

    def compute_factored_loss(self, logits: Tensor, queries: Tensor | None, targets: Tensor) -> Tensor:
        loss = self.compute_predicate_loss(logits[..., self.has_background :], targets[:, 1:])
        if not self.has_background:
            return loss
        return loss + BACKGROUND_LOSS_WEIGHT * compute_binary_loss(logits[..., 0], targets[:, 0])

    def match_relations(self, query: PairQuery) -> tuple[np.ndarray, np.ndarray]:
        """Return the index among the queried pairs and the predicate id of each queried true relation."""
        scene = query.example.scene
        pair_indices = np.full((len(scene.objects),) * 2, -1)
        pair_indices[*query.pairs.T] = np.arange(len(query.pairs))
        rows = self.get_relation_rows(scene)
        relation_pairs = pair_indices[rows[:, 0], rows[:, 1]]
        is_queried = relation_pairs >= 0
        return relation_pairs[is_queried], rows[is_queried, 2]

    def convert_counts_to_logits(self, counts: Tensor, totals: Tensor, pseudo_count: float) -> Tensor:
        prior = (totals[0] + 1e-3) / (totals[0, self.has_background :].sum() + 1e-3)
        return (counts[:, 0] + pseudo_count * prior).log()

    def normalize_logits(self, logits: Tensor) -> Tensor:
        return logits - logits[:, self.has_background :].logsumexp(1, keepdim=True)

    def build_query(self, example: Example, annotated: bool, all_pairs: bool) -> PairQuery:
        """Pairs are in the order of the objects, so that the order of the annotations cannot break ties."""
        is_queried = _mark_annotated_pairs(example.scene) & annotated
        is_distinct = ~np.eye(len(is_queried), dtype=bool)
        return PairQuery(example, np.argwhere(is_queried | (is_distinct & all_pairs)))

    def combine_probabilities(self, probabilities: Tensor, predicate_count: int) -> Tensor:
        return probabilities[:, :1] * probabilities[:, 1 : 1 + predicate_count]

    def get_score_table(
        self, pair_scores: PairScores, annotated: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        scene = pair_scores.query.example.scene
        pairs = pair_scores.query.pairs
        is_included = _mark_annotated_pairs(scene)[*pairs.T] if annotated else pairs[:, 0] != pairs[:, 1]
        pairs = pairs[is_included]
        probabilities = pair_scores.scores[is_included]
        scores = probabilities[:, 1:]
        if not annotated:  # an annotated pair is known to be related
            scores = scores * probabilities[:, :1]
        return pairs, scores * compute_pair_confidence(scene, pairs)

    def get_single_pair_scores(self, pair_scores: PairScores, annotated: bool) -> np.ndarray:
        subject_index, object_index = pair_scores.query.pairs[0]
        _, scores = self.get_score_table(pair_scores, annotated or subject_index == object_index)
        return scores[0]

    def prune_pairs(self, pair_scores: PairScores, top: int) -> PairScores:
        example = pair_scores.query.example
        pairs = pair_scores.query.pairs
        _, scores = self.get_score_table(pair_scores)
        best_rows = np.argsort(-scores[:, self.selected_ids].max(1), kind="stable")[:top]
        distinct_indices = np.flatnonzero(pairs[:, 0] != pairs[:, 1])  # the rows of the score table
        is_retained = _mark_annotated_pairs(example.scene)[*pairs.T]
        is_retained[distinct_indices[best_rows]] = True
        return PairScores(PairQuery(example, pairs[is_retained]), pair_scores.scores[is_retained])


class SoftmaxRanking(Ranking):
    """One softmax over a pair's predicates and the background class."""

    uses_softmax = True

    def compute_loss(self, logits: Tensor, queries: Tensor | None, targets: Tensor) -> Tensor:
        return self.compute_predicate_loss(logits, targets[:, -self.class_count :])

    def compute_annotation_losses(self, pair_scores: PairScores) -> np.ndarray:
        pair_indices, predicate_ids = self.match_relations(pair_scores.query)
        return compute_negative_log(pair_scores.scores[pair_indices, 1 + predicate_ids])

    def decode(self, logits: Tensor, queries: Tensor | None, penalty: Tensor) -> Tensor:
        predicate_logits = logits[:, -len(self.predicates) :]
        if self.has_background:
            related = (predicate_logits.logsumexp(1) - logits[:, 0]).sigmoid()
        else:
            related = torch.ones_like(predicate_logits[:, 0])
        return torch.cat([related[:, None], (predicate_logits - penalty).softmax(1)], 1)


class SigmoidRanking(Ranking):
    """A sigmoid for each predicate, so that several can be true, and one for the background class."""

    def __init__(
        self, predicates: Sequence[str], negative_ratio: float, max_positives: int, max_pairs: int
    ) -> None:
        super().__init__(predicates, negative_ratio, max_positives, max_pairs)
        # Logits of 0 then give probabilities that sum to about 1, as under a softmax.
        self.logit_offset = math.log(max(1, len(predicates)))

    def compute_loss(self, logits: Tensor, queries: Tensor | None, targets: Tensor) -> Tensor:
        return self.compute_factored_loss(logits, queries, targets)

    def compute_predicate_loss(self, logits: Tensor, counts: Tensor) -> Tensor:
        """Return the binary cross-entropy, summed over the predicates and averaged over related pairs."""
        is_true = counts.clamp(0, 1)
        is_related = is_true.amax(1, keepdim=True)
        losses = F.binary_cross_entropy_with_logits(
            logits - self.logit_offset, is_true.expand_as(logits), is_related, reduction="none"
        )
        return losses.sum((-2, -1)).mean() / is_related.sum()

    def compute_annotation_losses(self, pair_scores: PairScores) -> np.ndarray:
        pair_indices, predicate_ids = self.match_relations(pair_scores.query)
        related_pairs, rows = np.unique(pair_indices, return_inverse=True)
        probabilities = pair_scores.scores[related_pairs, 1:]
        is_true = np.zeros(probabilities.shape, bool)
        is_true[rows, predicate_ids] = True
        return compute_negative_log(np.where(is_true, probabilities, 1 - probabilities)).sum(1)

    def decode(self, logits: Tensor, queries: Tensor | None, penalty: Tensor) -> Tensor:
        predicate_logits = logits[:, self.has_background :] - self.logit_offset - penalty
        related = (-logits[:, :1]).sigmoid() if self.has_background else torch.ones_like(logits[:, :1])
        return torch.cat([related, predicate_logits.sigmoid()], 1)


def _mark_annotated_pairs(scene: Scene) -> np.ndarray:
    """Return [N, N], true for the ordered pairs that have a relation."""
    subject_indices = [relation.subject for relation in scene.relations]
    object_indices = [relation.object for relation in scene.relations]
    is_annotated = np.zeros((len(scene.objects),) * 2, bool)
    is_annotated[subject_indices, object_indices] = True
    return is_annotated
