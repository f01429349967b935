"""Everything that depends on Lightning's message texts or private state, for lack of a public alternative.

test_lightning_workarounds.py fails when Lightning changes one of them.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch.distributed import DistError
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from vrdzoo.errors import InputError, exit_on_sigterm

# Lightning's advice that does not apply: frozen modules stay in eval mode, and repeated images count once.
IGNORED_WARNINGS = (
    "does not have many workers",
    r"module\(s\) in eval mode",
    "smaller than the logging interval",
    "it is recommended to use `Trainer",
    "It is recommended to use `self.log",
    "Total length of `list` across ranks is zero",
    "isinstance.treespec, LeafSpec",
    "exists and is not empty",
    "could not find the monitored key",
    "MLFlow only allows",
    "The `srun` command is available",
)
LOG_LEVELS = {
    "pytorch_lightning": logging.WARNING,
    "lightning_fabric": logging.WARNING,
    "pytorch_lightning.profilers": logging.INFO,  # these two log the reports that the user requested
    "pytorch_lightning.callbacks": logging.INFO,
}
# Both are plain RuntimeErrors. gloo's names its source file.
GLOO_CONNECTION_ERROR = "gloo/transport"
EARLY_STOPPING_ERROR = "Early stopping conditioned"


def suppress_lightning_messages() -> None:
    """Lightning has no setting for these, and its warnings have no category of their own."""
    for name, level in LOG_LEVELS.items():
        logging.getLogger(name).setLevel(level)
    for message in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", f"(?s).*{message}")


@contextmanager
def suppress_messages_temporarily() -> Iterator[None]:
    """Suppress the messages, and afterwards restore the caller's warning filters and log levels."""
    previous_levels = {name: logging.getLogger(name).level for name in LOG_LEVELS}
    try:
        with warnings.catch_warnings():
            suppress_lightning_messages()
            yield
    finally:
        for name, level in previous_levels.items():
            logging.getLogger(name).setLevel(level)


@contextmanager
def translate_trainer_errors() -> Iterator[None]:
    """Around `fit` and `test`: exit with status 143 on SIGTERM, and raise users' errors as InputError."""
    try:
        with suppress_messages_temporarily():
            yield
    except SIGTERMException:
        exit_on_sigterm()
    except MisconfigurationException as error:
        raise InputError(f"Bad trainer setting: {error}") from error
    except RuntimeError as error:
        if isinstance(error, DistError) or GLOO_CONNECTION_ERROR in str(error):
            cause = str(error).partition("\n")[0].rpartition("] ")[2][:200]  # without gloo's source path
            raise InputError(
                f"The connection to another rank was lost ({cause}). That rank failed or was killed, perhaps "
                "for lack of memory: see its log. Run the command again to resume."
            ) from None
        if not str(error).startswith(EARLY_STOPPING_ERROR):  # that message lists the logged metrics
            raise
        raise InputError(str(error)) from None
    except ProcessExitedException as error:
        raise InputError(f"A rank ended early: {error}. Run the command again to resume.") from None
    except ProcessRaisedException as error:  # it has only the text of the spawned rank's traceback
        _, separator, message = str(error).rpartition("vrdzoo.errors.InputError: ")
        if not separator:
            raise
        raise InputError(message.strip()) from None


def is_fork_strategy(strategy: object) -> bool:
    """`strategy` is a name or an object. An object has no public attribute for its start method."""
    is_fork_name = str(strategy).startswith(("ddp_fork", "ddp_notebook"))
    return is_fork_name or getattr(strategy, "_start_method", None) == "fork"
