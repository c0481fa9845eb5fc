"""Picks the kernels for a device, and tries the automatic picks before trusting them."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from forest_jax.config.sections import KVDType, MatmulBackend
from forest_jax.errors import InputError, first_line
from forest_jax.models import kernel_trials
from forest_jax.models.architecture import Architecture, AttentionSpec, MoESpec, RecurrentSpec
from forest_jax.models.quantization.trial import quantized_error
from forest_jax.models.sharding import local_heads
from pallas_kernels import gpus, native
from pallas_kernels.grouped_matmul import api as experts_api
from pallas_kernels.page_write.api import has_write_kernel
from pallas_kernels.quantized_matmul import api as quantized_api
from pallas_kernels.quantized_matmul.format import Format
from pallas_kernels.tree_attention import api as attention_api
from pallas_kernels.tree_attention.api import AttentionBackend, Backend, preferred_backend
from pallas_kernels.tree_scan import api as scan_api
from pallas_kernels.tree_scan.api import ScanBackend

logger = logging.getLogger(__name__)

_PLATFORM_OF = {"native": "cpu", "tpu": "tpu", "gpu": "gpu", "mosaic": "gpu"}  # the other back ends run anywhere


@dataclass(frozen=True)
class Backends:
    """The kernels that a model runs on; None for a kind of layer that it lacks."""

    attention: AttentionBackend | None
    matmul: MatmulBackend
    scan: ScanBackend | None = None
    experts: Backend | None = None
    quantized: Backend | None = None

    @property
    def in_use(self) -> dict[str, str]:
        """The kernels that the model has, under the config's keys."""
        return {key: backend for key, backend in asdict(self).items() if backend}


REFERENCE = Backends("reference", "xla", "reference", "reference", "reference")  # XLA alone, on any device


class Trial(NamedTuple):
    """One set of sizes at which a model runs a kernel. Both functions take the name of a back end."""

    unsupported: Callable[[Any], str | None]
    relative_error: Callable[[Any], float]


class Kernel(NamedTuple):
    """A kernel, with the platforms that have a back end of their own for it, and all of a model's sizes."""

    name: str
    platforms: tuple[str, ...]
    trials: list[Trial]

    @property
    def tolerance(self) -> float:
        """The relative error that a sound back end stays below."""
        return kernel_trials.tolerance(self.name)

    def relative_error(self, backend: str) -> float:
        """A back end's largest error over the model's sizes, or NaN if any is."""
        return float(np.max([trial.relative_error(backend) for trial in self.trials]))

    def unsupported(self, backend: str) -> str | None:
        """Why a back end cannot take some layer of the model, or None if it can take all."""
        for trial in self.trials:
            if reason := trial.unsupported(backend):
                return reason
        return None


class Needs(NamedTuple):
    """What decides whether a kernel can run a model that is split over this many `devices`."""

    architecture: Architecture
    dtype: jnp.dtype
    page_size: int
    devices: int
    formats: tuple[Format, ...] = ()  # of its quantised matrices
    kv_dtype: KVDType = "auto"

    def kernels(self) -> dict[str, Kernel]:
        """The kernels that the model uses, under the config's keys."""
        matmul = Trial(lambda _: None, lambda _: kernel_trials.matmul_error(self.dtype))
        kernels = [
            Kernel("matmul", ("native",), [matmul]),
            Kernel("attention", ("native", "tpu", "gpu"), self._attention_trials()),
            Kernel("scan", ("tpu", "gpu"), self._scan_trials()),
            Kernel("experts", ("native", "tpu", "gpu"), self._experts_trials()),
            Kernel("quantized", ("native", "tpu", "gpu"), self._quantized_trials()),
        ]
        return {kernel.name: kernel for kernel in kernels if kernel.trials}

    def _attention_trials(self) -> list[Trial]:
        is_int8 = self.kv_dtype == "int8"

        def as_the_kernel_sees(spec: AttentionSpec) -> AttentionSpec:
            heads, kv_heads = (local_heads(count, self.devices) for count in (spec.heads, spec.kv_heads))
            return AttentionSpec(
                heads, kv_heads, spec.head_dim, window=spec.window, soft_cap=spec.soft_cap, sinks=spec.sinks
            )

        def trial(spec: AttentionSpec, layers: int) -> Trial:
            def relative_error(backend: Any) -> float:
                errors = [kernel_trials.attention_error(backend, spec, self.dtype, self.page_size, is_int8)]
                if has_write_kernel(backend):
                    errors.append(kernel_trials.write_error(backend, spec, self.dtype, self.page_size, layers, is_int8))
                return float(np.max(errors))

            def unsupported(backend: Any) -> str | None:
                return attention_api.unsupported(backend, spec.head_dim, self.page_size, self.dtype, is_int8=is_int8)

            return Trial(unsupported, relative_error)

        specs = Counter(map(as_the_kernel_sees, self.architecture.mixers(AttentionSpec)))
        return [trial(spec, layers) for spec, layers in specs.items()]

    def _scan_trials(self) -> list[Trial]:
        def trial(spec: RecurrentSpec) -> Trial:
            heads = local_heads(spec.heads, self.devices)
            local = replace(spec, heads=heads, key_heads=local_heads(spec.key_heads, self.devices))
            return Trial(
                lambda backend: scan_api.unsupported(backend, spec.key_dim, spec.value_dim),
                lambda backend: kernel_trials.scan_error(backend, local),
            )

        return [trial(spec) for spec in dict.fromkeys(self.architecture.mixers(RecurrentSpec))]

    def _experts_trials(self) -> list[Trial]:
        def trial(width: int, size: int) -> Trial:
            return Trial(
                lambda backend: experts_api.unsupported(backend, (width, size), self.dtype),
                lambda backend: kernel_trials.experts_error(backend, width, size, self.dtype),
            )

        hidden = self.architecture.hidden_size
        sizes = [(spec.latent_size or hidden, spec.expert.size) for spec in self.architecture.mixers(MoESpec)]
        return [trial(*each) for each in dict.fromkeys(sizes)]

    def _quantized_trials(self) -> list[Trial]:
        hidden = self.architecture.hidden_size

        def trial(format: Format, is_stack: bool) -> Trial:
            return Trial(
                lambda backend: None if backend == "native" else quantized_api.unsupported(backend, format, self.dtype),
                lambda backend: quantized_error(backend, format, hidden, self.dtype, is_stack=is_stack),
            )

        stacks = (False, True) if any(self.architecture.mixers(MoESpec)) else (False,)
        return [trial(format, is_stack) for format in self.formats for is_stack in stacks]


