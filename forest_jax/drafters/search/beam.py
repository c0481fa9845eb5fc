"""The level-wise beam that turns an edge scorer into a pool."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from forest_jax.drafters.wrappers.calibration import calibrate
from forest_jax.forest.batch import Batch, calibration_of, forced_of, mode_of, thresholds_of
from forest_jax.forest.growth import AnnotatedPool, Pool, Proposal
from forest_jax.forest.selection import in_order, top_k
from forest_jax.forest.tensor_parallel import WHOLE, TensorParallel

Carry = TypeVar("Carry")
# How the levels run on a GPU: in a loop, all of them with no test, or one after another with a test before each.
Unrolling = Literal["loop", "all", "while_needed"]

_MOST_NODES = 256  # that a beam grows for
_MOST_CHILDREN = 32


@dataclass(frozen=True)
class Beam:
    """The settings of a beam search. It is hashable, so a drafter keeps it in a static field.

    Attributes:
        depth: the levels of candidates.
        width: how many nodes of a level get children.
        children: the candidates under each of those nodes.
        sharpness: multiplies the scores before the softmax that gives the edges' probabilities.
        stop_below: a request's search ends once its frontier is less likely than this to be reached.
        survivors_only: whether a level offers only its best `width` nodes, and not all that were scored.
        depth_penalty: taken from the log priority at each level.
        draws: whether children are drawn without replacement, for recursive rejection.
        prune: pairs of a depth and a threshold. A search ends at that depth if its best node is less likely.
        takes_thresholds: whether an automatic budget may replace `stop_below` with a value of its own.
        width_grows: whether `sized_for` may raise `width`.
        children_grow: whether it may raise `children`.
        most_offered: if it is set, a level offers no more than this many of its best nodes.
    """

    depth: int
    width: int
    children: int
    sharpness: float
    stop_below: float
    survivors_only: bool = False
    depth_penalty: float = 0.0
    draws: bool = False
    prune: tuple[tuple[int, float], ...] = ()
    takes_thresholds: bool = False
    width_grows: bool = False
    children_grow: bool = False
    most_offered: int | None = None

    def sized_for(self, nodes: int) -> "Beam":
        """The beam whose pool holds nearly all of the best tree of `nodes` candidates."""
        # Such a tree has fewer inner nodes than leaves, and only survivors are leaves too.
        wanted = min(nodes + 1, _MOST_NODES) // (2 if self.survivors_only else 4)
        width = max(self.width, wanted) if self.width_grows else self.width
        children = max(self.children, min(wanted, _MOST_CHILDREN)) if self.children_grow else self.children
        if (width, children) == (self.width, self.children):
            return self
        return replace(self, width=width, children=children, most_offered=max(nodes, width))

    @property
    def offered(self) -> int:
        """The pool's places for each level below the first."""
        scored = self.width * self.children
        return self.width if self.survivors_only else min(scored, self.most_offered or scored)

    def is_worth_more(self, batch: Batch, frontier: Float[Array, "requests width"]) -> Bool[Array, "requests"]:
        """Whether a search may go on below nodes with these log priorities."""
        thresholds = thresholds_of(batch) if self.takes_thresholds else None
        least = self.stop_below if thresholds is None else thresholds.stop_below
        return jnp.exp(frontier).sum(1) >= least

    def is_confident(self, depth: Array | int, best: Float[Array, "requests"]) -> Bool[Array, "requests"]:
        """Whether a search may go on below a depth, given the best log priority there."""
        threshold = jnp.float32(0)
        for checkpoint, least in self.prune:
            threshold += jnp.where(depth == checkpoint, least, 0)
        return jnp.exp(best) >= threshold


class Edges(NamedTuple):
    """The children that a drafter offers under some nodes. `pick_edges` makes them from logits.

    Attributes:
        token: each child's token.
        logprob: the log probability that the target takes the child, once it has reached the node.
        bound: for drawn children only, the best log probability that was left before each draw.
        proposal: for drawn children only, the distribution that they were drawn from.
    """

    token: Int[Array, "*nodes children"]
    logprob: Float[Array, "*nodes children"]
    bound: Float[Array, "*nodes children"] | None = None
    proposal: Proposal | None = None

    def under(self, *nodes: int) -> "Edges":
        """The same edges with other leading axes, such as `(requests, width)` in place of `(rows,)`."""
        return jax.tree.map(lambda values: values.reshape(*nodes, values.shape[-1]), self)


