"""An exported file gives its checkpoint's scores, with vrdzoo or without.

Tracing takes ten seconds or more a head, so only those in TRACED become files. The other graphs run in torch,
behind a stand-in for the session. VRDZOO_TRACE_ALL=1 traces them too.
"""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import REPOSITORY, build_scene, read_lines, read_results, write_lines

from vrdzoo import InputError, OnePassModule, Vocabulary, load
from vrdzoo.export.graph import ExportGraph, validate_exportable
from vrdzoo.workflows.sweep import import_workflow

HEAD_LABELS = ("person", "circle")
LABELS = [*HEAD_LABELS, "bicycle", "a longer name"]
PREDICATES = ("on", "under", "next to")
SIGHTED = {"visual_gain": 1.0}  # so that an untrained RVL-BERT's scores show the pixels
RELEASED = SIGHTED | dict.fromkeys(("regions", "mask_form", "classifier"), "released")
RELEASED |= {"ordered_regions": False, "short_side": 48, "predicate_loss": "softmax"}
# The head, its task, its settings and the exported predicates.
FORMS = {
    "lpga": ("lpga", "rank", {"visual_scale": None, "logit_scale": 30.0}, None),
    "ready": ("ready", "rank", {"layers": 1}, ["ride", "on"]),
    "released": ("rvl_bert", "rank", RELEASED, ["next to", "on"]),
    "rvl_bert": ("rvl_bert", "rank", SIGHTED, None),
    "rvl_bert judged": ("rvl_bert", "judge", SIGHTED, ["next to", "on"]),
    "rvl_bert map": (
        "rvl_bert",
        "rank",
        SIGHTED | {"backbone": "dino", "short_side": 42, "visual_layers": None},
        None,
    ),
    "rvl_bert siglip": ("rvl_bert", "judge", SIGHTED | {"backbone": "siglip"}, None),
    "rvl_bert text": ("rvl_bert", "judge", {"pixels": False}, ["under"]),
    "lpga crops": ("lpga", "judge", {"backbone_pass": "crop", "crop_size": 48, "logit_scale": 30.0}, None),
    "lpga boxes": ("lpga", "rank", {"pixels": False, "language": False, "negatives": 0.0}, ["under"]),
    "vtranse": ("vtranse", "rank", {"visual_scale": 3.0, "name_objects": True}, None),
    "onepass": ("onepass", "rank", {"predicate_loss": "softmax", "visual_scale": 3.0}, ["under"]),
}
TRACED = FORMS if os.environ.get("VRDZOO_TRACE_ALL") else ("ready", "released")


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    """Each form's checkpoint and, on first use, its ONNX file."""
    directory = tmp_path_factory.mktemp("exported")
    (directory / "config.json").write_text(
        json.dumps({"id2label": {"1": "Person", "2": "Bicycle", "3": LABELS[3]}})
    )

    @cache
    def checkpoint(form):
        name, task, settings, _ = FORMS[form]
        named = {"backbone": str(tiny.directory / settings["backbone"])} if "backbone" in settings else {}
        head = tiny.head(name, Vocabulary(HEAD_LABELS, PREDICATES, task), **settings | named)
        head.predicate_counts += torch.tensor([90, 9, 0])
        torch.save(head.checkpoint(), directory / f"{form}.ckpt")
        return directory / f"{form}.ckpt"

    @cache
    def exported(form):
        export = import_workflow("export")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("vrdzoo.workflows.export.DETR", str(directory))
            return export(checkpoint(form), directory / form, predicates=FORMS[form][3])

    return SimpleNamespace(checkpoint=checkpoint, exported=exported)


def build_fake_session(head, predicates):
    """What a session would do with the head's graph, and its metadata."""
    graph = ExportGraph(head.build_predictor(predicates), LABELS).eval()

    @torch.no_grad()
    def run(names, inputs):
        scores, logits = graph(**{name: torch.from_numpy(x) for name, x in inputs.items()})
        return [{"scores": scores, "logits": logits}[name].numpy() for name in names]

    described = SimpleNamespace(custom_metadata_map={"vrdzoo": msgspec.json.encode(graph.metadata)})
    return SimpleNamespace(run=run, get_modelmeta=lambda: described), graph.metadata


def build_image(width, height, seed=0):
    colours = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height))


def build_objects(width, height, count):
    """Some overhang the image, and the last has no area."""
    corners = np.random.default_rng(count).uniform(0, [width, height], (count, 2))
    extents = np.linspace([width, height], 0, count) * 0.6
    return np.hstack([corners, corners + extents]), np.resize(LABELS[::-1], count).tolist()


def collect_scores(scenes):
    return {(n, x.subject, x.predicate, x.object): x.score for n, y in enumerate(scenes) for x in y.relations}


