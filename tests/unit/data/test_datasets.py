"""Tests of the benchmark datasets, scene files, the `shapes` dataset and plugin readers."""

import functools
import hashlib
import http.server
import json
import threading
from pathlib import Path

import layouts
import numpy as np
import pytest
from support import BASELINES, HEADS, QUICK, mark_slow, read_results

from vrdzoo import InputError, SpatialSenseDataModule, VG150DataModule, VGRDataModule, VRDDataModule
from vrdzoo.data.readers import vgr, vrd
from vrdzoo.data.readers.shapes import Shapes
from vrdzoo.data.registry import open_reader


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    directory = tmp_path_factory.mktemp("datasets")
    for name, write in layouts.WRITERS.items():
        write(directory / name)
    return directory


@pytest.mark.parametrize("name", layouts.WRITERS)
def test_boxes_match_the_colored_regions(roots, name):
    example = open_reader({"name": name, "root": roots / name}, True, None).examples("test")[0]
    scene = example.scene
    relation = scene.relations[-1]
    assert scene.size == layouts.SIZE
    for object_index, box, color in (
        (relation.subject, layouts.RED, (255, 0, 0)),
        (relation.object, layouts.BLUE, (0, 0, 255)),
    ):
        assert scene.objects[object_index].box == box
        mean_color = np.array(example.photo.open().crop(box)).mean((0, 1))
        assert mean_color == pytest.approx(color, abs=15)
    assert scene.objects[relation.object].label == "bike"


@pytest.mark.parametrize(
    ("name", "model"),
    [  # A reader knows no head, so the quick cases are one head on each layout, and all on both tasks.
        (name, model) if model == "onepass" or name in ("vrd", "spatialsense") else mark_slow(name, model)
        for name in layouts.WRITERS
        for model in (*HEADS, *BASELINES)
    ],
)
def test_every_model_trains_and_evaluates_on_every_dataset(vrdzoo, roots, name, model):
    data = (f"data={name}", f"data.root={roots / name}")
    vrdzoo("train", f"model={model}", *data, *QUICK, "output=trained")
    vrdzoo("evaluate", "checkpoint=trained/best.ckpt", *data, "output=evaluated")
    assert read_results("evaluated") == read_results("trained")
    expected_protocol = {"spatialsense": "accuracy", "vg150": "predcls"}.get(name, "predicate")
    assert read_results("evaluated")[0]["protocol"] == expected_protocol


@pytest.mark.parametrize("name", layouts.WRITERS)
def test_missing_root_error_shows_the_layout(vrdzoo, name):
    message = vrdzoo.get_error("train", f"data={name}", "data.root=nowhere")
    assert "nowhere is not a directory" in message
    assert open_reader({"name": name}, False, None).layout in message


def test_vrd_reads_json_dataset_layout(roots, tmp_path):
    layouts.vrd(tmp_path, annotation_directory="json_dataset", image_directory="")
    data = VRDDataModule(tmp_path)
    data.validate_splits("test", for_training=True)
    assert data.splits["test"][0].id == "test0.png"
    assert data.vocabulary == VRDDataModule(roots / "vrd").vocabulary


@pytest.fixture
def server(roots, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=roots / "vrd")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(vrd, "URL_TEMPLATE", f"http://127.0.0.1:{http_server.server_port}/{{name}}")
        files = {
            path.name: ("", hashlib.sha256(path.read_bytes()).hexdigest())
            for path in (roots / "vrd").glob("*.json")
        }
        monkeypatch.setattr(vrd, "DOWNLOADS", {name: files[name] for name in vrd.DOWNLOADS if name in files})
        yield
        http_server.shutdown()


def test_vrd_downloads_missing_annotations(server, tmp_path):
    test_scenes = VRDDataModule(tmp_path, pixels=False).official["test"]
    assert test_scenes.statistics.predicates == {"on": 4, "ride": 4}


def test_vrd_discards_download_with_wrong_checksum(server, tmp_path):
    vrd.DOWNLOADS["annotations_test.json"] = ("", "0" * 64)
    with pytest.raises(InputError, match=r"annotations_test\.json failed"):
        VRDDataModule(tmp_path).read()
    assert {path.name for path in tmp_path.iterdir()} == {"objects.json", "predicates.json"}


def test_vrd_checksums_match_the_official_files(shared):
    for name, (_, checksum) in vrd.DOWNLOADS.items():
        assert hashlib.sha256((shared / "data/vrd" / name).read_bytes()).hexdigest() == checksum


def test_spatialsense_can_train_on_valid(roots):
    for train_on_valid, sizes in (
        (False, {"train": 8, "val": 8, "test": 8}),
        (True, {"train": 16, "test": 8}),
    ):
        data = SpatialSenseDataModule(roots / "spatialsense", train_on_valid=train_on_valid)
        assert {split: len(scenes) for split, scenes in data.splits.items()} == sizes
    assert [row.holds for row in data.splits["test"][0].relations] == [True, False]


