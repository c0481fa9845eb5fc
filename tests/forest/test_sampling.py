import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from forest_jax import SamplingParams
from forest_jax.drafters.search.beam import Beam
from forest_jax.drafters.search.edges import pick_edges
from forest_jax.forest.batch import Mode, SteeredBatch
from forest_jax.forest.sampling import processors
from forest_jax.forest.sampling.biasing import best_under_bias
from forest_jax.forest.sampling.counting import sum_by_product, sum_by_scatter
from forest_jax.forest.sampling.noise import gumbel_noise
from forest_jax.forest.sampling.sampler import NO_TOKEN, choose, select
from forest_jax.forest.sampling.step import LogitsProcessor
from forest_jax.forest.tensor_parallel import WHOLE
from pallas_kernels.tree_attention.layout import MASKED
from tests.tiny import batch_of


def processed(logits, batch, request, path):
    return select(lambda scores: scores, logits, batch, request, path, noisy=False)


def softmax(logits):
    return np.asarray(jax.nn.softmax(np.asarray(logits)))


FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 5000},
    {"top_p": 0.9},
    {"top_p": 1e-6},
    {"min_p": 0.05},
    {"top_k": 50, "top_p": 0.8},
    {"top_k": 300, "top_p": 0.97, "min_p": 0.001, "repetition_penalty": 1.4},
    {"repetition_penalty": 0.6},
]


@pytest.mark.parametrize("shift", [0, -40], ids=["mixed-signs", "negative"])
def test_kept_set_and_probabilities_equal_those_of_transformers(shift):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits = np.random.default_rng(0).normal(shift, 2, (len(FILTERS), 1000)).astype(np.float32)
    text, path = logits.argmax(1).tolist(), np.tile([np.argsort(logits[-2])[-2], -1], (len(FILTERS), 1))
    params = [SamplingParams(temperature=0.7, **options) for options in FILTERS]
    batch = batch_of(params, text, prompt_length=4)
    ours = softmax(processed(logits, batch, np.arange(len(params)), path) / 0.7)

    for row, each in enumerate(params):
        steps = [
            transformers.RepetitionPenaltyLogitsProcessor(float(each.repetition_penalty)),
            transformers.TemperatureLogitsWarper(0.7),
            *([transformers.TopKLogitsWarper(each.top_k)] if each.top_k else []),
            *([transformers.TopPLogitsWarper(each.top_p)] if each.top_p < 1 else []),
            transformers.MinPLogitsWarper(each.min_p),
        ]
        seen = torch.tensor([[*text, path[row, 0]]])
        theirs = (
            transformers.LogitsProcessorList(steps)(seen, torch.tensor(logits[row : row + 1])).softmax(1)[0].numpy()
        )
        np.testing.assert_array_equal(ours[row] > 0, theirs > 0)
        np.testing.assert_allclose(ours[row], theirs, rtol=1e-4)


def test_a_node_counts_its_ancestors_but_not_its_siblings_or_the_prompt():
    batch = batch_of([SamplingParams(presence_penalty=0.5, frequency_penalty=1)], text=[0, 1, 1], prompt_length=1)
    paths = np.array([[2, 1, 2], [3, -1, -1]])
    penalised = processed(np.zeros((2, 5), np.float32), batch, np.zeros(2, int), paths)
    assert penalised.tolist() == [[0, -3.5, -2.5, 0, 0], [0, -2.5, 0, -1.5, 0]]


def test_bias_and_min_tokens_equal_those_of_transformers_at_each_depth():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    random = np.random.default_rng(0)
    biases = dict(zip(range(1, 900, 3), random.uniform(-100, 100, 300).tolist(), strict=True))
    stops, text = list(range(0, 960, 15)), [4, 7, 10]
    params = [SamplingParams(logit_bias=biases, min_tokens=3, repetition_penalty=1.5), SamplingParams()]
    batch = batch_of(params, text, prompt_length=2, stop_ids=stops)
    logits = random.normal(0, 2, (4, 1000)).astype(np.float32)
    request, paths = np.array([0, 0, 0, 1]), np.array([[-1, -1], [13, -1], [13, 16], [-1, -1]])
    ours = jax.jit(processed)(logits, batch, request, paths)
    steps = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor({(token,): bias for token, bias in biases.items()}),
            transformers.RepetitionPenaltyLogitsProcessor(1.5),
            transformers.MinNewTokensLengthLogitsProcessor(2, 3, stops),
        ]
    )
    for row in range(3):
        seen = torch.tensor([text + paths[row, :row].tolist()])
        np.testing.assert_allclose(ours[row], steps(seen, torch.tensor(logits[row : row + 1]))[0], rtol=1e-6)
    np.testing.assert_array_equal(ours[3], logits[3])

    shortlist = np.tile([0, 1, 2, 15, 898, 999], (4, 1))
    listed = jax.jit(lambda *arguments: select(lambda scores: scores, *arguments, noisy=False))
    np.testing.assert_allclose(listed(logits[:, shortlist[0]], batch, request, paths, shortlist), ours[:, shortlist[0]])


