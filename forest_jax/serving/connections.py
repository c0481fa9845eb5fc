"""HTTP connections that drop a client which has stopped reading."""

import asyncio
import logging
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

logger = logging.getLogger(__name__)


def impatient_protocol(seconds: float) -> type[asyncio.Protocol]:
    """Return uvicorn's protocol, changed to close a connection that takes none of its pending bytes for this long.

    Otherwise its answer would stay in memory for ever, since even a graceful close waits until all is sent.
    """

    class Impatient(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(high=0)  # pause as soon as the kernel's own buffer is full

        def pause_writing(self) -> None:
            super().pause_writing()
            self._check_later()

        def resume_writing(self) -> None:
            super().resume_writing()
            self._stop_checking()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._stop_checking()

        def _check_later(self) -> None:
            self._timer = self.loop.call_later(seconds, self._check, self.transport.get_write_buffer_size())

        def _check(self, pending_before: int) -> None:
            if self.transport.get_write_buffer_size() < pending_before:
                self._check_later()
                return
            logger.warning("a client has read nothing for %g s, so its connection is closed", seconds)
            self.transport.abort()

        def _stop_checking(self) -> None:
            if self._timer is not None:
                self._timer.cancel()

    return Impatient
