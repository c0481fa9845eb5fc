"""A server's log: one line for each record, with its time, on standard error."""

import contextlib
import logging
import queue
import sys
import threading
import time
from collections.abc import Iterator

from forest_jax.cli.terminal import LogHandler, printable

LEVELS = ("debug", "info", "warning", "error")
_OWN_LOGGERS = ("forest_jax", "pallas_kernels")
_MOST_PENDING = 10_000  # lines
_SECONDS_TO_FLUSH = 2


class ServerLog(logging.Handler):
    """Writes on a thread of its own, so that a pipe which nobody reads costs lines, and never stalls a call."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue()
        self._lost = 0
        self._writer = threading.Thread(target=self._write, name="forest-jax-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        self.say(f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(record.created))} {label}{self.format(record)}")

    def say(self, line: str) -> None:
        """Write a line as it is, at any level, after the records so far."""
        if self._lines.qsize() >= _MOST_PENDING:
            self._lost += 1
            return
        if self._lost:
            self._lines.put(f"warning: {self._lost} lines were lost, since the log was not read")
            self._lost = 0
        self._lines.put(printable(" ".join(line.splitlines())))

    def finish(self) -> bool:
        """Write what is pending, and say whether that was possible."""
        self._lines.put(None)
        self._writer.join(_SECONDS_TO_FLUSH)
        return not self._writer.is_alive()

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            with contextlib.suppress(OSError, ValueError):  # the reader has gone
                sys.stderr.write(f"{line}\n")
                sys.stderr.flush()


@contextlib.contextmanager
def logging_to(log: ServerLog, level: str) -> Iterator[None]:
    """Inside the `with` block, our records and uvicorn's warnings go to `log`, in place of the command's handler."""
    own = logging.getLevelNamesMapping()[level.upper()]
    levels = dict.fromkeys(_OWN_LOGGERS, own) | {"uvicorn.error": max(own, logging.WARNING)}
    with contextlib.ExitStack() as undo:
        for name, wanted in levels.items():
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "handlers", logger.handlers)
            logger.setLevel(wanted)
            logger.handlers = [log, *(each for each in logger.handlers if not isinstance(each, LogHandler))]
        yield
