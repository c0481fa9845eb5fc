"""The paged cache of keys and values."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from forest_jax.forest.packing import Forest

Pending = tuple[Shaped[Array, "rows kv_width"], ...]  # each layer's rows that are not in the cache


@dataclass(frozen=True)
class Capacity:
    """The sizes that an engine gives to all state."""

    slots: int
    max_context: int
    pages: int
    page_size: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """One array for each layer. All layers, and a drafter's cache, share the page numbers."""

    layers: tuple[Shaped[Array, "pages page_size kv_width"], ...]

    def commit(
        self, pending: Pending, forest: Forest, keep: Bool[Array, "rows"], page_table: Int[Array, "requests max_pages"]
    ) -> "KVCache":
        """Write the kept rows at their positions. No other row ever reaches a page."""
        pages, page_size, _ = self.layers[0].shape
        page = jnp.where(keep, page_table[forest.request, forest.position // page_size], pages)
        offset, pairs = forest.position % page_size, zip(self.layers, pending, strict=True)
        return KVCache(tuple(layer.at[page, offset].set(rows, mode="drop") for layer, rows in pairs))
