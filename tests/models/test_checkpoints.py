"""The ways in which the same weights can be stored, and what is refused before any of them is read."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from forest_jax import InputError, load_model
from forest_jax.models.loading.tensors import Stored
from forest_jax.models.model import inspect_model
from tests.random_models import CONFIGS, random_tensors, write_model
from tests.tiny import byte_tokenizer

BLOCK = (8, 20)  # cuts through heads, shards and the halves of a stacked expert, and leaves remainders
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(BLOCK)}
HYBRID = CONFIGS["hybrid"]


def stack_experts(tensors):
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for layer in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
        matrices = {
            kind: np.stack(
                [tensors[name] for e in range(8) if (name := f"{layer}.experts.{e}.{kind}_proj.weight") in tensors]
                or [0]
            )
            for kind in ("gate", "up", "down")
        }
        gated = matrices["gate"].ndim == 3
        up = np.concatenate([matrices["gate"], matrices["up"]], axis=1) if gated else matrices["up"]
        stacked |= {f"{layer}.experts.{'gate_' * gated}up_proj": up, f"{layer}.experts.down_proj": matrices["down"]}
    return stacked


def assert_same_weights(first, second, **options):
    models = [load_model(folder, "float32", **options).decoder for folder in (first, second)]
    for ours, theirs in zip(*map(jax.tree.leaves, models), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", ["moe", "mamba"])
def test_stacked_experts_equal_split_ones(name, tmp_path):
    stacked = stack_experts(random_tensors(CONFIGS[name]))
    assert_same_weights(write_model(tmp_path / "a", CONFIGS[name]), write_model(tmp_path / "b", CONFIGS[name], stacked))


@pytest.mark.parametrize(
    "rename",
    [lambda name: name.removeprefix("model."), lambda name: name.replace("model.embed_tokens", "lm_head")],
    ids=["without_its_head", "under_the_heads_name"],
)
def test_other_names_that_transformers_loads(tmp_path, rename):
    config = CONFIGS["dense"] | {"tie_word_embeddings": True}
    tensors = random_tensors(config)
    renamed = {rename(name): tensor for name, tensor in tensors.items()}
    assert_same_weights(write_model(tmp_path / "usual", config, tensors), write_model(tmp_path / "b", config, renamed))


def test_the_vision_tower_and_the_built_in_drafter_are_left_alone(tmp_path):
    extra = dict.fromkeys(["mtp.fc.weight", "model.visual.blocks.0.attn.qkv.weight"], np.zeros(3, np.int8))
    assert_same_weights(
        write_model(tmp_path / "a", HYBRID), write_model(tmp_path / "b", HYBRID, random_tensors(HYBRID) | extra)
    )


def test_a_nested_config_stops_at_the_end_of_a_turn_and_of_a_document(tmp_path):
    text = HYBRID | {"model_type": "qwen3_5_text", "eos_token_id": 7, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": True})
    )
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "!"}))
    info = inspect_model(str(tmp_path))
    assert info.eos_ids == {7, byte_tokenizer().token_to_id("!")}
    assert info.architecture.tied_head


OUTPUT = "model.layers.1.self_attn.o_proj.weight"
AS_FP8 = {OUTPUT: np.zeros((32, 64), jnp.float8_e4m3fn)}


@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"layer_types": ["linear_attention", "hyena"]}, {}, "unsupported layer type 'hyena'"),
        (CONFIGS["mamba"] | {"hybrid_override_pattern": "M*X"}, {}, "unsupported layer type 'X'"),
        (CONFIGS["mamba"] | {"mlp_hidden_act": "gelu"}, {}, "mlp_hidden_act='gelu'"),
        ({"output_gate_type": "sigmoid"}, {}, "output_gate_type='sigmoid'"),
        ({"linear_num_key_heads": 3}, {}, "linear_num_key_heads 3 does not divide linear_num_value_heads 8"),
        ({"linear_conv_kernel_dim": 1}, {}, "linear_conv_kernel_dim must be an integer from 2"),
        ({"num_experts_per_tok": 9}, {}, "num_experts_per_tok 9 is more than the 8 experts"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quant_method='hqq'; supported: FP8"),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, {}, "fmt='e5m2'"),
        ({"quantization_config": FP8 | {"weight_block_size": [8]}}, {}, "weight_block_size=[8]"),
        ({}, AS_FP8, "config.json has no quantization_config"),
        ({"quantization_config": FP8}, AS_FP8, f"it has no {OUTPUT}_scale_inv"),
        ({"quantization_config": FP8}, AS_FP8 | {f"{OUTPUT}_scale_inv": np.ones((4, 3))}, "implies floats(4, 4)"),
        ({"quantization_config": FP8}, {f"{OUTPUT}_scale_inv": np.ones((4, 4))}, f"unknown tensor {OUTPUT}_scale_inv"),
        ({}, {OUTPUT: np.zeros((32, 64), np.int8)}, "unsupported type I8"),
        (
            {"tie_word_embeddings": True},
            {"model.layers.0.linear_attn.D": np.ones(8)},
            "unknown tensor model.layers.0.linear_attn.D",
        ),
        ({}, {"model.layers.0.mlp.experts.down_proj": np.ones((8, 32, 12))}, "has both tensor"),
        ({"num_experts": 7}, {}, "unknown tensor model.layers.0.mlp.experts.7.down_proj.weight and 5 more"),
    ],
)
def test_refusals_come_before_any_weight_is_read(options, tensors, message, tmp_path, monkeypatch):
    monkeypatch.delattr(Stored, "read")
    with pytest.raises(InputError, match=re.escape(message)):
        load_model(write_model(tmp_path, HYBRID | options, random_tensors(HYBRID) | tensors))
