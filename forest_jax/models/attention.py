"""Grouped-query attention over pages and pending rows."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Shaped

from forest_jax.models.architecture import AttentionShape
from forest_jax.models.cache import Capacity
from forest_jax.models.layers import Builder, Linear, RMSNorm
from forest_jax.models.rows import Rows
from forest_jax.models.weights import Part
from pallas_kernels.tree_attention import interleave_kv, tree_attention


class Attention(nnx.Module):
    """It gives this device's term of the output."""

    def __init__(self, builder: Builder, name: str, shape: AttentionShape) -> None:
        assert builder.backends.attention is not None
        self.shape, self.heads, self.kv_heads = shape, builder.local(shape.heads), builder.local(shape.kv_heads)
        self.dtype, self.cache_dtype, self.backend = builder.dtype, builder.cache_dtype, builder.backends.attention
        hidden, width, count = builder.architecture.hidden_size, shape.heads * shape.head_dim, 1 + shape.gated
        stored = Part.whole(f"{name}.q_proj.weight", count * width, hidden)
        queries, *gate = stored.split([width] * count, [shape.heads] * count, groups=shape.heads)
        keys, values = (
            Part.whole(f"{name}.{kind}_proj.weight", shape.kv_heads * shape.head_dim, hidden, heads=shape.kv_heads)
            for kind in "kv"
        )
        self.qkv = Linear(builder, [queries, keys, values, *gate], ("heads", "hidden"), bias=shape.qkv_bias)
        output = Part.whole(f"{name}.o_proj.weight", hidden, width)
        self.output = Linear(builder, [output], ("hidden", "heads"), bias=shape.output_bias)
        self.query_norm, self.key_norm = (
            RMSNorm(builder, f"{name}.{norm}", shape.head_dim) if shape.qk_norm else None
            for norm in ("q_norm", "k_norm")
        )

    def __call__(
        self,
        x: Float[Array, "rows hidden"],
        rows: Rows,
        pages: Shaped[Array, "pages page_size kv_width"],
        buffer: Shaped[Array, "keys kv_width"] | None,
    ) -> tuple[Float[Array, "rows hidden"], Shaped[Array, "keys kv_width"]]:
        heads = self.qkv(x, rows.live).reshape(x.shape[0], -1, self.shape.head_dim)
        queries, keys, values, gate = jnp.split(heads, np.cumsum([self.heads, self.kv_heads, self.kv_heads]), axis=1)
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        pending = interleave_kv(rows.rotate(keys).astype(self.dtype), values.astype(self.dtype))
        pending = lax.bitcast_convert_type(pending, pages.dtype)
        if buffer is not None and rows.earlier is not None:
            pending = buffer.at[rows.earlier.places].set(pending, mode="drop")
        queries, layout = rows.rotate(queries).astype(self.dtype), rows.layout.attention
        mixed = tree_attention(queries, pending, pages, layout, window=self.shape.window, backend=self.backend)
        if self.shape.gated:
            mixed = mixed * jax.nn.sigmoid(gate)
        return self.output(mixed.reshape(x.shape[0], -1), rows.live), pending

    def empty_cache(self, capacity: Capacity) -> Shaped[Array, "pages page_size kv_width"]:
        return self.empty_buffer(capacity.pages, capacity.page_size)

    def empty_buffer(self, *places: int) -> Shaped[Array, "*places kv_width"]:
        return jnp.zeros((*places, 2 * self.kv_heads * self.shape.head_dim), self.cache_dtype)
