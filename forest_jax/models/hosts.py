"""Agreement between the processes that share a mesh. Each runs the same host loop, so they need only the same input."""

import functools
import hashlib

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from forest_jax.errors import InputError
from forest_jax.models.sharding import partition


def least(mesh: Mesh, value: int) -> int:
    """The smallest of all hosts' values, which must fit in 32 bits."""
    return int(_gather(mesh, value).min()) if mesh.is_multi_process else value


def require_same(mesh: Mesh, what: str, value: object) -> None:
    """Raise on every host unless all have a value with the same `repr`. Hosts that went on differently would hang."""
    if mesh.is_multi_process:
        digests = _gather(mesh, int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:4], signed=True))
        if (digests != digests[0]).any():
            raise InputError(f"the hosts differ in their {what}; every host must be given the same")


def _gather(mesh: Mesh, value: int) -> Int[np.ndarray, "devices"]:
    sharding = NamedSharding(mesh, partition("device"))
    values = jax.make_array_from_callback((mesh.size,), sharding, lambda _: np.array([value], np.int32))
    return np.asarray(_replicate(values, mesh))


@functools.partial(jax.jit, static_argnames="mesh")
def _replicate(values: Array, mesh: Mesh) -> Array:
    return jax.lax.with_sharding_constraint(values, NamedSharding(mesh, partition()))
