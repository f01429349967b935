"""Run directories never overwrite unrelated files, and never reuse the results of different inputs."""

import os
import resource
import shutil
import subprocess
from pathlib import Path

import layouts
import pytest
from PIL import Image
from support import QUICK, build_scene, read_lines, read_results, write_lines

from vrdzoo import InputError
from vrdzoo.storage import fingerprints
from vrdzoo.storage.run_directory import RunDirectory

DATA_ARGUMENTS = ("data=jsonl", "data.root=data")
SMALL_TRAIN_COMMAND = ("train", "model=frequency", "data.images=6")


def replace_bytes(path, old, new):
    """Replace `old` with `new`, of the same length, and restore the file's modification time."""
    path = Path(path)
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def image_dataset(vrdzoo, monkeypatch):
    """Write a dataset with images to data/, and let the fingerprint cache save entries of new files."""
    monkeypatch.setattr(fingerprints, "TIMESTAMP_RESOLUTION_NS", 0)
    layouts.jsonl(Path("data"))


def test_modified_image_changes_the_run_fingerprint(vrdzoo, image_dataset, checkpoints):
    commands = {
        "trained": ("train", *DATA_ARGUMENTS, *QUICK),
        "scored": ("evaluate", "checkpoint=out/trained/best.ckpt", *DATA_ARGUMENTS),
        "predicted": ("predict", f"checkpoint={checkpoints('lpga')}", "input=data/test.jsonl"),
    }
    for name, command in commands.items():
        vrdzoo(*command, f"output=out/{name}")
        vrdzoo(*command, f"output=out/{name}")
    replace_bytes("data/images/test2.jpg", b"test2.jpg", b"other.jpg")
    assert "Computed 1, and kept" in vrdzoo(*commands.pop("predicted"), "output=out/predicted")
    for name, command in commands.items():
        assert "other settings" in vrdzoo.get_error(*command, f"output=out/{name}")
    vrdzoo(*commands["trained"], "output=out/again")
    assert vrdzoo("report", "runs=out").count("photographs=") == 3


def test_modified_word_vectors_change_the_run_fingerprint(vrdzoo):
    Path("v.txt").write_text("circle 1 0\nsquare 0 1\ndiamond 1 1\n")
    arguments = ("train", "model=language", "data.images=6", "words=word2vec", "words.path=v.txt", *QUICK)
    vrdzoo(*arguments, "output=out/a")
    replace_bytes("v.txt", b"1 0", b"2 9")
    assert "other word vectors" in vrdzoo.get_error(*arguments, "output=out/a")
    vrdzoo(*arguments, "output=out/b")
    assert vrdzoo("report", "runs=out").count("word vectors=") == 2


def test_second_run_with_warm_cache_reads_no_image(vrdzoo, image_dataset, monkeypatch):
    vrdzoo("train", *DATA_ARGUMENTS, *QUICK, "seed=0")
    monkeypatch.setattr("vrdzoo.workflows.scoring.TIMED_IMAGES", 0)
    monkeypatch.setattr(Image, "open", lambda path: pytest.fail(f"{path} was opened"))
    monkeypatch.setattr(
        "vrdzoo.structures.image.LazyImage._compute_digest", lambda _: pytest.fail("hashed again")
    )
    vrdzoo("train", *DATA_ARGUMENTS, *QUICK, "seed=1")


def test_partial_prediction_is_replaced_only_by_a_superset_of_its_input(vrdzoo, checkpoints):
    arguments = ("predict", f"checkpoint={checkpoints('boxes')}", "output=out")
    write_lines("in.jsonl", [build_scene("a"), {"id": "broken"}])
    vrdzoo.get_error(*arguments, "input=in.jsonl")
    original_predictions = Path("out/predictions.jsonl").read_bytes()
    for other_scene in (build_scene("b"), build_scene("a", labels=("cat", "dog"))):
        other_path = write_lines("other.jsonl", [other_scene])
        assert "other input" in vrdzoo.get_error(*arguments, f"input={other_path}")
    write_lines("in.jsonl", [build_scene("a"), build_scene("fixed")])
    assert "other checkpoint" in vrdzoo.get_error(
        *arguments, "input=in.jsonl", f"checkpoint={checkpoints('language')}"
    )
    assert Path("out/predictions.jsonl").read_bytes() == original_predictions
    vrdzoo(*arguments, "input=in.jsonl")
    assert len(read_lines("out/predictions.jsonl")) == 2


