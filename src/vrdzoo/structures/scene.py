"""Scenes and vocabularies: the plain types that readers, heads and metrics exchange."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

Box = tuple[float, float, float, float]  # x0, y0, x1, y1 in pixels
Triplet = tuple[str, str, str]  # subject label, predicate, object label
TaskName = Literal["rank", "judge"]  # predicate ranking for a pair, or binary classification of a triplet


class Object(Struct, omit_defaults=True, gc=False):
    """An object in an image.

    Attributes:
        label: The class name.
        box: x0, y0, x1, y1 in pixels, with the origin at the top left.
        score: The detector's confidence, or None for an annotated object.
        track_id: In a video, the number that the object keeps from frame to frame.

    Example:
        >>> Object("person", (12, 30, 200, 410)).label
        'person'
    """

    label: str
    box: Box
    score: float | None = None
    track_id: int | str | None = None


class Relation(Struct, omit_defaults=True, gc=False):
    """A directed relation between two objects of a scene.

    Attributes:
        subject: The index of the subject in `Scene.objects`.
        predicate: The name of the relation, such as "ride".
        object: The index of the object in `Scene.objects`.
        score: The final score of a predicted relation, or None for an annotated one.
        holds: Whether the relation is true, in binary classification. None in predicate ranking.

    Example:
        >>> Relation(subject=0, predicate="ride", object=1).predicate
        'ride'
    """

    subject: int
    predicate: str
    object: int
    score: float | None = None
    holds: bool | None = None


class Scored(Struct):
    """How a prediction was truncated: for each value in `k`, it has the `top` best triplets of `pairs`."""

    pairs: Literal["all", "annotated"]
    top: int | None = None  # triplets per image; None: no limit
    k: list[int] | None = None  # predicates per pair; None: no limit


class Scene(Struct, omit_defaults=True, kw_only=True):
    """One image with its objects and relations: a line of a scene file.

    Attributes:
        id: The identifier of the scene. If None, `image` identifies it.
        image: The path of the image file, relative to the scene file.
        width: The image width in pixels, if known.
        height: The image height in pixels, if known.
        objects: The annotated or detected objects.
        relations: The annotated or predicted relations between `objects`.
        caption: A description of the image, for pretraining.
        scored: In a prediction, which pairs were scored and how the result was truncated.
        frame: In a video, which `image` then names, the number of the frame from 0.
        timestamp: That frame's time in seconds.

    Example:
        >>> scene = Scene(
        ...     image="street.jpg",
        ...     objects=[Object("person", (12, 30, 200, 410)), Object("bike", (40, 220, 330, 470))],
        ...     relations=[Relation(0, "ride", 1)],
        ... )
        >>> scene.triplet(scene.relations[0])
        ('person', 'ride', 'bike')
    """

    id: str | int | None = None
    image: str | None = None
    width: float | None = None
    height: float | None = None
    objects: list[Object]
    relations: list[Relation]
    caption: str | None = None
    scored: Scored | None = None
    frame: int | str | None = None  # a user's own scene files may have any text in these two
    timestamp: float | str | None = None

    @property
    def name(self) -> str:
        """`id` as a string, or `image` if there is no id."""
        return str(self.image if self.id is None else self.id)

    @property
    def size(self) -> tuple[float, float]:
        """The width and height. An unknown dimension defaults to the extent of the boxes."""
        width = self.width or max([1.0, *(obj.box[2] for obj in self.objects)])
        height = self.height or max([1.0, *(obj.box[3] for obj in self.objects)])
        return width, height

    def triplet(self, relation: Relation) -> Triplet:
        """Return the subject label, the predicate and the object label of `relation`."""
        return self.objects[relation.subject].label, relation.predicate, self.objects[relation.object].label

    def annotated_pairs(self) -> list[tuple[int, int]]:
        """Return the distinct (subject index, object index) pairs, in order of first occurrence."""
        return list(dict.fromkeys((relation.subject, relation.object) for relation in self.relations))

    def to_networkx(self) -> Any:
        """Return a `networkx.MultiDiGraph` with a node per object index and an edge per relation.

        Attributes are scalars, and those that are None are omitted, so the graph can be saved as GraphML.
        """
        from networkx import MultiDiGraph  # type: ignore[import-untyped]

        def omit_none(**attributes: object) -> dict[str, object]:
            return {key: value for key, value in attributes.items() if value is not None}

        graph_attributes = omit_none(name=self.name, image=self.image, width=self.width, height=self.height)
        graph = MultiDiGraph(**graph_attributes)
        for index, obj in enumerate(self.objects):
            x0, y0, x1, y1 = obj.box
            node_attributes = omit_none(
                label=obj.label, x0=x0, y0=y0, x1=x1, y1=y1, score=obj.score, track_id=obj.track_id
            )
            graph.add_node(index, **node_attributes)
        for relation in self.relations:
            edge_attributes = omit_none(
                predicate=relation.predicate, score=relation.score, holds=relation.holds
            )
            graph.add_edge(relation.subject, relation.object, **edge_attributes)
        return graph


class Vocabulary(Struct, frozen=True):
    """The class names and the task of a dataset, from which a head is built.

    Attributes:
        objects: The object labels.
        predicates: The predicates, in the order of the head's outputs.
        task: "rank" for predicate ranking, or "judge" for binary classification of triplets.
        flip_safe: Whether only the words "left" and "right" encode a horizontal direction, so that images
            can be flipped in training.

    Example:
        >>> Vocabulary(objects=("bike", "person"), predicates=("next to", "ride")).task
        'rank'
    """

    objects: tuple[str, ...]
    predicates: tuple[str, ...]
    task: TaskName = "rank"
    flip_safe: bool = False


class TrainingRecord(Struct, frozen=True):
    """The triplets and images that a head was trained on, for zero-shot metrics and for leakage checks."""

    triplets: frozenset[Triplet] = frozenset()
    images: frozenset[int] = frozenset()  # the keys of an `ImageIndex`
    held_out_triplets: frozenset[Triplet] = (
        frozenset()
    )  # in the dataset's train or val split, but not trained on
    validation_images: frozenset[int] = frozenset()
    signatures: frozenset[tuple[int, bytes]] = frozenset()  # the signatures of that `ImageIndex`
    validation_signatures: frozenset[tuple[int, bytes]] = frozenset()

    def __or__(self, other: "TrainingRecord") -> "TrainingRecord":
        field_pairs = zip(astuple(self), astuple(other), strict=True)
        return TrainingRecord(*(left | right for left, right in field_pairs))

    def get_seen_triplets(self, split: str) -> frozenset[Triplet]:
        """Return the triplets that do not count as zero-shot when `split` is evaluated."""
        return self.triplets if split == "val" else self.triplets | self.held_out_triplets

    def get_seen_images(self, split: str) -> tuple[frozenset[int], frozenset[tuple[int, bytes]]]:
        """Return the keys and the signatures of the images that must not be in `split`."""
        if split == "test":
            return self.images | self.validation_images, self.signatures | self.validation_signatures
        if split == "val":
            return self.images, self.signatures
        return frozenset(), frozenset()


@lru_cache(maxsize=1 << 17)
def clean_label(text: str) -> str:
    """Normalize the case, whitespace and Unicode form of a label or predicate."""
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def build_index(names: tuple[str, ...] | list[str]) -> dict[str, int]:
    """Map each name to its index in `names`."""
    return {name: index for index, name in enumerate(names)}


def build_scene_from_rows(
    rows: Iterable[tuple[tuple[str, Box], str, tuple[str, Box], bool | None]], name: str, image: str
) -> Scene:
    """Build a scene from (subject, predicate, object, holds) rows, where an object is a label and a box."""
    object_indices: dict[tuple[str, Box], int] = {}  # Equal (label, box) pairs become one object.
    relations = []
    for subject_key, predicate, object_key, holds in rows:
        subject_index = object_indices.setdefault(subject_key, len(object_indices))
        object_index = object_indices.setdefault(object_key, len(object_indices))
        relations.append(Relation(subject_index, predicate, object_index, holds=holds))
    objects = [Object(label, box) for label, box in object_indices]
    return Scene(id=name, image=image, objects=objects, relations=relations)
