"""A server as an arm of a benchmark: what it is sent, and how its answers and its faults are read."""

import http.server
import json
import threading

import pytest

from forest_jax import InputError, SamplingParams
from forest_jax.benchmark.peers import ServerPeer
from forest_jax.config.files import load_config

CHAT = (
    ": a comment that keeps the connection open\r\n\r\n"
    'data: {"choices": [{"delta": {"role": "assistant"}}]}\r\n\r\n'
    'data:{"choices": [{"delta": {"content": "café"}}]}\r\n\r\n'
    'data: {"choices": [], "usage": {"completion_tokens": 2}}\r\n\r\n'
    "data: [DONE]\r\n\r\n"
)


class Scripted(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        status, text = self.server.reply
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def ask(server, status, text):
    server.reply = (status, text)
    peer = ServerPeer(f"{server.url}/v1/#chosen", load_config({}))
    (span,) = peer.run(["Hi"], [None], 1, None).spans
    return span


def test_a_chat_is_sent_directly_with_the_key_and_its_events_are_read(server, monkeypatch):
    monkeypatch.setenv("FOREST_JAX_PEER_KEY", "secret")
    monkeypatch.setenv("http_proxy", server.url)  # a proxy would be asked for the whole URL
    monkeypatch.setenv("no_proxy", "")
    span = ask(server, 200, CHAT)
    assert (span.text, span.tokens) == ("café", 2)
    ((path, authorization, body),) = server.requests
    assert (path, authorization) == ("/v1/chat/completions", "Bearer secret")
    assert (body["model"], body["messages"]) == ("chosen", [{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("status", "text", "cause"),
    [
        (401, "wrong key", "HTTP Error 401: Unauthorized: wrong key"),
        (307, "", "HTTP Error 307"),
        (200, "data: <html>\n\n", "does not stream as OpenAI's protocol does"),
        (200, '{"choices": []}', "reported no usage"),
    ],
)
def test_a_wrong_answer_is_named(server, status, text, cause):
    with pytest.raises(InputError, match=cause):
        ask(server, status, text)
    assert len(server.requests) == 1


def test_a_wrong_url_is_named():
    with pytest.raises(InputError, match=r"--peer http://127\.0\.0\.1:port/v1: .*port"):
        ServerPeer("http://127.0.0.1:port/v1", load_config({}))


SCHEMA = {"type": "object", "properties": {"b": {}, "a": {}}}


@pytest.mark.parametrize(
    "keys",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}},
        {"structured_outputs": {"disable_any_whitespace": True, "json": SCHEMA}},
        {"structured_outputs": {"choice": ["a", "b"]}, "logit_bias": {"5": -1.0}, "min_tokens": 2, "cache_salt": "s"},
        {},
    ],
)
def test_a_prompts_own_settings_reach_the_server_and_override_the_configs(server, keys):
    server.reply = (200, CHAT)
    peer = ServerPeer(f"{server.url}/v1/#chosen", load_config({"sampling": {"guided_regex": "a+", "min_tokens": 9}}))
    peer.run(["Hi"], [SamplingParams(**{"response_format": {"type": "text"}, "min_tokens": 0} | keys)], 1, None)
    ((_, _, body),) = server.requests
    usual = {"model", "messages", "stream", "stream_options", "temperature", "top_p", "max_tokens"}
    assert {key: body[key] for key in body.keys() - usual} == keys
