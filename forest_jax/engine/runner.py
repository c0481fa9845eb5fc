"""Holds the device state, and turns the scheduler's work into rounds."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from forest_jax.config import SamplingParams
from forest_jax.engine.request import Request
from forest_jax.engine.scheduler import Work
from forest_jax.forest.batch import Batch, Sampling, Schedule, Slots
from forest_jax.models.cache import Capacity
from forest_jax.round import Emitted, Models, Shape, State, catch_up, run_round


def initial_state(models: Models, capacity: Capacity) -> State:
    """Empty texts and caches."""
    blank = slot_contents([], 0, SamplingParams(), (0, 0), capacity.max_context)
    drafter = models.drafter.tree
    return State(
        slots=jax.tree.map(lambda value: jnp.repeat(value[None], capacity.slots, axis=0), blank),
        cache=models.target.tree.empty_cache(capacity),
        drafter=None if drafter is None else drafter.init_state(capacity),
    )


def build_schedule(work: Sequence[Work], requests: int, capacity: Capacity) -> Schedule:
    """The host's arrays for one round, padded to `requests`."""
    numbers = np.tile(np.array([[capacity.slots], [0], [0], [0], [-1]], np.int32), requests)
    page_table = np.zeros((requests, -(-capacity.max_context // capacity.page_size)), np.int32)
    for lane, (request, length, room) in enumerate(work):
        numbers[:, lane] = request.slot, length, request.cached, request.drafted, room
        page_table[lane, : len(request.pages)] = request.pages
    return Schedule._make([*numbers, page_table])


def slot_contents(
    tokens: list[int], prompt_length: int, params: SamplingParams, seed: tuple[int, int], context: int
) -> Slots:
    """One request's entry in each array of `Slots`."""
    settings: dict[str, Any] = {
        "seed": np.array(seed, np.uint32),
        "top_k": np.int32(params.top_k),
        "wants_logprobs": np.bool_(params.logprobs is not None),
    }
    settings |= {f.name: np.float32(getattr(params, f.name)) for f in fields(Sampling) if f.name not in settings}
    text = np.zeros(context, np.int32)
    text[: len(tokens)] = tokens
    return Slots(text, np.int32(prompt_length), Sampling(**settings))  # type: ignore[arg-type]


@functools.partial(jax.jit, donate_argnames="slots")
def _fill_slot(slots: Slots, slot: jax.Array, contents: Slots) -> Slots:
    return jax.tree.map(lambda whole, part: whole.at[slot].set(part, mode="drop"), slots, contents)


_gather = jax.jit(Slots.gather)


class Timing(NamedTuple):
    """One call of one stage."""

    shape: Shape
    stage: str
    seconds: float


class Runner:
    """The only object that talks to the device."""

    def __init__(self, models: Models, capacity: Capacity, device: jax.Device) -> None:
        self.models, self.capacity = models, capacity
        # While this is a list, the host waits for each stage and notes its time there.
        self.timings: list[Timing] | None = None
        self._allocate = jax.jit(initial_state, static_argnums=1, out_shardings=jax.device_put(0, device).sharding)
        self._state: State | None = None

    @property
    def state(self) -> State:
        """The device state, made anew after `release`."""
        if self._state is None:
            self._state = jax.block_until_ready(self._allocate(self.models, self.capacity))
        return self._state

    def release(self) -> None:
        """Free the caches and all that the drafter has learnt."""
        self._state = None

    def start(self, request: Request) -> None:
        """Put an admitted request's text and settings in its slot."""
        contents = slot_contents(
            request.tokens, request.prompt_length, request.params, request.seed, self.capacity.max_context
        )
        self._state = self.state._replace(slots=_fill_slot(self.state.slots, np.int32(request.slot), contents))

    def catch_up(self, work: Sequence[Work], shape: Shape) -> None:
        """Prefill the drafter."""
        batch = self.batch(work, shape.requests)
        drafter = self._call(shape, "draft", catch_up, self.models.drafter, self.state.drafter, batch, shape.rows)
        self._state = self.state._replace(drafter=drafter)

    def run(self, work: Sequence[Work], shape: Shape) -> Emitted:
        """One round. Waits for its tokens but not for its commit."""
        batch, call = self.batch(work, shape.requests), functools.partial(self._call, shape)
        self._state, emitted = run_round(self.models, self.state, batch, shape, call)
        wants_logprobs = any(item.request.params.logprobs is not None for item in work)
        return jax.device_get(emitted if wants_logprobs else emitted._replace(logprobs=None))  # type: ignore[arg-type]

    def batch(self, work: Sequence[Work], requests: int) -> Batch:
        """The device's view of some work."""
        return _gather(self.state.slots, build_schedule(work, requests, self.capacity))

    def _call(self, shape: Shape, name: str, stage: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.timings is None:
            return stage(*args, **kwargs)
        start = time.perf_counter()
        result = jax.block_until_ready(stage(*args, **kwargs))
        self.timings.append(Timing(shape, name, time.perf_counter() - start))
        return result
