"""Vectors for labels from a word2vec, GloVe or fastText file."""

import re
import zlib
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from vrdzoo.backbones.word_settings import KeyedVectors
from vrdzoo.errors import InputError, format_truncated_list

HEADER = re.compile(r"\s*(\d+)\s+(\d+)\s*")  # the number of words, and their vectors' size
MAX_WORD_BYTES = 10_000
MAX_VECTOR_SIZE = 100_000
BLOCK_BYTES = 2**20  # more than the longest entry


def read_vectors(labels: Sequence[str], path: Path) -> np.ndarray:
    """Return a float32 unit vector for each label, reading only the words that the labels need."""
    read_file = _read_binary if ".bin" in path.name.lower() else _read_text
    try:
        word_vectors = read_file(path, _list_spellings(labels))
    except (ValueError, EOFError, OSError, zlib.error) as error:
        raise InputError(
            f"{path}: not a word2vec, GloVe or fastText .vec file ({error}). "
            "A name with .bin is read as binary word2vec, any other as UTF-8 text."
        ) from None
    return _combine_word_vectors(labels, word_vectors, str(path))


def look_up_label_vectors(labels: Sequence[str], keyed_vectors: KeyedVectors) -> np.ndarray:
    """Like `read_vectors`, for vectors that are already in memory."""
    words = filter(keyed_vectors.has_index_for, _list_spellings(labels))
    word_vectors = {word: np.asarray(keyed_vectors.get_vector(word), np.float32) for word in words}
    return _combine_word_vectors(labels, word_vectors, "The KeyedVectors object")


def _combine_word_vectors(
    labels: Sequence[str], word_vectors: dict[str, np.ndarray], source: str
) -> np.ndarray:
    """A phrase takes its own vector if there is one, and otherwise the mean of its words' vectors."""
    vectors_by_label = {label: _find_label_words(label, word_vectors) for label in labels}
    if missing_labels := [repr(label) for label, vectors in vectors_by_label.items() if not vectors]:
        raise InputError(
            f"{source} has no vector for {format_truncated_list(missing_labels)}. "
            "Rename those labels, or use words=minilm."
        )
    return np.stack([_normalize_vector(np.mean(vectors_by_label[label], axis=0)) for label in labels])


def _find_label_words(label: str, word_vectors: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Return the unit vectors of the first segmentation of `label` that has any known word."""
    for words in _list_segmentations(label):
        spellings = [next(filter(word_vectors.__contains__, _list_cases(word)), None) for word in words]
        if vectors := [_normalize_vector(word_vectors[spelling]) for spelling in spellings if spelling]:
            return vectors
    return []


def _list_segmentations(label: str) -> list[list[str]]:
    """Return the lists of words that a label may stand for, the most specific first."""
    words = re.findall(r"[^\s_/-]+", label)
    return [
        [label.replace(" ", "_")],
        label.split(),
        *([separator.join(words)] for separator in "_- "),
        words,
    ]


def _list_cases(word: str) -> tuple[str, ...]:
    return word, word.title(), word.upper()


def _list_spellings(labels: Sequence[str]) -> set[str]:
    words = {word for label in labels for words in _list_segmentations(label) for word in words}
    return {spelling for word in words for spelling in _list_cases(word)}


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.linalg.norm(vector), 1e-12)


def _read_binary(path: Path, requested_words: set[str]) -> dict[str, np.ndarray]:
    """After a line with the count and the size, each entry is a word, a space and its float32 numbers."""
    import smart_open

    vectors: dict[str, np.ndarray] = {}
    words = {word.encode(): word for word in requested_words}
    block = b""
    start = 0
    with smart_open.open(str(path), "rb") as file:
        header = HEADER.fullmatch(file.readline(MAX_WORD_BYTES).decode("utf-8-sig", "replace"))
        count, size = map(int, header.groups()) if header else (0, 0)
        if not 0 < size <= MAX_VECTOR_SIZE:
            raise ValueError(
                f"line 1 is not a number of words and a vector size of up to {MAX_VECTOR_SIZE:,}"
            )
        for read_count in range(count):
            if len(block) - start < MAX_WORD_BYTES + 4 * size:
                block, start = block[start:] + file.read(BLOCK_BYTES), 0
            space = block.find(b" ", start, start + MAX_WORD_BYTES)
            end = space + 1 + 4 * size
            if space < 0 or end > len(block):
                raise ValueError(f"it ends after {read_count:,} of {count:,} words")
            if word := words.get(block[start:space].lstrip(b"\n")):
                vector = np.frombuffer(block[space + 1 : end], "<f4")
                if not np.isfinite(vector).all():
                    raise ValueError(f"{word!r} does not have {size} finite numbers")
                vectors.setdefault(word, vector)
            start = end
    return vectors


def _read_text(path: Path, requested_words: set[str]) -> dict[str, np.ndarray]:
    """Some of GloVe's tokens contain spaces."""
    import smart_open

    vectors: dict[str, np.ndarray] = {}
    first_tokens = {token for word in requested_words for token in word.split()[:1]}
    read_count = 0
    with smart_open.open(str(path), encoding="utf-8-sig") as file:
        lines = ((line_number, line) for line_number, line in enumerate(file, 1) if line.strip())
        first_line = next(lines, (1, ""))
        header = HEADER.fullmatch(first_line[1])
        count, size = map(int, header.groups()) if header else (0, len(first_line[1].split()) - 1)
        if size < 2:
            raise ValueError(f"line {first_line[0]} is not a word and its numbers, separated by spaces")
        for line_number, line in islice(lines, count) if header else chain([first_line], lines):
            read_count += 1
            if line.split(None, 1)[0] in first_tokens:
                word, *values = line.strip().rsplit(None, size)
                vector = np.array(values, np.float32)
                if len(vector) < size or re.search(r"\s-?\d+\.\d", word) or not np.isfinite(vector).all():
                    raise ValueError(f"line {line_number} does not hold {size} finite numbers")
                vectors.setdefault(word, vector)
    if read_count < count:
        raise ValueError(f"it ends after {read_count:,} of {count:,} words")
    return vectors
