"""The nodes whose next token retrieval guesses, and the guesses of its sources."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from forest_jax.forest.batch import Batch
from forest_jax.forest.packing import Forest, candidate_paths

RECENT = 64  # tokens that a node knows of its own text


class Nodes(NamedTuple):
    """Each is a request's text and then a path of candidates.

    Attributes:
        request: its index in the batch.
        length: the tokens of text and path.
        recent: the last of them, newest first, and -1 before the text.
        salt: its request's, as in `Sampling`.
    """

    request: Int[Array, "rows"]
    length: Int[Array, "rows"]
    recent: Int[Array, "rows recent"]
    salt: Int[Array, "rows 2"] | None = None

    @property
    def is_salted(self) -> Bool[Array, "rows"]:
        """Whether what is learnt from it must stay with its salt."""
        return jnp.zeros(len(self.request), bool) if self.salt is None else (self.salt != 0).any(1)

    @classmethod
    def of_paths(cls, batch: Batch, path: Int[Array, "requests nodes depth"]) -> "Nodes":
        """The nodes at the ends of paths that run from below the anchor down, padded with -1."""
        requests, nodes, depth = path.shape
        path = path.reshape(-1, depth)
        steps = (path >= 0).sum(1, dtype=jnp.int32)
        upwards = jnp.take_along_axis(path, jnp.maximum(steps[:, None] - 1 - jnp.arange(depth), 0), axis=1)
        return cls._of(batch, jnp.arange(requests * nodes) // nodes, upwards, steps)

    @classmethod
    def of_forest(cls, batch: Batch, forest: Forest) -> "Nodes":
        """The nodes of a forest's scored rows."""
        row = forest.scored_rows
        upwards = candidate_paths(forest, row)
        return cls._of(batch, forest.request[row], upwards, forest.depth[row])

    @classmethod
    def _of(
        cls, batch: Batch, request: Int[Array, "rows"], upwards: Int[Array, "rows depth"], steps: Int[Array, "rows"]
    ) -> "Nodes":
        length = batch.length[request] + steps
        back = jnp.arange(RECENT)
        position = length[:, None] - 1 - back
        of_text = jnp.where(position >= 0, batch.text[request[:, None], jnp.maximum(position, 0)], -1)
        of_path = jnp.pad(upwards, ((0, 0), (0, RECENT - upwards.shape[1])))
        salt = None if batch.sampling.salt is None else batch.sampling.salt[request]
        return cls(request, length, jnp.where(back < steps[:, None], of_path, of_text), salt)


class Guesses(NamedTuple):
    """Tokens that may follow each node. Several guesses may name one token.

    Attributes:
        token: the guess, or -1 where a source has none.
        features: what its source knows that bears on whether it is right.
    """

    token: Int[Array, "rows guesses"]
    features: Float[Array, "rows guesses features"]

    @classmethod
    def of(cls, token: Int[Array, "rows guesses"], *features: Array) -> "Guesses":
        """The first feature is a constant, whose weight is the trust in the source as such."""
        every = (jnp.ones(()), *features)
        columns = [jnp.broadcast_to(feature, token.shape).astype(jnp.float32) for feature in every]
        return cls(token, jnp.stack(columns, axis=2))


class Likeliest(NamedTuple):
    """The target's best tokens after each scored row.

    Attributes:
        token: the tokens, best first.
        probability: theirs, among the whole vocabulary.
        is_usable: false for padding, and for logits that are not finite.
        is_accepted: whether the row became a part of its request's text.
    """

    token: Int[Array, "rows successors"]
    probability: Float[Array, "rows successors"]
    is_usable: Bool[Array, "rows"]
    is_accepted: Bool[Array, "rows"]


def sum_equal(token: Int[Array, "rows listed"], share: Float[Array, "rows listed"]) -> Float[Array, "rows listed"]:
    """Give the first of a row's equal tokens the sum of their shares, and the others `-inf`."""
    same = token[:, :, None] == token[:, None]
    is_earlier = jnp.tri(token.shape[1], k=-1, dtype=bool)
    return jnp.where(same, jnp.where(is_earlier, -jnp.inf, share[:, None]), 0).sum(2)
