"""Checksummed cache files. A missing, corrupt or unwritable file is a cache miss, never an error."""

import zlib
from pathlib import Path

from vrdzoo.files import write_atomically

CHECKSUM_BYTES = 4


def read_blob(path: Path) -> bytes | None:
    """Return the content that `write_blob` stored, or None if the file is missing or corrupt."""
    try:
        with path.open("rb", buffering=0) as file:
            checksum = file.read(CHECKSUM_BYTES)
            content = file.readall()
    except OSError:
        return None
    return content if checksum == _compute_checksum(path, content) else None


def write_blob(path: Path, content: bytes) -> bool:
    """Write `content` after its checksum, and return whether that succeeded.

    The write is an atomic rename, which needs no lock and also works on a cluster's shared file system.
    """
    try:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(_compute_checksum(path, content) + content)
    except OSError:
        return False
    return True


def _compute_checksum(path: Path, content: bytes) -> bytes:
    """Return the CRC-32 of the file name and the content, so that a renamed file is invalid too."""
    name_checksum = zlib.crc32(path.name.encode())
    return zlib.crc32(content, name_checksum).to_bytes(CHECKSUM_BYTES)
