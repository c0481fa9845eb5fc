"""What a user of the public types and stages meets: their errors, their traces, and the released constructors."""

import contextlib
import dataclasses
import importlib
import inspect
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import TypeCheckError

from forest_jax import Batch, Drafter, Forest, Pool, SamplingParams, accept, grow, pack
from forest_jax.drafters.protocol import Wrapped, Wrapper
from forest_jax.drafters.search.beam import Beam, Edges, search
from forest_jax.forest import acceptance, growth, packing
from forest_jax.forest.batch import DraftThresholds
from forest_jax.forest.sampling.noise import gumbel_noise
from forest_jax.forest.selection import top_k
from forest_jax.preflattened import Preflattened
from forest_jax.round import draft
from pallas_kernels.tree_attention import interleave_kv, tree_attention
from tests import shapes
from tests.forest.test_sampling import batch_of

POOL = Pool(np.array([[11, 12, 13]]), np.array([[-1, -1, 1]]), np.log(np.float32([[0.5, 0.4, 0.3]])), 2)
CHOSEN, ANCHORS = np.ones((1, 3), bool), (np.array([10]), np.array([5]))


def forest_of(pool=POOL):
    return pack(pool, CHOSEN, *ANCHORS, 4)


def drafted(result):
    @jax.tree_util.register_static
    class Mine(Drafter):
        def draft(self, state, batch):
            return result

    return draft(Preflattened(Mine()), (), batch_of([SamplingParams()] * 2), 15)


WRONG_CALLS = {
    "choices has shape (2,), not (4,)": lambda: accept(forest_of(), np.array([12, 0])),
    "choices has dtype float32, but must hold integers": lambda: accept(forest_of(), np.zeros(4)),
    "pool.token has shape (3,), not (requests, candidates)": lambda: grow(jax.tree.map(lambda a: a[0], POOL), 2),
    "pool.priority has shape (3,), not (1, 3)": lambda: grow(dataclasses.replace(POOL, priority=np.zeros(3)), 2),
    "pool.parent is a list, not an array": lambda: forest_of(dataclasses.replace(POOL, parent=[[-1, -1, 1]])),
    "budget must be an integer from 0, not 1.5": lambda: grow(POOL, 1.5),
    "threshold is a probability, and cannot be -1.0": lambda: grow(POOL, 2, threshold=-1.0),
    "room has shape (2,), not (1,)": lambda: grow(POOL, 2, np.array([1, 1])),
    "chosen has dtype int32, but must hold booleans": lambda: pack(POOL, np.array([[0, 1, 2]]), *ANCHORS, 4),
    "anchor_position has shape (), not (1,)": lambda: pack(POOL, CHOSEN, ANCHORS[0], 5, 4),
    "Mine.draft must return a pool and its state, not a Pool": lambda: drafted(POOL),
    "Mine.draft's pool is a tuple, not a Pool": lambda: drafted(((), POOL)),
    "Mine.draft's pool.token has shape (1, 3), not (2, candidates)": lambda: drafted((POOL, ())),
}


@pytest.mark.usefixtures("_unchecked_shapes")
@pytest.mark.parametrize("message", WRONG_CALLS)
def test_a_wrong_argument_is_named(message):
    with pytest.raises(ValueError) as error:  # noqa: PT011
        WRONG_CALLS[message]()
    assert message in str(error.value)


def test_the_annotations_are_enforced_while_testing():
    seed, position, token = np.zeros((3, 2), np.uint32), np.zeros(3, int), np.zeros((3, 5), int)
    jax.eval_shape(gumbel_noise, seed, position, token)
    with pytest.raises(TypeCheckError, match="position"):  # it would broadcast
        gumbel_noise(seed, position[:1], token)
    with pytest.raises(TypeCheckError, match="scores"):
        top_k(token, 2)
    for name in shapes.CHECKED:  # none has moved, or was imported too early
        assert type(importlib.import_module(name).__loader__).__module__.startswith("jaxtyping"), name


@pytest.mark.parametrize("module", [growth, packing, acceptance], ids=["grow", "pack", "accept"])
def test_a_stage_is_traced_and_checked_once_for_a_bucket(module, monkeypatch):
    def run(pool, rows):
        forest = pack(pool, grow(pool, rows - 1), *ANCHORS, rows)
        return accept(forest, np.full(rows, 12))

    check = "check_array" if module is acceptance else "check_pool"
    monkeypatch.setattr(module, check, chex.assert_max_traces(getattr(module, check), n=1))
    chex.clear_trace_counter()
    for stage in (grow, pack, accept):
        stage.clear_cache()
    assert run(POOL, 3).count.tolist() == [2]
    assert run(dataclasses.replace(POOL, token=POOL.token + 5), 3).count.tolist() == [1]
    with pytest.raises(AssertionError, match="traced > 1 times"):
        run(POOL, 4)


