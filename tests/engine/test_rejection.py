"""Recursive rejection keeps the target's distribution, and each classic mistake in it is caught."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from forest_jax import Batch, Engine, Forest, InputError, SamplingParams, load_model
from forest_jax.drafters.search import edges
from forest_jax.drafters.search.beam import Beam, Edges
from forest_jax.forest.batch import Sampling
from forest_jax.forest.growth import Proposal
from forest_jax.forest.sampling import rejection
from forest_jax.forest.tensor_parallel import WHOLE
from tests.engine.test_lossless import MIXED, PROMPTS, frequency_p_value
from tests.tiny import token_ids, tokens_per_round

RULE = {"rule": "recursive_rejection"}
DRAWS, VOCAB, CHILDREN = 20_000, 48, 3  # more tokens than a proposal lists
TARGET, OFFSET = np.random.default_rng(0).standard_normal((2, VOCAB)).astype(np.float32)


def one_step(params, spoil=lambda drawn: drawn):
    """Many requests, each an anchor with drawn children. Gives each token's count, and the share that was a child."""
    sampling = jax.tree.map(
        lambda value: np.repeat(value[None], DRAWS, 0), Sampling.of(params, (0, 0), params.stop_token_ids)
    )
    sampling.seed[:, 0] = request = np.arange(DRAWS)
    batch = Batch(request, np.tile([5, 9], (DRAWS, 1)), request * 0 + 2, request * 0 + 1, *[request] * 4, sampling)
    row = np.arange(DRAWS * (CHILDREN + 1))
    owner, is_child = row // (CHILDREN + 1), row % (CHILDREN + 1) > 0
    anchor = row[~is_child]

    @jax.jit
    def run(batch):
        beam = Beam(1, 1, CHILDREN, 1.0, 0.0, draws=True)
        logits, path = jnp.tile(TARGET + OFFSET, (DRAWS, 1)), jnp.full((DRAWS, 1), -1)
        drawn = spoil(edges.pick_edges(beam, logits, batch, request, path))
        token, parent = jnp.pad(drawn.token, ((0, 0), (1, 0))).ravel(), np.where(is_child, anchor[owner], -1)
        end, offsets = np.where(is_child, row + 1, row + CHILDREN + 1), np.append(anchor, len(row))
        arrays = map(jnp.asarray, (token, 1 + is_child, owner, parent, end, offsets, anchor))
        forest = Forest(*arrays, 1, proposal=jax.tree.map(lambda values: values[owner], drawn.proposal))
        return rejection.choose_by_rejection(jnp.tile(TARGET, (len(row), 1)), batch, forest, WHOLE)[anchor], drawn.token

    chosen, children = map(np.asarray, run(batch))
    return np.bincount(chosen, minlength=VOCAB), (chosen[:, None] == children).any(1).mean()


def p_value(counts, logits):
    expected = DRAWS * special.softmax(logits.astype(float))
    assert not counts[expected == 0].any()
    return stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue


def test_one_step_follows_the_target_and_accepts_more_than_the_best_tokens_would():
    counts, accepted = one_step(SamplingParams(temperature=1.5))
    assert p_value(counts, TARGET / 1.5) > 0.01
    assert 2 * special.softmax(TARGET / 1.5)[np.argsort(TARGET + OFFSET)[-CHILDREN:]].sum() < accepted < 0.99


def test_a_bias_and_min_tokens_apply_to_both_sides():
    rare, *_, best = np.argsort(TARGET).tolist()
    logits = np.where(np.arange(VOCAB) == best, -np.inf, TARGET + 7 * (np.arange(VOCAB) == rare))
    counts, accepted = one_step(SamplingParams(temperature=1, logit_bias={rare: 7}, min_tokens=2, stop_token_ids=best))
    assert p_value(counts, logits) > 0.01
    assert accepted > special.softmax(logits)[rare]


