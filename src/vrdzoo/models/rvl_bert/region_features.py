"""Fast R-CNN features: a 14 x 14 map of each image, and a vector for each object and union box."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from vrdzoo.backbones.batching import MAX_BATCH_SIZE, run_grouped_by_shape
from vrdzoo.backbones.cache import CacheNamespace, FeatureCache, FeatureRequest, round_like_cache
from vrdzoo.backbones.preprocessing import (
    Preprocessing,
    choose_map_function,
    compute_image_keys,
    decode_image,
)
from vrdzoo.backbones.regions import MAP_GRID, RegionBackbone
from vrdzoo.models.rvl_bert.transform import RVLBertImageInputs
from vrdzoo.nn.features import FeatureExtractor, ImageFeatures
from vrdzoo.structures.batch import Batch

CPU_BATCH_SIZES = {7: 8, 14: 4}  # regions that pass through res5 together, by their grid
MAX_ONNX_UNIONS = 128  # an exported graph passes all regions through res5 together

type BoxGroup = tuple[
    int, list[list[float]]
]  # one cache entry: an image's index, and boxes in its resized pixels


class RegionRequest(NamedTuple):
    c4_maps: FeatureRequest  # of the images that have a miss below
    image_maps: FeatureRequest
    region_vectors: FeatureRequest
    c4_images: list[int]  # the image index of each C4 map
    has_unions: bool


@dataclass
class RegionExtractor(FeatureExtractor[RegionRequest, ImageFeatures]):
    backbone: RegionBackbone
    cache: FeatureCache
    preprocessing: Preprocessing
    max_onnx_pairs: int | None = None

    def build_requester(self, autocast: torch.dtype | None) -> Callable[[Batch], RegionRequest]:
        namespace = CacheNamespace.from_encoder(self.backbone, self.cache, autocast)
        return partial(_request_regions, namespace, self.preprocessing, self.backbone.grid)

    def extract_features(self, request: RegionRequest) -> ImageFeatures:
        backbone = self.backbone
        namespace = request.c4_maps.namespace
        backbone.validate_cache_source(namespace.source)
        # Training samples other unions in each epoch, so with unions the C4 maps are stored too.
        c4_maps = namespace.resolve_request(request.c4_maps, backbone.encode_images, store=request.has_unions)
        c4_by_image = {index: c4_map[None] for index, c4_map in zip(request.c4_images, c4_maps, strict=True)}

        def compute_maps(groups: list[BoxGroup]) -> list[Tensor]:
            aligned = [backbone.align_regions(c4_by_image[index], box, MAP_GRID)[0] for index, box in groups]
            return run_grouped_by_shape(backbone.compute_region_maps, aligned)

        def compute_vectors(groups: list[BoxGroup]) -> tuple[Tensor, ...]:
            vectors = torch.cat(list(self._iterate_region_vectors(c4_by_image, groups)))
            return vectors.split([len(boxes) for _, boxes in groups])

        maps = torch.stack(namespace.resolve_request(request.image_maps, compute_maps))
        vectors = torch.cat(namespace.resolve_request(request.region_vectors, compute_vectors))
        return ImageFeatures(maps, region_features=vectors)

    def trace_features(self, batch: Batch, pixels: Tensor | None) -> ImageFeatures:
        assert pixels is not None
        backbone = self.backbone
        boxes = _resize_region_boxes(batch, torch.tensor([[pixels.shape[2], pixels.shape[1]]]))
        c4_map = round_like_cache(backbone(pixels), backbone)
        maps = backbone.compute_region_maps(backbone.align_regions(c4_map, boxes[:1], MAP_GRID))
        vectors = backbone.compute_region_means(backbone.align_regions(c4_map, boxes[1:], backbone.grid))
        return ImageFeatures(round_like_cache(maps, backbone), None, round_like_cache(vectors, backbone))

    def _iterate_region_vectors(
        self, c4_by_image: dict[int, Tensor], groups: list[BoxGroup]
    ) -> Iterator[Tensor]:
        """Yield one chunk of the boxes at a time, so that memory does not grow with their number."""
        backbone = self.backbone
        batch_size = CPU_BATCH_SIZES[backbone.grid] if backbone.mean.is_cpu else MAX_BATCH_SIZE
        regions = [(image_index, box) for image_index, boxes in groups for box in boxes]
        for chunk in batched(regions, batch_size):
            aligned: list[Tensor] = []
            for image_index, image_regions in groupby(chunk, key=lambda region: region[0]):
                boxes = [box for _, box in image_regions]
                aligned += backbone.align_regions(c4_by_image[image_index], boxes, backbone.grid).unbind()
            yield torch.stack(run_grouped_by_shape(backbone.compute_region_means, aligned, batch_size))


def _resize_region_boxes(batch: Batch, resized_sizes: Tensor) -> Tensor:
    """Return the region boxes [R, 4] in the pixels of the images resized to `resized_sizes` [B, 2]."""
    inputs: RVLBertImageInputs = batch.image_inputs
    original_frames = batch.image_sizes[inputs.region_images].tile(2)
    resized_frames = resized_sizes.float()[inputs.region_images].tile(2)
    return (inputs.region_boxes * resized_frames / original_frames).clamp(min=0).minimum(resized_frames)


def _request_regions(
    namespace: CacheNamespace, preprocessing: Preprocessing, grid: int, batch: Batch
) -> RegionRequest:
    sizes = [preprocessing.compute_size(size) for size in batch.image_sizes.tolist()]
    boxes = _resize_region_boxes(batch, torch.tensor(sizes))
    for index, image in enumerate(batch.photos):
        if image.is_placeholder:  # with one size and one box, all placeholders share a few cache entries
            sizes[index] = image.size()
            boxes[batch.image_inputs.region_images == index] = torch.tensor([0.0, 0, *image.size()])
    image_count = len(sizes)
    first_union = image_count + len(batch.labels)
    union_images = batch.image_inputs.region_images[first_union:].tolist()
    image_groups = list(enumerate(boxes[:image_count, None].tolist()))
    # An image's objects are one cache entry. Each union is its own, since each epoch samples others.
    region_groups = list(
        enumerate(x.tolist() for x in boxes[image_count:first_union].split(batch.object_counts))
    )
    region_groups += zip(union_images, boxes[first_union:, None].tolist(), strict=True)
    content_keys = compute_image_keys(batch.photos, namespace)
    image_keys = [f"{key} {size}" for key, size in zip(content_keys, sizes, strict=True)]

    def request_groups(kind: str, groups: list[BoxGroup]) -> FeatureRequest:
        keys = [f"{image_keys[image_index]} {kind} {group_boxes}" for image_index, group_boxes in groups]
        return namespace.request_features(keys, groups.__getitem__)

    image_maps = request_groups("map", image_groups)
    region_vectors = request_groups(str(grid), region_groups)
    missed_groups = [*image_maps.miss_inputs.values(), *region_vectors.miss_inputs.values()]
    c4_images = sorted({image_index for image_index, _ in missed_groups})

    def load_pixels(index: int) -> Tensor:
        image_index = c4_images[index]
        return decode_image(batch.photos[image_index], sizes[image_index], namespace.autocast is not None)

    c4_keys = [f"{image_keys[image_index]} C4" for image_index in c4_images]
    c4_maps = namespace.request_features(c4_keys, load_pixels, choose_map_function(batch.photos))
    return RegionRequest(c4_maps, image_maps, region_vectors, c4_images, bool(union_images))
