"""Picks tokens, for the target and the drafters alike: the logits processors, then noise, then the best score."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from forest_jax.config.sections import MAX_LOGPROBS, SamplingParams
from forest_jax.forest.batch import Batch, Sampling, mode_of
from forest_jax.forest.packing import Forest, candidate_paths
from forest_jax.forest.sampling.processors import changes_choice, process
from forest_jax.forest.sampling.step import Exact, Rows
from forest_jax.forest.tensor_parallel import WHOLE, TensorParallel

NO_TOKEN = -1

Picked = TypeVar("Picked")


class Logprobs(NamedTuple):
    """The target's own log probabilities, before penalties and temperature."""

    chosen: Float[Array, "*rows"]
    top_tokens: Int[Array, "*rows top"]
    top_values: Float[Array, "*rows top"]


def is_greedy(params: SamplingParams) -> bool:
    """Whether a request can be served by a program that only takes the best logit, and knows no salts."""
    settings = Sampling.of(params, seed=(0, 0))
    return not (changes_choice(settings) or settings.wants_logprobs or params.cache_salt)


def select(
    pick: Callable[[Float[Array, "rows tokens"]], Picked],
    logits: Float[Array, "rows tokens"],
    batch: Batch,
    request: Int[Array, "rows"],
    path: Int[Array, "rows depth"],
    shortlist: Int[Array, "rows tokens"] | None = None,
    shards: TensorParallel = WHOLE,
    *,
    noisy: bool = True,
    exact: Exact = "kept",
) -> Picked:
    """Apply `pick` to scores whose argmax is the next token. They are in the logits' units, `-inf` if filtered.

    Args:
        pick: reduces the scores. It runs inside the branches, so that greedy rounds never copy their logits.
        logits: for the token that follows a request's text and then `path`.
        batch: the requests.
        request: each row's index in the batch.
        path: the candidates between the anchor and that token, in any order, padded with -1.
        shortlist: the token of each column, if the columns are not the whole vocabulary.
        shards: the devices that share the vocabulary's columns.
        noisy: if false, the scores are those before the noise.
        exact: what must be right even where a cut is costly to find.
    """
    if mode_of(batch).greedy:
        return pick(logits)
    settings = jax.tree.map(lambda values: values[request], batch.sampling)
    rows = Rows(batch, request, settings, path, shortlist, shards, exact)

    def processed() -> Picked:
        scores = process(logits, rows)
        return pick(rows.with_noise(scores) if noisy else scores)

    return lax.cond(shards.any(changes_choice(settings)), processed, lambda: pick(logits))


def choose(
    logits: Float[Array, "rows vocabulary"],
    batch: Batch,
    request: Int[Array, "rows"],
    path: Int[Array, "rows depth"],
    shards: TensorParallel = WHOLE,
) -> Int[Array, "rows"]:
    """The target's token at each row, or `NO_TOKEN` where its logits are not finite."""

    def best_token(scores: Array) -> Array:
        _, token = shards.top_k(scores, 1)
        return token[:, 0]

    token = select(best_token, logits, batch, request, path, shards=shards, exact="winner")
    return checked(token.astype(jnp.int32), logits, shards)


def choose_along_paths(
    logits: Float[Array, "rows vocabulary"], batch: Batch, forest: Forest, shards: TensorParallel
) -> Int[Array, "rows"]:
    """`choose` at only the rows that acceptance reaches, one depth after another. The others get `NO_TOKEN`."""
    rows = logits.shape[0]
    paths = candidate_paths(forest, forest.scored_rows)
    request = jnp.arange(len(forest.anchor))

    def descend(walk: tuple[Array, Array]) -> tuple[Array, Array]:
        row, choices = walk
        token = choose(logits[row], batch, request, paths[row], shards)
        is_taken = (row[:, None] >= 0) & (forest.parent == row[:, None]) & (forest.token == token[:, None])
        child = jnp.where(is_taken.any(1), is_taken.argmax(1), -1).astype(jnp.int32)
        return child, choices.at[jnp.where(row >= 0, row, rows)].set(token, mode="drop")

    def goes_on(walk: tuple[Array, Array]) -> Array:
        row, _ = walk
        return shards.any(row >= 0)

    _, choices = lax.while_loop(goes_on, descend, (forest.anchor, jnp.full(rows, NO_TOKEN, jnp.int32)))
    return choices


def checked(
    token: Int[Array, "rows"], logits: Float[Array, "rows vocabulary"], shards: TensorParallel
) -> Int[Array, "rows"]:
    """`NO_TOKEN` in place of a token that came from logits that are not finite."""
    is_faulty = ~jnp.isfinite(logits).all(1)
    faulty_devices = shards.sum(is_faulty.astype(jnp.int32))
    return jnp.where(faulty_devices == 0, token, NO_TOKEN)


def logprobs_of(
    logits: Float[Array, "rows vocabulary"], choices: Int[Array, "rows"], shards: TensorParallel
) -> Logprobs:
    """Log probabilities of the chosen and the likeliest tokens at every row."""
    values, tokens = shards.top_k(logits, min(MAX_LOGPROBS, logits.shape[1] * shards.count))
    normaliser = values[:, 0] + jnp.log(shards.sum(jnp.exp(logits - values[:, :1]).sum(1)))
    chosen = shards.take(logits, choices[:, None])[:, 0]
    return Logprobs(chosen - normaliser, tokens.astype(jnp.int32), values - normaliser[:, None])


def logprobs(
    logits: Float[Array, "scored vocabulary"],
    choices: Int[Array, "scored"],
    on_path: Int[Array, "requests width"],
    sampling: Sampling,
    shards: TensorParallel = WHOLE,
) -> Logprobs:
    """Log probabilities of the chosen and the likeliest tokens at the rows `on_path`; zeros if nobody wants them."""
    top = min(MAX_LOGPROBS, logits.shape[1] * shards.count)

    def compute() -> Logprobs:
        if on_path.size >= len(choices):
            return jax.tree.map(lambda values: values[on_path], logprobs_of(logits, choices, shards))
        found = logprobs_of(logits[on_path.ravel()], choices[on_path.ravel()], shards)
        return jax.tree.map(lambda values: values.reshape(*on_path.shape, *values.shape[1:]), found)

    blank = Logprobs(
        chosen=jnp.zeros(on_path.shape, jnp.float32),
        top_tokens=jnp.zeros((*on_path.shape, top), jnp.int32),
        top_values=jnp.zeros((*on_path.shape, top), jnp.float32),
    )
    return lax.cond(shards.any(sampling.wants_logprobs), compute, lambda: blank)
