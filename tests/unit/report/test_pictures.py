"""Scene drawings, checked through the Matplotlib artists that are rendered. Coordinates are in pixels."""

import subprocess
import sys
from functools import partial
from itertools import combinations, permutations
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Polygon, Rectangle
from matplotlib.text import Text
from matplotlib.transforms import Bbox
from msgspec.structs import replace
from PIL import Image
from support import build_scene, write_lines

from vrdzoo import InputError
from vrdzoo.inference.selection import TripletSelection
from vrdzoo.report.diagram import build_diagram
from vrdzoo.report.drawing_canvas import ARROWS
from vrdzoo.report.explanations import draw_pair
from vrdzoo.report.pictures import draw_graph, draw_sample_grid, draw_scene
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.scene import Object, Relation, Scene, Vocabulary


class RenderedLabel(NamedTuple):
    text: str
    bbox: Bbox
    color: str


class Drawing:
    """The labels, boxes and arrows of a rendered figure."""

    def __init__(self, figure):
        self.bbox = figure.bbox
        self.text_artists = select_by_type(figure.artists, Text)
        self.texts = [artist.get_text() for artist in self.text_artists]
        self.labels = [self._read_label(patch) for patch in select_by_type(figure.artists, FancyBboxPatch)]
        self.boxes = [patch for patch in select_by_type(figure.artists, Rectangle) if not patch.get_fill()]
        arrow_artists = [artist for artist in figure.artists if artist.zorder == ARROWS]
        lines = select_by_type(arrow_artists, Line2D)
        self.shafts = [line.get_transform().transform(line.get_xydata()) for line in lines]
        # Each arrowhead also has a translucent outline, which is skipped.
        arrowheads = [head for head in select_by_type(arrow_artists, Polygon) if head.get_alpha() is None]
        self.tips = [head.get_verts()[0] for head in arrowheads]

    def _read_label(self, patch):
        bbox = patch.get_window_extent()
        lines = []
        for artist in self.text_artists:
            anchor = artist.get_transform().transform(artist.get_position())
            if bbox.contains(*anchor):
                lines.append(artist.get_text())
        return RenderedLabel(" ".join(lines), bbox, to_hex(patch.get_edgecolor()))

    def find_nearest_label(self, point):
        """Return the text of the label closest to `point`."""

        def compute_distance(label):
            nearest_point = point.clip(label.bbox.min, label.bbox.max)
            return np.hypot(*(point - nearest_point))

        return min(self.labels, key=compute_distance).text

    def find_crossed_labels(self, shaft):
        """Return the texts of the labels that the polyline `shaft` passes through."""
        points = np.linspace(shaft[:-1], shaft[1:], 8).reshape(-1, 2)
        return {label.text for label in self.labels if label.bbox.padded(-2).count_contains(points)}


def select_by_type(artists, artist_type):
    return [artist for artist in artists if type(artist) is artist_type]


@pytest.fixture
def capture_drawing(monkeypatch):
    """Return a function that calls a `draw_*` function and returns the `Drawing` that it rendered."""
    drawings = []
    original_draw = FigureCanvasAgg.draw

    def draw_and_record(canvas):
        original_draw(canvas)
        drawings.append(Drawing(canvas.figure))

    def capture(draw, *args, **kwargs):
        draw(*args, **kwargs)
        return drawings[-1]

    monkeypatch.setattr(FigureCanvasAgg, "draw", draw_and_record)
    return capture


def build_scene_from_boxes(boxes, pairs, size=(640, 480), label="thing {}", predicate="p{}"):
    """`label` and `predicate` are templates, formatted with the index of each object and relation."""
    objects = [Object(label.format(index), tuple(box)) for index, box in enumerate(boxes)]
    relations = [
        Relation(subject_index, predicate.format(index), object_index)
        for index, (subject_index, object_index) in enumerate(pairs)
    ]
    width, height = size
    return Scene(id="a", width=width, height=height, objects=objects, relations=relations)


def build_random_scene(seed, object_count=7, size=(640, 480), relation_count=10):
    """Return a scene whose boxes overlap heavily in the middle of the image."""
    rng = np.random.default_rng(seed)
    relative_corners = np.sort(rng.uniform(0.2, 0.8, (object_count, 2, 2)), axis=1)
    boxes = (relative_corners * size).reshape(-1, 4).tolist()
    pair_indices = rng.choice(object_count * object_count, relation_count, replace=False)
    pairs = [divmod(int(pair_index), object_count) for pair_index in pair_indices]
    return build_scene_from_boxes(boxes, pairs, size)