def test_vg150_skips_corrupt_images_and_validates_on_first_annotated_images(roots):
    splits = VG150DataModule(roots / "vg150", val_images=4).splits
    assert [scene.id for scene in splits["val"]] == ["1588", "1590", "1591", "1593"]
    assert [scene.id for scene in splits["train"]] == ["1589", "1594", "1595", "1596"]


def test_vgr_applies_aliases_keeps_frequent_labels_and_caches_scenes(roots, tmp_path, monkeypatch):
    def open_vgr(**settings):
        return VGRDataModule(roots / "vgr", cache=tmp_path, objects=2, **settings)

    first = open_vgr()
    assert (first.vocabulary.objects, first.vocabulary.predicates) == (("bike", "person"), ("on", "ride"))
    assert {split: len(scenes) for split, scenes in first.official.items()} == {"train": 11, "test": 5}
    monkeypatch.delattr(vgr, "_stream_relationships")
    assert (
        open_vgr().compute_fingerprint()
        == first.compute_fingerprint()
        != open_vgr(split_seed=1).compute_fingerprint()
    )


@pytest.mark.parametrize(
    ("version", "object_label"), [("v1.0", "street"), ("v1.2", "street"), ("v1.4", "sidewalk")]
)
def test_vgr_reads_each_real_version(shared, version, object_label):
    root = shared / "data/vg-raw" / version
    scenes = [scene for split in VGRDataModule(root, pixels=False).official.values() for scene in split]
    raw = json.loads((root / "relationships.json").read_text())
    assert sum(len(scene.relations) for scene in scenes) == sum(len(image["relationships"]) for image in raw)
    (first,) = [scene for scene in scenes if scene.id == "1"]
    assert first.triplet(first.relations[0]) == ("shade", "on", object_label)


@pytest.mark.parametrize(
    ("name", "directory", "counts"),
    [
        ("vrd", "vrd", {"train": (4000, 3780, 30355), "test": (1000, 955, 7638)}),
        ("vrd", "vrd-800", {"train": (640, 607, 4863), "test": (160, 155, 1225)}),
        ("jsonl", "vcoco-488", {"train": (152, 152, 427), "val": (161, 161, 472), "test": (175, 175, 471)}),
        ("vg150", "vg150-mini", {"test": (1000, 751, 4045)}),
        ("spatialsense", "spatialsense-sample", {"train": (1, 1, 2)}),
    ],
)
def test_inspect_counts_the_real_files(vrdzoo, shared, name, directory, counts):
    run = vrdzoo if {"train", "test"} <= counts.keys() else vrdzoo.get_error  # `train` needs both splits
    run("inspect", f"data={name}", f"data.root={shared}/data/{directory}", "pixels=false", "output=out")
    splits = json.loads(Path("out/summary.json").read_text())["splits"]
    actual_counts = {
        split: (summary["images"], summary["images_with_relations"], summary["relations"])
        for split, summary in splits.items()
    }
    assert actual_counts == counts


def test_inspect_lists_every_error_and_train_fails_before_it_starts(vrdzoo, tmp_path):
    layouts.jsonl(tmp_path / "data")
    (tmp_path / "data/images/train1.jpg").unlink()
    (tmp_path / "data/images/train2.jpg").write_bytes(b"")
    data = ("data=jsonl", "data.root=data", "output=out")
    message = vrdzoo.get_error("train", *data)
    assert "train1.jpg: no such image file" in message
    assert "train2.jpg: not a readable image" in message
    assert not Path("out").exists()
    with Path("data/test.jsonl").open("a") as file:
        file.write("{\n")
    assert "3 problem(s)" in vrdzoo.get_error("inspect", *data)
    assert len(json.loads(Path("out/summary.json").read_text())["problems"]) == 3
    assert {"predicates.png", "samples.png"} < {path.name for path in Path("out").iterdir()}


@pytest.mark.parametrize(("name", "file"), [("vrd", "annotations_train.json"), ("vgr", "relationships.json")])
def test_resaved_file_gives_same_scenes_and_null_predicate_raises(tmp_path, name, file):
    def read_scenes():
        data = open_reader({"name": name, "root": tmp_path}, False, None)
        return list(data.official["train"])

    layouts.WRITERS[name](tmp_path)
    expected = read_scenes()
    text = (tmp_path / file).read_text()
    # A BOM, integers written as floats, and full-width letters.
    resaved = json.dumps(json.loads(text, parse_int=float)).replace("bike", r"\uff42ike")
    (tmp_path / file).write_text(resaved, encoding="utf-8-sig")
    assert read_scenes() == expected
    (tmp_path / file).write_text(text.replace('"predicate": ', '"predicate": null, "was": '))
    with pytest.raises(InputError, match=file):
        read_scenes()


