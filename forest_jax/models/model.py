"""A checkpoint in memory: decoder, tokenizer and stop tokens."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp

from forest_jax.errors import InputError
from forest_jax.models.architecture import Architecture, parse_architecture
from forest_jax.models.backends import MatmulBackend, check_forced, select_backends
from forest_jax.models.checkpoint import Checkpoint, open_checkpoint
from forest_jax.models.decoder import Decoder
from forest_jax.models.hub import locate, read_json
from forest_jax.models.tokenizer import Tokenizer
from pallas_kernels.tree_attention.api import Backend, preferred_backend

DType = Literal["auto", "bfloat16", "float16", "float32"]

# Told a task's description, how much of it is done, and its size.
Progress = Callable[[str, int, int], None]


def no_progress(task: str, done: int, total: int) -> None:
    """Report nothing."""


@dataclass(frozen=True)
class ModelInfo:
    """What a checkpoint says of itself, known before any weight is downloaded or read."""

    name: str
    architecture: Architecture
    tokenizer: Tokenizer | None
    eos_ids: frozenset[int]

    @property
    def vocab_size(self) -> int:
        """Tokens that can be generated: the embedding's rows without its padding."""
        return min(
            self.architecture.vocab_size, self.tokenizer.size if self.tokenizer else self.architecture.vocab_size
        )

    def open_weights(self) -> Checkpoint:
        """Download the weights if need be, and check their names and shapes."""
        return open_checkpoint(locate(self.name, weights=True), self.architecture)


@dataclass(frozen=True)
class Model:
    """A loaded checkpoint, from `load_model`. Several engines can share one."""

    info: ModelInfo
    decoder: Decoder


@dataclass(frozen=True)
class Loader:
    """Loads models for one device and one choice of kernels."""

    device: jax.Device
    page_size: int
    attention: Backend | Literal["auto"] = "auto"
    matmul: MatmulBackend | Literal["auto"] = "auto"
    progress: Progress = no_progress

    def load(self, info: ModelInfo, dtype: DType) -> Model:
        """Put a model on the device. Whatever can be refused is refused before the slow steps."""
        resolved = jnp.dtype(self._automatic_dtype(info.architecture) if dtype == "auto" else dtype)
        checkpoint, choice = info.open_weights(), (self.device, self.page_size, self.attention, self.matmul)
        check_forced(info.architecture, resolved, *choice)
        self.progress("Preparing kernels", 0, 1)
        backends = select_backends(info.architecture, resolved, *choice)
        self.progress("Preparing kernels", 1, 1)
        report = functools.partial(self.progress, f"Loading {info.name}")
        return Model(info, checkpoint.load(resolved, backends, self.device, report))

    def _automatic_dtype(self, architecture: Architecture) -> str:
        """The checkpoint's own dtype, unless the device lacks it."""
        stored = architecture.stored_dtype
        if stored not in ("bfloat16", "float16"):
            return "float32"
        if self.device.platform == "gpu" and preferred_backend(self.device) == "reference":
            return "float16"  # GPUs before Ampere have no bfloat16 units
        return "bfloat16" if self.device.platform == "tpu" else stored


def inspect_model(name: str) -> ModelInfo:
    """Read the settings of a hub id or a folder."""
    folder = locate(name, weights=False)
    config = read_json(folder / "config.json")
    architecture = parse_architecture(config, name)
    tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
    return ModelInfo(name, architecture, tokenizer, _eos_ids(folder, config, tokenizer))


def _eos_ids(folder: Path, config: dict[str, Any], tokenizer: Tokenizer | None) -> frozenset[int]:
    for source in (read_json(folder / "generation_config.json", required=False), config):
        if (ids := source.get("eos_token_id")) is not None:
            listed = ids if isinstance(ids, list) else [ids]
            if not all(type(token) is int for token in listed):
                raise InputError(f"{folder}: eos_token_id must be an integer or a list of them, not {ids!r}")
            return frozenset(listed)
    return frozenset([] if tokenizer is None or tokenizer.eos_id is None else [tokenizer.eos_id])
