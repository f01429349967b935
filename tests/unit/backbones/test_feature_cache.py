import multiprocessing
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image, ImageOps
from support import HEADS, QUICK, compute_logits, has_same_weights, read_results

from vrdzoo import Vocabulary, load
from vrdzoo.backbones.batching import run_grouped_by_shape
from vrdzoo.backbones.cache import CacheNamespace, FeatureCache
from vrdzoo.data.flips import flip_example
from vrdzoo.structures.example import build_example

BOXES, LABELS = [[5, 5, 40, 40], [30, 10, 80, 50]], ["circle", "square"]
FORMS = [*((name, {}) for name in HEADS), ("lpga", {"backbone_pass": "crop"})]


def write_noise_image(path, seed):
    pixels = torch.randint(256, (60, 90, 3), generator=torch.manual_seed(seed), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(path)  # BMP: every such file has the same size
    return path


def fetch_numbers(cache, numbers):
    """Each number's feature is that number, 50,000 times: 100 kB. Returns how many were computed."""
    lookup = CacheNamespace(cache, "test")
    request = lookup.request_features(list(map(str, numbers)), numbers.__getitem__)
    features = lookup.resolve_request(
        request, lambda missing: (torch.full((50_000,), float(n)) for n in missing)
    )
    assert [feature.unique().tolist() for feature in features] == [[number] for number in numbers]
    return len(request.miss_inputs)


def write_continuously(directory, step):
    for start in range(0, 2000, step):
        fetch_numbers(FeatureCache(directory), range(start, start + step))


@pytest.mark.parametrize("name", HEADS)
def test_a_second_seed_computes_no_feature(vrdzoo, name, monkeypatch):
    arguments = ("train", f"model={name}", "data.images=12", "cache=own", *QUICK)
    vrdzoo(*arguments, "seed=0")
    monkeypatch.setattr("vrdzoo.workflows.scoring.TIMED_IMAGES", 0)  # latency is timed without the cache
    monkeypatch.setattr(
        "vrdzoo.structures.image.LazyImage.open", lambda _: pytest.fail("a photograph was decoded")
    )
    vrdzoo(*arguments, "seed=1")


@pytest.mark.parametrize(("name", "settings"), FORMS)
def test_warm_scores_are_cold_scores_whatever_changes(tiny, tmp_path, name, settings):
    def predict_scores(cache_gb, boxes=BOXES, alter_weights=False, **more):
        vocabulary = Vocabulary(tuple(LABELS), ("on", "under"))
        head = tiny.head(name, vocabulary, cache=tmp_path, cache_gb=cache_gb, **settings | more)
        if alter_weights:
            with torch.no_grad():
                list(head.backbone.parameters())[-1].add_(1)
        return [row.score for row in head.predict(tmp_path / "a.bmp", boxes, LABELS, k=2).relations]

    seen = []
    smaller = {"image_size": 42, "crop_size": 48} if name == "lpga" else {"image_size": 42}
    moved = [BOXES[0], [30, 10, 60, 58]]
    for seed, change in ((0, {}), (1, {}), (1, {"boxes": moved}), (1, {"alter_weights": True}), (1, smaller)):
        write_noise_image(tmp_path / "a.bmp", seed)
        uncached = predict_scores(0, **change)
        assert predict_scores(1, **change) == uncached == predict_scores(1, **change)
        assert uncached not in seen
        seen.append(uncached)


@pytest.mark.parametrize(("name", "settings"), FORMS)
def test_without_a_cache_images_are_distinguished_without_hashing(
    tiny, tmp_path, monkeypatch, name, settings
):
    def predict_scores(cache_gb):
        vocabulary = Vocabulary(tuple(LABELS), ("on", "under"))
        head = tiny.head(name, vocabulary, cache=tmp_path, cache_gb=cache_gb, **settings)
        return [
            [x.score for x in scene.relations] for scene in head.predict(paths, [BOXES] * 2, [LABELS] * 2)
        ]

    paths = [write_noise_image(tmp_path / f"{seed}.bmp", seed) for seed in range(2)]
    expected = predict_scores(1)
    monkeypatch.setattr(
        "vrdzoo.structures.image.LazyImage.compute_cache_key", lambda _: pytest.fail("it was hashed")
    )
    assert expected[0] != expected[1] and predict_scores(0) == expected


@pytest.mark.parametrize(("learns", "expected"), [(False, [128, 4]), (True, [128, 3])])
def test_off_a_cpu_a_frozen_net_sees_few_batch_sizes(learns, expected):
    sizes = []
    with torch.set_grad_enabled(learns):
        features = run_grouped_by_shape(
            lambda x: sizes.append(len(x)) or x, [torch.empty(2, device="meta")] * 131
        )
    assert (sizes, len(features)) == (expected, 131)


def test_fine_tuning_bypasses_the_cache_and_keeps_its_weights(vrdzoo):
    vrdzoo("train", "model.finetune_backbone=true", "data.images=12", "cache=own", *QUICK, "output=out")
    assert "vgg" not in vrdzoo("cache", "cache=own")
    assert "model.backbone.net.0.weight" in load("out/best.ckpt").state_dict()


def test_the_budget_holds_and_the_rest_is_recomputed(tmp_path):
    computed = sum(
        fetch_numbers(FeatureCache(tmp_path, 0.001), [number]) for number in [*range(30), *range(30)]
    )
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 1e6
    assert 30 < computed < 55


def test_a_nearly_full_disk_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e9))
    fetch_numbers(FeatureCache(tmp_path), [1])
    assert list(FeatureCache(tmp_path).list_sources()) == []


