"""One server over several hosts. Host 0 has the port and leads, and the others repeat its engine's calls.

Besides those calls, a link carries `["stop", is_urgent]` to host 0, `["end"]` from it, and `["failed", cause]` both
ways. A link that closes before the end means that the other process has died.
"""

import functools
import logging
import queue
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from forest_jax.config.sections import MeshConfig
from forest_jax.distributed.links import HostError, Link, link_to_first, link_to_others
from forest_jax.engine.leading import repeat
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.errors import first_line
from forest_jax.serving.stopping import Ending, Stop, in_background, signals_to

logger = logging.getLogger(__name__)

_SECONDS_TO_PART = 5
_SECONDS_FOR_NEWS = 1  # a dead host's collectives may fail a moment before its link tells why
_SECONDS_BETWEEN_LOOKS = 0.5  # a signal that another thread caught does not wake the main one


class Followers:
    """The other hosts, as host 0 sees them. What they ask for or suffer goes to its `stop`."""

    def __init__(self, settings: MeshConfig, stop: Stop) -> None:
        self._settings = settings
        self._stop = stop
        self._links: list[Link] = []
        self._readers: list[Future[None]] = []
        self._are_dismissed = False

    def gather(self) -> None:
        """Wait for all to connect. That comes before the models load, so that a failure there is heard of too."""
        self._links = link_to_others(self._settings)
        self._readers = [in_background(functools.partial(self._read, link)) for link in self._links]

    def tell(self, *message: Any) -> None:
        """Send to all."""
        for link in self._links:
            link.send(*message)

    def fail(self, error: Exception) -> None:
        """Stop for an error of host 0's own, unless it only follows from another host's end. This may block."""
        wait(self._readers, _SECONDS_FOR_NEWS, FIRST_COMPLETED)
        self._stop.fail(error)

    def dismiss(self) -> None:
        """End them, and wait a little for that, since JAX aborts a host that outlives its coordinator."""
        self._are_dismissed = True
        failure = self._stop.failure
        message = ("end",) if failure is None else ("failed", first_line(failure))
        for link in self._links:  # a frozen host must not hold up the rest
            in_background(functools.partial(link.send, *message))
        wait(self._readers, _SECONDS_TO_PART)

    def _read(self, link: Link) -> None:
        for kind, value in link:
            if kind == "stop":
                self._stop.ask(is_urgent=value)
            else:
                self._stop.fail(HostError(f"host {link.host} failed: {value}"))
        if not self._are_dismissed:
            self._stop.fail(HostError(f"host {link.host} has gone, and the mesh cannot run without it"))


class Follower:
    """Any host but the first. It has no port, and sleeps while there is no call to repeat."""

    def __init__(self, settings: MeshConfig, load: Callable[[], LLMEngine]) -> None:
        self._settings = settings
        self._load = load
        self._link: Link | None = None
        self._reader: Future[None] | None = None
        self._calls: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[int | Future[None]] = queue.SimpleQueue()  # signals, and work that has ended

    def run(self) -> Ending:
        """Follow until host 0 ends or something fails. Signals are passed on to host 0, which does the draining."""
        stop = Stop()
        with signals_to(self._events.put):
            in_background(self._follow).add_done_callback(self._events.put)
            while True:
                try:
                    event = self._events.get(timeout=_SECONDS_BETWEEN_LOOKS)
                except queue.Empty:
                    continue
                if isinstance(event, Future):
                    return Ending(self._failure_after(event), must_not_wait=True)
                if self._link is None:
                    return Ending(None, must_not_wait=True)
                stop.signal(event)
                logger.info("Asking host 0 to stop")
                self._link.send("stop", stop.is_urgent)

    def _failure_after(self, ended: Future[None]) -> BaseException | None:
        """What host 0 says goes before an error of this host's own, which may only follow from it."""
        if self._link is None or self._reader is None:
            return ended.exception()
        if wait([self._reader], _SECONDS_FOR_NEWS).done:
            return self._reader.exception()
        failure = ended.exception()
        assert failure is not None
        self._link.send("failed", first_line(failure))
        return failure

    def _follow(self) -> None:
        link = link_to_first(self._settings)
        self._reader = in_background(functools.partial(self._read, link))
        self._link = link
        self._reader.add_done_callback(self._events.put)
        engine = self._load()
        logger.info("Following host 0, which has the port")
        while True:
            repeat(engine, self._calls.get())

    def _read(self, link: Link) -> None:
        """It has a thread of its own, and so hears of the end even while a round waits for a dead host."""
        for message in link:
            match message:
                case ["end"]:
                    return
                case ["failed", cause]:
                    raise HostError(f"host 0 has stopped: {cause}")
            self._calls.put(message)
        raise HostError("host 0 has gone, and the mesh cannot run without it")
