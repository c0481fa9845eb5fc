"""Tiny checkpoints that transformers saved, with every parameter random."""

import json
import shutil

import jax
import numpy as np
import pytest

from forest_jax import Capacity, Engine, SamplingParams, load_model
from forest_jax.forest.packing import pack_known
from forest_jax.models.chat_template import render_chat
from forest_jax.models.model import inspect_model

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "llama-biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3, "head_dim": 16}),
    "qwen2": ("Qwen2", {}),
    "qwen2-window": ("Qwen2", WINDOW),
    "qwen3": ("Qwen3", {"head_dim": 24, "rms_norm_eps": 1e-2}),
    "qwen3-window-biases": ("Qwen3", {"head_dim": 8, "attention_bias": True, **WINDOW}),
}
TOKENS = np.random.default_rng(0).integers(0, 99, 40)


def save(family, folder, dtype=torch.float32, **saving):
    name, options = FAMILIES[family]
    sizes = {"vocab_size": 99, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 64, "eos_token_id": None}
    model = getattr(transformers, f"{name}ForCausalLM")(getattr(transformers, f"{name}Config")(**sizes | options))
    torch.manual_seed(0)
    for parameter_name, parameter in model.named_parameters():
        parameter.data = (torch.randn_like(parameter) * 0.2 + ("norm" in parameter_name)).to(dtype)
    model.save_pretrained(folder, **saving)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def our_logits(model):
    @jax.jit
    def forward(decoder, text):
        zero = np.zeros(1, np.int32)
        forest = pack_known(text[None], zero, zero + len(text), len(text))
        cache = decoder.empty_cache(Capacity(1, 64, 1, 64))
        hidden, _ = decoder(forest.token, forest.attention_layout(zero[None], zero), cache)
        return decoder.logits(hidden, forest.offsets[-1], 99)

    return np.asarray(forward(model.decoder, TOKENS))


def their_logits(model):
    return model(torch.tensor(TOKENS)[None]).logits[0].detach().numpy()


@pytest.mark.parametrize("kernels", [{}, {"attention": "reference", "matmul": "xla"}], ids=["auto", "xla"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits(family, kernels, tmp_path):
    expected = their_logits(save(family, tmp_path))
    np.testing.assert_allclose(our_logits(load_model(tmp_path, "float32", **kernels)), expected, atol=1e-4)


@pytest.mark.parametrize("kernels", [{}, {"attention": "reference", "matmul": "xla"}], ids=["auto", "xla"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("float16", 0.004)])
def test_sharded_files_in_16_bits(dtype, tolerance, kernels, tmp_path):
    expected = their_logits(save("qwen3", tmp_path, getattr(torch, dtype), max_shard_size="30KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = load_model(tmp_path, **kernels)
    assert model.decoder.dtype == dtype
    assert np.linalg.norm(our_logits(model) - expected) < tolerance * np.linalg.norm(expected)


def test_rope_settings_in_their_older_place(tmp_path):
    expected = their_logits(save("llama3", tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(our_logits(load_model(tmp_path)), expected, atol=1e-4)


def test_a_stored_head_that_contradicts_the_config(tmp_path):
    save("qwen2", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    np.testing.assert_allclose(our_logits(load_model(tmp_path)), expected, atol=1e-4)


def test_a_sliding_window_holds_through_drafting_and_verifying(tmp_path):
    oracle, prompt = save("qwen3-window-biases", tmp_path), TOKENS[:9].tolist()
    expected = oracle.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=33)[0, 9:].tolist()
    drafter = {"kind": "lm", "model": str(tmp_path), "depth": 7, "width": 2, "sharpness": 1000}
    engine = Engine(load_model(tmp_path), {"drafter": drafter, "engine": {"page_size": 4}})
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
