"""The short causal convolution before the scan. A row reads its ancestors, not its neighbours in the packing."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels.checks import check_array
from pallas_kernels.explicit_axes import call_by_heads
from pallas_kernels.tree_scan.layout import ScanLayout


def tree_convolution(
    inputs: Shaped[Array, "rows channels"],
    history: Shaped[Array, "history channels"],
    weight: Float[Array, "kernel_size channels"],
    layout: ScanLayout,
    *,
    dtype: jnp.dtype | None = None,
) -> Float[Array, "rows channels"]:
    """Convolve each channel along each row's path, in float32. The history is only read.

    Args:
        inputs: packed by request.
        history: for one slot after another, its last `kernel_size - 1` committed inputs, oldest first.
        weight: its last row multiplies the row's own input.
        layout: the requests and their trees.
        dtype: what `inputs` and `history` hold, if they are given as their unsigned bits.

    Raises:
        ValueError: the arguments disagree.
    """
    _check(inputs, history, layout)
    check_array("weight", weight, ["kernel_size", inputs.shape[1]])
    arguments = [(history, 1), (inputs, 1), (weight, 1), (layout, None)]
    return call_by_heads(functools.partial(_convolve, dtype), arguments, [(1, inputs)], inputs.shape[1])[0]


def _convolve(dtype: jnp.dtype | None, history: Array, inputs: Array, weight: Array, layout: ScanLayout) -> list[Array]:
    window = [*_preceding(inputs, history, layout, layout.parent, layout.request, weight.shape[0] - 1), inputs]
    total = jnp.zeros(())
    for place, values in enumerate(window):
        total += values.view(dtype or values.dtype) * weight[place].astype(jnp.float32)
    return [total]


def commit_convolution(
    history: Shaped[Array, "history channels"],
    inputs: Shaped[Array, "rows channels"],
    keep: Bool[Array, "rows"],
    layout: ScanLayout,
    *,
    taps: int,
) -> Shaped[Array, "history channels"]:
    """The history after the kept rows, which are one path from the root for each request that has rows.

    `taps` is the convolution's kernel size.
    """
    _check(inputs, history, layout)
    check_array("keep", keep, [inputs.shape[0]], bool)
    arguments = [(history, 1), (inputs, 1), (keep, None), (layout, None)]
    return call_by_heads(functools.partial(_commit, taps - 1), arguments, [(1, history)], inputs.shape[1])[0]


def _commit(length: int, history: Array, inputs: Array, keep: Array, layout: ScanLayout) -> list[Array]:
    row = jnp.arange(inputs.shape[0])
    request = jnp.arange(layout.slot.shape[0])
    leaf = jnp.where(keep & layout.is_live & (layout.request == request[:, None]), row, -1).max(1)
    newest = _preceding(inputs, history, layout, leaf, request, length)
    first = jnp.where(jnp.diff(layout.offsets) > 0, layout.slot * length, history.shape[0])
    places = (first + jnp.arange(length)[:, None]).ravel()
    return [history.at[places].set(jnp.concatenate(newest), mode="drop")]


def _check(inputs: Array, history: Array, layout: ScanLayout) -> None:
    check_array("inputs", inputs, ["rows", "channels"])
    check_array("history", history, ["slots * (kernel_size - 1)", inputs.shape[1]])
    layout.check(inputs.shape[0])


def _preceding(
    inputs: Shaped[Array, "rows channels"],
    history: Shaped[Array, "history channels"],
    layout: ScanLayout,
    last: Int[Array, "count"],
    request: Int[Array, "count"],
    length: int,
) -> list[Shaped[Array, "count channels"]]:
    """The `length` inputs up to each of the rows `last`, oldest first. Row -n is the n-th newest committed token."""
    found = []
    for _ in range(length):
        committed = jnp.where(layout.fresh[request, None], 0, history[(layout.slot[request] + 1) * length + last])
        found.append(jnp.where(last[:, None] < 0, committed, inputs[last]))
        last = jnp.where(last < 0, last - 1, layout.parent[last])
    return found[::-1]