def test_two_runs_cannot_share_an_output_directory(tmp_path):
    first_run = RunDirectory("score", tmp_path / "out", {"seed": 0}, {})
    second_run = RunDirectory("score", tmp_path / "out", {"seed": 1}, {})
    with first_run:
        with pytest.raises(InputError, match="Another process"), second_run:
            pass
        first_run.start()
        (first_run.path / "metrics.json").write_text("first")
        first_run.update(finished=True)
    with pytest.raises(InputError, match="seed=0, now 1"), second_run:
        pass


def test_previous_run_is_checked_again_after_acquiring_the_lock(tmp_path, monkeypatch):
    first_run = RunDirectory("score", tmp_path / "out", {"seed": 0}, {})
    second_run = RunDirectory("score", tmp_path / "out", {"seed": 1}, {})
    acquire = second_run._lock.acquire

    def acquire_after_first_run():
        with first_run:
            first_run.start()
            (first_run.path / "metrics.json").write_text("first")
        acquire()

    monkeypatch.setattr(second_run._lock, "acquire", acquire_after_first_run)
    with pytest.raises(InputError, match="seed=0, now 1"), second_run:
        pass


@pytest.mark.parametrize(
    ("command", "file"),
    [
        (SMALL_TRAIN_COMMAND, "details.json"),
        (SMALL_TRAIN_COMMAND, "run.json"),
        (("inspect", "data.images=6"), "samples.png"),
        (("inspect", "data.images=6"), "predicates.png"),
    ],
)
def test_unrelated_file_is_not_overwritten(vrdzoo, command, file):
    write_lines(f"out/{file}", [{"unrelated": 1}])
    assert file in vrdzoo.get_error(*command, "output=out")
    assert [path.name for path in Path("out").iterdir()] == [file]
    assert read_lines(f"out/{file}") == [{"unrelated": 1}]


@pytest.mark.parametrize("content", ["{}", "[]", "", '{"results": [{}], "per_predicate": []}'])
@pytest.mark.parametrize("file", ["metrics.json", "details.json", "run.json"])
def test_corrupt_run_file_error_names_the_file(vrdzoo, checkpoints, file, content):
    shutil.copytree(checkpoints("frequency").parent, "out")
    Path("out", file).write_text(content)
    assert f"{file} is damaged" in vrdzoo.get_error("report", "runs=out")


def test_full_disk_exits_without_traceback_and_the_run_resumes(vrdzoo):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    arguments = ("train", "model=boxes", "data.images=6", *QUICK, "output=out")
    process = subprocess.run(
        vrdzoo.argv(*arguments), capture_output=True, text=True, preexec_fn=limit_file_size
    )
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    assert "best.ckpt" in process.stderr
    assert "Free some space" in process.stderr
    vrdzoo(*arguments)


@pytest.mark.parametrize("deleted_file", ["best.ckpt", "details.json"])
def test_rerunning_train_restores_a_deleted_file(vrdzoo, deleted_file):
    arguments = ("train", "model=boxes", "data.images=12", "model.epochs=3", "output=out")
    vrdzoo(*arguments)
    expected = read_results("out")
    Path("out", deleted_file).unlink()
    assert f"lacks {deleted_file}" in vrdzoo(*arguments)
    assert Path("out", deleted_file).exists()
    assert read_results("out") == expected
    Path("out/last.ckpt").unlink()  # It is needed only for resuming, so the run stays finished.
    assert "Epoch" not in vrdzoo(*arguments)


@pytest.mark.parametrize("deleted_file", ["triplets.csv", "pictures/a.graph.png"])
def test_rerunning_predict_restores_a_deleted_file(vrdzoo, checkpoints, deleted_file):
    write_lines("in.jsonl", [build_scene("a"), build_scene("b")])
    arguments = (
        "predict",
        f"checkpoint={checkpoints('boxes')}",
        "input=in.jsonl",
        "pictures=[graph]",
        "output=out",
    )
    vrdzoo(*arguments)
    expected = Path("out", deleted_file).read_bytes()
    Path("out", deleted_file).unlink()
    vrdzoo(*arguments)
    assert Path("out", deleted_file).read_bytes() == expected
