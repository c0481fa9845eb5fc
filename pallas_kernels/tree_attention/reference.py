"""Tree attention in plain `jax.numpy`: the reference, and the path for devices that have no kernel."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from pallas_kernels import tiles as tile_sizes
from pallas_kernels.tree_attention.layout import MASKED, TreeLayout, precision_for, split_into_tiles, tile_rows, untile

_Softmax = tuple[Array, Array, Array]  # running maximum, denominator and numerator


def attend(
    queries: Float[Array, "queries heads head_dim"],
    pending: Shaped[Array, "keys kv_width"],
    pages: Shaped[Array, "pages page_size kv_width"],
    layout: TreeLayout,
    scale: float,
    window: int | None,
) -> Float[Array, "queries heads head_dim"]:
    """Online softmax over blocks of keys, so that cost follows the longest context in use."""
    (count, heads, head_dim), per_step = queries.shape, tile_sizes.lookup("attention.reference")["keys"]
    page_size, kv_heads = pages.shape[1], pending.shape[1] // (2 * head_dim)
    tile_size = min(-(-count // layout.context_length.shape[0]), 64)
    tiles = split_into_tiles(layout.query_offsets, count, tile_size)
    rows = tile_rows(tiles, tile_size, count)
    tiled = queries[rows].reshape(*rows.shape, kv_heads, heads // kv_heads, head_dim)
    label, position = layout.query_label[rows][..., None], layout.query_position[rows][..., None]
    context = jnp.where(tiles.size > 0, layout.context_length[tiles.request], 0)[:, None]
    first_key, last_key = (layout.key_offsets[tiles.request + i][:, None] for i in (0, 1))

    def in_window(key_position: Array) -> Array:
        return jnp.abs(position - key_position[:, None]) < window if window else jnp.array(True)

    def committed_step(step: Array, state: _Softmax) -> _Softmax:
        token = step * per_step + jnp.arange(per_step)[None]
        held = jnp.minimum(token, jnp.maximum(context - 1, 0))
        block = pages[layout.page_table[tiles.request[:, None], held // page_size], held % page_size]
        visible = (token < context)[:, None] & in_window(token)
        return _accumulate(state, tiled, block, visible, scale)

    pending_per_step = min(per_step, -(-pending.shape[0] // layout.context_length.shape[0]))

    def pending_step(step: Array, state: _Softmax) -> _Softmax:
        key = first_key + step * pending_per_step + jnp.arange(pending_per_step)
        related = (layout.key_start[key][:, None] <= label) & (label < layout.key_end[key][:, None])
        visible = (key < last_key)[:, None] & related & in_window(layout.key_position[key])
        return _accumulate(state, tiled, pending[key], visible, scale)

    zeros = jnp.zeros((*tiled.shape[:-1], 1), jnp.float32)
    state = (zeros + MASKED, zeros, jnp.zeros(tiled.shape, jnp.float32))
    state = lax.fori_loop(0, -(-context.max() // per_step), committed_step, state)
    _, denominator, numerator = lax.fori_loop(
        0, -(-(last_key - first_key).max() // pending_per_step), pending_step, state
    )
    output = (numerator / jnp.where(denominator == 0, 1, denominator)).reshape(*rows.shape, heads, head_dim)
    return untile(output.astype(queries.dtype), rows, count)


def _accumulate(
    state: _Softmax,
    queries: Float[Array, "tiles tile_size kv_heads group head_dim"],
    block: Shaped[Array, "tiles block kv_width"],
    visible: Bool[Array, "tiles #tile_size block"],
    scale: float,
) -> _Softmax:
    maximum, denominator, numerator = state
    block = lax.bitcast_convert_type(block, queries.dtype)
    keys, values = jnp.split(block.reshape(*block.shape[:2], queries.shape[2], -1), 2, axis=-1)
    visible = visible[:, :, None, None]
    scores = jnp.where(visible, _product("tqhgd,tkhd->tqhgk", queries, keys) * scale, MASKED)
    new_maximum = jnp.maximum(maximum, scores.max(-1, keepdims=True))
    weights = jnp.where(visible, jnp.exp(scores - new_maximum), 0)
    decay = jnp.exp(maximum - new_maximum)
    update = _product("tqhgk,tkhd->tqhgd", weights.astype(values.dtype), values)
    return new_maximum, decay * denominator + weights.sum(-1, keepdims=True), decay * numerator + update


def _product(subscripts: str, left: Array, right: Array) -> Array:
    def multiply(a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a, b, precision=precision_for(a.dtype), preferred_element_type=jnp.float32)

    # XLA's CPU runtime lacks some batched 16-bit products.
    return jax.lax.platform_dependent(
        left, right, cpu=lambda a, b: multiply(a.astype(jnp.float32), b.astype(jnp.float32)), default=multiply
    )
