import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from forest_jax.models.layers.rows import Rows
from pallas_kernels import native
from pallas_kernels.native import build
from pallas_kernels.tree_attention import interleave_kv

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the native kernels run on CPU")
DTYPES = [jnp.bfloat16, jnp.float16, jnp.float32]


@pytest.fixture(params=build.supported_instruction_sets())
def multiply(request, monkeypatch):
    monkeypatch.setenv("FOREST_JAX_ISA", request.param)

    def call(x, weight, live=None):
        matmul = jax.jit(functools.partial(native.matmul, outputs=len(weight), dtype=weight.dtype))
        return np.asarray(matmul(x, native.pack_weight(weight), np.int32(len(x) if live is None else live)))

    return call


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 32), (13, 301, 75), (5, 1, 1), (131, 600, 320), (80, 5001, 40)]
)
def test_matches_numpy(multiply, dtype, rows, inputs, outputs):
    random = np.random.default_rng(0)
    x, weight = (
        random.standard_normal((rows, inputs), np.float32),
        random.standard_normal((outputs, inputs)).astype(dtype),
    )
    expected = x.astype(dtype).astype(np.float64) @ weight.astype(np.float64).T
    np.testing.assert_allclose(multiply(x, weight), expected, atol=1e-5 * inputs**0.5 + 1e-7 * inputs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_does_not_depend_on_the_others(multiply, dtype):
    random = np.random.default_rng(1)
    x, weight = random.standard_normal((30, 200), np.float32), random.standard_normal((70, 200)).astype(dtype)
    whole, part = multiply(x, weight), multiply(x, weight, live=7)
    np.testing.assert_array_equal(multiply(x[29:], weight), whole[29:])
    np.testing.assert_array_equal(part[:7], whole[:7])
    assert not part[7:].any()


def test_float16_conversions_agree_with_numpy_on_every_value_and_tie(multiply):
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(multiply(np.ones((1, 1), np.float32), every[:, None])[0], every.astype(np.float32))
    finite = np.sort(every[np.isfinite(every)].astype(np.float32))
    x = np.concatenate([(finite[1:] + finite[:-1]) / 2, finite, [65519, 65520, 1e9, np.nan]], dtype=np.float32)
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(multiply(x[:, None], np.ones((1, 1), np.float16))[:, 0], expected)


@pytest.mark.usefixtures("multiply")
@pytest.mark.parametrize("shape", [(1, 6), (40, 2002)])
def test_the_steps_between_the_products(shape):
    x = np.random.default_rng(3).normal(0, 30, shape).astype(np.float32)
    weight, exact = np.linspace(-1, 2, shape[1], dtype=np.float32), x.astype(np.float64)
    normed = exact / np.sqrt((exact**2).mean(1, keepdims=True) + 9) * weight
    np.testing.assert_allclose(native.rms_norm(x, weight, 9), normed, rtol=1e-5)
    gate, up = np.split(exact, 2, axis=1)
    gated = gate / (1 + np.exp(-gate)) * up * (np.arange(shape[0]) < 37)[:, None]
    np.testing.assert_allclose(native.swiglu(x, np.int32(37))[:37], gated[:37], rtol=1e-5, atol=1e-30)
    mass = np.exp(exact - exact.max(1, keepdims=True))
    np.testing.assert_allclose(native.softmax(x), mass / mass.sum(1, keepdims=True), rtol=2e-5, atol=1e-30)
    index, shares = np.array([[0, -1, len(x) - 1], [-1, -1, -1]]), np.array([[0.5, np.nan, 2], [1, 1, 1]], np.float32)
    np.testing.assert_allclose(native.weighted_sum(x, shares, index), [0.5 * x[0] + 2 * x[-1], 0 * x[0]], rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_can_be_read_back(dtype):
    weight = np.random.default_rng(2).standard_normal((45, 7)).astype(dtype)
    index = np.array([44, 0, 32, 31])
    np.testing.assert_array_equal(
        native.weight_rows(jnp.asarray(native.pack_weight(weight)), index, dtype)[:, :7], weight[index]
    )


def test_a_truncated_library_is_not_trusted(tmp_path):
    native.load()
    library = next((build.cache_root() / "native").glob("*.so"))
    (tmp_path / "cut.so").write_bytes(library.read_bytes()[:5000])
    assert build._is_intact(library)
    assert not build._is_intact(tmp_path / "cut.so")


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("dtype", "head_dim", "half", "has_norms"),
    [("bfloat16", 64, 32, False), ("float16", 24, 6, True), ("float32", 128, 64, True), ("bfloat16", 40, 0, True)],
)
def test_split_heads_gives_what_the_separate_steps_give(dtype, head_dim, half, has_norms):
    random, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    heads = random.standard_normal((40, 9, head_dim), np.float32)  # four queries, two keys, two values and a gate
    heads[3, 6, 5], heads[4, 7, 0] = np.nan, np.inf
    angle = random.standard_normal((40, 1, half), np.float32)
    rotation = (np.cos(angle), np.sin(angle)) if half else None
    norms = (*random.standard_normal((2, head_dim), np.float32), 1e-5) if has_norms else None

    @jax.jit
    def separately(heads, rotation):
        parts = [heads[:, :4], heads[:, 4:6]]
        if norms:
            parts = [native.rms_norm(part, weight, norms[2]) for part, weight in zip(parts, norms, strict=False)]
        queries, keys = (Rows(None, 0, rotation, None).rotate(part).astype(dtype) for part in parts)
        return queries, interleave_kv(keys, heads[:, 6:8].astype(dtype))

    sizes = {"heads": 4, "kv_heads": 2, "head_dim": head_dim, "dtype": dtype}
    queries, pending = native.split_heads(heads.reshape(40, -1), rotation, norms, jnp.int32(37), **sizes)
    for found, expected in zip((queries, pending.view(dtype)), separately(heads, rotation), strict=True):
        found, expected = np.asarray(found, np.float32), np.asarray(expected, np.float32)
        np.testing.assert_array_equal(found[:37], expected[:37])
        assert not found[37:].any()
