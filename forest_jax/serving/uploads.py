"""Receives bodies, within limits on each one and on all that the server holds at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from forest_jax.serving.calls import Refusal

LARGE_BODY = 64 << 10  # bytes
_MOST_BYTES = 8 << 20
_MOST_HELD = 64 << 20
_MOST_SECONDS = 120  # or an upload that has stalled would keep its share for ever


class Uploads:
    """The bodies that are arriving, or wait to be read. There is always room for a small one."""

    def __init__(self) -> None:
        self._held = 0

    @contextlib.asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytearray]:
        """Give a call's body, which is held until the `with` block ends."""
        content = bytearray()
        try:
            await self._fill(content, request)
            yield content
        finally:
            self._held -= len(content)
            content.clear()  # a refusal's traceback would keep it

    async def _fill(self, content: bytearray, request: Request) -> None:
        try:
            async with asyncio.timeout(_MOST_SECONDS):
                async for piece in request.stream():
                    content += piece
                    self._held += len(piece)
                    if len(content) > _MOST_BYTES:
                        raise Refusal(413, f"the body is larger than the limit of {_MOST_BYTES >> 20} MiB")
                    if len(content) > LARGE_BODY and self._held > _MOST_HELD:
                        raise Refusal(429, "too many large bodies are arriving; try again soon", "uploads_full")
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive within {_MOST_SECONDS} s") from None
        except ClientDisconnect:
            raise Refusal(499, "the request was aborted") from None
