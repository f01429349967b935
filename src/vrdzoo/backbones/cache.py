"""The disk cache of frozen features: write-once files, shared by epochs, seeds, jobs, ranks and machines."""

import hashlib
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vrdzoo.backbones.device_features import device_features
from vrdzoo.backbones.pretrained import PretrainedEncoder
from vrdzoo.errors import InputError
from vrdzoo.files import AnyPath, get_cache_directory
from vrdzoo.storage.blobs import read_blob, write_blob
from vrdzoo.structures.precision import disable_tf32

DEFAULT_CACHE_GB = 20.0
MIN_FREE_DISK_BYTES = 2e9  # the cache stops growing before the disk has less free space
BLOCK_BYTES = 4096  # a file occupies a multiple of this
BLOCK_COUNTER_FILE = "blocks"  # every writer appends one byte per block, so no scan is needed for the size
MAX_MEMORY_CACHE_BYTES = 250e6  # an approximate limit on the small features that also stay in memory
FLOAT16_MAX = torch.finfo(torch.half).max
_memory_cache: dict[tuple["CacheNamespace", str], Tensor] = {}


class FeatureRequest(NamedTuple):
    """The result of a cache lookup for a list of keys: the hits, and the encoder's inputs for the misses."""

    namespace: "CacheNamespace"
    keys: list[str]
    hit_values: Tensor  # all hits, flattened and concatenated: one tensor to share, pin and move
    shapes: list[tuple[int, ...] | None]  # for each key; None: a miss, or a feature on the device
    miss_inputs: dict[int, Any]  # by the index of the key


class CacheAccess(NamedTuple):
    source: str
    byte_count: int
    is_hit: bool  # false: a computed feature, whether or not it fits


