"""How a vision model expects its pixels to be normalized, according to its own image processor."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from vrdzoo.errors import InputError
from vrdzoo.storage.hub import Hub

log = logging.getLogger(__name__)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
PROBE_COLORS = ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255))
PROBE_SIZE = (64, 64)


class Normalization(NamedTuple):
    """The model's input is (pixels / 255 - mean) / std, with the channels in its own order."""

    mean: Sequence[float]
    std: Sequence[float]
    is_bgr: bool = False


IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
# For a directory without a processor: the model types whose releases all share one normalization.
NORMALIZATION_BY_MODEL_TYPE = {
    "siglip_vision_model": Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "clip_vision_model": Normalization(
        (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    ),
}


def get_timm_normalization(pretrained_config: dict[str, Any]) -> Normalization:
    return Normalization(
        pretrained_config.get("mean") or IMAGENET.mean, pretrained_config.get("std") or IMAGENET.std
    )


def read_torchvision_normalization(hub: Hub, name: str) -> Normalization:
    """Of a timm repository that is loaded into torchvision's class."""
    if hub.preprocessing_version == 1:
        return IMAGENET
    return get_timm_normalization(
        json.loads(hub.get_file(name, "config.json").read_bytes()).get("pretrained_cfg", {})
    )


def read_transformers_normalization(hub: Hub, name: str, model_type: str) -> Normalization:
    directory = Path(name).expanduser()
    files = [file for file in PROCESSOR_FILES if not directory.is_dir() or (directory / file).exists()]
    if hub.preprocessing_version == 1:  # these checkpoints were trained with two values of one file
        config = json.loads(hub.get_file(name, files[0]).read_bytes()) if PROCESSOR_FILES[0] in files else {}
        return Normalization(
            config.get("image_mean") or IMAGENET.mean, config.get("image_std") or IMAGENET.std
        )
    if files:
        return measure_normalization(hub.load_pretrained(name, "AutoImageProcessor"), name)
    if model_type not in NORMALIZATION_BY_MODEL_TYPE:
        log.warning("%s has no image processor, so ImageNet's mean and standard deviation are used.", name)
    return NORMALIZATION_BY_MODEL_TYPE.get(model_type, IMAGENET)


def measure_normalization(processor: Any, name: str) -> Normalization:
    """Run the processor on images of one color, which covers all its rescaling and channel options."""
    images = [Image.new("RGB", PROBE_SIZE, color) for color in PROBE_COLORS]
    pixels = processor(images=images, return_tensors="pt")["pixel_values"].double()
    if pixels.shape[:2] == (len(images), 3) and pixels.ndim == 4:
        outputs = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]  # [colors, output channels]
        offsets, responses = outputs[0], outputs[1:] - outputs[0]
        is_bgr = bool(responses[0].abs().argmax() == 2)
        scales = (responses.flip(0) if is_bgr else responses).diagonal()
        if torch.allclose(responses.abs().sum(0), scales.abs(), rtol=1e-3) and scales.all():
            # Rounding removes the error of fp32, and adding 0 the sign of a zero.
            mean, std = ((x.round(decimals=6) + 0).tolist() for x in (-offsets / scales, 1 / scales))
            return Normalization(mean, std, is_bgr)
    raise InputError(
        f"The image processor of {name} does not output a normalized RGB or BGR image. "
        "Name another vision encoder, such as facebook/dinov2-small."
    )
