"""Recognizing an image in another split or dataset, after a move, a re-encoding or with pixels=false.

Two scenes show the same image if any of these holds:

1. Their files have the same bytes or, within one dataset, the same path.
2. They have the same annotations and the same id or file stem, unless their pixels clearly differ.
3. They have the same annotations, which no other scene in either set has, and nearly the same pixels.

Neighboring frames of a video differ in their names, and also in their boxes or their pixels. A static scene
repeats its annotations, which rule 3 excludes.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

import msgspec

from vrdzoo.structures.image import ImageMetadata
from vrdzoo.structures.image_signature import measure_distances
from vrdzoo.structures.scene import Scene

# Thresholds on the distance between two signatures. On 120 images of VRD and V-COCO, JPEG re-encoding gave
# at most 0.84 at quality 50 and at most 1.66 at quality 20. A shift by one pixel gave at least 0.94, with a
# median of about 3.
MAX_REENCODING_DISTANCE = 1.0
MIN_DISTINCT_DISTANCE = 3.0


class ImageIdentity(NamedTuple):
    """The keys by which an `ImageIndex` matches the image of one scene."""

    path: str | None
    digest_key: int | None  # hash of the file's bytes
    annotation_key: int | None  # hash of the relations with their labels and boxes
    name_keys: tuple[int, ...]  # hashes of the annotations with the id, the file name and the file stem
    signature: bytes  # see `compute_signature`; empty with pixels=false
    has_unique_annotations: bool  # no other scene of the split has the same annotations


class ImageIndex:
    """A lookup table from the identity of an image to the row of the same image in a set of scenes."""

    def __init__(self) -> None:
        self.rows_by_key: dict[int, int] = {}
        self.rows_by_path: dict[str, int] = {}
        self.signatures: dict[int, dict[bytes, int]] = defaultdict(
            dict
        )  # [annotation key][signature] is a row

    @classmethod
    def from_identities(cls, identities: Iterable[ImageIdentity]) -> Self:
        index = cls()
        for row, identity in enumerate(identities):
            for key in filter(None, (identity.digest_key, *identity.name_keys)):
                index.rows_by_key[key] = row
            if identity.path:
                index.rows_by_path[identity.path] = row
            if identity.annotation_key and identity.signature:
                index.signatures[identity.annotation_key][identity.signature] = row
        return index

    @classmethod
    def from_stored(cls, keys: Iterable[int], signatures: Iterable[tuple[int, bytes]]) -> Self:
        """Rebuild an index from the result of `to_stored`. Rows are not stored, so every match is row 0."""
        index = cls()
        index.rows_by_key = dict.fromkeys(keys, 0)
        for annotation_key, signature in signatures:
            index.signatures[annotation_key][signature] = 0
        return index

    def to_stored(self) -> tuple[frozenset[int], frozenset[tuple[int, bytes]]]:
        """Return the keys and the (annotation key, signature) pairs, for storing in a checkpoint."""
        signatures = ((key, signature) for key, rows in self.signatures.items() for signature in rows)
        return frozenset(self.rows_by_key), frozenset(signatures)

    def find_row(self, identity: ImageIdentity) -> int | None:
        """Return the row of the same image, or None. The module docstring defines the rules."""
        # Rule 1: the same bytes or path.
        if identity.digest_key in self.rows_by_key:
            return self.rows_by_key[identity.digest_key]
        if identity.path in self.rows_by_path:
            return self.rows_by_path[identity.path]

        # Rule 2: the same annotations and name, unless the pixels clearly differ.
        name_matches = (self.rows_by_key[key] for key in identity.name_keys if key in self.rows_by_key)
        row = next(name_matches, None)
        rows_by_signature = self.signatures.get(identity.annotation_key or 0)
        if not identity.signature or not rows_by_signature:
            return row
        if row is not None:
            distance = measure_distances(identity.signature, list(rows_by_signature)).min()
            return row if distance < MIN_DISTINCT_DISTANCE else None

        # Rule 3: the same unique annotations and nearly the same pixels.
        if identity.has_unique_annotations and len(rows_by_signature) == 1:
            ((signature, row),) = rows_by_signature.items()
            (distance,) = measure_distances(identity.signature, [signature])
            return row if distance <= MAX_REENCODING_DISTANCE else None
        return None


def compute_identities(
    scenes: Iterable[Scene], image_metadata: Sequence[ImageMetadata | None], repeated_stems: Collection[str]
) -> list[ImageIdentity]:
    """Return the identity of each scene of one split.

    Args:
        scenes: The scenes of the split.
        image_metadata: One entry per scene; None if its image is unreadable or was not read.
        repeated_stems: File stems that several of the dataset's files share, as train/1.jpg and test/1.jpg
            do. Such a stem identifies an image only together with unique annotations.
    """
    entries = [(scene.name, scene.image, encode_annotations(scene)) for scene in scenes]
    annotation_counts = Counter(annotations for _, _, annotations in entries)
    identities = []
    for (scene_name, path, annotations), metadata in zip(entries, image_metadata, strict=True):
        is_unique = annotation_counts[annotations] == 1
        names: list[object] = [scene_name]
        file_name, stem = split_path(path or "")
        if path and (is_unique or stem not in repeated_stems):
            names += [file_name, {"stem": stem}]
        identity = ImageIdentity(
            path=path,
            digest_key=int(metadata.digest[:15], 16) if metadata else None,
            annotation_key=compute_key(None, annotations) if annotations else None,
            name_keys=tuple(compute_key(name, annotations) for name in names) if annotations else (),
            signature=metadata.signature if metadata else b"",
            has_unique_annotations=is_unique,
        )
        identities.append(identity)
    return identities


def find_repeated_stems(paths: Iterable[str]) -> set[str]:
    """Return the file stems that occur in more than one distinct path."""
    counts = Counter(split_path(path)[1] for path in set(paths))
    return {stem for stem, count in counts.items() if count > 1}


def split_path(path: str) -> tuple[str, str]:
    """Return the file name and its stem. pathlib would dominate the run time of `compute_identities`."""
    file_name = path.replace("\\", "/").rpartition("/")[2]
    return file_name, file_name.rpartition(".")[0] or file_name


def encode_annotations(scene: Scene) -> bytes:
    """Serialize the relations independently of object and relation order. Return b"" if there are none."""
    objects = [(obj.label, obj.box) for obj in scene.objects]
    triplets = [
        (objects[relation.subject], relation.predicate, objects[relation.object])
        for relation in scene.relations
    ]
    return msgspec.msgpack.encode(sorted(triplets)) if triplets else b""


def compute_key(name: object, annotations: bytes) -> int:
    """Hash a name and annotations to 56 bits. Checkpoints store the keys, so the encoding must not change."""
    content = msgspec.msgpack.encode([name, msgspec.Raw(annotations)])
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