SCENES = {
    **{f"random {seed}": build_random_scene(seed) for seed in range(3)},
    "portrait": build_random_scene(3, size=(300, 900)),
    "panorama": build_random_scene(4, size=(4000, 500)),
    "1000 objects": build_random_scene(5, object_count=1000),
    "identical boxes": build_scene_from_boxes(
        [(200, 150, 400, 330)] * 3, [*permutations(range(3), 2), (0, 0)]
    ),
    "nested boxes": build_scene_from_boxes(
        [(inset, inset, 480 - inset, 480 - inset) for inset in (0, 200, 230, 240)], [(0, 1), (1, 2), (3, 2)]
    ),
    "long labels": build_scene_from_boxes(
        [(0, 0, 90, 90), (50, 50, 700, 500)],
        [(0, 1), (1, 0)],
        label="a " * 48 + "{}",
        predicate="to " * 32 + "{}",
    ),
}
DRAW_FUNCTIONS = {"scene": partial(draw_scene, image=None), "graph": draw_graph}
parametrize_scene = pytest.mark.parametrize("scene", SCENES.values(), ids=SCENES)
parametrize_draw = pytest.mark.parametrize("draw", DRAW_FUNCTIONS.values(), ids=DRAW_FUNCTIONS)


def assert_labels_are_legible(drawing):
    """Assert that no labels overlap, and that all are inside the figure."""
    label_pairs = combinations(drawing.labels, 2)
    assert not [
        (first.text, second.text) for first, second in label_pairs if first.bbox.overlaps(second.bbox)
    ]
    assert all(drawing.bbox.padded(1).count_contains(label.bbox.corners()) == 4 for label in drawing.labels)


@parametrize_scene
@parametrize_draw
def test_each_arrow_runs_from_subject_through_predicate_to_object(capture_drawing, draw, scene):
    drawing = capture_drawing(draw, scene)
    assert_labels_are_legible(drawing)
    for relation, shaft, tip in zip(scene.relations, drawing.shafts, drawing.tips, strict=True):
        subject_label, predicate, object_label = scene.triplet(relation)
        assert drawing.find_nearest_label(shaft[0]) == subject_label
        assert drawing.find_nearest_label(tip) == object_label
        assert predicate in drawing.find_crossed_labels(shaft)


@parametrize_scene
def test_graph_edge_crosses_only_its_predicate_label(capture_drawing, scene):
    drawing = capture_drawing(draw_graph, scene)
    crossed_labels = [drawing.find_crossed_labels(shaft) for shaft in drawing.shafts]
    assert crossed_labels == [{relation.predicate} for relation in scene.relations]


def test_scene_arrow_bends_around_other_object_labels(capture_drawing):
    collinear_boxes = [(left, 240, left + 1, 241) for left in range(20, 640, 100)]
    scene = build_scene_from_boxes(collinear_boxes, [(0, 6), (1, 2), (3, 4), (5, 4)])
    drawing = capture_drawing(draw_scene, scene, None)
    assert drawing.find_crossed_labels(drawing.shafts[0]) == {"p0"}


def test_arrows_that_do_not_fit_are_omitted_and_counted_in_the_caption(capture_drawing):
    pairs = [(index, index + 10) for index in range(10)]
    scene = build_scene_from_boxes([(0, 0, 1, 1)] * 20, pairs, label="W" * 90 + "{}")
    drawing = capture_drawing(draw_scene, scene, None)
    assert_labels_are_legible(drawing)
    assert f"no room for {10 - len(drawing.shafts)} of 10 arrows" in drawing.texts


def test_object_has_the_same_color_in_its_box_its_label_and_the_graph(capture_drawing):
    scene = build_random_scene(0, object_count=30)
    scene_drawing = capture_drawing(draw_scene, scene, None)
    graph_drawing = capture_drawing(draw_graph, scene)
    colors_by_text = {label.text: label.color for label in scene_drawing.labels}
    assert colors_by_text == {label.text: label.color for label in graph_drawing.labels}
    object_colors = [color for text, color in colors_by_text.items() if text.startswith("thing")]
    assert len(set(object_colors)) == len(object_colors)
    box_colors = {to_hex(box.get_edgecolor()) for box in scene_drawing.boxes}
    assert box_colors - {"#ffffff"} == set(object_colors)


@pytest.mark.parametrize("size", [(640, 480), (None, None)])
def test_box_is_aligned_with_the_pixels_of_its_object(capture_drawing, size):
    red = (255, 0, 0)
    object_box = (40, 60, 300, 200)
    image = Image.new("RGB", (640, 480), "black")
    image.paste(red, object_box)
    scene = build_scene_from_boxes([object_box], [], size)

    is_red = (np.array(draw_scene(scene, image)) == red).all(axis=2)
    rows, columns = is_red[::-1].nonzero()  # Matplotlib's y axis points up.
    drawn_box = capture_drawing(draw_scene, scene, image).boxes[0].get_window_extent()
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx(drawn_box.extents, abs=6)


@parametrize_draw
def test_top_relations_of_a_pair_share_one_arrow(capture_drawing, draw):
    scene = build_random_scene(0, object_count=2, relation_count=0)
    scene.relations = [
        Relation(0, "near", 1, 0.004),
        Relation(1, "has", 0, 0.001),
        Relation(0, "on", 1, 0.9),
        Relation(0, "in", 1, 0.2, holds=False),
    ]
    drawing = capture_drawing(draw, scene, top=3)
    crossed_labels = [drawing.find_crossed_labels(shaft) for shaft in drawing.shafts]
    assert crossed_labels == [{"on 0.90 ✗ in 0.20 near 0.0040"}]


