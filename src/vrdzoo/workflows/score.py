"""`vrdzoo score`: evaluate a predictions file against a dataset, without a model."""

import logging
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.registry import open_reader
from vrdzoo.data.scene_file import read_scenes
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.files import AnyPath
from vrdzoo.metrics.average_precision import get_annotated_scores
from vrdzoo.metrics.coverage import PredictionCoverage
from vrdzoo.metrics.protocols import ProtocolLike
from vrdzoo.metrics.results import EvaluationResults, MetricRecord, format_metric_name
from vrdzoo.metrics.suite import MetricSuite
from vrdzoo.storage.fingerprints import compute_fingerprint
from vrdzoo.storage.run_directory import RunDirectory
from vrdzoo.structures.scene import Scene
from vrdzoo.workflows.metric_files import print_results, write_results

log = logging.getLogger(__name__)


def score(
    predictions: AnyPath,
    data: Mapping[str, Any],
    output: AnyPath | None = None,
    *,
    split: str = "test",
    protocols: Sequence[ProtocolLike] | None = None,
    top: Sequence[int] | None = None,
    k: Sequence[int] | None = None,
    pixels: bool = False,
    cache: AnyPath | None = None,
    label: str | None = None,
) -> list[MetricRecord]:
    """Evaluate a predictions file from any model. Metrics that it does not cover are omitted and logged.

    Args:
        predictions: A scene file with the dataset's image ids and a score on each relation.
        data: The dataset's `name` and settings.
        output: The run's output directory.
        split: The dataset split that has the ground truth.
        protocols: The protocols to evaluate. The default is the dataset's.
        top: The values of K. The default is 20, 50 and 100.
        k: The values of k. The default is 1 and the number of predicates.
        pixels: Whether to open the dataset with its image files. The metrics do not use them.
        cache: The cache directory.
        label: The run's name in reports.

    Returns:
        The metric records, as in metrics.json.

    Example:
        >>> records = score("predictions.jsonl", {"name": "vrd", "root": "data/vrd"}, protocols=["phrase"])
    """
    config = dict(locals())  # must come first, so that it holds only the arguments
    path = Path(predictions).expanduser()
    dataset = open_reader(data, pixels, cache)
    split = dataset.resolve_split(split)
    config["split"] = split
    fingerprints = {"data": dataset.compute_fingerprint(), "predictions": compute_fingerprint(path, cache)}
    with RunDirectory("score", output, config, fingerprints) as run:
        if run.finished:
            _log_omitted_metrics(run.record.get("left_out", {}))
            return print_results(run)

        ground_truth_scenes = dataset.examples(split).scenes
        predicted_scenes = PackedScenes.from_scenes(read_scenes(path, skip_box_checks=True))
        file_predicates = {relation.predicate for scene in predicted_scenes for relation in scene.relations}
        predicate_count = max(len(dataset.predicates), len(file_predicates))
        protocols = protocols or [dataset.default_protocol]
        task = dataset.vocabulary.task
        seen_triplets = (
            (dataset.build_training_record().triplets or None) if split == "val" else dataset.seen_triplets
        )
        suite = MetricSuite(protocols, dataset.predicates, task, seen_triplets, top, k, predicate_count)
        coverage = PredictionCoverage(predicate_count)
        missing_image_count = _add_scenes(suite, coverage, path, predicted_scenes, ground_truth_scenes)

        evaluation = suite.compute_results(split)
        exclusion_reasons = _find_exclusion_reasons(evaluation.results, suite, coverage)
        _remove_metrics(evaluation, exclusion_reasons)
        _log_omitted_metrics(exclusion_reasons)
        if not evaluation.results:
            raise InputError(f"{path} supports none of these metrics. Choose other protocols=, top= or k=.")
        run.start()
        write_results(
            run,
            evaluation,
            dataset,
            extra_details={},
            model=path.name,
            caveat=dataset.caveat,
            left_out=exclusion_reasons,
            images_without_predictions=missing_image_count,
        )
    return evaluation.results


