"""Tests of the readers of other tools' annotation formats."""

import json
import shutil
from itertools import product

import layouts
import pytest
from layouts import (
    BLUE,
    FORMATS,
    RED,
    SIZE,
    build_rectangle_result,
    build_relation_result,
    build_task,
    write_json,
)
from support import read_record

from vrdzoo import InputError, files
from vrdzoo.data.readers import caveats
from vrdzoo.data.registry import open_reader
from vrdzoo.data.validation import find_training_errors
from vrdzoo.workflows.evaluate import evaluate
from vrdzoo.workflows.inspect import inspect
from vrdzoo.workflows.report import report
from vrdzoo.workflows.score import score
from vrdzoo.workflows.train import train

TEST_SPLIT_FILES = {
    "coco": "test/_annotations.coco.json",
    "reltr": "test.json",
    "psg": "psg/psg.json",
    "open_images": "oidv6-test-annotations-vrd.csv",
    "gqa": "test_sceneGraphs.json",
    "hico": "instances_test2015.json",
    "label_studio": "test.json",
}


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    for name, write in FORMATS.items():
        write(directory / name)
    return directory


@pytest.fixture
def copy_dataset(roots, tmp_path):
    return lambda name: shutil.copytree(roots / name, tmp_path / name)


def open_dataset(name, root, pixels=False, **settings):
    return open_reader({"name": name, "root": root} | settings, pixels, None)


def read_scenes(name, root, **settings):
    return [scene for split in open_dataset(name, root, **settings).official.values() for scene in split]


def list_relations(scene):
    return [
        (*scene.triplet(relation), scene.objects[relation.subject].box, scene.objects[relation.object].box)
        for relation in scene.relations
    ]


