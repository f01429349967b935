"""onepass's settings. `--help` prints the comments."""

from typing import Annotated, ClassVar

from msgspec import Meta

from vrdzoo.errors import PositiveInt, Probability
from vrdzoo.training.settings import NetworkSettings, NonNegativeFloat

ATTENTION_HEADS = 4
PairWidth = Annotated[int, Meta(gt=0, multiple_of=ATTENTION_HEADS)]


class Settings(NetworkSettings, kw_only=True, frozen=True):
    lr: NonNegativeFloat = 0.0015
    weight_decay: NonNegativeFloat = 0.15
    image_size: PositiveInt = 252  # the maximum long side of an image, unless the backbone has one size
    visual_scale: NonNegativeFloat = 0.3  # the weight of an object's appearance beside its label
    visual_gate: bool = True  # held-out training images decide how much the pixels count
    members: PositiveInt = 4  # independent networks, whose logits are averaged
    width: PositiveInt = 128  # of an object's state
    pair_width: PairWidth = 64  # of a pair's state, in the context layers; a multiple of 4
    layers: PositiveInt = 2  # of context
    dropout: Probability = 0.25  # of word vectors and hidden layers
    label_dropout: Probability = 0.05  # the fraction of labels that are masked in training
    label_noise: NonNegativeFloat = (
        0.7  # added to word vectors in training, relative to their standard deviation
    )
    jitter: NonNegativeFloat = 0.08  # of box corners in training, as a fraction of the box size

    min_steps_per_epoch: ClassVar = 24
    gains_from_cpu_batches: ClassVar = True
    architecture_settings: ClassVar = (
        "backbone",
        "image_size",
        "visual_scale",
        "visual_gate",
        "members",
        "width",
        "pair_width",
        "layers",
    )

    def is_lightweight(self) -> bool:
        return not self.finetune_backbone
