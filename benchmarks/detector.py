"""python benchmarks/detector.py VRD_800 [val]: DETR's box recall at its published and our default size."""

import sys
import time
from contextlib import nullcontext

import torch
from precision import as_if_native_bf16
from tabulate import tabulate
from torchvision.ops import box_iou

from vrdzoo import VRDDataModule
from vrdzoo.inference.detectors.factory import build_detection_source, resolve_threshold
from vrdzoo.inference.detectors.hub_detector import DEFAULT_DETECTOR, DETR
from vrdzoo.structures.scene import Object


def stack_boxes(objects: list[Object]) -> torch.Tensor:
    """Return the boxes [N, 4]."""
    return torch.tensor([item.box for item in objects]).view(-1, 4)


def format_hits(hits: list[bool]) -> str:
    return f"{sum(hits)} of {len(hits)}"


if __name__ == "__main__":
    data = VRDDataModule(sys.argv[1], val_fraction=0.3)
    split = sys.argv[2] if len(sys.argv) > 2 else "test"
    examples = list(data.examples(split))
    rows = []
    for name, precision in ((DETR, 32), (DEFAULT_DETECTOR, 32), (DEFAULT_DETECTOR, "auto")):
        threshold = resolve_threshold(name, None, None)
        detector = build_detection_source(name, threshold, None, data.vocabulary, None, precision)
        assert detector is not None
        is_fp32 = precision == 32
        start_time = time.process_time()
        with nullcontext() if is_fp32 else as_if_native_bf16():
            detections = detector(examples, torch.device("cpu"))
        seconds_per_image = (time.process_time() - start_time) / len(examples)

        object_hits = []
        relation_hits = []
        for example, detected_objects in zip(examples, detections, strict=True):
            ious = box_iou(stack_boxes(example.scene.objects), stack_boxes(detected_objects))
            is_detected = (ious >= 0.5).any(1).tolist()
            object_hits += is_detected
            for relation in example.scene.relations:
                relation_hits.append(is_detected[relation.subject] and is_detected[relation.object])
        rows.append(
            [
                name,
                "fp32" if is_fp32 else "bf16",
                format_hits(object_hits),
                format_hits(relation_hits),
                sum(map(len, detections)),
                f"{seconds_per_image:.2f}" if is_fp32 else "",  # bf16 may be emulated, so it is not timed
            ]
        )
    headers = ["Detector", "Precision", "Boxes recalled", "Relations with both boxes", "Detections", "CPU s"]
    print(tabulate(rows, headers, "github"))
