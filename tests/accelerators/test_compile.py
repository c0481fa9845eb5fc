"""Real compiles of each kernel, for TPUs and GPUs that are not there. `make test-accelerators` runs them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from forest_jax.aot.hlo import copies_of, kernel_calls
from forest_jax.aot.topologies import describe
from forest_jax.forest.packing import pack_known
from pallas_kernels import automatic, gpus
from pallas_kernels.grouped_matmul.api import grouped_matmul
from pallas_kernels.page_write import write_pages
from pallas_kernels.quantized_matmul import api as quantized
from pallas_kernels.tree_attention import interleave_kv, tree_attention
from pallas_kernels.tree_scan import ScanLayout, commit_scan, tree_scan
from tests.accelerators.offline import in_own_process, needs_compilers, skip_without_compiler
from tests.kernels.test_quantized_matmul import FORMATS

pytestmark = needs_compilers
Shaped = jax.ShapeDtypeStruct
# An L4 has the least shared memory.
TARGETS = ["tpu-v5e", "tpu-v6e", "gpu-a100", "gpu-h100", "gpu-l4", "gpu-b200"]
TARGETS += ["mosaic-a100", "mosaic-l4", "mosaic-h100", "mosaic-b200"]


def check(target, function, *arguments):
    backend, chip = target.split("-")
    skip_without_compiler(chip)
    if gpus.is_mosaic(backend):
        in_own_process(chip, function, backend, chip, *arguments)
    else:
        function(backend, chip, *arguments)


def compile_for(chip, function, *arguments, **options):
    devices = describe(f"{chip}:2x2" if chip.startswith("v") else f"{chip}:1").devices
    mesh = Mesh(np.array(devices[:1]), ("x",))
    placed = jax.tree.map(
        lambda leaf: Shaped(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, PartitionSpec())), arguments
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_device(devices[0]):
        lowered = jax.jit(function, **options).lower(*placed)
    return lowered.compile().as_text()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("rows", "requests", "chains", "key_heads", "heads", "key_dim", "value_dim", "delta"),
    [
        pytest.param(512, 128, False, 16, 48, 128, 128, True, id="27B"),
        pytest.param(129, 1, False, 4, 12, 128, 128, True, id="27B-shard-one-tree"),
        pytest.param(1024, 1, True, 4, 12, 128, 128, True, id="27B-shard-prefill"),
        pytest.param(1, 1, True, 8, 64, 128, 64, False, id="nemotron-nano-plain"),
        pytest.param(160, 8, False, 1, 32, 256, 64, False, id="nemotron-56B-shard"),
    ],
)
@pytest.mark.exhaustive("*-a100", "*-l4", "*-b200", "*-shard-*-mosaic-*")
def test_the_scan(target, rows, requests, chains, key_heads, heads, key_dim, value_dim, delta):
    check(target, compile_the_scan, rows, requests, chains, key_heads, heads, key_dim, value_dim, delta)


def compile_the_scan(backend, chip, rows, requests, chains, key_heads, heads, key_dim, value_dim, delta):
    def scan_and_commit(state, keys, values, gate, layout):
        options = {"layout": layout, "backend": backend}
        outputs, records = tree_scan(2 * keys, keys, values, gate, -gate if delta else None, state, **options)
        return commit_scan(state, records, outputs.sum((1, 2)) > 0, **options)

    shapes = ((64, heads, value_dim, key_dim), (rows, key_heads, key_dim), (rows, heads, value_dim), (rows, heads))
    arrays = [Shaped(shape, jnp.float32) for shape in shapes]
    indices = [Shaped((size,), jnp.int32) for size in (requests, requests + 1, rows, rows)]
    layout = ScanLayout(indices[0], Shaped((requests,), bool), *indices[1:], chains)
    program = compile_for(chip, scan_and_commit, *arrays, layout, donate_argnums=0)
    assert kernel_calls(program) == {"tree_scan": 1, "scan_commit": 1}
    assert not copies_of(program, arrays[:1])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("rows", "hidden", "width", "dtype"),
    [(8, 2048, 512, "bfloat16"), (6144, 2688, 1856, "bfloat16"), (4096, 2048, 768, "float32")],
)
@pytest.mark.exhaustive("*-a100", "*-b200")
def test_the_grouped_matmul(target, rows, hidden, width, dtype):
    dtype = "float16" if dtype == "float32" and gpus.is_mosaic(target) else dtype
    check(target, compile_the_grouped_matmul, rows, hidden, width, dtype)


def compile_the_grouped_matmul(backend, chip, rows, hidden, width, dtype):
    def there_and_back(x, up, down, offsets):
        multiply = functools.partial(grouped_matmul, offsets=offsets, backend=backend)
        return multiply(multiply(x, up), down, transposed=True)

    weights = Shaped((32, width, hidden), dtype)
    program = compile_for(
        chip, there_and_back, Shaped((rows, hidden), jnp.float32), weights, weights, Shaped((33,), jnp.int32)
    )
    assert sum(kernel_calls(program).values()) == 2
    assert not copies_of(program, [weights])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "rows", "shape", "dtype"),
    [
        pytest.param("int8", 2048, (4096, 12288), "bfloat16", id="int8-prefill"),
        pytest.param("mxfp4", 16, (32, 2880, 2880), "bfloat16", id="mxfp4-experts"),
        pytest.param("fp8", 1, (50257, 4096), "bfloat16", id="fp8-head"),
        pytest.param("int4", 16, (4096, 4096), "bfloat16", id="more-int4"),
        pytest.param("awq", 64, (6144, 4096), "float16", id="more-awq"),
        pytest.param("nvfp4", 4096, (16, 1536, 2048), "bfloat16", id="more-nvfp4"),
        pytest.param("int8-of-64-zeros", 32, (576, 1536), "float32", id="more-float32"),
    ],
)
@pytest.mark.exhaustive("more-*-gpu-*", "more-*-mosaic-*", "*-b200", "int8-*-a100", "mxfp4-*-a100", "fp8-*-l4")
def test_the_quantised_matmul(target, name, rows, shape, dtype):
    is_refused = quantized.unsupported(target.split("-")[0], FORMATS[name], jnp.dtype(dtype))
    check(target, compile_the_quantised_matmul, FORMATS[name], rows, shape, "bfloat16" if is_refused else dtype)


def compile_the_quantised_matmul(backend, chip, format, rows, shape, dtype):
    options = {"outputs": shape[-2], "dtype": jnp.dtype(dtype), "backend": backend}

    def multiply(x, packed, index):
        if len(shape) == 3:
            return quantized.grouped_quantized_matmul(x, packed, format, index, **options)
        looked_up = quantized.weight_rows(packed, format, index, shape[1])
        return quantized.quantized_matmul(x, packed, format, **options), looked_up

    packed = quantized.packed_shapes(format, shape)
    index = Shaped((shape[0] + 1 if len(shape) == 3 else 40,), jnp.int32)
    program = compile_for(chip, multiply, Shaped((rows, shape[-1]), jnp.float32), packed, index)
    assert kernel_calls(program) == {"quantized_matmul": 1}
    as_stacks = [Shaped((1, *array.shape), array.dtype) for array in packed.values()]
    assert not copies_of(program, [*packed.values(), *as_stacks])


@pytest.mark.parametrize("target", [*TARGETS, "hopper-h100"])
@pytest.mark.parametrize(
    ("rows", "requests", "heads", "kv_heads", "head_dim", "page_size", "dtype", "window"),
    [
        (16, 1, 32, 32, 64, 64, "bfloat16", None),
        (1, 1, 9, 3, 64, 16, "bfloat16", None),
        (1024, 1, 28, 4, 128, 128, "bfloat16", 512),
        (512, 128, 24, 4, 256, 64, "bfloat16", None),
        (1024, 1, 32, 8, 128, 64, "bfloat16", None),
        (1024, 1, 16, 4, 256, 64, "bfloat16", None),
        (256, 2, 16, 2, 256, 256, "float32", None),
    ],
)
@pytest.mark.exhaustive("*-a100", "*-b200", "*-hopper-*", "16-*-mosaic-*", "*-8-128-*-mosaic-*", "*-float32-*-mosaic-*")
def test_attention(target, rows, requests, heads, kv_heads, head_dim, page_size, dtype, window):
    dtype = "float16" if dtype == "float32" and gpus.is_mosaic(target) else dtype
    check(target, compile_attention, rows, requests, heads, kv_heads, head_dim, page_size, dtype, window)


def compile_attention(backend, chip, rows, requests, heads, kv_heads, head_dim, page_size, dtype, window):
    def layout(table, length):
        return pack_known(table, length, length + 1, rows).attention_layout(table, length)

    width = 2 * kv_heads * head_dim
    arrays = [jax.ShapeDtypeStruct(s, dtype) for s in ((rows, heads, head_dim), (rows, width), (512, page_size, width))]
    abstract_layout = jax.eval_shape(layout, np.zeros((requests, 64), np.int32), np.zeros(requests, np.int32))
    attend = functools.partial(tree_attention, window=window, backend=backend)
    program = compile_for(chip, attend, *arrays, abstract_layout)
    assert kernel_calls(program) == {"tree_attention": 1}
    assert not copies_of(program, arrays[2:])


@pytest.mark.parametrize("target", ["tpu-v6e", "gpu-h100", "mosaic-h100"])
def test_the_default_in_a_callers_shard_map(target):
    check(target, compile_the_default)


def compile_the_default(backend, chip):
    """As if the device were here, and had passed its trials."""
    devices = describe(f"{chip}:2x2" if chip.startswith("v") else f"{chip}:2").devices
    mesh = Mesh(np.array(devices), ("x",))

    def layer(queries, pages, state, table):
        length = table[:, 0]
        forest = pack_known(table, length, length + 1, len(queries))
        mixed = tree_attention(queries, interleave_kv(queries, queries), pages, forest.attention_layout(table, length))
        layout, gate = forest.scan_layout(length, length), mixed[..., 0]
        outputs, records = tree_scan(mixed, mixed, mixed, gate, gate, state, layout)
        return outputs, commit_scan(state, records, forest.end > 0, layout)

    by_head = PartitionSpec(None, "x")
    specs = (by_head, PartitionSpec(None, None, "x"), by_head, PartitionSpec())
    kinds = [
        ((64, 8, 128), "bfloat16"),
        ((99, 64, 2048), "bfloat16"),
        ((4, 8, 128, 128), "float32"),
        ((4, 16), "int32"),
    ]
    arrays = [Shaped(*kind, sharding=NamedSharding(mesh, spec)) for kind, spec in zip(kinds, specs, strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(automatic, "_local_device", lambda platform: devices[0])
        patch.setattr(automatic, "_pick_once", lambda kernel, device: gpus.resolve(backend))
        lowered = jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=by_head)).lower(*arrays)
    assert kernel_calls(lowered.compile().as_text()) == {"tree_attention": 1, "tree_scan": 1, "scan_commit": 1}


@pytest.mark.parametrize("target", [target for target in TARGETS if target.startswith("tpu")])
@pytest.mark.parametrize(
    ("layers", "rows", "width", "page_size", "dtype", "calls"),
    [(36, 512, 2048, 64, "bfloat16", 3), (1, 1, 384, 16, "bfloat16", 1), (2, 1024, 128, 128, "float32", 1)],
)
def test_the_write(target, layers, rows, width, page_size, dtype, calls):
    check(target, compile_the_write, layers, rows, width, page_size, dtype, calls)


def compile_the_write(backend, chip, layers, rows, width, page_size, dtype, calls):
    pages, pending = ([Shaped(shape, dtype)] * layers for shape in ((512, page_size, width), (rows, width)))
    places = [Shaped((rows,), jnp.int32)] * 2
    write = functools.partial(write_pages, backend=backend)
    program = compile_for(chip, write, pages, pending, *places, donate_argnums=0)
    assert kernel_calls(program) == {"page_write": calls}
    assert not copies_of(program, pages[:1])