def test_a_forbidden_token_is_never_picked_and_a_constraint_wins_over_min_tokens():
    """Tokens 0 and 1 are forbidden, and 2 and 3 stop. Half of the rows also forbid 4, which is all that could go on."""
    keys = {"logit_bias": {0: 100, 1: 100, 4: -100}, "min_tokens": 5, "top_p": 0.99}
    params = [
        SamplingParams(temperature=temperature, repetition_penalty=penalty, **keys)
        for temperature in (0, 1e6)
        for penalty in (1e-6, 1e6)
    ]
    logits = np.float32([[MASKED, MASKED, 1, 2, last] for last in (-50, MASKED) for _ in range(4)])
    batch = batch_of(params, text=[0, 1, 4], stop_ids=[2, 3])
    chosen = jax.jit(choose)(logits, batch, np.arange(8) % 4, np.full((8, 1), -1)).tolist()
    assert chosen[:6] == [4, 4, 4, 4, 3, 3]
    assert {*chosen[6:]} <= {2, 3}


def test_a_tpu_samples_without_a_scatter():
    """Its compiler takes many seconds over each."""
    arguments = (np.zeros((2, 600), np.float32), batch_of([SamplingParams()]), np.zeros(2, int), np.full((2, 1), -1))
    traced = jax.jit(choose).trace(*arguments)
    tpu, cpu = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("tpu", "cpu"))
    assert "stablehlo.scatter" in cpu
    assert "stablehlo.scatter" not in tpu


def test_a_shortlist_is_chosen_under_the_bias_but_does_not_hold_it():
    """Column c stands for the token 2c, so token 3 has none."""
    batch = batch_of([SamplingParams(logit_bias={2: 50, 3: 100, 18: -9}), SamplingParams()])
    logits = np.tile(np.arange(10, dtype=np.float32), (2, 1))
    listed = best_under_bias(logits, 3, batch, np.arange(2), lambda column: 2 * column, 20, WHOLE)
    assert listed.column.tolist() == listed.logits.tolist() == [[1, 8, 7], [9, 8, 7]]


def test_a_shortlist_gets_the_scores_of_the_whole_vocabulary():
    batch = batch_of([SamplingParams(temperature=0.8, frequency_penalty=1, repetition_penalty=2)], text=[3, 9, 9])
    logits, shortlist = np.random.default_rng(0).normal(size=(1, 50)).astype(np.float32), np.array([[9, 44, 3, 5]])
    rest = (batch, np.zeros(1, int), jnp.array([[5]]))
    whole = select(lambda scores: scores, logits, *rest)
    np.testing.assert_allclose(
        select(lambda s: s, logits[:, shortlist[0]], *rest, shortlist), whole[:, shortlist[0]], 1e-6
    )


class NoEarlyOne(LogitsProcessor):
    """Forbids token 1 before position 2."""

    def changes_choice(self, settings):
        return True

    def apply(self, scores, rows):
        is_early_end = (rows.tokens(scores.logits) == 1) & (rows.position < 2)[:, None]
        return scores.with_logits(jnp.where(is_early_end, -jnp.inf, scores.logits))


def test_one_more_step_reaches_the_target_and_the_drafters_at_each_node(monkeypatch):
    monkeypatch.setattr(processors, "PROCESSORS", (NoEarlyOne(), *processors.PROCESSORS))
    logits, paths = np.float32([[0, 3, 2, 1]] * 2), np.array([[-1], [2]])
    arguments = (logits, batch_of([SamplingParams()]), np.zeros(2, int), paths)
    assert jax.jit(choose)(*arguments).tolist() == [2, 1]
    edges = jax.jit(pick_edges, static_argnums=0)(Beam(1, 1, 2, 1.0, 0.0), *arguments)
    assert edges.token.tolist() == [[2, 3], [1, 2]]


