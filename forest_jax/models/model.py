"""A checkpoint in memory: decoder, tokenizer and stop tokens."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from forest_jax.config.sections import DType, KVDType
from forest_jax.distributed import hosts
from forest_jax.errors import InputError
from forest_jax.forest.tensor_parallel import TENSOR, TensorParallel
from forest_jax.models.architecture import Architecture
from forest_jax.models.backends import Needs, check_forced, select_backends
from forest_jax.models.decoder import Decoder
from forest_jax.models.families import parse_architecture
from forest_jax.models.hf_config import read_config
from forest_jax.models.layers.builder import Builder
from forest_jax.models.loading.checkpoint import Checkpoint, describe_weights, open_checkpoint
from forest_jax.models.loading.hub import ModelFiles, locate
from forest_jax.models.quantization.choice import Quantizer, formats_in_use
from forest_jax.models.quantization.rounding import Recipe
from forest_jax.models.sharding import indivisible
from forest_jax.models.tokenization.end_of_sequence import end_of_sequence_ids
from forest_jax.models.tokenization.tokenizer import Tokenizer
from pallas_kernels.choice import preferred_backend

Module = TypeVar("Module")

_TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*/*.jinja")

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
    files: ModelFiles | None = None  # random weights have none

    @property
    def commit(self) -> str | None:
        """The commit that its files belong to, if they are from the hub."""
        return self.files.snapshot.commit if self.files and self.files.snapshot else None

    @property
    def vocab_size(self) -> int:
        """The number of tokens that can be generated: the embedding's rows without its padding."""
        if self.tokenizer is None:
            return self.architecture.vocab_size
        return min(self.architecture.vocab_size, self.tokenizer.size)

    def open_weights(self) -> Checkpoint:
        """Download the weights if need be, and check their names and shapes."""
        assert self.files is not None
        return open_checkpoint(self.files.with_weights(self.architecture.names.wanted), self.architecture)


@dataclass(frozen=True)
class Model:
    """A loaded checkpoint, from `load_model`. Several engines can share one."""

    info: ModelInfo
    decoder: Decoder
    mesh: Mesh


@dataclass(frozen=True)
class Loader:
    """Loads models for one mesh and one choice of kernels.

    If `abstract`, it gives their shapes and reads no weight. With a `recipe`, it quantises their matrices. Those that
    come quantised stay so, unless it `widens` them.
    """

    mesh: Mesh
    page_size: int
    kernels: Mapping[str, str]
    progress: Progress = no_progress
    abstract: bool = False
    recipe: Recipe | None = None
    widens: bool = False
    kv_dtype: KVDType = "auto"

    @property
    def device(self) -> jax.Device:
        """One of this host's devices, which stands for all."""
        return self.mesh.devices.flat[0] if self.abstract else self.mesh.local_devices[0]

    def needs(self, architecture: Architecture, dtype: DType) -> Needs:
        """How a model would run: split over the `tensor` axis, or whole on every device if that does not divide it.

        Refuses a kernel that was asked for by name and cannot run it.
        """
        tensor = self.mesh.shape[TENSOR]
        resolved = jnp.dtype(self._automatic_dtype(architecture) if dtype == "auto" else dtype)
        devices = 1 if indivisible(architecture, tensor) else tensor
        schemes = None if self.widens else architecture.schemes
        if devices > 1 and schemes and any(scheme.is_reordered for scheme in schemes.choices):
            raise InputError(f"mesh.tensor={tensor} cannot split weights that are quantised in activation order")
        formats = tuple(dict.fromkeys(formats_in_use(self.recipe, schemes)))
        needs = Needs(architecture, resolved, self.page_size, devices, formats, self.kv_dtype)
        check_forced(needs, self.device, self.kernels)
        return needs

    def load(self, info: ModelInfo, dtype: DType) -> Model:
        """Put a model on the devices. Whatever can be refused is refused before the slow steps."""
        needs = self.needs(info.architecture, dtype)
        checkpoint = None if self.abstract else info.open_weights()
        decoder = self.build(info.name, needs, checkpoint, Decoder, info.vocab_size)
        return Model(info, decoder, self.mesh)

    def build(
        self,
        name: str,
        needs: Needs,
        checkpoint: Checkpoint | None,
        make: Callable[[Builder], Module],
        identity: object,
    ) -> Module:
        """Pick the kernels and `make` a module on them. All hosts must have the same weights and `identity`."""
        builder = functools.partial(
            Builder,
            dtype=needs.dtype,
            tensor_parallel=TensorParallel(needs.devices),
            quantizer=self._quantizer(needs.architecture, checkpoint),
            kv_dtype=self.kv_dtype,
        )
        if checkpoint is None:
            backends = select_backends(needs, self.device, self.kernels, trial=False)
            return make(builder(describe_weights(self.mesh), needs.architecture, backends=backends))
        self.progress("Preparing kernels", 0, 1)
        backends = select_backends(needs, self.device, self.kernels)
        self.progress("Preparing kernels", 1, 1)
        if self.mesh.is_multi_process:
            identity = (identity, checkpoint.architecture, checkpoint.fingerprint(), needs.dtype, backends, self.recipe)
            hosts.require_same(self.mesh, "weights, dtype or kernels", identity)
        fetch = checkpoint.reader(self.mesh, functools.partial(self.progress, f"Loading {name}"))
        return make(builder(fetch, checkpoint.architecture, backends=backends))

    def _quantizer(self, architecture: Architecture, checkpoint: Checkpoint | None) -> Quantizer:
        schemes = None if self.widens else architecture.schemes
        if schemes and checkpoint:
            return Quantizer(self.recipe, checkpoint.scheme_of)
        return Quantizer.declared(self.recipe, schemes)

    def _automatic_dtype(self, architecture: Architecture) -> str:
        """The checkpoint's own dtype, unless the device lacks it."""
        stored = architecture.stored_dtype
        if stored not in ("bfloat16", "float16"):
            return "float32"
        if self.device.platform == "gpu" and preferred_backend(self.device) == "reference":
            return "float16"  # GPUs before Ampere have no bfloat16 units
        return "bfloat16" if self.device.platform == "tpu" else stored


def inspect_model(name: str, revision: str | None = None) -> ModelInfo:
    """Read the settings of a hub id or a folder."""
    files = locate(name, revision)
    folder = files.folder
    config = read_config(folder, name)
    architecture = parse_architecture(config, name)
    tokenizer = _tokenizer(files, _versions(folder))
    return ModelInfo(name, architecture, tokenizer, end_of_sequence_ids(folder, config, tokenizer), files)


@functools.lru_cache(maxsize=4)
def _tokenizer(files: ModelFiles, versions: object) -> Tokenizer | None:
    """A run inspects its models several times, and a large vocabulary takes a second to read."""
    return Tokenizer.load(files)


def _versions(folder: Path) -> frozenset[tuple[str, int, int]]:
    """Changes whenever a file that a tokenizer may be read from does."""
    files = (file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern) if file.exists())
    return frozenset((file.name, file.stat().st_size, file.stat().st_ctime_ns) for file in files)
