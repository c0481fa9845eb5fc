"""One request's progress and stop rules, and what the caller gets back."""

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

from numpy.typing import ArrayLike

from forest_jax.config.sections import SamplingParams
from forest_jax.engine.detokenizer import Detokenizer
from forest_jax.engine.structured.compiler import Grammar
from forest_jax.engine.structured.matcher import Matcher
from forest_jax.forest.sampling.sampler import NO_TOKEN, Logprobs, is_greedy
from forest_jax.models.tokenization.marks import Mark

FinishReason = Literal["stop", "length", "error"]
# From the tokens generated so far to those that may follow: their ids, a flag for each token, or None for all.
Constraint = Callable[[tuple[int, ...]], ArrayLike | None]


@dataclass(frozen=True)
class TokenLogprob:
    """The target's log probabilities at one position, before penalties and temperature.

    Attributes:
        logprob: of the token that is there.
        top: (token id, log probability) of the likeliest tokens, best first.
    """

    logprob: float
    top: list[tuple[int, float]]


def token_logprobs(logprobs: Logprobs, top: int | None) -> list[TokenLogprob]:
    """An entry with `top` alternatives for each row of these arrays."""
    chosen, top_tokens, top_values = (array.tolist() for array in logprobs)
    return [
        TokenLogprob(logprob, list(zip(tokens[:top], values[:top], strict=True)))
        for logprob, tokens, values in zip(chosen, top_tokens, top_values, strict=True)
    ]


