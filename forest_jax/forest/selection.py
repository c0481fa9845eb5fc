"""The best few of many scores, without sorting them all."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int


def top_k(scores: Float[Array, "rows columns"], k: int) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """`lax.top_k`, padded with `-inf` if there are fewer than k columns."""
    padded = jnp.pad(scores, ((0, 0), (0, max(k - scores.shape[1], 0))), constant_values=-jnp.inf)
    # If a later slice merges into the result, XLA on CPU no longer sees a top-k, and sorts the whole row.
    values, columns = lax.optimization_barrier(lax.top_k(padded, k))
    return values, jnp.minimum(columns, scores.shape[1] - 1)


def argmax(scores: Float[Array, "rows columns"]) -> Int[Array, "rows"]:
    """The first best column. Two float reductions take a quarter of the time of XLA's own argmax on CPU."""
    column = jnp.arange(scores.shape[1], dtype=jnp.float32)
    return jnp.where(scores == scores.max(1, keepdims=True), column, column[-1]).min(1).astype(jnp.int32)
