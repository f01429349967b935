"""A video as the input of `vrdzoo predict`. Its frames are predicted like images, and joined afterwards."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from vrdzoo.errors import PositiveInt, validate_settings
from vrdzoo.files import AnyPath
from vrdzoo.inference.selection import TripletSelection
from vrdzoo.storage.fingerprints import compute_fingerprint, compute_short_hash
from vrdzoo.storage.result_store import PICTURES_DIRECTORY
from vrdzoo.structures.example import Example
from vrdzoo.structures.image import ImageMetadata, LazyImage
from vrdzoo.structures.scene import Scene
from vrdzoo.video.decoding import Video, validate_video_extra
from vrdzoo.video.intervals import IntervalTable
from vrdzoo.video.tracking import SMOOTHING_SECONDS, smooth_scores, track_objects
from vrdzoo.workflows.prediction_input import PredictionInput

INTERVALS_FILE = "intervals.csv"
VIDEO_FILE = f"{PICTURES_DIRECTORY}/video.mp4"
EXTRA_TRIPLET_FACTOR = 3  # a frame keeps this many times `top` and `k`, so that runners-up can be smoothed


class VideoInput(PredictionInput):
    """`selection` applies after smoothing. `annotates` requests the annotated video."""

    max_window_size = 16  # its frames are held in memory at their full size

    def __init__(
        self,
        path: Path,
        frame_stride: int,
        selection: TripletSelection,
        annotates: bool,
        cache: AnyPath | None,
    ) -> None:
        validate_video_extra(path)
        self.frame_stride = validate_settings(frame_stride, PositiveInt, "frame_stride")
        self.video = Video(path)
        self.selection = selection
        self.annotates = annotates
        self.digest = compute_fingerprint(path, cache) or ""
        super().__init__(path, [path], reads_images=True, has_pictures=False, cache=cache)

    def get_frame_selection(self) -> TripletSelection:
        selection = self.selection
        top, k = (x and EXTRA_TRIPLET_FACTOR * x for x in (selection.top, selection.ks[-1]))
        return TripletSelection(top, k or 1, None, selection.subjects, selection.objects)

    def read_examples(self, start: int, count: int) -> dict[str, Example]:
        scenes = self.scenes.select(slice(start, start + count))
        return {
            compute_short_hash([self.digest, x.name], 24): Example(x, LazyImage(self.path)) for x in scenes
        }

    def load_example(self, example: Example) -> Example:
        assert isinstance(example.scene.frame, int)
        image = self.video.read_frame(example.scene.frame)
        metadata = ImageMetadata(f"{self.digest} {example.scene.frame}", *image.size, orientation=1)
        return Example(example.scene, LazyImage(image, metadata=metadata))

    def list_output_files(self) -> list[str]:
        return [INTERVALS_FILE, VIDEO_FILE] if self.annotates else [INTERVALS_FILE]

    def join_scenes(self, scenes: Iterable[Scene], output_directory: Path) -> Iterator[Scene]:
        timestamps = self.video.timestamps
        frame_rate = (len(timestamps) - 1) / timestamps[-1] / self.frame_stride if timestamps[-1] else 1
        radius = round(SMOOTHING_SECONDS * frame_rate)
        intervals = IntervalTable(max_gap=radius)
        scenes = smooth_scores(track_objects(scenes, frame_rate), radius)
        scenes = map(intervals.add, map(self.selection.truncate_scene, scenes))
        if self.annotates:
            from vrdzoo.video.annotation import write_annotated_video

            scenes = write_annotated_video(scenes, Video(self.path), output_directory / VIDEO_FILE)
        yield from scenes
        intervals.write_csv(output_directory / INTERVALS_FILE)

    def _iterate_scenes(self, inputs: list[Path]) -> Iterator[Scene]:
        name = self.path.name
        for frame in range(0, len(self.video.timestamps), self.frame_stride):
            timestamp = round(self.video.timestamps[frame], 6)
            yield Scene(
                id=f"{name}#{frame}", image=name, objects=[], relations=[], frame=frame, timestamp=timestamp
            )
