"""VGR: LPGA's subset of raw Visual Genome. The authors' split was never published."""

import codecs
import io
import logging
import string
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.reader import DataSettings
from vrdzoo.data.readers.visual_genome import CORRUPT_IMAGE_IDS, IMAGE_LAYOUT, VisualGenome, read_image_data
from vrdzoo.errors import InputError, NonNegativeInt, PositiveInt
from vrdzoo.storage.blobs import read_blob, write_blob
from vrdzoo.storage.fingerprints import compute_short_hash, get_file_state
from vrdzoo.structures.scene import Box, Scene, build_scene_from_rows, clean_label

log = logging.getLogger(__name__)

VERSION = 1  # part of the cache key; increment it when the cached scenes would change
SOURCE_FILES = (
    "relationships.json",
    "image_data.json",
    "object_alias.txt",
    "relationship_alias.txt",
    "predicate_alias.txt",
)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)

_LabeledBox = tuple[str, Box]
_Row = tuple[_LabeledBox, str, _LabeledBox, None]  # the format of `build_scene_from_rows`


class VGRSettings(DataSettings, kw_only=True, frozen=True):
    objects: PositiveInt = 200  # number of most frequent object labels to keep
    predicates: PositiveInt = 130  # number of most frequent predicates to keep
    test_fraction: Annotated[float, Meta(gt=0, lt=1)] = 0.3  # fraction of the images used for testing
    split_seed: NonNegativeInt = 0  # seed that selects those test images


class VGR(VisualGenome):
    Settings = VGRSettings
    name = "vgr"
    published_image_counts = range(108_000, 108_250)  # Visual Genome's releases differ slightly
    layout = f"""\
  relationships.json      version 1.0, 1.2 or 1.4; enough with pixels=false
  object_alias.txt, and relationship_alias.txt or predicate_alias.txt      optional
{IMAGE_LAYOUT}"""

    def list_predicates(self) -> list[str]:
        return sorted({name for scenes in self.official.values() for name in scenes.statistics.predicates})

    def read(self) -> dict[str, PackedScenes]:
        scenes = self._load_or_build_scenes()
        # RandomState, unlike Generator, gives the same stream in every NumPy release.
        permutation = np.random.RandomState(self.settings.split_seed).permutation(len(scenes))
        is_test = permutation < round(self.settings.test_fraction * len(scenes))
        return {"train": scenes.select(~is_test), "test": scenes.select(is_test)}

    def _load_or_build_scenes(self) -> PackedScenes:
        """Return all scenes from the cache. On a cache miss, build and store them."""
        path = self.locate("relationships.json")
        source_paths = [self.root / name for name in SOURCE_FILES]
        file_states = [
            (source.resolve(), get_file_state(source)) for source in source_paths if source.exists()
        ]
        cache_key = compute_short_hash(
            [VERSION, file_states, self.settings.objects, self.settings.predicates], 16
        )
        cache_path = self.cache / f"vgr-{cache_key}"
        if cached_bytes := read_blob(cache_path):
            return PackedScenes(**np.load(io.BytesIO(cached_bytes)))
        log.info("Building VGR from %s; the result is cached", path)
        scenes = PackedScenes.from_scenes(self._build_scenes(path))
        archive = io.BytesIO()
        np.savez(archive, buffer=scenes.buffer, spans=scenes.spans)
        write_blob(cache_path, archive.getvalue())
        return scenes

    def _build_scenes(self, path: Path) -> Iterator[Scene]:
        """Yield the scenes in id order, restricted to the most frequent labels and predicates."""
        normalize_label = _build_normalizer(self.root, "object_alias.txt")
        normalize_predicate = _build_normalizer(self.root, "relationship_alias.txt", "predicate_alias.txt")
        label_counts: Counter[str] = Counter()
        predicate_counts: Counter[str] = Counter()
        rows_by_image: dict[int, list[_Row]] = {}
        for image_id, rows in _stream_relationships(path, normalize_label, normalize_predicate):
            if image_id in CORRUPT_IMAGE_IDS:
                continue
            rows_by_image.setdefault(image_id, []).extend(rows)
            unique_objects = {subject for subject, _, _, _ in rows}
            unique_objects.update(related_object for _, _, related_object, _ in rows)
            label_counts.update(label for label, _ in unique_objects)
            predicate_counts.update(predicate for _, predicate, _, _ in rows)
        frequent_labels = _select_most_frequent(label_counts, self.settings.objects)
        frequent_predicates = _select_most_frequent(predicate_counts, self.settings.predicates)

        image_data_path = self.root / "image_data.json"
        image_entries = read_image_data(image_data_path) if image_data_path.exists() else []
        entries_by_id = {entry.normalized_id: entry for entry in image_entries}
        for image_id in sorted(rows_by_image):
            frequent_rows = []
            for row in rows_by_image.pop(image_id):  # pop frees the memory as the scenes are packed
                (subject_label, _), predicate, (object_label, _), _ = row
                if (
                    predicate in frequent_predicates
                    and subject_label in frequent_labels
                    and object_label in frequent_labels
                ):
                    frequent_rows.append(row)
            scene = build_scene_from_rows(frequent_rows, str(image_id), f"{image_id}.jpg")
            if entry := entries_by_id.get(image_id):
                scene.width, scene.height = entry.width, entry.height
            yield scene


