"""A wrong drafter still gives right text, so these look at what it offers."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from forest_jax import Engine, SamplingParams, load_model
from forest_jax.drafters.lm.drafter import LMDrafter
from forest_jax.engine.executor.programs import gather
from forest_jax.forest.batch import Mode
from forest_jax.round import Bucket
from tests.tiny import NaiveModel, naive_beam, random_prompts, run_round, token_ids, tokens_per_round


@pytest.mark.parametrize("stop_below", [0, 0.6])
def test_each_pool_equals_a_naive_beam_search(tiny, tiny_drafter, pools_of, stop_below):
    """In a batch, in reused slots and after every kind of acceptance."""
    drafter = {"kind": "lm", "model": tiny_drafter, "depth": 5, "width": 3, "children": 2, "stop_below": stop_below}
    engine = Engine(
        load_model(tiny),
        {"drafter": drafter, "forest": {"budget": 15}, "engine": {"max_concurrency": 3, "prefill_chunk": 16}},
    )
    prompts, beam = random_prompts(5), engine._engine.core.executor.models.drafter.value.beam
    pools = pools_of(engine, prompts, SamplingParams(max_tokens=16))
    for text, pool in pools:
        limit = next(len(prompt) + 16 for prompt in prompts if list(text[: len(prompt)]) == prompt)
        assert pool == pytest.approx(naive_beam(NaiveModel(tiny_drafter), text, beam, limit - len(text) - 1), abs=1e-3)
    assert len(pools) > 15


def test_logits_equal_a_fresh_prefill_after_accepted_leaves_and_skipped_rounds(make_engine, tiny_drafter):
    engine, oracle, skipped = make_engine(), NaiveModel(tiny_drafter), itertools.cycle([0, 0, 1, 0, 9, 0, 0, 3])
    loop, anchor_logits, gaps = engine._engine.core, jax.jit(LMDrafter.anchor_logits), set()
    loop.runs_ahead = False
    stream = engine.stream(random_prompts(3, longest=9), SamplingParams(max_tokens=85))
    next(stream)
    while loop.scheduler.running:
        for _ in range(next(skipped)):
            loop.scheduler.make_room()
            run_round(loop, loop.scheduler.decode(loop.scheduler.running, 0), Bucket(3, 3))
        loop.scheduler.make_room()
        gaps |= {len(request.tokens) - request.drafted for request in loop.scheduler.running}
        loop.catch_up(loop.scheduler.running)
        work, executor = loop.scheduler.decode(loop.scheduler.running, 5), loop.executor
        upload, _ = executor.upload(work, Bucket(3, 3))
        _, (batch,), _ = gather(jax.tree.map(jnp.copy, executor.state.slots), upload, Mode(), 0)
        logits, _ = anchor_logits(executor.models.drafter.value, executor.state.drafter, batch)
        for lane, item in enumerate(work):
            np.testing.assert_allclose(logits[lane], oracle.logits(item.request.tokens), atol=1e-4)
        run_round(loop, work, loop.buckets.decode[-1])
    assert {1, 6} < gaps  # nothing accepted; a leaf at full depth
    assert max(gaps) > 9


@pytest.mark.exhaustive
def test_drafts_are_the_same_alone_and_in_a_batch(tiny, tiny_drafter, pools_of):
    prompts = [[0, *prompt] for prompt in random_prompts(8, seed=3, longest=12)]
    params = [SamplingParams(temperature=1, seed=seed, max_tokens=24) for seed in range(8)]
    # Without `children`, the beam would grow with the budget.
    drafter = {"kind": "lm", "model": tiny_drafter, "depth": 5, "width": 3, "children": 4, "stop_below": 0}

    def pools(requests):
        sizes = {"max_concurrency": requests, "page_size": 4, "prefill_chunk": 96}
        engine = Engine(load_model(tiny), {"drafter": drafter, "forest": {"budget": requests * 52}, "engine": sizes})
        # Whether a request with no room left is asked for an empty pool depends on the others.
        return {text: pool for text, pool in pools_of(engine, prompts, params) if pool}

    alone, together = pools(1), pools(8)
    assert together.keys() == alone.keys()
    assert len(alone) > 30
    for text, pool in alone.items():
        assert together[text] == pytest.approx(pool, abs=1e-3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlindDrafter(LMDrafter):
    def draft(self, state, batch):
        greedy = dataclasses.replace(batch.sampling, temperature=0 * batch.sampling.temperature)
        return super().draft(state, dataclasses.replace(batch, sampling=greedy))


def test_shared_noise_commits_more_than_blind_drafting(make_engine, engine):
    seeing = engine._engine.core.executor.models.drafter.value
    # Its fields equal the other's, so this also shows that two classes never share a compiled program.
    blind = make_engine(BlindDrafter(seeing.decoder, seeing.beam, seeing.vocab_size))
    prompts, params = random_prompts(9), SamplingParams(temperature=1, max_tokens=48)
    with_noise, without = engine.generate(prompts, params), blind.generate(prompts, params)
    assert token_ids(with_noise) == token_ids(without)
    assert tokens_per_round(with_noise) > 1.3 * tokens_per_round(without)
