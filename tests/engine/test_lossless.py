"""Speculation changes no token, whatever the drafter, the budget, the batch and the settings."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from forest_jax import Drafter, Engine, Pool, SamplingParams, load_model
from forest_jax.forest.sampling import step as sampling
from tests.tiny import NaiveModel, random_prompts, token_ids, tokens_per_round, write_checkpoint

PROMPTS = random_prompts(7)
MIXED = [
    SamplingParams(temperature=1, seed=1),
    SamplingParams(temperature=1),
    SamplingParams(temperature=0.7, top_k=5, seed=2),
    SamplingParams(),
    SamplingParams(temperature=1.3, top_p=0.8, frequency_penalty=0.7),
    SamplingParams(temperature=1, min_p=0.1, repetition_penalty=1.5, presence_penalty=1),
    SamplingParams(temperature=1, seed=2**70, max_tokens=9),
]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BrokenDrafter(Drafter):
    """Duplicate siblings, a child before its parent, tokens outside the vocabulary, NaN and rising priorities."""

    @property
    def max_depth(self):
        return 2

    def draft(self, state, batch):
        fields = ([5, 5, -1, 10**6, 7, 8], [-1, -1, 3, 0, 1, 4], [-1.0, -1, 0, 3, jnp.nan, 0])
        return Pool(*(jnp.tile(jnp.array(field), (len(batch.length), 1)) for field in fields), 2), state


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("none", {}),
        ("lm", {}),
        ("lm", {"max_concurrency": 1, "forest": {"budget": 2}}),
        ("lm", {"forest": {"shared": False}}),
        ("lm", {"forest": {"branching": False}}),
        ("lm", {"forest": {"budget": 0}}),
        ("lm", {"max_concurrency": 1, "attention": "reference", "matmul": "xla"}),
        ("retrieval", {}),
        (BrokenDrafter(), {}),
    ],
    ids=["plain", "lm", "alone", "quotas", "chains", "no-budget", "xla", "retrieval", "broken"],
)
@pytest.mark.exhaustive("chains", "quotas")
def test_same_tokens(make_engine, naive, plain, kind, options):
    engine = make_engine(kind, **options)
    assert token_ids(engine.generate(PROMPTS)) == [naive.greedy(prompt, 24) for prompt in PROMPTS]
    assert token_ids(engine.generate(PROMPTS, MIXED)) == token_ids(plain.generate(PROMPTS, MIXED))


def test_long_paths_through_later_siblings_are_committed(engine, naive, monkeypatch):
    paths = []

    def spy(bucket, name, stage, *arguments, **options):
        result = stage(*arguments, **options)
        if name == "accept":
            paths.extend(rows[rows >= 0] for rows in np.asarray(result[0].rows)[1:])  # not the first request's
        return result

    monkeypatch.setattr(engine._engine.core.executor, "stage_hook", spy)
    assert token_ids(engine.generate(PROMPTS)) == [naive.greedy(prompt, 24) for prompt in PROMPTS]
    assert sum(len(path) > 3 and np.diff(path).max() > 1 for path in paths) >= 3


def test_a_tree_commits_more_than_a_chain(make_engine):
    tree, chain = (make_engine(max_concurrency=1, forest={"branching": branching}) for branching in (True, False))
    assert tokens_per_round(tree.generate(PROMPTS)) > 1.15 * tokens_per_round(chain.generate(PROMPTS))


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 3}, {"presence_penalty": -2}, {"frequency_penalty": -0.8}])
def test_penalties_count_every_token(engine, naive, penalty):
    results = engine.generate(PROMPTS, SamplingParams(**penalty))
    assert token_ids(results) == [naive.greedy(prompt, 24, **penalty) for prompt in PROMPTS]
    assert token_ids(results) != token_ids(engine.generate(PROMPTS))
    assert tokens_per_round(results) > 2


def test_logprobs_are_the_targets(engine, naive):
    params = [SamplingParams(logprobs=3, temperature=0.9, top_k=4), SamplingParams(), SamplingParams(logprobs=0)]
    sampled, unasked, greedy = engine.generate(PROMPTS[:3], params)
    assert unasked.logprobs is None
    assert sampled.rounds < 20
    for prompt, result, top in ((PROMPTS[0], sampled, 3), (PROMPTS[2], greedy, 0)):
        for place, (token, entry) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
            expected = special.log_softmax(naive.logits(prompt + result.token_ids[:place]))
            assert entry.logprob == pytest.approx(expected[token], abs=1e-4)
            assert entry.top == [
                (best, pytest.approx(expected[best], abs=1e-4)) for best in np.argsort(-expected)[:top]
            ]


def test_seeds(make_engine, engine):
    def sample(engine, *seeds):
        return token_ids(
            engine.generate([PROMPTS[0]] * len(seeds), [SamplingParams(temperature=1, seed=s) for s in seeds])
        )

    first, second, own, same_own = sample(engine, None, None, 5, 5)
    assert first != second
    assert own == same_own
    assert sample(engine, None, 5, 6)[:2] == [first, own]  # after other traffic, and among other neighbours
    assert sample(engine, 6) != [own]
    other_run = sample(make_engine(sampling={"seed": 1}), None, 5)
    assert (other_run[0] == first, other_run[1] == own) == (False, True)


def frequency_p_value(tmp_path, seed=None, **sections):
    """Of the second and third tokens together, which speculation decides, against the exact distribution."""
    options = {"vocab": 4, "gain": 0.8, "tokenizer": False}
    target, drafter = (
        write_checkpoint(tmp_path / "a", **options),
        write_checkpoint(tmp_path / "b", noise=0.5, **options),
    )
    config = {"drafter": {"kind": "lm", "model": drafter, "depth": 2, "children": 2}, "forest": {"budget": 100}}
    config = {name: keys | sections.get(name, {}) for name, keys in config.items()}
    engine = Engine(load_model(target), config | {"engine": {"max_concurrency": 64, "max_context": 8, "page_size": 8}})
    results = engine.generate([[1, 2]] * 6000, SamplingParams(temperature=1, max_tokens=4, seed=seed))
    assert 1.2 < tokens_per_round(results) < 1.99  # candidates are both accepted and rejected

    naive, expected, found = NaiveModel(target), np.zeros((4, 4)), np.zeros((4, 4))
    for text in itertools.product(range(4), repeat=3):
        expected[text[1:]] += np.prod([special.softmax(naive.logits([1, 2, *text[:i]]))[text[i]] for i in range(3)])
    for result in results:
        found[tuple(result.token_ids[1:3])] += 1
    return stats.chisquare(found.ravel(), 6000 * expected.ravel()).pvalue


def test_frequencies_follow_the_target(tmp_path):
    assert frequency_p_value(tmp_path) > 0.01


@pytest.mark.exhaustive
def test_a_slightly_biased_sampler_fails_that_test(tmp_path, monkeypatch):
    true_noise = sampling.gumbel_noise
    monkeypatch.setattr(sampling, "gumbel_noise", lambda *arguments: 0.8 * true_noise(*arguments))
    jax.clear_caches()
    try:
        assert frequency_p_value(tmp_path) < 1e-6
    finally:
        jax.clear_caches()


@pytest.mark.parametrize(
    "attention", ["tpu_interpret", "gpu_interpret"] if jax.default_backend() == "cpu" else ["auto"]
)
@pytest.mark.exhaustive("*_interpret")
def test_decoding_through_a_pallas_kernel(tmp_path, attention):
    target, drafter = (write_checkpoint(tmp_path / str(noise), head_dim=64, noise=noise) for noise in (0, 0.1))
    config = {
        "target": {"model": target},
        "forest": {"budget": 15},
        "drafter": {"kind": "lm", "model": drafter, "depth": 3, "width": 2},
    }
    config["engine"] = {"attention": attention, "max_concurrency": 2, "page_size": 16, "prefill_chunk": 24}
    engine = Engine.from_config(config)
    results = engine.generate(PROMPTS[:2], SamplingParams(max_tokens=12))
    assert token_ids(results) == [NaiveModel(target).greedy(prompt, 12) for prompt in PROMPTS[:2]]
    assert tokens_per_round(results) > 1.5
    assert engine.report()["backends"]["attention"] == attention.replace("auto", jax.default_backend())
