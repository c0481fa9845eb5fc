"""Applies the tokens that a grammar or a caller's constraint allows, at every node under its own path."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from forest_jax.forest.tensor_parallel import TensorParallel
from pallas_kernels.tree_attention.layout import MASKED

_BITS = 32


class Masks(NamedTuple):
    """The different masks of a round, with a bit for each token and the lowest first, and which one each row has."""

    words: UInt32[Array, "masks words"]
    of_row: Int[Array, "*replicas scored"]


def constrain(
    logits: Float[Array, "scored columns"], masks: Masks, shards: TensorParallel
) -> Float[Array, "scored columns"]:
    """Mask the forbidden tokens. A row that allows none turns NaN, which fails its request if it is reached."""
    rows, columns = logits.shape
    words = masks.words[masks.of_row]
    bits = (words[..., None] >> jnp.arange(_BITS, dtype=jnp.uint32)) & 1
    past_vocabulary = max(columns * shards.count - _BITS * words.shape[1], 0)
    allowed = jnp.pad(bits.reshape(rows, -1) > 0, ((0, 0), (0, past_vocabulary)))
    allowed_here = jax.lax.dynamic_slice_in_dim(allowed, shards.index * columns, columns, axis=1)
    return jnp.where(words.any(1, keepdims=True), jnp.where(allowed_here, logits, MASKED), jnp.nan)
