"""Following objects across frames, and smoothing each relation's score along its two tracks."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, repeat
from typing import Any

import numpy as np
from msgspec.structs import replace

from vrdzoo.structures.scene import Object, Relation, Scene

MIN_TRACK_IOU = 0.2  # between a detection and where its track is expected
BOX_MARGIN = 0.3  # of a box's size, added for matching: a small object soon moves by its own width
SMOOTHING_SECONDS = 0.2  # on each side of a frame

type TrackId = int | str | None
type TrackTriplet = tuple[TrackId, str, TrackId]


class LabelTracker:
    """SORT (Bewley et al., 2016) for the objects of one label. A lost track survives for a second."""

    def __init__(self, frame_rate: float, new_ids: Iterator[int]) -> None:
        from trackers import SORTTracker

        self.tracker = SORTTracker(
            frame_rate=frame_rate,
            track_activation_threshold=0,
            minimum_consecutive_frames=1,
            minimum_iou_threshold=MIN_TRACK_IOU,
        )
        self.new_ids = new_ids
        self.ids_by_tracklet: dict[Any, int] = {}

    def update(self, objects: list[Object]) -> list[int]:
        """Return each object's track id. The library itself names a track only from its second frame on."""
        from supervision import Detections

        boxes = np.reshape([item.box for item in objects], (-1, 4)).astype(float)
        boxes += BOX_MARGIN * np.tile(boxes[:, 2:] - boxes[:, :2], 2) * [-1, -1, 1, 1]
        library_ids = self.tracker.update(Detections(boxes)).tracker_id
        assert library_ids is not None
        tracklets = self.tracker.tracks
        new_tracklets = iter([x for x in tracklets if x not in self.ids_by_tracklet])  # in the objects' order
        self.ids_by_tracklet = {x: self.ids_by_tracklet.get(x) or next(self.new_ids) for x in tracklets}
        named_tracklets = {tracklet.tracker_id: tracklet for tracklet in tracklets}
        return [
            self.ids_by_tracklet[next(new_tracklets) if x < 0 else named_tracklets[x]] for x in library_ids
        ]


def track_objects(scenes: Iterable[Scene], frame_rate: float) -> Iterator[Scene]:
    """Give each object a `track_id`, from 1. A track keeps its label."""
    new_ids = count(1)
    trackers: dict[str, LabelTracker] = {}
    for scene in scenes:
        indices_by_label = defaultdict(list)
        for index, item in enumerate(scene.objects):
            indices_by_label[item.label].append(index)
            if item.label not in trackers:
                trackers[item.label] = LabelTracker(frame_rate, new_ids)
        objects = list(scene.objects)
        for label, tracker in trackers.items():
            indices = indices_by_label[label]
            for index, track_id in zip(indices, tracker.update([objects[x] for x in indices]), strict=True):
                objects[index] = replace(objects[index], track_id=track_id)
        yield replace(scene, objects=objects)


def get_track_scores(scene: Scene) -> dict[TrackTriplet, float]:
    track_ids = [item.track_id for item in scene.objects]
    return {(track_ids[x.subject], x.predicate, track_ids[x.object]): x.score or 0 for x in scene.relations}


def smooth_scores(scenes: Iterable[Scene], radius: int) -> Iterator[Scene]:
    """Average each triplet's score over the frames within `radius` that have both its tracks.

    A triplet that such a frame does not list counts as 0 there. The relations are sorted by the new score.
    """
    frames = ((scene, {item.track_id for item in scene.objects}, get_track_scores(scene)) for scene in scenes)
    window: deque[Any] = deque(repeat(None, radius), maxlen=2 * radius + 1)
    for frame in chain(frames, repeat(None, radius)):
        window.append(frame)
        if len(window) < 2 * radius + 1:
            continue
        scene = window[radius][0]
        indices = {item.track_id: index for index, item in enumerate(scene.objects)}
        neighbors = list(filter(None, window))
        totals: Counter[TrackTriplet] = Counter()
        for _, _, scores in neighbors:
            totals.update(scores)
        relations = []
        for (subject_id, predicate, object_id), total in totals.items():
            if subject_id in indices and object_id in indices:
                frame_count = sum(subject_id in ids and object_id in ids for _, ids, _ in neighbors)
                relations.append(
                    Relation(indices[subject_id], predicate, indices[object_id], total / frame_count)
                )
        yield replace(scene, relations=sorted(relations, key=lambda relation: -(relation.score or 0)))
