import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import native
from pallas_kernels.grouped_matmul.api import grouped_matmul

ON_CPU = jax.default_backend() == "cpu"
BACKENDS = ["reference", *(["native", "tpu_interpret", "gpu_interpret"] if ON_CPU else [jax.default_backend()])]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("inputs", "outputs", "dtype"), [(37, 70, jnp.float32), (1100, 1160, jnp.bfloat16)])
@pytest.mark.exhaustive("1100-*-False-*_interpret")
def test_against_a_loop(backend, transposed, inputs, outputs, dtype):
    random = np.random.default_rng(0)
    x, weights = (
        random.standard_normal(shape, np.float32).astype(dtype) for shape in ((45, inputs), (4, outputs, inputs))
    )
    if backend == "native":
        native.load()
        stored, multiply = (
            native.pack_weight(weights),
            functools.partial(native.grouped_matmul, outputs=outputs, dtype=dtype),
        )
    else:
        stored = weights.swapaxes(1, 2) if transposed else weights
        multiply = functools.partial(grouped_matmul, transposed=transposed, backend=backend)
    x[7] = np.nan  # stays in its row
    for sizes in ([3, 0, 35, 2], [0, 0, 0, 45], [0, 0, 0, 0]):
        found = jax.jit(multiply)(x, stored, np.cumsum([0, *sizes], dtype=np.int32))
        for row, group in enumerate(np.repeat(range(4), sizes)):
            np.testing.assert_allclose(found[row], weights[group].astype(float) @ x[row].astype(float), atol=1e-3)
