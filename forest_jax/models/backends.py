"""The kernels that a model needs, and the back ends that it gets for them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from forest_jax.config.sections import KVDType, MatmulBackend
from forest_jax.errors import InputError
from forest_jax.models import kernel_trials
from forest_jax.models.architecture import Architecture, AttentionSpec, GatedDeltaSpec, MoESpec, RecurrentSpec
from forest_jax.models.quantization.trial import quantized_error
from forest_jax.models.sharding import local_heads
from pallas_kernels import gpus
from pallas_kernels.choice import Kernel, build_failure, pick, preferred_backend
from pallas_kernels.grouped_matmul import api as experts_api
from pallas_kernels.page_write.api import has_write_kernel
from pallas_kernels.quantized_matmul import api as quantized_api
from pallas_kernels.quantized_matmul.format import Format
from pallas_kernels.tree_attention import trial as attention_trial
from pallas_kernels.tree_attention.backends import AttentionBackend, Backend
from pallas_kernels.tree_scan import trial as scan_trial
from pallas_kernels.tree_scan.backends import ScanBackend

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
            Kernel("attention", attention_trial.PLATFORMS, self._attention_trials()),
            Kernel("scan", scan_trial.PLATFORMS, self._scan_trials()),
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
            sizes = (spec.heads, spec.kv_heads, spec.head_dim, self.page_size)
            attention = attention_trial.AttentionTrial(
                *sizes, self.dtype, spec.window, spec.soft_cap, spec.sinks, is_int8
            )

            def relative_error(backend: Any) -> float:
                errors = [attention.relative_error(backend)]
                if has_write_kernel(backend):
                    errors.append(kernel_trials.write_error(backend, spec, self.dtype, self.page_size, layers, is_int8))
                return float(np.max(errors))

            return Trial(attention.unsupported, relative_error)

        specs = Counter(map(as_the_kernel_sees, self.architecture.mixers(AttentionSpec)))
        return [trial(spec, layers) for spec, layers in specs.items()]

    def _scan_trials(self) -> list[scan_trial.ScanTrial]:
        def trial(spec: RecurrentSpec) -> scan_trial.ScanTrial:
            heads, key_heads = (local_heads(count, self.devices) for count in (spec.heads, spec.key_heads))
            return scan_trial.ScanTrial(
                heads, key_heads, spec.key_dim, spec.value_dim, isinstance(spec, GatedDeltaSpec)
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
        if backend == "native" and (reason := build_failure(key)):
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
        if name == "auto":
            name = pick(kernel, device, trial=trial) or getattr(REFERENCE, key)
        chosen[key] = gpus.resolve(name)
    return Backends(**chosen)
