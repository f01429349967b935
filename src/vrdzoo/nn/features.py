"""Feature extractors, which run a pretrained encoder behind the feature cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vrdzoo.backbones.cache import CacheNamespace, FeatureCache, FeatureRequest, round_like_cache
from vrdzoo.backbones.preprocessing import Preprocessing, request_image_maps
from vrdzoo.backbones.vision import VisionBackbone
from vrdzoo.structures.batch import Batch, ImageFlags, move_to_device


class ImageFeatures(NamedTuple):
    """A backbone's features for B images, with C channels.

    Attributes:
        maps: [B, C, height, width], padded to one size. From a region backbone, [B, 196, C].
        map_sizes: [B, 2] each map's width and height before padding. None from a region backbone.
        region_features: [regions, C], from a region backbone only.
        flags: The batch's `image_flags`.

    Example:
        >>> object_features = pool_box_features(features, batch.unit_boxes, batch.image_of)  # [N, C]
    """

    maps: Tensor
    map_sizes: Tensor | None = None
    region_features: Tensor | None = None
    flags: ImageFlags | None = None


class FeatureExtractor[Request, Features](ABC):
    """Provides one encoder's features for a batch's images, or for a chunk of its pairs.

    It references the encoder, but the model owns it.
    """

    preprocessing: Preprocessing | None = None  # of its input pixels; None: it reads no image
    max_onnx_pairs: int | None = None  # that fit in memory in one run of an exported graph

    @abstractmethod
    def build_requester(self, autocast: torch.dtype | None) -> Callable[[Batch], Request]:
        """Return a function for DataLoader workers, which reads the cache and decodes the misses' images."""

    @abstractmethod
    def extract_features(self, request: Request) -> Features:
        """On the device: run the encoder on the misses, store them, and assemble the features."""

    @abstractmethod
    def trace_features(self, batch: Batch, pixels: Tensor | None) -> Features:
        """Compute the same features for a single image without the cache, so that ONNX can trace them."""


@dataclass
class ImageMapExtractor(FeatureExtractor[FeatureRequest, ImageFeatures]):
    """One feature map for each image."""

    backbone: VisionBackbone
    cache: FeatureCache
    preprocessing: Preprocessing

    def build_requester(self, autocast: torch.dtype | None) -> Callable[[Batch], FeatureRequest]:
        namespace = CacheNamespace.from_encoder(self.backbone, self.cache, autocast)
        return partial(_request_maps, namespace, self.preprocessing)

    def extract_features(self, request: FeatureRequest) -> ImageFeatures:
        return pad_feature_maps(resolve_feature_maps(self.backbone, request))

    def trace_features(self, batch: Batch, pixels: Tensor | None) -> ImageFeatures:
        maps = round_like_cache(self.backbone(pixels), self.backbone)
        return ImageFeatures(maps, torch.tensor([[maps.shape[3], maps.shape[2]]], dtype=torch.float32))


def _request_maps(namespace: CacheNamespace, preprocessing: Preprocessing, batch: Batch) -> FeatureRequest:
    return request_image_maps(namespace, batch.photos, preprocessing)


def resolve_feature_maps(backbone: VisionBackbone, request: FeatureRequest) -> list[Tensor]:
    """Return a map [C, height, width] for each key of `request`."""
    backbone.validate_cache_source(request.namespace.source)
    return request.namespace.resolve_request(request, backbone.encode_images)


def pad_feature_maps(maps: list[Tensor]) -> ImageFeatures:
    """Pad to one size by repeating each map's edge, so that RoIAlign gives what it would on the map alone."""
    height = max(feature_map.shape[1] for feature_map in maps)
    width = max(feature_map.shape[2] for feature_map in maps)
    padded_maps = []
    for feature_map in maps:
        padding = (0, width - feature_map.shape[2], 0, height - feature_map.shape[1])
        padded_maps.append(F.pad(feature_map, padding, "replicate") if any(padding) else feature_map)
    map_sizes = torch.tensor([(feature_map.shape[2], feature_map.shape[1]) for feature_map in maps])
    return ImageFeatures(torch.stack(padded_maps), move_to_device(map_sizes, maps[0].device))
