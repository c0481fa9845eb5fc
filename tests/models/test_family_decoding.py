"""Trees, pages, the prefix cache and meshes on the families with windows, caps, sinks and shared KV."""

import functools

import jax
import numpy as np
import pytest
from scipy import special

from forest_jax import Engine, SamplingParams, load_model
from tests.models.oracle import TOKENS, greedy, prefill, save, their_logits
from tests.tiny import tokens_per_round

# They are longer than a chunk and than LongRoPE's original context, and the answers run through seven windows.
PROMPTS = [TOKENS[:19].tolist(), TOKENS[19:29].tolist()]
PARAMS = SamplingParams(max_tokens=36, logprobs=0)
FAMILIES = ["qwen3-yarn", "smollm3", "granite", "granite-moe", "mistral", "ministral", "mistral3", "mixtral"]
FAMILIES += ["gemma2", "gemma3", "gemma4", "gemma4-moe", "gemma4-unified", "gpt-oss", "glm4-moe", "phi3", "phi4-mini"]


def answer(oracle, prompt):
    tokens = greedy(oracle, prompt, PARAMS.max_tokens)
    logits = their_logits(oracle, prompt + tokens[:-1])[len(prompt) - 1 :]
    return tokens, special.log_softmax(logits, axis=1).max(1)


def check(results, answers):
    """A random model may repeat itself, and then only the probabilities show a wrong key."""
    for result, (tokens, logprobs) in zip(results, answers, strict=True):
        assert result.token_ids == tokens
        np.testing.assert_allclose([token.logprob for token in result.logprobs], logprobs, atol=2e-4)
    assert tokens_per_round(results) > 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's folder, that of a drafter which is often right, and the answers of transformers."""

    def make(family):
        target, drafter = (tmp_path_factory.mktemp(family) for _ in range(2))
        oracle = save(family, target)
        save(family, drafter, noise=0.02)
        return str(target), str(drafter), [answer(oracle, prompt) for prompt in PROMPTS]

    return functools.cache(make)


def engine_of(target, drafter, tensor=1, **engine):
    config = {
        "target": {"model": target},
        "drafter": {"kind": "lm", "model": drafter, "depth": 7, "width": 2, "children": 2, "stop_below": 0},
        "forest": {"budget": 14},
        "engine": {"max_concurrency": 1, "max_context": 64, "page_size": 4, "prefill_chunk": 16} | engine,
    }
    return Engine.from_config(config, mesh=jax.sharding.Mesh(np.array(jax.devices()[:tensor]), ("tensor",)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.exhaustive(*(family for family in FAMILIES if family != "gpt-oss"))
def test_greedy_tokens_under_trees(saved, family):
    target, drafter, expected = saved(family)
    check(engine_of(target, drafter).generate(PROMPTS, PARAMS), expected)


@pytest.mark.optimised
@pytest.mark.parametrize("family", ["granite-moe", "mixtral", "qwen3-moe", "smollm3"])
@pytest.mark.exhaustive("mixtral", "qwen3-moe", "smollm3")
def test_a_row_is_the_same_to_the_bit_among_any_number_of_rows(tmp_path, family):
    """In 16 bits, a difference in a sum's last bit grows until it flips a token."""
    experts = {"num_experts" if family == "qwen3-moe" else "num_local_experts": 32, "num_experts_per_tok": 8}
    save(
        family,
        tmp_path,
        changes={"num_hidden_layers": 2, "hidden_size": 384} | ({} if family == "smollm3" else experts),
    )
    decoder = load_model(tmp_path, "float32", attention="native", matmul="native").decoder
    *fewer, most = (prefill(decoder, TOKENS[:rows], rows)[0] for rows in (1, 16, 40))
    for logits in fewer:
        np.testing.assert_array_equal(logits, most[: len(logits)])


@pytest.mark.parametrize("family", ["gemma4", "gemma4-moe", "gemma2", "gpt-oss", "phi3", "glm4-moe"])
@pytest.mark.exhaustive("*-*", "gemma2", "phi3")
def test_on_a_mesh_with_the_prefix_cache(saved, family):
    target, drafter, expected = saved(family)
    engine = engine_of(target, drafter, tensor=2, prefix_cache=True)
    (first,), (again,) = (engine.generate(PROMPTS[:1], PARAMS) for _ in range(2))
    check([first, again], expected[:1] * 2)
    assert again.cached_tokens == 16
