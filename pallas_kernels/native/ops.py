"""The native kernels as JAX operations, and the weight layout that they stream."""

import contextlib
import math
import mmap
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.native.build import target_name

if TYPE_CHECKING:
    from pallas_kernels.tree_attention.layout import Scoring, TreeLayout

PANEL = 32  # output columns that are stored together; kPanel in kernels.h
_FORMATS = ("bfloat16", "float16", "float32")  # in the order of Format in kernels.h


def pack_weight(
    weight: Shaped[np.ndarray, "*groups outputs inputs"],
) -> Shaped[np.ndarray, "*groups panels steps 32 pair"]:
    """Reorder a matrix so that `matmul` reads it as one stream, padding with zeros.

    bfloat16 keeps two neighbouring inputs together, as the dot-product instructions take them. 16-bit weights
    are returned as their bits, which XLA never converts or copies on its own.
    """
    pair = _pair(weight.dtype)
    bits = weight.view(packed_dtype(weight.dtype))
    if padding := -weight.shape[-1] % pair:
        bits = np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, padding)])
    packed = into_panels(np.ascontiguousarray(bits).view(f"u{pair * bits.itemsize}"))
    return packed.view(bits.dtype).reshape(*packed.shape, pair)


def into_panels(words: Shaped[np.ndarray, "*groups outputs steps"]) -> Shaped[np.ndarray, "*groups panels steps 32"]:
    """Store each step of 32 neighbouring outputs together, padding with zeros."""
    *groups, outputs, steps = words.shape
    if padding := -outputs % PANEL:
        words = np.pad(words, [(0, 0)] * len(groups) + [(0, padding), (0, 0)])
    panels = words.reshape(*groups, -1, PANEL, steps).swapaxes(-1, -2)
    packed = aligned_zeros(panels.shape, words.dtype)
    packed[...] = panels
    return packed


