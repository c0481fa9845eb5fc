"""Reads safetensors into a decoder, one tensor at a time, after checking them all."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from forest_jax.errors import InputError, first_line
from forest_jax.models.architecture import Architecture
from forest_jax.models.backends import Backends
from forest_jax.models.decoder import Decoder
from forest_jax.models.hub import read_json
from forest_jax.models.layers import Builder, WeightSpec
from pallas_kernels import native

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class _Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


def abstract_decoder(architecture: Architecture, dtype: jnp.dtype, backends: Backends) -> Decoder:
    """A decoder of shapes alone, for compiling ahead of time with XLA's matmul."""

    def zeros(spec: WeightSpec) -> jax.Array:
        return jnp.concatenate([jnp.zeros(shape, spec.dtype) for shape in spec.tensors.values()])

    return jax.eval_shape(lambda: Decoder(Builder(zeros, dtype, backends), architecture))


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Files whose tensors are all there, and all as the architecture implies."""

    architecture: Architecture
    stored: dict[str, _Stored]

    def load(
        self, dtype: jnp.dtype, backends: Backends, device: jax.Device, on_progress: Callable[[int, int], None]
    ) -> Decoder:
        """Put the weights on a device, in the form that the back ends want."""
        loaded: list[str] = []

        def fetch(spec: WeightSpec) -> jax.Array:
            parts = [_read(self.stored, name).astype(spec.dtype, copy=False) for name in spec.tensors]
            weight = parts[0] if len(parts) == 1 else np.concatenate(parts)
            loaded.extend(spec.tensors)
            on_progress(len(loaded), len(self.stored))
            return jax.device_put(native.pack_weight(weight) if spec.packed else weight, device).block_until_ready()

        return Decoder(Builder(fetch, dtype, backends), self.architecture)


def open_checkpoint(folder: Path, architecture: Architecture) -> Checkpoint:
    """Check the files' headers against the architecture."""
    stored = _list_tensors(folder)
    if architecture.tied_head and {_HEAD, _EMBEDDING} <= stored.keys():
        # Like transformers, trust a head that differs from the embedding over the config.
        if np.array_equal(_read(stored, _HEAD), _read(stored, _EMBEDDING)):
            del stored[_HEAD]
        else:
            architecture = dataclasses.replace(architecture, tied_head=False)
    _check(folder, stored, _expected_tensors(architecture))
    return Checkpoint(architecture, stored)


def _expected_tensors(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    expected: dict[str, tuple[int, ...]] = {}

    def record(spec: WeightSpec) -> jax.Array:
        expected.update(spec.tensors)
        return np.zeros(0)  # type: ignore[return-value]

    Decoder(Builder(record, jnp.dtype("float32"), Backends("reference", "xla")), architecture)
    return expected


def _list_tensors(folder: Path) -> dict[str, _Stored]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        files = ["model.safetensors"]
    elif index.exists():
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict):
            raise InputError(f"{index} has no weight_map from tensors to files")
        files = sorted(set(map(str, places.values())))
    else:
        raise InputError(f"{folder} has no model.safetensors or {index.name}; weights in other formats are not read")
    stored = {}
    for file in (folder / name for name in files):
        try:
            with safe_open(file, framework="numpy") as reader:
                for name in reader.keys():  # noqa: SIM118 (the reader is no mapping)
                    header = reader.get_slice(name)
                    stored[name] = _Stored(file, tuple(header.get_shape()), header.get_dtype())
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {file}: {first_line(error)}") from error
    # Old checkpoints keep a copy of the rotary frequencies, which follow from the config.
    return {name: tensor for name, tensor in stored.items() if not name.endswith("rotary_emb.inv_freq")}


def _check(folder: Path, stored: dict[str, _Stored], expected: dict[str, tuple[int, ...]]) -> None:
    for problem, names in (
        ("lacks", expected.keys() - stored.keys()),
        ("has the unknown", stored.keys() - expected.keys()),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise InputError(f"{folder} {problem} tensor {min(names)}{more}")
    for name, shape in expected.items():
        if stored[name].dtype not in _FLOAT_TYPES:
            raise InputError(f"{folder}: tensor {name} has the unsupported type {stored[name].dtype}")
        if stored[name].shape != shape:
            raise InputError(f"{folder}: tensor {name} has shape {stored[name].shape}, but config.json implies {shape}")


def _read(stored: dict[str, _Stored], name: str) -> np.ndarray:
    # A file that stayed mapped would count as a second copy of the model in resident memory.
    with safe_open(stored[name].file, framework="numpy") as reader:
        return reader.get_tensor(name)
