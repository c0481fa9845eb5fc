"""Small runs of the kernels that only a model calls, at its sizes. Each gives its relative error."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from forest_jax.models.architecture import AttentionSpec
from pallas_kernels import native
from pallas_kernels.choice import random_arrays, relative_error
from pallas_kernels.grouped_matmul.api import grouped_matmul
from pallas_kernels.page_write import write_pages
from pallas_kernels.tree_attention import int8

_FLOAT32 = jnp.dtype("float32")


def write_error(
    backend: Any, spec: AttentionSpec, dtype: jnp.dtype, page_size: int, layers: int, is_int8: bool = False
) -> float:
    """Write a path that crosses into a new page, and one other row. The error is that of the worst number."""
    rows = 20
    kv_width = int8.row_width(spec.kv_heads, spec.head_dim, backend) if is_int8 else 2 * spec.kv_heads * spec.head_dim
    pages, pending = random_arrays(dtype, (4, page_size, kv_width), (layers, rows, kv_width))
    kept = [1, 2, 5, 16, 19]
    page = np.full(rows, len(pages), np.int32)
    offset = np.zeros(rows, np.int32)
    page[kept] = [2, 0, 0, 0, 3]
    offset[kept] = [page_size - 1, 0, 1, 2, 5]
    if is_int8:
        pages, pending = ((32 * values).clip(-128, 127).astype(np.int8) for values in (pages, pending))
    else:
        pending[:, page == len(pages)] = np.nan

    @jax.jit
    def write(pages: jax.Array, pending: jax.Array, page: jax.Array, offset: jax.Array) -> jax.Array:
        return jnp.stack(write_pages([pages] * layers, list(pending), page, offset, backend=backend))

    expected = np.repeat(pages[None], layers, axis=0).astype(np.float32)
    expected[:, page[kept], offset[kept]] = pending[:, kept]
    return float(np.abs(np.asarray(write(pages, pending, page, offset), np.float32) - expected).max())


def matmul_error(dtype: jnp.dtype) -> float:
    """Run the native norm, product and gate."""
    (x,) = random_arrays(_FLOAT32, (17, 70))
    (weight,) = random_arrays(dtype, (100, 70))

    @jax.jit
    def gated_projection(x: jax.Array, packed: jax.Array) -> jax.Array:
        normed = native.rms_norm(x, jnp.ones(70, jnp.float32), 0)
        rows = jnp.int32(17)
        return native.swiglu(native.matmul(normed, packed, rows, outputs=100, dtype=dtype), rows)

    normed = x / np.sqrt((x * x).mean(1, keepdims=True))
    gate, up = np.split(normed @ weight.astype(np.float32).T, 2, axis=1)
    expected = gate / (1 + np.exp(-gate)) * up
    return relative_error(gated_projection(x, native.pack_weight(weight)), expected)


def experts_error(backend: Any, hidden: int, width: int, dtype: jnp.dtype) -> float:
    """Send three groups, one of them empty, through a matrix and back through its transpose."""
    x, weights = random_arrays(dtype, (32, hidden), (3, width, hidden))
    weights = (weights * hidden**-0.5).astype(dtype)  # within the range of float16
    offsets = np.array([0, 21, 21, 30], np.int32)

    @jax.jit
    def multiply(x: jax.Array, forth: jax.Array, back: jax.Array) -> jax.Array:
        if backend == "native":
            y = native.grouped_matmul(x, forth, jnp.asarray(offsets), outputs=width, dtype=dtype)
            return native.grouped_matmul(y, back, jnp.asarray(offsets), outputs=hidden, dtype=dtype)
        y = grouped_matmul(x, forth, jnp.asarray(offsets), backend=backend)
        return grouped_matmul(y, back, jnp.asarray(offsets), transposed=True, backend=backend)

    if backend == "native":
        found = multiply(x, native.pack_weight(weights), native.pack_weight(weights.swapaxes(1, 2)))
    else:
        found = multiply(x, weights, weights)
    groups = zip(np.split(x.astype(np.float32), offsets[1:]), weights.astype(np.float32), strict=False)
    expected = np.concatenate([rows @ weight.T @ weight for rows, weight in groups])
    return relative_error(np.asarray(found)[: len(expected)], expected)
