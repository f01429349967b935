"""`vrdzoo train`"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from vrdzoo.backbones.cache import DEFAULT_CACHE_GB
from vrdzoo.backbones.word_settings import KeyedVectors, Words
from vrdzoo.data.validation import count_overlapping_images
from vrdzoo.files import AnyPath
from vrdzoo.inference.detectors.factory import (
    build_detection_source,
    compute_detector_fingerprint,
    resolve_threshold,
)
from vrdzoo.metrics.protocols import ProtocolLike
from vrdzoo.metrics.results import MetricRecord
from vrdzoo.models.registry import get_head_class
from vrdzoo.storage.checkpoint import read_checkpoint
from vrdzoo.storage.records import read_record
from vrdzoo.storage.run_directory import BASE_BATCH_SIZE, RunDirectory
from vrdzoo.training.evaluation import Evaluation
from vrdzoo.workflows.loggers import CSV_LOGGER, log_final_score, open_logger
from vrdzoo.workflows.metric_files import print_results
from vrdzoo.workflows.run_setup import RunSetup
from vrdzoo.workflows.scoring import ResultWriter, score_head, validate_monitor, validate_scoring
from vrdzoo.workflows.trainer import fit_head, resolve_trainer_options

log = logging.getLogger(__name__)


def train(
    model: Mapping[str, Any],
    data: Mapping[str, Any],
    output: AnyPath | None = None,
    *,
    seed: int = 0,
    pixels: bool = True,
    words: Words = None,
    init: AnyPath | None = None,
    split: str = "test",
    protocols: Sequence[ProtocolLike] | None = None,
    top: Sequence[int] | None = None,
    k: Sequence[int] | None = None,
    detector: AnyPath | None = None,
    detector_labels: Sequence[str] | None = None,
    threshold: float | None = None,
    trainer: Mapping[str, Any] | None = None,
    logger: Mapping[str, Any] | None = CSV_LOGGER,
    cache: AnyPath | None = None,
    cache_gb: float = DEFAULT_CACHE_GB,
    label: str | None = None,
    monitor: str | None = None,
) -> list[MetricRecord]:
    """Train a head, and score its best checkpoint. `model` and `data` each hold a "name" and settings."""
    config = dict(locals())
    setup = RunSetup(
        get_head_class(model["name"]),
        model,
        data,
        pixels=pixels,
        words=words,
        init=init,
        protocols=protocols,
        monitor=monitor,
        detector=detector,
        cache=cache,
        cache_gb=cache_gb,
    )
    setup.adapt_batch_size(trainer or {}, output)
    dataset = setup.data
    if "batch_size" in data or dataset.batch_size != BASE_BATCH_SIZE:
        config["data"] = {**data, "batch_size": dataset.batch_size}
    threshold = resolve_threshold(detector, threshold, cache)
    config |= {"model": setup.model_config, "threshold": threshold}
    if isinstance(words, KeyedVectors):  # its fingerprint identifies it
        config["words"] = {"name": "word2vec"}
    inputs = setup.compute_fingerprints(dataset.reader.splits)
    inputs["detector"] = compute_detector_fingerprint(detector, cache)
    with RunDirectory("train", output, config, inputs) as run:
        if run.finished:
            return print_results(run)
        dataset.validate_splits(split, for_training=True)
        head = setup.build_head(seed, run.path)
        head.validate_initial_weights()
        if head.settings.flip and not head.flips_images:
            log.warning(
                "Nothing is flipped: a predicate may name a side. If none does, add data.flip_safe=true."
            )
        precision = (trainer or {}).get("precision")
        source = build_detection_source(
            detector, threshold, detector_labels, head.vocabulary, cache, precision
        )
        evaluation = Evaluation(protocols, top, k, monitor=monitor, split=split, detector=source)
        notes = validate_scoring(head, dataset, evaluation)
        if overlap := count_overlapping_images(dataset.reader):
            log.warning("These published splits share images: %s", overlap)
        options = resolve_trainer_options(trainer, head)
        notes["monitor"] = validate_monitor(head, dataset, evaluation)
        if dataset.batch_size != (data.get("batch_size") or BASE_BATCH_SIZE):
            log.info("Using data.batch_size=%d and model.lr=%g.", dataset.batch_size, head.settings.lr)
        run.start(settings=setup.settings, overlap=overlap, **notes)
        with open_logger(logger, run) as run_logger:
            fitted_trainer = fit_head(
                head, dataset, run, seed, options, run_logger, [evaluation, ResultWriter(run)]
            )
            head.load_checkpoint_weights(read_checkpoint(run.path / "best.ckpt"))
            results = score_head(fitted_trainer, head, dataset, run)
            log_final_score(run_logger, read_record(run.path).get("val_score"))
        return results
