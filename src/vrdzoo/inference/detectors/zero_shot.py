"""Zero-shot (open-vocabulary) detectors, which take their labels as text."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from vrdzoo.errors import InputError
from vrdzoo.inference.detectors.base import ZERO_SHOT_EXAMPLE
from vrdzoo.inference.detectors.hub_detector import Detector, parse_detector_name
from vrdzoo.storage.hub import Hub

SUPPORTED_TYPES = ("owlvit", "owlv2")
# These encode all labels as one caption, fuse it with each image, and predict caption tokens, not classes.
UNSUPPORTED_TYPES = ("grounding-dino", "mm-grounding-dino", "omdet-turbo")


def is_zero_shot(hub: Hub, name: str) -> bool:
    """Return whether the model is a zero-shot detector. Raise InputError if it is an unsupported one."""
    model_name, _ = parse_detector_name(name)
    try:
        config = json.loads(hub.get_file(model_name, "config.json").read_bytes())
        model_type = config.get("model_type")
    except (OSError, ValueError, AttributeError):  # loading the model reports the error
        return False
    if model_type in UNSUPPORTED_TYPES:
        raise InputError(
            f"{name} is a zero-shot detector of type {model_type}, which is not supported. Use OWL-ViT or "
            f"OWLv2, such as {ZERO_SHOT_EXAMPLE}, or pass its stored detections as detector=FILE."
        )
    return model_type in SUPPORTED_TYPES


class ZeroShotDetector(Detector):
    """OWL-ViT or OWLv2, in fp32. Each box gets the highest-scoring of `labels`."""

    default_threshold = 0.05  # tuned for OWL-ViT on VRD's validation images

    def __init__(self, hub: Hub, name: str, threshold: float, labels: Sequence[str]) -> None:
        if not labels:
            raise InputError(
                f"{name} needs the labels to detect, and the head has no object labels. "
                "Add detector_labels=[person,dog,...]."
            )
        super().__init__(hub, name, "AutoModelForZeroShotObjectDetection", threshold, precision="32")
        self.class_names = dict(enumerate(labels))
        tokenizer = hub.load_tokenizer(name)
        tokens = tokenizer(
            list(labels),  # no prompt template: "a photo of a ..." lowered the recall of VRD's relations
            padding=True,
            truncation=True,
            max_length=self.model.config.text_config.max_position_embeddings,
            return_tensors="pt",
        )
        dual_encoder = getattr(self.model, self.model.config.model_type)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.label_embeddings = dual_encoder.get_text_features(**tokens).pooler_output  # [labels, D]

    def _predict_queries(self, pixel_values: Tensor, pixel_mask: Tensor | None) -> Tensor:
        """Run the steps of the model's `forward`, but reuse the label embeddings for every image."""
        feature_map = self.model.image_embedder(pixel_values)[0]  # [B, rows, columns, D]
        patch_features = feature_map.flatten(1, 2)  # [B, patches, D]; each patch is a query
        self.label_embeddings = self.label_embeddings.to(pixel_values.device)
        label_embeddings = self.label_embeddings[None]  # [1, labels, D]
        logits = self.model.class_predictor(patch_features, label_embeddings)[0]  # [B, patches, labels]
        boxes = self.model.box_predictor(patch_features, feature_map)  # [B, patches, 4]
        return torch.cat([boxes, logits], 2)
