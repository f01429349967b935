"""Drawings of scenes. Each `draw_*` function returns a PIL image.

Points and sizes are complex numbers, as `vrdzoo.report.layout` describes.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from msgspec.structs import replace

from vrdzoo.files import AnyPath
from vrdzoo.report.canvas import render_to_image, use_plot_style
from vrdzoo.report.diagram import (
    DEFAULT_RELATION_COUNT,
    GREEN,
    ORANGE,
    Diagram,
    build_diagram,
    build_object_labels,
    rank_relations,
)
from vrdzoo.report.drawing_canvas import Canvas
from vrdzoo.report.image_layout import compute_image_layout
from vrdzoo.report.layout import Corners, Layout, clip_points, compute_distance_to_box
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import ImageSource, LazyImage
from vrdzoo.structures.scene import Scene
from vrdzoo.structures.validation import fill_size

type ImageInput = ImageSource | LazyImage | None  # a path, a PIL image, a tensor, a LazyImage or no image

CAPTION_SIZE = 18j  # the height that a caption adds to a canvas
CAPTION_CHARACTER_WIDTH = 6
MAX_ELONGATION = 1.8  # the longer side of a frame, relative to the side of a square of its nominal area
FRAME_SIDE = 540
MIN_BOX_DIAGONAL = 100  # of the median drawn box; a label is about 80 wide
MAX_BOX_ENLARGEMENT = 1.6
BOX_INSET = 2 + 2j  # per earlier box at the same position
SAMPLE_FRAME_SIZE = 460 + 345j  # of each image in the sample grid
SAMPLE_MARGIN = 6 + 6j
SAMPLE_RELATION_COUNT = 8


def to_lazy_image(image: ImageInput) -> LazyImage:
    """Wrap `image` in a LazyImage. None becomes an empty path, which is drawn as a gray rectangle."""
    if isinstance(image, LazyImage):
        return image
    return LazyImage("" if image is None else image)


class Frame(NamedTuple):
    """A rectangular region of a canvas, with the image of `scene` scaled to fit and centered in it."""

    scene: Scene
    size: complex
    origin: complex = 0  # the top left corner on the canvas

    @classmethod
    def from_image(cls, scene: Scene, image: ImageInput, side: float) -> "Frame":
        """Create a frame with the image's aspect ratio and an area of `side` squared.

        A very elongated image is scaled down and gets margins, which leave space for its labels.
        """
        # `fill_size` modifies the scene, so copy it. It reads the image only if `scene.image` is not None.
        scene = replace(scene, image="")
        fill_size(scene, to_lazy_image(image))
        width, height = scene.size
        scale = side * min(1 / math.sqrt(width * height), MAX_ELONGATION / max(width, height))
        frame_width = max(width * scale, side / 2)
        frame_height = max(height * scale, side / 2)
        return cls(scene, complex(frame_width, frame_height))

    def get_corners(self, box: Sequence[float] | None = None) -> Corners:
        """Clip `box` (x0, y0, x1, y1 in pixels) to the image, and convert it to canvas coordinates.

        The default is the full image.
        """
        image_size = complex(*self.scene.size)
        scale = min(self.size.real / image_size.real, self.size.imag / image_size.imag)
        box_corners = np.array(box or (0, 0, *self.scene.size), float).view(complex)
        box_corners = clip_points(box_corners, 0j, image_size)
        frame_center = self.origin + self.size / 2
        top_left, bottom_right = frame_center + (box_corners - image_size / 2) * scale
        return top_left, bottom_right

    def compute_layout(self, diagram: Diagram) -> Layout:
        """Position the labels and arrows of `diagram`, relative to the frame's origin."""
        frame_at_zero = self._replace(origin=0)
        boxes = {index: frame_at_zero.get_corners(self.scene.objects[index].box) for index in diagram.objects}
        return compute_image_layout(diagram, boxes, self.size)

    def draw(self, canvas: Canvas, image: ImageInput, diagram: Diagram, layout: Layout | None = None) -> None:
        """Draw `image` with the boxes, labels and arrows of `diagram`. `layout` is computed if None."""
        layout = layout or self.compute_layout(diagram)
        canvas.draw_image(to_lazy_image(image), self.get_corners())
        earlier_boxes: list[Corners] = []
        for index, label in diagram.objects.items():
            box = self.get_corners(self.scene.objects[index].box)
            if index in layout.objects:
                label_center = self.origin + layout.objects[index]
                if compute_distance_to_box(label_center, label.size, box) > 1:
                    nearest_box_point = complex(clip_points(label_center, *box))
                    canvas.draw_leader_line(label_center, nearest_box_point, label.color)
            canvas.draw_box(_inset_duplicate_box(box, earlier_boxes), label.color)
            earlier_boxes.append(box)
        canvas.draw_diagram(diagram, layout, self.origin)


def _inset_duplicate_box(box: Corners, earlier_boxes: Sequence[Corners]) -> Corners:
    """Shrink `box` slightly if its outline would hide that of an earlier box."""
    top_left, bottom_right = box
    duplicate_count = sum(
        abs(top_left - other_top_left) + abs(bottom_right - other_bottom_right) < 3
        for other_top_left, other_bottom_right in earlier_boxes
    )
    inset = BOX_INSET * min(3, duplicate_count)
    return top_left + inset, bottom_right - inset


def _compute_box_enlargement(frame: Frame, diagram: Diagram) -> float:
    """Return how much to enlarge an image of small objects, so that their labels fit beside them."""
    corners = [frame.get_corners(frame.scene.objects[index].box) for index in diagram.objects]
    diagonals = [abs(bottom_right - top_left) for top_left, bottom_right in corners]
    median_diagonal = max(1, np.median(diagonals or [MIN_BOX_DIAGONAL]))
    return float(np.clip(MIN_BOX_DIAGONAL / median_diagonal, 1, MAX_BOX_ENLARGEMENT))


