"""Parser of the VG-SGG HDF5 format, as the official converter and third-party converters write it."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec import Struct

from vrdzoo.errors import InputError
from vrdzoo.structures.background import is_background_name
from vrdzoo.structures.scene import clean_label

if TYPE_CHECKING:
    import h5py

SCALE = 1024  # the stored boxes refer to the image resized so that its longer side has this length
CENTER_TO_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
StoredNames = dict[int, str] | list[str]


class Dictionaries(Struct):
    """The content of VG-SGG-dicts.json. One direction of each mapping is enough."""

    idx_to_label: StoredNames = []
    idx_to_predicate: StoredNames = []
    label_to_idx: dict[str, int] = {}
    predicate_to_idx: dict[str, int] = {}


class Table(NamedTuple):
    """The content of a VG-SGG file, without the background classes and their relations."""

    split: np.ndarray  # [images] 0 train, 1 val, 2 test, negative unused
    box_spans: np.ndarray  # [images, 2] start and stop index into `labels` and `corners`
    relation_spans: np.ndarray  # [images, 2] start and stop index into `relations`
    box_offsets: np.ndarray  # [images] the index that `relations` uses for the image's first box
    labels: np.ndarray  # [boxes]
    corners: np.ndarray  # [boxes, 4] x0, y0, x1, y1 in the stored unit
    scale: int  # the longer image side according to the array's name, boxes_1024 or boxes_512
    relations: np.ndarray  # [relations, 3] subject, object, predicate
    label_names: dict[int, str]
    predicate_names: dict[int, str]


def read_table(path: Path, dictionaries: Dictionaries) -> Table:
    """Read and validate the HDF5 file at `path`. Raise `InputError` if it is invalid or ambiguous."""
    import h5py

    try:
        with h5py.File(path, "r") as file:
            split = _read_split(file)
            labels = _read_array(file, "labels")[:, 0]
            predicates = _read_array(file, "predicates")[:, 0]
            pairs = _read_array(file, "relationships", column_count=2, row_count=len(predicates))
            box_spans = _read_spans(file, "box", image_count=len(split), item_count=len(labels))
            relation_spans = _read_spans(file, "rel", image_count=len(split), item_count=len(predicates))
            scale = 512 if "boxes_512" in file and "boxes_1024" not in file else SCALE
            boxes = _read_array(
                file, f"boxes_{scale}", column_count=4, row_count=len(labels), is_integer=False
            )
        label_names = _index_names("label", dictionaries.idx_to_label, dictionaries.label_to_idx, labels)
        predicate_names = _index_names(
            "predicate", dictionaries.idx_to_predicate, dictionaries.predicate_to_idx, predicates
        )
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"{path}: {error}. Correct the converter, or download the file again.") from None

    # At an index other than 0, "background" is a valid object label, but it is never a valid predicate.
    foreground_labels = {
        index: name
        for index, name in label_names.items()
        if not (is_background_name(name) and (index == 0 or name.startswith("_")))
    }
    foreground_predicates = {
        index: name for index, name in predicate_names.items() if not is_background_name(name)
    }
    background_ids = predicate_names.keys() - foreground_predicates.keys()
    is_foreground = ~np.isin(predicates, list(background_ids))
    # Maps a relation's index in the file to its index once the background relations are removed.
    filtered_indices = np.append(0, is_foreground.cumsum())
    return Table(
        split=split,
        box_spans=box_spans,
        relation_spans=filtered_indices[relation_spans],
        box_offsets=_infer_box_offsets(pairs, box_spans, relation_spans),
        labels=labels,
        corners=boxes @ CENTER_TO_CORNERS,
        scale=scale,
        relations=np.column_stack([pairs, predicates])[is_foreground],
        label_names=foreground_labels,
        predicate_names=foreground_predicates,
    )


def _read_array(
    file: "h5py.File", name: str, column_count: int = 1, row_count: int | None = None, is_integer: bool = True
) -> np.ndarray:
    """Return the dataset `name` with shape [row_count, column_count]. It may be stored flattened."""
    values = file[name][:]
    has_valid_columns = values.shape[1:] in ((), (column_count,))
    has_valid_rows = row_count is None or values.size == row_count * column_count
    if not (has_valid_columns and has_valid_rows):
        raise ValueError(f"{name} has the shape {values.shape}, not ({row_count or 'rows'}, {column_count})")
    is_numeric = values.dtype.kind in "biuf"
    if not is_numeric or (is_integer and values.dtype.kind == "f" and (values % 1).any()):
        raise ValueError(f"{name} holds values that are not integers")
    dtype = np.int32 if is_integer else float  # int32 restores a -1 that was stored as unsigned
    return values.astype(dtype).reshape(-1, column_count)


def _read_split(file: "h5py.File") -> np.ndarray:
    split = _read_array(file, "split_rel" if "split_rel" in file else "split")[:, 0]
    invalid_rows = np.flatnonzero(split > 2)
    if invalid_rows.size:
        row = invalid_rows[0]
        raise ValueError(f"row {row} has split {split[row]}, not 0 (train), 1 (val) or 2 (test)")
    return split


def _read_spans(file: "h5py.File", kind: str, image_count: int, item_count: int) -> np.ndarray:
    """Return each image's [start, stop) range of boxes (`kind="box"`) or relations (`kind="rel"`)."""
    first = _read_array(file, f"img_to_first_{kind}", row_count=image_count)
    last = _read_array(file, f"img_to_last_{kind}", row_count=image_count)  # inclusive
    # An image without items has any negative index or an empty range. It gets the span (0, 0).
    has_items = (first >= 0) & (last >= first)
    spans = np.hstack([first, last + 1]) * has_items
    invalid_rows = np.flatnonzero(spans[:, 1] > item_count)
    if invalid_rows.size:
        raise ValueError(
            f"img_to_last_{kind}, row {invalid_rows[0]}: index out of range; it must be inclusive and 0-based"
        )
    return spans


