"""The default models at their real sizes with random weights, and generated inputs. Nothing is downloaded."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from scenes import LABELS, PREDICATES, random_scene

ASPECT_RATIOS = (4 / 3, 3 / 2, 4 / 3, 3 / 4, 3 / 2, 2 / 3, 4 / 3, 16 / 9, 1, 1.4)  # about those of VRD
DISTINCT_JPEG_COUNT = 140  # the others are copies, which `predict` does not recognize


def write_head_models(directory: Path) -> dict[str, dict]:
    """Return the settings of each head."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LABELS]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    text_config = {"num_hidden_layers": 1}  # the text tower runs once, and is not timed
    models = {
        "bert": transformers.BertModel(transformers.BertConfig(vocab_size=len(words))),
        "words": transformers.BertModel(
            transformers.BertConfig(vocab_size=len(words), hidden_size=384, num_hidden_layers=1)
        ),
        "siglip": transformers.SiglipModel(transformers.SiglipConfig(text_config=text_config)),
    }
    for name, model in models.items():
        model.save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    for name in ("resnet50", "vgg16"):
        (directory / name).mkdir()
        (directory / name / "config.json").write_text(json.dumps({"architecture": name}))
        state = torchvision.models.get_model(name).state_dict()
        weights = {key: weight for key, weight in state.items() if "classifier" not in key}
        save_file(weights, directory / name / "model.safetensors")
    common = {"words": {"model": str(directory / "words")}, "cache": directory / "cache"}
    return {
        "rvl_bert": common | {"bert": str(directory / "bert"), "backbone": str(directory / "resnet50")},
        "lpga": common | {"backbone": str(directory / "vgg16")},
        **dict.fromkeys(("onepass", "motifs", "vtranse"), common | {"backbone": str(directory / "siglip")}),
    }


def write_detector(directory: Path) -> str:
    """Return the name of a DETR whose queries give different boxes and classes."""
    config = transformers.DetrConfig(
        backbone_config=transformers.TimmBackboneConfig(backbone="resnet50", out_indices=[4]),
        id2label=dict(enumerate(LABELS[:91])),
    )
    model = transformers.DetrForObjectDetection(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            # Sharp cross-attention and weak other residuals keep the queries apart.
            is_weak = "fc2" in name or "self_attn.o_proj" in name
            gain = 0.05 if is_weak else 3 if "encoder_attn" in name else 1
            torch.nn.init.normal_(weight, std=gain * weight[0].numel() ** -0.5)
    torch.nn.init.normal_(model.model.query_position_embeddings.weight, std=3)
    model.bbox_predictor.layers[-1].bias.data[2:] = -3  # small boxes, which do not suppress each other
    model.save_pretrained(directory)
    transformers.DetrImageProcessor().save_pretrained(directory)
    return f"{directory}:576"


def get_image_size(index: int, long_side: int) -> tuple[int, int]:
    ratio = ASPECT_RATIOS[index % len(ASPECT_RATIOS)]
    short_side = round(long_side / max(ratio, 1 / ratio)) - index % 7
    return (long_side, short_side) if ratio >= 1 else (short_side, long_side)


def write_jpegs(directory: Path, count: int) -> None:
    """Write images with a long side of 1,024, and the 250 kB of a camera's JPEG of that size."""

    def write_jpeg(index: int) -> None:
        rng = np.random.default_rng(index)
        size = get_image_size(index, 1024)
        smooth = Image.fromarray(rng.integers(32, 224, (24, 32, 3), np.uint8)).resize(size)
        pixels = np.asarray(smooth) + rng.integers(0, 20, (*size[::-1], 1), np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=90)

    directory.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_jpeg, range(min(count, DISTINCT_JPEG_COUNT))))
    for index in range(DISTINCT_JPEG_COUNT, count):
        shutil.copy(directory / f"{index % DISTINCT_JPEG_COUNT}.jpg", directory / f"{index}.jpg")


def write_training_data(directory: Path, count: int) -> None:
    """Write scenes of VRD's size: 3 to 11 objects, and about 8 relations."""
    directory.mkdir()
    with (directory / "train.jsonl").open("w") as file:
        for index in range(count):
            object_count = 3 + index % 9
            image, boxes, labels = random_scene(object_count, get_image_size(index, 384), index)
            image.save(directory / f"{index}.jpg")
            objects = [{"label": x, "box": box} for x, box in zip(labels, boxes.tolist(), strict=True)]
            pairs = list(permutations(range(object_count), 2))[:: max(1, object_count - 2)]
            relations = [
                {"subject": first, "predicate": PREDICATES[(index + first) % 70], "object": second}
                for first, second in pairs
            ]
            print(
                json.dumps({"image": f"{index}.jpg", "objects": objects, "relations": relations}), file=file
            )
