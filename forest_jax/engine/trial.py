"""Measured runs of an engine, each from empty caches and tables."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from forest_jax.engine.engine import Engine, Params
from forest_jax.engine.intake import Prompt
from forest_jax.engine.request import Result
from forest_jax.engine.runner import Timing
from forest_jax.errors import InputError


class Trial(NamedTuple):
    """One run over some prompts."""

    results: list[Result]
    seconds: float

    @property
    def tokens(self) -> int:
        """Generated tokens."""
        return sum(len(result.token_ids) for result in self.results)

    @property
    def tokens_per_round(self) -> float:
        """For each request and pass of the target."""
        return self.tokens / sum(result.rounds for result in self.results)


def loops(tokens: Sequence[int]) -> bool:
    """Whether over a quarter of an answer's runs of 12 tokens repeat an earlier one, which flatters any drafter."""
    runs = [tuple(tokens[start : start + 12]) for start in range(len(tokens) - 11)]
    return len(set(runs)) < 0.75 * len(runs)


def run_trial(engine: Engine, prompts: Sequence[Prompt], params: Params) -> Trial:
    """The engine holds no device state before or after, so many engines fit side by side."""
    loop = engine._loop
    loop.reset()
    _ = loop.runner.state  # allocated outside the timing
    start = time.perf_counter()
    results = engine.generate(prompts, params)
    seconds = time.perf_counter() - start
    loop.reset()
    for index, result in enumerate(results):
        if result.error:
            raise InputError(f"prompt {index} failed, which would distort the figures: {result.error}")
    return Trial(results, seconds)


def stage_milliseconds(engine: Engine, prompts: Sequence[Prompt], params: Params) -> dict[str, float]:
    """Each stage's time in a decoding round, and `prefill` for one prompt. Waiting for each stage slows this run.

    On a mesh the only stage is `round`.
    """
    loop, timings = engine._loop, list[Timing]()
    loop.runner.timings = timings
    try:
        run_trial(engine, prompts, params)
    finally:
        loop.runner.timings = None
    decoding = [timing for timing in timings if timing.shape in loop.buckets.decode]
    rounds = sum(timing.stage in ("verify", "round") for timing in decoding)
    prefill = sum(timing.seconds for timing in timings) - sum(timing.seconds for timing in decoding)
    milliseconds = {"prefill": 1e3 * prefill / len(prompts)}
    for _, stage, seconds in decoding:
        milliseconds[stage] = milliseconds.get(stage, 0) + 1e3 * seconds / rounds
    return milliseconds


def release(engine: Engine) -> None:
    """Free an idle engine's device state until its next run."""
    engine._loop.reset()
