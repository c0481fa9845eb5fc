"""A small run of attention, for a back end to pass before it is trusted."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.choice import random_arrays, relative_error
from pallas_kernels.tree_attention import backends, int8
from pallas_kernels.tree_attention.layout import Scoring, TreeLayout

PLATFORMS = ("native", "tpu", "gpu")


class AttentionTrial(NamedTuple):
    """A layer's attention on one device."""

    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: jnp.dtype
    window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    is_int8: bool = False

    def unsupported(self, backend: Any) -> str | None:
        """Why a back end cannot take these sizes, or None if it can."""
        return backends.unsupported(backend, self.head_dim, self.page_size, self.dtype, is_int8=self.is_int8)

    def relative_error(self, backend: Any) -> float:
        """Attend for two requests, of which one has two pages. A window and a cap are narrowed until they matter."""
        scoring = Scoring(self.head_dim**-0.5, self.window and min(self.window, 3), self.soft_cap and 1.0)
        # The TPU's kernel has other code for tall tiles and for long blocks of pending keys.
        sizes = (3, 300) if backend.startswith("tpu") else (3, 4)
        rows = sum(sizes) + 1
        kv_width = 2 * self.kv_heads * self.head_dim
        queries, pending, pages = random_arrays(
            self.dtype, (rows, self.heads, self.head_dim), (rows, kv_width), (4, self.page_size, kv_width)
        )
        sinks = np.linspace(-1, 2, self.heads, dtype=np.float32) if self.has_sinks else None
        context = np.array([self.page_size + 1, 1], np.int32)
        page_table = np.array([[2, 0], [3, 1]], np.int32)
        offsets = np.cumsum([0, *sizes], dtype=np.int32)
        row = np.arange(rows, dtype=np.int32)
        end = np.repeat([*offsets[1:], 0], [*sizes, 1]).astype(np.int32)
        position = np.repeat([*(context - offsets[:-1]), 0], [*sizes, 1]).astype(np.int32) + row
        fields: list[Any] = [page_table, context, offsets, row, position, offsets, row, end, position]
        layout = TreeLayout(*fields)

        def stored(rows: jax.Array) -> jax.Array:
            if not self.is_int8:
                return rows
            return int8.quantize(rows.reshape(-1, kv_width), self.head_dim, backend).reshape(*rows.shape[:-1], -1)

        @jax.jit
        def attend(
            queries: jax.Array, pending: jax.Array, pages: jax.Array, layout: TreeLayout, sinks: Any
        ) -> jax.Array:
            return backends.attend(backend, queries, stored(pending), stored(pages), layout, sinks, scoring)[0]

        found = attend(queries, pending, pages, layout, sinks)

        # The reference is in NumPy, since compiling another would be most of a small model's start-up.
        expected = np.zeros(queries.shape, np.float32)
        for request, (first, last) in enumerate(itertools.pairwise(offsets)):
            committed = pages[page_table[request]].reshape(-1, kv_width)[: context[request]]
            text = np.concatenate([committed, pending[first:last]])
            expected[first:last] = _attend_to_chain(queries[first:last], text, scoring, sinks)
        return relative_error(found, expected)


def _attend_to_chain(
    queries: np.ndarray, keys_and_values: np.ndarray, scoring: Scoring, sinks: np.ndarray | None
) -> np.ndarray:
    """Causal attention for the last tokens of a text."""
    count, heads, head_dim = queries.shape
    by_head = keys_and_values.astype(np.float32).reshape(len(keys_and_values), -1, 2, head_dim)
    keys, values = np.repeat(by_head, heads // by_head.shape[1], axis=1).transpose(2, 1, 0, 3)
    scores = queries.astype(np.float32).swapaxes(0, 1) @ keys.swapaxes(1, 2) * scoring.scale
    if scoring.soft_cap:
        scores = scoring.soft_cap * np.tanh(scores / scoring.soft_cap)
    weights = np.tril(np.exp(scores), len(by_head) - count)
    if scoring.window:
        weights = np.triu(weights, len(by_head) - count - scoring.window + 1)
    total = weights.sum(2, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (weights / total @ values).swapaxes(0, 1)
