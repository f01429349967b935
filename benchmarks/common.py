"""Timing in the unit u: the best time of a 2048 x 2048 x 2048 fp32 matmul in the same run."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from typing import Any

import torch


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def median_seconds(work: Callable[[], Any], repeats: int = 3) -> float:
    """After one run to warm up."""
    return statistics.median([seconds(work) for _ in range(1 + repeats)][1:])


@cache
def unit() -> float:
    matrix = torch.randn(2048, 2048)
    best = min(seconds(lambda: matrix @ matrix) for _ in range(10))
    print(f"u = {best:.4f} s on {torch.get_num_threads()} threads, torch {torch.__version__}")
    return best


def show(work: str, taken: float, baseline_u: float | None = None) -> None:
    line = f"{work}: {taken:.3f} s, {taken / unit():.1f} u"
    if baseline_u:
        line += f", {baseline_u * unit() / taken:.1f}x the baseline's {baseline_u} u"
    print(line, flush=True)


def peak_gb() -> float:
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()
