"""Scenes as CSV files with one row for each triplet, or for each image's best triplet."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import TextIO

from msgspec.structs import replace

from vrdzoo.files import write_atomically
from vrdzoo.report.escaping import escape_for_spreadsheet
from vrdzoo.structures.scene import Scene

ROLE_COLUMNS = ("index", "score", "x0", "y0", "x1", "y1")  # once for the subject and once for the object
COLUMNS = (
    *("id", "subject", "predicate", "object", "score", "holds"),
    *(f"{role}_{column}" for role in ("subject", "object") for column in ROLE_COLUMNS),
)
LINE_TERMINATOR = csv.excel.lineterminator
# `writerow` returns what `write` returns. Quoting keeps a label in one cell, whichever list separator the
# user's locale has.
_format_fields = csv.writer(
    SimpleNamespace(write=str), quoting=csv.QUOTE_NONNUMERIC, lineterminator=""
).writerow


@contextmanager
def open_triplet_writer(path: Path) -> Iterator[Callable[[Scene], Scene]]:
    """Yield a function that writes a scene's rows to `path` and returns the scene, for use in `map`."""
    with _create_csv(path, COLUMNS) as file:

        def write_scene(scene: Scene) -> Scene:
            file.writelines(_format_rows(scene))
            return scene

        yield write_scene


class MatchRanking:
    """Ranks the scenes that have a triplet by the score of their best one. Ties keep their order."""

    def __init__(self) -> None:
        self._matches: list[tuple[float, int, str]] = []  # the negated score, the scene's index and its row

    def add(self, index: int, scene: Scene) -> None:
        if scene.relations:
            best_relation = max(scene.relations, key=lambda relation: relation.score or 0)
            (row,) = _format_rows(replace(scene, relations=[best_relation]))
            self._matches.append((-(best_relation.score or 0), index, row))

    def list_indices(self) -> list[int]:
        return [index for _, index, _ in sorted(self._matches)]

    def write_csv(self, path: Path) -> None:
        with _create_csv(path, ("rank", *COLUMNS)) as file:
            file.writelines(f"{rank},{row}" for rank, (_, _, row) in enumerate(sorted(self._matches), 1))


def write_csv(path: Path, columns: tuple[str, ...], rows: Iterable[Iterable[object]]) -> None:
    with _create_csv(path, columns) as file:
        file.writelines(_format_fields(map(escape_for_spreadsheet, row)) + LINE_TERMINATOR for row in rows)


@contextmanager
def _create_csv(path: Path, columns: tuple[str, ...]) -> Iterator[TextIO]:
    # Excel needs the byte order mark of "utf-8-sig" to detect UTF-8.
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        file.write(_format_fields(columns) + LINE_TERMINATOR)
        yield file


def _format_rows(scene: Scene) -> Iterator[str]:
    """Each object is formatted once, because most are in many rows."""
    name = _format_text(scene.name)
    labels = [_format_text(item.label) for item in scene.objects]
    roles = [_format_fields([index, item.score, *item.box]) for index, item in enumerate(scene.objects)]
    for relation in scene.relations:
        triplet = f"{labels[relation.subject]},{_format_text(relation.predicate)},{labels[relation.object]}"
        scores = _format_fields([relation.score, relation.holds])
        yield f"{name},{triplet},{scores},{roles[relation.subject]},{roles[relation.object]}{LINE_TERMINATOR}"


@lru_cache(maxsize=4096)
def _format_text(text: str) -> str:
    return _format_fields([escape_for_spreadsheet(text)])
