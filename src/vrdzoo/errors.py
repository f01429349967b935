"""`InputError`, and the helpers that format and report errors for a command."""

import errno
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn, overload

import msgspec

PositiveInt = Annotated[int, msgspec.Meta(gt=0)]
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """Invalid data or settings, which the user can fix.

    The command line prints the message without a traceback, and exits with status 1.

    Args:
        *args: The message. It names the file and record, or the setting, and says how to fix it.

    Example:
        >>> raise InputError("train.jsonl, line 3: object 0 has no label. Add one.")
        Traceback (most recent call last):
        vrdzoo.errors.InputError: train.jsonl, line 3: object 0 has no label. Add one.
    """


def format_truncated_list(items: Sequence[object], limit: int = 8, separator: str = ", ") -> str:
    """Join the first `limit` items, and append the count of the remaining ones."""
    text = separator.join(map(str, items[:limit]))
    if len(items) <= limit:
        return text
    return f"{text}{separator}and {len(items) - limit} more"


@overload
def validate_settings[T](settings: object, schema: type[T], subject: str) -> T: ...
@overload
def validate_settings(settings: object, schema: object, subject: str) -> Any: ...
def validate_settings(settings: object, schema: object, subject: str) -> Any:
    """Convert plain values to `schema`, which is any type that msgspec supports.

    Raises:
        InputError: A value does not match `schema`. The message names `subject` and the invalid field.
    """
    try:
        return msgspec.convert(settings, schema)
    except msgspec.ValidationError as error:
        raise InputError(f"Bad setting for {subject}: {error}.") from None


def exit_on_sigterm(*_: object) -> NoReturn:
    """Handle SIGTERM by raising `SystemExit` with status 143.

    Unwinding the stack releases locks and removes partial files. The status tells a job scheduler that the
    run is unfinished.
    """
    print("\nStopped by SIGTERM. The same command resumes the run.", file=sys.stderr)
    raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def show_log() -> Iterator[None]:
    """Enable vrdzoo's log at level INFO, and print it to stderr unless it already has a handler."""
    log = logging.getLogger("vrdzoo")
    handler = logging.StreamHandler()
    if not log.handlers:
        log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def report_errors() -> Iterator[None]:
    """Wrap a command: show the log, and turn an error that the user can fix into a message and a status."""
    previous_handler = signal.signal(signal.SIGTERM, exit_on_sigterm)
    try:
        with show_log():
            yield
    except (InputError, OSError) as error:
        message = f"\nError: {error}"
        if isinstance(error, OSError) and error.errno in _NO_SPACE_ERRNOS:
            message += ". Free some space, and run the command again."
        print(message, file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
