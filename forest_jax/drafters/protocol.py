"""What the engine asks of a drafter."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
from jaxtyping import Array, Float

from forest_jax.forest.acceptance import Accepted
from forest_jax.forest.batch import Batch
from forest_jax.forest.growth import Pool
from forest_jax.forest.packing import Forest
from forest_jax.models.cache import Capacity


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Verified:
    """What the target computed for a forest.

    Attributes:
        logits: for the forest's `scored_rows`.
    """

    logits: Float[Array, "scored vocabulary"]


class Drafter(Protocol):
    """A pytree of weights with pure methods over an explicit state. Nothing that it does can change the output.

    Subclass it to inherit the defaults, which suit a drafter without state.
    """

    @property
    def max_depth(self) -> int:
        """The depth of its deepest candidates."""
        ...

    def draft(self, state: Any, batch: Batch) -> tuple[Pool, Any]:
        """Consume `text[drafted:length]` of each request, then offer candidates for what follows."""
        ...

    @property
    def max_lag(self) -> int | None:
        """The most tokens that `draft` can consume for a request; `catch_up` gets longer gaps. None for any."""
        return None

    def init_state(self, capacity: Capacity) -> Any:
        """A pytree of arrays, which each call donates to the next."""
        return ()

    def catch_up(self, state: Any, batch: Batch, missed: Forest) -> Any:
        """Consume known tokens that start at `batch.drafted`, as in a prefill."""
        return state

    def observe(self, state: Any, batch: Batch, forest: Forest, verified: Verified, accepted: Accepted) -> Any:
        """Learn from a verification. It follows every round, including those without drafting."""
        return state
