"""Accuracy of binary (true/false) relation classification."""

from collections.abc import Iterator, Sequence

import numpy as np

from vrdzoo.metrics.protocols import ACCURACY
from vrdzoo.metrics.results import MetricRecord
from vrdzoo.metrics.rows import RowTable, compute_pooled_record

PREDICATE_COLUMN = 0
IS_CORRECT_COLUMN = 1


class Accuracy(RowTable):
    """Accumulates one row per ground-truth relation: its predicate id, and 1 if it is classified correctly.

    The methods that take `image_keys` [R] and `values` [R, 2] expect the result of `gather_table`.
    """

    def __init__(self) -> None:
        super().__init__(value_count=2)

    def add(self, image_id: str | int, predicate_ids: Sequence[int], is_correct: Sequence[bool]) -> None:
        """Add one image. Both sequences have one entry per ground-truth relation."""
        values = np.column_stack([predicate_ids, is_correct])
        self.blocks.append(self.build_block(image_id, values))

    def iterate_hits(self, values: np.ndarray) -> Iterator[tuple[MetricRecord, np.ndarray]]:
        """Yield the metric's identifying fields, and the mask [R] of correctly classified rows."""
        metric_fields = {"protocol": ACCURACY, "metric": ACCURACY, "top": None, "k": None}
        yield metric_fields, values[:, IS_CORRECT_COLUMN] > 0

    def compute_records(self, image_keys: np.ndarray, values: np.ndarray) -> list[MetricRecord]:
        """Return the overall accuracy, or no record if there are no rows."""
        return [
            metric_fields | compute_pooled_record(is_hit)
            for metric_fields, is_hit in self.iterate_hits(values)
            if len(is_hit)
        ]

    def compute_predicate_records(self, image_keys: np.ndarray, values: np.ndarray) -> list[MetricRecord]:
        """Return the accuracy of each predicate that occurs in the ground truth."""
        predicate_ids = values[:, PREDICATE_COLUMN]
        records = []
        for metric_fields, is_hit in self.iterate_hits(values):
            for predicate_id in np.unique(predicate_ids).tolist():
                counts = compute_pooled_record(is_hit[predicate_ids == predicate_id])
                records.append(metric_fields | {"predicate": predicate_id} | counts)
        return records
