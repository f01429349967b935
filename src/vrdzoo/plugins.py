"""Lookup of the installed entry points that register heads and datasets."""

import sys
from functools import cache
from importlib import metadata

HEAD_GROUP = "vrdzoo.heads"
DATASET_GROUP = "vrdzoo.datasets"


def get_entry_points(group: str) -> metadata.EntryPoints:
    """Return the entry points of `group`. The result is cached until `sys.path` changes."""
    return _scan_entry_points(group, tuple(sys.path))


@cache  # A scan reads a file of every installed package, and one command makes dozens of lookups.
def _scan_entry_points(group: str, _search_path: tuple[str, ...]) -> metadata.EntryPoints:
    return metadata.entry_points(group=group)
