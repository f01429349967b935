"""The settings of `words=`. `--help` prints the comments."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from msgspec import Struct

from vrdzoo.errors import validate_settings


class WordSettings(Struct, frozen=True, forbid_unknown_fields=True):
    name: Literal["minilm", "word2vec"] = "minilm"
    model: str = "sentence-transformers/all-MiniLM-L6-v2"  # any sentence encoder with mean pooling
    path: str | None = None  # a word2vec or GloVe file: binary if its name has .bin, otherwise text


@runtime_checkable
class KeyedVectors(Protocol):
    """The methods of gensim's KeyedVectors that `words=` uses. vrdzoo does not import gensim."""

    def has_index_for(self, key: str) -> bool: ...
    def get_vector(self, key: str) -> np.ndarray: ...


type Words = Mapping[str, Any] | KeyedVectors | None


def parse_word_settings(words: Words) -> WordSettings:
    if isinstance(words, KeyedVectors):
        return WordSettings("word2vec")
    return validate_settings(words or {}, WordSettings, "words")
