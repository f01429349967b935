"""Horizontal flip augmentation of a training example."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from vrdzoo.structures.example import Example

_DIRECTION_WORD = re.compile("(?<![a-z])(left|right)(?![a-z])")
_OPPOSITE_DIRECTION = {"left": "right", "right": "left"}


def map_flipped_predicates(predicates: Sequence[str]) -> dict[str, str]:
    """Map each predicate to the one that applies after a horizontal flip.

    A predicate with the word "left" or "right" is omitted if its opposite is not in `predicates`.
    """
    predicate_set = set(predicates)
    flipped_predicates = {}
    for predicate in predicates:
        opposite = re.sub("left|right", lambda match: _OPPOSITE_DIRECTION[match[0]], predicate)
        if opposite in predicate_set:
            flipped_predicates[predicate] = opposite
        elif not _DIRECTION_WORD.search(predicate):
            flipped_predicates[predicate] = predicate
    return flipped_predicates


def flip_example(example: Example, mirrors: dict[str, str]) -> Example:
    """Flip the image and the boxes horizontally, and replace each predicate with its flipped form.

    `mirrors` is the result of `map_flipped_predicates`. The example is returned unchanged if one of its
    predicates is not in `mirrors`, or if an object label has the word "left" or "right".
    """
    scene = example.scene
    if any(relation.predicate not in mirrors for relation in scene.relations):
        return example
    if any(_DIRECTION_WORD.search(obj.label) for obj in scene.objects):
        return example

    width, height = scene.size
    relations = [replace(relation, predicate=mirrors[relation.predicate]) for relation in scene.relations]
    objects = []
    for obj in scene.objects:
        x0, y0, x1, y1 = obj.box
        objects.append(replace(obj, box=(width - x1, y0, width - x0, y1)))
    flipped_scene = replace(scene, width=width, height=height, objects=objects, relations=relations)
    return Example(flipped_scene, example.photo.flip())
