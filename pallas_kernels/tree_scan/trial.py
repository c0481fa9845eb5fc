"""A small run of the scan and its commit, for a back end to pass before it is trusted."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.choice import random_arrays, relative_error
from pallas_kernels.tree_scan import backends
from pallas_kernels.tree_scan.layout import Records, ScanLayout

PLATFORMS = ("tpu", "gpu")
_ROWS = 48
_SIZES = (3, 37, 1)  # of the requests that have rows


class ScanTrial(NamedTuple):
    """A layer's scan on one device."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    has_beta: bool

    def unsupported(self, backend: Any) -> str | None:
        """Why a back end cannot take these sizes, or None if it can."""
        return backends.unsupported(backend, self.key_dim, self.value_dim)

    def relative_error(self, backend: Any) -> float:
        """Scan and commit small trees, large trees and chains, which take different paths through the kernels."""
        key_shape = (_ROWS, self.key_heads, self.key_dim)
        value_shape = (_ROWS, self.heads, self.value_dim)
        state_shape = (len(_SIZES), self.heads, self.value_dim, self.key_dim)
        arrays = random_arrays(jnp.dtype("float32"), key_shape, key_shape, value_shape, value_shape[:2], state_shape)
        cases = [_forest(12, chains=False), _forest(3, chains=False), _forest(3, chains=True)]

        def run(name: Any, layout: ScanLayout, keep: jax.Array, *arrays: jax.Array) -> jax.Array:
            queries, keys, values, gate, state = arrays
            beta = jax.nn.sigmoid(gate) if self.has_beta else None
            keys = keys * self.key_dim**-0.5
            log_decay = -0.05 * jnp.abs(gate)
            outputs, *records = backends.scan(name, state, layout, queries, keys, values, log_decay, beta)
            return jnp.append(outputs, backends.commit(name, state, Records(*records), keep, layout)[0])

        @jax.jit
        def both(cases: list[tuple[ScanLayout, jax.Array]], *arrays: jax.Array) -> list[jax.Array]:
            return [jnp.stack([run(name, *case, *arrays) for case in cases]) for name in (backend, "reference")]

        return relative_error(*both(cases, *arrays))


def _forest(requests: int, *, chains: bool) -> tuple[Any, Any]:
    """A layout, and the rows to keep."""
    sizes = _SIZES + (0,) * (requests - len(_SIZES))
    offsets = np.cumsum([0, *sizes], dtype=np.int32)
    row = np.arange(_ROWS, dtype=np.int32)
    is_live = row < offsets[-1]
    is_leaf = np.zeros(_ROWS, bool) if chains else row % 3 == 1  # the next row is then its sibling
    parent = np.where(is_live & ~np.isin(row, offsets), row - 1, -1)
    request_end = np.pad(np.repeat(offsets[1:], sizes), (0, _ROWS - offsets[-1]))
    request = np.arange(requests, dtype=np.int32)
    end = np.where(is_leaf, row + 1, request_end)
    fields: list[Any] = [(request + 2) % 3, request == 2, offsets, parent, end, chains]
    return ScanLayout(*fields), ~is_leaf
