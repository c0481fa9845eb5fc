"""Reads a checkpoint into a model, one shard of one parameter at a time, after checking all its tensors."""

import functools
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from forest_jax.errors import InputError
from forest_jax.forest.tensor_parallel import WHOLE
from forest_jax.models.architecture import Architecture
from forest_jax.models.backends import REFERENCE
from forest_jax.models.decoder import HEAD_WEIGHT, Decoder
from forest_jax.models.layers.builder import Builder
from forest_jax.models.loading.quantized_tensors import QuantizedTensor
from forest_jax.models.loading.stored import FLOAT_TYPES, INTEGER_TYPES, Stored
from forest_jax.models.loading.tensors import list_tensors
from forest_jax.models.loading.weights import Rows, WeightSpec
from forest_jax.models.quantization.method import Fetch
from forest_jax.models.quantization.quantized import QuantizedSpec
from forest_jax.models.quantization.schemes import Scheme

_COMPARED_ROWS = 4096  # at a time, so that no whole table is in memory


def describe_weights(mesh: Mesh) -> Fetch:
    """A `Builder`'s `fetch` of shapes and shardings alone, for compiling ahead of time."""

    def describe(spec: WeightSpec | QuantizedSpec) -> Any:
        sharding = NamedSharding(mesh, spec.partition)
        return jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), spec.arrays
        )

    return describe


@dataclass(frozen=True)
class Checkpoint:
    """Files whose tensors are all there, and all as the architecture implies."""

    architecture: Architecture
    stored: dict[str, Stored]

    def fingerprint(self) -> int:
        """Tells checkpoints of one architecture apart, from the first row of a few dozen tensors. Files keep it."""
        names = sorted(self.stored)
        stride = len(names) // 32 | 1  # odd, so that it meets different tensors in each layer
        sample = (self.stored[name].read(range(1)).tobytes() for name in names[::stride])
        return zlib.crc32(b"".join(sample))

    def table(self, *, output: bool) -> Stored:
        """A language model's output head or its embedding."""
        embedding = self.stored[self.architecture.names.embedding_weight]
        return self.stored.get(HEAD_WEIGHT, embedding) if output else embedding

    def scheme_of(self, tensor: str) -> Scheme | None:
        """How a tensor is quantised, if it is."""
        stored = self.stored[tensor]
        return stored.scheme if isinstance(stored, QuantizedTensor) else None

    def reader(self, mesh: Mesh, on_progress: Callable[[int, int], None]) -> Fetch:
        """A `Builder`'s `fetch` that puts the weights on this host's devices."""
        loaded: set[str] = set()

        def read(name: str, rows: Rows, columns: slice) -> np.ndarray:
            return self.stored[name].read(rows, columns)

        def fetch(spec: WeightSpec | QuantizedSpec) -> Any:
            options: dict[str, Any] = {"stored": self.stored} if isinstance(spec, QuantizedSpec) else {}
            weight = _place(spec, functools.partial(spec.assemble, read, **options), mesh)
            loaded.update(part.tensor for part in spec.parts)
            on_progress(len(loaded), len(self.stored))
            return weight

        return fetch


