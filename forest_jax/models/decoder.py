"""The Llama, Qwen2 and Qwen3 decoder. One read-only forward serves prefill, decoding, verifying and drafting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from forest_jax.models.architecture import Architecture
from forest_jax.models.cache import Capacity, KVCache, Pending
from forest_jax.models.layers import MLP, Builder, Linear, RMSNorm
from pallas_kernels.tree_attention import TreeLayout, interleave_kv, tree_attention


class _Rows(NamedTuple):
    """What every layer needs to know about the rows of one forward."""

    layout: TreeLayout
    cos: Float[Array, "rows 1 half"]
    sin: Float[Array, "rows 1 half"]
    key_rows: Int[Array, "rows"] | None

    @property
    def live(self) -> Int[Array, ""]:
        return self.layout.query_offsets[-1]

    def rotate(self, x: Float[Array, "rows heads head_dim"]) -> Float[Array, "rows heads head_dim"]:
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * self.cos - second * self.sin, second * self.cos + first * self.sin], axis=-1)


def _rotation(
    position: Int[Array, "rows"], shape: Architecture
) -> tuple[Float[Array, "rows 1 half"], Float[Array, "rows 1 half"]]:
    def turn(angle: Array) -> tuple[Array, Array]:
        return jnp.cos(angle), jnp.sin(angle)

    # Only a loop keeps XLA on CPU from computing the sines again for every head of every layer.
    angle = position[:, None, None] * shape.rope.frequencies(shape.head_dim)
    return lax.platform_dependent(angle, cpu=lambda angle: lax.map(turn, angle), default=turn)


class Attention(nnx.Module):
    """Grouped-query attention over pages and pending rows."""

    def __init__(self, builder: Builder, name: str, shape: Architecture, window: int | None) -> None:
        self.shape, self.window = shape, window
        self.dtype, self.backend = builder.dtype, builder.backends.attention
        width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        projections = {f"{name}.q_proj": width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.qkv = Linear(builder, shape.hidden_size, projections, bias=shape.qkv_bias)
        self.output = Linear(builder, width, {f"{name}.o_proj": shape.hidden_size}, bias=shape.output_bias)
        self.query_norm, self.key_norm = (
            RMSNorm(builder, f"{name}.{norm}", shape.head_dim, shape.norm_epsilon) if shape.qk_norm else None
            for norm in ("q_norm", "k_norm")
        )

    def __call__(
        self,
        x: Float[Array, "rows hidden"],
        rows: _Rows,
        pages: Shaped[Array, "pages page_size kv_width"],
        earlier: Shaped[Array, "keys kv_width"] | None,
    ) -> tuple[Float[Array, "rows hidden"], Shaped[Array, "keys kv_width"]]:
        heads = self.qkv(x, rows.live).reshape(x.shape[0], -1, self.shape.head_dim)
        queries, keys, values = jnp.split(heads, [self.shape.heads, self.shape.heads + self.shape.kv_heads], axis=1)
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        pending = interleave_kv(rows.rotate(keys).astype(self.dtype), values.astype(self.dtype))
        pending = lax.bitcast_convert_type(pending, pages.dtype)
        if earlier is not None:
            pending = earlier.at[rows.key_rows].set(pending, mode="drop")
        queries = rows.rotate(queries).astype(self.dtype)
        mixed = tree_attention(queries, pending, pages, rows.layout, window=self.window, backend=self.backend)
        return self.output(mixed.reshape(x.shape[0], -1), rows.live), pending


class Block(nnx.Module):
    """One pre-norm layer."""

    def __init__(self, builder: Builder, name: str, shape: Architecture, window: int | None) -> None:
        self.attention_norm = RMSNorm(builder, f"{name}.input_layernorm", shape.hidden_size, shape.norm_epsilon)
        self.attention = Attention(builder, f"{name}.self_attn", shape, window)
        self.mlp_norm = RMSNorm(builder, f"{name}.post_attention_layernorm", shape.hidden_size, shape.norm_epsilon)
        self.mlp = MLP(builder, f"{name}.mlp", shape.hidden_size, shape.mlp_size, bias=shape.mlp_bias)

    @jax.jit  # so that equal layers are traced once
    def __call__(
        self,
        x: Float[Array, "rows hidden"],
        rows: _Rows,
        pages: Shaped[Array, "pages page_size kv_width"],
        earlier: Shaped[Array, "keys kv_width"] | None,
    ) -> tuple[Float[Array, "rows hidden"], Shaped[Array, "keys kv_width"]]:
        attended, pending = self.attention(self.attention_norm(x), rows, pages, earlier)
        x += attended
        return x + self.mlp(self.mlp_norm(x), rows.live), pending


class Decoder(nnx.Module):
    """A causal language model."""

    def __init__(self, builder: Builder, shape: Architecture) -> None:
        self.architecture, self.dtype, self.backends = shape, builder.dtype, builder.backends
        self.embedding = Linear(builder, shape.hidden_size, {"model.embed_tokens": shape.vocab_size})
        self.blocks = nnx.List(
            [Block(builder, f"model.layers.{index}", shape, window) for index, window in enumerate(shape.windows)]
        )
        self.norm = RMSNorm(builder, "model.norm", shape.hidden_size, shape.norm_epsilon)
        self.head = None if shape.tied_head else Linear(builder, shape.hidden_size, {"lm_head": shape.vocab_size})

    def __call__(
        self,
        tokens: Int[Array, "rows"],
        layout: TreeLayout,
        cache: KVCache,
        earlier: Pending | None = None,
        key_rows: Int[Array, "rows"] | None = None,
    ) -> tuple[Float[Array, "rows hidden"], Pending]:
        """Hidden states before the final norm, and each layer's pending keys and values.

        The pending keys are the rows' own, unless `earlier` gives a larger buffer (from `empty_pending`), in which
        the rows' keys then go to `key_rows`.
        """
        cos, sin = _rotation(layout.query_position, self.architecture)
        x, rows, pending = self.embedding.lookup(tokens), _Rows(layout, cos, sin, key_rows), []
        for index, (block, pages) in enumerate(zip(self.blocks, cache.layers, strict=True)):
            x, keys = block(x, rows, pages, None if earlier is None else earlier[index])
            pending.append(keys)
        return x, tuple(pending)

    def logits(
        self, hidden: Float[Array, "rows hidden"], live_rows: Int[Array, ""], vocab_size: int
    ) -> Float[Array, "rows vocabulary"]:
        """Logits of the first `vocab_size` tokens, which leaves out the padding of the vocabulary."""
        return (self.embedding if self.head is None else self.head)(self.norm(hidden), live_rows, vocab_size)

    def empty_cache(self, capacity: Capacity) -> KVCache:
        """Pages for every layer."""
        return KVCache(self._zeros(capacity.pages, capacity.page_size))

    def empty_pending(self, keys: int) -> Pending:
        """A buffer for the keys of several forwards."""
        return self._zeros(keys)

    def _zeros(self, *leading: int) -> tuple[Array, ...]:
        # XLA's CPU back end rewrites a whole 16-bit float array to update one row, but not an integer one.
        as_bits = self.dtype.itemsize == 2 and self.backends.attention in ("native", "reference")
        shape = (*leading, self.architecture.kv_width)
        return tuple(jnp.zeros(shape, jnp.uint16 if as_bits else self.dtype) for _ in self.blocks)
