"""A head that trains a `RelationModel`."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from vrdzoo.backbones.preprocessing import Preprocessing
from vrdzoo.backbones.siglip import PairPooling, encode_prompts
from vrdzoo.backbones.vision import ImageEncoder, VisionBackbone
from vrdzoo.data.collation import BatchBuilder
from vrdzoo.data.transform import Transform
from vrdzoo.nn.features import FeatureExtractor, ImageMapExtractor
from vrdzoo.nn.model import RelationModel
from vrdzoo.nn.network import RelationNetwork
from vrdzoo.nn.object_classifier import ObjectClassifier
from vrdzoo.nn.prompt_similarity import PromptSimilarity
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.validation import MAX_OBJECTS
from vrdzoo.tasks.base import Task
from vrdzoo.training.module import RelationModule
from vrdzoo.training.settings import HeadSettings, NetworkSettings


class NetworkHead(RelationModule):
    """A head whose `__init__` chooses the parts of `self.model`, a `RelationModel`.

    Its inputs are built in the DataLoader's workers, and its frozen backbone's features are cached.

    Example:
        >>> class MyHead(NetworkHead):
        ...     def __init__(self, vocabulary, **options):
        ...         super().__init__(vocabulary, **options)
        ...         backbone = self.build_backbone()
        ...         network = MyNetwork(backbone.channels, self.classes)
        ...         extractor = self.build_map_extractor(backbone)
        ...         self.model = self.compose_model(MyTransform(), backbone, network, extractor)
    """

    Settings: ClassVar[type[HeadSettings]] = NetworkSettings
    has_relation_model = True
    supports_onnx: ClassVar[bool] = False  # not inherited: a subclass may score otherwise than its model
    supports_graphs: ClassVar[bool] = False  # likewise not inherited
    max_onnx_objects: ClassVar[int] = MAX_OBJECTS  # per image
    model: RelationModel

    @property
    def network(self) -> RelationNetwork:
        """The plain `nn.Module` with the paper's equations."""
        return self.model.network

    @property
    def backbone(self) -> ImageEncoder | None:
        return self.model.backbone

    def network_inputs(self, batch: Batch) -> dict[str, Any]:
        """Return the keyword arguments of `network`. The backbone runs here, on the cache misses."""
        inputs = self.model.extract_inputs(batch)._asdict()
        return {name: value for name, value in inputs.items() if value is not None}

    def encode(self, batch: Batch) -> Any:
        return self.model.encode_images(batch)

    def pair_logits(self, batch: Batch, encoded: Any) -> Tensor:
        return self.network.get_logits(self.model.score_pairs(batch, encoded))

    def iterate_logits(self, batch: Batch) -> Iterator[tuple[Batch, Tensor]]:
        if self.model.uses_graphs and batch.pair_inputs is not None:  # all pairs fit in one chunk
            return iter([(batch, self.model(batch).float())])
        return super().iterate_logits(batch)

    def loss(self, batch: Batch, targets: Tensor) -> Tensor:
        if not self.model.uses_graphs:  # a subclass may have overridden `encode` or `pair_logits`
            return super().loss(batch, targets)
        return self.model.compute_loss(batch, targets, self.compute_output_loss)

    def compute_output_loss(
        self, outputs: Any, pair_inputs: Any, queries: Tensor | None, targets: Tensor
    ) -> Tensor:
        """Return the loss of the result of the network's `score`. Padded pairs have the IGNORED_TARGET."""
        return self.task.compute_loss(self.network.get_logits(outputs).float(), queries, targets)

    def object_logits(self, batch: Batch) -> Tensor:
        return self.model.classify_objects(batch)

    def build_batch_builder(self, autocast: torch.dtype | None, task: Task | None = None) -> BatchBuilder:
        return self.model.build_batch_builder(autocast, self.settings.image_size**2 if self.pixels else 0)

    def list_preprocessings(self) -> list[Preprocessing]:
        return [*self.model.list_preprocessings(), *super().list_preprocessings()]

    # Building blocks for `__init__`

    def build_backbone(self) -> VisionBackbone | None:
        """Load `settings.backbone`, unless the head has no pixels."""
        if not self.pixels:
            return None
        return VisionBackbone(self.settings.backbone, self.hub, self.settings.finetune_backbone)

    def build_map_extractor(
        self, backbone: VisionBackbone | None, short_side: int | None = None
    ) -> ImageMapExtractor | None:
        """Return an extractor of one feature map per image, which is resized to `settings.image_size`."""
        if backbone is None:
            return None
        return ImageMapExtractor(
            backbone, self.cache, backbone.get_preprocessing(self.settings.image_size, short_side)
        )

    def build_prompt_similarity(self, backbone: ImageEncoder | None) -> PromptSimilarity | None:
        """Return None unless the backbone is a SigLIP and `settings.prompt` is set."""
        predicates = self.vocabulary.predicates
        if not (self.settings.prompt and predicates and (pooling := PairPooling.from_backbone(backbone))):
            return None
        if self.prompt_vectors is None:
            self.prompt_vectors = self.encode_predicate_prompts(predicates)
        return PromptSimilarity(pooling, self.prompt_vectors, self.settings.prompt_scale, self.background)

    def encode_predicate_prompts(self, predicates: Sequence[str]) -> Tensor:
        texts = [self.settings.prompt.replace("PREDICATE", name) for name in predicates]
        return encode_prompts(texts, self.settings.backbone, self.hub, self.cache)

    def compose_model(
        self,
        transform: Transform,
        backbone: ImageEncoder | None,
        network: RelationNetwork,
        image_extractor: FeatureExtractor | None = None,
        pair_extractor: FeatureExtractor | None = None,
    ) -> RelationModel:
        """Return the model of these parts, with an object classifier if `settings.name_objects` is set."""
        object_classifier = None
        if self.settings.name_objects and (self.settings.naming_backbone or backbone is None):
            object_classifier = self.build_standalone_object_classifier()
        elif self.settings.name_objects and backbone:
            extractor = None
            if image_extractor is None and isinstance(
                backbone, VisionBackbone
            ):  # the network reads only crops
                extractor = self.build_map_extractor(backbone)
            object_classifier = ObjectClassifier(backbone, len(self.vocabulary.objects), extractor)
        return RelationModel(
            transform,
            backbone,
            network,
            image_extractor=image_extractor,
            pair_extractor=pair_extractor,
            object_classifier=object_classifier,
            compile=self.settings.compile,
            uses_graphs=vars(type(self)).get("supports_graphs", False),
        )
