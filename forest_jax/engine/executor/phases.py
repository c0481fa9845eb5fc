"""A round as several programs, so that the host can act between them. `split_rounds.py` is the host's side.

    begin -> grow -> verify -> score -> finish

A round without trees has no `grow`, and only one that scores a prompt has `score`. Every phase takes the same
arguments: what the host `sent` has a leading axis of data replicas, and a phase gets None for what it does not use.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from forest_jax.engine.executor.programs import Upload, Variant, finish_step, open_round, verify_step
from forest_jax.engine.executor.transfers import Packed
from forest_jax.engine.structured.shaping import Candidates, Shaped
from forest_jax.forest.batch import Batch, with_forced
from forest_jax.forest.growth import AnnotatedPool, Pool
from forest_jax.forest.sampling.masking import Masks, constrain
from forest_jax.forest.sampling.sampler import Logprobs
from forest_jax.prompt_scores import score_prompts
from forest_jax.round import Checked, Drafted, Models, State, Trees, call_stage, draft_pools, grow_trees


class Underway(NamedTuple):
    """What the phases so far have left on the device."""

    batches: list[Batch] | None = None
    places: list[Array] | None = None
    drafted: Drafted | None = None
    trees: Trees | None = None
    checked: Checked | None = None

    @property
    def has_draws(self) -> bool:
        """Whether the candidates were drawn for recursive rejection."""
        pool = self.drafted and self.drafted.pool
        return isinstance(pool, AnnotatedPool) and pool.proposal is not None

    def with_new(self, new: "Underway") -> "Underway":
        return self._replace(**{name: value for name, value in new._asdict().items() if value is not None})


class Outcome(NamedTuple):
    """The state if a phase takes it over, what it adds for the later phases, and what the host gets to see."""

    state: State | None = None
    new: Underway = Underway()
    shown: Any = None


class Rows(NamedTuple):
    """What the host needs of a forest to find each row's path."""

    token: Int[Array, "rows"]
    parent: Int[Array, "rows"]
    offsets: Int[Array, "requests+1"]


class PromptScores(NamedTuple):
    """The log probabilities of the token after each row. A request's rows begin at its `first_row`."""

    logprobs: Logprobs
    first_row: Int[Array, "requests"]


Phase = Callable[[Any, Any, Any, Any, Variant, Any], Outcome]
Forced = Int[Array, "replicas requests depth"]


def begin(
    models: Models,
    state: State,
    _: Underway,
    sent: tuple[Packed[Upload], Forced | None],
    variant: Variant,
    replica: Any,
) -> Outcome:
    """Gather the batches and draft. The drafter follows the tokens that a grammar forces after an anchor."""
    upload, forced = sent
    state, batches, places = open_round(state, upload, variant, call_stage, replica)
    if not variant.bucket.budget:
        return Outcome(state, Underway(batches, places))
    batch = batches[0] if forced is None else with_forced(batches[0], forced[replica])
    state, drafted = draft_pools(models, state, batch, variant.bucket, call_stage)
    pool = drafted.pool
    shown = (pool.token.astype(jnp.int32), pool.parent.astype(jnp.int32), pool.priority.astype(jnp.float32))
    return Outcome(state, Underway(batches, places, drafted), Candidates._make(shown))


def grow(_: None, __: None, underway: Underway, sent: Packed[Shaped], variant: Variant, replica: Any) -> Outcome:
    """Grow and pack the pools, as the host has shaped them."""
    assert underway.batches is not None
    assert underway.drafted is not None
    shaped = jax.tree.map(lambda values: values[replica], sent.unpack())
    drafted = underway.drafted._replace(pool=_with_shaped(underway.drafted.pool, shaped))
    trees = grow_trees(drafted, underway.batches[0], variant.bucket, call_stage)
    forest = trees.forest
    return Outcome(new=Underway(trees=trees), shown=Rows(forest.token, forest.parent, forest.offsets))


def verify(models: Models, state: State, underway: Underway, _: None, variant: Variant, replica: Any) -> Outcome:
    """Run the target, while the host works out the masks."""
    assert underway.batches is not None
    checked = verify_step(models, state, underway.batches, underway.trees, variant.bucket, call_stage)
    return Outcome(new=Underway(checked=checked))


def score(models: Models, _: None, underway: Underway, __: None, variant: Variant, replica: Any) -> Outcome:
    """Score the chunks of prompts."""
    assert underway.checked is not None
    batch, chunks = underway.checked.parts[-1]
    logprobs = score_prompts(models.target.value, underway.checked.hidden, batch, chunks, models.vocab_size)
    return Outcome(shown=PromptScores(logprobs, chunks.offsets[:-1]))


def finish(models: Models, state: State, underway: Underway, sent: Masks, variant: Variant, replica: Any) -> Outcome:
    """Mask the logits, accept and commit. The host sees the round's output."""
    assert underway.checked is not None
    assert underway.places is not None
    of_row = sent.of_row[replica]
    masked = []
    for verified in underway.checked.verified:
        own, of_row = jnp.split(of_row, [len(verified.local_logits)])
        logits = constrain(verified.local_logits, Masks(sent.words, own), verified.shards)
        masked.append(replace(verified, local_logits=logits))
    checked = underway.checked._replace(verified=tuple(masked))
    state, output = finish_step(models, state, checked, underway.trees, underway.places, variant, call_stage)
    return Outcome(state, shown=output)


def _with_shaped(pool: Pool, shaped: Shaped) -> Pool:
    """A shaped edge is no longer the drafter's own, so calibration must not learn from it."""
    is_shaped = shaped.has_grammar[:, None] > 0
    unused = ((0, 0), (0, pool.token.shape[1] - shaped.candidates.token.shape[1]))

    def chosen(own: Array, new: Array | np.ndarray, fill: float) -> Array:
        return jnp.where(is_shaped, jnp.pad(new, unused, constant_values=fill).astype(own.dtype), own)

    annotated = pool if isinstance(pool, AnnotatedPool) else AnnotatedPool(**vars(pool))
    drafted_levels = jnp.where(pool.priority > -jnp.inf, pool.depth, 0).max(1, initial=0)
    return AnnotatedPool(
        token=chosen(pool.token, shaped.candidates.token, 0),
        parent=chosen(pool.parent, shaped.candidates.parent, -1),
        priority=chosen(pool.priority, shaped.candidates.priority, -jnp.inf),
        max_depth=pool.max_depth,
        estimate=None if annotated.estimate is None else jnp.where(is_shaped, jnp.nan, annotated.estimate),
        proposal=annotated.proposal,
        levels=drafted_levels if annotated.levels is None else annotated.levels,
    )