PLUGIN_SOURCE = """
from vrdzoo import DataSettings, Object, Reader, Relation, Scene

class ToySettings(DataSettings, kw_only=True, frozen=True):
    object_index: int = 1

class Toy(Reader):
    Settings = ToySettings

    def scenes(self, split):
        for index in range({"train": 6, "test": 3}.get(split, 0)):
            objects = [Object("Cup", (0, 0, 10, 10)), Object("table", (0, 10, 30, 20))]
            relations = [Relation(0, "on", self.settings.object_index)]
            yield Scene(id=f"{split}{index}", objects=objects, relations=relations)
"""


def test_plugin_reader_is_registered_conmetricd_and_validated(vrdzoo, tmp_path, monkeypatch):
    Path("toy-1.dist-info").mkdir()
    Path("toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
    Path("toy-1.dist-info/entry_points.txt").write_text("[vrdzoo.datasets]\ntoy = toy_data:Toy\n")
    Path("toy_data.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    arguments = ("train", "model=frequency", "data=toy", "data.root=.")
    vrdzoo(*arguments, "output=out")
    assert (read_results("out")[0]["hits"], read_results("out")[0]["total"]) == (3, 3)
    assert "train scene 1: relation 0 joins objects 0 and 2" in vrdzoo.get_error(
        *arguments, "data.object_index=2"
    )


@pytest.mark.parametrize(
    ("case", "split_sizes"),
    [("flat-predicates", [7, 1, 4]), ("own-image-1592", [7, 1, 4]), ("split-rel", [5, 2, 5])],
)
def test_vg150_reads_third_party_vg_sgg_files(shared, case, split_sizes):
    data = open_reader({"name": "vg150", "root": shared / "cases" / case / "data"}, False, None)
    assert [len(scenes) for scenes in data.splits.values()] == split_sizes


PREDICATE_BY_RGB_SUM = {765: "glued to", 0: "welded to", 255: "tied to"}  # white, black and red markers


def compute_rule_accuracy(crowded, predict_predicate):
    """Return the accuracy of `predict_predicate(pixels, subject, object)` on a crowded `shapes` dataset."""
    is_correct = []
    for example in Shapes(crowded=crowded, images=60, val_fraction=0).examples("train"):
        pixels = np.array(example.photo.open(), float)
        objects = example.scene.objects
        for relation in example.scene.relations:
            prediction = predict_predicate(pixels, objects[relation.subject], objects[relation.object])
            is_correct.append(prediction == relation.predicate)
    return np.mean(is_correct)


def crop_pixels(pixels, box):
    """Return the RGB values inside `box`, with shape [pixels, 3]."""
    x0, y0, x1, y1 = (max(0, int(coordinate)) for coordinate in box)
    return pixels[y0:y1, x0:x1].reshape(-1, 3)


def test_crossing_sticks_are_predictable_from_object_pixels_but_not_from_box_means():
    def compare_brightness(is_bright, pixels, *objects):
        subject_is_bright, object_is_bright = (
            is_bright(crop_pixels(pixels, item.box), item.label) for item in objects
        )
        difference = int(subject_is_bright) - int(object_is_bright)
        return ("darker than", "as bright as", "brighter than")[1 + difference]

    def is_stick_bright(box_pixels, label):
        channel = ("red", "green", "blue").index(label.split()[0])
        other_channels = np.delete(box_pixels, channel, 1)
        is_stick_pixel = box_pixels[:, channel] > other_channels.max(1)
        return (box_pixels[is_stick_pixel, channel] > 200).any()

    def is_box_bright(box_pixels, _label):
        return box_pixels.mean() > 118

    assert compute_rule_accuracy("own", functools.partial(compare_brightness, is_stick_bright)) > 0.98
    assert compute_rule_accuracy("own", functools.partial(compare_brightness, is_box_bright)) < 0.6


def test_touching_discs_are_predictable_from_contact_point_but_not_from_marker_counts():
    def predict_from_contact_point(pixels, *discs):
        centers = [np.reshape(disc.box, (2, 2)).mean(0) for disc in discs]
        diameters = [disc.box[2] - disc.box[0] for disc in discs]
        # The contact point is closer to the center of the smaller disc.
        x, y = np.average(centers, axis=0, weights=diameters[::-1]).astype(int)
        return PREDICATE_BY_RGB_SUM.get(pixels[y, x].sum())

    def predict_from_most_frequent_marker(pixels, *discs):
        rgb_sums = np.concatenate([crop_pixels(pixels, disc.box).sum(1) for disc in discs])
        most_frequent_sum = max(PREDICATE_BY_RGB_SUM, key=lambda rgb_sum: (rgb_sums == rgb_sum).sum())
        return PREDICATE_BY_RGB_SUM[most_frequent_sum]

    assert compute_rule_accuracy("touch", predict_from_contact_point) == 1
    assert compute_rule_accuracy("touch", predict_from_most_frequent_marker) < 0.7
