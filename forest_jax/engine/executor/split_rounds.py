"""Runs the rounds in which the host must act between the stages: for a grammar, a constraint or a prompt's scores.

The device verifies while the host walks the trees for their masks. All programs are kept in the compile cache, since
none of them calls the host.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from forest_jax.engine.executor import phases
from forest_jax.engine.executor.constraints import Constraints
from forest_jax.engine.executor.phases import Outcome, Phase, PromptScores, Rows, Underway
from forest_jax.engine.executor.programs import Download, Programs, Upload, Variant
from forest_jax.engine.executor.transfers import Packed
from forest_jax.engine.request import token_logprobs
from forest_jax.engine.scheduler.scheduler import ScheduledRequest
from forest_jax.engine.structured.matcher import Path, mask_bytes
from forest_jax.engine.structured.shaping import Shaped, Tree, shape
from forest_jax.forest.sampling.masking import Masks
from forest_jax.round import Bucket, Call, Models, State

Lowering = Callable[[], jax.stages.Lowered]

_STAGES = {phases.begin: "draft", phases.grow: "grow", phases.verify: "verify", phases.score: "score"}
_FEWEST_MASKS = 4


class Seat(NamedTuple):
    """Where a request is in a round. `batch` is 1 only for the prompts of a mixed round."""

    replica: int
    batch: int
    lane: int


Seated = Mapping[Seat, ScheduledRequest]


class SplitRounds:
    """The split rounds of one executor."""

    def __init__(self, programs: Programs, replicas: int, vocab_size: int, max_depth: int) -> None:
        self._programs = programs
        self._replicas = replicas
        self._words = mask_bytes(vocab_size) // 4
        self._max_depth = max_depth
        self._constraints = Constraints(vocab_size)

    def run(
        self, models: Models, state: State, upload: Packed[Upload], variant: Variant, seated: Seated, call: Call
    ) -> tuple[State, Download]:
        """Run a round up to its last program, which is only launched. Requests get their prompts' scores at once."""
        bucket = variant.bucket
        underway = Underway()

        def run_phase(phase: Phase, sent: Any = None) -> Any:
            nonlocal state, underway
            program, arguments = self._invocation(phase, models, state, underway, sent, variant)
            outcome = call(_STAGES.get(phase, "accept"), program, *arguments)
            state = state if outcome.state is None else outcome.state
            underway = underway.with_new(outcome.new)
            return outcome.shown

        with_grammar = {seat: item for seat, item in seated.items() if item.request.matcher and item.room > 0}
        drafted = run_phase(phases.begin, (upload, self._forced(bucket, with_grammar)))
        rows = None
        if bucket.budget:
            # Under recursive rejection, no candidate may be dropped because of its own draw.
            to_shape = {} if underway.has_draws else with_grammar
            rows = run_phase(phases.grow, self._shaped(variant, upload, drafted, to_shape))
        run_phase(phases.verify)
        masks = self._masks(bucket, seated, rows)
        if readers := {seat: item for seat, item in seated.items() if item.request.wants_prompt_logprobs}:
            self._hand_out(run_phase(phases.score).fetch(), readers)
        download = run_phase(phases.finish, masks)
        return state, download

    def lowerings(self, models: Models, state: State, upload: Packed[Upload], variant: Variant) -> list[Lowering]:
        """How to lower a variant's programs, in their order. The models and the state are shapes."""
        bucket = variant.bucket
        underway = Underway()
        drafted = None

        def sent_to(phase: Phase) -> Any:
            if phase is phases.begin:
                return upload, self._forced(bucket, {})
            if phase is phases.grow:
                return self._shaped(variant, upload, drafted, {})
            if phase is phases.finish:
                words = jax.ShapeDtypeStruct(self._table_shape(bucket), np.uint32, sharding=self._programs.replicated)
                return Masks(words, self._no_masks(bucket))  # type: ignore[arg-type]
            return None

        def on_device(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = self._programs.state_sharding
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)

        def lower(phase: Phase) -> jax.stages.Lowered:
            nonlocal underway, drafted
            program, arguments = self._invocation(phase, models, state, underway, sent_to(phase), variant)
            outcome: Outcome = program.eval_shape(*arguments)
            underway = underway.with_new(jax.tree.map(on_device, outcome.new))
            drafted = outcome.shown
            return program.lower(*arguments)

        reads_prompts = bucket.is_mixed or not bucket.budget
        used = {phases.grow: bucket.budget > 0, phases.score: reads_prompts}
        order = (phases.begin, phases.grow, phases.verify, phases.score, phases.finish)
        return [functools.partial(lower, phase) for phase in order if used.get(phase, True)]

    def table_lowerings(self, buckets: Sequence[Bucket]) -> list[Lowering]:
        """How to lower the small programs that take any number of masks to the size of a round's table."""
        lowerings: list[Lowering] = []
        for most, _ in sorted({self._table_shape(bucket) for bucket in buckets}):
            for size in sorted({_rounded_up(count) for count in range(1, most + 1)}):
                words = np.zeros((size, self._words), np.uint32)
                lowerings.append(functools.partial(self._programs.pad_masks.lower, words, most))
        return lowerings

    def _invocation(
        self, phase: Phase, models: Models, state: State, underway: Underway, sent: Any, variant: Variant
    ) -> tuple[Any, tuple[Any, ...]]:
        """A phase's program and arguments. Each array that it need not be given saves time at its launch."""
        writes = phase in (phases.begin, phases.finish)
        return (self._programs.writing_phase if writes else self._programs.reading_phase), (
            None if phase is phases.grow else models,
            state if writes or phase is phases.verify else None,
            underway,
            sent,
            variant,
            phase,
        )

    def _forced(self, bucket: Bucket, with_grammar: Seated) -> Int[np.ndarray, "replicas requests depth"] | None:
        if not bucket.budget:
            return None
        forced = np.full((self._replicas, bucket.requests, self._max_depth), -1, np.int32)
        for seat, item in with_grammar.items():
            assert item.request.matcher is not None
            tokens = item.request.matcher.forced(())[: item.room]
            forced[seat.replica, seat.lane, : len(tokens)] = tokens
        return forced

    def _shaped(self, variant: Variant, upload: Packed[Upload], drafted: Any, with_grammar: Seated) -> Packed[Shaped]:
        bucket = variant.bucket
        # An automatic budget learns from the candidates that it leaves out whether a larger bucket would pay.
        nodes = bucket.budget if upload.unpack().thresholds is None else 2 * bucket.budget
        (_, pool_size), _ = drafted.types[0]
        shaped = Shaped.empty(self._replicas, bucket.requests, min(nodes, pool_size))
        pools = self._by_replica(drafted.fetch()) if with_grammar else None
        for replica in {seat.replica for seat in with_grammar}:
            trees = {
                seat.lane: Tree(item.request.matcher, item.room, _at(pools, replica, seat.lane))
                for seat, item in with_grammar.items()
                if seat.replica == replica and item.request.matcher
            }
            shape(trees, _at(shaped, replica), nodes, shared=bucket.shared, branching=bucket.branching)
        return Packed.of(shaped)

    def _masks(self, bucket: Bucket, seated: Seated, rows: Packed[Rows] | None) -> Masks:
        """Only the masks that differ are sent, so a round with one constrained request sends few."""
        bound = {seat: item.request for seat, item in seated.items() if item.request.is_bound and not item.is_partial}
        forests = self._by_replica(rows.fetch()) if bound and rows is not None else None
        first_rows = []
        paths = []
        for seat in bound:
            if bucket.budget and seat.batch == 0:
                first, own = _paths_of(_at(forests, seat.replica), seat.lane)
            else:  # only its anchor is scored
                first, own = seat.batch * bucket.tree_rows + seat.lane, [()]
            first_rows.append(first)
            paths.append(own)
        words, numbers = self._constraints.masks(list(bound.values()), paths)
        of_row = self._no_masks(bucket)
        for seat, first, own_numbers in zip(bound, first_rows, numbers, strict=True):
            of_row[seat.replica, first : first + len(own_numbers)] = own_numbers
        sent = np.pad(words, ((0, _rounded_up(len(words)) - len(words)), (0, 0)))
        most, _ = self._table_shape(bucket)
        return Masks(self._programs.pad_masks(sent, most), of_row)  # type: ignore[arg-type]

    def _no_masks(self, bucket: Bucket) -> Int[np.ndarray, "replicas scored"]:
        return np.zeros((self._replicas, bucket.scored_rows), np.int32)

    def _table_shape(self, bucket: Bucket) -> tuple[int, int]:
        return _rounded_up(1 + self._replicas * bucket.scored_rows), self._words

    def _hand_out(self, scores: PromptScores, readers: Seated) -> None:
        logprobs, first_row = self._by_replica(scores)
        for seat, item in readers.items():
            request = item.request
            first = first_row[seat.replica, seat.lane]
            own = _at(logprobs, seat.replica, slice(first, first + item.length - request.cached))
            request.add_prompt_logprobs(token_logprobs(own, request.params.prompt_logprobs), request.cached + 1)

    def _by_replica(self, arrays: Any) -> Any:
        return jax.tree.map(lambda values: values.reshape(self._replicas, -1, *values.shape[1:]), arrays)


def _at(arrays: Any, *index: Any) -> Any:
    return jax.tree.map(lambda values: values[index], arrays)


def _paths_of(forest: Rows, lane: int) -> tuple[int, list[Path]]:
    """A request's first row, which is its anchor, and the path to each of its rows."""
    first, stop = forest.offsets[lane : lane + 2].tolist()
    paths: list[Path] = []
    for token, parent in zip(forest.token[first:stop].tolist(), forest.parent[first:stop].tolist(), strict=True):
        paths.append(() if parent < 0 else (*paths[parent - first], token))
    return first, paths


def _rounded_up(count: int) -> int:
    """The sizes in which masks are sent grow fourfold."""
    size = _FEWEST_MASKS
    while size < count:
        size *= 4
    return size
