"""The `serve` command as its users meet it: a process, its routes and its signals."""

import contextlib
import json
import re
import sys

import httpx2
import pytest

from tests.serving.conftest import wait_until
from tests.serving.large_bodies import TEXT, wrong_body
from tests.serving.processes import Served, never_reading
from tests.serving.stress import MOST_RISE, measure, memory
from tests.tiny import byte_tokenizer

pytestmark = pytest.mark.exhaustive


@contextlib.contextmanager
def running(model, folder):
    config = {"target": {"model": model}, "drafter": {"kind": "none"}, "engine": {"max_concurrency": 16}}
    (folder / "run.yaml").write_text(json.dumps(config))
    with Served("--config", folder / "run.yaml", "--port=0") as served, served.client() as client:
        served.wait_for("Serving ")
        yield served, client


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with running(tiny, tmp_path_factory.mktemp("config")) as both:
        yield both


def test_a_partial_byte_has_the_offset_of_its_character(server, naive):
    _, client = server
    tokens, decode = naive.greedy([7], 24), byte_tokenizer().decode
    (choice,) = client.post(TEXT, json={"prompt": [7], "max_tokens": 24, "logprobs": 0}).json()["choices"]
    assert choice["text"] == decode(tokens)
    assert not choice["text"].isascii()
    assert choice["logprobs"]["text_offset"] == [len(decode(tokens[: place + 1])) - 1 for place in range(24)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["empty stops", "role", "numbers for messages"])
def test_a_large_wrong_body_takes_little_memory(server, name):
    served, client = server
    route, _, content = wrong_body(name)
    before = memory(served.process, "VmRSS")
    status, _, _, peak = measure(served.process, client, route, content)
    assert status == 400
    assert peak - before < MOST_RISE


def test_a_second_signal_ends_it_though_a_client_never_reads(tiny, tmp_path):
    """The answer has to be larger than the kernel's buffers."""
    call = {"prompt": "a", "n": 128, "max_tokens": 90, "logprobs": 20, "ignore_eos": True, "stream": True}

    def generated():
        return float(re.search(r"\nforest_jax:generation_tokens_total\S* (\S+)", client.get("/metrics").text)[1])

    def is_ready():
        with contextlib.suppress(httpx2.TransportError):
            return client.get("/health").is_success
        return False

    with running(tiny, tmp_path) as (served, client), never_reading(client.base_url.port, call):
        wait_until(lambda: generated() == 128 * 90)
        served.process.terminate()
        wait_until(lambda: not is_ready())
        served.process.terminate()
        assert served.status() == 0
    assert "the drain is cut short: calls=1" in served.log
