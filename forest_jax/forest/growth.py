"""The growth of Request Forest: all requests' candidates compete for one budget."""

import functools
import math
import numbers
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from forest_jax.forest.selection import top_k
from forest_jax.forest.subtypes import HasPrivateSubtype, private_subtype
from pallas_kernels.checks import check_array
from pallas_kernels.explicit_axes import replicated


class Proposal(NamedTuple):
    """The exact distribution that a node's children were drawn from. Unused places have the token -1."""

    token: Int[Array, "*nodes support"]
    probability: Float[Array, "*nodes support"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pool(metaclass=HasPrivateSubtype):
    """The candidates that a drafter offers.

    Attributes:
        token: the candidate's token. Siblings should differ, since a duplicate wastes budget.
        parent: an earlier candidate of the same request, or -1 for the anchor. With any other, it is never chosen.
        priority: log probability that the whole path is accepted; `-inf` marks an unused place.
        max_depth: no deeper candidate is chosen. The anchor's children have depth 1.
    """

    token: Int[Array, "requests candidates"]
    parent: Int[Array, "requests candidates"]
    priority: Float[Array, "requests candidates"]
    max_depth: int = field(metadata={"static": True})

    @property
    def depth(self) -> Int[Array, "requests candidates"]:
        """Each candidate's depth below its anchor."""
        pool = replicated(self)
        _, depth = _along_paths(pool, pool.priority)
        return depth


@private_subtype
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AnnotatedPool(Pool):
    """A pool with what the built-in drafters tell calibration, recursive rejection and the automatic budget.

    Attributes:
        estimate: under `drafter.calibrate`, the drafter's own log probability for the last edge of the path, or NaN.
        proposal: under recursive rejection, what the candidate and its siblings were drawn from.
        levels: how deep the costly part of a drafter went, if that is not the deepest candidate's depth.
    """

    estimate: Float[Array, "requests candidates"] | None = None
    proposal: Proposal | None = None
    levels: Int[Array, "requests"] | None = None


def check_pool(pool: Pool, name: str = "pool", requests: int | str = "requests") -> None:
    """Raise a `ValueError` that names the field, unless this is a pool whose arrays agree."""
    if not isinstance(pool, Pool):
        raise ValueError(f"{name} is a {type(pool).__name__}, not a Pool")
    check_array(f"{name}.token", pool.token, [requests, "candidates"], int)
    check_array(f"{name}.parent", pool.parent, pool.token.shape, int)
    check_array(f"{name}.priority", pool.priority, pool.token.shape)


@functools.partial(jax.jit, static_argnames=("budget", "shared", "branching", "threshold"))
def grow(
    pool: Pool,
    budget: int,
    room: Int[Array, "requests"] | None = None,
    *,
    shared: bool = True,
    branching: bool = True,
    threshold: float = 0.0,
) -> Bool[Array, "requests candidates"]:
    """Choose at most `budget` candidates, each with its ancestors, for the highest total probability.

    Args:
        pool: the candidates.
        budget: nodes over all requests, anchors not counted.
        room: the greatest depth that each request can use; 0 leaves it out.
        shared: if false, the requests get equal quotas.
        branching: if false, a node keeps only its best child, which makes chains.
        threshold: no candidate is chosen whose path is less likely than this, even if budget is left.

    Raises:
        ValueError: an array has the wrong shape or dtype, or a number is out of range.
    """
    check_pool(pool)
    if not isinstance(budget, numbers.Integral) or budget < 0:
        raise ValueError(f"budget must be an integer from 0, not {budget!r}")
    if not threshold >= 0:
        raise ValueError(f"threshold is a probability, and cannot be {threshold}")
    requests = pool.token.shape[0]
    if room is None:
        room = jnp.full(requests, pool.max_depth)
    check_array("room", room, [requests], int)
    pool, room = replicated((pool, room))
    priority, _ = rank(pool, room, branching=branching, threshold=threshold)
    return choose_best(priority, budget, room, shared=shared)


def rank(
    pool: Pool, room: Int[Array, "requests"], *, branching: bool, threshold: float
) -> tuple[Float[Array, "requests candidates"], Int[Array, "requests candidates"]]:
    """Each candidate's priority, or `-inf` if it may not be chosen, and its depth."""
    # A node that is no part of a tree could reach into another request's rows.
    in_tree = (pool.parent >= -1) & (pool.parent < jnp.arange(pool.parent.shape[1]))
    priority = jnp.where(in_tree & ~jnp.isnan(pool.priority), pool.priority, -jnp.inf)
    if not branching:
        priority = jnp.where(jax.vmap(_is_best_sibling)(pool.parent, priority), priority, -jnp.inf)
    priority, depth = _along_paths(pool, priority)
    allowed = depth <= jnp.minimum(room, pool.max_depth)[:, None]
    if threshold:
        allowed &= priority >= math.log(threshold)
    return jnp.where(allowed, priority, -jnp.inf), depth


def choose_best(
    priority: Float[Array, "requests candidates"],
    budget: int,
    room: Int[Array, "requests"],
    *,
    shared: bool,
    most: Int[Array, "#requests"] | None = None,
) -> Bool[Array, "requests candidates"]:
    """The candidates that the budget admits. `most` lowers the shared budget, or each request's quota."""
    if shared:
        quota = jnp.array([budget]) if most is None else most
        return _best(priority.reshape(1, -1), quota, budget).reshape(priority.shape)
    share, left_over = jnp.divmod(budget, jnp.maximum((room > 0).sum(), 1))
    quota = share + (jnp.cumsum(room > 0) <= left_over)
    if most is not None:
        quota = jnp.minimum(quota, most)
    return _best(priority, quota, budget)


def chance_of(priority: Float[Array, "*nodes"]) -> Float[Array, "*nodes"]:
    """The probability that a priority stands for. A drafter's rounding cannot take it above 1."""
    return jnp.exp(jnp.minimum(priority, 0))


def _along_paths(
    pool: Pool, priority: Float[Array, "requests candidates"]
) -> tuple[Float[Array, "requests candidates"], Int[Array, "requests candidates"]]:
    """Cap each priority by its ancestors', whatever the drafter's rounding, and find each depth."""
    ancestor = pool.parent
    depth = jnp.ones_like(pool.parent)
    for _ in range(pool.max_depth.bit_length()):  # each step doubles the stretch of path that is covered
        above = functools.partial(jnp.take_along_axis, indices=jnp.maximum(ancestor, 0), axis=1)
        priority = jnp.where(ancestor < 0, priority, jnp.minimum(priority, above(priority)))
        depth = jnp.where(ancestor < 0, depth, depth + above(depth))
        ancestor = jnp.where(ancestor < 0, ancestor, above(ancestor))
    return priority, depth


def _is_best_sibling(
    parent: Int[Array, "candidates"], priority: Float[Array, "candidates"]
) -> Bool[Array, "candidates"]:
    count = parent.shape[0]
    family = parent + 1
    index = jnp.arange(count)
    best = jax.ops.segment_max(priority, family, count + 1)[family]
    first_best = jax.ops.segment_min(jnp.where(priority == best, index, count), family, count + 1)[family]
    return first_best == index


def _best(priority: Float[Array, "groups size"], quota: Int[Array, "groups"], most: int) -> Bool[Array, "groups size"]:
    """Each group's `quota` best. Ties go to the lower index, and so to the parent, on every device."""
    most = min(most, priority.shape[1])
    if most == 0:
        return jnp.zeros(priority.shape, bool)
    quota = jnp.minimum(quota, most)[:, None]
    highest, _ = top_k(priority, most)
    threshold = jnp.take_along_axis(highest, jnp.maximum(quota - 1, 0), axis=1)
    above = priority > threshold
    tied = priority == threshold
    admitted = jnp.cumsum(tied, axis=1) <= quota - above.sum(1, keepdims=True)
    return (above | (tied & admitted)) & (priority > -jnp.inf)