@render_to_image
def draw_scene(scene: Scene, image: ImageInput, top: int = DEFAULT_RELATION_COUNT) -> Figure:
    """Draw the image with an arrow from subject to object for each of the highest-scoring relations.

    Args:
        scene: The objects and relations. Boxes are (x0, y0, x1, y1) in pixels.
        image: A path, a PIL image or a tensor. None, or an unreadable file, gives a gray background.
        top: The maximum number of relations to draw.

    Returns:
        An RGB PIL image.

    Example:
        >>> draw_scene(head.predict("street.jpg"), "street.jpg").save("scene.png")
    """
    diagram = build_diagram(scene, top)
    enlargement = max(1, len(diagram.arrows) / DEFAULT_RELATION_COUNT) ** 0.4  # More arrows need more space.
    box_enlargement = _compute_box_enlargement(
        Frame.from_image(scene, image, FRAME_SIDE * enlargement), diagram
    )
    frame = Frame.from_image(scene, image, FRAME_SIDE * enlargement * box_enlargement)
    layout = frame.compute_layout(diagram)
    caption = _describe_omissions(scene, diagram, layout)
    canvas = Canvas(frame.size + CAPTION_SIZE if caption else frame.size, zoom=2 / box_enlargement**0.5)
    frame.draw(canvas, image, diagram, layout)
    canvas.draw_caption(caption, 1j * frame.size.imag)
    return canvas.figure


@render_to_image
def draw_graph(scene: Scene, top: int = DEFAULT_RELATION_COUNT) -> Figure:
    """Draw the relations that `draw_scene` draws, in the same colors, as a graph without the image.

    Args:
        scene: The objects and relations.
        top: The maximum number of relations to draw.

    Returns:
        An RGB PIL image.

    Example:
        >>> draw_graph(head.predict("street.jpg"), top=5).save("graph.png")
    """
    return _build_graph_figure(scene, top, zoom=2)


def save_graph_svg(scene: Scene, path: AnyPath, top: int = DEFAULT_RELATION_COUNT) -> None:
    """Write the graph of `draw_graph` as an SVG file, whose labels are text.

    Example:
        >>> save_graph_svg(head.predict("street.jpg"), "graph.svg")
    """
    with use_plot_style():
        figure = _build_graph_figure(scene, top, zoom=1)  # an SVG has one unit per point
        figure.savefig(Path(path), format="svg", metadata={"Date": None, "Creator": None})


def _build_graph_figure(scene: Scene, top: int, zoom: float) -> Figure:
    # Imported here, so that `vrdzoo inspect` does not load Graphviz and networkx.
    from vrdzoo.report.graph_layout import compute_graph_layout

    diagram = build_diagram(scene, top)
    layout = compute_graph_layout(diagram)
    caption = _describe_omissions(scene, diagram, layout)
    width = max(layout.size.real, CAPTION_CHARACTER_WIDTH * len(caption))
    size = complex(width, layout.size.imag)
    canvas = Canvas(size + CAPTION_SIZE if caption else size, zoom)
    canvas.draw_diagram(diagram, layout)
    canvas.draw_caption(caption, 1j * layout.size.imag)
    return canvas.figure


@render_to_image
def draw_sample_grid(examples: Sequence[Example], columns: int = 3) -> Figure:
    """Draw `examples` in a grid, each with its first relations. Other objects get a thin gray outline."""
    cell_size = SAMPLE_FRAME_SIZE + CAPTION_SIZE + 2 * SAMPLE_MARGIN
    row_count = math.ceil(len(examples) / columns)
    column_count = min(columns, len(examples))
    canvas = Canvas(complex(column_count * cell_size.real, row_count * cell_size.imag), zoom=1.25)
    for index, example in enumerate(examples):
        scene = example.scene
        row, column = divmod(index, column_count)
        cell_origin = complex(column * cell_size.real, row * cell_size.imag)
        frame = Frame(scene, SAMPLE_FRAME_SIZE, cell_origin + SAMPLE_MARGIN)
        canvas.draw_outlines([frame.get_corners(scene_object.box) for scene_object in scene.objects])
        frame.draw(canvas, example.photo, build_diagram(scene, SAMPLE_RELATION_COUNT))
        counts = f"objects: {len(scene.objects):,}, relations: {len(rank_relations(scene)):,}"
        canvas.draw_caption(f"{scene.name[-36:]} ({counts})", frame.origin + 1j * SAMPLE_FRAME_SIZE.imag)
    return canvas.figure


@render_to_image
def draw_boxed_pair(scene: Scene, image: ImageInput, subject_index: int, object_index: int) -> Figure:
    """Draw a thumbnail with the subject's box in green and the object's box in orange."""
    frame = Frame(scene, 300 + 240j)
    canvas = Canvas(frame.size, zoom=1.1)
    labels = build_object_labels(scene, (subject_index, object_index), colors=(GREEN, ORANGE))
    frame.draw(canvas, image, Diagram(objects=labels, arrows={}))
    return canvas.figure


def _describe_omissions(scene: Scene, diagram: Diagram, layout: Layout) -> str:
    """Return a caption about arrows or objects that the viewer would expect but that are not drawn, or ""."""
    omitted_arrow_count = len(diagram.arrows) - len(layout.arrows)
    if omitted_arrow_count:
        return f"no room for {omitted_arrow_count} of {len(diagram.arrows)} arrows"
    if not diagram.arrows and len(layout.objects) < len(scene.objects):
        return f"{len(layout.objects)} of {len(scene.objects):,} objects"
    return "" if scene.objects else "no objects"
