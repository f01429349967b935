"""Matching a source of detections to the data, and validating that it belongs to that data."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.inference.detectors.base import ZERO_SHOT_EXAMPLE, DetectionSource
from vrdzoo.inference.detectors.stored import Images, StoredDetections
from vrdzoo.metrics.matching import MIN_IOU, compute_pixel_iou
from vrdzoo.structures.example import Example, strip_annotations
from vrdzoo.structures.scene import Object
from vrdzoo.structures.validation import find_coordinate_errors

log = logging.getLogger(__name__)

# On VRD and V-COCO, about 1% of the ground-truth boxes overlap a same-label box in an unrelated image.
MIN_MATCH_RATE = 0.05
MIN_BOX_COUNT = 8  # fewer boxes are no evidence of a mismatch
MIN_KNOWN_LABELS = 10  # a default detector that knows fewer must know most of the head's labels
STORED_SAMPLE_SIZES = (512,)
MODEL_SAMPLE_SIZES = (4, 64)  # a model is slow, so the larger sample runs only if the smaller one fails
MIN_CLASS_MAPPING_RATIO = 2  # the best class mapping needs more than this multiple of the other's matches


class MatchCounts(NamedTuple):
    matched: int  # the number of ground-truth boxes that a detection of the same label overlaps
    possible: int  # the smaller of the numbers of ground-truth boxes and of detections


def bind_detections(
    source: DetectionSource | None,
    images: Images,
    categories: Mapping[str, str] = {},
    ground_truth: Sequence[Example] = (),
) -> dict[str, int]:
    """Prepare `source` for these images, and validate it. Return the counts for a run's record.

    Args:
        source: The detection source, or None if there is no detector.
        images: The image path of each scene, by the scene's name.
        categories: The dataset's labels by COCO category id.
        ground_truth: The annotated examples. A sample of their boxes is compared with the detections.
    """
    if source is None:
        return {}
    counts = {}
    if isinstance(source, StoredDetections):
        absent_names = source.match_images(images, categories)
        report_absent_images(source, absent_names, len(images))
        counts["images_without_detections"] = len(absent_names)
        if len(source.class_mappings) > 1:
            select_class_mapping(source, sample_examples(ground_truth, STORED_SAMPLE_SIZES[0]))
    source.validate_requested_labels()
    if ground_truth:  # the check moves a model to the CPU
        validate_overlap(source, ground_truth)
    return counts


def validate_default_detector(source: DetectionSource, head_labels: Sequence[str]) -> None:
    """Reject a detector that the user did not name, if it knows few of the head's labels."""
    detector_labels = set(source.labels)
    unknown_labels = [label for label in head_labels if label not in detector_labels]
    known_count = len(head_labels) - len(unknown_labels)
    if known_count < MIN_KNOWN_LABELS and known_count <= len(unknown_labels):
        raise InputError(
            f"The default detector knows {known_count} of this head's {len(head_labels)} labels, and would "
            f"miss {format_truncated_list(unknown_labels)}. Set detector= to a zero-shot detector such as "
            f"{ZERO_SHOT_EXAMPLE}; to one that you trained, or its stored detections (see `vrdzoo convert "
            f"format=coco`); or to {source.name} to use it anyway."
        )


def detect_objects(
    source: DetectionSource, examples: Sequence[Example], device: torch.device
) -> list[Example]:
    """Return the examples with the detected objects and no relations. The boxes must fit their images."""
    detected_examples = [
        Example(replace(example.scene, objects=objects, relations=[]), example.photo)
        for example, objects in zip(examples, source(examples, device), strict=True)
    ]
    for example in detected_examples:
        for message in find_coordinate_errors(example.scene):
            raise InputError(f"{source.name}, image {example.scene.name}: {message}.")
    return detected_examples


def report_absent_images(source: StoredDetections, absent_names: list[str], image_count: int) -> None:
    """Warn about the images that are absent from the file. Raise InputError if all of them are."""
    if absent_names and len(absent_names) == image_count:
        raise InputError(
            f"The detector file {source.path} has no image of this data, but "
            f"{format_truncated_list([*source.index_by_key], 3)}; "
            f"{source.matching_hint}. One of the data's ids is {absent_names[0]!r}."
        )
    if absent_names:
        log.warning(
            "%d of the %d images are absent from %s, and count as missed: %s",
            len(absent_names),
            image_count,
            source.path,
            format_truncated_list(absent_names, 3),
        )


