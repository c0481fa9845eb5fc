"""Holds the device state, and runs the rounds that the scheduler chooses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from forest_jax.engine.executor import programs
from forest_jax.engine.executor.programs import Download, Programs, Upload, Variant
from forest_jax.engine.executor.split_rounds import Seat, Seated, SplitRounds
from forest_jax.engine.executor.spmd import Spmd
from forest_jax.engine.executor.state import (
    NO_MOVE,
    blank_lane,
    blank_slot,
    lane_of,
    loans_of,
    page_window,
    slot_contents,
)
from forest_jax.engine.executor.transfers import Packed
from forest_jax.engine.request import Request
from forest_jax.engine.scheduler.scheduler import ScheduledRequest
from forest_jax.forest.batch import DraftThresholds, Mode
from forest_jax.forest.slots import Slots
from forest_jax.forest.tensor_parallel import DATA
from forest_jax.models.cache import Capacity
from forest_jax.round import Bucket, Models, RoundOutput, State

# Takes a bucket, a stage's name, the stage and its arguments, and returns the stage's result.
StageHook = Callable[..., Any]


class Launched(NamedTuple):
    """A round on the device.

    Attributes:
        download: its output.
        lanes: where each scheduled request is in that.
        is_first_run: whether its program had never run before, so that its time includes setting that up.
    """

    download: Download
    lanes: list[int]
    is_first_run: bool

    @property
    def is_ready(self) -> bool:
        """Whether the output can be fetched without waiting."""
        return self.download.packed.words.is_ready()  # type: ignore[union-attr]


class Executor:
    """The only object that talks to the device.

    Attributes:
        stage_hook: while this is set, rounds run stage by stage through it. On a mesh, a round is one stage.
        traced: whether rounds return their trees.
        compiled: the variants whose programs are known to be there.
    """

    def __init__(self, models: Models, capacity: Capacity, mesh: Mesh, own_programs: Programs | None = None) -> None:
        self.models = models
        self.capacity = capacity
        self.mesh = mesh
        self.replicas = mesh.shape[DATA]
        self.platform = mesh.devices.flat[0].platform
        self.programs = own_programs or (
            programs.on_one_device(mesh) if mesh.size == 1 else Spmd.of(models, mesh).programs()
        )
        self.stage_hook: StageHook | None = None
        self.traced = False
        self._state: State | None = None
        self.compiled: set[Variant] = set()
        self._variants_run: set[Variant] = set()
        drafter = models.drafter.value
        max_depth = 0 if drafter is None else drafter.max_depth
        self.split_rounds = SplitRounds(self.programs, self.replicas, models.vocab_size, max_depth)
        self._page_window = page_window(capacity, max_depth)
        self._blank_lane = blank_lane(capacity, self._page_window)

    @property
    def state(self) -> State:
        """The device state, which is allocated on first use and again after `release`."""
        if self._state is None:
            self._state = jax.block_until_ready(self.programs.allocate(self.models, self.capacity))
        return self._state

    @functools.cached_property
    def shapes(self) -> tuple[Models, State]:
        """The models and the state as shapes and shardings, from which programs can be lowered."""
        sharding = self.programs.state_sharding

        def described(array: Any, own: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=own, weak_type=array.weak_type)

        models = jax.tree.map(lambda leaf: described(leaf, leaf.sharding), self.models)
        state = self.programs.allocate.eval_shape(models, self.capacity)
        return models, jax.tree.map(lambda leaf: described(leaf, sharding), state)

    def release(self) -> None:
        """Free the caches and all that the drafter has learnt."""
        self._state = None

    def launch(
        self, scheduled: Sequence[ScheduledRequest], bucket: Bucket, thresholds: DraftThresholds | None = None
    ) -> Launched:
        """Start one round, and wait for nothing."""
        upload, lanes = self.upload(scheduled, bucket, thresholds)
        is_split = any(item.request.splits_rounds for item in scheduled)
        is_greedy = all(item.request.is_greedy for item in scheduled)
        variant = self.variant(bucket, greedy=is_greedy, is_split=is_split)
        if variant not in self.compiled:
            # The general program serves greedy requests too, and nearly as fast, so it is not worth a compile to avoid.
            general = self.variant(bucket, greedy=False, is_split=is_split)
            variant = general if general in self.compiled else variant
        is_first_run = variant not in self._variants_run
        seated = {_seat(lane, bucket): item for lane, item in zip(lanes, scheduled, strict=True)} if is_split else {}
        return Launched(self.run(variant, upload, seated), lanes, is_first_run)

    def variant(self, bucket: Bucket, *, greedy: bool, is_split: bool = False) -> Variant:
        """Name one of a bucket's programs."""
        return Variant(bucket, Mode(greedy, self.platform), self.traced and bucket.budget > 0, is_split)

    def run(self, variant: Variant, upload: Packed[Upload], seated: Seated) -> Download:
        """Launch a round, and have its output sent to the host once it is there. Only a split one reads `seated`."""
        call = functools.partial(self._call, variant.bucket)
        if variant.is_split:
            self._state, download = self.split_rounds.run(self.models, self.state, upload, variant, seated, call)
        elif self.mesh.size == 1 and self.stage_hook:
            self._state, output = programs.step(self.models, self.state, upload, variant, call)
            download = programs.to_download(output)
        else:
            self._state, download = call("round", self.programs.run, self.models, self.state, upload, variant)
        self._variants_run.add(variant)
        self.compiled.add(variant)
        if self.platform != "cpu":
            download.packed.words.copy_to_host_async()  # type: ignore[union-attr]
        return download

    def fetch(self, launched: Launched, scheduled: Sequence[ScheduledRequest]) -> RoundOutput:
        """Wait for a round's output, and return it in the order of `scheduled`."""
        packed, logprobs, grown = launched.download
        output = packed.fetch()
        if logprobs is not None and any(item.request.params.logprobs is not None for item in scheduled):
            output = output._replace(logprobs=jax.device_get(logprobs))
        if grown is not None:
            output = output._replace(grown=jax.device_get(grown))
        if launched.lanes == list(range(len(scheduled))):
            return output
        by_request = jax.tree.map(lambda values: values[launched.lanes], output._replace(stats=None, grown=None))
        return by_request._replace(stats=output.stats, grown=output.grown)

    def catch_up(self, scheduled: Sequence[ScheduledRequest], bucket: Bucket) -> None:
        """Prefill the drafter."""
        upload, _ = self.upload(scheduled, bucket)
        self._state = self._call(bucket, "draft", self.programs.catch_up, self.models, self.state, upload, bucket.rows)

    def upload(
        self, scheduled: Sequence[ScheduledRequest], bucket: Bucket, thresholds: DraftThresholds | None = None
    ) -> tuple[Packed[Upload], list[int]]:
        """Return what the device needs to know of a round, and each request's lane among those of all replicas."""
        batches = bucket.batches
        rows = [self._blank_lane] * (self.replicas * batches * bucket.requests)
        next_lane = list(range(0, len(rows), bucket.requests))  # of each batch of each replica
        lanes = []
        for item in scheduled:
            batch = item.request.replica * batches + (0 if item.is_decoding else batches - 1)
            rows[next_lane[batch]] = lane_of(item, self.capacity.page_size, self._page_window)
            lanes.append(next_lane[batch])
            next_lane[batch] += 1
        table: Any = np.array(rows, np.int32).reshape(self.replicas, batches, bucket.requests, -1)
        loans: Any = loans_of(scheduled, self.capacity, self.replicas, batches * bucket.requests)
        return Packed.of(Upload(table, thresholds if bucket.budget else None, loans)), lanes

    def start(self, request: Request) -> None:
        """Put an admitted request's text, pages and settings in its slot."""
        assert request.slot is not None
        self._fill_slot(request.replica, request.slot, slot_contents(request, self.capacity))

    def save_state(self, request: Request, place: int) -> None:
        """Copy a running request's recurrent state to a place in the prefix cache."""
        assert request.slot is not None
        self._move_state(request.replica, request.slot, place, save=True)

    def restore_state(self, request: Request, place: int) -> None:
        """Give a running request the recurrent state at a place in the prefix cache."""
        assert request.slot is not None
        self._move_state(request.replica, request.slot, place, save=False)

    def warm_up_slots(self) -> None:
        """Compile `start`, `save_state` and `restore_state`, on slots that are out of range so that nothing changes."""
        if self.capacity.saved_states:
            self._move_state(0, NO_MOVE, 0, save=True)
            self._move_state(0, NO_MOVE, 0, save=False)
        self._fill_slot(0, self.capacity.slots, blank_slot(self.capacity))

    def drafter_state(self, replica: int) -> Any:
        """The drafter's state on one of a replica's devices, or on this host's first if another host has those."""
        device = self.mesh.devices[replica, 0]

        def local(array: jax.Array) -> jax.Array:
            shards = array.addressable_shards
            return next((shard for shard in shards if shard.device == device), shards[0]).data

        return jax.tree.map(local, self.state.drafter)

    def _fill_slot(self, replica: int, slot: int, contents: Slots) -> None:
        slots = self._slot_on(replica, slot, elsewhere=self.capacity.slots)
        self._state = self.state._replace(slots=self.programs.fill_slot(self.state.slots, slots, contents))

    def _move_state(self, replica: int, slot: int, place: int, *, save: bool) -> None:
        slots = self._slot_on(replica, slot, elsewhere=NO_MOVE)
        self._state = self.programs.move_state(self.state, slots, np.int32(place), save)

    def _slot_on(self, replica: int, slot: int, *, elsewhere: int) -> Int[np.ndarray, "replicas"]:
        slots = np.full(self.replicas, elsewhere, np.int32)
        slots[replica] = slot
        return slots

    def _call(self, bucket: Bucket, name: str, stage: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.stage_hook is None:
            return stage(*args, **kwargs)
        return self.stage_hook(bucket, name, stage, *args, **kwargs)


def _seat(lane: int, bucket: Bucket) -> Seat:
    batch, place = divmod(lane, bucket.requests)
    return Seat(*divmod(batch, bucket.batches), place)
