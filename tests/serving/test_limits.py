"""No caller stalls the others. These tests count work; `stress.py` measures the time."""

import asyncio
import contextlib
import json
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pydantic
import pytest

from forest_jax.engine.structured.compiler import GrammarCompiler
from forest_jax.errors import InputError
from forest_jax.serving import uploads
from tests.serving.conftest import post, serving, wait_until
from tests.serving.large_bodies import CHAT, HI, TEXT, WRONG, wrong_body


def size_of(value):
    if isinstance(value, dict):
        return size_of([*value, *value.values()])
    if isinstance(value, list):
        return len(value) + sum(map(size_of, value[:1000]))
    return len(value) if isinstance(value, str | bytes) else 0


@pytest.fixture
def spy(monkeypatch):
    """Records the server's calls of a function: whether each ran on the event loop, and its measure."""

    def watch(owner, name, measure):
        calls, original = [], getattr(owner, name)

        def watched(*arguments, **options):
            result = None
            try:
                result = original(*arguments, **options)
                return result
            finally:
                if threading.current_thread() is not threading.main_thread():
                    calls.append((asyncio._get_running_loop() is not None, measure(arguments, result)))

        monkeypatch.setattr(owner, name, watched)
        return calls

    return watch


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.exhaustive(*list(WRONG)[7:])
def test_a_large_body_is_refused_before_the_costly_steps(client, engine, spy, name):
    route, option, content = wrong_body(name)
    parsed = spy(json, "loads", lambda arguments, _: len(arguments[0]))
    errors = spy(pydantic.ValidationError, "errors", lambda _, result: len(result))
    encoded = spy(type(engine._engine.input_processor), "encode", lambda arguments, _: size_of(arguments[1]))
    response = post(client, route, content)
    assert (response.status_code, len(response.content) < 1000) == (400, True)
    assert option in response.json()["error"]["message"] or option.startswith("guided")
    assert not any(is_on_loop for is_on_loop, _ in parsed)
    assert all(count < 100 for _, count in errors)
    assert not encoded


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": HI, "logprobs": True, "top_logprobs": 20, "n": 3, "max_tokens": 40}),
        (TEXT, {"prompt": "a" * 90, "logprobs": 20, "n": 3, "echo": True, "max_tokens": 0, "stream": True}),
    ],
    ids=["whole", "echo"],
)
def test_a_large_answer_is_written_in_pieces_off_the_loop(client, spy, route, body):
    written = spy(json, "dumps", lambda _, result: len(result))
    assert len(post(client, route, body).content) > 50_000
    assert max(size for _, size in written) < 2000
    assert not any(is_on_loop for is_on_loop, _ in written)


def test_slow_grammars_do_not_hold_up_other_calls(client, engine, monkeypatch):
    compiling, waiting = Future(), threading.Semaphore(0)

    def grammar(self, tokens, params):
        if params.structured_outputs is None:
            return None
        waiting.release()
        return compiling

    monkeypatch.setattr(type(engine._engine.input_processor), "grammar", grammar)
    count = 33  # more than asyncio has threads
    with ThreadPoolExecutor(count) as pool:
        try:
            calls = [pool.submit(post, client, TEXT, {"prompt": "a", "guided_regex": "a"}) for _ in range(count)]
            assert all(waiting.acquire(timeout=60) for _ in calls)
            assert client.completions.create(model="tiny", prompt="a").choices
        finally:
            compiling.set_exception(InputError("too slow"))
    assert {call.result().status_code for call in calls} == {400}


def test_calls_that_wait_for_a_grammar_fill_the_queue(engine, monkeypatch):
    compiling, begun = Future(), []
    monkeypatch.setattr(GrammarCompiler, "compile", lambda *_: begun.append(1) or compiling)
    body = {"prompt": "a", "guided_regex": "a", "n": 2}
    with serving(engine, max_queue=0) as client, ThreadPoolExecutor(1) as pool:
        try:
            first = pool.submit(post, client, TEXT, body)
            wait_until(lambda: begun)
            assert (post(client, TEXT, body).status_code, len(begun)) == (429, 1)
        finally:
            compiling.set_exception(InputError("too slow"))
        assert first.result().status_code == post(client, TEXT, body).status_code == 400


@contextlib.contextmanager
def stalled_upload(client, size):
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as caller:
        caller.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (size + 1) + b" " * size)
        yield caller


def test_unfinished_uploads_hold_only_so_much_memory(client):
    small = {"prompt": "a", "max_tokens": 1}
    large = small | {"user": "a" * (2 << 20)}
    with contextlib.ExitStack() as callers:

        def is_full():
            callers.enter_context(stalled_upload(client, 1 << 20))
            return post(client, "/tokenize", b" " * (2 << 20)).status_code == 429

        assert any(is_full() for _ in range(70))
        assert post(client, TEXT, small).status_code == 200
    wait_until(lambda: post(client, TEXT, large).status_code == 200)


def test_an_upload_that_stalls_is_dropped(client, monkeypatch):
    monkeypatch.setattr(uploads, "_MOST_SECONDS", 0.1)
    with stalled_upload(client, 10) as caller:
        assert b"".join(iter(lambda: caller.recv(1 << 16), b"")).startswith(b"HTTP/1.1 408")


def test_brackets_and_commas_in_text_are_not_counted(client):
    label = '\\"[{,' * 600_000
    for encoding in ("utf-8", "utf-16"):
        content = json.dumps({"user": label[: 10**6], "prompt": "a", "max_tokens": 1}).encode(encoding)
        assert post(client, TEXT, content).status_code == 200
    deep = json.loads("[" * 40 + "]" * 40)
    assert "nested more than 32" in post(client, TEXT, {"prompt": "a", "metadata": {"a": deep}}).text
