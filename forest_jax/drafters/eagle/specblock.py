"""SpecBlock's tree: each block is a chain with alternatives, as many as its rank head asks for."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from forest_jax.drafters.eagle.drafter import Blocks, Context, EagleDrafter
from forest_jax.drafters.eagle.models import RANKED, SpecBlock
from forest_jax.drafters.search.edges import pick_edges
from forest_jax.drafters.search.merging import merge_equal
from forest_jax.forest.batch import Batch
from forest_jax.forest.growth import Pool
from forest_jax.forest.selection import top_k

_SHORTLIST = 32  # tokens of each slot that meet the request's settings and noise
# From this probability of the best token on, a slot has at most this many candidates.
_CAPS = ((0.95, 2), (0.85, 3))
_FIRST_SLOT_CAPS = ((0.9, 3), (0.8, 5), (0.6, 8))


class _Candidates(NamedTuple):
    """The tokens that some blocks propose. Each slot's first candidate is on its block's chain."""

    token: Int[Array, "requests blocks slots children"]
    priority: Float[Array, "requests blocks slots children"]
    may_start: Bool[Array, "requests blocks slots children"]  # whether a later block may hang from it


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SpecBlockDrafter(EagleDrafter):
    """Drafts block below block. `rank_widths` has a slot's candidates for each rank class, and 0 ends branching."""

    model: SpecBlock
    rank_widths: tuple[int, ...] = field(metadata={"static": True})

    def draft(self, state: Context, batch: Batch) -> tuple[Pool, Context]:
        requests = batch.length.shape[0]
        slots = self.model.shape.slots
        steps = self.beam.depth // slots
        blocks = self.first_block(state, batch, steps)
        request = jnp.arange(requests)[:, None]
        # The node that each block hangs from: its place in the pool, the tokens down to it, and its priority.
        start = jnp.full((requests, 1), -1)
        path = jnp.full((requests, 1, self.beam.depth), -1)
        reach = jnp.where(batch.room > 0, jnp.float32(0), -jnp.inf)[:, None]
        tokens: list[Array] = []
        parents: list[Array] = []
        priorities: list[Array] = []
        for step in range(steps):
            offset = sum(token.shape[1] for token in tokens)
            token, priority, may_start = self._candidates(batch, blocks, reach, path, first=step == 0)
            tokens.append(token.reshape(requests, -1))
            parents.append(_parents(start, offset, token.shape).reshape(requests, -1))
            priorities.append(priority.reshape(requests, -1))
            if step + 1 == steps:
                break

            depth = (path >= 0).sum(2)[..., None, None] + 1 + jnp.arange(slots)[:, None]
            may_start &= depth < batch.room[:, None, None, None]
            reach, index = top_k(jnp.where(may_start, priority, -jnp.inf).reshape(requests, -1), self.beam.width)
            live = (reach > -jnp.inf) & self._goes_on(batch, priority, depth, reach)[:, None]
            reach = jnp.where(live, reach, -jnp.inf)
            start = offset + index
            start_token = tokens[-1][request, index]
            origin = index // self.beam.children
            block, slot = jnp.divmod(origin, slots)
            chain = jnp.where(jnp.arange(slots) < slot[..., None], token[request, block, :, 0], -1)
            path = _extend(_extend(path[request, block], chain), start_token[..., None])
            blocks = self.later_blocks(state.cache, batch, blocks, origin, start_token, live, step + 1)
        pool = Pool(jnp.hstack(tokens), jnp.hstack(parents), jnp.hstack(priorities), self.beam.depth)
        return merge_equal(pool, independent=False), state

    def _goes_on(
        self, batch: Batch, priority: Array, depth: Array, starts: Float[Array, "requests width"]
    ) -> Bool[Array, "requests"]:
        """Whether a request gets more blocks: its starts are likely enough, and no depth that is drafted fails."""
        goes_on = self.beam.is_worth_more(batch, starts)
        for checkpoint, _ in self.beam.prune:
            best = jnp.where(depth == checkpoint, priority, -jnp.inf).max((1, 2, 3))
            goes_on &= (best == -jnp.inf) | self.beam.is_confident(checkpoint, best)
        return goes_on

    def _candidates(
        self,
        batch: Batch,
        blocks: Blocks,
        reach: Float[Array, "requests blocks"],
        path: Int[Array, "requests blocks depth"],
        *,
        first: bool,
    ) -> _Candidates:
        """What the blocks propose below nodes with the priorities `reach` and the tokens `path`."""
        nodes = blocks.hidden.shape[:3]
        requests, count, slots = nodes
        children = self.beam.children
        normed = self.model.norm(blocks.hidden.reshape(reach.size * slots, -1))
        live_rows = slots * jnp.where(reach.ravel() > -jnp.inf, jnp.arange(reach.size) + 1, 0).max()
        listed = min(max(_SHORTLIST, children), self.model.shape.draft_vocab_size)
        request = jnp.repeat(jnp.arange(requests), count * slots)
        logits = self.logits(normed, live_rows)
        best, column, biased = self.model.vocabulary.best(logits, listed, batch, request, self.output.tensor_parallel)
        shortlist = self.model.vocabulary.token_of(column)
        # For the penalties, each slot's likeliest token stands in for the one that the noise picks.
        chain = jnp.where(jnp.tri(slots, k=-1, dtype=bool), shortlist[:, 0].reshape(requests, count, 1, slots), -1)
        above = jnp.concatenate([jnp.repeat(path[:, :, None], slots, axis=2), chain], axis=3)
        edges = pick_edges(self.beam, best, batch, request, above.reshape(len(request), -1), shortlist).under(*nodes)

        rank_class = self.model.rank_logits(normed, biased[:, :RANKED]).argmax(1).reshape(nodes)
        top = jnp.exp(edges.logprob[..., 0])
        width = _capped(jnp.array(self.rank_widths)[rank_class], top, _CAPS)
        if first:
            width = width.at[..., 0].set(_capped(children, top[..., 0], _FIRST_SLOT_CAPS))
        width = jnp.where(lax.cummin(width, axis=2) > 0, width, 0)[..., None]
        along_chain = jnp.pad(jnp.cumsum(edges.logprob[:, :, :-1, 0], axis=2), ((0, 0), (0, 0), (1, 0)))
        priority = (reach[..., None] + along_chain)[..., None] + edges.logprob
        offered = (jnp.arange(children) < jnp.maximum(width, 1)) & ~jnp.isnan(priority)
        ends_chain = (jnp.arange(slots) == slots - 1)[:, None] & (width > 0)
        may_start = (jnp.minimum(width, children) > 1) | ends_chain
        return _Candidates(edges.token, jnp.where(offered, priority, -jnp.inf), may_start)


