"""Time `vrdzoo inspect` on generated files of the official datasets' sizes. Linux only.

Usage: python benchmarks/formats.py [NAME ...]
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

rng = random.Random(0)
ZIPF_CUMULATIVE_WEIGHTS = list(accumulate(1 / rank for rank in range(1, 2000)))
IMAGE_SIZE = {"width": 800, "height": 600}
VG150_IMAGE_COUNTS = {"train": 70_651, "val": 5_000, "test": 32_422}
OBJECTS_PER_IMAGE = 11  # as in VG150
RELATIONS_PER_IMAGE = 6

JsonObject = dict[str, Any]


def sample_class_id(class_count: int) -> int:
    """Return a 0-based id from a long-tailed distribution, like that of real labels and predicates."""
    return rng.choices(range(class_count), cum_weights=ZIPF_CUMULATIVE_WEIGHTS[:class_count])[0]


def sample_xywh_box() -> list[int]:
    return [rng.randrange(1, 400), rng.randrange(1, 300), rng.randrange(9, 400), rng.randrange(9, 300)]


def sample_xyxy_box() -> list[float]:
    x, y, width, height = map(float, sample_xywh_box())
    return [x, y, x + width, y + height]


def sample_relations(
    relation_count: int, object_count: int, predicate_count: int, first_predicate_id: int = 0
) -> list[list[int]]:
    """Return [subject index, object index, predicate id] rows."""
    relations = []
    for _ in range(relation_count):
        subject_index, object_index = rng.sample(range(object_count), 2)
        predicate_id = first_predicate_id + sample_class_id(predicate_count)
        relations.append([subject_index, object_index, predicate_id])
    return relations


def generate_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix} {index}" for index in range(count)]


def generate_categories(prefix: str, count: int) -> list[JsonObject]:
    return [{"id": class_id, "name": name} for class_id, name in enumerate(generate_names(prefix, count), 1)]


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_json_stream(path: Path, brackets: str, entries: Iterable[str]) -> None:
    """Write serialized entries as a JSON array (`brackets="[]"`) or object (`"{}"`), one at a time."""
    with path.open("w") as file:
        file.write(brackets[0])
        for index, entry in enumerate(entries):
            file.write(f", {entry}" if index else entry)
        file.write(brackets[1])


def generate_coco_file(image_count: int, first_image_id: int) -> JsonObject:
    image_ids = range(first_image_id, first_image_id + image_count)
    images = [{"id": image_id, "file_name": f"{image_id}.jpg"} | IMAGE_SIZE for image_id in image_ids]
    annotations = [
        {
            "id": OBJECTS_PER_IMAGE * image_id + index,
            "image_id": image_id,
            "category_id": 1 + sample_class_id(150),
            "bbox": sample_xywh_box(),
            "area": 1234.0,
            "iscrowd": 0,
            "segmentation": [],
        }
        for image_id in image_ids
        for index in range(OBJECTS_PER_IMAGE)
    ]
    return {"images": images, "annotations": annotations, "categories": generate_categories("thing", 150)}


def sample_vg150_relations() -> list[list[int]]:
    return sample_relations(RELATIONS_PER_IMAGE, OBJECTS_PER_IMAGE, predicate_count=50, first_predicate_id=1)


def write_coco(root: Path) -> None:
    for split_index, (split, image_count) in enumerate(VG150_IMAGE_COUNTS.items()):
        file = generate_coco_file(image_count, first_image_id=split_index * 10**6)
        file["rel_categories"] = generate_categories("verb", 50)
        file["rel_annotations"] = []
        for image in file["images"]:
            first_annotation_id = OBJECTS_PER_IMAGE * image["id"]
            for subject_index, object_index, predicate_id in sample_vg150_relations():
                relation = {
                    "id": image["id"],
                    "image_id": image["id"],
                    "subject_id": first_annotation_id + subject_index,
                    "object_id": first_annotation_id + object_index,
                    "predicate_id": predicate_id,
                }
                file["rel_annotations"].append(relation)
        write_json(root / split / "_annotations.coco.json", file)


def write_reltr(root: Path) -> None:
    relation_file: JsonObject = {"rel_categories": ["__background__", *generate_names("verb", 50)]}
    for split_index, (split, image_count) in enumerate(VG150_IMAGE_COUNTS.items()):
        file = generate_coco_file(image_count, first_image_id=split_index * 10**6)
        write_json(root / f"{split}.json", file)
        relation_file[split] = {image["id"]: sample_vg150_relations() for image in file["images"]}
    write_json(root / "rel.json", relation_file)


def write_psg(root: Path) -> None:
    segment = {"id": 3648962, "category_id": 0, "iscrowd": 0, "isthing": 1, "area": 42555}
    images = []
    for image_id in range(48_749):
        annotations = [
            {"bbox": sample_xyxy_box(), "bbox_mode": 0, "category_id": sample_class_id(133)}
            for _ in range(OBJECTS_PER_IMAGE)
        ]
        image = {
            "image_id": str(image_id),
            "file_name": f"train2017/{image_id:012}.jpg",
            "segments_info": [segment] * OBJECTS_PER_IMAGE,
            "annotations": annotations,
            "relations": sample_relations(RELATIONS_PER_IMAGE, OBJECTS_PER_IMAGE, predicate_count=56),
        }
        images.append(image | IMAGE_SIZE)
    file = {
        "data": images,
        "thing_classes": generate_names("thing", 80),
        "stuff_classes": generate_names("stuff", 53),
        "predicate_classes": generate_names("verb", 56),
        "test_image_ids": [str(image_id) for image_id in range(2186)],
    }
    write_json(root / "psg.json", file)


def write_open_images(root: Path) -> None:
    """Write files like version 6: 3.3 million unsorted rows, most of them attributes."""

    def generate_lines(row_count: int, first_image_id: int) -> Iterator[str]:
        box_columns = "XMin1,XMax1,YMin1,YMax1,XMin2,XMax2,YMin2,YMax2"
        yield f"ImageID,LabelName1,LabelName2,{box_columns},RelationshipLabel\n"
        for _ in range(row_count):
            is_relation = rng.random() < 0.12
            image_count = row_count // (25 if is_relation else 5)
            image_id = first_image_id + rng.randrange(image_count)
            # Each minimum is below 0.5 and each maximum above it.
            coordinates = ",".join(f"{offset + rng.random() / 2:.6f}" for offset in (0, 0.5) * 4)
            predicate = f"verb_{sample_class_id(30)}" if is_relation else "is"
            labels = f"/m/{sample_class_id(300)},/m/{sample_class_id(300)}"
            yield f"{image_id:016x},{labels},{coordinates},{predicate}\n"

    row_counts = {"train": 3_174_291, "validation": 27_243, "test": 82_300}
    for split_index, (split, row_count) in enumerate(row_counts.items()):
        with (root / f"oidv6-{split}-annotations-vrd.csv").open("w") as file:
            file.writelines(generate_lines(row_count, first_image_id=split_index * 10**7))
    class_lines = [f"/m/{class_id},Thing {class_id}\n" for class_id in range(601)]
    (root / "class-descriptions-boxable.csv").write_text("".join(class_lines))


def write_gqa(root: Path) -> None:
    object_count = 17

    def serialize_image(image_id: int) -> str:
        object_ids = [str(object_count * image_id + index) for index in range(object_count)]
        objects: dict[str, JsonObject] = {}
        for object_id in object_ids:
            x, y, width, height = sample_xywh_box()
            name = f"thing {sample_class_id(1700)}"
            objects[object_id] = {
                "x": x,
                "y": y,
                "w": width,
                "h": height,
                "name": name,
                "attributes": ["white"],
                "relations": [],
            }
        for subject_index, object_index, predicate_id in sample_relations(
            51, object_count, predicate_count=310
        ):
            is_left_or_right = rng.random() < 0.85
            name = (
                f"to the {rng.choice(['left', 'right'])} of" if is_left_or_right else f"verb {predicate_id}"
            )
            subject = objects[object_ids[subject_index]]
            subject["relations"].append({"object": object_ids[object_index], "name": name})
        image = IMAGE_SIZE | {"objects": objects}
        return f'"{image_id}": {json.dumps(image)}'

    write_json_stream(root / "train_sceneGraphs.json", "{}", map(serialize_image, range(74_942)))
    write_json_stream(root / "val_sceneGraphs.json", "{}", map(serialize_image, range(74_942, 85_638)))


def write_hico(root: Path) -> None:
    def sample_pairs(pair_count: int) -> JsonObject:
        return {
            "boxes_h": [sample_xyxy_box() for _ in range(pair_count)],
            "boxes_o": [sample_xyxy_box() for _ in range(pair_count)],
            "object": [sample_class_id(80) for _ in range(pair_count)],
            "verb": [sample_class_id(117) for _ in range(pair_count)],
        }

    for split, image_count in (("train", 38_118), ("test", 9_658)):
        file = {
            "filenames": [f"HICO_{split}2015_{index:08}.jpg" for index in range(image_count)],
            "size": [[800, 600]] * image_count,
            "objects": generate_names("thing", 80),
            "verbs": generate_names("verb", 117),
            "annotation": [sample_pairs(4) for _ in range(image_count)],
        }
        write_json(root / f"instances_{split}2015.json", file)


def write_hico_ppdm(root: Path) -> None:
    for split, image_count in (("trainval", 37_633), ("test", 9_546)):
        images = []
        for index in range(image_count):
            file_name = f"HICO_{split.removesuffix('val')}2015_{index:08}.jpg"
            boxes = [{"bbox": sample_xyxy_box(), "category_id": 1 + sample_class_id(11)} for _ in range(6)]
            relations = sample_relations(4, len(boxes), predicate_count=117, first_predicate_id=1)
            interactions = [
                {"subject_id": subject_index, "object_id": object_index, "category_id": verb_id}
                for subject_index, object_index, verb_id in relations
            ]
            images.append({"file_name": file_name, "annotations": boxes, "hoi_annotation": interactions})
        write_json(root / f"{split}_hico.json", images)


def write_label_studio(root: Path) -> None:
    """Write 100,000 tasks. The format has no official size, and this is far more than a team annotates."""
    rectangle_fields = {
        "type": "rectanglelabels",
        "origin": "manual",
        "image_rotation": 0,
        "original_width": 800,
        "original_height": 600,
        "from_name": "label",
        "to_name": "image",
    }

    def serialize_task(task_id: int) -> str:
        values = [{key: 50 * rng.random() for key in ("x", "y", "width", "height")} for _ in range(10)]
        results: list[JsonObject] = []
        for index, value in enumerate(values):
            label_fields = {"rotation": 0, "rectanglelabels": [f"thing {sample_class_id(100)}"]}
            results.append({"id": f"box{index}", **rectangle_fields, "value": value | label_fields})
        for subject_index, object_index, predicate_id in sample_relations(6, len(values), predicate_count=50):
            relation = {
                "type": "relation",
                "from_id": f"box{subject_index}",
                "to_id": f"box{object_index}",
                "labels": [f"verb {predicate_id}"],
            }
            results.append(relation)
        image_url = f"/data/upload/1/{task_id:08x}-{task_id}.jpg"
        return json.dumps({"id": task_id, "data": {"image": image_url}, "annotations": [{"result": results}]})

    write_json_stream(root / "project-1.json", "[]", map(serialize_task, range(100_000)))


def measure_inspect(dataset_name: str, root: Path) -> str:
    """Run `vrdzoo inspect` in a subprocess. Return its input size, counts, time and peak memory as text."""
    input_mb = sum(path.stat().st_size for path in root.rglob("*")) / 1e6
    arguments = [
        "inspect",
        f"data={dataset_name}",
        f"data.root={root}",
        "pixels=false",
        f"output={root / 'out'}",
    ]
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "vrdzoo", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    wall_seconds = time.perf_counter() - start_time
    assert status == 0
    cpu_seconds = usage.ru_utime + usage.ru_stime
    peak_gb = usage.ru_maxrss * 1024 / 1e9

    summary = json.loads((root / "out/summary.json").read_text())
    counts = []
    for key in ("images", "objects", "relations"):
        total = sum(split[key] for split in summary["splits"].values())
        counts.append(f"{total:,} {key}")
    timing = f"{wall_seconds:.0f} s ({cpu_seconds:.0f} s of CPU)"
    return f"{input_mb:.0f} MB, {', '.join(counts)}: {timing}, {peak_gb:.2f} GB"


WRITERS = {
    "coco": write_coco,
    "reltr": write_reltr,
    "psg": write_psg,
    "open_images": write_open_images,
    "gqa": write_gqa,
    "hico": write_hico,
    "hico_ppdm": write_hico_ppdm,
    "label_studio": write_label_studio,
}


def main() -> None:
    for name in sys.argv[1:] or WRITERS:
        with TemporaryDirectory() as directory:
            root = Path(directory)
            # Generate the files in another process, because a child inherits this process's peak memory.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(WRITERS[name], root).result()
            print(f"{name}: {measure_inspect(name.removesuffix('_ppdm'), root)}", flush=True)


if __name__ == "__main__":
    main()