@pytest.mark.parametrize("form", FORMS)
def test_the_scores_are_the_checkpoints_at_any_size(files, monkeypatch, form):
    head = load(files.checkpoint(form), precision=32)
    if form not in TRACED:
        monkeypatch.setattr(
            "vrdzoo.export.onnx_model.open_session", lambda _: build_fake_session(head, FORMS[form][3])
        )
    exported = load(files.exported(form) if form in TRACED else "model.onnx")
    head.balance = exported.balance = 0.5
    exported.pair_chunk_size = 19  # which leaves a run of one pair, and puts two images in a batch
    shapes = [(700, 90, 2), (9, 14, 2), (61, 83, 5), (40, 40, 1), (50, 50, 0)]
    images = [build_image(width, height) for width, height, _ in shapes]
    given = [*zip(*(build_objects(*shape) for shape in shapes), strict=True), None, 3]
    expected = collect_scores(head.predict(images, *given, predicates=FORMS[form][3]))
    assert len(expected) == 24 * len(FORMS[form][3] or PREDICATES)
    assert collect_scores(exported.predict(images, *given)) == pytest.approx(expected, abs=5e-5)
    if head.pixels:  # or the comparison would say nothing of the backbone
        other = head.predict(
            build_image(700, 90, seed=1), *build_objects(*shapes[0]), None, 3, predicates=FORMS[form][3]
        )
        assert max(abs(x - expected[key]) for key, x in collect_scores([other]).items()) > 1.5e-4


@pytest.mark.parametrize("form", ["ready", "released", "lpga", "lpga boxes"])
def test_the_documented_program_needs_neither_vrdzoo_nor_torch(files, tmp_path, monkeypatch, capsys, form):
    (program, *_) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/export.md").read_text(), re.DOTALL)
    head = load(files.checkpoint(form), precision=32)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    build_image(375, 500).save("photo.jpg")
    if form in TRACED:
        Path("OUT").symlink_to(files.exported(form).parent)
        alone = f"import sys; sys.modules.update(torch=None, vrdzoo=None)\n{program}"
        printed = subprocess.check_output([sys.executable, "-c", alone], text=True)
    else:
        runtime = SimpleNamespace(InferenceSession=lambda _: build_fake_session(head, FORMS[form][3])[0])
        monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
        exec(program, {})
        printed = capsys.readouterr().out
    expected = head.predict(
        "photo.jpg",
        [[12, 30, 200, 410], [40, 220, 330, 470]],
        ["person", "bicycle"],
        predicates=FORMS[form][3],
    )
    assert {
        triplet: float(score) for triplet, score in (line.rsplit(" ", 1) for line in printed.splitlines())
    } == pytest.approx({" ".join(expected.triplet(x)): x.score for x in expected.relations}, abs=5e-5)


def test_the_file_is_valid_describes_itself_and_holds_no_path(files, tiny):
    path = files.exported("released")
    model = onnx.load(path)
    onnx.checker.check_model(model)
    about = json.loads({entry.key: entry.value for entry in model.metadata_props}["vrdzoo"])
    assert (about["labels"], about["predicates"]) == (LABELS, ["next to", "on"])
    assert {
        x.name: [n.dim_param or n.dim_value for n in x.type.tensor_type.shape.dim] for x in model.graph.input
    } == {
        "size": [2],
        "boxes": ["objects", 4],
        "labels": ["objects"],
        "pairs": ["pairs", 2],
        "pixels": ["height", "width", 3],
    }
    content = path.read_bytes()
    assert not any(os.fsencode(x) in content for x in (tiny.directory, REPOSITORY, sys.prefix))


def test_no_sum_is_left_to_racing_threads(files):
    kinds = {node.op_type for node in onnx.load(files.exported("ready")).graph.node}
    assert "ScatterElements" in kinds and "ScatterND" not in kinds


def test_predict_and_evaluate_take_the_file(vrdzoo, files):
    build_image(80, 60).save("a.png")
    write_lines("test.jsonl", [build_scene("a", labels=LABELS[:3], image="a.png")])
    write_lines("train.jsonl", [build_scene("b", [(0, "on", 1), (0, "ride", 1)], HEAD_LABELS, image="b.png")])
    build_image(80, 60, seed=1).save("b.png")
    for name, path in (("torch", files.checkpoint("ready")), ("onnx", files.exported("ready"))):
        options = "predicates=[on,ride]", "balance=1", "precision=32", "pictures=[pair]"
        vrdzoo("predict", f"checkpoint={path}", "input=test.jsonl", *options, f"output={name}")
        data = "data=jsonl", "data.root=.", "trainer.precision=32"
        vrdzoo("evaluate", f"checkpoint={path}", *data, f"output={name}-scored")
    (expected,), (actual,) = (read_lines(f"{name}/predictions.jsonl") for name in ("torch", "onnx"))
    assert len(actual["relations"]) == 6
    assert actual["relations"] == [pytest.approx(row, abs=5e-5) for row in expected["relations"]]
    assert read_results("onnx-scored") == read_results("torch-scored")


