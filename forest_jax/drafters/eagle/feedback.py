"""Keeps, on the device, what the verifier said about each request's latest tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt16

from forest_jax.drafters.eagle.drafter import Committed, Context
from forest_jax.drafters.eagle.specblock import SpecBlockDrafter
from forest_jax.drafters.protocol import Verified, Wrapped, Wrapper
from forest_jax.forest.acceptance import Accepted
from forest_jax.forest.batch import Batch
from forest_jax.forest.packing import Forest
from forest_jax.models.cache import Capacity

_WINDOW = 256  # positions
_LIKELIEST = 8  # of the target's tokens at each


class Feedback(NamedTuple):
    """What the target made of each request's latest positions, in a ring buffer.

    Attributes:
        states: the bits of its embedding and its auxiliary hidden states in bfloat16.
        token: the target's likeliest tokens after it.
        probability: theirs among these; 0 where the target gave no logits.
        surprise: over the request's rejections within a first block, the draft's doubt in the right token.
    """

    states: UInt16[Array, "slots window width"]
    token: Int[Array, "slots window likeliest"]
    probability: Float[Array, "slots window likeliest"]
    surprise: Float[Array, "slots"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WithFeedback(Wrapper):
    """Drafts as `inner` does, and also keeps its `Feedback`."""

    inner: SpecBlockDrafter

    def own_state(self, capacity: Capacity) -> Feedback:
        shape = self.inner.model.shape
        places = (capacity.slots, min(_WINDOW, capacity.max_context))
        return Feedback(
            jnp.zeros((*places, shape.body.hidden_size + len(shape.taps) * shape.tap_size), jnp.uint16),
            jnp.zeros((*places, _LIKELIEST), jnp.int32),
            jnp.zeros((*places, _LIKELIEST), jnp.float32),
            jnp.zeros(capacity.slots, jnp.float32),
        )

    def observe(self, state: Wrapped, batch: Batch, forest: Forest, verified: Verified, accepted: Accepted) -> Wrapped:
        assert verified.aux_hidden_states is not None
        own = state.own
        slots, window, _ = own.states.shape
        chains, row, _ = Committed.of(batch, forest, accepted)
        scored = row if forest.max_depth else chains.request
        best, token = verified.shards.top_k(verified.local_logits[scored], _LIKELIEST)
        has_logits = (forest.depth[row] >= 0) & jnp.isfinite(best[:, 0])  # a mask leaves none after a stop token
        probability = jnp.where(has_logits[:, None], jax.nn.softmax(best), 0)
        embedded = self.inner.embedding.lookup(forest.token[row])
        states = jnp.concatenate([embedded, verified.aux_hidden_states[row]], axis=1)
        bits = lax.bitcast_convert_type(states.astype(jnp.bfloat16), jnp.uint16)
        is_latest = chains.is_live & (chains.position + window > chains.position[chains.anchor][chains.request])
        slot = jnp.where(is_latest, batch.slot[chains.request], slots)
        place = chains.position % window

        surprise = jnp.where(batch.cached > 0, own.surprise[batch.slot], 0)
        if forest.max_depth:
            surprise += self._doubt(state.inner, batch, accepted)
        feedback = Feedback(
            states=own.states.at[slot, place].set(bits, mode="drop"),
            token=own.token.at[slot, place].set(token, mode="drop"),
            probability=own.probability.at[slot, place].set(probability, mode="drop"),
            surprise=own.surprise.at[batch.slot].set(surprise, mode="drop"),
        )
        return Wrapped(self.inner.observe(state.inner, batch, forest, verified, accepted), feedback)

    def _doubt(self, context: Context, batch: Batch, accepted: Accepted) -> Float[Array, "requests"]:
        """One less the first block's probability of the token that ended the path."""
        model = self.inner.model
        tensor_parallel = self.inner.output.tensor_parallel
        slot = accepted.count - 1
        logits = self.inner.logits(model.norm(context.newest[batch.slot, slot]), jnp.int32(len(slot)))
        weights = jnp.exp(logits - tensor_parallel.max(logits.max(1, keepdims=True)))
        token = accepted.tokens[jnp.arange(len(slot)), slot]
        is_right = model.vocabulary.token_of(tensor_parallel.columns(logits)) == token[:, None]
        chance = tensor_parallel.sum((weights * is_right).sum(1)) / tensor_parallel.sum(weights.sum(1))
        return jnp.where(slot < jnp.minimum(batch.room, model.shape.slots), 1 - chance, 0)
