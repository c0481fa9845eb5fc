"""What a model keeps of committed tokens: pages of keys and values, and recurrent states."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from forest_jax.forest.packing import Forest
from forest_jax.models.architecture import Architecture, StateCacheSpec
from forest_jax.models.sharding import local_heads
from pallas_kernels.page_write import write_pages
from pallas_kernels.tree_attention import TreeLayout
from pallas_kernels.tree_attention.backends import AttentionBackend
from pallas_kernels.tree_scan import Records, ScanLayout, commit_convolution, commit_scan
from pallas_kernels.tree_scan.backends import ScanBackend

# What each layer keeps of rows that are not in the cache: keys and values, `RecurrentRows`, or None.
Pending = tuple[Any, ...]


class WindowCapacity(NamedTuple):
    """The pool of the layers that have a sliding window.

    Attributes:
        pages: its size.
        behind: how many full pages a request keeps, which cover the widest window.
        ahead: how many pages after those a request's rounds in flight may write.
    """

    pages: int
    behind: int
    ahead: int

    @property
    def span(self) -> int:
        """The most pages that one request holds."""
        return self.behind + self.ahead


@dataclass(frozen=True)
class Capacity:
    """The sizes that an engine gives to all state. On a mesh, they are those of one `data` shard.

    Without `windows`, as for a drafter, layers with a sliding window keep the whole context in the ordinary pages.
    """

    slots: int
    max_context: int
    pages: int
    page_size: int
    saved_states: int = 0
    windows: WindowCapacity | None = None


class Layout(NamedTuple):
    """How the rows of one forward relate to each other and to the cache.

    `window_table` is the page table of the layers with a sliding window, if they have a pool of their own.
    """

    attention: TreeLayout
    scan: ScanLayout
    window_table: Int[Array, "requests max_pages"] | None = None

    @classmethod
    def of(
        cls,
        forest: Forest,
        page_table: Int[Array, "requests max_pages"],
        slot: Int[Array, "requests"],
        context_length: Int[Array, "requests"],
    ) -> "Layout":
        """The layout of a forest that follows `context_length` committed tokens."""
        return cls(forest.attention_layout(page_table, context_length), forest.scan_layout(slot, context_length))

    @classmethod
    def of_attention(cls, attention: TreeLayout) -> "Layout":
        """The layout of a forward that has no recurrent layer and is never committed, and so reads no `scan`."""
        return cls(attention, None)  # type: ignore[arg-type]

    def for_layer(self, *, is_windowed: bool) -> TreeLayout:
        """`attention`, with the page table of a layer's pool."""
        if not is_windowed or self.window_table is None:
            return self.attention
        return replace(self.attention, page_table=self.window_table)


class RecurrentRows(NamedTuple):
    """A recurrent layer's verification records: all that it keeps of a row until the commit."""

    records: Records
    convolution_inputs: Shaped[Array, "rows channels"]


class RecurrentState(NamedTuple):
    """A recurrent layer's cache. It has one state for each slot, and none for a row."""

    matrix: Float[Array, "slots heads value_dim key_dim"]
    history: Shaped[Array, "history_rows channels"]  # the convolution's latest `kernel_size - 1` inputs for each slot

    def commit(
        self, rows: RecurrentRows, layout: ScanLayout, keep: Bool[Array, "rows"], backend: Any
    ) -> "RecurrentState":
        """Fold in the kept rows."""
        kernel_size = self.history.shape[0] // self.matrix.shape[0] + 1
        return RecurrentState(
            commit_scan(self.matrix, rows.records, keep, layout, backend=backend),
            commit_convolution(self.history, rows.convolution_inputs, keep, layout, taps=kernel_size),
        )

    def with_slot(self, slot: Array, source: "RecurrentState", source_slot: Array, wanted: Array) -> "RecurrentState":
        """These states, with one slot copied from a slot of `source` if that is `wanted`."""

        def copy(own: Array, other: Array) -> Array:
            size = len(own) // len(self.matrix)
            old = lax.dynamic_slice_in_dim(own, slot * size, size)
            new = lax.dynamic_slice_in_dim(other, source_slot * size, size)
            return lax.dynamic_update_slice_in_dim(own, jnp.where(wanted, new, old), slot * size, 0)

        return jax.tree.map(copy, self, source)


