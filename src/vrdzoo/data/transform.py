"""The interface between a batch and a network's typed inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from vrdzoo.structures.batch import Batch


class Transform[LabelTensors, ImageInputs, PairInputs](ABC):
    """Builds a network's inputs from a `Batch`. It holds no weights, and runs in the DataLoader's workers.

    `encode_labels` is the only step that reads strings. The other two use tensor operations alone, so that
    the ONNX export can trace them. Each returns a tensor or a NamedTuple of tensors.

    Example:
        >>> class BoxTransform(Transform):
        ...     def encode_labels(self, labels):
        ...         return None
        ...     def build_image_inputs(self, batch, label_tensors):
        ...         return batch.unit_boxes
        ...     def build_pair_inputs(self, batch):
        ...         return batch.pairs
    """

    @abstractmethod
    def encode_labels(self, labels: Sequence[str]) -> LabelTensors:
        """Convert N labels to tensors [N, ...], such as word vectors or token ids."""

    @abstractmethod
    def build_image_inputs(self, batch: Batch, label_tensors: LabelTensors) -> ImageInputs:
        """Return the inputs of the network's `encode`, which runs once for the batch's images."""

    @abstractmethod
    def build_pair_inputs(self, batch: Batch) -> PairInputs:
        """Return the inputs of the network's `score`. `batch` has its `image_inputs`, and may be a chunk."""