def _infer_box_offsets(pairs: np.ndarray, box_spans: np.ndarray, relation_spans: np.ndarray) -> np.ndarray:
    """Return the index that `pairs` uses for each image's first box.

    The official file indexes boxes globally, but some converters restart at 0 in every image. Indices are
    per image if none reaches the boxes of the last image with relations, or the largest box count.
    """
    box_starts = box_spans[:, 0]
    has_relations = relation_spans[:, 1] > 0
    last_box_start = box_starts[has_relations].max(initial=0)
    max_box_count = np.diff(box_spans).max(initial=0)
    is_per_image = pairs.max(initial=0) < min(last_box_start, max_box_count)
    return np.zeros_like(box_starts) if is_per_image else box_starts


def _index_names(
    kind: str, stored_names: StoredNames, index_by_name: dict[str, int], used_indices: np.ndarray
) -> dict[int, str]:
    """Return the label or predicate names, sorted by index. An unnamed index 0 is the background class."""
    names = stored_names or {index: name for name, index in index_by_name.items()}
    if not names:
        raise ValueError(f"its dictionaries have neither idx_to_{kind} nor {kind}_to_idx")
    if isinstance(names, list):
        is_one_based = used_indices.max(initial=0) == len(names)
        is_zero_based = 0 in used_indices or is_background_name(clean_label(names[0]))
        if not (is_one_based or is_zero_based):
            raise ValueError(f"the list idx_to_{kind} could count from 0 or 1; write it as index: name")
        names = dict(enumerate(names, 1 if is_one_based else 0))
    if 0 in used_indices and 0 not in names and max(names) not in used_indices:
        raise ValueError(
            f"{kind} 0 (row {used_indices.argmin()}) has no name and {max(names)} is unused, so {kind}s may "
            "count from 0; start the dictionaries at 0 too, or name index 0 __background__"
        )
    names = {0: "__background__"} | names
    return {index: clean_label(names[index]) for index in sorted(names)}
