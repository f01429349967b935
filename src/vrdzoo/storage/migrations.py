"""Migrations of stored files. A setting that a file lacks gets the value that its release behaved as."""

import re
from collections.abc import Collection
from typing import Any

CHECKPOINT_FORMAT_VERSION = 3
RUN_FORMAT_VERSION = 2  # of run directories
# Version 1 took only a mean and a standard deviation from preprocessor_config.json, and accepted a pooled
# token as a 1 x 1 map. A head keeps the version that it was trained with.
PREPROCESSING_VERSION = 2
_EVERY_HEAD = {"predicate_loss": "softmax", "name_objects": False, "naming_backbone": None, "naming_lr": 0.1}
_NETWORK = {"prompt": "a photo of a person PREDICATE something", "prompt_scale": 1.0}  # only for SigLIP
# Format 1's behaviour, for the settings that it lacks or that had another default then.
_DEFAULTS_OF_1: dict[str, dict[str, Any]] = {
    "rvl_bert": _NETWORK
    | {
        "res5": True,
        "init_parts": "all",
        "visual_layers": None,
        "mask_width": None,
        "mask_gain": 1.0,
        "mask_weight": 1.0,
        "relative_boxes": False,
        "epochs": 6,
        "visual_lr": 0.3,
        "least_side": None,
        "visual_gain": 0.01,
        "inputs_lr": 0.01,
    },
    "lpga": _NETWORK | {"logit_scale": 1.0, "bottleneck": 32, "visual_scale": 0.1, "visual_lr": 0.1},
    "onepass": _NETWORK | {"backbone": "facebook/dinov2-small"},
}


# Format 2's behaviour, for the settings that it lacks.
_DEFAULTS_OF_2: dict[str, dict[str, Any]] = {
    head: {"visual_gate": False} for head in ("rvl_bert", "lpga", "onepass", "ready")
}
_DEFAULTS_OF_2["lpga"] |= dict.fromkeys(("feature_dropout", "label_noise", "jitter"), 0.0)


def migrate_settings(head: str, settings: dict[str, Any]) -> dict[str, Any]:
    return _EVERY_HEAD | _DEFAULTS_OF_1.get(head, {}) | _DEFAULTS_OF_2.get(head, {}) | settings


def add_model_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A run's config.yaml lacks the settings that were added after its release."""
    if model := config.get("model"):
        return config | {"model": _DEFAULTS_OF_2.get(model["name"], {}) | model}
    return config


# Format 3 renamed these modules of the built-in networks. The patterns apply in order.
_NETWORK_RENAMES = {
    r"^match\.": "prompt_similarity.",
    # onepass and Motifs
    r"^label\.": "label_projection.",
    r"^place\.": "box_projection.",
    r"^look\.": "visual_projection.",
    r"\bends\.roles\.": "role_projections.",
    r"^(context\.\d+)\.pair\.": r"\1.edge_mlp.",
    r"^(context\.\d+)\.logits\.": r"\1.attention.",
    r"^(head|out)\.": "classifier.",
    r"_context\.ways\.": "_context.directions.",
    r"^chosen_label\.": "edge_label_projection.",
    r"^union\.": "union_projection.",
    r"^table\.": "frequency_table.",
    r"^roles\.(\d\.(weight|bias))$": r"role_projections.\1",
    # VTransE
    r"^roles\.0\.": "subject_projection.",
    r"^roles\.1\.": "object_projection.",
    r"\.of_object\.": ".feature_layer.",
    r"\.of_location\.": ".location_layer.",
    r"\.rest\.": ".output_layers.",
    # RVL-BERT
    r"^inputs\.": "visual_embeddings.",
    r"^attention\.narrow\.": "attention.word_projection.",
    r"^attention\.widen\.": "attention.output_projection.",
    r"\.standardise\.seen$": ".standardise.count",
    r"\.standardise\.": ".standardize.",
}
_DECODER_RENAMES = {"embed": "embedding", "out": "classifier"}


