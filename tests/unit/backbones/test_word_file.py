import codecs
import gzip

import numpy as np
import pytest

from vrdzoo import InputError
from vrdzoo.backbones.word_file import read_vectors

GLOVE = "water 2 0\ntower 0 5\nParis 3 4\ntrash_can 0 -1\nt-shirt -4 3\n"
WORD2VEC = "5 2\n" + GLOVE
BETWEEN = [0.5**0.5, 0.5**0.5]
EXPECTED = {
    "water": [1, 0],
    "paris": [0.6, 0.8],
    "trash can": [0, -1],
    "trash-can": [0, -1],
    "t shirt": [-0.8, 0.6],
    "t_shirt": [-0.8, 0.6],
    "old tower": [0, 1],
    **{f"water{joint}tower": BETWEEN for joint in " _-/"},
}
BINARY = b"5 2\n" + b"".join(
    word.encode() + b" " + np.array(values, "<f4").tobytes()
    for word, *values in map(str.split, GLOVE.splitlines())
)
FILES = {
    "word2vec.txt": WORD2VEC.encode(),
    "word2vec.bin": BINARY,
    "word2vec.bin.gz": gzip.compress(BINARY, mtime=0),
    "marked.bin": BINARY.replace(b"\n", b"\r\n", 1).replace(b"5", codecs.BOM_UTF8 + b"5", 1),
    "fasttext.vec": ("6 2\n\xa0 1 1\n" + GLOVE).replace("\n", " \n").encode(),
    "glove.txt": GLOVE.encode(),
    "glove.txt.gz": gzip.compress(GLOVE.encode(), mtime=0),
    "windows.txt": GLOVE.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank-lines.txt": ("\n" + WORD2VEC.replace("\n", "\n\n")).encode(),
    "tabs.txt": GLOVE.replace(" ", "\t").encode(),
    "spaced-tokens.txt": ("the 1 1\n. . . 1 2\nwater x@y.org 7 7\n" + GLOVE.replace("_", " ")).encode(),
    "repeated.txt": (GLOVE + "water 9 9\nWater 9 9\n").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_the_same_vectors(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    vectors = read_vectors(list(EXPECTED), tmp_path / name)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, list(EXPECTED.values()), atol=1e-6)


def test_labels_are_taken_apart_only_as_a_last_resort(tmp_path):
    (path := tmp_path / "vectors.txt").write_text(GLOVE + "water-tower -1 0\n")
    vectors = read_vectors(["water tower", "water-tower", "water_tower", "paris/x tower"], path)
    np.testing.assert_allclose(vectors, [BETWEEN, [-1, 0], [-1, 0], [0, 1]], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1"),
        ("tower,1,2\n", "line 1"),
        ("a 1 2\ntower 1\n", "line 2"),
        ("a 1 2\ntower 0.1 0.2 0.3\n", "line 2"),
        ("a 1 2\ntower nan 1\n", "line 2"),
        ("9 2\n" + GLOVE, "5 of 9 words"),
        ("a 1 2\n", "no vector for 'tower'"),
    ],
)
def test_faulty_files_are_rejected(tmp_path, text, message):
    (path := tmp_path / "vectors.txt").write_text(text)
    with pytest.raises(InputError, match=rf"vectors\.txt.*{message}"):
        read_vectors(["tower"], path)


@pytest.mark.parametrize("ending", [b"", b"\n"])  # gensim's writer, and word2vec's own
def test_a_binary_file_of_many_blocks_gives_each_words_first_vector(tmp_path, ending):
    rng = np.random.default_rng(0)
    words = [f"{'é' * length}{number}" for number, length in enumerate(rng.integers(40, size=3000))]
    vectors = rng.normal(size=(3001, 300)).astype("<f4")  # their bytes include spaces and line ends
    entries = (
        f"{x} ".encode() + row.tobytes() + ending for x, row in zip([*words, words[0]], vectors, strict=True)
    )
    (path := tmp_path / "vectors.bin").write_bytes(b"3001 300\n" + b"".join(entries))
    expected = vectors[:-1] / np.linalg.norm(vectors[:-1], axis=1, keepdims=True)
    np.testing.assert_allclose(read_vectors(words, path), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1"),
        (b"\xba\x16O/\x0c\x00\x00\x00" * 9, "line 1"),  # fastText's model
        (b"1 999999999999\ntower ", "line 1"),
        (BINARY[:-1], "after 4 of 5 words"),
        (b"9" + BINARY, "after 5 of 95 words"),
        (b"1 2\n" + b"x" * 20_000 + b" 12345678", "after 0 of 1 words"),
        (b"1 2\ntower " + np.array([np.nan, 1], "<f4").tobytes(), "'tower' does not have 2 finite"),
    ],
    ids=range(7),
)
def test_faulty_binary_files_are_rejected(tmp_path, content, message):
    (path := tmp_path / "vectors.bin").write_bytes(content)
    with pytest.raises(InputError, match=rf"vectors\.bin.*{message}"):
        read_vectors(["tower"], path)
