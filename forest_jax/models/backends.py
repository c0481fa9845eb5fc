"""Picks the kernels for a device, and tries the automatic picks before trusting them."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from forest_jax.errors import InputError, first_line
from forest_jax.forest.packing import pack_known
from forest_jax.models.architecture import Architecture
from pallas_kernels import native
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.api import Backend, preferred_backend, unsupported

logger = logging.getLogger(__name__)

MatmulBackend = Literal["native", "xla"]


@dataclass(frozen=True)
class Backends:
    """The kernels that a model runs on."""

    attention: Backend
    matmul: MatmulBackend


def check_forced(
    architecture: Architecture,
    dtype: jnp.dtype,
    device: jax.Device,
    page_size: int,
    attention: Backend | Literal["auto"],
    matmul: MatmulBackend | Literal["auto"],
) -> None:
    """Refuse a kernel that was asked for by name and cannot run."""
    for key, backend in (("attention", attention), ("matmul", matmul)):
        needed = {"native": "cpu", "tpu": "tpu", "gpu": "gpu"}.get(backend, device.platform)
        if needed != device.platform:
            raise InputError(f"engine.{key}={backend} needs a {needed} device, but JAX runs on {device.platform}")
        if backend == "native" and (reason := _build_failure()):
            raise InputError(f"engine.{key}=native: {reason}")
    if attention != "auto" and (reason := unsupported(attention, architecture.head_dim, page_size, dtype)):
        raise InputError(f"engine.attention={attention}: {reason}")


def select_backends(
    architecture: Architecture,
    dtype: jnp.dtype,
    device: jax.Device,
    page_size: int,
    attention: Backend | Literal["auto"] = "auto",
    matmul: MatmulBackend | Literal["auto"] = "auto",
) -> Backends:
    """Resolve `auto`. A pick that fails its trial gives way to XLA, with a warning."""
    if device.platform == "cpu" and "auto" in (attention, matmul) and (reason := _build_failure()):
        _warn_once(f"{reason}; using XLA's slower CPU kernels")
        attention = "reference" if attention == "auto" else attention
        matmul = "xla" if matmul == "auto" else matmul

    if attention == "auto":
        pick = preferred_backend(device)
        trial = functools.partial(_attention_error, pick, architecture, dtype, page_size)
        attention = pick if pick == "reference" or _passes(f"{pick} attention", trial, device) else "reference"
    if matmul == "auto":
        usable = device.platform == "cpu" and _passes("native matmul", lambda: _matmul_error(dtype), device)
        matmul = "native" if usable else "xla"
    return Backends(attention, matmul)


def _build_failure() -> str | None:
    try:
        native.load()
    except native.BuildError as error:
        return str(error)
    return None


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _passes(kernel: str, relative_error: Callable[[], float], device: jax.Device) -> bool:
    try:
        with jax.default_device(device):
            error = relative_error()
        problem = None if error < 0.02 else f"it differs from its reference by {error:.2g}"
    except Exception as failure:  # any failure of a compiler or a driver must end in the fallback
        problem = first_line(failure)
    if problem:
        _warn_once(f"using XLA in place of the {kernel} kernel: {problem}")
    return problem is None


def _relative_error(found: jax.Array, expected: jax.Array | np.ndarray) -> float:
    a, b = (np.asarray(array).astype(np.float32) for array in (found, expected))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def _attention_error(backend: Backend, architecture: Architecture, dtype: jnp.dtype, page_size: int) -> float:
    random = np.random.default_rng(0)
    rows, width = 8, architecture.kv_width
    shapes = ((rows, architecture.heads, architecture.head_dim), (rows, width), (4, page_size, width))
    arrays = [random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]

    @jax.jit
    def both(*arrays: jax.Array) -> list[jax.Array]:
        context = jnp.array([page_size + 1, 1], jnp.int32)
        forest = pack_known(jnp.zeros((2, page_size + rows), jnp.int32), context, context + jnp.array([3, 4]), rows)
        layout = forest.attention_layout(jnp.array([[2, 0], [3, 1]], jnp.int32), context)
        queries, pending, pages = arrays
        return [tree_attention(queries, pending, pages, layout, backend=name) for name in (backend, "reference")]

    return _relative_error(*both(*arrays))


def _matmul_error(dtype: jnp.dtype) -> float:
    random = np.random.default_rng(0)
    x, weight = random.standard_normal((17, 70), np.float32), random.standard_normal((100, 70)).astype(dtype)

    @jax.jit
    def gated_projection(x: jax.Array, packed: jax.Array) -> jax.Array:
        normed, rows = native.rms_norm(x, jnp.ones(70, jnp.float32), 0), jnp.int32(17)
        return native.swiglu(native.matmul(normed, packed, rows, outputs=100, dtype=dtype), rows)

    gate, up = np.split(x / np.sqrt((x * x).mean(1, keepdims=True)) @ weight.astype(np.float32).T, 2, axis=1)
    return _relative_error(gated_projection(x, native.pack_weight(weight)), gate / (1 + np.exp(-gate)) * up)
