"""The table of the target's likeliest tokens after a context.

Token Recycling (Luo et al.) keeps them for each token. This table also hashes longer contexts, and some that leave out
the newest token. Those let the rejected siblings of a token that nobody guessed tell what follows it.

Requests with a salt write to entries of their own, each marked with its salt. They read those, and the table that
was loaded. So the other entries hold nothing of theirs, not even a gap.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from forest_jax.drafters.retrieval.nodes import Guesses, Likeliest, Nodes, sum_equal
from forest_jax.forest.sampling.noise import fork


class Context(NamedTuple):
    """The `length` tokens that come before a node's newest `skipped`."""

    length: int
    skipped: int = 0


# Files name a context by its place here, and hold keys that were made with `_BASE`.
SHORT_CONTEXTS = (Context(1), Context(2), Context(4), Context(2, skipped=1), Context(0))
CONTEXTS = (*SHORT_CONTEXTS, Context(8), Context(16), Context(32))
_BASE = 0x9E3779B1
_OF_THE_PARENT = SHORT_CONTEXTS.index(Context(4))  # also read one token back: a runner-up often comes a token later
_MOST_ENTRIES = 65521  # of a hashed context; a prime
_MOST_SALTED_ENTRIES = 32768  # of any context, for all salts together
_HEAD = 5  # words of an entry before its successors
_ROWS_AN_ENTRY = 4  # that one round averages


