"""Which pairs of an image are scored, and which of their triplets are kept."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from vrdzoo.errors import InputError, Probability, format_truncated_list, validate_settings
from vrdzoo.metrics.recall import parse_positive_integers
from vrdzoo.structures.example import Example, PairQuery
from vrdzoo.structures.scene import Scene, Scored
from vrdzoo.structures.validation import parse_name_list


class TripletSelection:
    """Keeps an image's `top` triplets, with at most `k` predicates per pair, that reach `min_score`.

    With `subjects` or `objects`, only the pairs with those labels are scored.
    """

    def __init__(
        self,
        top: int | None = 100,
        k: int | Sequence[int] = 1,
        min_score: float | None = None,
        subjects: Sequence[str] | None = None,
        objects: Sequence[str] | None = None,
    ) -> None:
        self.min_score: float | None = validate_settings(min_score, Probability | None, "min_score")
        self.ks = parse_positive_integers(k, "k")
        self.top = None if top is None else parse_positive_integers(top, "top")[-1]
        self.subjects = None if subjects is None else parse_name_list(subjects, "subjects")
        self.objects = None if objects is None else parse_name_list(objects, "objects")

    def validate_labels(self, available_labels: Collection[str], source: object) -> None:
        """Raise for a requested label that `source` never gives, which could only match nothing."""
        for setting, labels in (("subjects", self.subjects), ("objects", self.objects)):
            if unknown_labels := [label for label in labels or () if label not in available_labels]:
                raise InputError(
                    f"{source} has no label {format_truncated_list(unknown_labels, 20)}. "
                    f"Choose {setting} from {format_truncated_list(sorted(available_labels), 100)}."
                )

    def restrict_query(self, query: PairQuery) -> PairQuery:
        """Remove the pairs that cannot match, and the scene's relations on them."""
        if self.subjects is None and self.objects is None:
            return query
        scene = query.example.scene
        is_subject, is_object = (
            np.array([labels is None or item.label in labels for item in scene.objects], bool)
            for labels in (self.subjects, self.objects)
        )
        relations = [row for row in scene.relations if is_subject[row.subject] and is_object[row.object]]
        is_match = is_subject[query.pairs[:, 0]] & is_object[query.pairs[:, 1]]
        return PairQuery(
            Example(replace(scene, relations=relations), query.example.photo),
            query.pairs[is_match],
            None if query.predicate_ids is None else query.predicate_ids[is_match],
        )

    def truncate_scene(self, scene: Scene) -> Scene:
        """Apply all three limits to a scene whose relations are sorted by score."""
        counts_by_pair: Counter[tuple[int, int]] = Counter()
        relations = []
        for relation in scene.relations:
            counts_by_pair[relation.subject, relation.object] += 1
            if counts_by_pair[relation.subject, relation.object] <= self.ks[-1]:
                relations.append(relation)
        return self.apply_min_score(
            replace(scene, relations=relations[: self.top], scored=Scored("all", self.top, self.ks))
        )

    def apply_min_score(self, scene: Scene) -> Scene:
        relations = [row for row in scene.relations if (row.score or 0) >= (self.min_score or 0)]
        if scene.scored and len(relations) < len(scene.relations):
            scene.relations = relations
            scene.scored.top = len(relations)  # so that `score` knows that the list is truncated
        return scene
