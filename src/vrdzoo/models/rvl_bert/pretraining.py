"""VL-BERT's two pretext tasks: masked words with visual clues, and masked regions with linguistic clues.

S sentences of up to L tokens, each with up to R objects. The packed sequences have T tokens in total.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from vrdzoo.backbones.bert import PADDING_ID, PackedLayout, TokenEncoder
from vrdzoo.data.collation import BatchBuilder, Collator, Stage, TrainingBatch, create_example_rng
from vrdzoo.models.rvl_bert.module import RVLBertModule
from vrdzoo.models.rvl_bert.transform import build_sequence_layout
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.example import Example, PairQuery, list_all_pairs
from vrdzoo.structures.precision import AUTOCAST_DTYPES
from vrdzoo.structures.scene import Scene, Vocabulary, build_index

MASK_PROBABILITY = 0.15
MAX_CAPTION_REGIONS = 16
# Pretraining uses VL-BERT alone, without the modules that RVL-BERT adds.
PRETRAINING_SETTINGS = {
    "mask_attention": False,
    "spatial": False,
    "classifier": "released",
    "standardise": False,
    "visual_gate": False,
    "vl_knowledge": False,
    "visual_layers": None,
}
EXPORTED_MODULES = (
    "model.backbone.",
    "model.network.bert.",
    "model.network.visual_embeddings.",
    "model.network.classifier.transform.",
)


class Sentence(NamedTuple):
    text: str
    object_indices: list[int]


class MaskedSentences(NamedTuple):
    token_ids: Tensor  # [S, L] with [MASK] at the masked words
    object_indices: Tensor  # [S, R] into the batch's objects
    is_masked_region: Tensor  # [S, R]
    layout: PackedLayout
    word_rows: Tensor  # of the masked words, among the T tokens
    region_rows: Tensor  # and of the masked regions
    word_targets: Tensor  # the token id of each masked word
    region_targets: Tensor  # the class id of each masked region


def sample_mask(is_valid: Tensor, rng: np.random.Generator) -> Tensor:
    """Select each valid position with MASK_PROBABILITY, and at least one in total."""
    random_values = torch.from_numpy(rng.random(is_valid.shape)).masked_fill(~is_valid, 1)
    return (random_values < MASK_PROBABILITY) | (random_values == random_values.min())


@dataclass
class PretrainingCollator:
    builder: BatchBuilder
    token_encoder: TokenEncoder
    class_ids: dict[str, int]
    max_phrases: int  # per image

    def __call__(self, examples: list[Example]) -> TrainingBatch:
        """Return a batch whose `pair_inputs` are `MaskedSentences`, which include the targets."""
        rng = create_example_rng(examples[0])
        queries, sentences_by_image = [], []
        for example in examples:
            if sentences := self._sample_sentences(example.scene, rng):
                queries.append(PairQuery(example, list_all_pairs(0)))
                sentences_by_image.append(sentences)
        if not queries:
            return TrainingBatch(None, None)
        batch = self.builder.build_image_batch(queries)
        batch.pair_inputs = self._mask_sentences(batch, sentences_by_image, rng)
        return TrainingBatch(batch, torch.empty(0))

    def _sample_sentences(self, scene: Scene, rng: np.random.Generator) -> list[Sentence]:
        """Return the caption, or else some of the true relations as phrases."""
        if scene.caption and scene.objects:
            return [
                Sentence(scene.caption, rng.permutation(len(scene.objects))[:MAX_CAPTION_REGIONS].tolist())
            ]
        relations = [relation for relation in scene.relations if relation.holds is not False]
        sampled = [relations[index] for index in rng.permutation(len(relations))[: self.max_phrases]]
        return [Sentence(" ".join(scene.triplet(x)), [x.subject, x.object]) for x in sampled]

    def _mask_sentences(
        self, batch: Batch, sentences_by_image: list[list[Sentence]], rng: np.random.Generator
    ) -> MaskedSentences:
        token_ids = self.token_encoder([x.text for sentences in sentences_by_image for x in sentences])
        offsets = accumulate(batch.object_counts, initial=0)
        object_lists = [
            torch.tensor(sentence.object_indices) + offset
            for sentences, offset in zip(sentences_by_image, offsets, strict=False)
            for sentence in sentences
        ]
        object_indices = pad_sequence(object_lists, batch_first=True, padding_value=PADDING_ID)
        is_masked_word = sample_mask(token_ids != PADDING_ID, rng)
        is_masked_region = sample_mask(object_indices != PADDING_ID, rng)
        layout = build_sequence_layout(token_ids, object_indices)
        # Pad both masks to the full sequence, [CLS] words [SEP] [MASK] [SEP] regions [END].
        word_positions = F.pad(is_masked_word, (1, object_indices.shape[1] + 4))
        region_positions = F.pad(is_masked_region, (token_ids.shape[1] + 4, 1))
        class_ids = torch.tensor([self.class_ids[label] for label in batch.labels])
        return MaskedSentences(
            token_ids=token_ids.masked_fill(is_masked_word, self.token_encoder.tokenizer.mask_token_id),
            object_indices=object_indices.clamp(min=0),
            is_masked_region=is_masked_region,
            layout=layout,
            word_rows=layout.packed_rows[word_positions],
            region_rows=layout.packed_rows[region_positions],
            word_targets=token_ids[is_masked_word],
            region_targets=class_ids[object_indices[is_masked_region]],
        )


class PretrainingModule(RVLBertModule):
    """Its checkpoint initializes an `RVLBertModule`, as VL-BERT's does."""

    name = "rvl_bert"

    def __init__(self, vocabulary: Vocabulary, **options: Any) -> None:
        super().__init__(Vocabulary(vocabulary.objects, ()), **options | PRETRAINING_SETTINGS)
        # As in the released model, the classifier's transform is that of BERT's masked-word head.
        word_head = self.hub.load_transformer(self.settings.bert, "BertForMaskedLM").cls.predictions
        classifier = self.network.classifier
        classifier.transform[0].load_state_dict(word_head.transform.dense.state_dict())
        classifier.transform[2].load_state_dict(word_head.transform.LayerNorm.state_dict())
        classifier.out.requires_grad_(False)
        self.word_bias = nn.Parameter(word_head.bias.data.clone())
        width = self.network.bert.width
        self.region_head = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.Linear(width, len(vocabulary.objects))
        )

    def build_collator(self, stage: Stage) -> Collator:
        builder = self.build_batch_builder(AUTOCAST_DTYPES.get(self.trainer.precision))
        class_ids = build_index(self.vocabulary.objects)
        return PretrainingCollator(builder, self.token_encoder, class_ids, self.settings.max_positives)

    def loss(self, batch: Batch, targets: Tensor) -> Tensor:
        sentences: MaskedSentences = batch.pair_inputs
        states = self._encode_sentences(batch, sentences)  # [T, d]
        word_states = self.network.classifier.transform[:3](states[sentences.word_rows])  # without dropout
        word_embeddings = self.network.bert.net.embeddings.word_embeddings.weight
        word_loss = F.cross_entropy(
            F.linear(word_states, word_embeddings, self.word_bias), sentences.word_targets
        )
        region_loss = F.cross_entropy(
            self.region_head(states[sentences.region_rows]), sentences.region_targets
        )
        self.log_dict({"train/words": word_loss, "train/regions": region_loss}, batch_size=len(batch.photos))
        return word_loss + region_loss

    def build_initialization(self) -> dict[str, Any]:
        """Return a checkpoint without the pretext heads, marked as holding visual-linguistic weights."""
        checkpoint = self.checkpoint()
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {key: weights[key] for key in weights if key.startswith(EXPORTED_MODULES)}
        checkpoint["settings"]["vl_knowledge"] = True
        return checkpoint

    def _encode_sentences(self, batch: Batch, sentences: MaskedSentences) -> Tensor:
        assert self.backbone
        bert, visual_embeddings = self.network.bert, self.network.visual_embeddings
        visible_regions = self.model.encode_images(batch).region_embeddings
        unit_boxes = batch.image_inputs.region_unit_boxes
        zero_appearance = unit_boxes.new_zeros(len(unit_boxes), self.backbone.channels)
        masked_regions = visual_embeddings.embed_regions(zero_appearance, unit_boxes, applies_dropout=True)
        region_indices = len(batch.photos) + sentences.object_indices  # the images come first
        regions = torch.where(
            sentences.is_masked_region[..., None],
            masked_regions[region_indices],
            visible_regions[region_indices],
        )
        image_visuals = visible_regions[batch.image_of[sentences.object_indices[:, 0]]]
        embedded = visual_embeddings(
            bert.embed_phrases(sentences.token_ids),
            image_visuals[:, None].expand(-1, sentences.token_ids.shape[1], -1),
            image_visuals,
            regions,
            sentences.layout.attention_mask,
            bert.net.embeddings.position_embeddings,
        )
        return bert(embedded, sentences.layout)
