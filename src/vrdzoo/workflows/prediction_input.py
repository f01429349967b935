"""What `input=` of `vrdzoo predict` names: a scene file, or images and directories."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from vrdzoo.data.image_directory import list_image_files
from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.scene_file import read_scenes
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.files import AnyPath, choose_file_stems
from vrdzoo.inference.detectors.factory import is_scene_file
from vrdzoo.storage.fingerprints import IMAGE_CHUNK_SIZE, FingerprintCache, compute_short_hash
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.scene import Scene
from vrdzoo.structures.validation import fill_size
from vrdzoo.video.decoding import VIDEO_SUFFIXES, is_video

log = logging.getLogger(__name__)

MAX_FILE_STEM_LENGTH = 50


def has_boxes(path: Path) -> bool:
    return is_scene_file(path) and not path.is_dir()


def resolve_input_paths(value: AnyPath | Sequence[AnyPath]) -> tuple[Path, list[Path]]:
    """Return the path that contains all inputs, and the inputs."""
    paths = [Path(item).expanduser() for item in ([value] if isinstance(value, str | os.PathLike) else value)]
    if len(paths) == 1:
        return paths[0], paths
    if not paths or any(has_boxes(path) or path.suffix.lower() in VIDEO_SUFFIXES for path in paths):
        raise InputError(
            "A list as input= holds images and directories. Sweep over scene files or videos with -m."
        )
    paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    return Path(os.path.commonpath(paths)), paths


def build_picture_stem(scene_name: str) -> str:
    stem = "".join(letter if letter.isalnum() or letter in "-. ()" else "_" for letter in scene_name)
    return stem[-MAX_FILE_STEM_LENGTH:].lstrip(".")


class PredictionInput:
    """The scenes to predict, and the errors in them. No image is read before its window."""

    max_window_size = sys.maxsize

    def __init__(
        self, path: Path, inputs: list[Path], reads_images: bool, has_pictures: bool, cache: AnyPath | None
    ) -> None:
        self.path = path
        self.directory = path if path.is_dir() else path.parent
        self.reads_images = reads_images or has_pictures
        self.errors: list[str] = []
        self.fingerprint_cache = FingerprintCache(path, cache, decodes_images=False)
        self.scenes = PackedScenes.from_scenes(self._iterate_scenes(inputs))
        # The paths identify the input, so that its content may change between runs.
        self.fingerprint = compute_short_hash([path.resolve() for path in inputs], 16)
        names = (scene.name for scene in self.scenes) if has_pictures else ()
        self.picture_stems = choose_file_stems({name: build_picture_stem(name) for name in names})

    def read_examples(self, start: int, count: int) -> dict[str, Example]:
        """Return consecutive examples by their keys, which cover all that a scene's result depends on."""
        scenes = [self.scenes[index] for index in range(start, min(start + count, len(self.scenes)))]
        paths = list(map(self.get_image_path, scenes))
        image_metadata = (
            self.fingerprint_cache.iterate_metadata(paths) if self.reads_images else [None] * len(paths)
        )
        examples = {}
        for scene, path, metadata in zip(scenes, paths, image_metadata, strict=True):
            image = LazyImage(path, metadata=metadata)
            if not self.reads_images:  # only the image's size matters
                fill_size(scene, image)
            content = [
                msgspec.json.encode(scene),
                metadata and metadata.digest,
                self.picture_stems.get(scene.name),
            ]
            examples[compute_short_hash(content, 24)] = Example(scene, image)
        return examples

    def load_example(self, example: Example) -> Example:
        """Called in order on the examples that must be predicted. An image file is decoded later."""
        return example

    def list_output_files(self) -> list[str]:
        """Return the files that `join_scenes` writes."""
        return []

    def join_scenes(self, scenes: Iterable[Scene], output_directory: Path) -> Iterable[Scene]:
        """Return the final form of the predicted scenes. Those of images are independent of each other."""
        return scenes

    def list_keys(self) -> list[str]:
        starts = range(0, len(self.scenes), IMAGE_CHUNK_SIZE)
        return [key for start in starts for key in self.read_examples(start, IMAGE_CHUNK_SIZE)]

    def get_image_path(self, scene: Scene) -> Path:
        return self.directory / (scene.image or "")

    def _iterate_scenes(self, inputs: list[Path]) -> Iterator[Scene]:
        return self._read_scene_file() if has_boxes(self.path) else self._list_images(inputs)

    def _read_scene_file(self) -> Iterator[Scene]:
        open_image = self.fingerprint_cache.open_image
        return read_scenes(self.path, unlabelled=True, on_error=self.errors.append, open_image=open_image)

    def _list_images(self, inputs: list[Path]) -> Iterator[Scene]:
        names = dict.fromkeys(
            ((path if path.is_dir() else path.parent) / name).relative_to(self.directory).as_posix()
            for path in inputs
            for name in list_image_files(path, self.errors.append)
        )
        candidates = (name for name in names if name.lower().endswith((".gif", ".webp")))
        if video_names := [name for name in candidates if is_video(self.directory / name)]:
            log.warning(
                "Only the first frame of an animation is read, unless it is the only input: %s",
                format_truncated_list(video_names),
            )
        return (Scene(image=name, objects=[], relations=[]) for name in names)
