import contextlib
import socket
import threading
import time

import openai
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from forest_jax.serving.app import make_app
from forest_jax.serving.service import Options


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def connect(url, key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)  # no proxy stands between us and loopback
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60, http_client=http)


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
