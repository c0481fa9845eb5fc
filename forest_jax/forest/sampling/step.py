"""What a logits processor is, and what it is given."""

from typing import Literal, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from forest_jax.forest.batch import Batch, Sampling
from forest_jax.forest.sampling.noise import gumbel_noise
from forest_jax.forest.tensor_parallel import TensorParallel

# What must be exact: the set of tokens that the cuts keep, only its best token under the noise, or neither.
Exact = Literal["kept", "winner", "nothing"]


class Rows(NamedTuple):
    """What a step may know about the rows of logits. Each row scores the token after a request's text and `path`.

    Attributes:
        batch: the requests.
        request: each row's index in the batch.
        settings: each row's copy of its request's settings.
        path: the candidates between the anchor and the scored token, in any order, padded with -1.
        shortlist: the token of each column, if the columns are not the whole vocabulary.
        shards: the devices that share the vocabulary's columns.
        exact: what the caller needs of a cut that falls beyond the leaders, which takes many passes to find.
    """

    batch: Batch
    request: Int[Array, "rows"]
    settings: Sampling
    path: Int[Array, "rows depth"]
    shortlist: Int[Array, "rows tokens"] | None
    shards: TensorParallel
    exact: Exact

    @property
    def position(self) -> Int[Array, "rows"]:
        """The place of each scored token in its request's text."""
        return self.batch.length[self.request] + (self.path >= 0).sum(1)

    def tokens(self, logits: Float[Array, "rows tokens"]) -> Int[Array, "#rows tokens"]:
        """The token that each of this device's columns stands for."""
        return self.shards.columns(logits)[None] if self.shortlist is None else self.shortlist

    def with_noise(self, scores: Float[Array, "rows tokens"]) -> Float[Array, "rows tokens"]:
        """Scores whose argmax is a sample: that of `scores / T + noise`, without the overflow at a small T."""
        noise = gumbel_noise(self.settings.seed, self.position, self.tokens(scores))
        return scores + self.settings.temperature[:, None] * noise


class Scores(NamedTuple):
    """What passes from step to step. The temperature and the cut are only noted, which saves passes over the logits.

    Attributes:
        logits: not divided by the temperature, and not cut.
        temperature: what the later steps divide the logits by.
        cut: tokens with a lower logit are dropped after the last step.
        leaders: each row's highest logits in falling order, if a step has found them.
    """

    logits: Float[Array, "rows tokens"]
    temperature: Float[Array, "rows"]
    cut: Float[Array, "rows"]
    leaders: Float[Array, "rows leaders"] | None = None

    def with_logits(self, logits: Float[Array, "rows tokens"]) -> "Scores":
        """The scores after a step that changes the logits."""
        return self._replace(logits=logits, leaders=None)

    def best(self, shards: TensorParallel) -> Float[Array, "rows"]:
        """Each row's highest logit, over all devices."""
        return shards.max(self.logits.max(1)) if self.leaders is None else self.leaders[:, 0]

    def mass(self, logits: Float[Array, "rows count"], shards: TensorParallel) -> Float[Array, "rows count"]:
        """The probability of some of the logits, relative to the best one's. It is 0 below the cut."""
        mass = jnp.exp((logits - self.best(shards)[:, None]) / self.temperature[:, None])
        return jnp.where(logits >= self.cut[:, None], mass, 0)


class LogitsProcessor(Protocol):
    """One step. It must leave alone the rows whose request does not ask for it."""

    def changes_choice(self, settings: Sampling) -> Bool[Array, "*rows"] | bool:
        """The rows whose token may not be their best logit's because of this step. With none, no step runs."""
        return True

    def apply(self, scores: Scores, rows: Rows) -> Scores:
        """The scores after this step."""
        ...


class Cut(LogitsProcessor):
    """A step that only drops tokens. The best one always stays, so a greedy row does not need it."""

    def changes_choice(self, settings: Sampling) -> bool:
        return False
