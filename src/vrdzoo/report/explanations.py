"""Pictures of what a head makes of one pair. Each returns a PIL image."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from vrdzoo.errors import InputError
from vrdzoo.inference.api import PredictMixin, use_eval_mode
from vrdzoo.inference.predictor import Predictor
from vrdzoo.report.canvas import render_to_image
from vrdzoo.report.diagram import (
    LINE_HEIGHT,
    Label,
    build_pair_diagram,
    format_score,
    rank_relations,
    wrap_text,
)
from vrdzoo.report.drawing_canvas import BOXES, Canvas
from vrdzoo.report.pictures import (
    CAPTION_SIZE,
    Frame,
    ImageInput,
    draw_graph,
    draw_scene,
    save_graph_svg,
    to_lazy_image,
)
from vrdzoo.storage.result_store import PICTURE_KINDS
from vrdzoo.structures.example import Example
from vrdzoo.structures.scene import Scene
from vrdzoo.training.module import RelationModule

BAR_WIDTH = 230  # for a score of 1
BAR_BACKGROUND = "#e8e8e8"
MARGIN = 16
MAX_ATTENTION_MAPS = 4


def _build_predictor(head: PredictMixin | Predictor, scene: Scene) -> Predictor:
    """An open-vocabulary head may have predicted `scene` with other predicates than its own."""
    predictor = head if isinstance(head, Predictor) else head.build_predictor()
    if not predictor.backend.is_open_vocabulary:
        return predictor
    predicates = [*predictor.task.predicates, *(relation.predicate for relation in scene.relations)]
    return Predictor(predictor.backend, predicates, predictor.balance, predictor.precision)


def _score_pair(predictor: Predictor, example: Example, subject: int, target: int) -> dict[str, float]:
    """Return each predicate's score, the highest first, computed as those of the scene's relations were."""
    scene, task = example.scene, predictor.task
    if not (0 <= subject < len(scene.objects) and 0 <= target < len(scene.objects)):
        raise InputError(
            f"Image {scene.name} has {len(scene.objects)} objects, so no pair ({subject}, {target}). "
            "Count objects from 0."
        )
    query = task.build_single_pair_query(example, subject, target, range(len(task.predicates)))
    with use_eval_mode(predictor.backend), predictor.autocast():
        pair_scores = predictor.score_query(query)
    values = task.get_single_pair_scores(
        pair_scores, scene.scored is not None and scene.scored.pairs == "annotated"
    )
    scores = {task.predicates[index]: float(values[index]) for index in task.selected_ids.tolist()}
    for relation in scene.relations:
        # In half precision, a single pair rounds differently from a batch, so show the scene's own score.
        is_shown = (relation.subject, relation.object) == (subject, target) and relation.predicate in scores
        if (
            is_shown
            and relation.score is not None
            and math.isclose(relation.score, scores[relation.predicate], rel_tol=0.05)
        ):
            scores[relation.predicate] = relation.score
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


@render_to_image
def draw_pair(
    head: PredictMixin | Predictor, scene: Scene, image: ImageInput, subject: int, target: int, best: int = 4
) -> Figure:
    """Draw the objects at the indices `subject` and `target`, as in LPGA's Figure 3.

    The bars show their `best` predicates, and those that the scene gives them.
    """
    scores = _score_pair(_build_predictor(head, scene), Example(scene, to_lazy_image(image)), subject, target)
    scene_predicates = [
        row.predicate for row in rank_relations(scene) if (row.subject, row.object) == (subject, target)
    ]
    names = [name for rank, name in enumerate(scores) if rank < best or name in scene_predicates[:best]]
    diagram = build_pair_diagram(scene, subject, target)
    frame = Frame.from_image(scene, image, 360)
    subject_label, object_label = diagram.objects[subject], diagram.objects[target]
    diagram.arrows[subject, target] = Label(("?",), subject_label.color)

    # Points and sizes are complex numbers, x + y * 1j.
    row_heights = [LINE_HEIGHT * len(wrap_text(name)) + 20 for name in names]
    list_height = subject_label.size.imag + object_label.size.imag + sum(row_heights) + MARGIN
    height = max(frame.size.imag, list_height + 2 * MARGIN)
    canvas = Canvas(complex(frame.size.real + BAR_WIDTH + 2 * MARGIN, height))
    frame._replace(origin=0.5j * (height - frame.size.imag)).draw(canvas, image, diagram)
    cursor = complex(frame.size.real + MARGIN, (height - list_height) / 2)
    canvas.draw_label(subject_label, cursor + subject_label.size / 2)
    cursor += 1j * (subject_label.size.imag + MARGIN / 2)
    for name, row_height in zip(names, row_heights, strict=True):
        for line_number, line in enumerate(wrap_text(name), 1):
            canvas.draw_text(line, cursor + 1j * LINE_HEIGHT * line_number)
        bar_origin = cursor + 1j * (row_height - 15)
        canvas.draw_text(format_score(scores[name]), bar_origin + BAR_WIDTH - 5j, ha="right")
        for length, color in ((1, BAR_BACKGROUND), (min(1, scores[name]), subject_label.color)):
            canvas.draw_rectangle(
                (bar_origin, bar_origin + BAR_WIDTH * length + 8j), BOXES, color=color, linewidth=0
            )
        cursor += 1j * row_height
    canvas.draw_label(object_label, cursor + 0.5j * MARGIN + object_label.size / 2)
    return canvas.figure


@render_to_image
def draw_attention(
    head: PredictMixin | Predictor, scene: Scene, image: ImageInput, subject: int, target: int
) -> Figure:
    """Draw RVL-BERT's mask for each name (its Figure 5), or LPGA's spatial mask for each top predicate."""
    predictor = _build_predictor(head, scene)
    backend, task = predictor.backend, predictor.task
    if not (isinstance(backend, RelationModule) and backend.has_attention_maps):
        raise InputError(
            f"This {backend.name} model has no attention maps. They need rvl_bert or lpga, with pixels."
        )
    example = Example(scene, to_lazy_image(image))
    predicate_ids = [task.predicate_ids[name] for name in _score_pair(predictor, example, subject, target)]
    query = task.build_single_pair_query(example, subject, target, predicate_ids[:1])
    with torch.no_grad(), use_eval_mode(backend), predictor.autocast():
        maps = backend.compute_attention_maps(
            predictor.build_batch([query]), predicate_ids[:MAX_ATTENTION_MAPS]
        )
    diagram = build_pair_diagram(scene, subject, target)
    frame = Frame.from_image(scene, image, 260)
    layout = frame.compute_layout(diagram)
    stride = frame.size.real + MARGIN / 2
    canvas = Canvas(complex(len(maps) * stride - MARGIN / 2, frame.size.imag) + CAPTION_SIZE, zoom=1.5)
    for index, (title, mask, box) in enumerate(maps):
        frame = frame._replace(origin=index * stride)
        frame.draw(canvas, example.photo, diagram, layout)
        canvas.paste_image(
            _render_heatmap(mask.float().cpu().numpy(), box, frame.scene.size), frame.get_corners(box)
        )
        canvas.draw_text(
            title[:36], frame.origin + frame.size.real / 2 + 1j * (frame.size.imag + 13), ha="center"
        )
    return canvas.figure


def _render_heatmap(mask: np.ndarray, box: Sequence[float], image_size: tuple[float, float]) -> Image.Image:
    """Render the part of the mask's `box` that lies within the image."""
    corners = np.reshape(box, (2, 2))
    visible = (corners.clip(0, image_size) - corners[0]) / np.ptp(corners, 0).clip(1e-6) * mask.shape[::-1]
    levels = Image.fromarray((mask - mask.min()) / (np.ptp(mask) or 1))
    levels = levels.transform((128, 128), Image.Transform.EXTENT, visible.ravel(), Image.Resampling.BILINEAR)
    return Image.fromarray(colormaps["inferno"](np.asarray(levels), alpha=0.6, bytes=True))


