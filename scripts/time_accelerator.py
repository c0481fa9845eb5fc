"""Times the attention kernel, and whole rounds of a Qwen3-8B with random weights, on a GPU or TPU. No download."""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import jax
import jax.numpy as jnp
import numpy as np

from forest_jax import Engine, SamplingParams
from forest_jax.config import MeshConfig
from forest_jax.engine.mesh import pick_mesh
from forest_jax.engine.trial import run_trial, stage_milliseconds
from forest_jax.forest.packing import pack_known
from forest_jax.forest.shards import WHOLE
from forest_jax.models.backends import Needs, select_backends
from forest_jax.models.decoder import Decoder
from forest_jax.models.families import parse_architecture
from forest_jax.models.layers import Builder
from forest_jax.models.model import Model, ModelInfo
from forest_jax.models.weights import WeightSpec
from pallas_kernels.tree_attention import TreeLayout, tree_attention

LAYERS, PAGE_SIZE, DTYPE = 12, 64, jnp.dtype("bfloat16")
QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
# Requests, rows of each, and context.
ATTENTION_LOADS = [
    (1, 1, 2048),
    (1, 16, 2048),
    (1, 64, 2048),
    (1, 16, 16384),
    (16, 8, 1024),
    (128, 1, 1024),
    (128, 4, 1024),
]


def median_seconds(run: Callable[[], jax.Array]) -> float:
    """Of one call, when ten are queued back to back."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready([run() for _ in range(10)])
        times.append((time.perf_counter() - start) / 10)
    return statistics.median(times[1:])


@functools.partial(jax.jit, static_argnums=0)
def attend(
    backend: str, queries: jax.Array, pending: jax.Array, caches: list[jax.Array], layout: TreeLayout
) -> jax.Array:
    """Each layer has its own cache and waits for the one before, as in a model."""
    for pages in caches:
        queries = tree_attention(queries, pending, pages, layout, backend=backend)
    return queries


def time_attention(requests: int, rows: int, context: int) -> None:
    """32 query heads over 8 KV heads of size 128."""
    page_count, keys = requests * context // PAGE_SIZE, iter(jax.random.split(jax.random.key(0), LAYERS + 2))
    shapes = [(requests * rows, 32, 128), (requests * rows, 2048), *[(page_count, PAGE_SIZE, 2048)] * LAYERS]
    queries, pending, *caches = (jax.random.normal(next(keys), shape, DTYPE) for shape in shapes)
    table = jnp.asarray(np.random.default_rng(0).permutation(page_count).reshape(requests, -1), jnp.int32)
    length = jnp.full(requests, context)
    layout = pack_known(table, length, length + rows, requests * rows).attention_layout(table, length)
    kernel, xla = (
        median_seconds(functools.partial(attend, backend, queries, pending, caches, layout)) / LAYERS
        for backend in (jax.default_backend(), "reference")
    )
    bandwidth = caches[0].nbytes / kernel / 1e9
    print(
        f"{requests} x {rows} rows, context {context}: {kernel * 1e6:.0f} us, {bandwidth:.0f} GB/s",
        f"(XLA: {xla * 1e6:.0f} us)",
    )


def random_model() -> Model:
    """Random weights accept nothing meaningful, so only times can be read from this model."""
    architecture, keys = parse_architecture(QWEN3_8B, "random"), iter(jax.random.split(jax.random.key(0), 999))

    def fetch(spec: WeightSpec) -> jax.Array:
        return jax.random.normal(next(keys), spec.shape, spec.dtype) * 0.02 + (len(spec.shape) == 1)

    backends = select_backends(Needs(architecture, DTYPE, PAGE_SIZE, 1), jax.devices()[0], {})
    decoder = Decoder(Builder(fetch, architecture, DTYPE, backends, WHOLE))
    return Model(ModelInfo("random", architecture, None, frozenset()), decoder, pick_mesh(MeshConfig()))


def time_rounds(model: Model, requests: int, budget: int) -> None:
    """Stage by stage, with the retrieval drafter, after prompts of 512 tokens."""
    config = {"drafter": {"kind": "retrieval" if budget else "none"}, "forest": {"budget": budget}}
    engine = Engine(model, config | {"engine": {"max_concurrency": requests, "max_context": 1024}})
    prompts = np.random.default_rng(0).integers(0, 1000, (requests, 512)).tolist()
    params = SamplingParams(max_tokens=96)
    run_trial(engine, prompts, params)
    stages = stage_milliseconds(engine, prompts, params)
    trial = run_trial(engine, prompts, params)
    print(f"{requests} requests, budget {budget}, ms:", ", ".join(f"{name} {ms:.2f}" for name, ms in stages.items()))
    print(
        f"  {trial.tokens / trial.seconds:.0f} tokens/s at {trial.tokens_per_round:.2f} a round;",
        engine.report()["backends"],
    )


if __name__ == "__main__":
    if jax.default_backend() == "cpu":
        sys.exit("this script needs a GPU or TPU; on a CPU use scripts/bench.py")
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)
    for load in ATTENTION_LOADS:
        time_attention(*load)
    target = random_model()
    for requests, budget in [(1, 0), (1, 31)]:
        time_rounds(target, requests, budget)
