"""Whole rounds of a model with Qwen3-8B's shape and random weights, from which only times can be read."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from forest_jax.config import MeshConfig, SamplingParams
from forest_jax.engine.devices import spare_memory
from forest_jax.engine.engine import Engine
from forest_jax.engine.mesh import pick_mesh
from forest_jax.engine.state import size_in_bytes
from forest_jax.engine.trial import run_trial, stage_milliseconds
from forest_jax.forest.shards import WHOLE
from forest_jax.models.backends import Needs, select_backends
from forest_jax.models.decoder import Decoder
from forest_jax.models.families import parse_architecture
from forest_jax.models.layers import Builder
from forest_jax.models.model import Model, ModelInfo
from forest_jax.models.weights import WeightSpec

_DTYPE = jnp.dtype("bfloat16")
_QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
_QWEN3_8B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
_SMALL = _QWEN3_8B | {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}
_LAYER_BYTES, _OTHER_BYTES = 390e6, 5e9  # the latter for the tables, and for making them
_PROMPT = 256


def time_rounds(*, small: bool) -> dict[str, Any]:
    """One request, with and without 31 retrieved candidates. A small device gets the layers that it holds."""
    device, config = jax.devices()[0], _SMALL
    if not small:
        layers = int(np.clip((spare_memory([device]) - _OTHER_BYTES) // _LAYER_BYTES, 1, 36))
        config = _QWEN3_8B | {"num_hidden_layers": layers}
    model, params, rows = _random_model(config, device), SamplingParams(max_tokens=48), []
    streamed = size_in_bytes(model.decoder) - size_in_bytes(model.decoder.embedding)
    prompts = np.random.default_rng(0).integers(1000, size=(1, _PROMPT)).tolist()
    for kind, budget in (("none", 0), ("retrieval", 31)):
        sizes = {"max_context": 2 * _PROMPT, "prefill_chunk": 64}
        engine = Engine(model, {"drafter": {"kind": kind}, "forest": {"budget": budget}, "engine": sizes})
        trial, stages = run_trial(engine, prompts, params), stage_milliseconds(engine, prompts, params)
        span = trial.spans[0]
        rows.append(
            {
                "rows": 1 + budget,
                "milliseconds": 1e3 * (span.end - span.first) / max(trial.results[0].rounds - 1, 1),
                "stage_milliseconds": stages,
                "gigabytes_per_second": streamed / stages["verify"] / 1e6,
            }
        )
    return {"model": config, "backends": model.decoder.backends.in_use, "results": rows}


def _random_model(config: dict[str, Any], device: jax.Device) -> Model:
    architecture, seeds = parse_architecture(config, "random"), itertools.count()

    def fetch(spec: WeightSpec) -> jax.Array:
        if spec.form == "packed":
            random = np.random.default_rng(next(seeds))
            return jnp.asarray(spec.assemble(lambda _, rows, __: random.normal(0, 0.02, (len(rows), spec.shape[1])), 0))
        return jax.random.normal(jax.random.key(next(seeds)), spec.shape, spec.dtype) * 0.02 + (len(spec.shape) == 1)

    backends = select_backends(Needs(architecture, _DTYPE, 64, 1), device, {})
    decoder = Decoder(Builder(fetch, architecture, _DTYPE, backends, WHOLE))
    return Model(ModelInfo("random", architecture, None, frozenset()), decoder, pick_mesh(MeshConfig()))
