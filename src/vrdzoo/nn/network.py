"""The interface of a relation network."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from vrdzoo.nn.features import ImageFeatures
from vrdzoo.nn.static_shapes import NetworkInputs


class RelationNetwork[ImageInputs, PairInputs, Encoded, Outputs](nn.Module, ABC):
    """A paper's equations: tensors in, tensors out. It opens no file and reads no value back to the host.

    `encode` runs once for a batch's images, and `score` once for each chunk of their pairs. A pair's logits
    must not depend on which other pairs are scored, or on the other images.

    Example:
        >>> class BoxNetwork(RelationNetwork):
        ...     def __init__(self, class_count):
        ...         super().__init__()
        ...         self.classifier = nn.Linear(8, class_count)
        ...     def encode(self, unit_boxes, features):
        ...         return unit_boxes
        ...     def score(self, unit_boxes, pairs, features):
        ...         return self.classifier(unit_boxes[pairs].flatten(1))
    """

    uses_autocast: ClassVar[bool] = (
        True  # False if its layers are so small that casts cost more than they save
    )

    def forward(
        self,
        image_inputs: ImageInputs,
        pair_inputs: PairInputs,
        image_features: ImageFeatures | None = None,
        pair_features: Any = None,
    ) -> Tensor:
        """Return logits [P, classes]."""
        encoded = self.encode(image_inputs, image_features)
        return self.get_logits(self.score(encoded, pair_inputs, pair_features))

    @abstractmethod
    def encode(self, inputs: ImageInputs, features: ImageFeatures | None) -> Encoded:
        """Compute what all pairs of an image share. `features` is None without an image extractor."""

    @abstractmethod
    def score(self, encoded: Encoded, inputs: PairInputs, features: Any) -> Outputs:
        """Return the logits, or all outputs that the loss needs. `features` come from the pair extractor."""

    def pad_inputs(
        self, inputs: NetworkInputs[ImageInputs, PairInputs], pair_count: int
    ) -> NetworkInputs[ImageInputs, PairInputs] | None:
        """Return the inputs padded to `pair_count` pairs and to few other shapes, for a GPU to replay.

        The outputs for the real pairs must not change. None means that the network runs without padding.
        """
        return None

    def get_logits(self, outputs: Outputs) -> Tensor:
        """Return logits [P, classes] from the result of `score`. Override it if that is not the logits."""
        assert isinstance(outputs, Tensor)
        return outputs
