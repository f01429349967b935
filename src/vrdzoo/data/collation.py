"""From examples to a head's batch. All of this runs in the DataLoader's workers, and holds no weights."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from vrdzoo.data.flips import flip_example
from vrdzoo.data.transform import Transform
from vrdzoo.metrics.rows import hash_image_id
from vrdzoo.structures.batch import Batch, ImageFlags, map_tensors, move_to_device
from vrdzoo.structures.example import Example, PairQuery
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.scene import Scene
from vrdzoo.tasks.base import Task

# Limits on a group of images that are scored together. Each head sets the limit on its pairs.
MAX_GROUP_IMAGES = 32
MAX_GROUP_OBJECTS = 1024
MAX_GROUP_PIXELS = 4_000_000
HELD_OUT_PERIOD = 8  # one training image in this many is held out; see `VisualGate`

type Stage = Literal["train", "val", "test", "predict"]
type FeatureRequester = Callable[[Batch], object]  # looks features up in the cache, and decodes the misses


class TrainingBatch(NamedTuple):
    batch: Batch | None  # None: no image has a relation
    targets: Tensor | None


class ScoringBatch(NamedTuple):
    batch: Batch | None  # of the queries that have pairs; None: none has
    queries: list[PairQuery]


type Collator = Callable[[list[Example]], TrainingBatch | ScoringBatch]


@runtime_checkable
class BuildsCollators(Protocol):
    """A LightningModule that tells a DataModule how to collate its examples."""

    def build_collator(self, stage: Stage) -> Collator: ...


@dataclass
class BatchBuilder:
    """Adds a model's inputs and feature requests to a batch. Without a transform, the batch stays plain."""

    transform: Transform | None = None
    image_requester: FeatureRequester | None = None
    pair_requester: FeatureRequester | None = None
    max_image_pixels: int = 0  # of one image after resizing

    def build_batch(self, queries: list[PairQuery], chunk_size: int | None = None) -> Batch:
        """If the pairs exceed `chunk_size`, their inputs are left to `split_pairs`."""
        batch = self.build_image_batch(queries)
        if chunk_size is None or len(batch.pairs) <= chunk_size:
            self.add_pair_inputs(batch)
        return batch

    def build_image_batch(self, queries: list[PairQuery]) -> Batch:
        """Return a batch with the inputs of the images, but not those of the pairs."""
        batch = Batch.from_queries(queries)
        if self.transform:
            label_tensors = self.transform.encode_labels(batch.labels)
            batch.image_inputs = self.transform.build_image_inputs(batch, label_tensors)
        if self.image_requester:
            batch.image_request = self.image_requester(batch)
        return batch

    def add_pair_inputs(self, batch: Batch) -> None:
        if self.transform:
            batch.pair_inputs = self.transform.build_pair_inputs(batch)
        if self.pair_requester:
            batch.pair_request = self.pair_requester(batch)

    def split_pairs(self, batch: Batch, chunk_size: int) -> Iterator[Batch]:
        """Yield the batch with `chunk_size` pairs at a time, each chunk with its inputs on its device."""
        move = partial(move_to_device, device=batch.pairs.device)
        for start in range(0, len(batch.pairs), chunk_size):
            pair_slice = slice(start, start + chunk_size)
            host_chunk = (batch.host_batch or batch).select_pairs(pair_slice)
            self.add_pair_inputs(host_chunk)
            chunk = batch.select_pairs(pair_slice)
            chunk.pair_inputs = map_tensors(host_chunk.pair_inputs, move)
            chunk.pair_request = map_tensors(host_chunk.pair_request, move)
            chunk.host_batch = host_chunk
            yield chunk


def is_held_out(scene: Scene) -> bool:
    """The same images are held out from the visual layers in every epoch, on every rank and for any seed."""
    return hash_image_id(scene.name) % HELD_OUT_PERIOD == 0


def create_example_rng(example: Example) -> np.random.Generator:
    return np.random.default_rng(example.seed or int(torch.randint(2**62, ())))


@dataclass
class TrainingCollator:
    task: Task
    builder: BatchBuilder
    flipped_predicates: dict[str, str] | None  # each predicate's name after a flip; None: do not flip
    flips_images: bool = True  # false: flip only the scenes whose image is dropped, which costs nothing
    image_dropout: float = 0  # the probability that a scene gets a placeholder for its image

    def __call__(self, examples: list[Example]) -> TrainingBatch:
        samples = [self._sample_pairs(example) for example in examples if example.scene.relations]
        if not samples:
            return TrainingBatch(None, None)
        queries, targets = zip(*samples, strict=True)
        batch = self.builder.build_image_batch(list(queries))
        batch.image_flags = ImageFlags(
            torch.tensor([not image.is_placeholder for image in batch.photos]),
            torch.tensor([is_held_out(query.example.scene) for query in queries]),
        )
        self.builder.add_pair_inputs(batch)
        return TrainingBatch(batch, torch.from_numpy(np.concatenate(targets)))

    def _sample_pairs(self, example: Example) -> tuple[PairQuery, np.ndarray]:
        self.task.validate_training_predicates(relation.predicate for relation in example.scene.relations)
        rng = create_example_rng(example)
        is_dropped = bool(self.image_dropout) and rng.random() < self.image_dropout
        if self.flipped_predicates and (rng.random() < 0.5 if self.flips_images else is_dropped):
            example = flip_example(example, self.flipped_predicates)
        if is_dropped:
            example = Example(example.scene, LazyImage.create_placeholder())
        return self.task.sample_pairs(example, rng)


@dataclass
class ScoringCollator:
    build_query: Callable[[Example], PairQuery]
    count_max_pairs: Callable[[Scene], int]  # an upper bound on the pairs of `build_query`
    builder: BatchBuilder
    chunk_size: int  # in pairs

    @classmethod
    def from_task(
        cls, task: Task, builder: BatchBuilder, chunk_size: int, *, annotated: bool, all_pairs: bool
    ) -> Self:
        """Return a collator that queries the `annotated` pairs, `all_pairs`, or both."""
        build_query = partial(task.build_query, annotated=annotated, all_pairs=all_pairs)
        count_max_pairs = partial(task.count_max_pairs, annotated=annotated, all_pairs=all_pairs)
        return cls(build_query, count_max_pairs, builder, chunk_size)

    def __call__(self, examples: list[Example]) -> ScoringBatch:
        queries = [self.build_query(example) for example in examples]
        nonempty_queries = [query for query in queries if len(query.pairs)]
        batch = self.builder.build_batch(nonempty_queries, self.chunk_size) if nonempty_queries else None
        return ScoringBatch(batch, queries)

    def iterate_batches(self, examples: Iterable[Example]) -> Iterator[ScoringBatch]:
        """Group and collate examples in this process, for callers without a DataLoader."""
        return map(self, self.group_items(examples, lambda example: example.scene))

    def group_items[T](self, items: Iterable[T], get_scene: Callable[[T], Scene]) -> Iterator[list[T]]:
        """Yield runs of consecutive items within the limits. An image above them forms its own group."""
        limits = np.array([MAX_GROUP_IMAGES, MAX_GROUP_OBJECTS, MAX_GROUP_PIXELS, self.chunk_size])
        group: list[T] = []
        group_cost = np.zeros_like(limits)
        for item in items:
            scene = get_scene(item)
            cost = (1, len(scene.objects), self.builder.max_image_pixels, self.count_max_pairs(scene))
            if group and (group_cost + cost > limits).any():
                yield group
                group = []
                group_cost = np.zeros_like(limits)
            group.append(item)
            group_cost += cost
        if group:
            yield group
