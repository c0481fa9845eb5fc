"""What retrieval learns from a request with a `cache_salt` serves that salt alone."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from forest_jax import Engine, SamplingParams, load_model
from forest_jax.drafters.retrieval import successors
from forest_jax.drafters.retrieval.nodes import Likeliest
from forest_jax.drafters.retrieval.successors import SuccessorTable
from tests.drafters.test_retrieval_parts import nodes_of
from tests.tiny import random_prompts

PROMPT = random_prompts(1)[0]


def retrieving(tiny, **drafter):
    config = {"drafter": {"kind": "retrieval", "depth": 5} | drafter, "forest": {"budget": 12}}
    return Engine(load_model(tiny), config | {"engine": {"max_concurrency": 1, "prefix_cache": False}})


def rounds(engine, salt):
    """Log probabilities make every request take the one program that knows salts."""
    return engine.generate([PROMPT], SamplingParams(max_tokens=24, cache_salt=salt, logprobs=0))[0].rounds


@pytest.mark.parametrize("keys", [{}, {"share_outputs": True}], ids=["short-contexts", "shared-outputs"])
@pytest.mark.exhaustive("shared-outputs")
def test_a_repeated_answer_is_faster_only_under_the_same_salt(tiny, tmp_path, keys):
    engine = retrieving(tiny, **keys)
    engine.save_table(tmp_path / "fresh")
    cold = rounds(engine, "a")
    assert rounds(engine, "a") < 0.7 * cold
    assert rounds(engine, "b") == cold
    engine.save_table(tmp_path / "salted")
    np.testing.assert_equal(load_file(tmp_path / "salted"), load_file(tmp_path / "fresh"))

    unsalted = rounds(engine, None)
    assert unsalted == rounds(retrieving(tiny, **keys), None)
    assert rounds(engine, "c") > 0.9 * cold  # only the ranker has learnt from the request without a salt
    engine.save_table(tmp_path / "warm")
    assert rounds(retrieving(tiny, table=str(tmp_path / "warm"), **keys), "d") < 0.7 * cold


def test_a_salt_alone_takes_a_greedy_request_out_of_the_shared_table(tiny):
    engine = retrieving(tiny)
    engine.generate([PROMPT], SamplingParams(max_tokens=24, cache_salt="a"))
    assert rounds(engine, None) == rounds(retrieving(tiny), None)


@pytest.mark.parametrize("kind", ["graft", "treegraft"])
@pytest.mark.exhaustive
def test_retrieval_beside_another_drafter_keeps_salts_apart_too(tiny, tiny_drafter, tmp_path, kind):
    keys = {"kind": "lm", "graft": True, "depth": 1} if kind == "graft" else {"kind": kind, "calls": "c"}
    engine = retrieving(tiny, model=tiny_drafter, **keys)
    cold, warm, other = (rounds(engine, salt) for salt in "aab")
    assert warm < cold == other
    engine.save_table(tmp_path / "table")
    assert not len(load_file(tmp_path / "table")["key"])


def test_salts_that_want_one_place_in_one_round_are_not_averaged(monkeypatch):
    monkeypatch.setattr(successors, "_MOST_SALTED_ENTRIES", 1)
    table = SuccessorTable.empty(50, 2, shares_outputs=False).with_salted_entries()
    nodes = jax.device_put(nodes_of([[1, 2, 3]] * 3)._replace(salt=np.int32([[5, 6], [5, 7], [0, 0]])))
    yes = np.ones(3, bool)
    likeliest = Likeliest(np.int32([[10, 11], [20, 21], [30, 31]]), np.float32([[0.6, 0.3]] * 3), yes, yes)
    guesses = jax.jit(lambda table, rows: table.learn(nodes, rows).guesses(nodes))(table, likeliest)
    assert [set(row) - {-1} for row in guesses.token.tolist()] == [{10, 11}, set(), {30, 31}]
