"""A trained drafter's tables of tokens. It may have its own, and its logits may cover only some of the tokens."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from forest_jax.forest.batch import Batch
from forest_jax.forest.sampling.biasing import Shortlist, best_under_bias
from forest_jax.forest.tensor_parallel import WHOLE, TensorParallel
from forest_jax.models.decoder import Decoder
from forest_jax.models.layers.builder import Builder
from forest_jax.models.layers.linear import Linear
from forest_jax.models.loading.weights import Part
from pallas_kernels.tree_attention.layout import MASKED

_SHORTLIST = 128  # of a smaller vocabulary's columns, those that meet the request's settings and noise


class Tables(NamedTuple):
    """Which tables a checkpoint has. `offsets` is `d2t`, which maps the logits' columns to tokens."""

    embedding: bool
    output: bool
    offsets: bool


def by_token(builder: Builder, tensor: str, tokens: int, width: int, *, split: bool = False) -> Linear:
    """A table with a row for each token. One that gives logits is `split` like them; any other is only looked up."""
    builder = builder if split else replace(builder, tensor_parallel=WHOLE)
    return Linear(builder, [Part.whole(tensor, tokens, width)], ("vocabulary", "whole"))


class Vocabulary(nnx.Module):
    """A drafter's embedding and output head, whose logits have `size` columns. A missing table is the target's."""

    def __init__(self, builder: Builder, size: int, own: Tables, embedding: str = "embed_tokens") -> None:
        self.size = size
        body = builder.architecture
        self.target_size = body.vocab_size

        def table(name: str, tokens: int) -> Linear:
            return by_token(builder, f"{name}.weight", tokens, body.hidden_size, split=True)

        self.embedding = table(embedding, body.vocab_size) if own.embedding else None
        self.output = table("lm_head", size) if own.output else None
        offsets = [Part.whole("d2t", size)]
        self.offsets = builder.parameter(offsets, "whole", dtype=jnp.dtype("int32")) if own.offsets else None

    def tables(self, target: Decoder) -> tuple[Linear, Linear]:
        """The embedding and the output head to use."""
        return self.embedding or target.embedding, self.output or target.output

    def token_of(self, column: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """The target's token for a column of the logits."""
        return column if self.offsets is None else column + self.offsets.get_value()[column]

    def columns_needed(self, tensor_parallel: TensorParallel, tokens: int) -> int | None:
        """How many columns cover the target's first `tokens`, or None if all columns must be computed."""
        return tokens if self.offsets is None and tensor_parallel.count == 1 else None

    def mask(
        self, logits: Float[Array, "rows columns"], tensor_parallel: TensorParallel, tokens: int
    ) -> Float[Array, "rows columns"]:
        """Leave out the padding of the columns, and all but the target's first `tokens`."""
        column = tensor_parallel.columns(logits)
        return jnp.where((column < self.size) & (self.token_of(column) < tokens), logits, MASKED)

    def best(
        self,
        logits: Float[Array, "rows columns"],
        count: int,
        batch: Batch | None,
        request: Int[Array, "rows"],
        tensor_parallel: TensorParallel,
    ) -> Shortlist:
        """Each row's likeliest columns, under its request's `logit_bias` if there is a batch."""
        return best_under_bias(logits, count, batch, request, self.token_of, self.target_size, tensor_parallel)

    def listed(
        self,
        logits: Float[Array, "rows columns"],
        batch: Batch,
        request: Int[Array, "rows"],
        tensor_parallel: TensorParallel,
        columns: Int[Array, "rows columns"] | None = None,
    ) -> tuple[Float[Array, "rows tokens"], Int[Array, "rows tokens"] | None, TensorParallel]:
        """The logits, shortlist and devices for `pick_edges`. With `columns`, the logits are a shortlist's."""
        if columns is None and self.offsets is not None:
            logits, columns, _ = self.best(logits, min(_SHORTLIST, self.size), batch, request, tensor_parallel)
        if columns is None:
            return logits, None, tensor_parallel
        return logits, self.token_of(columns), WHOLE
