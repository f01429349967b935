"""`model.compile`: running a module's methods through torch.compile."""

from collections.abc import Callable
from functools import cache, partial
from types import MethodType

import torch


def compile_method[**Arguments, Result](method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile a bound method. The module holds no compiled object, so it can still be pickled."""
    assert isinstance(method, MethodType)
    return partial(_compile_function(method.__func__), method.__self__)


@cache
def _compile_function[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    # With `fallback_random`, dropout uses the same random numbers as without compilation.
    return torch.compile(function, dynamic=True, options={"fallback_random": True})
