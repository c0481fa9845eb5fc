"""500 calls at once on too few pages, some of them wrong and some abandoned."""

import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import openai
import pytest

from forest_jax import SamplingParams
from forest_jax.engine.request import Request
from tests.engine.test_serving import assert_nothing_is_held
from tests.serving.conftest import metrics, serving, wait_until

CHOICES = {"temperature": [0, 0.7, 1.3], "top_k": [0, 5], "top_p": [1, 0.8], "frequency_penalty": [0, 0.5]}
CHOICES |= {"max_tokens": [1, 4, 12, 50], "logprobs": [None, 1], "stop": [[], ["a"]]}


def make_call(seed):
    random = np.random.default_rng(seed)
    prompt = [*range(random.choice([0, 9, 30])), *random.integers(0, 256, random.integers(1, 40)).tolist()]
    settings = {key: values[random.integers(len(values))] for key, values in CHOICES.items()} | {"seed": seed}
    return random.choice(["whole", "stream", "abort", "wrong"], p=[0.4, 0.4, 0.1, 0.1]), prompt, settings


def send(client, kind, prompt, settings):
    options = {"model": "tiny", "prompt": prompt, "extra_body": settings}
    if kind == "wrong":
        with pytest.raises(openai.BadRequestError):
            client.completions.create(**options | ({"suffix": "a"} if len(prompt) % 2 else {"prompt": prompt * 99}))
        return None
    if kind == "whole":
        return client.completions.create(**options).choices[0].text
    with client.completions.create(**options, stream=True) as chunks:
        return next(chunks).id if kind == "abort" else "".join(chunk.choices[0].text for chunk in chunks)


def held():
    """What a leak would grow: bytes on the device, requests, and all of Python's objects."""
    gc.collect()
    objects = gc.get_objects()
    return sum(array.nbytes for array in jax.live_arrays()), sum(type(o) is Request for o in objects), len(objects)


@pytest.mark.optimised
@pytest.mark.parametrize(("total", "most_new_objects"), [(120, 1000), (500, 250)])  # caches still fill in a short one
@pytest.mark.exhaustive("500-*")
@pytest.mark.warmed_up
def test_soak(make_engine, total, most_new_objects):
    engine = make_engine(max_concurrency=6, pages=30)
    calls = [make_call(number) for number in range(total)]
    answers, sizes, quarter = [], [], total // 4
    with serving(engine) as client, ThreadPoolExecutor(12) as pool:
        for start in range(0, total, quarter):
            answers += pool.map(lambda call: send(client, *call), calls[start : start + quarter])
            wait_until(lambda: not engine.unfinished)
            client.completions.create(model="tiny", prompt=[1])  # so that each count follows the same round
            sizes.append(held())
        found = metrics(client)
    wrong = sum(kind == "wrong" for kind, *_ in calls)
    assert sum(count for name, count in found.items() if name.startswith("request_success_total")) == total + 4 - wrong
    assert (found["request_refused_total/400"], found["compiles_after_warmup_total"]) == (wrong, 0)
    assert min(found[f"{name}_total"] for name in ("num_preemptions", "prefix_cache_hits")) > 0
    assert found["request_success_total/abort"] > 0
    assert_nothing_is_held(engine)
    assert sizes[-1][:2] == sizes[0][:2]
    assert sizes[-1][2] - sizes[1][2] < most_new_objects, "objects for each call"

    alone = make_engine("none", max_concurrency=1, prefix_cache=False)
    for (kind, prompt, settings), answer in zip(calls, answers, strict=True):
        if kind in ("whole", "stream"):
            assert answer == alone.generate([prompt], SamplingParams(**settings))[0].text
