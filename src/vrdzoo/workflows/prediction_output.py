"""The files that `vrdzoo predict` assembles from its committed results."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

from vrdzoo.data.scene_file import relocate_scene, write_scenes
from vrdzoo.errors import InputError, format_truncated_list
from vrdzoo.report.triplets import MatchRanking, open_triplet_writer
from vrdzoo.storage.result_store import PARTS_PATTERN, PICTURES_DIRECTORY, Location, ResultStore
from vrdzoo.structures.image import LazyImage
from vrdzoo.structures.scene import Scene
from vrdzoo.workflows.prediction_input import PredictionInput
from vrdzoo.workflows.prediction_job import Window

PREDICTIONS_FILE = "predictions.jsonl"
TRIPLETS_FILE = "triplets.csv"
MATCHES_FILE = "matches.csv"
CONTACT_SHEET_FILE = f"{PICTURES_DIRECTORY}/matches.png"


class PredictionOutput:
    """Writes the files, and counts what they hold. `is_search` adds the ranking of the images."""

    def __init__(self, source: PredictionInput, is_search: bool, has_pictures: bool) -> None:
        self.source = source
        self.ranking = MatchRanking() if is_search else None
        self.has_contact_sheet = is_search and has_pictures
        self.locations: list[Location] = []
        self.computed_count = 0
        self.errors = list(source.errors)

    def list_patterns(self) -> list[str]:
        """Return the files of the run besides predictions.jsonl and each scene's pictures."""
        patterns = [TRIPLETS_FILE, PARTS_PATTERN]
        if self.ranking:
            patterns.append(MATCHES_FILE)
        if self.has_contact_sheet:
            patterns.append(CONTACT_SHEET_FILE)
        return patterns + self.source.list_output_files()

    def write_files(self, directory: Path, store: ResultStore, windows: Iterable[Window]) -> None:
        """Each file is replaced only when it is complete."""
        with open_triplet_writer(directory / TRIPLETS_FILE) as write_triplets:
            scenes = self._iterate_final_scenes(directory, self._iterate_stored_scenes(store, windows))
            write_scenes(directory / PREDICTIONS_FILE, map(write_triplets, scenes))
        if self.ranking:
            self.ranking.write_csv(directory / MATCHES_FILE)
        if self.ranking and self.has_contact_sheet:
            from vrdzoo.report.contact_sheet import MAX_MATCHES, draw_contact_sheet

            best_scenes = [
                store.read_scene(self.locations[x]) for x in self.ranking.list_indices()[:MAX_MATCHES]
            ]
            images = [self.source.get_image_path(scene) if scene.image else None for scene in best_scenes]
            (directory / PICTURES_DIRECTORY).mkdir(exist_ok=True)
            draw_contact_sheet(best_scenes, images).save(directory / CONTACT_SHEET_FILE)
        store.remove_unused_files(self.locations)

    def _iterate_final_scenes(self, directory: Path, stored_scenes: Iterable[Scene]) -> Iterator[Scene]:
        resolve_directory = functools.cache(Path.resolve)
        for index, scene in enumerate(self.source.join_scenes(stored_scenes, directory)):
            if self.ranking:
                self.ranking.add(index, scene)
            yield relocate_scene(
                scene, LazyImage(self.source.get_image_path(scene)), directory, resolve_directory
            )

    def _iterate_stored_scenes(self, store: ResultStore, windows: Iterable[Window]) -> Iterator[Scene]:
        for window in windows:
            self.errors += window.errors
            self.computed_count += window.computed_count
            for location in window.list_locations():
                self.locations.append(location)
                yield store.read_scene(location)
        if not self.locations:
            raise InputError(
                format_truncated_list(self.errors, 20, "\n")
                or f"{self.source.path} has no scenes. Write one on each line."
            )