def packed_shape(shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[int, ...]:
    """The shape that `pack_weight` gives."""
    *groups, outputs, inputs = shape
    return (*groups, -(-outputs // PANEL), -(-inputs // _pair(dtype)), PANEL, _pair(dtype))


def packed_dtype(dtype: jnp.dtype) -> jnp.dtype:
    """The dtype that `pack_weight` gives."""
    return jnp.dtype("uint16") if dtype.itemsize == 2 else dtype


def _pair(dtype: jnp.dtype) -> int:
    return 2 if dtype.name == "bfloat16" else 1


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that is aligned, so that JAX adopts it without a copy, and cheap to stream through the TLB."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def weight_rows(
    packed: Shaped[Array, "panels steps 32 pair"], index: Int[Array, "rows"], dtype: jnp.dtype
) -> Shaped[Array, "rows padded_inputs"]:
    """Rows of the matrix that was packed, so that a tied embedding needs no second copy."""
    return lax.bitcast_convert_type(packed[index // PANEL, :, index % PANEL], dtype).reshape(index.shape[0], -1)


def matmul(
    x: Float[Array, "rows inputs"],
    packed: Shaped[Array, "panels steps 32 pair"],
    live_rows: Int[Array, ""],
    *,
    outputs: int,
    dtype: jnp.dtype,
    clears_padding: bool = True,
) -> Float[Array, "rows {outputs}"]:
    """`x.astype(dtype) @ weight.T`, accumulated and returned in float32.

    Rows from `live_rows` on are not computed, and nor are outputs past `outputs`. Those rows give zeros, or without
    `clears_padding` are left undefined. A row's result does not depend on the other rows.
    """
    call = jax.ffi.ffi_call(target_name("matmul"), jax.ShapeDtypeStruct((x.shape[0], outputs), jnp.float32))
    return call(
        x.astype(jnp.float32), packed, live_rows.astype(jnp.int32), format=_format(dtype), clears=clears_padding
    )


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    packed: Shaped[Array, "groups panels steps 32 pair"],
    offsets: Int[Array, "groups+1"],
    *,
    outputs: int,
    dtype: jnp.dtype,
) -> Float[Array, "rows {outputs}"]:
    """`matmul` of rows `offsets[g]:offsets[g + 1]` with matrix g. Other rows are left undefined."""
    call = jax.ffi.ffi_call(target_name("grouped_matmul"), jax.ShapeDtypeStruct((x.shape[0], outputs), jnp.float32))
    return call(x.astype(jnp.float32), packed, offsets.astype(jnp.int32), format=_format(dtype))


def rms_norm(x: Float[Array, "*rows size"], weight: Float[Array, "size"], epsilon: float) -> Float[Array, "*rows size"]:
    """Root-mean-square normalisation in float32, summed in one order however many rows there are."""
    call = jax.ffi.ffi_call(target_name("rms_norm"), jax.ShapeDtypeStruct(x.shape, jnp.float32))
    return call(x, weight, epsilon=np.float32(epsilon))


def swiglu(x: Float[Array, "rows both"], live_rows: Int[Array, ""]) -> Float[Array, "rows both//2"]:
    """`silu(gate) * up` in float32, for the two halves of each row. Rows from `live_rows` on are undefined."""
    call = jax.ffi.ffi_call(target_name("swiglu"), jax.ShapeDtypeStruct((x.shape[0], x.shape[1] // 2), jnp.float32))
    return call(x, live_rows.astype(jnp.int32))


def softmax(x: Float[Array, "rows size"]) -> Float[Array, "rows size"]:
    """Each row's softmax in float32, summed in one order however many rows there are."""
    return jax.ffi.ffi_call(target_name("softmax"), jax.ShapeDtypeStruct(x.shape, jnp.float32))(x.astype(jnp.float32))


def weighted_sum(
    x: Float[Array, "sources size"], weight: Float[Array, "rows terms"], index: Int[Array, "rows terms"]
) -> Float[Array, "rows size"]:
    """`(weight[..., None] * x[index]).sum(1)` in float32, term after term. A negative index adds nothing."""
    call = jax.ffi.ffi_call(target_name("weighted_sum"), jax.ShapeDtypeStruct((len(index), x.shape[1]), jnp.float32))
    return call(x.astype(jnp.float32), weight.astype(jnp.float32), index.astype(jnp.int32))


def split_heads(
    projected: Float[Array, "rows width"],
    rotation: tuple[Float[Array, "rows 1 half"], Float[Array, "rows 1 half"]] | None,
    norms: tuple[Float[Array, "head_dim"], Float[Array, "head_dim"], float] | None,
    live_rows: Int[Array, ""],
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    dtype: jnp.dtype,
) -> tuple[Float[Array, "rows {heads} {head_dim}"], Shaped[Array, "rows kv_width"]]:
    """From a row's queries, keys and values, side by side, to what `attend` takes. Rows from `live_rows` on give zeros.

    `rotation` has the cosines and sines, and `norms` the weights for the queries and the keys, and their epsilon. The
    queries are rounded to `dtype` but stay float32. The keys and values are interleaved, and 16-bit ones are bits.
    """
    rows = projected.shape[0]
    nothing = jnp.zeros(0, jnp.float32)
    query_norm, key_norm, epsilon = norms or (nothing, nothing, 0)
    queries = jax.ShapeDtypeStruct((rows, heads, head_dim), jnp.float32)
    pending = jax.ShapeDtypeStruct((rows, 2 * kv_heads * head_dim), packed_dtype(dtype))
    call = jax.ffi.ffi_call(target_name("split_heads"), [queries, pending])
    arrays = (projected, *(rotation or (nothing, nothing)), query_norm, key_norm)
    inputs = (array.astype(jnp.float32) for array in arrays)
    found = call(*inputs, live_rows.astype(jnp.int32), epsilon=np.float32(epsilon), format=_format(dtype))
    return found[0], found[1]


def attend(
    queries: Float[Array, "queries heads head_dim"],
    pending: Shaped[Array, "keys kv_width"],
    pages: Shaped[Array, "pages page_size kv_width"],
    layout: "TreeLayout",
    scoring: "Scoring",
    sinks: Float[Array, "heads"] | None,
    dtype: jnp.dtype | None = None,
) -> Float[Array, "queries heads head_dim"]:
    """Tree attention. A query's result is the same to the bit whether its keys are committed or pending.

    `dtype` is that of the keys and values, if it is not the queries'. The result is rounded to it.
    """
    call = jax.ffi.ffi_call(target_name("attention"), jax.ShapeDtypeStruct(queries.shape, jnp.float32))
    indices = (array.astype(jnp.int32) for array in jax.tree.leaves(layout))
    mixed = call(
        queries.astype(jnp.float32),
        pending,
        pages,
        jnp.zeros(0, jnp.float32) if sinks is None else sinks.astype(jnp.float32),
        *indices,
        scale=np.float32(scoring.scale),
        window=np.int32(scoring.window or 0),
        soft_cap=np.float32(scoring.soft_cap or 0),
        format=_format(dtype or queries.dtype),
    )
    return mixed.astype(queries.dtype)


def _format(dtype: jnp.dtype) -> np.int32:
    return np.int32(_FORMATS.index(jnp.dtype(dtype).name))