def build_picture_writer(
    predictor: Predictor, kinds: bool | Sequence[str], directory: Path
) -> Callable[[Example, str], tuple[str, ...]]:
    """Return a function that draws a scene and its best relation under a file stem, and names the files."""
    has_attention_maps = (
        isinstance(predictor.backend, RelationModule) and predictor.backend.has_attention_maps
    )
    available_kinds = [kind for kind in PICTURE_KINDS if kind != "attention" or has_attention_maps]
    requested_kinds = (
        available_kinds if isinstance(kinds, bool) else [kinds] if isinstance(kinds, str) else list(kinds)
    )
    available_kinds = [*available_kinds, "svg"]  # only on request
    if not set(requested_kinds) <= set(available_kinds):
        raise InputError(
            f"pictures={requested_kinds}: this model can draw {available_kinds}. Choose among those."
        )

    def write_pictures(example: Example, stem: str) -> tuple[str, ...]:
        scene, image = example.scene, example.photo
        file_names = []
        directory.mkdir(exist_ok=True)
        for kind in requested_kinds:
            if kind == "svg":
                file_names.append(f"{stem}.graph.svg")
                save_graph_svg(scene, directory / file_names[-1])
                continue
            picture: Image.Image
            if kind in ("scene", "graph"):
                picture = draw_scene(scene, image) if kind == "scene" else draw_graph(scene)
            elif scene.relations:
                draw = draw_pair if kind == "pair" else draw_attention
                best_relation = rank_relations(scene)[0]
                picture = draw(predictor, scene, image, best_relation.subject, best_relation.object)
            else:
                continue
            file_names.append(f"{stem}.{kind}.png")
            picture.save(directory / file_names[-1], compress_level=3)
        return tuple(file_names)

    return write_pictures
