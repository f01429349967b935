"""`vrdzoo predict`"""

import heapq
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from vrdzoo.backbones.cache import DEFAULT_CACHE_GB
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.export.onnx_model import OnnxModel
from vrdzoo.files import AnyPath
from vrdzoo.inference.detectors.base import DetectionSource
from vrdzoo.inference.detectors.factory import (
    build_detection_source,
    compute_detector_fingerprint,
    needs_images,
    resolve_threshold,
)
from vrdzoo.inference.detectors.hub_detector import DEFAULT_DETECTOR
from vrdzoo.inference.detectors.validation import bind_detections, validate_default_detector
from vrdzoo.inference.selection import TripletSelection
from vrdzoo.metrics.rows import gather_objects
from vrdzoo.models.registry import load, resolve_checkpoint
from vrdzoo.storage.fingerprints import compute_fingerprint, compute_short_hash
from vrdzoo.storage.result_store import PICTURE_PATTERNS, PICTURES_DIRECTORY, ResultStore
from vrdzoo.storage.run_directory import RunDirectory
from vrdzoo.structures.precision import get_autocast_dtype
from vrdzoo.training.module import RelationModule
from vrdzoo.video.decoding import is_video
from vrdzoo.workflows.prediction_input import PredictionInput, has_boxes, resolve_input_paths
from vrdzoo.workflows.prediction_job import PredictionJob
from vrdzoo.workflows.prediction_output import MATCHES_FILE, PREDICTIONS_FILE, TRIPLETS_FILE, PredictionOutput
from vrdzoo.workflows.prediction_ranks import launch_ranks
from vrdzoo.workflows.prediction_video import VideoInput


def predict(
    checkpoint: AnyPath | None = None,
    input: AnyPath | Sequence[AnyPath] = (),
    output: AnyPath | None = None,
    *,
    top: int | None = 100,
    k: int = 1,
    subjects: Sequence[str] | None = None,
    predicates: Sequence[str] | None = None,
    objects: Sequence[str] | None = None,
    min_score: float | None = None,
    balance: float = 0.0,
    detector: AnyPath | None = None,
    detector_labels: Sequence[str] | None = None,
    threshold: float | None = None,
    pictures: bool | Sequence[str] = False,
    frame_stride: int = 1,
    pixels: bool | None = None,
    device: str | None = None,
    devices: int = 1,
    precision: str | int = "auto",
    cache: AnyPath | None = None,
    cache_gb: float = DEFAULT_CACHE_GB,
) -> Path:
    """Relate the objects of a scene file, or those that a detector finds in images, directories or a video.

    Without a `checkpoint`, the ready model is used. An input that fails does not stop the others: it is named
    in the error raised at the end. Results are committed as they are made, and a later call with the same
    `output` computes only those that are missing or whose input has changed.
    """
    config = dict(locals())
    checkpoint = resolve_checkpoint(checkpoint)
    # The annotation needs these classes, so Lightning is imported while `import_workflow` pauses the GC.
    head: RelationModule | OnnxModel = load(
        checkpoint, pixels=pixels, precision=precision, cache=cache, cache_gb=cache_gb
    )
    head.balance = balance
    predictor = head.build_predictor(predicates)
    selection = TripletSelection(top, k, min_score, subjects, objects)
    root, paths = resolve_input_paths(input)
    detector = detector or (None if has_boxes(root) else DEFAULT_DETECTOR)
    reads_images = head.pixels or needs_images(detector) or not has_boxes(root)
    source: PredictionInput
    if is_video(root):
        source = VideoInput(root, frame_stride, selection, bool(pictures), cache)
        selection = source.get_frame_selection()
        pictures = False  # the video replaces those of each scene
    elif frame_stride != 1:
        raise InputError(f"frame_stride={frame_stride} needs a video, and {root} is none. Remove it.")
    else:
        source = PredictionInput(root, paths, reads_images, bool(pictures), cache)
    config["threshold"] = threshold = resolve_threshold(detector, threshold, cache)
    inputs = {
        "checkpoint": compute_fingerprint(checkpoint, cache),
        "input": source.fingerprint,
        "detector": compute_detector_fingerprint(detector, cache),
    }
    is_search = any(names is not None for names in (subjects, predicates, objects))
    files = PredictionOutput(source, is_search, bool(pictures))
    patterns = [*files.list_patterns(), *(PICTURE_PATTERNS if pictures else ())]
    with ExitStack() as stack:
        stack.callback(source.fingerprint_cache.save)
        run = stack.enter_context(
            RunDirectory("predict", output, config, inputs, patterns, partial(_covers_run, source))
        )
        path = run.path / PREDICTIONS_FILE
        if run.finished:
            if _is_up_to_date(run, source):
                print(f"These predictions are already in {path}")
                return path
            run.reopen()
        rank = stack.enter_context(launch_ranks(devices, device))
        head.to(rank.device)
        predictor.detector = build_detection_source(
            detector, threshold, detector_labels, head.vocabulary, cache, precision
        )
        if predictor.detector and config["checkpoint"] and not config["detector"]:
            validate_default_detector(predictor.detector, head.vocabulary.objects)
        write_pictures = None
        if pictures:
            from vrdzoo.report.explanations import build_picture_writer

            write_pictures = build_picture_writer(predictor, pictures, run.path / PICTURES_DIRECTORY)
        stack.enter_context(predictor.autocast())
        counts = _bind_objects(predictor.detector, source, selection)
        run.start(precision="bf16-mixed" if get_autocast_dtype(head.device) else "32-true", **counts)
        store = ResultStore(run.path)
        job = PredictionJob(source, predictor, selection, store, reads_images, write_pictures)
        windows = job.iterate_windows(rank)
        if rank.process_count > 1:
            # This also waits for run.json, without which a part would be taken for an unrelated file.
            if len(set(gather_objects((run.path.resolve(), source.fingerprint, len(source.scenes))))) > 1:
                raise InputError("The processes of one job differ in input= or output=. Give all the same.")
            windows = heapq.merge(*gather_objects(list(windows)), key=lambda window: window.start)
        if rank.index_in_job:
            return path
        files.write_files(run.path, store, windows)
        _finish_run(run, files)
    return path


