"""What the host loop counts and times, for reports, metrics and the automatic budget."""

import logging
import time
from collections import Counter

from forest_jax.engine.budget.fixed import Choice
from forest_jax.round import Bucket

logger = logging.getLogger(__name__)

_DRAFTS_TO_JUDGE = 100
_PROBES_TO_JUDGE = 30  # an automatic budget soon stops drafting
_LOW_ACCEPTANCE = 0.05  # tokens a draft
_LOW_ACCEPTANCE_WARNING = (
    "the target accepted %d tokens from %d drafts, so drafting only costs time. The drafter may be for other weights,"
    " or for another chat mode (chat.template, or enable_thinking in chat.variables), or the temperature is too high"
)


class SpecDecodeStats:
    """Counts drafts, and warns once if they are hardly ever accepted.

    A wrong drafter still gives the right text, so nothing else would tell the user.

    Attributes:
        drafts: requests that have been drafted for, once for each round.
        nodes: candidates that were verified.
        accepted: how many drafts were accepted to each depth and no further.
        choice: the budget's choice for the latest round in which a request decoded.
    """

    def __init__(self, widest: Bucket, *, is_automatic: bool) -> None:
        self.drafts = 0
        self.nodes = 0
        self.accepted = Counter[int]()
        self.choice: Choice | None = None
        self._drafts_to_judge = _PROBES_TO_JUDGE if is_automatic else _DRAFTS_TO_JUDGE
        # With many requests to a node, few drafts are verified at all.
        self._verified_share = min(widest.budget / widest.requests, 1)

    def observe(self, nodes: int, accepted: int) -> None:
        """Count one request's draft in one round."""
        self.drafts += 1
        self.nodes += nodes
        self.accepted[accepted] += 1
        if self.drafts == self._drafts_to_judge:
            total = sum(self.accepted.elements())
            if total < _LOW_ACCEPTANCE * self._verified_share * self.drafts:
                logger.warning(_LOW_ACCEPTANCE_WARNING, total, self.drafts)


class RoundClock:
    """Adds up the time of rounds, which go on between steps, without the time that the device waits for the caller."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._entered_at = 0.0
        self._left_at = 0.0
        self._absence = 0.0  # how long the round in flight ran while the caller was elsewhere
        self._last_round = 0.0
        self._fetched_at = 0.0
        self._ended_when_fetched = False  # of the last round

    def enter(self, *, round_in_flight: bool) -> None:
        """Note that a step begins."""
        self._entered_at = time.perf_counter()
        self._absence = self._entered_at - self._left_at if round_in_flight else 0.0

    def time_round(self, started: float, *, was_ready: bool, ran_alone: bool) -> float | None:
        """Return the seconds of a round that has just been fetched, if the host saw both its start and its end.

        Args:
            started: when the host began to schedule it. If the round before was still running, it started after that.
            was_ready: whether it had ended before the host asked for it.
            ran_alone: whether the host did nothing else since `started`.
        """
        self.seconds += min(self._absence, self._last_round) if was_ready else self._absence
        saw_start = started > self._fetched_at or self._ended_when_fetched
        started = max(started, self._fetched_at)
        self._fetched_at = time.perf_counter()
        self._ended_when_fetched = ran_alone or not was_ready
        if not (saw_start and self._ended_when_fetched):
            return None
        self._last_round = self._fetched_at - started
        return self._last_round

    def leave(self) -> None:
        """Note that the step ends."""
        self._left_at = time.perf_counter()
        self.seconds += self._left_at - self._entered_at
