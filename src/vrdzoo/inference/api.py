"""`head.predict`: from a caller's images, boxes and labels to scenes."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, cast, overload

from numpy.typing import ArrayLike
from torch import nn

from vrdzoo.errors import InputError, validate_settings
from vrdzoo.files import AnyPath
from vrdzoo.inference.arguments import build_examples, is_ultralytics_result
from vrdzoo.inference.backend import Backend
from vrdzoo.inference.detectors.base import DetectionSource
from vrdzoo.inference.detectors.factory import build_detection_source, list_detector_files, resolve_threshold
from vrdzoo.inference.detectors.hub_detector import DEFAULT_DETECTOR
from vrdzoo.inference.detectors.validation import bind_detections, validate_default_detector
from vrdzoo.inference.predictor import Predictor, parse_balance
from vrdzoo.inference.selection import TripletSelection
from vrdzoo.storage.fingerprints import get_file_state
from vrdzoo.structures.image import ImageSource
from vrdzoo.structures.precision import Precision
from vrdzoo.structures.scene import Scene, Vocabulary
from vrdzoo.structures.validation import parse_name_list

# Heads share the last detector, and tokenizers and model loading are not thread-safe.
_PREDICTION_LOCK = threading.RLock()

type Labels = Sequence[str | None]
type Detections = object  # supervision.Detections, or an Ultralytics result


class PredictMixin:
    """The public prediction API of a `Backend`. It delegates to a `Predictor`."""

    precision: Precision = "auto"  # of `predict`; a Trainer has its own
    _balance = 0.0

    @property
    def balance(self) -> float:
        """From 0 to 1. A higher value favors rare predicates, which trades recall for mean recall."""
        return self._balance

    @balance.setter
    def balance(self, value: float) -> None:
        self._balance = parse_balance(value)

    def build_predictor(
        self, predicates: Sequence[str] | None = None, detector: DetectionSource | None = None
    ) -> Predictor:
        return Predictor(cast(Backend, self), predicates, self.balance, self.precision, detector)

    @overload
    def predict(  # type: ignore[overload-overlap]  # a str is a sequence too
        self,
        image: ImageSource | None,
        boxes: ArrayLike | Detections | None = None,
        labels: Labels | None = None,
        top: int | None = 100,
        k: int = 1,
        *,
        scores: ArrayLike | None = None,
        subjects: Sequence[str] | None = None,
        predicates: Sequence[str] | None = None,
        objects: Sequence[str] | None = None,
        min_score: float | None = None,
        detector: AnyPath | None = None,
        detector_labels: Sequence[str] | None = None,
        threshold: float | None = None,
    ) -> Scene: ...

    @overload
    def predict(
        self,
        image: Sequence[ImageSource | None],
        boxes: Sequence[ArrayLike | Detections] | None = None,
        labels: Sequence[Labels | None] | None = None,
        top: int | None = 100,
        k: int = 1,
        *,
        scores: Sequence[ArrayLike | None] | None = None,
        subjects: Sequence[str] | None = None,
        predicates: Sequence[str] | None = None,
        objects: Sequence[str] | None = None,
        min_score: float | None = None,
        detector: AnyPath | None = None,
        detector_labels: Sequence[str] | None = None,
        threshold: float | None = None,
    ) -> list[Scene]: ...

    def predict(
        self,
        image: Any,
        boxes: Any = None,
        labels: Any = None,
        top: int | None = 100,
        k: int = 1,
        *,
        scores: Any = None,
        subjects: Sequence[str] | None = None,
        predicates: Sequence[str] | None = None,
        objects: Sequence[str] | None = None,
        min_score: float | None = None,
        detector: AnyPath | None = None,
        detector_labels: Sequence[str] | None = None,
        threshold: float | None = None,
    ) -> Scene | list[Scene]:
        """Predict the relations between an image's objects.

        Args:
            image: A path, a PIL image, a [height, width, 3] array or a [3, height, width] tensor; None for a
                head without pixels. With a list of images, `boxes` and `labels` are lists too.
            boxes: [N, 4] x0, y0, x1, y1 in pixels. Without boxes, `detector` finds the objects. A
                `supervision.Detections` or an Ultralytics result gives the boxes, the labels and the scores.
            labels: The N labels. A head that was trained with `name_objects` predicts missing ones.
            top: The number of triplets to keep per image; None keeps all.
            k: The maximum number of predicates per pair.
            scores: [N] the confidence of each box, from 0 to 1, which multiplies the scores of its triplets.
            subjects: The labels that a triplet's subject may have. Other pairs are not scored.
            objects: Likewise for its object.
            predicates: The predicates to score. The ready model accepts any; other heads, their own.
            min_score: The lowest score to keep.
            detector: A Hub name, a local model or a file of detections. The default is DETR, which
                is refused if it knows few of the head's labels.
            detector_labels: The labels to detect.
            threshold: The lowest detector confidence to keep.

        Returns:
            A `Scene` whose relations are sorted by score, or a list of scenes for a list of images.

        Example:
            >>> scene = head.predict("a.jpg", [[12, 30, 200, 410], [40, 220, 330, 470]], ["person", "bike"])
            >>> scene.triplet(scene.relations[0])
            ('person', 'ride', 'bike')
        """
        is_list = isinstance(image, list | tuple)
        if not is_list:
            image = [image]
            is_result_list = isinstance(boxes, list) and len(boxes) == 1 and is_ultralytics_result(boxes[0])
            boxes = boxes if boxes is None or is_result_list else [boxes]
            labels = None if labels is None else [labels]
            scores = None if scores is None else [scores]
        backend = cast(Backend, self)
        with use_eval_mode(backend):
            predictor = self.build_predictor(predicates)
            selection = TripletSelection(top, k, min_score, subjects, objects)
            examples = build_examples(image, boxes, labels, scores, backend.pixels)
            if boxes is None:
                predictor.detector = _get_detector(
                    DEFAULT_DETECTOR if detector is None else detector,
                    threshold,
                    detector_labels,
                    backend,
                    self.precision,
                )
                bind_detections(predictor.detector, {x.scene.name: x.scene.image for x in examples})
                assert predictor.detector
                if detector is None:
                    validate_default_detector(predictor.detector, backend.vocabulary.objects)
                selection.validate_labels(predictor.detector.labels, predictor.detector.name)
            with predictor.autocast():
                scenes = predictor.predict_examples(examples, selection)
        return scenes if is_list else scenes[0]


@contextmanager
def use_eval_mode(backend: Backend) -> Iterator[None]:
    """Put a torch model in eval mode for one thread at a time, and then restore each module's mode."""
    with _PREDICTION_LOCK:
        if not (isinstance(backend, nn.Module) and any(module.training for module in backend.modules())):
            yield
            return
        modes = {module: module.training for module in backend.modules()}
        backend.eval()
        try:
            yield
        finally:
            backend.train(modes[backend])  # which also reaches the weight-sharing copies of frozen encoders
            for module, is_training in modes.items():
                module.training = is_training


def _get_detector(
    name: AnyPath,
    threshold: float | None,
    labels: Sequence[str] | None,
    backend: Backend,
    precision: Precision,
) -> DetectionSource | None:
    """Return the previous call's detector, unless a setting or one of its files has changed."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"detector must be a Hub name or a path; got {name!r}.")
    label_tuple = None if labels is None else tuple(parse_name_list(labels, "detector_labels"))
    file_states = tuple(map(get_file_state, list_detector_files(name)))
    threshold = validate_settings(threshold, float | None, "threshold")
    return _load_detector(
        os.fspath(name),
        threshold,
        label_tuple,
        backend.vocabulary,
        backend.cache.root,
        precision,
        file_states,
    )


@lru_cache(maxsize=1)  # loading a model takes seconds
def _load_detector(
    name: str,
    threshold: float | None,
    labels: tuple[str, ...] | None,
    vocabulary: Vocabulary,
    cache: Path,
    precision: Precision,
    _file_states: tuple,
) -> DetectionSource | None:
    return build_detection_source(
        name, resolve_threshold(name, threshold, cache), labels, vocabulary, cache, precision
    )
