"""The time intervals in which a relation holds between two tracks."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vrdzoo.report.triplets import write_csv
from vrdzoo.structures.scene import Scene, Triplet
from vrdzoo.video.tracking import TrackTriplet, get_track_scores

COLUMNS = (
    *("subject", "predicate", "object", "subject_track_id", "object_track_id"),
    *("start", "end", "start_frame", "end_frame", "score"),
)


class FrameTime(NamedTuple):
    timestamp: float | str | None
    frame: int | str | None


@dataclass
class Interval:
    labels: Triplet
    tracks: TrackTriplet
    start: FrameTime
    end: FrameTime
    end_index: int = 0  # among the predicted frames
    score_sum: float = 0
    frame_count: int = 0

    def build_row(self) -> list[object]:
        """Return the values under COLUMNS."""
        subject_track_id, _, object_track_id = self.tracks
        return [
            *self.labels,
            *(subject_track_id, object_track_id),
            *(self.start.timestamp, self.end.timestamp, self.start.frame, self.end.frame),
            self.score_sum / self.frame_count,
        ]


class IntervalTable:
    """An interval continues across up to `max_gap` predicted frames that lack its triplet."""

    def __init__(self, max_gap: int) -> None:
        self.max_gap = max_gap
        self.intervals: list[Interval] = []
        self._latest_intervals: dict[TrackTriplet, Interval] = {}
        self._frame_count = 0

    def add(self, scene: Scene) -> Scene:
        """Add the next frame, and return it for use in `map`."""
        time = FrameTime(scene.timestamp, scene.frame)
        for relation, (tracks, score) in zip(scene.relations, get_track_scores(scene).items(), strict=True):
            interval = self._latest_intervals.get(tracks)
            if interval is None or self._frame_count - interval.end_index > self.max_gap + 1:
                interval = self._latest_intervals[tracks] = Interval(
                    scene.triplet(relation), tracks, time, time
                )
                self.intervals.append(interval)
            interval.end = time
            interval.end_index = self._frame_count
            interval.score_sum += score
            interval.frame_count += 1
        self._frame_count += 1
        return scene

    def write_csv(self, path: Path) -> None:
        write_csv(path, COLUMNS, map(Interval.build_row, self.intervals))
