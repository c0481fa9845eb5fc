"""Small runs of each kernel at a model's sizes. Each gives the relative error against a reference."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from forest_jax.forest.packing import Forest, pack_known
from forest_jax.models.architecture import AttentionShape, DeltaShape, RecurrentShape
from pallas_kernels import native
from pallas_kernels.grouped_matmul.api import grouped_matmul
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_scan import ScanLayout, commit_scan, tree_scan


def attention_error(backend: Any, shape: AttentionShape, dtype: jnp.dtype, page_size: int) -> float:
    """Two requests, one with two pages."""
    rows, width = 8, 2 * shape.kv_heads * shape.head_dim
    arrays = _random(dtype, (rows, shape.heads, shape.head_dim), (rows, width), (4, page_size, width))

    @jax.jit
    def both(queries: jax.Array, pending: jax.Array, pages: jax.Array) -> list[jax.Array]:
        context = jnp.array([page_size + 1, 1], jnp.int32)
        layout = _chains(context, (3, 4), rows).attention_layout(jnp.array([[2, 0], [3, 1]], jnp.int32), context)
        return [tree_attention(queries, pending, pages, layout, backend=name) for name in (backend, "reference")]

    return relative_error(*both(*arrays))


def scan_error(backend: Any, shape: RecurrentShape) -> float:
    """Scan and commit of small trees, large trees and chains, which take different paths through the kernels."""
    rows, key_shape = 48, (shape.key_heads, shape.key_dim)
    shapes = [(rows, *key_shape)] * 2 + [(rows, shape.heads, shape.value_dim), (rows, shape.heads)]
    arrays = _random(jnp.dtype("float32"), *shapes, (3, shape.heads, shape.value_dim, shape.key_dim))

    def run(name: Any, requests: int, chains: bool, *arrays: jax.Array) -> jax.Array:
        queries, keys, values, gate, state = arrays
        forest = _chains(jnp.ones(requests, jnp.int32), (3, 37, 1, *[0] * (requests - 3)), rows)
        row, request = jnp.arange(rows), jnp.arange(requests, dtype=jnp.int32)
        is_leaf = jnp.zeros(rows, bool) if chains else row % 3 == 1  # the next row is then its sibling
        layout = ScanLayout(
            (request + 2) % 3,
            request == 2,
            forest.offsets,
            forest.parent,
            jnp.where(is_leaf, row + 1, forest.end),
            chains,
        )
        beta = jax.nn.sigmoid(gate) if isinstance(shape, DeltaShape) else None
        keys, log_decay = keys * shape.key_dim**-0.5, -0.05 * jnp.abs(gate)
        outputs, records = tree_scan(queries, keys, values, log_decay, beta, state, layout, backend=name)
        return jnp.append(outputs, commit_scan(state, records, ~is_leaf, layout, backend=name))

    @jax.jit
    def both(*arrays: jax.Array) -> list[jax.Array]:
        cases = ((12, False), (3, False), (3, True))
        return [jnp.stack([run(name, *case, *arrays) for case in cases]) for name in (backend, "reference")]

    return relative_error(*both(*arrays))


def matmul_error(dtype: jnp.dtype) -> float:
    """The native norm, product and gate."""
    (x,), (weight,) = _random(jnp.dtype("float32"), (17, 70)), _random(dtype, (100, 70))

    @jax.jit
    def gated_projection(x: jax.Array, packed: jax.Array) -> jax.Array:
        normed, rows = native.rms_norm(x, jnp.ones(70, jnp.float32), 0), jnp.int32(17)
        return native.swiglu(native.matmul(normed, packed, rows, outputs=100, dtype=dtype), rows)

    gate, up = np.split(x / np.sqrt((x * x).mean(1, keepdims=True)) @ weight.astype(np.float32).T, 2, axis=1)
    return relative_error(gated_projection(x, native.pack_weight(weight)), gate / (1 + np.exp(-gate)) * up)


def experts_error(backend: Any, hidden: int, width: int, dtype: jnp.dtype) -> float:
    """Three groups, one of them empty, through a matrix and back through its transpose."""
    (x, weights), offsets = _random(dtype, (32, hidden), (3, width, hidden)), np.array([0, 21, 21, 30], np.int32)

    weights = (weights * hidden**-0.5).astype(dtype)  # within the range of float16

    @jax.jit
    def multiply(x: jax.Array, weights: jax.Array, other: jax.Array) -> jax.Array:
        if backend == "native":
            y = native.grouped_matmul(x, weights, jnp.asarray(offsets), outputs=width, dtype=dtype)
            return native.grouped_matmul(y, other, jnp.asarray(offsets), outputs=hidden, dtype=dtype)
        y = grouped_matmul(x, weights, jnp.asarray(offsets), backend=backend)
        return grouped_matmul(y, other, jnp.asarray(offsets), transposed=True, backend=backend)

    pair = map(native.pack_weight, (weights, weights.swapaxes(1, 2))) if backend == "native" else (weights, weights)
    groups = zip(np.split(x.astype(np.float32), offsets[1:]), weights.astype(np.float32), strict=False)
    expected = np.concatenate([rows @ weight.T @ weight for rows, weight in groups])
    return relative_error(np.asarray(multiply(x, *pair))[:30], expected)


def _chains(context: jax.Array, sizes: tuple[int, ...], rows: int) -> Forest:
    return pack_known(jnp.zeros((len(sizes), 1), jnp.int32), context, context + jnp.array(sizes), rows)


def _random(dtype: jnp.dtype, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def relative_error(found: jax.Array | np.ndarray, expected: jax.Array | np.ndarray) -> float:
    a, b = (np.asarray(array).astype(np.float32) for array in (found, expected))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))
