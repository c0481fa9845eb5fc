"""Requests share the pages of equal prefixes, and neither their tokens nor their drafts can tell."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forest_jax import Engine, InputError, SamplingParams, load_model
from forest_jax.engine.scheduler.page_pool import PagePool, extend_hashes
from tests.drafters.block_models import write_drafter
from tests.drafters.eagle_models import write_eagle
from tests.engine.test_serving import assert_nothing_is_held
from tests.random_models import CONFIGS, write_model
from tests.tiny import token_ids

SYSTEM = np.random.default_rng(5).integers(0, 99, 21).tolist()
SIZES = {"page_size": 4, "prefill_chunk": 16, "max_concurrency": 3, "max_context": 56}
FEW = SamplingParams(max_tokens=10)


def converse(engine):
    """Two users under one system prompt, and then a second turn of the first."""
    first, other = (engine.generate([[*SYSTEM, *question]], FEW)[0] for question in ([1, 2, 3, 4, 5, 6], [7, 8, 9]))
    return [first, other, *engine.generate([[*SYSTEM, 1, 2, 3, 4, 5, 6, *first.token_ids, 11, 12]], FEW)]


def cached(results):
    return [result.cached_tokens for result in results]


@pytest.mark.parametrize("kind", ["none", "lm", "retrieval"])
def test_hits_are_the_same_with_any_drafter_and_change_no_token(make_engine, kind):
    warm, cold = converse(engine := make_engine(kind)), converse(make_engine(kind, prefix_cache=False))
    assert (cached(warm), cached(cold)) == ([0, 20, 36], [0, 0, 0])
    assert token_ids(warm) == token_ids(cold)
    assert kind == "retrieval" or [r.rounds for r in warm] == [r.rounds for r in cold]
    assert_nothing_is_held(engine)


@pytest.mark.parametrize("kind", ["lm", "block", "eagle3", "specblock"])
@pytest.mark.exhaustive("eagle3", "specblock")
def test_warm_drafts_equal_cold_ones(tmp_path, pools_of, kind):
    """An EAGLE-like drafter's entry holds the token after it, so prompts that part just after a page must not share."""
    writers = {
        "lm": lambda folder: write_model(folder, CONFIGS["dense"], noise=0.1),
        "block": lambda folder: write_drafter(folder, "dspark"),
        "eagle3": lambda folder: write_eagle(folder, "official"),
        "specblock": lambda folder: write_eagle(folder, "specblock"),
    }
    (tmp_path / "drafter").mkdir()
    config = {"drafter": {"kind": kind, "model": writers[kind](tmp_path / "drafter")}, "forest": {"budget": 12}}
    engine = Engine(load_model(write_model(tmp_path / "target", CONFIGS["dense"])), config | {"engine": SIZES})
    (first,) = engine.generate([SYSTEM], FEW)
    prompts = [SYSTEM, [*SYSTEM[:16], 3, 3, 3], [*SYSTEM, *first.token_ids, 1, 2, 3]]
    assert cached(engine.generate(prompts, SamplingParams(max_tokens=1))) == [16, 12, 28]
    warm = [pool for prompt in prompts for pool in pools_of(engine, [prompt], FEW)]
    cold = []
    for prompt in prompts:
        engine._engine.core.reset()
        cold += pools_of(engine, [prompt], FEW)
    assert [text for text, _ in warm] == [text for text, _ in cold]
    for (_, ours), (_, expected) in zip(warm, cold, strict=True):
        assert ours == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("name", "data", "tensor"), [("mamba", 1, 1), ("hybrid", 1, 1), ("hybrid", 2, 2)])
@pytest.mark.exhaustive("mamba*", "*-2-2")
@pytest.mark.warmed_up
def test_a_hybrid_resumes_from_saved_states(tmp_path, name, data, tensor):
    if len(jax.devices()) < data * tensor:
        pytest.skip("this needs the virtual devices")
    model = load_model(write_model(tmp_path, CONFIGS[name]), mesh=jax.make_mesh((data, tensor), ("data", "tensor")))
    config = {"drafter": {"kind": "retrieval"}, "forest": {"budget": 12}, "sampling": {"logprobs": 0}}
    engine = Engine(model, config | {"engine": SIZES | {"saved_states": 3}})
    prompts = [[*SYSTEM, 1, 2, 3, 4, 5, 6], [*SYSTEM, 7, 8, 9, 10, 11, 12], [*SYSTEM, 13, 14], [*SYSTEM, *range(1, 14)]]
    prompts.append(prompts[1])
    warm, cold = [engine.generate([prompt], FEW)[0] for prompt in prompts], []
    # The second saves a state where it leaves the first. The last one's state was the oldest when a place was needed.
    assert cached(warm) == [0, 0, 20, 24, 20]
    for prompt in prompts:
        engine._engine.core.reset()
        cold += engine.generate([prompt], FEW)
    assert token_ids(warm) == token_ids(cold)
    np.testing.assert_allclose(*([[e.logprob for e in r.logprobs] for r in each] for each in (warm, cold)), atol=1e-4)
    assert engine.report()["compiles_after_warmup"] == 0