@pytest.mark.parametrize("spread", [0.3, 3], ids=["flat", "peaked"])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.exhaustive("gpu-peaked")
def test_the_token_is_the_best_of_a_sorted_cut_under_the_noise(spread, platform):
    """Flat rows have their cuts beyond the leaders, and rounded ones have ties there."""
    random = np.random.default_rng(0)
    cuts = [{"top_p": p} for p in (0.15, 0.5, 0.95)] + [{"top_k": k} for k in (20, 64, 65, 300)]
    cuts += [{"top_k": 64, "top_p": 0.99}, {"top_k": 200, "top_p": 0.7}, {"top_p": 0.6, "min_p": 0.4}]
    params = [SamplingParams(temperature=1.1, **each) for each in cuts] * 60
    logits = random.normal(0, spread, (len(params), 700)).astype(np.float32)
    logits[::3] = logits[::3].round(1)
    batch = SteeredBatch(**vars(batch_of(params)), mode=Mode(platform=platform))
    chosen = jax.jit(choose)(logits, batch, np.arange(len(params)), np.full((len(params), 1), -1))
    noise = np.asarray(gumbel_noise(batch.sampling.seed, batch.length, np.arange(700)[None]))
    expected = []
    for row, each, own_noise in zip(logits, params, noise, strict=True):
        ranked = np.sort(row)[::-1].astype(float)
        ranked = ranked[ranked >= ranked[(each.top_k or 700) - 1]]
        enough = np.searchsorted(np.cumsum(special.softmax(ranked / 1.1)), each.top_p)
        least = max(ranked[min(enough, len(ranked) - 1)], ranked[0] + 1.1 * np.log(each.min_p or 1e-30))
        expected.append(np.where(row >= least, row + np.float32(1.1) * own_noise, -np.inf).argmax())
    assert chosen.tolist() == expected


def test_a_tiny_temperature_is_greedy_and_bad_logits_give_no_token():
    logits = np.tile(np.float32([0, 30, 29, -5]), (4, 1))
    logits[1], logits[2, 3], logits[3, 0] = np.nan, np.nan, np.inf
    for params in (SamplingParams(), SamplingParams(temperature=1e-37, top_p=0.5, min_p=0.1)):
        chosen = choose(logits, batch_of([params] * 4), np.arange(4), np.full((4, 1), -1))
        assert chosen.tolist() == [1, NO_TOKEN, NO_TOKEN, NO_TOKEN]


@pytest.mark.parametrize("axis", ["seed", "position", "token"])
def test_noise_is_gumbel_and_independent_along(axis):
    count = np.arange(200_000)
    zeros = np.zeros_like(count)
    seed = np.stack([count if axis == "seed" else zeros, zeros], 1).astype(np.uint32)
    token = (count if axis == "token" else zeros)[:, None]
    noise = np.asarray(gumbel_noise(seed, count if axis == "position" else zeros, token))[:, 0]
    assert np.isfinite(noise).all()
    assert stats.kstest(noise, "gumbel_r").pvalue > 1e-3
    cell = (8 * stats.gumbel_r.cdf(noise)).astype(int).clip(max=7)
    assert stats.chisquare(np.bincount(8 * cell[::2] + cell[1::2])).pvalue > 1e-3


def test_noise_never_changes():
    """Users keep seeds, and expect their texts from later releases too."""
    noise = gumbel_noise(np.array([[1, 2]], np.uint32), np.array([3]), np.array([[0, 1, 150_000]]))
    np.testing.assert_allclose(noise[0], [2.5085035, 0.3967429, 1.6270259], rtol=1e-5)


@pytest.mark.parametrize("add_up", [sum_by_scatter, sum_by_product])
def test_every_platform_counts_tokens_alike(add_up):
    texts = np.random.default_rng(0).integers(0, 900, (3, 700))
    texts[0, :400] = 513  # more than bfloat16 can count
    np.testing.assert_array_equal(add_up(texts, None, 600), [np.bincount(text, minlength=900)[:600] for text in texts])
    tokens, bias = np.array([[599, 3, 600, 256]]), np.float32([[99.999, -1e-3, 7, 1 / 3]])
    np.testing.assert_array_equal(add_up(tokens, bias, 600)[0], np.bincount(tokens[0], bias[0])[:600])
