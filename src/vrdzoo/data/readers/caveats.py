"""Warnings shown with the metrics of datasets whose official metric vrdzoo does not compute."""

from collections.abc import Collection

HICO = (
    "Not HICO-DET's official metric, which is the mAP of detections over 600 interactions. These recalls and "
    "this mean AP are per verb, exclude no_interaction, and are not comparable with published results."
)
OPEN_IMAGES = (
    "Not Open Images' official metric, which is a weighted score of recall and two mAPs of detections. These "
    "metrics exclude the attributes, and are not comparable with published results."
)
PSG = (
    "Not PSG's official metric, which matches segmentation masks. These metrics match boxes, and are not "
    "comparable with published results."
)


def infer_caveat(predicates: Collection[str]) -> str:
    """Return the caveat of PSG or Open Images V6 if `predicates` identify one of them, or else "".

    Both datasets are also distributed in the COCO layouts, where the format does not identify them.
    """
    if {"about to hit", "falling off", "enclosing"}.issubset(predicates):
        return PSG
    if {"highfive", "handshake", "skateboard"}.issubset(predicates):
        return OPEN_IMAGES
    return ""
