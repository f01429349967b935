"""RoIAlign on a batch of feature maps of different sizes, with boxes as fractions of their image."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

from vrdzoo.nn.features import ImageFeatures


def align_boxes(
    features: ImageFeatures, unit_boxes: Tensor, map_indices: Tensor, grid: int, sampling_ratio: int = 1
) -> Tensor:
    """Return [R, channels, grid, grid] for boxes [R, 4], each from the map that `map_indices` gives."""
    maps = features.maps
    assert features.map_sizes is not None
    boxes = unit_boxes.float() * features.map_sizes[map_indices].tile(2)
    if maps.requires_grad and maps.is_cpu and sampling_ratio == 1 and not torch.compiler.is_compiling():
        return _align_with_grid_sample(maps.float(), boxes, map_indices, grid).type_as(maps)
    rois = torch.cat([map_indices[:, None], boxes], 1)
    return roi_align(maps.float(), rois, grid, sampling_ratio=sampling_ratio, aligned=True).type_as(maps)


def _align_with_grid_sample(maps: Tensor, boxes: Tensor, map_indices: Tensor, grid: int) -> Tensor:
    """RoIAlign as `grid_sample` of the vertically stacked maps, whose backward pass is faster on a CPU."""
    map_count, channels, height, width = maps.shape
    bin_centers = (torch.arange(grid) + 0.5) / grid
    xs, ys = boxes[:, :2, None].lerp(boxes[:, 2:, None], bin_centers).unbind(1)  # [R, grid] each
    ys = (ys.clamp(0.5, height - 0.5) + height * map_indices[:, None]) / map_count
    points = torch.stack(torch.broadcast_tensors(xs[:, None] / width, ys[..., None] / height), -1)
    stacked_maps = maps.transpose(0, 1).reshape(1, channels, map_count * height, width)
    sampled = F.grid_sample(stacked_maps, 2 * points.view(1, -1, grid, 2) - 1, "bilinear", "border", False)
    return sampled.view(channels, -1, grid, grid).transpose(0, 1)


def pool_box_features(features: ImageFeatures, unit_boxes: Tensor, map_indices: Tensor) -> Tensor:
    """Return each box's mean feature [R, channels], normalized to unit variance.

    Args:
        features: The feature maps of a batch.
        unit_boxes: [R, 4] x0, y0, x1, y1 as fractions of the image's size.
        map_indices: [R] the image of each box.

    Example:
        >>> object_features = pool_box_features(features, batch.unit_boxes, batch.image_of)
    """
    float_features = features._replace(maps=features.maps.float())
    pooled = align_boxes(float_features, unit_boxes, map_indices, grid=1, sampling_ratio=4).flatten(1)
    return F.layer_norm(pooled, pooled.shape[1:])
