"""Image generators of the `shapes` dataset. Labels and boxes carry no information about the predicate."""

import colorsys
import math
import random
from itertools import permutations
from typing import NamedTuple

from PIL import Image, ImageDraw

from vrdzoo.structures.predicates import SHAPES as BRIGHTNESS_PREDICATES
from vrdzoo.structures.scene import Object

BACKGROUND_COLOR = (128, 128, 128)
SHAPE_LABELS = ("circle", "square", "diamond")
STICK_HUES = {"red": 0.0, "green": 1 / 3, "blue": 2 / 3}
STICK_WIDTH = 16
MARKER_COLORS = {"glued to": (255, 255, 255), "welded to": (0, 0, 0), "tied to": (255, 0, 0)}
MARKER_RADIUS = 8
DISTRACTORS_PER_DISC = 3


class Drawing(NamedTuple):
    image: Image.Image
    objects: list[Object]
    true_predicates: dict[tuple[int, int], str]  # by (subject, object) indices, for pairs that have one
    predicates: tuple[str, ...]  # the vocabulary


def draw_separate_shapes(rng: random.Random) -> Drawing:
    """Draw three shapes that do not overlap, each bright or dark."""
    image = Image.new("RGB", (144, 96), BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(image)
    cell_size = 48
    grid_cells = [(x, y) for x in range(0, image.width, cell_size) for y in range(0, image.height, cell_size)]
    brightness_flags = _sample_brightness_flags(rng)
    objects = []
    for (cell_x, cell_y), is_bright in zip(rng.sample(grid_cells, 3), brightness_flags, strict=True):
        size = rng.randint(30, 42)
        x = cell_x + rng.randint(2, cell_size - size - 2)
        y = cell_y + rng.randint(2, cell_size - size - 2)
        box = (x, y, x + size, y + size)
        label = rng.choice(SHAPE_LABELS)
        brightness = rng.uniform(0.9, 1) if is_bright else rng.uniform(0.05, 0.2)
        color = _convert_hsv_to_rgb(rng.random(), 0.2, brightness)
        if label == "circle":
            canvas.ellipse(box, color)
        elif label == "square":
            canvas.rectangle(box, color)
        else:
            canvas.regular_polygon((x + size / 2, y + size / 2, size / 2), 4, 45, color)
        objects.append(Object(label, box))
    return Drawing(image, objects, _compare_brightness(brightness_flags), BRIGHTNESS_PREDICATES)


def draw_crossing_sticks(rng: random.Random) -> Drawing:
    """Draw three diagonal sticks, each bright or dark.

    Most pixels in a stick's box belong to the background or to the other sticks.
    """
    image = Image.new("RGB", (160, 160), BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(image)
    brightness_flags = _sample_brightness_flags(rng)
    hues = rng.sample(list(STICK_HUES.items()), 3)
    margin = STICK_WIDTH // 2
    objects = []
    for (hue_name, hue), is_bright in zip(hues, brightness_flags, strict=True):
        x0, y0, x1, y1 = (rng.randint(minimum, minimum + 45) for minimum in (8, 8, 107, 107))
        endpoints = (x0, y0, x1, y1) if rng.random() < 0.5 else (x0, y1, x1, y0)
        color = _convert_hsv_to_rgb(hue, 0.5, 1) if is_bright else _convert_hsv_to_rgb(hue, 1, 0.4)
        canvas.line(endpoints, color, STICK_WIDTH)
        box = (x0 - margin, y0 - margin, x1 + margin, y1 + margin)
        objects.append(Object(f"{hue_name} stick", box))
    return Drawing(image, objects, _compare_brightness(brightness_flags), BRIGHTNESS_PREDICATES)


def draw_touching_discs(rng: random.Random) -> Drawing:
    """Draw two pairs of touching discs, one in each half of the image.

    The color of the marker at a pair's contact point gives its predicate. Other markers are distractors.
    """
    half_width = 144
    image = Image.new("RGB", (2 * half_width, half_width), BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(image)
    objects: list[Object] = []
    true_predicates: dict[tuple[int, int], str] = {}
    for left in (0, half_width):
        pair_center = complex(left + half_width / 2, half_width / 2)
        boxes, predicate = _draw_disc_pair(canvas, pair_center, rng)
        first_index = len(objects)
        objects += [Object("disc", box) for box in boxes]
        true_predicates[first_index, first_index + 1] = predicate
        true_predicates[first_index + 1, first_index] = predicate
    return Drawing(image, objects, true_predicates, tuple(MARKER_COLORS))


def _draw_disc_pair(
    canvas: ImageDraw.ImageDraw, pair_center: complex, rng: random.Random
) -> tuple[list[tuple[int, int, int, int]], str]:
    """Draw two discs and their markers. Return their boxes and the predicate. Points are x + yj."""
    predicates = list(MARKER_COLORS)
    first_radius = rng.randint(26, 44)
    second_radius = 70 - first_radius
    angle = rng.uniform(0, math.tau)
    axis = complex(math.cos(angle), math.sin(angle))
    # The discs span 136 pixels along `axis`, centered on `pair_center`, and overlap by 4 pixels.
    contact_point = pair_center + (first_radius - second_radius) * axis

    boxes, markers = [], []
    for radius, direction in ((first_radius, -axis), (second_radius, axis)):
        center = contact_point + (radius - 2) * direction
        box = _compute_circle_box(center, radius)
        canvas.ellipse(box, _convert_hsv_to_rgb(rng.uniform(0.3, 0.7), 0.5, 0.7))
        boxes.append(box)
        for quarter_turns in range(1, DISTRACTORS_PER_DISC + 1):
            position = center - (radius - MARKER_RADIUS) * direction * 1j**quarter_turns
            markers.append((position, rng.choice(predicates)))

    predicate = rng.choice(predicates)
    markers.append((contact_point, predicate))
    for position, marker_predicate in markers:
        canvas.ellipse(_compute_circle_box(position, MARKER_RADIUS), MARKER_COLORS[marker_predicate])
    return boxes, predicate


def _sample_brightness_flags(rng: random.Random) -> list[bool]:
    """Return three flags that include both values, which makes the three predicates equally frequent."""
    return rng.sample([True, False, rng.random() < 0.5], 3)


def _compare_brightness(is_bright: list[bool]) -> dict[tuple[int, int], str]:
    """Return "darker than", "as bright as" or "brighter than" for each ordered pair of the three objects."""
    return {
        (first, second): BRIGHTNESS_PREDICATES[1 + is_bright[first] - is_bright[second]]
        for first, second in permutations(range(3), 2)
    }


def _convert_hsv_to_rgb(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, value))


def _compute_circle_box(center: complex, radius: float) -> tuple[int, int, int, int]:
    x, y = center.real, center.imag
    return round(x - radius), round(y - radius), round(x + radius), round(y + radius)
