"""The running requests' state on the device, and the batch that a round makes of it.

The device knows each request's length, and whether it has ended. So the host can launch a round before it has read the
one before.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from forest_jax.config.sections import SamplingParams
from forest_jax.forest.batch import Batch, DraftThresholds, Mode, Sampling, SteeredBatch
from forest_jax.forest.sampling.sampler import NO_TOKEN

DECODING = -1  # in `BatchMetadata.length`: the request reads its anchor alone, wherever that is
NO_ROOM = -1  # in `Batch.room`, for a request that gets no token in this round
_STOP_IDS = 8  # that the device watches for; any other costs its request one more round


class BatchMetadata(NamedTuple):
    """What the host decides anew for each round. Padding has a length of 0.

    Attributes:
        slot: the request's slot.
        length: where its chunk of known tokens ends, or `DECODING`.
        cached: where that chunk starts.
        drafted: how many tokens the drafter has consumed.
        room: the greatest depth of candidate, before the request's limit and its pages lower that.
        paged: how many tokens its pages hold.
        first_new_page: the place in its page table at which `new_pages` go.
        new_pages: its last few pages, which include any that it has gained since its last round.
    """

    slot: Int[Array, "requests"]
    length: Int[Array, "requests"]
    cached: Int[Array, "requests"]
    drafted: Int[Array, "requests"]
    room: Int[Array, "requests"]
    paged: Int[Array, "requests"]
    first_new_page: Int[Array, "requests"]
    new_pages: Int[Array, "requests window"]


class Settings(NamedTuple):
    """What never changes of a running request.

    Attributes:
        prompt_length: how many of its tokens are the prompt.
        limit: the length at which it ends.
        stop_ids: some of the tokens that end it, padded with `NO_TOKEN`. The host knows all its stop rules.
        sampling: how its tokens are picked.
    """

    prompt_length: Int[Array, "*requests"]
    limit: Int[Array, "*requests"]
    stop_ids: Int[Array, "*requests stops"]
    sampling: Sampling

    @classmethod
    def of(cls, prompt_length: int, limit: int, stop_ids: Iterable[int], sampling: Sampling) -> "Settings":
        """One request's, on the host."""
        watched = [*sorted(stop_ids), *[NO_TOKEN] * _STOP_IDS][:_STOP_IDS]
        return cls._make([np.int32(prompt_length), np.int32(limit), np.array(watched, np.int32), sampling])

    def to_words(self) -> Int[np.ndarray, "words"]:
        """The bits of one request's. They are kept as one array, since each array adds to the cost of every launch."""
        leaves = [leaf.astype(np.int32) if leaf.dtype == bool else leaf for leaf in jax.tree.leaves(self)]
        return np.concatenate([leaf.ravel().view(np.int32) for leaf in leaves])

    @classmethod
    def from_words(cls, of_slots: Int[Array, "slots words"], slot: Int[Array, "requests"], *, lean: bool) -> "Settings":
        """The inverse of `to_words`, for some slots. If `lean`, it skips the optional settings, which come last."""
        blank, structure = jax.tree.flatten(_LEAN_SETTINGS if lean else BLANK_SETTINGS)
        *cuts, size = np.cumsum([leaf.size for leaf in blank]).tolist()
        words = of_slots[slot, :size]
        parts = jnp.split(words, cuts, axis=1)
        leaves = [
            (part != 0 if leaf.dtype == bool else part.view(leaf.dtype)).reshape(len(words), *leaf.shape)
            for leaf, part in zip(blank, parts, strict=True)
        ]
        return jax.tree.unflatten(structure, leaves)


