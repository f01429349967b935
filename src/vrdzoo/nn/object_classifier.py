"""A linear probe that classifies objects from a backbone's features. N objects, C channels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.backbones.siglip import PairPooling
from vrdzoo.backbones.vision import ImageEncoder
from vrdzoo.nn.chunking import map_chunks
from vrdzoo.nn.features import ImageFeatures, ImageMapExtractor
from vrdzoo.nn.pooling import pool_box_features
from vrdzoo.structures.batch import Batch, map_tensors
from vrdzoo.structures.boxes import BOX_FEATURE_COUNT, encode_boxes
from vrdzoo.structures.precision import disable_autocast, get_autocast_dtype

OBJECT_CHUNK_SIZE = 256
BOX_FEATURE_SCALE = 4  # so that the backbone's channels do not dominate the 11 box features


class ObjectClassifier(nn.Module):
    """It uses no random numbers and sends no gradient to the backbone, so it does not affect the network.

    Without an `extractor`, it reads the features that the relation network reads.
    """

    def __init__(
        self,
        backbone: ImageEncoder,
        class_count: int,
        extractor: ImageMapExtractor | None = None,
        owns_backbone: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = backbone if owns_backbone else None
        self.extractor = extractor
        self.pooling = PairPooling.from_backbone(backbone)
        feature_count = backbone.channels * (2 if self.pooling else 1) + BOX_FEATURE_COUNT
        self.weight = nn.Parameter(torch.zeros(class_count, feature_count))
        self.bias = nn.Parameter(torch.zeros(class_count))

    def forward(self, batch: Batch, shared_features: ImageFeatures | None = None) -> Tensor:
        """Return logits [N, classes]."""
        with torch.no_grad():
            image_features = shared_features or self._extract_features(batch)
            features = self._pool_objects(image_features, batch.unit_boxes, batch.image_of)
        with disable_autocast(features.device):
            return F.linear(features / features.shape[1] ** 0.5, self.weight, self.bias)

    def _extract_features(self, batch: Batch) -> ImageFeatures:
        assert self.extractor
        device = self.weight.device
        request = self.extractor.build_requester(get_autocast_dtype(device))(batch)
        return self.extractor.extract_features(map_tensors(request, lambda tensor: tensor.to(device)))

    def _pool_objects(self, features: ImageFeatures, unit_boxes: Tensor, image_of: Tensor) -> Tensor:
        """Return [N, C + box features], or with SigLIP's attention pooling [N, 2 * C + box features]."""
        if features.region_features is None:
            visual = pool_box_features(features, unit_boxes, image_of)
        else:
            object_features = features.region_features[: len(unit_boxes)]  # any union boxes follow
            visual = F.layer_norm(object_features.float(), object_features.shape[1:])
        if pooling := self.pooling:
            patches = pooling.encode_patches(features.maps)
            chunks = map_chunks(
                lambda *rows: pooling(patches, *rows), OBJECT_CHUNK_SIZE, image_of, unit_boxes[:, None]
            )
            attended = torch.cat(list(chunks)) * features.maps.shape[1] ** 0.5
            visual = torch.cat([visual / 2, attended], 1)
        return torch.cat([visual, BOX_FEATURE_SCALE * encode_boxes(unit_boxes)], 1).type_as(self.weight)
