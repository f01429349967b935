"""The batch of tensors that a head receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vrdzoo.structures.example import PairQuery
from vrdzoo.structures.image import LazyImage


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to the tensors in nested dictionaries and named tuples. Lists stay on the host."""
    if isinstance(value, dict):
        return {key: map_tensors(item, function) for key, item in value.items()}
    if hasattr(value, "_fields"):
        return type(value)(*(map_tensors(item, function) for item in value))
    return function(value) if isinstance(value, Tensor) else value


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy asynchronously to a GPU: a blocking copy would wait for all queued kernels."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def start_host_copy(tensor: Tensor) -> Callable[[], Tensor]:
    """Return a function that waits for the copy, but not for the kernels that are queued after it."""
    if not tensor.is_cuda:
        return tensor.cpu
    host_tensor = tensor.to("cpu", non_blocking=True)
    is_copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait_for_copy() -> Tensor:
        is_copied.synchronize()
        return host_tensor

    return wait_for_copy


class ImageFlags(NamedTuple):
    has_pixels: Tensor  # [B] false for the placeholder of a missing image
    is_held_out: Tensor  # [B] the image trains a `VisualGate`, and not the layers before it


@dataclass
class Batch:
    """B images with N objects in total, and P ordered pairs of objects to score. It holds no targets.

    Attributes:
        photos: The B images. `photos[i].open()` decodes one as a PIL image.
        object_counts: The number of objects in each image.
        image_sizes: [B, 2] width and height.
        labels: The N object labels.
        boxes: [N, 4] x0, y0, x1, y1 in pixels.
        image_of: [N] the index of each object's image.
        pairs: [P, 2] subject and object, as indices into the N objects.
        queries: [P] the predicate to classify for each pair; None unless the data is true/false.
        image_flags: How each image may be learned from; None unless this is a training batch.

    Example:
        >>> subject_boxes, object_boxes = batch.unit_boxes[batch.pairs].unbind(1)  # [P, 4] each
    """

    photos: list[LazyImage]
    object_counts: list[int]
    image_sizes: Tensor
    labels: list[str]
    boxes: Tensor
    image_of: Tensor
    pairs: Tensor
    queries: Tensor | None = None
    image_flags: ImageFlags | None = None
    # A `BatchBuilder` fills these. Their types are those of the head's transform and feature extractors.
    image_inputs: Any = None
    image_request: Any = None
    pair_inputs: Any = None  # None if the pairs exceed one chunk; each chunk then gets its own
    pair_request: Any = None
    pair_slice: slice = field(default_factory=lambda: slice(None))  # of a chunk, within the full batch
    host_batch: "Batch | None" = None  # the batch before it moved to a device

    @classmethod
    def from_queries(cls, queries: Sequence[PairQuery]) -> Self:
        """Concatenate the objects and the pairs of one query per image."""
        scenes = [query.example.scene for query in queries]
        object_counts = [len(scene.objects) for scene in scenes]
        objects = [item for scene in scenes for item in scene.objects]
        offsets = accumulate(object_counts, initial=0)
        pairs = [query.pairs + offset for query, offset in zip(queries, offsets, strict=False)]
        predicate_ids = [query.predicate_ids for query in queries if query.predicate_ids is not None]
        return cls(
            photos=[query.example.photo for query in queries],
            object_counts=object_counts,
            image_sizes=torch.tensor([scene.size for scene in scenes], dtype=torch.float32),
            labels=[item.label for item in objects],
            boxes=torch.tensor([item.box for item in objects], dtype=torch.float32).view(-1, 4),
            image_of=torch.from_numpy(np.repeat(np.arange(len(scenes)), object_counts)),
            pairs=torch.from_numpy(np.concatenate(pairs)).contiguous(),
            queries=torch.from_numpy(np.concatenate(predicate_ids)) if predicate_ids else None,
        )

    @property
    def unit_boxes(self) -> Tensor:
        """[N, 4] boxes as fractions of their image's size, clipped to the image."""
        return (self.boxes / self.image_sizes[self.image_of].tile(2)).clamp(0, 1)

    @property
    def visible_labels(self) -> list[str]:
        """The targets of object classification: `labels`, with "" for the objects of a placeholder."""
        photos = (
            photo for photo, count in zip(self.photos, self.object_counts, strict=True) for _ in range(count)
        )
        return [
            "" if photo.is_placeholder else label for photo, label in zip(photos, self.labels, strict=True)
        ]

    def select_pairs(self, pair_slice: slice) -> Self:
        """Return a batch with the same images and objects, and a slice of the pairs."""
        queries = None if self.queries is None else self.queries[pair_slice]
        return replace(self, pairs=self.pairs[pair_slice], queries=queries, pair_slice=pair_slice)

    def pin_memory(self) -> "Batch":
        return Batch(**map_tensors(vars(self), Tensor.pin_memory))

    def to(self, device: torch.device) -> "Batch":
        fields = map_tensors(vars(self), lambda tensor: move_to_device(tensor, device))
        return Batch(**fields | {"host_batch": self.host_batch or self})
