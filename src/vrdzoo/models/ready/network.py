"""An open-vocabulary network around onepass. M members, P pairs, K known and Q requested predicates."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vrdzoo.backbones.siglip import PairPooling, Patches
from vrdzoo.models.onepass import network as onepass
from vrdzoo.models.ready.transform import PredicateWeights, ReadyInputs
from vrdzoo.nn.features import ImageFeatures
from vrdzoo.nn.network import RelationNetwork
from vrdzoo.nn.prompt_similarity import SIMILARITY_STD
from vrdzoo.nn.static_shapes import (
    NetworkInputs,
)
from vrdzoo.structures.precision import disable_autocast


class Encoded(NamedTuple):
    objects: onepass.Encoded
    inputs: ReadyInputs
    patches: Patches | None


class OpenVocabularyNetwork(RelationNetwork[ReadyInputs, Tensor, Encoded, Tensor]):
    """Mixes onepass's logits into those of the requested predicates, and adds SigLIP's similarities."""

    def __init__(self, closed_set_network: onepass.OnePass, pooling: PairPooling | None) -> None:
        super().__init__()
        self.onepass = closed_set_network
        self.pooling = pooling

    def encode(self, inputs: ReadyInputs, features: ImageFeatures | None) -> Encoded:
        patches = self.pooling.encode_patches(features.maps) if self.pooling and features else None
        return Encoded(self.onepass.encode(inputs.objects, features), inputs, patches)

    def score(self, encoded: Encoded, pairs: Tensor, features: None) -> Tensor:
        """Return [M, P, Q] logits, after a column for the background class if there is one."""
        logits = self.onepass.score(encoded.objects, pairs, None).float()
        weights = encoded.inputs.predicate_weights
        if self.training or weights is None:  # only the known predicates' logits are trained
            return logits
        known_count = weights.mixture.shape[1]
        object_vectors = encoded.inputs.objects.word_vectors[pairs[:, 1]].type_as(weights.label_weights)
        with disable_autocast(pairs.device):
            label_logits = F.linear(object_vectors, weights.label_weights, weights.bias)
            requested_logits = logits[..., -known_count:] @ weights.mixture.T + label_logits
        if self.pooling:
            requested_logits = requested_logits + self._score_prompts(encoded, pairs, weights)
        return torch.cat([logits[..., :-known_count], requested_logits], -1)

    def pad_inputs(
        self, inputs: NetworkInputs[ReadyInputs, Tensor], pair_count: int
    ) -> NetworkInputs[ReadyInputs, Tensor] | None:
        objects, weights = inputs.image_inputs
        padded = self.onepass.pad_inputs(NetworkInputs(objects, *inputs[1:]), pair_count)
        return NetworkInputs(ReadyInputs(padded.image_inputs, weights), *padded[1:]) if padded else None

    def get_logits(self, outputs: Tensor) -> Tensor:
        return self.onepass.get_logits(outputs)

    def _score_prompts(self, encoded: Encoded, pairs: Tensor, weights: PredicateWeights) -> Tensor:
        """Return [P, Q] image-text similarities, relative to the log-mean-exp of the known predicates'."""
        assert self.pooling and weights.prompts is not None
        known_count = weights.mixture.shape[1]
        objects = encoded.objects
        pooled = self.pooling(encoded.patches, objects.image_of[pairs[:, 0]], objects.unit_boxes[pairs])
        with disable_autocast(pairs.device):
            similarities = pooled @ weights.prompts.T / SIMILARITY_STD  # [P, K + Q]
        baseline = similarities[:, :known_count].logsumexp(1, keepdim=True) - math.log(known_count)
        return weights.similarity_weights * (similarities[:, known_count:] - baseline)
