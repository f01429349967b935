"""The content of a scene drawing: the text, color and size of each label. Lengths are in points (1/72 in)."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from vrdzoo.structures.predicates import INVERSE_PREDICATES
from vrdzoo.structures.scene import Relation, Scene

DEFAULT_RELATION_COUNT = 10
FONT_SIZE = 11
LINE_HEIGHT = 13
LABEL_PADDING = 8 + 4j  # width + height * 1j
MAX_LINE_LENGTH = 24  # characters
MAX_PREDICATES_PER_ARROW = 5
MAX_OBJECTS_WITHOUT_RELATIONS = 20  # the number of objects labelled in a scene that has no relations
# White text is legible on each of these colors, and each is legible on white.
OBJECT_COLORS = (
    *("#0072b2", "#d55e00", "#00875f", "#c2338b", "#7040b0", "#a07400", "#c62828", "#008b9a", "#5f7f00"),
    *("#27348b", "#7a4a2b", "#546a79", "#85144b", "#1b5e20", "#5470d6", "#c8566b", "#333333", "#a050c8"),
    *("#00565e", "#6b6420"),
)
ORANGE = OBJECT_COLORS[1]
GREEN = OBJECT_COLORS[2]

Pair = tuple[int, int]  # (subject index, object index) into `Scene.objects`


class Label(NamedTuple):
    """A box of text: an object's name (bold) or the predicates of a pair (normal weight)."""

    lines: tuple[str, ...]
    color: str
    weight: Literal["normal", "bold"] = "normal"
    is_negative: bool = False  # every relation on the label has holds=False

    @property
    def size(self) -> complex:
        """The width + height * 1j, including the padding."""
        width = max(_measure_text_width(line, self.weight) for line in self.lines)
        return complex(width, LINE_HEIGHT * len(self.lines)) + LABEL_PADDING


class Diagram(NamedTuple):
    """The labels to draw, without positions. A `Layout` holds the positions."""

    objects: dict[int, Label]  # by index into `Scene.objects`
    arrows: dict[Pair, Label]


def build_diagram(scene: Scene, top: int) -> Diagram:
    """Label the `top` highest-scoring relations and their objects, with one arrow per object pair.

    If there are no relations, label the highest-scoring objects instead.
    """
    relations_by_pair: dict[Pair, list[Relation]] = defaultdict(list)
    for relation in remove_mirrored_relations(rank_relations(scene))[:top]:
        relations_by_pair[relation.subject, relation.object].append(relation)

    if relations_by_pair:
        object_indices = [index for pair in relations_by_pair for index in pair]
    else:
        by_score = sorted(range(len(scene.objects)), key=lambda index: -(scene.objects[index].score or 0))
        object_indices = by_score[:MAX_OBJECTS_WITHOUT_RELATIONS]
    object_labels = build_object_labels(scene, object_indices)

    arrow_labels = {}
    for (subject_index, object_index), relations in relations_by_pair.items():
        color = object_labels[subject_index].color
        arrow_labels[subject_index, object_index] = _build_predicate_label(relations, color)
    return Diagram(object_labels, arrow_labels)


def build_pair_diagram(scene: Scene, subject: int, target: int) -> Diagram:
    """Label the objects at indices `subject` and `target`, in the colors that `draw_scene` gives them."""
    scene_diagram = build_diagram(scene, DEFAULT_RELATION_COUNT)
    labels = build_object_labels(scene, [*scene_diagram.objects, subject, target])
    return Diagram(objects={subject: labels[subject], target: labels[target]}, arrows={})


def rank_relations(scene: Scene) -> list[Relation]:
    """Return the relations of `scene` without duplicates, in descending order of score."""
    unique_relations = {
        (relation.subject, relation.predicate, relation.object, relation.holds): relation
        for relation in scene.relations
    }
    return sorted(unique_relations.values(), key=lambda relation: -(relation.score or 0))


def remove_mirrored_relations(relations: Iterable[Relation]) -> list[Relation]:
    """Drop "B below A" after "A above B", and "B near A" after "A near B"."""
    kept_relations = []
    predicates_by_pair: dict[tuple[int, int, bool | None], list[str]] = defaultdict(list)
    for relation in relations:
        reverse_predicates = predicates_by_pair[relation.object, relation.subject, relation.holds]
        if not any((name, relation.predicate) in INVERSE_PREDICATES for name in reverse_predicates):
            kept_relations.append(relation)
            predicates_by_pair[relation.subject, relation.object, relation.holds].append(relation.predicate)
    return kept_relations


def build_object_labels(
    scene: Scene, object_indices: Iterable[int], colors: Sequence[str] = OBJECT_COLORS
) -> dict[int, Label]:
    """Return a label for each of `object_indices`. `colors` are assigned in order of first occurrence."""
    names = _list_object_names(scene)
    labels = {}
    for color_index, object_index in enumerate(dict.fromkeys(object_indices)):
        color = colors[color_index % len(colors)]
        labels[object_index] = Label(wrap_text(names[object_index]), color, "bold")
    return labels


def _list_object_names(scene: Scene) -> list[str]:
    """Return each object's label. If several have it, add the object's index, or its track's number."""
    instance_counts = Counter(item.label for item in scene.objects)
    return [
        f"{item.label} {index if item.track_id is None else item.track_id}"
        if instance_counts[item.label] > 1
        else item.label
        for index, item in enumerate(scene.objects)
    ]


def format_score(score: float) -> str:
    """Format `score` with two decimals, or with two significant digits if it is below 0.1.

    Otherwise most scores in a scene with many objects would read 0.00.
    """
    return f"{score:#.2g}" if 0 < score < 0.1 else f"{score:.2f}"


def wrap_text(text: str) -> tuple[str, ...]:
    """Wrap `text` into at least one line of at most MAX_LINE_LENGTH characters."""
    return tuple(textwrap.wrap(text, MAX_LINE_LENGTH)) or ("",)


def _build_predicate_label(relations: Sequence[Relation], color: str) -> Label:
    """List the predicates and scores of one pair's `relations`. "✗" marks holds=False."""
    lines: list[str] = []
    for relation in relations[:MAX_PREDICATES_PER_ARROW]:
        prefix = "✗ " if relation.holds is False else ""
        lines += wrap_text(prefix + relation.predicate)
        if relation.score is not None:
            lines[-1] += f" {format_score(relation.score)}"
    omitted_count = len(relations) - MAX_PREDICATES_PER_ARROW
    if omitted_count > 0:
        lines.append(f"and {omitted_count} more")
    return Label(tuple(lines), color, is_negative=all(relation.holds is False for relation in relations))


@lru_cache(maxsize=4096)
def _measure_text_width(line: str, weight: str) -> float:
    font = FontProperties(size=FONT_SIZE, weight=weight)
    width, _, _ = text_to_path.get_text_width_height_descent(line, font, ismath=False)
    return width
