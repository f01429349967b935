"""`vrdzoo convert`: export of any dataset to scene files, or of its boxes for a detector's training."""

import filecmp
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from vrdzoo.data.box_export import collect_images, write_coco, write_yolo
from vrdzoo.data.description import DESCRIPTION_FILE, describe_dataset
from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.reader import Reader
from vrdzoo.data.readers.jsonl import find_split_files
from vrdzoo.data.registry import open_reader
from vrdzoo.data.scene_file import relocate_scene, write_scenes
from vrdzoo.data.validation import find_image_errors
from vrdzoo.errors import InputError, format_truncated_list, validate_settings
from vrdzoo.files import AnyPath, write_atomically, write_json

log = logging.getLogger(__name__)


def convert(
    data: Mapping[str, Any],
    output: AnyPath,
    *,
    format: str = "jsonl",
    pixels: bool = True,
    cache: AnyPath | None = None,
) -> Path:
    """Write a dataset's source splits as scene files, with a dataset.json.

    The images are not copied. The scene files refer to them by relative path.

    Args:
        data: The dataset's "name", its "root" and its settings.
        output: The output directory. It must not contain different scene files.
        format: With "coco" or "yolo", write copies of the images with their boxes instead, in the splits that
            `train` uses. `output` must then be empty.
        pixels: Also validate the image files, and log a warning about any errors.
        cache: The cache directory.

    Returns:
        The output directory.
    """
    output_directory = Path(output).expanduser()
    format = validate_settings(format, Literal["jsonl", "coco", "yolo"], "format (jsonl, coco or yolo)")
    reader = open_reader(data, pixels=format != "jsonl", cache=cache)
    if output_directory.is_file():
        raise InputError(f"output={output_directory} is a file. Name a directory.")
    if not reader.splits:
        raise InputError(f"{reader.root} has no images. Expected:\n{reader.layout}")
    if format != "jsonl":
        _export_boxes(reader, format, output_directory)
        return output_directory
    if frame_error := reader.resolve_upright():  # dataset.json needs a definite value for "upright".
        raise InputError(frame_error)

    # An empty val split is written too, because it prevents holding one out from the train split.
    splits = {
        split: scenes
        for split, scenes in reader.official.items()
        if len(scenes) or (split == "val" and "train" in reader.splits)
    }
    split_paths = {split: output_directory / f"{split}.jsonl" for split in splits}
    existing_paths = find_split_files(output_directory)
    unrelated_paths = [path for split, path in existing_paths.items() if path != split_paths.get(split)]
    _raise_on_conflicts(output_directory, unrelated_paths)
    _write_dataset(reader, splits, split_paths, output_directory)

    for split, scenes in splits.items():
        relation_count = scenes.statistics.predicates.total()
        print(f"{split_paths[split]}: {len(scenes):,} images, {relation_count:,} relations")
    reader.pixels = pixels
    image_errors = list(find_image_errors(reader, list(reader.splits)))
    if image_errors:
        error_list = format_truncated_list(image_errors, 3, "\n")
        log.warning(
            "With %d image error(s), this data needs pixels=false:\n%s", len(image_errors), error_list
        )
    print(f"Read it with data=jsonl data.root={output_directory}")
    return output_directory


def _export_boxes(reader: Reader, format: str, output_directory: Path) -> None:
    """The directory appears only when it is complete."""
    _raise_on_conflicts(output_directory, sorted(output_directory.glob("*")))
    reader.remove_held_out_images()
    if errors := list(find_image_errors(reader, list(reader.splits), scores_train=False)):
        raise InputError(f"format={format} needs the images:\n" + format_truncated_list(errors, 5, "\n"))
    splits = {split: collect_images(reader, split) for split in reader.splits}
    output_directory.absolute().parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(
        prefix=".partial-", dir=output_directory.absolute().parent
    ) as temporary_directory:
        staging_directory = Path(temporary_directory, "dataset")
        (write_coco if format == "coco" else write_yolo)(staging_directory, reader.vocabulary.objects, splits)
        staging_directory.replace(output_directory)
    for split, images in splits.items():
        print(f"{split}: {len(images):,} images, {sum(len(x.unit_boxes) for x in images):,} boxes")
    print(f"Wrote them in the {format.upper()} layout to {output_directory}")


def _write_dataset(
    reader: Reader,
    splits: Mapping[str, PackedScenes],
    split_paths: Mapping[str, Path],
    output_directory: Path,
) -> None:
    """Write the scene files and dataset.json, unless that would change the content of an existing file."""
    description_path = output_directory / DESCRIPTION_FILE
    # No file is renamed to its final path until all are written, so a failure cannot leave out a split.
    with ExitStack() as stack:
        temporary_paths = {
            path: stack.enter_context(write_atomically(path))
            for path in (*split_paths.values(), description_path)
        }
        for split, scenes in splits.items():
            relocated_scenes = (
                relocate_scene(example.scene, example.photo, output_directory)
                for example in reader.build_examples(scenes)
            )
            write_scenes(temporary_paths[split_paths[split]], relocated_scenes)
        write_json(temporary_paths[description_path], describe_dataset(reader))
        differing_paths = [
            path
            for path, temporary_path in temporary_paths.items()
            if path.exists() and not filecmp.cmp(path, temporary_path, shallow=False)
        ]
        _raise_on_conflicts(output_directory, differing_paths)


def _raise_on_conflicts(output_directory: Path, conflicting_paths: list[Path]) -> None:
    if conflicting_paths:
        names = format_truncated_list([path.name for path in conflicting_paths])
        raise InputError(f"{output_directory} already holds other data, in {names}. Choose another output=.")
