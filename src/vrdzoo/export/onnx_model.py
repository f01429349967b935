"""An exported file as the backend of a `Predictor`: ONNX Runtime computes the logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from vrdzoo.backbones.cache import DEFAULT_CACHE_GB, FeatureCache
from vrdzoo.backbones.preprocessing import Preprocessing, choose_map_function, crop_image, decode_image
from vrdzoo.data.collation import BatchBuilder
from vrdzoo.data.transform import Transform
from vrdzoo.errors import InputError, format_truncated_list, validate_settings
from vrdzoo.export.onnx_file import Metadata, open_session, read_training_record, run_session
from vrdzoo.files import AnyPath
from vrdzoo.inference.api import PredictMixin
from vrdzoo.structures.batch import Batch
from vrdzoo.structures.boxes import compute_union
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.precision import parse_precision
from vrdzoo.structures.scene import Vocabulary, build_index
from vrdzoo.tasks.base import Task
from vrdzoo.tasks.factory import build_task
from vrdzoo.training.settings import HeadSettings


class OnnxImageInputs(NamedTuple):
    label_ids: Tensor  # [N]
    pixels: list[Tensor]  # each image as uint8 [height, width, 3], if the graph takes full images


@dataclass
class OnnxTransform(Transform[Tensor, OnnxImageInputs, None]):
    """Builds the graph's inputs. `file_name` is for error messages."""

    metadata: Metadata
    file_name: str

    def encode_labels(self, labels: Sequence[str]) -> Tensor:
        _validate_names(self.file_name, "labels", labels, self.metadata.labels)
        label_ids = build_index(self.metadata.labels)
        return torch.tensor([label_ids[label] for label in labels])

    def build_image_inputs(self, batch: Batch, label_tensors: Tensor) -> OnnxImageInputs:
        if (object_count := max(batch.object_counts)) > self.metadata.max_objects:
            raise InputError(
                f"{object_count} objects, but {self.file_name} accepts {self.metadata.max_objects} "
                "per image. Use the checkpoint that it was exported from."
            )
        preprocessing = self.metadata.preprocessing
        if preprocessing is None or preprocessing.crops:
            return OnnxImageInputs(label_tensors, [])

        def load_pixels(image: LazyImage) -> Tensor:
            return decode_image(image, preprocessing.compute_size(image.size()), allows_reduced_jpeg=False)

        map_function = choose_map_function(batch.photos)
        return OnnxImageInputs(label_tensors, list(map_function(load_pixels, batch.photos)))

    def build_pair_inputs(self, batch: Batch) -> None:
        """The graph takes one image at a time, so `build_graph_inputs` selects its pairs."""

    def build_graph_inputs(self, batch: Batch, image_index: int) -> dict[str, Tensor]:
        is_image_object = batch.image_of == image_index
        is_image_pair = is_image_object[batch.pairs[:, 0]]
        pairs = batch.pairs[is_image_pair]
        inputs = {
            "size": batch.image_sizes[image_index],
            "boxes": batch.boxes[is_image_object],
            "labels": batch.image_inputs.label_ids[is_image_object],
            "pairs": pairs - sum(batch.object_counts[:image_index]),
        }
        if batch.queries is not None:
            inputs["queries"] = batch.queries[is_image_pair]
        preprocessing = self.metadata.preprocessing
        if preprocessing and preprocessing.crops and preprocessing.size:
            image = batch.photos[image_index].open()
            unions = compute_union(*batch.unit_boxes[pairs].unbind(1)).tolist()
            inputs["crops"] = torch.stack([crop_image(image, box, preprocessing.size) for box in unions])
        elif preprocessing:
            inputs["pixels"] = batch.image_inputs.pixels[image_index]
        return inputs


class OnnxModel(PredictMixin):
    """A file that `vrdzoo export` wrote. It has a head's `predict` and `balance`, and runs on the CPU."""

    name = "onnx"
    is_open_vocabulary: ClassVar[bool] = False
    benefits_from_cpu_bf16 = False
    dtype = torch.float32

    def __init__(
        self,
        path: AnyPath,
        pixels: bool | None = None,
        precision: str | int = "auto",
        cache: AnyPath | None = None,
        cache_gb: float = DEFAULT_CACHE_GB,
    ) -> None:
        self.path = Path(path).expanduser()
        self.session, self.metadata = open_session(self.path)
        self.pixels = self.metadata.preprocessing is not None
        if pixels is False and self.pixels:
            raise InputError(f"{path} was exported with pixels and needs them. Omit pixels=false.")
        decoding = self.metadata.decoding
        validate_settings(decoding.settings, HeadSettings, str(path))
        self.vocabulary = Vocabulary(tuple(self.metadata.labels), tuple(decoding.trained), self.metadata.task)
        task = build_task(self.vocabulary, decoding.settings)
        self.task = task.replace_predicates(decoding.columns).select_predicates(self.metadata.predicates)
        self.predicate_counts = torch.tensor(list(decoding.trained.values()))
        self.training_record = read_training_record(self.session)
        self.pair_chunk_size = self.metadata.max_pairs
        self.transform = OnnxTransform(self.metadata, str(path))
        self.precision = parse_precision(precision)  # these three apply to the detector
        self.cache = FeatureCache(cache, cache_gb)
        self.device = torch.device("cpu")

    def to(self, device: torch.device | str) -> Self:
        """Choose the detector's device. The graph itself always runs on the CPU."""
        self.device = torch.device(device)
        return self

    def select_predicates(self, names: list[str]) -> Task:
        _validate_names(self.path, "predicates", names, self.metadata.predicates)
        return self.task.select_predicates(names)

    def build_batch_builder(self, autocast: torch.dtype | None, task: Task | None = None) -> BatchBuilder:
        return BatchBuilder(self.transform)

    def list_preprocessings(self) -> list[Preprocessing]:
        return [self.metadata.preprocessing] if self.metadata.preprocessing else []

    def iterate_logits(self, batch: Batch) -> Iterator[tuple[Batch, Tensor]]:
        for chunk in BatchBuilder().split_pairs(batch, self.pair_chunk_size):
            host_chunk = chunk.host_batch or chunk
            image_indices = host_chunk.image_of[host_chunk.pairs[:, 0]].unique()  # pairs are sorted by image
            logits = [
                run_session(self.session, self.transform.build_graph_inputs(host_chunk, image_index))
                for image_index in image_indices.tolist()
            ]
            yield chunk, torch.cat(logits).to(self.device)

    def compute_balance_penalty(self, task: Task) -> Tensor:
        return torch.tensor(self.metadata.decoding.penalty, device=self.device)

    def get_object_scorer(self) -> None:
        """The object classifier is not exported."""

    def save_pretrained(self, *arguments: object, **options: object) -> NoReturn:
        raise InputError(f"{self.path} can only predict. Load the checkpoint that it was exported from.")


def _validate_names(path: AnyPath, kind: str, names: Sequence[str], exported_names: list[str]) -> None:
    if unknown_names := sorted(set(names) - set(exported_names)):
        raise InputError(
            f"{path} was exported without {format_truncated_list(list(map(repr, unknown_names)))}. Use its "
            f"{kind} ({format_truncated_list(exported_names, 20)}), or export it again with {kind}=[...]."
        )
