"""Label Studio's JSON export of rectangles and relations."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal
from urllib.parse import parse_qs, unquote, urlsplit

import msgspec
from msgspec import Raw, Struct

from vrdzoo.data.readers.annotation_files import AnnotationFiles, Record, UnsplitSettings
from vrdzoo.data.readers.box_formats import convert_xywh_to_xyxy, enclose_rotated_box
from vrdzoo.data.readers.coco_file import Id
from vrdzoo.data.readers.scene_factory import SceneFactory
from vrdzoo.errors import InputError
from vrdzoo.files import read_json
from vrdzoo.structures.image import SUFFIXES
from vrdzoo.structures.scene import Box, Object, Relation, Scene, clean_label

RECTANGLE_TYPES = ("rectangle", "rectanglelabels")
_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")


class _Value(Struct):
    x: float | None = None  # x, y, width and height are percentages of the image size
    y: float | None = None
    width: float | None = None
    height: float | None = None
    rotation: float | None = None
    rectanglelabels: list[str] | None = None
    labels: list[str] | None = None


class _Result(Struct):
    """A shape, the labels of the shape with the same id, or a relation."""

    type: str
    id: Id | None = None
    value: _Value = msgspec.field(default_factory=_Value)
    original_width: float | None = None
    original_height: float | None = None
    to_name: str | None = None
    item_index: int | None = None
    from_id: Id | None = None
    to_id: Id | None = None
    direction: Literal["right", "left", "bi"] = "right"
    labels: list[str] | None = None

    def __post_init__(self) -> None:
        self.type = clean_label(self.type)


class _Annotation(Struct):
    result: Raw = Raw(b"[]")  # decoded only if this annotation is selected
    was_cancelled: bool | None = None
    skipped: bool | None = None
    ground_truth: bool | None = None
    created_at: str | float | None = None
    updated_at: str | None = None


class _Task(Struct):
    data: dict[str, object]
    id: Id | None = None
    annotations: list[_Annotation] | None = None
    completions: list[_Annotation] | None = None  # the name of `annotations` in old exports


# A region's id, or the index of its result if it has no id.
_RegionKey = str | int
_RESULTS_DECODER = msgspec.json.Decoder(list[_Result] | None, strict=False)


class LabelStudioSettings(UnsplitSettings, kw_only=True, frozen=True):
    upright: bool | None = True  # boxes refer to the images after EXIF rotation, as a browser shows them
    unlabelled: str | None = None  # predicate for relations that have no label; null: omit them


class LabelStudio(AnnotationFiles):
    Settings = LabelStudioSettings
    name = "label_studio"
    patterns = ("*.json",)
    schema = list[_Task]
    layout = """\
  the file of Label Studio's Export > JSON (not JSON-MIN): a list of tasks with data and annotations
      one gets a seeded split; or train.json, val.json, test.json
  the images, here or in images/, under their original names or Label Studio's"""

    def is_annotation_file(self, path: Path) -> bool:
        """Reject a file of imported tasks, which has the structure of an export but no annotations."""
        try:
            return _has_annotations(read_json(path, self.schema))
        except InputError:
            return bool(self.infer_split(path)) and super().is_annotation_file(path)

    def find_split_files(self) -> dict[str | None, Path]:
        """Treat a single export as the whole project, even if its name contains a split such as "test"."""
        paths_by_split = super().find_split_files()
        if len(paths_by_split) > 1:
            return paths_by_split
        (path,) = paths_by_split.values()
        return {None: path}

    def read_records(self, path: Path, split: str | None) -> Iterator[Record]:
        tasks = self.read_json(path, list[_Task])
        if tasks and not _has_annotations(tasks):
            hint = self.describe_expected_layout("UTF-8 JSON")
            raise InputError(f"{path} has tasks, but no annotations. {hint}")
        factory = SceneFactory(self, "images", "", "media")
        names_per_task = [_list_candidate_names(task.data) for task in tasks]
        image_count_by_name = Counter(name for names in set(names_per_task) for name in names)
        original_names = _map_upload_names_to_originals(self.root)
        for index, (task, names) in enumerate(zip(tasks, names_per_task, strict=True)):
            with self.handle_record_errors(path, f"task {task.id} (entry {index})") as location:
                results = self._select_results(task, location)
                width, height = _get_image_size(results)
                # A short name that two images share could resolve to the wrong file.
                file_names = [name for name in names if image_count_by_name[name] == 1] or list(names[:1])
                file_names += [original_names[name] for name in file_names if name in original_names]
                # The id determines the split, so it must not depend on where the image file was found.
                image_id = task.id
                if image_id is None and names:
                    image_id = names[0]
                scene = factory.create_scene(image_id, *file_names, width=width, height=height)
                object_indices = self._add_objects(scene, results, location)
                self._add_relations(scene, results, object_indices, location)
                yield location, scene

    def _select_results(self, task: _Task, location: str) -> list[_Result]:
        """Return the results of the annotation marked as ground truth, or else of the newest one."""
        completed = [
            annotation
            for annotation in task.annotations or task.completions or ()
            if not (annotation.was_cancelled or annotation.skipped)
        ]
        if not completed:
            return []
        self.count_omitted("older annotation(s) of a task that has several", location, len(completed) - 1)
        selected = max(reversed(completed), key=_get_annotation_priority)  # the last one wins a tie
        return _RESULTS_DECODER.decode(selected.result) or []

    def _add_objects(
        self, scene: Scene, results: list[_Result], location: str
    ) -> dict[_RegionKey, int | None]:
        """Add the labeled rectangles to `scene`. Return each region's object index, or None if omitted."""
        results_by_region: dict[_RegionKey, list[_Result]] = {}
        for index, result in enumerate(results):
            if result.type != "relation":
                region_key = index if result.id is None else str(result.id)
                results_by_region.setdefault(region_key, []).append(result)

        object_indices: dict[_RegionKey, int | None] = dict.fromkeys(results_by_region)
        for region_key, region_results in results_by_region.items():
            rectangle = next((result for result in region_results if result.type in RECTANGLE_TYPES), None)
            labels: list[str] = []
            for result in region_results:
                labels += result.value.rectanglelabels or result.value.labels or ()
            if rectangle and labels:
                object_indices[region_key] = len(scene.objects)
                scene.objects.append(Object(labels[0], _compute_pixel_box(rectangle)))
                self.count_omitted("further label(s) of a box", location, len(set(labels)) - 1)
            elif rectangle:
                self.count_omitted("box(es) without a label", location)
            elif region_results[0].original_width:  # a whole-image result, such as a choice, has no size
                self.count_omitted("region(s) other than rectangles", location)
        return object_indices

    def _add_relations(
        self,
        scene: Scene,
        results: list[_Result],
        object_indices: dict[_RegionKey, int | None],
        location: str,
    ) -> None:
        """Add one relation to `scene` for each label and direction of each relation result."""
        default_predicates = [self.settings.unlabelled] if self.settings.unlabelled else []
        for result in results:
            if result.type != "relation":
                continue
            for region_id in (result.from_id, result.to_id):
                if str(region_id) not in object_indices:
                    raise InputError(
                        f"a relation refers to region {region_id}, which does not exist. Redraw the relation"
                    )
            from_index = object_indices[str(result.from_id)]
            to_index = object_indices[str(result.to_id)]
            predicates = result.labels or default_predicates
            if from_index is None or to_index is None:
                self.count_omitted("relation(s) of a region that is left out", location)
            elif not predicates:
                self.count_omitted(
                    "relation(s) without a label, which data.unlabelled=NAME would name", location
                )
            else:
                for predicate in predicates:
                    if result.direction != "left":
                        scene.relations.append(Relation(from_index, predicate, to_index))
                    if result.direction != "right":
                        scene.relations.append(Relation(to_index, predicate, from_index))


