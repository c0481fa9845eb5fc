"""The host loop. Each step schedules a round, executes it on the device, and updates the requests from its output.

The loop usually runs a round behind the device: it launches the next round before it reads the current one.
"""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from forest_jax.engine.budget.fixed import FixedBudget, Outcome
from forest_jax.engine.executor.executor import Executor, Launched
from forest_jax.engine.learning import Learning
from forest_jax.engine.planner import Planner, ScheduledRound
from forest_jax.engine.request import Request, TokenLogprob, token_logprobs
from forest_jax.engine.scheduler.scheduler import Scheduler
from forest_jax.engine.stats import RoundClock, SpecDecodeStats
from forest_jax.engine.trace import TraceRecorder
from forest_jax.forest.sampling.sampler import Logprobs
from forest_jax.round import RoundOutput


class InFlight(NamedTuple):
    """A round that the device is running. Its output is not on the host yet."""

    scheduled: ScheduledRound
    launched: Launched
    started: float


class EngineCore:
    """Drives one executor with one scheduler and one budget.

    Attributes:
        runs_ahead: whether a step may launch the next round before it reads its own. The device is then busy while the
            host schedules, detokenizes and returns to its caller.
        clock: the time that rounds have taken.
        stats: what was drafted and accepted.
        recorder: gets every round, while it is set.
    """

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        budget: FixedBudget,
        learning: Learning | None,
        *,
        runs_ahead: bool,
    ) -> None:
        self.executor = executor
        self.scheduler = scheduler
        self.budget = budget
        self.buckets = budget.buckets
        self.runs_ahead = runs_ahead and learning is None  # a learner reads the state in which a request ended
        self.clock = RoundClock()
        self.stats = SpecDecodeStats(self.buckets.decode[-1], is_automatic=budget.is_automatic)
        self.recorder: TraceRecorder | None = None
        self._learning = learning
        self._in_flight: InFlight | None = None
        drafter = executor.models.drafter.value
        # How many tokens the drafter may miss and still draft. Without such a limit, it never needs a prefill.
        self.max_lag = drafter.max_lag if drafter is not None and budget.max_depth else None
        self._planner = Planner(scheduler, budget, self.max_lag)

    def step(self) -> None:
        """Finish one round, and give its requests their updates."""
        earlier = self._take_in_flight()
        self.clock.enter(round_in_flight=earlier is not None)
        scheduled, launched, started = earlier or self._launch()
        scheduled = self.advance(scheduled)
        if self._can_run_ahead(scheduled):
            self._in_flight = self._launch()

        was_ready = launched.is_ready
        output = self.executor.fetch(launched, scheduled.requests)
        ran_alone = earlier is None and self._in_flight is None
        seconds = self.clock.time_round(started, was_ready=was_ready, ran_alone=ran_alone)
        for request in self.update(scheduled, output):
            request.publish()
        seconds = None if launched.is_first_run else seconds
        self.budget.observe(Outcome(scheduled.choice, scheduled.load, scheduled.requests, output, seconds))
        self.clock.leave()

    def _take_in_flight(self) -> InFlight | None:
        """The round that the last step launched, unless all its requests have ended or been dropped since."""
        in_flight = self._in_flight
        self._in_flight = None
        is_wanted = in_flight and any(item.request.is_running for item in in_flight.scheduled.requests)
        return in_flight if is_wanted else None

    def _launch(self) -> InFlight:
        if self._learning:
            self._learning.before_round()
        started = time.perf_counter()
        self.scheduler.make_room()
        self.admit()
        decoding, reading = self.scheduler.split()
        choice, load = self._planner.choose(decoding, reading)
        if choice.depth:
            self.catch_up(decoding)
        scheduled = self._planner.schedule(decoding, reading, choice, load)
        return InFlight(scheduled, self.execute(scheduled), started)

    def _can_run_ahead(self, current: ScheduledRound) -> bool:
        """Whether the next round can be scheduled without this one's output. If so, its pages are reserved."""
        scheduler = self.scheduler
        if not self.runs_ahead or self.executor.stage_hook or self.budget.wants_timing:
            return False
        may_end = [request.most_length >= request.limit for request in scheduler.running]
        if all(may_end):
            return False  # the next round might have nothing to do
        if scheduler.waiting and any(may_end) and self.executor.platform == "cpu":
            return False  # a CPU's round is so long that a slot left empty for one costs more than the wait
        if self.max_lag is not None and current.choice.depth >= self.max_lag:
            return False  # the drafter might have to catch up with tokens that the host has not seen
        # The host's part in a split round needs all that came before it.
        may_start = itertools.islice(scheduler.waiting, scheduler.max_concurrency)
        in_current = (item.request for item in current.requests)
        if any(request.splits_rounds for request in itertools.chain(scheduler.running, may_start, in_current)):
            return False
        return scheduler.reserve_worst_case()  # so no request is ever preempted with a round in flight

    def execute(self, scheduled: ScheduledRound) -> Launched:
        """Start a round on the device, without waiting for it."""
        return self.executor.launch(scheduled.requests, scheduled.choice.bucket, scheduled.choice.thresholds)

    def advance(self, scheduled: ScheduledRound) -> ScheduledRound:
        """Do what must come between a round's launch and the next one's. All earlier rounds must have been read."""
        requests = self.scheduler.advance(scheduled.requests, drafts=scheduled.choice.depth > 0)
        for item in requests:
            if item.is_partial and item.request.is_running:
                self._cache_prefix(item.request)  # the next chunk would overwrite a recurrent state that is due
        return scheduled._replace(requests=requests)

    def update(self, scheduled: ScheduledRound, output: RoundOutput) -> list[Request]:
        """Give each request its tokens, free those that have finished, and return those that have news."""
        if scheduled.load and scheduled.load.requests:
            self.stats.choice = scheduled.choice
        if self.recorder is not None:
            self.recorder.record(scheduled.requests, scheduled.choice.bucket, output)
        advanced = []
        lanes = zip(
            scheduled.requests, output.counts.tolist(), output.nodes.tolist(), output.tokens.tolist(), strict=False
        )
        for lane, (item, count, nodes, tokens) in enumerate(lanes):
            request = item.request
            if not request.is_running:  # it may have ended, or been dropped, since the launch
                continue
            request.end_if_scored()
            if request.finished:
                self._cache_prefix(request)
                advanced.append(request)
            if request.finished or item.is_partial:
                continue
            accepted = count - 1  # the last token is the target's own, and is not in its cache yet
            request.cached += accepted
            request.expected = 0
            if item.room > 0:
                self.stats.observe(nodes, accepted)
            request.extend(tokens[:count], _logprobs(output.logprobs, lane, count, request.params.logprobs))
            self._cache_prefix(request)
            advanced.append(request)

        finished = [request for request in advanced if request.finished]
        if self._learning:
            self._learning.after_round(finished)
        for request in finished:
            self.scheduler.remove(request)
        return advanced

    def admit(self) -> list[Request]:
        """Start the waiting requests that fit, and return them."""
        admissions = self.scheduler.admit()
        for request, saved_state in admissions:
            request.note_start()
            self.executor.start(request)
            if saved_state is not None:
                self.executor.restore_state(request, saved_state)
        return [admission.request for admission in admissions]

    def catch_up(self, decoding: Sequence[Request]) -> None:
        """Prefill the drafter until it is close enough to every decoding request."""
        if self.max_lag is None:
            return
        bucket = self.buckets.prefill[-1]
        while scheduled := self.scheduler.catch_up(decoding, bucket.rows, self.max_lag):
            self.executor.catch_up(scheduled, bucket)
            for item in scheduled:
                item.request.drafted = item.length

    def reset(self) -> None:
        """Drop the device state. Running requests go back to the queue with their tokens."""
        for request in self.scheduler.running[::-1]:
            if request.finished:
                self.scheduler.remove(request)
                request.publish()
            else:
                self.scheduler.preempt(request)
        self._in_flight = None
        self.scheduler.reset_prefix_cache()
        self.executor.release()
        self.budget.reset()
        if self._learning:
            self._learning.reset()

    def _cache_prefix(self, request: Request) -> None:
        place = self.scheduler.cache_prefix(request)
        if place is not None:
            self.executor.save_state(request, place)


def _logprobs(reported: Logprobs | None, lane: int, count: int, top: int | None) -> list[TokenLogprob]:
    """The entries of one request's new tokens, each with `top` alternatives, or none if it asked for none."""
    if top is None or reported is None:
        return []
    return token_logprobs(Logprobs._make(array[lane, :count] for array in reported), top)
