"""The relationship CSVs of Open Images (Kuznetsova et al., 2020)."""

import csv
import os
import re
import sys
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import TextIO

from vrdzoo.data.readers import caveats
from vrdzoo.data.readers.annotation_files import AnnotationFiles, Record
from vrdzoo.data.readers.name_table import NameTable
from vrdzoo.data.readers.scene_factory import SceneFactory
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.files import glob_ignoring_case
from vrdzoo.structures.scene import Box, Scene, build_scene_from_rows, clean_label

COLUMNS = (
    *("ImageID", "LabelName1", "RelationshipLabel", "LabelName2"),
    *("XMin1", "YMin1", "XMax1", "YMax1", "XMin2", "YMin2", "XMax2", "YMax2"),
)
DELIMITERS = ",;\t"  # spreadsheets also save with semicolons or tabs
NOMINAL_SIZE = 1000.0  # width and height assumed for an image whose file is missing
_MAX_SNIFFED_LENGTH = 4096  # characters; a file of another format may be one very long line
_NAME_LIST_PATTERN = re.compile("class|description|triplets", re.IGNORECASE)  # CSVs that hold no relations
# Subject label, predicate, object label, and the 8 coordinates of both boxes as fractions of the image size.
_Row = tuple[str, str, str, "array[float]"]


