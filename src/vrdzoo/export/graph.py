"""A head as one graph for one image, with its backbone and a fixed vocabulary. `export` traces it.

N objects, P pairs, K exported predicates.
"""

import torch
from torch import Tensor, nn

from vrdzoo.errors import InputError
from vrdzoo.export.onnx_file import Decoding, Metadata
from vrdzoo.export.operators import OnnxOperatorMode
from vrdzoo.inference.predictor import Predictor
from vrdzoo.structures.batch import Batch, map_tensors
from vrdzoo.tasks.factory import TASK_SETTINGS
from vrdzoo.training.module import RelationModule
from vrdzoo.training.network_head import NetworkHead

CHUNKS_PER_RUN = 4  # each run repeats the backbone's work, so it takes more pairs than a torch chunk


def validate_exportable(head: RelationModule, path: object) -> None:
    if not vars(type(head)).get("supports_onnx"):
        raise InputError(
            f"{path} holds a {head.name} head, which has no ONNX form. "
            "Use it with `vrdzoo predict`, or export another head, such as rvl_bert, lpga or onepass."
        )


class ExportGraph(nn.Module):
    """Runs the head's own transform, feature extractors and network, without the feature cache."""

    logit_columns: Tensor
    head_predicate_ids: Tensor

    def __init__(self, predictor: Predictor, labels: list[str]) -> None:
        super().__init__()
        head, head_task = predictor.backend, predictor.task
        assert isinstance(head, NetworkHead)
        self.model = head.model
        transform = head.build_batch_builder(None, head_task).transform
        assert transform
        self.transform = transform
        self.label_tensors = transform.encode_labels(labels)

        predicate_ids = head_task.list_required_ids()
        self.task = head_task.replace_predicates([head_task.predicates[index] for index in predicate_ids])
        self.exported_count = len(head_task.selected_ids)
        self.register_buffer("head_predicate_ids", torch.tensor(predicate_ids))
        background_count = int(head_task.has_background)
        columns = [0] * background_count + [background_count + index for index in predicate_ids]
        self.register_buffer("logit_columns", torch.tensor(columns))

        extractors = [x for x in (self.model.image_extractor, self.model.pair_extractor) if x]
        decoding = Decoding(
            settings={name: getattr(head.settings, name) for name in TASK_SETTINGS},
            trained=dict(zip(head.vocabulary.predicates, head.predicate_counts.tolist(), strict=True)),
            columns=list(self.task.predicates),
            penalty=head.compute_balance_penalty(head_task)[predicate_ids].tolist(),
        )
        pair_limits = [extractor.max_onnx_pairs for extractor in extractors if extractor.max_onnx_pairs]
        self.metadata = Metadata(
            head=head.name,
            task=head.vocabulary.task,
            labels=labels,
            predicates=decoding.columns[: self.exported_count],
            preprocessing=next(iter(self.model.list_preprocessings()), None),
            max_pairs=min(pair_limits, default=CHUNKS_PER_RUN * head.chunk),
            max_objects=head.max_onnx_objects,
            decoding=decoding,
        )

    def forward(
        self,
        size: Tensor,  # [2] the image's width and height
        boxes: Tensor,  # [N, 4] in its pixels
        labels: Tensor,  # [N] indices into the exported labels
        pairs: Tensor,  # [P, 2]
        queries: Tensor | None = None,  # [P] indices into the K predicates, for true/false data
        pixels: Tensor | None = None,  # [height, width, 3]
        crops: Tensor | None = None,  # [P, height, width, 3]
    ) -> tuple[Tensor, Tensor]:
        """Return the scores, [P, K] or with `queries` [P], and the logits."""
        model = self.model
        head_queries = None if queries is None else self.head_predicate_ids[queries]
        batch = Batch(
            [], [boxes.shape[0]], size[None], [], boxes, torch.zeros_like(labels), pairs, head_queries
        )
        images = crops if pixels is None else pixels[None]
        with OnnxOperatorMode():
            label_tensors = map_tensors(self.label_tensors, lambda table: table[labels])
            batch.image_inputs = self.transform.build_image_inputs(batch, label_tensors)
            batch.pair_inputs = self.transform.build_pair_inputs(batch)
            image_features = (
                model.image_extractor.trace_features(batch, images) if model.image_extractor else None
            )
            pair_features = (
                model.pair_extractor.trace_features(batch, images) if model.pair_extractor else None
            )
            logits = model.network(batch.image_inputs, batch.pair_inputs, image_features, pair_features)
        logits = logits[:, self.logit_columns]
        probabilities = self.task.decode(logits, queries, logits.new_zeros(()))
        return self.task.combine_probabilities(probabilities, self.exported_count), logits
