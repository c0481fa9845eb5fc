"""The entry points: they check the arguments and call a back end."""

import functools
from types import ModuleType
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pallas_kernels import gpus
from pallas_kernels.checks import check_array
from pallas_kernels.explicit_axes import call_by_heads
from pallas_kernels.tree_attention.api import default_device, preferred_backend
from pallas_kernels.tree_scan import reference
from pallas_kernels.tree_scan.layout import Operands, Records, ScanLayout

ScanBackend = Literal["reference", "tpu", "gpu", "mosaic", "tpu_interpret", "gpu_interpret", "mosaic_interpret"]

_PALLAS_HEAD_SIZES = (16, 32, 64, 128, 256)
_STRONGEST_DECAY = -1e4  # as good as -inf, which a product with a mask would turn into NaN


def tree_scan(
    queries: Float[Array, "rows key_heads key_dim"],
    keys: Float[Array, "rows key_heads key_dim"],
    values: Float[Array, "rows heads value_dim"],
    log_decay: Float[Array, "rows heads"],
    beta: Float[Array, "rows heads"] | None,
    state: Float[Array, "slots heads value_dim key_dim"],
    layout: ScanLayout,
    *,
    backend: ScanBackend | Literal["auto"] = "reference",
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
        backend: the implementation. `auto` is the default device's kernel where that takes the arguments, and else
            the reference. The `_interpret` ones run the Pallas kernels on any device, slowly.

    Returns:
        The outputs, and the records for `commit_scan`.

    Raises:
        ValueError: the arguments disagree, or the back end does not support them.
    """
    _check_operands(queries, keys, values, log_decay, beta)
    backend = _resolve(backend, state)
    _check(state, Records(*map(_by_head, (keys, values, log_decay))), layout, backend)
    by_row = [(array, 1) for array in (queries, keys, values, log_decay, beta)]
    arguments = [(state, 1), (layout, None), *by_row]
    results = [(1, values), *[(0, None)] * len(Records._fields)]
    outputs, *records = call_by_heads(functools.partial(_scan, backend), arguments, results, keys.shape[1])
    return outputs, Records(*records)


def _scan(
    backend: ScanBackend,
    state: Array,
    layout: ScanLayout,
    queries: Array,
    keys: Array,
    values: Array,
    log_decay: Array,
    beta: Array | None,
) -> list[Array]:
    """The outputs, and then the fields of the records."""
    queries, keys, values, log_decay, beta = jax.tree.map(_by_head, (queries, keys, values, log_decay, beta))

    # A row's fault moves to its decay, where only its descendants see it.
    heads_per_key = values.shape[0] // keys.shape[0]
    sound = jnp.repeat(jnp.isfinite(keys).all(2), heads_per_key, axis=0) & jnp.isfinite(values).all(2)
    if beta is not None:
        sound &= jnp.isfinite(beta)
        beta = _finite(beta)
    log_decay = jnp.where(sound, jnp.maximum(log_decay, _STRONGEST_DECAY), jnp.nan)
    operands = Operands(queries, _finite(keys), _finite(values), log_decay, beta)
    module, options = _implementation(backend)
    outputs, updates = module.scan(operands, state, layout, **options)
    outputs = jnp.where(layout.is_live[:, None, None], outputs.swapaxes(0, 1), 0)
    return [outputs, operands.keys, updates, log_decay]


def commit_scan(
    state: Float[Array, "slots heads value_dim key_dim"],
    records: Records,
    keep: Bool[Array, "rows"],
    layout: ScanLayout,
    *,
    backend: ScanBackend | Literal["auto"] = "reference",
) -> Float[Array, "slots heads value_dim key_dim"]:
    """Fold the kept rows, one path from the root for each request, into the state. Donate it to update in place.

    The slot of a request without rows is left as it is.
    """
    backend = _resolve(backend, state)
    _check(state, records, layout, backend)
    check_array("keep", keep, [records.keys.shape[1]], bool)
    arguments = [(state, 1), (records, 0), (keep, None), (layout, None)]
    return call_by_heads(functools.partial(_commit, backend), arguments, [(1, state)], records.keys.shape[0])[0]


def _commit(backend: ScanBackend, state: Array, records: Records, keep: Array, layout: ScanLayout) -> list[Array]:
    kept = Records(jnp.where(keep[:, None], records.keys, 0), records.updates, jnp.where(keep, records.log_decay, 0))
    module, options = _implementation(backend)
    return [module.commit(kept, state, layout, **options)]


def unsupported(backend: ScanBackend, key_dim: int, value_dim: int) -> str | None:
    """Why a back end cannot take these sizes, or None if it can."""
    if backend not in get_args(ScanBackend):
        return f"unknown scan back end {backend!r}; choose from {', '.join(get_args(ScanBackend))}"
    if backend != "reference" and not {key_dim, value_dim} <= set(_PALLAS_HEAD_SIZES):
        return f"the {backend} scan kernel needs head sizes in {_PALLAS_HEAD_SIZES}, not {key_dim} and {value_dim}"
    return gpus.mosaic_problem(backend)


def _resolve(backend: ScanBackend | Literal["auto"], state: Array) -> ScanBackend:
    """XLA cannot split a kernel over automatic axes, so those get the reference."""
    if backend != "auto":
        return backend
    check_array("state", state, ["slots", "heads", "value_dim", "key_dim"])
    device = default_device()
    platform = preferred_backend(device)
    mesh = jax.typeof(state).sharding.mesh
    if platform not in ("tpu", "gpu") or (mesh.size > 1 and mesh.auto_axes):
        return "reference"
    candidates: list[Any] = gpus.backends("scan", device) if platform == "gpu" else [platform]
    return next((each for each in candidates if not unsupported(each, state.shape[3], state.shape[2])), "reference")


def _by_head(array: Float[Array, "rows heads *size"]) -> Float[Array, "heads rows *size"]:
    return array.astype(jnp.float32).swapaxes(0, 1)


def _finite(array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(jnp.isfinite(array), array, 0)


def _check_operands(queries: Array, keys: Array, values: Array, log_decay: Array, beta: Array | None) -> None:
    check_array("queries", queries, ["rows", "key_heads", "key_dim"])
    check_array("values", values, ["rows", "heads", "value_dim"])
    rows, heads, _ = values.shape
    gates = [log_decay] if beta is None else [log_decay, beta]
    if queries.shape != keys.shape or keys.shape[0] != rows or any(gate.shape != (rows, heads) for gate in gates):
        shapes = ", ".join(str(array.shape) for array in (queries, keys, values, *gates))
        raise ValueError(f"the shapes of queries, keys, values and gates disagree: {shapes}")


def _check(state: Array, records: Records, layout: ScanLayout, backend: ScanBackend) -> None:
    key_heads, rows, key_dim = records.keys.shape
    heads, _, value_dim = records.updates.shape
    if heads % key_heads:
        raise ValueError(f"{key_heads} key heads do not divide {heads} heads")
    if state.shape[1:] != (heads, value_dim, key_dim) or state.dtype != jnp.float32:
        raise ValueError(f"state is {state.dtype}{state.shape}, not float32(slots, {heads}, {value_dim}, {key_dim})")
    layout.check(rows)
    reason = unsupported(backend, key_dim, value_dim)
    if reason:
        raise ValueError(reason)


def _implementation(backend: ScanBackend) -> tuple[ModuleType, dict[str, bool]]:
    if backend == "reference":
        return reference, {}
    options = {"interpret": backend.endswith("_interpret")}
    # Pallas takes a second to import, which a CPU run need not pay.
    if backend.startswith("tpu"):
        from pallas_kernels.tree_scan import tpu

        return tpu, options
    if gpus.is_mosaic(backend):
        from pallas_kernels.tree_scan import mosaic

        return mosaic, options
    from pallas_kernels.tree_scan import triton

    return triton, options
