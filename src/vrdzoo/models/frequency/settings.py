"""The frequency baseline's settings."""

from vrdzoo.errors import PositiveInt
from vrdzoo.training.settings import HeadSettings


class Settings(HeadSettings, kw_only=True, frozen=True):
    epochs: PositiveInt = 1
