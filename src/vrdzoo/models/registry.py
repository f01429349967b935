"""Finding heads by name, through the entry-point group `vrdzoo.heads`, and loading stored ones."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vrdzoo.errors import InputError
from vrdzoo.files import AnyPath
from vrdzoo.plugins import HEAD_GROUP, get_entry_points
from vrdzoo.storage.locations import resolve_checkpoint_path
from vrdzoo.training.settings import HeadSettings

if TYPE_CHECKING:
    from vrdzoo.export.onnx_model import OnnxModel
    from vrdzoo.training.module import RelationModule

READY_MODEL_PATH = Path(__file__).parent / "ready/weights.ckpt"


def list_head_names() -> list[str]:
    return sorted(get_entry_points(HEAD_GROUP).names)


def get_head_class(name: str) -> type["RelationModule"]:
    if name not in list_head_names():
        raise InputError(
            f"No head is named {name!r}. Install its package, or choose from {list_head_names()}. Your own "
            f"class needs an entry point in the group {HEAD_GROUP}, or else loads by its own "
            "load_from_checkpoint."
        )
    head_class = get_entry_points(HEAD_GROUP)[name].load()
    head_class.name = name
    return head_class


def get_settings_class(name: str) -> type[HeadSettings]:
    """A built-in head has it in its package's settings.py, which does not import torch."""
    module_name = get_entry_points(HEAD_GROUP)[name].module
    if module_name.startswith("vrdzoo."):
        return import_module(f"{module_name.rpartition('.')[0]}.settings").Settings
    return get_head_class(name).Settings


def resolve_checkpoint(path: AnyPath | None) -> Path:
    """Return a local path. A Hub model is downloaded, so that runs can fingerprint its content."""
    return READY_MODEL_PATH if path is None else resolve_checkpoint_path(path)


def load(path: AnyPath | None = None, **options: Any) -> "RelationModule | OnnxModel":
    """Load a trained head onto the CPU, in eval mode.

    Args:
        path: A checkpoint, a directory from `save_pretrained`, `owner/name` on the Hub or an ONNX file.
            None loads the ready model.
        **options: `precision` ("auto", 32 or "bf16"), `cache` (a directory) and `cache_gb`.

    Returns:
        A LightningModule; for an ONNX file, an object with only its `predict` and `balance`.

    Example:
        >>> scene = vrdzoo.load().predict("image.jpg")
    """
    from vrdzoo.export.onnx_model import OnnxModel
    from vrdzoo.storage.checkpoint import read_checkpoint

    path = resolve_checkpoint(path)
    if path.suffix.lower() == ".onnx":
        return OnnxModel(path, **options)
    checkpoint = read_checkpoint(path)
    return get_head_class(checkpoint.head).from_checkpoint(checkpoint, path, **options)
