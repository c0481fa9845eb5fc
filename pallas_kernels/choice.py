"""Picks a kernel's back end for a device, and tries it before trusting it."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import gpus, native

logger = logging.getLogger(__name__)


class Trial(Protocol):
    """One set of sizes at which a kernel will run. Both functions take the name of a back end."""

    @property
    def unsupported(self) -> Callable[[Any], str | None]:
        """Why a back end cannot take these sizes, or None if it can."""

    @property
    def relative_error(self) -> Callable[[Any], float]:
        """The error of a small run, against a reference."""


class Kernel(NamedTuple):
    """A kernel, with the platforms that have a back end of their own for it, and all the sizes that it must take."""

    name: str
    platforms: tuple[str, ...]
    trials: Sequence[Trial]

    @property
    def tolerance(self) -> float:
        """The relative error that a sound back end stays below."""
        return tolerance(self.name)

    def relative_error(self, backend: str) -> float:
        """A back end's largest error over the sizes, or NaN if any is."""
        return float(np.max([trial.relative_error(backend) for trial in self.trials]))

    def unsupported(self, backend: str) -> str | None:
        """Why a back end cannot take some of the sizes, or None if it can take all."""
        for trial in self.trials:
            if reason := trial.unsupported(backend):
                return reason
        return None


def preferred_backend(device: jax.Device) -> Literal["reference", "native", "tpu", "gpu"]:
    """The kind of kernel that is written for a device, or the reference if there is none."""
    if device.platform == "cpu":
        return "native"
    if device.platform == "tpu":
        return "tpu"
    return "gpu" if gpus.backends("attention", device) else "reference"


def pick(kernel: Kernel, device: jax.Device, *, trial: bool = True) -> str | None:
    """The best back end that takes the sizes and passes its `trial`, or None. Each that gives way gets a warning."""
    platform = preferred_backend(device)
    if platform not in kernel.platforms:
        return None
    if platform == "native" and (reason := build_failure(kernel.name)):
        warn_once(f"{reason}; using XLA's slower CPU kernels")
        return None

    candidates = gpus.backends(kernel.name, device) if platform == "gpu" else [platform]
    chosen = None
    problems = {}
    for backend in candidates:
        problem = kernel.unsupported(backend)
        if not problem and trial:
            problem = _trial_failure(kernel, backend, device)
        if not problem:
            chosen = backend
            break
        problems[backend] = problem
    for backend, problem in problems.items():
        warn_once(f"using {chosen or 'XLA'} in place of the {backend} {kernel.name} kernel: {problem}")
    return chosen


def build_failure(kernel: str) -> str | None:
    """Why a native kernel cannot be built here, or None if it can."""
    try:
        native.load(quantized=kernel == "quantized")
    except native.BuildError as error:
        return str(error)
    return None


@functools.cache
def warn_once(message: str) -> None:
    """Every layer and every model would repeat the warning."""
    logger.warning(message)


def _trial_failure(kernel: Kernel, backend: str, device: jax.Device) -> str | None:
    try:
        with jax.default_device(device):
            error = kernel.relative_error(backend)
    except Exception as failure:  # any failure of a compiler or a driver must end in the fallback
        return str(failure).strip().partition("\n")[0] or type(failure).__name__
    return None if error < kernel.tolerance else f"it differs from its reference by {error:.2g}"


def tolerance(kernel: str, *, full_size: bool = False) -> float:
    """The relative error that rounding can explain. The longer sums of a benchmark at `full_size` round more."""
    if kernel == "scan":  # it is float32 whatever the dtype
        return 1e-3 if full_size else 1e-4
    return 0.03 if full_size else 0.02


def relative_error(found: jax.Array | np.ndarray, expected: jax.Array | np.ndarray) -> float:
    """The norm of the difference, as a share of the norm of what was expected."""
    ours = np.asarray(found).astype(np.float32)
    theirs = np.asarray(expected).astype(np.float32)
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def random_arrays(dtype: jnp.dtype, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    """The inputs of a trial, which are the same in every run."""
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
