"""References to local model directories in a saved model, without this machine's paths.

config.json stores "local:NAME@FINGERPRINT" instead of a path. On the machine that saved the model, a registry
in the cache directory maps the fingerprint back to the path.
"""

import re
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from vrdzoo.errors import InputError
from vrdzoo.files import get_cache_directory
from vrdzoo.storage.blobs import read_blob, write_blob
from vrdzoo.storage.fingerprints import compute_fingerprint

_REFERENCE = re.compile(r"local:(?P<name>[^/\\]+)@(?P<fingerprint>[0-9a-f]+)")


def remove_local_paths(content: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's content with references instead of paths outside the working directory."""

    def convert_to_reference(name: str) -> str:
        path = PurePath(name)
        if not (path.is_absolute() or name.startswith(("~", ".."))):
            return name
        if name not in content["revisions"]:  # The head never loads this model.
            return path.name
        revision = content["revisions"][name]
        absolute_path = Path(name).expanduser().absolute()
        write_blob(get_registry_path(revision), bytes(absolute_path))
        return f"local:{path.name}@{revision}"

    return convert_model_names(content, convert_to_reference)


def resolve_local_paths(content: dict[str, Any], saved_directory: Path) -> dict[str, Any]:
    """Return a checkpoint's content with each reference replaced by a directory that has its fingerprint.

    The search order is the registry, `saved_directory`, its parent and the working directory.
    """

    def resolve_reference(name: str) -> str:
        reference = _REFERENCE.fullmatch(name)
        if not reference:
            return name
        parents = (saved_directory, saved_directory.parent, Path())
        candidates = [parent / reference["name"] for parent in parents]
        if registered_path := read_blob(get_registry_path(reference["fingerprint"])):
            candidates.insert(0, Path(registered_path.decode()))
        for directory in candidates:
            if directory.is_dir() and compute_fingerprint(directory) == reference["fingerprint"]:
                return str(directory.absolute())
        raise InputError(
            f"{saved_directory} needs the local model directory {reference['name']!r} that it was trained "
            "with. Copy or link it, unchanged, into that directory or into the working directory."
        )

    return convert_model_names(content, resolve_reference)


def convert_model_names(content: dict[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    """Apply `convert` to the string values of "settings" and "words", and to the keys of "revisions"."""
    converted = dict(content)
    for section in ("settings", "words"):
        converted[section] = {
            key: convert(value) if isinstance(value, str) else value
            for key, value in content[section].items()
        }
    converted["revisions"] = {convert(name): revision for name, revision in content["revisions"].items()}
    return converted


def get_registry_path(revision: str) -> Path:
    """Return the cache file that stores the path of the local model with the fingerprint `revision`."""
    return get_cache_directory() / "local-models" / revision
