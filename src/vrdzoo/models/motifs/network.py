"""The Stacked Motif Network (Zellers et al., 2018, section 4). N objects, P pairs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.backbones.siglip import Patches
from vrdzoo.models.motifs.settings import Settings
from vrdzoo.models.motifs.transform import MotifsInputs, SequenceOrder
from vrdzoo.nn.features import ImageFeatures
from vrdzoo.nn.frequency_table import FrequencyTable
from vrdzoo.nn.network import RelationNetwork
from vrdzoo.nn.pooling import pool_box_features
from vrdzoo.nn.prompt_similarity import PromptSimilarity, encode_patches
from vrdzoo.structures.boxes import (
    BOX_FEATURE_COUNT,
    PAIR_FEATURE_COUNT,
    compute_union,
    encode_box_pairs,
    encode_boxes,
)

VISUAL_DROPOUT = 0.5


def build_projection(in_features: int, out_features: int, dropout: float) -> nn.Module:
    return nn.Sequential(nn.Dropout(dropout), nn.Linear(in_features, out_features))


class BiLSTM(nn.Module):
    """Two LSTMs on padded sequences, which unlike packed ones need no lengths on the host."""

    def __init__(self, in_features: int, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.directions = nn.ModuleList(nn.LSTM(in_features, width, batch_first=True) for _ in range(2))

    def forward(self, objects: Tensor, order: SequenceOrder) -> Tensor:
        """[N, inputs] to [N, 2 * width]."""
        objects = self.dropout(objects)
        outputs = []
        for direction, lstm in enumerate(self.directions):
            states, _ = lstm(F.embedding(order.object_indices[direction], objects))
            outputs.append(F.embedding(order.positions[direction], states.flatten(0, 1)))
        return torch.cat(outputs, 1)


class LabelDecoder(nn.Module):
    """Eqs. 3 and 4: decodes labels from left to right, each given its context and the previous label."""

    label_vectors: Tensor

    def __init__(self, width: int, label_vectors: Tensor) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(3 * width, width)
        self.embedding = nn.Embedding(len(label_vectors), width)
        self.classifier = nn.Linear(width, len(label_vectors))
        nn.init.zeros_(self.classifier.weight)  # so that it starts from the proposals
        self.register_buffer("label_vectors", label_vectors, persistent=False)

    def forward(self, context: Tensor, proposal_logits: Tensor, order: SequenceOrder) -> Tensor:
        """c [N, 2 * width] and the proposals' logits [N, labels] to refined logits [N, labels]."""
        sequences = order.object_indices[0]  # [B, T]
        # Zeros, but computed from the embedding: DDP needs its gradient even if no image has two objects.
        previous_label = 0 * self.embedding(sequences.new_zeros(sequences.shape[0]))
        state = None
        logits = []
        for indices in sequences.T:
            state = self.cell(torch.cat([context[indices], previous_label], 1), state)
            logits.append(proposal_logits[indices] + self.classifier(state[0]))
            previous_label = self.embedding(logits[-1].argmax(1))
        return F.embedding(order.positions[0], torch.stack(logits, 1).flatten(0, 1))


class Encoded(NamedTuple):
    role_features: list[Tensor]  # W_h d and W_t d, [N, pair_width]
    inputs: MotifsInputs
    features: ImageFeatures | None
    patches: Patches | None


