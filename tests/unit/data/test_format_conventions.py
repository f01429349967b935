"""Tests that readers infer a file's conventions from its content, or require a setting if it is ambiguous."""

import json
import shutil
from pathlib import Path

import layouts
import pytest
from layouts import BLUE, RED, SIZE, convert_to_one_based, write_json
from PIL import ExifTags, Image
from support import read_lines

from vrdzoo import InputError
from vrdzoo.data.registry import open_reader
from vrdzoo.data.validation import find_image_errors

COCO_TEST_FILE = "test/_annotations.coco.json"
STORED_TRANSPOSITIONS = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90}  # by EXIF orientation


def open_dataset(name, root, pixels=False, **settings):
    return open_reader({"name": name, "root": root} | settings, pixels, None)


def list_triplets(scene):
    return [scene.triplet(relation) for relation in scene.relations]


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    write_json(path, content)


def add_exif_orientation(root, orientation, transpose_pixels=True):
    """Give every image an EXIF orientation. With `transpose_pixels`, the boxes fit the upright image."""
    for path in root.rglob("*.jpg"):
        image = Image.open(path)
        image = image.transpose(STORED_TRANSPOSITIONS[orientation]) if transpose_pixels else image.copy()
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        image.save(path, exif=exif)


def has_red_subject(data):
    example = data.examples("test")[0]
    subject = example.scene.objects[example.scene.relations[0].subject]
    red, green, _ = example.photo.open().crop(subject.box).resize((1, 1)).getpixel((0, 0))
    return red > 200 and green < 50


@pytest.mark.parametrize("is_upright", [True, False])
@pytest.mark.parametrize("name", ["coco", "reltr", "psg", "gqa", "hico"])
def test_upright_is_inferred_from_declared_sizes_for_90_degree_rotation(tmp_path, name, is_upright):
    layouts.FORMATS[name](tmp_path)
    add_exif_orientation(tmp_path, 6, transpose_pixels=is_upright)
    data = open_dataset(name, tmp_path, pixels=True)
    assert list(find_image_errors(data, ["train", "test"])) == []
    assert has_red_subject(data)
    misconfigured = open_dataset(name, tmp_path, pixels=True, upright=not is_upright)
    assert f"data.upright={str(is_upright).lower()}" in next(find_image_errors(misconfigured, ["test"]))


@pytest.mark.parametrize(("name", "orientation"), [("coco", 3), ("gqa", 3), ("open_images", 6)])
def test_ambiguous_exif_rotation_requires_upright_setting(vrdzoo, name, orientation):
    root = Path("data")
    layouts.FORMATS[name](root)
    add_exif_orientation(root, orientation)
    for command in (["train"], ["inspect"], ["convert", "output=scenes"]):
        with pytest.raises(SystemExit):
            vrdzoo(*command, f"data={name}", "data.root=data")
        message = "".join(vrdzoo.capture.readouterr())
        assert all(text in message for text in ("16 of 16", "data.upright=true", "data.upright=false"))
    assert has_red_subject(open_dataset(name, root, pixels=True, upright=True))
    published = open_dataset(name, root, pixels=True, published=True)
    assert list(find_image_errors(published, ["test"])) == []
    assert not published.examples("test")[0].photo.upright


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"rotation": 90, "occluded": False}, (95, 0, 105, 40)),
        ({"rotation": "-30"}, (80.1795, 5.6699, 119.8205, 34.3301)),
        ({"rotation": 0}, (80, 15, 120, 25)),
        (["wooden"], (80, 15, 120, 25)),
    ],
)
def test_rotated_coco_box_becomes_its_enclosing_box(tmp_path, attributes, expected):
    layouts.coco(tmp_path)
    fields = {"bbox": [80, 15, 40, 10], "attributes": attributes}
    edit_json(tmp_path / COCO_TEST_FILE, lambda file: file["annotations"][0].update(fields))
    assert open_dataset("coco", tmp_path).official["test"][0].objects[0].box == pytest.approx(expected)


@pytest.mark.parametrize("background", ["__background__", "Background", "no_relation", "N/A", "<none>"])
def test_background_predicate_is_omitted_without_shifting_ids(tmp_path, background):
    layouts.coco(tmp_path / "coco")
    layouts.reltr(tmp_path / "reltr")

    def use_plain_names(file):
        file["rel_categories"] = [background, "on", "ride", "under"]
        for index, row in enumerate(file["rel_annotations"]):
            row["predicate_id"] = index % 3

    edit_json(tmp_path / "coco" / COCO_TEST_FILE, use_plain_names)
    edit_json(tmp_path / "reltr/rel.json", lambda file: file["rel_categories"].__setitem__(0, background))
    scenes = open_dataset("coco", tmp_path / "coco").official["test"]
    predicates_per_scene = [[row.predicate for row in scenes[index].relations] for index in range(3)]
    assert predicates_per_scene == [[], ["on"], ["ride"]]
    for name in ("coco", "reltr"):
        assert set(open_dataset(name, tmp_path / name).vocabulary.predicates) == {"on", "ride", "under"}


