"""One HTTP call's choices, from their submission to the last byte."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from forest_jax.engine.async_engine import AsyncRequest
from forest_jax.engine.request import Result, Update
from forest_jax.errors import first_line
from forest_jax.serving.answers import Answer, Json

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
        self,
        choices: Sequence[AsyncRequest],
        answer: Answer,
        disconnected: Callable[[], Awaitable[None]],
    ) -> None:
        self._choices = choices
        self._answer = answer
        self._results: dict[int, Result] = {}
        self._queue: asyncio.Queue[tuple[int, Update | Exception | _Aborted]] = asyncio.Queue()
        self.task = asyncio.create_task(self._run(disconnected))

    async def whole(self) -> Json:
        """Return the response, once every choice has ended."""
        async for _ in self._updates():
            pass
        return self._answer.whole(self._results)

    async def events(self, *, with_usage: bool) -> AsyncIterator[str]:
        """Yield server-sent events. The status has been sent by now, so a failure is an event too."""
        try:
            async for index, update in self._updates():
                yield _event(self._answer.chunk(index, update))
            if with_usage:
                yield _event(self._answer.usage_chunk(self._results))
        except Refusal as refusal:
            yield _event(refusal.body)
        yield "data: [DONE]\n\n"

    async def _updates(self) -> AsyncIterator[tuple[int, Update]]:
        while len(self._results) < len(self._choices):
            index, item = await self._queue.get()
            if isinstance(item, _Aborted):
                raise Refusal(499, "the request was aborted")
            if isinstance(item, Exception):
                raise _failure(first_line(item))
            if item.result:
                if item.result.error:
                    raise _failure(item.result.error)
                self._results[index] = item.result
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
    logger.warning("a request failed: %s", cause)
    return Refusal(500, f"the request failed: {cause}")


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
