"""Lets a drafter's learner see each finished request, and swaps in the weights that it gives."""

import time
from dataclasses import replace

from forest_jax.drafters.protocol import Drafter, Finished, Learner
from forest_jax.engine.executor.executor import Executor
from forest_jax.engine.request import Request
from forest_jax.preflattened import Preflattened


class Learning:
    """Updates run before a round, so that a finished request's result does not wait for one."""

    def __init__(self, learner: Learner, executor: Executor) -> None:
        self._learner = learner
        self._executor = executor
        self._seconds = 0.0  # of the rounds since a request last finished
        self._round_started = time.perf_counter()
        for replica in range(executor.replicas):
            learner.warm_up(executor.drafter_state(replica))

    def before_round(self) -> None:
        """Let the learner train, if it has enough to learn from."""
        self._swap_in(self._learner.update())
        self._round_started = time.perf_counter()

    def after_round(self, finished: list[Request]) -> None:
        """Show the learner the requests that have finished, which must still hold their slots.

        It never sees one with a salt, since its weights serve everyone.
        """
        self._seconds += time.perf_counter() - self._round_started
        for request in finished:
            if request.params.cache_salt is not None:
                continue
            assert request.slot is not None
            seen = Finished(request.tokens, request.prompt_length, self._seconds / len(finished))
            self._learner.note(seen, self._executor.drafter_state(request.replica), request.slot)
        if finished:
            self._seconds = 0.0

    def reset(self) -> None:
        """Go back to the weights that were loaded."""
        self._swap_in(self._learner.reset())

    def _swap_in(self, drafter: Drafter | None) -> None:
        if drafter is not None:
            self._executor.models = replace(self._executor.models, drafter=Preflattened(drafter))
