"""On a mesh with explicit axes, the public kernels give what they give on one device, split as their arguments are."""

import contextlib
import functools

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, PartitionSpec

from pallas_kernels import automatic
from pallas_kernels.tree_attention import TreeLayout, interleave_kv, tree_attention
from pallas_kernels.tree_scan import ScanLayout, commit_convolution, commit_scan, tree_convolution, tree_scan

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs virtual devices")
# The mesh axes over rows or slots, and those over heads. Four devices cannot share two key heads.
SPLITS = {"heads": (None, "y"), "both": ("x", "y"), "too_many": (None, ("x", "y")), "whole": (None, None)}
OFFSETS, PARENT, END = np.int32([0, 4, 7]), np.int32([-1, 0, 1, 0, -1, 4, 4, -1]), np.int32([4, 3, 3, 4, 7, 6, 7, 0])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def attend(place, rows, heads, backend):
    row, position = np.arange(8, dtype=np.int32), np.int32([20, 21, 22, 21, 5, 6, 6, 0])
    table, context = np.int32([[2, 0], [3, 1]]), np.int32([20, 5])
    layout = TreeLayout(place(table), context, OFFSETS, place(row, rows), position, OFFSETS, row, END, position)
    keys, values = (place(each, rows, heads if heads == "y" else None) for each in normal(2, 8, 2, 64))
    queries, pages = place(normal(8, 8, 64), rows, heads), place(normal(4, 16, 256), rows, None, heads)
    call = functools.partial(tree_attention, backend=backend)
    return [(call(queries, interleave_kv(keys, values), pages, layout, sinks=place(normal(8), heads)), queries)]


def scan(place, rows, heads, backend):
    layout = ScanLayout(np.int32([3, 0]), np.zeros(2, bool), OFFSETS, place(PARENT, rows), END)
    keep = place(np.array([1, 0, 0, 1, 1, 1, 0, 0], bool), rows)
    queries, keys = (place(each / 4, rows, heads if heads == "y" else None) for each in normal(2, 8, 2, 16))
    values, state = place(normal(8, 8, 16), rows, heads), place(normal(4, 8, 16, 16), rows, heads)
    gate = place(abs(normal(8, 8)) / 4, rows, heads)
    outputs, records = tree_scan(queries, keys, values, -gate, gate, state, layout, backend=backend)
    inputs, history = place(normal(8, 16), rows, heads), place(normal(12, 16), rows, heads)
    return [
        (outputs, values),
        (commit_scan(state, records, keep, layout, backend=backend), state),
        (tree_convolution(inputs, history, normal(4, 16), layout), inputs),
        (commit_convolution(history, inputs, keep, layout, taps=4), history),
    ]


@functools.cache
def on_one_device(kernel):
    return jax.jit(lambda: [result for result, _ in kernel(lambda array, *_: array, None, None, "reference")])()


@pytest.mark.exhaustive("*too_many*", "*whole*", "*tpu*", "scan-gpu*")
@pytest.mark.parametrize(
    ("kernel", "backend", "split", "sets_mesh"),
    [
        (attend, "auto", "heads", False),
        (attend, "auto", "too_many", True),
        (attend, "native", "too_many", False),
        (attend, "gpu_interpret", "both", True),
        (attend, "gpu_interpret", "whole", False),
        (attend, "tpu_interpret", "heads", False),
        (scan, "auto", "both", False),
        (scan, "reference", "too_many", True),
        (scan, "gpu_interpret", "heads", True),
        (scan, "tpu_interpret", "heads", False),
    ],
)
def test_a_kernel_takes_split_arrays(kernel, backend, split, sets_mesh):
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    expected = on_one_device(kernel)

    def place(array, *axes):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))

    with jax.set_mesh(mesh) if sets_mesh else contextlib.nullcontext():
        pairs = kernel(place, *SPLITS[split], backend)
    chex.assert_trees_all_close(*jax.device_get([[result for result, _ in pairs], expected]), atol=2e-5)
    assert all(result.sharding.is_equivalent_to(like.sharding, like.ndim) for result, like in pairs)


def test_split_heads_keep_the_kernel_and_gather_nothing():
    mesh = jax.make_mesh((2,), ("y",))

    def run():
        return attend(lambda array, *axes: jax.sharding.reshard(array, PartitionSpec(*axes)), None, "y", "auto")

    with jax.set_mesh(mesh):
        program = jax.jit(run).lower().compile().as_text()
    assert "forest_attention" in program
    assert "all-gather" not in program


def pretend_a_tpu(monkeypatch):
    """One that is here, and whose kernels pass their trials."""
    monkeypatch.setattr(automatic, "_local_device", lambda platform: jax.devices()[0])
    monkeypatch.setattr(automatic, "_pick_once", lambda kernel, device: "tpu")


def in_a_shard_map(kernel, backend, mesh):
    """By default it checks what varies. Each device multiplies the inputs by its share of the argument."""

    def on_each_device(factor):
        def place(array, *_):
            return array * factor[0] if array.dtype == np.float32 else array

        return [result[None] for result, _ in kernel(place, None, None, backend)]

    return jax.jit(jax.shard_map(on_each_device, mesh=mesh, in_specs=PartitionSpec("y"), out_specs=PartitionSpec("y")))


@pytest.mark.parametrize(
    ("kernel", "picked"), [(attend, "native"), (scan, "gpu_interpret"), (attend, "gpu_interpret"), (scan, None)]
)
@pytest.mark.exhaustive("attend-gpu*", "*None")
def test_a_kernel_runs_in_a_callers_shard_map(kernel, picked, monkeypatch):
    monkeypatch.setattr(automatic, "_pick_once", lambda kernel, device: picked)
    results = in_a_shard_map(kernel, "auto", jax.make_mesh((2,), ("y",), (AxisType.Auto,)))(np.float32([0, 1]))
    for (of_zeros, of_inputs), expected in zip(jax.device_get(results), on_one_device(kernel), strict=True):
        np.testing.assert_array_equal(of_zeros, 0)
        np.testing.assert_allclose(of_inputs, expected, atol=2e-5)


@pytest.mark.exhaustive("attend*")
@pytest.mark.parametrize(("kernel", "calls"), [(attend, 1), (scan, 2)])
def test_a_named_tpu_kernel_is_lowered_in_a_callers_shard_map(kernel, calls):
    mesh = AbstractMesh((2,), ("y",), (AxisType.Auto,), abstract_device=AbstractDevice("TPU v6 lite", 1, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        lowered = in_a_shard_map(kernel, "tpu", mesh).trace(np.float32([0, 1])).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("@tpu_custom_call") == calls


@pytest.mark.exhaustive
def test_a_tpu_gets_kernels_for_its_own_heads(monkeypatch):
    """Only lowered, which refuses a kernel that the compiler would have to split."""
    pretend_a_tpu(monkeypatch)
    mesh = AbstractMesh((2,), ("y",), (AxisType.Explicit,), abstract_device=AbstractDevice("TPU v6 lite", 1, "tpu"))

    def place(array, *axes):
        return jax.sharding.reshard(array, PartitionSpec(*axes))

    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(lambda: [kernel(place, None, "y", "auto") for kernel in (attend, scan)]).trace()
        assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 3
