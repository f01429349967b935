"""Writers of small datasets in the official file layouts. Each writer has the name of its dataset.

In every image the subject is the red box, a person, and the object is the blue box, a bike.
"""

import json
import zlib

import h5py
import numpy as np
from PIL import Image
from support import write_lines

SIZE = (128, 64)
WIDTH, HEIGHT = SIZE
RED = (80, 8, 120, 24)
BLUE = (8, 32, 40, 56)
COUNT = 8  # images per split


def write_image(path):
    """Write an image with the red and the blue box. Its content is unique to its file name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", SIZE, "white")
    image.paste("red", RED)
    image.paste("blue", BLUE)
    bar_width = 1 + zlib.crc32(path.name.encode()) % 127
    image.paste("black", (0, 60, bar_width, 64))
    image.save(path, quality=95, comment=path.name)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def get_predicate(image_id):
    return ("on", "ride")[image_id % 2]


def convert_to_xywh(box):
    x0, y0, x1, y1 = box
    return [x0, y0, x1 - x0, y1 - y0]


def convert_to_yyxx(box):
    x0, y0, x1, y1 = box
    return [y0, y1, x0, x1]


def convert_to_one_based(box):
    x0, y0, x1, y1 = box
    return [x0 + 1, y0 + 1, x1, y1]


def build_xywh_fields(box):
    return dict(zip("xywh", convert_to_xywh(box), strict=True))


def vrd(root, annotation_directory="", image_directory="sg_dataset"):
    files = {"objects": ["person", "bike"], "predicates": ["on", "ride", "under"]}
    pair = {
        "subject": {"category": 0, "bbox": convert_to_yyxx(RED)},
        "object": {"category": 1, "bbox": convert_to_yyxx(BLUE)},
    }
    for split in ("train", "test"):
        annotations = {}
        for index in range(COUNT):
            # An official key may have another extension than its file.
            annotations[f"{split}{index}.png"] = [pair | {"predicate": index % 2}]
            write_image(root / image_directory / f"sg_{split}_images" / f"{split}{index}.jpg")
        annotations["empty.jpg"] = []
        files[f"annotations_{split}"] = annotations
    for name, content in files.items():
        write_json(root / annotation_directory / f"{name}.json", content)


def spatialsense(root):
    pair = {
        "subject": {"name": "Person", "bbox": convert_to_yyxx(RED)},
        "object": {"name": "bike", "bbox": convert_to_yyxx(BLUE)},
    }
    relations = [pair | {"predicate": "above", "label": True}, pair | {"predicate": "under", "label": False}]
    images = []
    for index in range(3 * COUNT):
        source = "flickr" if index % 2 else "nyu"
        url = f"https://example.org/3/{index}.jpg" if source == "flickr" else f"/images/nyu/{index}.jpg"
        write_image(root / "images" / source / f"{index}.jpg")
        split = ("train", "valid", "test")[index // COUNT]
        images.append(
            {"url": url, "width": WIDTH, "height": HEIGHT, "split": split, "annotations": relations}
        )
    write_json(root / "annotations.json", images)


def write_visual_genome_images(root):
    """Write image_data.json and the images, and return the ids of the usable images.

    Image 1592 is one of the four corrupt ones: it is in image_data.json, but not in the HDF5 file.
    """
    image_ids = list(range(1588, 1589 + 2 * COUNT))
    entries = [{"image_id": image_id, "width": WIDTH, "height": HEIGHT} for image_id in image_ids]
    write_json(root / "image_data.json", entries)
    image_ids.remove(1592)
    for image_id in image_ids:
        directory = "VG_100K" if image_id % 2 else "VG_100K_2"
        write_image(root / directory / f"{image_id}.jpg")
    return image_ids


def vg150(root):
    image_count = len(write_visual_genome_images(root))
    corners = np.array([RED, BLUE]) * 1024 // WIDTH
    centers = (corners[:, :2] + corners[:, 2:]) // 2
    sizes = corners[:, 2:] - corners[:, :2]
    first_box_indices = 2 * np.arange(image_count)
    relation_indices = np.arange(image_count)
    relation_indices[1] = -466572  # any negative index means that the image has no relations
    with h5py.File(root / "VG-SGG.h5", "w") as file:
        file["split"] = np.repeat([0, 2], image_count // 2)
        file["img_to_first_box"] = first_box_indices
        file["img_to_last_box"] = first_box_indices + 1
        file["img_to_first_rel"] = file["img_to_last_rel"] = relation_indices
        file["boxes_1024"] = np.tile(np.hstack([centers, sizes]), (image_count, 1))
        file["labels"] = np.tile([[2], [1]], (image_count, 1))
        file["relationships"] = np.column_stack([first_box_indices, first_box_indices + 1])
        file["predicates"] = 1 + np.arange(image_count)[:, None] % 2
    dictionaries = {"idx_to_label": {1: "bike", 2: "person"}, "idx_to_predicate": {1: "on", 2: "ride"}}
    write_json(root / "VG-SGG-dicts.json", dictionaries)


def vgr(root):
    red = build_xywh_fields(RED)
    blue = build_xywh_fields(BLUE)
    pair = {"subject": red | {"names": ["Persons"]}, "object": blue | {"name": "bike."}}
    images = []
    for image_id in write_visual_genome_images(root):
        predicate = ("ON", "riding")[image_id % 2]
        images.append({"image_id": image_id, "relationships": [pair | {"predicate": predicate}]})
    rare_relation = {"subject": red | {"name": "rare"}, "object": blue | {"name": "bike"}, "predicate": "on"}
    images[0]["relationships"].append(rare_relation)
    write_json(root / "relationships.json", images)
    (root / "object_alias.txt").write_text("person,persons\n")
    (root / "relationship_alias.txt").write_text("ride,rides\nrides,riding\n")


def jsonl(root):
    objects = [{"label": "person", "box": RED}, {"label": "bike", "box": BLUE}]
    for split in ("train", "test"):
        scenes = []
        for index in range(COUNT):
            image_path = f"images/{split}{index}.jpg"
            write_image(root / image_path)
            relation = {"subject": 0, "predicate": get_predicate(index), "object": 1}
            scenes.append({"image": image_path, "objects": objects, "relations": [relation]})
        write_lines(root / f"{split}.jsonl", scenes)


def write_split_images(root, path_template):
    """Write the images to `path_template`, which may use {split} and {id}. Return (split, ids) pairs."""
    ids_by_split = {"train": range(COUNT), "test": range(COUNT, 2 * COUNT)}
    for split, image_ids in ids_by_split.items():
        for image_id in image_ids:
            write_image(root / path_template.format(split=split, id=image_id))
    return ids_by_split.items()


def build_coco_file(image_ids, get_first_annotation_id):
    """Return a COCO detection file in which the object precedes the subject and categories are unsorted."""
    images = [
        {"id": image_id, "file_name": f"{image_id}.jpg", "width": WIDTH, "height": HEIGHT}
        for image_id in image_ids
    ]
    categories = [{"id": 7, "name": "Person"}, {"id": 0, "name": "bike"}]
    annotations = [
        {
            "id": get_first_annotation_id(image_id) + offset,
            "image_id": image_id,
            "category_id": category_id,
            "bbox": convert_to_xywh(box),
        }
        for offset, (category_id, box) in enumerate([(0, BLUE), (7, RED)])
        for image_id in image_ids
    ]
    return {"images": images, "categories": categories, "annotations": annotations}


def coco(root):
    predicates = [{"id": 10, "name": "ride"}, {"id": 0, "name": "on"}, {"id": 2, "name": "under"}]
    for split, image_ids in write_split_images(root, "{split}/{id}.jpg"):
        file = build_coco_file(image_ids, lambda _: 5)  # every image reuses the annotation ids 5 and 6
        file["rel_annotations"] = [
            {"image_id": image_id, "subject_id": 6, "object_id": 5, "predicate_id": 10 * (image_id % 2)}
            for image_id in image_ids
        ]
        file["rel_categories"] = predicates
        write_json(root / split / "_annotations.coco.json", file)


def reltr(root):
    relation_file = {"rel_categories": ["__background__", "on", "under", "ride"]}
    for split, image_ids in write_split_images(root, "images/{id}.jpg"):
        write_json(root / f"{split}.json", build_coco_file(image_ids, lambda image_id: 100 + 2 * image_id))
        relation_file[split] = {image_id: [[1, 0, 1 + 2 * (image_id % 2)]] for image_id in image_ids}
    write_json(root / "rel.json", relation_file)


def psg(root):
    annotations = [
        {"bbox": RED, "bbox_mode": 0, "category_id": 0},
        {"bbox": convert_to_xywh(BLUE), "bbox_mode": 1, "category_id": 1},
    ]
    ids_by_split = dict(write_split_images(root, "coco/val2017/{id:012}.jpg"))
    images = []
    for image_id in (*ids_by_split["train"], *ids_by_split["test"]):
        relation = [0, 1, 2 * (image_id % 2)]
        image = {
            "image_id": str(image_id),
            "file_name": f"val2017/{image_id:012}.jpg",
            "width": WIDTH,
            "height": HEIGHT,
            "annotations": annotations,
            "relations": [relation, relation],
        }
        images.append(image)
    file = {
        "thing_classes": ["person"],
        "stuff_classes": ["bike"],
        "predicate_classes": ["on", "under", "ride"],
        "data": images,
        "test_image_ids": [str(image_id) for image_id in ids_by_split["test"]],
    }
    write_json(root / "psg/psg.json", file)


def open_images(root):
    def format_box(box):
        x0, y0, x1, y1 = box
        return f"{x0 / WIDTH},{x1 / WIDTH},{y0 / HEIGHT},{y1 / HEIGHT}"

    red = format_box(RED)
    blue = format_box(BLUE)
    header = "ImageID,LabelName1,LabelName2,XMin1,XMax1,YMin1,YMax1,XMin2,XMax2,YMin2,YMax2,RelationshipLabel"
    for split, image_ids in write_split_images(root, "{split}/{id}.jpg"):
        lines = [header]
        lines += [f"{image_id},/m/b,/m/wood,{blue},{blue},is" for image_id in image_ids]
        lines += [f"{image_id},/m/p,/m/b,{red},{blue},{get_predicate(image_id)}" for image_id in image_ids]
        (root / f"oidv6-{split}-annotations-vrd.csv").write_text("\n".join(lines))
    (root / "class-descriptions-boxable.csv").write_text("/m/p,Person\n/m/b,Bike\n")


def gqa(root):
    def build_image(image_id):
        person = {"name": "person", "relations": [{"name": get_predicate(image_id), "object": "9"}]}
        bike = {"name": "bike", "attributes": ["blue"], "relations": []}
        objects = {"9": bike | build_xywh_fields(BLUE), "3": person | build_xywh_fields(RED)}
        return {"width": WIDTH, "height": HEIGHT, "objects": objects}

    for split, image_ids in write_split_images(root, "images/{id}.jpg"):
        images = {image_id: build_image(image_id) for image_id in image_ids}
        write_json(root / f"{split}_sceneGraphs.json", images)


def hico(root):
    pairs = {
        "boxes_h": [convert_to_one_based(RED)] * 2,
        "boxes_o": [convert_to_one_based(BLUE)] * 2,
        "object": [0, 0],
    }
    for split, image_ids in write_split_images(root, "hico_20160224_det/images/{split}2015/{id}.jpg"):
        file = {
            "filenames": [f"{image_id}.jpg" for image_id in image_ids],
            "size": [SIZE] * COUNT,
            "objects": ["bike", "person"],
            "verbs": ["on", "no_interaction", "ride", "sit_on"],
            "annotation": [pairs | {"verb": [1, 2 * (image_id % 2)]} for image_id in image_ids],
        }
        write_json(root / f"instances_{split}2015.json", file)


def build_rectangle_result(region_id, box, label, **extra_values):
    """Return a Label Studio rectangle, whose coordinates are percentages of the image size."""
    x, y, width, height = convert_to_xywh(box)
    value = extra_values | {
        "x": 100 * x / WIDTH,
        "y": 100 * y / HEIGHT,
        "width": 100 * width / WIDTH,
        "height": 100 * height / HEIGHT,
        "rectanglelabels": [label] if label else [],
    }
    return {
        "id": region_id,
        "type": "rectanglelabels",
        "original_width": WIDTH,
        "original_height": HEIGHT,
        "value": value,
    }


def build_relation_result(from_id, to_id, *labels, direction="right"):
    return {"type": "relation", "from_id": from_id, "to_id": to_id, "direction": direction, "labels": labels}


def build_task(task_id, *results):
    """Return a Label Studio task with `results`, or by default with the person, the bike and one relation."""
    results = results or [
        build_rectangle_result("r", RED, "person"),
        build_rectangle_result("b", BLUE, "bike"),
        build_relation_result("r", "b", get_predicate(task_id)),
    ]
    return {
        "id": task_id,
        "data": {"image": f"/data/upload/1/{task_id:08x}-my%20{task_id}.jpg"},
        "annotations": [{"result": results}],
    }


def label_studio(root):
    for split, image_ids in write_split_images(root, "my {id}.jpg"):
        write_json(root / f"{split}.json", [build_task(image_id) for image_id in image_ids])


# The tests train every head on each of the WRITERS.
WRITERS = {writer.__name__: writer for writer in (vrd, spatialsense, vg150, vgr, jsonl)}
# The FORMATS all give the same scenes, so training one head on them is enough.
FORMATS = {writer.__name__: writer for writer in (coco, reltr, psg, open_images, gqa, hico, label_studio)}
