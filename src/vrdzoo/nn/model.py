"""A relation model as the composition of its parts."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from vrdzoo.backbones.preprocessing import Preprocessing
from vrdzoo.backbones.vision import ImageEncoder
from vrdzoo.data.collation import BatchBuilder
from vrdzoo.data.transform import Transform
from vrdzoo.nn.compilation import compile_method
from vrdzoo.nn.features import FeatureExtractor, ImageFeatures
from vrdzoo.nn.network import RelationNetwork
from vrdzoo.nn.object_classifier import ObjectClassifier
from vrdzoo.nn.static_shapes import (
    MAX_PAIR_ROWS,
    MIN_PAIR_ROWS,
    LossAndGradients,
    NetworkInputs,
    attach_gradients,
    compute_gradients,
    get_bucket_size,
    pad_rows,
)
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.cuda_graphs import GraphCache, list_tensors, uses_static_shapes
from vrdzoo.structures.precision import disable_autocast, get_autocast_dtype
from vrdzoo.tasks.base import IGNORED_TARGET

# From the network's outputs, its pair inputs, the batch's queries and the targets to the loss.
type Criterion = Callable[[Any, Any, Tensor | None, Tensor], Tensor]


class RelationModel(nn.Module):
    """A transform, a backbone, a network and an optional object classifier.

    In a DataLoader worker, the transform builds the network's inputs, and the extractors look their features
    up in the cache. On the device, `forward` runs the backbone on the cache misses, and then the network.

    Args:
        transform: Builds the network's inputs from a batch.
        backbone: The vision encoder; None for a model without pixels.
        network: Computes the logits.
        image_extractor: Provides the features of the images to `network.encode`.
        pair_extractor: Provides features of the pairs, such as those of crops, to `network.score`.
        object_classifier: Predicts object labels, for protocol sgcls.
        compile: Whether the network trains through `torch.compile`.
        uses_graphs: Whether a GPU replays the network as CUDA graphs, if it defines `pad_inputs`.

    Example:
        >>> model = LPGAModule(data.vocabulary).model
        >>> logits = model(model.build_batch_builder(None).build_batch(queries))  # [P, classes]
    """

    def __init__(
        self,
        transform: Transform,
        backbone: ImageEncoder | None,
        network: RelationNetwork,
        *,
        image_extractor: FeatureExtractor[Any, ImageFeatures] | None = None,
        pair_extractor: FeatureExtractor | None = None,
        object_classifier: ObjectClassifier | None = None,
        compile: bool = False,
        uses_graphs: bool = False,
    ) -> None:
        super().__init__()
        self.transform = transform
        self.backbone = backbone
        self.network = network
        self.image_extractor = image_extractor
        self.pair_extractor = pair_extractor
        self.object_classifier = object_classifier
        self.compiles_network = compile
        self.uses_graphs = uses_graphs and not compile
        self.graphs = GraphCache()
        self._weight_state: list[object] = []  # of the weights that the graphs read
        self._trainable_parameters: list[Tensor] = []  # in that state

    def forward(self, batch: Batch) -> Tensor:
        """Return logits [P, classes] for a batch from `build_batch_builder`."""
        inputs = self.extract_inputs(batch)
        if torch.is_grad_enabled() or not (padded_inputs := self._pad_inputs(inputs, batch)):
            return self._compute_logits(inputs)
        return self.graphs.run(self._compute_logits, padded_inputs)[: len(batch.pairs)]

    def compute_loss(self, batch: Batch, targets: Tensor, criterion: Criterion) -> Tensor:
        """Return the loss of a training batch. A GPU replays its forward and backward pass as one graph."""
        inputs = self.extract_inputs(batch)
        if not (torch.is_grad_enabled() and (padded_inputs := self._pad_inputs(inputs, batch))):
            return criterion(self.run_network(inputs), inputs.pair_inputs, batch.queries, targets)

        def compute_step(inputs: NetworkInputs, queries: Tensor | None, targets: Tensor) -> LossAndGradients:
            return compute_gradients(
                self.network,
                lambda: criterion(self.run_network(inputs), inputs.pair_inputs, queries, targets),
            )

        pair_count = get_bucket_size(len(targets), MIN_PAIR_ROWS)
        queries = None if batch.queries is None else pad_rows(batch.queries, pair_count)
        with torch.no_grad():
            result = self.graphs.run(
                compute_step, padded_inputs, queries, pad_rows(targets, pair_count, IGNORED_TARGET)
            )
        return attach_gradients(self._trainable_parameters, result)

    def extract_inputs(self, batch: Batch) -> NetworkInputs:
        """Return the network's arguments. The backbone runs here, on the cache misses."""
        features = self.extract_image_features(batch), self.extract_pair_features(batch)
        return NetworkInputs(batch.image_inputs, batch.pair_inputs, *features)

    def run_network(self, inputs: NetworkInputs) -> Any:
        """Return the result of the network's `score` for all pairs."""
        encoded = self._call_network(self.network.encode, inputs.image_inputs, inputs.image_features)
        return self._call_network(self.network.score, encoded, inputs.pair_inputs, inputs.pair_features)

    def encode_images(self, batch: Batch) -> Any:
        """Run the backbone and the network's `encode`, once for all pairs of the batch."""
        image_features = self.extract_image_features(batch)
        return self._call_network(self.network.encode, batch.image_inputs, image_features)

    def score_pairs(self, batch: Batch, encoded: Any) -> Any:
        """Run the network's `score` on the pairs of `batch`, which may be a chunk."""
        pair_features = self.extract_pair_features(batch)
        return self._call_network(self.network.score, encoded, batch.pair_inputs, pair_features)

    def classify_objects(self, batch: Batch) -> Tensor:
        """Return logits [N, labels] from the pixels and the boxes."""
        assert self.object_classifier
        with torch.no_grad():
            shared_features = None if self.object_classifier.extractor else self.extract_image_features(batch)
        return self.object_classifier(batch, shared_features)

    def extract_image_features(self, batch: Batch) -> ImageFeatures | None:
        if not self.image_extractor:
            return None
        return self.image_extractor.extract_features(batch.image_request)._replace(flags=batch.image_flags)

    def extract_pair_features(self, batch: Batch) -> Any:
        return self.pair_extractor.extract_features(batch.pair_request) if self.pair_extractor else None

    def list_preprocessings(self) -> list[Preprocessing]:
        """Return how the extractors resize an image or its crops."""
        return [x.preprocessing for x in (self.image_extractor, self.pair_extractor) if x and x.preprocessing]

    def build_batch_builder(self, autocast: torch.dtype | None, max_image_pixels: int = 0) -> BatchBuilder:
        """Return the host side of the model. Features are cached separately for each `autocast` dtype."""
        image_requester = self.image_extractor.build_requester(autocast) if self.image_extractor else None
        pair_requester = self.pair_extractor.build_requester(autocast) if self.pair_extractor else None
        return BatchBuilder(self.transform, image_requester, pair_requester, max_image_pixels)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and `cpu` call this. Weights may regain their addresses, but their runtime copies do not."""
        self._weight_state = []
        self.graphs.clear()
        return super()._apply(fn, recurse)

    def _compute_logits(self, inputs: NetworkInputs) -> Tensor:
        return self.network.get_logits(self.run_network(inputs))

    def _pad_inputs(self, inputs: NetworkInputs, batch: Batch) -> NetworkInputs | None:
        """Return None if the network must run eagerly. Otherwise, discard any graph that is out of date."""
        device = batch.pairs.device
        if not (self.uses_graphs and uses_static_shapes(device)) or len(batch.pairs) > MAX_PAIR_ROWS:
            return None
        # A replay calls no hook, gives the features no gradient, and is not scaled against fp16's underflow.
        modules = list(self.network.modules())
        has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
        trains_features = any(x.requires_grad for x in list_tensors(inputs))
        if has_hooks or trains_features or get_autocast_dtype(device) == torch.float16:
            return None
        if (weight_state := _describe_weights(modules)) != self._weight_state:
            self._weight_state = weight_state
            self._trainable_parameters = [x for x in self.network.parameters() if x.requires_grad]
            self.graphs.clear()
        self.graphs.mode = tuple(module.training for module in modules)
        return self.network.pad_inputs(inputs, get_bucket_size(len(batch.pairs), MIN_PAIR_ROWS))

    def _call_network[Result](self, method: Callable[..., Result], *arguments: object) -> Result:
        if self.compiles_network and self.training:
            method = compile_method(method)
        device = next(self.network.parameters()).device
        with nullcontext() if self.network.uses_autocast else disable_autocast(device):
            return method(*arguments)


def _describe_weights(modules: list[nn.Module]) -> list[object]:
    """Return what changes when a weight moves, or when a frozen one is written, which replaces its copy."""
    # `parameters()` and `buffers()` would each walk the modules again, which takes longer than a replay.
    parameters = [x for module in modules for x in module._parameters.values() if x is not None]
    buffers = [x for module in modules for x in module._buffers.values() if x is not None]
    versions = [id(x) if x.requires_grad else x.is_inference() or x._version for x in parameters]
    return [*(tensor.data_ptr() for tensor in (*parameters, *buffers)), *versions]
