"""VTransE's settings. `--help` prints the comments."""

from typing import ClassVar

from vrdzoo.errors import PositiveInt, Probability
from vrdzoo.training.settings import NetworkSettings, NonNegativeFloat


class Settings(NetworkSettings, kw_only=True, frozen=True):
    epochs: PositiveInt = 12
    lr: NonNegativeFloat = 0.002
    weight_decay: NonNegativeFloat = 0.1
    image_size: PositiveInt = 252  # the maximum long side of an image, unless the backbone has one size
    visual_scale: NonNegativeFloat = (
        0.3  # the initial weight of an object's appearance beside its label and location
    )
    hidden: PositiveInt | None = 256  # of a layer before W_s and W_o; null: none, as in the paper
    width: PositiveInt = 128  # r, of the relation space
    dropout: Probability = 0.25  # of the features and the hidden layer

    architecture_settings: ClassVar = ("backbone", "image_size", "hidden", "width")


PAPER = {
    "pixels": True,
    "backbone": "timm/vgg16.tv_in1k",
    "finetune_backbone": True,
    "classeme": "detector",
    "hidden": None,
    "width": 500,
    "predicate_loss": "softmax",
    "negatives": 0.0,
    "task": "rank",
}
