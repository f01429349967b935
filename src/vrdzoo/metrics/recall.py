"""Recall@K,k, zero-shot recall and mean recall, in NumPy."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from vrdzoo.errors import InputError
from vrdzoo.metrics.graph import Graph
from vrdzoo.metrics.matching import MISSED, compute_hit_ranks
from vrdzoo.metrics.protocols import ProtocolLike, resolve_protocol
from vrdzoo.metrics.results import MetricRecord, format_metric_name
from vrdzoo.metrics.rows import RowTable, compute_pooled_record, count_hits_by_image

DEFAULT_TOPS = (20, 50, 100)
PREDICATE_COLUMN = 0
IS_UNSEEN_COLUMN = 1
FIRST_RANK_COLUMN = 2
RANKS_PER_K = 2  # the hit rank for recall, then that for zero-shot recall


class Recall(RowTable):
    """The implementation of `RecallAtK`, which documents the arguments. It does not import torch.

    It accumulates one row per ground-truth relation: the predicate id, 1 if the label triplet is not in
    `seen`, and two hit ranks for each k. The methods that take `image_keys` [R] and `values` [R, value_count]
    expect the result of `gather_table` or `merge_blocks`.
    """

    def __init__(
        self,
        protocol: ProtocolLike,
        top: int | Sequence[int],
        k: int | Sequence[int],
        seen: Iterable[Sequence[int]] | None,
    ) -> None:
        self.protocol = resolve_protocol(protocol)
        self.ks = parse_positive_integers(k, "k") if self.protocol.cut else [1]
        self.tops: list[int | None] = [*parse_positive_integers(top, "top")] if self.protocol.cut else [None]
        self.seen = None if seen is None else {tuple(map(int, triplet)) for triplet in seen}
        super().__init__(value_count=FIRST_RANK_COLUMN + RANKS_PER_K * len(self.ks))

    def match_image(self, predicted: Graph, ground_truth: Graph) -> np.ndarray:
        """Match one image's triplets to its ground truth, and return its block of rows."""
        if ground_truth.id is None:
            raise InputError("Give each ground-truth Graph an id, so that a repeated image counts once.")
        relations = ground_truth.relations
        if not len(relations):
            return np.empty(0, np.int64)
        label_triplets = map(tuple, ground_truth.get_label_triplets(relations).tolist())
        is_unseen = np.array(
            [self.seen is not None and triplet not in self.seen for triplet in label_triplets]
        )
        max_top = self.tops[-1]
        hit_ranks = compute_hit_ranks(predicted, ground_truth, self.protocol, self.ks, max_top, is_unseen)
        values = np.column_stack([relations[:, 1], is_unseen, hit_ranks.reshape(len(relations), -1)])
        return self.build_block(ground_truth.id, values)

    def add(self, predicted: Graph, ground_truth: Graph) -> None:
        """Add one image."""
        self.blocks.append(self.match_image(predicted, ground_truth))

    def iterate_hits(
        self, values: np.ndarray, zero_shot: bool = False
    ) -> Iterator[tuple[MetricRecord, np.ndarray]]:
        """For each k and K, yield the metric's identifying fields and the mask [R] of recalled rows."""
        metric_name = "zero_shot_recall" if zero_shot else "recall"
        for k_index, k in enumerate(self.ks):
            hit_ranks = values[:, FIRST_RANK_COLUMN + RANKS_PER_K * k_index + int(zero_shot)]
            for top in self.tops:
                metric_fields = {"protocol": self.protocol.name, "metric": metric_name, "top": top, "k": k}
                yield metric_fields, hit_ranks < (top or MISSED)

    def compute_records(self, image_keys: np.ndarray, values: np.ndarray) -> list[MetricRecord]:
        """Return the recalls, then the zero-shot recalls if a row is unseen, then the mean recalls."""
        if not len(image_keys):
            return []
        records = []
        for metric_fields, is_hit in self.iterate_hits(values):
            records.append(metric_fields | self._average_hits(image_keys, is_hit))
        is_unseen = values[:, IS_UNSEEN_COLUMN] > 0
        if is_unseen.any():
            for metric_fields, is_hit in self.iterate_hits(values[is_unseen], zero_shot=True):
                records.append(metric_fields | self._average_hits(image_keys[is_unseen], is_hit))
        for metric_fields, is_hit in self.iterate_hits(values):
            recalls = _compute_predicate_recalls(image_keys, values[:, PREDICATE_COLUMN], is_hit)
            mean_recall = float(np.mean(list(recalls.values())))
            records.append(metric_fields | {"metric": "mean_recall", "value": mean_recall})
        return records

    def compute_predicate_records(self, image_keys: np.ndarray, values: np.ndarray) -> list[MetricRecord]:
        """Return each predicate's recall for each k and K. Their mean over predicates is the mean recall."""
        predicate_ids = values[:, PREDICATE_COLUMN]
        relation_counts = np.bincount(predicate_ids)
        records = []
        for metric_fields, is_hit in self.iterate_hits(values):
            recalls = _compute_predicate_recalls(image_keys, predicate_ids, is_hit)
            for predicate_id, recall in recalls.items():
                relation_count = int(relation_counts[predicate_id])
                records.append(
                    metric_fields | {"predicate": predicate_id, "value": recall, "relations": relation_count}
                )
        return records

    def build_arrays(self, image_keys: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
        """Return each row's image, predicate and unseen flag, and each metric's mask of recalled rows."""
        is_unseen = values[:, IS_UNSEEN_COLUMN] > 0
        arrays = {
            f"{self.protocol.name}/images": np.unique(image_keys, return_inverse=True)[1],
            f"{self.protocol.name}/predicates": values[:, PREDICATE_COLUMN],
            f"{self.protocol.name}/is_unseen": is_unseen,
        }
        for metric_fields, is_hit in self.iterate_hits(values):
            arrays[format_metric_name(metric_fields | {"metric": "mean_recall"})] = is_hit
        for metric_fields, is_hit in self.iterate_hits(values[is_unseen], zero_shot=True):
            arrays[format_metric_name(metric_fields)] = is_hit
        return arrays

    def count_unseen_relations(self, values: np.ndarray) -> int:
        """Return the number of rows whose label triplet is not in `seen`."""
        return int(values[:, IS_UNSEEN_COLUMN].sum())

    def _average_hits(self, image_keys: np.ndarray, is_hit: np.ndarray) -> MetricRecord:
        """Return the value fields of a record, averaged as the protocol specifies."""
        if self.protocol.average == "pooled":
            return compute_pooled_record(is_hit)
        hit_counts, relation_counts = count_hits_by_image(image_keys, is_hit)
        return {"value": 100 * float((hit_counts / relation_counts).mean())}


def _compute_predicate_recalls(
    image_keys: np.ndarray, predicate_ids: np.ndarray, is_hit: np.ndarray
) -> dict[int, float]:
    """Return each predicate's recall in percent, averaged over the images that have it. Inputs are [R]."""
    predicate_count = int(predicate_ids.max(initial=0)) + 1
    _, image_indices = np.unique(image_keys, return_inverse=True)
    # A group is the rows of one image with one predicate.
    group_keys, group_indices = np.unique(
        image_indices * predicate_count + predicate_ids, return_inverse=True
    )
    group_recalls = np.bincount(group_indices, is_hit) / np.bincount(group_indices)
    group_predicate_ids = group_keys % predicate_count
    recall_sums = np.bincount(group_predicate_ids, group_recalls)
    image_counts = np.bincount(group_predicate_ids)
    return {
        predicate_id: 100 * float(recall_sums[predicate_id] / image_counts[predicate_id])
        for predicate_id in np.flatnonzero(image_counts).tolist()
    }


def parse_positive_integers(setting: int | Sequence[int], name: str) -> list[int]:
    """Validate the setting called `name`, and return its distinct values in ascending order."""
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    if not values or not all(type(value) is int and value > 0 for value in values):
        raise InputError(f"{name} must be one or more positive integers; got {setting!r}.")
    return sorted(set(values))
