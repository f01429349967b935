"""`vrdzoo convert` is lossless, and never overwrites different files."""

import json
import random
from typing import NamedTuple

import layouts
import msgspec
import pytest
from layouts import write_json
from PIL import Image
from support import build_scene, write_lines

from vrdzoo import InputError, Vocabulary
from vrdzoo.data.registry import open_reader
from vrdzoo.data.validation import find_training_errors
from vrdzoo.structures.scene import TrainingRecord
from vrdzoo.workflows import convert as convert_module
from vrdzoo.workflows.convert import convert
from vrdzoo.workflows.evaluate import evaluate
from vrdzoo.workflows.train import train

DATASET_WRITERS = layouts.WRITERS | layouts.FORMATS
NAMES = ["on", "naïve", "桌子", 'a "b"', "left of", "0"]  # for both labels and predicates


class DatasetSnapshot(NamedTuple):
    """Everything about a dataset that affects training and evaluation."""

    examples: dict[str, list[tuple]]  # (scene, image path, upright) by split
    vocabulary: Vocabulary
    training_record: TrainingRecord
    properties: tuple
    error_count: int


def take_snapshot(data, pixels=False):
    reader = open_reader(data, pixels, None)
    examples = {split: [] for split in reader.splits}
    for split in reader.splits:
        for example in reader.examples(split):
            # Conversion changes the relative image path, so compare the resolved path instead.
            scene = msgspec.structs.replace(example.scene, id=example.scene.name, image=None)
            examples[split].append((scene, example.photo.source.resolve(), example.photo.upright))
    properties = (
        reader.default_protocol,
        reader.is_published(),
        reader.caveat,
        reader.categories,
        reader.exact_sizes,
    )
    training_record = reader.build_training_record()
    errors = list(find_training_errors(reader))
    return DatasetSnapshot(examples, reader.vocabulary, training_record, properties, len(errors))


def convert_dataset(data, output_directory):
    """Convert a dataset, and return the `data` settings that read the result."""
    return {"name": "jsonl", "root": convert(data, output_directory, pixels=False)}


@pytest.mark.parametrize("name", DATASET_WRITERS)
def test_converted_dataset_equals_the_original(tmp_path, name):
    DATASET_WRITERS[name](tmp_path / "data")
    data = {"name": name, "root": tmp_path / "data"}
    if name == "spatialsense":
        data["train_on_valid"] = True
    converted_data = convert_dataset(data, tmp_path / "out")
    assert take_snapshot(converted_data, pixels=True) == take_snapshot(data, pixels=True)


def test_metrics_are_unchanged_after_conversion(tmp_path):
    layouts.coco(tmp_path / "data")
    data = {"name": "coco", "root": tmp_path / "data"}
    expected = train({"name": "frequency"}, data, tmp_path / "run", pixels=False)
    converted_data = convert_dataset(data, tmp_path / "out")
    assert evaluate(tmp_path / "run/best.ckpt", converted_data, tmp_path / "after") == expected


def assign_random_ids(rng):
    return dict(zip(rng.sample(NAMES, 6), rng.sample(range(30), 6), strict=True))


