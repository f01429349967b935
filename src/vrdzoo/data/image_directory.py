"""Listing the image files of a directory tree that may also contain links, other files and run outputs."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.storage.records import read_record
from vrdzoo.structures.image import SUFFIXES, is_image_file

log = logging.getLogger(__name__)


def list_image_files(source: Path, on_error: Callable[[str], None]) -> list[str]:
    """Return the sorted paths of the images under `source`, relative to it, or its name if it is a file.

    An unreadable directory or an unusable image path is reported to `on_error` and skipped.
    """
    if source.is_file():
        return [source.name]
    if not source.is_dir():
        raise InputError(f"{source} does not exist. Give a scene file, an image or a directory as input=.")

    image_paths = []
    other_paths = []
    for path in sorted(_list_files_recursively(source, on_error)):
        if not is_image_file(path):
            other_paths.append(path.as_posix())
        elif _is_valid_utf8(str(path)) and not (source / path).is_fifo():
            image_paths.append(path.as_posix())
        else:
            on_error(f"{str(source / path)!a} is not a plain file with a UTF-8 name. Rename or replace it.")
    if other_paths:
        log.warning(
            "Skipping %d file(s) of other kinds: %s", len(other_paths), format_truncated_list(other_paths)
        )
    if not image_paths:
        raise InputError(f"{source} has no images ({', '.join(SUFFIXES)}). Name another directory as input=.")
    return image_paths


def _list_files_recursively(root: Path, on_error: Callable[[str], None]) -> list[Path]:
    """Return paths relative to `root`, following symlinks. Skip hidden entries, cycles and run outputs."""

    def report_unreadable(error: OSError) -> None:
        on_error(f"{error}. Make it readable.")

    relative_paths = []
    run_outputs: set[Path] = set()
    # For each directory, its resolved path and those of its ancestors. A symlink to one of them is a cycle.
    resolved_ancestors = {root: {root.resolve()}}
    for directory_name, subdirectory_names, file_names in os.walk(
        root, onerror=report_unreadable, followlinks=True
    ):
        directory = Path(directory_name)
        if "run.json" in file_names:
            run_outputs.update(list_run_outputs(directory))

        names_to_visit = []
        for name in subdirectory_names:
            if name.startswith("."):
                continue
            resolved_path = (directory / name).resolve()
            if resolved_path not in resolved_ancestors[directory]:
                resolved_ancestors[directory / name] = resolved_ancestors[directory] | {resolved_path}
                names_to_visit.append(name)
        subdirectory_names[:] = names_to_visit  # os.walk descends only into these.

        for name in file_names:
            path = directory / name
            if not name.startswith(".") and path not in run_outputs:
                relative_paths.append(path.relative_to(root))
    return relative_paths


def _is_valid_utf8(text: str) -> bool:
    """Return False for a file name whose undecodable bytes Python has replaced with surrogates."""
    return text.encode(errors="replace").decode() == text


def list_run_outputs(directory: Path) -> list[Path]:
    """Return the files of a finished or interrupted run, or none if run.json is another tool's."""
    try:
        record = read_record(directory)
    except InputError:
        return []
    output_patterns = record.get("writes", ["pictures/*"])  # Format 1 has no "writes" key.
    patterns = ["run.json", "config.yaml", *output_patterns]
    return [path for pattern in patterns for path in directory.glob(pattern)]
