"""Fast R-CNN's backbone: a ResNet up to stage C4, RoIAlign, and stage res5 on each region."""

import torch
from torch import Tensor, nn
from torchvision.models import resnet101
from torchvision.ops import roi_align

from vrdzoo.backbones.normalization import Normalization, read_torchvision_normalization
from vrdzoo.backbones.pretrained import fold_batch_norms
from vrdzoo.backbones.vision import ImageEncoder
from vrdzoo.storage.hub import Hub
from vrdzoo.structures.batch import move_to_device

CAFFE_RESNET = "caffe-resnet101"  # VL-BERT's network, whose weights come from `vrdzoo import`
CAFFE_NORMALIZATION = Normalization(
    (102.9801 / 255, 115.9465 / 255, 122.7717 / 255), [1 / 255] * 3, is_bgr=True
)
MAP_GRID = 14  # RoIAlign's output size for the full image, which is also the size of RVL-BERT's masks
RES5_GRID = 7
C4_STRIDE = 16
C4_STAGES = ("conv1", "relu", "maxpool", "layer1", "layer2", "layer3")


def build_caffe_resnet101() -> nn.Module:
    """Return it with zero weights. In Caffe, a downsampling block has its stride in the first convolution."""
    with torch.device("meta"):
        net = resnet101()
    del net.fc
    for block in (net.layer2[0], net.layer3[0]):
        block.conv1.stride = (2, 2)
        block.conv2.stride = (1, 1)
    net.to_empty(device="cpu")
    for tensor in net.state_dict().values():
        tensor.zero_()
    return net.eval()


class RegionBackbone(ImageEncoder):
    """`grid` is RoIAlign's output size for a region: 7 or 14."""

    stride = C4_STRIDE
    supports_graphs = True
    supports_padding = True

    def __init__(self, name: str, hub: Hub, grid: int, finetune: bool) -> None:
        is_caffe = name == CAFFE_RESNET
        net = fold_batch_norms(
            build_caffe_resnet101() if is_caffe else hub.load_torchvision_model(name, "fc")
        )
        res5_layers = [x for x in net.get_submodule("layer4").modules() if isinstance(x, nn.Conv2d)]
        for convolution in res5_layers:
            convolution.stride = (1, 1)
        normalization = CAFFE_NORMALIZATION if is_caffe else read_torchvision_normalization(hub, name)
        super().__init__(net.to(memory_format=torch.channels_last), f"{name} res5", finetune, normalization)
        self.is_caffe = is_caffe
        self.grid = grid
        self.channels = res5_layers[-1].out_channels

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 [B, height, width, 3] to C4 [B, channels, height / 16, width / 16]."""
        features = self.normalize_pixels(pixels)
        net = self.get_runtime_net()
        for stage in C4_STAGES:
            features = net.get_submodule(stage)(features)
        return features

    def align_regions(self, c4_map: Tensor, boxes: Tensor | list[list[float]], grid: int) -> Tensor:
        """RoIAlign of one image's C4 map and R boxes in its pixels, as [R, grid, grid, channels]."""
        corners = move_to_device(torch.as_tensor(boxes), c4_map.device)
        regions = roi_align(c4_map, [corners], grid, 1 / C4_STRIDE, MAP_GRID // grid, not self.is_caffe)
        return regions.to(self.mean.dtype).permute(0, 2, 3, 1)

    def compute_region_maps(self, regions: Tensor) -> Tensor:
        """Aligned regions to their res5 outputs [R, grid * grid, channels]."""
        return self._run_res5(regions).flatten(1, 4)

    def compute_region_means(self, regions: Tensor) -> Tensor:
        """Aligned regions to their average-pooled res5 outputs [R, channels]."""
        return self._run_res5(regions).mean((1, 2, 3, 4), dtype=torch.float32)

    def _run_res5(self, regions: Tensor) -> Tensor:
        """Return [R, 7, dilation, 7, dilation, channels], where the grid is 7 * dilation.

        At stride 1, res5 keeps its pretrained receptive field on a 14 x 14 grid only if it is dilated by 2.
        That equals running it without dilation on each of the four interleaved 7 x 7 grids.
        """
        dilation = regions.shape[1] // RES5_GRID
        channels = regions.shape[3]
        interleaved = regions.reshape(-1, RES5_GRID, dilation, RES5_GRID, dilation, channels)
        grids = interleaved.permute(0, 2, 4, 1, 3, 5).reshape(-1, RES5_GRID, RES5_GRID, channels)
        outputs = self.get_runtime_net().layer4(grids.permute(0, 3, 1, 2))
        return outputs.unflatten(0, (-1, dilation, dilation)).permute(0, 4, 1, 5, 2, 3)
