"""Why and how a server's process ends."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

SIGNALS = (signal.SIGTERM, signal.SIGINT)
Value = TypeVar("Value")


@dataclass
class Stop:
    """The requests to stop that a process has had. Any thread or signal handler may add one.

    Attributes:
        is_asked: no new call is taken.
        is_urgent: the calls under way are cut off too.
        failure: the first thing that went wrong.
        signals: those that this process got itself.
    """

    is_asked: bool = False
    is_urgent: bool = False
    failure: BaseException | None = None
    signals: tuple[int, ...] = ()

    def ask(self, *, is_urgent: bool) -> None:
        """Ask for the drain, or for its end."""
        self.is_urgent |= is_urgent
        self.is_asked = True

    def signal(self, number: int) -> None:
        """The first signal begins the drain, and the second ends it."""
        self.signals += (number,)
        self.ask(is_urgent=len(self.signals) > 1)

    def fail(self, error: BaseException) -> None:
        """Stop at once, and with an error."""
        self.failure = self.failure or error
        self.ask(is_urgent=True)


class Ending(NamedTuple):
    """How serving ended. A process that `must_not_wait` has threads or hosts that could keep Python from exiting."""

    failure: BaseException | None
    must_not_wait: bool


@contextlib.contextmanager
def signals_to(handler: Callable[[int], None]) -> Iterator[None]:
    """Inside the `with` block, SIGTERM and Ctrl-C only call `handler`, on the main thread."""
    earlier = {number: signal.signal(number, lambda caught, _: handler(caught)) for number in SIGNALS}
    try:
        yield
    finally:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)


def in_background(work: Callable[[], Value]) -> Future[Value]:
    """Run work that cannot be interrupted, on a thread that nothing will wait for."""
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="forest-jax-background", daemon=True).start()
    return future
