"""One server on two processes over loopback, with one CPU device each."""

import contextlib
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from forest_jax import SamplingParams
from forest_jax.engine.leading import set_keys
from tests.meshes.test_hosts import has_loopback
from tests.serving.conftest import wait_until
from tests.serving.processes import Served
from tests.tiny import write_checkpoint

LAZY = "from forest_jax.engine.llm_engine import LLMEngine; LLMEngine.warm_up = lambda *_: None"
LONG_CALL = {"prompt": [1], "n": 100, "max_tokens": 90, "ignore_eos": True, "stream": True}
PLAIN = {"drafter": {"kind": "none"}, "mesh": {"tensor": 2}}
TREES = {"drafter": {"kind": "retrieval", "depth": 2}, "forest": {"budget": 6}, "mesh": {"data": 2}}


@contextlib.contextmanager
def two_hosts(folder, models, config, prelude=LAZY):
    """Both get the same port, which only host 0 may take."""
    if not has_loopback():
        pytest.skip("this process has no loopback")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        coordinator, port = first.getsockname()[1], second.getsockname()[1]
    engine = {"page_size": 4, "prefill_chunk": 16, "max_concurrency": 2, "attention": "reference", "matmul": "xla"}
    (folder / "run.yaml").write_text(json.dumps(config | {"engine": engine}))
    shared = ["--config", folder / "run.yaml", f"--port={port}", "mesh.hosts=2"]
    shared.append(f"mesh.coordinator=127.0.0.1:{coordinator}")
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Served(*shared, f"mesh.host={host}", f"target.model={model}", prelude=prelude))
            for host, model in enumerate(models)
        ]


def events_of(answer):
    return (json.loads(line[6:]) for line in answer.iter_lines() if line.startswith("data: {"))


def check_answers(client, plain, *settings):
    """Calls that overlap, after one that was abandoned, get the texts of one device."""
    with client.stream("POST", "/v1/completions", json=LONG_CALL) as abandoned:
        next(events_of(abandoned))
    wait_until(lambda: 'finished_reason="abort"' in client.get("/metrics").text)
    calls = [({"max_tokens": 10 + i} | each, [i, *range(5 * i)]) for i, each in enumerate([{}, {}, {}, *settings])]
    with ThreadPoolExecutor(len(calls)) as pool:
        answers = pool.map(lambda call: client.post("/v1/completions", json=call[0] | {"prompt": call[1]}), calls)
    for (keys, prompt), answer in zip(calls, answers, strict=True):
        assert answer.json()["choices"][0]["text"] == plain.generate([prompt], SamplingParams(**keys))[0].text


@pytest.mark.parametrize(("victim", "state"), [(1, "busy"), (0, "busy"), (1, "idle"), (0, "idle")])
@pytest.mark.exhaustive("0-*", "*idle")
def test_when_one_host_is_killed_the_other_ends_with_an_error(tmp_path, tiny, plain, victim, state):
    with two_hosts(tmp_path, [tiny, tiny], PLAIN) as hosts, hosts[0].client() as client:
        check_answers(client, plain)
        if state == "idle":
            hosts[victim].process.kill()
        else:
            with client.stream("POST", "/v1/completions", json=LONG_CALL) as answer:
                events = events_of(answer)
                next(events)
                hosts[victim].process.kill()
                assert victim == 0 or "error" in list(events)[-1]
        survivor = hosts[1 - victim]
        if victim == 1 or survivor.status() != -signal.SIGABRT:  # JAX may be the first to miss its coordinator
            assert survivor.status() == 1, survivor.log
            assert f"error: host {victim} has gone" in survivor.log


@pytest.mark.parametrize("signalled", [(0,), (1,), (0, 1)], ids=["first", "second", "both"])
@pytest.mark.exhaustive
def test_sigterm_to_any_host_drains_and_ends_all(tmp_path, tiny, plain, signalled):
    is_full = signalled == (0, 1)
    config = TREES | {"sampling": {"stop": ["never"]}} if is_full else PLAIN
    with two_hosts(tmp_path, [tiny, tiny], config, "" if is_full else LAZY) as hosts, hosts[0].client() as client:
        further = [{"temperature": 1, "seed": 3, "stop": []}, {"logit_bias": {"65": 100}}, {"guided_regex": "[a-c]{5}"}]
        check_answers(client, plain, *further * is_full)
        with client.stream("POST", "/v1/completions", json=LONG_CALL | {"n": 6}) as answer:
            events = events_of(answer)
            next(events)
            for host in signalled:
                hosts[host].process.send_signal(signal.SIGTERM)
            assert [event["choices"][0]["finish_reason"] for event in events].count("length") == 6
        assert [host.status() for host in hosts] == [0, 0], [host.log for host in hosts]


@pytest.mark.parametrize("wrong", [0, 1])
@pytest.mark.exhaustive
def test_a_start_that_fails_on_one_host_ends_both(tmp_path, tiny, wrong):
    models = [tiny, tiny]
    models[wrong] = write_checkpoint(tmp_path / "broken")
    (tmp_path / "broken/model.safetensors").unlink()
    with two_hosts(tmp_path, models, PLAIN) as hosts:
        assert (hosts[wrong].status(240), hosts[1 - wrong].status()) == (2, 1), [host.log for host in hosts]
        assert all("safetensors" in host.log for host in hosts)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"temperature": 0, "stop": [], "logit_bias": {}, "min_tokens": 0, "cache_salt": None, "seed": 2**70},
        {"response_format": {"type": "text"}, "prompt_logprobs": 0, "max_tokens": 0},
        {"guided_json": {"properties": {"b": {}, "a": {"const": None}}}, "logit_bias": {7: -1.5, 3: 2}, "stop": "é\n"},
        {"structured_outputs": {"choice": ["a", "b"], "enable_in_reasoning": False}},
    ],
)
def test_settings_travel_as_json_with_the_keys_that_were_set(keys):
    sent = SamplingParams(**keys)
    received = SamplingParams(**json.loads(json.dumps(set_keys(sent))))
    assert (repr(received), received.model_fields_set) == (repr(sent), sent.model_fields_set)
