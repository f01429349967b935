"""`vrdzoo predict` on generated clips, whose tracks and intervals are known."""

import csv
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import read_lines, write_lines

from vrdzoo import Object, Relation, Scene
from vrdzoo.inference.predictor import Predictor
from vrdzoo.video.decoding import Video
from vrdzoo.video.tracking import smooth_scores

FRAME_RATE = 10
FRAME_COUNT = 40
SIZE = (160, 96)


def list_objects(frame):
    """One circle crosses the clip. Another enters at frame 20. A square stays, but is missed in frame 8."""
    objects = [("circle", [5 + 3 * frame, 10, 25 + 3 * frame, 30])]
    objects += [("square", [70, 50, 100, 80])] * (frame != 8)
    objects += [("circle", [130, 60, 150, 80])] * (frame >= 20)
    return objects


def draw_frame(frame):
    image = Image.new("RGB", SIZE, "white")
    for label, box in list_objects(frame):
        getattr(ImageDraw.Draw(image), "ellipse" if label == "circle" else "rectangle")(box, "black")
    return image


def write_clip(path, rotation=0, codec="h264", **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=FRAME_RATE)
        stream.codec_context.width, stream.codec_context.height = SIZE
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in range(FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_image(draw_frame(frame))))
        container.mux(stream.encode(None))


@pytest.fixture
def command(vrdzoo):
    """A head that relates a circle to a square, and the true boxes as its detector, in a shuffled order."""
    rng = np.random.default_rng(0)
    scenes = []
    for frame in range(FRAME_COUNT):
        objects = [{"label": x, "box": box, "score": rng.uniform(0.95, 1)} for x, box in list_objects(frame)]
        scenes.append({"id": f"clip.mp4#{frame}", "objects": objects, "relations": []})
    write_lines("boxes.jsonl", scenes)
    relations = [{"subject": 0, "predicate": "=passes", "object": 1}]
    write_lines(
        "data/train.jsonl", [scenes[0] | {"id": index, "relations": relations} for index in range(30)]
    )
    vrdzoo(
        "train",
        "model=frequency",
        "data=jsonl",
        "data.root=data",
        "data.val_fraction=0",
        "split=train",
        "output=run",
    )
    write_clip("clip.mp4")
    return "predict", "checkpoint=run/best.ckpt", "input=clip.mp4", "detector=boxes.jsonl", "min_score=0.5"


@pytest.mark.parametrize("stride", [1, 3])
def test_tracks_and_intervals_are_the_true_ones(vrdzoo, command, stride):
    vrdzoo(*command, f"frame_stride={stride}", "pictures=true", "output=out")
    scenes = read_lines("out/predictions.jsonl")
    frames = list(range(0, FRAME_COUNT, stride))
    assert [(x["frame"], x["timestamp"]) for x in scenes] == [(x, x / FRAME_RATE) for x in frames]
    assert (scenes[0]["width"], scenes[0]["height"], scenes[0]["image"]) == (*SIZE, "../clip.mp4")
    tracks = {(item["box"][1], item["track_id"]) for scene in scenes for item in scene["objects"]}
    track_by_top = dict(tracks)
    assert len(tracks) == len(set(track_by_top.values())) == 3

    with Path("out/intervals.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    keys = ("predicate", "subject_track_id", "object_track_id", "start_frame", "end_frame", "end")
    entry_frame = next(frame for frame in frames if frame >= 20)
    assert [tuple(row[key] for key in keys) for row in rows] == [
        ("'=passes", track_by_top[top], track_by_top[50], start, 39, 3.9)
        for top, start in ((10, 0), (60, entry_frame))
    ]
    assert Video(Path("out/pictures/video.mp4")).timestamps == pytest.approx([x / FRAME_RATE for x in frames])
    assert np.ptp(Video(Path("out/pictures/video.mp4")).read_frame(1), axis=2).max() > 100  # it has colors


def test_an_interrupted_video_resumes(vrdzoo, command, monkeypatch):
    vrdzoo(*command, "output=whole")
    predict_window = Predictor.predict_window

    def stop_at_frame_32(predictor, examples, selection):
        if examples[0].scene.frame == 32:
            raise SystemExit(143)
        return predict_window(predictor, examples, selection)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Predictor, "predict_window", stop_at_frame_32)
        vrdzoo(*command, "output=out")
    assert "Computed 8, and kept 32" in vrdzoo(*command, "output=out")
    for name in ("predictions.jsonl", "triplets.csv", "intervals.csv"):
        assert Path("out", name).read_bytes() == Path("whole", name).read_bytes()
    assert "already in" in vrdzoo(*command, "output=out")


