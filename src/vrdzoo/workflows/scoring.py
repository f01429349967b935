"""Scoring a head at the end of a run, and writing its metrics."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from vrdzoo.data.module import SceneDataModule
from vrdzoo.data.reader import Reader
from vrdzoo.data.scene_file import relocate_scene, write_scenes
from vrdzoo.data.validation import count_trained_images
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.inference.api import PredictMixin
from vrdzoo.inference.backend import Backend
from vrdzoo.inference.detectors.coco_results import CocoResults
from vrdzoo.inference.detectors.validation import bind_detections
from vrdzoo.inference.detectors.yolo_labels import YoloLabels
from vrdzoo.inference.evaluator import Evaluator
from vrdzoo.inference.predictor import Predictor
from vrdzoo.metrics.protocols import ACCURACY
from vrdzoo.metrics.results import MetricRecord, format_metric_name
from vrdzoo.storage.records import read_metrics, read_record
from vrdzoo.storage.run_directory import RunDirectory, is_first_rank
from vrdzoo.structures.example import Example
from vrdzoo.structures.scene import TrainingRecord
from vrdzoo.training.evaluation import Evaluation, EvaluationModule, get_evaluation
from vrdzoo.training.module import RelationModule
from vrdzoo.training.settings import RunProperties
from vrdzoo.workflows.lightning_workarounds import translate_trainer_errors
from vrdzoo.workflows.metric_files import write_results

log = logging.getLogger(__name__)

SAMPLE_IMAGES = 200  # stored with their top predicates, for the report's drawings
TIMED_IMAGES = 5
MAX_LATENCY_CANDIDATES = 50  # images that are searched for annotated ones to time


def validate_scoring(head: PredictMixin, data: SceneDataModule, evaluation: Evaluation) -> dict[str, Any]:
    """Raise now for whatever would fail after training. Return the notes on the metrics for run.json."""
    split, reader = evaluation.config.split, data.reader
    data.validate_splits(split, for_training=False)
    split_statistics = reader.splits[split].statistics
    if not split_statistics.annotated_image_count:
        raise InputError(
            f"The {split} split of {reader.root} has no relations to score. Use `vrdzoo predict`."
        )
    evaluator = evaluation.build_evaluator(head, data, is_validation=False)
    notes: dict[str, Any] = bind_split_detections(evaluator, reader, split)

    record = evaluator.predictor.backend.training_record
    if trained_count := record and count_trained_images(reader, split, record):
        log.warning("The checkpoint was trained on %d image(s) of this published split.", trained_count)
        notes["images_trained_on"] = trained_count

    known_predicates = evaluator.predictor.task.predicate_ids
    if unknown_predicates := [name for name in reader.predicates if name not in known_predicates]:
        log.warning(
            "The model knows %d of the data's %d predicates. %d relation(s) count as missed: %s",
            len(reader.predicates) - len(unknown_predicates),
            len(reader.predicates),
            sum(split_statistics.predicates[name] for name in unknown_predicates),
            format_truncated_list(unknown_predicates),
        )
        notes["unknown_predicates"] = unknown_predicates
    return notes


def bind_split_detections(evaluator: Evaluator, reader: Reader, split: str) -> dict[str, int]:
    """Match the evaluator's detections to the split, and validate them against its true boxes."""
    source = evaluator.predictor.detector
    if source is None:
        return {}
    if reader.nominal_sizes and isinstance(source, CocoResults):
        raise InputError(
            f"COCO results are in pixels, but some images of {reader.root} have no known size. "
            "Add their image files, or give the detections as YOLO label files."
        )
    if isinstance(source, YoloLabels) and (error := reader.resolve_upright()):  # also with pixels=false
        raise InputError(error)
    scenes = reader.splits[split]
    examples = reader.build_examples(
        scenes.select(np.flatnonzero([bool(scene.relations) for scene in scenes]))
    )
    images = {scene.name: scene.image for scene in examples.scenes}
    return bind_detections(source, images, reader.categories, examples if evaluator.uses_detections else ())


def validate_monitor(head: RelationModule, data: SceneDataModule, evaluation: Evaluation) -> str | None:
    """Return the name of the metric that selects the best checkpoint; None without a validation split."""
    monitor = evaluation.config.monitor
    val_scenes = data.reader.splits.get("val")
    if not (val_scenes and val_scenes.statistics.annotated_image_count):
        if monitor:
            raise InputError(f"monitor={monitor} needs a validation split. Set data.val_fraction above 0.")
        return None
    evaluator = evaluation.build_evaluator(head, data, is_validation=True)
    metric = evaluator.monitored_metric
    if evaluator.uses_detections:
        bind_split_detections(evaluator, data.reader, "val")
    if (metric["metric"] == ACCURACY) != bool(evaluator.suite.accuracy):
        raise InputError(
            f"monitor={monitor}: true/false data has only accuracy, and other data only recalls."
        )
    if metric["metric"] == "zero_shot_recall":
        record = (head.training_record or TrainingRecord()) | data.reader.build_training_record()
        if val_scenes.statistics.triplets <= record.triplets:
            raise InputError(
                f"monitor={monitor}: training has every validation triplet. Monitor another metric."
            )
    return format_metric_name(metric)


