"""Compiles an engine's programs from its models' shapes, while the weights download and the C++ kernels build.

It is a guess: a kernel may yet fail its trial, or a checkpoint may differ from its config. What was guessed right is
found in JAX's caches afterwards, and the rest is compiled then. So a failure here costs only time.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import TracebackType
from typing import Any, Self

from forest_jax.engine.executor.executor import Executor
from forest_jax.engine.warm_up import Lowering, compilers
from forest_jax.models.cache import Capacity
from forest_jax.models.model import Progress
from pallas_kernels import native

logger = logging.getLogger(__name__)

# Gives an executor whose models are shapes, and what to lower for it.
Plan = Callable[[], tuple[Executor, Sequence[Lowering]]]

_SECONDS_BETWEEN_REPORTS = 0.05


class CompileAhead:
    """Works on threads of its own inside a `with` block, and begins with the C++ kernels if it `builds_kernels`.

    Attributes:
        capacity: the one that the programs are for, if any were compiled.
    """

    def __init__(self, *, builds_kernels: bool) -> None:
        self.capacity: Capacity | None = None
        self._threads = ThreadPoolExecutor(3, "forest-jax-ahead")
        self._builds = [self._threads.submit(native.load)] if builds_kernels else []
        self._work: Future[None] | None = None
        self._total = 1
        self._compiles: list[Future[Any]] = []
        self._is_cancelled = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._is_cancelled.set()
        for future in self._compiles:
            future.cancel()
        self._threads.shutdown(wait=False)

    def build_quantized(self) -> None:
        """Build the C++ kernel for quantised weights beside the others. Only a run needs it, and no compiler."""
        if self._builds:
            self._threads.submit(native.load, quantized=True)

    def start(self, plan: Plan) -> None:
        """Begin to lower and compile."""
        self._work = self._threads.submit(self._compile, plan)

    def finish(self, progress: Progress) -> None:
        """Wait for the programs. Only the caller's thread reports progress."""
        if self._work is None:
            return
        while wait([self._work], _SECONDS_BETWEEN_REPORTS).not_done:
            progress("Compiling", min(sum(future.done() for future in self._compiles), self._total - 1), self._total)
        if error := self._work.exception():
            logger.debug("nothing was compiled ahead", exc_info=error)

    def _compile(self, plan: Plan) -> None:
        def when_built(lowered: Any) -> None:
            for build in self._builds:
                build.result()
            if not self._is_cancelled.is_set():
                lowered.compile()

        with native.without_building():
            executor, lowerings = plan()
            self.capacity = executor.capacity
            self._total = len(lowerings)
            with compilers(executor) as pool:
                for lower in lowerings:
                    if self._is_cancelled.is_set():
                        return
                    self._compiles.append(pool.submit(when_built, lower()))
                for future in self._compiles:
                    future.result()
