"""A server's log, probes and metrics, and its life from the opening of its port to its end."""

import contextlib
import json
import logging
import os
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from forest_jax.cli import serve, server_log
from forest_jax.cli.main import main
from forest_jax.config.sections import MeshConfig
from forest_jax.serving import reports
from forest_jax.serving.server import Operation, Server
from forest_jax.serving.service import Options
from forest_jax.serving.stopping import Ending
from forest_jax.serving.watched_engine import WatchedEngine
from tests.engine.test_serving import assert_nothing_is_held
from tests.serving.conftest import metrics, serving, wait_until
from tests.serving.processes import Served, never_reading, plain_client

SECRET = "hush-hush"
CALL = {"prompt": SECRET, "max_tokens": 12}
# Its answer is larger than the kernel's buffers, once `operate` has made those small.
LARGE_CALL = {"prompt": "a", "n": 3, "max_tokens": 80, "logprobs": 20, "ignore_eos": True}


def operate(load, scenario, *, origins=(), drain_timeout=600, send_timeout=600):
    """Run a server on this thread, which gets the signals, and `scenario(client)` on another. Return its ending."""
    server = Server(Options("org/tiny"), Operation(origins, drain_timeout, send_timeout), MeshConfig())

    def play(url):
        with plain_client(url) as client:
            try:
                client.get("/live")  # by now the signals are the server's
                scenario(client)
            except BaseException as error:
                server._stop.fail(error)
                raise

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        played = pool.submit(play, f"http://127.0.0.1:{listener.getsockname()[1]}")
        ending = server.run(listener, load, lambda: None)
        played.result()
    return ending


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def phases(client):
    return [(answer.status_code, answer.json()["status"]) for answer in map(client.get, ["/live", "/health"])]


def ended_choices(client):
    found = re.findall(r"request_success_total\{.*\} (\S+)", client.get("/metrics").text)
    return sum(map(float, found))


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "forest_jax.serving")
    return caplog


@pytest.fixture
def rounds(engine, monkeypatch):
    """Rounds run only while this is set."""
    gate, step = threading.Event(), engine._engine.step
    monkeypatch.setattr(engine._engine, "step", lambda: gate.wait(60) and step())
    yield gate
    gate.set()


def test_the_probes_answer_through_the_start_and_the_drain(engine, rounds, log, monkeypatch):
    monkeypatch.setattr(reports, "SECONDS_BETWEEN_REPORTS", 0.05)
    may_load = threading.Event()

    def load(progress):
        progress("Compiling", 2, 7)
        assert may_load.wait(60)
        return engine._engine

    def scenario(client):
        with ThreadPoolExecutor(1) as pool:
            early = pool.submit(client.post, "/v1/completions", json=CALL)
            wait_until(lambda: "POST /v1/completions begins" in log.text and "s: Compiling 2/7" in log.text)
            assert phases(client) == [(200, "starting"), (503, "starting")]
            assert client.get("/metrics").status_code == 200
            may_load.set()
            wait_until(lambda: re.search(r"Throughput: .* waiting=1", log.text))
            assert phases(client) == [(200, "ok"), (200, "ok")]
            terminate()
            wait_until(lambda: "Draining: calls=1" in log.text)
            assert phases(client) == [(200, "draining"), (503, "draining")]
            late = client.post("/v1/completions", json=CALL)
            assert (late.status_code, late.json()["error"]["code"]) == (503, "server_stopping")
            rounds.set()
            assert early.result().json()["usage"]["completion_tokens"] == 12

    assert operate(load, scenario) == (None, False)
    assert "Limits: max_context=96 max_concurrency=3 max_queue=256" in log.text
    assert "Drafter: lm, to a depth of 5, with a budget of 22 nodes" in log.text


@pytest.mark.parametrize("how", ["failure", "signal"])
def test_a_start_that_ends_early_answers_the_waiting_calls(log, how):
    may_end = threading.Event()
    failure = MemoryError()

    def load(progress):
        may_end.wait(60)
        raise failure

    def scenario(client):
        with ThreadPoolExecutor(1) as pool:
            early = pool.submit(client.get, "/v1/models")
            wait_until(lambda: "GET /v1/models begins" in log.text)
            may_end.set() if how == "failure" else terminate()
            assert early.result().status_code == 503

    assert operate(load, scenario) == ((failure, False) if how == "failure" else (None, True))
    may_end.set()