def check_forced(needs: Needs, device: jax.Device, wanted: Mapping[str, str]) -> None:
    """Refuse a kernel that was asked for by name and cannot run."""
    kernels = needs.kernels()
    for key, backend in wanted.items():
        platform = _PLATFORM_OF.get(backend, device.platform)
        if backend == "hopper" and gpus.compute_capability(device) != gpus.HOPPER:
            raise InputError(f"engine.{key}=hopper needs a Hopper GPU, but JAX runs on {device.device_kind}")
        if platform != device.platform:
            raise InputError(f"engine.{key}={backend} needs a {platform} device, but JAX runs on {device.platform}")
        if backend in ("gpu", "mosaic") and preferred_backend(device) == "reference":
            raise InputError(f"engine.{key}={backend} needs an NVIDIA GPU from Ampere on, not {device.device_kind}")
        if backend == "native" and (reason := _build_failure(key)):
            raise InputError(f"engine.{key}=native: {reason}")
        if backend != "auto" and key in kernels and (reason := kernels[key].unsupported(backend)):
            raise InputError(f"engine.{key}={backend}: {reason}")


def select_backends(needs: Needs, device: jax.Device, wanted: Mapping[str, str], *, trial: bool = True) -> Backends:
    """Resolve `auto`. A pick that cannot take the model, or fails its `trial`, gives way to the next with a warning."""
    chosen: dict[str, Any] = {"attention": None}
    for key, kernel in needs.kernels().items():
        name = wanted.get(key, "auto")
        if key == "quantized" and name == "auto" and wanted.get("matmul") == "xla":
            name = "reference"
        chosen[key] = _pick(key, kernel, device, trial) if name == "auto" else gpus.resolve(name)
    return Backends(**chosen)


def _pick(key: str, kernel: Kernel, device: jax.Device, trial: bool) -> str:
    platform = preferred_backend(device)
    xla = getattr(REFERENCE, key)
    if platform not in kernel.platforms:
        return xla
    if platform == "native" and (reason := _build_failure(key)):
        _warn_once(f"{reason}; using XLA's slower CPU kernels")
        return xla

    candidates = gpus.backends(key, device) if platform == "gpu" else [platform]
    chosen = xla
    problems = {}
    for backend in candidates:
        problem = kernel.unsupported(backend)
        if not problem and trial:
            problem = _trial_failure(kernel, backend, device)
        if not problem:
            chosen = backend
            break
        problems[backend] = problem
    replacement = "XLA" if chosen == xla else chosen
    for backend, problem in problems.items():
        _warn_once(f"using {replacement} in place of the {backend} {key} kernel: {problem}")
    return chosen


def _build_failure(key: str) -> str | None:
    try:
        native.load(quantized=key == "quantized")
    except native.BuildError as error:
        return str(error)
    return None


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _trial_failure(kernel: Kernel, backend: str, device: jax.Device) -> str | None:
    try:
        with jax.default_device(device):
            error = kernel.relative_error(backend)
    except Exception as failure:  # any failure of a compiler or a driver must end in the fallback
        return first_line(failure)
    return None if error < kernel.tolerance else f"it differs from its reference by {error:.2g}"
