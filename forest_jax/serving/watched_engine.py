"""The `AsyncEngine` that the routes submit to."""

import functools
import time

from forest_jax.engine.async_engine import AsyncEngine, Watcher
from forest_jax.engine.leading import LeadingEngine
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.serving.call_records import CURRENT_CALL, ChoiceRecord
from forest_jax.serving.metrics import Metrics


class WatchedEngine(AsyncEngine):
    """Counts every choice in the metrics and in its call's record, whichever route submits it."""

    def __init__(self, engine: LLMEngine | LeadingEngine, metrics: Metrics) -> None:
        super().__init__(engine)
        self._metrics = metrics

    def fail_unfinished(self, error: Exception) -> None:
        """End every unfinished request with an error, without waiting for the running round."""
        for request in self._all:
            request.deliver(error)

    def _new_watcher(self) -> Watcher:
        call = CURRENT_CALL.get()
        choice = ChoiceRecord(call.called_at if call else time.perf_counter())
        if call:
            call.choices.append(choice)
        return functools.partial(self._metrics.observe, choice)
