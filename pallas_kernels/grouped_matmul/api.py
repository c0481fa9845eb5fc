"""The entry point, the reference, and the call of JAX's own TPU kernel."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import tiles as tile_sizes
from pallas_kernels.tree_attention.layout import precision_for, split_into_tiles


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "groups outputs inputs"],
    offsets: Int[Array, "groups+1"],
    *,
    transposed: bool = False,
    backend: Literal["reference", "tpu", "gpu", "tpu_interpret", "gpu_interpret"] = "reference",
) -> Float[Array, "rows outputs"]:
    """`x[offsets[g]:offsets[g + 1]] @ weights[g].T` for each group, in float32. Later rows are left undefined.

    Only the matrices of groups that have rows are read. `lax.ragged_dot` can multiply every row by every matrix.

    Args:
        x: rounded to the weights' dtype.
        weights: `[groups, inputs, outputs]` if `transposed`.
        offsets: rising from 0.
        transposed: lets the caller keep an aligned axis last, without which a TPU copies the weights.
        backend: the implementation.
    """
    x = x.astype(weights.dtype)
    average = -(-x.shape[0] // weights.shape[0])
    tile_size = 1 << (average - 1).bit_length()
    if backend == "reference":
        return _reference(x, weights, offsets, transposed, min(max(tile_size, 4), 64))
    if backend.startswith("tpu"):
        return _megablox(x, weights, offsets, transposed, min(max(2 * tile_size, 16), 256), backend != "tpu")
    from pallas_kernels.grouped_matmul import gpu

    return gpu.multiply(x, weights, offsets, transposed, min(max(tile_size, 16), 64), interpret=backend != "gpu")


def _reference(x: Array, weights: Array, offsets: Array, transposed: bool, tile_size: int) -> Array:
    tiles, padded = split_into_tiles(offsets, x.shape[0], tile_size), jnp.pad(x, ((0, tile_size), (0, 0)))

    def one_tile(tile: Array, y: Array) -> Array:
        rows, weight = lax.dynamic_slice_in_dim(padded, tiles.first[tile], tile_size), weights[tiles.request[tile]]
        subscripts = "ri,io->ro" if transposed else "ri,oi->ro"
        product = jnp.einsum(subscripts, rows, weight, precision=precision_for(x.dtype), preferred_element_type=y.dtype)
        # What lies past the group's rows is written again by the later ones.
        return lax.dynamic_update_slice_in_dim(y, product, tiles.first[tile], 0)

    y = jnp.zeros((padded.shape[0], weights.shape[2 if transposed else 1]), jnp.float32)
    return lax.fori_loop(0, (tiles.size > 0).sum(), one_tile, y)[: x.shape[0]]


def _megablox(x: Array, weights: Array, offsets: Array, transposed: bool, tile_size: int, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

    def block(size: int, most: int) -> int:
        """Equal blocks of whole lanes."""
        return size if size <= most else 128 * math.ceil(size / math.ceil(size / most) / 128)

    wanted = tile_sizes.lookup("experts.tpu")  # for 16 bits
    depth = block(x.shape[1], wanted["inputs"])
    width = block(weights.shape[2 if transposed else 1], 2 * wanted["outputs"] // x.dtype.itemsize)
    padded, sizes = jnp.pad(x, ((0, -x.shape[0] % tile_size), (0, 0))), jnp.diff(offsets).astype(jnp.int32)
    with jax.default_matmul_precision(precision_for(x.dtype).name.lower()):
        y = gmm(
            padded, weights, sizes, tiling=(tile_size, depth, width), transpose_rhs=not transposed, interpret=interpret
        )
    return y[: x.shape[0]]
