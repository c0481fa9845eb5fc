"""A server from the opening of its port to its end: start-up, serving, and the drain."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import uvicorn

from forest_jax.config.sections import MeshConfig
from forest_jax.engine.leading import LeadingEngine
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.errors import first_line
from forest_jax.models.model import Progress
from forest_jax.serving import reports
from forest_jax.serving.app import attach, make_app
from forest_jax.serving.connections import impatient_protocol
from forest_jax.serving.hosts import Followers
from forest_jax.serving.probes import Lifecycle
from forest_jax.serving.service import Options
from forest_jax.serving.stopping import Ending, Stop, in_background, signals_to
from forest_jax.serving.watched_engine import WatchedEngine

logger = logging.getLogger(__name__)

_GATHERING = "Waiting for the other hosts"
_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_FOR_LAST_WORDS = 1  # in which the calls that are cut off can send their errors
_SECONDS_FOR_LAST_ROUND = 3


@dataclass(frozen=True)
class Operation:
    """The origins whose pages may call, the longest drain, and how long a client may read nothing, in seconds."""

    allowed_origins: Sequence[str]
    drain_timeout: float
    send_timeout: float


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Its own handlers would close the port at the first signal, and no probe could watch the drain."""
        yield


class Server:
    """Answers on the main thread's event loop, while the engine starts and runs on other threads."""

    def __init__(self, options: Options, operation: Operation, mesh: MeshConfig) -> None:
        self._options = options
        self._operation = operation
        self._stop = Stop()
        self._followers = Followers(mesh, self._stop) if mesh.hosts > 1 else None
        self._app = make_app(None, options, operation.allowed_origins)
        self._lifecycle: Lifecycle = self._app.state.lifecycle
        protocol = impatient_protocol(operation.send_timeout)
        config = uvicorn.Config(self._app, http=protocol, ws="none", lifespan="off", log_config=None, access_log=False)
        self._http = _Uvicorn(config)
        self._is_busy = False  # whether a thread is at work that cannot be interrupted

    def run(
        self, listener: socket.socket, load: Callable[[Progress], LLMEngine], on_ready: Callable[[], None]
    ) -> Ending:
        """Serve until a signal or a failure. `load` makes the engine, and the port answers meanwhile."""
        # `asyncio.run` would wait for every task and thread at its end, however long they take.
        loop = asyncio.new_event_loop()
        with signals_to(self._stop.signal):
            loop.run_until_complete(self._run(listener, load, on_ready))
            if self._followers:
                self._followers.dismiss()
        must_not_wait = self._is_busy or self._followers is not None
        if not must_not_wait:
            loop.close()
        return Ending(self._stop.failure, must_not_wait)

    async def _run(
        self, listener: socket.socket, load: Callable[[Progress], LLMEngine], on_ready: Callable[[], None]
    ) -> None:
        http = asyncio.create_task(self._http.serve([listener]))
        http.add_done_callback(self._note_end)
        try:
            if engine := await self._start(load):
                await self._serve(engine, on_ready)
        except Exception as error:
            self._stop.fail(error)
        self._lifecycle.move_to("draining")
        if not await _until(self._is_quiet, _SECONDS_FOR_LAST_WORDS):
            self._is_busy = True  # a call may have left work on a thread
        for connection in list(self._http.server_state.connections):
            connection.transport.abort()
        self._http.should_exit = self._http.force_exit = True
        await asyncio.wait([http], timeout=_SECONDS_FOR_LAST_WORDS)

    def _note_end(self, http: asyncio.Task[None]) -> None:
        if error := http.exception():
            self._stop.fail(error)

    async def _start(self, load: Callable[[Progress], LLMEngine]) -> LLMEngine | None:
        """Return the engine, unless the server is stopped first."""
        progress = reports.StartUpLog()

        def start() -> LLMEngine:
            if self._followers is None:
                return load(progress)
            progress(_GATHERING, 0, 1)
            self._followers.gather()
            progress(_GATHERING, 1, 1)
            try:
                return load(progress)
            except jax.errors.JaxRuntimeError as error:
                self._followers.fail(error)
                raise

        started = in_background(start)
        while not await _until(lambda: started.done() or self._stop.is_asked, reports.SECONDS_BETWEEN_REPORTS):
            progress.report()
        if started.done():
            return started.result()
        self._is_busy = True
        if signal.SIGINT in self._stop.signals:
            self._stop.fail(KeyboardInterrupt())
        logger.info("Stopping before the server was ready")
        return None

    async def _serve(self, engine: LLMEngine, on_ready: Callable[[], None]) -> None:
        leading = LeadingEngine(engine, self._followers.tell, self._followers.fail) if self._followers else None
        watched = attach(self._app, engine, self._options, leading)
        await watched.__aenter__()
        try:
            reports.log_limits(engine, self._options)
            self._lifecycle.move_to("ok")
            on_ready()
            throughput = reports.ThroughputLog(engine, self._app.state.metrics)
            while not await _until(lambda: self._stop.is_asked, reports.SECONDS_BETWEEN_REPORTS):
                throughput.report()
            await self._drain(watched)
        finally:
            closing = asyncio.create_task(watched.__aexit__(None, None, None))
            await asyncio.wait([closing], timeout=0 if self._stop.failure else _SECONDS_FOR_LAST_ROUND)
            self._is_busy |= not closing.done() or engine.is_compiling

    async def _drain(self, watched: WatchedEngine) -> None:
        """Take no new call, and let those under way finish, within the limit."""
        self._lifecycle.move_to("draining")
        limit = self._operation.drain_timeout
        if not self._stop.is_urgent:
            logger.info("Draining: calls=%d drain_timeout=%g; a second signal ends it", self._lifecycle.calls, limit)
        await _until(lambda: self._is_quiet() or self._stop.is_urgent, limit)
        if not self._is_quiet():
            logger.warning("the drain is cut short: calls=%d", self._lifecycle.calls)
            self._is_busy = True  # they may be waiting for a compiler
            failure = self._stop.failure
            watched.fail_unfinished(RuntimeError(first_line(failure) if failure else "the server is stopping"))

    def _is_quiet(self) -> bool:
        """Whether every call has ended, and the kernel has taken its last byte."""
        unsent = (each.transport.get_write_buffer_size() for each in self._http.server_state.connections)
        return not self._lifecycle.calls and not any(unsent)


async def _until(condition: Callable[[], bool], seconds: float) -> bool:
    """Wait for a condition that signal handlers and other threads change, and say whether it came in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
    return True
