"""The entry points: they check the arguments and call a back end."""

import functools
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pallas_kernels.automatic import Operation
from pallas_kernels.checks import check_array
from pallas_kernels.choice import Kernel
from pallas_kernels.explicit_axes import call_by_heads
from pallas_kernels.tree_scan.backends import ScanBackend, by_head, commit, scan, unsupported
from pallas_kernels.tree_scan.layout import Records, ScanLayout
from pallas_kernels.tree_scan.trial import PLATFORMS, ScanTrial


def tree_scan(
    queries: Float[Array, "rows key_heads key_dim"],
    keys: Float[Array, "rows key_heads key_dim"],
    values: Float[Array, "rows heads value_dim"],
    log_decay: Float[Array, "rows heads"],
    beta: Float[Array, "rows heads"] | None,
    state: Float[Array, "slots heads value_dim key_dim"],
    layout: ScanLayout,
    *,
    backend: ScanBackend | Literal["auto"] = "auto",
) -> tuple[Float[Array, "rows heads value_dim"], Records]:
    """Run a linear recurrence down every path of a forest, in float32. The state is only read.

    From its parent's state S, each row and head does

        S = exp(log_decay) * S;   u = beta * (value - S @ key);   S = S + outer(u, key);   output = S @ query

    Args:
        queries: packed by request. Rows that belong to no request give zeros.
        keys: each serves `heads // key_heads` neighbouring heads, as each query does.
        values: a row with a key, value or gate that is not finite gives NaN, as do its descendants and no other.
        log_decay: at most 0.
        beta: the delta rule's strength. None makes it `u = value`, which is Mamba-2.
        state: float32, after each request's committed tokens.
        layout: the requests and their trees.
        backend: the implementation. as for `tree_attention`.

    Returns:
        The outputs, and the records for `commit_scan`.

    Raises:
        ValueError: the arguments disagree, or the back end does not support them.
    """
    _check_operands(queries, keys, values, log_decay, beta)
    _check(state, Records(*map(by_head, (keys, values, log_decay))), layout, backend)
    by_row = [(array, 1) for array in (queries, keys, values, log_decay, beta)]
    arguments = [(state, 1), (layout, None), *by_row]
    results = [(1, values), *[(0, None)] * len(Records._fields)]
    run = functools.partial(Operation(scan, _describe_scan).call, backend)
    outputs, *records = call_by_heads(run, arguments, results, keys.shape[1])
    return outputs, Records(*records)


def commit_scan(
    state: Float[Array, "slots heads value_dim key_dim"],
    records: Records,
    keep: Bool[Array, "rows"],
    layout: ScanLayout,
    *,
    backend: ScanBackend | Literal["auto"] = "auto",
) -> Float[Array, "slots heads value_dim key_dim"]:
    """Fold the kept rows, one path from the root for each request, into the state. Donate it to update in place.

    The slot of a request without rows is left as it is.
    """
    _check(state, records, layout, backend)
    check_array("keep", keep, [records.keys.shape[1]], bool)
    arguments = [(state, 1), (records, 0), (keep, None), (layout, None)]
    run = functools.partial(Operation(commit, _describe_commit).call, backend)
    return call_by_heads(run, arguments, [(1, state)], records.keys.shape[0])[0]


def _describe_scan(state: Array, layout: ScanLayout, queries: Array, *others: Any) -> Kernel:
    return _describe(state, key_heads=queries.shape[1], has_beta=others[-1] is not None)


def _describe_commit(state: Array, records: Records, *_: Any) -> Kernel:
    return _describe(state, key_heads=records.keys.shape[0], has_beta=True)  # a commit is the same without


def _describe(state: Array, *, key_heads: int, has_beta: bool) -> Kernel:
    _, heads, value_dim, key_dim = state.shape
    return Kernel("scan", PLATFORMS, (ScanTrial(heads, key_heads, key_dim, value_dim, has_beta),))


def _check_operands(queries: Array, keys: Array, values: Array, log_decay: Array, beta: Array | None) -> None:
    check_array("queries", queries, ["rows", "key_heads", "key_dim"])
    check_array("values", values, ["rows", "heads", "value_dim"])
    rows, heads, _ = values.shape
    gates = [log_decay] if beta is None else [log_decay, beta]
    if queries.shape != keys.shape or keys.shape[0] != rows or any(gate.shape != (rows, heads) for gate in gates):
        shapes = ", ".join(str(array.shape) for array in (queries, keys, values, *gates))
        raise ValueError(f"the shapes of queries, keys, values and gates disagree: {shapes}")


def _check(state: Array, records: Records, layout: ScanLayout, backend: ScanBackend | Literal["auto"]) -> None:
    key_heads, rows, key_dim = records.keys.shape
    heads, _, value_dim = records.updates.shape
    if heads % key_heads:
        raise ValueError(f"{key_heads} key heads do not divide {heads} heads")
    if state.shape[1:] != (heads, value_dim, key_dim) or state.dtype != jnp.float32:
        raise ValueError(f"state is {state.dtype}{state.shape}, not float32(slots, {heads}, {value_dim}, {key_dim})")
    layout.check(rows)
    if backend != "auto" and (reason := unsupported(backend, key_dim, value_dim)):
        raise ValueError(reason)
