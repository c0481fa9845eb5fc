"""The official client against the server."""

import asyncio
import itertools
import re
import signal
import socket
import subprocess
import sys
import threading

import openai
import pytest
from scipy import special

from forest_jax import SamplingParams
from forest_jax.cli.main import main
from forest_jax.serving.calls import Call
from tests.engine.test_serving import assert_nothing_is_held
from tests.serving.conftest import connect, metrics, post, serving, wait_until
from tests.tiny import byte_tokenizer

HI = {"model": "org/tiny", "messages": [{"role": "user", "content": "Hi"}]}
HI_IDS = byte_tokenizer().encode("<user>Hi>").ids


def test_a_chat_with_usage_and_logprobs(client, naive):
    answer = client.chat.completions.create(**HI, max_completion_tokens=12, logprobs=True, top_logprobs=2)
    (choice,), expected = answer.choices, naive.greedy(HI_IDS, 12)
    assert (choice.message.content, choice.finish_reason) == (byte_tokenizer().decode(expected), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (9, 12, 21)
    assert b"".join(bytes(e.bytes) for e in choice.logprobs.content).decode(errors="replace") == choice.message.content
    for place, entry in enumerate(choice.logprobs.content):
        best = sorted(special.log_softmax(naive.logits(HI_IDS + expected[:place])))[:-3:-1]
        assert [entry.logprob, *(top.logprob for top in entry.top_logprobs)] == pytest.approx(
            [best[0], *best], abs=1e-4
        )
    assert client.chat.completions.create(**HI).usage.prompt_tokens_details.cached_tokens == 4
    assert [model.id for model in client.models.list()] == [client.models.retrieve("org/tiny").id] == ["org/tiny"]


def test_a_chat_may_leave_its_last_message_open(client, naive):
    messages = [*HI["messages"], {"role": "assistant", "content": "Well"}]
    expected = byte_tokenizer().decode(naive.greedy(byte_tokenizer().encode("<user>Hi<assistant>Well").ids, 6))
    flag = {"continue_final_message": True}
    for body in (flag, flag | {"add_generation_prompt": False}, {"chat_template_kwargs": flag}):
        answer = client.chat.completions.create(model="tiny", messages=messages, max_tokens=6, extra_body=body)
        assert answer.choices[0].message.content == expected
    with pytest.raises(openai.BadRequestError, match="cannot go with add_generation_prompt"):
        client.chat.completions.create(**HI, extra_body=flag | {"add_generation_prompt": True})


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 4, "n": 3, "stop": ["e", "k"], "max_tokens": 70}])
def test_a_streamed_chat_equals_a_whole_one(client, options):
    whole = client.chat.completions.create(**HI, **options, logprobs=True)
    *chunks, last = client.chat.completions.create(
        **HI, **options, logprobs=True, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert [e.bytes for part in parts for e in part.logprobs.content] == [e.bytes for e in choice.logprobs.content]
    assert len({choice.message.content for choice in whole.choices}) == options.get("n", 1)
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_completions_take_no_template_and_keep_a_seed(client, plain):
    options = {"model": "tiny", "prompt": ["Hi", "ab"], "temperature": 1, "seed": 5, "n": 2, "logprobs": 1}
    whole, chunks = client.completions.create(**options), list(client.completions.create(**options, stream=True))
    prompts = [byte_tokenizer().encode(text).ids for text in options["prompt"]]
    expected = plain.generate(prompts, SamplingParams(temperature=1, seed=5))
    assert [choice.text for choice in whole.choices[::2]] == [result.text for result in expected]
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [offset for part in parts for offset in part.logprobs.text_offset] == choice.logprobs.text_offset
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 96)
    unseeded = {client.completions.create(model="tiny", prompt=[1], temperature=2).choices[0].text for _ in range(2)}
    assert len(unseeded) == 2


