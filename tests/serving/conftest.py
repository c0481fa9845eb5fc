import contextlib
import json
import socket
import threading
import time

import openai
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from forest_jax.serving.app import make_app
from forest_jax.serving.service import Options
from tests.serving import agent


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def connect(url, key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)  # no proxy stands between us and loopback
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=240, http_client=http)


def post(client, route, body):
    """A call that the official client would not make. The body is JSON's bytes, or its value."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return client._client.post(client.base_url.join(route), content=content, headers=client.auth_headers, timeout=240)


def metrics(client):
    def name_of(sample):
        labels = [value for key, value in sample.labels.items() if key != "model_name"]
        return "/".join([sample.name.removeprefix("forest_jax:"), *labels])

    text = client._client.get(str(client.base_url).replace("v1/", "metrics")).text
    return {
        name_of(sample): sample.value for family in text_string_to_metric_families(text) for sample in family.samples
    }


@contextlib.contextmanager
def serving(engine, **options):
    """The official client, talking to a real server on loopback."""
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        app = make_app(engine._engine, Options("org/tiny", **options))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            wait_until(lambda: server.started)
            with connect(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", options.get("api_key", "none")) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(60)


@pytest.fixture
def client(engine):
    with serving(engine) as client:
        yield client


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    return agent.write_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def agent_engine(agent_folder):
    return agent.make_engine(agent_folder)


@pytest.fixture
def agent_client(agent_engine):
    with serving(agent_engine) as client:
        yield client


@pytest.fixture
def say(agent_engine, agent_folder, monkeypatch):
    """Makes the random model write a given text, and returns a list that gets the text of each prompt."""
    tokenizer, submit = agent.read_tokenizer(agent_folder), agent_engine._engine.submit

    def script(text):
        tokens, prompts = tokenizer.encode(text + agent.END).ids, []

        def forced(prompt, params, **_):
            prompts.append(tokenizer.decode(prompt, skip_special_tokens=False))
            return submit(prompt, params, constraint=lambda output: tokens[len(output) : len(output) + 1] or None)

        monkeypatch.setattr(agent_engine._engine, "submit", forced)
        return prompts

    return script
