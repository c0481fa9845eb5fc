"""Compiles an engine's programs before its first request: those that it will need, side by side."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from forest_jax.config.sections import SamplingParams
from forest_jax.engine.budget.fixed import FixedBudget
from forest_jax.engine.executor.buckets import Buckets
from forest_jax.engine.executor.executor import Executor
from forest_jax.engine.executor.programs import Variant
from forest_jax.engine.executor.split_rounds import Lowering as Lowering
from forest_jax.engine.executor.state import blank_slot
from forest_jax.engine.input_processor import InputProcessor, Prompt
from forest_jax.errors import InputError
from forest_jax.forest.sampling.sampler import is_greedy
from forest_jax.models.model import Progress, no_progress
from forest_jax.round import Bucket

_PROMPTS_TO_COUNT = 16  # more are not tokenized twice


class Job(NamedTuple):
    """All that an engine will ever be asked, where that is known beforehand.

    Attributes:
        requests: each one's prompt and own settings.
        has_later_turns: whether any prompt is followed by a longer one.
        is_traced: whether the rounds are recorded.
    """

    requests: Sequence[tuple[Prompt, SamplingParams | None]]
    has_later_turns: bool = False
    is_traced: bool = False


class ProgramSet(NamedTuple):
    """Which programs an engine needs.

    Attributes:
        buckets: all that its rounds can take.
        greedy: the buckets that get a program for greedy requests alone.
        general: those that get one for any request.
        has_whole_rounds: whether they are compiled as one program each.
        has_split_rounds: whether they are compiled in phases, for grammars, constraints and prompts' scores.
    """

    buckets: Buckets
    greedy: tuple[Bucket, ...]
    general: tuple[Bucket, ...]
    has_whole_rounds: bool = True
    has_split_rounds: bool = False

    @classmethod
    def of(cls, buckets: Buckets, inputs: InputProcessor, job: Job | None) -> "ProgramSet":
        """Without a job, any request must find a program. The shortest rounds, if greedy, get a leaner one too."""
        if job is None:
            alone = buckets.for_decode(1)[:2] if is_greedy(inputs.config.sampling) else []
            splits = inputs.config.engine.warm_up_all or _splits_rounds(inputs.config.sampling)
            return cls(buckets, tuple(alone), buckets.decode + buckets.mixed + buckets.prefill, has_split_rounds=splits)
        at_once = min(max(len(job.requests), 1), inputs.config.engine.max_concurrency)
        buckets = _for_prompts(buckets, _prompt_lengths(inputs, job), at_once)
        batch_size = buckets.for_decode(min(at_once, buckets.decode[-1].requests))[0].requests
        used = (
            *(bucket for bucket in buckets.decode if bucket.requests <= batch_size),
            *buckets.mixed,
            *buckets.prefill,
        )
        settings = [inputs.settings(own) for own in {own for _, own in job.requests}]
        whole = not settings or any(params.structured_outputs is None for params in settings)
        split = any(map(_splits_rounds, settings))
        if all(map(is_greedy, settings)):
            return cls(buckets, used, (), whole, split)
        return cls(buckets, (), used, whole, split)

    def variants(self, executor: Executor) -> list[Variant]:
        """Name the rounds' programs. Those that draft come first, since they take the longest to compile."""
        variants = []
        for is_split, is_wanted in ((False, self.has_whole_rounds), (True, self.has_split_rounds)):
            if is_wanted:
                variants += [executor.variant(bucket, greedy=False, is_split=is_split) for bucket in self.general]
                variants += [executor.variant(bucket, greedy=True, is_split=is_split) for bucket in self.greedy]
        return sorted(variants, key=lambda variant: not variant.bucket.budget)


def _splits_rounds(params: SamplingParams) -> bool:
    return params.structured_outputs is not None or params.prompt_logprobs is not None


def _prompt_lengths(inputs: InputProcessor, job: Job) -> list[int] | None:
    """The tokens of each prompt, if they are known and few."""
    if job.has_later_turns or len(job.requests) > _PROMPTS_TO_COUNT:
        return None
    lengths = []
    for prompt, _ in job.requests:
        with contextlib.suppress(InputError):  # that request will fail on its own
            lengths.append(len(inputs.encode(prompt)))
    return lengths


