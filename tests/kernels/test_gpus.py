"""Which kernels a GPU gets, and that the Mosaic ones lower for each card with no CUDA library installed."""

import functools
import logging
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from forest_jax import SamplingParams
from forest_jax.benchmark import decoding
from forest_jax.benchmark.random_models import needs_of
from forest_jax.models.backends import Backends, select_backends
from pallas_kernels import choice, gpus, tiles
from pallas_kernels.grouped_matmul.api import grouped_matmul
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_scan import commit_scan, tree_scan
from tests.kernels.cases import naive_attention, random_case
from tests.kernels.stand_ins import CAPABILITIES, failing_on_a_race, forget_the_interpreters_failure, stand_in_for
from tests.kernels.test_tree_scan import random_forest, random_inputs

needs_mosaic = pytest.mark.skipif(not gpus.has_mosaic(), reason="this JAX is too old for the Mosaic GPU kernels")
HYBRID = decoding.TINY_MODELS["hybrid"] | {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 32,
}
HEADS = {"heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16, "dtype": jnp.float16}


def card(capability):
    return SimpleNamespace(platform="gpu", device_kind="Some GPU", compute_capability=capability)


@pytest.fixture
def pick(monkeypatch, tmp_path):
    """The kernels for attention, scan and experts."""
    monkeypatch.setattr(tiles, "own_file", lambda: tmp_path / "tiles.json")
    choice.warn_once.cache_clear()

    def run(capability, *, triton=True, mosaic=True, dtype="bfloat16", trial=False, **wanted):
        monkeypatch.setattr(gpus, "has_triton", lambda: triton)
        monkeypatch.setattr(gpus, "has_mosaic", lambda: mosaic)
        needs = needs_of(HYBRID)._replace(dtype=jnp.dtype(dtype))
        picked = select_backends(needs, card(capability), wanted, trial=trial)
        return picked.attention, picked.scan, picked.experts

    return run


@pytest.mark.parametrize("capability", ["8.0", "8.9", "9.0", "10.0", "12.0"])
def test_triton_is_kept_while_jax_has_it(pick, capability):
    assert pick(capability) == pick(capability, mosaic=False) == ("gpu",) * 3
    assert pick(capability, triton=False) == pick(capability, triton=False, scan="gpu") == ("mosaic",) * 3


@pytest.mark.parametrize("capability", ["7.5", "gfx90a"])
def test_other_gpus_get_xla(pick, capability):
    assert pick(capability) == ("reference",) * 3


def test_what_mosaic_cannot_take_is_named(pick, caplog):
    assert pick("9.0", triton=False, dtype="float32") == ("reference", "mosaic", "reference")
    assert "using XLA in place of the mosaic attention kernel" in caplog.text


def test_the_kernel_that_was_timed_faster_wins(pick):
    tiles.store(tiles.own_file(), "Some GPU", {"attention": "hopper", "experts": "mosaic"})
    assert pick("9.0") == ("hopper", "gpu", "mosaic")
    assert pick("9.0", mosaic=False) == ("gpu",) * 3


def test_a_kernel_that_fails_its_trial_gives_way_to_the_other_form(pick, monkeypatch, caplog):
    monkeypatch.setattr(choice, "_trial_failure", lambda kernel, backend, device: backend == "gpu" and "it is wrong")
    with caplog.at_level(logging.WARNING):
        assert pick("8.9", trial=True) == ("mosaic",) * 3
    assert "using mosaic in place of the gpu scan kernel: it is wrong" in caplog.text


def test_the_gpu_back_end_outlives_triton(monkeypatch):
    monkeypatch.setattr(gpus, "has_triton", lambda: False)
    monkeypatch.setitem(sys.modules, "pallas_kernels.tree_attention.triton", None)
    arguments, seen = random_case(0, sizes=[3], contexts=[20], **HEADS)
    attend = jax.jit(functools.partial(tree_attention, backend="gpu_interpret"))
    if gpus.has_mosaic():
        np.testing.assert_allclose(attend(*arguments), naive_attention(arguments[0], arguments[3], seen), atol=4e-3)
    else:
        with pytest.raises(ValueError, match=r"need JAX 0\.11\.2"):
            attend(*arguments)


@needs_mosaic
@pytest.mark.parametrize("name", CAPABILITIES)
@pytest.mark.exhaustive("b200")
def test_every_kernel_lowers(name, monkeypatch):
    from jax.experimental.mosaic.gpu import utils

    from pallas_kernels import mosaic

    device = card(".".join(map(str, CAPABILITIES[name])))
    for module in (mosaic, utils.jex_backend):
        monkeypatch.setattr(module, "get_default_device", lambda: device)
    random = np.random.default_rng(0)

    def all_three(attention, layout, keep, inputs, weights):
        _, records = tree_scan(**inputs, layout=layout, backend="mosaic")
        return (
            tree_attention(*attention, backend="mosaic"),
            commit_scan(inputs["state"], records, keep, layout, backend="mosaic"),
            grouped_matmul(weights[0], weights, jnp.array([0, 64]), backend="mosaic"),
        )

    attention, _ = random_case(0, sizes=[30], contexts=[20], **HEADS | {"page_size": 64})
    arguments = attention, *random_forest(random, (3,), 8), random_inputs(random, 8), np.ones((1, 64, 64), np.float16)
    program = jax.jit(all_three).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("custom_call @mosaic_gpu") == 4


@needs_mosaic
@pytest.mark.exhaustive
def test_the_stand_in_for_cp_async_notices_a_wait_that_is_too_short(monkeypatch):
    from pallas_kernels import mosaic

    stand_in_for("l4", monkeypatch)
    wait = mosaic.CpAsyncRing._wait_for_all_but
    monkeypatch.setattr(mosaic.CpAsyncRing, "_wait_for_all_but", lambda *of: wait(*of[:2], of[2] and of[2] + 1))
    arguments, seen = random_case(0, sizes=[3], contexts=[180], **HEADS | {"page_size": 64})
    with pytest.raises(
        (AssertionError, pytest.fail.Exception, jax.errors.JaxRuntimeError), match=r"(?i)race|Not equal"
    ):
        check_attention(arguments, seen)


def check_attention(arguments, seen):
    try:
        with failing_on_a_race("mosaic_interpret"):
            output = np.asarray(jax.jit(functools.partial(tree_attention, backend="mosaic_interpret"))(*arguments))
    finally:
        forget_the_interpreters_failure()
    np.testing.assert_allclose(output, naive_attention(arguments[0], arguments[3], seen), atol=4e-3)


@needs_mosaic
@pytest.mark.exhaustive
def test_the_mosaic_kernels_pass_their_trials():
    for kernel, trial in needs_of(HYBRID).kernels().items():
        assert kernel == "matmul" or trial.relative_error("mosaic_interpret") < trial.tolerance


@needs_mosaic
@pytest.mark.exhaustive
def test_a_hybrid_decodes_trees_through_the_mosaic_kernels(monkeypatch):
    monkeypatch.setattr(decoding, "_PROMPTS", (2, 9))
    monkeypatch.setattr(decoding, "_PARAMS", SamplingParams(max_tokens=10, logprobs=8))
    kernels = Backends("mosaic_interpret", "xla", "mosaic_interpret", "mosaic_interpret")
    outcome = decoding.check_decoding(needs_of(HYBRID), kernels)
    assert (outcome["problem"], outcome["tokens"]) == (None, 20)
