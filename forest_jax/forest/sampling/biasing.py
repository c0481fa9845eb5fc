"""What a request's lists of tokens do to logits: `logit_bias`, and the stop tokens that `min_tokens` bans."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from forest_jax.forest.batch import Batch, TokenLists
from forest_jax.forest.sampling.counting import count_in_rows, count_in_texts, local_columns, sum_by_token
from forest_jax.forest.tensor_parallel import TensorParallel


def bias_of_columns(
    lists: TokenLists,
    request: Int[Array, "rows"],
    columns: int,
    shortlist: Int[Array, "rows columns"] | None,
    shards: TensorParallel,
) -> Float[Array, "rows columns"]:
    """Each row's bias for the tokens of a shortlist, or else for this device's columns of the vocabulary."""
    if shortlist is None:
        return sum_by_token(local_columns(lists.biased, columns, shards), lists.bias, columns)[request]
    is_biased = lists.biased[request, :, None] == shortlist[:, None]
    return jnp.where(is_biased, lists.bias[request, :, None], 0).sum(1)


def stops_among_columns(
    lists: TokenLists,
    request: Int[Array, "rows"],
    columns: int,
    shortlist: Int[Array, "rows columns"] | None,
    shards: TensorParallel,
) -> Bool[Array, "rows columns"]:
    """Which of the same columns would end each row's request."""
    if shortlist is None:
        return (count_in_texts(local_columns(lists.stop_ids, columns, shards), columns) > 0)[request]
    return count_in_rows(lists.stop_ids[request], shortlist) > 0


class Shortlist(NamedTuple):
    """A drafter's best columns under the bias, best first. `logits` lack the bias, which the processors will add."""

    logits: Float[Array, "rows count"]
    column: Int[Array, "rows count"]
    biased_logits: Float[Array, "rows count"]


def best_under_bias(
    logits: Float[Array, "rows columns"],
    count: int,
    batch: Batch | None,
    request: Int[Array, "rows"],
    token_of: Callable[[Array], Array],
    vocab_size: int,
    shards: TensorParallel,
) -> Shortlist:
    """Cut a drafter's logits to a shortlist that holds the tokens which a bias favours.

    `token_of` maps the columns to the target's tokens, of which there are `vocab_size`.
    """

    def unbiased() -> Shortlist:
        best, column = shards.top_k(logits, count)
        return Shortlist(best, column, best)

    if batch is None or (lists := batch.sampling.lists) is None:
        return unbiased()

    def biased() -> Shortlist:
        of_tokens = sum_by_token(jnp.where(lists.biased < 0, vocab_size, lists.biased), lists.bias, vocab_size)
        of_columns = jnp.take(of_tokens, token_of(shards.columns(logits)), axis=1, mode="fill", fill_value=0)
        best, column = shards.top_k(logits + of_columns[request], count)
        return Shortlist(jnp.where(best > -jnp.inf, shards.take(logits, column), best), column, best)

    return lax.cond(shards.any(lists.biased[:, 0] >= 0), biased, unbiased)
