"""Image-text similarity for pairs with SigLIP (Zhai et al., 2023): pooling over two boxes, and text vectors.

B images, P pairs, H attention heads, C channels, and G = grid * grid patches in an image.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.backbones.cache import CacheNamespace, FeatureCache
from vrdzoo.backbones.pretrained import PretrainedEncoder
from vrdzoo.backbones.vision import ImageEncoder, VisionBackbone
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.boxes import compute_centers, compute_sizes
from vrdzoo.structures.cuda_graphs import uses_static_shapes
from vrdzoo.structures.precision import get_autocast_dtype

PAIR_CHUNK_SIZE = 512


def encode_prompts(texts: Sequence[str], model_name: str, hub: Hub, cache: FeatureCache) -> Tensor:
    """Return unit vectors [len(texts), C]. The text encoder is loaded only if the cache misses."""

    def embed_texts(missing_texts: list[str]) -> Iterator[Tensor]:
        tokenizer = hub.load_tokenizer(model_name)
        text_encoder = hub.load_transformer(model_name, "SiglipTextModel")
        # As in SigLIP's training, every text is padded to the full length, and the padding is not masked.
        padding = {"padding": "max_length", "max_length": text_encoder.config.max_position_embeddings}
        for text in missing_texts:
            token_ids = tokenizer(text, truncation=True, return_tensors="pt", **padding)["input_ids"]
            yield F.normalize(text_encoder(token_ids).pooler_output[0], dim=0)

    hub.resolve_source(model_name)
    revision = hub.revisions[model_name]
    return CacheNamespace(cache, f"{model_name} {revision} texts").get_or_compute(texts, embed_texts)


def compute_cell_coverage(unit_boxes: Tensor, grid: int) -> Tensor:
    """Boxes [..., 4] to the fraction of each grid cell that they cover, [..., G]. It is never all 0."""
    centers = compute_centers(unit_boxes)[..., None] * grid  # [..., 2, 1]
    half_sizes = compute_sizes(unit_boxes)[..., None] * grid / 2
    cell_starts = torch.arange(grid, device=unit_boxes.device)
    overlaps = (centers + half_sizes).minimum(cell_starts + 1) - (centers - half_sizes).maximum(cell_starts)
    column_overlaps, row_overlaps = overlaps.clamp(min=0).unbind(-2)
    return (row_overlaps[..., :, None] * column_overlaps[..., None, :]).flatten(-2)


class Patches(NamedTuple):
    logits: Tensor  # [B, H, G] the attention logits of the pooling head's single query
    features: Tensor  # [B, G, C]
    has_pixels: Tensor | None = None  # [B] in training; see `ImageFlags`


class PairPooling(PretrainedEncoder):
    """SigLIP's attention pooling, masked to the patches under a pair's boxes, so no pair needs a crop."""

    def __init__(self, pooling_head: nn.Module, grid: int) -> None:
        super().__init__(pooling_head, "pooling", finetune=False)
        self.grid = grid

    @classmethod
    def from_backbone(cls, backbone: ImageEncoder | None) -> Self | None:
        """Return None unless `backbone` is a SigLIP."""
        if not (isinstance(backbone, VisionBackbone) and backbone.pooling_heads and backbone.fixed_size):
            return None
        return cls(backbone.pooling_heads[0], backbone.fixed_size[0] // backbone.stride)

    def encode_patches(self, maps: Tensor) -> Patches:
        """Compute what all pairs of an image share, from the maps [B, C, grid, grid]."""
        attention = self.net.attention
        features = maps.to(get_autocast_dtype(maps.device) or self.weight.dtype).flatten(2).mT
        query_weight, key_weight, _ = attention.in_proj_weight.chunk(3)
        query_bias, _, _ = attention.in_proj_bias.chunk(3)
        query = F.linear(self.net.probe, query_weight, query_bias).view(attention.num_heads, 1, -1)
        # With a single query, project it instead of the keys. The keys' bias cancels in the softmax.
        projected_query = (query @ key_weight.unflatten(0, (attention.num_heads, -1)))[:, 0]  # [H, C]
        return Patches(projected_query / query.shape[2] ** 0.5 @ features.mT, features)

    def forward(self, patches: Patches, image_indices: Tensor, pair_boxes: Tensor) -> Tensor:
        """Each pair's image [P] and unit boxes [P, 2, 4] to unit vectors [P, C]."""
        is_static = torch.compiler.is_compiling() or uses_static_shapes(image_indices.device)
        if image_indices.is_cpu and not is_static:
            return self._pool_per_image(patches, image_indices, pair_boxes)
        weights = self._compute_weights(patches.logits[image_indices], pair_boxes)
        all_images = torch.arange(patches.logits.shape[0], device=image_indices.device)
        is_in_image = image_indices[:, None] == all_images  # [P, B]
        batch_weights = (weights[:, :, None] * is_in_image[..., None]).flatten(2)  # [H, P, B * G]
        attended = self._sum_values(
            batch_weights, patches.features.flatten(0, 1), self._get_value_weight(patches)
        )
        return self._apply_output_layers(attended)

    def _pool_per_image(self, patches: Patches, image_indices: Tensor, pair_boxes: Tensor) -> Tensor:
        """Reading tensors is free on a CPU, so pool image by image, and a pair and its reverse only once."""
        boxes = pair_boxes.detach().float().numpy()
        is_reversed = np.sign(boxes[:, 0] - boxes[:, -1]) @ [8, 4, 2, 1] > 0  # in lexicographic order
        sorted_boxes = np.where(is_reversed[:, None, None], boxes[:, ::-1], boxes).reshape(len(boxes), -1)
        keys = np.column_stack([image_indices.numpy().astype(np.float32), sorted_boxes])
        # As big-endian bytes, rows sort by their image, and far faster than with `axis=0`.
        byte_keys = keys.astype(">f4").view(f"V{keys[0].nbytes}")[:, 0]
        _, rows, inverse = np.unique(byte_keys, return_index=True, return_inverse=True)
        pooled = [
            self._pool_sorted_pairs(patches, image_indices[chunk], pair_boxes[chunk])
            for chunk in torch.from_numpy(rows).split(PAIR_CHUNK_SIZE)
        ]
        return torch.cat(pooled)[torch.from_numpy(inverse)]

    def _pool_sorted_pairs(self, patches: Patches, image_indices: Tensor, pair_boxes: Tensor) -> Tensor:
        weights = self._compute_weights(patches.logits[image_indices], pair_boxes)
        images, pair_counts = image_indices.unique_consecutive(return_counts=True)
        value_weight = self._get_value_weight(patches)
        attended = [
            self._sum_values(image_weights, patches.features[index], value_weight)
            for index, image_weights in zip(
                images.tolist(), weights.split(pair_counts.tolist(), 1), strict=True
            )
        ]
        return self._apply_output_layers(torch.cat(attended))

    def _get_value_weight(self, patches: Patches) -> Tensor:
        return self.net.attention.in_proj_weight.chunk(3)[2].type_as(patches.features)

    def _compute_weights(self, logits: Tensor, pair_boxes: Tensor) -> Tensor:
        """Return attention weights [H, P, G]. A small box gets the same prior weight as a large one."""
        coverage = F.normalize(compute_cell_coverage(pair_boxes, self.grid), p=1, dim=2).sum(1)
        return (logits.float() + coverage.log()[:, None]).softmax(2).transpose(0, 1).contiguous()

    def _sum_values(self, weights: Tensor, features: Tensor, value_weight: Tensor) -> Tensor:
        """Return the weighted sum of the patches' value vectors, [P, C]."""
        head_count, pair_count, _ = weights.shape
        value_bias = self.net.attention.in_proj_bias.chunk(3)[2]
        weights = weights.type_as(features).contiguous()
        if not torch.compiler.is_compiling() and head_count * pair_count < features.shape[1]:
            # For few pairs, projecting after the sum takes fewer operations.
            sums = weights @ features @ value_weight.unflatten(0, (head_count, -1)).mT
        else:
            sums = weights @ F.linear(features, value_weight).unflatten(1, (head_count, -1)).transpose(0, 1)
        return sums.transpose(0, 1).flatten(1) + value_bias

    def _apply_output_layers(self, attended: Tensor) -> Tensor:
        net = self.get_runtime_net()
        pooled = net.attention.out_proj(attended)
        return F.normalize((pooled + net.mlp(net.layernorm(pooled))).float(), dim=1)