def score_head(
    trainer: Trainer, head: PredictMixin, data: SceneDataModule, run: RunDirectory
) -> list[MetricRecord]:
    """Every rank calls this, with a Trainer that has an `Evaluation` and a `ResultWriter`."""
    data.test_split = get_evaluation(trainer).config.split
    module = head if isinstance(head, LightningModule) else EvaluationModule(head)
    with translate_trainer_errors():
        trainer.test(module, datamodule=data, verbose=False)
        trainer.strategy.barrier()
    if not is_first_rank():
        return get_evaluation(trainer).results.results
    if not read_record(run.path)["finished"]:
        raise InputError("The trainer's settings allow no test step. Raise trainer.limit_test_batches.")
    return read_metrics(run.path)["results"]


class ResultWriter(Callback):
    """Writes a test's files. A callback runs in the process that has the results, even a spawned one."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        evaluation = get_evaluation(trainer)
        evaluator = evaluation.evaluator
        reader, backend = evaluator.reader, evaluator.predictor.backend
        assert reader
        examples = reader.examples(evaluation.config.split)
        if evaluation.config.keep_predictions:
            scenes = (
                relocate_scene(scene, example.photo, self.run.path)
                for example in examples
                if (scene := evaluator.get_prediction(example.scene.name))
            )
            write_scenes(self.run.path / "predictions.jsonl", scenes)
        with trainer.precision_plugin.forward_context():
            latency = _measure_latency(evaluator.predictor, islice(examples, MAX_LATENCY_CANDIDATES))
        run_properties = read_record(self.run.path).get("schedule", {})
        if run_properties:  # the papers train on every training image
            run_properties |= reader.describe_training_split()
        write_results(
            self.run,
            evaluation.results,
            reader,
            _collect_error_details(evaluator, examples),
            caveat=reader.caveat,
            **_describe_model(backend, run_properties),
            device=torch.cuda.get_device_name() if backend.device.type == "cuda" else backend.device.type,
            precision=trainer.precision,
            latency_ms=latency,
        )


def _describe_model(backend: Backend, run_properties: RunProperties) -> dict[str, Any]:
    description: dict[str, Any] = {"model": backend.name, "pixels": backend.pixels}
    if not isinstance(backend, RelationModule):  # an ONNX file does not tell these
        counts = {"parameters": 0, "trainable_parameters": 0}
        return description | {"uses_words": False, "departures": [], "revisions": {}} | counts
    head_properties = {
        "pixels": backend.pixels,
        "flip": backend.flips_images,
        "task": backend.vocabulary.task,
    }
    return description | {
        "uses_words": backend.word_table is not None,
        "departures": backend.list_departures(run_properties | head_properties),
        "revisions": backend.hub.revisions,
        "parameters": sum(parameter.numel() for parameter in backend.parameters()),
        "trainable_parameters": sum(x.numel() for x in backend.parameters() if x.requires_grad),
    }


def _collect_error_details(evaluator: Evaluator, examples: Iterable[Example]) -> dict[str, Any]:
    """Return the confusion counts and the sample images of details.json."""
    confusions: Counter[tuple[str, str]] = Counter()
    samples: list[dict[str, Any]] = []
    for example in examples:
        scene, image = example.scene, example.photo
        if predicted := evaluator.get_top_predicates(scene):
            true_and_predicted = zip(
                (relation.predicate for relation in scene.relations), predicted, strict=True
            )
            confusions.update((true_name, name) for true_name, name in true_and_predicted if name)
            if len(samples) < SAMPLE_IMAGES:
                samples.append(
                    {
                        "scene": scene,
                        "guesses": predicted,
                        "photo": str(image.source),
                        "upright": image.upright,
                    }
                )
    return {"confusions": [[*names, count] for names, count in confusions.items()], "samples": samples}


def _measure_latency(predictor: Predictor, examples: Iterable[Example]) -> float | None:
    """Return the median milliseconds to score an image's annotated pairs, without cached features."""
    milliseconds = []
    annotated_examples = (example for example in examples if example.scene.relations)
    with predictor.backend.cache.disable():
        for example in islice(annotated_examples, TIMED_IMAGES):
            start_time = time.perf_counter()
            query = predictor.task.build_query(example, annotated=True, all_pairs=False)
            if len(query.pairs):
                predictor.score_query(query)
                milliseconds.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(milliseconds) if milliseconds else None
