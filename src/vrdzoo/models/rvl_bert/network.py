"""RVL-BERT (Chiou et al., 2021, Figure 2), from the backbone's features to logits.

B images, R regions, P pairs, M terms of up to L tokens (see transform.py), and d is BERT's width.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vrdzoo.backbones.bert import Bert
from vrdzoo.backbones.regions import CAFFE_RESNET, MAP_GRID
from vrdzoo.backbones.siglip import Patches
from vrdzoo.models.rvl_bert.embeddings import VisualEmbeddings
from vrdzoo.models.rvl_bert.layers import Classifier, MaskAttention, ProjectedMaps, SpatialModule
from vrdzoo.models.rvl_bert.padding import Inputs, pad_inputs
from vrdzoo.models.rvl_bert.settings import Settings
from vrdzoo.models.rvl_bert.transform import RVLBertImageInputs, RVLBertPairInputs, Sequences
from vrdzoo.nn.chunking import map_chunks
from vrdzoo.nn.features import ImageFeatures
from vrdzoo.nn.network import RelationNetwork
from vrdzoo.nn.pooling import align_boxes
from vrdzoo.nn.prompt_similarity import PromptSimilarity, encode_patches
from vrdzoo.nn.visual_gate import VisualGate
from vrdzoo.structures.batch import ImageFlags

MASK_CHUNK_SIZE = 256
GPU_MASK_CHUNK_SIZE = 2048
GATE_RATE = 10


class Encoded(NamedTuple):
    region_embeddings: Tensor  # [R, d] z
    projected_maps: ProjectedMaps | None  # for mask attention
    patches: Patches | None
    flags: ImageFlags | None


class Outputs(NamedTuple):
    logits: Tensor  # [P, classes]
    masks: Tensor | None  # [P, roles, 196]
    has_pixels: Tensor | None = None  # [P] in training; false for the pairs of a placeholder image


class RVLBert(RelationNetwork[RVLBertImageInputs, RVLBertPairInputs, Encoded | None, Outputs]):
    """`visual_channels` is 0 without pixels."""

    def __init__(
        self,
        settings: Settings,
        bert: Bert,
        visual_channels: int,
        class_count: int,
        role_count: int,
        prompt_similarity: PromptSimilarity | None = None,
    ) -> None:
        super().__init__()
        self.prompt_similarity = prompt_similarity
        self.bert = bert
        # The first layers read only the words, and the image enters after them.
        self.text_layer_count = max(0, bert.layer_count - (settings.visual_layers or bert.layer_count))
        # ImageNet features are small relative to the coordinate embedding that they are concatenated with.
        self.normalizes_features = settings.backbone != CAFFE_RESNET
        self.has_region_dropout = settings.frozen_dropout or not settings.vl_knowledge
        self.attention = None
        if visual_channels:
            self.visual_embeddings = VisualEmbeddings(visual_channels, bert.width, settings)
            # Without visual-linguistic weights, nothing here is pretrained, so it must train.
            self.visual_embeddings.requires_grad_(not settings.vl_knowledge)
            if settings.mask_attention:
                self.attention = MaskAttention(
                    visual_channels,
                    bert.width,
                    role_count,
                    settings.mask_form == "released",
                    settings.mask_width,
                )
        self.visual_gate = VisualGate(GATE_RATE) if visual_channels and settings.visual_gate else None
        dropout = settings.dropout if settings.classifier == "released" else 0.0
        self.spatial = (
            SpatialModule(bert.width, dropout, settings.relative_boxes) if settings.spatial else None
        )
        self.classifier = Classifier(bert.width, class_count, settings)

    def encode(self, inputs: RVLBertImageInputs, features: ImageFeatures | None) -> Encoded | None:
        if features is None:
            return None
        maps, region_features = self._pool_regions(inputs, features._replace(maps=features.maps.float()))
        appearance = torch.cat([maps.mean(1), region_features.float()])  # [R, channels]
        if self.normalizes_features:
            maps = F.layer_norm(maps, maps.shape[-1:])
            appearance = F.layer_norm(appearance, appearance.shape[-1:])
        region_embeddings = self.visual_embeddings.embed_regions(
            appearance, inputs.region_unit_boxes, self.training and self.has_region_dropout
        )
        projected_maps = None
        if self.attention is not None:
            projected_maps = self.attention.project_maps(maps.type_as(self.visual_embeddings.segment))
        return Encoded(
            region_embeddings,
            projected_maps,
            encode_patches(self.prompt_similarity, features),
            features.flags,
        )

    def score(self, encoded: Encoded | None, inputs: RVLBertPairInputs, features: Tensor | None) -> Outputs:
        """`features` come from the `PhraseExtractor`: the text layers' residual, or without pixels h_so."""
        sequences = inputs.sequences
        if encoded is None or sequences is None:
            assert features is not None
            mask_states, masks = features, None
        else:
            mask_states, masks = self._run_bert(encoded, sequences, features)
        spatial = None if self.spatial is None else self.spatial(inputs.pair_boxes)
        logits = self.classifier(
            mask_states.type_as(self.classifier.out.weight), spatial, inputs.is_real_pair
        )
        if encoded is None or sequences is None:
            return Outputs(logits, masks)
        image_indices = sequences.term_images[sequences.term_indices[:, 0]]
        if self.prompt_similarity is not None:
            logits = logits + self.prompt_similarity(encoded.patches, image_indices, inputs.pair_boxes)
        has_pixels = None if encoded.flags is None else encoded.flags.has_pixels[image_indices]
        return Outputs(logits, masks, has_pixels)

    def get_logits(self, outputs: Outputs) -> Tensor:
        return outputs.logits

    def pad_inputs(self, inputs: Inputs, pair_count: int) -> Inputs | None:
        """With more layers on the image, BERT keeps a GPU busy. A batch norm would see the padding."""
        has_batch_norm = self.attention is not None and isinstance(self.attention.activation, nn.BatchNorm1d)
        has_many_layers = inputs.image_features and self.bert.layer_count - self.text_layer_count > 1
        if has_many_layers or (has_batch_norm and self.training):
            return None
        return pad_inputs(inputs, pair_count)

    def _pool_regions(self, inputs: RVLBertImageInputs, features: ImageFeatures) -> tuple[Tensor, Tensor]:
        """Return the images' maps [B, 196, channels] and the other regions' vectors [R - B, channels]."""
        if features.region_features is not None:  # res5 has pooled them
            return features.maps, features.region_features
        image_count = features.maps.shape[0]
        boxes, images = inputs.region_unit_boxes, inputs.region_images
        vectors = align_boxes(features, boxes[image_count:], images[image_count:], grid=1, sampling_ratio=4)
        maps = align_boxes(features, boxes[:image_count], images[:image_count], MAP_GRID)
        return maps.flatten(2).mT, vectors.flatten(1)

    def _run_bert(
        self, encoded: Encoded, sequences: Sequences, text_context: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return h_so [P, d], the state of [MASK] after the words and the regions; and the masks."""
        term_indices = sequences.term_indices
        image_embeddings = encoded.region_embeddings[sequences.term_images]  # [M, d]
        term_visuals, masks = image_embeddings, None
        if self.attention is not None:
            attend = partial(self.attention, encoded.projected_maps)
            term_words = self.bert.sum_word_embeddings(sequences.term_token_ids)
            chunk_size = GPU_MASK_CHUNK_SIZE if term_words.is_cuda else MASK_CHUNK_SIZE
            chunks = map_chunks(attend, chunk_size, sequences.term_roles, sequences.term_images, term_words)
            term_masks, term_visuals = (torch.cat(outputs) for outputs in zip(*chunks, strict=True))
            masks = term_masks[term_indices]
        token_ids = sequences.term_token_ids[term_indices].flatten(1)  # [P, roles * L]
        token_terms = term_indices[..., None].expand(-1, -1, sequences.term_token_ids.shape[1]).flatten(1)

        def apply_gate(visuals: Tensor) -> Tensor:
            image_indices = sequences.term_images[term_indices[:, 0]]
            return self.visual_gate(visuals, encoded.flags, image_indices) if self.visual_gate else visuals

        embedded = self.visual_embeddings(
            self.bert.embed_phrases(token_ids),
            term_visuals[token_terms],
            image_embeddings[term_indices[:, 0]],
            encoded.region_embeddings[sequences.region_indices],
            sequences.layout.attention_mask,
            self.bert.net.embeddings.position_embeddings,
            apply_gate,
        )
        if text_context is not None:  # the regions and [END] have none
            text_context = F.pad(text_context, (0, 0, 0, sequences.region_indices.shape[1] + 1))
        mask_position = token_ids.shape[1] + 2
        visual_layers = slice(self.text_layer_count, None)
        return self.bert(embedded, sequences.layout, mask_position, visual_layers, text_context), masks