class Frontier(NamedTuple):
    """The nodes of one level that `search` asks a drafter to expand. A request's live ones come first, by `origin`.

    Attributes:
        depth: the nodes' depth. The anchor's children have depth 1.
        size: how many of each request's nodes are live. The edges under the others are ignored.
        token: each node's token.
        origin: its parent's place in the frontier before, or `width` if the node is not live.
        path: the tokens from below the anchor down to the node, padded with -1.
        priority: the log probability that the target reaches the node.
        candidate: the node's place in the pool.
    """

    depth: Int[Array, ""]
    size: Int[Array, "requests"]
    token: Int[Array, "requests width"]
    origin: Int[Array, "requests width"]
    path: Int[Array, "requests width depth"]
    priority: Float[Array, "requests width"]
    candidate: Int[Array, "requests width"]


def search(
    beam: Beam,
    batch: Batch,
    first: Edges | None,
    expand: Callable[[Carry, Frontier], tuple[Edges, Carry]],
    carry: Carry,
    shards: TensorParallel = WHOLE,
    *,
    unroll: Unrolling = "loop",
) -> Pool:
    """Grow a pool level by level: the anchors' children, then the children of each level's best `beam.width` nodes.

    A request's candidates do not depend on the other requests.

    Args:
        beam: the search's settings.
        batch: the batch that `draft` was given, or a `dataclasses.replace` of it. Calibration and the automatic
            budget reach the search through it.
        first: the anchors' children, of shape `[requests, 1, children]`. With None, `expand` gives them too, and must
            take a frontier of any width. A loop then runs them as one more level, which saves compiling it twice.
        expand: takes the carry and a frontier, and returns the frontier's children, of shape
            `[requests, width, children]`, and the next carry. It is traced once, and runs until every request stops.
        carry: any pytree that `expand` needs from level to level, such as the nodes' hidden states.
        shards: the devices that `expand` spreads over, which must all run the same number of levels.
        unroll: keeps the loop out of a GPU's program, at the cost of compiling `expand` once for each level. `all`
            suits an `expand` that costs little more than a test would.
    """
    first_level = beam.width if beam.survivors_only else beam.children

    def descend(frontier: Frontier, edges: Edges, offset: Array | int, places: int) -> tuple[Pool, Frontier]:
        level, reach = _level(beam, batch, frontier, _following_forced(batch, frontier, edges))
        below = _next_frontier(beam, batch, frontier, level, reach)
        if places == level.token.shape[1]:
            return level, below._replace(candidate=offset + below.candidate)
        best, index = _best_of(level, places)
        place = (index[:, None] < below.candidate[..., None]).sum(2, dtype=jnp.int32)
        return best, below._replace(candidate=offset + jnp.minimum(place, places - 1))

    def step(state: tuple[Pool, Frontier, Carry]) -> tuple[Pool, Frontier, Carry]:
        pool, frontier, carry = state
        edges, carry = expand(carry, frontier)
        # The anchors' level is padded like the others, and the next one overwrites that padding.
        offset = jnp.where(frontier.depth > 0, first_level + (frontier.depth - 1) * beam.offered, 0)
        level, frontier = descend(frontier, edges, offset, beam.offered)
        pool = jax.tree.map(lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, offset, 1), pool, level)
        return pool, frontier, carry

    def goes_on(state: tuple[Pool, Frontier, Carry]) -> Array:
        _, frontier, _ = state
        return shards.any(frontier.size > 0)

    def unrolled_step(_: Array, state: tuple[Pool, Frontier, Carry]) -> tuple[Pool, Frontier, Carry]:
        return step(state) if unroll == "all" else lax.cond(goes_on(state), step, lambda state: state, state)

    is_unrolled = unroll != "loop" and mode_of(batch).avoids_loops
    if first is None and not (is_unrolled or beam.draws) and beam.depth > 1 and first_level <= beam.offered:
        unused = _unused_pool(beam, batch, first_level + (beam.depth - 1) * beam.offered)
        pool, _, _ = lax.while_loop(goes_on, step, (unused, _anchors(batch, beam.depth, beam.width), carry))
        return pool

    anchors = _anchors(batch, beam.depth, 1)
    if first is None:
        first, carry = expand(carry, anchors)
    pool, frontier = descend(anchors, first, 0, first_level)
    if beam.depth == 1:
        return pool
    start = (_with_unused_places(pool, (beam.depth - 1) * beam.offered), frontier, carry)
    if is_unrolled:
        pool, _, _ = lax.fori_loop(1, beam.depth, unrolled_step, start, unroll=True)
    else:
        pool, _, _ = lax.while_loop(goes_on, step, start)
    return pool


def _anchors(batch: Batch, max_depth: int, width: int) -> Frontier:
    """The frontier that a search starts from, padded to `width`."""
    requests = batch.room.shape[0]
    zero = jnp.zeros((requests, width), jnp.int32)
    is_live = (batch.room[:, None] > 0) & (jnp.arange(width) == 0)
    return Frontier(
        depth=jnp.int32(0),
        size=(batch.room > 0).astype(jnp.int32),
        token=zero,
        origin=zero,
        path=jnp.full((requests, width, max_depth), -1, jnp.int32),
        priority=jnp.where(is_live, jnp.float32(0), -jnp.inf),
        candidate=zero - 1,
    )


