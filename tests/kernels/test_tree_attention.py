"""One suite for every back end, against a naive loop. On an accelerator its real kernel joins in."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.native.build import supported_instruction_sets
from pallas_kernels.tree_attention import TreeLayout, interleave_kv, tree_attention
from pallas_kernels.tree_attention.api import is_hopper
from tests.kernels.cases import naive_attention, random_case

TOLERANCE = {"float32": 2e-5, "bfloat16": 3e-2, "float16": 4e-3}
if jax.default_backend() == "cpu":
    BACKENDS = ["reference", "tpu_interpret", "gpu_interpret", *(f"native:{s}" for s in supported_instruction_sets())]
else:
    BACKENDS = ["reference", jax.default_backend()]
SMALL = {"heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16, "dtype": jnp.float32}


@pytest.fixture(params=BACKENDS)
def attend(request, monkeypatch):
    backend, _, instruction_set = request.param.partition(":")
    monkeypatch.setenv("FOREST_JAX_ISA", instruction_set)

    def call(*arguments, **options):
        if backend.startswith("tpu") and arguments[0].dtype == np.float16:
            pytest.skip("TPUs have no float16")
        output = np.asarray(jax.jit(functools.partial(tree_attention, backend=backend, **options))(*arguments))
        if backend == "tpu_interpret":  # before JAX 0.12 the interpreter only notes a race
            from jax._src.pallas.mosaic.interpret import interpret_pallas_call

            assert not getattr(getattr(interpret_pallas_call, "races", None), "races_found", False)
        return output.astype(np.float32)

    return call


@pytest.mark.parametrize(
    ("sizes", "contexts", "heads", "kv_heads", "head_dim", "page_size", "dtype", "window"),
    [
        ([5, 0, 1, 9], [37, 20, 0, 16], 6, 2, 64, 16, "float32", None),
        ([16], [1100], 4, 1, 128, 64, "bfloat16", None),
        ([3, 7], [130, 31], 2, 2, 256, 32, "bfloat16", None),
        ([1, 150, 1, 1, 1, 1, 1, 2], [3, 70, 1, 2, 0, 9, 4, 5], 2, 1, 64, 64, "float32", None),
        ([6, 12], [700, 2], 7, 1, 64, 128, "float32", 3),
        ([4, 4, 2], [90, 10, 64], 4, 2, 128, 16, "float16", 40),
    ],
    ids=["ragged", "long-context", "head-256", "one-large-tree", "narrow-window", "wide-window"],
)
def test_matches_a_naive_loop(attend, sizes, contexts, heads, kv_heads, head_dim, page_size, dtype, window):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
    arguments, seen = random_case(0, sizes=sizes, contexts=contexts, dtype=jnp.dtype(dtype), **shape)
    expected = naive_attention(arguments[0], arguments[3], seen, window)
    np.testing.assert_allclose(attend(*arguments, window=window), expected, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("seed", range(3))
def test_random_forests(attend, seed):
    random = np.random.default_rng(seed)
    sizes, contexts = random.multinomial(24, random.dirichlet([0.5] * 4)).tolist(), random.integers(0, 99, 4).tolist()
    arguments, seen = random_case(seed, sizes=sizes, contexts=contexts, **SMALL)
    expected = naive_attention(arguments[0], arguments[3], seen, scale=0.2)
    np.testing.assert_allclose(attend(*arguments, scale=0.2), expected, atol=2e-5)


def test_keys_apart_from_queries(attend):
    """Labels repeat between requests, as in a drafter's levels; one request has no keys, and one query sees none."""
    (queries, pending, pages, _), _ = random_case(1, sizes=[9], contexts=[20], **SMALL)
    start, end = [0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0], [2, 1, 2, 0, 2, 1, 9, 9, 9, 9, 9, 9]
    fields = (
        [[2], [0], [1], [1]],
        [5, 0, 3, 0],
        [0, 2, 4, 5, 6],
        [0, 1, 0, 1, 0, 0],
        [0] * 6,
        [0, 3, 6, 6, 6],
        start,
        end,
        [0] * 12,
    )
    layout = TreeLayout(*(np.array(field, np.int32) for field in fields))
    keys = [
        [*pages[2, :5], *pending[[0, 1]]],
        [*pages[2, :5], *pending[[0, 2]]],
        [pending[5]],
        [pending[4]],
        pages[1, :3],
        [],
    ]
    expected = naive_attention(queries[:6], layout, [[(key, 0) for key in row] for row in keys])
    np.testing.assert_allclose(attend(queries[:6], pending, pages, layout), expected, atol=2e-5)


