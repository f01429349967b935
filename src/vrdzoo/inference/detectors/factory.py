"""Building a detection source from the `detector` setting: a Hub model, or stored detections."""

from collections.abc import Sequence
from pathlib import Path

from vrdzoo.errors import InputError, Probability, validate_settings
from vrdzoo.files import AnyPath, glob_ignoring_case
from vrdzoo.inference.detectors.base import DetectionSource
from vrdzoo.inference.detectors.coco_results import CocoResults, find_annotation_files, is_coco_results
from vrdzoo.inference.detectors.hub_detector import ClosedSetDetector, parse_detector_name
from vrdzoo.inference.detectors.stored import SceneFileDetections
from vrdzoo.inference.detectors.yolo_labels import YoloLabels, find_class_names, is_yolo_directory
from vrdzoo.inference.detectors.zero_shot import ZeroShotDetector, is_zero_shot
from vrdzoo.storage.fingerprints import compute_fingerprint, compute_short_hash
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.precision import PRECISION_NAMES, Precision
from vrdzoo.structures.scene import Vocabulary
from vrdzoo.structures.validation import parse_name_list


def is_scene_file(name: AnyPath) -> bool:
    """Return whether the name has the extension of a scene file. COCO results have one of them too."""
    return str(name).lower().endswith((".jsonl", ".json", ".ndjson", ".gz"))


def needs_images(detector: AnyPath | None) -> bool:
    """Return whether `detector` is a model, which reads images, and not stored detections."""
    if detector is None:
        return False
    return not (is_scene_file(detector) or is_yolo_directory(Path(detector).expanduser()))


def compute_detector_fingerprint(detector: AnyPath | None, cache: AnyPath | None) -> str | None:
    """Return a fingerprint of the detector, its input size, and any files that define its class names."""
    model_name, shortest_edge = parse_detector_name(detector)
    if shortest_edge is not None:
        return f"{compute_fingerprint(model_name, cache)}:{shortest_edge}"
    fingerprint = compute_fingerprint(detector, cache)
    path = Path(detector or "").expanduser()
    if detector and is_yolo_directory(path):
        _, class_names = find_class_names(path)
        return compute_short_hash([fingerprint, class_names], 16)
    if is_coco_results(path):
        annotation_fingerprints = [compute_fingerprint(file, cache) for file in find_annotation_files(path)]
        return compute_short_hash([fingerprint, *annotation_fingerprints], 16)
    return fingerprint


def list_detector_files(detector: AnyPath) -> list[Path]:
    """Return the local files that can affect a detector, including those that may define its class names."""
    name, _ = parse_detector_name(detector)
    path = Path(name).expanduser()
    if path.is_dir():
        files = sorted(path.iterdir())
        if is_yolo_directory(path):
            class_names_path, _ = find_class_names(path)
            files.append(class_names_path)
        return files
    if is_coco_results(path):
        return [path, *glob_ignoring_case(path.parent, "*.json")]
    return [path]


def resolve_threshold(detector: AnyPath | None, threshold: float | None, cache: AnyPath | None) -> float:
    """Return `threshold`, validated, or else the default for this type of detector.

    A run records the resolved value, so that an explicit default and an omitted one compare equal.
    """
    if threshold is not None:
        return validate_settings(threshold, Probability, "threshold")
    if detector and not needs_images(detector):
        return 0.0  # stored detections were filtered when they were written
    if needs_images(detector) and is_zero_shot(Hub(cache=cache), str(detector)):
        return ZeroShotDetector.default_threshold
    return ClosedSetDetector.default_threshold


def build_detection_source(
    detector: AnyPath | None,
    threshold: float,
    labels: Sequence[str] | None,
    vocabulary: Vocabulary,
    cache: AnyPath | None,
    precision: object = None,
) -> DetectionSource | None:
    """Build the source that `detector` names, or None. Call `bind_detections` before using the result.

    Args:
        detector: A Hub model, a model directory, a scene file, COCO results or a directory of YOLO labels.
        threshold: The minimum confidence of a detection.
        labels: The `detector_labels` setting. Without it, a zero-shot detector detects the object labels of
            `vocabulary`, and any other source detects all of its classes.
        vocabulary: The head's vocabulary.
        cache: The cache directory.
        precision: The user's setting. The head's default precision does not apply to the detector.
    """
    requested_labels = None if labels is None else parse_name_list(labels, "detector_labels")
    if detector is None:
        if requested_labels:
            raise InputError("detector_labels= needs a detector. Add detector=, or remove the labels.")
        return None
    name = str(detector)
    path = Path(detector).expanduser()
    hub = Hub(cache=cache)
    source: DetectionSource
    if is_yolo_directory(path):
        source = YoloLabels(path, threshold)
    elif is_coco_results(path):
        source = CocoResults(path, threshold)
    elif is_scene_file(path):
        source = SceneFileDetections(path, threshold)
    elif is_zero_shot(hub, name):
        source = ZeroShotDetector(hub, name, threshold, requested_labels or vocabulary.objects)
    else:
        source = ClosedSetDetector(hub, name, threshold, get_detector_precision(precision))
    source.requested_labels = requested_labels or ()
    source.head_labels = frozenset(vocabulary.objects)
    return source


def get_detector_precision(precision: object) -> Precision:
    """Map `precision` or `trainer.precision` to the detector's. It uses neither fp16 nor fp64."""
    if str(precision).startswith("64"):
        return "32"
    return PRECISION_NAMES.get(str(precision), "auto")
