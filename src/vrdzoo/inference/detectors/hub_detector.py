"""Object detectors from the Hugging Face Hub, for images without annotated boxes."""

import inspect
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms

from vrdzoo.backbones.padding import PaddedImages, iterate_padded_batches, mask_padding
from vrdzoo.backbones.preprocessing import choose_map_function, convert_to_tensor
from vrdzoo.backbones.pretrained import fold_batch_norms, replace_convolutions
from vrdzoo.errors import InputError
from vrdzoo.inference.detectors.autocast import AutocastModule
from vrdzoo.inference.detectors.base import DetectionSource
from vrdzoo.inference.detectors.preprocessing import DetectorPreprocessor
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.batch import start_host_copy
from vrdzoo.structures.cuda_graphs import GraphCache, uses_static_shapes
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.precision import Precision, disable_autocast, disable_tf32
from vrdzoo.structures.scene import Object, clean_label

DETR = "facebook/detr-resnet-50"
DEFAULT_DETECTOR = f"{DETR}:576"  # the same recall as at DETR's published size of 800, in half the time
NMS_IOU_THRESHOLD = 0.6  # without NMS, an object that is detected twice would be related to itself
BATCH_SIZE = 8  # on a GPU
RESNET_PATTERN = re.compile(r"resnet(\d|$)")
DEFAULT_LONGEST_EDGE = 1333  # of the input of common detectors
SHORTEST_EDGE_RANGE = range(64, 2001)  # the valid values of SIZE in NAME:SIZE

# The indices of a batch's images, and a function that waits for their queries.
type PendingBatch = tuple[tuple[int, ...], Callable[[], Tensor]]


def parse_detector_name(detector: object) -> tuple[str, int | None]:
    """Split NAME:SIZE into the model's name and the shortest edge to resize images to (None if absent)."""
    match = re.fullmatch(r"(?P<name>.+):(?P<size>[0-9]{1,9})", str(detector))
    if not match or Path(str(detector)).expanduser().exists():  # a local path may contain a colon
        return str(detector), None
    return match["name"], int(match["size"])