class Motifs(RelationNetwork[MotifsInputs, Tensor, Encoded, Tensor]):
    """`visual_channels` is 0 without pixels. Object classification needs a `label_decoder`."""

    uses_autocast = False

    def __init__(
        self,
        settings: Settings,
        word_size: int,
        visual_channels: int,
        class_count: int,
        frequency_table: FrequencyTable,
        prompt_similarity: PromptSimilarity | None = None,
        label_decoder: LabelDecoder | None = None,
    ) -> None:
        super().__init__()
        self.label_decoder = label_decoder
        self.prompt_similarity = prompt_similarity
        self.frequency_table = frequency_table
        self.visual_scale = settings.visual_scale
        self.frequency_scale = settings.frequency_scale
        width, pair_width, dropout = settings.width, settings.pair_width, settings.dropout
        has_pixels = visual_channels > 0
        self.label_projection = build_projection(word_size, 2 * width, dropout)  # W_1
        self.box_projection = nn.Linear(BOX_FEATURE_COUNT, 2 * width)
        self.visual_projection = (
            build_projection(visual_channels, 2 * width, VISUAL_DROPOUT) if has_pixels else None
        )
        self.object_context = BiLSTM(2 * width, width, dropout)
        self.edge_label_projection = build_projection(word_size, 2 * width, dropout)  # W_2
        self.edge_context = BiLSTM(4 * width, width, dropout)
        self.role_projections = nn.ModuleList(nn.Linear(4 * width, pair_width) for _ in range(2))  # W_h, W_t
        self.geometry = nn.Sequential(
            nn.Linear(PAIR_FEATURE_COUNT, pair_width), nn.GELU(), nn.Linear(pair_width, pair_width)
        )
        self.union_projection = (
            build_projection(visual_channels, pair_width, VISUAL_DROPOUT) if has_pixels else None
        )
        self.classifier = build_projection(pair_width, class_count, dropout)  # W_r

    def encode(self, inputs: MotifsInputs, features: ImageFeatures | None) -> Encoded:
        context = self.compute_object_context(inputs, features)
        label_features = self.edge_label_projection(self._scale_word_vectors(inputs.word_vectors))
        edge_context = self.edge_context(torch.cat([context, label_features], 1), inputs.order)
        edge_features = torch.cat([context, edge_context], 1)  # eq. 5's d
        # These start near 1, so that eq. 6's product starts at f_ij.
        role_features = [1 + projection(edge_features) for projection in self.role_projections]
        return Encoded(role_features, inputs, features, encode_patches(self.prompt_similarity, features))

    def score(self, encoded: Encoded, pairs: Tensor, features: None) -> Tensor:
        """Eqs. 6 and 7, [P, classes]."""
        as_subjects, as_objects = encoded.role_features
        pair_boxes = encoded.inputs.unit_boxes[pairs]
        image_indices = encoded.inputs.image_of[pairs[:, 0]]
        pair_features = self.geometry(encode_box_pairs(*pair_boxes.unbind(1)).type_as(as_subjects))  # f_ij
        if self.union_projection is not None and encoded.features is not None:
            unions = pool_box_features(encoded.features, compute_union(*pair_boxes.unbind(1)), image_indices)
            pair_features = pair_features + self.union_projection(
                self.visual_scale * unions.type_as(as_subjects)
            )
        role_product = as_subjects.index_select(0, pairs[:, 0]) * as_objects.index_select(0, pairs[:, 1])
        logits = self.classifier(role_product * pair_features)
        frequency_bias = self.frequency_table.compute_bias(encoded.inputs.class_ids[pairs])
        logits = logits + self.frequency_scale * frequency_bias
        if self.prompt_similarity is None:
            return logits
        return logits + self.prompt_similarity(encoded.patches, image_indices, pair_boxes)

    def compute_object_context(self, inputs: MotifsInputs, features: ImageFeatures | None) -> Tensor:
        """Eq. 2's c, [N, 2 * width]."""
        objects = self.label_projection(self._scale_word_vectors(inputs.word_vectors))
        objects = objects + self.box_projection(encode_boxes(inputs.unit_boxes).type_as(objects))
        if self.visual_projection is not None and features is not None:
            visual = pool_box_features(features, inputs.unit_boxes, inputs.image_of).type_as(objects)
            objects = objects + self.visual_projection(self.visual_scale * visual)
        return objects + self.object_context(objects, inputs.order)

    def decode_labels(
        self, proposal_logits: Tensor, inputs: MotifsInputs, features: ImageFeatures | None
    ) -> Tensor:
        """Refine `proposal_logits` [N, labels]. Their expected word vectors replace those of `inputs`."""
        assert self.label_decoder
        label_vectors = self.label_decoder.label_vectors
        word_vectors = proposal_logits.softmax(1).type_as(label_vectors) @ label_vectors
        context = self.compute_object_context(inputs._replace(word_vectors=word_vectors), features)
        return self.label_decoder(context, proposal_logits, inputs.order)

    def _scale_word_vectors(self, word_vectors: Tensor) -> Tensor:
        """Unit vectors to unit variance."""
        return word_vectors.type_as(self.box_projection.weight) * word_vectors.shape[1] ** 0.5
