"""Tests of the VG150 reader on one small dataset, in the variants that different converters write."""

import json
import pickle

import h5py
import numpy as np
import pytest
from PIL import Image

from vrdzoo import InputError, VG150DataModule

BOXES = np.array([[200, 100, 200, 100], [600, 400, 400, 200]] * 4)
ARRAYS = {
    "split": [0, 0, 0, 2],
    "img_to_first_box": [0, 2, 4, 6],
    "img_to_last_box": [1, 3, 5, 7],
    "img_to_first_rel": [-1, 0, 1, 2],
    "img_to_last_rel": [-1, 0, 1, 2],
    "boxes_1024": BOXES,
    "labels": [[1], [2]] * 4,
    "relationships": [[2, 3], [5, 4], [6, 7]],
    "predicates": [[1], [2], [1]],
}
NAMES = {"idx_to_label": {1: "cup", 2: "desk"}, "idx_to_predicate": {1: "on", 2: "under"}}
NAME_LISTS = {"idx_to_label": ["cup", "desk"], "idx_to_predicate": ["on", "under"]}
ZERO_BASED_ARRAYS = {"labels": [0, 1] * 4, "predicates": [0, 1, 0]}
WITH_PREDICATE_ZERO = {
    "img_to_first_rel": [0, 1, 3, 4],
    "img_to_last_rel": [0, 2, 3, 4],
    "relationships": [[0, 1], [3, 2], [2, 3], [5, 4], [6, 7]],
    "predicates": [0, 0, 1, 2, 1],
}


def write_and_open_dataset(root, arrays=None, names=NAMES, image_entries=None, pixels=False, **settings):
    """Write the dataset with `arrays` overriding `ARRAYS`. A value of None removes an array."""
    arrays = ARRAYS | (arrays or {})
    with h5py.File(root / "VG-SGG.h5", "w") as file:
        file.update({key: value for key, value in arrays.items() if value is not None})
    (root / "VG-SGG-dicts.json").write_text(json.dumps(names))
    image_entries = image_entries or [{"image_id": image_id} for image_id in range(1591, 1595)]
    sized_entries = [{"width": 512, "height": 384} | entry for entry in image_entries]
    (root / "image_data.json").write_text(json.dumps(sized_entries))
    return VG150DataModule(root, pixels=pixels, val_images=1, **settings)


def get_ids_by_split(data):
    return {name: [scene.id for scene in scenes] for name, scenes in data.splits.items()}