class Entries(NamedTuple):
    """What the table knows of some contexts. It keeps each as one row of words, which one gather reads.

    Attributes:
        key: the hash of the context's tokens. That of one token is the token.
        seen: how many rows have written it; 0 for an unused entry.
        written: the table's clock when the last one did.
        salt: that of the requests which may read it, or zeros for those without one.
        token: the likeliest successors, best first.
        probability: a running mean of theirs, or 0 for an unused place.
    """

    key: Int[Array, "*entries"]
    seen: Int[Array, "*entries"]
    written: Int[Array, "*entries"]
    salt: Int[Array, "*entries 2"]
    token: Int[Array, "*entries successors"]
    probability: Float[Array, "*entries successors"]

    @classmethod
    def from_words(cls, words: Int[Array, "*entries words"]) -> "Entries":
        middle = (_HEAD + words.shape[-1]) // 2
        token, probability = words[..., _HEAD:middle], words[..., middle:].view(np.float32)
        return cls(words[..., 0], words[..., 1], words[..., 2], words[..., 3:_HEAD], token, probability)

    def to_words(self) -> Int[Array, "*entries words"]:
        """On the host or on the device, wherever the entries are."""
        scalars = [part[..., None] for part in (self.key, self.seen, self.written)]
        parts = [*scalars, self.salt, self.token, self.probability.view(np.int32)]
        return self.key.__array_namespace__().concat(parts, axis=-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SuccessorTable:
    """Each kind of context has entries of its own, and a new key replaces an old one.

    Attributes:
        words: the entries, and after `with_salted_entries` those of the salts behind them.
        clock: the rounds that have written any.
        vocab_size: the target's.
        shares_outputs: whether it has the long contexts, which find the suffixes of earlier outputs.
    """

    words: Int[Array, "entries words"]
    clock: Int[Array, ""]
    vocab_size: int = field(metadata={"static": True})
    shares_outputs: bool = field(metadata={"static": True})

    @classmethod
    def empty(cls, vocab_size: int, successors: int, *, shares_outputs: bool) -> "SuccessorTable":
        """On the host."""
        entries = _sizes(vocab_size, CONTEXTS if shares_outputs else SHORT_CONTEXTS).sum()
        words = np.zeros((entries, _HEAD + 2 * successors), np.int32)
        return cls(words, np.zeros((), np.int32), vocab_size, shares_outputs)  # type: ignore[arg-type]

    @property
    def contexts(self) -> tuple[Context, ...]:
        return CONTEXTS if self.shares_outputs else SHORT_CONTEXTS

    @property
    def successors(self) -> int:
        return (self.words.shape[1] - _HEAD) // 2

    @property
    def sizes(self) -> Int[np.ndarray, "contexts"]:
        """How many entries each kind of context has."""
        return _sizes(self.vocab_size, self.contexts)

    @property
    def _salted_size(self) -> int:
        return min(16 * self.vocab_size, _MOST_SALTED_ENTRIES)

    def with_salted_entries(self) -> "SuccessorTable":
        """The table that an engine writes to, from the one that was loaded."""
        return replace(self, words=jnp.pad(self.words, ((0, len(self.contexts) * self._salted_size), (0, 0))))

    def place_of(self, kind: Int[np.ndarray, "..."], key: Int[Array, "*entries"]) -> Int[Array, "*entries"]:
        """The entry that a key of a kind of context belongs in."""
        first = np.cumsum(self.sizes, dtype=np.int32) - self.sizes
        return first[kind] + key % self.sizes[kind]

    def guesses(self, nodes: Nodes, loaded: "SuccessorTable | None" = None) -> Guesses:
        """The successors of each node's parent, and then those of each of its own contexts.

        A salt that has no entry for a context reads that of `loaded`.
        """
        kind = np.array([_OF_THE_PARENT, *range(len(self.contexts))])
        key = _keys(nodes, (self.contexts[_OF_THE_PARENT]._replace(skipped=1), *self.contexts))
        entries = self._read(nodes, kind, key, loaded)

        def for_each_successor(values: Array) -> Array:
            return jnp.repeat(values, self.successors, axis=1)

        probability = entries.probability.reshape(len(key), -1)
        root = jnp.sqrt(probability)
        rarity = for_each_successor(1 / jnp.maximum(entries.seen, 1))
        age = (self.clock - entries.written).astype(jnp.uint32)  # right even once the clock has wrapped around
        freshness = for_each_successor(1 / (1 + age / 4))
        return Guesses.of(
            jnp.where(probability > 0, entries.token.reshape(probability.shape), -1),
            root,
            jnp.log(probability + 1e-3) / 4,
            rarity,
            rarity * root,
            freshness,
            freshness * root,
        )

    def learn(
        self, nodes: Nodes, likeliest: Likeliest, loaded: "SuccessorTable | None" = None, *, averages: bool = True
    ) -> "SuccessorTable":
        """Write each row to the entries of its contexts, accepted or not.

        An entry is averaged with its rows, as if it were one more. Without `averages`, its first row replaces it.
        """
        kind = np.arange(len(self.contexts))
        key = _keys(nodes, self.contexts)
        place = self._place_for(nodes, kind, key)
        salt = jnp.broadcast_to(0 if nodes.salt is None else nodes.salt[:, None], (*key.shape, 2)).astype(jnp.int32)
        is_output = likeliest.is_accepted[:, None]
        writes = likeliest.is_usable[:, None] & (is_output | (kind < len(SHORT_CONTEXTS)))
        is_first, source = _writers(place, writes, likeliest.is_accepted)
        if nodes.salt is not None:  # rows of two salts may want one place
            source = jnp.where((nodes.salt[source] == salt[:, :, None]).all(3), source, -1)
        if averages:
            new = _averaged(self._read(nodes, kind, key, loaded), source, likeliest)
        else:
            lists = (jnp.repeat(part[:, None], len(kind), axis=1) for part in (likeliest.token, likeliest.probability))
            new = Entries(key, jnp.ones_like(key), jnp.zeros_like(key), salt, *lists)
        clock = self.clock + likeliest.is_usable.any()
        new = new._replace(key=key, salt=salt, written=jnp.broadcast_to(clock, key.shape))
        # No entry is written twice, so the devices of a mesh cannot come to differ.
        words = self.words.at[jnp.where(is_first, place, len(self.words))].set(new.to_words(), mode="drop")
        return replace(self, words=words, clock=clock)

    def _place_for(
        self, nodes: Nodes, kind: Int[np.ndarray, "contexts"], key: Int[Array, "rows contexts"]
    ) -> Int[Array, "rows contexts"]:
        """A salt scrambles its places. If it only shifted them, the entries that it displaces would spell its text."""
        place = self.place_of(kind, key)
        if nodes.salt is None:
            return place
        seed = jnp.repeat(nodes.salt.astype(jnp.uint32), len(kind), axis=0)
        scrambled = fork(seed, key.ravel())[:, 0].reshape(key.shape) % self._salted_size
        first = (self.sizes.sum() + kind * self._salted_size).astype(np.int32)
        # Without the barrier, XLA would scramble anew for each word that it gathers.
        return lax.optimization_barrier(jnp.where(nodes.is_salted[:, None], first + scrambled.astype(jnp.int32), place))

    def _read(
        self,
        nodes: Nodes,
        kind: Int[np.ndarray, "contexts"],
        key: Int[Array, "rows contexts"],
        loaded: "SuccessorTable | None",
    ) -> Entries:
        """An entry that another key or another salt holds reads as unused."""
        words = self.words[self._place_for(nodes, kind, key)]
        if nodes.salt is not None:
            found = Entries.from_words(words)
            is_own = (found.key == key) & (found.salt == nodes.salt[:, None]).all(2)
            of_file = 0 if loaded is None else jnp.take(loaded.words, self.place_of(kind, key), axis=0, mode="clip")
            words = jnp.where((is_own | ~nodes.is_salted[:, None])[..., None], words, of_file)
        return Entries.from_words(jnp.where(words[..., :1] == key[..., None], words, 0))


def _sizes(vocab_size: int, contexts: tuple[Context, ...]) -> Int[np.ndarray, "contexts"]:
    hashed = min(16 * vocab_size + 1, _MOST_ENTRIES)
    return np.array([vocab_size**length if length < 2 else hashed for length, _ in contexts], np.int32)


def _keys(nodes: Nodes, contexts: tuple[Context, ...]) -> Int[Array, "rows contexts"]:
    """A polynomial in each context's tokens."""
    reach = max(length + skipped for length, skipped in contexts)
    factor = np.zeros((len(contexts), reach), np.uint32)
    for factors, (length, skipped) in zip(factor, contexts, strict=True):
        factors[skipped : skipped + length] = [pow(_BASE, power, 2**32) for power in range(length)]
    return (nodes.recent[:, None, :reach] * factor.view(np.int32)).sum(2, dtype=jnp.int32)


def _averaged(old: Entries, source: Int[Array, "rows contexts sources"], likeliest: Likeliest) -> Entries:
    """The mean of each entry and the rows that `source` names for it, cut to as many successors."""
    shape = old.token.shape

    def listed(of_entry: Array, of_rows: Array) -> Array:
        of_rows = jnp.where(source[..., None] >= 0, of_rows[source], 0)
        return jnp.concatenate([of_entry[:, :, None], of_rows], axis=2).reshape(old.key.size, -1)

    token = listed(old.token, likeliest.token)
    token, total = _best(token, sum_equal(token, listed(old.probability, likeliest.probability)), shape[2])
    rows = (source >= 0).sum(2, dtype=jnp.int32)
    mean = total.reshape(shape) / jnp.maximum(rows + (old.seen > 0), 1)[..., None]
    seen = jnp.minimum(old.seen, 2**30) + rows
    return old._replace(seen=seen, token=token.reshape(shape), probability=jnp.clip(mean, 0, 1))


def _best(
    token: Int[Array, "lists listed"], total: Float[Array, "lists listed"], count: int
) -> tuple[Int[Array, "lists {count}"], Float[Array, "lists {count}"]]:
    """The tokens with the highest totals, and those. Comparisons take a GPU fewer kernels than a top-k of so few."""
    is_earlier = jnp.tri(total.shape[1], k=-1, dtype=bool)
    is_ahead = jnp.where(is_earlier, total[:, None] >= total[..., None], total[:, None] > total[..., None])
    has_rank = is_ahead.sum(2)[:, None] == jnp.arange(count)[:, None]
    best = jnp.where(has_rank, token[:, None], 0).sum(2, dtype=jnp.int32)
    return best, jnp.where(has_rank, total[:, None], 0).sum(2)


def _writers(
    place: Int[Array, "rows contexts"], writes: Bool[Array, "rows contexts"], is_accepted: Bool[Array, "rows"]
) -> tuple[Bool[Array, "rows contexts"], Int[Array, "rows contexts sources"]]:
    """Whether each row is the first to write its entry, and that entry's first few rows, padded with -1.

    Accepted rows come first, and then the others in the forest's order.
    """
    rows = len(place)
    row = jnp.arange(rows, dtype=jnp.int32)
    rank = jnp.where(is_accepted, row, row + rows)
    shares_entry = (place[..., None] == place.T) & writes.T
    turn = (shares_entry & (rank < rank[:, None, None])).sum(2)
    has_turn = turn.T[:, None] == jnp.arange(min(_ROWS_AN_ENTRY, rows))[:, None]
    return writes & (turn == 0), jnp.where(shares_entry[:, :, None] & has_turn, row, -1).max(3)
