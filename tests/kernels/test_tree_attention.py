"""One suite for every back end, against a naive loop. On an accelerator its real kernel joins in."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import gpus
from pallas_kernels.native.build import supported_instruction_sets
from pallas_kernels.tree_attention import TreeLayout, backends, int8, interleave_kv, reference, tree_attention
from tests.kernels.cases import as_int8, naive_attention, random_case
from tests.kernels.stand_ins import choose, failing_on_a_race, mosaic_backends

TOLERANCE = {"float32": 2e-5, "bfloat16": 3e-2, "float16": 4e-3}
if jax.default_backend() == "cpu":
    BACKENDS = ["reference", "tpu_interpret", "gpu_interpret", *(f"native:{s}" for s in supported_instruction_sets())]
    BACKENDS += [*mosaic_backends("l4", "h100", "b200"), *["hopper_interpret"] * gpus.has_mosaic()]
else:
    BACKENDS = ["reference", *(gpus.backends("attention", jax.devices()[0]) or {"tpu"} & {jax.default_backend()})]
SMALL = {"heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16, "dtype": jnp.float32}


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture
def widest(backend):
    """The most exact dtype that the back end takes."""
    return "float16" if gpus.is_mosaic(backend) else "float32"


@pytest.fixture
def small(widest):
    return SMALL | {"dtype": jnp.dtype(widest)}


@pytest.fixture
def attend(backend):
    def call(*arguments, **options):
        if backend.startswith("tpu") and arguments[0].dtype == np.float16:
            pytest.skip("TPUs have no float16")
        with failing_on_a_race(backend):
            output = np.asarray(jax.jit(functools.partial(tree_attention, backend=backend, **options))(*arguments))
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
def test_matches_a_naive_loop(attend, widest, sizes, contexts, heads, kv_heads, head_dim, page_size, dtype, window):
    dtype = widest if dtype == "float32" else dtype
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
    arguments, seen = random_case(0, sizes=sizes, contexts=contexts, dtype=jnp.dtype(dtype), **shape)
    expected = naive_attention(arguments[0], arguments[3], seen, window)
    np.testing.assert_allclose(attend(*arguments, window=window), expected, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("window", [None, 21])
@pytest.mark.exhaustive("*-None")
def test_a_soft_cap_sinks_and_a_window(attend, small, widest, window):
    """The context is long enough to be split. The pages behind the window hold NaN, which any read would spread."""
    contexts = [520, 0, 77]
    (queries, pending, pages, layout), seen = random_case(7, sizes=[7, 2, 1], contexts=contexts, **small)
    options = {"window": window, "soft_cap": 1.5, "sinks": np.array([3, -np.inf, -1, 6], np.float32)}
    expected = naive_attention(queries, layout, seen, **options)
    for table, context in zip(layout.page_table, contexts, strict=True) if window else ():
        pages[table[: max(context - window + 1, 0) // 16]] = np.nan
    np.testing.assert_allclose(attend(queries, pending, pages, layout, **options), expected, atol=TOLERANCE[widest])


@pytest.mark.parametrize(
    ("head_dim", "page_size", "cache"),
    [(64, 32, "int8"), (128, 64, "int8"), (96, 32, "int8"), (512, 32, "int8"), (96, 64, "auto"), (512, 16, "auto")],
)
@pytest.mark.exhaustive("*-128-*", "*-96-32-*", "*-512-*")
def test_other_heads_and_the_8_bit_cache(attend, backend, small, widest, head_dim, page_size, cache):
    """Each key and value has a size of its own, so one that got another's scale would show."""
    shape = small | {"head_dim": head_dim, "page_size": page_size}
    (queries, pending, pages, layout), seen = random_case(8, sizes=[5, 2], contexts=[70, 3], **shape)
    if reason := backends.unsupported(backend, head_dim, page_size, queries.dtype):
        assert (backend.partition("_")[0], head_dim) in [("tpu", 96), ("hopper", 512)]
        with pytest.raises(ValueError, match=re.escape(reason)):
            attend(queries, pending, pages, layout)
        return
    for rows in (pending, pages):
        rows *= np.random.default_rng(0).uniform(0.1, 1.5, (*rows.shape[:-1], 4)).repeat(head_dim, axis=-1)
    if cache == "int8":
        pending, pages = (as_int8(rows, head_dim, backend) for rows in (pending, pages))
    expected = naive_attention(queries, layout, seen)
    np.testing.assert_allclose(attend(queries, pending, pages, layout), expected, atol=TOLERANCE[widest])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_8_bits_round_by_half_a_step_at_any_size(dtype):
    sizes = np.array([0, 1e-3, 1, 400, 65000, 1])
    rows = (np.random.default_rng(0).uniform(-1, 1, (6, 32)) * sizes[:, None]).astype(jnp.dtype(dtype))
    rows[4, 20], rows[5, 3] = jnp.finfo(dtype).max, np.nan
    widened = np.asarray(int8.widen(int8.quantize(jnp.asarray(rows), 16, "gpu"), 16, jnp.dtype("float32")))
    assert (np.abs(widened - rows)[:4] <= 0.505 / 127 * sizes[:4, None]).all()
    assert np.isfinite(widened[4].astype(rows.dtype)).all()
    assert np.isnan(widened[5]).tolist() == [True] * 16 + [False] * 16