EQUIVALENT_VARIANTS = {
    "official": ({}, NAMES),
    "flat": ({key: np.ravel(value) for key, value in ARRAYS.items()}, NAMES),
    "columns": ({key: np.reshape(value, (len(value), -1)) for key, value in ARRAYS.items()}, NAMES),
    "floats": ({key: np.array(value, float) for key, value in ARRAYS.items()}, NAMES),
    "unsigned": ({key: np.array(value).astype(np.uint32) for key, value in ARRAYS.items()}, NAMES),
    "boxes_512": ({"boxes_1024": None, "boxes_512": BOXES // 2}, NAMES),
    "empty span": ({"img_to_first_rel": [0, 0, 1, 2]}, NAMES),
    "negative last": ({"img_to_first_rel": [0, 0, 1, 2], "img_to_last_rel": [-99, 0, 1, 2]}, NAMES),
    "relations per image": ({"relationships": [[0, 1], [1, 0], [0, 1]]}, NAMES),
    "predicate 0": (WITH_PREDICATE_ZERO, NAMES),
    "background": (WITH_PREDICATE_ZERO, {key: {0: "__background__"} | names for key, names in NAMES.items()}),
    "background last": ({}, {key: names | {3: "__background__"} for key, names in NAMES.items()}),
    "inverse": ({}, {"label_to_idx": {"desk": 2, "cup": 1}, "predicate_to_idx": {"under": 2, "On": 1}}),
    "from 0": (ZERO_BASED_ARRAYS, {key: dict(enumerate(names)) for key, names in NAME_LISTS.items()}),
    "lists from 0": (ZERO_BASED_ARRAYS, NAME_LISTS),
    "lists from 1": ({}, NAME_LISTS),
    "lists with background": ({}, {key: ["Background", *names] for key, names in NAME_LISTS.items()}),
    "two spellings": ({}, NAMES | {"idx_to_predicate": {1: "on", 2: "under", 3: "ON"}}),
}


@pytest.mark.parametrize("variant", EQUIVALENT_VARIANTS)
def test_variants_give_the_same_scenes(tmp_path, variant):
    data = write_and_open_dataset(tmp_path, *EQUIVALENT_VARIANTS[variant])
    assert (data.vocabulary.objects, data.vocabulary.predicates) == (("cup", "desk"), ("on", "under"))
    assert get_ids_by_split(data) == {"train": ["1591", "1593"], "val": ["1592"], "test": ["1594"]}
    scenes = [scene for split in data.splits.values() for scene in split]
    on = ("cup", "on", "desk")
    under = ("desk", "under", "cup")
    assert [list(map(scene.triplet, scene.relations)) for scene in scenes] == [[], [under], [on], [on]]
    for scene in scenes:
        assert [item.box for item in scene.objects] == [(50, 25, 150, 75), (200, 150, 400, 250)]


def test_split_rel_replaces_split(tmp_path):
    data = write_and_open_dataset(tmp_path, {"split_rel": [-1, 2, 1, 0]})
    assert get_ids_by_split(data) == {"train": ["1594"], "val": ["1593"], "test": ["1592"]}


def test_background_is_a_valid_label_at_nonzero_index(tmp_path):
    data = write_and_open_dataset(tmp_path, names=NAMES | {"idx_to_label": {1: "cup", 2: "background"}})
    assert data.vocabulary.objects == ("background", "cup")


@pytest.mark.parametrize(
    ("entry", "name", "file"),
    [
        ({"image_id": "007"}, "007", "007.jpg"),
        ({"image_id": "a.mp4/01"}, "a.mp4/01", "a.mp4/01.png"),
        ({"image_id": "a.PNG"}, "a.PNG", "a.PNG"),
        ({"image_id": 7, "url": "https://example.org/other.jpg"}, "7", "7.jpeg"),
        ({"image_id": 0, "file_name": "train/a.jpg"}, "0", "train/a.jpg"),
        ({"image_id": None, "filename": "a.png"}, "a.png", "a.png"),
        ({"url": "https://example.org/a.jpg"}, "a.jpg", "a.jpg"),
    ],
)
def test_image_files_are_located(tmp_path, entry, name, file):
    image_path = tmp_path / "images" / file
    image_path.parent.mkdir(parents=True)
    Image.new("RGB", (512, 384)).save(image_path)
    data = write_and_open_dataset(
        tmp_path, image_entries=[{"id": 1}, {"id": 2}, {"id": 3}, entry], pixels=True
    )
    data.validate_splits("test", for_training=False)
    (scene,) = data.splits["test"]
    locate_image = pickle.loads(pickle.dumps(data.build_image_locator()))
    assert scene.id == name
    assert locate_image(scene.image) == image_path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arrays": {"split": [0, 0, 3, 2]}}, "row 2 has split 3"),
        ({"arrays": {"split": [b"train"] * 4}}, "split holds"),
        ({"arrays": {"labels": [1.5] * 8}}, "labels holds"),
        ({"arrays": {"labels": None}}, "labels"),
        ({"arrays": {"img_to_first_box": [0, 2]}}, "img_to_first_box has the shape"),
        ({"arrays": {"img_to_last_box": [2, 4, 6, 8]}}, "row 3: index out of range"),
        ({"arrays": {"relationships": np.transpose(ARRAYS["relationships"])}}, "relationships has the shape"),
        ({"arrays": {"relationships": [[2, 3], [0, 1], [6, 7]]}}, "image 1593: relation 0"),
        ({"arrays": {"boxes_1024": [[0, 0, 300, 300]] * 8}}, "centre x"),
        ({"arrays": {"boxes_1024": BOXES * 2}}, "centre x"),
        ({"arrays": {"boxes_1024": BOXES / 1024}}, "centre x"),
        ({"arrays": {"predicates": [0, 1, 0]}}, "predicates may count from 0"),
        ({"arrays": {"labels": [0, 2] * 4}}, "row 0.*background"),
        ({"arrays": {"predicates": [1, 1, 1]}, "names": NAME_LISTS}, "from 0 or 1"),
        ({"names": {}}, "neither idx_to_label nor label_to_idx"),
        ({"image_entries": [{"id": 1}, {"id": 2}, {"id": "2"}, {"id": 3}]}, "entry 1.*repeated"),
        ({"image_entries": [{}] * 4}, "entry 0.*empty"),
        ({"image_entries": [{"id": 1}]}, "lists 1 usable"),
    ],
)
def test_ambiguous_or_invalid_file_raises(tmp_path, change, message):
    with pytest.raises(InputError, match=rf"\.(h5|json).*{message}"):
        write_and_open_dataset(tmp_path, **change).read()


@pytest.mark.parametrize(
    ("box", "corners"),
    [
        ([412, 284, 200, 200], (312, 184, 512, 384)),  # pixels: it ends at the corner of the 512 x 384 image
        ([800, 600, 200, 200], (350, 250, 450, 350)),
    ],
)
def test_unscaled_boxes_are_read_as_pixels(tmp_path, box, corners):
    assert (
        write_and_open_dataset(tmp_path, {"boxes_1024": [box] * 8}).splits["test"][0].objects[0].box
        == corners
    )


def test_ambiguous_box_unit_requires_pixel_boxes_setting(tmp_path):
    arrays = {"boxes_1024": [[200, 200, 100, 100]] * 8}
    with pytest.raises(InputError, match=r"data\.pixel_boxes=true"):
        write_and_open_dataset(tmp_path, arrays).read()
    for pixel_boxes, corners in ((True, (150, 150, 250, 250)), (False, (75, 75, 125, 125))):
        assert (
            write_and_open_dataset(tmp_path, arrays, pixel_boxes=pixel_boxes).splits["test"][0].objects[0].box
            == corners
        )


@pytest.mark.parametrize("array_name", ["boxes_1024", "boxes_512"])
def test_pixel_boxes_of_large_images_are_not_scaled(tmp_path, array_name):
    """Only one box in eight exceeds 1024, but each image has a box below the scaled image's bottom edge."""
    boxes = [[300, 700, 200, 200], [100, 100, 100, 100]] * 3 + [[300, 700, 200, 200], [1500, 100, 100, 100]]
    entries = [{"image_id": index, "width": 1920, "height": 1080} for index in range(4)]
    data = write_and_open_dataset(tmp_path, {"boxes_1024": None} | {array_name: boxes}, image_entries=entries)
    assert data.splits["test"][0].objects[0].box == (200, 600, 400, 800)
