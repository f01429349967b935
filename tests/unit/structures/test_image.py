"""Decoding images with `LazyImage`: color modes, EXIF rotation, arrays and invalid files."""

import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from vrdzoo import InputError, Scene
from vrdzoo.structures.image import MAX_PIXELS, LazyImage
from vrdzoo.structures.validation import find_image_error

GRAY_IMAGE = Image.new("RGB", (6, 4), (100, 100, 100))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", GRAY_IMAGE.convert("L")),
        ("palette.gif", GRAY_IMAGE.quantize()),
        ("alpha.png", GRAY_IMAGE.convert("RGBA")),
        ("print.JPG", GRAY_IMAGE.convert("CMYK")),
        ("deep.png", Image.fromarray(np.full((4, 6), 100 * 257, np.uint16))),
        ("café 写真.webp", GRAY_IMAGE),
    ],
)
def test_every_color_mode_decodes_to_the_same_rgb(tmp_path, name, image):
    image.save(tmp_path / name)
    pixels = np.array(LazyImage(tmp_path / name).open()).astype(int)
    assert pixels.shape == (4, 6, 3)
    assert np.abs(pixels - 100).max() <= 2


def test_path_pil_image_and_tensor_decode_to_the_same_pixels(tmp_path):
    pixels = torch.arange(72, dtype=torch.uint8).view(3, 4, 6)
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(tmp_path / "a.png")
    sources = [tmp_path / "a.png", Image.open(tmp_path / "a.png").copy(), pixels, pixels / 255]
    assert len({LazyImage(source).open().tobytes() for source in sources}) == 1
    with pytest.raises(InputError, match="floats from 0 to 1"):
        LazyImage(pixels.float())


def test_threads_can_share_an_unloaded_pil_image(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(600, 800, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as unloaded_image, ThreadPoolExecutor(8) as pool:
        decoded_images = list(pool.map(LazyImage.open, [LazyImage(unloaded_image) for _ in range(8)]))
    assert all(np.array_equal(image, pixels) for image in decoded_images)


def test_exif_rotation_is_applied_only_if_upright(tmp_path):
    image = Image.new("RGB", (40, 20), "white")
    image.paste("black", (0, 0, 20, 20))
    exif = Image.Exif()
    exif[0x0112] = 6  # 90 degrees clockwise, which puts the left half on top
    path = tmp_path / "phone.jpg"
    image.save(path, exif=exif)
    upright = LazyImage(path)
    stored = LazyImage(path, upright=False)
    assert (upright.size(), stored.size()) == ((20, 40), (40, 20))
    assert upright.open().getpixel((15, 5))[0] < 20 < upright.open().getpixel((5, 35))[0]
    assert upright.compute_cache_key() != stored.compute_cache_key()
    scene = Scene(image="phone.jpg", width=40, height=20, objects=[], relations=[])
    assert find_image_error(scene, stored) is None
    assert "20 x 40 pixels after its EXIF rotation" in find_image_error(scene, upright)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("remaining_fraction", [0, 0.6])
def test_truncated_file_error_names_the_file(tmp_path, suffix, remaining_fraction):
    path = tmp_path / f"truncated.{suffix}"
    Image.effect_noise((200, 200), 50).save(path)
    byte_count = int(remaining_fraction * path.stat().st_size)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=f"truncated.{suffix}: not a readable image"):
        LazyImage(path).read_metadata()


@pytest.mark.parametrize("size", [13_000, 60_000])
def test_image_over_max_pixels_raises_before_decoding(tmp_path, size):
    path = tmp_path / "huge.ppm"
    path.write_bytes(f"P6 {size} {size} 255\n".encode())
    with pytest.raises(InputError, match="Scale it down"):
        LazyImage(path).open()


def test_pillow_still_needs_the_global_warning_filter():
    """If this fails, remove or revise the `DecompressionBombWarning` filter in structures/image.py."""
    assert list(inspect.signature(Image.open).parameters) == ["fp", "mode", "formats"]  # no per-call limit
    # Pillow warns above MAX_IMAGE_PIXELS, and raises above twice that.
    assert Image.MAX_IMAGE_PIXELS < MAX_PIXELS <= 2 * Image.MAX_IMAGE_PIXELS


def test_image_between_pillow_limit_and_max_pixels_opens_without_warning(tmp_path):
    path = tmp_path / "large.ppm"
    path.write_bytes(b"P6 12000 12000 255\n")
    with pytest.warns(Image.DecompressionBombWarning):
        Image.open(path).close()
    # Use a subprocess, because pytest resets the warning filters for each test.
    program = (
        "import sys; from vrdzoo.structures.image import LazyImage; print(LazyImage(sys.argv[1]).size())"
    )
    process = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert process.stdout.strip() == "(12000, 12000)"
    assert "DecompressionBombWarning" not in process.stderr


@pytest.mark.parametrize("suffix", ["tif", "avif", "png", "webp"])
@pytest.mark.parametrize("upright", [True, False])
def test_size_of_rotated_file_matches_decoded_size(tmp_path, suffix, upright):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"a.{suffix}"
    Image.new("RGB", (40, 20)).save(path, exif=exif)
    image = LazyImage(path, upright)
    assert image.size() == image.read_metadata().size(upright) == image.open().size
    assert not upright or image.size() == (20, 40)


@pytest.mark.parametrize(
    ("white_level", "dtype"), [(1, np.float32), (255, np.float32), (255, np.int32), (65535, np.int32)]
)
def test_32_bit_tiff_is_rescaled_to_8_bit(tmp_path, white_level, dtype):
    pixels = (np.array([[0, 0.2, 0.6, 1]]) * white_level).astype(dtype)
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    assert np.array(LazyImage(tmp_path / "a.tif").open())[0, :, 0].tolist() == [0, 51, 153, 255]


@pytest.mark.parametrize("value", [-500, 1e9, float("nan")])
def test_tiff_with_out_of_range_values_raises(tmp_path, value):
    Image.fromarray(np.array([[3, value]], np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="scale them"):
        LazyImage(tmp_path / "a.tif").read_metadata()


def test_numpy_arrays_are_validated_and_converted():
    pixels = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    for array in (pixels, pixels / 255, pixels.astype(int), np.dstack([pixels, np.full((4, 6), 255)])):
        assert np.array_equal(LazyImage(array).open(), pixels)
    assert LazyImage(pixels[..., 0]).size() == (6, 4)
    for array in (pixels * 1.0, pixels.transpose(2, 0, 1), None, [1, 2]):
        with pytest.raises(InputError, match="floats from 0 to 1"):
            LazyImage(array)
