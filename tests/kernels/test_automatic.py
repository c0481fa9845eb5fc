"""By default a public kernel is the device's own, and whatever the reference allows goes on working."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, PartitionSpec

from pallas_kernels import automatic, choice, native
from pallas_kernels.native import build
from pallas_kernels.tree_attention import tree_attention
from tests.kernels.cases import naive_attention, random_case
from tests.kernels.test_explicit_axes import attend, pretend_a_tpu, scan

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the choices on a CPU")
SIZES = {"heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16, "dtype": jnp.float32}
reference = functools.partial(tree_attention, backend="reference")


@pytest.fixture(scope="module")
def case():
    """The arguments, and the result of a naive loop."""
    arguments, seen = random_case(0, sizes=[3, 5], contexts=[20, 7], **SIZES)
    return arguments, naive_attention(arguments[0], arguments[3], seen)


@pytest.fixture
def _choose_again():
    def forget():
        for cached in (automatic._pick_once, choice.warn_once):
            cached.cache_clear()
        jax.clear_caches()

    forget()
    yield
    forget()


def kernels_in(lowered):
    return lowered.as_text().count("custom_call @forest_attention")


@pytest.mark.parametrize("options", [{}, {"backend": "auto"}, {"scale": np.float32(0.125)}], ids=str)
def test_the_default_is_the_devices_kernel(case, options):
    arguments, expected = case
    call = functools.partial(tree_attention, **options)
    assert kernels_in(jax.jit(call).lower(*arguments)) == 1
    with jax.disable_jit():
        np.testing.assert_allclose(call(*arguments), expected, atol=2e-5)


def test_the_kernel_runs_in_a_loop_and_on_the_arrays_own_device(case):
    arguments, expected = case
    other = jax.devices()[-1]

    @jax.jit
    def twice(*arguments):
        return jax.lax.map(lambda _: jax.checkpoint(tree_attention)(*arguments), jnp.arange(2))

    assert kernels_in(twice.lower(*arguments)) == 1
    result = twice(*jax.device_put(arguments, other))
    assert result.devices() == {other}
    np.testing.assert_allclose(result[1], expected, atol=2e-5)


def test_the_pages_behind_a_window_may_be_freed(case):
    (*arrays, layout), _ = case
    table = np.array(layout.page_table)
    table[0, 0] = -1  # tokens 0 to 15, and the first query is at 20
    freed = dataclasses.replace(layout, page_table=table)
    np.testing.assert_allclose(
        tree_attention(*arrays, freed, window=5), reference(*arrays, layout, window=5), atol=2e-5
    )
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="points outside"):
        tree_attention(*arrays, freed, window=6).block_until_ready()


def gradient(function):
    return jax.grad(lambda *arrays: jnp.sin(function(*arrays)).sum(), argnums=(0, 2))


def batched(function):
    return lambda queries, *others: jax.vmap(lambda each: function(each, *others), 1)(jnp.stack([queries, -queries], 1))


def with_a_traced_scale(function):
    return lambda queries, *others: function(queries, *others, scale=1 / jnp.sqrt(queries.var()) / 8)


@pytest.mark.exhaustive("second_order", "batched_gradient")
@pytest.mark.parametrize(
    "transform",
    [
        gradient,
        batched,
        with_a_traced_scale,
        pytest.param(lambda function: gradient(batched(function)), id="batched_gradient"),
        pytest.param(lambda function: gradient(lambda *arrays: gradient(function)(*arrays)[0]), id="second_order"),
    ],
)
def test_what_no_kernel_can_do_takes_the_reference(case, transform):
    arguments, _ = case
    found, expected = (jax.jit(transform(function))(*arguments) for function in (tree_attention, reference))
    chex.assert_trees_all_close(found, expected, atol=1e-5)


def test_an_exported_program_needs_no_kernel(case):
    arguments, expected = case
    exported = jax.export.export(jax.jit(lambda *arrays: tree_attention(*arrays, arguments[3])))(*arguments[:3])
    assert "forest_attention" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(*arguments[:3]), expected, atol=2e-5)


def test_a_split_that_tracing_does_not_see_takes_the_reference(case):
    arguments, expected = case
    by_head = NamedSharding(jax.make_mesh((2,), ("y",), (AxisType.Auto,)), PartitionSpec(None, None, "y"))
    split = jax.jit(tree_attention, in_shardings=(None, None, by_head, None))
    assert kernels_in(split.lower(*arguments)) == 0
    np.testing.assert_allclose(split(*arguments), expected, atol=2e-5)


@pytest.mark.usefixtures("_choose_again")
@pytest.mark.parametrize(("is_here", "kernels"), [(False, 0), pytest.param(True, 3, marks=pytest.mark.exhaustive)])
def test_a_program_for_a_tpu_gets_its_kernels_only_if_one_is_here(monkeypatch, is_here, kernels):
    if is_here:
        pretend_a_tpu(monkeypatch)
    mesh = AbstractMesh((1,), ("y",), (AxisType.Auto,), abstract_device=AbstractDevice("TPU v6 lite", 1, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        program = jax.jit(lambda: [kernel(lambda array, *_: array, None, None, "auto") for kernel in (attend, scan)])
        text = program.trace().lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == kernels
    assert "forest_attention" not in text


def refuse_these_sizes(queries, *others, attend=native.attend):
    if len(queries) != 8:  # the trial's
        raise ValueError("too many rows")
    return attend(queries, *others)


@pytest.mark.usefixtures("_choose_again")
@pytest.mark.parametrize(
    ("fault", "warning"),
    [(lambda queries, *_: queries, "it differs from its reference"), (refuse_these_sizes, "too many rows")],
)
def test_a_faulty_kernel_gives_way_with_a_warning(case, monkeypatch, caplog, fault, warning):
    arguments, expected = case
    monkeypatch.setattr(native, "attend", fault)
    np.testing.assert_allclose(tree_attention(*arguments), expected, atol=2e-5)
    assert f"using XLA in place of the native attention kernel: {warning}" in caplog.text


@pytest.mark.usefixtures("_choose_again")
def test_without_a_compiler_the_default_is_the_reference(case, monkeypatch, tmp_path, caplog):
    arguments, expected = case
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("FOREST_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "_register", build._register.__wrapped__)
    np.testing.assert_allclose(tree_attention(*arguments), expected, atol=2e-5)
    assert "no C++ compiler found" in caplog.text
