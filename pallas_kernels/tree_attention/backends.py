"""The back ends of tree attention: what each takes, and how it is called."""

import functools
from collections.abc import Callable
from typing import Literal, get_args

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels import gpus, native
from pallas_kernels.tree_attention import int8, reference
from pallas_kernels.tree_attention.layout import Scoring, TreeLayout

Backend = Literal["reference", "native", "tpu", "gpu", "mosaic", "tpu_interpret", "gpu_interpret", "mosaic_interpret"]
AttentionBackend = Literal[Backend, "hopper", "hopper_interpret"]

# A TPU's heads must tile its 128 lanes, and 64 results of 512 numbers overflow the registers that wgmma has.
_HEAD_SIZES = {"tpu": (64, 128, 256, 512), "hopper": (64, 96, 128, 256)}
_GPU_HEAD_SIZES = (64, 96, 128, 256, 512)


def unsupported(
    backend: AttentionBackend, head_dim: int, page_size: int, dtype: jnp.dtype, *, is_int8: bool = False
) -> str | None:
    """Why a back end cannot take these sizes, or None if it can."""
    if backend not in get_args(AttentionBackend):
        return f"unknown attention back end {backend!r}; choose from {', '.join(get_args(AttentionBackend))}"
    if backend == "reference":
        return None
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"the {backend} attention kernel does not support {dtype}"
    if backend == "native":
        return None
    head_sizes = _HEAD_SIZES.get(backend.removesuffix("_interpret"), _GPU_HEAD_SIZES)
    if head_dim not in head_sizes:
        return f"the {backend} attention kernel needs a head size in {head_sizes}, not {head_dim}"
    if page_size < 16 or page_size & (page_size - 1):
        return f"the {backend} attention kernel needs a page size that is a power of two from 16, not {page_size}"
    if backend.startswith("tpu") and is_int8 and page_size < 32:
        return f"the tpu attention kernel needs pages of 32 tokens or more for an int8 cache, not {page_size}"
    if backend.startswith("tpu") and dtype == jnp.float16:
        return "the tpu attention kernel does not support float16"
    if gpus.is_mosaic(backend) and is_int8 and page_size * head_dim % 1024:  # the warps' share of a copy
        return f"the {gpus.resolve(backend)} attention kernel needs larger pages for int8 heads of {head_dim}"
    if gpus.is_mosaic(backend) and dtype == jnp.float32:
        return f"the {gpus.resolve(backend)} attention kernel needs a 16-bit dtype"
    return gpus.mosaic_problem(backend)


def attend(
    backend: AttentionBackend,
    queries: Array,
    pending: Array,
    pages: Array,
    layout: TreeLayout,
    sinks: Array | None,
    scoring: Scoring,
) -> list[Array]:
    """Run a back end on one device's arrays."""
    if backend == "reference":
        return [reference.attend(queries, pending, pages, layout, scoring, sinks)]
    if backend == "native":
        return [native.attend(queries, pending, pages, layout, scoring, sinks)]
    if not int8.is_int8(pages):
        pending = lax.bitcast_convert_type(pending, queries.dtype)
        pages = lax.bitcast_convert_type(pages, queries.dtype)
    return [_pallas_kernel(backend)(queries, pending, pages, layout, scoring, sinks)]


def _pallas_kernel(backend: AttentionBackend) -> Callable[..., Array]:
    interpret = backend.endswith("_interpret")
    # Pallas takes a second to import, which a CPU run need not pay.
    if backend.startswith("tpu"):
        from pallas_kernels.tree_attention import tpu

        return functools.partial(tpu.attend, interpret=interpret)
    if gpus.is_mosaic(backend):
        from pallas_kernels.tree_attention import mosaic

        return functools.partial(mosaic.attend, interpret=interpret, always_wgmma=backend.startswith("hopper"))
    from pallas_kernels.tree_attention import triton

    return functools.partial(triton.attend, interpret=interpret)
