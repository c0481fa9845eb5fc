"""Eight CPU devices in one process."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from forest_jax import Drafter, Engine, InputError, Pool, SamplingParams, load_model
from forest_jax.drafters.retrieval.successors import Entries
from forest_jax.models.loading.tensors import Stored
from tests.random_models import CONFIGS, random_tensors, write_model
from tests.tiny import random_prompts, token_ids, tokens_per_round

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these need the eight virtual devices")

PROMPTS = random_prompts(7, vocab=99)
PARAMS = [
    SamplingParams(logprobs=3),
    SamplingParams(temperature=0.3, seed=1),
    SamplingParams(temperature=0.4, top_k=20, seed=2, max_tokens=9),
    SamplingParams(temperature=0.3, top_p=0.8, seed=3),
    SamplingParams(temperature=1, min_p=0.3, seed=4, logprobs=20),
    SamplingParams(repetition_penalty=1.5, max_tokens=5),
    SamplingParams(presence_penalty=0.5, frequency_penalty=0.3),
]
ENGINE = {"max_concurrency": 1, "page_size": 4, "prefill_chunk": 16}
SEARCH = {"depth": 4, "width": 2, "children": 3, "stop_below": 0}


def mesh_of(data, tensor):
    return Mesh(np.array(jax.devices()[: data * tensor]).reshape(data, tensor), ("data", "tensor"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(
        lambda name, noise=0.0: write_model(tmp_path_factory.mktemp(name), CONFIGS[name], noise=noise)
    )


@pytest.fixture(scope="module")
def alone(folder):
    """The results on one device."""

    def decode(name):
        return engine_on(folder, name, 1, 1, {"kind": "lm", "model": folder(name, 0.05)}).generate(PROMPTS, PARAMS)

    return functools.cache(decode)


def engine_on(folder, name, data, tensor, drafter, **engine):
    config = {"target": {"model": folder(name)}, "mesh": {"data": data, "tensor": tensor}, "drafter": drafter | SEARCH}
    config |= {"engine": ENGINE | {"max_concurrency": data} | engine, "sampling": {"max_tokens": 20}}
    return Engine.from_config(config | {"forest": {"budget": 12 * data}})


@pytest.mark.parametrize(
    ("name", "data", "tensor"),
    [*((name, *mesh) for name in ("dense", "moe", "hybrid") for mesh in ((2, 4), (1, 8))), ("mamba", 1, 8)],
)
@pytest.mark.exhaustive("dense*", "moe*", "*-1-8")
def test_tokens_equal_those_of_one_device(folder, alone, name, data, tensor):
    engine = engine_on(folder, name, data, tensor, {"kind": "lm", "model": folder(name, 0.05)})
    results = engine.generate(PROMPTS, PARAMS)
    assert token_ids(results) == token_ids(alone(name))
    assert tokens_per_round(results) == pytest.approx(tokens_per_round(alone(name)), rel=0)
    assert tokens_per_round(results) > 1.5
    for index in (0, 4):
        for ours, theirs in zip(results[index].logprobs, alone(name)[index].logprobs, strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
            assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-4)


@pytest.mark.exhaustive
def test_uneven_shards_that_run_out_of_pages(folder, alone):
    engine = engine_on(
        folder, "hybrid", 2, 4, {"kind": "retrieval"}, max_concurrency=3, pages=26, max_context=52, matmul="xla"
    )
    scheduler, loads = engine._engine.core.scheduler, set()
    results = {}
    for update in engine.stream(PROMPTS * 2, PARAMS * 2):
        loads.add(tuple(len(replica.running) for replica in scheduler.replicas))
        results[update.index] = update.result
    assert token_ids(results[index] for index in range(14)) == token_ids(alone("hybrid")) * 2
    assert max(map(sum, loads)) <= 3
    assert any(first != second for first, second in loads)
    assert scheduler.preemptions > 0
    assert [replica.pages.available for replica in scheduler.replicas] == [13] * 2
    # Each data shard learns a table of its own, from all devices' columns of the logits.
    words = np.asarray(engine._engine.core.executor.state.drafter.table.words)
    tables = words.reshape(2, 4, -1, words.shape[-1])
    assert (tables == tables[:, :1]).all()
    assert (tables[0] != tables[1]).any()
    assert 75 <= Entries.from_words(tables[0, 0]).token.max() < 99


@pytest.mark.exhaustive
def test_a_drafter_that_the_mesh_does_not_divide_is_copied(folder, alone, tmp_path):
    """It is the usual drafter with one more MLP channel, of zeros."""
    tensors = random_tensors(CONFIGS["dense"], 0.05)
    padded = {name: np.pad(tensor, [(0, int(size == 48)) for size in tensor.shape]) for name, tensor in tensors.items()}
    small = write_model(tmp_path, CONFIGS["dense"] | {"intermediate_size": 49}, padded)
    with pytest.raises(InputError, match="does not divide the 49 MLP channels"):
        load_model(small, mesh=mesh_of(2, 4))
    drafter = load_model(small, mesh=mesh_of(2, 4), as_drafter=True)
    assert all(leaf.is_fully_replicated for leaf in jax.tree.leaves(drafter.decoder))
    with pytest.raises(InputError, match="does not divide"):
        Engine(drafter)
    results = engine_on(folder, "dense", 1, 8, {"kind": "lm", "model": small}).generate(PROMPTS, PARAMS)
    assert token_ids(results) == token_ids(alone("dense"))
    assert tokens_per_round(results) == tokens_per_round(alone("dense"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Successor(Drafter):
    """Has a weight and a scalar of state, and reads whole logits."""

    priority: jax.Array

    @property
    def max_depth(self):
        return 1

    def init_state(self, capacity):
        return {"rounds": jnp.int32(0), "next": jnp.zeros(99, jnp.int32)}

    def draft(self, state, batch):
        token = state["next"][batch.anchor_token][:, None]
        return Pool(token, jnp.full_like(token, -1), jnp.full(token.shape, self.priority), 1), state

    def observe(self, state, batch, forest, verified, accepted):
        assert verified.logits.shape[1] == 99
        learnt = state["next"].at[forest.token[forest.scored_rows]].set(verified.logits.argmax(1))
        return {"rounds": state["rounds"] + 1, "next": learnt}


def test_a_drafter_of_ones_own_on_a_mesh_in_memory(folder, alone):
    mesh = jax.make_mesh((4, 1, 1), ("tensor", "expert", "data"), devices=jax.devices()[4:])
    config = {"forest": {"budget": 15}, "engine": ENGINE, "sampling": {"max_tokens": 20}}
    spread, single = (
        Engine(load_model(folder("dense"), mesh=place), config, drafter=Successor(jnp.float32(0)), mesh=place)
        for place in (mesh, None)
    )
    results = spread.generate(PROMPTS, PARAMS)
    assert token_ids(results) == token_ids(alone("dense"))
    assert tokens_per_round(results) == tokens_per_round(single.generate(PROMPTS, PARAMS)) > 1


def test_each_device_reads_and_holds_only_its_shard(folder, monkeypatch):
    reads, read = {}, Stored.read

    def spy(self, *where):
        values = read(self, *where)
        reads.setdefault(self.name.removeprefix("model.layers."), []).append(values.size / np.prod(self.shape))
        return values

    monkeypatch.setattr(Stored, "read", spy)
    decoder = load_model(folder("hybrid"), matmul="xla", experts="reference", mesh=mesh_of(2, 4)).decoder
    assert reads["1.self_attn.o_proj.weight"] == [1 / 4] * 4
    assert reads["1.self_attn.k_proj.weight"] == [1 / 2] * 4  # two devices share each KV head
    assert reads["0.mlp.experts.5.up_proj.weight"] == [1]
    assert sum(reads["0.linear_attn.in_proj_qkvz.weight"]) == pytest.approx(1)
    assert max(reads["lm_head.weight"]) == 25 / 99
    leaves = jax.tree.leaves(decoder)
    assert sum(leaf.addressable_data(0).size for leaf in leaves) < 0.32 * sum(leaf.size for leaf in leaves)


@pytest.mark.parametrize(
    ("changes", "mesh", "message"),
    [
        (
            {"num_attention_heads": 12},
            {"tensor": 8},
            "12 attention heads .* use data=2 tensor=4, data=4 tensor=2, data=8",
        ),
        ({"num_attention_heads": 24, "num_key_value_heads": 3}, {"tensor": 8}, "3 KV heads .* use data=8 tensor=1$"),
        ({"num_experts": 6}, {"data": 2, "tensor": 4}, "6 experts .* use data=4 tensor=2"),
        ({"linear_num_value_heads": 4}, {"tensor": 8}, "4 recurrent heads"),
        ({}, {"data": 2, "tensor": 2}, r"needs 4 devices, but JAX has 8 \(cpu\)"),
        ({}, {"tensor": 0}, "mesh.tensor: Input should be greater"),
        ({}, {"tensor": 8, "hosts": 3}, "mesh.hosts: 3 cannot share the 1x8 devices"),
        ({}, {"tensor": 8, "hosts": 2, "host": 0}, "mesh.host: and mesh.coordinator go together"),
        ({}, {"tensor": 8, "hosts": 2, "host": 2, "coordinator": "localhost:1"}, "must be below mesh.hosts=2"),
        ({}, {"tensor": 8, "hosts": 2, "host": 0, "coordinator": "localhost"}, "must be host:port"),
    ],
)
def test_a_wrong_mesh_is_refused_without_any_weights(tmp_path, changes, mesh, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["hybrid"] | changes))
    with pytest.raises(InputError, match=message):
        Engine.from_config({"target": {"model": str(tmp_path)}, "mesh": mesh})


def test_a_mesh_in_memory_must_agree_with_model_and_config(folder):
    model = load_model(folder("dense"), mesh=mesh_of(2, 2))
    with pytest.raises(InputError, match="pass the mesh to load_model"):
        Engine(model, mesh=mesh_of(1, 4))
    with pytest.raises(InputError, match=r"mesh\.tensor=4, but the mesh in memory has 2"):
        Engine(model, {"mesh": {"tensor": 4}})
    with pytest.raises(InputError, match="the axis 'model'"):
        Engine(model, mesh=Mesh(np.array(jax.devices()), ("model",)))
    with pytest.raises(InputError, match="leaves no node for each of 2 data shards"):
        Engine(model, {"drafter": {"kind": "retrieval"}, "forest": {"budget": 1}})
