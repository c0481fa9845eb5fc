"""SmolLM2 from the Hugging Face Hub, against transformers."""

import collections
import dataclasses
import functools
import itertools
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from forest_jax import Engine, SamplingParams, grow, load_model
from forest_jax.cli import bench
from forest_jax.cli.prompts import read_prompts
from forest_jax.config.files import load_config
from forest_jax.drafters.wrappers.calibration import Calibrated
from forest_jax.round import draft
from tests.drafters.test_lm import BlindDrafter
from tests.tiny import token_ids, tokens_per_round

pytestmark = [pytest.mark.real_weights, pytest.mark.optimised]

ROOT = Path(__file__).parents[1]
SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
PROMPTS = [entry.prompt for entry in read_prompts(bench.OWN_PROMPTS)[:7]] + ["What is the capital of France?"]
GREEDY, SAMPLED = SamplingParams(max_tokens=32), SamplingParams(max_tokens=20, temperature=1)
QUESTIONS = [
    "Tom has 3 boxes of 12 pencils. He gives 10 pencils to his sister. How many pencils does he have left?",
    "A shirt costs $15 and a hat costs $8. How much do 2 shirts and 3 hats cost?",
    "A baker makes 48 rolls and sells half of them. How many rolls are left?",
]
SETTINGS = [SamplingParams(max_tokens=48)] * 2 + [
    SamplingParams(max_tokens=32, temperature=0.8, top_p=0.9, repetition_penalty=1.1, seed=3)
]
# Tokens a round on the greedy questions, 7 to 15% below what was measured.
FLOORS = dict.fromkeys(["dartree", "ddtree", "pctree", "request-forest"], 2.8)
FLOORS |= {"chain": 2.0, "graft": 3.5, "specblock": 1.8, "treeflash": 3.15, "treegraft": 5.2, "treespark": 3.05}
load = functools.cache(load_model)


def make_engine(kind, concurrency, budget, dtype="float32"):
    config = {"drafter": {"kind": kind}, "forest": {"budget": budget}}
    config["engine"] = {"max_concurrency": concurrency, "max_context": 256, "prefill_chunk": 96}
    return Engine(load(SMALL, dtype), config, drafter=load(SMALL, "bfloat16") if kind == "lm" else None)


@pytest.fixture(scope="module")
def oracle():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    answers = []
    for prompt in PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0, inputs["input_ids"].shape[1] :].tolist()
        answers.append(
            (
                ids,
                tokenizer.decode(ids, skip_special_tokens=True),
                "stop" if ids[-1] == tokenizer.eos_token_id else "length",
            )
        )
    assert {reason for *_, reason in answers} == {"stop", "length"}
    return answers


@pytest.fixture(scope="module")
def plain_samples():
    return token_ids(make_engine("none", 1, 0).generate(PROMPTS, SAMPLED))


@pytest.mark.parametrize(("concurrency", "budget"), [(1, 11), (8, 40)])
@pytest.mark.parametrize(("kind", "floor"), [("none", 1), ("retrieval", 1.15), ("lm", 3)])
@pytest.mark.exhaustive("none*", "retrieval*", "*-8-40")
def test_float32_tokens(oracle, plain_samples, kind, floor, concurrency, budget):
    engine = make_engine(kind, concurrency, budget)
    results = engine.generate(PROMPTS, GREEDY)
    assert [(result.token_ids, result.text, result.finish_reason) for result in results] == oracle
    assert tokens_per_round(results) >= floor
    assert token_ids(engine.generate(PROMPTS, SAMPLED)) == plain_samples
    assert engine.report()["compiles_after_warmup"] == 0


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the native kernels promise this")
def test_bfloat16_logits_do_not_depend_on_the_tree():
    """Many rows could round otherwise than one, and flip a near tie. If they do, this reports the gap."""
    params = SamplingParams(max_tokens=32, logprobs=2)
    plain = make_engine("none", 1, 0, "bfloat16").generate(PROMPTS, params)
    for ours, theirs in zip(make_engine("retrieval", 4, 20, "bfloat16").generate(PROMPTS, params), plain, strict=True):
        for token, expected, entry in zip(ours.token_ids, theirs.token_ids, theirs.logprobs, strict=True):
            assert token == expected, f"the two best logits were {entry.top[0][1] - entry.top[1][1]:.2g} apart"
        np.testing.assert_allclose([e.logprob for e in ours.logprobs], [e.logprob for e in theirs.logprobs], atol=1e-4)


