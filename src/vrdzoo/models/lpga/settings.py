"""LPGA's settings. `--help` prints the comments."""

from typing import ClassVar, Literal

from vrdzoo.errors import PositiveInt, Probability
from vrdzoo.training.settings import NetworkSettings, NonNegativeFloat


class Settings(NetworkSettings, kw_only=True, frozen=True):
    epochs: PositiveInt = 12
    lr: NonNegativeFloat = 0.01
    negatives: NonNegativeFloat = 0.5
    backbone: str = "timm/vgg16.tv_in1k"  # any vision model of timm or transformers
    backbone_pass: Literal["image", "crop"] = "image"  # once per image; crop: per union box, as in the paper
    image_size: PositiveInt = 320  # the maximum long side of an image
    crop_size: PositiveInt = 224  # the size of a union box's crop
    bottleneck: PositiveInt | None = 64  # channels of a 1 x 1 convolution before pooling; null: none
    branch_channels: PositiveInt = 32  # of each of the three branches
    channels: PositiveInt = 64  # of F_T
    guide_size: PositiveInt = 100  # m and n of eqs. 1 and 2
    spatial_attention: bool = True  # eq. 3
    channel_attention: bool = True  # eq. 4
    language: bool = True  # word vectors guide the channel attention
    position: bool = True  # positions guide both attentions
    visual_scale: NonNegativeFloat | None = 0.5  # F_T = 1 + this * gate * tanh(trunk); null: the trunk
    visual_gate: bool = True  # held-out training images decide how much the pixels count
    logit_scale: NonNegativeFloat = 4.0  # multiplies the logits, which the normalized masks keep small
    visual_lr: NonNegativeFloat = 0.03  # the convolutions' multiplier of lr
    dropout: Probability = 0.3  # of F_T's channels
    feature_dropout: Probability = 0.4  # of the backbone's channels
    label_noise: NonNegativeFloat = 0.7  # added to word vectors in training, relative to their length
    jitter: NonNegativeFloat = 0.08  # of box corners in training, as a fraction of the box size

    gains_from_cpu_batches: ClassVar = True
    architecture_settings: ClassVar = (
        *("backbone", "backbone_pass", "image_size", "crop_size", "bottleneck"),
        *("branch_channels", "channels", "guide_size", "visual_scale", "visual_gate", "logit_scale"),
    )
    visual_settings: ClassVar = (
        *NetworkSettings.visual_settings,
        *(
            "spatial_attention",
            "backbone_pass",
            "crop_size",
            "bottleneck",
            "branch_channels",
            "visual_lr",
            "dropout",
            "feature_dropout",
        ),
    )

    def is_lightweight(self) -> bool:
        is_small = self.backbone_pass == "image" and self.bottleneck is not None
        return is_small and not self.finetune_backbone

    def find_error(self, pixels: bool) -> str | None:
        if self.channel_attention and not (self.language or self.position):
            return "LPGA is left with no input: channel attention needs model.language or model.position."
        if not (self.channel_attention or pixels):
            return "LPGA is left with no input: pixels=false needs model.channel_attention."
        return None


# The paper states no number of epochs and no batch size. It names no warm-up, weight decay or clipping.
PAPER = {
    "pixels": True,
    "words": "word2vec",
    "backbone": "timm/vgg16.tv_in1k",
    "finetune_backbone": False,
    "backbone_pass": "crop",
    "crop_size": 224,
    "bottleneck": None,
    **dict.fromkeys(("spatial_attention", "channel_attention", "language", "position"), True),
    "visual_scale": None,
    "visual_gate": False,
    "visual_lr": 1.0,
    "logit_scale": 1.0,
    "predicate_loss": "softmax",
    **dict.fromkeys(("dropout", "feature_dropout", "label_noise", "jitter"), 0.0),
    "negatives": 0.0,
    "optimizer": "adam",
    "lr": 0.01,
    "weight_decay": 0.0,
    "schedule": "step",
    "warmup_steps": 0,
    "clip": None,
    "flip": False,
    "task": "rank",
}
