"""The ready model as a head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vrdzoo.backbones.vision import VisionBackbone
from vrdzoo.data.collation import BatchBuilder
from vrdzoo.models.onepass.module import OnePassModule
from vrdzoo.models.onepass.network import OnePass
from vrdzoo.models.ready.network import OpenVocabularyNetwork
from vrdzoo.models.ready.settings import Settings
from vrdzoo.models.ready.transform import PredicateWeights, ReadyTransform, compute_predicate_weights
from vrdzoo.structures.precision import disable_autocast
from vrdzoo.structures.scene import Vocabulary
from vrdzoo.tasks.base import Task


class ReadyModule(OnePassModule):
    """The architecture of the ready model: it trains as onepass does, and can then score any predicate."""

    name = "ready"
    Settings = Settings  # type: ignore[assignment]
    supports_onnx = True
    supports_graphs = True
    is_open_vocabulary = True
    requires_trained_pixels = False

    def __init__(self, vocabulary: Vocabulary, **options: Any) -> None:
        super().__init__(vocabulary, **options)
        self.transform = self.model.transform = ReadyTransform(self.model.transform)
        self._last_weights: tuple[object, PredicateWeights] | None = None  # with the key that they are for

    def build_network(self, word_size: int, backbone: VisionBackbone | None) -> OpenVocabularyNetwork:
        prompt_similarity = self.build_prompt_similarity(backbone)
        # With visual_scale=0, no trained weight depends on the pixels.
        visual_channels = backbone.channels if backbone and self.settings.visual_scale else 0
        network = OnePass(
            self.settings, word_size, visual_channels, self.classes, normalizes_predicates=False
        )
        return OpenVocabularyNetwork(network, prompt_similarity.pooling if prompt_similarity else None)

    def select_predicates(self, names: list[str]) -> Task:
        return self.task.replace_predicates(names)

    def build_batch_builder(self, autocast: torch.dtype | None, task: Task | None = None) -> BatchBuilder:
        builder = super().build_batch_builder(autocast, task)
        if task is not None:
            builder.transform = replace(self.transform, predicate_weights=self._get_weights(task.predicates))
        return builder

    def compute_balance_penalty(self, task: Task) -> Tensor:
        mixture = self._get_weights(task.predicates).mixture.to(self.device)
        return mixture @ super().compute_balance_penalty(task)

    def _get_weights(self, predicates: Sequence[str]) -> PredicateWeights:
        counts = self.predicate_counts.cpu()
        key = tuple(predicates), counts.tolist()
        if self._last_weights is None or self._last_weights[0] != key:
            word_table = self.get_word_table()
            with disable_autocast(counts.device):
                weights = compute_predicate_weights(
                    word_table(predicates),
                    word_table(self.vocabulary.predicates),
                    counts,
                    word_table.vectors,
                    self._stack_prompts(predicates),
                    self.settings,
                    self.task.logit_offset,
                )
            self._last_weights = key, weights
        return self._last_weights[1]

    def _stack_prompts(self, predicates: Sequence[str]) -> Tensor | None:
        """The known predicates' vectors come with the checkpoint, so they need no text encoder."""
        if not self.network.pooling or self.prompt_vectors is None:
            return None
        vectors = dict(zip(self.vocabulary.predicates, self.prompt_vectors, strict=True))
        if new_names := [name for name in predicates if name not in vectors]:
            vectors |= zip(new_names, self.encode_predicate_prompts(new_names), strict=True)
        return torch.stack([vectors[name] for name in (*self.vocabulary.predicates, *predicates)])
