"""The paper's backbone input: a crop of each pair's union box. P pairs have U distinct unions."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from vrdzoo.backbones.cache import CacheNamespace, FeatureCache, FeatureRequest, round_like_cache
from vrdzoo.backbones.preprocessing import Preprocessing, compute_image_keys, crop_image
from vrdzoo.backbones.vision import VisionBackbone
from vrdzoo.nn.features import FeatureExtractor, resolve_feature_maps
from vrdzoo.structures.batch import Batch, ImageFlags
from vrdzoo.structures.boxes import compute_union


class CropRequest(NamedTuple):
    maps: FeatureRequest
    crop_indices: Tensor  # [P] into the U crops
    flags: ImageFlags | None


class CropFeatures(NamedTuple):
    maps: Tensor  # [U, channels, height, width]
    crop_indices: Tensor  # [P]
    flags: ImageFlags | None = None


class UnionCropExtractor(FeatureExtractor[CropRequest, CropFeatures]):
    max_onnx_pairs = 32  # all crops pass through the backbone together

    def __init__(self, backbone: VisionBackbone, cache: FeatureCache, crop_size: int) -> None:
        self.backbone = backbone
        self.cache = cache
        self.size = backbone.fixed_size or (crop_size, crop_size)
        self.preprocessing = Preprocessing(self.size, crops=True)

    def build_requester(self, autocast: torch.dtype | None) -> Callable[[Batch], CropRequest]:
        namespace = CacheNamespace.from_encoder(self.backbone, self.cache, autocast)
        return partial(_request_crops, namespace, self.size)

    def extract_features(self, request: CropRequest) -> CropFeatures:
        return CropFeatures(
            torch.stack(resolve_feature_maps(self.backbone, request.maps)),
            request.crop_indices,
            request.flags,
        )

    def trace_features(self, batch: Batch, pixels: Tensor | None) -> CropFeatures:
        """`pixels` has one crop for each pair."""
        maps = round_like_cache(self.backbone(pixels), self.backbone)
        return CropFeatures(maps, torch.arange(batch.pairs.shape[0]))


def _request_crops(namespace: CacheNamespace, size: tuple[int, int], batch: Batch) -> CropRequest:
    unions = compute_union(*batch.unit_boxes[batch.pairs].unbind(1))
    image_indices = batch.image_of[batch.pairs[:, 0]]
    is_placeholder = torch.tensor([image.is_placeholder for image in batch.photos])
    unions[is_placeholder[image_indices]] = torch.tensor([0.0, 0, 1, 1])  # so that they share a cache entry
    rows = torch.column_stack([image_indices, unions])
    distinct_rows, crop_indices = rows.unique(dim=0, return_inverse=True)
    crops = [(int(image_index), box) for image_index, *box in distinct_rows.tolist()]

    @lru_cache(maxsize=1)  # the crops are sorted by image
    def open_image(image_index: int) -> Image.Image:
        return batch.photos[image_index].open()

    def load_pixels(index: int) -> Tensor:
        image_index, box = crops[index]
        return crop_image(open_image(image_index), box, size)

    image_keys = compute_image_keys(batch.photos, namespace)
    keys = [f"{image_keys[image_index]} crop {size[0]} {box}" for image_index, box in crops]
    return CropRequest(namespace.request_features(keys, load_pixels), crop_indices, batch.image_flags)
