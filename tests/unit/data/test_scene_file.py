"""Reading, validating and writing scene files."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import build_scene, write_lines

from vrdzoo import InputError, JsonlDataModule
from vrdzoo.data import scene_file
from vrdzoo.data.scene_file import read_scenes, write_scenes
from vrdzoo.structures.scene import Object, Relation, Scene, clean_label

VALID_TEXT = "\n".join(json.dumps(build_scene(name)) for name in "ab") + "\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_TEXT,
        VALID_TEXT.replace("\n", "\r\n"),
        "\n" + VALID_TEXT.replace("\n", "\n  \n"),
        VALID_TEXT.rstrip(),
        VALID_TEXT.replace("person", " Person ", 1).replace('"on"', '"ON"'),
        VALID_TEXT.replace('"label"', '"colour": {"r": [1]}, "label"'),
        VALID_TEXT.replace('"subject": 0', '"subject": 0.0'),
    ],
)
def test_formatting_variants_parse_to_the_same_scenes(tmp_path, text):
    (tmp_path / "clean.jsonl").write_text(VALID_TEXT)
    (tmp_path / "saved.jsonl").write_bytes(text.encode())
    (tmp_path / "saved.jsonl.GZ").write_bytes(gzip.compress(text.encode()))
    expected = list(read_scenes(tmp_path / "clean.jsonl"))
    assert list(read_scenes(tmp_path / "saved.jsonl")) == expected
    assert list(read_scenes(tmp_path / "saved.jsonl.GZ")) == expected


def build_line(*box, **fields):
    """Return the line of a scene with one object that has `box`."""
    return json.dumps({"id": "b", "objects": [{"label": "x", "box": box}]} | fields)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (build_line(9, 0, 3, 5), "reversed box"),
        (build_line(0.1, 0.1, 0.5, 0.9, width=640, height=480), "Multiply the boxes"),
        (build_line(700, 0, 720, 9, width=640, height=480), "outside the 640 x 480 image"),
        (build_line(0, 0, 9), "length 4"),
        (build_line(0, 0, 9, 9, width=0), "size in pixels"),
        (build_line(0, 0, 9, float("nan")), "one complete scene"),
        (json.dumps(build_scene("b", [(0, "on", 3)])), "Count objects from 0"),
        (json.dumps(build_scene("b", [(-1, "on", 0)])), "Count objects from 0"),
        (json.dumps(build_scene("b", labels=["x", " "])), "needs a label"),
        (json.dumps(build_scene("b", labels=["x"] * 1001)), "over the limit"),
        (json.dumps(build_scene("a")), "also on line 1"),
        ('{"objects": []}', "no identity"),
        ('{"id": "b", "objects": [], "extra": ' + "[" * 100_000, "one complete scene"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_line_error_has_line_number_and_hint(tmp_path, line, expected_message):
    path = tmp_path / "s.jsonl"
    path.write_text(f"{json.dumps(build_scene('a'))}\n\n{line}\n")
    with pytest.raises(InputError, match=rf"s\.jsonl, line 3: .*{expected_message}"):
        list(read_scenes(path))


@pytest.mark.parametrize(
    ("name", "content"),
    [("s.jsonl", VALID_TEXT.encode("utf-16")), ("s.jsonl.gz", gzip.compress(VALID_TEXT.encode())[:-20])],
)
def test_undecodable_file_error_names_the_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*UTF-8"):
        list(read_scenes(tmp_path / name))


def test_line_over_max_length_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(scene_file, "MAX_LINE_LENGTH", 1000)
    path = tmp_path / "s.jsonl.gz"
    path.write_bytes(gzip.compress(b" " * 5000))
    with pytest.raises(InputError, match="line 1: over 1,000 characters"):
        list(read_scenes(path))


def test_missing_size_defaults_to_box_extent(tmp_path):
    path = write_lines(tmp_path / "s.jsonl", [build_scene("a", image="absent.jpg")])
    (scene,) = read_scenes(path)
    assert scene.size == (55, 32)


label_strategy = (
    st.text(min_size=1, max_size=12).map(clean_label).filter(lambda text: text and clean_label(text) == text)
)
box_strategy = st.tuples(st.floats(0, 9), st.floats(0, 9), st.floats(9, 99), st.floats(9, 99))
object_strategy = st.builds(Object, label_strategy, box_strategy, st.none() | st.floats(0, 1))
relation_strategy = st.builds(
    Relation, st.integers(0, 1), label_strategy, st.integers(0, 1), st.none() | st.floats(-9, 9)
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.text(max_size=8) | st.integers(0, 99),
    st.lists(object_strategy, min_size=2, max_size=4),
    st.lists(relation_strategy, max_size=4),
)
def test_write_and_read_round_trip(tmp_path_factory, name, objects, relations):
    path = tmp_path_factory.getbasetemp() / "round.jsonl"
    scenes = [Scene(id=name, objects=objects, relations=relations)]
    write_scenes(path, scenes)
    assert list(read_scenes(path)) == scenes


def test_val_split_is_held_out_and_test_only_predicates_are_not_in_vocabulary(tmp_path):
    write_lines(tmp_path / "train.jsonl", [build_scene(index, [(0, f"p{index}", 1)]) for index in range(20)])
    write_lines(tmp_path / "test.jsonl", [build_scene("t", [(0, "new", 1)], labels=("cat", "bike"))])
    data = JsonlDataModule(tmp_path, pixels=False)
    train_ids = {scene.id for scene in data.splits["train"]}
    val_ids = {scene.id for scene in data.splits["val"]}
    assert len(val_ids) == 2
    assert train_ids | val_ids == set(range(20))
    assert train_ids.isdisjoint(val_ids)
    assert len(data.seen_triplets) == 20  # validation included
    assert "new" not in data.vocabulary.predicates
    assert "cat" in data.vocabulary.objects
