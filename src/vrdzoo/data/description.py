"""dataset.json: the dataset-level properties that accompany a directory of scene files."""

from pathlib import Path

from msgspec import Struct

from vrdzoo.data.reader import Reader
from vrdzoo.errors import InputError
from vrdzoo.files import glob_ignoring_case, read_json
from vrdzoo.metrics.protocols import PREDICATE, resolve_protocol
from vrdzoo.structures.scene import clean_label
from vrdzoo.structures.validation import MAX_LABEL_LENGTH, find_coordinate_errors

DESCRIPTION_FILE = "dataset.json"


class Description(Struct, kw_only=True, forbid_unknown_fields=True):
    """The content of dataset.json. The defaults apply if there is no file. See docs/formats.md."""

    protocol: str = PREDICATE
    predicates: list[str] = []
    flip_safe: bool = False
    upright: bool = True
    published: bool = False
    exact_sizes: bool = True
    nominal_sizes: bool = False
    stray_boxes: bool = False
    caveat: str = ""
    categories: dict[str, str] = {}


def describe_dataset(reader: Reader) -> Description:
    """Return the description that makes converted scene files behave like the original dataset."""
    scenes = (scene for split in reader.official.values() for scene in split)
    has_out_of_bounds_boxes = any(any(find_coordinate_errors(scene)) for scene in scenes)
    return Description(
        protocol=reader.usual_protocol,
        predicates=list(reader.vocabulary.predicates),
        flip_safe=reader.vocabulary.flip_safe,
        upright=bool(reader.upright),
        published=reader.is_published(),
        exact_sizes=reader.exact_sizes,
        nominal_sizes=reader.nominal_sizes,
        stray_boxes=has_out_of_bounds_boxes,
        caveat=reader.caveat,
        categories=reader.categories,
    )


def read_description(directory: Path) -> Description:
    """Read and validate the dataset.json in `directory`, or return the defaults if there is none."""
    paths = glob_ignoring_case(directory, DESCRIPTION_FILE)
    if not paths:
        return Description()
    path = paths[0]
    valid_keys = ", ".join(Description.__struct_fields__)
    hint = f"Move the file away, or write it as UTF-8 JSON with any of: {valid_keys}."
    description = read_json(path, Description, hint)
    description.predicates = list(map(clean_label, description.predicates))
    description.categories = {
        category_id: clean_label(label) for category_id, label in description.categories.items()
    }
    if not all(0 < len(predicate) <= MAX_LABEL_LENGTH for predicate in description.predicates):
        raise InputError(f"{path}: each predicate needs 1 to {MAX_LABEL_LENGTH} characters.")
    try:
        description.protocol = resolve_protocol(description.protocol).name
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return description
