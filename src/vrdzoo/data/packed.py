"""Compact storage of a split's scenes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np

from vrdzoo.structures.scene import Scene, Triplet

_DECODER = msgspec.msgpack.Decoder(Scene)


@dataclass
class SplitStatistics:
    """The label and predicate counts, and other aggregates, of one split."""

    objects: Counter[str] = field(default_factory=Counter)
    predicates: Counter[str] = field(default_factory=Counter)
    triplets: set[Triplet] = field(default_factory=set)
    image_paths: list[str] = field(default_factory=list)
    annotated_image_count: int = 0  # the number of scenes with at least one relation
    has_binary_labels: bool = False  # at least one relation sets `holds`


class PackedScenes:
    """A read-only sequence of scenes, serialized into one buffer and decoded on access.

    Forked DataLoader workers share the buffer. With a list of Python objects, reference counting would make
    each worker copy the memory.
    """

    def __init__(self, buffer: np.ndarray, spans: np.ndarray) -> None:
        self.buffer = buffer  # uint8 [byte_count]: the concatenated MessagePack scenes
        self.spans = spans  # int64 [scene_count, 2]: the start and end offset of each scene

    @classmethod
    def from_scenes(cls, scenes: Iterable[Scene]) -> "PackedScenes":
        """Serialize `scenes` into a new buffer."""
        encoder = msgspec.msgpack.Encoder()
        buffer = bytearray()
        offsets = [0]
        for scene in scenes:
            buffer += encoder.encode(scene)
            offsets.append(len(buffer))
        spans = np.column_stack([offsets[:-1], offsets[1:]]).astype(np.int64)
        return cls(np.frombuffer(buffer, np.uint8), spans)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Scene:
        start, end = self.spans[index]
        return _DECODER.decode(self.buffer[start:end].data)

    def __iter__(self) -> Iterator[Scene]:
        return (self[index] for index in range(len(self)))

    def select(self, rows: np.ndarray | slice) -> "PackedScenes":
        """Return the scenes at `rows` (indices, a boolean mask or a slice), sharing the buffer."""
        return PackedScenes(self.buffer, self.spans[rows])

    @cached_property
    def statistics(self) -> SplitStatistics:
        statistics = SplitStatistics()
        for scene in self:
            labels = [obj.label for obj in scene.objects]
            statistics.objects.update(labels)
            statistics.predicates.update([relation.predicate for relation in scene.relations])
            statistics.triplets.update(
                [
                    (labels[relation.subject], relation.predicate, labels[relation.object])
                    for relation in scene.relations
                ]
            )
            if scene.image:
                statistics.image_paths.append(scene.image)
            if scene.relations:
                statistics.annotated_image_count += 1
            if not statistics.has_binary_labels:
                statistics.has_binary_labels = any(relation.holds is not None for relation in scene.relations)
        return statistics