def _add_scenes(
    suite: MetricSuite,
    coverage: PredictionCoverage,
    path: Path,
    predicted_scenes: PackedScenes,
    ground_truth_scenes: PackedScenes,
) -> int:
    """Add every image of the split to `suite` and `coverage`, and log each mismatch with the file at `path`.

    Returns:
        The number of annotated images without predictions.
    """
    dataset_predicate_count = len(suite.predicates)  # the suite appends the file's other predicates

    def add_scene(predicted: Scene, ground_truth: Scene) -> int:
        """Add one image, and return the number of its true/false relations without a prediction."""
        try:
            if suite.accuracy:
                return suite.add_binary_predictions(predicted, ground_truth)
            if ground_truth.relations:
                _add_ranked_predictions(suite, coverage, predicted, ground_truth)
            return 0
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    unmatched_indices = {scene.name: index for index, scene in enumerate(ground_truth_scenes)}
    unknown_ids = []
    unclassified_count = 0
    for predicted in predicted_scenes:
        if predicted.name in unmatched_indices:
            index = unmatched_indices.pop(predicted.name)
            unclassified_count += add_scene(predicted, ground_truth_scenes[index])
        else:
            unknown_ids.append(predicted.name)
    if len(unmatched_indices) == len(ground_truth_scenes):
        raise InputError(
            f"{path} has no image of this split. Check data= and split=, and give each scene "
            f"the dataset's id, such as {ground_truth_scenes[0].name!r}."
        )

    missing_image_count = 0
    for index in unmatched_indices.values():
        ground_truth = ground_truth_scenes[index]
        if ground_truth.relations:
            empty_prediction = Scene(id=ground_truth.id, objects=[], relations=[])
            unclassified_count += add_scene(empty_prediction, ground_truth)
            missing_image_count += 1

    if unknown_ids:
        log.warning(
            "%d image(s) are not in this split, and are ignored: %s",
            len(unknown_ids),
            format_truncated_list(unknown_ids, 3),
        )
    if missing_image_count:
        log.warning("%d annotated image(s) have no predictions, and count as missed.", missing_image_count)
    if unclassified_count:
        log.warning("%d triplet(s) have no true/false prediction, and count as wrong.", unclassified_count)
    if unknown_predicates := list(suite.predicates)[dataset_predicate_count:]:
        log.warning(
            "Predicates that the dataset does not have never match: %s",
            format_truncated_list(unknown_predicates),
        )
    return missing_image_count


def _add_ranked_predictions(
    suite: MetricSuite, coverage: PredictionCoverage, predicted_scene: Scene, ground_truth_scene: Scene
) -> None:
    """Add one image's scored triplets to each ranking metric of `suite`, and to `coverage`."""
    ground_truth = suite.build_graph(ground_truth_scene)
    predicted = suite.build_graph(predicted_scene, scored=True).merge_duplicate_objects(ground_truth)
    if predicted_scene.objects:
        coverage.add(predicted, ground_truth, predicted_scene.scored)
    for recall in suite.recalls.values():
        recall.add(predicted, ground_truth)
    for object_accuracy in suite.object_accuracies.values():
        object_accuracy.add(predicted, ground_truth)
    if suite.mean_ap:
        predicate_count = suite.mean_ap.predicate_count
        pairs, scores = get_annotated_scores(predicted, ground_truth, predicate_count)
        suite.mean_ap.add(ground_truth, pairs, scores, np.arange(predicate_count))
        coverage.add_annotated_scores(scores, predicted, ground_truth, predicted_scene.scored)


def _find_exclusion_reasons(
    records: Sequence[MetricRecord], suite: MetricSuite, coverage: PredictionCoverage
) -> dict[str, str]:
    """Return, by metric name, the reason to omit each metric that the file does not cover."""
    protocols_by_name = {protocol.name: protocol for protocol in suite.recalls}
    reasons = {}
    for record in records:
        protocol = protocols_by_name.get(record["protocol"])
        if protocol and (reason := coverage.find_exclusion_reason(protocol, record)):
            reasons[format_metric_name(record)] = reason

    # A report needs a recall as each protocol's primary metric, so omit a protocol that has none left.
    for protocol_name in protocols_by_name:
        remaining_records = [
            record
            for record in records
            if record["protocol"] == protocol_name and format_metric_name(record) not in reasons
        ]
        has_recall = any(record["k"] is not None for record in remaining_records)
        if not has_recall:
            for record in remaining_records:
                reasons[format_metric_name(record)] = "no recall of its protocol is left"
    return reasons


def _remove_metrics(evaluation: EvaluationResults, names: Container[str]) -> None:
    """Remove the metrics with these names from `evaluation`, in place."""
    evaluation.results = [record for record in evaluation.results if format_metric_name(record) not in names]
    evaluation.per_predicate = [
        record for record in evaluation.per_predicate if format_metric_name(record) not in names
    ]
    evaluation.per_image = {
        name: counts for name, counts in evaluation.per_image.items() if name not in names
    }


def _log_omitted_metrics(exclusion_reasons: Mapping[str, str]) -> None:
    """Log one warning per distinct reason, with the names of its metrics."""
    names_by_reason = defaultdict(list)
    for name, reason in exclusion_reasons.items():
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        log.warning("Omitted, because %s: %s", reason, ", ".join(names))