def _has_annotations(tasks: list[_Task]) -> bool:
    return any(task.annotations or task.completions for task in tasks)


def _get_annotation_priority(annotation: _Annotation) -> tuple[bool, str]:
    timestamp = annotation.updated_at or annotation.created_at or ""
    return bool(annotation.ground_truth), str(timestamp)


def _find_image_url(task_data: dict[str, object]) -> str | None:
    values = (task_data.get("image"), *task_data.values())
    urls = [value for value in values if isinstance(value, str) and not value.startswith("data:")]
    if "image" not in task_data:  # the labeling configuration may use any key for the image
        urls = [url for url in urls if any(suffix in url.lower() for suffix in SUFFIXES)]
    return urls[0] if urls else None


def _list_candidate_names(task_data: dict[str, object]) -> tuple[str, ...]:
    """Return the paths that the user's copy of a task's image may have, longest first.

    They are the path in the URL, each of its suffixes, and the file name without the upload prefix.
    """
    url = _find_image_url(task_data)
    if url is None:
        return ()
    try:
        parsed_url = urlsplit(url.replace("\\", "/"))
    except ValueError:
        return ()
    local_storage_paths = parse_qs(parsed_url.query).get("d")  # as in /data/local-files/?d=PATH
    path = local_storage_paths[0] if local_storage_paths else unquote(parsed_url.path)
    components = PurePosixPath(path.replace("\\", "/").lstrip("/")).parts
    names = ["/".join(components[start:]) for start in range(len(components))]
    if components:
        names.append(_UPLOAD_PREFIX.sub("", components[-1]))
    return tuple(dict.fromkeys(names))


def _map_upload_names_to_originals(root: Path) -> dict[str, str]:
    """Map the name that Label Studio gives an upload to the file's original name, if that is unambiguous.

    Label Studio replaces spaces with "_" and removes other punctuation.
    """
    originals_by_upload_name = defaultdict(set)
    for path in (*root.glob("*"), *root.glob("images/*")):
        upload_name = re.sub(r"[^-\w.]", "", path.name.strip().replace(" ", "_"))
        originals_by_upload_name[upload_name].add(path.name)
    return {
        name: originals.pop() for name, originals in originals_by_upload_name.items() if len(originals) == 1
    }


def _get_image_size(results: list[_Result]) -> tuple[float | None, float | None]:
    """Return the image's (width, height), which is stored with each rectangle."""
    rectangles = [result for result in results if result.type in RECTANGLE_TYPES]
    if not rectangles:
        return None, None
    image_keys = {(rectangle.to_name, rectangle.item_index) for rectangle in rectangles}
    if len(image_keys) > 1:
        raise InputError("its boxes are on several images. Create one task per image")
    return rectangles[0].original_width, rectangles[0].original_height


def _compute_pixel_box(rectangle: _Result) -> Box:
    """Return the axis-aligned box around a rectangle, which may be rotated clockwise about its (x, y)."""
    value = rectangle.value
    image_width = rectangle.original_width
    image_height = rectangle.original_height
    if (
        value.x is None
        or value.y is None
        or value.width is None
        or value.height is None
        or not (image_width and image_height)
    ):
        raise InputError(f"the box {rectangle.id} lacks its position, its size or the image size. Redraw it")
    top_left = complex(value.x * image_width, value.y * image_height) / 100
    width = value.width * image_width / 100
    height = value.height * image_height / 100
    box = convert_xywh_to_xyxy((top_left.real, top_left.imag, width, height))
    return enclose_rotated_box(box, value.rotation or 0, pivot=top_left)
