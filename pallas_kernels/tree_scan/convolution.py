"""The short causal convolution before the scan. A row reads its ancestors, not its neighbours in the packing."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels.tree_scan.layout import ScanLayout


def tree_convolution(
    inputs: Shaped[Array, "rows channels"],
    history: Shaped[Array, "slots*(taps-1) channels"],
    weight: Float[Array, "taps channels"],
    layout: ScanLayout,
    *,
    dtype: jnp.dtype | None = None,
) -> Float[Array, "rows channels"]:
    """Convolve each channel along each row's path, in float32. The history is only read.

    Args:
        inputs: packed by request.
        history: for one slot after another, its last `taps - 1` committed inputs, oldest first.
        weight: the last tap is the row's own.
        layout: the requests and their trees.
        dtype: what `inputs` and `history` hold, if they are given as their unsigned bits.
    """
    layout.check(inputs.shape[0])
    taps = [*_preceding(inputs, history, layout, layout.parent, layout.request, weight.shape[0] - 1), inputs]
    return sum(
        (tap.view(dtype or tap.dtype) * weight[i].astype(jnp.float32) for i, tap in enumerate(taps)), jnp.zeros(())
    )


def commit_convolution(
    history: Shaped[Array, "slots*(taps-1) channels"],
    inputs: Shaped[Array, "rows channels"],
    keep: Bool[Array, "rows"],
    layout: ScanLayout,
    *,
    taps: int,
) -> Shaped[Array, "slots*(taps-1) channels"]:
    """The history after the kept rows, which are one path from the root for each request that has rows."""
    row, request = jnp.arange(inputs.shape[0]), jnp.arange(layout.slot.shape[0])
    leaf = jnp.where(keep & layout.is_live & (layout.request == request[:, None]), row, -1).max(1)
    newest = _preceding(inputs, history, layout, leaf, request, taps - 1)
    first = jnp.where(jnp.diff(layout.offsets) > 0, layout.slot * (taps - 1), history.shape[0])
    return history.at[(first + jnp.arange(taps - 1)[:, None]).ravel()].set(jnp.concatenate(newest), mode="drop")


def _preceding(
    inputs: Shaped[Array, "rows channels"],
    history: Shaped[Array, "slots*length channels"],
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
