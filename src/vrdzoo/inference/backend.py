"""What a `Predictor` needs from a model."""

from collections.abc import Callable, Iterator
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from vrdzoo.backbones.cache import FeatureCache
from vrdzoo.backbones.preprocessing import Preprocessing
from vrdzoo.data.collation import BatchBuilder
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.scene import TrainingRecord, Vocabulary
from vrdzoo.tasks.base import Task

type ObjectScorer = Callable[[Batch], Tensor]  # logits [N, labels]


class Backend(Protocol):
    """A head in torch, or an ONNX file."""

    name: str
    vocabulary: Vocabulary
    task: Task
    pixels: bool
    cache: FeatureCache
    training_record: TrainingRecord | None
    predicate_counts: Tensor  # [predicates] in the training split
    is_open_vocabulary: ClassVar[bool]

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype | str: ...

    @property
    def pair_chunk_size(self) -> int: ...

    @property
    def benefits_from_cpu_bf16(self) -> bool: ...

    def to(self, device: torch.device, /) -> object: ...

    def select_predicates(self, names: list[str]) -> Task:
        """Return the task of predicting only `names`."""

    def build_batch_builder(self, autocast: torch.dtype | None, task: Task | None = None) -> BatchBuilder:
        """Return the host side of the model, for the predicates of `task`."""

    def list_preprocessings(self) -> list[Preprocessing]:
        """Return how each of the model's backbones resizes an image."""

    def iterate_logits(self, batch: Batch) -> Iterator[tuple[Batch, Tensor]]:
        """Yield each chunk of the batch's pairs, with its logits in fp32."""

    def compute_balance_penalty(self, task: Task) -> Tensor:
        """Return what balance=1 subtracts from the logit of each predicate of `task`."""

    def get_object_scorer(self) -> ObjectScorer | None:
        """Return None if the model cannot classify objects."""