def _unused_pool(beam: Beam, batch: Batch, places: int) -> Pool:
    token = jnp.zeros((len(batch.room), places), jnp.int32)
    zero = token.astype(jnp.float32)
    return AnnotatedPool(token, token - 1, zero - jnp.inf, beam.depth, None if calibration_of(batch) is None else zero)


def _with_unused_places(pool: Pool, places: int) -> Pool:
    def widen(values: Array, fill: float = 0) -> Array:
        later = jnp.full((values.shape[0], places, *values.shape[2:]), fill, values.dtype)
        return jnp.concatenate([values, later], axis=1)

    return replace(jax.tree.map(widen, pool), parent=widen(pool.parent, -1), priority=widen(pool.priority, -jnp.inf))


def _following_forced(batch: Batch, frontier: Frontier, edges: Edges) -> Edges:
    """A token that a grammar forces is its node's only child, so the search goes on from the right text."""
    forced = forced_of(batch)
    if forced is None or edges.proposal is not None:  # a draw must come from its proposal
        return edges
    token = jnp.take(forced, frontier.depth, axis=1, mode="fill", fill_value=-1)[:, None, None]
    only_the_first = jnp.where(jnp.arange(edges.token.shape[2]) == 0, 0, -jnp.inf).astype(edges.logprob.dtype)
    is_forced = token >= 0
    return Edges(jnp.where(is_forced, token, edges.token), jnp.where(is_forced, only_the_first, edges.logprob))


def _level(beam: Beam, batch: Batch, frontier: Frontier, edges: Edges) -> tuple[Pool, Float[Array, "requests nodes"]]:
    """The frontier's children, and the log probability of reaching each. A draw is ranked by its bound instead."""
    requests = frontier.size.shape[0]
    calibration = calibration_of(batch)

    def along_path(logprob: Array) -> Array:
        if calibration is not None:
            logprob = calibrate(logprob, calibration[:, None, None])
        priority = frontier.priority[..., None] + jnp.minimum(logprob, 0) - beam.depth_penalty
        return jnp.where(jnp.isnan(priority), -jnp.inf, priority)

    def for_each_child(values: Array) -> Array:
        return jnp.repeat(values, beam.children, axis=1)

    reach = along_path(edges.logprob)
    # Not even rounding may rank a draw above an earlier one.
    priority = reach if edges.bound is None else lax.cummin(along_path(edges.bound), axis=2)
    level = AnnotatedPool(
        token=edges.token.reshape(requests, -1),
        parent=for_each_child(frontier.candidate),
        priority=priority.reshape(requests, -1),
        max_depth=beam.depth,
        estimate=None if calibration is None else edges.logprob.reshape(requests, -1),
        proposal=jax.tree.map(for_each_child, edges.proposal),
    )
    return level, reach.reshape(requests, -1)


def _best_of(level: Pool, places: int) -> tuple[Pool, Int[Array, "requests {places}"]]:
    """A level's best nodes in their order, and the index of each in the level, which is out of range if unused."""
    best, index = top_k(level.priority, places)
    count = level.token.shape[1]
    index = in_order(jnp.where(best > -jnp.inf, index, count))
    kept = jax.tree.map(lambda values: values[jnp.arange(index.shape[0])[:, None], index], level)
    return replace(kept, priority=jnp.where(index < count, kept.priority, -jnp.inf)), index


def _next_frontier(
    beam: Beam, batch: Batch, above: Frontier, level: Pool, reach: Float[Array, "requests nodes"]
) -> Frontier:
    """The best `beam.width` nodes of a level, for the requests that go on. `candidate` counts within the level."""
    depth = above.depth + 1
    count = level.token.shape[1]
    best, index = top_k(level.priority, beam.width)
    goes_on = (depth < jnp.minimum(batch.room, beam.depth)) & beam.is_worth_more(batch, best)
    goes_on &= beam.is_confident(depth, best[:, 0])
    # In the pool's order, the descendants of any earlier node are neighbours.
    index = in_order(jnp.where(goes_on[:, None] & (best > -jnp.inf), index, count))
    live = index < count
    index = jnp.minimum(index, count - 1)
    token = jnp.take_along_axis(level.token, index, axis=1)
    origin = index // beam.children
    path = jnp.take_along_axis(above.path, origin[..., None], axis=1)
    return Frontier(
        depth=depth,
        size=live.sum(1, dtype=jnp.int32),
        token=token,
        origin=jnp.where(live, origin, beam.width),
        path=jnp.where(jnp.arange(beam.depth) == above.depth, token[..., None], path),
        priority=jnp.where(live, jnp.take_along_axis(reach, index, axis=1), -jnp.inf),
        candidate=index,
    )
