"""Tiny checkpoints that transformers saved, with every parameter random."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from forest_jax import Capacity, Engine, SamplingParams, load_model
from forest_jax.forest.packing import pack_known
from forest_jax.models.cache import Layout
from forest_jax.models.model import inspect_model
from forest_jax.models.tokenization.chat_template import render_chat
from tests.models.oracle import FAMILIES, TOKENS, greedy, our_logits, save, their_logits, torch, transformers

KERNELS = [{}, {"attention": "reference", "matmul": "xla", "experts": "reference"}]


@pytest.mark.parametrize("kernels", KERNELS, ids=["auto", "xla"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.exhaustive("m*-xla", "granite*-xla", "smollm3-xla", "gemma3*-xla", "*-unified-*", "*-yarn-*", "phi3-*")
def test_logits(family, kernels, tmp_path):
    expected = their_logits(save(family, tmp_path))
    np.testing.assert_allclose(our_logits(load_model(tmp_path, "float32", **kernels)), expected, atol=1e-4)


@pytest.mark.parametrize("kernels", KERNELS, ids=["auto", "xla"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("float16", 0.004)])
def test_sharded_files_in_16_bits(dtype, tolerance, kernels, tmp_path):
    expected = their_logits(save("qwen3", tmp_path, getattr(torch, dtype), max_shard_size="30KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = load_model(tmp_path, **kernels)
    assert model.decoder.dtype == dtype
    assert np.linalg.norm(our_logits(model) - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("kernels", KERNELS, ids=["auto", "xla"])
def test_a_hybrid_with_experts_in_bfloat16(kernels, tmp_path):
    """Every row uses every expert, so that rounding cannot change the routing."""
    expected = their_logits(save("qwen3.5-moe", tmp_path, torch.bfloat16, {"num_experts_per_tok": 8}))
    found = our_logits(load_model(tmp_path, "bfloat16", **kernels))
    assert np.linalg.norm(found - expected) < 0.04 * np.linalg.norm(expected)


def test_rope_settings_in_their_older_place(tmp_path):
    expected = their_logits(save("llama3", tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(our_logits(load_model(tmp_path)), expected, atol=1e-4)


def rewrite(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_saved_buffers_and_unused_weights_are_left_out(family, tmp_path):
    expected = their_logits(oracle := save(family, tmp_path))
    prefix = "model.language_model" if family == "gemma4" else "model"
    names = [f"layers.1.self_attn.rotary_emb.{name}" for name in ("cos_cached", "sin_cached", "inv_freq")]
    names += ["rotary_emb.original_inv_freq", "position_ids", "layers.0.mlp.down_proj._extra_state"]
    names += ["freqs_cis", "rope.freqs", "layers.0.self_attn.bias", "layers.0.self_attn.masked_bias"]
    if family == "gemma4":
        names += ["layers.3.self_attn.k_proj.weight", "layers.2.self_attn.k_norm.weight"]
    names = [f"{prefix}.{name}" for name in names]
    names += ["v_head.summary.weight", "value_head.weight", "score.weight", "medusa_head.0.0.linear.weight"]
    rewrite(tmp_path, lambda tensors: tensors.update({name: np.zeros(2, np.uint8) for name in names}))
    np.testing.assert_allclose(their_logits(type(oracle).from_pretrained(tmp_path)), expected, atol=1e-4)
    np.testing.assert_allclose(our_logits(load_model(tmp_path)), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "mixtral", "granite-moe"])
@pytest.mark.exhaustive("m*", "granite-moe")
def test_tensors_under_the_names_that_transformers_uses_in_memory(family, tmp_path):
    expected = their_logits(save(family, tmp_path, save_original_format=False))
    np.testing.assert_allclose(our_logits(load_model(tmp_path)), expected, atol=1e-4)


def test_gpt_oss_with_experts_in_mxfp4(tmp_path):
    oracle = save("gpt-oss", tmp_path, changes={"hidden_size": 64, "intermediate_size": 32})
    unpack = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    random = np.random.default_rng(0)

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
            scales = random.integers(122, 125, blocks.shape[:-1], np.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            oracle.get_parameter(name).data = unpack(torch.tensor(blocks), torch.tensor(scales)).float()

    rewrite(tmp_path, quantise)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    np.testing.assert_allclose(our_logits(load_model(tmp_path, "float32")), their_logits(oracle), atol=2e-4)


def test_a_stored_head_that_contradicts_the_config(tmp_path):
    save("qwen2", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    np.testing.assert_allclose(our_logits(load_model(tmp_path)), expected, atol=1e-4)


def test_a_sliding_window_holds_through_drafting_and_verifying(tmp_path):
    oracle, prompt = save("qwen3-window-biases", tmp_path), TOKENS[:9].tolist()
    expected = greedy(oracle, prompt, 33)
    drafter = {"kind": "lm", "model": str(tmp_path), "depth": 7, "width": 2, "sharpness": 1000}
    engine = Engine(load_model(tmp_path), {"forest": {"budget": 15}, "drafter": drafter, "engine": {"page_size": 4}})
    (result,) = engine.generate([prompt], SamplingParams(max_tokens=33))
    assert result.token_ids == expected
    assert result.rounds == 1 + 32 // 8  # a model that drafts for itself is accepted to full depth


def test_chat_templates_render_as_in_transformers(tiny, tmp_path):
    template = """{{ bos_token }}
    {% for message in messages %}
        {% if message.role == 'skip' %}{% continue %}{% endif %}
        {% generation %}{{ message | tojson }}{% endgeneration %}
        {{ message.content | trim }} {{ {'b': 1, 'a': '<é>'} | tojson(indent=1) }}
    {% endfor %}
    {% if tools is not none %}tools{% endif %}
    {% if add_generation_prompt and enable_thinking is false %}<think></think>{{ strftime_now('%Y') }}{% endif %}
"""
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"), bos_token="<s>")
    theirs.chat_template = template
    theirs.save_pretrained(tmp_path)
    messages = [{"role": "user", "content": " {{ 1 + 1 }} <b>é"}, {"role": "skip", "content": ""}]
    options = {"add_generation_prompt": True, "enable_thinking": False}
    assert render_chat(template, messages, options | {"bos_token": "<s>"}) == theirs.apply_chat_template(
        messages, tokenize=False, **options
    )
    ours = inspect_model(str(tmp_path)).tokenizer.encode_chat(messages, {"enable_thinking": False})
    assert ours == theirs.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "granite"])
@pytest.mark.exhaustive("g*")
def test_taps_are_the_hidden_states_of_transformers(family, tmp_path):
    """All but its last, which it has passed through the final norm."""
    oracle, zero = save(family, tmp_path), jax.numpy.zeros(1, np.int32)
    expected = oracle(torch.tensor(TOKENS)[None], output_hidden_states=True).hidden_states[:-1]
    decoder, layout = (
        load_model(tmp_path).decoder,
        Layout.of(pack_known(TOKENS[None], zero, zero + 40, 40), zero[None], zero, zero),
    )
    streams, _ = decoder.streams(TOKENS, layout, decoder.empty_cache(Capacity(1, 64, 1, 64)))
    np.testing.assert_allclose(streams[:-1], torch.cat(expected).detach(), atol=1e-4)
