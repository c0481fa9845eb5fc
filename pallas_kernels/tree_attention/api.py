"""The entry point: checks the arguments and calls a back end."""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from pallas_kernels.automatic import Operation
from pallas_kernels.checks import check_array
from pallas_kernels.choice import Kernel
from pallas_kernels.explicit_axes import call_by_heads, call_split_like_first, explicit_mesh
from pallas_kernels.tree_attention import int8
from pallas_kernels.tree_attention.backends import AttentionBackend, attend, unsupported
from pallas_kernels.tree_attention.layout import MASKED, Scoring, TreeLayout
from pallas_kernels.tree_attention.trial import PLATFORMS, AttentionTrial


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
    backend: AttentionBackend | Literal["auto"] = "auto",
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
        backend: the implementation. `auto` is the kernel of the device that the call runs on, if that takes the
            arguments and passes a trial, and else the reference. The `_interpret` ones run the Pallas kernels on any
            device, slowly.

    Raises:
        ValueError: the arguments disagree, or the back end does not support them.
    """
    check_array("queries", queries, ["queries", "heads", "head_dim"], float)
    check_array("pending", pending, ["keys", "kv_width"])
    check_array("pages", pages, ["pages", "page_size", "kv_width"])
    if backend == "auto" and int8.is_int8(pages):
        raise ValueError("an int8 cache is laid out for one back end, so backend must name it")
    _check_agreement(queries, pending, pages, layout, backend)
    head_dim = queries.shape[2]
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, not {soft_cap}")
    if sinks is not None:
        check_array("sinks", sinks, [queries.shape[1]], float)
        sinks = jnp.maximum(sinks.astype(jnp.float32), MASKED)
    if backend != "auto":
        reason = unsupported(backend, head_dim, pages.shape[1], queries.dtype, is_int8=int8.is_int8(pages))
        if reason:
            raise ValueError(reason)
    elif isinstance(scale, jax.core.Tracer) or _kernel_would_gather_pages(queries, pages):
        backend = "reference"
    if not isinstance(scale, jax.core.Tracer):  # a kernel's scale is a constant
        scale = head_dim**-0.5 if scale is None else float(scale)
    scoring = Scoring(scale, window and int(window), soft_cap and float(soft_cap))
    run = functools.partial(Operation(attend, _describe, (scoring,)).call, backend)
    queries, pending, pages, layout = jax.tree.map(jnp.asarray, (queries, pending, pages, layout))

    if backend == "reference":
        return call_split_like_first(lambda *arrays: run(*arrays)[0], queries, pending, pages, layout, sinks)
    # A row in 8 bits ends with the scales of all its heads.
    groups = 1 if int8.is_int8(pages) else pages.shape[2] // (2 * head_dim)
    arguments = [(queries, 1), (pending, 1), (pages, 2), (layout, None), (sinks, 0)]
    return call_by_heads(run, arguments, [(1, queries)], groups)[0]


def _describe(
    queries: Array, pending: Array, pages: Array, layout: TreeLayout, sinks: Array | None, scoring: Scoring
) -> Kernel:
    _, heads, head_dim = queries.shape
    sizes = (heads, int8.kv_heads_of(pending, head_dim), head_dim, pages.shape[1])
    trial = AttentionTrial(*sizes, queries.dtype, scoring.window, scoring.soft_cap, has_sinks=sinks is not None)
    return Kernel("attention", PLATFORMS, (trial,))


def _kernel_would_gather_pages(queries: Array, pages: Array) -> bool:
    """On explicit axes it would, unless each device has all pages of its own heads."""
    mesh = explicit_mesh((queries, pages))
    if mesh is None:
        return False
    if mesh.auto_axes:
        return True
    of_queries, of_pages = (jax.typeof(array).sharding for array in (queries, pages))
    has_whole_heads = of_pages.shard_shape(pages.shape)[2] % (2 * queries.shape[2]) == 0
    return not has_whole_heads or tuple(of_pages.spec) != (None, None, of_queries.spec[1])


def _check_agreement(queries: Array, pending: Array, pages: Array, layout: TreeLayout, backend: str) -> None:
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
