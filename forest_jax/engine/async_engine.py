"""An engine for asyncio. One thread runs the rounds, and the event loop only queues."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Self

from forest_jax.config.sections import SamplingParams
from forest_jax.engine.engine import Engine
from forest_jax.engine.input_processor import Prompt
from forest_jax.engine.leading import LeadingEngine
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.engine.request import Constraint, Result, Update
from forest_jax.errors import InputError

# Sees each update of one request as it is delivered, and None if the request ends without a result.
Watcher = Callable[[Update | None], None]


class _Aborted:
    """The last item in the queue of a request that was aborted."""


class AsyncRequest:
    """A submitted request. Iterating gives its updates, up to the one with its result or until it is aborted."""

    def __init__(self, prompt: Prompt, params: SamplingParams | None, constraint: Constraint | None) -> None:
        self._prompt = prompt
        self._params = params
        self._constraint = constraint
        self._queue: asyncio.Queue[Update | Exception | _Aborted] = asyncio.Queue()
        self._ended = False

    def abort(self) -> None:
        """Drop it, and free what it holds after the running round. One that has ended is left as it is."""
        self._put(_Aborted())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        if self._ended and self._queue.empty():
            raise StopAsyncIteration
        item = await self._queue.get()
        if isinstance(item, _Aborted):
            raise StopAsyncIteration
        if isinstance(item, Exception):
            raise item
        return item

    def _put(self, item: Update | Exception | _Aborted) -> None:
        if not self._ended:
            self._queue.put_nowait(item)
            self._ended = not isinstance(item, Update) or item.result is not None


class _Submission(AsyncRequest):
    """A request as its `AsyncEngine` sees it."""

    watcher: Watcher | None = None

    @property
    def ended(self) -> bool:
        return self._ended

    def submit_to(self, engine: Engine | LLMEngine | LeadingEngine) -> int:
        return engine.submit(self._prompt, self._params, constraint=self._constraint)

    def deliver(self, item: Update | Exception) -> None:
        self._put(item)

    def _put(self, item: Update | Exception | _Aborted) -> None:
        if self.watcher and not self._ended:
            self.watcher(item if isinstance(item, Update) else None)
        super()._put(item)


_Deliveries = list[tuple[_Submission, Update | Exception]]


class AsyncEngine:
    """Serves the tasks of one event loop, inside `async with`. Nothing else may use the engine meanwhile.

    A round that fails raises its error in every unfinished request, and later ones are served as before.
    """

    def __init__(self, engine: Engine | LLMEngine | LeadingEngine) -> None:
        if not isinstance(engine, LeadingEngine) and engine.mesh.is_multi_process:
            raise InputError("AsyncEngine runs on one host, since each would see other arrivals; serve runs on several")
        self._engine = engine
        self._task: asyncio.Task[None] | None = None
        self._new: list[_Submission] = []
        self._running: dict[int, _Submission] = {}  # only the engine's thread changes this
        self._all: list[_Submission] = []

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise RuntimeError("this AsyncEngine is open already")
        self._wake = asyncio.Event()
        self._is_open = True
        self._task = asyncio.create_task(self._serve())
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Abort what is unfinished."""
        task = self._task
        self._task = None
        self._is_open = False
        for request in self._all:
            request.abort()
        self._wake.set()
        assert task is not None
        await task

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, *, constraint: Constraint | None = None
    ) -> AsyncRequest:
        """Queue one request, as `Engine.submit` does. It runs whether or not its updates are read."""
        if self._task is None:
            raise RuntimeError("an AsyncEngine serves only inside 'async with'")
        request = _Submission(prompt, params, constraint)
        request.watcher = self._new_watcher()
        self._new.append(request)
        self._all.append(request)
        self._wake.set()
        return request

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, constraint: Constraint | None = None
    ) -> AsyncIterator[Update]:
        """Submit one request and yield its updates. Closing or cancelling the iteration aborts it."""
        request = self.submit(prompt, params, constraint=constraint)
        try:
            async for update in request:
                yield update
        finally:
            request.abort()

    async def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, *, constraint: Constraint | None = None
    ) -> Result:
        """Decode one prompt to its end. Cancelling the call aborts it."""
        results = [update.result async for update in self.stream(prompt, params, constraint=constraint)]
        if not results or results[-1] is None:
            raise RuntimeError("the AsyncEngine was closed before this request ended")
        return results[-1]

    @property
    def unfinished(self) -> int:
        """The number of requests that are waiting or running."""
        return len([request for request in self._all if not request.ended])

    def _new_watcher(self) -> Watcher | None:
        """A subclass may have each request watched. This runs in the task that submits it."""
        return None

    async def _serve(self) -> None:
        with ThreadPoolExecutor(1, "forest-jax") as thread:
            while self._is_open or self._running:
                if not (self._new or self._running):
                    self._wake.clear()
                    await self._wake.wait()
                new = self._new
                self._new = []
                for request, item in await asyncio.wrap_future(thread.submit(self._step, new)):
                    request.deliver(item)
                self._all = [request for request in self._all if not request.ended]

    def _step(self, new: list[_Submission]) -> _Deliveries:
        """Submit the new requests, drop the aborted ones and run a round, all on the engine's thread."""
        deliveries: _Deliveries = []
        for request in new:
            if request.ended:
                continue
            try:
                self._running[request.submit_to(self._engine)] = request
            except Exception as error:
                deliveries.append((request, error))
        self._drop([index for index, request in self._running.items() if request.ended])
        try:
            for update in self._engine.step():
                deliveries.append((self._running[update.index], update))
                if update.result:
                    del self._running[update.index]
        except Exception as error:
            deliveries += [(request, error) for request in self._running.values()]
            self._drop(list(self._running))
        return deliveries

    def _drop(self, indices: list[int]) -> None:
        for index in indices:
            self._engine.abort(index)
            del self._running[index]
