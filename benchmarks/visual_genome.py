"""Time the `vg150` and `vgr` readers on generated files of Visual Genome's size.

Usage: python benchmarks/visual_genome.py
"""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
from common import in_fresh_process, peak_gb

from vrdzoo import SceneDataModule
from vrdzoo.data.registry import open_reader

IMAGE_COUNT = 108_000
FIRST_IMAGE_ID = 10_000
RAW_OBJECTS_PER_IMAGE = 20
RAW_RELATIONS_PER_IMAGE = 22  # 2.4 million in total
BOXES_PER_IMAGE = 11  # 1.2 million in total
RELATIONS_PER_IMAGE = 6  # 650,000 in total


def write_vg150(root: Path) -> None:
    rng = np.random.default_rng(0)
    image_indices = np.arange(IMAGE_COUNT)
    box_count = IMAGE_COUNT * BOXES_PER_IMAGE
    relation_count = IMAGE_COUNT * RELATIONS_PER_IMAGE
    with h5py.File(root / "VG-SGG.h5", "w") as file:
        file["split"] = 2 * (image_indices >= 0.7 * IMAGE_COUNT)
        for kind, count_per_image in (("box", BOXES_PER_IMAGE), ("rel", RELATIONS_PER_IMAGE)):
            file[f"img_to_first_{kind}"] = image_indices * count_per_image
            file[f"img_to_last_{kind}"] = (image_indices + 1) * count_per_image - 1
        file["boxes_1024"] = rng.integers((200, 200, 9, 9), (800, 500, 400, 400), (box_count, 4), np.int32)
        file["labels"] = 1 + rng.zipf(1.3, (box_count, 1)) % 150
        file["predicates"] = 1 + rng.zipf(1.5, (relation_count, 1)) % 50
        local_pairs = rng.integers(BOXES_PER_IMAGE, size=(relation_count, 2))
        box_offsets = (image_indices * BOXES_PER_IMAGE).repeat(RELATIONS_PER_IMAGE)
        file["relationships"] = local_pairs + box_offsets[:, None]
    dictionaries = {
        "idx_to_label": {index: f"thing {index}" for index in range(1, 151)},
        "idx_to_predicate": {index: f"verb {index}" for index in range(1, 51)},
    }
    (root / "VG-SGG-dicts.json").write_text(json.dumps(dictionaries))
    images = [
        {"image_id": FIRST_IMAGE_ID + index, "width": 800, "height": 600} for index in range(IMAGE_COUNT)
    ]
    (root / "image_data.json").write_text(json.dumps(images))


def serialize_raw_image(image_index: int, rng: np.random.Generator) -> str:
    """Return one entry of relationships.json."""
    boxes = rng.integers(9, 300, (RAW_OBJECTS_PER_IMAGE, 4)).tolist()
    label_ids = (rng.zipf(1.2, RAW_OBJECTS_PER_IMAGE) % 60_000).tolist()
    objects = [
        {
            "x": x,
            "y": y,
            "w": width,
            "h": height,
            "name": f"thing {label_id}",
            "synsets": ["x.n.01"],
            "object_id": image_index,
        }
        for (x, y, width, height), label_id in zip(boxes, label_ids, strict=True)
    ]
    pairs = rng.integers(RAW_OBJECTS_PER_IMAGE, size=(RAW_RELATIONS_PER_IMAGE, 2)).tolist()
    predicate_ids = (rng.zipf(1.4, RAW_RELATIONS_PER_IMAGE) % 30_000).tolist()
    relationships = [
        {
            "subject": objects[subject_index],
            "predicate": f"verb {predicate_id}",
            "object": objects[object_index],
            "synsets": ["along.r.01"],
            "relationship_id": image_index,
        }
        for (subject_index, object_index), predicate_id in zip(pairs, predicate_ids, strict=True)
    ]
    return json.dumps({"relationships": relationships, "image_id": FIRST_IMAGE_ID + image_index})


def write_raw_relationships(root: Path) -> None:
    rng = np.random.default_rng(0)
    with (root / "relationships.json").open("w") as file:
        for image_index in range(IMAGE_COUNT):
            file.write("," if image_index else "[")
            file.write(serialize_raw_image(image_index, rng))
        file.write("]")


def measure_startup(dataset_name: str, root: Path) -> str:
    """Time the data preparation that `train` does before its first step, excluding imports."""
    import_gb = peak_gb()
    start_time = time.perf_counter()
    data = SceneDataModule(open_reader({"name": dataset_name, "root": root}, False, root / "cache"))
    data.compute_fingerprint()
    assert data.vocabulary.predicates
    assert data.seen_triplets
    assert data.splits["train"].statistics.annotated_image_count
    next(iter(data.train_dataloader()))
    seconds = time.perf_counter() - start_time
    return f"{seconds:.1f} s, {peak_gb():.2f} GB, of which libraries {import_gb:.2f} GB"


def read_private_memory_mb(_batch: object) -> float:
    """Return the process's unshared memory. Used as `collate_fn`, so that it runs in the loader's workers."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1000


def measure_worker_memory(root: Path) -> str:
    settings = {"name": "vg150", "root": root, "workers": 2, "batch_size": 64}
    data = SceneDataModule(open_reader(settings, False, root))
    loader = data.train_dataloader()
    loader.collate_fn = read_private_memory_mb
    loader.multiprocessing_context = "fork"
    memory_mb = list(loader)
    dataset_mb = data.splits["train"].buffer.size / 1e6
    return f"{memory_mb[0]:.0f} MB initially, {max(memory_mb):.0f} MB at peak; dataset: {dataset_mb:.0f} MB"


def main() -> None:
    with TemporaryDirectory() as directory:
        root = Path(directory)
        in_fresh_process(write_vg150, root)
        in_fresh_process(write_raw_relationships, root)
        for label, dataset_name in (("vg150", "vg150"), ("vgr, uncached", "vgr"), ("vgr, cached", "vgr")):
            print(f"{label}: {in_fresh_process(measure_startup, dataset_name, root)}", flush=True)
        worker_memory = in_fresh_process(measure_worker_memory, root)
        print(f"Private memory of a loader worker over one epoch (Linux): {worker_memory}")


if __name__ == "__main__":
    main()
