"""Drafting without a model: matches in the request's text and a table of successors, under one learned ranking."""

import functools
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from forest_jax.drafters.protocol import Drafter, Verified
from forest_jax.drafters.retrieval.copying import with_copy
from forest_jax.drafters.retrieval.matching import guesses_from_text
from forest_jax.drafters.retrieval.memory import Memory
from forest_jax.drafters.retrieval.nodes import Guesses, Likeliest, Nodes
from forest_jax.drafters.retrieval.ranking import gather_guesses
from forest_jax.drafters.search.beam import Beam, Edges, Frontier, search
from forest_jax.drafters.search.edges import pick_edges
from forest_jax.forest.acceptance import Accepted
from forest_jax.forest.batch import Batch
from forest_jax.forest.growth import Pool
from forest_jax.forest.packing import Forest
from forest_jax.models.cache import Capacity


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RetrievalDrafter(Drafter):
    """Searches the first `searched_levels` with the beam, and copies the deeper ones from the text."""

    first_memory: Memory
    beam: Beam = field(metadata={"static": True})
    max_ngram: int = field(metadata={"static": True})
    searched_levels: int = field(metadata={"static": True})

    @property
    def max_depth(self) -> int:
        return self.beam.depth

    def sized_for(self, nodes: int) -> Drafter:
        return replace(self, beam=self.beam.sized_for(nodes))

    def init_state(self, capacity: Capacity) -> Memory:
        return self.first_memory._replace(table=self.first_memory.table.with_salted_entries())

    def draft(self, state: Memory, batch: Batch) -> tuple[Pool, Memory]:
        children = functools.partial(self.children, state, batch)

        def expand(carry: None, frontier: Frontier) -> tuple[Edges, None]:
            return children(frontier.path), carry

        # A copy is no draw, and cannot follow an earlier request's output.
        can_copy = not (self.beam.draws or state.table.shares_outputs)
        searched = replace(self.beam, depth=min(self.searched_levels, self.beam.depth)) if can_copy else self.beam
        pool = search(searched, batch, None, expand, None, unroll="all")
        if searched.depth < self.beam.depth:
            pool = with_copy(pool, self.beam, batch, children, self.max_ngram)
        return pool, state

    def observe(self, state: Memory, batch: Batch, forest: Forest, verified: Verified, accepted: Accepted) -> Memory:
        nodes = Nodes.of_forest(batch, forest)
        likeliest = _likeliest(forest, verified, accepted, state.table.successors)
        if not forest.max_depth:  # a plain round should cost as little as it can
            return state._replace(table=state.table.learn(nodes, likeliest, averages=False))
        unsalted = likeliest._replace(is_usable=likeliest.is_usable & ~nodes.is_salted)  # the ranker serves everyone
        ranker = state.ranker.learn(self._guesses(state, batch, nodes), _samples(batch, nodes), unsalted)
        # Always true, but it puts the table's writes after the ranker's reads. Else XLA may copy the table.
        is_usable = likeliest.is_usable & (ranker.squares[0, 0, 0] >= 0)
        table = state.table.learn(nodes, likeliest._replace(is_usable=is_usable), self.first_memory.table)
        return Memory(table, ranker)

    def children(self, state: Memory, batch: Batch, path: Int[Array, "requests nodes depth"]) -> Edges:
        """The children of any nodes, each given by its tokens from below the anchor down, padded with -1."""
        nodes = Nodes.of_paths(batch, path)
        guesses = self._guesses(state, batch, nodes)
        odds = state.ranker.odds(guesses, _samples(batch, nodes), state.table.successors)
        shortlist = jnp.maximum(guesses.token, 0)
        edges = pick_edges(self.beam, jnp.log(odds), batch, nodes.request, path.reshape(len(odds), -1), shortlist)
        listed = -jnp.log1p(1 / odds.sum(1, keepdims=True))  # the rest belongs to tokens that nobody guessed
        bound = None if edges.bound is None else edges.bound + listed
        return edges._replace(logprob=edges.logprob + listed, bound=bound).under(*path.shape[:2])

    def _guesses(self, state: Memory, batch: Batch, nodes: Nodes) -> Guesses:
        # Without the barrier, XLA would gather the recent tokens anew in every kernel that reads them.
        nodes = nodes._replace(recent=jax.lax.optimization_barrier(nodes.recent))
        from_table = state.table.guesses(nodes, self.first_memory.table)
        return gather_guesses(nodes, guesses_from_text(batch, nodes, self.max_ngram), from_table)


def _samples(batch: Batch, nodes: Nodes) -> Array:
    return batch.sampling.temperature[nodes.request] > 0


def _likeliest(forest: Forest, verified: Verified, accepted: Accepted, successors: int) -> Likeliest:
    row = forest.scored_rows
    best, token = verified.shards.top_k(verified.local_logits, successors)
    total = verified.shards.sum(jnp.exp(verified.local_logits - best[:, :1]).sum(1, keepdims=True))
    is_usable = (row >= 0) & forest.is_live[row] & jnp.isfinite(total[:, 0])
    # A constraint can leave so few tokens that the columns past the vocabulary come next.
    token = jnp.minimum(token, verified.vocab_size - 1)
    return Likeliest(token, jnp.exp(best - best[:, :1]) / total, is_usable, accepted.keep[row])