def test_names_outside_the_files_vocabulary_are_rejected(vrdzoo, files):
    build_image(80, 60).save("a.png")
    write_lines(
        "in.jsonl", [build_scene("a", image="a.png"), build_scene("b", labels=HEAD_LABELS, image="a.png")]
    )
    command = "predict", f"checkpoint={files.exported('ready')}", "input=in.jsonl"
    assert "without 'bike', 'hat'" in vrdzoo.get_error(*command, "output=out")
    assert [line["id"] for line in read_lines("out/predictions.jsonl")] == ["b"]
    assert "without 'under'" in vrdzoo.get_error(*command, "predicates=[under]")
    with pytest.raises(InputError, match="without 'under'"):  # though its softmax has it
        load(files.exported("released")).build_predictor(["under"])
    with pytest.raises(InputError, match="can only predict"):
        load(files.exported("ready")).save_pretrained("saved")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("labels=[]", "labels is a list"),
        ("labels=[person,747]", "labels is a list"),
        ("predicates=[fly]", "does not know the predicate(s) 'fly'"),
        ("pixels=false", "needs them"),
        ("checkpoint=model.onnx", "exported already"),
        ("checkpoint=absent.ckpt", "no such checkpoint"),
        (f"checkpoint={REPOSITORY}/tests/stored/format-1/frequency/best.ckpt", "no ONNX form"),
        (f"checkpoint={REPOSITORY}/tests/stored/format-1/lpga/best.ckpt", "no word2vec vector for 'zebra'"),
    ],
    ids=lambda x: x[-30:],
)
def test_a_rejected_export_leaves_nothing(vrdzoo, files, setting, cause):
    common_arguments = f"checkpoint={files.checkpoint('onepass')}", "labels=[zebra]"
    assert cause in vrdzoo.get_error("export", *common_arguments, setting, "output=out")
    assert not Path("out").exists()


def test_a_subclass_does_not_inherit_its_parents_graph(tiny):
    class Mine(OnePassModule):
        pass

    with pytest.raises(InputError, match="no ONNX form"):
        validate_exportable(
            Mine(Vocabulary(HEAD_LABELS, PREDICATES), pixels=False, words=tiny.words), "mine.ckpt"
        )


def test_a_file_with_other_scores_is_not_kept(vrdzoo, files, monkeypatch):
    content = files.exported("ready").read_bytes()
    monkeypatch.setattr("vrdzoo.export.writer.serialize_graph", lambda *_: content)
    command = "export", f"checkpoint={files.checkpoint('ready')}", "labels=[person]", "output=out"
    assert "differ from torch's" in vrdzoo.get_error(*command, "predicates=[on,ride]")  # in the other order
    assert not list(Path("out").glob("*.onnx"))
    assert "out/model.onnx" in vrdzoo(*command, "predicates=[ride,on]")
    assert "other settings" in vrdzoo.get_error(*command, "predicates=[on]")
    assert Path("out/model.onnx").read_bytes() == content


def test_an_image_with_too_many_objects_is_rejected(files):
    with pytest.raises(InputError, match="accepts 500 per image"):
        load(files.exported("ready")).predict(build_image(80, 60), *build_objects(80, 60, 501))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [(None, "no vrdzoo metadata"), ("{", "damaged metadata"), ('{"format_version": 99}', "Upgrade vrdzoo")],
)
def test_another_onnx_file_is_rejected(tmp_path, metadata, cause):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> same (float[1] x) => (float[1] y) {y = Identity(x)}'
    )
    onnx.helper.set_model_props(model, {"vrdzoo": metadata} if metadata else {})
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(InputError, match=cause):
        load(tmp_path / "model.onnx")


def test_a_missing_file_a_cut_one_and_a_missing_package_are_named(vrdzoo, files, monkeypatch):
    command = "predict", "checkpoint=cut.onnx", "input=in.jsonl"
    assert "cut.onnx: no such ONNX file" in vrdzoo.get_error(*command)
    Path("cut.onnx").write_bytes(files.exported("ready").read_bytes()[:1000])
    assert "cannot open cut.onnx" in vrdzoo.get_error(*command)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert all("vrdzoo[onnx]" in vrdzoo.get_error(*x) for x in (command, ["export"]))
