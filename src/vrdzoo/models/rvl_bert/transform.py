"""RVL-BERT's inputs: each distinct region, term and phrase once, and each pair's indices into them.

B images, N objects, P pairs. The R regions are the B images, then the N objects, then any union boxes.
A role is subject, predicate (for true/false data only) or object, and each name has up to L tokens.
A term is a name in one role and one image; the pairs share M terms and Q phrases.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vrdzoo.backbones.bert import PADDING_ID, PackedLayout, TokenEncoder, mask_phrase_tokens
from vrdzoo.data.transform import Transform
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.boxes import compute_union
from vrdzoo.structures.scene import build_index

UNION_MARGIN = 10  # in original pixels on each side, as in the released code


class Names(NamedTuple):
    name_ids: Tensor  # [...] equal for equal names
    token_ids: Tensor  # [..., L] padded with PADDING_ID


class RVLBertImageInputs(NamedTuple):
    labels: Names  # [N]
    region_boxes: Tensor  # [R, 4] in pixels
    region_unit_boxes: Tensor  # [R, 4]
    region_images: Tensor  # [R]
    union_indices: Tensor | None  # [P] each pair's union among the union boxes; None without them


class Phrases(NamedTuple):
    token_ids: Tensor  # [Q, roles * L] the concatenated names of a pair
    phrase_indices: Tensor  # [P] into the Q


class Sequences(NamedTuple):
    """The sequence [CLS] names [SEP] [MASK] [SEP] regions [END] of each pair."""

    term_indices: Tensor  # [P, roles] into the M terms
    term_token_ids: Tensor  # [M, L]
    term_images: Tensor  # [M]
    term_roles: Tensor  # [M]
    region_indices: Tensor  # [P, regions per pair] into the R regions
    layout: PackedLayout


class RVLBertPairInputs(NamedTuple):
    pair_boxes: Tensor  # [P, 2, 4] as fractions of the image
    phrases: Phrases | None  # None: no layer of BERT reads the text alone
    sequences: Sequences | None  # None: no pixels
    is_real_pair: Tensor | None = None  # [P] false for padding; None: there is none


@dataclass
class RVLBertTransform(Transform[Names, RVLBertImageInputs, RVLBertPairInputs]):
    token_encoder: TokenEncoder
    predicates: Names | None  # [K]; None unless a query has a predicate
    uses_phrases: bool
    uses_regions: bool
    uses_unions: bool  # a pair's sequence has its union box
    uses_image_region: bool  # and the full image, as in the released code

    def encode_labels(self, labels: Sequence[str]) -> Names:
        return encode_names(labels, self.token_encoder)

    def build_image_inputs(self, batch: Batch, label_tensors: Names) -> RVLBertImageInputs:
        boxes = [F.pad(batch.image_sizes, (2, 0)), batch.boxes]
        images = [torch.arange(batch.image_sizes.shape[0]), batch.image_of]
        union_indices = None
        if self.uses_unions:  # a pair and its reverse share one
            object_count = batch.boxes.shape[0]
            pair_keys = batch.pairs.amin(1) * object_count + batch.pairs.amax(1)
            union_keys, union_indices = pair_keys.unique(return_inverse=True)
            first_objects = union_keys // object_count
            second_objects = union_keys - first_objects * object_count  # ONNX has no % of a dynamic size
            margin = torch.tensor([-1, -1, 1, 1]) * UNION_MARGIN
            boxes.append(compute_union(batch.boxes[first_objects], batch.boxes[second_objects]) + margin)
            images.append(batch.image_of[first_objects])
        region_boxes = torch.cat(boxes)
        region_images = torch.cat(images)
        unit_boxes = (region_boxes / batch.image_sizes[region_images].tile(2)).clamp(0, 1)
        return RVLBertImageInputs(label_tensors, region_boxes, unit_boxes, region_images, union_indices)

    def build_pair_inputs(self, batch: Batch) -> RVLBertPairInputs:
        names = self._gather_pair_names(batch)
        return RVLBertPairInputs(
            batch.unit_boxes[batch.pairs],
            _deduplicate_phrases(names) if self.uses_phrases else None,
            self._build_sequences(batch, names) if self.uses_regions else None,
        )

    def _gather_pair_names(self, batch: Batch) -> Names:
        """Return the names of each pair, [P, roles]."""
        labels: Names = batch.image_inputs.labels
        names = Names(labels.name_ids[batch.pairs], labels.token_ids[batch.pairs])
        if self.predicates is None:
            return names
        length = max(labels.token_ids.shape[1], self.predicates.token_ids.shape[1])
        label_tokens, predicate_tokens = (
            F.pad(token_ids, (0, length - token_ids.shape[-1]), value=PADDING_ID)
            for token_ids in (names.token_ids, self.predicates.token_ids[batch.queries])
        )
        name_ids = [names.name_ids[:, 0], self.predicates.name_ids[batch.queries], names.name_ids[:, 1]]
        token_ids = [label_tokens[:, 0], predicate_tokens, label_tokens[:, 1]]
        return Names(torch.stack(name_ids, 1), torch.stack(token_ids, 1))

    def _build_sequences(self, batch: Batch, names: Names) -> Sequences:
        role_count = names.name_ids.shape[1]
        pair_images = batch.image_of[batch.pairs[:, 0]]
        images, roles = torch.broadcast_tensors(pair_images[:, None], torch.arange(role_count))  # [P, roles]
        term_keys = (images * (names.name_ids.amax((0, 1)) + 1) + names.name_ids) * role_count + roles
        term_rows, term_indices = _find_distinct_rows(term_keys.flatten())

        image_count = batch.image_sizes.shape[0]
        regions = list((image_count + batch.pairs).unbind(1))
        if self.uses_unions:
            union_indices = batch.image_inputs.union_indices[batch.pair_slice]
            regions.insert(1, image_count + batch.boxes.shape[0] + union_indices)
        if self.uses_image_region:
            regions.insert(0, pair_images)
        region_indices = torch.stack(regions, 1)
        return Sequences(
            term_indices.view(-1, role_count),
            names.token_ids.flatten(0, 1)[term_rows],
            images.flatten()[term_rows],
            roles.flatten()[term_rows],
            region_indices,
            build_sequence_layout(names.token_ids.flatten(1), region_indices),
        )


def encode_names(names: Sequence[str], token_encoder: TokenEncoder) -> Names:
    distinct_names = list(dict.fromkeys(names))
    ids_by_name = build_index(distinct_names)
    name_ids = torch.tensor([ids_by_name[name] for name in names])
    return Names(name_ids, token_encoder(distinct_names)[name_ids])


def build_sequence_layout(token_ids: Tensor, region_indices: Tensor) -> PackedLayout:
    """Return the layout of [CLS] tokens [SEP] [MASK] [SEP] regions [END]. Both inputs may be padded."""
    return PackedLayout.from_mask(build_sequence_mask(token_ids, region_indices))


def build_sequence_mask(token_ids: Tensor, region_indices: Tensor) -> Tensor:
    region_mask = F.pad(region_indices != PADDING_ID, (0, 1), value=True)
    return torch.cat([mask_phrase_tokens(token_ids), region_mask], 1)


def _deduplicate_phrases(names: Names) -> Phrases:
    name_count = names.name_ids.amax((0, 1)) + 1
    phrase_keys = torch.zeros_like(names.name_ids[:, 0])
    for role_name_ids in names.name_ids.unbind(1):
        phrase_keys = phrase_keys * name_count + role_name_ids
    phrase_rows, phrase_indices = _find_distinct_rows(phrase_keys)
    return Phrases(names.token_ids.flatten(1)[phrase_rows], phrase_indices)


def _find_distinct_rows(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return one row of `keys` for each distinct key, and each row's index among the distinct keys."""
    distinct_keys, inverse = keys.unique(return_inverse=True)
    # The ONNX export needs these bounds. Without the second, the bound that it infers for tokens overflows.
    torch._check(distinct_keys.shape[0] > 0)
    torch._check(distinct_keys.shape[0] < 2**31)
    return torch.zeros_like(distinct_keys).scatter(0, inverse, torch.arange(keys.shape[0])), inverse
