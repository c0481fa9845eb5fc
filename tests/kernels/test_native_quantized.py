import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from forest_jax import load_model
from forest_jax.models.quantization.trial import random_matrix
from pallas_kernels.native import build, quantized
from pallas_kernels.quantized_matmul.format import Format, dequantize

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the native kernels run on CPU")
FORMATS = [
    Format("int8", None),
    Format("int8", 32, "bfloat16"),
    Format("int8", 64, has_zero_points=True),
    Format("int4", 32, "bfloat16"),
    Format("int4", 128, has_zero_points=True),
    Format("int4", 96, has_zero_points=True),
    Format("int4", 5, has_zero_points=True),
    Format("fp8", 128),
    Format("fp4", 32, "bfloat16"),
    Format("fp4", 16),
]
FLOAT32, BFLOAT16 = jnp.dtype("float32"), jnp.dtype("bfloat16")


@pytest.fixture(params=build.supported_instruction_sets())
def multiply(request, monkeypatch):
    monkeypatch.setenv("FOREST_JAX_ISA", request.param)

    def call(x, format, matrix, dtype, offsets=None, outputs=None):
        packed = quantized.pack(format, matrix)
        shapes = quantized.packed_shapes(format, matrix.codes.shape)
        assert {name: (a.shape, a.dtype) for name, a in packed.items()} == {
            name: (a.shape, a.dtype) for name, a in shapes.items()
        }
        options = {"outputs": outputs or matrix.codes.shape[-2], "dtype": dtype, "clears_padding": True}
        matmul = jax.jit(functools.partial(quantized.matmul, format=format, **options))
        return np.asarray(matmul(x, packed, offsets=np.array(offsets or [len(x)])))

    return call


def exact_in_8_bits(rows, inputs):
    """Every block has the same largest magnitude, so rounding changes nothing, and the extremes must not overflow."""
    x = np.random.default_rng(0).integers(-127, 128, (rows, inputs)).astype(np.float32)
    x[:, ::32] = 127
    x[0] = -127
    return x


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: "-".join(map(str, format[:2])))
def test_matches_the_dequantised_product(multiply, format):
    for rows, inputs, outputs in [(13, 301, 75), (75, 640, 33), (2, 1, 1)]:
        matrix = random_matrix(format, (outputs, inputs))
        matrix.codes[0] = 0
        x = exact_in_8_bits(rows, inputs)
        expected = x.astype(np.float64) @ dequantize(format, matrix).T
        for dtype in (FLOAT32, BFLOAT16):
            np.testing.assert_allclose(multiply(x, format, matrix, dtype), expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("format", [FORMATS[1], FORMATS[4], FORMATS[7]], ids=lambda format: format.element)
def test_a_row_depends_on_no_other_and_a_huge_channel_spoils_only_its_block(multiply, format):
    x = np.random.default_rng(1).standard_normal((30, 1024), np.float32)
    x[:, 0] = 40
    matrix = random_matrix(format, (70, 1024))
    whole, part = multiply(x, format, matrix, BFLOAT16), multiply(x, format, matrix, BFLOAT16, [7], outputs=40)
    np.testing.assert_array_equal(multiply(x[29:], format, matrix, BFLOAT16), whole[29:])
    np.testing.assert_array_equal(part[:7], whole[:7, :40])
    assert not part[7:].any()
    expected = x @ dequantize(format, matrix).T
    assert np.linalg.norm(whole - expected) < 0.025 * np.linalg.norm(expected)  # one scale for a row gives 0.06


def test_each_expert_multiplies_its_own_rows(multiply):
    format, x = FORMATS[4], exact_in_8_bits(12, 256)
    matrix = random_matrix(format, (3, 40, 256))
    weights = dequantize(format, matrix)
    expected = np.concatenate([x[:4] @ weights[0].T, x[4:9] @ weights[2].T])
    np.testing.assert_allclose(multiply(x, format, matrix, BFLOAT16, [0, 4, 4, 9])[:9], expected, atol=0.01)


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: "-".join(map(str, format[:2])))
def test_rows_are_read_back_from_the_panels(format):
    matrix, index = random_matrix(format, (70, 100)), np.array([69, 0, 33])
    found = jax.jit(lambda packed: quantized.weight_rows(packed, format, index, 100))(quantized.pack(format, matrix))
    np.testing.assert_array_equal(found, dequantize(format, matrix)[index])


def test_the_library_is_built_only_for_quantised_weights(tiny, monkeypatch):
    built = []
    monkeypatch.setattr(build, "_add_quantized", lambda name, add=build._add_quantized: built.append(name) or add(name))
    load_model(tiny)
    assert not built
    assert load_model(tiny, quantization="int8").decoder.backends.quantized == "native"
    assert built
