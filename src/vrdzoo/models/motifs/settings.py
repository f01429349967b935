"""Motifs' settings. `--help` prints the comments."""

from typing import ClassVar

from vrdzoo.errors import PositiveInt, Probability
from vrdzoo.training.settings import NetworkSettings, NonNegativeFloat


class Settings(NetworkSettings, kw_only=True, frozen=True):
    epochs: PositiveInt = 12
    lr: NonNegativeFloat = 0.002
    weight_decay: NonNegativeFloat = 0.1
    image_size: PositiveInt = 252  # the maximum long side of an image, unless the backbone has one size
    visual_scale: NonNegativeFloat = 0.3  # the weight of appearance beside labels and boxes
    width: PositiveInt = 64  # of each LSTM's state
    pair_width: PositiveInt = 256  # of g_ij
    frequency_scale: NonNegativeFloat = 0.3  # the weight of the frequency bias; 0: none
    dropout: Probability = 0.3  # of the LSTMs' inputs and of g_ij

    architecture_settings: ClassVar = (
        "backbone",
        "image_size",
        "visual_scale",
        "width",
        "pair_width",
        "frequency_scale",
    )


PAPER = {
    "pixels": True,
    "backbone": "timm/vgg16.tv_in1k",
    "width": 512,
    "pair_width": 4096,
    "frequency_scale": 1.0,
    "predicate_loss": "softmax",
    "negatives": 3.0,
    "optimizer": "sgd",
    "task": "rank",
    "context": "stacked highway LSTMs",
    "label_embedding": "learned",
    "frequency_bias": "trained",
    "pair_geometry": "convolved masks",
}
# The differences that no setting removes.
ARCHITECTURE = {
    "context": "one biLSTM",
    "label_embedding": "word vectors",
    "frequency_bias": "counted",
    "pair_geometry": "box features",
}
