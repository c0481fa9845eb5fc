"""Drafting without a model: n-gram matches in the request's text, and a table of each token's successors.

The matches follow Apoorv Saxena's prompt lookup decoding, and the table Token Recycling (Luo et al.).
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from forest_jax.drafters.beam import Beam, Edges, Frontier, search
from forest_jax.drafters.edges import pick_edges
from forest_jax.drafters.protocol import Drafter, Verified
from forest_jax.forest.acceptance import Accepted
from forest_jax.forest.batch import Batch
from forest_jax.forest.growth import Pool
from forest_jax.forest.packing import Forest
from forest_jax.forest.selection import top_k
from forest_jax.models.cache import Capacity

_MATCHES = 4  # places in the text that vote for a node's next token
_EVEN_MATCH = 2.0  # a match of this length is trusted as much as the table
_TABLE_TRUST = 0.7  # the table knows one token of context, so its probabilities overstate


class SuccessorTable(NamedTuple):
    """The target's likeliest tokens after each token, where it last verified that token. Shared by all requests."""

    token: Int[Array, "vocabulary successors"]
    probability: Float[Array, "vocabulary successors"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RetrievalDrafter(Drafter):
    """Scores each node's children by a mixture of both sources, so equal siblings merge."""

    beam: Beam = field(metadata={"static": True})
    vocab_size: int = field(metadata={"static": True})
    max_ngram: int = field(metadata={"static": True})
    successors: int = field(metadata={"static": True})

    @property
    def max_depth(self) -> int:
        return self.beam.depth

    def init_state(self, capacity: Capacity) -> SuccessorTable:
        shape = (self.vocab_size, self.successors)
        return SuccessorTable(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))

    def draft(self, state: SuccessorTable, batch: Batch) -> tuple[Pool, SuccessorTable]:
        requests = batch.length.shape[0]
        matched = jnp.zeros((requests, 1, batch.text.shape[1]), jnp.int8)
        for back in range(self.max_ngram, 0, -1):
            token = batch.text[jnp.arange(requests), batch.length - back]
            matched = self._extend(matched, batch, jnp.where(batch.length >= back, token, -1)[:, None])

        def expand(matched: Array, frontier: Frontier) -> tuple[Edges, Array]:
            inherited = jnp.take_along_axis(matched, frontier.origin[..., None], axis=1, mode="clip")
            matched = self._extend(inherited, batch, frontier.token)
            return self._edges(state, batch, matched, frontier.token, frontier.path), matched

        first = self._edges(state, batch, matched, batch.anchor_token[:, None], jnp.full((requests, 1, 1), -1))
        return search(self.beam, batch, first, expand, jnp.repeat(matched, self.beam.width, axis=1)), state

    def observe(
        self, state: SuccessorTable, batch: Batch, forest: Forest, verified: Verified, accepted: Accepted
    ) -> SuccessorTable:
        row = forest.scored_rows
        best, successor = verified.shards.top_k(verified.local_logits, state.token.shape[1])
        total = verified.shards.sum(jnp.exp(verified.local_logits - best[:, :1]).sum(1, keepdims=True))
        token, usable = forest.token[row], (row >= 0) & forest.is_live[row] & jnp.isfinite(total[:, 0])
        # Of the rows with one token, the last accepted one is written, or else the last.
        rank = jnp.where(usable, row + accepted.keep[row] * forest.token.shape[0], -1)
        beaten = ((token[:, None] == token) & (rank[:, None] < rank)).any(1)
        entry = jnp.where(usable & ~beaten, token, self.vocab_size)
        return SuccessorTable(
            state.token.at[entry].set(successor, mode="drop"),
            state.probability.at[entry].set(jnp.exp(best - best[:, :1]) / total, mode="drop"),
        )

    def _extend(
        self, matched: Int[Array, "requests nodes context"], batch: Batch, token: Int[Array, "requests nodes"]
    ) -> Int[Array, "requests nodes context"]:
        """`matched[p]` is how many of a node's last tokens equal those that end at place p. Add one token."""
        longer = jnp.minimum(jnp.pad(matched[..., :-1], ((0, 0), (0, 0), (1, 0))) + 1, self.max_ngram)
        return jnp.where(batch.text[:, None] == token[..., None], longer, 0)

    def _edges(
        self,
        table: SuccessorTable,
        batch: Batch,
        matched: Int[Array, "requests nodes context"],
        token: Int[Array, "requests nodes"],
        path: Int[Array, "requests nodes depth"],
    ) -> Edges:
        requests, nodes, context = matched.shape
        request, token = jnp.repeat(jnp.arange(requests), nodes), token.ravel()
        place = jnp.arange(context)
        usable = jnp.where(place + 1 < batch.length[request, None], matched.reshape(-1, context), 0)
        # The longest matches, and of those the latest.
        rank, at = top_k((usable + place / context).astype(jnp.float32), _MATCHES)
        length = jnp.floor(jnp.maximum(rank, 0))
        votes = jnp.where(length > 0, jnp.exp2(length - length[:, :1]), 0)
        trust = length[:, :1] / (length[:, :1] + _EVEN_MATCH)

        shortlist = jnp.concatenate([batch.text[request[:, None], at + 1], table.token[token]], axis=1)
        from_text = trust * votes / jnp.maximum(votes.sum(1, keepdims=True), 1)
        shares = jnp.concatenate([from_text, (1 - trust) * _TABLE_TRUST * table.probability[token]], axis=1)
        same = shortlist[:, :, None] == shortlist[:, None]
        probability = jnp.where(jnp.tril(same, -1).any(2), 0, jnp.where(same, shares[:, None], 0).sum(2))

        path = path.reshape(requests * nodes, -1)
        edges = pick_edges(self.beam, jnp.log(probability), batch, request, path, shortlist)
        listed = jnp.log(probability.sum(1, keepdims=True))  # the rest belongs to tokens on no list
        logprob, bound = jax.tree.map(lambda values: values + listed, (edges.logprob, edges.bound))
        return edges._replace(logprob=logprob, bound=bound).under(requests, nodes)
