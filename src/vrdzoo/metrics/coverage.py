"""Which metrics a predictions file covers. Any other metric would be wrong by tens of percentage points."""

from collections import Counter

import numpy as np

from vrdzoo.metrics.average_precision import UNSCORED
from vrdzoo.metrics.graph import Graph
from vrdzoo.metrics.protocols import Protocol
from vrdzoo.metrics.results import MEAN_AP, OBJECT_ACCURACY, MetricRecord
from vrdzoo.structures.scene import Scored

# Without `scored` records, a file's coverage is inferred from its content. These are the minimum samples.
MIN_PAIR_COUNT = 50
MIN_IMAGE_COUNT = 10
# Truncation is inferred if this fraction of pairs has the maximum number of predicates, or this fraction of
# images has the maximum number of triplets.
MIN_TRUNCATED_PAIR_FRACTION = 0.9
MIN_TRUNCATED_IMAGE_FRACTION = 0.1


class PredictionCoverage:
    """Accumulates, image by image, which objects, pairs and predicates a predictions file contains.

    Args:
        predicate_count: The number of predicates of the dataset or of the file, whichever is larger.
    """

    def __init__(self, predicate_count: int) -> None:
        self.predicate_count = predicate_count
        self.declarations: dict[str, Scored] = {}  # the file's distinct `scored` records, by their repr

        # The id of one image with each kind of mismatch, for messages.
        self.image_with_other_objects: str | None = None
        self.image_with_other_boxes: str | None = None
        self.image_with_missing_boxes: str | None = None

        # Statistics of the images without a `scored` record. A pair is "omitted" if it has no prediction.
        self.predicted_annotated_pair_count = 0
        self.predicted_unannotated_pair_count = 0
        self.omitted_annotated_pair_count = 0
        self.omitted_unannotated_pair_count = 0
        self.predicates_per_pair: Counter[int] = Counter()  # histogram: predicate count -> pair count
        self.triplets_per_image: Counter[int] = Counter()  # histogram: triplet count -> image count

        # For the mean average precision.
        self.ground_truth_predicate_ids: set[int] = set()
        self.unscored_predicate_ids: set[int] = set()  # missing for an annotated pair, possibly by truncation

    def add(self, predicted: Graph, ground_truth: Graph, declaration: Scored | None) -> None:
        """Add one image. `declaration` is the `scored` record of its line, if it has one."""
        predicted_matches = predicted.match_objects(ground_truth)
        if (predicted_matches < 0).any():
            self.image_with_other_objects = str(ground_truth.id)
            if not predicted.has_boxes_of(ground_truth):
                self.image_with_other_boxes = str(ground_truth.id)
        if (ground_truth.match_objects(predicted, by_label=False) < 0).any():
            self.image_with_missing_boxes = str(ground_truth.id)
        if declaration:
            self.declarations[repr(declaration)] = declaration
        else:
            self._count_pairs(predicted, ground_truth, predicted_matches)

    def _count_pairs(self, predicted: Graph, ground_truth: Graph, predicted_matches: np.ndarray) -> None:
        """Update the statistics. `predicted_matches` [N] maps predicted objects to ground-truth indices."""
        predicate_counts = Counter(map(tuple, predicted.pairs.tolist()))
        self.predicates_per_pair.update(predicate_counts.values())
        self.triplets_per_image[len(predicted.relations)] += 1

        ground_truth_matches = ground_truth.match_objects(ground_truth)
        predicted_pairs = {
            (predicted_matches[subject_index], predicted_matches[object_index])
            for subject_index, object_index in predicate_counts
            if predicted_matches[subject_index] != predicted_matches[object_index]
        }
        annotated_pairs = {
            (subject_index, object_index)
            for subject_index, object_index in ground_truth_matches[ground_truth.pairs].tolist()
            if subject_index != object_index
        }
        distinct_object_count = len(set(ground_truth_matches.tolist()))
        pair_count = distinct_object_count * (distinct_object_count - 1)
        self.predicted_annotated_pair_count += len(predicted_pairs & annotated_pairs)
        self.predicted_unannotated_pair_count += len(predicted_pairs - annotated_pairs)
        self.omitted_annotated_pair_count += len(annotated_pairs - predicted_pairs)
        self.omitted_unannotated_pair_count += pair_count - len(predicted_pairs | annotated_pairs)

    def add_annotated_scores(
        self, scores: np.ndarray, predicted: Graph, ground_truth: Graph, declaration: Scored | None
    ) -> None:
        """Add one image's input to the mean average precision: `scores` [annotated pairs, predicates]."""
        self.ground_truth_predicate_ids.update(ground_truth.relations[:, 1].tolist())
        # A predicate that is missing from an untruncated line is unknown to the model, which is not a gap.
        is_untruncated = (
            declaration is not None
            and declaration.top is None
            and max(declaration.k or [self.predicate_count]) >= self.predicate_count
        )
        if len(predicted.labels) and not is_untruncated:
            has_gap = (scores == UNSCORED).any(0)  # [predicates]
            self.unscored_predicate_ids.update(np.flatnonzero(has_gap).tolist())

    def find_exclusion_reason(self, protocol: Protocol, record: MetricRecord) -> str | None:
        """Return why the file does not cover the metric of `record`, or None if it does."""
        if self.image_with_other_objects and not protocol.needs_detections:
            return f"it needs the ground-truth objects, and image {self.image_with_other_objects} has others"
        if self.image_with_other_boxes and protocol.relabels:
            return (
                "it needs the ground-truth boxes with one label each, and image "
                f"{self.image_with_other_boxes} has others"
            )
        if record["metric"] == OBJECT_ACCURACY:
            if self.image_with_missing_boxes:
                return (
                    f"it needs every ground-truth box, and image {self.image_with_missing_boxes} lacks some"
                )
            return None
        for declaration in self.declarations.values():
            if reason := self._check_declaration(declaration, protocol, record):
                return reason
        if record["metric"] == MEAN_AP:
            return self._check_score_gaps()
        if not self.predicates_per_pair:
            return None
        return self._check_predicted_pairs(protocol) or self._check_truncation(protocol, record)

    def _check_score_gaps(self) -> str | None:
        """Return a reason if an annotated pair has no score for a ground-truth predicate."""
        if gap_count := len(self.ground_truth_predicate_ids & self.unscored_predicate_ids):
            return f"it needs every predicate of every annotated pair, and {gap_count} predicate(s) have gaps"
        return None

    def _check_declaration(self, declaration: Scored, protocol: Protocol, record: MetricRecord) -> str | None:
        """Return a reason if a `scored` record declares other pairs, or lower cutoffs, than are needed."""
        if declaration.pairs == "annotated" and protocol.candidates != "annotated":
            return "only the annotated pairs were scored"
        if declaration.pairs == "all" and protocol.candidates == "annotated":
            return "it ranks only annotated pairs, and these scores rank all pairs"
        if record["metric"] == MEAN_AP:  # truncation matters only if it left gaps
            return None
        requested_k = min(record["k"], self.predicate_count)
        declared_ks = [min(k, self.predicate_count) for k in declaration.k or [self.predicate_count]]
        # Without truncation at K, the triplets for a smaller k are a subset of those for a larger k. With
        # truncation, they may have been dropped.
        if requested_k not in declared_ks and (declaration.top is not None or requested_k > max(declared_ks)):
            return f"the predictions were cut at k={','.join(map(str, declared_ks))}"
        if declaration.top is not None and (record["top"] is None or record["top"] > declaration.top):
            return f"the predictions were cut at top={declaration.top}"
        return None

    def _check_predicted_pairs(self, protocol: Protocol) -> str | None:
        """Return a reason if the content shows that the file ranks other pairs than `protocol` does."""
        ranks_annotated_pairs = protocol.candidates == "annotated"
        needs_every_annotated_pair = ranks_annotated_pairs or not protocol.cut
        file_ranks_all_pairs = self.predicted_unannotated_pair_count >= MIN_PAIR_COUNT
        if needs_every_annotated_pair and file_ranks_all_pairs and self.omitted_annotated_pair_count:
            return (
                "it needs every annotated pair, and this ranking of all pairs lacks "
                f"{self.omitted_annotated_pair_count}"
            )
        file_has_only_annotated_pairs = (
            self.predicted_unannotated_pair_count == 0
            and self.predicted_annotated_pair_count >= MIN_PAIR_COUNT
            and self.omitted_unannotated_pair_count >= MIN_PAIR_COUNT
        )
        if file_has_only_annotated_pairs and not ranks_annotated_pairs:
            return "only the annotated pairs have predictions"
        return None

    def _check_truncation(self, protocol: Protocol, record: MetricRecord) -> str | None:
        """Return a reason if the content shows that the file was truncated below the metric's k or K."""
        max_k, pairs_at_max = max(self.predicates_per_pair.items())
        min_pairs_at_max = max(MIN_PAIR_COUNT, MIN_TRUNCATED_PAIR_FRACTION * self.predicates_per_pair.total())
        if pairs_at_max >= min_pairs_at_max and max_k < min(record["k"], self.predicate_count):
            return f"no pair has more than {max_k} predicate(s)"

        max_top, images_at_max = max(self.triplets_per_image.items())
        image_count = self.triplets_per_image.total()
        min_images_at_max = max(MIN_IMAGE_COUNT, MIN_TRUNCATED_IMAGE_FRACTION * image_count)
        if images_at_max >= min_images_at_max and max_top < (record["top"] or 0):
            omitted_pair_count = self.omitted_annotated_pair_count
            if protocol.candidates != "annotated":
                omitted_pair_count += self.omitted_unannotated_pair_count
            has_varying_k = len(self.predicates_per_pair) > 1
            if omitted_pair_count or self.image_with_other_objects or has_varying_k:
                return f"the predictions appear to be cut at {max_top} triplets per image"
        return None
