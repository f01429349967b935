"""Padding RVL-BERT's inputs to a few shapes. The sizes are those of transform.py."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vrdzoo.backbones.bert import PADDING_ID, PackedLayout
from vrdzoo.models.rvl_bert.transform import (
    Names,
    RVLBertImageInputs,
    RVLBertPairInputs,
    Sequences,
    build_sequence_mask,
)
from vrdzoo.nn.static_shapes import (
    MIN_OBJECT_ROWS,
    NetworkInputs,
    get_bucket_size,
    pad_image_features,
    pad_rows,
)

MIN_NAME_LENGTH = 4  # in tokens; nearly every label fits

type Inputs = NetworkInputs[RVLBertImageInputs, RVLBertPairInputs]


def pad_inputs(inputs: Inputs, pair_count: int) -> Inputs:
    """A padded pair refers to the first term and the first region, and is marked in `is_real_pair`."""
    images, pairs, features, text_features = inputs
    is_real_pair = torch.arange(pair_count, device=pairs.pair_boxes.device) < len(pairs.pair_boxes)
    padded_pairs = RVLBertPairInputs(pad_rows(pairs.pair_boxes, pair_count), None, None, is_real_pair)
    unused = images.region_images[:0]  # for the fields that only the transform reads
    padded_images = RVLBertImageInputs(Names(unused, unused), unused, unused, unused, None)
    if features is None or pairs.sequences is None:
        return NetworkInputs(padded_images, padded_pairs, None, pad_rows(text_features, pair_count))

    image_count = len(features.maps)
    added_images = get_bucket_size(image_count) - image_count
    box_count = get_bucket_size(len(images.region_images) - image_count, MIN_OBJECT_ROWS)

    def pad_regions(rows: Tensor) -> Tensor:
        image_rows = pad_rows(rows[:image_count], image_count + added_images)
        return torch.cat([image_rows, pad_rows(rows[image_count:], box_count)])

    padded_images = padded_images._replace(
        region_unit_boxes=pad_regions(images.region_unit_boxes),
        region_images=pad_regions(images.region_images),
    )
    if features.region_features is not None:
        features = features._replace(region_features=pad_rows(features.region_features, box_count))
    region_indices = pairs.sequences.region_indices
    shifted_indices = region_indices + added_images * (region_indices >= image_count)
    sequences = _pad_sequences(pairs.sequences._replace(region_indices=shifted_indices), pair_count)
    if text_features is not None:
        text_features = pad_rows(_pad_text_context(text_features, sequences), pair_count)
    return NetworkInputs(
        padded_images, padded_pairs._replace(sequences=sequences), pad_image_features(features), text_features
    )


def _pad_sequences(sequences: Sequences, pair_count: int) -> Sequences:
    term_count, name_length = sequences.term_token_ids.shape
    term_count = get_bucket_size(term_count, pair_count)
    added_length = get_bucket_size(name_length, MIN_NAME_LENGTH) - name_length
    token_ids = pad_rows(F.pad(sequences.term_token_ids, (0, added_length), value=PADDING_ID), term_count)
    term_indices = pad_rows(sequences.term_indices, pair_count)
    region_indices = pad_rows(sequences.region_indices, pair_count)
    mask = build_sequence_mask(token_ids[term_indices].flatten(1), region_indices)
    # The tokens come first and in order, as in `PackedLayout.from_mask`. No position reads the other rows.
    token_indices = (~mask).flatten().int().argsort(stable=True)
    return Sequences(
        term_indices,
        token_ids,
        pad_rows(sequences.term_images, term_count),
        pad_rows(sequences.term_roles, term_count),
        region_indices,
        PackedLayout(mask, token_indices),
    )


def _pad_text_context(context: Tensor, padded_sequences: Sequences) -> Tensor:
    """Lengthen each name in the states [P, 1 + roles * L + 3, d] of [CLS] names [SEP] [MASK] [SEP]."""
    names = context[:, 1:-3].unflatten(1, (padded_sequences.term_indices.shape[1], -1))  # [P, roles, L, d]
    names = F.pad(names, (0, 0, 0, padded_sequences.term_token_ids.shape[1] - names.shape[2]))
    return torch.cat([context[:, :1], names.flatten(1, 2), context[:, -3:]], 1)
