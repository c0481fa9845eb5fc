"""One round: draft, grow, pack, verify, accept, commit.

Each stage is a pure function. The engine compiles a whole round into one program, unless the host must act between two
stages. Each is jitted too, so that it can be timed, and so that programs with the same shapes share its trace.
On a mesh, each device runs this same code on its own part of the requests and the weights.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from forest_jax.drafters.protocol import Drafter, Verified, checked_draft, lend_cache, sized_for
from forest_jax.forest.acceptance import Accepted, accept, accept_known
from forest_jax.forest.batch import Batch, mode_of, thresholds_of
from forest_jax.forest.growth import AnnotatedPool, Pool, chance_of, grow
from forest_jax.forest.packing import AnnotatedForest, Forest, candidate_paths, has_draws, pack, pack_known
from forest_jax.forest.pricing import DraftStats, grow_above_floor
from forest_jax.forest.sampling.rejection import choose_by_rejection
from forest_jax.forest.sampling.sampler import Logprobs, choose, choose_along_paths, logprobs
from forest_jax.forest.slots import Slots
from forest_jax.models.cache import Cache, Layout, Pending, RecurrentState
from forest_jax.models.decoder import Decoder
from forest_jax.preflattened import Preflattened

# Calls a named stage; a benchmark passes one that also times it.
Call = Callable[..., Any]

_ROWS_FOR_A_WALK = 8  # for each request, from which it is cheaper to sample only along the accepted paths


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Models:
    """What no round changes."""

    target: Preflattened[Decoder]
    drafter: Preflattened[Drafter | None]
    vocab_size: int = field(metadata={"static": True})
    taps: tuple[int, ...] = field(metadata={"static": True})


class State(NamedTuple):
    """What rounds change. Each round donates it to the next. `saved` holds the prefix cache's recurrent states."""

    slots: Slots
    cache: Cache
    drafter: Any
    saved: list[RecurrentState]


class Bucket(NamedTuple):
    """The static sizes and growth rules of a round. With a budget of 0, nothing is drafted and the rows are known."""

    requests: int
    rows: int
    budget: int = 0
    shared: bool = True
    branching: bool = True
    threshold: float = 0.0

    @property
    def tree_rows(self) -> int:
        """The rows that the anchors and the candidates may take."""
        return self.requests + self.budget

    @property
    def is_mixed(self) -> bool:
        """Whether it has rows for chunks of prompts beside its trees."""
        return self.budget > 0 and self.rows > self.tree_rows

    @property
    def batches(self) -> int:
        """A mixed round has one batch of requests that decode, and one of requests that read their prompts."""
        return 2 if self.is_mixed else 1

    @property
    def scored_rows(self) -> int:
        """The rows that get logits: those of the trees, and then one for each chain of known tokens."""
        return self.tree_rows + (self.requests if self.is_mixed else 0)


class Grown(NamedTuple):
    """A round's rows, with each one's chance and whether it was accepted. The leading axis is the data replica's."""

    token: Int[Array, "replicas rows"]
    parent: Int[Array, "replicas rows"]
    chance: Float[Array, "replicas rows"]
    kept: Bool[Array, "replicas rows"]


class RoundOutput(NamedTuple):
    """What the host reads after a round: the first `counts[r]` tokens of request r, which had `nodes[r]` candidates."""

    counts: Int[Array, "requests"]
    tokens: Int[Array, "requests max_depth+1"]
    nodes: Int[Array, "requests"]
    logprobs: Logprobs | None = None
    stats: DraftStats | None = None
    grown: Grown | None = None


class Drafted(NamedTuple):
    """The pools, and the token and the position of each anchor."""

    pool: Pool
    anchors: tuple[Array, Array]


class Trees(NamedTuple):
    """A round's forest, and what it was grown from."""

    forest: Forest
    pool: Pool
    chosen: Bool[Array, "requests candidates"]
    anchors: tuple[Array, Array]
    stats: DraftStats | None


class Part(NamedTuple):
    """A batch with its own rows."""

    batch: Batch
    forest: Forest


class Checked(NamedTuple):
    """What the target's pass leaves for `accept` and `commit`. A mixed round has two parts, and any other has one.

    Attributes:
        verified: for each part.
        hidden: the last part's residual stream after the last layer.
        layout: of all rows, if there are two parts.
    """

    parts: tuple[Part, ...]
    verified: tuple[Verified, ...]
    pending: Pending
    hidden: Float[Array, "rows hidden"]
    layout: Layout | None = None


