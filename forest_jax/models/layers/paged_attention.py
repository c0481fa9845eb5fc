"""The part of an attention layer that meets the cache: how it stores keys and values, and reads them."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from forest_jax.models.architecture import AttentionSpec
from forest_jax.models.cache import Capacity
from forest_jax.models.layers.builder import Builder
from forest_jax.models.layers.rows import Rows
from forest_jax.models.sharding import local_heads
from pallas_kernels import native
from pallas_kernels.tree_attention import int8, interleave_kv, tree_attention
from pallas_kernels.tree_attention.backends import AttentionBackend
from pallas_kernels.tree_attention.layout import Scoring

Queries = Float[Array, "rows heads head_dim"]
KVHeads = Float[Array, "rows kv_heads head_dim"]


_USUAL_KEY_SIZE = 8  # about the largest number in a key that has no outsized channel


@dataclass(frozen=True)
class PagedAttention:
    """One device's attention for a spec. It has no weights, but for the `balance` that a layer may give it."""

    spec: AttentionSpec
    backend: AttentionBackend
    is_native: bool
    dtype: jnp.dtype
    cache_dtype: jnp.dtype
    devices: int
    balance: Float[Array, "kv_heads head_dim"] | None = None

    @classmethod
    def of(cls, builder: Builder, spec: AttentionSpec) -> "PagedAttention":
        backend = builder.backends.attention
        assert backend is not None
        is_native = builder.is_native and backend == "native"
        cache_dtype = jnp.dtype("int8") if builder.kv_dtype == "int8" else builder.cache_dtype
        return cls(spec, backend, is_native, builder.dtype, cache_dtype, builder.tensor_parallel.count)

    @property
    def is_int8(self) -> bool:
        """Whether it stores keys and values in 8 bits."""
        return self.cache_dtype == jnp.int8

    def balanced(self, key_sizes: Float[Array, "#kv_heads head_dim"]) -> "PagedAttention":
        """The same attention, for keys whose channels have about these sizes before they are rotated.

        One huge channel, as from Qwen2's biases, would leave the others of its head no codes. So its size moves from
        the keys to the queries, as in SmoothQuant (Xiao et al.), by a power of two that changes no product.
        """
        sizes = jnp.abs(key_sizes)
        if self.spec.rope:
            half = self.spec.rope.channels // 2
            first, second, rest = jnp.split(sizes, [half, 2 * half], axis=1)
            sizes = jnp.concatenate([jnp.maximum(first, second)] * 2 + [rest], axis=1)  # a rotation mixes each pair
        excess = jnp.maximum(2 * sizes / _USUAL_KEY_SIZE, 1)
        exponent = lax.bitcast_convert_type(excess, jnp.int32) >> 23 << 23
        shape = (local_heads(self.spec.kv_heads, self.devices), self.spec.head_dim)
        return replace(self, balance=jnp.broadcast_to(lax.bitcast_convert_type(exponent, jnp.float32), shape))

    def __call__(
        self,
        queries: Queries,
        pending: Shaped[Array, "keys kv_width"],
        pages: Shaped[Array, "pages page_size kv_width"],
        rows: Rows,
        sinks: Float[Array, "heads"] | None,
    ) -> Queries:
        """Attend to the committed and the pending keys."""
        assert rows.layout is not None
        if self.balance is not None:
            queries *= self.balance.repeat(queries.shape[1] // len(self.balance), axis=0).astype(queries.dtype)
        arrays = (queries, pending, pages, rows.layout.for_layer(is_windowed=self.spec.window is not None))
        scale = self.spec.head_dim**-0.5 if self.spec.scale is None else self.spec.scale
        scoring = Scoring(scale, self.spec.window, self.spec.soft_cap)
        if self.is_native:
            return native.attend(*arrays, scoring, sinks, self.dtype)
        return tree_attention(*arrays, **scoring._asdict(), sinks=sinks, backend=self.backend)

    def split_natively(
        self, projected: Float[Array, "rows width"], norms: tuple[Array, Array, float] | None, rows: Rows
    ) -> tuple[Queries, Shaped[Array, "rows kv_width"]]:
        """Normalise and rotate the heads, and make `cache_rows`, in one kernel that skips the padding."""
        queries, pending = native.split_heads(
            projected,
            rows.rotation,
            norms,
            rows.live,
            heads=local_heads(self.spec.heads, self.devices),
            kv_heads=local_heads(self.spec.kv_heads, self.devices),
            head_dim=self.spec.head_dim,
            dtype=self.dtype,
        )
        return queries, self._stored(pending)

    def cache_rows(self, keys: KVHeads, values: KVHeads) -> Shaped[Array, "rows kv_width"]:
        """Keys and values in the form that the cache holds."""
        return self._stored(interleave_kv(keys, values))

    def empty_cache(self, capacity: Capacity) -> Shaped[Array, "pages page_size kv_width"]:
        """One device's pages."""
        pool = capacity.windows if self.spec.window and capacity.windows else capacity
        return self.empty_buffer(pool.pages, capacity.page_size)

    def empty_buffer(self, *places: int) -> Shaped[Array, "*places kv_width"]:
        """Zeros in the form that the cache holds, with these leading axes."""
        kv_heads = local_heads(self.spec.kv_heads, self.devices)
        width = 2 * kv_heads * self.spec.head_dim
        if self.is_int8:
            width = int8.row_width(kv_heads, self.spec.head_dim, self.backend)
        return jnp.zeros((*places, width), self.cache_dtype)

    def _stored(self, rows: Shaped[Array, "rows numbers"]) -> Shaped[Array, "rows kv_width"]:
        """Pending rows take this form too, so that the rows of a tree see each other as they will be stored."""
        if not self.is_int8:
            return lax.bitcast_convert_type(rows, self.cache_dtype)
        rows = lax.bitcast_convert_type(rows, self.dtype)
        if self.balance is not None:
            rows *= jnp.concatenate([1 / self.balance, jnp.ones_like(self.balance)], axis=1).ravel().astype(self.dtype)
        return int8.quantize(rows, self.spec.head_dim, self.backend)