def test_writers_that_race_and_are_killed_leave_it_consistent(tmp_path):
    cache, fork = FeatureCache(tmp_path), multiprocessing.get_context("fork")
    writers = [fork.Process(target=write_continuously, args=(tmp_path, step)) for step in (7, 11)]
    for writer in writers:
        writer.start()
    while writers[0].is_alive() and len(list(cache.path.glob("*/*/*"))) < 50:
        time.sleep(0.001)
    for writer in writers:
        writer.kill()
        writer.join()
    assert [writer.exitcode for writer in writers] == [-9, -9]
    assert fetch_numbers(cache, range(150)) < 150


def test_listing_and_clearing(vrdzoo):
    fetch_numbers(FeatureCache("own"), [1, 2, 3])
    assert vrdzoo("cache", "cache=own").splitlines()[-1].split() == ["test", "3", "0.3"]
    assert "is empty" in vrdzoo("cache", "cache=own", "clear=true")


def flip_a_bit(path):
    content = bytearray(path.read_bytes() or b"x")
    content[-1] ^= 64
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        *(("model=onepass", fault) for fault in ("bits", "empty", "half", "unwritable")),
        *((f"model=rvl_bert {form}", "half") for form in ("model.regions=released", "pixels=false")),
    ],
)
@pytest.mark.cpu_only
def test_no_fault_of_the_cache_changes_a_run(vrdzoo, monkeypatch, model, fault):
    monkeypatch.setattr("vrdzoo.backbones.cache.MAX_MEMORY_CACHE_BYTES", 0)
    monkeypatch.setattr("vrdzoo.backbones.cache._memory_cache", {})
    arguments = ("train", *model.split(), "data.images=9", "data.batch_size=3", "model.epochs=2")
    vrdzoo(*arguments, "cache=own", "output=cold")
    files = sorted(path for path in Path("own").rglob("*") if path.is_file())
    for path in files[::2] if fault == "half" else files:
        {"bits": flip_a_bit, "empty": lambda path: path.write_bytes(b"")}.get(fault, Path.unlink)(path)
    Path("file").touch()  # nothing can be made below it, even by root
    vrdzoo(*arguments, f"cache={'file/own' if fault == 'unwritable' else 'own'}", "output=again")
    assert read_results("again") == read_results("cold")
    assert has_same_weights("again/last.ckpt", "cold/last.ckpt")


def test_all_heads_share_one_entry_an_image(vrdzoo, tiny):
    shared = [f"{name}.{x}" for name in HEADS for x in (f"backbone={tiny.directory}/dino", "image_size=56")]
    vrdzoo("benchmark", *shared, "data.images=12", "cache=own", *QUICK)
    (maps,) = [
        line
        for line in vrdzoo("cache", "cache=own").splitlines()
        if "words" not in line and "weights=" in line
    ]
    assert "dino" in maps and maps.split()[-2] == "16"


@torch.no_grad()
def test_a_flipped_example_is_its_mirror_image_with_its_own_entry(tiny, tmp_path):
    head = tiny.head("onepass", Vocabulary(tuple(LABELS), ("on", "under")), cache=tmp_path).eval()
    example = build_example(write_noise_image(tmp_path / "a.bmp", 0), BOXES, LABELS)
    compute_logits(head, (example, [[0, 1]]))  # fills the cache
    mirror = ImageOps.mirror(Image.open(tmp_path / "a.bmp"))
    by_hand = build_example(mirror, [[50, 5, 85, 40], [10, 10, 60, 50]], LABELS)
    assert torch.equal(
        compute_logits(head, (flip_example(example, {}), [[0, 1]])), compute_logits(head, (by_hand, [[0, 1]]))
    )
