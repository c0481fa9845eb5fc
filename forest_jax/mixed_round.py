"""A round that verifies trees and reads chunks of prompts in one pass of the target.

Only that pass and the cache's write see both kinds of row. The sampler and the drafter get the trees as they would in
a decoding round, and then the chunks as they would in a prefill.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from forest_jax.drafters.protocol import Drafter, Verified
from forest_jax.forest.acceptance import Accepted
from forest_jax.forest.batch import Batch
from forest_jax.forest.packing import join_forests, pack_known
from forest_jax.models.cache import Cache, Layout, Pending
from forest_jax.models.decoder import Decoder
from forest_jax.preflattened import Preflattened
from forest_jax.round import Call, Checked, Models, Part, RoundOutput, State, advance, sample_and_accept, score


def verify_mixed_round(models: Models, cache: Cache, trees: Part, reading: Batch, rows: int, call: Call) -> Checked:
    """`verify_round` for the requests that decode and those that read their prompts."""
    chunks = call("pack", pack_known, reading.text, reading.cached, reading.length, rows)
    parts = (trees, Part(reading, chunks))
    return Checked(parts, *call("verify", verify_together, models.target, cache, parts, models.vocab_size, models.taps))


def finish_mixed_round(
    models: Models, state: State, checked: Checked, call: Call
) -> tuple[State, Accepted, RoundOutput]:
    """`finish_round` for both. The paths are the trees', and the output has their lanes and then the chunks'."""
    parts, verified, pending, _, layout = checked
    accepted = []
    outputs = []
    for (batch, forest), own in zip(parts, verified, strict=True):
        paths, output = call("accept", sample_and_accept, batch, forest, own)
        accepted.append(paths)
        outputs.append(output)
    state = call("commit", commit_together, models.drafter, state, parts, layout, verified, pending, accepted)
    return state, accepted[0], _one_after_another(*outputs)


@functools.partial(jax.jit, static_argnames=("vocab_size", "taps"))
def verify_together(
    target: Preflattened[Decoder], cache: Cache, parts: tuple[Part, Part], vocab_size: int, taps: tuple[int, ...]
) -> tuple[tuple[Verified, Verified], Pending, Float[Array, "rows hidden"], Layout]:
    """One pass over the rows of both parts, what it computed for each, and the chunks' last stream."""
    trees, chunks = parts
    forest = join_forests(trees.forest, chunks.forest)
    by_request = [(batch.page_table, batch.slot, batch.cached) for batch, _ in parts]
    layout = Layout.of(forest, *map(jnp.concatenate, zip(*by_request, strict=True)))

    # The chunks' anchors are scored after the trees' rows. They fit, since each takes the place of an absent tree.
    first = trees.forest.offsets[-1]
    row = jnp.arange(len(trees.forest.token), dtype=jnp.int32)
    scored = jnp.where(row < first, row, first + chunks.forest.anchor[row - first])
    live = first + (chunks.forest.anchor >= 0).sum()
    whole, pending, hidden = score(target.value, cache, forest.token, layout, scored, live, vocab_size, taps)

    def after_trees(values: Array, count: int) -> Array:
        return values[first + jnp.arange(count)]

    of_trees = whole
    of_chunks = replace(whole, local_logits=after_trees(whole.local_logits, len(chunks.forest.anchor)))
    if whole.taps is not None:
        of_trees = replace(of_trees, taps=whole.taps[: len(row)])
        of_chunks = replace(of_chunks, taps=after_trees(whole.taps, len(forest.token)))
    return (of_trees, of_chunks), pending, after_trees(hidden, len(forest.token)), layout


@functools.partial(jax.jit, donate_argnames="state")
def commit_together(
    drafter: Preflattened[Drafter],
    state: State,
    parts: tuple[Part, Part],
    layout: Layout,
    verified: tuple[Verified, Verified],
    pending: Pending,
    accepted: list[Accepted],
) -> State:
    """Write the accepted paths and the whole chunks."""
    trees, chunks = (part.forest for part in parts)
    row = jnp.arange(len(chunks.token))
    first = trees.offsets[-1]
    keep = jnp.where(row < first, accepted[0].keep[row], row < first + chunks.offsets[-1])
    state = state._replace(cache=state.cache.commit(pending, layout, keep))
    for (batch, forest), own, paths in zip(parts, verified, accepted, strict=True):
        state = advance(drafter.value, state, batch, forest, own, paths)
    return state


@jax.jit
def _one_after_another(of_trees: RoundOutput, of_chunks: RoundOutput) -> RoundOutput:
    """A chunk gives at most one token, so its lanes are padded to the length of a path."""

    def joined(first: Array, second: Array) -> Array:
        return jnp.concatenate([first, jnp.broadcast_to(second, first.shape)])

    return jax.tree.map(joined, of_trees, of_chunks)
