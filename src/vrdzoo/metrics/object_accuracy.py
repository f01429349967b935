"""Object classification accuracy: the percentage of ground-truth boxes with the correct predicted label."""

from vrdzoo.metrics.graph import Graph
from vrdzoo.metrics.results import OBJECT_ACCURACY, MetricRecord
from vrdzoo.metrics.rows import RowTable, compute_pooled_record


class ObjectAccuracy(RowTable):
    """Accumulates one row per ground-truth object: 1 if the prediction has its box and label, else 0."""

    def __init__(self) -> None:
        super().__init__(value_count=1)

    def add(self, predicted: Graph, ground_truth: Graph) -> None:
        """Add one image."""
        is_correct = ground_truth.match_objects(predicted) >= 0  # [N]
        self.blocks.append(self.build_block(str(ground_truth.id), is_correct[:, None]))

    def compute_records(self, protocol_name: str) -> list[MetricRecord]:
        """Return the accuracy, or no record if there are no objects. Every process must call this."""
        _, values = self.gather_table()
        if not len(values):
            return []
        metric_fields = {"protocol": protocol_name, "metric": OBJECT_ACCURACY, "top": None, "k": None}
        return [metric_fields | compute_pooled_record(values[:, 0])]
