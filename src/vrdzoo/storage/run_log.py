"""The text log in a run directory.

A command collects vrdzoo's messages in memory from its start. They are written only once the run directory
calls `start_run_log`, so a rejected command and a finished run write nothing.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOG_FILE_NAME = "vrdzoo.log"

_package_logger = logging.getLogger("vrdzoo")


class _RunLogHandler(logging.Handler):
    """Buffers messages until `path` is set, and then appends them to that file."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self.path: Path | None = None
        self.pending_lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.pending_lines.append(self.format(record) + "\n")
        if self.path is None:
            return
        # A log that cannot be written, as on a full disk, must not stop the run or hide its error.
        with suppress(OSError), self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(self.pending_lines)
        self.pending_lines.clear()

    def write_status(self, level: int, message: str) -> None:
        """Log `message` to the file only. The console reports the run's status in another form."""
        self.handle(logging.LogRecord(_package_logger.name, level, __file__, 0, message, None, None))


@contextmanager
def capture_run_log(is_first_rank: Callable[[], bool]) -> Iterator[None]:
    """Collect the messages of one run, and log how it ended.

    `is_first_rank` is called for each message, because forked ranks inherit the handler.
    """
    handler = _RunLogHandler()
    handler.addFilter(lambda _: is_first_rank())
    _package_logger.addHandler(handler)
    try:
        yield
    except BaseException as error:
        handler.write_status(logging.ERROR, f"Run stopped by {type(error).__name__}: {error}")
        raise
    else:
        handler.write_status(logging.INFO, "Run finished.")
    finally:
        _package_logger.removeHandler(handler)


def start_run_log(run_directory: Path) -> None:
    """Start writing the log into `run_directory`. Outside `capture_run_log` this does nothing."""
    for handler in _package_logger.handlers:
        if isinstance(handler, _RunLogHandler):
            handler.path = run_directory.absolute() / LOG_FILE_NAME
            handler.write_status(logging.INFO, f"Run started in {run_directory}.")
