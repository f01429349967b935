"""A drawing canvas on a Matplotlib figure, with primitives for images, boxes, labels and arrows.

Points and sizes are complex numbers, as `vrdzoo.report.layout` describes. `**style` arguments are passed to
the Matplotlib artist.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Polygon, Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.text import Text
from matplotlib.transforms import Affine2D
from PIL import Image

from vrdzoo.errors import InputError
from vrdzoo.report.diagram import FONT_SIZE, LINE_HEIGHT, Diagram, Label
from vrdzoo.report.layout import Corners, Layout
from vrdzoo.structures.image import LazyImage

BOX_LINE_WIDTH = 1.8
ARROW_LINE_WIDTH = 2.1
# The tip, a barb, the notch and the other barb of an arrowhead that points right.
ARROWHEAD_VERTICES = np.array([0, -11 + 4.6j, -8.5, -11 - 4.6j])
NOTCH_INDEX = 2
WHITE_OUTLINE = [withStroke(linewidth=ARROW_LINE_WIDTH + 1.3, foreground="white", alpha=0.9)]
BACKGROUND, IMAGES, BOXES, ARROWS, LABELS = range(5)  # the layers' z-orders, from back to front


class Canvas:
    """A canvas whose coordinates are points (1/72 in) from its top left corner."""

    def __init__(self, size: complex, zoom: float = 2) -> None:
        """Create a white canvas of `size` points, rendered at `zoom` pixels per point."""
        self.zoom = zoom
        pixel_width = round(size.real * zoom)
        self.pixel_height = round(size.imag * zoom)
        dpi = 72 * zoom
        self.figure = Figure((pixel_width / dpi, self.pixel_height / dpi), dpi)
        self.figure.set_layout_engine("none")
        # From canvas points to Matplotlib's pixels, whose y axis points up.
        self.transform = Affine2D().scale(zoom, -zoom).translate(0, self.pixel_height)

    def draw_text(self, text: str, at: complex, size: float = FONT_SIZE, **style: Any) -> None:
        """Draw `text` in font size `size`, anchored on its baseline at the point `at`."""
        self._add_artist(Text(at.real, at.imag, text, size=size, **style), LABELS)

    def draw_caption(self, text: str, top_left: complex) -> None:
        """Draw a line of small gray text."""
        self.draw_text(text, top_left + 4 + 12j, size=9, color="#555555")

    def draw_outlines(self, boxes: list[Corners]) -> None:
        """Outline `boxes` in gray, as a single line with NaN gaps, which is fast for any number of boxes."""
        top_lefts, bottom_rights = np.array(boxes, complex).reshape(-1, 2).T
        top_rights = bottom_rights.real + 1j * top_lefts.imag
        bottom_lefts = top_lefts.real + 1j * bottom_rights.imag
        gaps = top_lefts * np.nan
        points = np.column_stack([top_lefts, top_rights, bottom_rights, bottom_lefts, top_lefts, gaps])
        self._draw_line(points.ravel(), "#9a9a9a", BOXES, linewidth=0.8)

    def draw_box(self, corners: Corners, color: str) -> None:
        """Draw a bounding box over a wider white one, so that it is visible on any image."""
        self.draw_rectangle(
            corners, BOXES, fill=False, color="white", alpha=0.55, linewidth=BOX_LINE_WIDTH + 1.2
        )
        self.draw_rectangle(corners, BOXES, fill=False, color=color, linewidth=BOX_LINE_WIDTH)

    def draw_leader_line(self, start: complex, end: complex, color: str) -> None:
        """Join a label to its box. The line ends in a dot, which distinguishes it from a relation's arrow."""
        self._draw_line(
            np.array([start, end]),
            color,
            BOXES,
            path_effects=WHITE_OUTLINE,
            linewidth=BOX_LINE_WIDTH,
            marker="o",
            markersize=3.5,
            markevery=[1],
        )

    def draw_rectangle(self, corners: Corners, layer: int, **style: Any) -> None:
        """Draw a rectangle with z-order `layer`."""
        top_left, bottom_right = corners
        size = bottom_right - top_left
        self._add_artist(Rectangle((top_left.real, top_left.imag), size.real, size.imag, **style), layer)

    def draw_image(self, image: LazyImage, corners: Corners) -> None:
        """Load `image` and scale it to `corners`. If it is unreadable, the rectangle stays gray."""
        self.draw_rectangle(corners, BACKGROUND, color="#e8e8e8", linewidth=0)
        top_left, bottom_right = corners
        pixel_size = (bottom_right - top_left) * self.zoom
        min_resolution = max(1, round(max(pixel_size.real, pixel_size.imag)))
        with suppress(InputError):
            self.paste_image(image.open(at_least=min_resolution), corners)

    def paste_image(self, image: Image.Image, corners: Corners) -> None:
        """Resize `image` to the rectangle `corners`, and draw it there."""
        left, top = self._round_to_pixels(corners[0])
        right, bottom = self._round_to_pixels(corners[1])
        resized = image.resize((max(1, right - left), max(1, bottom - top)), reducing_gap=2)
        pixels = np.array(resized.convert("RGBA"))
        self._add_artist(_PixelArtist(pixels, left, self.pixel_height - bottom), IMAGES)

    def draw_diagram(self, diagram: Diagram, layout: Layout, origin: complex = 0) -> None:
        """Draw the arrows and labels of `diagram` at their positions in `layout`, offset by `origin`."""
        for pair, route in layout.arrows.items():
            label = diagram.arrows[pair]
            self._draw_arrow(origin + route.path, label.color, is_dashed=label.is_negative)
            self.draw_label(label, origin + route.label_center)
        for index, center in layout.objects.items():
            self.draw_label(diagram.objects[index], origin + center)

    def draw_label(self, label: Label, center: complex) -> None:
        """Draw an object label as a filled rectangle, or a predicate label as a white rounded one."""
        is_object_label = label.weight == "bold"
        fill_color = label.color if is_object_label else "white"
        text_color = "white" if is_object_label else "#1a1a1a"
        corner_radius = 2 if is_object_label else 8
        size = label.size
        top_left = center - size / 2
        background = FancyBboxPatch(
            (top_left.real, top_left.imag),
            size.real,
            size.imag,
            f"round,pad=0,rounding_size={corner_radius}",
            facecolor=fill_color,
            edgecolor=label.color,
            linewidth=1,
        )
        self._add_artist(background, LABELS)
        middle_index = (len(label.lines) - 1) / 2
        for line_index, line in enumerate(label.lines):
            baseline_offset = (line_index - middle_index) * LINE_HEIGHT + 0.3 * FONT_SIZE
            self.draw_text(
                line, center + 1j * baseline_offset, ha="center", color=text_color, weight=label.weight
            )

    def _draw_arrow(self, path: np.ndarray, color: str, is_dashed: bool) -> None:
        """Draw a line along the points of `path`, with an arrowhead whose tip is the last point."""
        tip = path[-1]
        # The shaft stops at the notch of the arrowhead, so that it does not blunt the tip.
        is_behind_head = abs(path - tip) > abs(ARROWHEAD_VERTICES[NOTCH_INDEX])
        last_shaft_index = np.flatnonzero(is_behind_head).max(initial=0)
        shaft = path[: last_shaft_index + 1]
        rotation = np.exp(1j * np.angle(tip - shaft[-1]))
        head = tip + ARROWHEAD_VERTICES * rotation
        head_xy = np.column_stack([head.real, head.imag])

        self._add_artist(Polygon(head_xy, color="white", alpha=0.9, linewidth=1.8, joinstyle="round"), ARROWS)
        self._draw_line(
            np.append(shaft, head[NOTCH_INDEX]),
            color,
            ARROWS,
            path_effects=WHITE_OUTLINE,
            linewidth=ARROW_LINE_WIDTH,
            linestyle=(0, (2.5, 1.5)) if is_dashed else "-",
        )
        self._add_artist(Polygon(head_xy, color=color, linewidth=0), ARROWS)

    def _draw_line(self, points: np.ndarray, color: str, layer: int, **style: Any) -> None:
        self._add_artist(Line2D(points.real, points.imag, color=color, **style), layer)

    def _add_artist(self, artist: Artist, layer: int) -> None:
        artist.set(transform=self.transform, zorder=layer)
        self.figure.add_artist(artist)

    def _round_to_pixels(self, point: complex) -> tuple[int, int]:
        return round(point.real * self.zoom), round(point.imag * self.zoom)


class _PixelArtist(Artist):
    """Copies RGBA pixels to the output unchanged, with their bottom left corner at pixel (left, bottom).

    Matplotlib's image artists resample in floating point, which would take most of a drawing's time.
    """

    def __init__(self, pixels: np.ndarray, left: int, bottom: int) -> None:
        super().__init__()
        self.pixels = pixels
        self.left = left
        self.bottom = bottom

    def draw(self, renderer: RendererBase) -> None:
        renderer.draw_image(renderer.new_gc(), self.left, self.bottom, self.pixels[::-1])
