"""Keeps requests out of the queue until what they need has been compiled, so that no other request waits for that."""

import logging
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from forest_jax.engine.request import Request

logger = logging.getLogger(__name__)

_PATIENCE = 0.02  # seconds, after which an idle step returns, since its caller may have other requests


class Preparation:
    """The requests that wait for their grammar, or for the programs of split rounds.

    Attributes:
        compile_programs: compiles those programs. It is None if they are there already, or left to their first use.
    """

    def __init__(self) -> None:
        self.compile_programs: Callable[[], object] | None = None
        self._programs: Future[object] | None = None
        self._held: dict[Request, list[Future[Any]]] = {}

    def __len__(self) -> int:
        return len(self._held)

    @property
    def is_compiling(self) -> bool:
        """Whether the programs have been begun, and are not ready."""
        return self._programs is not None and not self._programs.done()

    def holds(self, request: Request) -> bool:
        """Begin whatever a new request lacks, and return whether it has to come back through `release`."""
        needs: list[Future[Any]] = [] if request.grammar is None else [request.grammar]
        if request.splits_rounds and self.compile_programs is not None:
            if self._programs is None:
                logger.info("Compiling the programs for structured output and scoring. Other requests go on.")
                thread = ThreadPoolExecutor(1, "forest-jax-prepare")
                self._programs = thread.submit(self.compile_programs)
                thread.shutdown(wait=False)
            needs.append(self._programs)  # if this fails, the round that compiles them again reports it
        if needs:
            self._held[request] = needs
        return bool(needs)

    def drop(self, request: Request) -> None:
        """Forget a request, if it is here."""
        self._held.pop(request, None)

    def wait_for_all(self) -> None:
        """Wait until every request can be released."""
        wait(self._unfinished())

    def wait_briefly(self) -> None:
        """Give the compilers a moment."""
        wait(self._unfinished(), _PATIENCE, FIRST_COMPLETED)

    def release(self) -> list[Request]:
        """Take out the requests that are ready, oldest first. One whose grammar was refused has ended."""
        ready = [request for request, needs in self._held.items() if all(need.done() for need in needs)]
        for request in ready:
            del self._held[request]
        return ready

    def _unfinished(self) -> set[Future[Any]]:
        return {need for needs in self._held.values() for need in needs if not need.done()}
