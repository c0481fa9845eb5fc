"""Compiles an engine's largest programs for hardware that is not there, and accounts for each device's memory."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from forest_jax.aot import hlo
from forest_jax.aot.topologies import Topology
from forest_jax.config.sections import Config
from forest_jax.distributed.devices import cache_allowance
from forest_jax.distributed.mesh import arrange
from forest_jax.engine import setup
from forest_jax.engine.budget.fixed import FixedBudget
from forest_jax.engine.builder import Blueprint, make_budget
from forest_jax.engine.executor import sizing
from forest_jax.engine.executor.executor import Executor
from forest_jax.engine.executor.programs import step
from forest_jax.engine.executor.spmd import Spmd
from forest_jax.engine.executor.state import initial_state, size_in_bytes
from forest_jax.engine.warm_up import compile_all, round_lowerings
from forest_jax.errors import first_line
from forest_jax.models.cache import Cache, Pending, RecurrentRows, RecurrentState
from forest_jax.models.model import Progress, no_progress
from forest_jax.models.sharding import partition
from forest_jax.round import Bucket, Models, State

# The report's figures that need compiled programs. They are null if the plan does not get that far.
_COMPILED_FIGURES = ("temporary_bytes", "kernel_calls", "largest_all_gather_bytes", "cache_copies")
_LARGEST_MEASURED = 4 << 30  # a program that copies a larger array might not fit; its padding is too small to matter


def plan(config: Config, topology: Topology, progress: Progress = no_progress) -> dict[str, Any]:
    """Return the report that docs/commands.md describes. No weight is read."""
    alone = config.mesh.data == config.mesh.tensor == 1
    mesh = arrange(config.mesh, topology.devices[:1] if alone else topology.devices, "the topology has")
    info = setup.inspect_target(config, *mesh.devices.shape)
    loader = setup.make_loader(config.engine, mesh, abstract=True)
    assert config.target is not None
    target = setup.for_target(loader, config.target).load(info, config.target.dtype)
    models = setup.assemble_models(config, target, None, loader)

    progress("Tracing", 0, 1)
    weight_bytes, repeated_bytes = _weight_bytes(mesh, models)
    spare = cache_allowance(topology.memory, weight_bytes)
    capacity, problem = sizing.plan_capacity(config.engine, target, models, spare)
    buckets = sizing.plan_buckets(config, target, models, capacity)
    bucket = buckets.decode[-1]
    sizing.warn_of_long_context(capacity, info)
    spmd = Spmd.of(models, mesh)
    executor = Executor(models, capacity, mesh, spmd.programs())
    state, pending = spmd.local_shapes(functools.partial(_state_and_pending, executor, bucket), models)
    sizes = {"weight_bytes": weight_bytes} | _state_bytes(mesh, state, pending)
    progress("Tracing", 1, 1)

    total = sum(sizes.values())
    figures = dict.fromkeys(_COMPILED_FIGURES)
    if weight_bytes > topology.memory:
        problem = "the weights alone are more than a device holds; raise mesh.tensor"
    if problem is None:
        try:
            programs = _compile(
                executor, make_budget(Blueprint(config, target, models, mesh, capacity, buckets)), progress
            )
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            problem = first_line(error)
        else:
            peak = max(total, *(_peak_bytes(program) - repeated_bytes for program in programs))
            figures = {"temporary_bytes": peak - total} | _audit(programs, state)
            total = peak
            if total > topology.memory:
                problem = "a round's temporaries do not fit; lower engine.prefill_chunk, engine.pages or forest.budget"

    _, recurrent = _split_by_kind(state.cache.layers, RecurrentState)
    snapshot_bytes = size_in_bytes(recurrent) // capacity.slots
    return {
        "version": 1,
        "fits": problem is None,
        "problem": problem,
        "device": loader.device.device_kind,
        "mesh": dict(mesh.shape),
        "dtype": target.decoder.dtype.name,
        "backends": target.decoder.backends.in_use,
        "requests": config.engine.max_concurrency,
        "rows": bucket.rows * executor.replicas,
        "pages": capacity.pages * executor.replicas,
        "window_pages": capacity.windows.pages * executor.replicas if capacity.windows else None,
        **sizes,
        "total_bytes": total,
        "limit_bytes": topology.memory,
        "snapshot_bytes": snapshot_bytes * bucket.rows,
        **figures,
    }


def _weight_bytes(mesh: Mesh, models: Models) -> tuple[int, int]:
    """One device's weights, and how many more bytes a program counts because a drafter passes the target's again."""

    def bytes_of(weights: Iterable[Any]) -> int:
        shards = [jax.ShapeDtypeStruct(each.sharding.shard_shape(each.shape), each.dtype) for each in weights]
        return _bytes_on_device(mesh, shards)

    passed = jax.tree.leaves(models)
    distinct = bytes_of({id(weight): weight for weight in passed}.values())
    return distinct, bytes_of(passed) - distinct


def _state_bytes(mesh: Mesh, state: State, pending: Pending) -> dict[str, int]:
    pages, recurrent = _split_by_kind(_cache_layers(state), RecurrentState)
    pending_keys, records = _split_by_kind(pending, RecurrentRows)
    page_bytes = _bytes_on_device(mesh, pages)
    recurrent_bytes = _bytes_on_device(mesh, recurrent)
    return {
        "kv_cache_bytes": page_bytes,
        "recurrent_state_bytes": recurrent_bytes,
        "verification_record_bytes": _bytes_on_device(mesh, records),
        "pending_kv_bytes": _bytes_on_device(mesh, pending_keys),
        "other_state_bytes": _bytes_on_device(mesh, state) - page_bytes - recurrent_bytes,
    }


def _cache_layers(state: State) -> list[Any]:
    """The layers of the target's cache, and of the drafter's if its state is one."""
    return [layer for cache in (state.cache, state.drafter) if isinstance(cache, Cache) for layer in cache.layers]


def _split_by_kind(layers: Iterable[Any], recurrent_type: type) -> tuple[list[Any], list[Any]]:
    """The entries of the attention layers, and those of the recurrent ones."""
    present = [layer for layer in layers if layer is not None]
    attention = [layer for layer in present if not isinstance(layer, recurrent_type)]
    recurrent = [layer for layer in present if isinstance(layer, recurrent_type)]
    return attention, recurrent


def _state_and_pending(executor: Executor, bucket: Bucket, models: Models) -> tuple[State, Pending]:
    """One device's state, and what a round's `verify` hands to its `commit`."""
    state = initial_state(models, executor.capacity)
    results = {}

    def record(name: str, stage: Any, *args: Any, **kwargs: Any) -> Any:
        results[name] = stage(*args, **kwargs)
        return results[name]

    upload, _ = executor.upload([], bucket)
    step(models, state, upload, executor.variant(bucket, greedy=True), record)
    _, pending, _ = results["verify"]
    return state, pending


def _bytes_on_device(mesh: Mesh, arrays: Any) -> int:
    """The size of some arrays as the compiler lays them out, with a TPU's padding."""
    one_device = Mesh(mesh.devices[:1, :1], mesh.axis_names)

    @functools.cache
    def measure(array: jax.ShapeDtypeStruct) -> int:
        if size_in_bytes(array) > _LARGEST_MEASURED:
            return size_in_bytes(array)
        return _analysis(jax.jit(lambda x: x).lower(array).compile()).argument_size_in_bytes

    return sum(map(measure, jax.tree.leaves(_placed(arrays, one_device))))