def replace_once(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("name", FORMATS)
def test_reader_returns_the_written_scenes(roots, name):
    data = open_dataset(name, roots / name, pixels=True)
    assert list(find_training_errors(data)) == []
    assert {split: len(scenes) for split, scenes in data.official.items()} == {"train": 8, "test": 8}
    for index, example in enumerate(data.examples("test")):
        assert list_relations(example.scene) == [("person", ("on", "ride")[index % 2], "bike", RED, BLUE)]
        assert (example.scene.size, len(example.scene.objects)) == (SIZE, 2)
        assert example.photo.source.stem.endswith(str(8 + index))
    expected_predicates = ("on", "ride")
    if name in ("coco", "reltr", "psg"):
        expected_predicates = ("on", "under", "ride")
    elif name == "hico":
        expected_predicates = ("on", "ride", "sit on")
    assert data.vocabulary.predicates == expected_predicates


@pytest.mark.parametrize(
    ("name", "sample_path", "counts"),  # images, images with relations, objects, relations
    [
        ("coco", "sgg-benchmark", (6, 6, 65, 39)),
        ("reltr", "reltr", (2, 2, 31, 9)),
        ("psg", "openpsg", (1, 1, 7, 6)),
        ("open_images", "open-images", (103, 50, 147, 96)),
        ("gqa", "gqa", (4, 4, 59, 178)),
        ("hico", "hico-det", (160, 160 - 16 - 1, 896, 516 - 42)),
        ("hico", "hico-det/test_hico.json", (100, 88, 526, 310 - 32)),
        ("label_studio", "label-studio", (2, 0, 4, 0)),
    ],
)
def test_real_samples_have_expected_counts(shared, name, sample_path, counts):
    scenes = read_scenes(name, shared / "data/formats" / sample_path)
    annotated_count = sum(bool(scene.relations) for scene in scenes)
    object_count = sum(len(scene.objects) for scene in scenes)
    relation_count = sum(len(scene.relations) for scene in scenes)
    assert (len(scenes), annotated_count, object_count, relation_count) == counts


def test_hicodet_and_ppdm_layouts_agree_on_real_sample(shared):
    directory = shared / "data/formats/hico-det"
    hicodet = open_dataset("hico", directory)
    ppdm = open_dataset("hico", directory / "test_hico.json")
    assert hicodet.vocabulary.predicates == ppdm.vocabulary.predicates
    expected = {scene.name: sorted(list_relations(scene)) for scene in hicodet.official["test"]}
    for scene in ppdm.official["test"]:
        assert sorted(list_relations(scene)) == expected[scene.name]


def test_ppdm_dangling_pairs_are_dropped_only_in_train_split(tmp_path):
    boxes = [
        {"bbox": layouts.convert_to_one_based(RED), "category_id": 1},
        {"bbox": layouts.convert_to_one_based(BLUE), "category_id": 90},
    ]
    pairs = [
        {"subject_id": 0, "object_id": object_id, "category_id": verb_id}
        for object_id, verb_id in ((1, 117), (1, 58), (2, 1))
    ]
    images = [{"file_name": "HICO_train2015_1.jpg", "annotations": boxes, "hoi_annotation": pairs}]
    write_json(tmp_path / "annotations/trainval_hico.json", images)
    layouts.write_image(tmp_path / "images/train2015/HICO_train2015_1.jpg")
    data = open_dataset("hico", tmp_path)
    (scene,) = data.official["train"]
    assert (list_relations(scene), scene.size) == ([("person", "zip", "toothbrush", RED, BLUE)], SIZE)
    assert list(data.left_out.values()) == [1, 1]
    write_json(tmp_path / "annotations/test_hico.json", images)
    with pytest.raises(InputError, match=r"test_hico.json, image HICO_.*joins objects 0 and 2"):
        read_scenes("hico", tmp_path)


@pytest.mark.parametrize("name", [*FORMATS, "spatialsense", "vg150", "vgr", "jsonl"])
def test_file_of_another_format_raises_with_expected_layout(roots, tmp_path, name):
    for other_name, is_file_root in product(FORMATS.keys() - {name}, (False, True)):
        root = roots / other_name
        if is_file_root:
            root /= TEST_SPLIT_FILES[other_name]
        data = open_dataset(name, root)
        with pytest.raises(InputError) as error:
            data.read()
        assert data.layout in str(error.value), other_name
    shutil.copy(roots / "label_studio/test.json", tmp_path / "annotations.json")
    if name != "label_studio":
        with pytest.raises(InputError, match=r"Expected|layout"):
            read_scenes(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("coco", '"subject_id": 6', '"subject_id": 4', "image 8 .*annotation id 4"),
        ("coco", '"predicate_id": 0', '"predicate_id": 3', "image 8 .*3 is not in rel_categories"),
        ("coco", '"id": 6', '"id": 5', "image 8 .*the same id"),
        ("coco", '"image_id": 8, "subj', '"image_id": 99, "subj', "rel_annotations has the image id.*99"),
        ("coco", "[8, 32, 32, 24]", "[800, 32, 32, 24]", "image 8: .*outside the 128 x 64"),
        ("reltr", '"category_id": 0', '"category_id": 1', "image 8 .*1 is not in categories"),
        ("psg", "[0, 1, 0]", "[0, -1, 0]", "image 0 .*joins objects 0 and -1"),
        ("psg", "[0, 1, 0]", "[0, 1, -1]", "image 0 .*-1 is not in predicate_classes"),
        ("gqa", '"object": "9"', '"object": "8"', "image 8: .*object '8'"),
        ("gqa", '"w": 32', '"w": -32', "image 8: .*reversed box"),
        ("hico", '"verb": [1, 0]', '"verb": [1]', "image 8.jpg .*differ in length"),
        ("open_images", "8,/m/p", "8,/m/q", "line 10: /m/q is not in .*class-descriptions"),
        ("open_images", "/m/b,0.625", "/m/b,80", "line 10: .*fractions"),
        ("open_images", "/m/b,0.625", "/m/b,0,625", "line 10: 13 cells, but the header has 12"),
        ("label_studio", '"to_id": "b"', '"to_id": "c"', "task 8 .*region c"),
        ("label_studio", '"x": 62.5', '"x": null', "task 8 .*box r lacks"),
    ],
)
def test_invalid_record_is_reported_and_other_records_are_read(copy_dataset, name, old, new, message):
    root = copy_dataset(name)
    replace_once(root / TEST_SPLIT_FILES[name], old, new)
    with pytest.raises(InputError, match=f"{TEST_SPLIT_FILES[name]}.*{message}"):
        read_scenes(name, root)
    data = open_dataset(name, root)
    errors = []
    data.on_error = errors.append
    assert sum(scenes.statistics.annotated_image_count for scenes in data.official.values()) == 15
    assert len(errors) == 1


def test_published_files_keep_out_of_bounds_boxes(copy_dataset):
    root = copy_dataset("coco")
    replace_once(root / TEST_SPLIT_FILES["coco"], "[8, 32, 32, 24]", "[800, 32, 32, 24]")
    assert len(read_scenes("coco", root, published=True)) == 16


