"""Enforces the jaxtyping annotations of arguments and results while testing.

Only the shapes and dtypes are checked, since mypy checks the other types. The fields of pytrees are not, because JAX
rebuilds a pytree with other leaves and other axes.
"""

import functools
import inspect
import operator
import types
import typing
from typing import Any

import jax
import jaxtyping
import numpy as np
from beartype import beartype
from jaxtyping import AbstractArray, install_import_hook, jaxtyped

CHECKED = [
    "forest_jax.forest",
    "forest_jax.round",
    "forest_jax.mixed_round",
    "forest_jax.drafters",
    "forest_jax.models.cache",
    "forest_jax.models.decoder",
    "forest_jax.models.layers",
    "forest_jax.models.model",
    "forest_jax.models.quantization",
    "pallas_kernels.grouped_matmul.api",
    "pallas_kernels.grouped_matmul.layout",
    "pallas_kernels.native.ops",
    "pallas_kernels.page_write.api",
    "pallas_kernels.quantized_matmul.api",
    "pallas_kernels.quantized_matmul.plain",
    "pallas_kernels.quantized_matmul.reference",
    "pallas_kernels.tree_attention.api",
    "pallas_kernels.tree_attention.layout",
    "pallas_kernels.tree_attention.reference",
    "pallas_kernels.tree_attention.tpu_plan",
    "pallas_kernels.tree_scan.api",
    "pallas_kernels.tree_scan.backends",
    "pallas_kernels.tree_scan.convolution",
    "pallas_kernels.tree_scan.layout",
    "pallas_kernels.tree_scan.reference",
]


def enforce():
    """Check the modules of `CHECKED` that are imported from now on."""
    jaxtyping.jaxtyped = lambda typechecker: checked  # the decorator that the hook puts on every function and class
    # The second argument only names the cached bytecode, even that of unchecked modules, so it must follow the list.
    install_import_hook(CHECKED, f"tests.shapes{CHECKED}")


def checked(function):
    """Only functions with shapes are wrapped, and each is prepared at its first call, to keep the tests quick."""
    if inspect.isclass(function) or not any(map(has_shape, function.__annotations__.values())):
        return function
    prepared = functools.cache(lambda: jaxtyped(function, typechecker=check_arrays))

    @functools.wraps(function)
    def call(*args, **kwargs):
        return prepared()(*args, **kwargs)

    return call


def check_arrays(signature):
    """jaxtyping calls this with an empty function of the same signature, and then calls the result as the check."""
    signature.__annotations__ = {
        name: arrays_of(hint) for name, hint in signature.__annotations__.items() if has_shape(hint)
    }
    return beartype(signature) if signature.__annotations__ else signature


def has_shape(hint):
    return (isinstance(hint, type) and issubclass(hint, AbstractArray)) or any(map(has_shape, typing.get_args(hint)))


def arrays_of(hint):
    """A hint that asks only what this one asks of arrays. As in JAX itself, a NumPy array may stand for an `Array`."""
    if isinstance(hint, type) and issubclass(hint, AbstractArray):
        if hint.array_type is not jax.Array:
            return hint
        from_numpy = hint.dtype[np.ndarray, hint.dim_str]
        may_be_scalar = len(hint.dims) == (hint.index_variadic is not None)
        return hint | from_numpy | np.generic if may_be_scalar else hint | from_numpy
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    kept = [member if member is ... else arrays_of(member) for member in members]
    if all(member in (Any, ...) for member in kept):
        return Any
    if origin in (typing.Union, types.UnionType):
        alternatives = (old if new is Any else new for old, new in zip(members, kept, strict=True))
        return functools.reduce(operator.or_, alternatives)
    return origin[tuple(kept)] if origin in (tuple, list) else Any