def select_class_mapping(source: StoredDetections, examples: Sequence[Example]) -> None:
    """Keep only the class mapping under which the detections best match the ground-truth boxes."""
    class_mappings = source.class_mappings
    match_counts = []
    for class_mapping in class_mappings:
        source.class_mappings = [class_mapping]
        match_counts.append(count_matches(source, examples).matched)
    source.class_mappings = class_mappings
    if max(match_counts) <= MIN_CLASS_MAPPING_RATIO * min(match_counts):
        category_id = next(iter(source.scenes.statistics.objects))
        first_label, second_label = (class_mapping[category_id] for class_mapping in class_mappings)
        raise InputError(
            f"{source.path}: category_id {category_id} is {first_label!r} by the categories, which start at "
            f"0, but {second_label!r} if Ultralytics wrote the file, since it counts from 1. Put it in a "
            'directory with only a JSON file of {"categories": [{"id": 1, "name": "person"}, ...]}, which '
            "names the ids from 1 as the detector does."
        )
    best_index = int(np.argmax(match_counts))
    source.class_mappings = [class_mappings[best_index]]


def validate_overlap(source: DetectionSource, ground_truth: Sequence[Example]) -> None:
    """Raise InputError if almost no detection overlaps a ground-truth box of the same label."""
    sample_sizes = STORED_SAMPLE_SIZES if isinstance(source, StoredDetections) else MODEL_SAMPLE_SIZES
    for sample_size in sample_sizes:
        examples = sample_examples(ground_truth, sample_size)
        counts = count_matches(source, examples)
        has_nothing_to_match = len(examples) == len(ground_truth) and not counts.possible
        if counts.matched > MIN_MATCH_RATE * counts.possible or has_nothing_to_match:
            return
    if counts.possible >= MIN_BOX_COUNT:
        raise InputError(
            f"Almost no detection of {source.name} overlaps a ground-truth box of the same label: "
            f"{counts.matched:,} of a possible {counts.possible:,}, in {len(examples):,} images. "
            "Likely causes: its image ids refer to other images; its class ids are off by one; its labels "
            "are not the data's; or its boxes have another format, image size or EXIF rotation. "
            "Correct the detections, or use another detector=."
        )


def sample_examples(examples: Sequence[Example], count: int) -> list[Example]:
    """Return up to `count` evenly spaced examples."""
    indices = np.linspace(0, len(examples), min(count, len(examples)), endpoint=False).astype(int)
    return [examples[index] for index in indices.tolist()]


def count_matches(source: DetectionSource, examples: Sequence[Example]) -> MatchCounts:
    """Run `source` on the examples, and count the ground-truth objects that it detects."""
    unannotated_examples = [strip_annotations(example) for example in examples]
    # On the CPU: initialising CUDA here would prevent a Trainer from forking its ranks.
    detections = source(unannotated_examples, torch.device("cpu"))
    annotations = [example.scene.objects for example in examples]
    matched_count = sum(map(count_matched_objects, annotations, detections))
    annotation_count = sum(map(len, annotations))
    detection_count = sum(map(len, detections))
    return MatchCounts(matched_count, min(annotation_count, detection_count))


def count_matched_objects(ground_truth_objects: list[Object], detected_objects: list[Object]) -> int:
    """Count the ground-truth objects that a detection of the same label overlaps by at least MIN_IOU."""
    ground_truth_boxes, ground_truth_labels = _convert_to_arrays(ground_truth_objects)
    detected_boxes, detected_labels = _convert_to_arrays(detected_objects)
    ious = compute_pixel_iou(ground_truth_boxes[:, None], detected_boxes)  # [ground truth, detected]
    is_same_label = ground_truth_labels[:, None] == detected_labels
    is_match = (ious >= MIN_IOU) & is_same_label
    return int(is_match.any(1).sum())


def _convert_to_arrays(objects: list[Object]) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes [N, 4] and the labels [N]."""
    boxes = np.reshape([item.box for item in objects], (-1, 4))
    labels = np.array([item.label for item in objects], object)
    return boxes, labels