def _placed(arrays: Any, mesh: Mesh, *axes: str) -> Any:
    sharding = NamedSharding(mesh, partition(*axes))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arrays)


def _compile(executor: Executor, budget: FixedBudget, progress: Progress) -> list[jax.stages.Compiled]:
    """Compile the largest round of each kind for any request, and the drafter's prefill if it has one."""
    largest = budget.buckets.largest()
    variants = [executor.variant(bucket, greedy=False) for bucket in largest.decode + largest.prefill + largest.mixed]
    with jax.default_device(executor.mesh.devices.flat[0]):  # Mosaic GPU picks its instructions by that device
        return compile_all(executor, round_lowerings(executor, budget, variants), progress)


def _audit(programs: list[jax.stages.Compiled], state: State) -> dict[str, Any]:
    """What the compiled text shows. The first program is the decoding round."""
    texts = [program.as_text() or "" for program in programs]
    caches = jax.tree.leaves(_cache_layers(state))
    return {
        "kernel_calls": hlo.kernel_calls(texts[0]),
        "largest_all_gather_bytes": max(hlo.largest_gather(text) for text in texts),
        "cache_copies": sum(hlo.copies_of(text, caches) for text in texts),
    }


def _analysis(compiled: jax.stages.Compiled) -> Any:
    return compiled.memory_analysis()


def _peak_bytes(compiled: jax.stages.Compiled) -> int:
    sizes = _analysis(compiled)
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
