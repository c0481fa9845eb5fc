"""The log probabilities of a prompt's own tokens."""

import numpy as np
import pytest
from scipy import special

from forest_jax import Engine, InputError, SamplingParams, load_model
from forest_jax.config.schema import parse
from tests.tiny import NaiveModel, random_prompts, token_ids, write_checkpoint

PROMPTS = [*random_prompts(4, longest=50), [7], [7, 8], list(range(17))]  # the last leaves one token after a chunk


def assert_scored(result, prompt, naive, top, positions=None):
    assert len(result.prompt_logprobs) == len(prompt)
    assert result.prompt_logprobs[0] is None
    for position in positions or range(1, len(prompt)):
        expected = special.log_softmax(naive.logits(prompt[:position]))
        entry = result.prompt_logprobs[position]
        assert entry.logprob == pytest.approx(expected[prompt[position]], abs=2e-4)
        assert [token for token, _ in entry.top] == np.argsort(-expected)[:top].tolist()


@pytest.mark.parametrize("max_tokens", [0, 9])
def test_in_chunks_beside_other_requests_and_past_the_prefix_cache(engine, naive, max_tokens):
    unscored = engine.generate(PROMPTS, SamplingParams(max_tokens=9))
    assert {result.prompt_logprobs for result in unscored} == {None}
    scoring = SamplingParams(prompt_logprobs=3, max_tokens=max_tokens)
    other, *results = engine.generate([[1], *PROMPTS], [None, *[scoring] * len(PROMPTS)])
    assert other.token_ids == naive.greedy([1], 24)
    assert token_ids(results) == [tokens[:max_tokens] for tokens in token_ids(unscored)]
    assert {result.finish_reason for result in results} == {"length"}
    for result, prompt in zip(results, PROMPTS, strict=True):
        assert_scored(result, prompt, naive, top=3)


def test_a_preempted_request_keeps_its_scores_and_the_first_update_has_them(plain, naive):
    prompt = list(range(100, 150))
    plain.submit(prompt, SamplingParams(prompt_logprobs=0, max_tokens=3))
    updates = plain.step() + plain.step()
    scheduler = plain._engine.core.scheduler
    scheduler.preempt(scheduler.running[0])
    while plain.unfinished:
        updates += plain.step()
    assert [update.prompt_logprobs is not None for update in updates] == [True, False, False]
    assert_scored(updates[0], prompt, naive, top=0)
    assert updates[-1].result.prompt_logprobs == updates[0].prompt_logprobs


def test_a_chunk_of_several_blocks_that_fills_the_context(tmp_path):
    folder = write_checkpoint(tmp_path, max_position_embeddings=300)
    prompt = np.random.default_rng(0).integers(0, 256, 300).tolist()
    engine = Engine(load_model(folder), {"engine": {"prefill_chunk": 300}})
    (result,) = engine.generate([prompt], SamplingParams(prompt_logprobs=1, max_tokens=0))
    assert_scored(result, prompt, NaiveModel(folder), top=1, positions=[1, 128, 129, 256, 257, 299])


def test_scores_that_are_no_numbers_fail_the_request(tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][9] = np.nan

    engine = Engine(
        load_model(write_checkpoint(tmp_path, edit=spoil)), {"engine": {"page_size": 4, "prefill_chunk": 16}}
    )
    spoilt, sound = engine.generate([[1, 9, 3], [1, 2, 3]], SamplingParams(prompt_logprobs=0, max_tokens=0))
    assert "NaN or infinite" in spoilt.error
    assert sound.finish_reason == "length"


def test_no_tokens_without_scores_is_refused():
    with pytest.raises(InputError, match="max_tokens: must be at least 1, unless prompt_logprobs"):
        parse(SamplingParams, {"max_tokens": 0})
