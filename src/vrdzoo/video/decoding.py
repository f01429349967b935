"""The frames of a video file or of an animated image, upright and in order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image, ImageSequence

from vrdzoo.errors import InputError
from vrdzoo.structures.image import LazyImage

if TYPE_CHECKING:
    from av import VideoFrame

VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".mts",
    ".ts",
    ".wmv",
    ".3gp",
)
ANIMATION_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # the frames of a TIFF or an MPO are not a time series
DEFAULT_FRAME_SECONDS = 0.1  # as browsers show an animation that states no duration
MAX_MISSING_SECONDS = 0.5  # by which the packets may fall short of the duration that the file declares


def is_video(path: Path) -> bool:
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return path.is_file()
    with suppress(Exception), Image.open(path) as image:  # whoever reads it as an image reports the error
        return image.format in ANIMATION_FORMATS and getattr(image, "is_animated", False)
    return False


def validate_video_extra(path: Path) -> None:
    try:
        for module in ("av", "trackers"):
            import_module(module)
    except ImportError as error:
        raise InputError(f"{path} is a video, which needs: pip install 'vrdzoo[video]' ({error}).") from None


class Frame(NamedTuple):
    number: int
    convert: Callable[[], Image.Image]  # a skipped frame is decoded, but not converted


def _convert_frame(frame: "VideoFrame") -> Image.Image:
    return frame.to_image().rotate(frame.rotation, expand=True)


class Video:
    """Reads forwards only, because seeking is not exact in every format.

    Attributes:
        timestamps: Each frame's time in seconds, from 0.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_animation = path.suffix.lower() not in VIDEO_SUFFIXES
        self._numbers_by_pts: dict[int | None, int] = {}
        with self._translate_errors():
            self.timestamps = (
                self._read_animation_times() if self._is_animation else self._read_packet_times()
            )
        self._frames = self._iterate_frames()
        self._frame: Frame | None = None

    def read_frame(self, frame_index: int) -> Image.Image:
        """Return a frame in RGB. It must not come before the one that was read last.

        A frame that the decoder drops, as at the start of a cut recording, is replaced by the next one.
        """
        with self._translate_errors():
            while self._frame is None or self._frame.number < frame_index:
                if (frame := next(self._frames, None)) is None:
                    raise EOFError(f"it ends before frame {frame_index}")
                self._frame = frame
            return self._frame.convert()

    def _iterate_frames(self) -> Iterator[Frame]:
        if self._is_animation:
            with Image.open(self.path) as image:
                for number, page in enumerate(ImageSequence.Iterator(image)):
                    yield Frame(number, LazyImage(page).open)
            return
        import av

        with self.path.open("rb") as file, av.open(file, "r") as container:
            for number, frame in enumerate(container.decode(video=0)):
                yield Frame(self._numbers_by_pts.get(frame.pts, number), partial(_convert_frame, frame))

    def _read_animation_times(self) -> list[float]:
        durations = []
        with Image.open(self.path) as image:
            for frame in ImageSequence.Iterator(image):
                frame.load()  # WebP sets the duration only now
                durations.append(frame.info.get("duration", 0) / 1000 or DEFAULT_FRAME_SECONDS)
        return list(accumulate(durations[:-1], initial=0.0))

    def _read_packet_times(self) -> list[float]:
        """Read the packets without decoding them, and compare them with what the header declares."""
        import av

        with self.path.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            pts_values = []  # presentation times, in units of the stream's time base
            end_time = 0.0
            for packet in container.demux():
                if packet.size:  # an empty packet marks the end of a stream
                    end_ticks = max(packet.pts or 0, packet.dts or 0) + (packet.duration or 0)
                    end_time = max(end_time, float(end_ticks * packet.time_base))
                    if packet.stream is stream and not packet.is_discard:
                        pts_values.append(packet.pts)
            duration = (container.duration or 0) / av.time_base
            rate = float(stream.average_rate or 1 / DEFAULT_FRAME_SECONDS)
            time_base = stream.time_base or 0
        if not pts_values or end_time < duration - max(MAX_MISSING_SECONDS, 2 / rate):
            raise EOFError(f"it ends after {end_time:.1f} of {duration:.1f} seconds")
        distinct_values = sorted({pts for pts in pts_values if pts is not None})
        if len(distinct_values) < len(pts_values):
            return [number / rate for number in range(len(pts_values))]
        self._numbers_by_pts = {pts: number for number, pts in enumerate(distinct_values)}
        return [float((pts - distinct_values[0]) * time_base) for pts in distinct_values]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from av import FFmpegError

        try:
            yield
        except InputError:
            raise
        except (FFmpegError, EOFError, IndexError, OSError, SyntaxError, ValueError) as error:
            raise InputError(
                f"{self.path} is truncated or not a readable video ({error}). Copy it again."
            ) from None