def generate_coco_file(rng, label_ids, predicate_ids):
    """Return the content of a random COCO file with relations, and the sorted triplets of each image id."""
    content = {"images": [], "annotations": [], "rel_annotations": []}
    triplets_by_image = {}
    for image_id in rng.sample(range(1000), rng.randint(1, 9)):
        content["images"].append({"id": image_id, "file_name": f"{image_id}.jpg", "width": 50, "height": 40})
        objects = {
            object_id: (rng.choice(NAMES), [rng.randrange(9, 240) / 4 for _ in range(4)])
            for object_id in rng.sample(range(9), rng.randrange(5))
        }
        for object_id, (label, box) in objects.items():
            content["annotations"].append(
                {"id": object_id, "image_id": image_id, "category_id": label_ids[label], "bbox": box}
            )
        triplets = []
        for _ in range(2 * len(objects)):
            subject_id = rng.choice(list(objects))
            predicate = rng.choice(NAMES)
            object_id = rng.choice(list(objects))
            content["rel_annotations"].append(
                {
                    "image_id": image_id,
                    "subject_id": subject_id,
                    "predicate_id": predicate_ids[predicate],
                    "object_id": object_id,
                }
            )
            triplets.append((objects[subject_id], predicate, objects[object_id]))
        triplets_by_image[str(image_id)] = sorted(triplets)
    for key, ids_by_name in (("categories", label_ids), ("rel_categories", predicate_ids)):
        content[key] = [{"id": class_id, "name": name} for name, class_id in ids_by_name.items()]
    for entries in content.values():
        rng.shuffle(entries)
    return content, triplets_by_image


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_round_trip_through_coco_reader_and_convert(tmp_path, seed):
    rng = random.Random(seed)
    label_ids = assign_random_ids(rng)
    predicate_ids = assign_random_ids(rng)
    content, expected_triplets = generate_coco_file(rng, label_ids, predicate_ids)
    write_json(tmp_path / "data/graphs.json", content)

    data = {"name": "coco", "root": tmp_path / "data", "published": True}  # Some boxes are out of bounds.
    snapshot = take_snapshot(convert_dataset(data, tmp_path / "out"))
    assert snapshot == take_snapshot(data)
    assert snapshot.vocabulary.predicates == tuple(sorted(predicate_ids, key=predicate_ids.get))
    for examples in snapshot.examples.values():
        for scene, _, _ in examples:
            objects = [(obj.label, layouts.convert_to_xywh(obj.box)) for obj in scene.objects]
            triplets = [
                (objects[relation.subject], relation.predicate, objects[relation.object])
                for relation in scene.relations
            ]
            assert sorted(triplets) == expected_triplets.pop(scene.id)
    assert not expected_triplets


def test_conversion_preserves_upright_false(tmp_path):
    layouts.vrd(tmp_path / "data")
    exif = Image.Exif()
    exif[0x112] = 8  # orientation: 90 degrees counterclockwise
    Image.new("RGB", layouts.SIZE).save(tmp_path / "data/sg_dataset/sg_test_images/test0.jpg", exif=exif)
    converted_data = convert_dataset({"name": "vrd", "root": tmp_path / "data"}, tmp_path / "out")
    reader = open_reader(converted_data, True, None)
    assert list(find_training_errors(reader)) == []
    assert reader.examples("test")[0].photo.open().size == layouts.SIZE


def test_convert_is_atomic_and_does_not_overwrite_other_data(tmp_path, monkeypatch):
    def read_output_files():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    write_lines(tmp_path / "data/train.jsonl", [build_scene("a")])
    write_lines(tmp_path / "data/test.jsonl", [build_scene("b")])
    data = {"name": "jsonl", "root": tmp_path / "data"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(convert_module, "describe_dataset", lambda _: 1 / 0)
        convert_dataset(data, tmp_path / "out")
    assert read_output_files() == {}
    convert_dataset(data, tmp_path / "out")
    original_files = read_output_files()
    convert_dataset(data, tmp_path / "out")
    write_lines(tmp_path / "data/train.jsonl", [build_scene("c")])
    with pytest.raises(InputError, match=r"other data, in train\.jsonl"):
        convert_dataset(data, tmp_path / "out")
    assert read_output_files() == original_files
    assert set(original_files) == {"train.jsonl", "test.jsonl", "dataset.json"}
    write_lines(tmp_path / "mixed/valid.jsonl", [build_scene("d")])
    with pytest.raises(InputError, match=r"other data, in valid\.jsonl"):
        convert_dataset(data, tmp_path / "mixed")


@pytest.mark.parametrize(
    ("description", "expected_message"),
    [
        ({"protocl": "predcls"}, "unknown field"),
        ({"protocol": "map"}, "Unknown protocol"),
        ({"predicates": [""]}, "1 to 100"),
    ],
)
def test_invalid_dataset_json_error_names_the_file(tmp_path, description, expected_message):
    write_lines(tmp_path / "train.jsonl", [build_scene("a")])
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match=rf"dataset\.json: .*{expected_message}"):
        open_reader({"name": "jsonl", "root": tmp_path}, False, None).read()