def _stream_relationships(
    path: Path, normalize_label: Callable[[str], str], normalize_predicate: Callable[[str], str]
) -> Iterator[tuple[int, list[_Row]]]:
    """Yield each image's id and rows. The file is streamed: it is 700 MB, and many times that once parsed."""
    import ijson

    # All references to an object within one image share one tuple, to save memory.
    interned_objects: dict[_LabeledBox, _LabeledBox] = {}

    def parse_object(entry: dict[str, Any]) -> _LabeledBox:
        name = entry["name"] if "name" in entry else next(iter(entry["names"]), "")
        x, y = entry["x"], entry["y"]
        box = (x, y, x + max(0, entry["w"]), y + max(0, entry["h"]))
        labeled_box = (normalize_label(name), box)
        return interned_objects.setdefault(labeled_box, labeled_box)

    entry_index = -1
    try:
        with path.open("rb") as file:
            if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
                file.seek(0)
            for image in ijson.items(file, "item", use_float=True):
                entry_index += 1
                interned_objects.clear()
                rows: list[_Row] = []
                for relationship in image["relationships"]:
                    subject = parse_object(relationship["subject"])
                    predicate = normalize_predicate(relationship["predicate"])
                    related_object = parse_object(relationship["object"])
                    rows.append((subject, predicate, related_object, None))
                image_id = image["image_id"] if "image_id" in image else image["id"]
                yield int(image_id), rows
    except (ijson.JSONError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}, near entry {max(entry_index, 0)}: {type(error).__name__} {str(error).splitlines()[0]}. "
            "Download Visual Genome's relationships.json again."
        ) from None
    if entry_index < 0:
        raise InputError(f"{path} lists no images. Download Visual Genome's relationships.json again.")


def _build_normalizer(root: Path, *alias_file_names: str) -> Callable[[str], str]:
    """Return a function that lowercases a name, removes its punctuation and resolves its alias.

    The aliases come from the first of `alias_file_names` that exists in `root`.
    """
    alias_paths = [root / name for name in alias_file_names if (root / name).exists()]
    canonical_names = _read_aliases(alias_paths[0]) if alias_paths else {}

    @cache
    def normalize_name(text: str) -> str:
        name = _clean_name(text)
        return canonical_names.get(name, name)

    return normalize_name


def _read_aliases(path: Path) -> dict[str, str]:
    """Map each comma-separated name on a line to the line's first name, which may itself be an alias."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError as error:
        raise InputError(f"{path}: {error}. Save it as UTF-8.") from None
    canonical_names: dict[str, str] = {}
    for line in lines:
        names = [name for name in map(_clean_name, line.split(",")) if name]
        if names:
            canonical_name = canonical_names.get(names[0], names[0])
            canonical_names.update(dict.fromkeys(names, canonical_name))
    return canonical_names


def _clean_name(text: str) -> str:
    return clean_label(text.translate(_NO_PUNCTUATION))


def _select_most_frequent(counts: Counter[str], max_count: int) -> set[str]:
    """Return up to `max_count` non-empty names. Ties are broken alphabetically."""
    names = [name for name in counts if name]
    names.sort(key=lambda name: (-counts[name], name))
    return set(names[:max_count])