def test_no_request_settings_make_a_round_trace_again(make_engine):
    @jax.tree_util.register_static
    class Repeating(Drafter):
        max_depth = 1

        def draft(self, state, batch):
            token = batch.anchor_token[:, None]
            return Pool(token, jnp.full_like(token, -1), jnp.zeros(token.shape), 1), state

    chex.clear_trace_counter()
    engine = make_engine(Repeating(), forest={"budget": 1}, max_concurrency=1)
    Repeating.draft = chex.assert_max_traces(Repeating.draft, n=1)
    for params in ({}, {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "seed": 1}, {"presence_penalty": 1}):
        engine.generate([[5, 6, 5]], SamplingParams(max_tokens=6, **params))


@pytest.mark.parametrize(
    ("public", "released"),
    [(Batch, ["calibration", "terms"]), (Pool, ["estimate", "proposal", "levels"]), (Forest, ["estimate", "proposal"])],
)
def test_the_released_optional_fields_are_taken_and_kept_but_not_listed(public, released):
    names = [field.name for field in dataclasses.fields(public)]
    assert list(inspect.signature(public).parameters) == names
    assert not set(names) & set(released)
    required = range(len(names))
    plain = public(*required)
    assert type(plain) is type(public(*required, None, **{released[-1]: None})) is public

    for place, name in enumerate(released):
        expected = [7 if other == name else None for other in released]
        given = public(*required, **{name: 7})
        copies = [
            public(*required, *expected[: place + 1]),
            dataclasses.replace(plain, **{name: 7}),
            dataclasses.replace(given, **{names[0]: 0}),
            jax.tree.map(lambda leaf: leaf, given),
            pickle.loads(pickle.dumps(given)),
        ]
        for copy in copies:
            assert isinstance(copy, public)
            assert [getattr(copy, other) for other in released] == expected
        chex.assert_trees_all_equal(given, *copies)
        assert getattr(plain, name) is None
        chex.assert_trees_all_equal_structs(dataclasses.replace(given, **{name: None}), plain)


def test_calibration_and_thresholds_reach_the_beam_through_a_replaced_batch():
    beam = Beam(depth=2, width=1, children=1, sharpness=1.0, stop_below=0.0, takes_thresholds=True)
    half = Edges(jnp.array([[[4]]]), jnp.log(jnp.full((1, 1, 1), 0.5)))

    @jax.jit
    def chances_and_estimates(batch):
        pool = search(beam, dataclasses.replace(batch, room=batch.room + 2), half, lambda *_: (half, None), None)
        return jnp.exp(pool.priority[0]), pack(pool, jnp.ones((1, 2), bool), *ANCHORS, 3).estimate

    batch = batch_of([SamplingParams()])
    chex.assert_trees_all_close(chances_and_estimates(batch), (np.array([0.5, 0.25]), None), atol=1e-6)
    thresholds = DraftThresholds(floor=np.zeros(1), stop_below=np.float32(0.9))
    steered = dataclasses.replace(batch, calibration=np.float32([[1, np.log(3)]]), terms=thresholds)
    chances, estimates = chances_and_estimates(steered)
    chex.assert_trees_all_close((chances, estimates[1]), (np.array([0.75, 0]), np.log(0.5)), atol=1e-6)


def test_a_wrapper_passes_observe_on():
    class Counting(Drafter):
        def observe(self, state, *round_):
            return state + 1

    assert Wrapper(Counting()).observe(Wrapped(0, "own"), None, None, None, None) == Wrapped(1, "own")


@pytest.mark.exhaustive("True")
@pytest.mark.parametrize("sets_mesh", [False, True])
def test_the_stages_take_arrays_on_explicit_axes(sets_mesh):
    mesh = jax.make_mesh((2,), ("x",))
    queries, keys, values, committed = np.random.default_rng(0).normal(size=(4, 8, 2, 64)).astype(np.float32)

    def run(place):
        pool = jax.tree.map(lambda array: place(np.tile(array, (2, 1)), "x"), POOL)
        chosen = place(grow(pool, 5, place(np.array([2, 2]), "x")), "x")
        forest = pack(pool, chosen, *(place(np.tile(each, 2), "x") for each in ANCHORS), 8)
        accepted = accept(forest, place(np.array([12, 0, 13, 9, 11, 7, 0, 0]), "x"))
        pending = interleave_kv(place(keys, None, "x"), place(values, None, "x"))
        pages = place(np.tile(committed.reshape(1, 8, -1), 2), None, None, "x")
        layout = forest.attention_layout(jnp.zeros((2, 1), int), jnp.array([5, 5]))
        return pool.depth, accepted, tree_attention(place(queries, None, "x"), pending, pages, layout)

    expected = run(lambda array, *axes: jnp.asarray(array))
    with jax.set_mesh(mesh) if sets_mesh else contextlib.nullcontext():
        depth, accepted, mixed = run(
            lambda array, *axes: jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))
        )
    assert accepted.tokens.tolist() == [[12, 13, 9], [11, 7, -1]]
    assert mixed.sharding.shard_shape(mixed.shape) == (8, 1, 64)
    chex.assert_trees_all_close(*jax.device_get([(depth, accepted, mixed), expected]), atol=1e-5)