@pytest.mark.parametrize("seed", range(3))
def test_random_forests(attend, small, widest, seed):
    random = np.random.default_rng(seed)
    sizes, contexts = random.multinomial(24, random.dirichlet([0.5] * 4)).tolist(), random.integers(0, 99, 4).tolist()
    arguments, seen = random_case(seed, sizes=sizes, contexts=contexts, **small)
    expected = naive_attention(arguments[0], arguments[3], seen, scale=0.2)
    np.testing.assert_allclose(attend(*arguments, scale=0.2), expected, atol=TOLERANCE[widest])


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="these are the sizes of the TPU's kernel")
@pytest.mark.parametrize("backend", ["tpu_interpret" if jax.default_backend() == "cpu" else "tpu"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "window"),
    [(3, 1, 64, "float32", None), (2, 2, 128, "bfloat16", 200)],
    ids=["odd-heads", "window"],
)
@pytest.mark.exhaustive
def test_a_long_chain_among_small_trees(attend, heads, kv_heads, head_dim, dtype, window):
    """It crosses a slab, and takes both heights and both blocks. Requests without rows stand before, amid and after."""
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": 32, "dtype": jnp.dtype(dtype)}
    sizes, contexts = [0, 3, 290, 0, 0, 5, 1, 20, 0], [9, 530, 7, 0, 40, 0, 33, 64, 5]
    (queries, *others), seen = random_case(6, sizes=sizes, contexts=contexts, chains={2}, **shape)
    expected = naive_attention(queries, others[2], seen, window)
    # A row shares its tile with these, and must not catch their NaN.
    queries[[2, 298]] = expected[[2, 298]] = queries[sum(sizes) :] = np.nan
    np.testing.assert_allclose(attend(queries, *others, window=window), expected, atol=TOLERANCE[dtype])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreters are tested on a CPU")
@pytest.mark.exhaustive
def test_the_tpu_kernel_gives_zeros_if_no_request_has_rows():
    arguments, _ = random_case(0, sizes=[0, 0], contexts=[3, 20], **SMALL)
    np.testing.assert_array_equal(tree_attention(*arguments, backend="tpu_interpret"), 0)


def test_keys_apart_from_queries(attend, small, widest):
    """Labels repeat between requests, as in a drafter's levels; one request has no keys, and one query sees none."""
    (queries, pending, pages, _), _ = random_case(1, sizes=[9], contexts=[20], **small)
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
    np.testing.assert_allclose(attend(queries[:6], pending, pages, layout), expected, atol=TOLERANCE[widest])


def test_a_query_with_no_context_and_no_keys_gives_zeros(attend, small):
    (*arrays, layout), _ = random_case(1, sizes=[1, 2], contexts=[0, 5], **small)
    layout = dataclasses.replace(layout, key_offsets=np.array([0, 0, 3], np.int32))
    np.testing.assert_array_equal(attend(*arrays, layout)[0], 0)


def test_a_fault_reaches_only_the_rows_that_see_it(attend, small):
    (queries, pending, pages, layout), _ = random_case(2, sizes=[6, 5], contexts=[9, 20], **small)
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


def test_the_table_need_not_name_pages_past_the_context(attend, small, widest):
    (*arrays, layout), seen = random_case(4, sizes=[2, 3], contexts=[17, 70], **small)
    layout.page_table[0, 2:] = layout.page_table[1, 5:] = 1 << 20
    np.testing.assert_allclose(
        attend(*arrays, layout), naive_attention(arrays[0], layout, seen), atol=TOLERANCE[widest]
    )


