"""Any timm or transformers vision model, as a function from pixels to a feature map."""

import inspect
import math
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models import list_models

from vrdzoo.backbones.batching import run_grouped_by_shape
from vrdzoo.backbones.normalization import (
    Normalization,
    get_timm_normalization,
    read_torchvision_normalization,
    read_transformers_normalization,
)
from vrdzoo.backbones.padding import PaddedImages, Shape, iterate_padded_batches, mask_padding, round_up
from vrdzoo.backbones.preprocessing import Preprocessing, normalize_pixels
from vrdzoo.backbones.pretrained import PretrainedEncoder
from vrdzoo.errors import InputError
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.cuda_graphs import uses_static_shapes

PROBE_SIZE = 224  # a multiple of the common strides
MIN_TOKEN_COUNT = 4  # fewer are class tokens, not a map
VGG_CHANNELS = 512
BUCKET_STEP = 128  # a GPU pads each side of an image to a multiple of this, if the network supports it
GPU_BATCH_SIZES = (1, 8, 32)


def resolve_repository_name(name: str) -> str:
    """timm's users name a model without its owner, and often without the tag of its weights."""
    if "/" in name or Path(name).is_dir():
        return name
    import timm

    return (timm.is_model(name) and getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", None)) or name


def is_torchvision(hub: Hub, name: str, family: str) -> bool:
    """Return whether torchvision has a class for this timm repository of `family`, such as "resnet"."""
    return hub.get_timm_architecture(name) in list_models(include=f"{family}*", exclude="*_bn")


class ImageEncoder(PretrainedEncoder):
    """A pretrained network that takes uint8 images, and outputs features with `channels` channels."""

    mean: Tensor
    std: Tensor
    channels: int
    stride = 16
    # Only known networks are replayed: another may read a cached tensor, which is later freed.
    supports_graphs = False
    supports_padding = False  # `mask_padding` makes its maps independent of the padding

    def __init__(self, net: nn.Module, name: str, finetune: bool, normalization: Normalization) -> None:
        mean, std, self.is_bgr = normalization
        description = f"{name} mean={list(mean)} std={list(std)}" + (" bgr" if self.is_bgr else "")
        super().__init__(net, description, finetune)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1), persistent=False)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """uint8 [B, height, width, 3] to [B, 3, height, width], in channels-last memory format."""
        return normalize_pixels(pixels.flip(3) if self.is_bgr else pixels, self.mean, self.std)

    def encode_images(self, images: list[Tensor]) -> list[Tensor]:
        """Return the map [channels, rows, columns] of each uint8 image [height, width, 3]."""
        device = self.mean.device
        if self.finetune or not (self.supports_graphs and uses_static_shapes(device)):
            return run_grouped_by_shape(self, images)
        self.get_runtime_net()  # discards the graphs if the weights have changed
        maps: dict[int, Tensor] = {}
        for indices, batch in iterate_padded_batches(images, self._get_bucket, GPU_BATCH_SIZES, device):
            for index, feature_map in zip(indices, self.graphs.run(self._encode_padded, batch), strict=False):
                if self.supports_padding:
                    rows, columns = (math.ceil(side / self.stride) for side in images[index].shape[:2])
                    feature_map = feature_map[:, :rows, :columns]
                maps[index] = feature_map
        return [maps[index] for index in range(len(images))]

    def _get_bucket(self, shape: Shape) -> Shape:
        if not self.supports_padding:
            return shape
        return round_up(shape[0], BUCKET_STEP), round_up(shape[1], BUCKET_STEP)

    def _encode_padded(self, batch: PaddedImages) -> Tensor:
        with (
            mask_padding(self.get_runtime_net(), batch.build_mask())
            if self.supports_padding
            else nullcontext()
        ):
            return self(batch.pixels)


