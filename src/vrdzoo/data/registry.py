"""Lookup of dataset readers by name, in the entry-point group `vrdzoo.datasets`."""

from collections.abc import Mapping
from typing import Any

from vrdzoo.data.reader import Reader
from vrdzoo.errors import InputError
from vrdzoo.files import AnyPath
from vrdzoo.plugins import DATASET_GROUP, get_entry_points


def list_dataset_names() -> list[str]:
    return sorted(get_entry_points(DATASET_GROUP).names)


def get_reader_class(name: str) -> type[Reader]:
    if name not in list_dataset_names():
        raise InputError(
            f"No dataset is named {name!r}. Install its package, or choose from {list_dataset_names()}."
        )
    reader_class = get_entry_points(DATASET_GROUP)[name].load()
    reader_class.name = name
    return reader_class


def open_reader(data: Mapping[str, Any], pixels: bool, cache: AnyPath | None) -> Reader:
    """Instantiate the reader that `data["name"]` selects. The other keys are its root and its settings."""
    settings = dict(data)
    reader_class = get_reader_class(settings.pop("name", ""))
    return reader_class(pixels=pixels, cache=cache, **settings)