def migrate_state_dict(
    state: dict[str, Any], format_version: int, expected_keys: Collection[str]
) -> dict[str, Any]:
    """Return a copy of `state` with the current keys. `expected_keys` are those of the head that loads it."""
    if format_version >= 3:
        return dict(state)
    if format_version == 1:
        state = _migrate_state_to_format_2(state, expected_keys)
    return {_migrate_key_to_format_3(key, expected_keys): value for key, value in state.items()}


def _migrate_state_to_format_2(state: dict[str, Any], expected_keys: Collection[str]) -> dict[str, Any]:
    """RVL-BERT's and LPGA's layers moved into `network`, and the frequency table became sparse."""
    migrated = {}
    for key, value in state.items():
        network_key = "network." + key.replace("branches.branches.", "branches.", 1)
        is_in_network = _migrate_key_to_format_3(network_key, expected_keys) in expected_keys
        migrated[network_key if is_in_network else key] = value
    if "keys" in (table := migrated.get("table._extra_state", {})):
        counts = table["counts"].flatten(1)
        rows, columns = counts.nonzero().T
        indices = table["keys"][rows] * counts.shape[1] + columns
        migrated["table._extra_state"] = {"cells": indices, "counts": counts[rows, columns]}
    return migrated


def _migrate_key_to_format_3(key: str, expected_keys: Collection[str]) -> str:
    """The parts of a built-in head moved into `model`. A plugin's own keys do not change."""
    if key in expected_keys:
        return key
    if key == "idle":
        return "dummy_parameter"
    module, _, rest = key.partition(".")
    has_model = any(name.startswith("model.network.") for name in expected_keys)
    if module in ("namer", "naming_backbone"):
        submodule = "backbone." if module == "naming_backbone" else ""
        return f"{'model.' if has_model else ''}object_classifier.{submodule}{rest}"
    if not has_model:
        return key
    if module == "decoder":
        layer, _, parameter = rest.partition(".")
        return f"model.network.label_decoder.{_DECODER_RENAMES.get(layer, layer)}.{parameter}"
    if module == "network":
        if not rest.startswith("bert."):
            for pattern, replacement in _NETWORK_RENAMES.items():
                rest = re.sub(pattern, replacement, rest)
        # The ready model's network now contains that of onepass.
        wraps_onepass = any(name.startswith("model.network.onepass.") for name in expected_keys)
        is_wrapped = wraps_onepass and not rest.startswith("pooling.")
        return f"model.network.{'onepass.' if is_wrapped else ''}{rest}"
    return f"model.{key}" if module == "backbone" else key


def migrate_config(config: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Format 1's config.yaml leaves out what `init=` decided, which its run.json has."""
    if "model" in config:
        ran = config["model"] | record.get("settings", {})
        config["model"] = migrate_settings(ran["name"], ran)
    if record["verb"] == "predict":  # it took bf16 on a GPU, as "auto" does
        config["precision"] = "auto"
    if "detector" in config:
        config["detector_labels"] = None
    data = config.get("data", {})
    if data.get("flip_safe") and data["name"] != "jsonl":  # the default then; the vocabulary now decides
        data["flip_safe"] = None
    return config


def migrate_threshold(config: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """A run whose record has no "threshold" ignored that setting for a scene file of detections."""
    is_scene_file = str(config.get("detector")).lower().endswith((".jsonl", ".ndjson", ".gz"))
    return config | {"threshold": 0.0} if is_scene_file and "threshold" not in record else config


def migrate_fingerprints(inputs: dict[str, str | None]) -> dict[str, str | None]:
    """Release 0.2.0 wrote a hash of the file sizes before the hash of these inputs' content."""
    return inputs | {
        key: re.sub(r"\b[0-9a-f]{16} (?=[0-9a-f]{16}$)", "", fingerprint)
        for key in ("photographs", "word vectors")
        if (fingerprint := inputs.get(key))
    }
