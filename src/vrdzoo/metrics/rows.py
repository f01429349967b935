"""Metric state as integer rows, one per ground-truth relation, so results are exact on any process count."""

import hashlib
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from vrdzoo.metrics.results import MetricRecord

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

KEY_COLUMN_COUNT = 2  # the image's key, and the row's index within its image


def gather_objects[T](value: T, group: "ProcessGroup | None" = None) -> list[T]:
    """Return the `value` of every process in `group`, or `[value]` outside a distributed run.

    Unlike the tensor collectives, this accepts CPU data of any size on any backend.
    """
    distributed = sys.modules.get("torch.distributed")  # not imported here: `score` runs without torch
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return [value]
    values = [value] * distributed.get_world_size(group)  # every entry is overwritten
    distributed.all_gather_object(values, value, group)
    return values


def hash_image_id(image_id: str | int | None) -> int:
    """Return the image's key: a signed 64-bit hash of its id, equal in every process."""
    digest = hashlib.blake2b(str(image_id).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


class RowTable:
    """The base of the metrics whose state is an int64 table.

    A row has the image's key, the row's index within its image, and `value_count` values. A block is the
    flattened rows of one or more images.
    """

    def __init__(self, value_count: int) -> None:
        self.column_count = KEY_COLUMN_COUNT + value_count
        self.blocks: list[np.ndarray] = []

    def build_block(self, image_id: str | int, values: np.ndarray) -> np.ndarray:
        """Return the block for one image's `values` [R, value_count]."""
        rows = np.empty((len(values), self.column_count), np.int64)
        rows[:, 0] = hash_image_id(image_id)
        rows[:, 1] = np.arange(len(values))
        rows[:, KEY_COLUMN_COUNT:] = values
        return rows.ravel()

    def merge_blocks(self, blocks: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the image keys [R] and values [R, value_count], sorted by key, without repeated images."""
        rows = _concatenate_blocks(blocks).reshape(-1, self.column_count)
        order = np.lexsort((rows[:, 1], rows[:, 0]))
        rows = rows[order]
        keys = rows[:, :KEY_COLUMN_COUNT]
        is_first_occurrence = np.ones(len(rows), bool)
        is_first_occurrence[1:] = (keys[1:] != keys[:-1]).any(1)
        return rows[is_first_occurrence, 0], rows[is_first_occurrence, KEY_COLUMN_COUNT:]

    def gather_table(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `merge_blocks` of the blocks of all processes. Every process must call this."""
        local_block = _concatenate_blocks(self.blocks)
        return self.merge_blocks(gather_objects(local_block))


def _concatenate_blocks(blocks: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *blocks])  # np.concatenate raises on an empty list


def compute_pooled_record(is_hit: np.ndarray) -> MetricRecord:
    """Return the "value", "hits" and "total" fields for the non-empty mask `is_hit` [R]."""
    hit_count = int(is_hit.sum())
    return {"value": 100 * hit_count / len(is_hit), "hits": hit_count, "total": len(is_hit)}


def count_hits_by_image(image_keys: np.ndarray, is_hit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's hit count and row count. Both inputs are [R], and `image_keys` must be sorted."""
    is_image_start = np.r_[True, image_keys[1:] != image_keys[:-1]]
    start_indices = np.flatnonzero(is_image_start)
    hit_counts = np.add.reduceat(is_hit.astype(np.int64), start_indices)
    row_counts = np.diff(np.r_[start_indices, len(image_keys)])
    return hit_counts, row_counts
