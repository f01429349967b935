"""A small generated dataset whose predicates can be predicted only from the pixels."""

import atexit
import random
import shutil
import zlib
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Literal

from vrdzoo.data.reader import DataSettings
from vrdzoo.data.readers import drawings
from vrdzoo.data.readers.jsonl import Jsonl
from vrdzoo.data.scene_file import write_scenes
from vrdzoo.errors import InputError, PositiveInt
from vrdzoo.files import write_atomically
from vrdzoo.storage.blobs import read_blob, write_blob
from vrdzoo.structures.scene import Relation, Scene

VERSION = 1  # part of the cache directory's name; increment it when the generated images change
Crowded = Literal["own", "touch"]
DRAW_FUNCTIONS = {  # by `crowded`
    None: drawings.draw_separate_shapes,
    "own": drawings.draw_crossing_sticks,
    "touch": drawings.draw_touching_discs,
}
RELATIONS_PER_IMAGE = 4


class ShapesSettings(DataSettings, kw_only=True, frozen=True):
    images: PositiveInt = 240  # training and validation images; the test split has a third as many
    true_false: bool = False  # binary classification: label each triplet as true or false
    crowded: Crowded | None = None  # overlapping objects; the cue is their `own` pixels or where they `touch`


class Shapes(Jsonl):
    Settings = ShapesSettings
    name = "shapes"
    layout = "  nothing: the dataset is generated in the cache directory."

    @cached_property
    def root(self) -> Path:
        if self._root is not None:
            raise InputError(
                "data=shapes is generated and has no data.root. Select your dataset, as in data=vrd."
            )
        directory_name = f"shapes-v{VERSION}-{self.settings.images}"
        if self.settings.true_false:
            directory_name += "-true-false"
        if self.settings.crowded:
            directory_name += f"-{self.settings.crowded}"
        root = self.cache.absolute() / directory_name
        try:
            self._generate_if_needed(root)
        except OSError:  # the cache directory is full or read-only
            root = Path(mkdtemp())
            atexit.register(shutil.rmtree, root, ignore_errors=True)
            self._generate_if_needed(root)
        return root

    def _generate_if_needed(self, root: Path) -> None:
        """Write the dataset to `root`, unless the files there match their stored checksum."""
        image_counts = {"train": self.settings.images, "test": max(1, self.settings.images // 3)}
        images_by_scene_file = {
            f"{split}.jsonl": [f"{split}-{index}.png" for index in range(count)]
            for split, count in image_counts.items()
        }
        paths = []
        for scene_file, image_names in images_by_scene_file.items():
            paths += [root / name for name in (scene_file, *image_names)]
        checksum_path = root / ".checksum"
        if read_blob(checksum_path) == _compute_checksum(paths):
            return
        for scene_file, image_names in images_by_scene_file.items():
            scenes = [_generate_scene(root, image_name, self.settings) for image_name in image_names]
            write_scenes(root / scene_file, scenes)
        write_blob(checksum_path, _compute_checksum(paths))


def _compute_checksum(paths: list[Path]) -> bytes:
    """Return the files' CRC-32 values as text, with False for a missing file."""
    checksums = [path.is_file() and zlib.crc32(path.read_bytes()) for path in paths]
    return repr(checksums).encode()


def _generate_scene(root: Path, image_name: str, settings: ShapesSettings) -> Scene:
    """Draw an image seeded by its name, save it in `root`, and return its scene."""
    rng = random.Random(image_name)
    drawing = DRAW_FUNCTIONS[settings.crowded](rng)
    with write_atomically(root / image_name) as temporary_path:
        drawing.image.save(temporary_path)

    relations = []
    annotated_pairs = rng.sample(list(drawing.true_predicates.items()), RELATIONS_PER_IMAGE)
    for (subject_index, object_index), true_predicate in annotated_pairs:
        holds = rng.random() < 0.5 if settings.true_false else None
        predicate = true_predicate
        if holds is False:
            predicate = rng.choice([name for name in drawing.predicates if name != true_predicate])
        relations.append(Relation(subject_index, predicate, object_index, holds=holds))
    width, height = drawing.image.size
    return Scene(image=image_name, width=width, height=height, objects=drawing.objects, relations=relations)
