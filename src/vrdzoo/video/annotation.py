"""The annotated video. Its labels follow fixed rules: a layout search would move them in every frame."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from vrdzoo.files import write_atomically
from vrdzoo.report.diagram import OBJECT_COLORS, format_score, remove_mirrored_relations
from vrdzoo.structures.scene import Scene
from vrdzoo.video.decoding import Video

FRAME_SIZE = 1280  # the long side
FONT_SIZE = 20
PADDING = 3
MAX_RELATIONS = 5
TIME_BASE = Fraction(1, 1000)


def write_annotated_video(scenes: Iterable[Scene], video: Video, path: Path) -> Iterator[Scene]:
    """Yield each scene after encoding its frame. The file appears when `scenes` is exhausted."""
    import av

    font = ImageFont.truetype(findfont("DejaVu Sans"), FONT_SIZE)
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        av.open(file, "w", format="mp4") as container,
    ):
        stream = container.add_stream("h264", time_base=TIME_BASE)
        for index, scene in enumerate(scenes):
            assert isinstance(scene.frame, int)
            image = draw_frame(scene, video.read_frame(scene.frame), font)
            if index == 0:
                stream.codec_context.width, stream.codec_context.height = image.size
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = round(video.timestamps[scene.frame] / TIME_BASE), TIME_BASE
            container.mux(stream.encode(frame))
            yield scene
        container.mux(stream.encode(None))


def draw_frame(scene: Scene, image: Image.Image, font: ImageFont.FreeTypeFont) -> Image.Image:
    """Draw each box in its track's color. List the best relations in a corner, and label their objects."""
    scale = FRAME_SIZE / max(image.size)
    width, height = (2 * max(1, round(side * scale / 2)) for side in image.size)  # H.264 needs even sides
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    canvas = ImageDraw.Draw(image)
    names = [f"{item.label} {item.track_id}" for item in scene.objects]
    colors = [OBJECT_COLORS[(int(item.track_id or 0) - 1) % len(OBJECT_COLORS)] for item in scene.objects]
    boxes = scale * np.reshape([item.box for item in scene.objects], (-1, 2, 2))
    line_height = FONT_SIZE + 2 * PADDING

    def draw_label(text: str, x: float, y: float, color: str) -> None:
        canvas.rectangle((x, y, x + font.getlength(text) + 2 * PADDING, y + line_height), color)
        canvas.text((x + PADDING, y + line_height / 2), text, "white", font, "lm")

    relations = remove_mirrored_relations(scene.relations)[:MAX_RELATIONS]
    for relation in relations:
        centers = boxes[[relation.subject, relation.object]].mean(1)
        canvas.line(centers.ravel().tolist(), colors[relation.subject], 2)
    related_indices = sorted(
        {index for relation in relations for index in (relation.subject, relation.object)}
    )
    for index, box in enumerate(boxes):
        canvas.rectangle(
            box.ravel().tolist(), outline=colors[index], width=3 if index in related_indices else 1
        )
    for index in related_indices:
        x0, y0 = boxes[index, 0]
        draw_label(names[index], max(0, x0), max(0, y0 - line_height), colors[index])
    for row, relation in enumerate(relations):
        text = f"{names[relation.subject]}  {relation.predicate}  {names[relation.object]}"
        draw_label(
            f"{text}  {format_score(relation.score or 0)}", 0, row * line_height, colors[relation.subject]
        )
    return image
