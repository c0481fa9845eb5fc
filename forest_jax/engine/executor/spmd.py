"""The engine's programs on a mesh. Every device runs the code of one device, on its own shard, under `shard_map`.

Weights are split as they were loaded. State belongs to each device alone, so a drafter's needs no rules. So does
what passes between the phases of a split round.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from forest_jax.distributed.ordering import with_ordered_collectives
from forest_jax.engine.executor.phases import Outcome, Phase, Underway
from forest_jax.engine.executor.programs import (
    Download,
    Programs,
    Upload,
    Variant,
    pad_masks,
    prefill_drafter,
    step,
    to_download,
    with_download,
)
from forest_jax.engine.executor.state import fill_slot, initial_state, move_state
from forest_jax.engine.executor.transfers import Packed
from forest_jax.forest.slots import Slots
from forest_jax.forest.tensor_parallel import DATA
from forest_jax.models.cache import Capacity
from forest_jax.models.sharding import partition
from forest_jax.round import Models, State

_PER_DEVICE = partition("device")
_REPLICATED = partition()


class _Scalar(NamedTuple):
    """A scalar of a device's state, which has no axis of its own to lay the devices along."""

    values: Array


@dataclass(frozen=True)
class Spmd:
    """The programs for one mesh. `weights` has the partition of each leaf of the models.

    Arrays from the host have a leading axis of data replicas.
    """

    mesh: Mesh
    weights: tuple[PartitionSpec, ...]

    @classmethod
    def of(cls, models: Models, mesh: Mesh) -> "Spmd":
        return cls(mesh, tuple(getattr(leaf.sharding, "spec", _REPLICATED) for leaf in jax.tree.leaves(models)))

    def local_shapes(self, function: Callable[[Models], Any], models: Models) -> Any:
        """The shapes that a function of the models gives on one device."""
        if self.mesh.size > 1:
            function = self._map(function, (self._partitions(models),), _REPLICATED)
        return jax.eval_shape(function, models)

    @functools.cache  # noqa: B019 (equal meshes share their compiled programs, which JAX keeps anyway)
    def programs(self) -> Programs:
        """Jit the methods below."""
        replicated = NamedSharding(self.mesh, _REPLICATED)
        return Programs(
            allocate=jax.jit(self.allocate, static_argnums=1),
            fill_slot=jax.jit(self.fill_slot, donate_argnums=0),
            move_state=jax.jit(self.move_state, static_argnums=3, donate_argnums=0),
            catch_up=jax.jit(self.catch_up, static_argnums=3, donate_argnums=1),
            run=jax.jit(self.run, static_argnums=3, donate_argnums=1, keep_unused=True),  # `plan` sees all weights
            reading_phase=jax.jit(self.phase, static_argnums=(4, 5)),
            writing_phase=jax.jit(self.phase, static_argnums=(4, 5), donate_argnums=1),
            pad_masks=jax.jit(pad_masks, static_argnums=1, out_shardings=replicated),
            state_sharding=NamedSharding(self.mesh, _PER_DEVICE),
            replicated=replicated,
        )

    def allocate(self, models: Models, capacity: Capacity) -> State:
        """Give every device its empty state."""

        def local(models: Models) -> State:
            return _box(initial_state(models, capacity))

        return self._map(local, (self._partitions(models),), _PER_DEVICE)(models)

    def fill_slot(self, slots: Slots, slot: Int[Array, "data"], contents: Slots) -> Slots:
        """Fill each replica's `slot`, if it is in range."""

        def local(slots: Slots, slot: Array, contents: Slots) -> Slots:
            return fill_slot(slots, _of_this_replica(slot), contents)

        return self._map(local, (_PER_DEVICE, _REPLICATED, _REPLICATED), _PER_DEVICE)(slots, slot, contents)

    def move_state(self, state: State, slot: Int[Array, "data"], place: Int[Array, ""], save: bool) -> State:
        """Save or restore a recurrent state, on the replicas whose `slot` is not `NO_MOVE`."""

        def local(state: State, slot: Array, place: Array) -> State:
            return move_state(state, _of_this_replica(slot), place, save=save)

        return self._map(local, (_PER_DEVICE, _REPLICATED, _REPLICATED), _PER_DEVICE)(state, slot, place)

    def catch_up(self, models: Models, state: State, upload: Packed[Upload], rows: int) -> State:
        """Prefill the drafter."""

        def local(models: Models, state: State, upload: Packed[Upload]) -> State:
            return _box(prefill_drafter(models, _unbox(state), upload, rows, lax.axis_index(DATA)))

        inputs = (self._partitions(models), _PER_DEVICE, _REPLICATED)
        return self._map(local, inputs, _PER_DEVICE)(models, state, upload)

    def run(self, models: Models, state: State, upload: Packed[Upload], variant: Variant) -> tuple[State, Download]:
        """Run one round. Every host gets the output of all replicas, one after another."""

        def local(models: Models, state: State, upload: Packed[Upload]) -> tuple[State, Download]:
            state, output = step(models, _unbox(state), upload, variant, replica=lax.axis_index(DATA))
            return _box(state), to_download(lax.all_gather(output, DATA, tiled=True))

        inputs = (self._partitions(models), _PER_DEVICE, _REPLICATED)
        return self._map(local, inputs, (_PER_DEVICE, _REPLICATED))(models, state, upload)

    def phase(
        self, models: Models | None, state: State | None, underway: Underway, sent: Any, variant: Variant, phase: Phase
    ) -> Outcome:
        """Run one phase of a split round. Every host sees what all replicas show, one after another."""

        def local(models: Models | None, state: Any, underway: Any, sent: Any) -> tuple[Any, Any, Any]:
            outcome = phase(models, _unbox(state), _unbox(underway), sent, variant, lax.axis_index(DATA))
            state, new, shown = with_download(outcome, lax.all_gather(outcome.shown, DATA, tiled=True))
            return _box(state), _box(new), shown

        inputs = (_REPLICATED if models is None else self._partitions(models), _PER_DEVICE, _PER_DEVICE, _REPLICATED)
        return Outcome(
            *self._map(local, inputs, (_PER_DEVICE, _PER_DEVICE, _REPLICATED))(models, state, underway, sent)
        )

    def _partitions(self, models: Models) -> Any:
        return jax.tree.unflatten(jax.tree.structure(models), self.weights)

    def _map(self, function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any) -> Callable[..., Any]:
        if self.mesh.size > 1 and self.mesh.devices.flat[0].platform == "cpu":
            function = with_ordered_collectives(function)
        return jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _of_this_replica(of_all_replicas: Any) -> Any:
    return jax.tree.map(lambda values: values[lax.axis_index(DATA)], of_all_replicas)


def _box(state: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf if jnp.ndim(leaf) else _Scalar(jnp.reshape(leaf, 1)), state)


def _unbox(state: Any) -> Any:
    def is_boxed(node: Any) -> bool:
        return isinstance(node, _Scalar)

    return jax.tree.map(lambda node: node.values[0] if is_boxed(node) else node, state, is_leaf=is_boxed)
