"""A block drafter's weights, and the scores that they give."""

from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from forest_jax.drafters.block.backbone import Backbone
from forest_jax.drafters.block.config import BlockShape
from forest_jax.drafters.block.heads import Markov, build_head, by_token
from forest_jax.forest.shards import Shards
from forest_jax.models.layers import Builder, Linear
from forest_jax.models.weights import Part


class BlockModel(nnx.Module):
    """What the checkpoint holds. The logits' columns are split over `vocabulary`, even if the layers are not."""

    def __init__(self, builder: Builder, shape: BlockShape, vocabulary: Shards) -> None:
        self.shape, self.backends, hidden = shape, builder.backends, shape.body.hidden_size
        self.backbone = Backbone(builder, shape)
        builder, (has_embedding, has_output) = replace(builder, shards=vocabulary), shape.own_tables
        self.head = build_head(builder, shape)

        def table(name: str, tokens: int) -> Linear:
            return by_token(builder, f"{name}.weight", tokens, hidden, split=True)

        self.embedding = table("embed_tokens", shape.body.vocab_size) if has_embedding else None
        self.output = table("lm_head", shape.draft_vocab_size) if has_output else None
        reduced, offsets = shape.draft_vocab_size < shape.body.vocab_size, Part.whole("d2t", shape.draft_vocab_size)
        self.token_offsets = builder.parameter([offsets], "whole", dtype=jnp.dtype("int32")) if reduced else None
        inputs = shape.confidence_inputs
        self.confidence = Linear.whole(builder, "confidence_head.proj", 1, inputs, bias=True) if inputs else None

    def token_of(self, column: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """The target's token for a column of the logits."""
        return column if self.token_offsets is None else column + self.token_offsets.get_value()[column]

    def confidence_logit(
        self, normed: Float[Array, "nodes hidden"], parent: Int[Array, "nodes"]
    ) -> Float[Array, "nodes"]:
        """DSpark's estimate that the draft after this parent is accepted."""
        assert self.confidence is not None
        if isinstance(self.head, Markov) and self.confidence.inputs > normed.shape[1]:
            normed = jnp.concatenate([normed, self.head.previous.lookup(parent)], axis=1)
        return self.confidence(normed, jnp.int32(parent.shape[0]))[:, 0]
