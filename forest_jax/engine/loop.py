"""The host loop: schedule, run, hand out tokens."""

import logging
from collections import Counter, deque
from collections.abc import Sequence

from forest_jax.config import SamplingParams
from forest_jax.engine.buckets import Buckets
from forest_jax.engine.learning import Learning
from forest_jax.engine.request import Request, TokenLogprob
from forest_jax.engine.runner import Runner
from forest_jax.engine.scheduler import Scheduler, Work
from forest_jax.engine.text_stream import TextStream
from forest_jax.forest.sampling import Logprobs
from forest_jax.forest.shards import DATA
from forest_jax.models.model import Progress
from forest_jax.round import Shape

logger = logging.getLogger(__name__)

_DRAFTS_TO_JUDGE = 100
_LOW_ACCEPTANCE = (
    "the target accepted %d tokens from %d drafts, so drafting only costs time. The drafter may be for other weights,"
    " or for another chat mode (chat.template, or enable_thinking in chat.variables), or the temperature is too high"
)


class Loop:
    """Drives one runner with one scheduler."""

    def __init__(self, runner: Runner, buckets: Buckets, max_concurrency: int, learning: Learning | None) -> None:
        self.runner, self.buckets, self._learning = runner, buckets, learning
        self.scheduler = Scheduler(runner.capacity, runner.mesh.shape[DATA], max_concurrency)
        drafter = runner.models.drafter.tree if buckets.decode[-1].budget else None
        self._depth, self._max_lag = (0, None) if drafter is None else (drafter.max_depth, drafter.max_lag)
        self._owes_draft = False
        self._drafts = self._accepted = 0

    def step(self) -> None:
        """One round. Unread prompts go first."""
        if self._learning:
            self._learning.before_round()
        self.scheduler.make_room()
        # Nobody drafts during a prefill, so a steady flow of arrivals must not keep one going for ever.
        if not (self._owes_draft and self.scheduler.running):
            for request in self.scheduler.admit():
                self.runner.start(request)
        if work := self.scheduler.prefill(self.buckets.prefill[-1].rows):
            self.run(work, self.buckets.for_prefill(_busiest_shard(work)))
            self._owes_draft = self._depth > 0
        else:
            self.catch_up()
            work = self.scheduler.decode(self._depth)
            self.run(work, self.buckets.for_decode(max(len(shard.running) for shard in self.scheduler.shards)))
            self._owes_draft = False

    def catch_up(self) -> None:
        """Bring the drafter close enough to every running request."""
        shape = self.buckets.prefill[-1]
        while self._max_lag is not None and (work := self.scheduler.catch_up(shape.rows, self._max_lag)):
            self.runner.catch_up(work, shape)
            for request, length, _ in work:
                request.drafted = length

    def run(self, work: Sequence[Work], shape: Shape) -> None:
        """Run a round, and give each request its tokens."""
        emitted = self.runner.run(work, shape)
        for lane, ((request, length, room), count) in enumerate(zip(work, emitted.counts.tolist(), strict=False)):
            request.cached = length + max(count - 1, 0)
            if shape.budget:
                request.drafted = length
                self._watch_acceptance(room, count - 1)
            if count:
                logprobs = _logprobs(emitted.logprobs, lane, count, request.params.logprobs)
                request.extend(emitted.tokens[lane, :count].tolist(), logprobs)
        finished = [request for request, _, _ in work if request.finished]
        if self._learning:
            self._learning.after_round(finished)
        for request in finished:
            self.scheduler.remove(request)

    def reset(self) -> None:
        """Drop the device state. Running requests go back to the queue with their tokens."""
        for request in self.scheduler.running[::-1]:
            if request.finished:
                self.scheduler.remove(request)
            else:
                self.scheduler.preempt(request)
        self.runner.release()
        if self._learning:
            self._learning.reset()

    def warm_up(self, progress: Progress) -> None:
        """Compile every bucket through the calls that real rounds make, with no request in them."""
        shapes = self.buckets.prefill + self.buckets.decode
        for done, shape in enumerate(shapes):
            progress("Compiling", done, len(shapes) + 1)
            self.run([], shape)
        progress("Compiling", len(shapes), len(shapes) + 1)
        if self._max_lag is not None:
            self.runner.catch_up([], self.buckets.prefill[-1])
        nobody = Request(0, [], SamplingParams(), (0, 0), 0, frozenset(), TextStream(str, ()), deque())
        nobody.slot = self.runner.capacity.slots
        self.runner.start(nobody)
        progress("Compiling", len(shapes) + 1, len(shapes) + 1)

    def _watch_acceptance(self, room: int, accepted: int) -> None:
        """A wrong drafter still gives the right text, so nothing else would tell the user."""
        if room > 0:
            self._drafts, self._accepted = self._drafts + 1, self._accepted + accepted
            # With many requests to a node, few drafts are verified at all.
            offered = min(self.buckets.decode[-1].budget / self.buckets.decode[-1].requests, 1) * self._drafts
            if self._drafts == _DRAFTS_TO_JUDGE and self._accepted < 0.05 * offered:
                logger.warning(_LOW_ACCEPTANCE, self._accepted, self._drafts)


def _busiest_shard(work: Sequence[Work]) -> int:
    """The most known tokens that any data shard gets."""
    rows = Counter[int]()
    for request, length, _ in work:
        rows[request.shard] += length - request.cached
    return max(rows.values())


def _logprobs(reported: Logprobs, lane: int, count: int, top: int | None) -> list[TokenLogprob]:
    if top is None:
        return []
    chosen, tokens, values = (array[lane, :count].tolist() for array in reported)
    return [TokenLogprob(chosen[i], list(zip(tokens[i][:top], values[i][:top], strict=True))) for i in range(count)]
