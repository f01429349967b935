"""Predicting one process's share of an input, without repeating what earlier runs have committed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import tee

import msgspec
from tqdm.auto import tqdm

from vrdzoo.errors import InputError
from vrdzoo.inference.predictor import Predictor
from vrdzoo.inference.selection import TripletSelection
from vrdzoo.storage.result_store import Location, Result, ResultStore
from vrdzoo.structures.example import Example
from vrdzoo.structures.validation import fill_size, find_image_error
from vrdzoo.workflows.prediction_input import PredictionInput
from vrdzoo.workflows.prediction_ranks import Rank

type PictureWriter = Callable[
    [Example, str], tuple[str, ...]
]  # takes a file stem, and returns the file names


@dataclass
class Window:
    """Consecutive scenes of the input, which are predicted and committed together.

    Its bounds depend only on the input. A resumed or sharded job therefore has the same batches, and so the
    same rounding, as an uninterrupted one.
    """

    start: int
    keys: dict[str, str]  # by scene name, in the order of the input
    locations: dict[str, Location]  # by key; a scene that failed has none
    computed_count: int = 0
    errors: list[str] = field(default_factory=list)

    def list_locations(self) -> list[Location]:
        return [self.locations[key] for key in self.keys.values() if key in self.locations]


@dataclass
class PredictionJob:
    source: PredictionInput
    predictor: Predictor
    selection: TripletSelection
    store: ResultStore
    reads_images: bool
    write_pictures: PictureWriter | None

    def iterate_windows(self, rank: Rank) -> Iterator[Window]:
        """Yield the windows of `rank` in order, each after it has been committed."""
        window_size = min(self.predictor.window_size, self.source.max_window_size)
        scene_count = len(self.source.scenes)
        starts = range(rank.index_in_job * window_size, scene_count, rank.process_count * window_size)
        plans, input_plans = tee(self._plan_window(start, window_size) for start in starts)
        preloaded_windows = self.predictor.iterate_windows(
            (examples for _, examples in input_plans), window_size
        )
        rank_scene_count = sum(min(window_size, scene_count - start) for start in starts)
        is_hidden = rank.index_in_job > 0 or None  # None: unless on a terminal
        previous_window = None
        with tqdm(
            None, "Predicting", rank_scene_count, unit=" images", leave=False, disable=is_hidden
        ) as progress:
            for examples, (window, _) in zip(preloaded_windows, plans, strict=True):
                if previous_window:  # the caller writes it while a GPU detects the objects of this one
                    yield previous_window
                predictions = self._predict_examples(examples, window) if examples else []
                locations = self.store.commit([self._build_result(x, window) for x in predictions])
                window.locations |= {location.key: location for location in locations}
                window.computed_count = len(locations)
                progress.update(len(window.keys))
                previous_window = window
        if previous_window:
            yield previous_window

    def _plan_window(self, start: int, size: int) -> tuple[Window, list[Example]]:
        """Return a window with the results that exist, and the examples that have none."""
        examples = self.source.read_examples(start, size)
        locations = {key: location for key in examples if (location := self.store.find_result(key))}
        window = Window(start, {example.scene.name: key for key, example in examples.items()}, locations)
        return window, [self.source.load_example(x) for key, x in examples.items() if key not in locations]

    def _predict_examples(self, examples: list[Example], window: Window) -> list[Example]:
        """A failure on one image is added to `window.errors`."""
        try:
            for example in examples:
                needs_pixels = self.reads_images and (example.scene.objects or self.predictor.detector)
                if needs_pixels and (message := find_image_error(example.scene, example.photo)):
                    raise InputError(message)
                fill_size(example.scene, example.photo)
            scenes = self.predictor.predict_window(examples, self.selection)
            return [Example(scene, example.photo) for scene, example in zip(scenes, examples, strict=True)]
        except Exception as error:  # whatever one image causes in any library must not affect the others
            if len(examples) == 1:
                window.errors.append(self._describe_failure(examples[0], error))
                return []
        # Retry one by one. Outside `except`, the traceback no longer holds GPU memory.
        return [
            prediction for example in examples for prediction in self._predict_examples([example], window)
        ]

    def _build_result(self, prediction: Example, window: Window) -> Result:
        name = prediction.scene.name
        pictures: tuple[str, ...] | None = ()
        try:
            if self.write_pictures:
                pictures = self.write_pictures(prediction, self.source.picture_stems[name])
        except OSError:  # a fault of the output directory, such as a full disk
            raise
        except Exception as error:
            pictures = None
            window.errors.append(
                self._describe_failure(prediction, InputError(f"its pictures cannot be drawn ({error})"))
            )
        return Result(window.keys[name], pictures, msgspec.Raw(msgspec.json.encode(prediction.scene)))

    def _describe_failure(self, example: Example, error: Exception) -> str:
        name = example.scene.name
        message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return message if name in message else f"{self.source.path}, {name}: {message}"
