"""Tree attention for Hopper GPUs, in Mosaic GPU.

The work is cut up as in the Triton kernel, but a tile always has the 64 queries of one `wgmma`. The tensor memory
accelerator fetches the keys and values of later blocks into a ring of buffers while the present one is multiplied.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jaxtyping import Array, Float

from pallas_kernels import tiles as tile_sizes
from pallas_kernels.tree_attention.flash import Softmax
from pallas_kernels.tree_attention.layout import (
    MASKED,
    TreeLayout,
    attention_work,
    first_visible_token,
    split_into_tiles,
    tile_rows,
    untile,
)

plgpu: Any = mosaic_gpu  # as of JAX 0.12, whichever version is type-checked

_QUERIES = _KEYS = 64
_SHARED_BYTES = 192 << 10  # for the ring, which leaves room for the queries


class _Spans(NamedTuple):
    """For each tile: what it reads. The steps count committed blocks, and then pending ones."""

    request: Any
    context: Any
    first_key: Any
    last_key: Any
    first_step: Any
    last_step: Any


def attend(
    queries: Float[Array, "queries heads head_dim"],
    pending: Float[Array, "keys kv_width"],
    pages: Float[Array, "pages page_size kv_width"],
    layout: TreeLayout,
    scale: float,
    window: int | None,
    *,
    interpret: bool,
) -> Float[Array, "queries heads head_dim"]:
    """Gather the queries into tiles, run the kernel, merge the splits, and go back to packed order."""
    (count, heads, head_dim), sizes = queries.shape, tile_sizes.lookup("attention.hopper")
    kv_heads = pending.shape[1] // (2 * head_dim)
    group, longest = heads // kv_heads, layout.page_table.shape[1] * pages.shape[1]
    tiles = split_into_tiles(layout.query_offsets * group, count * group, _QUERIES)
    pairs = tile_rows(tiles, _QUERIES, count * group)
    by_pair = queries.reshape(count, kv_heads, group, head_dim).swapaxes(1, 2).reshape(-1, kv_heads, head_dim)
    query_facts = jnp.stack([layout.query_label[pairs // group], layout.query_position[pairs // group]], axis=1)
    splits = max(1, min(sizes["programs"] // (kv_heads * len(pairs)), longest // 256, 16))

    # A copy must start at an aligned row, so pending keys come in whole blocks whoever owns them.
    padding = -len(pending) % _KEYS
    key_facts = jnp.pad(jnp.stack([layout.key_start, layout.key_end, layout.key_position]), ((0, 0), (0, padding)))
    context, first_key, last_key = (
        values[tiles.request] for values in (layout.context_length, layout.key_offsets[:-1], layout.key_offsets[1:])
    )
    first_step = jnp.minimum(first_visible_token(layout, pairs // group, window), context) // _KEYS
    last_step = pl.cdiv(context, _KEYS) + pl.cdiv(last_key, _KEYS) - first_key // _KEYS
    spans = _Spans(tiles.request, context, first_key, last_key, first_step, jnp.where(tiles.size > 0, last_step, 0))

    stages = min(sizes["stages"], _SHARED_BYTES // (2 * _KEYS * head_dim * queries.dtype.itemsize))
    swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    shapes = [(_QUERIES, head_dim), *[(stages, _KEYS, head_dim)] * 2]
    grid = (splits, len(pairs), kv_heads)
    output, log_total = plgpu.kernel(
        functools.partial(_kernel, scale=scale, window=window, splits=splits),
        out_type=(
            jax.ShapeDtypeStruct((*grid, _QUERIES, head_dim), queries.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((*grid, _QUERIES), jnp.float32),
        ),
        grid=grid,
        grid_names=("split", "tile", "head"),
        scratch_types=[
            *(plgpu.SMEM(shape, queries.dtype, transforms=swizzled) for shape in shapes),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        ],
        cost_estimate=pl.CostEstimate(**attention_work(queries, pending, pages, layout)),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        kernel_name="tree_attention",
    )(
        jnp.stack(spans, axis=1).astype(jnp.int32),
        layout.page_table.astype(jnp.int32),
        by_pair[pairs].swapaxes(1, 2),
        query_facts.astype(jnp.int32),
        key_facts.reshape(3, -1, _KEYS).swapaxes(0, 1).astype(jnp.int32),
        pages,
        jnp.pad(pending, ((0, padding), (0, 0))).reshape(-1, _KEYS, pending.shape[1]),
    )
    merged = output[0] if splits == 1 else (jax.nn.softmax(log_total, axis=0)[..., None] * output).sum(0)
    by_pair = untile(merged.astype(queries.dtype).swapaxes(1, 2), pairs, count * group)
    return by_pair.reshape(count, group, kv_heads, head_dim).swapaxes(1, 2).reshape(queries.shape)


def _kernel(
    all_spans: Any,
    page_table: Any,
    queries: Any,
    query_facts: Any,
    key_facts: Any,
    pages: Any,
    pending: Any,
    output: Any,
    log_total: Any,
    own_queries: Any,
    keys: Any,
    values: Any,
    queries_ready: Any,
    ready: Any,
    *,
    scale: float,
    window: int | None,
    splits: int,
) -> None:
    split, tile, head = (lax.axis_index(axis) for axis in ("split", "tile", "head"))
    (stages, _, head_dim), page_size, matrix = keys.shape, pages.shape[1], plgpu.Layout.WGMMA
    spans = _Spans(*(all_spans[tile, field] for field in range(len(_Spans._fields))))
    share = lax.div(spans.last_step - spans.first_step + splits - 1, splits)
    begin = spans.first_step + split * share
    end, committed = jnp.minimum(begin + share, spans.last_step), lax.div(spans.context + _KEYS - 1, _KEYS)

    def pending_block(step: Array) -> Array:
        return step - committed + lax.div(spans.first_key, _KEYS)

    def fetch(step: Array) -> None:
        stage = lax.rem(step - begin, stages)

        def copy(source: Any, *index: Any) -> None:
            for half, ring in enumerate((keys, values)):
                columns = pl.ds((2 * head + half) * head_dim, head_dim)
                plgpu.copy_gmem_to_smem(source.at[*index, columns], ring.at[stage], ready.at[stage])

        @pl.when((step < end) & (step < committed))
        def _committed() -> None:
            page, part = lax.div(step, page_size // _KEYS), lax.rem(step, page_size // _KEYS)
            copy(pages, page_table[spans.request, page], pl.ds(part * _KEYS, _KEYS))

        pl.when((step < end) & (step >= committed))(lambda: copy(pending, pending_block(step), slice(None)))

    def spread(facts: Any, axis: int) -> Array:
        """A fact of each query (axis 0) or key (axis 1), for each pair of them."""
        loaded = plgpu.load(facts, layout=matrix.reduce(1 - axis), optimized=False)
        return lax.broadcast_in_dim(loaded, (_QUERIES, _KEYS), (axis,))

    def consume(step: Array, softmax: Softmax, *, is_pending: bool) -> Softmax:
        block = pending_block(step) if is_pending else step
        place = block * _KEYS + plgpu.broadcasted_iota(jnp.int32, (_QUERIES, _KEYS), 1, layout=matrix)
        if is_pending:
            label, start, stop = (
                spread(query_facts.at[tile, 0], 0),
                *(spread(key_facts.at[block, i], 1) for i in (0, 1)),
            )
            visible = (spans.first_key <= place) & (place < spans.last_key) & (start <= label) & (label < stop)
        else:
            visible = place < spans.context
        if window is not None:
            distance = spread(query_facts.at[tile, 1], 0) - (spread(key_facts.at[block, 2], 1) if is_pending else place)
            visible &= (-window < distance) & (distance < window)

        stage = lax.rem(step - begin, stages)
        plgpu.barrier_wait(ready.at[stage])
        scores = _product(own_queries, keys.at[stage].transpose((1, 0)), _KEYS)
        scores = jnp.where(visible, scores * scale, 2 * MASKED)
        maximum = jnp.maximum(softmax.maximum, scores.max(1))
        weights, decay = jnp.exp(scores - _by_row(maximum, _KEYS)), jnp.exp(softmax.maximum - maximum)
        mixed = _product(weights.astype(values.dtype), values.at[stage], head_dim)
        plgpu.commit_smem()  # every warp has read this stage before it is filled again
        fetch(step + stages)
        numerator = _by_row(decay, head_dim) * softmax.numerator + mixed
        return Softmax(maximum, decay * softmax.denominator + weights.sum(1), numerator)

    @pl.when(spans.last_step > 0)
    def _start() -> None:
        plgpu.copy_gmem_to_smem(queries.at[tile, head], own_queries, queries_ready)
        for ahead in range(stages):
            fetch(begin + ahead)
        plgpu.barrier_wait(queries_ready)

    maximum, nothing = (plgpu.layout_cast(jnp.full(_QUERIES, v, jnp.float32), matrix.reduce(1)) for v in (MASKED, 0))
    softmax = Softmax(maximum, nothing, plgpu.layout_cast(jnp.zeros((_QUERIES, head_dim), jnp.float32), matrix))
    softmax = lax.fori_loop(begin, jnp.minimum(end, committed), functools.partial(consume, is_pending=False), softmax)
    softmax = lax.fori_loop(jnp.maximum(begin, committed), end, functools.partial(consume, is_pending=True), softmax)
    total = jnp.maximum(softmax.denominator, 1)  # a visible key adds 1 or more
    result = softmax.numerator / _by_row(total, head_dim)
    if splits > 1:
        output[split, tile, head], log_total[split, tile, head] = result, softmax.maximum + jnp.log(total)
        return
    # A thread's share of a 16-bit row is too short to store directly, so it leaves through the queries' buffer.
    own_queries[...] = result.astype(output.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(own_queries, output.at[split, tile, head])
    plgpu.wait_smem_to_gmem(0)


def _by_row(values: Float[Array, "queries"], columns: int) -> Float[Array, "queries columns"]:
    return lax.broadcast_in_dim(values, (_QUERIES, columns), (0,))


def _product(left: Any, right: Any, columns: int) -> Float[Array, "queries columns"]:
    def multiply(accumulator: Any) -> Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((_QUERIES, columns), jnp.float32))
