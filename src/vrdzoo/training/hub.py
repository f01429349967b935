"""Saving a checkpoint in the layout of the Hugging Face Hub."""

import logging
import os
from pathlib import Path, PurePath
from typing import Any

import msgspec
from huggingface_hub import ModelCard, ModelCardData

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.storage.checkpoint import Checkpoint
from vrdzoo.storage.local_models import remove_local_paths
from vrdzoo.storage.locations import CONFIG_FILE, WEIGHTS_FILE
from vrdzoo.storage.model_card import TAGS, TEMPLATE, build_card_fields
from vrdzoo.storage.model_directory import write_model_directory

log = logging.getLogger(__name__)

DOWNLOAD_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")


def validate_save_directory(directory: Path) -> None:
    if directory.is_file():
        raise InputError(f"{directory} is a file. Name a directory.")
    if existing_files := [name for name in (CONFIG_FILE, WEIGHTS_FILE) if (directory / name).exists()]:
        raise InputError(
            f"{directory} already holds {format_truncated_list(existing_files)}. Choose another directory."
        )


def save_model_directory(checkpoint: Checkpoint, directory: Path) -> None:
    if path := checkpoint.words.get("path"):  # its vectors are stored, so the file is never read again
        checkpoint.words["path"] = PurePath(path).name
    setting_values = (*checkpoint.settings.values(), *checkpoint.words.values())
    if local_directories := sorted(set(filter(_is_directory, setting_values))):
        log.warning(
            "The model needs the local directories %s. Other machines need copies.",
            format_truncated_list(local_directories),
        )
    content = checkpoint.as_dict() | {"figures": msgspec.to_builtins(checkpoint.metrics)}
    write_model_directory(remove_local_paths(content), directory)


def build_model_card(checkpoint: Checkpoint, metadata: dict[str, Any]) -> ModelCard:
    """`metadata`, such as a license, goes into the card's header."""
    defaults: dict[str, Any] = {"library_name": "vrdzoo", "tags": TAGS}
    header = ModelCardData(**defaults | metadata)
    return ModelCard.from_template(header, template_str=TEMPLATE, **build_card_fields(checkpoint))


def _is_directory(setting: object) -> bool:
    # Path's methods raise on some strings, such as a long prompt.
    return isinstance(setting, str) and os.path.isdir(os.path.expanduser(setting))  # noqa: PTH111, PTH112
