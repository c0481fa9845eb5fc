"""The entry point: checks the arguments and calls a back end."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from pallas_kernels import gpus, native
from pallas_kernels.checks import check_array
from pallas_kernels.explicit_axes import call_by_heads, call_split_like_first, explicit_mesh
from pallas_kernels.tree_attention import int8, reference
from pallas_kernels.tree_attention.layout import MASKED, Scoring, TreeLayout

Backend = Literal["reference", "native", "tpu", "gpu", "mosaic", "tpu_interpret", "gpu_interpret", "mosaic_interpret"]
AttentionBackend = Literal[Backend, "hopper", "hopper_interpret"]

# A TPU's heads must tile its 128 lanes, and 64 results of 512 numbers overflow the registers that wgmma has.
_HEAD_SIZES = {"tpu": (64, 128, 256, 512), "hopper": (64, 96, 128, 256)}
_GPU_HEAD_SIZES = (64, 96, 128, 256, 512)


def tree_attention(
    queries: Float[Array, "queries heads head_dim"],
    pending: Shaped[Array, "keys kv_width"],
    pages: Shaped[Array, "pages page_size kv_width"],
    layout: TreeLayout,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Float[Array, "heads"] | None = None,
    backend: AttentionBackend | Literal["auto"] = "reference",
) -> Float[Array, "queries heads head_dim"]:
    """Attend to committed pages and to visible pending keys. Nothing is written.

    Args:
        queries: packed by request. Rows that belong to no request, or that see no key, give zeros.
        pending: keys and values that are in no page, from `interleave_kv`, in the queries' dtype.
        pages: committed rows in the same form. Values must be finite even where no query sees them. 16-bit pages
            and pending rows may be given as their `uint16` bits, which XLA's CPU back end updates far faster.
            Both may also be `int8`, in the form of the engine's 8-bit cache.
        layout: who sees whom.
        scale: multiplies the scores; `head_dim ** -0.5` by default.
        window: hides the keys that are this many positions from the query, or more. The pages that lie wholly behind
            the windows of all a request's queries are not read.
        soft_cap: bounds the scaled scores, as `soft_cap * tanh(score / soft_cap)`.
        sinks: for each head, a score that joins its softmax and has no value. It is neither scaled nor capped.
        backend: the implementation. `auto` is the default device's kernel where that takes the arguments, and else
            the reference. The `_interpret` ones run the Pallas kernels on any device, slowly.

    Raises:
        ValueError: the arguments disagree, or the back end does not support them.
    """
    check_array("queries", queries, ["queries", "heads", "head_dim"], float)
    check_array("pending", pending, ["keys", "kv_width"])
    check_array("pages", pages, ["pages", "page_size", "kv_width"])
    if backend == "auto":
        backend = _automatic_backend(queries, pages)
    _check_agreement(queries, pending, pages, layout, backend)
    head_dim = queries.shape[2]
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, not {soft_cap}")
    if sinks is not None:
        check_array("sinks", sinks, [queries.shape[1]], float)
        sinks = jnp.maximum(sinks.astype(jnp.float32), MASKED)
    reason = unsupported(backend, head_dim, pages.shape[1], queries.dtype, is_int8=int8.is_int8(pages))
    if reason:
        raise ValueError(reason)
    scoring = Scoring(head_dim**-0.5 if scale is None else scale, window, soft_cap)
    if backend not in ("reference", "native") and not int8.is_int8(pages):
        pending = lax.bitcast_convert_type(pending, queries.dtype)
        pages = lax.bitcast_convert_type(pages, queries.dtype)
    queries, pending, pages, layout = jax.tree.map(jnp.asarray, (queries, pending, pages, layout))

    def attend(*arrays: Any) -> Array:
        return _implementation(backend)(*arrays[:-1], scoring, arrays[-1])

    if backend == "reference":
        return call_split_like_first(attend, queries, pending, pages, layout, sinks)
    # A row in 8 bits ends with the scales of all its heads.
    groups = 1 if int8.is_int8(pages) else pages.shape[2] // (2 * head_dim)
    arguments = [(queries, 1), (pending, 1), (pages, 2), (layout, None), (sinks, 0)]
    return call_by_heads(lambda *arrays: [attend(*arrays)], arguments, [(1, queries)], groups)[0]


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


def preferred_backend(device: jax.Device) -> Backend:
    """The kind of kernel that is written for a device, or the reference if there is none."""
    if device.platform == "cpu":
        return "native"
    if device.platform == "tpu":
        return "tpu"
    return "gpu" if gpus.backends("attention", device) else "reference"


def default_device() -> jax.Device:
    """The device that an array is made on."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _automatic_backend(queries: Array, pages: Array) -> AttentionBackend:
    """Over a mesh, a kernel needs `shard_map`, or explicit axes that split the pages by nothing but their heads."""
    if int8.is_int8(pages):
        raise ValueError("an int8 cache is laid out for one back end, so backend must name it")
    meshes = [jax.typeof(array).sharding.mesh for array in (queries, pages)]
    is_spread = any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes)
    if is_spread and not _is_split_by_heads(queries, pages):
        return "reference"
    device = default_device()
    preferred = preferred_backend(device)
    candidates: list[Any] = gpus.backends("attention", device) if preferred == "gpu" else [preferred]
    for backend in candidates:
        if not unsupported(backend, queries.shape[2], pages.shape[1], queries.dtype):
            with contextlib.suppress(native.BuildError):
                if backend == "native":
                    native.load()
                return backend
    return "reference"


def _is_split_by_heads(queries: Array, pages: Array) -> bool:
    """Whether each device has all pages of its own heads, so that a kernel gathers none."""
    mesh = explicit_mesh((queries, pages))
    if mesh is None or not mesh.are_all_axes_explicit:
        return False
    of_queries, of_pages = (jax.typeof(array).sharding for array in (queries, pages))
    has_whole_heads = of_pages.shard_shape(pages.shape)[2] % (2 * queries.shape[2]) == 0
    return has_whole_heads and tuple(of_pages.spec) == (None, None, of_queries.spec[1])


def _check_agreement(
    queries: Array, pending: Array, pages: Array, layout: TreeLayout, backend: AttentionBackend
) -> None:
    _, heads, head_dim = queries.shape
    kv_heads = int8.kv_heads_of(pending, head_dim)
    width = int8.row_width(kv_heads, head_dim, backend) if int8.is_int8(pending) else 2 * kv_heads * head_dim
    if not kv_heads or heads % kv_heads or not pages.shape[2] == pending.shape[1] == width:
        raise ValueError(f"queries {queries.shape}, pending {pending.shape} and pages {pages.shape} disagree on heads")
    allowed = [queries.dtype]
    if queries.dtype.itemsize == 2:
        allowed.append(jnp.dtype("uint16"))
    if int8.is_int8(pending):
        allowed = [pending.dtype]
    if pending.dtype not in allowed or pages.dtype not in allowed:
        raise ValueError(f"queries {queries.dtype}, pending {pending.dtype} and pages {pages.dtype} differ in dtype")
    layout.check(queries.shape[0], pending.shape[0])


def _implementation(backend: AttentionBackend) -> Callable[..., Array]:
    if backend == "reference":
        return reference.attend
    if backend == "native":
        return native.attend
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
