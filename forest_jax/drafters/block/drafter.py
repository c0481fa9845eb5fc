"""Grows a pool from one pass of a block drafter."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from forest_jax.drafters.block.heads import Head, Parents
from forest_jax.drafters.block.model import BlockModel
from forest_jax.drafters.protocol import Drafter, Verified
from forest_jax.drafters.search.beam import Beam, Edges, Frontier, search
from forest_jax.drafters.search.edges import pick_edges
from forest_jax.forest.acceptance import Accepted
from forest_jax.forest.batch import Batch
from forest_jax.forest.growth import Pool
from forest_jax.forest.packing import Forest
from forest_jax.models.cache import Cache, Capacity, Layout
from forest_jax.models.layers.linear import Linear
from pallas_kernels.tree_attention.layout import MASKED


class Scoring(NamedTuple):
    """How edges are scored. The fields are the config's keys."""

    head: bool
    shortlist: int
    parents: int
    confidence: bool


class Positions(NamedTuple):
    """What one pass says about each position of each request. `logits` has the `columns` only, if they are listed."""

    request: Int[Array, "*positions"]
    depth: Int[Array, "*positions"]
    normed: Float[Array, "*positions hidden"]
    features: Float[Array, "*positions features"]
    logits: Float[Array, "*positions columns"]
    columns: Int[Array, "*positions shortlist"] | None
    best: Int[Array, "*positions parents"]  # the likeliest tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockDrafter(Drafter):
    """Drafts a whole block in one pass. It learns each committed token from the target's pass, so it never lags."""

    model: BlockModel
    embedding: Linear
    output: Linear
    beam: Beam = field(metadata={"static": True})
    scoring: Scoring = field(metadata={"static": True})
    vocab_size: int = field(metadata={"static": True})

    @property
    def max_depth(self) -> int:
        return self.beam.depth

    @property
    def taps(self) -> tuple[int, ...]:
        return self.model.shape.taps

    def sized_for(self, nodes: int) -> Drafter:
        return replace(self, beam=self.beam.sized_for(nodes))

    def init_state(self, capacity: Capacity) -> Cache:
        return self.model.backbone.empty_cache(capacity)

    def observe(self, state: Cache, batch: Batch, forest: Forest, verified: Verified, accepted: Accepted) -> Cache:
        assert verified.aux_hidden_states is not None
        layout = Layout.of(forest, batch.page_table, batch.slot, batch.cached)
        pending = self.model.backbone.context(verified.aux_hidden_states, layout)
        return state.commit(pending, layout, accepted.keep)

    def draft(self, state: Cache, batch: Batch) -> tuple[Pool, Cache]:
        hidden = self.model.backbone(self.embed(batch.anchor_token), state, batch.page_table, batch.length - 1)
        positions = self.read(hidden, (batch.length > 0).sum(), batch)
        # Nodes with one token share a row of the table, and must not share draws.
        if (self._head is None or self.scoring.parents) and not self.beam.draws:
            return self._search_table(positions, batch), state
        return self._search_levels(positions, batch), state

    def embed(self, anchor: Int[Array, "requests"]) -> Float[Array, "rows hidden"]:
        """The embeddings of each request's block: its anchor, and then masks."""
        shape = self.model.shape
        tokens = jnp.where(jnp.arange(shape.rows) == 0, anchor[:, None], shape.mask_token)
        return self.embedding.lookup(tokens.ravel())

    def read(
        self, hidden: Float[Array, "rows hidden"], live_requests: Int[Array, ""], batch: Batch | None = None
    ) -> Positions:
        """What the backbone's output says about each position. Each field's leading axes are requests and depths.

        With a `batch`, the likeliest tokens are those under each request's bias.
        """
        shape = self.model.shape
        depth = self.beam.depth
        requests = hidden.shape[0] // shape.rows
        first = 0 if shape.shifted else 1
        hidden = hidden.reshape(requests, shape.rows, -1)[:, first : first + depth].reshape(requests * depth, -1)
        normed = self.model.backbone.norm(hidden)
        logits = self._backbone_logits(normed, depth * live_requests)

        shortlist = self.scoring.shortlist
        parents = max(self.scoring.parents, 1)
        request, level = jnp.divmod(jnp.arange(requests * depth), depth)
        listed = max(shortlist, parents)
        values, columns, _ = self.model.vocabulary.best(logits, listed, batch, request, self.output.tensor_parallel)
        best = self.model.vocabulary.token_of(columns[:, :parents])
        features = normed if self._head is None else self._head.features(hidden, normed)
        positions = Positions(request, level, normed, features, logits, None, best)
        if shortlist:
            positions = positions._replace(logits=values[:, :shortlist], columns=columns[:, :shortlist])
        return jax.tree.map(lambda array: array.reshape(requests, depth, *array.shape[1:]), positions)

    def _backbone_logits(
        self, normed: Float[Array, "rows hidden"], live_rows: Int[Array, ""]
    ) -> Float[Array, "rows columns"]:
        shape = self.model.shape
        needed = self.model.vocabulary.columns_needed(self.output.tensor_parallel, self.vocab_size)
        logits = self.output(normed, live_rows, needed) * shape.logit_scale
        if shape.logit_cap is not None:
            logits = shape.logit_cap * jnp.tanh(logits / shape.logit_cap)
        return self.mask(logits)

    def logits(
        self, at: Positions, parent: Int[Array, "positions nodes"], state: Float[Array, "positions nodes state"]
    ) -> tuple[Float[Array, "positions nodes columns"], Float[Array, "positions nodes state"]]:
        """The scores of each parent's children, and the state that they inherit."""
        count, nodes = parent.shape
        head = self._head
        if head is None:
            return jnp.repeat(at.logits[:, None], nodes, axis=1), state
        features = jnp.repeat(at.features, nodes, axis=0)
        depth = jnp.repeat(at.depth, nodes, axis=0)
        parents = Parents(features, parent.ravel(), state.reshape(count * nodes, head.state_size), depth)
        code, inherited = head(parents, self.embedding.lookup)
        table = head.table
        base = at.logits[:, None]
        if table is None:  # the code's own logits replace the backbone's, of which only the mask is kept
            table = self.output
            code = self.model.backbone.norm(code)
            base = jnp.where(base > MASKED, 0, base)
        if at.columns is None:
            scores = table(code, jnp.int32(count * nodes), base.shape[2]).reshape(count, nodes, -1)
        else:
            rows = table.lookup(at.columns.ravel()).reshape(*at.columns.shape, -1)
            scores = jnp.einsum("pnr,pcr->pnc", code.reshape(count, nodes, -1), rows)
        return base + scores, inherited.reshape(state.shape)

    @property
    def _head(self) -> Head | None:
        return self.model.head if self.scoring.head else None

    def mask(self, logits: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        """Leave out the padding of the vocabulary."""
        return self.model.vocabulary.mask(logits, self.output.tensor_parallel, self.vocab_size)

    def _edges(
        self,
        at: Positions,
        batch: Batch,
        parent: Int[Array, "positions nodes"],
        state: Float[Array, "positions nodes state"],
        path: Int[Array, "positions nodes depth"],
    ) -> tuple[Edges, Float[Array, "positions nodes state"]]:
        """The best children of each parent, under its request's settings and noise."""
        nodes = parent.shape[1]
        logits, state = self.logits(at, parent, state)
        logits = logits.reshape(parent.size, -1)
        columns = None if at.columns is None else jnp.repeat(at.columns, nodes, axis=0)
        request = jnp.repeat(at.request, nodes)
        shards = self.output.tensor_parallel
        logits, shortlist, devices = self.model.vocabulary.listed(logits, batch, request, shards, columns)
        edges = pick_edges(self.beam, logits, batch, request, path.reshape(parent.size, -1), shortlist, devices)
        if self.scoring.confidence:
            confidence = self.model.confidence_logit(jnp.repeat(at.normed, nodes, axis=0), parent.ravel())
            shift = jax.nn.log_sigmoid(confidence)[:, None] - edges.logprob[:, :1]
            edges = edges._replace(logprob=edges.logprob + shift)
        return edges.under(*parent.shape), state

    def _search_levels(self, positions: Positions, batch: Batch) -> Pool:
        """Run the head on each level's frontier, so that it may depend on the whole path."""

        def at(depth: Array | int) -> Positions:
            return jax.tree.map(lambda array: array[:, depth], positions)

        def expand(states: Array, frontier: Frontier) -> tuple[Edges, Array]:
            inherited = jnp.take_along_axis(states, frontier.origin[..., None], axis=1, mode="clip")
            return self._edges(at(frontier.depth), batch, frontier.token, inherited, frontier.path)

        anchor = batch.anchor_token[:, None]
        zeros = jnp.zeros((*anchor.shape, self._head.state_size if self._head else 0), jnp.float32)
        first, state = self._edges(at(0), batch, anchor, zeros, jnp.full((*anchor.shape, 1), -1))
        states = jnp.repeat(state, self.beam.width, axis=1)
        return search(self.beam, batch, first, expand, states, self.output.tensor_parallel, unroll="all")

    def _search_table(self, positions: Positions, batch: Batch) -> Pool:
        """Score all (depth, parent) pairs in one batch. Only a position's likeliest tokens can then have children."""
        requests, depths, count = positions.best.shape
        anchors = jnp.broadcast_to(batch.anchor_token[:, None, None], (requests, 1, count))
        parent = jnp.concatenate([anchors, positions.best[:, :-1]], axis=1)
        # For the penalties, the likeliest tokens stand in for the path above each parent.
        steps_above = jnp.arange(depths)[:, None, None] - 1 - jnp.arange(depths)
        ancestors = jnp.where(steps_above > 0, positions.best[:, None, None, :, 0], -1)
        path = jnp.where(steps_above == 0, parent[..., None], ancestors)
        no_state = jnp.zeros((*parent.shape, 0), jnp.float32)
        at, flat_parent, flat_state, flat_path = jax.tree.map(
            lambda array: array.reshape(requests * depths, *array.shape[2:]), (positions, parent, no_state, path)
        )
        edges, _ = self._edges(at, batch, flat_parent, flat_state, flat_path)
        table = edges.under(*parent.shape)

        def expand(_: None, frontier: Frontier) -> tuple[Edges, None]:
            # Without a head, every parent has the same children.
            listed = (frontier.token[..., None] == parent[:, frontier.depth, None]) | (self._head is None)
            rank = listed.argmax(2)[..., None]
            token = jnp.take_along_axis(table.token[:, frontier.depth], rank, axis=1)
            logprob = jnp.take_along_axis(table.logprob[:, frontier.depth], rank, axis=1)
            return Edges(token, jnp.where(listed.any(2, keepdims=True), logprob, -jnp.inf)), None

        of_anchor = jax.tree.map(lambda part: part[:, 0, :1], table)
        return search(self.beam, batch, of_anchor, expand, None, unroll="all")
