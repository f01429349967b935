"""The layers of BERT that read no image. They run once for each distinct phrase, and are cached.

P pairs, Q distinct phrases, and d is BERT's width.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vrdzoo.backbones.batching import run_grouped_by_shape
from vrdzoo.backbones.bert import PADDING_ID, Bert, PackedLayout, mask_phrase_tokens
from vrdzoo.backbones.cache import CacheNamespace, FeatureCache, FeatureRequest, round_like_cache
from vrdzoo.models.rvl_bert.transform import Phrases
from vrdzoo.nn.features import FeatureExtractor
from vrdzoo.structures.batch import Batch, move_to_device

CPU_BATCH_SIZE = 8


class PhraseRequest(NamedTuple):
    states: FeatureRequest
    rows: Tensor  # each pair's rows of the concatenated states: [P], or [P, sequence length] for a context


@dataclass
class PhraseExtractor(FeatureExtractor[PhraseRequest, Tensor]):
    """Gives the residual of the first `context_layers` at each text position, [P, sequence length, d].

    If that is None, the model has no pixels, and it gives the final state of [MASK], [P, d].
    """

    bert: Bert
    cache: FeatureCache
    context_layers: int | None

    def build_requester(self, autocast: torch.dtype | None) -> Callable[[Batch], PhraseRequest]:
        namespace = CacheNamespace.from_encoder(self.bert, self.cache, autocast, uses_memory=True)
        if self.bert.keeps_dropout:  # the states are random, so they must not be cached
            namespace = replace(namespace, source=None)
        return partial(_request_phrases, namespace, self.context_layers)

    def extract_features(self, request: PhraseRequest) -> Tensor:
        namespace = request.states.namespace
        self.bert.validate_cache_source(namespace.source)

        def encode_phrases(phrases: list[list[int]]) -> list[Tensor]:
            all_ids = torch.tensor([token_id for phrase in phrases for token_id in phrase])
            token_ids = move_to_device(all_ids, request.rows.device).split([len(x) for x in phrases])
            cpu_batch_size = CPU_BATCH_SIZE if namespace.source else None
            return run_grouped_by_shape(self._encode_unpadded_phrases, list(token_ids), cpu_batch_size)

        states = namespace.resolve_request(request.states, encode_phrases)
        return (torch.cat(states) if self.context_layers else torch.stack(states))[request.rows]

    def trace_features(self, batch: Batch, pixels: Tensor | None) -> Tensor:
        phrases: Phrases = batch.pair_inputs.phrases
        layout = PackedLayout.from_mask(mask_phrase_tokens(phrases.token_ids))
        if self.context_layers:
            context = self.bert.compute_text_context(phrases.token_ids, layout, self.context_layers)
            states = context[layout.packed_rows]
        else:
            states = self.bert.compute_mask_states(phrases.token_ids, layout)
        if not self.bert.keeps_dropout:
            states = round_like_cache(states, self.bert)
        return states[phrases.phrase_indices]

    def _encode_unpadded_phrases(self, token_ids: Tensor) -> Tensor:
        # `PackedLayout.from_mask` would wait for the device.
        attention_mask = torch.ones_like(F.pad(token_ids, (0, 4)), dtype=torch.bool)
        layout = PackedLayout(attention_mask, torch.arange(attention_mask.numel(), device=token_ids.device))
        if not self.context_layers:
            return self.bert.compute_mask_states(token_ids, layout)
        context = self.bert.compute_text_context(token_ids, layout, self.context_layers)
        return context.unflatten(0, attention_mask.shape)


def _request_phrases(namespace: CacheNamespace, context_layers: int | None, batch: Batch) -> PhraseRequest:
    phrases: Phrases = batch.pair_inputs.phrases
    token_ids = [[x for x in padded_ids if x != PADDING_ID] for padded_ids in phrases.token_ids.tolist()]
    keys = [f"{ids} after {context_layers}" if context_layers else str(ids) for ids in token_ids]
    rows = phrases.phrase_indices
    if context_layers:
        rows = PackedLayout.from_mask(mask_phrase_tokens(phrases.token_ids)).packed_rows[rows]
    return PhraseRequest(namespace.request_features(keys, token_ids.__getitem__), rows)
