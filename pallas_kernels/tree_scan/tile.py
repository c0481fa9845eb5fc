"""The arithmetic of one tile of rows, shared by all back ends. Arrays have one leading axis of heads, or none.

This is the chunked form of the gated delta rule (Yang et al.), with the causal mask replaced by ancestry. With
w[i, j] the decay along the path from row j down to row i, or 0 if j is not on that path, and S the state:

    u[i] = beta[i] * (v[i] - decay[i] * S k[i] - sum over j < i of w[i, j] * (k[i] . k[j]) * u[j])
    o[i] = decay[i] * S q[i] + sum over j <= i of w[i, j] * (q[i] . k[j]) * u[j]

Mamba-2 (Dao and Gu) is the same with u = v.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int


class Tile(NamedTuple):
    """Consecutive rows from `first` on. Those of other requests may be among them."""

    first: Int[Array, ""]
    end: Int[Array, "1 size"]
    keys: Float[Array, "*heads size key_dim"]
    values: Float[Array, "*heads size value_dim"]  # the updates, once the tile is solved
    log_decay: Float[Array, "*heads 1 size"]


@dataclass(frozen=True)
class Solver:
    """Works on tiles of `size` rows, for the request that has rows `start:stop`."""

    size: int
    start: Int[Array, ""]
    stop: Int[Array, ""]
    precision: lax.PrecisionLike = lax.Precision.HIGHEST

    def scan(
        self,
        queries: Float[Array, "*heads size key_dim"],
        tile: Tile,
        beta: Float[Array, "*heads 1 size"] | None,
        state: Float[Array, "*heads value_dim key_dim"],
        earlier: tuple[Int[Array, ""], Callable[[Array], Tile]] | None,
    ) -> tuple[Float[Array, "*heads size value_dim"], Float[Array, "*heads size value_dim"]]:
        """A tile's outputs and updates.

        `earlier` counts and loads the request's solved tiles that `state` does not cover.
        """
        probes = [queries] if beta is None else [queries, tile.keys]
        weights, path_sum = self._path_weights(tile, tile.first, jnp.zeros_like(tile.values).sum(-1, keepdims=True))
        read = [jnp.zeros_like(tile.values) for _ in probes]
        if earlier is not None:
            count, load = earlier

            def look_back(step: Array, sums: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
                above = load(count - 1 - step)
                weights, path_sum = self._path_weights(above, tile.first, sums[1])
                updates = jnp.where(self.owns(above.first), above.values, 0)
                parts = [self._dot(weights * self._dot(probe, above.keys, -1), updates) for probe in probes]
                return [total + part for total, part in zip(sums[0], parts, strict=True)], path_sum

            read, path_sum = lax.fori_loop(0, count, look_back, (read, path_sum))
        read = [part + jnp.exp(path_sum) * self._dot(probe, state, -1) for part, probe in zip(read, probes, strict=True)]

        # A fault is a NaN in the decay. It must reach the row's descendants, and no other row as 0 * NaN.
        updates, sound = tile.values, path_sum == path_sum
        if beta is not None:
            strength = self._column(beta, self._index(0) == self._index(1))
            coupling = jnp.where(sound, strength * weights * self._dot(tile.keys, tile.keys, -1), 0)
            updates = self._solve(coupling, jnp.where(sound, strength * (tile.values - read[1]), 0))
        return read[0] + self._dot(weights * self._dot(queries, tile.keys, -1), updates), updates

    def fold(
        self, state: Float[Array, "*heads value_dim key_dim"], tile: Tile
    ) -> Float[Array, "*heads value_dim key_dim"]:
        """The state after the request's rows of a solved tile, taken as a chain."""
        log_decay = jnp.where(self.owns(tile.first, 1), tile.log_decay, 0)
        later = self._column(log_decay, self._index(1) > self._index(0))
        updates = jnp.where(self.owns(tile.first), jnp.exp(later) * tile.values, 0)
        return jnp.exp(log_decay.sum(-1, keepdims=True)) * state + self._dot(updates.swapaxes(-1, -2), tile.keys)

    def owns(self, first: Int[Array, ""], axis: int = 0) -> Bool[Array, "#size #size"]:
        """Which rows of a tile are the request's, along one axis."""
        row = first + lax.broadcasted_iota(jnp.int32, (1, self.size) if axis else (self.size, 1), axis)
        return (self.start <= row) & (row < self.stop)

    def _path_weights(
        self, above: Tile, first: Int[Array, ""], below: Float[Array, "*heads size 1"]
    ) -> tuple[Float[Array, "*heads size size"], Float[Array, "*heads size 1"]]:
        """w from the rows of `above` to those from `first` on, and each path's log decay including that tile.

        `below` is the log decay in later tiles. Sums run along the path itself, since a difference of two sums
        from the root would lose a weak decay that follows a strong one.
        """
        row, column = first + self._index(0), above.first + self._index(1)
        on_path = (self.start <= column) & (column <= row) & (row < above.end)
        steps = jnp.where(on_path, above.log_decay, 0)
        after = jnp.broadcast_to((self._index(0) > self._index(1)).astype(jnp.float32), steps.shape)
        return jnp.where(on_path, jnp.exp(below + self._dot(steps, after)), 0), below + steps.sum(-1, keepdims=True)

    def _solve(
        self, coupling: Float[Array, "*heads size size"], right: Float[Array, "*heads size value_dim"]
    ) -> Float[Array, "*heads size value_dim"]:
        """Solve a system whose diagonal is 1 and whose lower triangle is that of `coupling`.

        The inverse grows from diagonal blocks of doubling size. A power series would overflow with repeated keys.
        """
        row, column = self._index(0), self._index(1)

        def corner(half: int) -> Array:
            return jnp.where((row > column) & ((row ^ column) >= half) & ((row ^ column) < 2 * half), coupling, 0)

        inverse = (row == column).astype(jnp.float32) - corner(1)
        for level in range(1, self.size.bit_length() - 1):
            inverse -= self._dot(self._dot(inverse, corner(1 << level)), inverse)
        return self._dot(inverse, right)

    def _index(self, axis: int) -> Int[Array, "size size"]:
        return lax.broadcasted_iota(jnp.int32, (self.size, self.size), axis)

    def _column(
        self, of_rows: Float[Array, "*heads 1 size"], chosen: Bool[Array, "size size"]
    ) -> Float[Array, "*heads size 1"]:
        return jnp.where(chosen, of_rows, 0).sum(-1, keepdims=True)

    def _dot(self, left: Array, right: Array, right_axis: int = -2) -> Array:
        heads = tuple(range(left.ndim - 2))
        dimensions = (((left.ndim - 1,), (right.ndim + right_axis,)), (heads, heads))
        return lax.dot_general(left, right, dimensions, self.precision, preferred_element_type=jnp.float32)
