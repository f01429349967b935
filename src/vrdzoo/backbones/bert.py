"""BERT from `transformers`, run on many short sequences without computing their padding.

P sequences have S positions each, of which T in total hold a token. d is BERT's width, and H its heads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from vrdzoo.backbones.pretrained import PretrainedEncoder
from vrdzoo.errors import InputError
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.precision import disable_autocast, get_autocast_dtype

PADDING_ID = -1
MAX_TOKEN_COUNT = 64  # of a label or a caption
MAX_STORED_ACTIVATIONS = 12 * 2048  # tokens times layers. Above it, training uses activation checkpointing
SPECIAL_TOKENS = ("[CLS]", "[SEP]", "[MASK]", "[SEP]")  # the first precedes a phrase, and the others follow


class TokenEncoder:
    """Converts texts to WordPiece ids. "[MASK]" in a label is ordinary text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._ids_by_text: dict[str, list[int]] = {}

    def encode_text(self, text: str) -> list[int]:
        if text not in self._ids_by_text:
            ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
            self._ids_by_text[text] = ids[:MAX_TOKEN_COUNT] or [self.tokenizer.unk_token_id]
        return self._ids_by_text[text]

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Return [len(texts), max length] ids, padded with PADDING_ID."""
        rows = [self.encode_text(text) for text in texts]
        max_length = max(map(len, rows))
        return torch.tensor([row + [PADDING_ID] * (max_length - len(row)) for row in rows])


class PackedLayout(NamedTuple):
    """Which positions of a padded batch hold tokens."""

    attention_mask: Tensor  # [P, S]
    token_indices: Tensor  # [T] into the flattened [P * S] positions

    @classmethod
    def from_mask(cls, attention_mask: Tensor) -> Self:
        return cls(attention_mask, attention_mask.flatten().nonzero()[:, 0])

    @property
    def packed_rows(self) -> Tensor:
        """[P, S] each position's row among the T tokens. Padding repeats the previous token's row."""
        return (self.attention_mask.flatten().cumsum(0) - 1).view(self.attention_mask.shape)


def mask_phrase_tokens(token_ids: Tensor) -> Tensor:
    """Return the attention mask [P, L + 4] of [CLS] phrase [SEP] [MASK] [SEP], for `token_ids` [P, L]."""
    return F.pad(token_ids != PADDING_ID, (1, 3), value=True)


def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, dropout: float) -> Tensor:
    """Scaled dot-product attention on [P, H, S, d / H]."""
    if not queries.is_cpu:
        # Nearly every batch has a new shape, for which cuDNN's kernel would first build an execution plan.
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(queries, keys, values, mask, dropout)
    # On a dozen tokens, the backward pass of the CPU's fused kernel takes ten times as long as this one.
    with disable_autocast(queries.device):
        logits = queries.float() @ keys.float().mT * queries.shape[-1] ** -0.5
        weights = logits.masked_fill(~mask, -torch.inf).softmax(-1)
        return (F.dropout(weights, dropout) @ values.float()).type_as(values)


def _compute_single_query_attention(
    attention: Any, query_states: Tensor, states: Tensor, mask: Tensor, dropout: float
) -> Tensor:
    """Attend from one position per sequence, `query_states` [P, d], to all `states` [P, S, d].

    The key projection is applied to the query, and the value projection to the weighted sum of the states.
    That is two projections per sequence instead of two per position.
    """
    head_shape = attention.num_attention_heads, attention.attention_head_size
    queries = attention.query(query_states).unflatten(1, head_shape).transpose(0, 1)  # [H, P, d / H]
    queries = queries * attention.attention_head_size**-0.5
    projected_queries = (queries @ attention.key.weight.unflatten(0, head_shape)).transpose(0, 1)  # [P, H, d]
    # The keys' bias cancels in the softmax, but DDP rejects a parameter that gets no gradient.
    bias_logits = (queries @ attention.key.bias.view(*head_shape, 1)).transpose(0, 1)
    logits = projected_queries @ states.mT + bias_logits  # [P, H, S]
    weights = logits.float().masked_fill(~mask[:, None], -torch.inf).softmax(2)
    weights = F.dropout(weights, dropout).type_as(states)
    values = (weights @ states).transpose(0, 1) @ attention.value.weight.unflatten(0, head_shape).mT
    return (values.transpose(0, 1) + weights.sum(2, True) * attention.value.bias.view(head_shape)).flatten(1)


class FastDropout(nn.Dropout):
    """On a CPU, torch generates one random number per element. Here each int64 serves four elements."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and inputs.is_cpu and 0 < self.p < 1) or torch.compiler.is_compiling():
            return super().forward(inputs)
        random_bits = torch.empty(inputs.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        random_values = random_bits.view(torch.int16)[: inputs.numel()].view(inputs.shape)
        keep_mask = random_values >= int(self.p * 2**16) - 2**15
        return inputs * keep_mask.type_as(inputs).div_(1 - self.p)


class Bert(PretrainedEncoder):
    """`layer_count` keeps only the first layers. With `keeps_dropout`, a frozen BERT applies dropout too."""

    special_ids: Tensor

    def __init__(
        self,
        name: str,
        hub: Hub,
        token_encoder: TokenEncoder,
        layer_count: int | None,
        finetune: bool,
        keeps_dropout: bool,
    ) -> None:
        net = hub.load_transformer(name, "BertModel", add_pooling_layer=False)
        if layer_count and layer_count > len(net.encoder.layer):
            raise InputError(
                f"model.layers={layer_count}, but {name} has {len(net.encoder.layer)}. Lower it."
            )
        net.encoder.layer = net.encoder.layer[:layer_count]
        output_blocks = [x for layer in net.encoder.layer for x in (layer.attention.output, layer.output)]
        for block in (net.embeddings, *output_blocks):
            block.dropout = FastDropout(block.dropout.p)
        special_ids = token_encoder.tokenizer.convert_tokens_to_ids(list(SPECIAL_TOKENS))
        super().__init__(net, f"{name} [MASK] {special_ids}", finetune)
        self.register_buffer("special_ids", torch.tensor(special_ids), persistent=False)
        self.width: int = net.config.hidden_size
        self.head_count: int = net.config.num_attention_heads
        self.layer_count = len(net.encoder.layer)
        self.keeps_dropout = keeps_dropout

    def sum_word_embeddings(self, token_ids: Tensor) -> Tensor:
        """[..., L] ids to the sum of their embeddings [..., d]."""
        embeddings = self.net.embeddings.word_embeddings(token_ids.clamp(min=0))
        return (embeddings * (token_ids != PADDING_ID)[..., None]).sum(-2)

    def embed_phrases(self, token_ids: Tensor) -> Tensor:
        """[P, L] to the summed embeddings [P, L + 4, d] of [CLS] phrase [SEP] [MASK] [SEP]."""
        special_ids = self.special_ids.expand(token_ids.shape[0], -1)
        ids = torch.cat([special_ids[:, :1], token_ids, special_ids[:, 1:]], 1)
        segment_ids = (torch.arange(ids.shape[1], device=ids.device) >= ids.shape[1] - 2).long()
        position_ids = (ids != PADDING_ID).cumsum(1) - 1
        embeddings = self.net.embeddings
        return (
            embeddings.word_embeddings(ids.clamp(min=0))
            + embeddings.token_type_embeddings(segment_ids)
            + embeddings.position_embeddings(position_ids)
        )

    def forward(
        self,
        embedded: Tensor,
        layout: PackedLayout,
        output_position: int | None = None,
        layers: slice = slice(None),
        context: Tensor | None = None,
    ) -> Tensor:
        """Run `layers` on summed embeddings [P, S, d].

        Returns every token's state [T, d], or only that at `output_position`, [P, d].
        `context` [P, S, d] is the residual that the layers before `layers` add.
        """
        embeddings = self.net.embeddings
        states = embeddings.dropout(embeddings.LayerNorm(embedded.flatten(0, 1)[layout.token_indices]))
        if context is not None:
            states = states + context.flatten(0, 1)[layout.token_indices].type_as(states)
        selected_layers = list(self.get_runtime_net().encoder.layer)[layers]
        uses_checkpointing = (
            states.requires_grad
            and not torch.compiler.is_compiling()
            and len(selected_layers) * len(states) > MAX_STORED_ACTIVATIONS
        )
        packed_rows = layout.packed_rows
        for layer in selected_layers:
            # Of the last layer, only the state at `output_position` is needed.
            position = output_position if layer is selected_layers[-1] else None
            arguments = layer, states, layout, packed_rows, position
            if uses_checkpointing:
                states = checkpoint(self._run_layer, *arguments, use_reentrant=False)
            else:
                states = self._run_layer(*arguments)
        return states

    def compute_mask_states(self, token_ids: Tensor, layout: PackedLayout) -> Tensor:
        """Return the final state [P, d] of [MASK] after each phrase [P, L], without an image."""
        return self(self.embed_phrases(token_ids), layout, token_ids.shape[1] + 2)

    def compute_text_context(self, token_ids: Tensor, layout: PackedLayout, layer_count: int) -> Tensor:
        """Return the residual [T, d] that the first `layer_count` layers add to phrases without an image."""
        embedded = self.embed_phrases(token_ids)
        input_states = self.net.embeddings.LayerNorm(embedded.flatten(0, 1)[layout.token_indices])
        return self(embedded, layout, layers=slice(layer_count)) - input_states

    def _run_layer(
        self, layer: Any, states: Tensor, layout: PackedLayout, packed_rows: Tensor, position: int | None
    ) -> Tensor:
        """Run one BertLayer on packed `states` [T, d]. Only attention uses the padded layout."""
        attention = layer.attention.self
        dropout = attention.dropout.p if attention.training else 0.0
        mask = layout.attention_mask
        if position is None:
            # Cast once, instead of once in each projection.
            cast_states = states.to(get_autocast_dtype(states.device) or states.dtype)
            queries, keys, values = (  # [P, H, S, d / H]
                F.embedding(packed_rows, project(cast_states))
                .unflatten(2, (self.head_count, -1))
                .transpose(1, 2)
                for project in (attention.query, attention.key, attention.value)
            )
            attended = _compute_attention(queries, keys, values, mask[:, None, None], dropout)
            attended = attended.transpose(1, 2).reshape(-1, self.width).index_select(0, layout.token_indices)
        else:
            padded_states = F.embedding(packed_rows, states)
            states = states[packed_rows[:, position]]
            attended = _compute_single_query_attention(attention, states, padded_states, mask, dropout)
        states = layer.attention.output(attended, states)
        return layer.output(layer.intermediate(states), states)