@dataclass(frozen=True)
class Result:
    """A finished request.

    Attributes:
        text: the output, without special tokens and without the stop string or stop token that ended it.
        token_ids: the generated tokens, up to and including the one that ended it.
        finish_reason: `stop`, `length` (`max_tokens` or the context is used up) or `error`.
        rounds: the target's passes that gave it tokens.
        prompt_tokens: the prompt's length.
        logprobs: one entry for each generated token, if they were asked for.
        error: the cause, if `finish_reason` is `error`.
        cached_tokens: how many of the prompt's tokens came from the prefix cache.
        prompt_logprobs: one entry for each token of the prompt, if they were asked for. The first is None.
        queue_seconds: how long it waited before it first ran.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    rounds: int
    prompt_tokens: int
    logprobs: list[TokenLogprob] | None = None
    error: str | None = None
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprob | None] | None = None
    queue_seconds: float = field(default=0.0, compare=False, repr=False)


@dataclass(frozen=True)
class Update:
    """What one round added to one request.

    Attributes:
        index: the prompt's place in the call, or the number that `submit` gave.
        text: new text. A request's updates join to its result's text.
        token_ids: new tokens.
        result: set in the request's last update.
        logprobs: one entry for each new token, if they were asked for.
        prompt_logprobs: those of its result, in the request's first update.
        marks: where the tokenizer's added tokens lie in `text`, the special ones among them.
    """

    index: int
    text: str
    token_ids: list[int]
    result: Result | None
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None
    marks: Sequence[Mark] = ()


@dataclass(eq=False)
class Request:
    """A prompt on its way through the engine.

    Attributes:
        index: the number that its updates carry.
        tokens: the prompt, and then the output.
        limit: the most tokens that it may reach, prompt included.
        outbox: where its updates go.
        grammar: that of its structured output. It is compiled by the time that the request joins the queue.
        prefix_hit_tokens: how many of the prompt's tokens came from the prefix cache.
        page_hashes: the names of its full pages in the prefix cache.
        dead_ends: the outputs after which its grammar or its constraint allowed nothing, each with the cause.
        replica: the data replica that it runs on.
        slot: its index in that replica's per-request state, or None unless it is running.
        cached: how many of its tokens the target's cache holds.
        drafted: how many of its tokens the drafter has consumed.
        expected: the most tokens that the round in flight will give it. It gives at least one, unless this is 0.
        offered_pages: how many of its pages have been offered to the prefix cache.
        save_at: the lengths at which its recurrent state is saved in the prefix cache.
    """

    index: int
    tokens: list[int]
    params: SamplingParams
    seed: tuple[int, int]
    limit: int
    stop_ids: frozenset[int]
    detokenizer: Detokenizer
    outbox: deque[Update]
    constraint: Constraint | None = None
    grammar: Future[Grammar] | None = None

    rounds: int = 0
    prefix_hit_tokens: int = 0
    page_hashes: list[bytes] = field(default_factory=list)
    dead_ends: dict[tuple[int, ...], str] = field(default_factory=dict)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None

    # The scheduler sets these whenever the request starts to run.
    replica: int = 0
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    drafted: int = 0
    expected: int = 0
    offered_pages: int = 0
    save_at: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.is_greedy = is_greedy(self.params)
        self.prompt_logprobs: list[TokenLogprob | None] | None = None if self.params.prompt_logprobs is None else [None]
        self._arrived = time.perf_counter()
        self._queue_seconds: float | None = None
        self._has_published = False
        self._published = 0  # tokens of the output
        self._to_detokenize: list[int] = []

    @property
    def is_running(self) -> bool:
        """Whether it holds a slot and pages."""
        return self.slot is not None

    @property
    def finished(self) -> bool:
        """Whether it has ended."""
        return self.finish_reason is not None

    @functools.cached_property
    def matcher(self) -> Matcher | None:
        """Its place in its grammar, if it has one."""
        return None if self.grammar is None else Matcher(self.grammar.result(), self.stop_ids)

    @property
    def is_bound(self) -> bool:
        """Whether a grammar or a constraint says which tokens it may have."""
        return self.grammar is not None or self.constraint is not None

    @property
    def wants_prompt_logprobs(self) -> bool:
        """Whether it asked for them, and has not got them all."""
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length

    @property
    def splits_rounds(self) -> bool:
        """Whether the host must act between the stages of its rounds."""
        return self.is_bound or self.wants_prompt_logprobs

    @property
    def reusable_tokens(self) -> int:
        """How many of its tokens may come from the prefix cache, which keeps no logits."""
        if self.prompt_logprobs is not None and self.wants_prompt_logprobs:
            return len(self.prompt_logprobs) - 1
        # Two tokens are left to read, so that a prefill shows the drafter the target's newest state.
        return max(len(self.tokens) - 2, 0)

    @property
    def output(self) -> list[int]:
        """The generated tokens."""
        return self.tokens[self.prompt_length :]

    @property
    def least_length(self) -> int:
        """Its known tokens after the round in flight, if that accepts no candidate."""
        return len(self.tokens) + (1 if self.expected else 0)

    @property
    def most_length(self) -> int:
        """Its known tokens after the round in flight, if that accepts all it can."""
        return len(self.tokens) + self.expected

    @property
    def unread(self) -> int:
        """How many known tokens the target has yet to read. While it decodes, that is the anchor alone."""
        return self.least_length - self.cached

    @property
    def drafter_lag(self) -> int:
        """How many known tokens the drafter has yet to consume, at the least."""
        return self.least_length - self.drafted

    def note_start(self) -> None:
        """Its wait in the queue ends when it first runs."""
        if self._queue_seconds is None:
            self._queue_seconds = time.perf_counter() - self._arrived

    def add_prompt_logprobs(self, entries: Sequence[TokenLogprob], position: int) -> None:
        """Take the entries of the tokens from `position` on. After a preemption it may have some of them already."""
        assert self.prompt_logprobs is not None
        self.prompt_logprobs += entries[len(self.prompt_logprobs) - position : self.prompt_length - position]

    def end_if_scored(self) -> None:
        """Once the prompt has its scores, end a request that wants no more, or whose scores are no numbers."""
        if self.prompt_logprobs is None or self.wants_prompt_logprobs or self.rounds:
            return
        faulty = [place for place, entry in enumerate(self.prompt_logprobs) if entry and math.isnan(entry.logprob)]
        if faulty:
            self.finish("error", _not_finite(faulty[0]))
        elif self.limit == self.prompt_length:
            self.finish("length")

    def extend(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprob]) -> None:
        """Take one round's tokens, one at a time as plain decoding would, so that the earliest stop decides."""
        self.rounds += 1
        for place, token in enumerate(tokens):
            if token == NO_TOKEN:
                self.finish("error", self._why_no_token())
                return
            self.tokens.append(token)
            if logprobs:
                self.logprobs.append(logprobs[place])
            if token in self.stop_ids:
                self.detokenizer.add_stop_token(token)
                self.finish("stop")
                return
            self._to_detokenize.append(token)
            if self.params.stop:  # else all the round's tokens can become text together
                self._detokenize()
            if self.detokenizer.stopped:
                self.finish("stop")
                return
            if self.matcher and not self.matcher.advance(token):
                self.finish("error", f"{self.matcher.problem} after {len(self.output)} tokens")
                return
            if self.matcher and self.matcher.is_complete:  # which saves the round for an end-of-sequence token
                self.finish("stop")
                return
            if len(self.tokens) >= self.limit:
                self.finish("length")
                return
        self.dead_ends.clear()

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        """End the request."""
        self.finish_reason = reason
        self.error = error

    def publish(self) -> None:
        """Put an update with whatever is new in the outbox."""
        self._detokenize()
        result = None
        if self.finish_reason is not None:
            self.detokenizer.flush()
            result = self._result(self.finish_reason)
        text, marks = self.detokenizer.take_marked(final=self.finished)
        new_tokens = self.tokens[self.prompt_length + self._published :]
        logprobs = None if self.params.logprobs is None else self.logprobs[self._published :]
        prompt_logprobs = None if self._has_published else self.prompt_logprobs
        self.outbox.append(Update(self.index, text, new_tokens, result, logprobs, prompt_logprobs, marks))
        self._has_published = True
        self._published += len(new_tokens)

    def _result(self, reason: FinishReason) -> Result:
        if reason == "length" and self.detokenizer.stopped:  # the flush completed a stop string
            reason = "stop"
        return Result(
            text=self.detokenizer.text,
            token_ids=self.output,
            finish_reason=reason,
            rounds=self.rounds,
            prompt_tokens=self.prompt_length,
            logprobs=None if self.params.logprobs is None else self.logprobs,
            error=self.error,
            cached_tokens=self.prefix_hit_tokens,
            prompt_logprobs=self.prompt_logprobs,
            queue_seconds=self._queue_seconds or 0.0,
        )

    def _why_no_token(self) -> str:
        if cause := self.dead_ends.get(tuple(self.output)):
            return f"{cause} after {len(self.output)} tokens"
        return _not_finite(len(self.tokens))

    def _detokenize(self) -> None:
        for token in self._to_detokenize:
            self.detokenizer.add(token)
        self._to_detokenize.clear()


def _not_finite(position: int) -> str:
    cause = f"the target's logits are NaN or infinite at position {position}"
    return f"{cause}; check the weights, or try a wider target.dtype"
