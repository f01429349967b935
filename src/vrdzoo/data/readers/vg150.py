"""VG150 (Xu, Zhu, Choy and Fei-Fei, 2017): Visual Genome's 150 objects and 50 predicates."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vrdzoo.data.packed import PackedScenes
from vrdzoo.data.reader import DataSettings
from vrdzoo.data.readers.vg_box_scale import infer_pixel_boxes, validate_scaled_boxes
from vrdzoo.data.readers.vg_sgg import SCALE, Dictionaries, Table, read_table
from vrdzoo.data.readers.visual_genome import (
    CORRUPT_IMAGE_IDS,
    IMAGE_LAYOUT,
    ImageEntry,
    VisualGenome,
    read_image_data,
)
from vrdzoo.errors import InputError, NonNegativeInt
from vrdzoo.structures.scene import Object, Relation, Scene


class VG150Settings(DataSettings, kw_only=True, frozen=True):
    val_images: NonNegativeInt = 5000  # first N training images with relations; val_fraction if too few
    pixel_boxes: bool | None = None  # boxes are in pixels, not scaled to 1024; null: infer from the sizes


class VG150(VisualGenome):
    Settings = VG150Settings
    name = "vg150"
    published_image_counts = range(108_073, 108_074)
    usual_protocol = "predcls"
    layout = f"""\
  VG-SGG.h5 and VG-SGG-dicts.json, or their "-with-attri" variants; enough with pixels=false
      from https://github.com/danfeiX/scene-graph-TF-release (data_tools)
{IMAGE_LAYOUT}"""

    def list_predicates(self) -> list[str]:
        _ = self.official  # reading the files sets `_predicates`
        return self._predicates

    def read(self) -> dict[str, PackedScenes]:
        path = self.locate("VG-SGG.h5", "*VG-SGG*.h5", "*SGG*.h5")
        dictionaries_path = self.locate("VG-SGG-dicts.json", "*VG-SGG-dicts*.json", "*SGG*dict*.json")
        table = read_table(path, self.read_json(dictionaries_path, Dictionaries))
        self._predicates = list(dict.fromkeys(table.predicate_names.values()))
        images = self._read_image_entries(path, expected_count=len(table.split))
        has_pixel_boxes = self.settings.pixel_boxes
        if has_pixel_boxes is None:
            has_pixel_boxes = infer_pixel_boxes(path, table, images) if images else False
        if not has_pixel_boxes:
            validate_scaled_boxes(path, table)
        splits = {}
        for split, rows in self._assign_rows_to_splits(table).items():
            scenes = self._build_scenes(path, table, images, rows, has_pixel_boxes)
            splits[split] = self.pack_valid_scenes(scenes, path)
        return splits

    def _assign_rows_to_splits(self, table: Table) -> dict[str, np.ndarray]:
        """Return the image rows of each split.

        If the file has no validation split, the first `val_images` training images that have relations are
        used, as is standard. A file with too few of them uses `val_fraction` instead.
        """
        train_rows, val_rows, test_rows = (np.flatnonzero(table.split == code) for code in range(3))
        if not len(val_rows):
            relation_counts = np.diff(table.relation_spans)[:, 0]
            annotated_rows = train_rows[relation_counts[train_rows] > 0]
            val_count = self.settings.val_images
            if val_count >= len(annotated_rows):
                val_count = round(self.settings.val_fraction * len(annotated_rows))
            val_rows = annotated_rows[:val_count]
            train_rows = np.setdiff1d(train_rows, val_rows)
        return {"train": train_rows, "val": val_rows, "test": test_rows}

    def _read_image_entries(self, table_path: Path, expected_count: int) -> list[ImageEntry] | None:
        """Return one entry per row of the HDF5 file, or None if image_data.json is absent and not needed."""
        if not self.pixels and not (self.root / "image_data.json").exists():
            return None
        path = self.locate("image_data.json")
        images = read_image_data(path)
        if len(images) != expected_count:  # otherwise it is another dataset, where these ids are valid images
            images = [entry for entry in images if entry.normalized_id not in CORRUPT_IMAGE_IDS]
        if len(images) != expected_count:
            raise InputError(
                f"{path} lists {len(images):,} usable images, but {table_path} has {expected_count:,}. "
                "Use the image_data.json that the HDF5 file was built from."
            )
        scene_ids = [entry.scene_id for entry in images]
        id_counts = Counter(scene_ids)
        for index, scene_id in enumerate(scene_ids):
            if not scene_id or id_counts[scene_id] > 1:
                raise InputError(
                    f"{path}, entry {index}: the id {scene_id!r} is empty or repeated. "
                    "Give each image a unique image_id."
                )
        return images

    def _build_scenes(
        self,
        path: Path,
        table: Table,
        images: list[ImageEntry] | None,
        rows: np.ndarray,
        has_pixel_boxes: bool,
    ) -> Iterator[Scene]:
        """Yield the scenes of the image `rows`. Without `images`, scaled boxes stay scaled to `SCALE`."""
        label_names = table.label_names
        predicate_names = table.predicate_names
        corners = table.corners.clip(min=0) * (1 if has_pixel_boxes else SCALE / table.scale)
        # Python integers are faster than NumPy scalars in the loop.
        indices = np.column_stack(
            [rows, table.box_offsets[rows], table.box_spans[rows], table.relation_spans[rows]]
        )
        index_columns = indices.T.tolist()
        for row, box_offset, box_start, box_stop, relation_start, relation_stop in zip(
            *index_columns, strict=True
        ):
            scene = Scene(id=str(row), objects=[], relations=[])
            boxes = corners[box_start:box_stop]
            if images:
                entry = images[row]
                scene.id = entry.scene_id
                scene.image = entry.image_path
                width = scene.width = entry.width
                height = scene.height = entry.height
                pixels_per_unit = 1 if has_pixel_boxes else max(width, height) / SCALE
                boxes = np.minimum(boxes * pixels_per_unit, (width, height, width, height))
            label_ids = table.labels[box_start:box_stop].tolist()
            relations = table.relations[relation_start:relation_stop].tolist()
            try:
                scene.objects = [
                    Object(label_names[label_id], box)
                    for label_id, box in zip(label_ids, boxes.tolist(), strict=True)
                ]
                scene.relations = [
                    Relation(
                        subject_index - box_offset, predicate_names[predicate_id], object_index - box_offset
                    )
                    for subject_index, object_index, predicate_id in relations
                ]
            except KeyError as error:
                self.on_error(
                    f"{path}, row {row}: index {error} is not in the dictionaries, or is a box's background "
                    "class. Use the dictionaries that belong to this file, and give every box a class."
                )
                continue
            yield scene