def test_what_is_wrong_is_refused_by_name(client):
    for body, cause in [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "yaml"}}, "response_format: "),
        ({"logit_bias": {"1": 500}}, "logit_bias"),
        ({"audio": {"voice": "a"}}, "audio: is not supported"),
        ({"skip_special_tokens": False}, "skip_special_tokens: is not supported"),
        ({"metadata": "a"}, "metadata: must be an object"),
        ({"reasoning_effort": "some"}, "reasoning_effort: "),
        ({"max_tokens": 0}, "max_tokens: "),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"temperature": -1}, "temperature: "),
        ({"top_logprobs": 2}, "top_logprobs: needs logprobs"),
        ({"n": 0}, "n: "),
        ({"messages": [{"role": "user"}]}, "messages: each needs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "must be text"),
        ({"messages": [{"role": "user", "content": "a" * 200}], "stream": True}, "max_context=96"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            client.chat.completions.create(**HI, extra_body=body)
    with pytest.raises(openai.NotFoundError, match="'other' is not served"):
        client.completions.create(model="other", prompt="a")
    for content, status in [(b"{", 400), (b"[]", 400), (b"\xff", 400), (b"[" * 10**5, 400), (b" " * (9 << 20), 413)]:
        response = client._client.post(f"{client.base_url}completions", content=content)
        assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")
    assert client.chat.completions.create(**HI, tools=[], logit_bias={}, user="a").choices[0].finish_reason == "length"


NOTHING_ASKED = {
    "of the first release": {"best_of": 1, "echo": False, "function_call": "auto", "functions": [], "logit_bias": {}}
    | {"metadata": {}, "modalities": ["text"], "parallel_tool_calls": False, "response_format": {"type": "text"}}
    | {"service_tier": "auto", "store": False, "suffix": "", "tool_choice": "auto", "tools": [], "top_k": -1},
    "labels": {"metadata": {"run": "7"}, "store": True, "prompt_cache_key": "a", "safety_identifier": "b"}
    | {"service_tier": "flex", "prompt_cache_retention": "24h", "user": "u" * 10**5},
    "vllm": {"use_beam_search": False, "skip_special_tokens": True, "repetition_penalty": 1.0, "logprobs": None},
    "guidellm": {"stop": None, "ignore_eos": True, "max_completion_tokens": 6},
    "no stop": {"stop": ""},
    "no stops": {"stop": ["", ""]},
    "only the best": {"top_p": 0, "temperature": 2},
}


@pytest.mark.parametrize("extra", NOTHING_ASKED.values(), ids=NOTHING_ASKED)
def test_what_clients_send_leaves_the_answer_as_it_is(client, naive, extra):
    expected = byte_tokenizer().decode(naive.greedy(HI_IDS, 6))
    assert client.chat.completions.create(**HI, max_tokens=6, extra_body=extra).choices[0].message.content == expected
    assert (
        client.completions.create(model="tiny", prompt=HI_IDS, max_tokens=6, extra_body=extra).choices[0].text
        == expected
    )


def test_the_usage_in_chunks(client):
    def usages(**options):
        chunks = client.chat.completions.create(
            **HI, stream=True, stream_options=options, extra_body={"return_token_ids": True}
        )
        return [(chunk.to_dict().get("usage", "absent"), chunk.choices) for chunk in chunks]

    assert {usage for usage, _ in usages(include_obfuscation=False)} == {"absent"}
    *earlier, (last, _) = usages(include_usage=True)
    assert ({usage for usage, _ in earlier}, last["total_tokens"]) == ({None}, 33)
    *earlier, (last, _) = usages(include_usage=True, continuous_usage_stats=True)
    so_far = itertools.accumulate(len(choices[0].token_ids) for _, choices in earlier)
    assert [usage["total_tokens"] - 9 for usage, _ in earlier] == list(so_far)
    assert earlier[-1][0]["completion_tokens"] == last["completion_tokens"] == 24


def test_choices_begin_in_order_whichever_the_engine_starts_first(client, engine, monkeypatch):
    """The client's helper for streams indexes a list by the choices' numbers."""
    read = Call._read

    async def first_is_late(self, index, choice):
        await asyncio.sleep(0 if index else 0.2)
        await read(self, index, choice)

    monkeypatch.setattr(Call, "_read", first_is_late)
    options = HI | {"n": 3, "temperature": 1, "seed": 2, "logprobs": True, "max_tokens": 5}
    with client.chat.completions.stream(**options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices
    for ours, whole in zip(streamed, client.chat.completions.create(**options).choices, strict=True):
        assert (ours.message.content, len(ours.logprobs.content)) == (whole.message.content, 5)


def test_tokenize_and_detokenize(client):
    text = "🦔 swims"
    ids = byte_tokenizer().encode(text).ids
    answer = post(client, "/tokenize", {"prompt": text, "model": "tiny", "return_token_strs": True}).json()
    names = [r"\xf0", r"\x9f", r"\xa6", r"\x94", *" swims"]
    assert answer == {"count": 10, "max_model_len": 96, "tokens": ids, "token_strs": names}
    assert post(client, "/detokenize", {"tokens": ids}).json() == {"prompt": text}
    assert post(client, "/tokenize", HI).json()["tokens"] == HI_IDS
    assert post(client, "/tokenize", HI | {"add_generation_prompt": False}).json()["tokens"] == HI_IDS[:-1]
    assert post(client, "/tokenize", {"prompt": "a" * 500}).json()["count"] == 500  # more than the context
    assert client.models.list().data[0].max_model_len == 96
    for route, body, status in [
        ("/detokenize", {"tokens": [256]}, 400),
        ("/detokenize", {"tokens": ["a"]}, 400),
        ("/tokenize", {}, 400),
        ("/tokenize", {"prompt": "\ud800"}, 400),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404),
    ]:
        assert post(client, route, body).status_code == status


def test_a_salt_keeps_callers_prefixes_apart(client):
    def cached(salt):
        answer = client.completions.create(
            model="tiny", prompt=[*range(20)], max_tokens=1, extra_body={"cache_salt": salt}
        )
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 16]


def test_a_key_guards_all_but_health_and_metrics(engine):
    with serving(engine, api_key="secret") as client, connect(client.base_url, "secrets") as stranger:
        assert client.chat.completions.create(**HI).choices
        for call in (stranger.models.list, lambda: stranger.chat.completions.create(**HI)):
            with pytest.raises(openai.AuthenticationError):
                call()
        assert stranger._client.get(str(client.base_url).replace("v1/", "health")).json() == {"status": "ok"}
        assert metrics(stranger)["request_refused_total/401"] == 2
        for route in ("/tokenize", "/detokenize", "/v1/responses"):
            assert post(stranger, route, {}).status_code == 401
        assert stranger._client.get(stranger.base_url.join("/tokenizer_info")).status_code == 401


def test_the_metrics_add_up(make_engine):
    with serving(make_engine()) as client:
        client.chat.completions.create(**HI, n=2)
        wait_until(lambda: metrics(client).get("request_success_total/length") == 2)
        found = metrics(client)
    accepted = found["spec_decode_num_accepted_tokens_total"]
    assert accepted + found["request_rounds_total"] == found["generation_tokens_total"] == 48
    assert sum(found[f"spec_decode_num_accepted_tokens_per_pos_total/{depth}"] for depth in range(5)) == accepted
    assert 0 < found["spec_decode_num_drafts_total"] < accepted < found["spec_decode_num_draft_tokens_total"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_answers_429_until_a_disconnect_frees_it(engine, monkeypatch, stream):
    gate, step = threading.Event(), engine._engine.step
    monkeypatch.setattr(engine._engine, "step", lambda: gate.wait(60) and step())
    with serving(engine, max_queue=1) as client:
        body = b'{"prompt": "a", "n": 4, "max_tokens": 90, "stream": %s}' % str(stream).lower().encode()
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as caller:
            caller.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
            wait_until(lambda: engine.unfinished == 4)
            with pytest.raises(openai.RateLimitError):
                client.chat.completions.create(**HI)
        wait_until(lambda: metrics(client).get("request_success_total/abort") == 4)
        gate.set()
        assert len(client.chat.completions.create(**HI, n=4).choices) == 4
        assert_nothing_is_held(engine)


def test_a_failed_round_answers_500_and_serving_goes_on(client, engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine._engine.core.executor, "launch", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="division by zero"):
            client.chat.completions.create(**HI)
        with pytest.raises(openai.APIError, match="division by zero"):
            list(client.chat.completions.create(**HI, stream=True))
    assert client.chat.completions.create(**HI).usage.completion_tokens == 24


def test_the_command_listens_on_loopback_and_drains_on_sigterm(tiny, tmp_path):
    (tmp_path / "run.yaml").write_text(f"target: {{model: {tiny}}}")
    command = [sys.executable, "-m", "forest_jax", "serve", "--config", tmp_path / "run.yaml", "--port", "0"]
    with subprocess.Popen([*command, "--model-name", "org/tiny"], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:\S+", line)))
            with connect(url) as client:
                chunks = client.chat.completions.create(**HI, n=30, max_tokens=80, stream=True)
                next(chunks)
                process.send_signal(signal.SIGTERM)
                assert [chunk.choices[0].finish_reason for chunk in chunks].count("length") == 30
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_wrong_flags_are_refused_before_any_loading(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flag, cause in [(f"--port={port}", "cannot listen"), ("--port=70000", "from 0"), ("--api-key=", "empty")]:
            assert main(["serve", "--config", "quickstart", flag]) == 2
            assert cause in capsys.readouterr().err
