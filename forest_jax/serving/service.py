"""What the routes share: the engine, its queue's limit, and the threads that read bodies."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request

from forest_jax.engine.async_engine import AsyncEngine
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.errors import InputError
from forest_jax.serving.calls import Call, Refusal
from forest_jax.serving.handlers import Handlers, Job
from forest_jax.serving.uploads import LARGE_BODY, Uploads

_LARGE_AT_ONCE = 2

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Options:
    """The name that clients ask for, the key that `/v1` requires, and how many choices may wait for a slot."""

    model: str
    api_key: str | None = None
    max_queue: int = 256


class Service:
    """One served model. Its calls are submitted to `served`, which runs the engine."""

    def __init__(self, engine: LLMEngine, options: Options, served: AsyncEngine) -> None:
        tokenizer = engine.input_processor.model.tokenizer
        if tokenizer is None:
            raise InputError(f"{options.model} has no tokenizer, which serve needs")
        self.options = options
        self.tokenizer = tokenizer
        self.input_processor = engine.input_processor
        self.engine = served
        self.model_card = {
            "id": options.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "forest-jax",
            "max_model_len": self.input_processor.max_context,
        }
        self._most_choices = engine.core.scheduler.max_concurrency + options.max_queue
        self.handlers = Handlers(options.model, self.input_processor, tokenizer, self._most_choices)
        self._uploads = Uploads()
        self._admitted = 0  # choices that are not yet submitted
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references

    async def read(self, handler: Callable[[bytes], Outcome], request: Request) -> Outcome:
        """Run a handler on another thread. Large bodies take turns, which bounds memory and lets small ones pass."""
        async with (
            self._uploads.receive(request) as content,
            self._large if len(content) > LARGE_BODY else contextlib.nullcontext(),
        ):
            outcome = await asyncio.to_thread(_without_frames, handler, bytes(content))
        if isinstance(outcome, InputError | Refusal):
            raise outcome
        return outcome

    async def start_call(self, job: Job, disconnected: Callable[[], Awaitable[None]]) -> Call:
        """Wait for a call's grammars, and submit all its choices or none."""
        if self.engine.unfinished + self._admitted + len(job.choices) > self._most_choices:
            raise Refusal(429, "the queue is full; try again soon", "queue_full")
        self._admitted += len(job.choices)
        try:
            await job.compile()
        finally:
            self._admitted -= len(job.choices)
        call = Call([self.engine.submit(*choice) for choice in job.choices], job.answer, disconnected)
        self._tasks.add(call.task)
        call.task.add_done_callback(self._tasks.discard)
        return call


def _without_frames(handler: Callable[[bytes], Outcome], content: bytes) -> Outcome | InputError | Refusal:
    """A refusal's traceback would keep the whole parsed body in memory until the next collection of cycles."""
    try:
        return handler(content)
    except (InputError, Refusal) as refusal:
        refusal.__context__ = refusal.__cause__ = None
        return refusal.with_traceback(None)