def test_a_fault_reaches_only_the_rows_that_see_it(attend):
    (queries, pending, pages, layout), _ = random_case(2, sizes=[6, 5], contexts=[9, 20], **SMALL)
    clean = attend(queries, pending, pages, layout)
    keys, values = pending.reshape(-1, 2, 2, 64).transpose(2, 0, 1, 3).copy()
    values[2, :, 7] = np.inf
    pages[layout.page_table[0, 0], 9:, :64] = np.nan  # keys that a failed request left behind
    output = attend(queries, interleave_kv(keys, values), pages, layout)
    sees = (np.arange(len(queries)) >= 2) & (np.arange(len(queries)) < layout.key_end[2])
    assert np.isnan(output[sees]).all()
    np.testing.assert_array_equal(output[~sees], clean[~sees])


def test_keys_given_as_bits(attend):
    (queries, pending, pages, layout), _ = random_case(3, sizes=[3], contexts=[20], **SMALL | {"dtype": jnp.bfloat16})
    np.testing.assert_array_equal(
        attend(queries, pending.view(np.uint16), pages.view(np.uint16), layout), attend(queries, pending, pages, layout)
    )


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older versions cannot interpret it")
@pytest.mark.parametrize(
    ("sizes", "contexts", "heads", "kv_heads", "head_dim", "page_size", "dtype", "window"),
    [
        ([5, 0, 1, 70], [37, 20, 0, 64], 6, 2, 64, 64, "bfloat16", None),
        ([16], [1100], 4, 1, 128, 128, "float16", None),
        ([6, 12], [700, 2], 7, 1, 256, 64, "bfloat16", 3),
    ],
    ids=["ragged", "split-context", "window"],
)
def test_the_hopper_kernel(sizes, contexts, heads, kv_heads, head_dim, page_size, dtype, window):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
    (queries, pending, pages, layout), seen = random_case(
        0, sizes=sizes, contexts=contexts, dtype=jnp.dtype(dtype), **shape
    )
    expected = naive_attention(queries, layout, seen, window)
    pages[layout.page_table[0, contexts[0] // page_size], contexts[0] % page_size :, :head_dim] = np.nan
    backend = "hopper" if is_hopper(jax.devices()[0]) else "hopper_interpret"
    output = jax.jit(functools.partial(tree_attention, backend=backend, window=window))(queries, pending, pages, layout)
    np.testing.assert_allclose(np.asarray(output, np.float32), expected, atol=TOLERANCE[dtype])


def test_wrong_arguments_are_named():
    (queries, pending, pages, layout), _ = random_case(0, sizes=[3], contexts=[20], **SMALL)
    with pytest.raises(ValueError, match="disagree on heads"):
        tree_attention(queries[:, :3], pending, pages, layout)
    with pytest.raises(ValueError, match="differ in dtype"):
        tree_attention(queries, pending.astype(np.float16), pages, layout)
    for field in dataclasses.fields(layout)[1:]:
        with pytest.raises(ValueError, match=f"{field.name} has shape"):
            tree_attention(queries, pending, pages, dataclasses.replace(layout, **{field.name: np.zeros(0, np.int32)}))
    with pytest.raises(ValueError, match="page size"):
        tree_attention(queries, pending, pages[:, :12], layout, backend="gpu")
    with pytest.raises(ValueError, match="unknown attention back end"):
        tree_attention(queries, pending, pages, layout, backend="fast")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the native kernel runs on CPU")
def test_native_kernel_refuses_a_page_outside_the_cache():
    (*arrays, layout), _ = random_case(0, sizes=[3], contexts=[20], **SMALL)
    layout = dataclasses.replace(layout, page_table=layout.page_table + 99)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="points outside"):
        np.asarray(jax.jit(functools.partial(tree_attention, backend="native"))(*arrays, layout))
