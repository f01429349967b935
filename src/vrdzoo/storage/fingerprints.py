"""Content hashes of input files, cached so that an unchanged file is not read again."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
from tqdm.auto import tqdm

from vrdzoo.errors import InputError
from vrdzoo.files import AnyPath, get_cache_directory
from vrdzoo.storage.blobs import read_blob, write_blob
from vrdzoo.structures.image import ImageMetadata, LazyImage

MODEL_FILE_SUFFIXES = {".json", ".txt", ".model", ".safetensors", ".bin"}
# The coarsest timestamp resolution of any file system. A file that changed more recently than this could be
# written again without a change of its timestamps, so its cache entry is not saved to disk.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9
LARGE_FILE_BYTES = 10**7  # Hashing a smaller file is faster than a cache lookup.
IMAGE_CHUNK_SIZE = 256  # the maximum number of pending futures in `read_image_metadata`

FileState = tuple[int, ...]  # size, inode, modification time and change time


def compute_short_hash(value: object, length: int = 8) -> str:
    """Return the first `length` hex digits of the SHA-256 of `value` as JSON with sorted keys."""
    serialized = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(serialized.encode()).hexdigest()[:length]


def get_file_state(path: Path) -> FileState | None:
    """Return values that change with every write to the file, or None if it cannot be accessed.

    They include the change time, because a copy can preserve the modification time.
    """
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


class FingerprintCache:
    """Digests and image metadata by file path, saved in the cache directory for other runs and ranks.

    An entry is valid as long as the `get_file_state` of its file is unchanged.

    Args:
        scope: The file or directory that the entries are about. Each scope has one cache file.
        cache: The cache directory; see `get_cache_directory`.
        decodes_images: See `LazyImage.read_metadata`. Each value has its own cache file.
    """

    def __init__(self, scope: Path, cache: AnyPath | None = None, decodes_images: bool = True) -> None:
        file_name = compute_short_hash(scope.absolute(), 32) + ("" if decodes_images else "-headers")
        self.path = get_cache_directory(cache) / "fingerprints-v2" / file_name
        self.decodes_images = decodes_images
        content = read_blob(self.path)
        self.entries: dict[bytes, tuple[FileState, Any]] = {}
        if content:
            self.entries = msgspec.msgpack.decode(content, type=dict[bytes, tuple[FileState, Any]])
        self._persistent_entries = dict(self.entries)  # those that are safe to save
        self._has_unsaved_entries = False

    def get_value(self, path: Path) -> Any:
        """Return the value cached for `path`, or None if there is none or the file has changed."""
        cached_state, value = self.entries.get(os.fsencode(path), (None, None))
        return value if cached_state and cached_state == get_file_state(path) else None

    def set_value(self, path: Path, state: FileState | None, value: str | ImageMetadata) -> None:
        """Cache `value` for `path`. `state` is the result of `get_file_state` before the file was read."""
        if not state:
            return
        key = os.fsencode(path)
        self.entries[key] = (state, value)
        change_time_ns = state[-1]
        if time.time_ns() - change_time_ns > TIMESTAMP_RESOLUTION_NS:
            self._persistent_entries[key] = (state, value)
            self._has_unsaved_entries = True

    def save(self) -> None:
        """Write the cache file if there are new entries."""
        if self._has_unsaved_entries:
            write_blob(self.path, msgspec.msgpack.encode(self._persistent_entries))
        self._has_unsaved_entries = False

    def open_image(self, path: Path, upright: bool = True) -> LazyImage:
        """Return a `LazyImage` of `path`, with its cached metadata if there is any."""
        return LazyImage(path, upright, self._get_cached_metadata(path))

    def read_image_metadata(
        self, paths: Iterable[Path], count: int | None = None
    ) -> list[ImageMetadata | None]:
        """Return the metadata of each image, or None for an unreadable one, and save the cache.

        Only new and changed files are read. `count` is the number of paths, for the progress bar.
        """
        results = self.iterate_metadata(paths)
        progress_bar = tqdm(results, desc="Checking images", total=count, leave=False, delay=2, disable=None)
        image_metadata = list(progress_bar)
        self.save()
        return image_metadata

    def iterate_metadata(self, paths: Iterable[Path]) -> Iterator[ImageMetadata | None]:
        """Yield the metadata in the order of `paths`, reading the uncached files in a thread pool."""
        with ThreadPoolExecutor() as pool:
            for chunk in batched(paths, IMAGE_CHUNK_SIZE):
                results = [
                    self._get_cached_metadata(path) or pool.submit(self._read_and_cache_metadata, path)
                    for path in chunk
                ]
                for result in results:
                    yield result.result() if isinstance(result, Future) else result

    def _get_cached_metadata(self, path: Path) -> ImageMetadata | None:
        fields = self.get_value(path)  # a list, if it was loaded from the cache file
        return ImageMetadata(*fields) if fields else None

    def _read_and_cache_metadata(self, path: Path) -> ImageMetadata | None:
        state = get_file_state(path)
        try:
            metadata = LazyImage(path).read_metadata(self.decodes_images)
        except InputError:
            return None
        self.set_value(path, state, metadata)
        return metadata


def compute_fingerprint(name: AnyPath | None, cache: AnyPath | None = None) -> str | None:
    """Return the content hash of a file or model directory, or else `name` itself (such as a Hub id)."""
    if name is None:
        return None
    path = Path(name).expanduser().absolute()
    if path.is_dir():
        model_files = [file for file in sorted(path.iterdir()) if file.suffix in MODEL_FILE_SUFFIXES]
        file_fingerprints = [(file.name, compute_fingerprint(file, cache)) for file in model_files]
        return compute_short_hash(file_fingerprints, 16)

    state = get_file_state(path) if path.is_file() else None
    if state is None:
        return str(name)
    fingerprint_cache = FingerprintCache(path, cache)
    if cached_digest := fingerprint_cache.get_value(path):
        return cached_digest
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    file_size = state[0]
    if file_size > LARGE_FILE_BYTES:
        fingerprint_cache.set_value(path, state, digest)
        fingerprint_cache.save()
    return digest
