"""Batches of texts with the target's hidden states, and the anchors to draft from."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from forest_jax.flat import Flat
from forest_jax.forest.packing import pack_known
from forest_jax.models.cache import Capacity, Layout
from forest_jax.models.decoder import Decoder
from forest_jax.models.model import Model
from forest_jax.models.sharding import partition
from forest_jax.training.answers import Text


class Examples(NamedTuple):
    """Texts padded to one length.

    Attributes:
        tokens: padded with -1.
        states: the target's taps, and last its normed output, side by side.
        anchors: positions in the answers to draft from.
    """

    tokens: Int[Array, "texts length"]
    states: Float[Array, "texts length (taps+1)*hidden"]
    anchors: Int[Array, "texts anchors"]


class Batcher:
    """With `remember`, each text passes through the target once, and its states stay in the host's memory."""

    def __init__(self, target: Model, taps: tuple[int, ...], texts: Sequence[Text], *, remember: bool) -> None:
        self._decoder, self._mesh, self._taps, self._texts = Flat(target.decoder), target.mesh, taps, texts
        self._length = -(-max(len(text.tokens) for text in texts) // 16) * 16
        self._memory: dict[int, np.ndarray] | None = {} if remember else None

    def __call__(self, chosen: Sequence[int], anchors: int, random: np.random.Generator) -> Examples:
        tokens, places = np.full((len(chosen), self._length), -1, np.int32), []
        for row, (text, prompt_length) in enumerate(self._texts[index] for index in chosen):
            tokens[row, : len(text)] = text
            places.append(np.resize(random.permutation(np.arange(prompt_length, len(text) - 1)), anchors))
        return Examples(tokens, self._states(chosen, tokens), np.array(places, np.int32))  # type: ignore[arg-type]

    def _states(self, chosen: Sequence[int], tokens: np.ndarray) -> Array | np.ndarray:
        if self._memory is None:
            return _target_states(self._decoder, tokens, self._taps, self._mesh)
        if any(new := [index not in self._memory for index in chosen]):
            unseen = np.where(np.array(new)[:, None], tokens, -1)
            states = np.asarray(_target_states(self._decoder, unseen, self._taps, self._mesh))
            for row, index in enumerate(chosen):
                if new[row]:
                    self._memory[index] = states[row, : len(self._texts[index].tokens)].copy()
        held = [self._memory[index] for index in chosen]
        return np.stack([np.pad(states, ((0, self._length - len(states)), (0, 0))) for states in held])


@functools.partial(jax.jit, static_argnames=("taps", "mesh"))
def _target_states(
    target: Flat[Decoder], tokens: Int[Array, "texts length"], taps: tuple[int, ...], mesh: Mesh
) -> Float[Array, "texts length (taps+1)*hidden"]:
    def local(target: Flat[Decoder], tokens: Array) -> Array:
        decoder, (texts, length), lengths = target.tree, tokens.shape, (tokens >= 0).sum(1, dtype=jnp.int32)
        zeros = jnp.zeros_like(lengths)
        forest = pack_known(tokens, zeros, lengths, tokens.size)
        layout = Layout.of(forest, zeros[:, None], jnp.arange(texts, dtype=jnp.int32), zeros)
        streams, _ = decoder.streams(forest.token, layout, decoder.empty_cache(Capacity(texts, length, 1, 64)))
        packed = jnp.concatenate([*(streams[tap] for tap in taps), decoder.norm(streams[-1])], axis=1)
        padded = packed[forest.offsets[:-1, None] + jnp.arange(length)]
        return jnp.where(tokens[..., None] >= 0, padded, 0).astype(jnp.bfloat16)

    by_text = partition("texts")
    return jax.shard_map(local, mesh=mesh, in_specs=(partition(), by_text), out_specs=by_text, check_vma=False)(
        target, tokens
    )
