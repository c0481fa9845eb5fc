"""The level-wise beam that turns an edge scorer into a pool."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from forest_jax.forest.growth import Pool
from forest_jax.forest.selection import top_k
from forest_jax.forest.shards import WHOLE, Shards

Carry = TypeVar("Carry")


@dataclass(frozen=True)
class Beam:
    """The shape of a search.

    Attributes:
        depth: levels of candidates.
        width: nodes of a level that get children.
        children: candidates under each of them.
        sharpness: multiplies the scores before the softmax that gives the edges' probabilities.
        stop_below: a request's search ends once its frontier is less likely than this to be reached.
        survivors_only: whether a level offers only its best `width` nodes, and not all that were scored.
        depth_penalty: taken from the log priority at each level.
    """

    depth: int
    width: int
    children: int
    sharpness: float
    stop_below: float
    survivors_only: bool = False
    depth_penalty: float = 0.0

    def best_edges(
        self, scores: Float[Array, "rows tokens"], shards: Shards = WHOLE
    ) -> tuple[Int[Array, "rows children"], Float[Array, "rows children"]]:
        """The columns with the highest perturbed scores, and their log probabilities of acceptance."""
        best, column = shards.top_k(scores, self.children)
        total = shards.sum(jnp.exp(self.sharpness * (scores - best[:, :1])).sum(1, keepdims=True))
        return column, self.sharpness * (best - best[:, :1]) - jnp.log(total)


class Edges(NamedTuple):
    """Candidates under each node of a frontier, with the log probability that the target takes each."""

    token: Int[Array, "requests nodes children"]
    logprob: Float[Array, "requests nodes children"]


class Frontier(NamedTuple):
    """The nodes to expand. A request's `size` live ones come first, ordered by `origin`."""

    depth: Int[Array, ""]
    size: Int[Array, "requests"]
    token: Int[Array, "requests width"]
    origin: Int[Array, "requests width"]  # the parent's place in the frontier before; `width` if not live
    path: Int[Array, "requests width depth"]  # tokens from below the anchor down to the node, padded with -1
    priority: Float[Array, "requests width"]
    candidate: Int[Array, "requests width"]  # the node's place in the pool


def search(
    beam: Beam,
    room: Int[Array, "requests"],
    first: Edges,
    expand: Callable[[Carry, Frontier], tuple[Edges, Carry]],
    carry: Carry,
    shards: Shards = WHOLE,
) -> Pool:
    """Pool the anchors' children, `first`, and the children of the best `beam.width` nodes of each later level.

    A request's candidates do not depend on the other requests. `expand` runs until every request has stopped.
    `shards` are the devices that it spreads over.
    """
    requests = room.shape[0]
    first_level, per_level = (beam.width,) * 2 if beam.survivors_only else (beam.children, beam.width * beam.children)
    size = first_level + (beam.depth - 1) * per_level
    blank = jnp.zeros((requests, size), jnp.int32)
    pool = Pool(blank, blank - 1, jnp.full((requests, size), -jnp.inf, jnp.float32), beam.depth)

    def descend(pool: Pool, frontier: Frontier, edges: Edges, offset: Array | int) -> tuple[Pool, Frontier]:
        priority = (frontier.priority[..., None] + jnp.minimum(edges.logprob, 0) - beam.depth_penalty).reshape(
            requests, -1
        )
        priority = jnp.where(jnp.isnan(priority), -jnp.inf, priority)
        token = edges.token.reshape(requests, -1)
        level = Pool(token, jnp.repeat(frontier.candidate, beam.children, axis=1), priority, beam.depth)
        below = _next_frontier(beam, room, frontier, level, offset)
        if beam.survivors_only:
            level = _survivors(level, beam.width)
            below = below._replace(
                candidate=jnp.broadcast_to(offset + jnp.arange(beam.width, dtype=jnp.int32), below.token.shape)
            )
        pool = jax.tree.map(lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, offset, 1), pool, level)
        return pool, below

    def step(state: tuple[Pool, Frontier, Carry]) -> tuple[Pool, Frontier, Carry]:
        pool, frontier, carry = state
        edges, carry = expand(carry, frontier)
        return *descend(pool, frontier, edges, first_level + (frontier.depth - 1) * per_level), carry

    zero = jnp.zeros((requests, 1), jnp.int32)
    anchors = Frontier(
        depth=jnp.int32(0),
        size=(room > 0).astype(jnp.int32),
        token=zero,
        origin=zero,
        path=jnp.full((requests, 1, beam.depth), -1, jnp.int32),
        priority=jnp.where(room > 0, jnp.float32(0), -jnp.inf)[:, None],
        candidate=zero - 1,
    )
    pool, frontier = descend(pool, anchors, first, 0)
    if beam.depth == 1:
        return pool
    return lax.while_loop(lambda state: shards.any(state[1].size > 0), step, (pool, frontier, carry))[0]


def _survivors(level: Pool, width: int) -> Pool:
    """A level's best nodes, in the places that they have in the next frontier."""
    best, index = top_k(level.priority, width)
    count = level.token.shape[1]
    index = jnp.sort(jnp.where(best > -jnp.inf, index, count), axis=1)
    kept = jax.tree.map(lambda values: jnp.take_along_axis(values, index, axis=1, mode="clip"), level)
    return replace(kept, priority=jnp.where(index < count, kept.priority, -jnp.inf))


def _next_frontier(
    beam: Beam, room: Int[Array, "requests"], above: Frontier, level: Pool, offset: Array | int
) -> Frontier:
    depth, count = above.depth + 1, level.token.shape[1]
    best, index = top_k(level.priority, beam.width)
    goes_on = (depth < jnp.minimum(room, beam.depth)) & (jnp.exp(best).sum(1) >= beam.stop_below)
    # In the pool's order, the descendants of any earlier node are neighbours.
    index = jnp.sort(jnp.where(goes_on[:, None] & (best > -jnp.inf), index, count), axis=1)
    live, index = index < count, jnp.minimum(index, count - 1)
    token, origin = jnp.take_along_axis(level.token, index, axis=1), index // beam.children
    path = jnp.take_along_axis(above.path, origin[..., None], axis=1)
    return Frontier(
        depth=depth,
        size=live.sum(1, dtype=jnp.int32),
        token=token,
        origin=jnp.where(live, origin, beam.width),
        path=jnp.where(jnp.arange(beam.depth) == above.depth, token[..., None], path),
        priority=jnp.where(live, jnp.take_along_axis(level.priority, index, axis=1), -jnp.inf),
        candidate=offset + index,
    )