def _for_prompts(buckets: Buckets, lengths: list[int] | None, at_once: int) -> Buckets:
    """Leave out the buckets that these prompts have no use for. Any prefill bucket can read any prompt."""
    mixed = buckets.mixed if at_once > 1 else ()
    if lengths is None:
        return replace(buckets, mixed=mixed)
    start_together = len(lengths) <= at_once
    most_rows = sum(sorted(lengths)[-at_once:])
    if most_rows <= buckets.prefill[0].rows:
        return replace(buckets, prefill=buckets.prefill[:1], mixed=mixed[:1])
    if start_together:
        return replace(buckets, prefill=buckets.prefill[-1:], mixed=mixed[-1:])
    return replace(buckets, mixed=mixed)


def round_lowerings(executor: Executor, budget: FixedBudget, variants: Sequence[Variant]) -> list[Lowering]:
    """Return how to lower these rounds, and the drafter's prefill if it has one. Nothing is allocated."""
    programs = executor.programs
    models, state = executor.shapes
    lowerings: list[Lowering] = []
    for variant in variants:
        upload, _ = executor.upload([], variant.bucket, budget.widest(variant.bucket).thresholds)
        if variant.is_split:
            lowerings += executor.split_rounds.lowerings(models, state, upload, variant)
        else:
            lowerings.append(functools.partial(programs.run.lower, models, state, upload, variant))
    lowerings += executor.split_rounds.table_lowerings([variant.bucket for variant in variants if variant.is_split])
    if _catches_up(executor, budget):
        bucket = budget.buckets.prefill[-1]
        upload, _ = executor.upload([], bucket)
        lowerings.append(functools.partial(programs.catch_up.lower, models, state, upload, bucket.rows))
    return lowerings


def all_lowerings(executor: Executor, budget: FixedBudget, wanted: ProgramSet) -> list[Lowering]:
    """Return how to lower the rounds, and the small programs that make the state and fill a slot."""
    programs = executor.programs
    models, state = executor.shapes
    slot = np.zeros(executor.replicas, np.int32)
    return [
        *round_lowerings(executor, budget, wanted.variants(executor)),
        functools.partial(programs.allocate.lower, models, executor.capacity),
        functools.partial(programs.fill_slot.lower, state.slots, slot, blank_slot(executor.capacity)),
    ]


@contextlib.contextmanager
def compilers(executor: Executor) -> Iterator[ThreadPoolExecutor]:
    """Threads to compile on. Several hosts take their programs in one order, since a GPU's tuning is shared."""
    pool = ThreadPoolExecutor(1 if executor.mesh.is_multi_process else os.cpu_count(), "forest-jax-compile")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def compile_all(executor: Executor, lowerings: Sequence[Lowering], progress: Progress) -> list[jax.stages.Compiled]:
    """Compile each program on another thread while the next is lowered. A later call finds them in JAX's caches."""
    futures: list[Future[Any]] = []

    def report() -> None:
        progress("Compiling", sum(future.done() for future in futures), len(lowerings))

    with compilers(executor) as pool:
        for lower in lowerings:
            report()
            futures.append(pool.submit(lower().compile))
        for future in futures:
            report()
            future.result()
    report()
    return [future.result() for future in futures]


def warm_up(executor: Executor, budget: FixedBudget, wanted: ProgramSet, progress: Progress) -> None:
    """Compile the programs, and run each once with no request in it, so that the first real round is as fast as any."""
    compile_all(executor, all_lowerings(executor, budget, wanted), progress)
    for variant in wanted.variants(executor):
        upload, _ = executor.upload([], variant.bucket, budget.widest(variant.bucket).thresholds)
        executor.run(variant, upload, {}).packed.fetch()
    if _catches_up(executor, budget):
        executor.catch_up([], budget.buckets.prefill[-1])
    executor.warm_up_slots()
    jax.block_until_ready(executor.state)  # hosts match their collectives by order alone
    budget.warm_up()


def compile_split_rounds(executor: Executor, budget: FixedBudget, wanted: ProgramSet) -> None:
    """Compile what the warm-up left out, while rounds run. A bucket's general programs serve for its greedy ones."""
    greedy = tuple(bucket for bucket in wanted.greedy if bucket not in wanted.general)
    variants = wanted._replace(greedy=greedy, has_whole_rounds=False, has_split_rounds=True).variants(executor)
    compile_all(executor, round_lowerings(executor, budget, variants), no_progress)
    executor.compiled.update(variants)


def _catches_up(executor: Executor, budget: FixedBudget) -> bool:
    drafter = executor.models.drafter.value
    return drafter is not None and drafter.max_lag is not None and budget.max_depth > 0
