"""The ready model's settings. `--help` prints the comments."""

from typing import Literal

from vrdzoo.errors import PositiveInt
from vrdzoo.models.onepass.settings import Settings as OnePassSettings
from vrdzoo.training.settings import NonNegativeFloat


class Settings(OnePassSettings, kw_only=True, frozen=True):
    predicate_loss: Literal["sigmoid"] = "sigmoid"  # a predicate's score must not depend on the others
    visual_scale: NonNegativeFloat = 0.0  # at 0 no trained weight reads pixels, so they can be added later
    visual_gate: bool = False  # as in onepass, for a visual_scale above 0
    temperature: NonNegativeFloat = 0.1  # of a new predicate's mixture of the known ones, times its novelty
    half_trust: PositiveInt = 50  # a predicate with this many training relations has an uncertainty of 0.5
    prompt_scale: NonNegativeFloat = 1.5  # the weight of the image-text similarity, times the uncertainty
    label_scale: NonNegativeFloat = 16.0  # that of a predicate's similarity to the object's label, likewise
    doubt_bias: float = -3.0  # the prior log-odds of a completely new predicate