def test_penalties_and_cuts_apply_to_both_sides():
    logits = TARGET + 2 * (np.arange(VOCAB) == 9)
    logits = np.where(logits >= np.sort(logits)[-6], logits / 0.7, -np.inf)
    counts, _ = one_step(SamplingParams(temperature=0.7, top_k=6, presence_penalty=-2))
    assert p_value(counts, logits) > 0.01


def test_a_ratio_with_a_distribution_that_was_not_drawn_from_fails():
    def uncut(drawn):
        raw = jnp.asarray(special.softmax(TARGET + OFFSET))[drawn.proposal.token]
        return drawn._replace(proposal=Proposal(drawn.proposal.token, jnp.where(drawn.proposal.token >= 0, raw, 0)))

    counts, _ = one_step(SamplingParams(temperature=1, top_k=20), uncut)
    assert p_value(counts, np.where(np.sort(TARGET)[-20] <= TARGET, TARGET, -np.inf)) < 1e-6


def test_the_best_tokens_treated_as_draws_fail():
    counts, _ = one_step(SamplingParams(temperature=1), lambda d: d._replace(token=d.proposal.token[:, :CHILDREN]))
    assert p_value(counts, TARGET) < 1e-6


@pytest.mark.parametrize("stream", [rejection._PROPOSING, rejection._ACCEPTING])
def test_noise_that_is_used_twice_fails(monkeypatch, stream):
    """Proposing reuses the noise of the last draw, or accepting reuses that of proposing."""
    fork = rejection.fork
    reused = {
        rejection._PROPOSING: lambda seed: seed,
        rejection._ACCEPTING: lambda seed: fork(seed, rejection._PROPOSING),
    }
    monkeypatch.setattr(
        rejection, "fork", lambda seed, label: reused[stream](seed) if label is stream else fork(seed, label)
    )
    assert p_value(one_step(SamplingParams(temperature=1))[0], TARGET) < 1e-6


TREESPARK = {
    "drafter": RULE | {"children": 3, "width": 2},
    "forest": {"budget": 100, "threshold": 0.15},
}


def test_two_tokens_together_follow_the_target_under_a_threshold_and_a_shared_budget(tmp_path):
    """Even if all requests ask for one seed."""
    assert frequency_p_value(tmp_path, seed=1, **TREESPARK) > 0.01


@pytest.mark.exhaustive
def test_ranking_by_a_draws_own_probability_fails_that_test(tmp_path, monkeypatch):
    monkeypatch.setattr(edges, "Edges", lambda token, logprob, bound, proposal: Edges(token, logprob, None, proposal))
    jax.clear_caches()
    try:
        assert frequency_p_value(tmp_path, **TREESPARK) < 1e-6
    finally:
        jax.clear_caches()


def test_greedy_requests_keep_their_tokens_beside_sampled_ones(tiny, naive, plain):
    config = {
        "forest": {"budget": 15},
        "drafter": RULE | {"kind": "retrieval", "depth": 3},
        "sampling": {"max_tokens": 24},
    }
    engine = Engine(load_model(tiny), config | {"engine": {"max_concurrency": 3, "page_size": 4, "prefill_chunk": 16}})
    greedy = engine.generate(PROMPTS, SamplingParams(frequency_penalty=-0.8))
    assert token_ids(greedy) == [naive.greedy(prompt, 24, frequency_penalty=-0.8) for prompt in PROMPTS]
    assert tokens_per_round(greedy) > 1.5
    assert engine.generate(PROMPTS, MIXED)[3].token_ids == naive.greedy(PROMPTS[3], 24)
    only_the_best = SamplingParams(temperature=1, top_k=1)
    assert token_ids(engine.generate(PROMPTS, only_the_best)) == token_ids(plain.generate(PROMPTS))


@pytest.mark.parametrize("setting", [{"stop_below": 0.1}, {"parents": 4}, {"confidence": True}])
def test_settings_that_would_bias_it_are_refused(setting):
    with pytest.raises(InputError, match=f"drafter.{next(iter(setting))}: would bias"):
        Engine.from_config({"target": {"model": "unread"}, "drafter": {"kind": "block", "model": "x"} | RULE | setting})
