"""Unit vectors for labels."""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vrdzoo.backbones.cache import CacheNamespace, FeatureCache, round_to_cache_dtype
from vrdzoo.backbones.word_file import look_up_label_vectors, read_vectors
from vrdzoo.backbones.word_settings import KeyedVectors, WordSettings
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.storage.fingerprints import compute_fingerprint
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.scene import build_index

_EXTENSION_LOCK = threading.Lock()  # not an attribute, because a table is pickled for DataLoader workers


def convert_keyed_vectors(keyed_vectors: KeyedVectors, labels: Sequence[str]) -> Tensor:
    """Return the labels' vectors, rounded as those of a file are in the feature cache."""
    return round_to_cache_dtype(torch.from_numpy(look_up_label_vectors(labels, keyed_vectors))).float()


class WordTable:
    """Maps labels to vectors, on the host. Checkpoints store `vectors`, and so need no word-vector file."""

    def __init__(
        self,
        labels: Sequence[str],
        settings: WordSettings,
        hub: Hub,
        cache: FeatureCache,
        vectors: Tensor | None,
    ) -> None:
        self.settings = settings
        self.hub = hub
        self.cache = cache
        self.rows = build_index(list(labels))
        self.vectors = self._compute_vectors(labels) if vectors is None else vectors  # of `labels`
        self.size = self.vectors.shape[1]
        self._all_vectors = self.vectors  # including those of labels that were added later

    @property
    def is_open_vocabulary(self) -> bool:
        return self.settings.name != "word2vec"

    def __call__(self, labels: Sequence[str]) -> Tensor:
        """Return [len(labels), size]."""
        if not all(label in self.rows for label in labels):
            with _EXTENSION_LOCK:
                self._add_labels(sorted(set(labels) - self.rows.keys()))
        rows = [self.rows[label] for label in labels]  # read first: `_all_vectors` grows before `rows` does
        return self._all_vectors[rows]

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "_tokenizer_and_encoder"}

    def _add_labels(self, labels: list[str]) -> None:
        if not labels:
            return
        if not self.is_open_vocabulary:
            raise InputError(
                f"This model has no word2vec vector for {format_truncated_list(list(map(repr, labels)))}. "
                "Use the labels that it was trained with, or train with words=minilm, which embeds any label."
            )
        first_row = len(self._all_vectors)
        self._all_vectors = torch.cat([self._all_vectors, self._compute_vectors(labels)])
        self.rows = self.rows | {label: first_row + index for index, label in enumerate(labels)}

    def _compute_vectors(self, labels: Sequence[str]) -> Tensor:
        settings = self.settings
        if self.is_open_vocabulary:
            self.hub.resolve_source(settings.model)
            source = f"{settings.model} {self.hub.revisions[settings.model]} words"
            return CacheNamespace(self.cache, source).get_or_compute(labels, self._embed_labels)
        if settings.path is None or not (path := Path(settings.path).expanduser()).is_file():
            raise InputError(
                f"words=word2vec needs a word2vec file, and words.path={settings.path} is not one. Give "
                "its path (the paper uses GoogleNews-vectors-negative300.bin), or use words=minilm."
            )
        source = f"{path.name} {compute_fingerprint(path, self.hub.cache)} words"
        return CacheNamespace(self.cache, source).get_or_compute(
            labels, lambda missing_labels: torch.from_numpy(read_vectors(missing_labels, path))
        )

    @cached_property
    def _tokenizer_and_encoder(self) -> tuple[Any, Any]:
        return self.hub.load_tokenizer(self.settings.model), self.hub.load_transformer(self.settings.model)

    def _embed_labels(self, labels: list[str]) -> Iterator[Tensor]:
        tokenizer, encoder = self._tokenizer_and_encoder
        for label in labels:  # one at a time: padding would make a vector depend on the other labels
            token_states = encoder(**tokenizer(label, return_tensors="pt")).last_hidden_state[0]
            yield normalize(token_states.mean(0), dim=0)


class LabelVectors(nn.Module):
    """A `WordTable` whose vectors [N, size] have the device and the dtype of the module that owns it."""

    reference: Tensor

    def __init__(self, table: WordTable) -> None:
        super().__init__()
        self.table = table
        self.size = table.size
        self.register_buffer("reference", torch.empty(0), persistent=False)

    def forward(self, labels: Sequence[str]) -> Tensor:
        return self.table(labels).to(self.reference, non_blocking=self.reference.is_cuda)
