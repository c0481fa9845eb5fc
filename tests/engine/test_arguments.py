"""What a library user passes to an `Engine`: wrong arguments, faulty drafters, and long lists of prompts."""

import jax
import jax.numpy as jnp
import pytest

from forest_jax import Drafter, Engine, InputError, Pool, SamplingParams, load_model
from tests.tiny import random_prompts

pytestmark = pytest.mark.usefixtures("_unchecked_shapes")

CONFIG = {"forest": {"budget": 3}, "engine": {"max_concurrency": 1}, "sampling": {"max_tokens": 4}}
CHAIN = Pool(jnp.array([[1, 2]]), jnp.array([[-1, 0]]), jnp.zeros((1, 2)), 2)


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(tiny)


WRONG_CALLS = {
    "Engine.from_model takes a hub id": lambda _: Engine("someone/model"),
    "a model goes to --model or Engine.from_model": lambda _: Engine.from_config("someone/model"),
    "a preset's name or a mapping, not a Model": Engine.from_config,
    "a preset's name or a mapping, not a SamplingParams": lambda model: Engine(model, SamplingParams()),
    "overrides must be a list .* not 'a=b'": lambda _: Engine.from_config("quickstart", "a=b"),
    "overrides must be a list .* not {'sampling'": lambda _: Engine.from_model("someone/model", {"sampling": {}}),
    "goes in the config, as drafter.model": lambda model: Engine(model, drafter="someone/drafter"),
    "must be an instance of Drafter": lambda model: Engine(model, drafter=Drafter),
    "mesh must be a Mesh": lambda model: Engine(model, mesh=jax.devices()),
    "params must be one SamplingParams": lambda model: Engine(model, CONFIG).generate("Hi", 16),
}


@pytest.mark.parametrize("cause", WRONG_CALLS)
def test_a_wrong_argument_is_named(model, cause):
    with pytest.raises(InputError, match=cause):
        WRONG_CALLS[cause](model)


def drafter_with(bases=(Drafter,), *, is_pytree=True, **members):
    kind = type("Mine", bases, {"max_depth": 2, "draft": lambda self, state, batch: (CHAIN, state)} | members)
    return (jax.tree_util.register_static(kind) if is_pytree else kind)()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"draft": lambda *_: CHAIN}, "Mine.draft must return a pool and its state"),
        ({"draft": lambda *_: (jax.tree.map(lambda array: array[0], CHAIN), ())}, r"Mine.draft's pool.token has shape"),
        ({"is_pytree": False}, "Mine must be a pytree"),
        ({"bases": ()}, "Mine lacks init_state, observe, max_lag"),
        ({"max_depth": lambda self: 2}, "Mine.max_depth must be an integer from 0, not <bound method"),
        ({"max_depth": -1}, "Mine.max_depth must be an integer from 0, not -1"),
    ],
    ids=["only a pool", "no batch axis", "no pytree", "no subclass", "no property", "negative depth"],
)
def test_a_faulty_drafter_is_named(model, fault, cause):
    with pytest.raises(ValueError, match=cause):
        Engine(model, CONFIG, drafter=drafter_with(**fault)).generate([[1, 2]])


def test_a_long_list_is_encoded_as_it_is_decoded(plain, naive):
    read = []

    class Watched(list):
        def __iter__(self):
            read.append(id(self))
            return super().__iter__()

    prompts = [Watched(prompt) for prompt in random_prompts(300, longest=5)]
    updates = plain.stream(prompts, SamplingParams(max_tokens=1))
    first = next(updates)
    assert 0 < len(set(read)) < 150
    tokens = {update.index: update.result.token_ids for update in (first, *updates)}
    assert tokens == {index: naive.greedy(prompt, 1) for index, prompt in enumerate(prompts)}


def test_a_late_prompt_has_its_own_seed_and_a_wrong_one_fails_alone(plain):
    *equal, wrong = plain.generate([*[[1, 2]] * 150, [256]], SamplingParams(max_tokens=4, temperature=100))
    assert len({tuple(result.token_ids) for result in equal}) == 150
    assert "outside the vocabulary" in wrong.error
