"""A small language model with another tokenizer than the target's, after Timor et al. (arXiv 2502.05202).

It reads and searches in its own tokens, which tables on the device translate. So it needs no more of the host than
any drafter. Its text may be longer than the target's, so each slot has a ring of pages in place of the target's.
"""

import functools
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from forest_jax.drafters.lm.levels import Context, Levels, ModelDrafter, by_node, run_level
from forest_jax.drafters.lm.retokenize import Retokenized, extend_path, retokenize_pool
from forest_jax.drafters.lm.token_map import TokenMap
from forest_jax.drafters.search.beam import Edges, Frontier, search
from forest_jax.forest.batch import Batch, with_forced
from forest_jax.forest.growth import Pool
from forest_jax.forest.packing import Forest, pack_known
from forest_jax.forest.sampling.biasing import best_under_bias
from forest_jax.forest.sampling.sampler import select
from forest_jax.forest.selection import top_k
from forest_jax.models.cache import Cache, Capacity, Layout

_MOST_HELD = 4096  # of a request's tokens; past them, the ring keeps the first page and the newest
_STRETCH = 2  # the drafter's tokens that are planned for each of the target's; more only cost a further pass
_SHORTLIST = 64  # of the drafter's tokens, those that meet the request's settings and noise


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rings:
    """A cache in which each slot has `pages` pages. The first is never overwritten, since attention leans on it."""

    cache: Cache
    slots: int = field(metadata={"static": True})
    pages: int = field(metadata={"static": True})
    page_size: int = field(metadata={"static": True})

    @property
    def size(self) -> int:
        """The tokens that a ring holds."""
        return self.pages * self.page_size

    @property
    def turn(self) -> int:
        """The tokens after which a place is used again."""
        return self.size - self.page_size

    def context(self, slot: Int[Array, "requests"], length: Int[Array, "requests"]) -> Context:
        """What it has of requests that have read `length` tokens."""
        first_page = jnp.minimum(slot, self.slots - 1) * self.pages
        page_table = first_page[:, None] + jnp.arange(self.pages, dtype=jnp.int32)
        return Context(page_table, slot, length, jnp.minimum(length, self.size))

    def place(self, position: Int[Array, "rows"]) -> Int[Array, "rows"]:
        """Where in its ring a token is kept."""
        return jnp.where(position < self.size, position, self.page_size + (position - self.size) % self.turn)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MappedDrafter(ModelDrafter):
    """Runs the model once for each level of the beam, and offers the target's tokens for the same texts."""

    from_target: TokenMap
    to_target: TokenMap

    @property
    def max_lag(self) -> int:
        return self.beam.depth + 1

    def init_state(self, capacity: Capacity) -> Rings:
        held = min(_STRETCH * capacity.max_context, _MOST_HELD)
        pages = max(-(-held // capacity.page_size), 2)
        cache = self.decoder.empty_cache(replace(capacity, pages=capacity.slots * pages))
        return Rings(cache, capacity.slots, pages, capacity.page_size)

    def catch_up(self, state: Rings, batch: Batch, missed: Forest) -> Rings:
        _, _, rings = self._consume(state, batch, len(missed.token))
        return rings

    def draft(self, state: Rings, batch: Batch) -> tuple[Pool, Rings]:
        requests = len(batch.length)
        beam = self.beam
        logits, context, rings = self.anchor_logits(state, batch)
        # The target's tokens down to each node of the frontier, which decide its noise and penalties.
        paths = jnp.full((requests, beam.width, beam.depth), -1, jnp.int32)
        first = self._edges(logits, batch, jnp.arange(requests), paths[:, 0])

        def expand(carry: tuple[Levels, Array], frontier: Frontier) -> tuple[Edges, tuple[Levels, Array]]:
            levels, paths = carry
            inherited = jnp.take_along_axis(paths, frontier.origin[..., None], axis=1, mode="clip")
            paths = extend_path(self.to_target, inherited, frontier.token)
            logits, rows, levels = run_level(self.decoder, rings.cache, context, levels, frontier, self.vocab_size)
            edges = self._edges(logits, batch, rows.request, paths[rows.request, rows.position])
            return by_node(edges, rows, beam.width), (levels, paths)

        levels = Levels.empty(self.decoder, requests, beam.depth - 1, beam.width)
        # A last token of the target's may take several of the drafter's.
        roomier = with_forced(replace(batch, room=_STRETCH * batch.room), None)  # those are the target's tokens
        pool = search(beam, roomier, first.under(requests, 1), expand, (levels, paths), self.decoder.tensor_parallel)
        return retokenize_pool(self.to_target, pool), rings

    def anchor_logits(self, rings: Rings, batch: Batch) -> tuple[Float[Array, "requests columns"], Context, Rings]:
        """Consume the missed tokens, and predict the drafter's token after each anchor."""
        requests = len(batch.length)
        hidden, length, rings = self._consume(rings, batch, _STRETCH * self.max_lag * requests)
        logits = self.decoder.logits(hidden, jnp.int32(requests), self.vocab_size)
        return logits, rings.context(batch.slot, length), rings

    def _consume(
        self, rings: Rings, batch: Batch, rows: int
    ) -> tuple[Float[Array, "requests hidden"], Int[Array, "requests"], Rings]:
        """Read `text[drafted:length]` in passes of `rows`. Gives the last hidden states, and the drafter's lengths."""
        texts = Retokenized.of(self.from_target, batch.text, batch.length)

        def read_chunk(carry: tuple[Array, Array, Cache]) -> tuple[Array, Array, Cache]:
            start, newest, cache = carry
            wanted = jnp.minimum(texts.length - start, rings.turn)
            stop = start + jnp.clip(rows - (jnp.cumsum(wanted) - wanted), 0, wanted)
            chunk = pack_known(batch.text, start, stop, rows)
            context = rings.context(batch.slot, start)
            layout = Layout.of(chunk, context.page_table, context.slot, context.held)
            tokens = jnp.where(chunk.is_live, texts.at(self.from_target, chunk.request, chunk.position), 0)
            hidden, pending = self.decoder(tokens, layout, cache)
            in_ring = layout._replace(attention=replace(layout.attention, query_position=rings.place(chunk.position)))
            # Depending on the output puts the writes after the reads. Otherwise XLA copies the whole cache.
            cache = cache.commit(pending, in_ring, chunk.is_live & jnp.isfinite(hidden[:, 0]))
            return stop, jnp.where(chunk.anchor[:, None] >= 0, hidden[chunk.anchor], newest), cache

        def has_unread(carry: tuple[Array, Array, Cache]) -> Array:
            start, _, _ = carry
            return self.decoder.tensor_parallel.any(start < texts.length)

        blank = jnp.zeros((len(batch.length), self.decoder.architecture.hidden_size), jnp.float32)
        _, newest, cache = lax.while_loop(has_unread, read_chunk, (texts.unchanged(batch.drafted), blank, rings.cache))
        return newest, texts.length, replace(rings, cache=cache)

    def _edges(
        self,
        logits: Float[Array, "rows columns"],
        batch: Batch,
        request: Int[Array, "rows"],
        path: Int[Array, "rows depth"],
    ) -> Edges:
        """Children in the drafter's tokens. Each gets the noise, the bias and the penalties of its first piece."""
        first_piece = functools.partial(self.to_target.piece, index=0)
        count = min(_SHORTLIST, self.vocab_size)
        targets = len(self.from_target.offsets) - 1
        shards = self.decoder.tensor_parallel
        listed, token, _ = best_under_bias(logits, count, batch, request, first_piece, targets, shards)
        scores = select(lambda scores: scores, listed, batch, request, path, first_piece(token), exact="nothing")
        logprob, column = top_k(jax.nn.log_softmax(self.beam.sharpness * scores), self.beam.children)
        return Edges(jnp.take_along_axis(token, column, axis=1), logprob)
