"""Scene files: JSON Lines, one scene per line, gzipped if the name ends in .gz."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

import msgspec

from vrdzoo.errors import InputError
from vrdzoo.files import write_atomically
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.scene import Box, Object, Relation, Scene, clean_label
from vrdzoo.structures.validation import fill_size, find_coordinate_errors, find_structure_errors

MAX_LINE_LENGTH = 64_000_000
ErrorHandler = Callable[[str], None]


class _SceneRecord(Scene, kw_only=True):
    """The schema of a line. Unlike in `Scene`, "relations" is optional."""

    relations: list[Relation] | None = None  # type: ignore[assignment]


class _UnlabelledObject(msgspec.Struct):
    box: Box
    label: str | None = None
    score: float | None = None


class _UnlabelledSceneRecord(_SceneRecord, kw_only=True):
    """The schema of a line whose objects may have no label."""

    objects: list[_UnlabelledObject]  # type: ignore[assignment]


def raise_input_error(message: str) -> NoReturn:
    """Raise `message` as an `InputError`. This is the default `ErrorHandler`."""
    raise InputError(message) from None


def read_scenes(
    path: Path,
    *,
    skip_box_checks: bool = False,
    unlabelled: bool = False,
    on_error: ErrorHandler = raise_input_error,
    open_image: Callable[[Path], LazyImage] = LazyImage,
) -> Iterator[Scene]:
    """Stream the valid scenes of a scene file.

    Args:
        path: The scene file.
        skip_box_checks: Neither fill in missing sizes nor check that the boxes are inside the image. This
            is for predictions and detections, whose boxes are scored wherever they lie.
        unlabelled: Allow objects without a label.
        on_error: Called with the message of each error. If it returns, the line is skipped.
        open_image: Opens an image path, to read a size that the line omits.
    """

    def open_relative_image(image_path: str) -> LazyImage:
        return open_image(path.parent / image_path)

    records = _parse_scenes(path, unlabelled, on_error)
    return validate_scenes(
        path, records, on_error, None if skip_box_checks else open_relative_image, unlabelled
    )


def _parse_scenes(path: Path, unlabelled: bool, on_error: ErrorHandler) -> Iterator[tuple[str, Scene]]:
    """Yield the location and the scene of each line that matches the schema."""
    decoder = msgspec.json.Decoder(_UnlabelledSceneRecord if unlabelled else _SceneRecord, strict=False)
    for line_number, line in _read_lines(path):
        try:
            fields = msgspec.structs.asdict(decoder.decode(line))
        except (msgspec.DecodeError, RecursionError) as error:
            on_error(
                f"{path}, line {line_number}: {error}. "
                "Each line must be one complete scene (see docs/data.md)."
            )
            continue
        if unlabelled:
            fields["objects"] = [Object(obj.label or "", obj.box, obj.score) for obj in fields["objects"]]
        fields["relations"] = fields["relations"] or []
        yield f"line {line_number}", Scene(**fields)


def validate_scenes(
    source: Path,
    records: Iterable[tuple[str, Scene]],
    on_error: ErrorHandler,
    open_image: Callable[[str], LazyImage] | None,
    unlabelled: bool = False,
) -> Iterator[Scene]:
    """Normalize the labels and predicates of scenes in place, and yield the valid scenes.

    Args:
        source: The file or directory to name in error messages.
        records: Each scene with its location in `source`, such as "line 3".
        on_error: Called with the message of each error. If it returns, the scene is skipped.
        open_image: Opens a scene's `image`, to fill in a missing size. If None, sizes are not filled in and
            boxes are not checked against them.
        unlabelled: Allow objects with an empty label.
    """
    first_locations: dict[str, str] = {}  # by scene name
    for location, scene in records:
        for obj in scene.objects:
            obj.label = clean_label(obj.label)
        for relation in scene.relations:
            relation.predicate = clean_label(relation.predicate)

        errors = list(find_structure_errors(scene, unlabelled))
        if scene.id is None and scene.image is None:
            errors.append('the scene has no identity. Add "image" or "id"')
        else:
            first_location = first_locations.setdefault(scene.name, location)
            if first_location != location:
                errors.append(
                    f"{scene.name!r} is also on {first_location}. "
                    'Merge the two, or give each its own "id" or file name'
                )
        if not errors and open_image:
            fill_size(scene, open_image(scene.image or ""))
            errors.extend(find_coordinate_errors(scene))

        for error in errors:
            on_error(f"{source}, {location}: {error}.")
        if not errors:
            yield scene


def relocate_scene(
    scene: Scene, image: LazyImage, directory: Path, resolve: Callable[[Path], Path] = Path.resolve
) -> Scene:
    """Return the scene with its image path made relative to `directory`, and its `name` unchanged.

    A caller with many scenes may pass a cached `resolve`.
    """
    if scene.image is None or not isinstance(image.source, Path):
        return scene
    relative_directory = os.path.relpath(resolve(image.source.parent), resolve(directory))
    image_path = Path(relative_directory, image.source.name)
    scene_id = scene.image if scene.id is None else scene.id
    return msgspec.structs.replace(scene, id=scene_id, image=image_path.as_posix())


def write_scenes(path: Path, scenes: Iterable[Scene]) -> int:
    """Write a scene file atomically, and return the number of scenes."""
    scene_count = 0
    with write_atomically(path) as temporary_path, _open_file(temporary_path, "wb") as file:
        for scene in scenes:
            file.write(msgspec.json.encode(scene) + b"\n")
            scene_count += 1
    return scene_count


def _open_file(path: Path, mode: str, encoding: str | None = None) -> IO[Any]:
    """Open `path`, through gzip if its suffix is .gz."""
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, encoding=encoding)


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each non-blank line with its 1-based line number."""
    if not path.is_file():
        raise InputError(f"{path}: no such scene file. Correct the path.")
    try:
        with _open_file(path, "rt", encoding="utf-8-sig") as file:
            line_number = 0
            # Limit each read, so that a file without newlines cannot exhaust the memory.
            while line := file.readline(MAX_LINE_LENGTH + 1):
                line_number += 1
                if len(line) > MAX_LINE_LENGTH:
                    raise InputError(
                        f"{path}, line {line_number}: over {MAX_LINE_LENGTH:,} characters. "
                        "Write one scene per line."
                    )
                if not line.isspace():
                    yield line_number, line
    except (UnicodeError, OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path}: {error}. Save it as UTF-8 JSON Lines, gzipped only if its name ends in .gz."
        ) from None