def empty_states(spec: StateCacheSpec, slots: int, dtype: jnp.dtype, devices: int) -> RecurrentState:
    """One device's states for one layer. `dtype` is that of the convolution's inputs."""
    heads = local_heads(spec.heads, devices)
    channels = 2 * local_heads(spec.key_heads, devices) * spec.key_dim + heads * spec.value_dim
    matrix = jnp.zeros((slots, heads, spec.value_dim, spec.key_dim), jnp.float32)
    history = jnp.zeros((slots * (spec.kernel_size - 1), channels), dtype)
    return RecurrentState(matrix, history)


_commit_recurrent = jax.jit(RecurrentState.commit, static_argnames="backend")  # so that equal layers are traced once


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WindowMap:
    """For each page, the one that holds its tokens in the layers with a sliding window.

    An entry is stale once the window has moved past its page, and no kernel reads it then.
    """

    window_page: Int[Array, "pages"]
    layers: frozenset[int] = field(metadata={"static": True})

    @classmethod
    def empty(cls, architecture: Architecture, capacity: Capacity) -> "WindowMap | None":
        """A model's map, if those layers have a pool of their own."""
        if capacity.windows is None:
            return None
        return cls(jnp.zeros(capacity.pages, jnp.int32), frozenset(windows_of(architecture)))

    def with_loans(self, loans: Int[Array, "loans 2"]) -> "WindowMap":
        """Enter pairs of a page and its window page. Padding has a page that is out of range."""
        return replace(self, window_page=self.window_page.at[loans[:, 0]].set(loans[:, 1], mode="drop"))


def windows_of(architecture: Architecture) -> dict[int, int]:
    """The sliding window of each layer that has one, by the layer's index."""
    attentions = (layer.attention for layer in architecture.layers)
    return {index: spec.window for index, spec in enumerate(attentions) if spec and spec.window}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """One entry for each layer, shaped by its `CacheSpec`. All layers, and a drafter's, share page and slot numbers."""

    layers: tuple[Shaped[Array, "pages page_size kv_width"] | RecurrentState | None, ...]
    scan: ScanBackend | None = field(metadata={"static": True})
    attention: AttentionBackend | None = field(metadata={"static": True})
    windows: WindowMap | None = None
    max_context: int = field(default=0, metadata={"static": True})  # of the engine, which picks LongRoPE's factors

    def locate(self, layout: Layout) -> Layout:
        """The layout with its `window_table`, if this cache needs one."""
        if self.windows is None:
            return layout
        return layout._replace(window_table=self.windows.window_page[layout.attention.page_table])

    def commit(self, pending: Pending, layout: Layout, keep: Bool[Array, "rows"]) -> "Cache":
        """Write the kept rows, which lie on one path for each request. No other row ever reaches a page or a state."""
        layers: list[Any] = list(self.layers)
        layout = self.locate(layout)
        pools: dict[bool, list[int]] = {}  # the layers of each, by whether it is that of the windows
        for index, (layer, rows) in enumerate(zip(self.layers, pending, strict=True)):
            if isinstance(layer, RecurrentState):
                layers[index] = _commit_recurrent(layer, rows, layout.scan, keep, self.scan)
            elif layer is not None:
                pools.setdefault(self.windows is not None and index in self.windows.layers, []).append(index)
        for is_windowed, indices in pools.items():
            own = layout._replace(attention=layout.for_layer(is_windowed=is_windowed))
            written = self._write([layers[i] for i in indices], [pending[i] for i in indices], own, keep)
            for index, pages in zip(indices, written, strict=True):
                layers[index] = pages
        return replace(self, layers=tuple(layers))

    def _write(
        self, layers: list[Array], pending: list[Array], layout: Layout, keep: Bool[Array, "rows"]
    ) -> list[Array]:
        pages, page_size, _ = layers[0].shape
        position = layout.attention.query_position
        page = jnp.where(keep, layout.attention.page_table[layout.scan.request, position // page_size], pages)
        return write_pages(layers, pending, page, position % page_size, backend=self.attention)