class FeatureCache:
    """Features beyond `gigabytes` are recomputed. Nothing is evicted: each epoch would evict the next one."""

    def __init__(self, directory: AnyPath | None = None, gigabytes: float = DEFAULT_CACHE_GB) -> None:
        if not isinstance(gigabytes, int | float) or gigabytes < 0:
            raise InputError(f"cache_gb must be a number of gigabytes, 0 or more; got {gigabytes!r}.")
        self.root = get_cache_directory(directory)
        self.path = self.root / "features-v2"
        self.max_bytes = gigabytes * 1e9
        self.uses_memory = True  # for small features, whatever `max_bytes` is
        self.holds_image_features = True
        self._accesses: list[CacheAccess] | None = None

    @contextmanager
    def record_accesses(self) -> Iterator[list[CacheAccess]]:
        """Yield a list that receives each read from the disk, and each attempt to write."""
        self._accesses = []
        try:
            yield self._accesses
        finally:
            self._accesses = None

    @contextmanager
    def skip_image_features(self) -> Iterator[None]:
        """For one pass over images, which never reads their features back. Those of texts stay cached."""
        before, self.holds_image_features = self.holds_image_features, False
        try:
            yield
        finally:
            self.holds_image_features = before

    @contextmanager
    def disable(self) -> Iterator[None]:
        """Neither read nor store any feature, on the disk or in memory."""
        max_bytes = self.max_bytes
        self.max_bytes = 0
        self.uses_memory = False
        try:
            yield
        finally:
            self.max_bytes = max_bytes
            self.uses_memory = True

    def read(self, source: str, key: str) -> Tensor | None:
        content = read_blob(self._get_file_path(source, key)) if self.max_bytes else None
        if content and self._accesses is not None:
            self._accesses.append(CacheAccess(source, len(content), is_hit=True))
        return safetensors.torch.load(content)["x"] if content else None

    def write(self, source: str, key: str, feature: Tensor) -> None:
        if not self.max_bytes:
            return
        path = self._get_file_path(source, key)
        content = safetensors.torch.save({"x": feature.cpu().contiguous()})
        block_count = math.ceil(len(content) / BLOCK_BYTES)
        if self._accesses is not None:
            self._accesses.append(CacheAccess(source, len(content), is_hit=False))
        with suppress(OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            if block_count * BLOCK_BYTES <= self.get_free_bytes() and write_blob(path, content):
                with (self.path / BLOCK_COUNTER_FILE).open("ab") as block_counter:
                    block_counter.write(bytes(block_count))
                if not (source_path := path.parents[1] / "source").exists():
                    write_blob(source_path, source.encode(errors="replace"))

    def get_used_bytes(self) -> int:
        try:
            return (self.path / BLOCK_COUNTER_FILE).stat().st_size * BLOCK_BYTES
        except OSError:
            return 0

    def get_free_bytes(self) -> float:
        """Return how much more `max_bytes` and the disk allow; 0 if the directory could not be created."""
        try:
            free_disk_bytes = shutil.disk_usage(self.path).free - MIN_FREE_DISK_BYTES
        except OSError:
            return 0
        return max(0, min(self.max_bytes - self.get_used_bytes(), free_disk_bytes))

    def list_sources(self) -> Iterator[tuple[str, int, int]]:
        """Yield each source with the number of its features and their size in bytes."""
        for source_path in sorted(self.path.glob("*/source")):
            sizes = [path.stat().st_size for path in source_path.parent.glob("??/[!.]*")]
            yield (read_blob(source_path) or b"?").decode(), len(sizes), sum(sizes)

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def _get_file_path(self, source: str, key: str) -> Path:
        source_hash = hashlib.sha256(ascii(source).encode()).hexdigest()
        key_hash = hashlib.sha256(ascii((source, key)).encode()).hexdigest()
        return self.path / f"{source_hash[:16]}/{key_hash[:2]}/{key_hash[2:40]}"


@dataclass(frozen=True)
class CacheNamespace:
    """One encoder's entries in the cache. It holds no weights, so that DataLoader workers can use it."""

    cache: FeatureCache = field(compare=False)
    source: str | None  # identifies the weights and the precision; None: the encoder trains, so no caching
    autocast: torch.dtype | None = None
    uses_memory: bool = False  # also keep the features in memory
    keeps_on_device: bool = field(default=False, compare=False)  # during `fit`; see `DeviceFeatures`

    @classmethod
    def from_encoder(
        cls,
        encoder: PretrainedEncoder,
        cache: FeatureCache,
        autocast: torch.dtype | None,
        uses_memory: bool = False,
    ) -> Self:
        """`uses_memory` is for the small features of texts. Without it, the features are those of images."""
        if not (uses_memory or cache.holds_image_features):  # this also saves hashing the weights
            return cls(
                FeatureCache(cache.root, 0), None if encoder.finetune else encoder.description, autocast
            )
        source = None if encoder.finetune else f"{encoder.cache_source} {autocast or encoder.weight.dtype}"
        keeps_on_device = bool(source and cache.max_bytes and device_features.is_open)
        return cls(cache, source, autocast, uses_memory and cache.uses_memory, keeps_on_device)

    @property
    def uses_disk(self) -> bool:
        return bool(self.source and self.cache.max_bytes)

    def request_features(
        self,
        keys: Sequence[str],
        load_input: Callable[[int], object],
        map_function: Callable[[Callable[[int], object], list[int]], Iterable[object]] = map,
    ) -> FeatureRequest:
        """In a worker: look `keys` up, and call `load_input` with the index of each miss."""
        is_on_device = [self.keeps_on_device and device_features.contains((self.source, key)) for key in keys]
        features = [
            None if skips else self._read_feature(key) for key, skips in zip(keys, is_on_device, strict=True)
        ]
        hits = [feature.numpy().ravel() for feature in features if feature is not None]
        hit_values = torch.from_numpy(np.concatenate([np.empty(0, np.half), *hits]))
        shapes = [None if feature is None else tuple(feature.shape) for feature in features]
        miss_indices = [
            index for index, shape in enumerate(shapes) if shape is None and not is_on_device[index]
        ]
        miss_inputs = dict(zip(miss_indices, map_function(load_input, miss_indices), strict=True))
        return FeatureRequest(self, list(keys), hit_values, shapes, miss_inputs)

    def resolve_request(
        self, request: FeatureRequest, compute: Callable[[list[Any]], Iterable[Tensor]], store: bool = True
    ) -> list[Tensor]:
        """In the step: return every key's feature in fp32. One call of `compute` handles all misses.

        Computed features are rounded like stored ones, so results do not depend on what the cache held.
        """
        device = request.hit_values.device
        hit_shapes = {index: shape for index, shape in enumerate(request.shapes) if shape is not None}
        hits = _split_features(request.hit_values.float(), list(hit_shapes.values()))
        features = {request.keys[index]: hit for index, hit in zip(hit_shapes, hits, strict=True)}
        if self.keeps_on_device:
            device_features.add({(self.source, key): hit for key, hit in features.items()})
        missing_inputs = {}  # by key, so that a repeated key is computed once
        for index, encoder_input in request.miss_inputs.items():
            key = request.keys[index]
            # Workers run ahead, so an earlier step may have stored the feature since the lookup.
            if (feature := self._read_feature(key)) is not None:
                features[key] = feature.to(device).float()
            else:
                missing_inputs[key] = encoder_input
        if missing_inputs:
            with (
                torch.set_grad_enabled(self.source is None and torch.is_grad_enabled()),
                torch.autocast(device.type, self.autocast, enabled=self.autocast is not None),
                disable_tf32(),
            ):
                computed = list(compute(list(missing_inputs.values())))
            rounded = self._round_and_store(list(missing_inputs), computed, store)
            features.update(zip(missing_inputs, rounded, strict=True))
        return [
            features[key] if key in features else device_features.features[self.source, key]
            for key in request.keys
        ]

    def get_or_compute(self, keys: Sequence[str], compute: Callable[[list[str]], Iterable[Tensor]]) -> Tensor:
        """Return the stacked features of `keys`, which are also the inputs of `compute`."""
        return torch.stack(self.resolve_request(self.request_features(keys, keys.__getitem__), compute))

    def _read_feature(self, key: str) -> Tensor | None:
        if self.source is None:
            return None
        if self.uses_memory and (self, key) in _memory_cache:
            return _memory_cache[self, key]
        feature = self.cache.read(self.source, key)
        if feature is not None:
            self._store_in_memory(key, feature)
        return feature

    def _round_and_store(self, keys: list[str], features: list[Tensor], store: bool) -> list[Tensor]:
        if self.source is None:
            return [feature.float() for feature in features]
        # Concatenated, they take a GPU a few kernels to round, and the host waits for one copy.
        values = round_to_cache_dtype(torch.cat([feature.flatten() for feature in features]))
        shapes = [feature.shape for feature in features]
        if self.uses_memory or (store and self.uses_disk):
            for key, feature in zip(keys, _split_features(values.cpu(), shapes), strict=True):
                if store:
                    self.cache.write(self.source, key, feature)
                self._store_in_memory(key, feature)
        return _split_features(values.float(), shapes)

    def _store_in_memory(self, key: str, feature: Tensor) -> None:
        if self.uses_memory and len(_memory_cache) * feature.nbytes < MAX_MEMORY_CACHE_BYTES:
            _memory_cache[self, key] = feature


def _split_features(values: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    flat_features = values.split([math.prod(shape) for shape in shapes]) if shapes else ()
    return [feature.view(shape) for feature, shape in zip(flat_features, shapes, strict=True)]


def round_to_cache_dtype(feature: Tensor) -> Tensor:
    return feature.float().clamp(-FLOAT16_MAX, FLOAT16_MAX).half()


def round_like_cache(features: Tensor, encoder: PretrainedEncoder) -> Tensor:
    """Round features that bypass the cache, as in an ONNX graph, to the values that it would return."""
    return features if encoder.finetune else round_to_cache_dtype(features).float()
