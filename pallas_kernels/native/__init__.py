"""CPU kernels in C++ behind `jax.ffi`, compiled on first use."""

from pallas_kernels.native.build import BuildError, load, without_building
from pallas_kernels.native.ops import (
    attend,
    grouped_matmul,
    matmul,
    pack_weight,
    packed_dtype,
    packed_shape,
    rms_norm,
    softmax,
    split_heads,
    swiglu,
    weight_rows,
    weighted_sum,
)

__all__ = [
    "BuildError",
    "attend",
    "grouped_matmul",
    "load",
    "matmul",
    "pack_weight",
    "packed_dtype",
    "packed_shape",
    "rms_norm",
    "softmax",
    "split_heads",
    "swiglu",
    "weight_rows",
    "weighted_sum",
    "without_building",
]
