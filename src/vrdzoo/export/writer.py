"""Writing model.onnx, which is kept only if it gives the head's scores."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from vrdzoo.data.collation import BatchBuilder
from vrdzoo.errors import InputError
from vrdzoo.export.graph import ExportGraph
from vrdzoo.export.onnx_file import MAX_BYTES, serialize_graph
from vrdzoo.export.onnx_model import OnnxModel, OnnxTransform
from vrdzoo.files import write_atomically
from vrdzoo.inference.predictor import Predictor
from vrdzoo.structures.example import Example, PairQuery, build_example

TOLERANCE = 1e-3


class SyntheticImage(NamedTuple):
    width: int
    height: int
    object_count: int


# A traced size must be above 1 and differ from the others, or torch treats it as a constant.
TRACED_IMAGE = SyntheticImage(333, 211, 5)
TRACED_PAIR_COUNT = 20
COMPARED_IMAGES = (SyntheticImage(120, 290, 3), SyntheticImage(400, 400, 2))


def write_onnx(predictor: Predictor, graph: ExportGraph, path: Path) -> float:
    """Return the largest difference between the file's scores and the head's, on synthetic images."""
    if (byte_count := sum(parameter.nbytes for parameter in graph.parameters())) > MAX_BYTES:
        raise InputError(f"its weights take {byte_count / 1e9:.1f} GB, and one ONNX file holds 2")
    metadata = graph.metadata
    axes = {name: {0: "objects"} for name in ("boxes", "labels")}
    axes |= {name: {0: "pairs"} for name in ("pairs", "queries", "crops")}
    if metadata.preprocessing and not metadata.preprocessing.size:
        axes["pixels"] = {0: "height", 1: "width"}
    inputs = _build_traced_inputs(graph)
    with write_atomically(path) as temporary_path:
        content = serialize_graph(graph.eval(), inputs, axes, metadata, predictor.backend.training_record)
        temporary_path.write_bytes(content)
        exported = OnnxModel(temporary_path).build_predictor()
        examples = [_build_synthetic_example(image, metadata.labels) for image in COMPARED_IMAGES]
        difference = max(
            float(np.abs(_score_all_pairs(predictor, x) - _score_all_pairs(exported, x)).max())
            for x in examples
        )
        if not difference <= TOLERANCE:
            raise InputError(f"ONNX Runtime's scores differ from torch's by {difference:.2g}")
    return difference


def _build_synthetic_example(image: SyntheticImage, labels: list[str]) -> Example:
    width, height, object_count = image
    rng = np.random.default_rng(object_count)
    colors = Image.fromarray(rng.integers(256, size=(9, 9, 3), dtype=np.uint8))
    boxes = np.sort(rng.uniform(0, [width, height], (object_count, 2, 2)), 1).reshape(-1, 4)
    object_labels = [labels[index] for index in rng.integers(len(labels), size=object_count)]
    return build_example(colors.resize((width, height)), boxes, object_labels)


def _build_traced_inputs(graph: ExportGraph) -> dict[str, Tensor]:
    example = _build_synthetic_example(TRACED_IMAGE, graph.metadata.labels)
    query = graph.task.build_prediction_query(example)
    rows = slice(None, None, len(query.pairs) // TRACED_PAIR_COUNT)
    query = PairQuery(
        example, query.pairs[rows], None if query.predicate_ids is None else query.predicate_ids[rows]
    )
    transform = OnnxTransform(graph.metadata, "")
    return transform.build_graph_inputs(BatchBuilder(transform).build_batch([query]), 0)


def _score_all_pairs(predictor: Predictor, example: Example) -> np.ndarray:
    task = predictor.task
    _, scores = task.get_score_table(predictor.score_query(task.build_prediction_query(example)))
    return scores[:, task.selected_ids]
