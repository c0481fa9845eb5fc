"""`logit_bias` and `min_tokens` give the tokens of a naive loop, and drafters follow them."""

import jax
import numpy as np
import pytest
from scipy import special

from forest_jax import Engine, SamplingParams, load_model
from forest_jax.drafters import vocabulary
from forest_jax.drafters.eagle import specblock
from forest_jax.drafters.lm import mapped_drafter
from forest_jax.engine.detokenizer import Detokenizer
from tests.drafters.block_models import write_drafter
from tests.drafters.eagle_models import write_eagle
from tests.drafters.test_other_tokenizer import renumbered  # noqa: F401
from tests.random_models import CONFIGS, write_model
from tests.tiny import byte_tokenizer, random_prompts, token_ids, tokens_per_round

PROMPTS = random_prompts(4, seed=3)
BIASES = dict(enumerate(np.random.default_rng(0).uniform(-4, 4, 256).tolist()))
STOPS = list(range(0, 256, 4))


def naive_loop(naive, prompt, params):
    output = []
    while len(output) < params.max_tokens and not {*output} & {*params.stop_token_ids}:
        logits = naive.logits([*prompt, *output])
        logits[list(params.logit_bias)] += list(params.logit_bias.values())
        if len(output) < params.min_tokens:
            logits[list(params.stop_token_ids)] = -np.inf
        output.append(int(logits.argmax()))
    return output


def settings(**keys):
    """The first stops as soon as it may, whatever depth of a tree that falls on."""
    keys |= {"max_tokens": 24, "stop_token_ids": STOPS}
    return [
        SamplingParams(logit_bias={STOPS[-1]: 100}, min_tokens=9, **keys),
        SamplingParams(logit_bias=BIASES, min_tokens=20, **keys),
        SamplingParams(min_tokens=24, **keys),
        SamplingParams(**keys),
    ]


def test_trees_give_the_tokens_of_a_naive_loop_and_are_still_accepted(engine, naive):
    results = engine.generate(PROMPTS, settings())
    assert token_ids(results) == [naive_loop(naive, *pair) for pair in zip(PROMPTS, settings(), strict=True)]
    assert (len(results[0].token_ids), results[0].finish_reason) == (10, "stop")
    unbiased = engine.generate(PROMPTS[:3], SamplingParams(logprobs=0))
    assert tokens_per_round(results[:3]) > 0.8 * tokens_per_round(unbiased)

    shorter = [settings()[0].model_copy(update={"min_tokens": count}) for count in range(8)]
    expected = [[*results[0].token_ids[:count], STOPS[-1]] for count in range(8)]
    assert token_ids(engine.generate(PROMPTS[:1] * 8, shorter)) == expected


@pytest.mark.exhaustive
def test_a_seed_gives_the_same_tokens_without_a_drafter(engine, plain):
    params = settings(temperature=1, top_p=0.9, frequency_penalty=0.5, seed=1)
    assert token_ids(engine.generate(PROMPTS, params)) == token_ids(plain.generate(PROMPTS, params))


def test_log_probabilities_stay_the_targets_own(plain, naive):
    (result,) = plain.generate(PROMPTS[:1], SamplingParams(logit_bias={7: 100}, max_tokens=1, logprobs=1))
    expected = special.log_softmax(naive.logits(PROMPTS[0]))
    assert result.token_ids == [7]
    assert result.logprobs[0].logprob == pytest.approx(expected[7], abs=1e-3)
    assert result.logprobs[0].top[0][0] == expected.argmax()


@pytest.mark.exhaustive
def test_a_constraint_wins_over_both(plain):
    params = SamplingParams(logit_bias={9: 100, 5: -100}, min_tokens=8, stop_token_ids=6)
    (result,) = plain.generate(PROMPTS[:1], params, constraint=lambda output: [5, 6] if len(output) < 3 else [6])
    assert (result.token_ids, result.finish_reason) == ([5, 5, 5, 6], "stop")


@pytest.mark.exhaustive
def test_a_grammar_wins_over_both_in_trees(engine):
    a, b, z = byte_tokenizer().encode("abz").ids
    keys = {"logit_bias": {z: 100, b: 50}, "stop_token_ids": b, "structured_outputs": {"regex": "a{1,6}b"}}
    results = engine.generate(PROMPTS[:2], [SamplingParams(min_tokens=count, **keys) for count in (3, 20)])
    assert token_ids(results) == [[a] * 3 + [b], [a] * 6 + [b]]