def test_only_requests_with_one_salt_share_pages(make_engine):
    salts = ["a", None, "b", "a", None, "b", "ab"]
    params = [SamplingParams(max_tokens=10, cache_salt=salt) for salt in salts]
    results = make_engine("none").generate([SYSTEM] * len(salts), params)
    assert cached(results) == [0, 0, 0, 16, 16, 16, 0]
    assert token_ids(results) == [results[1].token_ids] * len(salts)


@pytest.mark.exhaustive
def test_a_salt_keeps_saved_states_and_the_choice_of_replica_apart(tmp_path):
    if len(jax.devices()) < 2:
        pytest.skip("this needs the virtual devices")
    model = load_model(write_model(tmp_path, CONFIGS["hybrid"]), mesh=jax.make_mesh((2, 1), ("data", "tensor")))
    engine = Engine(model, {"engine": SIZES})

    def hits(*salts):
        params = [SamplingParams(max_tokens=3, cache_salt=salt) for salt in salts]
        return cached(engine.generate([SYSTEM] * len(salts), params))

    assert hits("a", "b") == [0, 0]  # on one replica each
    assert [hits(salt) for salt in ("b", "a", None, "c")] == [[16], [16], [0], [0]]


def test_equal_prompts_that_arrive_together_are_read_once(make_engine, plain):
    params = [SamplingParams(temperature=1, seed=seed) for seed in range(3)]
    results = make_engine().generate([SYSTEM] * 3, params)
    assert cached(results) == [0, 16, 16]
    assert token_ids(results) == token_ids(plain.generate([SYSTEM] * 3, params))


def test_shared_pages_under_pressure(make_engine):
    random = np.random.default_rng(0)
    prompts = [SYSTEM[: random.integers(1, 22)] + random.integers(0, 2, 14).tolist() for _ in range(30)]
    params = [SamplingParams(temperature=i % 2, max_tokens=int(random.integers(1, 50))) for i in range(30)]
    results = (engine := make_engine(pages=24)).generate(prompts, params)
    assert token_ids(results) == token_ids(make_engine("none", prefix_cache=False).generate(prompts, params))
    assert engine.report()["preemptions"] > 0
    assert sum(cached(results)) > 100
    assert_nothing_is_held(engine)


def test_a_drafter_that_adapts_refuses_it(tmp_path):
    (tmp_path / "drafter").mkdir()
    drafter = {"kind": "specblock", "model": write_eagle(tmp_path / "drafter", "specblock"), "adapt": True}
    model = load_model(write_model(tmp_path / "target", CONFIGS["dense"]))
    with pytest.raises(InputError, match=r"engine\.prefix_cache cannot go with"):
        Engine(model, {"drafter": drafter, "engine": {"prefix_cache": True}})


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=7), st.booleans()), max_size=25))
def test_a_hit_holds_its_text_and_no_held_page_is_given_away(arrivals):
    pages, content, held = PagePool(12, 0), {}, []
    for text, one_ends in arrivals:
        extend_hashes(hashes := [], text, len(text) - 1, 1)
        while held and (one_ends or pages.available < len(hashes)):
            pages.free(held.pop(0))
            one_ends = False
        hit = pages.find(hashes)
        assert [content[page] for page in hit.pages] == [text[: place + 2] for place in range(len(hit.pages))]
        pages.share(hit)
        new = pages.allocate(len(hashes) - len(hit.pages))
        assert not {*new} & {page for each in (*held, hit.pages) for page in each}
        for place, page in enumerate(new, len(hit.pages)):
            content[page] = text[: place + 2]
            pages.cache_page(page, hashes[place])
        held.append(hit.pages + new)
    assert pages.available == 12 - len({page for each in held for page in each})
