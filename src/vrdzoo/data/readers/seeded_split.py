"""A reproducible train/test split for datasets whose files define none."""

import hashlib

import numpy as np

from vrdzoo.data.packed import PackedScenes


def compute_test_mask(scenes: PackedScenes, test_fraction: float, seed: int) -> np.ndarray:
    """Return a boolean array that is True for the scenes of the test split.

    The split depends on a hash of the image's id, so an image stays in its split as the dataset grows.
    Scenes that share an image file all use the lowest of their ids.
    """
    scene_ids, image_paths, has_relations = [], [], []
    for scene in scenes:
        scene_ids.append(scene.name)
        image_paths.append(scene.image or scene.name)
        has_relations.append(bool(scene.relations))

    lowest_id_by_path: dict[str, str] = {}
    for scene_id, image_path in zip(scene_ids, image_paths, strict=True):
        lowest_id = lowest_id_by_path.setdefault(image_path, scene_id)
        if (len(scene_id), scene_id) < (len(lowest_id), lowest_id):  # numeric order for decimal ids
            lowest_id_by_path[image_path] = scene_id

    hashes = np.array([_hash_to_unit_interval(lowest_id_by_path[path], seed) for path in image_paths])
    annotated_hashes = hashes[np.array(has_relations, bool)]
    threshold = test_fraction
    if test_fraction and annotated_hashes.size:
        # Both splits need an image with relations. If there is only one, the training split gets it.
        threshold = max(threshold, np.nextafter(annotated_hashes.min(), 1))
        threshold = min(threshold, annotated_hashes.max())
    return hashes < threshold


def _hash_to_unit_interval(scene_id: str, seed: int) -> float:
    digest = hashlib.sha256(f"{seed} {scene_id}".encode()).digest()
    return int.from_bytes(digest[:4]) / 2**32
