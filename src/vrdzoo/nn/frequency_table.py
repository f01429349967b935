"""How often each predicate relates two labels in the training split. P pairs, C classes."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.structures.example import list_all_pairs
from vrdzoo.structures.scene import Scene, build_index
from vrdzoo.tasks.base import Task

BIAS_PSEUDO_COUNT = 4  # a network must not rely on a pair of labels that occurred once
SENTINEL_INDEX = 2**62  # greater than every index of the table


def encode_class_ids(labels: Sequence[str], class_ids: dict[str, int]) -> Tensor:
    """Return the labels' ids [N] for a `FrequencyTable`. Every unknown label gets the id after the last."""
    return torch.tensor([class_ids.get(label, len(class_ids)) for label in labels])


class FrequencyTable(nn.Module):
    """A sparse table with a row for each pair of labels: C true counts, then C false counts."""

    indices: Tensor  # of the nonzero counts, sorted: row * row_length + column; then SENTINEL_INDEX
    counts: Tensor
    totals: Tensor  # [row_length] the sum of all rows

    def __init__(self, labels: Sequence[str], task: Task) -> None:
        super().__init__()
        self.class_ids = build_index(list(labels))
        self.task = task
        self.row_length = 2 * task.class_count
        for name in ("indices", "counts", "totals"):
            self.register_buffer(name, torch.zeros(self.row_length, dtype=torch.long), persistent=False)
        self._set_counts(self.indices[:0], self.counts[:0])

    def count_scenes(self, scenes: Iterable[Scene]) -> None:
        """Replace the counts with those of `scenes`."""
        per_scene = [np.unique(self._list_indices(x), return_counts=True) for x in scenes if x.relations]
        scene_indices, scene_counts = (np.concatenate(arrays) for arrays in zip(*per_scene, strict=True))
        indices, inverse = np.unique(scene_indices, return_inverse=True)
        self._set_counts(torch.from_numpy(indices), torch.from_numpy(np.bincount(inverse, scene_counts)))

    def get_extra_state(self) -> dict[str, Tensor]:
        return {"cells": self.indices[:-1].clone(), "counts": self.counts[:-1].int()}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self._set_counts(state["cells"], state["counts"])

    def forward(self, pair_class_ids: Tensor, pseudo_count: float = 1) -> Tensor:
        """Class ids [P, 2] to logits [P, C], smoothed by `pseudo_count` towards the overall distribution."""
        row_starts = self._compute_row_starts(pair_class_ids[:, :1], pair_class_ids[:, 1:])
        offsets = torch.arange(self.max_row_entries, device=pair_class_ids.device)
        window = (torch.searchsorted(self.indices, row_starts) + offsets).clamp(max=self.indices.shape[0] - 1)
        # Entries of later rows go to an extra column, which is dropped.
        columns = (self.indices[window] - row_starts).clamp(max=self.row_length)
        dense_rows = self.counts.new_zeros(pair_class_ids.shape[0], self.row_length + 1)
        dense_rows = dense_rows.scatter(1, columns, self.counts[window])[:, :-1]
        return self._compute_logits(dense_rows, pseudo_count)

    def compute_bias(self, pair_class_ids: Tensor) -> Tensor:
        """Return what a pair's labels add to each class's log-probability, [P, C]: 0 for an unseen pair."""
        unseen_logits = self._compute_logits(torch.zeros_like(self.totals)[None], BIAS_PSEUDO_COUNT)
        logits = torch.cat([unseen_logits, self(pair_class_ids, BIAS_PSEUDO_COUNT)])
        log_probabilities = self.task.normalize_logits(logits)
        return log_probabilities[1:] - log_probabilities[:1]

    def _compute_logits(self, dense_rows: Tensor, pseudo_count: float) -> Tensor:
        totals = self.totals.view(2, -1).float()
        return self.task.convert_counts_to_logits(dense_rows.unflatten(1, (2, -1)), totals, pseudo_count)

    def _set_counts(self, indices: Tensor, counts: Tensor) -> None:
        indices = indices.long().to(self.indices.device)
        counts = counts.long().to(self.indices.device)
        # A window of this length contains all of any row's entries.
        self.max_row_entries = max(
            (indices // self.row_length).unique(return_counts=True)[1].tolist(), default=1
        )
        self.totals = torch.zeros_like(self.totals).scatter_add_(0, indices % self.row_length, counts)
        self.indices = torch.cat([indices, indices.new_tensor([SENTINEL_INDEX])])
        self.counts = F.pad(counts, (0, 1))

    def _compute_row_starts[Ids: (Tensor, np.ndarray)](self, subject_ids: Ids, object_ids: Ids) -> Ids:
        return (subject_ids * (len(self.class_ids) + 1) + object_ids) * self.row_length

    def _list_indices(self, scene: Scene) -> np.ndarray:
        """Return the table index of each relation and, with a background class, of each unrelated pair."""
        task = self.task
        task.validate_training_predicates(relation.predicate for relation in scene.relations)
        if unknown_labels := sorted({item.label for item in scene.objects} - self.class_ids.keys()):
            raise InputError(
                f"Image {scene.name} has labels that this head's frequency table lacks: "
                f"{format_truncated_list(unknown_labels)}. "
                "Start a new head from its weights, with init=CHECKPOINT in `train`."
            )
        class_ids = np.array([self.class_ids[item.label] for item in scene.objects])
        rows = task.get_relation_rows(scene)
        is_false = np.array([relation.holds is False for relation in scene.relations])
        pairs = rows[:, :2]
        columns = rows[:, 2] + task.has_background + task.class_count * is_false
        if task.has_background:
            all_pairs = list_all_pairs(len(class_ids))
            key_weights = [len(class_ids), 1]
            is_related = np.isin(all_pairs @ key_weights, pairs @ key_weights, kind="table")
            pairs = np.concatenate([pairs, all_pairs[~is_related]])
            columns = np.pad(columns, (0, len(pairs) - len(columns)))
        return self._compute_row_starts(*class_ids[pairs].T) + columns
