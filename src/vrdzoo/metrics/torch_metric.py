"""Recall@K,k as a torchmetrics Metric."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from vrdzoo.metrics.graph import Graph
from vrdzoo.metrics.protocols import ProtocolLike
from vrdzoo.metrics.recall import DEFAULT_TOPS, Recall
from vrdzoo.metrics.results import MetricRecord, format_metric_name
from vrdzoo.metrics.rows import gather_objects

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _gather_rows(rows: Tensor, group: "ProcessGroup | None" = None) -> list[Tensor]:
    """Return the state tensor of every process, as int64 on the CPU."""
    # torchmetrics replaces an empty state by a float tensor, which would promote the others to float.
    return [process_rows.long() for process_rows in gather_objects(rows.cpu(), group)]


class RecallAtK(Metric):
    """Recall@K,k, zero-shot recall and mean recall of scene graphs, in percent.

    For each image, it keeps the `k` best predicates of each pair, ranks these triplets by score, and matches
    the first `top` to the ground truth. Of triplets with equal scores, the one listed first ranks first.

    Args:
        protocol: The name of a standard protocol, a `Protocol`, or a dict of its fields.
        top: One or more values of K, the maximum number of triplets per image.
        k: One or more values of k, the maximum number of predicates per pair.
        seen: [S, 3] the subject class id, predicate id and object class id of each triplet in the training
            split. Without it, zero-shot recall is not computed.
        **options: Passed to `torchmetrics.Metric`.

    Example:
        >>> from vrdzoo import Graph, RecallAtK
        >>> labels, boxes = [0, 1], [[12, 30, 200, 410], [40, 220, 330, 470]]
        >>> ground_truth = Graph(labels, boxes, relations=[[0, 2, 1]], id="a.jpg")
        >>> predicted = Graph.from_scores(labels, boxes, pairs=[[0, 1]], scores=[[0.1, 0.2, 0.7]])
        >>> metric = RecallAtK("predcls", top=50, k=1)
        >>> metric.update([predicted], [ground_truth])
        >>> metric.compute()["predcls/recall@50/k=1"]
        tensor(100.)
    """

    full_state_update = False
    higher_is_better = True
    is_differentiable = False
    rows: list[Tensor]  # one block of `Recall` rows per call of `update`

    def __init__(
        self,
        protocol: ProtocolLike = "predicate",
        top: int | Sequence[int] = DEFAULT_TOPS,
        k: int | Sequence[int] = 1,
        seen: Iterable[Sequence[int]] | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("dist_sync_fn", _gather_rows)
        super().__init__(**options)
        self.recall = Recall(protocol, top, k, seen)
        self.add_state("rows", [], dist_reduce_fx="cat")
        # A MetricCollection shares one state among metrics whose states are equal. A digest of the settings
        # in the state prevents that for metrics with different settings.
        settings = (self.recall.protocol, self.recall.tops, self.recall.ks, sorted(self.recall.seen or ()))
        digest = hashlib.sha256(repr(settings).encode()).digest()
        self.add_state("settings_digest", torch.tensor(list(digest)), dist_reduce_fx="max")

    def update(self, predictions: Sequence[Graph], truths: Sequence[Graph]) -> None:
        """Add a batch of images.

        Args:
            predictions: One predicted graph per image. For an image without predictions, pass an empty
                graph: its relations count as missed.
            truths: The ground-truth graph of each image, with its `id`.
        """
        blocks = [
            self.recall.match_image(predicted, ground_truth)
            for predicted, ground_truth in zip(predictions, truths, strict=True)
        ]
        if blocks:
            self.rows.append(torch.from_numpy(np.concatenate(blocks)).to(self.device))

    def figures(self) -> list[MetricRecord]:
        """Return one record per metric. A metric without ground-truth relations is omitted.

        Returns:
            Dicts with the keys "protocol", "metric", "top", "k" and "value". A pooled recall also has its
            counts, "hits" and "total".
        """
        with self.sync_context(self.dist_sync_fn, self.process_group, should_sync=self.sync_on_compute):
            return self._compute_records()

    def compute(self) -> dict[str, Tensor]:
        """Return each percentage as a scalar tensor by metric name, in the form that `log_dict` takes."""
        records = self._compute_records()  # torchmetrics has already synchronised the state
        return {
            format_metric_name(record): torch.tensor(record["value"], device=self.device)
            for record in records
        }

    def _compute_records(self) -> list[MetricRecord]:
        """Compute the records from the current state, without synchronising it."""
        # Synchronisation concatenates the list into one tensor.
        blocks = [self.rows] if isinstance(self.rows, Tensor) else self.rows
        image_keys, values = self.recall.merge_blocks(block.cpu().numpy() for block in blocks)
        return self.recall.compute_records(image_keys, values)