@pytest.mark.exhaustive
def test_shared_noise_beats_blind_drafting():
    config = {"forest": {"budget": 15}, "engine": {"max_context": 256, "prefill_chunk": 96}}
    seeing = Engine(load(MEDIUM), config | {"drafter": {"kind": "lm"}}, drafter=load(SMALL, "bfloat16"))
    drafter = seeing._engine.core.executor.models.drafter.value
    blind = Engine(load(MEDIUM), config, drafter=BlindDrafter(drafter.decoder, drafter.beam, drafter.vocab_size))
    with_noise, without = (engine.generate(PROMPTS, SAMPLED) for engine in (seeing, blind))
    assert tokens_per_round(with_noise) > max(2.5, 1.1 * tokens_per_round(without))


@pytest.fixture(scope="module")
def plain_answers():
    return token_ids(make_engine("none", 1, 0).generate(QUESTIONS, SETTINGS))


@pytest.mark.parametrize("method", sorted(path.stem for path in ROOT.glob("configs/methods/*.yaml")))
@pytest.mark.exhaustive("chain", "dartree", "ddtree", "pctree", "request-forest", "treeflash")
def test_every_method_is_lossless_and_its_shipped_drafter_is_accepted(plain_answers, method):
    config = load_config(method, ["engine={max_context: 256, prefill_chunk: 96}"])
    engine = Engine(load(SMALL, "float32"), config.model_copy(update={"target": None}))
    *greedy, sampled = engine.generate(QUESTIONS, SETTINGS)
    assert token_ids(greedy) == plain_answers[:-1]
    assert (sampled.token_ids == plain_answers[-1]) == (method != "treespark")
    assert tokens_per_round([sampled]) > 1.05
    assert tokens_per_round(greedy) > FLOORS[method]


@pytest.mark.parametrize(
    "path",
    sorted(path for path in ROOT.glob("configs/*.yaml") if "SmolLM2" in path.read_text()),
    ids=lambda path: path.stem,
)
@pytest.mark.exhaustive("smollm2-1.7b")
def test_every_shipped_config_starts_and_speculates(path):
    """Those for larger models are compiled in tests/accelerators. An automatic budget would follow the clock."""
    engine = Engine.from_config(path, ["forest.budget=15", "engine.prefill_chunk=96", "engine.max_concurrency=1"])
    (result,) = engine.generate([PROMPTS[3]], SamplingParams(max_tokens=40))
    assert "committee" in result.text
    assert tokens_per_round([result]) > 1.2


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_documented_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {"__name__": "__main__"})


@pytest.mark.parametrize("method", ["treespark", "request-forest"])
@pytest.mark.exhaustive
def test_a_presets_pool_holds_the_best_tree_of_a_large_budget(method):
    """A beam as wide as the budget misses nothing that a best-first search would find."""
    config = load_config(method, ["engine={max_context: 256, prefill_chunk: 96}"])
    engine = Engine(load(SMALL, "float32"), config.model_copy(update={"target": None}))
    totals = collections.Counter()

    @functools.partial(jax.jit, static_argnames=("nodes", "search"))
    def expected_acceptance(drafter, state, batch, nodes, search):
        drafter = drafter.value
        if isinstance(drafter, Calibrated):
            drafter, state = drafter.inner, state.inner
        unbounded = dataclasses.replace(
            drafter.beam, width=nodes, children=min(nodes, drafter.scoring.shortlist or nodes)
        )
        beam = {"fixed": drafter.beam, "sized": drafter.beam.sized_for(nodes), "unbounded": unbounded}[search]
        pool, _ = dataclasses.replace(drafter, beam=beam).draft(state, batch)
        return (np.e**pool.priority * grow(pool, nodes)).sum()

    def spy(bucket, name, stage, *arguments, **options):
        for case in itertools.product((63, 127), ("fixed", "sized", "unbounded")) if stage is draft else ():
            totals[case] += float(expected_acceptance(*arguments[:3], *case))
        return stage(*arguments, **options)

    engine._engine.core.executor.stage_hook = spy
    engine.generate([QUESTIONS[0], *PROMPTS[:3]], SamplingParams(max_tokens=24))
    assert all(totals[nodes, "sized"] >= 0.99 * totals[nodes, "unbounded"] for nodes in (63, 127))
