import os
from pathlib import Path

import pytest
import torch
from support import Command, build_tiny_models

# The suite runs one test per core.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
torch.cuda.is_available()  # CUDA reads its environment once, and must do so before `hide_gpus`
CUDA_SUPPORTS_BF16 = torch.cuda.is_bf16_supported


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VRDZOO_CACHE", str(directory))
        yield directory


@pytest.fixture(scope="session", autouse=True)
def hide_native_bf16():
    """Make `precision=auto` mean fp32 on every host. A test of bf16 requests it, or patches these again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "get_capabilities", dict)
        patch.setattr(
            torch.cuda,
            "is_bf16_supported",
            lambda including_emulation=True: including_emulation and CUDA_SUPPORTS_BF16(),
        )
        yield


@pytest.fixture
def restore_cuda_bf16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", CUDA_SUPPORTS_BF16)


@pytest.fixture(autouse=True)
def hide_gpus(request):
    """Hide the GPUs from a test that is marked `cpu_only`, and from its subprocesses."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("cpu_only"):
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session")
def shared():
    """Real data and oracles, which are not part of the repository."""
    if not (directory := os.environ.get("VRDZOO_SHARED")):
        pytest.skip("VRDZOO_SHARED is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return build_tiny_models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def vrdzoo(tiny, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return Command(tiny, capfd)


@pytest.fixture(scope="session")
def checkpoints(tiny, tmp_path_factory):
    """Heads trained for a moment on `shapes`, each on first use."""
    from vrdzoo.workflows.train import train

    directory = tmp_path_factory.mktemp("trained")

    def get_checkpoint(name, pixels=True):
        output = directory / f"{name}-{pixels}"
        if not output.exists():
            model = {"name": name, "epochs": 1, **tiny.settings(name)}
            train(model, {"name": "shapes", "images": 24}, output, pixels=pixels, words=tiny.words)
        return output / "best.ckpt"

    return get_checkpoint


@pytest.fixture(scope="session")
def yolos_detector(tmp_path_factory):
    """A tiny YOLOS that finds five things in the middle half of any image, under two labels."""
    import transformers

    directory = tmp_path_factory.mktemp("detector")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.YolosConfig(
        **sizes, image_size=[64, 64], num_detection_tokens=5, id2label={0: "Teddy Bear", 1: "cat"}
    )
    model = transformers.YolosForObjectDetection(config)
    # The sign of a token's first channel decides its label.
    tokens = model.vit.embeddings.detection_tokens.data
    tokens[0, :, 0] = torch.tensor([9.0, 9, 9, -9, -9])
    first, second, last = model.class_labels_classifier.layers
    first.weight.data[:2] = torch.tensor([[1.0], [-1.0]]) * torch.eye(16)[0]
    second.weight.data, last.weight.data = torch.eye(16), torch.eye(16)[:3]
    model.save_pretrained(directory)
    transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}).save_pretrained(
        directory
    )
    return directory
