"""File helpers: atomic writes, JSON reading with validation, and the cache directory."""

import codecs
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec
from platformdirs import user_cache_path

from vrdzoo.errors import InputError

AnyPath = str | os.PathLike[str]
MAX_JSON_BYTES = 2 * 10**9  # A JSON file is read into memory in one piece.


def get_cache_directory(cache: AnyPath | None = None) -> Path:
    """Return the first that is set of `cache`, $VRDZOO_CACHE and the platform's user cache directory."""
    directory = cache or os.environ.get("VRDZOO_CACHE") or user_cache_path("vrdzoo")
    return Path(directory).expanduser()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A process id would not be unique among machines that share a file system.
    temporary_path = path.with_name(f".partial-{uuid4().hex[:12]}-{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # The error of a failed write() has no filename.
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically, without translating newlines."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: object, indent: int = 1) -> None:
    """Write `value` atomically as indented JSON."""
    encoded = msgspec.json.format(msgspec.json.encode(value), indent=indent)
    write_text(path, encoded.decode() + "\n")


def read_json[T](path: Path, schema: type[T], hint: str = "Restore the original file, as UTF-8 JSON.") -> T:
    """Decode a JSON file into `schema`. If it is invalid, raise an `InputError` that ends with `hint`."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_JSON_BYTES:,} bytes. Write it as scene files.")
    try:
        return _decode_json_file(path, schema)
    except RecursionError:
        raise InputError(f"{path}: it is nested too deeply. {hint}") from None
    except (UnicodeError, msgspec.DecodeError) as error:
        raise InputError(f"{path}: {error}. {hint}") from None


def matches_schema(path: Path, schema: Any) -> bool:
    """Return False only if the file is well-formed JSON that does not match `schema`.

    A malformed or oversized file gives True, so that the caller goes on to `read_json`, which reports it.
    """
    if path.stat().st_size > MAX_JSON_BYTES:
        return True
    try:
        _decode_json_file(path, schema)
    except (UnicodeError, msgspec.DecodeError, RecursionError) as error:
        return not isinstance(error, msgspec.ValidationError)
    return True


def _decode_json_file[T](path: Path, schema: type[T]) -> T:
    # Read bytes: decoding a large file to str first would double the memory use.
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    return msgspec.json.decode(content, type=schema, strict=False)


def glob_ignoring_case(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted files that match the lower-case `pattern` in any case, except hidden files."""
    any_case_pattern = "".join(f"[{char}{char.upper()}]" if char.isalpha() else char for char in pattern)
    paths = directory.glob(any_case_pattern)
    return sorted(path for path in paths if not path.name.startswith(".") and path.is_file())


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings to dotted keys: {"a": {"b": 1}} becomes {"a.b": 1}."""
    flat_settings: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat_settings |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat_settings[prefix + key] = value
    return flat_settings


def choose_file_stems(preferred_stems: Mapping[str, str]) -> dict[str, str]:
    """Make the stems distinct, also on a case-insensitive file system. A repeat gets a hash of its key."""
    stems = {}
    used_stems = set()
    for key, stem in preferred_stems.items():
        stems[key] = (
            f"{stem}-{zlib.crc32(key.encode(errors='replace')):08x}" if stem.lower() in used_stems else stem
        )
        used_stems.add(stems[key].lower())
    return stems
