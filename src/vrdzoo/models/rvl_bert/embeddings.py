"""The visual half of the input sequence (section III-B). P pairs, R regions, and d is BERT's width."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.models.rvl_bert.settings import Settings
from vrdzoo.structures.boxes import compute_centers

FREQUENCY_COUNT = 256
COORDINATE_FEATURE_COUNT = 8 * FREQUENCY_COUNT  # a sine and a cosine of four coordinates
REGION_DROPOUT = 0.1


def embed_coordinates(unit_boxes: Tensor) -> Tensor:
    """VL-BERT's sines and cosines of each box's center and size: [R, 4] to [R, 2048]."""
    percentages = 100 * torch.cat([compute_centers(unit_boxes), unit_boxes[:, 2:] - unit_boxes[:, :2]], 1)
    wavelengths = 1000 ** (torch.arange(FREQUENCY_COUNT, device=unit_boxes.device) / FREQUENCY_COUNT)
    angles = percentages[..., None] / wavelengths  # [R, 4, 256]
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(1)


class VisualEmbeddings(nn.Module):
    """Everything that VL-BERT adds to text BERT."""

    def __init__(self, channels: int, width: int, settings: Settings) -> None:
        super().__init__()
        self.has_ordered_regions = settings.ordered_regions
        self.mask_gain = settings.mask_gain if settings.mask_attention else 1.0
        self.project = nn.Linear(COORDINATE_FEATURE_COUNT + channels, width)
        self.text_norm = nn.LayerNorm(width, eps=1e-12)
        self.region_norm = nn.LayerNorm(width, eps=1e-12)
        # Start close to text BERT, and from appearance alone: random coordinate weights would dominate it.
        nn.init.constant_(self.region_norm.weight, settings.visual_gain)
        nn.init.constant_(self.text_norm.weight, settings.visual_gain / 10)
        nn.init.zeros_(self.project.weight[:, :COORDINATE_FEATURE_COUNT])
        self.image_token = nn.Parameter(0.02 * torch.randn(width))
        self.end_token = nn.Parameter(0.02 * torch.randn(width))
        self.segment = nn.Parameter(0.02 * torch.randn(width))

    def embed_regions(self, appearance: Tensor, unit_boxes: Tensor, applies_dropout: bool) -> Tensor:
        """Pooled res5 features [R, channels] and their boxes [R, 4] to z [R, d]."""
        features = torch.cat([embed_coordinates(unit_boxes), appearance], 1).type_as(self.segment)
        return self.project(F.dropout(features, REGION_DROPOUT, applies_dropout)).relu()

    def forward(
        self,
        text: Tensor,  # [P, L + 4, d] token + segment + position embeddings
        word_visuals: Tensor,  # [P, L, d] the visual feature of each word
        image_visuals: Tensor,  # [P, d] that of the special tokens
        regions: Tensor,  # [P, regions per pair, d]
        attention_mask: Tensor,  # [P, sequence length]
        position_embeddings: nn.Module,
        apply_gate: Callable[[Tensor], Tensor] = lambda visuals: visuals,
    ) -> Tensor:
        """Return x = token + visual + segment + position, [P, L + 4 + regions per pair + 1, d]."""
        special_visuals = self.text_norm(image_visuals)[:, None]
        word_visuals = self.mask_gain * self.text_norm(word_visuals)
        visuals = torch.cat(
            [special_visuals, word_visuals, special_visuals.expand(-1, 3, -1), self.region_norm(regions)], 1
        )
        text_visuals, region_visuals = apply_gate(visuals).split([text.shape[1], regions.shape[1]], 1)
        text = text + text_visuals
        # The number of text tokens, and then the running count of tokens at each region and at [END].
        token_counts = attention_mask.cumsum(1)[:, text.shape[1] - 1 :]
        if self.has_ordered_regions:
            position_ids = token_counts[:, 1:] - 1
        else:  # as released: the regions share one position, and [END] has the next
            position_ids = token_counts[:, :1] + F.pad(torch.zeros_like(token_counts[:, 2:]), (0, 1), value=1)
        end_tokens = self.end_token.expand(text.shape[0], 1, -1)
        visual = torch.cat([self.image_token + region_visuals, end_tokens], 1)
        return torch.cat([text, visual + self.segment + position_embeddings(position_ids)], 1)