@pytest.mark.parametrize("name", FORMATS)
def test_resaved_file_gives_same_scenes_and_utf16_raises(copy_dataset, name):
    root = copy_dataset(name)
    path = root / TEST_SPLIT_FILES[name]
    expected = read_scenes(name, root)
    text = path.read_text()
    if path.suffix == ".json":
        text = json.dumps(json.loads(text, parse_int=float), indent=1)
    resaved_text = text.replace("\n", "\r\n\r\n").replace("bike", " BIKE")
    path.write_text(resaved_text, encoding="utf-8-sig", newline="")
    path = path.rename(path.with_name(path.name.upper()))
    assert read_scenes(name, root) == expected
    path.write_text(text, encoding="utf-16")
    with pytest.raises(InputError, match=f"(?s){path.name}.*UTF-8"):
        read_scenes(name, root)


def test_json_over_nesting_or_size_limit_raises(tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text('{"1": {"weather": ' + "[" * 1_000_000)
    with pytest.raises(InputError, match=r"a\.json: it is nested too deeply"):
        read_scenes("gqa", tmp_path)
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 100_000)
    with pytest.raises(InputError, match="limit of 100,000 bytes"):
        read_scenes("gqa", tmp_path)


def test_seeded_split_is_stable_as_the_export_grows(tmp_path):
    def get_test_ids(count, **settings):
        write_json(tmp_path / "test-project.json", list(map(build_task, reversed(range(count)))))
        splits = open_dataset("label_studio", tmp_path, **settings).official
        assert sum(map(len, splits.values())) == count and splits["train"]
        return {int(scene.id) for scene in splits.get("test", ())}

    all_test_ids = get_test_ids(200)
    assert 25 < len(all_test_ids) < 55
    assert get_test_ids(100) == all_test_ids & set(range(100))
    assert get_test_ids(200, split_seed=1) != all_test_ids
    assert [len(get_test_ids(2, split_seed=seed)) for seed in range(8)] == [1] * 8
    assert get_test_ids(1) == get_test_ids(20, test_fraction=0) == set()


def test_multiple_exports_require_a_file_as_root(tmp_path):
    write_json(tmp_path / "monday.json", [build_task(1)])
    write_json(tmp_path / "friday.json", [build_task(1), build_task(2)])
    with pytest.raises(InputError, match=r"friday.json, monday.json. Select one with data.root=FILE"):
        read_scenes("label_studio", tmp_path)
    assert len(read_scenes("label_studio", tmp_path / "friday.json")) == 2


def test_label_studio_directions_rotations_and_omitted_results(tmp_path):
    unlabeled_rectangle = build_rectangle_result("b", BLUE, None) | {"type": "rectangle"}
    regions = [
        build_rectangle_result("r", RED, "person"),
        unlabeled_rectangle,
        unlabeled_rectangle | {"type": "labels", "value": {"labels": ["bike"]}},
        build_rectangle_result("t", (40, 10, 60, 20), "hat", rotation=90),
        build_rectangle_result("n", RED, None),
        build_rectangle_result("k", RED, "nose") | {"type": "keypointlabels"},
        {"type": "choices", "id": "c"},
    ]
    relations = [
        build_relation_result("r", "b", "under", direction="left"),
        build_relation_result("r", "b", "near", "by", direction="bi"),
        build_relation_result("t", "r"),
        build_relation_result("k", "r", "of"),
    ]
    write_json(tmp_path / "a.json", [build_task(1, *relations, *regions)])
    data = open_dataset("label_studio", tmp_path)
    (scene,) = data.official["train"]
    expected_objects = [("person", RED), ("bike", BLUE), ("hat", (30, 10, 40, 30))]
    assert [(item.label, item.box) for item in scene.objects] == expected_objects
    expected_relations = [(1, "under", 0), (0, "near", 1), (1, "near", 0), (0, "by", 1), (1, "by", 0)]
    assert [(row.subject, row.predicate, row.object) for row in scene.relations] == expected_relations
    assert list(data.left_out.values()) == [1] * 4
    (scene,) = read_scenes("label_studio", tmp_path, unlabelled="On")
    assert scene.triplet(scene.relations[-1]) == ("hat", "on", "person")


