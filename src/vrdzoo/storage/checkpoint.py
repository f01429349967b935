"""The checkpoint format: tensors and plain values, with no class paths."""

import errno
import pickle
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from vrdzoo.errors import InputError
from vrdzoo.files import AnyPath, write_atomically
from vrdzoo.storage.local_models import resolve_local_paths
from vrdzoo.storage.locations import resolve_checkpoint_path
from vrdzoo.storage.migrations import CHECKPOINT_FORMAT_VERSION, migrate_settings
from vrdzoo.storage.model_directory import read_model_directory
from vrdzoo.storage.model_metrics import ModelMetrics, read_run_metrics
from vrdzoo.structures.scene import TrainingRecord, Vocabulary


class Checkpoint(msgspec.Struct, kw_only=True):
    """vrdzoo's keys. last.ckpt also has Lightning's, for resuming."""

    format_version: int = CHECKPOINT_FORMAT_VERSION
    head: str
    settings: dict[str, Any]
    pixels: bool
    words: dict[str, Any]
    vocabulary: Vocabulary
    revisions: dict[str, str]  # of the Hub weights that are referenced, not copied
    preprocessing_version: int = 1
    word_vectors: Any = None
    prompt_vectors: Any = None
    training_record: Any = msgspec.field(default=None, name="seen")  # None in format 1 and imported files
    state_dict: dict[str, Any]
    # Not in a checkpoint file: it comes from the run directory, or from a saved model's config.json.
    metrics: ModelMetrics | None = msgspec.field(default=None, name="figures")

    def as_dict(self) -> dict[str, Any]:
        content = msgspec.structs.asdict(self)
        del content["metrics"], content["training_record"]
        content["vocabulary"] = msgspec.to_builtins(self.vocabulary)
        content["seen"] = None
        if self.training_record is not None:  # one tensor: safely unpickling 100,000 triplets takes seconds
            packed = bytearray(msgspec.msgpack.encode(self.training_record, order="deterministic"))
            content["seen"] = torch.frombuffer(packed, dtype=torch.uint8)
        return content


def load_tensors(path: AnyPath) -> Any:
    """Read a torch file without running any code in it."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint file. Correct the path.")
    try:
        validate_checksums(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds pickled objects, which could run code, or is not a checkpoint. "
            "Use a file of tensors and plain values."
        ) from None
    except Exception as error:  # torch reports damage through many classes
        raise InputError(f"{path} is truncated or damaged ({type(error).__name__}). Copy it again.") from None


def validate_checksums(path: Path) -> None:
    """torch.load does not check its zip archive's CRCs. Its old format has none, and saving can omit them."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(member.CRC for member in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile


def read_checkpoint(path: AnyPath) -> Checkpoint:
    """Read a file, a directory that `save_pretrained` wrote, or a repository of the Hub."""
    local_path = resolve_checkpoint_path(path)
    content = read_model_directory(local_path) if local_path.is_dir() else load_tensors(local_path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is not a vrdzoo checkpoint. `vrdzoo import` converts RVL-BERT's files.")
    if version > CHECKPOINT_FORMAT_VERSION:
        raise InputError(
            f"{path} has the newer format {version}; this release reads {CHECKPOINT_FORMAT_VERSION}. "
            f"Upgrade vrdzoo."
        )
    try:
        checkpoint = msgspec.convert(content, Checkpoint)
        if local_path.is_dir():
            checkpoint = msgspec.convert(resolve_local_paths(content, local_path), Checkpoint)
        if checkpoint.training_record is not None:
            checkpoint.training_record = msgspec.msgpack.decode(
                checkpoint.training_record.numpy().data, type=TrainingRecord
            )
    except (msgspec.DecodeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}. Copy it again.") from None
    checkpoint.settings = migrate_settings(checkpoint.head, checkpoint.settings)
    checkpoint.metrics = checkpoint.metrics or read_run_metrics(local_path)
    return checkpoint


def save_tensors(content: dict[str, Any] | dict[str, Tensor], path: Path) -> None:
    with write_atomically(path) as scratch:
        try:
            torch.save(content, scratch)
        except RuntimeError as error:  # how torch reports a failed write
            raise OSError(errno.ENOSPC, "The write failed, as it does on a full disk") from error