def _covers_run(source: PredictionInput, earlier_run: RunDirectory) -> bool:
    """An input at other paths may continue a run only if it has all of that run's scenes, unchanged."""
    keys = {location.key for location in ResultStore(earlier_run.path).earlier_locations}
    return bool(keys) and keys <= set(source.list_keys())


def _is_up_to_date(run: RunDirectory, source: PredictionInput) -> bool:
    is_same_input = run.record["inputs"]["input"] == source.fingerprint and not source.errors
    return is_same_input and run.record.get("content") == compute_short_hash(source.list_keys(), 16)


def _bind_objects(
    detector: DetectionSource | None, source: PredictionInput, selection: TripletSelection
) -> dict[str, int]:
    """Check the detector, or the input's own objects, against the request. Return counts for run.json."""
    if detector is None:
        labels = source.scenes.statistics.objects
        if "" not in labels:  # otherwise the head predicts labels
            selection.validate_labels(labels, source.path)
        return {}
    counts = bind_detections(detector, {scene.name: scene.image for scene in source.scenes})
    selection.validate_labels(detector.labels, detector.name)
    return counts


def _finish_run(run: RunDirectory, files: PredictionOutput) -> None:
    """Record and print the outcome. Raise if an input failed."""
    scene_count = len(files.locations)
    path = run.path / PREDICTIONS_FILE
    print(f"Wrote {scene_count} scene(s) to {path}, and their triplets to {TRIPLETS_FILE}")
    if kept_count := scene_count - files.computed_count:
        print(f"Computed {files.computed_count}, and kept {kept_count} from earlier runs.")
    if files.ranking:
        print(f"{len(files.ranking.list_indices())} of them have a match, and are ranked in {MATCHES_FILE}")
    content_hash = compute_short_hash([location.key for location in files.locations], 16)
    run.update(finished=not files.errors, failed=files.errors, content=content_hash)
    if files.errors:
        listed_errors = format_truncated_list(files.errors, 20, "\n")
        raise InputError(
            f"{len(files.errors)} input(s) were left out ({run.path / 'run.json'} lists them):\n"
            + listed_errors
        )
