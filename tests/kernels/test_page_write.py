"""The write of kept rows, against a naive loop. On a TPU its real kernel joins in."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from forest_jax.forest.packing import pack_known
from forest_jax.models import backends, kernel_trials
from forest_jax.models.architecture import AttentionSpec
from forest_jax.models.cache import Cache, Layout
from pallas_kernels import choice
from pallas_kernels.page_write import tpu, write_pages
from pallas_kernels.tree_attention.trial import AttentionTrial
from tests.kernels.cases import ancestors, random_tree
from tests.kernels.stand_ins import failing_on_a_race

BACKENDS = ["reference", *{"cpu": ["tpu_interpret"], "tpu": ["tpu"]}.get(jax.default_backend(), [])]
each_backend = pytest.mark.parametrize("backend", BACKENDS)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreters are tested on a CPU")


def random_places(random, sizes, contexts, page_size, *, chains=(), padding=3):
    """Each row's page and offset, and the number of pages. A chain is kept whole, and of a tree one path."""
    max_pages = (max(sizes) + max(contexts)) // page_size + 1
    table = random.permutation(len(sizes) * max_pages).reshape(len(sizes), max_pages)
    page = np.full(sum(sizes) + padding, table.size, np.int32)
    offset = random.integers(0, page_size, len(page), np.int32)
    for request, (size, context) in enumerate(zip(sizes, contexts, strict=True)):
        path = range(size) if request in chains else ancestors(random_tree(random, size), size - 1)
        for position, node in enumerate(path, context):
            row = sum(sizes[:request]) + node
            page[row], offset[row] = table[request, position // page_size], position % page_size
    return page, offset, table.size


def check_write(backend, random, page, offset, pages, page_size, widths, dtype):
    layers = [random.standard_normal((pages, page_size, width)).astype(dtype) for width in widths]
    pending = [random.standard_normal((len(page), width)).astype(dtype) for width in widths]
    expected = [layer.copy() for layer in layers]
    for rows, layer in zip(pending, expected, strict=True):
        rows[page == pages] = np.nan
        rows[np.argmax(page < pages), 5] = np.nan  # a kept fault must stay in its own row
        for row in np.flatnonzero(page < pages):
            layer[page[row], offset[row]] = rows[row]
    with failing_on_a_race(backend):
        found = jax.device_get(jax.jit(functools.partial(write_pages, backend=backend))(layers, pending, page, offset))
    for ours, naive in zip(found, expected, strict=True):
        assert ours.dtype == naive.dtype
        np.testing.assert_array_equal(ours.astype(np.float32), naive.astype(np.float32))


@each_backend
@pytest.mark.parametrize(
    ("sizes", "contexts", "chains", "page_size", "widths", "dtype"),
    [
        ([0, 9, 40, 0, 1, 30, 0], [5, 15, 27, 0, 32, 63, 9], {2}, 32, [128, 256], "bfloat16"),
        ([1, 1, 1], [0, 15, 16], (), 16, [384], "float32"),
        ([0, 0], [3, 20], (), 16, [128], "bfloat16"),
        ([5, 4], [14, 3], {0}, 16, [128] * 17, "bfloat16"),
    ],
    ids=["trees-and-a-chain", "plain", "no-rows", "two-calls"],
)
@pytest.mark.exhaustive("plain-*", "two-calls-*")
def test_matches_a_naive_loop(backend, sizes, contexts, chains, page_size, widths, dtype):
    random = np.random.default_rng(0)
    places = random_places(random, sizes, contexts, page_size, chains=chains)
    check_write(backend, random, *places, page_size, widths, jnp.dtype(dtype))


def test_the_moves_follow_the_kept_rows():
    """There is one for each pair of tiles that a kept row joins, and no other."""
    plan = jax.jit(functools.partial(tpu.plan_moves, source_rows=16, page_rows=16))
    for seed in range(20):
        random = np.random.default_rng(seed)
        sizes, contexts = random.multinomial(200, random.dirichlet([0.3] * 12)), random.integers(0, 99, 12)
        page, offset, pages = random_places(random, sizes, contexts, 64, chains={seed})
        moves, count = jax.device_get(plan(page < pages, page, offset))
        pairs = dict.fromkeys((row // 16, page[row], offset[row] // 16) for row in np.flatnonzero(page < pages))
        assert list(zip(moves.source_tile, moves.page, moves.page_tile, strict=True))[:count] == list(pairs)


@each_backend
def test_a_cache_commits_through_its_back_end(backend):
    context, table = jnp.array([15, 0, 2]), jnp.array([[3, 1], [0, 0], [2, 0]])
    rows = jnp.arange(1.0, 9)[:, None] * jnp.ones(128)

    @jax.jit
    def commit(cache):
        forest = pack_known(table, context, context + jnp.array([3, 0, 2]), 8)
        layout = Layout.of(forest, table, jnp.arange(3), context)
        return cache.commit((None, rows), layout, forest.is_live & (jnp.arange(8) != 2))

    with failing_on_a_race(backend):
        nothing, pages = jax.device_get(commit(Cache((None, jnp.zeros((4, 16, 128))), None, backend)).layers)
    expected = np.zeros((4, 16, 128))
    expected[[3, 1, 2, 2], [15, 0, 2, 3]] = [[1], [2], [4], [5]]
    assert nothing is None
    np.testing.assert_array_equal(pages, expected)


@each_backend
def test_8_bit_rows_are_written_whole(backend):
    with failing_on_a_race(backend):
        assert kernel_trials.write_error(backend, AttentionSpec(2, 1, 64), jnp.dtype("bfloat16"), 64, 2, True) == 0


@on_cpu
@pytest.mark.exhaustive
def test_the_sound_kernels_pass_their_trial():
    architecture = SimpleNamespace(mixers=lambda _: [AttentionSpec(2, 1, 64)] * 2)
    (trial,) = backends.Needs(architecture, jnp.dtype("bfloat16"), 16, 1)._attention_trials()
    assert trial.relative_error("tpu_interpret") < choice.tolerance("attention")


@on_cpu
@pytest.mark.parametrize(
    "fault",
    [lambda layers, *_, **__: layers, lambda layers, *_, **__: [x * jnp.nan for x in layers], lambda *_, **__: 1 / 0],
    ids=["writes-nothing", "writes-nan", "does-not-compile"],
)
def test_a_faulty_write_gives_way_to_xla(fault, monkeypatch, caplog):
    monkeypatch.setattr(tpu, "write", fault)
    monkeypatch.setattr(AttentionTrial, "relative_error", lambda *_: 0.0)
    monkeypatch.setattr(choice, "preferred_backend", lambda _: "tpu")
    choice.warn_once.cache_clear()
    architecture = SimpleNamespace(
        hidden_size=8, mixers=lambda kind: [AttentionSpec(2, 1, 64)] * (kind is AttentionSpec)
    )
    needs = backends.Needs(architecture, jnp.dtype("bfloat16"), 16, 1)
    assert backends.select_backends(needs, jax.devices()[0], {}).attention == "reference"
    assert "using XLA in place of the tpu attention kernel" in caplog.text


@pytest.mark.usefixtures("_unchecked_shapes")
def test_wrong_arguments_are_named():
    pages, rows, places = np.zeros((2, 24, 128), np.float32), np.zeros((3, 128), np.float32), np.zeros(3, np.int32)
    with pytest.raises(ValueError, match="pages for 1 layers, but pending rows for 2"):
        write_pages([pages], [rows, rows], places, places)
    with pytest.raises(ValueError, match=r"pending\[0\] has shape \(2, 128\), not \(3, 128\)"):
        write_pages([pages], [rows[:2]], places, places)
    with pytest.raises(ValueError, match=r"layers\[1\] has shape"):
        write_pages([pages, pages[:1]], [rows, rows], places, places)
    with pytest.raises(ValueError, match="offset has dtype float32"):
        write_pages([pages], [rows], places, rows[:, 0])
    with pytest.raises(ValueError, match="whole tiles of 16 rows, not of 24"):
        write_pages([pages], [rows], places, places, backend="tpu_interpret")
