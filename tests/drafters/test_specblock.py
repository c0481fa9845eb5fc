"""SpecBlock's tree, losses and adaptation, against step-by-step statements."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import special

from forest_jax import Engine, InputError, SamplingParams
from forest_jax.benchmark.harness import run_trial
from forest_jax.drafters.eagle import adaptation, bandit, losses
from forest_jax.drafters.eagle.bandit import Bandit
from forest_jax.drafters.eagle.config import parse_eagle
from tests.drafters.eagle_models import DRAFTED, HIDDEN, LAYOUTS, SLOTS, NaiveSpecBlock, write_eagle
from tests.drafters.test_block import ENGINE, PROMPTS
from tests.tiny import token_ids, tokens_per_round


def naive_tree(naive, room, blocks, width, rank_widths, children):
    pool, starts = {}, [((), 0.0, naive.first)] if room else []
    for step in range(blocks):
        may_start = []
        for path, score, block in starts:
            classes, branches = naive.rank_logits(block).argmax(1), True
            for slot, logits in enumerate(naive.logits(block)):
                order = np.argsort(-logits)[:32]
                edges = special.log_softmax(logits[order])
                top = np.exp(edges[0])
                count = min(rank_widths[classes[slot]], 2 if top >= 0.95 else 3 if top >= 0.85 else 99)
                if step == slot == 0:
                    count = 3 if top >= 0.9 else 5 if top >= 0.8 else 8 if top >= 0.6 else children
                branches &= count > 0
                for token, edge in zip(naive.tokens[order[: count if branches else 1]].tolist(), edges, strict=False):
                    pool[*path, token] = max(score + edge, pool.get((*path, token), -np.inf))
                    if branches and (count > 1 or slot == SLOTS - 1) and len(path) + 1 < room:
                        may_start.append((score + edge, (*path, token), slot, block))
                path, score = (*path, int(naive.tokens[order[0]])), score + edges[0]
        best = sorted(may_start, key=lambda start: -start[0])[:width]
        starts = [(path, score, naive.later(block, slot, path[-1])) for score, path, slot, block in best]
    return pool


def test_the_tree_of_three_blocks_on_a_hybrid_in_a_batch(target, pools_of, tmp_path):
    search = {"blocks": 3, "width": 3, "rank_widths": [1, 4, 10, 0], "children": 10}
    drafter = {"kind": "specblock", "model": write_eagle(tmp_path, "specblock", gain=5)} | search
    config = {"drafter": drafter, "forest": {"budget": 200}, "engine": ENGINE | {"max_concurrency": 2}}
    pools = pools_of(Engine(target("hybrid").model, config), PROMPTS, SamplingParams(max_tokens=14))
    for text, pool in pools:
        naive = NaiveSpecBlock(tmp_path, target("hybrid").streams(text[:-1]), text)
        room = min(len(PROMPTS[text[0]]) + 14 - len(text) - 1, 3 * SLOTS)
        assert pool == pytest.approx(naive_tree(naive, room, **search), abs=2e-3)
    assert len(pools) < 3 * 13  # some were accepted
    assert max(len(path) for _, pool in pools for path in pool) > 2 * SLOTS


def test_training_unrolls_the_same_model_and_masks_its_losses(tmp_path):
    random, length, folder = np.random.default_rng(0), 12, write_eagle(tmp_path, "specblock")
    tensors, streams = load_file(f"{folder}/model.safetensors"), random.standard_normal((3, length, HIDDEN), np.float32)
    anchors, cuts, text = [1, 2, 5, 8], [[0, 2], [2, 1], [1, 0], [0, 0]], [3, 4]
    while len(text) < length:  # so that guesses are often right, and often of another rank
        naive = NaiveSpecBlock(folder, streams, text)
        ranked = naive.tokens[np.argsort(-naive.logits(naive.first))]
        text += [int(ranked[slot, random.choice([0, 0, 0, 2, 7, 30])]) for slot in range(SLOTS)][: length - len(text)]
    teacher = special.softmax(random.standard_normal((length, DRAFTED), np.float32), axis=1)
    shape = parse_eagle(LAYOUTS["specblock"][0], "random", "specblock", 2)
    embedded, taps = tensors["input_layer.embed_tokens.weight"][text], np.hstack(streams[list(shape.taps)])

    @jax.jit
    def ours(tensors, *arrays):
        model, lesson = losses.assemble(tensors, shape, jnp.dtype("float32")), losses.Lesson(*arrays)
        drafts = losses.unroll(model, lesson, jnp.array([cuts]))
        return losses.logits_of(model, drafts.normed)[0], losses.score(model, lesson, drafts)[0]

    logits, loss = ours(tensors, *(np.array(array)[None] for array in (text, embedded, taps, teacher, anchors)))
    drafted, ranked = ({place: [] for place in itertools.product(range(3), range(SLOTS))} for _ in range(2))
    for index, position in enumerate(anchors):
        naive = NaiveSpecBlock(folder, streams, text[: position + 1])
        block = naive.first
        for step in range(3):
            np.testing.assert_allclose(logits[index, step], naive.logits(block), atol=2e-4)
            right = rank_right = True
            for slot, label in enumerate(text[position + 1 :][:SLOTS]):
                scores, classes = naive.logits(block)[slot], naive.rank_logits(block)[slot]
                rank = naive.tokens[np.argsort(-scores)].tolist().index(label)
                truth = 0 if rank < 1 else 1 if rank < 4 else 2 if rank < 10 else 3
                distance = np.array([1 + abs(guess - truth) + max(truth - guess, 0) for guess in range(4)], float)
                soft = distance**-2 / (distance**-2).sum()
                drafted[step, slot] += [-teacher[position + slot] @ special.log_softmax(scores)] * right
                ranked[step, slot] += [-soft @ special.log_softmax(classes) * distance[classes.argmax()]] * rank_right
                right, rank_right = right and rank == 0, rank_right and bool(classes.argmax() == truth)
            if step < 2:
                position += cuts[index][step] + 1
                block = naive.later(block, cuts[index][step], text[position])
    draft_loss = sum(0.8**slot * np.mean(values or [0]) for (_, slot), values in drafted.items()) / 3
    assert loss == pytest.approx(draft_loss + np.concatenate(list(ranked.values())).mean(), abs=1e-3)
    assert 0 < len(drafted[0, 1]) < len(drafted[0, 0])


def play(player, requests, net_seconds):
    arms = []
    for _ in range(requests):
        arms.append(arm := player.choose(2.0))
        if arm:
            player.reward(arm, 2.0, net_seconds[arm], fell=False)
    return arms


def test_the_bandit_explores_and_then_takes_only_what_pays():
    arms = play(Bandit(), 340, {"heads": 1, "everything": -1})
    assert arms[:34] == [None] * 10 + ["heads", None, None, "everything", None, None] * 4
    assert arms[34:].count("heads") > 85 > 15 > arms[34:].count("everything")
    assert play(Bandit(), 340, {"heads": -1, "everything": -1})[34:].count(None) > 270


def test_three_falls_in_a_row_roll_back():
    player, falls = Bandit(), [True, True, False, True, True, True]
    assert [player.reward("heads", 1, 5, fell=fell) for fell in falls] == [False] * 5 + [True]
    assert player.values == {"heads": 0, "everything": 0}


@pytest.fixture(scope="module")
def adapting(target, tmp_path_factory):
    drafter = {"kind": "specblock", "model": write_eagle(tmp_path_factory.mktemp("drafter"), "specblock")}
    drafter |= {"adapt": True, "adapt_rate": 0.1, "adapt_horizon": 10**6}
    return Engine(
        target().model,
        {"drafter": drafter, "forest": {"budget": 15}, "engine": ENGINE | {"max_concurrency": 2, "max_context": 48}},
    )


@pytest.fixture
def _eager(monkeypatch):
    monkeypatch.setattr(bandit, "COOL_DOWN", 0)


SETTINGS = [SamplingParams(max_tokens=20, temperature=t, seed=1) for t in (0, 0, 0.3)]


def weights(engine):
    return jax.device_get(jax.tree.leaves(engine._engine.core.executor.models.drafter))


@pytest.mark.exhaustive
def test_the_learner_never_sees_a_request_with_a_salt(adapting, monkeypatch):
    seen = []
    monkeypatch.setattr(adaptation.Adaptation, "note", lambda _, request, *rest: seen.append(request.tokens[0]))
    adapting.generate([[1, 2], [3, 4]], [SamplingParams(max_tokens=4, cache_salt=salt) for salt in ("a", None)])
    assert seen == [3]


@pytest.mark.usefixtures("_eager")
@pytest.mark.exhaustive
@pytest.mark.warmed_up
def test_adapting_raises_acceptance_and_changes_no_token(adapting, target):
    plain = token_ids(Engine(target().model, {"engine": ENGINE}).generate(PROMPTS, SETTINGS))
    results = run_trial(adapting._engine, PROMPTS * 25, SETTINGS * 25).results
    assert token_ids(results) == plain * 25
    # The first prompt's answer repeats a token that the drafter's vocabulary lacks.
    learnable = [result for index, result in enumerate(results) if index % 3]
    assert tokens_per_round(learnable[-4:]) > 1.5 * tokens_per_round(learnable[:4])
    assert adapting.report()["compiles_after_warmup"] == 0
    assert (
        run_trial(adapting._engine, PROMPTS, SETTINGS).results[:2] == results[:2]
    )  # a trial starts from the first weights


@pytest.mark.usefixtures("_eager")
def test_an_adapted_drafter_is_saved_and_loads_again(target, tmp_path):
    def engine(model, **keys):
        drafter = {"kind": "specblock", "model": str(model), "adapt": True, "adapt_rate": 0.1, "adapt_horizon": 10**6}
        sizes = ENGINE | {"max_concurrency": 2, "max_context": 48}
        return Engine(target().model, {"drafter": drafter | keys, "forest": {"budget": 15}, "engine": sizes})

    first, saved = write_eagle(tmp_path / "first", "specblock"), str(tmp_path / "saved")
    learning = engine(first, adapt_output=saved)
    before = weights(learning)
    learning.generate(PROMPTS * 6, SETTINGS * 6)
    assert not all(map(np.array_equal, weights(learning), before))
    np.testing.assert_equal(weights(engine(saved, adapt_output=saved)), weights(learning))
    with pytest.raises(InputError, match="holds a model, which would be replaced"):
        engine(first, adapt_output=str(first))
    with pytest.raises(InputError, match=r"make it drafter\.model too"):
        engine(first, adapt_output=saved)


@pytest.mark.usefixtures("_eager")
@pytest.mark.parametrize("rate", [np.nan, -0.1], ids=["not-finite", "harmful"])
def test_bad_updates_are_dropped_and_serving_goes_on(adapting, monkeypatch, rate):
    adapting._engine.core.reset()
    learner, before, copies = adapting._engine.core._learning._learner, weights(adapting), []
    step = adaptation.Adaptation._step
    monkeypatch.setattr(learner, "_rate", np.float32(rate))
    monkeypatch.setattr(learner, "_step", lambda *arguments: copies.append(learner._copy) or step(learner, *arguments))
    results = adapting.generate(PROMPTS[1:2] * 16, SETTINGS[0])
    assert results == results[:1] * 16
    np.testing.assert_equal(weights(adapting), before)
    assert [copy is copies[0] for copy in copies[:4]] == ([True] * 4 if np.isnan(rate) else [True, False, False, True])
