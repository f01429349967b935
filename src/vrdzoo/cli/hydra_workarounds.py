"""Every change that vrdzoo makes to process-wide state for Hydra 1.3, where it has no public alternative.

Each workaround has a test in test_hydra_workarounds.py that fails once Hydra no longer needs it.
"""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig


@contextmanager
def set_process_arguments(arguments: list[str]) -> Iterator[None]:
    """Replace `sys.argv`: only `hydra.main` runs launchers and sweepers, and it takes no argument list."""
    original_arguments = sys.argv
    sys.argv = arguments
    try:
        yield
    finally:
        sys.argv = original_arguments


@contextmanager
def propagate_exceptions() -> Iterator[None]:
    """Set HYDRA_FULL_ERROR: otherwise `hydra.main` prints any exception and exits instead of raising it."""
    original_value = os.environ.get("HYDRA_FULL_ERROR")
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        if original_value is None:
            del os.environ["HYDRA_FULL_ERROR"]
        else:
            os.environ["HYDRA_FULL_ERROR"] = original_value


@contextmanager
def skip_argparse_help_check() -> Iterator[None]:
    """Hydra's help text for --shell-completion is not a string, which argparse rejects from Python 3.14."""
    original_check = getattr(ArgumentParser, "_check_help", None)
    if original_check is None:
        yield
        return
    ArgumentParser._check_help = lambda parser, action: None  # type: ignore[attr-defined]
    try:
        yield
    finally:
        ArgumentParser._check_help = original_check  # type: ignore[attr-defined]


@contextmanager
def isolate_hydra_state() -> Iterator[None]:
    """Clear Hydra's two singletons, and restore them afterwards.

    Hydra cannot be initialized twice, but a trial of a search composes its config inside `hydra.main`.
    `HydraConfig` also has no method that resets it.
    """
    original_hydra = GlobalHydra.instance().hydra
    original_config = HydraConfig.instance().cfg
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = original_hydra
        HydraConfig.instance().cfg = original_config
