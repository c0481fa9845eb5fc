"""The device state of an engine, and the host's arrays that feed it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from forest_jax.engine.request import Request
from forest_jax.engine.scheduler.scheduler import ScheduledRequest, paged_tokens
from forest_jax.forest.batch import Sampling
from forest_jax.forest.slots import BLANK_SETTINGS, DECODING, NO_ROOM, BatchMetadata, Settings, Slots
from forest_jax.models.cache import Capacity, RecurrentState
from forest_jax.round import Models, State

NO_MOVE = -1  # the slot for which `move_state` moves nothing


def initial_state(models: Models, capacity: Capacity) -> State:
    """Return one device's empty texts and caches."""
    target = models.target.value
    drafter = models.drafter.value
    saved = []
    if capacity.saved_states:
        spare = target.empty_cache(replace(capacity, slots=capacity.saved_states, pages=0))
        saved = [layer for layer in spare.layers if isinstance(layer, RecurrentState)]
    return State(
        slots=jax.tree.map(lambda value: jnp.repeat(value[None], capacity.slots, axis=0), blank_slot(capacity)),
        cache=target.empty_cache(capacity),
        # A drafter may lag behind by any number of tokens, so it keeps them all.
        drafter=None if drafter is None else drafter.init_state(replace(capacity, windows=None)),
        saved=saved,
    )


def page_window(capacity: Capacity, max_depth: int) -> int:
    """Return the most pages that a request can gain from one of its rounds to the next."""
    return min((2 * max_depth + 1) // capacity.page_size + 2, _max_pages(capacity))


def lane_of(item: ScheduledRequest, page_size: int, window: int) -> list[int]:
    """Return one request's row of `BatchMetadata`."""
    request = item.request
    assert request.slot is not None
    length = DECODING if item.is_decoding else item.length
    room = NO_ROOM if item.is_partial else item.room
    first = max(len(request.pages) - window, 0)
    new_pages = request.pages[first:] + [0] * (window - len(request.pages))
    paged = paged_tokens(request, item.loans, page_size)
    return [request.slot, length, request.cached, request.drafted, room, paged, first, *new_pages]


def blank_lane(capacity: Capacity, window: int) -> list[int]:
    """Return a row of padding, whose slot is out of range."""
    return [capacity.slots, 0, 0, 0, NO_ROOM, 0, 0] + [0] * window


def loans_of(
    scheduled: Sequence[ScheduledRequest], capacity: Capacity, replicas: int, lanes: int
) -> Int[np.ndarray, "replicas loans 2"] | None:
    """Return the pairs that each replica enters in its `WindowMap`, if it has one, for a round of this many lanes."""
    if capacity.windows is None:
        return None
    loans = np.full((replicas, lanes * capacity.windows.ahead, 2), capacity.pages, np.int32)
    for replica in range(replicas):
        if own := [loan for item in scheduled if item.request.replica == replica for loan in item.loans]:
            loans[replica, : len(own)] = own
    return loans


def read_lanes(lanes: Int[Array, "requests columns"]) -> BatchMetadata:
    """Name the columns of the rows above."""
    scalars = len(BatchMetadata._fields) - 1
    return BatchMetadata._make([*(lanes[:, column] for column in range(scalars)), lanes[:, scalars:]])


def blank_slot(capacity: Capacity) -> Slots:
    """Return the contents of a slot that no request has used."""
    return _contents([], [], BLANK_SETTINGS, capacity)


def slot_contents(request: Request, capacity: Capacity) -> Slots:
    """Return one request's entry in each array of `Slots`."""
    sampling = Sampling.of(request.params, request.seed, request.stop_ids)
    settings = Settings.of(request.prompt_length, request.limit, request.stop_ids, sampling)
    return _contents(request.tokens, request.pages, settings, capacity)


def _contents(tokens: list[int], pages: list[int], settings: Settings, capacity: Capacity) -> Slots:
    text = np.zeros(capacity.max_context, np.int32)
    text[: len(tokens)] = tokens
    page_table = np.zeros(_max_pages(capacity), np.int32)
    page_table[: len(pages)] = pages
    return Slots(text, np.int32(len(tokens)), page_table, settings.to_words())  # type: ignore[arg-type]


def fill_slot(slots: Slots, slot: jax.Array, contents: Slots) -> Slots:
    """Write one request's contents to a slot. Nothing changes if the slot is out of range."""
    return jax.tree.map(lambda whole, part: whole.at[slot].set(part, mode="drop"), slots, contents)


def move_state(state: State, slot: jax.Array, place: jax.Array, *, save: bool) -> State:
    """Copy the target's recurrent state from a slot to a saved place, or back, unless the slot is `NO_MOVE`."""
    layers = list(state.cache.layers)
    saved = list(state.saved)
    recurrent = [(index, layer) for index, layer in enumerate(layers) if isinstance(layer, RecurrentState)]
    for number, (index, layer) in enumerate(recurrent):
        if save:
            saved[number] = saved[number].with_slot(place, layer, slot, slot >= 0)
        else:
            layers[index] = layer.with_slot(slot, saved[number], place, slot >= 0)
    return state._replace(cache=replace(state.cache, layers=tuple(layers)), saved=saved)


def size_in_bytes(arrays: Any) -> int:
    """Return the size of a pytree of arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def _max_pages(capacity: Capacity) -> int:
    return -(-capacity.max_context // capacity.page_size)
