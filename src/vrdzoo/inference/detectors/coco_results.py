"""COCO's results JSON, as stored detections."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations
from pathlib import Path, PurePosixPath

from msgspec import Struct
from msgspec.structs import replace

from vrdzoo.data.readers.coco_file import Category, CocoBox, Id, build_name_table
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.files import glob_ignoring_case, read_json
from vrdzoo.inference.detectors.stored import ImageKeys, Images, StoredDetections, build_scenes, get_stem
from vrdzoo.structures.example import Example
from vrdzoo.structures.scene import Object, Scene


class _Result(CocoBox, gc=False, kw_only=True):
    score: float | None = None
    file_name: str | None = None  # not in the COCO format; Ultralytics writes it


class _Image(Struct, gc=False):
    id: Id
    file_name: str = ""


class _Annotations(Struct):
    categories: list[Category] = []
    images: list[_Image] = []


class CocoResults(StoredDetections):
    """A COCO results file.

    It contains only ids. The labels and image file names come from the COCO annotation files in its
    directory, or else from the dataset.
    """

    matching_hint = "give them the data's ids, or its images' file names without the extension"

    def __init__(self, path: Path, threshold: float) -> None:
        hint = "COCO results are a UTF-8 JSON list of image_id, category_id, bbox and score."
        results = read_json(path, list[_Result], hint)
        self.has_file_names = all(result.file_name for result in results)
        objects_by_key = defaultdict(list)
        for result in results:
            key = str(result.file_name if self.has_file_names else result.image_id)
            objects_by_key[key].append(Object(str(result.category_id), result.get_corners(), result.score))
        super().__init__(path, threshold, build_scenes(path, objects_by_key.items()))
        self.has_ultralytics_keys = self.has_file_names  # whether the keys are file names, not image ids
        self.categories: dict[str, str] = {}  # labels by category id, from the annotation files
        self.annotated_images: list[tuple[str, str]] = []  # the id and file name of their images
        for annotation_path in find_annotation_files(path):
            self._read_annotation_file(annotation_path)

    def _read_annotation_file(self, path: Path) -> None:
        """Add the categories and images of one annotation file."""
        annotations = read_json(path, _Annotations, f"Fix it, or move it away from {self.path.name}.")
        for category_id, label in build_name_table(path, "categories", annotations.categories, True).items():
            if self.categories.setdefault(category_id, label) != label:
                raise InputError(
                    f"{path} and another file in its directory have conflicting category ids. "
                    f"Put {self.path.name} in a directory with the one annotation file that it was made for."
                )
        self.annotated_images += [
            (str(image.id), image.file_name) for image in annotations.images if image.file_name
        ]

    @property
    def labels(self) -> list[str]:
        label_by_id = self.class_mappings[0] if self.class_mappings else self.categories
        return list(label_by_id.values())

    def match_images(self, images: Images, categories: Mapping[str, str]) -> list[str]:
        absent_names = super().match_images(images, categories)
        if not self.class_mappings:
            self.class_mappings = self._find_class_mappings(self.categories or dict(categories))
        return absent_names

    def find_keys(self, images: Images) -> ImageKeys:
        """Match by `file_name` if every result has one, and otherwise by `image_id`.

        An `image_id` is either an image's id or the stem of its file name. One interpretation must apply to
        all images, and InputError is raised if two plausible interpretations disagree.
        """
        paths = {name: image or name for name, image in images.items()}
        stored_keys = self.index_by_key.keys()
        if self.has_file_names:
            return self._match_file_names(paths, [(key, key) for key in stored_keys])

        id_keys = self._match_file_names(paths, self.annotated_images)
        known_ids = {image_id for image_id, _ in self.annotated_images}
        if not self.annotated_images or not (id_keys or any(images.values())):
            # There are no file names to match the annotation files by, so use the dataset's ids.
            id_keys = {name: name for name in images}
            known_ids = set(images)
        stem_keys = {name: get_stem(path) for name, path in paths.items()}
        integer_keys = {name: _strip_leading_zeros(stem) for name, stem in stem_keys.items()}
        # Each interpretation has the key of each scene, and the set of all keys that are valid under it.
        interpretations = [
            (id_keys, known_ids),
            (stem_keys, set(stem_keys.values())),
            (integer_keys, set(integer_keys.values())),
        ]
        # Prefer the interpretations under which every key in the file is valid.
        plausible_keys = [keys for keys, valid_keys in interpretations if stored_keys <= valid_keys]
        if not plausible_keys:
            plausible_keys = [keys for keys, _ in interpretations]
        candidates = [
            {name: key for name, key in keys.items() if key in stored_keys} for keys in plausible_keys
        ]
        for first, second in combinations(candidates, 2):
            self._validate_agreement(first, second, paths)
        best_keys = max(candidates, key=len)
        self.has_ultralytics_keys = best_keys.items() <= (stem_keys.items() | integer_keys.items())
        return best_keys

    def _validate_agreement(self, first: ImageKeys, second: ImageKeys, paths: Mapping[str, str]) -> None:
        """Raise InputError if two interpretations give one scene two keys, or one key to two scenes."""
        second_keys = set(second.values())
        for name, key in first.items():
            if second.get(name) != key and (name in second or key in second_keys):
                raise InputError(
                    f"{self.path}: its image_id values match both the images' ids and the numbers in their "
                    f'file names, which disagree, as on {paths[name]}. Add "file_name" to each result.'
                )

    def _match_file_names(self, paths: Mapping[str, str], entries: Iterable[tuple[str, str]]) -> ImageKeys:
        """Match scenes to keys by file stem, then by the number of parent directories in common.

        Args:
            paths: The image path of each scene, by the scene's name.
            entries: Each key with the file name that it stands for.
        """
        entries_by_stem = defaultdict(set)
        for key, file_name in entries:
            entries_by_stem[get_stem(file_name)].add((key, file_name))
        names_by_stem = defaultdict(list)
        for name, path in paths.items():
            names_by_stem[get_stem(path)].append(name)

        keys: ImageKeys = {}
        for stem in names_by_stem.keys() & entries_by_stem.keys():
            depths = {
                (name, key): count_common_parents(paths[name], file_name)
                for name in names_by_stem[stem]
                for key, file_name in entries_by_stem[stem]
            }
            for name, key in _find_mutual_best_matches(depths):
                if key in self.index_by_key and keys.setdefault(name, key) != key:
                    raise InputError(
                        f"{paths[name]} could be {keys[name]!r} or {key!r} in {self.path}. Keep only the "
                        "annotation file that it was made for beside it, or give each image a unique name."
                    )
        return keys

    def _find_class_mappings(self, categories: dict[str, str]) -> list[dict[str, str]]:
        """Return each mapping from category id to label that covers all the ids in the file."""
        used_ids = self.scenes.statistics.objects.keys()
        mappings = [categories]
        if self.has_ultralytics_keys and "0" in categories:
            # Ultralytics numbers the classes from 1, even if the category ids start at 0.
            ordered_ids = sorted(categories, key=lambda category_id: (len(category_id), category_id))
            mappings.append({str(index): categories[key] for index, key in enumerate(ordered_ids, 1)})
        complete_mappings = [mapping for mapping in mappings if used_ids <= mapping.keys()]
        if not complete_mappings:
            unknown_ids = format_truncated_list(sorted(used_ids - categories.keys()))
            raise InputError(
                f"No label is defined for the category_id(s) {unknown_ids} of {self.path}. "
                "Put beside it the COCO annotation file that it was made for, or a JSON file "
                'of {"categories": [{"id": 1, "name": "person"}, ...]}.'
            )
        return complete_mappings if used_ids else complete_mappings[:1]  # an empty file is not ambiguous

    def convert_objects(self, stored_scene: Scene, example: Example) -> list[Object]:
        label_by_id = self.class_mappings[0]
        return [replace(item, label=label_by_id[item.label]) for item in stored_scene.objects]


def _strip_leading_zeros(stem: str) -> str:
    """Return the `image_id` that Ultralytics writes for a file stem. A numeric stem becomes an integer."""
    if not stem.isdecimal():
        return stem
    return stem.lstrip("0") or "0"


def _find_mutual_best_matches(depths: Mapping[tuple[str, str], int]) -> list[tuple[str, str]]:
    """Return each (scene name, key) whose depth is the highest both for that name and for that key."""
    max_depth_by_name: defaultdict[str, int] = defaultdict(int)
    max_depth_by_key: defaultdict[str, int] = defaultdict(int)
    for (name, key), depth in depths.items():
        max_depth_by_name[name] = max(max_depth_by_name[name], depth)
        max_depth_by_key[key] = max(max_depth_by_key[key], depth)
    return [
        (name, key)
        for (name, key), depth in depths.items()
        if depth == max_depth_by_name[name] == max_depth_by_key[key]
    ]


def count_common_parents(first_path: str, second_path: str) -> int:
    """Count the consecutive parent directories, from the innermost, that have equal names."""
    common_count = 0
    for first_name, second_name in zip(_list_parents(first_path), _list_parents(second_path), strict=False):
        if first_name != second_name:
            break
        common_count += 1
    return common_count


def _list_parents(path: str) -> tuple[str, ...]:
    """Return the names of the parent directories, the innermost first."""
    return PurePosixPath(path.replace("\\", "/")).parts[-2::-1]


def find_annotation_files(results_path: Path) -> list[Path]:
    """Return the COCO annotation files in the directory of a results file."""
    return [
        path
        for path in glob_ignoring_case(results_path.parent, "*.json")
        if _read_first_character(path) == b"{" and _has_categories(path)
    ]


def is_coco_results(path: Path) -> bool:
    """Return whether the file is a JSON list. A scene file may also end in .json, but starts with a brace."""
    return path.suffix.lower() == ".json" and path.is_file() and _read_first_character(path) == b"["


def _read_first_character(path: Path) -> bytes:
    """Return the first byte after any byte order mark and whitespace."""
    with path.open("rb") as file:
        prefix = file.read(4096)
    return prefix.removeprefix(codecs.BOM_UTF8).lstrip()[:1]


def _has_categories(path: Path) -> bool:
    """Return whether the file has a "categories" list, without parsing it."""
    return re.search(rb'"categories"\s*:\s*\[', path.read_bytes()) is not None