@pytest.mark.parametrize("temporary_bytes", [1 << 29, 1 << 19, 4000], ids=["buckets", "unrolled", "looped"])
@pytest.mark.parametrize("window", [None, 300])
def test_xla_attention_at_the_edges_of_its_buckets(temporary_bytes, window, monkeypatch):
    monkeypatch.setattr(reference, "_TEMPORARY_BYTES", temporary_bytes)
    shape = SMALL | {"kv_heads": 1, "head_dim": 16}
    (queries, pending, pages, layout), seen = random_case(5, sizes=[16, 2], contexts=[1100, 9], **shape)
    attend = jax.jit(functools.partial(tree_attention, window=window, backend="reference"))
    for context in (0, 256, 257, 512, 513, 768, 769, 1100):
        shorter = dataclasses.replace(layout, context_length=np.array([context, 9], np.int32))
        kept = [pairs[:context] + pairs[1100:] for pairs in seen[:16]] + seen[16:]
        expected = naive_attention(queries, layout, kept, window)
        np.testing.assert_allclose(attend(queries, pending, pages, shorter), expected, atol=2e-5)


@pytest.mark.parametrize(("rows", "requests", "context"), [(1, 1, 32768), (64, 1, 8192), (128, 16, 4096)])
def test_xla_attention_has_no_loop_in_a_round(rows, requests, context):
    """At Qwen3-8B's sizes."""
    lengths = ((requests, context // 64), requests, requests + 1, rows, rows, requests + 1, rows, rows, rows)
    layout = TreeLayout(*(np.zeros(length, np.int32) for length in lengths))
    arrays = [jax.ShapeDtypeStruct(shape, "float16") for shape in ((rows, 32, 128), (rows, 2048), (999, 64, 2048))]
    attend = jax.jit(functools.partial(tree_attention, backend="reference"))
    assert "stablehlo.while" not in attend.lower(*arrays, layout).as_text()


@pytest.mark.usefixtures("_unchecked_shapes")
def test_wrong_arguments_are_named():
    (queries, pending, pages, layout), _ = random_case(0, sizes=[3], contexts=[20], **SMALL)
    with pytest.raises(ValueError, match="disagree on heads"):
        tree_attention(queries[:, :3], pending, pages, layout)
    with pytest.raises(ValueError, match=r"queries has shape \(4, 64\), not \(queries, heads, head_dim\)"):
        tree_attention(queries[0], pending, pages, layout)
    with pytest.raises(ValueError, match="page_table has dtype float32, but must hold integers"):
        tree_attention(queries, pending, pages, dataclasses.replace(layout, page_table=np.float32(layout.page_table)))
    with pytest.raises(ValueError, match="differ in dtype"):
        tree_attention(queries, pending.astype(np.float16), pages, layout)
    for field in dataclasses.fields(layout)[1:]:
        with pytest.raises(ValueError, match=f"{field.name} has shape"):
            tree_attention(queries, pending, pages, dataclasses.replace(layout, **{field.name: np.zeros(0, np.int32)}))
    with pytest.raises(ValueError, match="soft_cap must be positive"):
        tree_attention(queries, pending, pages, layout, soft_cap=0)
    with pytest.raises(ValueError, match=r"sinks has shape \(2,\), not \(4,\)"):
        tree_attention(queries, pending, pages, layout, sinks=np.zeros(2, np.float32))
    with pytest.raises(ValueError, match="page size"):
        tree_attention(queries, pending, pages[:, :12], layout, backend="gpu")
    assert "32 tokens or more" in backends.unsupported("tpu", 128, 16, jnp.dtype("bfloat16"), is_int8=True)
    assert "larger pages" in backends.unsupported("mosaic", 96, 16, jnp.dtype("bfloat16"), is_int8=True)
    with pytest.raises(ValueError, match="unknown attention back end"):
        tree_attention(queries, pending, pages, layout, backend="fast")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the native kernel runs on CPU")
def test_native_kernel_refuses_a_page_outside_the_cache():
    (*arrays, layout), _ = random_case(0, sizes=[3], contexts=[20], **SMALL)
    layout = dataclasses.replace(layout, page_table=layout.page_table + 99)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="points outside"):
        np.asarray(jax.jit(functools.partial(tree_attention, backend="native"))(*arrays, layout))
