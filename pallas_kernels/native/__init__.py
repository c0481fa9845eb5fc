"""CPU kernels in C++ behind `jax.ffi`, compiled on first use."""

from pallas_kernels.native.build import BuildError, load
from pallas_kernels.native.ops import (
    attend,
    grouped_matmul,
    int8_matmul,
    matmul,
    pack_weight,
    rms_norm,
    swiglu,
    weight_rows,
)

__all__ = [
    "BuildError",
    "attend",
    "grouped_matmul",
    "int8_matmul",
    "load",
    "matmul",
    "pack_weight",
    "rms_norm",
    "swiglu",
    "weight_rows",
]
