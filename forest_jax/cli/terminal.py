"""Messages and progress, on standard error. Nothing here reads markup in a user's text."""

import logging
import re
import time
from types import TracebackType

import rich.progress
from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 10

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Text whose control characters cannot command a terminal."""
    return _CONTROL.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def say(message: str) -> None:
    """One line."""
    console.print(printable(" ".join(message.splitlines())))


class LogHandler(logging.Handler):
    """Shows the library's warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        say(f"{record.levelname.lower()}: {record.getMessage()}")


class ProgressDisplay:
    """A `Progress` callback: a bar on a terminal, and in a log a line now and then."""

    def __init__(self) -> None:
        self._bars = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
        )
        self._task: tuple[str, rich.progress.TaskID] | None = None
        self._last_line = ("", 0.0)  # its task and time

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._clear()

    def __call__(self, task: str, done: int, total: int) -> None:
        if not console.is_terminal:
            said, at = self._last_line
            if done < total and (task != said or time.monotonic() - at > _SECONDS_BETWEEN_LINES):
                say(f"{task}: {done}/{total}" if task == said else f"{task}...")
                self._last_line = task, time.monotonic()
            return
        if self._task is None or self._task[0] != task:
            self._clear()
            self._task = task, self._bars.add_task(printable(task), total=total)
            self._bars.start()
        self._bars.update(self._task[1], completed=done, total=total)
        if done >= total:
            self._clear()  # the hub draws bars of its own between our tasks

    def _clear(self) -> None:
        if self._task is not None:
            self._bars.stop()
            self._bars.remove_task(self._task[1])
            self._task = None