class OpenImages(AnnotationFiles):
    name = "open_images"
    usual_protocol = "predcls"
    caveat = caveats.OPEN_IMAGES
    patterns = (
        "*vrd.csv",
        "annotations/*vrd.csv",
        "*/labels/relationships.csv",
        "labels/relationships.csv",
        "*.csv",
    )
    layout = """\
  challenge-2019-{train,validation}-vrd.csv or oidv6-{train,validation,test}-annotations-vrd.csv
      any of them, with the columns ImageID, LabelName1, LabelName2, XMin1 ... YMax2, RelationshipLabel
  class-descriptions-boxable.csv or challenge-2019-classes-vrd.csv     the class names
  train/, validation/, test/, or images/
  or as FiftyOne downloads it: SPLIT/labels/relationships.csv, SPLIT/metadata/classes.csv, SPLIT/data/
      from https://storage.googleapis.com/openimages; add data.published=true for the official files"""

    def find_candidate_files(self, pattern: str) -> list[Path]:
        paths = super().find_candidate_files(pattern)
        return [path for path in paths if not _NAME_LIST_PATTERN.search(path.name)]

    def infer_split(self, path: Path) -> str | None:
        return super().infer_split(path.parent if is_fiftyone_file(path) else path)

    def read_records(self, path: Path, split: str | None) -> Iterator[Record]:
        split_names = {"val": ["validation", "val"], None: []}.get(split, [split])
        directories = [f"{parent}{name}" for parent in ("", "images/") for name in split_names]
        if is_fiftyone_file(path):
            directories.insert(0, os.path.relpath(path.parent.parent / "data", self.root))
        factory = SceneFactory(self, *directories, "images", "")
        for image_id, rows in self._read_rows_by_image(path).items():
            scene = factory.create_scene(image_id, f"{image_id}.jpg")
            if rows:
                self._add_annotations(scene, rows)
            yield f"image {image_id}", scene

    def _add_annotations(self, scene: Scene, rows: list[_Row]) -> None:
        """Fill in the scene's objects and relations, with the boxes converted to pixels."""
        self.nominal_sizes |= not scene.width
        width = scene.width = scene.width or NOMINAL_SIZE
        height = scene.height = scene.height or NOMINAL_SIZE
        pixel_rows = []
        for subject_label, predicate, object_label, coordinates in rows:
            subject_box = _convert_to_pixels(coordinates[:4], width, height)
            object_box = _convert_to_pixels(coordinates[4:], width, height)
            pixel_rows.append(((subject_label, subject_box), predicate, (object_label, object_box), None))
        graph = build_scene_from_rows(pixel_rows, "", "")
        scene.objects = graph.objects
        scene.relations = graph.relations

    def _read_rows_by_image(self, path: Path) -> dict[str, list[_Row]]:
        """Return the relation rows grouped by image id. An image's rows need not be adjacent in the file."""
        delimiter = self._detect_delimiter(path)
        lines = self._iterate_lines(path, delimiter)
        _, header = next(lines, (0, []))
        select_columns = itemgetter(*self._find_column_indices(path, header))
        parse_number: Callable[[str], float] = float if delimiter == "," else _parse_localized_number
        labels = self._read_labels(path)

        rows_by_image: dict[str, list[_Row]] = {}
        attribute_count = 0
        for line_number, cells in lines:
            try:
                if len(cells) != len(header):
                    raise InputError(
                        f"{len(cells)} cells, but the header has {len(header)}. Write one cell per column"
                    )
                image_id, subject_code, predicate, object_code, *box_cells = select_columns(cells)
                image_id = image_id.strip()
                if not image_id:
                    raise InputError("the ImageID is empty. Fill it in")
                image_rows = rows_by_image.setdefault(image_id, [])
                predicate = clean_label(predicate)
                if predicate == "is":
                    attribute_count += 1
                    continue
                predicate = sys.intern(predicate.replace("_", " "))
                subject_label = labels[clean_label(subject_code)]
                object_label = labels[clean_label(object_code)]
                coordinates = _parse_coordinates(box_cells, parse_number)
                image_rows.append((subject_label, predicate, object_label, coordinates))
            except InputError as error:  # `handle_record_errors` would double the time per row
                self.on_error(f"{path}, line {line_number}: {error}.")
        self.count_omitted('attribute(s), which are the "is" rows', path.name, attribute_count)
        return rows_by_image

    def _find_column_indices(self, path: Path, header: list[str]) -> list[int]:
        """Return the index in `header` of each of `COLUMNS`, ignoring case."""
        column_names = [cell.strip().lower() for cell in header]
        if missing_columns := [column for column in COLUMNS if column.lower() not in column_names]:
            excerpt = ",".join(column_names)[:40]
            raise InputError(
                f"{path}: its first line, {excerpt!r}, lacks {format_truncated_list(missing_columns, 3)}. "
                f"{self._format_hint}"
            )
        return [column_names.index(column.lower()) for column in COLUMNS]

    def _read_labels(self, relations_path: Path) -> NameTable[str]:
        """Return the class names by their code, such as /m/01g317, from all class description files."""
        paths = glob_ignoring_case(self.root, "*class*.csv")
        paths += glob_ignoring_case(self.root, "annotations/*class*.csv")
        if is_fiftyone_file(relations_path):
            paths += glob_ignoring_case(relations_path.parent.parent, "metadata/classes.csv")
        if not paths:
            raise self.build_missing_file_error("class-descriptions-boxable.csv")
        entries = []
        for path in paths:
            for line_number, cells in self._iterate_lines(path, self._detect_delimiter(path)):
                if len(cells) < 2:
                    raise InputError(
                        f"{path}, line {line_number}: write a label's code, a comma and its name."
                    )
                entries.append((clean_label(cells[0]), cells[1]))
        file_names = " or ".join(path.name for path in paths)
        return NameTable(f"the first column of {file_names}", entries)

    def _detect_delimiter(self, path: Path) -> str:
        """Return which of `DELIMITERS` separates the cells of the first non-blank line."""
        with self._open_csv(path) as file:
            first_line = next((line for line in file if line.strip()), "")[:_MAX_SNIFFED_LENGTH]
            if set(DELIMITERS).isdisjoint(first_line):
                return ","  # at most one column; the caller reports what is missing
            return csv.Sniffer().sniff(first_line, DELIMITERS).delimiter

    def _iterate_lines(self, path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each non-blank line."""
        with self._open_csv(path) as file:
            reader = csv.reader(file, delimiter=delimiter)
            for cells in reader:
                if "".join(cells).strip():
                    yield reader.line_num, cells

    @contextmanager
    def _open_csv(self, path: Path) -> Iterator[TextIO]:
        """Open the file, and convert encoding and CSV errors to `InputError`."""
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                yield file
        except (UnicodeError, csv.Error) as error:
            raise InputError(f"{path}: {error}. {self._format_hint}") from None

    @property
    def _format_hint(self) -> str:
        return self.describe_expected_layout("UTF-8 with commas, semicolons or tabs between the columns")


def is_fiftyone_file(path: Path) -> bool:
    return path.parent.name.lower() == "labels"


def _parse_localized_number(text: str) -> float:
    """Parse a number that may have a decimal comma, as spreadsheets write in many locales."""
    return float(text.replace(",", "."))


def _parse_coordinates(cells: list[str], parse_number: Callable[[str], float]) -> "array[float]":
    """Parse box coordinates, which must be fractions of the image size within a tolerance of 0.1."""
    try:
        coordinates = array("d", map(parse_number, cells))
        if all(-0.1 <= coordinate <= 1.1 for coordinate in coordinates):
            return coordinates
    except ValueError:
        pass
    raise InputError(f"the box coordinates are {cells}. Write fractions of the image size, such as 0.25")


def _convert_to_pixels(box: "array[float]", width: float, height: float) -> Box:
    return box[0] * width, box[1] * height, box[2] * width, box[3] * height
