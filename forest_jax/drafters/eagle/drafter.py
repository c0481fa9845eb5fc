"""Serves an EAGLE-style model: keeps its cache of the committed text, and runs later blocks below a draft's nodes."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from forest_jax.drafters.eagle.models import EagleModel
from forest_jax.drafters.protocol import Drafter, Verified
from forest_jax.drafters.search.beam import Beam, Edges, Frontier, search
from forest_jax.drafters.search.edges import pick_edges
from forest_jax.forest.acceptance import Accepted
from forest_jax.forest.batch import Batch
from forest_jax.forest.growth import Pool
from forest_jax.forest.packing import Forest, pack_known
from forest_jax.models.cache import Cache, Capacity, Layout
from forest_jax.models.decoder import scaled
from forest_jax.models.layers.attention import Attention
from forest_jax.models.layers.linear import Linear
from forest_jax.models.layers.rows import Earlier, Rows
from pallas_kernels.tree_attention import TreeLayout


class Context(NamedTuple):
    """The drafter's state. The cache has `slots` entries a pair, and `newest` is the block of the anchor's pair."""

    cache: Cache
    newest: Float[Array, "requests slots hidden"]


class Blocks(NamedTuple):
    """Some blocks of each request, each with the keys and values of the blocks that lead to it, and its own last."""

    hidden: Float[Array, "requests blocks slots hidden"]
    keys: tuple[Shaped[Array, "requests blocks steps slots kv_width"], ...]
    visible: Bool[Array, "requests blocks steps slots"]


class Committed(NamedTuple):
    """The rows that a round commits, packed as chains, with the row that each was and the token that followed it."""

    chains: Forest
    row: Int[Array, "rows"]
    following: Int[Array, "rows"]

    @classmethod
    def of(cls, batch: Batch, forest: Forest, accepted: Accepted) -> "Committed":
        """The rows of a forest that were accepted."""
        requests = batch.length.shape[0]
        rows = forest.token.shape[0]
        if forest.max_depth:
            rows = min(rows, requests * (forest.max_depth + 1))
        count = jax.ops.segment_sum(accepted.keep.astype(jnp.int32), forest.request, requests)
        chains = pack_known(batch.text, batch.cached, batch.cached + count, rows)
        (row,) = jnp.nonzero(accepted.keep, size=rows)
        request = chains.request
        depth = forest.depth[row]
        is_new = (depth >= 0) & (batch.room[request] >= 0)
        following = jnp.where(is_new, accepted.tokens[request, depth], batch.text[request, chains.position + 1])
        return cls(chains, row, following)


@dataclass(frozen=True)
class EagleDrafter(Drafter):
    """Runs each pair as the target commits it. So the drafter never lags, and a first block costs no pass."""

    model: EagleModel
    embedding: Linear
    output: Linear
    beam: Beam = field(metadata={"static": True})
    vocab_size: int = field(metadata={"static": True})

    @property
    def max_depth(self) -> int:
        return self.beam.depth

    @property
    def taps(self) -> tuple[int, ...]:
        return self.model.shape.taps

    def sized_for(self, nodes: int) -> Drafter:
        return replace(self, beam=self.beam.sized_for(nodes))

    def init_state(self, capacity: Capacity) -> Context:
        slots = self.model.shape.slots
        pages = tuple(layer.empty_buffer(capacity.pages * slots, capacity.page_size) for layer in self.model.attentions)
        newest = jnp.zeros((capacity.slots, slots, self.model.shape.body.hidden_size), jnp.float32)
        return Context(Cache(pages, None, self.model.backends.attention), newest)

    def observe(self, state: Context, batch: Batch, forest: Forest, verified: Verified, accepted: Accepted) -> Context:
        assert verified.aux_hidden_states is not None
        slots = self.model.shape.slots
        chains, row, following = Committed.of(batch, forest, accepted)
        start = batch.cached * slots
        count = jnp.diff(chains.offsets)
        live_pairs = chains.offsets[-1]
        entries = pack_known(batch.text, start, start + count * slots, row.shape[0] * slots)
        layout = Layout.of(entries, self._page_table(batch), batch.slot, start)
        # Slot s of the pair at position p is rotated as position p + s.
        rows = Rows.at(entries.position // slots + entries.position % slots, self.model.shape.body.first_rope)
        features = self.model.features(verified.aux_hidden_states[row], live_pairs)
        rows = rows._replace(layout=layout, live=live_pairs * slots)
        hidden, pending = self._run(following, features, rows, state.cache, [None] * len(state.cache.layers))
        # Depending on the output puts the writes after the reads. Otherwise XLA copies the whole cache.
        cache = state.cache.commit(pending, layout, entries.is_live & jnp.isfinite(hidden[:, 0]))
        newest = hidden.reshape(row.shape[0], slots, -1)[chains.anchor]
        slot = jnp.where(count > 0, batch.slot, state.newest.shape[0])
        return Context(cache, state.newest.at[slot].set(newest, mode="drop"))

    def logits(self, normed: Float[Array, "rows hidden"], live_rows: Int[Array, ""]) -> Float[Array, "rows columns"]:
        """This device's columns of the logits."""
        vocabulary = self.model.vocabulary
        tensor_parallel = self.output.tensor_parallel
        normed = scaled(normed, self.model.shape.body.logit_multiplier)
        logits = self.output(normed, live_rows, vocabulary.columns_needed(tensor_parallel, self.vocab_size))
        return vocabulary.mask(logits, tensor_parallel, self.vocab_size)

    def first_block(self, state: Context, batch: Batch, steps: int) -> Blocks:
        """The anchor's block, with room for the keys of `steps` blocks. After a prompt of one token, it is zeros."""
        layers: Any = state.cache.layers
        page_size = layers[0].shape[1]
        entry = self._context_length(batch)[:, None] + jnp.arange(self.model.shape.slots)
        exists = batch.length[:, None, None] > 1
        page = jnp.take_along_axis(self._page_table(batch), entry // page_size, axis=1)

        def in_first_place(values: Array) -> Array:
            return jnp.zeros((len(values), 1, steps, *values.shape[1:]), values.dtype).at[:, 0, 0].set(values)

        return Blocks(
            hidden=jnp.where(exists, state.newest[batch.slot], 0)[:, None],
            keys=tuple(in_first_place(jnp.where(exists, pages[page, entry % page_size], 0)) for pages in layers),
            visible=in_first_place(jnp.broadcast_to(exists[:, 0], entry.shape)),
        )

    def later_blocks(
        self,
        cache: Cache,
        batch: Batch,
        above: Blocks,
        origin: Int[Array, "requests blocks"],
        token: Int[Array, "requests blocks"],
        live: Bool[Array, "requests blocks"],
        step: Array | int,
    ) -> Blocks:
        """A block for each node, whose `origin` is the block and slot that proposed it, as `block * slots + slot`."""
        requests, count = token.shape
        steps, slots = above.visible.shape[2:]
        request = jnp.arange(requests)[:, None]
        block, cut = jnp.divmod(origin, slots)
        above = jax.tree.map(lambda values: values[request, block], above)
        features = self.model.inherited(above.hidden[request, jnp.arange(count), cut].reshape(token.size, -1))

        # A block sees itself, and what the block above it saw, but for that block's slots after the cut.
        level = jnp.arange(steps)[:, None]
        slot = jnp.arange(slots, dtype=jnp.int32)
        is_before_cut = (level != step - 1) | (slot <= cut[..., None, None])
        visible = (level == step) | (above.visible & is_before_cut)

        layout = Layout.of_attention(self._later_layout(batch, visible, live, step))
        places = jnp.arange(visible.size).reshape(visible.shape)[:, :, step].ravel()
        rows = Rows.of(layout, self.model.shape.body.first_rope, Earlier(places, places, places))
        buffers = [keys.reshape(visible.size, -1) for keys in above.keys]
        hidden, pending = self._run(token.ravel(), features, rows, cache, buffers)
        keys = tuple(layer.reshape(*visible.shape, -1) for layer in pending)
        return Blocks(hidden.reshape(requests, count, slots, -1), keys, visible)

    def _later_layout(
        self,
        batch: Batch,
        visible: Bool[Array, "requests blocks steps slots"],
        live: Bool[Array, "requests blocks"],
        step: Array | int,
    ) -> TreeLayout:
        """Each block has copies of the keys above it, so that any tree fits one range of labels for each key."""
        requests, count, steps, slots = visible.shape
        nodes = requests * count
        level = jnp.arange(steps)[:, None]
        slot = jnp.arange(slots, dtype=jnp.int32)
        first_label = jnp.arange(nodes, dtype=jnp.int32).reshape(requests, count, 1, 1) * slots
        key_start = jnp.broadcast_to(first_label + jnp.where(level == step, slot, 0), visible.shape)
        position = jnp.maximum(batch.length - 2, 0)[:, None, None, None] + slot + level * self.model.shape.step_advance
        position = jnp.broadcast_to(position, visible.shape).astype(jnp.int32)
        live_nodes = jnp.where(live.ravel(), jnp.arange(nodes, dtype=jnp.int32) + 1, 0).max()
        nodes_before = jnp.minimum(jnp.arange(requests + 1, dtype=jnp.int32) * count, live_nodes)
        return TreeLayout(
            page_table=self._page_table(batch),
            context_length=self._context_length(batch),
            query_offsets=nodes_before * slots,
            query_label=jnp.arange(nodes * slots, dtype=jnp.int32),
            query_position=position[:, :, step].ravel(),
            key_offsets=nodes_before * steps * slots,
            key_start=key_start.ravel(),
            key_end=jnp.where(visible, first_label + slots, key_start).ravel(),
            key_position=position.ravel(),
        )

    def _run(
        self, token: Int[Array, "pairs"], features: Float[Array, "pairs hidden"], rows: Rows, cache: Cache, buffers: Any
    ) -> tuple[Float[Array, "slot_rows hidden"], tuple[Array, ...]]:
        """The model's hidden states, and each layer's pending keys and values."""
        layers: Any = zip(cache.layers, buffers, strict=True)
        pending = []

        def attend(attention: Attention, x: Array) -> Array:
            pages, buffer = next(layers)
            term, keys = attention(x, rows, pages, buffer)
            pending.append(keys)
            return term

        hidden = self.model(self.embedding.lookup(token), features, rows.live // self.model.shape.slots, attend)
        return hidden, tuple(pending)

    def _context_length(self, batch: Batch) -> Int[Array, "requests"]:
        """The cache's entries before the newest pair."""
        return jnp.maximum(batch.length - 2, 0) * self.model.shape.slots

    def _page_table(self, batch: Batch) -> Int[Array, "requests pages"]:
        """Each of the target's pages stands for `slots` of the cache's."""
        slots = self.model.shape.slots
        pages = batch.page_table[..., None] * slots + jnp.arange(slots, dtype=jnp.int32)
        return pages.reshape(pages.shape[0], -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LevelDrafter(EagleDrafter):
    """EAGLE-3 and MTP: one pass for each level of the beam."""

    def draft(self, state: Context, batch: Batch) -> tuple[Pool, Context]:
        requests = batch.length.shape[0]
        width = self.beam.width

        def expand(above: Blocks, frontier: Frontier) -> tuple[Edges, Blocks]:
            live = frontier.origin < width
            origin = jnp.minimum(frontier.origin, width - 1)
            blocks = self.later_blocks(state.cache, batch, above, origin, frontier.token, live, frontier.depth)
            return self._edges(batch, blocks, frontier.path), blocks

        first = self.first_block(state, batch, self.beam.depth)
        edges = self._edges(batch, first, jnp.full((requests, 1, 1), -1))
        widened = jax.tree.map(lambda values: jnp.repeat(values, width, axis=1), first)
        shards = self.output.tensor_parallel
        return search(self.beam, batch, edges, expand, widened, shards, unroll="while_needed"), state

    def _edges(self, batch: Batch, blocks: Blocks, path: Int[Array, "requests nodes depth"]) -> Edges:
        requests, nodes, _ = path.shape
        normed = self.model.norm(blocks.hidden.reshape(requests * nodes, -1))
        logits = self.logits(normed, nodes * (batch.length > 0).sum())
        request = jnp.repeat(jnp.arange(requests), nodes)
        logits, shortlist, devices = self.model.vocabulary.listed(logits, batch, request, self.output.tensor_parallel)
        edges = pick_edges(self.beam, logits, batch, request, path.reshape(requests * nodes, -1), shortlist, devices)
        return edges.under(requests, nodes)