@pytest.mark.parametrize("how", ["limit", "second signal"])
def test_a_client_that_never_reads_does_not_outlast_the_drain(engine, log, how):
    with contextlib.ExitStack() as callers:

        def scenario(client):
            callers.enter_context(never_reading(client.base_url.port, LARGE_CALL | {"stream": True}))
            wait_until(lambda: ended_choices(client) == 3)
            terminate()
            if how == "second signal":
                wait_until(lambda: "Draining: calls=1" in log.text)
                terminate()

        ending = operate(lambda _: engine._engine, scenario, drain_timeout=0.1 if how == "limit" else float("inf"))
    assert ending == (None, True)
    assert "the drain is cut short: calls=1" in log.text


def test_calls_that_the_drain_cuts_off_get_an_error(engine, rounds):
    def scenario(client):
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(client.post, "/v1/completions", json=CALL)
            wait_until(lambda: engine.unfinished)
            terminate()
            assert call.result().status_code >= 500
            assert "the server is stopping" in call.result().json()["error"]["message"]
            rounds.set()

    assert operate(lambda _: engine._engine, scenario, drain_timeout=0).failure is None
    wait_until(lambda: not engine.unfinished)
    assert_nothing_is_held(engine)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_never_reads_is_dropped(engine, log, stream):
    def scenario(client):
        with never_reading(client.base_url.port, LARGE_CALL | {"stream": stream}) as caller:
            wait_until(lambda: "a client has read nothing for 0.5 s" in log.text)
            received = b"".join(iter(lambda: caller.recv(1 << 16), b""))
        assert 0 < len(received) < len(client.post("/v1/completions", json=LARGE_CALL).content)
        terminate()

    assert operate(lambda _: engine._engine, scenario, send_timeout=0.5) == (None, False)
    assert "cut short" not in log.text


def test_origins_are_allowed_only_on_request(engine):
    ours = {"Origin": "https://app.example"}
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}

    def scenario(client):
        allowed = client.options("/v1/completions", headers=ours | preflight)
        assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (200, "authorization")
        refused = client.post("/v1/completions", json={}, headers=ours)
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (400, ours["Origin"])
        assert "X-Request-Id" in refused.headers["access-control-expose-headers"]
        stranger = client.get("/v1/models", headers={"Origin": "https://other.example"})
        assert "access-control-allow-origin" not in stranger.headers
        terminate()

    operate(lambda _: engine._engine, scenario, origins=[ours["Origin"]])
    with serving(engine) as client:
        assert "access-control-allow-origin" not in client._client.get(f"{client.base_url}models", headers=ours).headers


def test_each_call_is_logged_with_its_id_and_without_its_text(client, log, monkeypatch):
    def post(given, path="completions", **more):
        headers = {"X-Request-Id": given} if given else {}
        answer = client._client.post(f"{client.base_url}{path}", json=CALL | more, headers=headers)
        wait_until(lambda: f" {answer.status_code} id={answer.headers['x-request-id']} " in log.text)
        return answer.status_code, answer.headers["x-request-id"]

    assert post("trace/7=%s", f"completions?key={SECRET}", n=2, stream=True) == (200, "trace/7=%s")
    figures = "choices=2 prompt_tokens=18 cached_tokens=\\d+ generated_tokens=24 finish=length"
    assert re.search(rf"POST /v1/completions 200 id=trace/7=%s client=127.0.0.1 .* {figures}\n", log.text)
    made = [post(given)[1] for given in (None, "a finish=stop", b"caf\xe9", "a" * 129, "a\tb")]
    assert len(set(made)) == 5
    assert all(re.fullmatch("[0-9a-f]{32}", each) for each in made)
    assert post("wrong", temperature=SECRET) == (400, "wrong")
    assert post("lost", "a%0Ab%1B") == (404, "lost")
    assert "POST /v1/a%0Ab%1B 404" in log.text

    monkeypatch.setattr(WatchedEngine, "submit", lambda *_: {}[SECRET])
    assert post("fault") == (500, "fault")
    assert "the call id=fault raised KeyError at " in log.text
    assert SECRET not in "".join(record.getMessage() for record in log.records if record.name.startswith("forest_jax"))