def test_label_studio_selects_ground_truth_or_newest_annotation(tmp_path):
    def read_labels(**metadata_by_label):
        annotations = [
            {"result": [build_rectangle_result("r", RED, label)]} | metadata
            for label, metadata in metadata_by_label.items()
        ]
        write_json(tmp_path / "a.json", [build_task(1) | {"annotations": annotations, "predictions": [5]}])
        return [item.label for item in read_scenes("label_studio", tmp_path)[0].objects]

    old = {"updated_at": "2024-01-01T00:00:00Z"}
    new = {"updated_at": "2025-01-01T00:00:00Z"}
    assert read_labels(a=new, b=old) == ["a"]
    assert read_labels(a=new, b=old | {"ground_truth": True}) == ["b"]
    assert read_labels(a=new | {"was_cancelled": True}, b=old) == ["b"]
    assert read_labels(a={"was_cancelled": True}) == []


def test_label_studio_finds_images_but_not_by_ambiguous_name(tmp_path):
    paths_by_url = {
        "/data/local-files/?d=srv/day%201/a.jpg": "day 1/a.jpg",
        "https://example.org/x/b.png?token=1": "images/b.png",
        "/data/upload/2/0123abcd-c.jpg": "0123abcd-c.jpg",
        "/data/upload/2/4567abcd-c.jpg": "images/4567abcd-c.jpg",  # not found: c.jpg is ambiguous
        "/data/upload/2/89abcdef-my_d_1.jpg": "my d (1).jpg",
    }
    for name in ("day 1/a.jpg", "images/b.png", "0123abcd-c.jpg", "c.jpg", "my d (1).jpg"):
        layouts.write_image(tmp_path / name)
    tasks = [build_task(index) | {"data": {"photo": url}} for index, url in enumerate(paths_by_url)]
    write_json(tmp_path / "a.json", tasks)
    scenes = read_scenes("label_studio", tmp_path, test_fraction=0)
    assert [scene.image for scene in scenes] == list(paths_by_url.values())


def test_caveat_is_inferred_from_predicates_in_coco_layout(copy_dataset):
    root = copy_dataset("reltr")
    replace_once(root / "rel.json", '"ride"', '"ride", "highfive", "handshake", "skateboard"')
    data = open_dataset("reltr", root)
    assert data.official and data.caveat == caveats.OPEN_IMAGES


@pytest.fixture(scope="module")
def checkpoint(roots):
    train({"name": "frequency"}, {"name": "hico", "root": roots / "hico"}, roots / "run", pixels=False)
    return roots / "run/best.ckpt"


def test_caveat_appears_in_output_run_record_and_reports(roots, checkpoint, tmp_path, capsys):
    data = {"name": "psg", "root": roots / "psg"}
    evaluate(checkpoint, data, tmp_path / "runs/a", save_predictions=True)
    score(tmp_path / "runs/a/predictions.jsonl", data, tmp_path / "runs/b")
    assert capsys.readouterr().out.count(caveats.PSG) == 2
    assert read_record(checkpoint.parent)["caveat"] == caveats.HICO
    report(tmp_path / "runs/b", tmp_path)
    for name in ("report.html", "report.md", "report.tex", "results.csv"):
        assert "official metric, which matches segmentation masks" in (tmp_path / name).read_text()


def test_dataset_with_only_val_split_is_inspected_and_evaluated(roots, checkpoint, tmp_path):
    shutil.copy(
        roots / "open_images" / TEST_SPLIT_FILES["open_images"],
        tmp_path / "challenge-2019-validation-vrd.csv",
    )
    shutil.copy(roots / "open_images/class-descriptions-boxable.csv", tmp_path)
    data = {"name": "open_images", "root": tmp_path}
    summary = inspect(data, tmp_path / "inspection", pixels=False)
    assert (summary["splits"]["val"]["relations"], *summary["left_out"].values()) == (8, 8)
    metric = evaluate(checkpoint, data, tmp_path / "out")[0]
    # Half of the relations are "on", so the recall is 50%.
    assert (metric["split"], metric["protocol"], metric["value"]) == ("val", "predcls", 50)
    detections_path = tmp_path / "detections.json"
    write_json(detections_path, [{"image_id": 8, "category_id": 1, "bbox": RED}])
    with pytest.raises(InputError, match="no known size"):
        evaluate(checkpoint, data, tmp_path / "other", protocols=["sgdet"], detector=detections_path)
    assert not (tmp_path / "other").exists()
