"""The programs that an engine launches, as one device runs them. `spmd.py` spreads the same ones over a mesh."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, UInt32

from forest_jax.engine.executor.state import fill_slot, initial_state, move_state, read_lanes
from forest_jax.engine.executor.transfers import Packed
from forest_jax.forest.batch import Batch, DraftThresholds, Mode
from forest_jax.forest.sampling.sampler import Logprobs
from forest_jax.forest.slots import Slots
from forest_jax.mixed_round import finish_mixed_round, verify_mixed_round
from forest_jax.models.cache import WindowMap
from forest_jax.round import (
    Bucket,
    Call,
    Checked,
    Grown,
    Models,
    Part,
    RoundOutput,
    State,
    Trees,
    call_stage,
    catch_up,
    draft_pools,
    finish_round,
    grow_trees,
    verify_round,
    with_trees,
)


class Upload(NamedTuple):
    """All that the host sends for a round. A mixed round has two batches, and any other has one."""

    lanes: Int[Array, "replicas batches requests columns"]
    thresholds: DraftThresholds | None
    loans: Int[Array, "replicas loans 2"] | None = None


class Download(NamedTuple):
    """A round's output on the device. The host reads `packed` after every round, and the rest only on request."""

    packed: Packed[RoundOutput]
    logprobs: Logprobs | None
    grown: Grown | None


class Variant(NamedTuple):
    """All that a round's program is specialised for.

    Attributes:
        is_traced: whether it returns its trees.
        is_split: whether it is several programs, between which the host acts.
    """

    bucket: Bucket
    mode: Mode
    is_traced: bool = False
    is_split: bool = False


def step(
    models: Models, state: State, upload: Packed[Upload], variant: Variant, call: Call = call_stage, replica: Any = 0
) -> tuple[State, RoundOutput]:
    """Run one replica's round, and give its output in the order of the host's lanes."""
    state, batches, places = open_round(state, upload, variant, call, replica)
    trees = None
    if variant.bucket.budget:
        state, drafted = draft_pools(models, state, batches[0], variant.bucket, call)
        trees = grow_trees(drafted, batches[0], variant.bucket, call)
    checked = verify_step(models, state, batches, trees, variant.bucket, call)
    return finish_step(models, state, checked, trees, places, variant, call)


def open_round(
    state: State, upload: Packed[Upload], variant: Variant, call: Call, replica: Any
) -> tuple[State, list[Batch], list[Array]]:
    """The state with the round's new pages, its batches, and each lane's place in its batch."""
    slots, batches, places = call("pack", gather, state.slots, upload, variant.mode, replica)
    state = state._replace(slots=slots)
    if state.cache.windows is not None:
        windows = call("pack", _enter_loans, state.cache.windows, upload, replica)
        state = state._replace(cache=replace(state.cache, windows=windows))
    return state, batches, places


def verify_step(
    models: Models, state: State, batches: list[Batch], trees: Trees | None, bucket: Bucket, call: Call
) -> Checked:
    """The target's pass, in any kind of round."""
    if not bucket.is_mixed:
        return verify_round(models, state.cache, batches[0], trees, bucket.rows, call)
    assert trees is not None
    decoding, reading = batches
    return verify_mixed_round(models, state.cache, Part(decoding, trees.forest), reading, bucket.rows, call)


def finish_step(
    models: Models,
    state: State,
    checked: Checked,
    trees: Trees | None,
    places: list[Array],
    variant: Variant,
    call: Call,
) -> tuple[State, RoundOutput]:
    """What follows that pass."""
    finish = finish_mixed_round if variant.bucket.is_mixed else finish_round
    state, accepted, output = finish(models, state, checked, call)
    if trees is not None:
        output = with_trees(output, trees, accepted, traced=variant.is_traced)
    return state, _in_lanes(output, places)


@functools.partial(jax.jit, static_argnames="mode", donate_argnames="slots")
def gather(slots: Slots, upload: Packed[Upload], mode: Mode, replica: Any) -> tuple[Slots, list[Batch], list[Array]]:
    """The slots with their new pages, the round's batches, and each lane's place in its batch."""
    lanes, thresholds, _ = upload.unpack()
    batches = []
    places = []
    for index in range(lanes.shape[1]):
        metadata = read_lanes(lanes[replica, index])
        slots = slots.with_new_pages(metadata)
        batch, place = slots.gather(metadata, mode, thresholds)
        batches.append(batch)
        places.append(place)
    return slots, batches, places


