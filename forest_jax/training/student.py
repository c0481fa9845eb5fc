"""The drafter under training. Its weights are a plain mapping from the checkpoint's tensor names to float32 arrays."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from forest_jax.drafters.beam import Beam
from forest_jax.drafters.block.backbone import Backbone
from forest_jax.drafters.block.config import VOCABULARY_TENSORS, BlockShape
from forest_jax.drafters.block.drafter import BlockDrafter, Scoring
from forest_jax.drafters.block.heads import by_token
from forest_jax.drafters.block.model import BlockModel
from forest_jax.forest.shards import WHOLE
from forest_jax.models.attention import Attention
from forest_jax.models.backends import REFERENCE
from forest_jax.models.checkpoint import expected_tensors
from forest_jax.models.layers import Builder
from forest_jax.models.rows import Rows
from forest_jax.models.weights import WeightSpec

Tensors = dict[str, Any]

# Zeros, so that a new sublayer, head or convolution starts by changing nothing.
_SILENT = (
    "bias",
    "o_proj.weight",
    "down_proj.weight",
    "successor_codebook",
    "markov_w2.weight",
    "embed_proj.2.weight",
    ".d.weight",
    "kernel_projection.weight",
)


def initial_tensors(shape: BlockShape, seed: int) -> Tensors:
    """All that can be trained."""
    random, tensors = np.random.default_rng(seed), {}
    for name, size in expected_tensors(
        shape.body, functools.partial(BlockModel, shape=shape, vocabulary=WHOLE)
    ).items():
        if name in VOCABULARY_TENSORS:
            continue
        if name.endswith(_SILENT):
            tensors[name] = np.zeros(size, np.float32)
        elif name.endswith("base_kernel"):
            tensors[name] = np.zeros(size, np.float32)
            tensors[name][:, 0] = 1
        elif len(size) == 1:
            tensors[name] = np.ones(size, np.float32)
        else:
            tensors[name] = random.standard_normal(size, np.float32) * np.float32(size[1] ** -0.5 / 2)
    return tensors


def assemble(tensors: Tensors, shape: BlockShape, dtype: jnp.dtype, vocab_size: int) -> BlockDrafter:
    """The engine's own drafter on these tensors, which include `embed_tokens.weight` and `lm_head.weight`."""

    def fetch(spec: WeightSpec) -> Array:
        return jnp.concatenate([tensors[part.tensor].astype(spec.dtype) for part in spec.parts])

    builder = Builder(fetch, shape.body, dtype, REFERENCE, WHOLE)
    model = BlockModel(builder, replace(shape, own_tables=(False, False)), WHOLE)
    embedding, output = (
        by_token(builder, name, *tensors[name].shape) for name in ("embed_tokens.weight", "lm_head.weight")
    )
    beam, scoring = Beam(shape.depth, 1, 1, 1.0, 0.0), Scoring(head=True, shortlist=0, parents=0, confidence=False)
    return BlockDrafter(model, embedding, output, beam, scoring, vocab_size)


def run_blocks(
    backbone: Backbone,
    embedded: Float[Array, "texts*anchors*rows hidden"],
    taps: Float[Array, "texts length taps*hidden"],
    anchors: Int[Array, "texts anchors"],
) -> Float[Array, "texts*anchors*rows hidden"]:
    """`Backbone` for many blocks of each text at once, each seeing the context before its anchor. Differentiable."""
    shape, (texts, length, _) = backbone.shape, taps.shape
    row, place = jnp.arange(shape.rows), jnp.arange(length)
    positions = anchors[..., None] + row
    rows, context_rows = (Rows.at(each.ravel(), shape.body.rope) for each in (positions, jnp.tile(place, texts)))
    features = backbone.features(taps.reshape(texts * length, -1), context_rows.live)

    def attend(attention: Attention, causal: bool, x: Array) -> Array:
        window = attention.shape.window or jnp.inf
        sees_context = (place < anchors[..., None, None]) & (positions[..., None] - place < window)
        sees_block = (jnp.abs(row[:, None] - row) < window) & ((row <= row[:, None]) | (not causal))
        visible = jnp.concatenate([sees_context, jnp.broadcast_to(sees_block, (*positions.shape, shape.rows))], axis=3)
        block = (heads.reshape(*positions.shape, *heads.shape[1:]) for heads in attention.project(x, rows)[:3])
        context = (
            heads.reshape(texts, length, *heads.shape[1:])
            for heads in attention.keys_and_values(features, context_rows)
        )
        return attention.output(_attend(visible, *block, *context).reshape(x.shape[0], -1), rows.live)

    x = embedded * shape.embedding_scale
    for layer, causal in zip(backbone.layers, shape.causal, strict=True):
        x = layer.apply(x, rows.live, functools.partial(attend, layer.attention, causal))
    return x


def _attend(
    visible: Bool[Array, "texts anchors rows length+rows"], queries: Array, keys: Array, values: Array, *context: Array
) -> Float[Array, "texts anchors rows kv_heads group head_dim"]:
    """Over the text's keys and values, `context`, and then the block's own."""
    queries = queries.reshape(*keys.shape[:4], -1, keys.shape[4]) * keys.shape[4] ** -0.5
    parts = jnp.einsum("tarhgd,tshd->tarhgs", queries, context[0]), jnp.einsum("tarhgd,tashd->tarhgs", queries, keys)
    weights = jax.nn.softmax(jnp.concatenate(parts, axis=5).astype(jnp.float32), where=visible[:, :, :, None, None])
    of_context, of_block = jnp.split(weights.astype(values.dtype), [context[0].shape[1]], axis=5)
    return jnp.einsum("tarhgs,tshd->tarhgd", of_context, context[1]) + jnp.einsum(
        "tarhgs,tashd->tarhgd", of_block, values
    )
