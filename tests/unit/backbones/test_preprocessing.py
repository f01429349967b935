"""A backbone's features are those that its own image processor or data config gives."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from vrdzoo import Vocabulary, load
from vrdzoo.backbones.vision import VisionBackbone
from vrdzoo.storage.hub import Hub

SIZE = 64
PIXELS = np.random.default_rng(0).integers(256, size=(SIZE, SIZE, 3), dtype=np.uint8)


def save_siglip(tiny, directory):
    """With its whole processor, whose settings transformers 5 writes into processor_config.json."""
    model = transformers.SiglipModel.from_pretrained(tiny.directory / "siglip")
    image_processor = transformers.SiglipImageProcessor(image_mean=[0.4, 0.5, 0.6], image_std=[0.5, 0.3, 0.4])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.directory / "siglip")
    for part in (model, transformers.SiglipProcessor(image_processor, tokenizer)):
        part.save_pretrained(directory)
    assert not (directory / "preprocessor_config.json").exists()
    return image_processor


@pytest.mark.parametrize(
    ("processor_name", "options"),
    [
        ("MobileViT", {"do_center_crop": False}),
        ("EfficientNet", {"include_top": True}),
        ("EfficientNet", {"include_top": False, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("ViT", {"do_normalize": False}),
        ("CLIP", {"do_center_crop": False}),
        ("Siglip", {}),
    ],
)
def test_normalization_is_that_of_the_image_processor(tiny, tmp_path, processor_name, options):
    if processor_name == "Siglip":
        processor = save_siglip(tiny, tmp_path)
    else:
        processor = getattr(transformers, f"{processor_name}ImageProcessor")(**options)
        for part in (transformers.AutoModel.from_pretrained(tiny.directory / "dino"), processor):
            part.save_pretrained(tmp_path)
    expected = processor(images=Image.fromarray(PIXELS), do_resize=False, return_tensors="pt")["pixel_values"]
    backbone = VisionBackbone(str(tmp_path), Hub(), finetune=False)
    torch.testing.assert_close(
        backbone.normalize_pixels(torch.from_numpy(PIXELS)[None]), expected, atol=1e-4, rtol=1e-4
    )


def test_an_earlier_checkpoint_keeps_the_normalization_that_it_was_trained_with(tiny, tmp_path):
    save_siglip(tiny, tmp_path / "siglip")
    content = tiny.head(
        "onepass", Vocabulary(("a",), ("on",)), backbone=str(tmp_path / "siglip")
    ).checkpoint()
    torch.save(content, tmp_path / "new.ckpt")
    del content["preprocessing_version"]
    torch.save(content, tmp_path / "old.ckpt")
    load(tmp_path / "old.ckpt").save_pretrained(tmp_path / "saved")
    means = [
        load(tmp_path / name).backbone.mean.flatten().tolist() for name in ("new.ckpt", "old.ckpt", "saved")
    ]
    assert np.allclose(means, [[0.4, 0.5, 0.6], *[[0.485, 0.456, 0.406]] * 2])


@pytest.mark.parametrize(
    ("architecture", "map_size"), [("pit_ti_224", 7), ("crossvit_tiny_240", 14), ("coat_tiny", 7)]
)
def test_a_timm_model_without_one_final_map_gives_its_last_stage(tmp_path, architecture, map_size):
    timm.models.save_for_hf(timm.create_model(architecture), tmp_path, safe_serialization=True)
    backbone = VisionBackbone(str(tmp_path), Hub(), finetune=False)
    width, height = backbone.fixed_size or (224, 224)
    maps = backbone(torch.zeros(1, height, width, 3, dtype=torch.uint8))
    assert maps.shape == (1, backbone.channels, map_size, map_size)