@functools.partial(jax.jit, donate_argnames="windows")
def _enter_loans(windows: WindowMap, upload: Packed[Upload], replica: Any) -> WindowMap:
    loans = upload.unpack().loans
    assert loans is not None
    return windows.with_loans(loans[replica])


def prefill_drafter(models: Models, state: State, upload: Packed[Upload], rows: int, replica: Any = 0) -> State:
    """Let one replica's drafter consume the known tokens that it has missed."""
    slots, (batch,), _ = gather(state.slots, upload, Mode(), replica)
    return state._replace(slots=slots, drafter=catch_up(models.drafter, state.drafter, batch, rows))


@jax.jit
def to_download(output: RoundOutput) -> Download:
    """Pack what the host always reads into one array."""
    return Download(Packed.of(output._replace(logprobs=None, grown=None)), output.logprobs, output.grown)


@jax.jit
def _in_lanes(output: RoundOutput, places: list[Array]) -> RoundOutput:
    lanes = jnp.concatenate([place + index * len(place) for index, place in enumerate(places)])
    by_request = jax.tree.map(lambda values: values[lanes], output._replace(stats=None, grown=None))
    return by_request._replace(stats=output.stats, grown=output.grown)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=1)
def _round(models: Models, state: State, upload: Packed[Upload], variant: Variant) -> tuple[State, Download]:
    state, output = step(models, state, upload, variant)
    return state, to_download(output)


@functools.partial(jax.jit, donate_argnums=0)
def _fill_slot(slots: Slots, slot: Int[Array, "1"], contents: Slots) -> Slots:
    return fill_slot(slots, slot[0], contents)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _move_state(state: State, slot: Int[Array, "1"], place: Int[Array, ""], save: bool) -> State:
    return move_state(state, slot[0], place, save=save)


def with_download(outcome: Any, shown: Any) -> Any:
    """A phase's outcome with what it shows to the host, packed."""
    if isinstance(shown, RoundOutput):
        return outcome._replace(shown=to_download(shown))
    return outcome._replace(shown=None if shown is None else Packed.of(shown))


def _phase(models: Any, state: Any, underway: Any, sent: Any, variant: Variant, phase: Callable[..., Any]) -> Any:
    outcome = phase(models, state, underway, sent, variant, 0)
    return with_download(outcome, outcome.shown)


def pad_masks(words: UInt32[Array | np.ndarray, "sent words"], count: int) -> UInt32[Array, "{count} words"]:
    """Give the masks that the host has sent the one size for which a round is compiled."""
    return jnp.pad(words, ((0, count - len(words)), (0, 0)))


_reading_phase = jax.jit(_phase, static_argnums=(4, 5))
_writing_phase = jax.jit(_phase, static_argnums=(4, 5), donate_argnums=1)
_catch_up = jax.jit(prefill_drafter, static_argnums=3, donate_argnums=1)


class Programs(NamedTuple):
    """The jitted functions for one mesh, the sharding of its state's arrays, and that of what all devices share."""

    allocate: Any  # (models, capacity) -> state
    fill_slot: Any  # (slots, each replica's slot, contents) -> slots
    move_state: Any  # (state, each replica's slot, place, save) -> state
    catch_up: Any  # (models, state, upload, rows) -> state
    run: Any  # (models, state, upload, variant) -> state, download
    reading_phase: Any  # (models, state, underway, sent, variant, phase) -> outcome
    writing_phase: Any  # the same, but it takes the state over
    pad_masks: Any  # (words, count) -> words
    state_sharding: jax.sharding.Sharding
    replicated: jax.sharding.Sharding


@functools.cache
def on_one_device(mesh: Mesh) -> Programs:
    """The programs for a mesh of one device."""
    sharding = jax.device_put(0, mesh.devices.flat[0]).sharding
    allocate = jax.jit(initial_state, static_argnums=1, out_shardings=sharding)
    pad = jax.jit(pad_masks, static_argnums=1, out_shardings=sharding)
    rounds = (_round, _reading_phase, _writing_phase)
    return Programs(allocate, _fill_slot, _move_state, _catch_up, *rounds, pad, sharding, sharding)