def _parents(
    start: Int[Array, "requests blocks"], offset: int, shape: tuple[int, ...]
) -> Int[Array, "requests blocks slots children"]:
    """The parents of candidates that take the pool's places from `offset` on: the start, and then the chain."""
    requests, blocks, slots, children = shape
    place = offset + jnp.arange(blocks * slots * children).reshape(blocks, slots, children)
    on_chain = jnp.broadcast_to(place[:, :-1, 0], (requests, blocks, slots - 1))
    by_slot = jnp.concatenate([start[..., None], on_chain], axis=2)
    return jnp.broadcast_to(by_slot[..., None], shape)


def _capped(width: Array | int, top: Array, caps: tuple[tuple[float, int], ...]) -> Array:
    for least, cap in caps:
        width = jnp.where(top >= least, jnp.minimum(width, cap), width)
    return jnp.asarray(width)


def _extend(path: Int[Array, "*nodes depth"], tokens: Int[Array, "*nodes count"]) -> Int[Array, "*nodes depth"]:
    """Append tokens to paths. Both are padded with -1 at their ends."""
    place = jnp.arange(path.shape[-1]) - (path >= 0).sum(-1, keepdims=True)
    added = jnp.take_along_axis(tokens, jnp.maximum(place, 0), axis=-1, mode="fill", fill_value=-1)
    return jnp.where(place < 0, path, added)
