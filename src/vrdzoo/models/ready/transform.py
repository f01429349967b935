"""The ready model's inputs: onepass's, and weights from its K known predicates to Q requested ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from vrdzoo.data.transform import Transform
from vrdzoo.models.onepass.transform import OnePassInputs
from vrdzoo.models.ready.settings import Settings
from vrdzoo.structures.batch import Batch


class PredicateWeights(NamedTuple):
    """Each row depends only on its own requested predicate."""

    mixture: Tensor  # [Q, K] of the known predicates' logits
    label_weights: Tensor  # [Q, word size] of the object's word vector
    bias: Tensor  # [Q]
    similarity_weights: Tensor  # [Q] of the image-text similarity
    prompts: Tensor | None  # [K + Q, C] the text vectors of the known and the requested predicates


class ReadyInputs(NamedTuple):
    objects: OnePassInputs
    predicate_weights: PredicateWeights | None  # None: score the known predicates directly, as in training


@dataclass
class ReadyTransform(Transform[Tensor, ReadyInputs, Tensor]):
    object_transform: Transform[Tensor, OnePassInputs, Tensor]
    predicate_weights: PredicateWeights | None = None

    def encode_labels(self, labels: Sequence[str]) -> Tensor:
        return self.object_transform.encode_labels(labels)

    def build_image_inputs(self, batch: Batch, label_tensors: Tensor) -> ReadyInputs:
        return ReadyInputs(
            self.object_transform.build_image_inputs(batch, label_tensors), self.predicate_weights
        )

    def build_pair_inputs(self, batch: Batch) -> Tensor:
        return batch.pairs


def compute_predicate_weights(
    requested_vectors: Tensor,
    known_vectors: Tensor,
    known_counts: Tensor,
    label_vectors: Tensor,
    prompts: Tensor | None,
    settings: Settings,
    logit_offset: float,
) -> PredicateWeights:
    """Return the weights of this formula, for word vectors of Q requested and K known predicates:

    logit = (1 - novelty) * (a mixture of the most similar known predicates' logits)
            + uncertainty * (image-text similarity + similarity to the object's label + bias)

    The similarity to a label is centered on the means of `known_vectors` and of the training `label_vectors`.
    `logit_offset` is what the task subtracts from every logit.
    """
    cosine_similarity = F.normalize(requested_vectors) @ F.normalize(known_vectors).T  # [Q, K]
    novelty = (1 - cosine_similarity.amax(1) ** 2).clamp(min=0)  # 0 for a known predicate
    mixture = (cosine_similarity / (settings.temperature * novelty[:, None] + 1e-6)).softmax(1)
    example_counts = mixture @ known_counts.float()
    uncertainty = 1 - (1 - novelty) * example_counts / (example_counts + settings.half_trust)
    label_weights = uncertainty[:, None] * settings.label_scale * (requested_vectors - known_vectors.mean(0))
    bias = uncertainty * settings.doubt_bias + novelty * logit_offset - label_weights @ label_vectors.mean(0)
    similarity_weights = uncertainty * settings.prompt_scale
    return PredicateWeights(
        (1 - novelty[:, None]) * mixture, label_weights, bias, similarity_weights, prompts
    )
