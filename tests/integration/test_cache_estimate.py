"""The estimate of the feature cache's size that a run logs before it trains."""

import re
from pathlib import Path

import pytest
from support import QUICK, has_same_weights, mark_slow

from vrdzoo.backbones.cache import FeatureCache

# Without the gate, one epoch reads every image.
COMMAND = ("train", "data.images=48", "model.visual_gate=false", *QUICK, "cache=cache")


def read_estimate(output_directory):
    log_text = Path(output_directory, "vrdzoo.log").read_text()
    gigabytes, percentage = re.search(r"take about (\S+) GB, of which (\d+)% are cached", log_text).groups()
    return float(gigabytes), int(percentage), log_text


@pytest.mark.parametrize("model", ["lpga", mark_slow("rvl_bert")])
def test_the_estimate_matches_the_files_and_warns_of_an_excess(vrdzoo, model):
    vrdzoo(*COMMAND, f"model={model}", "output=cold")
    byte_count = sum(size for source, _, size in FeatureCache("cache").list_sources() if "mean=" in source)
    gigabytes, cached_percentage, log_text = read_estimate("cold")
    assert (gigabytes * 1e9, cached_percentage) == (pytest.approx(byte_count, rel=0.1), 0)
    assert "do not fit" not in log_text

    vrdzoo(*COMMAND, f"model={model}", "output=warm", "cache_gb=1e-9")
    assert read_estimate("warm")[:2] == (gigabytes, 100)
    assert "do not fit" not in read_estimate("warm")[2]

    FeatureCache("cache").clear()
    vrdzoo(*COMMAND, f"model={model}", "output=small", f"cache_gb={gigabytes / 2}")
    assert re.search(r"do not fit .* minutes to every epoch. Set cache_gb=1\b", read_estimate("small")[2])

    vrdzoo(*COMMAND, f"model={model}", "output=disabled", "cache_gb=0")  # which makes no estimate
    assert has_same_weights("cold/best.ckpt", "disabled/best.ckpt")