@parametrize_draw
def test_labels_are_not_parsed_as_markup(capture_drawing, draw):
    template = '$\\no$ <b>"\\N {}'
    boxes = [(0, 0, 90, 90), (300, 300, 400, 400)]
    scene = build_scene_from_boxes(boxes, [(0, 1)], label=template, predicate="$_$")
    drawing = capture_drawing(draw, scene)
    assert {label.text for label in drawing.labels} == {template.format(0), template.format(1), "$_$"}


@parametrize_draw
def test_scene_without_relations_labels_the_highest_scoring_objects(capture_drawing, draw):
    scene = build_random_scene(0, object_count=1000, relation_count=0)
    scene.objects[700].score = 0.9
    drawing = capture_drawing(draw, scene)
    assert_labels_are_legible(drawing)
    assert {"thing 700", "20 of 1,000 objects"} < set(drawing.texts)
    assert "no objects" in capture_drawing(draw, build_scene_from_boxes([], [])).texts


@parametrize_draw
def test_drawing_is_deterministic(draw):
    first_image = draw(build_random_scene(0))
    draw(build_random_scene(1))
    repeated_image = draw(build_random_scene(0))
    assert first_image.tobytes() == repeated_image.tobytes()


def test_missing_image_gives_a_gray_background(tmp_path):
    assert draw_scene(build_random_scene(0), tmp_path / "missing.jpg").getpixel((5, 5)) == (232, 232, 232)


def test_sample_grid_shows_several_relations_of_each_image(capture_drawing):
    examples = [Example(build_random_scene(seed, relation_count=5), LazyImage("")) for seed in range(4)]
    drawing = capture_drawing(draw_sample_grid, examples)
    assert_labels_are_legible(drawing)
    assert len(drawing.shafts) == 20


def test_inspect_does_not_import_torch():
    code = "import sys, vrdzoo.workflows.inspect; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("task", "has_annotations", "balance"),
    [("rank", False, 0), ("rank", False, 1), ("judge", False, 0), ("judge", True, 0)],
)
def test_draw_pair_shows_the_same_scores_as_draw_scene(capture_drawing, tiny, task, has_annotations, balance):
    head = tiny.head("language_boxes", Vocabulary(("thing",), ("p0", "near", "under"), task)).eval()
    head.balance = balance
    head.predicate_counts[0] = 30
    scene = build_random_scene(0, object_count=3, relation_count=0)
    if has_annotations:
        scene.relations = [Relation(0, predicate, 1) for predicate in head.task.predicates]
    for scene_object, score in zip(scene.objects, (0.9, 0.6, 0.7), strict=True):
        scene_object.score = score
    (scene,) = head.build_predictor().predict_examples([Example(scene, LazyImage(""))], TripletSelection(k=3))
    scene.relations = [
        relation for relation in scene.relations if (relation.subject, relation.object) == (0, 1)
    ]

    predicate_label = capture_drawing(draw_scene, scene, None).labels[0]
    expected_text = predicate_label.text.replace("✗ ", "")
    assert len(expected_text.split()) == 6  # three predicates, each with its score
    # With one relation in the scene, `draw_pair` must recompute the same scores for the other two.
    for relation_count in (3, 1):
        truncated_scene = replace(scene, relations=scene.relations[:relation_count])
        pair_drawing = capture_drawing(draw_pair, head, truncated_scene, None, 0, 1)
        assert expected_text in " ".join(pair_drawing.texts)
    with pytest.raises(InputError, match=r"no pair \(0, 3\)"):
        draw_pair(head, scene, None, 0, 3)


def test_objects_are_numbered_by_their_index_and_a_mirrored_relation_is_drawn_once():
    objects = [
        Object(label, (30 * index, 0, 30 * index + 20, 20))
        for index, label in enumerate(["cup", "dog", "cup"])
    ]
    rows = [
        (0, "next to", 2),
        (2, "next to", 0),
        (1, "above", 0),
        (0, "under", 1),
        (1, "behind", 2),
        (2, "behind", 1),
    ]
    relations = [Relation(*row, score=0.9 - 0.1 * rank) for rank, row in enumerate(rows)]
    diagram = build_diagram(Scene(objects=objects, relations=relations), top=4)
    assert {index: label.lines[0] for index, label in diagram.objects.items()} == {
        0: "cup 0",
        1: "dog",
        2: "cup 2",
    }
    assert list(diagram.arrows) == [(0, 2), (1, 0), (1, 2), (2, 1)]


def test_the_svg_graph_keeps_labels_as_text(vrdzoo, checkpoints):
    labels = ["<script>&", "$a$ --> b"]
    write_lines("in.jsonl", [build_scene("a", [], labels)])
    vrdzoo("predict", f"checkpoint={checkpoints('boxes')}", "input=in.jsonl", "pictures=[svg]", "output=out")
    elements = list(ElementTree.parse("out/pictures/a.graph.svg").iter())
    assert set(labels) < {element.text for element in elements if element.tag.endswith("}text")}
    assert not any(element.tag.endswith("script") for element in elements)
