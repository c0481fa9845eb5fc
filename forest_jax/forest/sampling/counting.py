"""From lists of tokens to a value for each column of the logits: counts for the penalties, and sums for a bias."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from forest_jax.forest.tensor_parallel import TensorParallel

_BASE = 256


def local_columns(tokens: Int[Array, "*shape"], columns: int, shards: TensorParallel) -> Int[Array, "*shape"]:
    """Each token's place among this device's `columns`. It is past them for a token of another device, and for -1."""
    column = tokens - shards.index * columns
    return jnp.where(column >= 0, column, columns)


def count_in_rows(texts: Int[Array, "rows length"], tokens: Int[Array, "#rows tokens"]) -> Float[Array, "rows tokens"]:
    """How often each row's text has each of its tokens. It compares all pairs, so one of the two should be short."""
    return (texts[..., None] == tokens[:, None]).sum(1, dtype=jnp.float32)


def count_in_texts(texts: Int[Array, "texts context"], columns: int) -> Float[Array, "texts {columns}"]:
    """How often each text has each token below `columns`."""
    return sum_by_token(texts, None, columns)


def sum_by_token(
    texts: Int[Array, "texts context"], weights: Float[Array, "texts context"] | None, columns: int
) -> Float[Array, "texts {columns}"]:
    """The sum of the weights of each token below `columns` in each text. Without `weights`, each is 1."""
    return lax.platform_dependent(
        texts,
        weights,
        tpu=functools.partial(sum_by_product, columns=columns),
        default=functools.partial(sum_by_scatter, columns=columns),
    )


def sum_by_scatter(
    texts: Int[Array, "texts context"], weights: Float[Array, "texts context"] | None, columns: int
) -> Float[Array, "texts {columns}"]:
    """`sum_by_token` for a CPU or a GPU."""
    sums = jnp.zeros((texts.shape[0], columns), jnp.float32)
    return sums.at[jnp.arange(texts.shape[0])[:, None], texts].add(1 if weights is None else weights, mode="drop")


def sum_by_product(
    texts: Int[Array, "texts context"], weights: Float[Array, "texts context"] | None, columns: int
) -> Float[Array, "texts {columns}"]:
    """`sum_by_token` from the tokens' two digits. A TPU's compiler takes many seconds over each scatter."""
    high_digit, low_digit = jnp.divmod(texts, _BASE)
    high = jax.nn.one_hot(high_digit, -(-columns // _BASE), dtype=jnp.bfloat16)
    low = jax.nn.one_hot(low_digit, _BASE, dtype=jnp.bfloat16)
    if weights is None:
        sums = jnp.einsum("nth,ntl->nhl", high, low, preferred_element_type=jnp.float32)
    else:
        sums = jnp.einsum("nth,ntl->nhl", high, low * weights[..., None], precision=lax.Precision.HIGHEST)
    return sums.reshape(texts.shape[0], -1)[:, :columns]
