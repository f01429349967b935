"""The results of `vrdzoo predict`, committed a window at a time, so that no later run repeats them.

A part is one file, which is written atomically and never changed. Processes on any number of machines can
therefore add parts without a lock, and a kill or a full disk cannot damage one.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from vrdzoo.files import write_atomically
from vrdzoo.storage.fingerprints import compute_short_hash
from vrdzoo.structures.scene import Scene

PARTS_DIRECTORY = "parts"
PARTS_PATTERN = f"{PARTS_DIRECTORY}/[!.]*.jsonl"  # a partial file's name starts with a dot
PICTURES_DIRECTORY = "pictures"
PICTURE_KINDS = ("scene", "graph", "pair", "attention")
PICTURE_PATTERNS = (
    *(f"{PICTURES_DIRECTORY}/*.{kind}.png" for kind in PICTURE_KINDS),
    f"{PICTURES_DIRECTORY}/*.graph.svg",
)
CACHED_PART_COUNT = 8


class Result(msgspec.Struct):
    """A line of a part."""

    key: str  # a hash of the input scene and its image
    pictures: tuple[str, ...] | None  # the names of its picture files; None: drawing failed
    scene: msgspec.Raw


class Location(NamedTuple):
    key: str
    part: str  # the name of the file
    pictures: tuple[str, ...] | None


_decode_results = msgspec.json.Decoder(Result).decode_lines


class ResultStore:
    """The parts in a run's output directory. Only their keys are held in memory."""

    def __init__(self, output_directory: Path) -> None:
        self.directory = output_directory / PARTS_DIRECTORY
        self.pictures_directory = output_directory / PICTURES_DIRECTORY
        self._read_part = lru_cache(CACHED_PART_COUNT)(self._read_uncached_part)
        self.earlier_locations = [
            Location(result.key, path.name, result.pictures)
            for path in sorted(output_directory.glob(PARTS_PATTERN))
            for result in self._read_uncached_part(path.name).values()
        ]
        self._complete_locations = {x.key: x for x in self.earlier_locations if x.pictures is not None}

    def find_result(self, key: str) -> Location | None:
        """Return an earlier run's result, unless one of its pictures is missing."""
        location = self._complete_locations.get(key)
        if location and all((self.pictures_directory / name).exists() for name in location.pictures or ()):
            return location
        return None

    def commit(self, results: Sequence[Result]) -> list[Location]:
        if not results:
            return []
        part = f"{compute_short_hash([result.key for result in results], 24)}.jsonl"
        with write_atomically(self.directory / part) as temporary_path:
            temporary_path.write_bytes(msgspec.json.Encoder().encode_lines(results))
        self._read_part.cache_clear()
        return [Location(result.key, part, result.pictures) for result in results]

    def read_scene(self, location: Location) -> Scene:
        return msgspec.json.decode(self._read_part(location.part)[location.key].scene, type=Scene)

    def remove_unused_files(self, locations: Collection[Location]) -> None:
        """Delete the parts and the pictures of inputs that have changed or are gone, and partial files."""
        used_pictures = {name for location in locations for name in location.pictures or ()}
        for location in self.earlier_locations:
            for name in set(location.pictures or ()) - used_pictures:
                (self.pictures_directory / Path(name).name).unlink(missing_ok=True)
        unused_parts = {x.part for x in self.earlier_locations} - {x.part for x in locations}
        for path in [*map(self.directory.joinpath, unused_parts), *self.directory.glob(".partial-*")]:
            path.unlink(missing_ok=True)

    def _read_uncached_part(self, part: str) -> dict[str, Result]:
        """A damaged part, as after a power failure, has no results, so they are computed again."""
        try:
            return {result.key: result for result in _decode_results((self.directory / part).read_bytes())}
        except msgspec.DecodeError:
            return {}
