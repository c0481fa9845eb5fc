"""The target's log probabilities of the tokens in prompts."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from forest_jax.forest.batch import Batch
from forest_jax.forest.packing import Forest
from forest_jax.forest.sampling.sampler import Logprobs, logprobs_of
from forest_jax.models.decoder import Decoder

_BLOCK = 128  # rows whose logits are held at once, however long a chunk is


def score_prompts(
    decoder: Decoder, hidden: Float[Array, "rows hidden"], batch: Batch, chunks: Forest, vocab_size: int
) -> Logprobs:
    """For each row of the chunks, the log probability of the next token of its text, and the likeliest tokens."""
    rows = len(chunks.token)
    size = min(_BLOCK, rows)
    following = batch.text[chunks.request, chunks.position + 1]

    def of_block(first: Array) -> Logprobs:
        row = first + jnp.arange(size)
        live = jnp.clip(chunks.offsets[-1] - first, 0, size)
        return logprobs_of(decoder.logits(hidden[row], live, vocab_size), following[row], decoder.tensor_parallel)

    blocks = lax.map(of_block, jnp.arange(0, rows, size, dtype=jnp.int32))
    return jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:])[:rows], blocks)
