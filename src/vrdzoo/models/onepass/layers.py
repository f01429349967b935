"""Layers of an ensemble whose M members run as one batched network. N objects, E edges, P pairs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.models.onepass.settings import ATTENTION_HEADS
from vrdzoo.nn.chunking import sum_chunks
from vrdzoo.structures.boxes import PAIR_FEATURE_COUNT, encode_box_pairs

EDGE_CHUNK_SIZE = 8192
GPU_EDGE_CHUNK_SIZE = 32_768
MAX_ATTENTION_LOGIT = 20  # chunks are summed, so the softmax cannot subtract its maximum


def get_edge_chunk_size(boxes: Tensor) -> int:
    return GPU_EDGE_CHUNK_SIZE if boxes.is_cuda else EDGE_CHUNK_SIZE


class EnsembleLinear(nn.Module):
    """A linear layer for each member: [rows, inputs] or [M, rows, inputs] to [M, rows, outputs]."""

    def __init__(self, member_count: int, in_features: int, out_features: int) -> None:
        super().__init__()
        weight = torch.empty(member_count, in_features, out_features).uniform_(-1, 1) / in_features**0.5
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(member_count, 1, out_features))

    def forward(self, inputs: Tensor) -> Tensor:
        member_inputs = inputs.type_as(self.weight).expand(len(self.weight), -1, -1)
        return torch.baddbmm(self.bias, member_inputs, self.weight)


class SharedDropout(nn.Dropout):
    """The members share one mask: on a CPU, generating one each costs more than their layers do."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * super().forward(inputs.new_ones(inputs.shape[-2:])) if self.training else inputs


def build_mlp(
    member_count: int, in_features: int, hidden: int, out_features: int, dropout: float
) -> nn.Module:
    return nn.Sequential(
        EnsembleLinear(member_count, in_features, hidden),
        nn.GELU(),
        SharedDropout(dropout),
        EnsembleLinear(member_count, hidden, out_features),
    )


class RoleProjections(nn.ModuleList):
    """Projects each object once as a subject and once as an object, instead of once per pair."""

    def __init__(self, member_count: int, in_features: int, out_features: int) -> None:
        super().__init__(EnsembleLinear(member_count, in_features, out_features) for _ in range(2))

    def forward(self, objects: Tensor) -> list[Tensor]:
        """[M, N, inputs] to two tensors [M, N, outputs]."""
        return [projection(objects) for projection in self]


def sum_role_features(role_features: list[Tensor], pairs: Tensor) -> Tensor:
    """Return the sum of each pair's subject and object features, [M, P, outputs]."""
    as_subjects, as_objects = role_features
    return as_subjects.index_select(1, pairs[:, 0]) + as_objects.index_select(1, pairs[:, 1])


class ContextLayer(nn.Module):
    """Each edge reads its two objects. Each object attends to its edges as a subject, and as an object."""

    def __init__(self, member_count: int, width: int, pair_width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.role_projections = RoleProjections(member_count, width, pair_width)
        self.geometry = EnsembleLinear(member_count, PAIR_FEATURE_COUNT, pair_width)
        self.edge_mlp = nn.Sequential(
            nn.ReLU(), EnsembleLinear(member_count, pair_width, pair_width), nn.ReLU()
        )
        self.attention = EnsembleLinear(member_count, pair_width, 2 * ATTENTION_HEADS)
        self.update = build_mlp(member_count, width + 2 * pair_width, width, width, dropout)

    def forward(self, objects: Tensor, boxes: Tensor, edges: Tensor, edge_geometry: Tensor | None) -> Tensor:
        """Update `objects` [M, N, width]. Without `edge_geometry` [E, features], it is computed per chunk."""
        normalized = self.norm(objects)
        role_features = self.role_projections(normalized)

        def aggregate_edges(chunk: Tensor) -> Tensor:
            """Return [M, N, 2 * heads, pair_width / heads + 1]: weighted sums and total weights."""
            geometry = encode_box_pairs(*boxes[chunk].unbind(1)) if edge_geometry is None else edge_geometry
            states = self.edge_mlp(sum_role_features(role_features, chunk) + self.geometry(geometry))
            logits = self.attention(states).float().clamp(max=MAX_ATTENTION_LOGIT)  # [M, E, 2 * heads]
            role_weights = logits.exp()[..., None].chunk(2, 2)
            values = F.pad(states.float().unflatten(2, (ATTENTION_HEADS, -1)), (0, 1), value=1)
            zeros = values.new_zeros(*objects.shape[:2], *values.shape[2:])
            sums = [zeros.index_add(1, chunk[:, role], values * role_weights[role]) for role in range(2)]
            return torch.cat(sums, 2)

        layers = (self.geometry, self.edge_mlp, self.attention)
        parameters = [parameter for layer in layers for parameter in layer.parameters()]
        sums = sum_chunks(aggregate_edges, get_edge_chunk_size(boxes), edges, [*role_features, *parameters])
        context = sums[..., :-1] / (sums[..., -1:] + 1)  # the 1 is the weight of attending to no edge
        return objects + self.update(torch.cat([normalized, context.flatten(2).type_as(normalized)], 2))
