"""Each test fails when Lightning changes something that lightning_workarounds.py depends on."""

import logging
import re
import warnings
from functools import cache
from pathlib import Path

import lightning_fabric
import pytest
import pytorch_lightning
from pytorch_lightning.strategies import DDPStrategy

from vrdzoo.workflows import lightning_workarounds
from vrdzoo.workflows.train import train

TORCH_WARNING = "isinstance.treespec, LeafSpec"  # torch gives it for a line of Lightning's


@cache
def read_lightning_source():
    """Adjacent string literals are joined, as Python joins them."""
    directories = [Path(package.__file__).parent for package in (pytorch_lightning, lightning_fabric)]
    source = "\n".join(path.read_text() for directory in directories for path in directory.rglob("*.py"))
    return re.sub(r'"\n\s+f?"', "", source)


@pytest.mark.parametrize(
    "pattern", [*lightning_workarounds.IGNORED_WARNINGS, lightning_workarounds.EARLY_STOPPING_ERROR]
)
def test_lightning_still_has_the_message(pattern):
    pattern = {
        TORCH_WARNING: "LeafSpec",
        "Total length of `list` across ranks is zero": "Total length of `.*` across ranks is zero",
    }.get(pattern, pattern)
    assert re.search(pattern, read_lightning_source())


def test_a_strategy_object_still_shows_whether_it_forks():
    is_fork = [lightning_workarounds.is_fork_strategy(DDPStrategy(start_method=x)) for x in ("fork", "spawn")]
    assert is_fork == [True, False]


def test_train_is_quiet_and_restores_the_filters_and_log_levels(tmp_path):
    def train_frequency(output):
        train({"name": "frequency"}, {"name": "shapes", "images": 8, "val_fraction": 0}, tmp_path / output)

    def get_state():
        return list(warnings.filters), [logging.getLogger(x).level for x in lightning_workarounds.LOG_LEVELS]

    train_frequency("first")  # libraries add filters of their own when they are imported
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        logging.getLogger("pytorch_lightning").setLevel(logging.INFO)
        state = get_state()
        train_frequency("second")
        assert get_state() == state
    assert not [x.message for x in caught if issubclass(x.category, UserWarning)]
