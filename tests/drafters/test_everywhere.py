"""The drafters of several passes and sources change no token: on a hybrid, sampled, preempted, and on a mesh."""

import shutil

import jax
import numpy as np
import pytest

from forest_jax import Engine, SamplingParams, load_model
from tests.drafters.block_models import write_drafter
from tests.drafters.eagle_models import write_eagle
from tests.engine.test_lossless import MIXED
from tests.random_models import CONFIGS, random_tensors, write_model
from tests.tiny import byte_tokenizer, random_prompts, token_ids, tokens_per_round

PROMPTS = [[7], *random_prompts(6, vocab=99)]
SECTIONS = {"forest": {"budget": 120}, "sampling": {"max_tokens": 24}}
SECTIONS |= {"engine": {"page_size": 4, "prefill_chunk": 16, "max_concurrency": 3, "max_context": 56, "pages": 28}}


def mtp_tensors(config):
    """The target's own attention layer, made into a head."""
    tensors = random_tensors(config)
    head = {name.replace("model.layers.1", "mtp.layers.0"): t for name, t in tensors.items() if ".layers.1." in name}
    head |= {
        f"mtp.{norm}.weight": tensors["model.norm.weight"]
        for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    return tensors | head | {"mtp.fc.weight": tensors["model.layers.1.self_attn.o_proj.weight"]}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("hybrid"), CONFIGS["hybrid"], mtp_tensors(CONFIGS["hybrid"]))
    return folder, token_ids(Engine(load_model(folder), SECTIONS).generate(PROMPTS, MIXED))


def section(name, folder):
    if name == "treegraft":
        return {"kind": name, "model": write_model(folder, CONFIGS["hybrid"], noise=0.1), "calls": "scs"}
    if name == "graft":
        return {
            "kind": "block",
            "model": write_drafter(folder, "dspark"),
            "graft": True,
            "calibrate": True,
            "prune": {1: 0.1},
        }
    if name == "specblock":
        return {"kind": name, "model": write_eagle(folder, name), "adapt": True, "graft": True, "prune": {2: 0.01}}
    return {"kind": name, "depth": 2, "children": 30} | (
        {"model": write_eagle(folder, "official")} if name == "eagle3" else {}
    )


@pytest.mark.parametrize(
    ("name", "data", "tensor"),
    [("graft", 1, 1), ("treegraft", 1, 1), ("eagle3", 1, 1), ("treegraft", 2, 2), ("specblock", 2, 2), ("mtp", 1, 2)],
)
@pytest.mark.exhaustive("treegraft*", "eagle3*", "specblock*", "mtp*")
def test_same_tokens(hybrid, tmp_path, name, data, tensor):
    if len(jax.devices()) < data * tensor:
        pytest.skip("this needs the virtual devices")
    config = SECTIONS | {"target": {"model": hybrid[0]}, "drafter": section(name, tmp_path)}
    engine = Engine.from_config(config, mesh=jax.make_mesh((data, tensor), ("data", "tensor")))
    for _ in range(3):  # the adapting one is updated from the eleventh request on
        results = engine.generate(PROMPTS, MIXED)
        assert token_ids(results) == hybrid[1]
    assert tokens_per_round(results) > 1.1


@pytest.mark.parametrize("name", ["graft", "treegraft", "eagle3", "specblock"])
@pytest.mark.exhaustive
def test_same_tokens_under_a_form(hybrid, tmp_path, name):
    """The form ends on a forced token, after which a mask leaves no logits for a drafter to learn from."""
    folder = shutil.copytree(hybrid[0], tmp_path / "target")
    vocabulary = {token: index for token, index in byte_tokenizer().get_vocab().items() if index < 99}
    tokenizer = byte_tokenizer()
    tokenizer.model = type(tokenizer.model)(vocabulary, [])
    tokenizer.save(str(folder / "tokenizer.json"))
    params = SamplingParams(structured_outputs={"regex": "(--[a-z]{2}){4}!!!"}, ignore_eos=True, prompt_logprobs=0)
    config = SECTIONS | {"target": {"model": str(folder)}}
    expected = Engine.from_config(config | {"drafter": {"kind": "none"}}).generate(PROMPTS, params)
    drafter = section(name, tmp_path / "drafter")
    shutil.copy(folder / "tokenizer.json", drafter["model"])
    engine = Engine.from_config(config | {"drafter": drafter})
    results = engine.generate(PROMPTS, params)
    assert token_ids(results) == token_ids(expected)
    assert {result.finish_reason for result in results} == {"stop"}
    assert tokens_per_round(results) > 1.5
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(engine._engine.core.executor.drafter_state(0)))