def test_custom_classes_in_ppdm_layout_require_names(vrdzoo):
    boxes = [
        {"bbox": convert_to_one_based(RED), "category_id": 1},
        {"bbox": convert_to_one_based(BLUE), "category_id": 3},
    ]
    pair = {"subject_id": 0, "object_id": 1, "category_id": 2}
    write_json(
        Path("data/trainval_hico.json"),
        [{"file_name": "a.jpg", "annotations": boxes, "hoi_annotation": [pair]}],
    )
    arguments = ("convert", "data=hico", "data.root=data", "pixels=false", "output=out")
    assert "data.labels=[" in vrdzoo.get_error(*arguments)
    vrdzoo(*arguments, "data.labels=[person,drill,ladder]", "data.predicates=[hold,climb]")
    (scene,) = read_lines("out/train.jsonl")
    assert [item["label"] for item in scene["objects"]] == ["person", "ladder"]
    assert scene["relations"][0]["predicate"] == "climb"


def test_repeated_image_entries_are_merged(tmp_path):
    layouts.hico(tmp_path / "hico")
    layouts.coco(tmp_path / "coco")

    def add_repeated_entry(file):
        pairs = {
            "boxes_h": [convert_to_one_based(RED)],
            "boxes_o": [[1, 1, 9, 9]],
            "object": [0],
            "verb": [3],
        }
        for key, value in (("filenames", "8.jpg"), ("size", SIZE), ("annotation", pairs)):
            file[key].append(value)

    path = tmp_path / "hico/instances_test2015.json"
    edit_json(path, add_repeated_entry)
    scenes = open_dataset("hico", tmp_path / "hico").official["test"]
    assert (len(scenes), len(scenes[0].objects)) == (8, 3)
    assert list_triplets(scenes[0]) == [("person", "on", "bike"), ("person", "sit on", "bike")]
    edit_json(path, lambda file: file["size"].__setitem__(-1, [99, 99]))
    with pytest.raises(InputError, match=r"'8\.jpg' is also on"):
        open_dataset("hico", tmp_path / "hico").read()

    expected = list(open_dataset("coco", tmp_path / "coco").official["test"])
    edit_json(tmp_path / "coco" / COCO_TEST_FILE, lambda file: file["images"].append(file["images"][0]))
    assert list(open_dataset("coco", tmp_path / "coco").official["test"]) == expected


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("coco", COCO_TEST_FILE),
        ("psg", "psg/psg.json"),
        ("gqa", "test_sceneGraphs.json"),
        ("hico", "instances_test2015.json"),
        ("label_studio", "test.json"),
    ],
)
def test_other_json_files_are_skipped_by_their_content(tmp_path, name, file):
    layouts.FORMATS[name](tmp_path / "source")
    root = tmp_path / "data"
    root.mkdir()
    shutil.copy(tmp_path / "source" / file, root / "export.json")
    expected = open_dataset(name, root).compute_fingerprint()
    write_json(root / "summary.json", {"relationships": [], "count": 3})
    write_json(root / "test_results.json", [{"image_id": 1, "score": 0.5}])
    assert open_dataset(name, root).compute_fingerprint() == expected


def test_damaged_split_file_is_not_skipped(tmp_path):
    layouts.reltr(tmp_path)
    (tmp_path / "test.json").rename(tmp_path / "my_test.json")
    (tmp_path / "my_test.json").write_text('{"images": [')
    with pytest.raises(InputError, match=r"my_test\.json"):
        open_dataset("reltr", tmp_path).read()


@pytest.mark.parametrize("root", ["", "test", "test/labels/relationships.csv"])
def test_open_images_reads_fiftyone_layout(tmp_path, root):
    source = tmp_path / "source"
    layouts.open_images(source)
    for split in ("train", "test"):
        shutil.copytree(source / split, tmp_path / "data" / split / "data")
        for source_name, name in (
            (f"oidv6-{split}-annotations-vrd.csv", "labels/relationships.csv"),
            ("class-descriptions-boxable.csv", "metadata/classes.csv"),
        ):
            target = tmp_path / "data" / split / name
            target.parent.mkdir()
            shutil.copy(source / source_name, target)
    data = open_dataset("open_images", tmp_path / "data" / root, pixels=True)
    expected_sizes = {"test": 8} if root else {"train": 8, "test": 8}
    assert {split: len(scenes) for split, scenes in data.official.items()} == expected_sizes
    assert list_triplets(data.official["test"][0]) == [("person", "on", "bike")]
    assert has_red_subject(data)


@pytest.mark.parametrize(("delimiter", "decimal_mark"), [(";", "."), (";", ","), ("\t", "."), ("\t", ",")])
@pytest.mark.parametrize("converted_files", ["*vrd.csv", "*.csv"])
def test_open_images_csv_delimiter_is_detected(tmp_path, delimiter, decimal_mark, converted_files):
    layouts.open_images(tmp_path)
    # The name of this list of triplets also matches the pattern of the relation files.
    (tmp_path / "challenge-2019-triplets-vrd.csv").write_text("LabelName1,LabelName2\n/m/p,/m/b\n")
    expected = open_dataset("open_images", tmp_path).compute_fingerprint()
    for path in tmp_path.glob(converted_files):
        text = path.read_text().replace(",", delimiter).replace(".", decimal_mark)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert open_dataset("open_images", tmp_path).compute_fingerprint() == expected
