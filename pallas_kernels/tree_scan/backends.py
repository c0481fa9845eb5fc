"""The back ends of the tree scan: what each takes, and how it is called."""

from types import ModuleType
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import gpus
from pallas_kernels.tree_scan import reference
from pallas_kernels.tree_scan.layout import Operands, Records, ScanLayout

ScanBackend = Literal["reference", "tpu", "gpu", "mosaic", "tpu_interpret", "gpu_interpret", "mosaic_interpret"]

_PALLAS_HEAD_SIZES = (16, 32, 64, 128, 256)
_STRONGEST_DECAY = -1e4  # as good as -inf, which a product with a mask would turn into NaN


def unsupported(backend: ScanBackend, key_dim: int, value_dim: int) -> str | None:
    """Why a back end cannot take these sizes, or None if it can."""
    if backend not in get_args(ScanBackend):
        return f"unknown scan back end {backend!r}; choose from {', '.join(get_args(ScanBackend))}"
    if backend != "reference" and not {key_dim, value_dim} <= set(_PALLAS_HEAD_SIZES):
        return f"the {backend} scan kernel needs head sizes in {_PALLAS_HEAD_SIZES}, not {key_dim} and {value_dim}"
    return gpus.mosaic_problem(backend)


def scan(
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
    queries, keys, values, log_decay, beta = jax.tree.map(by_head, (queries, keys, values, log_decay, beta))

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


def commit(backend: ScanBackend, state: Array, records: Records, keep: Array, layout: ScanLayout) -> list[Array]:
    """The new state, alone."""
    kept = Records(jnp.where(keep[:, None], records.keys, 0), records.updates, jnp.where(keep, records.log_decay, 0))
    module, options = _implementation(backend)
    return [module.commit(kept, state, layout, **options)]


def by_head(array: Float[Array, "rows heads *size"]) -> Float[Array, "heads rows *size"]:
    """An input as the back ends take it."""
    return array.astype(jnp.float32).swapaxes(0, 1)


def _finite(array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(jnp.isfinite(array), array, 0)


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