def test_smoothing_averages_over_the_frames_that_have_both_tracks():
    first, second = (Object("a", (0, 0, 1, 1), track_id=track_id) for track_id in (1, 2))
    scenes = [
        Scene(objects=[first, second], relations=[Relation(0, "on", 1, 0.9)]),
        Scene(objects=[second, first], relations=[Relation(1, "near", 0, 0.6)]),
        Scene(objects=[first, second], relations=[Relation(0, "on", 1, 0.6)]),
        Scene(objects=[first], relations=[]),
    ]
    smoothed = [
        [(x.subject, x.predicate, round(x.score, 2)) for x in scene.relations]
        for scene in smooth_scores(scenes, 1)
    ]
    assert smoothed[:2] == [[(0, "on", 0.45), (0, "near", 0.3)], [(1, "on", 0.5), (1, "near", 0.2)]]
    assert (sorted(smoothed[2]), smoothed[3]) == ([(0, "near", 0.3), (0, "on", 0.3)], [])
    assert [len(scene.relations) for scene in smooth_scores(scenes[:1], 5)] == [1]


@pytest.mark.parametrize(
    ("rotation", "transposition"),
    [(90, Image.Transpose.ROTATE_90), (-90, Image.Transpose.ROTATE_270), (180, Image.Transpose.ROTATE_180)],
)
def test_a_rotated_video_is_read_upright(tmp_path, rotation, transposition):
    write_clip(tmp_path / "phone.mov", rotation)
    frame = Video(tmp_path / "phone.mov").read_frame(7)
    assert np.abs(np.subtract(frame, draw_frame(7).transpose(transposition), dtype=float)).mean() < 3


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animated_image_is_a_video(vrdzoo, checkpoints, yolos_detector, suffix):
    first_frame, *other_frames = map(draw_frame, (0, 5, 10))
    Path("images").mkdir()
    first_frame.save(f"images/a.{suffix}", save_all=True, append_images=other_frames, duration=[100, 300, 50])
    arguments = ("predict", f"checkpoint={checkpoints('lpga')}", f"detector={yolos_detector}")
    vrdzoo(*arguments, f"input=images/a.{suffix}", "output=out")
    scenes = read_lines("out/predictions.jsonl")
    assert [scene["timestamp"] for scene in scenes] == [0, 0.1, 0.4]
    assert all(scene["relations"] for scene in scenes)
    frame = Video(Path(f"images/a.{suffix}")).read_frame(2)
    assert np.abs(np.subtract(frame, other_frames[1], dtype=float)).mean() < 3
    if suffix != "png":
        assert "Only the first frame" in vrdzoo(*arguments, "input=images")


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})]
)
def test_a_truncated_video_is_named(vrdzoo, checkpoints, name, options):
    write_clip(name, **options)
    assert len(Video(Path(name)).timestamps) == FRAME_COUNT
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) * 2 // 3])
    message = vrdzoo.get_error("predict", f"checkpoint={checkpoints('boxes')}", f"input={name}", "output=out")
    assert f"{name} is truncated" in message
    assert not Path("out").exists()


def test_errors_name_the_extra_and_a_misplaced_stride(vrdzoo, command, monkeypatch):
    assert "needs a video" in vrdzoo.get_error(*command, "input=boxes.jsonl", "frame_stride=2")
    assert "frame_stride" in vrdzoo.get_error(*command, "frame_stride=0")
    monkeypatch.setitem(sys.modules, "av", None)
    assert "vrdzoo[video]" in vrdzoo.get_error(*command)


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("a.webm", "libvpx"), ("a.ts", "h264")])
def test_other_containers_give_the_same_frames(tmp_path, name, codec):
    write_clip(tmp_path / name, codec=codec)
    video = Video(tmp_path / name)
    assert video.timestamps == pytest.approx(np.arange(FRAME_COUNT) / FRAME_RATE)
    for frame in (0, 21, FRAME_COUNT - 1):
        errors = np.abs(
            np.subtract(list(map(draw_frame, range(FRAME_COUNT))), video.read_frame(frame), dtype=float)
        )
        assert errors.mean((1, 2, 3)).argmin() == frame
