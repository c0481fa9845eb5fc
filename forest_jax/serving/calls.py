"""One HTTP call's choices, from their submission to the last byte."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from forest_jax.engine.async_engine import AsyncRequest
from forest_jax.engine.request import Update
from forest_jax.errors import first_line
from forest_jax.serving.answers import Answer
from forest_jax.serving.json_text import Json, write

logger = logging.getLogger(__name__)


class Refusal(Exception):
    """An answer that is an error, in the protocol's form."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status = status
        self.body = {"error": {"message": message, "type": _error_type(status), "param": param, "code": code}}


class _Aborted:
    """Ends the updates of a choice that has no result."""


class Call:
    """Its task ends when the client has gone or has its whole answer, and aborts whatever still runs then."""

    def __init__(
        self, choices: Sequence[AsyncRequest], answer: Answer, disconnected: Callable[[], Awaitable[None]]
    ) -> None:
        self._choices = choices
        self._answer = answer
        self._queue: asyncio.Queue[tuple[int, Update | Exception | _Aborted]] = asyncio.Queue()
        self.task = asyncio.create_task(self._run(disconnected))

    async def whole(self) -> bytes:
        """Return the response, once every choice has ended."""
        updates = [pair async for pair in self._updates()]
        return await asyncio.to_thread(lambda: write(self._answer.whole(updates)))

    async def events(self) -> AsyncIterator[bytes]:
        """Yield server-sent events. The status has been sent by now, so a failure is an event too."""
        try:
            async for index, update in self._updates():
                if not self._answer.is_small(index, update):
                    yield await self._write_aside(self._answer.add, index, update)
                elif events := self._answer.add(index, update):
                    yield self._frame(events, lambda event: json.dumps(event, default=list).encode())
                    await asyncio.sleep(0)  # neither a full queue nor a socket with room gives others a turn
            yield await self._write_aside(self._answer.end)
        except Refusal as refusal:
            yield await self._write_aside(self._answer.fail, refusal.body)
        if not self._answer.names_events:
            yield b"data: [DONE]\n\n"

    async def _write_aside(self, make: Callable[..., list[Json]], *arguments: Any) -> bytes:
        return await asyncio.to_thread(lambda: self._frame(make(*arguments), write))

    def _frame(self, events: list[Json], as_json: Callable[[Json], bytes]) -> bytes:
        lines = []
        for event in events:
            if self._answer.names_events:
                lines.append(f"event: {event['type']}\n".encode())
            lines += [b"data: ", as_json(event), b"\n\n"]
        return b"".join(lines)

    async def _updates(self) -> AsyncIterator[tuple[int, Update]]:
        unfinished = len(self._choices)
        while unfinished:
            index, item = await self._queue.get()
            if isinstance(item, _Aborted):
                raise Refusal(499, "the request was aborted")
            if isinstance(item, Exception):
                raise _failure(first_line(item))
            if item.result:
                if item.result.error:
                    raise _failure(item.result.error)
                unfinished -= 1
            yield index, item

    async def _run(self, disconnected: Callable[[], Awaitable[None]]) -> None:
        readers = asyncio.gather(*(self._read(index, choice) for index, choice in enumerate(self._choices)))
        try:
            await disconnected()
        finally:
            for choice in self._choices:
                choice.abort()
            await readers

    async def _read(self, index: int, choice: AsyncRequest) -> None:
        result = None
        try:
            async for update in choice:
                result = update.result
                self._queue.put_nowait((index, update))
        except Exception as error:
            self._queue.put_nowait((index, error))
        if result is None:
            self._queue.put_nowait((index, _Aborted()))


def _error_type(status: int) -> str:
    if status >= 500:
        return "server_error"
    return "rate_limit_error" if status == 429 else "invalid_request_error"


def _failure(cause: str) -> Refusal:
    if cause.startswith("the grammar"):  # the caller's own, so trying again would not help
        return Refusal(400, cause, "grammar_dead_end")
    logger.warning("a request failed: %s", cause)
    return Refusal(500, f"the request failed: {cause}")