def test_the_metrics_follow_each_round(client):
    answers = [client.completions.create(model="tiny", prompt=[7] * 20, max_tokens=count) for count in (16, 9, 1)]
    found = metrics(client)
    assert (found["prefix_cache_queries_total"], found["request_generation_tokens_sum"]) == (60, 26)
    assert found["prefix_cache_hits_total"] == sum(a.usage.prompt_tokens_details.cached_tokens for a in answers) > 0
    assert found["inter_token_latency_seconds_count"] == found["request_rounds_total"] - 3 < 23
    assert found["inter_token_latency_seconds_sum"] == pytest.approx(found["request_decode_time_seconds_sum"])
    assert (found["request_queue_time_seconds_count"], found["request_time_per_output_token_seconds_count"]) == (3, 2)
    parts = found["request_queue_time_seconds_sum"], found["request_inference_time_seconds_sum"]
    assert 0 < min(parts) < sum(parts) <= found["e2e_request_latency_seconds_sum"]
    assert (found["spec_decode_budget"], found["spec_decode_depth"]) == (22, 5)

    text = client._client.get(str(client.base_url).replace("v1/", "metrics")).text
    ours = [family for family in text_string_to_metric_families(text) if family.name.startswith("forest_jax:")]
    assert {sample.labels["model_name"] for family in ours for sample in family.samples} == {"org/tiny"}


def test_a_log_that_nobody_reads_loses_lines_and_stalls_nothing(monkeypatch):
    monkeypatch.setattr(server_log, "_MOST_PENDING", 100)
    reading, writing = os.pipe()
    with os.fdopen(reading) as reader, os.fdopen(writing, "w") as writer, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(sys, "stderr", writer)
        log = server_log.ServerLog()
        with server_log.logging_to(log, "warning"):
            logging.getLogger("forest_jax.any").info("hidden")
            for _ in range(1000):
                logging.getLogger("forest_jax.any").warning("a\nb%s", "." * 1000)
        text = pool.submit(reader.read)
        wait_until(log._lines.empty)
        log.say("last")
        assert log.finish()
        writer.close()
    *lines, last = text.result().splitlines()
    lost = [int(found[1]) for line in lines if (found := re.match(r"warning: (\d+) lines were lost", line))]
    kept = [line for line in lines if re.fullmatch(r"[\d-]+ [\d:]+ warning: a b\.+", line)]
    assert (last, len(kept) + sum(lost), len(kept) + len(lost)) == ("last", 1000, len(lines))
    assert lost


def test_wrong_flags_and_a_failed_start_have_the_status_2(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(json.dumps({"target": {"model": str(tmp_path)}}))
    for flag, cause in [
        ("--log-level=loud", "invalid choice"),
        ("--drain-timeout=nan", "0 or more"),
        ("--send-timeout=0", "above 0"),
        ("--allowed-origins=https://a.example/page", "neither * nor an origin"),
        ('--allowed-origins=["*"', "JSON list"),
        ('--allowed-origins=["*"]', "config.json"),
    ]:
        assert main(["serve", "--config", str(tmp_path / "run.yaml"), "--port=0", flag]) == 2
        assert cause in capsys.readouterr().err.splitlines()[-1]


def test_the_flags_of_parsers_are_overrides(monkeypatch):
    seen = []
    monkeypatch.setattr(serve, "_serve", lambda _, config, log: seen.append(config.chat) or Ending(None, False))
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=none"]
    assert main(["serve", "--config=quickstart", *flags]) == 0
    assert (seen[0].tool_parser, seen[0].reasoning_parser) == ("hermes", "none")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_does_not_wait_for_the_start(tiny, number, status):
    never = "import time, forest_jax.engine.builder as builder; builder.load_engine = lambda *_: time.sleep(9999)"
    with Served("--model", tiny, "--drafter=none", "--port=0", prelude=never) as served, served.client() as client:
        assert phases(client) == [(200, "starting"), (503, "starting")]
        served.process.send_signal(number)
        assert served.status() == status
