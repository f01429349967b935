"""Lookup of object labels and predicates by the ids that an annotation file uses."""

from collections.abc import Iterable

from vrdzoo.errors import InputError
from vrdzoo.structures.scene import clean_label


class NameTable[Key: int | str](dict[Key, str]):
    """A mapping from class id to normalized name that raises `InputError` for an unknown id.

    `source` tells the user where the ids are defined, such as "rel_categories".
    """

    def __init__(self, source: str, entries: Iterable[tuple[Key, str]]) -> None:
        super().__init__((class_id, clean_label(name)) for class_id, name in entries)
        self.source = source

    def __missing__(self, class_id: Key) -> str:
        id_text = str(class_id) or "an empty id"
        raise InputError(f"{id_text} is not in {self.source}. Correct it, or add it there")