def call_stage(name: str, stage: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The `Call` that only calls."""
    return stage(*args, **kwargs)


def draft_pools(models: Models, state: State, batch: Batch, bucket: Bucket, call: Call) -> tuple[State, Drafted]:
    """Draft. Here and below, `call` runs each stage."""
    nodes = bucket.budget // bucket.requests
    pool, drafter_state, anchors = call("draft", draft, models.drafter, state.drafter, batch, nodes, state.cache)
    return state._replace(drafter=drafter_state), Drafted(pool, anchors)


def grow_trees(drafted: Drafted, batch: Batch, bucket: Bucket, call: Call) -> Trees:
    """Grow and pack."""
    pool, anchors = drafted
    chosen, stats = _grow(call, pool, batch, bucket)
    forest = call("pack", pack, pool, chosen, *anchors, bucket.tree_rows)
    return Trees(forest, pool, chosen, anchors, stats)


def verify_round(models: Models, cache: Cache, batch: Batch, trees: Trees | None, rows: int, call: Call) -> Checked:
    """Verify the trees, or without any, read each request's known tokens."""
    forest = call("pack", pack_known, batch.text, batch.cached, batch.length, rows) if trees is None else trees.forest
    verified, pending, hidden = call(
        "verify", verify, models.target, cache, batch, forest, models.vocab_size, models.taps
    )
    return Checked((Part(batch, forest),), (verified,), pending, hidden)


def finish_round(models: Models, state: State, checked: Checked, call: Call) -> tuple[State, Accepted, RoundOutput]:
    """Accept and commit. A request gains a chunk of its prompt, one token, or an accepted path and one token more."""
    ((batch, forest),) = checked.parts
    (verified,) = checked.verified
    accepted, output = call("accept", sample_and_accept, batch, forest, verified)
    state = call("commit", commit, models.drafter, state, batch, forest, verified, checked.pending, accepted)
    return state, accepted, output


def with_trees(output: RoundOutput, trees: Trees, accepted: Accepted, *, traced: bool) -> RoundOutput:
    """Add what the host learns of the trees."""
    grown = _grown(trees.pool, trees.chosen, trees.anchors, accepted.keep) if traced else None
    return output._replace(stats=trees.stats, grown=grown)


@functools.partial(jax.jit, static_argnames="nodes", donate_argnames="state")
def draft(
    drafter: Preflattened[Drafter], state: Any, batch: Batch, nodes: int, cache: Cache | None = None
) -> tuple[Pool, Any, tuple[Array, Array]]:
    """Candidates for trees of about `nodes`, the drafter's new state, and the anchors' tokens and positions.

    `cache` is the target's, which a drafter may read.
    """
    pool, state = checked_draft(sized_for(drafter.value, nodes), lend_cache(state, cache), batch)
    return pool, lend_cache(state, None), (batch.anchor_token, batch.length - 1)


def _grow(call: Call, pool: Pool, batch: Batch, bucket: Bucket) -> tuple[Array, DraftStats | None]:
    """The chosen candidates, and under an automatic budget what the host learns from them."""
    rules = {"shared": bucket.shared, "branching": bucket.branching, "threshold": bucket.threshold}
    thresholds = thresholds_of(batch)
    if thresholds is None:
        return call("grow", grow, pool, bucket.budget, batch.room, **rules), None
    return call("grow", grow_above_floor, pool, bucket.budget, batch.room, thresholds.floor, **rules)


@functools.partial(jax.jit, static_argnames="rows", donate_argnames="state")
def catch_up(drafter: Preflattened[Drafter], state: Any, batch: Batch, rows: int) -> Any:
    """Prefill the drafter with `text[drafted:length]`."""
    return drafter.value.catch_up(state, batch, pack_known(batch.text, batch.drafted, batch.length, rows))


@functools.partial(jax.jit, static_argnames=("vocab_size", "taps"))
def verify(
    target: Preflattened[Decoder], cache: Cache, batch: Batch, forest: Forest, vocab_size: int, taps: tuple[int, ...]
) -> tuple[Verified, Pending, Float[Array, "rows hidden"]]:
    """One pass of the target over all rows. The cache is only read."""
    scored = forest.scored_rows
    live = forest.offsets[-1] if forest.max_depth else (scored >= 0).sum()
    return score(target.value, cache, forest.token, layout_of(batch, forest), scored, live, vocab_size, taps)


def score(
    decoder: Decoder,
    cache: Cache,
    tokens: Int[Array, "rows"],
    layout: Layout,
    scored: Int[Array, "scored"],
    live: Int[Array, ""],
    vocab_size: int,
    taps: tuple[int, ...],
) -> tuple[Verified, Pending, Float[Array, "rows hidden"]]:
    """Run the target, with logits for the first `live` of the `scored` rows, and every row's last stream."""
    streams, pending = decoder.streams(tokens, layout, cache)
    aux_hidden_states = jnp.concatenate([streams[tap] for tap in taps], axis=1) if taps else None
    logits = decoder.logits(streams[-1][scored], live, vocab_size)
    return Verified(logits, decoder.tensor_parallel, vocab_size, aux_hidden_states), pending, streams[-1]


@jax.jit
def sample_and_accept(batch: Batch, forest: Forest, verified: Verified) -> tuple[Accepted, RoundOutput]:
    """Sample the target's token at each scored row, and follow those tokens down the trees."""
    sampled = _sample(batch, forest, verified)
    if forest.max_depth:
        accepted = accept(forest, sampled)
        on_path = accepted.rows
    else:  # only the anchors were scored
        accepted = accept_known(forest, sampled)
        on_path = jnp.arange(len(sampled))[:, None]
    reported = None
    if not mode_of(batch).greedy:
        reported = logprobs(verified.local_logits, sampled, on_path, batch.sampling, verified.shards)
    accepted = replace(accepted, count=jnp.minimum(accepted.count, batch.room + 1))
    nodes = jnp.where(forest.anchor < 0, 0, forest.offsets[1:] - forest.anchor - 1)
    return accepted, RoundOutput(accepted.count, accepted.tokens, nodes, reported)


def _sample(batch: Batch, forest: Forest, verified: Verified) -> Int[Array, "scored"]:
    logits = verified.local_logits
    mode = mode_of(batch)
    if has_draws(forest) and not mode.greedy:
        return choose_by_rejection(logits, batch, forest, verified.shards)
    # An accelerator samples all rows at once in less time than it would take steps.
    has_large_trees = len(logits) >= _ROWS_FOR_A_WALK * len(forest.anchor)
    if mode.platform == "cpu" and has_large_trees and not mode.greedy:
        return choose_along_paths(logits, batch, forest, verified.shards)
    scored = forest.scored_rows
    return choose(logits, batch, forest.request[scored], candidate_paths(forest, scored), verified.shards)


@functools.partial(jax.jit, donate_argnames="state")
def commit(
    drafter: Preflattened[Drafter | None],
    state: State,
    batch: Batch,
    forest: Forest,
    verified: Verified,
    pending: Pending,
    accepted: Accepted,
) -> State:
    """The only stage that writes the target's cache and the texts."""
    state = state._replace(cache=state.cache.commit(pending, layout_of(batch, forest), accepted.keep))
    return advance(drafter.value, state, batch, forest, verified, accepted)


def advance(
    drafter: Drafter | None, state: State, batch: Batch, forest: Forest, verified: Verified, accepted: Accepted
) -> State:
    """Add the new tokens to the texts, and show the drafter the round."""
    return state._replace(
        slots=state.slots.append(batch, accepted.tokens, accepted.count),
        drafter=None if drafter is None else drafter.observe(state.drafter, batch, forest, verified, accepted),
    )


@jax.jit
def _grown(pool: Pool, chosen: Array, anchors: tuple[Array, Array], keep: Bool[Array, "rows"]) -> Grown:
    # Packing carries a pool's estimates to their rows, so the chances travel as those.
    with_chances = AnnotatedPool(pool.token, pool.parent, pool.priority, pool.max_depth, chance_of(pool.priority))
    forest = pack(with_chances, chosen, *anchors, len(keep))
    assert isinstance(forest, AnnotatedForest)
    assert forest.estimate is not None
    return Grown(forest.token[None], forest.parent[None], forest.estimate[None], keep[None])


def layout_of(batch: Batch, forest: Forest) -> Layout:
    """How a forest's rows relate to each other and to their requests' caches."""
    return Layout.of(forest, batch.page_table, batch.slot, batch.cached)
