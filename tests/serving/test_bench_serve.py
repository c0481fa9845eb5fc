"""`bench serve` against a mock with known counts, and against our own server."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jax
import numpy as np
import pytest
from scipy import stats

from forest_jax.benchmark.traffic import Sample, arrival_times
from forest_jax.benchmark.traffic_figures import traffic_figures
from forest_jax.cli.main import main
from tests.serving.conftest import metrics, serving


def delta(finish_reason=None, **content):
    return {"choices": [{"delta": content, "finish_reason": finish_reason}], "usage": None}


USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 12}}
OUTPUT = [delta(reasoning_content="a b"), delta(content="c\u2028d"), delta(tool_calls=[{"index": 0}])]
STREAMS = {
    "good": [delta(role="assistant", content=""), *OUTPUT, delta("stop"), USAGE, "[DONE]"],
    "uncounted": [*OUTPUT, "[DONE]"],
    "cut": OUTPUT,
    "failing": [*OUTPUT, {"error": {"message": "no\nluck"}}, "[DONE]"],
    "garbled": ["[1"],
}


class Mock(BaseHTTPRequestHandler):
    """The prompt names the stream that it gets."""

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "first"}, {"id": "second"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.path, self.headers["Authorization"], body))
        self.server.company.wait(60)
        events = STREAMS.get(body.get("prompt") or body["messages"][0]["content"])
        if events is None:
            return self.answer(401, json.dumps({"error": {"message": f"not {self.headers['Authorization']}"}}))
        texts = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in events]
        return self.answer(200, ": a comment\r\n\r\n" + "".join(f"data: {text}\r\n\r\n" for text in texts))

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    for name in ("devices", "local_devices", "default_backend"):
        monkeypatch.delattr(jax, name)  # the command needs no device
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.calls, server.company = [], threading.Barrier(1)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(tmp_path):
    def run(url, records, *flags, status=0):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        files = [f"--prompts={tmp_path / 'in.jsonl'}", f"--output={tmp_path / 'out.json'}"]
        assert main(["bench", "serve", f"--url={url}", *files, *flags]) == status
        return None if status == 2 else json.loads((tmp_path / "out.json").read_text())

    return run


def test_tokens_come_from_usage_and_failures_are_counted(mock, bench, capsys):
    report = bench(mock.url, ["good", *STREAMS, "refused", "refused"], "--api-key=sesame")
    counts = ("version", "requests", "succeeded", "failed", "prompt_tokens", "output_tokens", "tokens_per_chunk")
    assert [report[key] for key in counts] == [1, 8, 2, 6, 10, 24, 4]
    assert {each["cause"]: each["count"] for each in report["failures"]} == {
        "HTTP 401: not Bearer ...": 2,
        "the server reported no usage, so its tokens cannot be counted": 1,
        "the stream stopped before the answer's end": 1,
        "an error in the stream: no luck": 1,
        "the stream does not follow OpenAI's protocol": 1,
    }
    assert {(*call[:2], call[2]["model"]) for call in mock.calls} == {
        ("/v1/chat/completions", "Bearer sesame", "first")
    }
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("2 of 8 requests", "2 failed: HTTP 401", "time to first token", "p99"))
    assert "sesame" not in shown + json.dumps(report)
    assert bench(mock.url, ["cut"], status=1)["first_token_milliseconds"] is None


def test_the_cap_holds_and_is_reached(mock, bench):
    mock.company = threading.Barrier(3)
    report = bench(mock.url, ["good"], "--requests=9", "--concurrency=3", "--rate=1000", "--seed=4")
    assert (report["succeeded"], report["peak_concurrency"]) == (9, 3)
    assert [call["due"] for call in report["calls"]] == arrival_times(1000, 9, 4) != arrival_times(1000, 9, 5)


def test_a_record_goes_over_the_flags(mock, bench):
    records = [{"prompt": "good"}, {"prompt": "good", "max_tokens": 3, "guided_json": {"type": "array"}}]
    extra = '--extra-body={"temperature": null, "top_k": 4}'
    bench(f"{mock.url}/api/", records, "--endpoint=completions", "--model=m", "--concurrency=1", "--ignore-eos", extra)
    shared = {"model": "m", "prompt": "good", "top_k": 4, "ignore_eos": True}
    shared |= {"stream": True, "stream_options": {"include_usage": True}}
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "array"}}}
    bodies = [shared | {"max_tokens": 128}, shared | {"max_tokens": 3, "response_format": form}]
    assert mock.calls == [("/api/completions", None, body) for body in bodies]


def test_arrivals_are_a_poisson_process():
    assert stats.kstest(np.diff(arrival_times(4, 2000, 0)), stats.expon(scale=0.25).cdf).pvalue > 0.01
    assert arrival_times(float("inf"), 3, 0) == [0, 0, 0]


def test_the_figures_of_known_times():
    figures = traffic_figures(
        [
            Sample(due=0, sent=0, chunks=[1, 2, 5], ended=5, prompt_tokens=10, output_tokens=9),
            Sample(due=1, sent=2, chunks=[5], ended=6, prompt_tokens=20, output_tokens=1),
            Sample(due=6, sent=6, chunks=[6.5], ended=10, error="cut"),
        ]
    )
    first = {"mean": 2000, "median": 2000, "p90": 2800, "p95": 2900, "p99": 2980, "max": 3000}
    assert figures["first_token_milliseconds"] == pytest.approx(first)
    names = ("per_token", "between_chunks", "end_to_end", "held_back")
    assert [figures[f"{name}_milliseconds"]["max"] for name in names] == [500, 3000, 5000, 1000]
    assert [figures[f"{name}_per_second"] for name in ("requests", "output_tokens", "total_tokens")] == [0.2, 1, 4]
    assert (figures["peak_concurrency"], figures["tokens_per_chunk"]) == (2, 2.5)


def test_what_is_wrong_is_refused_before_any_call(mock, bench, capsys):
    for flag, cause in [
        ("--url=127.0.0.1", "is not a URL"),
        (f"--url={mock.url}/v1?key=1", "a query"),
        ("--rate=0", "--rate must"),
        ("--rate=nan", "--rate must"),
        ("--concurrency=0", "positive"),
        ("--api-key=a\nb", "printable"),
        ("--extra-body=[]", "JSON object"),
        ('--extra-body={"stream": false}', "cannot set 'stream'"),
        ("--endpoint=chat", "token ids, which need --endpoint completions"),
    ]:
        bench(mock.url, [{"prompt_token_ids": [1]}], flag, status=2)
        assert cause in capsys.readouterr().err
    assert not mock.calls


def test_a_server_that_is_down_or_silent(bench, capsys):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{own.getsockname()[1]}"
        bench(url, ["a"], status=2)
        assert "cannot list the models" in capsys.readouterr().err
        own.listen()
        failures = bench(url, ["a"], "--model=m", "--timeout=0.05", status=1)["failures"]
    assert failures == [{"cause": "nothing came for 0.05 s", "count": 1}]


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_against_our_own_server(engine, bench, endpoint):
    with serving(engine, api_key="secret") as client:
        flags = [f"--endpoint={endpoint}", "--api-key=secret", "--max-tokens=20", "--ignore-eos", "--rate=200"]
        report = bench(client.base_url, ["Hi", "there", "you", "a" * 200], *flags)
        found = metrics(client)
    assert (report["settings"]["model"], report["succeeded"], report["output_tokens"]) == ("org/tiny", 3, 60)
    assert report["prompt_tokens"] == found["prompt_tokens_total"]
    assert report["tokens_per_chunk"] >= 60 / found["request_rounds_total"] > 1
    assert "max_context=96" in report["failures"][0]["cause"]