class Detector(DetectionSource):
    """A `transformers` model that predicts a box and class logits for each of its queries.

    Args:
        hub: Loads the model and its image processor.
        detector: A Hub name or a local directory, optionally followed by :SIZE.
        auto_class: The name of the `transformers` auto class that loads the model.
        threshold: The minimum confidence of a detection.
        precision: Except with "32", a large JPEG may be decoded at a reduced size.
    """

    default_threshold: float
    class_names: dict[int, str]  # by class id; detections of any other class are dropped
    supports_padding = False  # images of different sizes can share a batch, with unchanged detections

    def __init__(
        self, hub: Hub, detector: str, auto_class: str, threshold: float, precision: Precision
    ) -> None:
        super().__init__(detector, threshold)
        model_name, shortest_edge = parse_detector_name(detector)
        self.min_decoded_size = None if precision == "32" else max(DEFAULT_LONGEST_EDGE, shortest_edge or 0)
        try:
            self.model = hub.load_transformer(model_name, auto_class)
            self.processor = hub.load_pretrained(model_name, "AutoImageProcessor")
        except InputError as error:
            raise InputError(f"{error} It must be an object detector, such as {DETR}.") from error
        if shortest_edge is not None:
            self._set_shortest_edge(model_name, shortest_edge)
        self.preprocessor = DetectorPreprocessor(self.processor)
        self.graphs = GraphCache()
        self._started: tuple[list[LazyImage], list[PendingBatch]] = ([], [])

    def _set_shortest_edge(self, model_name: str, shortest_edge: int) -> None:
        """Set the processor's shortest edge, and scale its longest edge in proportion."""
        if shortest_edge not in SHORTEST_EDGE_RANGE:
            raise InputError(
                f"{model_name} takes a size of {SHORTEST_EDGE_RANGE[0]} to {SHORTEST_EDGE_RANGE[-1]}. "
                f"Remove :{shortest_edge} from its name."
            )
        size = self.processor.size
        has_fixed_padding = getattr(self.processor, "pad_size", None)
        if has_fixed_padding or not (size.shortest_edge and size.longest_edge):
            raise InputError(f"{model_name} has a fixed input size. Remove :{shortest_edge} from its name.")
        size.longest_edge = size.longest_edge * shortest_edge // size.shortest_edge
        size.shortest_edge = shortest_edge

    @property
    def labels(self) -> list[str]:
        return list(self.class_names.values())

    def __call__(
        self, examples: Sequence[Example], device: torch.device, on_true_boxes: bool = False
    ) -> list[list[Object]]:
        """Return each image's objects, the most confident first, with boxes rounded to 0.1 pixels.

        Rounding comes last, because `limit_detections` recognises the boxes of one query by exact equality.
        """
        detections = super().__call__(examples, device, on_true_boxes)
        return [list(map(round_box, objects)) for objects in detections]

    def start_detection(self, examples: Sequence[Example], device: torch.device) -> None:
        """Queue a GPU's work on preloaded images, so that the host can do other work meanwhile."""
        images = [example.photo for example in examples]
        if uses_static_shapes(device) and all(self.name in image.preloaded for image in images):
            with suppress(Exception):  # `find_candidates` then raises it
                self._started = images, self._queue_batches(examples, device)

    def find_candidates(self, examples: Sequence[Example], device: torch.device) -> list[list[Object]]:
        if not self.preprocessor.is_separable:
            return [self._detect_with_processor(example, device) for example in examples]
        (started_images, pending_batches), self._started = self._started, ([], [])
        if started_images != [example.photo for example in examples]:
            pending_batches = self._queue_batches(examples, device)
        candidates: dict[int, list[Object]] = {}
        for indices, wait_for_queries in pending_batches:
            sizes = [examples[index].scene.size for index in indices]
            objects = self._decode_queries(wait_for_queries()[: len(indices)], sizes)
            candidates.update(zip(indices, objects, strict=True))
        return [candidates[index] for index in range(len(examples))]

    @contextmanager
    def _run_on(self, device: torch.device) -> Iterator[None]:
        if self.model.device != torch.empty(0, device=device).device:  # which adds a missing GPU index
            self.model.to(device)
            self.preprocessor.to(device)
            self.graphs.clear()
        with torch.no_grad(), disable_autocast(device), disable_tf32():
            yield

    def _queue_batches(self, examples: Sequence[Example], device: torch.device) -> list[PendingBatch]:
        """A GPU gets every batch at once, and computes the later ones while the host decodes the first."""
        map_function = choose_map_function([example.photo for example in examples])
        images = list(map_function(self._load_resized_image, examples))
        with self._run_on(device):
            return [(indices, start_host_copy(x)) for indices, x in self._iterate_queries(images, device)]

    def _load_resized_image(self, example: Example) -> Tensor:
        """Return uint8 [height, width, 3]."""
        if self.name in example.photo.preloaded:
            return example.photo.preloaded[self.name]
        return self._preprocess_image(self.preprocessor.resize, example)

    def _preprocess_image[Result](self, preprocess: Callable[[Tensor], Result], example: Example) -> Result:
        pixels = convert_to_tensor(example.photo.open(self.min_decoded_size))
        try:
            return preprocess(pixels)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"Image {example.scene.name}: {self.name} cannot resize it ({error}). Remove the image."
            ) from None

    def _detect_with_processor(self, example: Example, device: torch.device) -> list[Object]:
        with self._run_on(device):  # also for preprocessing, because OWLv2's resizing uses a convolution
            inputs = self._preprocess_image(self.preprocessor.process, example)
            mask = inputs.get("pixel_mask")  # [1, H, W]
            is_padded = mask is not None and not mask[0, -1, -1]  # padding includes the bottom right pixel
            device_mask = inputs["pixel_mask"].to(device) if is_padded else None
            queries = self._predict_queries(inputs["pixel_values"].to(device), device_mask).cpu()
        if mask is not None and is_padded:
            # The boxes are fractions of the padded size.
            padding_factors = [mask.shape[2] / mask[0, 0].sum(), mask.shape[1] / mask[0, :, 0].sum()]
            queries[..., :4] *= torch.stack(padding_factors).tile(2)
        return self._decode_queries(queries, [example.scene.size])[0]

    def _iterate_queries(
        self, images: list[Tensor], device: torch.device
    ) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Yield the indices of each batch's images, and the result of `_predict_queries` for it."""
        if self.supports_padding and uses_static_shapes(device):
            # With one batch size, an image's detections do not depend on the other images.
            batch_sizes = [BATCH_SIZE if len(images) > 1 else 1]
            for indices, batch in iterate_padded_batches(
                images, self.preprocessor.get_bucket, batch_sizes, device
            ):
                yield indices, self.graphs.run(self._predict_padded, batch)
            return
        batch_sizes = [1] if device.type == "cpu" else [1, BATCH_SIZE // 4, BATCH_SIZE // 2, BATCH_SIZE]
        for indices, batch in iterate_padded_batches(images, lambda shape: shape, batch_sizes, device):
            yield indices, self._predict_queries(self.preprocessor.normalize(batch.pixels), None)

    def _predict_padded(self, images: PaddedImages) -> Tensor:
        mask = images.build_mask()
        with mask_padding(self.model.model.get_runtime_module(mask.device).backbone, mask):
            return self._predict_queries(self.preprocessor.normalize(images.pixels), mask)

    @abstractmethod
    def _predict_queries(self, pixel_values: Tensor, pixel_mask: Tensor | None) -> Tensor:
        """Map images [B, 3, H, W] to each query's box and class logits [B, queries, 4 + classes]."""

    def _decode_queries(self, queries: Tensor, sizes: list[tuple[float, float]]) -> list[list[Object]]:
        """Convert `queries` [B, queries, 4 + classes] to objects, in the pixels of scenes of `sizes`."""
        outputs = SimpleNamespace(pred_boxes=queries[..., :4], logits=queries[..., 4:])
        target_sizes = [(height, width) for width, height in sizes]
        detections = self.processor.post_process_object_detection(outputs, self.threshold, target_sizes)
        return list(map(self._build_objects, detections, sizes))

    def _build_objects(self, detections: dict[str, Tensor], size: tuple[float, float]) -> list[Object]:
        """Suppress duplicates, and clip the boxes to the image."""
        boxes, scores, class_ids = (detections[key] for key in ("boxes", "scores", "labels"))
        indices = batched_nms(boxes, scores, class_ids, NMS_IOU_THRESHOLD).numpy()
        clipped_boxes = boxes.numpy()[indices].astype(float).clip(0, size * 2)
        columns = class_ids.numpy()[indices], clipped_boxes, scores.numpy()[indices]
        return [
            Object(self.class_names[class_id], (x0, y0, x1, y1), score)
            for class_id, (x0, y0, x1, y1), score in zip(*(x.tolist() for x in columns), strict=True)
            if class_id in self.class_names and x0 < x1 and y0 < y1  # a box in the padding is now empty
        ]


def round_box(item: Object) -> Object:
    """Return the object with its box rounded to 0.1 pixels."""
    x0, y0, x1, y1 = (round(coordinate, 1) for coordinate in item.box)
    return Object(item.label, (x0, y0, x1, y1), item.score)


class ClosedSetDetector(Detector):
    """A detector with a fixed set of classes, such as DETR.

    `precision` applies to a ResNet backbone, and to DETR's transformer. The box head stays in fp32, because
    bf16 would round a coordinate by several pixels. So do other detectors' decoders, which refine boxes.
    """

    default_threshold = 0.7

    def __init__(self, hub: Hub, name: str, threshold: float, precision: Precision = "auto") -> None:
        super().__init__(hub, name, "AutoModelForObjectDetection", threshold, precision)
        if self._has_resnet_backbone():
            backbone = fold_batch_norms(self.model.model.backbone)
            backbone = backbone.to(memory_format=torch.channels_last)
            self.model.model.backbone = replace_convolutions(backbone)
            if self.model.config.model_type == "detr":
                self.model.model = AutocastModule(self.model.model, precision)
                # DETR masks its attention and position encodings. An average pooling would read the padding.
                self.supports_padding = not any(isinstance(x, nn.AvgPool2d) for x in backbone.modules())
            else:
                self.model.model.backbone = AutocastModule(self.model.model.backbone, precision)
        id2label = self.model.config.id2label
        self.class_names = {class_id: clean_label(label) for class_id, label in id2label.items()}

    def _has_resnet_backbone(self) -> bool:
        base_model = getattr(self.model, "model", None)
        backbone_config = getattr(self.model.config, "backbone_config", None)
        if not (getattr(base_model, "backbone", None) and backbone_config):
            return False
        # A timm backbone has the model type "timm_backbone", and its architecture in `backbone`.
        architecture = getattr(backbone_config, "backbone", None) or backbone_config.model_type
        return RESNET_PATTERN.search(architecture) is not None

    def _predict_queries(self, pixel_values: Tensor, pixel_mask: Tensor | None) -> Tensor:
        inputs = {"pixel_values": pixel_values}
        if pixel_mask is not None and "pixel_mask" in inspect.signature(self.model.forward).parameters:
            inputs["pixel_mask"] = pixel_mask
        outputs = self.model(**inputs)
        return torch.cat([outputs.pred_boxes, outputs.logits], 2)
