"""A small run of the quantised matmul, for a back end to pass before it is trusted."""

import jax
import jax.numpy as jnp
import numpy as np

from forest_jax.models.quantization.quantized import Quantization, QuantizedMethod
from pallas_kernels.choice import relative_error
from pallas_kernels.native import quantized as native
from pallas_kernels.quantized_matmul import api as portable
from pallas_kernels.quantized_matmul.format import Format, Matrix, dequantize


def random_matrix(format: Format, shape: tuple[int, ...]) -> Matrix:
    """Any codes but FP8's NaN, under scales that make the weights small."""
    random = np.random.default_rng(0)
    by_group = (*shape[:-1], format.groups(shape[-1]))
    codes = random.integers(0, 1 << format.bits, shape, np.uint8)
    if format.element == "fp8":
        codes[codes & 127 == 127] = 0
    scales = (random.uniform(0.05, 0.2, by_group) / (1 << format.bits)).astype(jnp.dtype(format.scale_dtype))
    zero_points = random.integers(0, 1 << format.bits, by_group, np.uint8) if format.has_zero_points else None
    return Matrix(codes, scales, zero_points)


def quantized_error(backend: str, format: Format, inputs: int, dtype: jnp.dtype, *, is_stack: bool) -> float:
    """The relative error for a few rows and for many, or for three experts of which one has no row."""
    outputs = 256
    matrix = random_matrix(format, (3, outputs, inputs) if is_stack else (outputs, inputs))
    x = np.random.default_rng(1).standard_normal((160, inputs), np.float32)
    method = QuantizedMethod(Quantization(format), format, dtype, backend)

    @jax.jit
    def multiply(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        if is_stack:
            return method.apply_grouped(weights, x, jnp.array([0, 3, 3, len(x)]), outputs)
        return jnp.concatenate(
            [method.apply(weights, rows, jnp.int32(len(rows)), outputs, True) for rows in (x[:3], x[3:])]
        )

    found = multiply((native if backend == "native" else portable).pack(format, matrix), x)
    weights = dequantize(format, matrix)
    first, last = (weights[0], weights[2]) if is_stack else (weights, weights)
    return relative_error(found, np.concatenate([x[:3] @ first.T, x[3:] @ last.T]))