BLANK_SETTINGS = Settings.of(0, 0, (), Sampling.of(SamplingParams(), seed=(0, 0)))
_LEAN_SETTINGS = BLANK_SETTINGS._replace(sampling=BLANK_SETTINGS.sampling.without_optional())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slots:
    """What stays on the device for every running request.

    Attributes:
        text: its prompt and output.
        length: its known tokens, or 0 once it has ended.
        page_table: its pages.
        settings: the words of its `Settings`.
    """

    text: Int[Array, "slots context"]
    length: Int[Array, "slots"]
    page_table: Int[Array, "slots max_pages"]
    settings: Int[Array, "slots words"]

    def with_new_pages(self, metadata: BatchMetadata) -> "Slots":
        """Enter the pages that the host has reserved for this round."""
        place = metadata.first_new_page[:, None] + jnp.arange(metadata.new_pages.shape[1])
        page_table = self.page_table.at[metadata.slot[:, None], place].set(metadata.new_pages, mode="drop")
        return replace(self, page_table=page_table)

    def gather(
        self, metadata: BatchMetadata, mode: Mode, thresholds: DraftThresholds | None = None
    ) -> tuple[Batch, Int[Array, "requests"]]:
        """The batch of one round, and the place in it of each lane of the metadata.

        Requests that have ended become padding. That goes last, where kernels can skip it.
        """
        is_decoding = metadata.length == DECODING
        length = jnp.where(is_decoding, self.length[metadata.slot], metadata.length)
        lanes = metadata._replace(length=length, cached=jnp.where(is_decoding, length - 1, metadata.cached))
        place = _live_first(length)
        lane = (place[:, None] == jnp.arange(len(place))).argmax(0)
        lanes = jax.tree.map(lambda values: values[lane], lanes)

        is_live = lanes.length > 0
        # Padding repeats the first request's settings, so it asks for no extra step.
        slot = jnp.where(is_live, lanes.slot, lanes.slot[0])
        settings = Settings.from_words(self.settings, slot, lean=mode.greedy)
        room = jnp.minimum(lanes.room, jnp.minimum(settings.limit - 1, lanes.paged) - lanes.length)
        batch = SteeredBatch(
            slot=jnp.where(is_live, lanes.slot, len(self.length)),
            text=self.text[slot],
            length=lanes.length,
            prompt_length=settings.prompt_length,
            cached=jnp.where(is_live, lanes.cached, 0),
            drafted=jnp.where(is_live, lanes.drafted, 0),
            room=jnp.where(is_live, room, NO_ROOM),
            page_table=self.page_table[slot],
            sampling=_still_in_force(settings, lanes.length),
            terms=thresholds,
            mode=mode,
        )
        return batch, place

    def append(self, batch: Batch, tokens: Int[Array, "requests most"], count: Int[Array, "requests"]) -> "Slots":
        """Add each request's first `count` tokens to its text, and note which requests end with them."""
        slots, context = self.text.shape
        step = jnp.arange(tokens.shape[1])
        is_new = step < count[:, None]
        position = jnp.where(is_new, batch.length[:, None] + step, context)
        text = self.text.at[batch.slot[:, None], position].set(tokens, mode="drop")

        settings = Settings.from_words(self.settings, batch.slot, lean=True)
        is_stop = (tokens[..., None] == settings.stop_ids[:, None]).any(2) | (tokens == NO_TOKEN)
        length = batch.length + count
        ends = (is_new & is_stop).any(1) | (length >= settings.limit)
        advanced = jnp.where(count > 0, batch.slot, slots)
        return replace(self, text=text, length=self.length.at[advanced].set(jnp.where(ends, 0, length), mode="drop"))


def _still_in_force(settings: Settings, length: Int[Array, "requests"]) -> Sampling:
    """A request that has its `min_tokens` no longer asks for the step, and padding never does."""
    sampling = settings.sampling
    if sampling.min_tokens is None:
        return sampling
    is_short = (length > 0) & (length - settings.prompt_length < sampling.min_tokens)
    return replace(sampling, min_tokens=jnp.where(is_short, sampling.min_tokens, 0))


def _live_first(length: Int[Array, "requests"]) -> Int[Array, "requests"]:
    """Each lane's place when those without a length go last, and the order is otherwise kept."""
    lane = jnp.arange(len(length))
    rank = jnp.where(length > 0, lane, lane + len(length))
    return (rank < rank[:, None]).sum(1, dtype=jnp.int32)
