"""Real compiles for TPUs and GPUs that this machine does not have. `make test-accelerators` runs them."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from forest_jax import Capacity
from forest_jax.drafters.beam import Beam
from forest_jax.drafters.lm import LMDrafter
from forest_jax.drafters.retrieval import RetrievalDrafter
from forest_jax.engine.runner import build_schedule, initial_state
from forest_jax.flat import Flat
from forest_jax.forest.packing import pack_known
from forest_jax.models.architecture import parse_architecture
from forest_jax.models.backends import Backends
from forest_jax.models.checkpoint import abstract_decoder
from forest_jax.round import Models, Shape, run_round
from pallas_kernels.tree_attention import tree_attention
from tests.accelerators.topologies import GPUS, compile_only_device

# libtpu asks a cloud metadata server at load unless these are set.
OFFLINE = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "localhost", "JAX_PLATFORMS": "cpu"}
pytestmark = pytest.mark.skipif(not OFFLINE.items() <= os.environ.items(), reason="run by `make test-accelerators`")
CHIPS = ["v5e", "v6e", "a100", "h100"]
BFLOAT16 = jnp.dtype("bfloat16")


def compile_for(chip, function, *arguments, **options):
    mesh = Mesh(np.array([compile_only_device(chip)]), ("x",))
    placed = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, PartitionSpec())),
        arguments,
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, **options).lower(*placed).compile().as_text()


def kernel_calls(chip, program):
    target = "triton" if chip in GPUS else "tpu_custom_call"
    return len(re.findall(rf'custom_call_target="[^"]*{target}[^"]*".*tree_attention', program))


def qwen3(chip, hidden, mlp, heads):
    """Two layers of a Qwen3 model: more would only repeat them."""
    config = {"model_type": "qwen3", "vocab_size": 151936, "num_hidden_layers": 2, "num_key_value_heads": 8}
    config |= {"hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads}
    backends = Backends("gpu" if chip in GPUS else "tpu", "xla")
    return abstract_decoder(parse_architecture(config, "qwen3"), BFLOAT16, backends)


@pytest.mark.parametrize(
    ("chip", "kind", "shape", "calls"),
    [
        *(pytest.param(chip, "lm", Shape(32, 160, 128), 6, id=f"lm-{chip}") for chip in CHIPS),
        *(pytest.param(chip, "retrieval", Shape(128, 512, 384), 2, id=f"retrieval-{chip}") for chip in ("v5e", "h100")),
        *(pytest.param(chip, "none", Shape(8, 1024), 2, id=f"prefill-{chip}") for chip in ("v5e", "h100")),
    ],
)
def test_a_whole_round(chip, kind, shape, calls):
    beam = Beam(depth=6, width=4, children=4, sharpness=1.0, stop_below=0.1)
    drafters = {
        "lm": LMDrafter(qwen3(chip, 1024, 3072, 16), beam, 151669),
        "retrieval": RetrievalDrafter(beam, 151669, max_ngram=8, successors=8),
        "none": None,
    }
    models = Models(Flat(qwen3(chip, 4096, 12288, 32)), Flat(drafters[kind]), 151669)
    capacity = Capacity(slots=shape.requests, max_context=4096, pages=1111, page_size=64)
    state = jax.eval_shape(lambda models: initial_state(models, capacity), models)

    def whole_round(models, state, schedule):
        return run_round(models, state, state.slots.gather(schedule), shape)

    program = compile_for(
        chip, whole_round, models, state, build_schedule([], shape.requests, capacity), donate_argnums=1
    )
    assert kernel_calls(chip, program) == calls
    assert not re.findall(r"\[1111,64,2048\]\S* copy\(", program), "a cache is copied"


@pytest.mark.parametrize("chip", [*CHIPS, "l4"])  # an L4 has the least shared memory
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
def test_the_kernel_at_other_sizes(chip, rows, requests, heads, kv_heads, head_dim, page_size, dtype, window):
    def layout(table, length):
        return pack_known(table, length, length + 1, rows).attention_layout(table, length)

    width = 2 * kv_heads * head_dim
    arrays = [jax.ShapeDtypeStruct(s, dtype) for s in ((rows, heads, head_dim), (rows, width), (512, page_size, width))]
    abstract_layout = jax.eval_shape(layout, np.zeros((requests, 64), np.int32), np.zeros(requests, np.int32))
    attend = functools.partial(tree_attention, window=window, backend="gpu" if chip in GPUS else "tpu")
    assert kernel_calls(chip, compile_for(chip, attend, *arrays, abstract_layout)) == 1
