"""Cached features that stay on the device during `fit`, so that later epochs neither read nor copy them."""

from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

SLOT_COUNT = 2**20


class DeviceFeatures:
    """The training process stores features here, and its forked DataLoader workers see which ones it has.

    For that, a table in shared memory holds the hash of each key. If two keys share a slot, one of them is
    read from the disk again.
    """

    def __init__(self) -> None:
        self.features: dict[Hashable, Tensor] = {}
        self.free_bytes = 0
        self._hashes: np.ndarray | None = None

    @property
    def is_open(self) -> bool:
        return self._hashes is not None

    def open(self, max_bytes: int) -> None:
        """Start storing features. Only workers that are forked afterwards see them."""
        self.close()
        self._hashes = torch.zeros(SLOT_COUNT, dtype=torch.int64).share_memory_().numpy()
        self.free_bytes = max_bytes

    def close(self) -> None:
        if self._hashes is not None:
            self._hashes.fill(0)  # a persistent worker may outlive `fit`
        self._hashes = None
        self.features = {}
        self.free_bytes = 0

    def contains(self, key: Hashable) -> bool:
        return self._hashes is not None and self._hashes[hash(key) % SLOT_COUNT] == hash(key)

    def add(self, features: Mapping[Hashable, Tensor]) -> None:
        """Store views of one tensor. All of them count towards the limit, since any one keeps it alive."""
        byte_count = sum(feature.nbytes for feature in features.values())
        if self._hashes is None or byte_count > self.free_bytes:
            return
        if new_keys := features.keys() - self.features.keys():
            self.free_bytes -= byte_count
            for key in new_keys:
                self.features[key] = features[key]
                self._hashes[hash(key) % SLOT_COUNT] = hash(key)


device_features = DeviceFeatures()