@pytest.mark.exhaustive
def test_a_split_vocabulary_gives_the_same_tokens(tiny, tiny_drafter, naive):
    if len(jax.devices()) < 4:
        pytest.skip("this needs the virtual devices")
    config = {"target": {"model": tiny}, "drafter": {"kind": "lm", "model": tiny_drafter, "depth": 3}}
    config |= {"forest": {"budget": 16}, "engine": {"max_concurrency": 2}}
    engine = Engine.from_config(config, mesh=jax.make_mesh((2, 2), ("data", "tensor")))
    results = engine.generate(PROMPTS, settings())
    assert token_ids(results) == [naive_loop(naive, *pair) for pair in zip(PROMPTS, settings(), strict=True)]
    assert tokens_per_round(results) > 2


@pytest.mark.parametrize("name", ["domino", "dflash2", "eagle3", "specblock", "other-tokenizer", "retrieval"])
@pytest.mark.exhaustive
def test_a_favoured_token_enters_a_drafters_shortlist(tmp_path, tiny, renumbered, monkeypatch, name):  # noqa: F811
    """These drafters are random, so only the bias can put the target's token among their best few."""
    for module in (vocabulary, specblock, mapped_drafter):
        monkeypatch.setattr(module, "_SHORTLIST", 10)
    (folder := tmp_path / "drafter").mkdir()
    favoured = 7
    if name in ("eagle3", "specblock"):
        tensors = {}
        layout = "official" if name == "eagle3" else name
        drafter = {"kind": name, "model": write_eagle(folder, layout, edit=tensors.update)}
        favoured = int(tensors["d2t"][7] + 7)
    elif name in ("domino", "dflash2"):
        drafter = {"kind": "block", "model": write_drafter(folder, name), "shortlist": 8}
    else:
        drafter = {"kind": "retrieval"} if name == "retrieval" else {"kind": "lm", "model": renumbered}
    target = tiny if name == "other-tokenizer" else write_model(tmp_path / "target", CONFIGS["dense"])
    depth = {} if name == "specblock" else {"depth": 3}
    config = {"drafter": drafter | depth, "forest": {"budget": 6}, "engine": {"max_context": 48}}
    params = SamplingParams(logit_bias={favoured: 100}, max_tokens=25, ignore_eos=True)
    (result,) = Engine(load_model(target), config).generate([[1, 2, 3]], params)
    assert result.token_ids == [favoured] * 25
    assert result.rounds <= 9


@pytest.mark.parametrize(("min_tokens", "text"), [(2, "x"), (3, "xab"), (4, "xab"), (5, "xababy")])
def test_a_stop_string_must_end_after_min_tokens(min_tokens, text):
    detokenizer, pieces = Detokenizer(lambda ids: bytes(ids).decode(), ["ab"], min_tokens=min_tokens), []
    for token in b"xababy":
        if not detokenizer.stopped:
            detokenizer.add(token)
            pieces.append(detokenizer.take(final=False))
    assert "".join(pieces) == detokenizer.text == text


def test_an_engine_passes_over_an_early_stop_string(plain):
    letter = byte_tokenizer().token_to_id("a")
    (result,) = plain.generate(PROMPTS[:1], SamplingParams(logit_bias={letter: 100}, stop="a", min_tokens=3))
    assert (result.text, result.finish_reason) == ("aaa", "stop")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"logit_bias": {256: 1}}, "logit_bias token id 256 is outside"),
        ({"logit_bias": {2**70: 1}}, "is outside the vocabulary"),
        ({"min_tokens": 25}, "min_tokens: 25 is above max_tokens=24"),
        ({"min_tokens": 95, "max_tokens": 200}, "does not fit after 2 prompt tokens"),
        ({"min_tokens": 1, "stop_token_ids": [1, *STOPS]}, "at most 64 stop tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused(plain, keys, cause):
    (result,) = plain.generate([[1, 2]], SamplingParams(**keys))
    assert result.finish_reason == "error"
    assert cause in result.error