class VisionBackbone(ImageEncoder):
    """Outputs the last layer's map. For a VGG that is the one before the last pooling: conv5_3 in VGG-16."""

    fixed_size: tuple[int, int] | None = None  # width and height, for a model that accepts no other
    uses_intermediates = False  # for a timm model whose `forward_features` returns no single map

    def __init__(self, name: str, hub: Hub, finetune: bool) -> None:
        name = resolve_repository_name(name)
        pooling_head = None
        input_shape = [PROBE_SIZE] * 3  # channels, height, width
        if is_torchvision(hub, name, "vgg"):
            net = hub.load_torchvision_model(name, "classifier").get_submodule("features")[:-1]  # type: ignore[index]
            net = net.to(memory_format=torch.channels_last)
            normalization = read_torchvision_normalization(hub, name)
        elif hub.get_timm_architecture(name):
            net = hub.load_timm_model(name)
            normalization = get_timm_normalization(net.pretrained_cfg)
            input_shape = net.pretrained_cfg.get("input_size", input_shape)
        else:
            net = hub.load_transformer(name)
            net = getattr(net, "vision_model", net)  # of an image-text model
            normalization = read_transformers_normalization(hub, name, net.config.model_type)
            input_shape = [getattr(net.config, "image_size", PROBE_SIZE)] * 3
            if hasattr(getattr(net, "embeddings", None), "mask_token"):  # only pretraining uses it
                net.embeddings.mask_token = None
            if net.config.model_type == "siglip_vision_model" and net.use_head:
                pooling_head = net.head
                net.head = None
                net.use_head = False
        super().__init__(net, name, finetune, normalization)
        self.name = name
        self.channels = VGG_CHANNELS
        self.supports_padding = isinstance(net, nn.Sequential)
        self.supports_graphs = self.supports_padding or pooling_head is not None
        # SigLIP's attention pooling. The list keeps it unregistered here: `PairPooling` owns it.
        self.pooling_heads: list[nn.Module] = [pooling_head] if pooling_head else []
        if pooling_head:  # its image vectors match its text vectors only at the size that it was trained on
            self.channels = net.config.hidden_size
            self.stride = net.config.patch_size
            self.fixed_size = (net.config.image_size,) * 2
        elif not isinstance(net, nn.Sequential):
            native_size = input_shape[2], input_shape[1]
            self._measure_output(native_size, accepts_pooled_output=hub.preprocessing_version == 1)

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 [B, height, width, 3] to [B, channels, height / stride, width / stride]."""
        output = self._run_network(pixels)
        if output.ndim == 4:
            return output
        rows, columns = pixels.shape[1] // self.stride, pixels.shape[2] // self.stride
        patch_tokens = output[:, -rows * columns :]  # class tokens come first
        return patch_tokens.transpose(1, 2).unflatten(2, (rows, columns))

    def get_preprocessing(self, long_side: int, short_side: int | None = None) -> Preprocessing:
        if self.fixed_size:
            return Preprocessing(self.fixed_size)
        return Preprocessing(None, long_side, short_side, self.stride)

    def _run_network(self, pixels: Tensor) -> Tensor:
        """Return a map [B, channels, rows, columns], or tokens [B, tokens, channels]."""
        inputs = self.normalize_pixels(pixels)
        net = self.get_runtime_net()
        if self.uses_intermediates:
            last_stage = net.forward_intermediates(inputs, indices=1, intermediates_only=True)[-1]
            return last_stage if isinstance(last_stage, Tensor) else last_stage[-1]  # of several branches
        if hasattr(net, "forward_features") or isinstance(net, nn.Sequential):
            output = getattr(net, "forward_features", net)(inputs)
            return output.permute(0, 3, 1, 2) if getattr(net, "output_fmt", "") == "NHWC" else output
        can_interpolate = "interpolate_pos_encoding" in inspect.signature(net.forward).parameters
        options = {"interpolate_pos_encoding": True} if can_interpolate else {}
        return net(pixel_values=inputs, **options).last_hidden_state

    def _measure_output(self, native_size: tuple[int, int], accepts_pooled_output: bool) -> None:
        """Find the stride and the channels by running an image: no attribute gives them for every model."""
        config = getattr(self.net, "config", None)
        wide_size = (2 * PROBE_SIZE, PROBE_SIZE)
        # The windows of transformers' Swin shrink permanently after one small image.
        probe_sizes = [native_size] if hasattr(config, "window_size") else [wide_size, native_size]
        # A masked autoencoder shuffles its patches, and a detector's states are not patches.
        has_patch_outputs = not (hasattr(self.net, "decoder") or hasattr(config, "mask_ratio"))
        for width, height in probe_sizes if has_patch_outputs else ():
            self.fixed_size = None if (width, height) == wide_size else (width, height)
            pixels = torch.zeros(1, height, width, 3, dtype=torch.uint8)
            try:
                with torch.enable_grad():
                    output = self._run_network(pixels)
                    if not (is_feature_map(output) or accepts_pooled_output):
                        self.uses_intermediates = True
                        output = self._run_network(pixels)
            except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
                continue
            if not (is_feature_map(output) or accepts_pooled_output):
                break
            if self.uses_intermediates:
                self.description += " intermediates"
            is_tokens = output.ndim == 3
            rows = math.isqrt(output.shape[1] * height // width) if is_tokens else output.shape[2]
            self.stride = round(height / rows)
            self.channels = output.shape[2 if is_tokens else 1]
            if self.finetune:  # DDP rejects a parameter that never gets a gradient, such as a pooler's
                used_parameters = _find_leaf_tensors(output)
                for parameter in self.net.parameters():
                    parameter.requires_grad_(parameter in used_parameters)
            return
        raise InputError(
            f"model.backbone={self.name!r} does not output a spatial feature map. "
            "Use a vision encoder such as facebook/dinov2-small."
        )


def is_feature_map(output: object) -> bool:
    """Return whether it is a map [B, channels, rows, columns] or patch tokens [B, tokens, channels]."""
    if not isinstance(output, Tensor):
        return False
    return output.ndim == 4 or (output.ndim == 3 and output.shape[1] >= MIN_TOKEN_COUNT)


def _find_leaf_tensors(output: Tensor) -> set[Tensor]:
    """Walk the autograd graph. A backward pass would find them too, but prevents forking afterwards."""
    nodes = set()
    pending_nodes = [output.grad_fn]
    while pending_nodes:
        if (node := pending_nodes.pop()) and node not in nodes:
            nodes.add(node)
            pending_nodes += [input_node for input_node, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}