def _place(spec: WeightSpec | QuantizedSpec, assemble: Callable[[int], Any], mesh: Mesh) -> Any:
    """The host holds one shard at a time, and only those that its own devices need."""
    local_devices = set(mesh.local_devices)
    holders_by_shard = [mesh.devices.ravel()] if spec.split_axis is None else mesh.devices.T
    copies = []
    for shard, holders in enumerate(holders_by_shard):
        if devices := [device for device in holders if device in local_devices]:
            values = assemble(shard)
            copies += jax.block_until_ready([jax.device_put(values, device) for device in devices])
    if mesh.size == 1:
        return copies[0]
    sharding = NamedSharding(mesh, spec.partition)

    def join(whole: jax.ShapeDtypeStruct, *shards: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays(whole.shape, sharding, list(shards))

    return jax.tree.map(join, spec.arrays, *copies)


def open_checkpoint(folder: Path, architecture: Architecture) -> Checkpoint:
    """Check the files' headers against the architecture, and settle its prefix and whether its head is tied."""
    names = architecture.names
    stored = list_tensors(
        folder, architecture.schemes, names.wanted, names.usual_name, interleaved_experts=names.interleaved_experts
    )
    in_use = [prefix for prefix in names.prefixes if any(name.startswith(f"{prefix}.layers.") for name in stored)]
    names = replace(names, prefixes=(in_use[0] if in_use else names.prefixes[0],))
    if not in_use and f"{names.embedding}.weight" in stored:  # saved from the model without its head
        stored = {name if name == HEAD_WEIGHT else f"{names.prefixes[0]}.{name}": each for name, each in stored.items()}
    is_declared_tied = architecture.tied_head
    if is_declared_tied and HEAD_WEIGHT in stored and names.embedding_weight not in stored:
        stored[names.embedding_weight] = stored.pop(HEAD_WEIGHT)  # safetensors keeps either name of a shared tensor
    has_head = HEAD_WEIGHT in stored
    architecture = replace(architecture, tied_head=is_declared_tied and not has_head, names=names)
    expected = expected_tensors(architecture)
    if architecture.schemes:  # AutoGPTQ gives every matrix a bias
        for name in stored.keys() - expected.keys():
            if name.endswith(".bias") and not stored[name].whole().any():
                del stored[name]
    check_tensors(folder, stored, expected)
    # Like transformers, trust a head that differs from the embedding over the config.
    if is_declared_tied and has_head and _equal(stored[HEAD_WEIGHT], stored[names.embedding_weight]):
        del stored[HEAD_WEIGHT]
        architecture = replace(architecture, tied_head=True)
    return Checkpoint(architecture, stored)


def _equal(first: Stored, second: Stored) -> bool:
    all_rows = range(first.shape[0])
    chunks = (all_rows[start : start + _COMPARED_ROWS] for start in all_rows[::_COMPARED_ROWS])
    return all(np.array_equal(first.read(rows), second.read(rows)) for rows in chunks)


def expected_tensors(
    architecture: Architecture, build: Callable[[Builder], object] = Decoder
) -> dict[str, tuple[int, ...]]:
    """The names and shapes that a model reads."""
    expected: dict[str, tuple[int, ...]] = {}

    def record(spec: WeightSpec | QuantizedSpec) -> np.ndarray:
        expected.update({part.tensor: part.shape for part in spec.parts})
        return np.zeros(0)

    build(Builder(record, architecture, jnp.dtype("float32"), REFERENCE, WHOLE))
    return expected


def check_tensors(
    folder: Path, stored: dict[str, Stored], expected: dict[str, tuple[int, ...]], integers: tuple[str, ...] = ()
) -> None:
    """Refuse a missing or unknown tensor, and one of another shape or type."""

    def label(name: str) -> str:
        return name if stored[name].name == name else f"{name} (part of {stored[name].name})"

    for name, tensor in stored.items():
        allowed_types = INTEGER_TYPES if name in integers else FLOAT_TYPES
        if name in expected and tensor.dtype not in allowed_types:
            raise InputError(f"{folder}: tensor {name} has the unsupported type {tensor.dtype}")

    problems = []
    if missing := expected.keys() - stored.keys():
        problems.append(f"lacks tensor {_first_of(missing)}")
    if unknown := [label(name) for name in stored.keys() - expected.keys()]:
        problems.append(f"has the unknown tensor {_first_of(unknown)}")
    if problems:
        raise InputError(f"{folder} {', and '.join(problems)}")

    for name, shape in expected.items():
        found = stored[name].shape
        if found != shape:
            raise InputError(f"{folder}: tensor {label(name)} has shape {found}, but config.json implies {shape}")


def _first_of(names: Collection[str]) -> str:
    return min(names) if len(names) == 1 else f"{min(names)} and {len(names) - 1} more"
