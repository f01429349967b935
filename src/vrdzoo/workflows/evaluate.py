"""`vrdzoo evaluate`"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from vrdzoo.backbones.cache import DEFAULT_CACHE_GB
from vrdzoo.data.module import SceneDataModule
from vrdzoo.data.registry import open_reader
from vrdzoo.files import AnyPath
from vrdzoo.inference.detectors.factory import (
    build_detection_source,
    compute_detector_fingerprint,
    needs_images,
    resolve_threshold,
)
from vrdzoo.inference.evaluator import find_training_record
from vrdzoo.metrics.protocols import ProtocolLike
from vrdzoo.metrics.results import MetricRecord
from vrdzoo.models.registry import load, resolve_checkpoint
from vrdzoo.storage.fingerprints import compute_fingerprint
from vrdzoo.storage.run_directory import RunDirectory
from vrdzoo.training.evaluation import Evaluation
from vrdzoo.workflows.metric_files import print_results
from vrdzoo.workflows.run_setup import compute_data_fingerprints
from vrdzoo.workflows.scoring import ResultWriter, score_head, validate_scoring
from vrdzoo.workflows.trainer import build_trainer, resolve_trainer_options

log = logging.getLogger(__name__)


def evaluate(
    checkpoint: AnyPath | None = None,
    data: Mapping[str, Any] = {"name": "shapes"},
    output: AnyPath | None = None,
    *,
    pixels: bool | None = None,
    split: str = "test",
    protocols: Sequence[ProtocolLike] | None = None,
    top: Sequence[int] | None = None,
    k: Sequence[int] | None = None,
    balance: float = 0.0,
    detector: AnyPath | None = None,
    detector_labels: Sequence[str] | None = None,
    threshold: float | None = None,
    save_predictions: bool = False,
    trainer: Mapping[str, Any] | None = None,
    cache: AnyPath | None = None,
    cache_gb: float = DEFAULT_CACHE_GB,
    label: str | None = None,
) -> list[MetricRecord]:
    """Score a checkpoint, or the ready model. `save_predictions` writes those of the first protocol."""
    config = dict(locals())
    checkpoint = resolve_checkpoint(checkpoint)
    head = load(checkpoint, pixels=pixels, cache=cache, cache_gb=cache_gb)
    head.balance = balance
    dataset = SceneDataModule(open_reader(data, head.pixels or needs_images(detector), cache))
    config["split"] = split = dataset.reader.resolve_split(split)
    inputs = {
        "checkpoint": compute_fingerprint(checkpoint, cache),
        "detector": compute_detector_fingerprint(detector, cache),
    }
    inputs |= compute_data_fingerprints(dataset.reader, [split])
    config["threshold"] = threshold = resolve_threshold(detector, threshold, cache)
    with RunDirectory(
        "evaluate", output, config, inputs, ["predictions.jsonl"] * bool(save_predictions)
    ) as run:
        if run.finished:
            return print_results(run)
        precision = (trainer or {}).get("precision")
        evaluation = Evaluation(
            protocols,
            top,
            k,
            split=split,
            predicates=(dataset.reader.predicates or None) if head.is_open_vocabulary else None,
            detector=build_detection_source(
                detector, threshold, detector_labels, head.vocabulary, cache, precision
            ),
            keep_predictions=save_predictions,
        )
        head.training_record = find_training_record(head, dataset.reader)
        notes = validate_scoring(head, dataset, evaluation)
        if head.training_record is None:
            log.warning(
                "%s does not record its training triplets, so there is no zero-shot recall.", checkpoint
            )
        options = resolve_trainer_options(trainer, head)
        test_trainer = build_trainer(options, run.path, [evaluation, ResultWriter(run)])
        run.start(**notes)
        return score_head(test_trainer, head, dataset, run)
