"""Other projects' clients against a real `serve`. `make test-clients` installs them; without it they are skipped."""

import contextlib
import json
from typing import Literal

import numpy as np
import pydantic
import pytest

from tests.serving import agent
from tests.serving.conftest import connect
from tests.serving.processes import Served

pytestmark = [pytest.mark.real_weights, pytest.mark.exhaustive]

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a kind of cheese", "Zürich 🦔"], "label": 0},
    {"question": "Two and two make", "choices": ["seventeen", "four", "no sense at all"], "label": 1},
    {"question": "It had rained all night. " * 20 + "So the street was", "choices": ["dry", "loud", "wet"], "label": 2},
]


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Paris"]


@contextlib.contextmanager
def served(*arguments):
    optimised = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    with Served("--port", "0", "--model-name", "real", *arguments, environment=optimised) as server:
        url = server.wait_for(r"Listening at (\S+)")[1]
        with connect(url) as client:
            client.with_options(timeout=900).models.list()  # an early call waits for the model
        yield url


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """SmolLM2-135M's own template has no tools, so it gets one that does."""
    folder = tmp_path_factory.mktemp("small")
    (folder / "template.jinja").write_text(agent.TEMPLATE)
    config = {"target": {"model": SMALL, "dtype": "float32"}, "drafter": {"kind": "retrieval"}, "forest": {"budget": 6}}
    config["engine"] = {"max_concurrency": 2, "max_context": 512, "prefill_chunk": 64}
    config["chat"] = {"template_file": "template.jinja", "reasoning_parser": "none"}
    (folder / "run.yaml").write_text(json.dumps(config))
    with served("--config", folder / "run.yaml") as url:
        yield url


@pytest.fixture
def chat(request, monkeypatch):
    langchain = pytest.importorskip("langchain_openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url = request.getfixturevalue("small")
    return lambda **options: langchain.ChatOpenAI(base_url=url, model="real", api_key="none", max_retries=0, **options)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(chat, use_responses_api):
    model, question = chat(use_responses_api=use_responses_api), "What is the weather in Paris?"
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Weather, method=method).invoke(question), Weather)
    bound = model.bind_tools([Weather], tool_choice="any", parallel_tool_calls=False)
    answer = bound.invoke(question)
    first, *rest = bound.stream(question)
    (call,), (streamed,) = answer.tool_calls, sum(rest, first).tool_calls
    assert (call["name"], call["args"]) == (streamed["name"], streamed["args"]) == ("Weather", {"city": "Paris"})
    turns = [("user", question), answer, {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}]
    second = model.bind_tools([Weather]).invoke(turns, max_tokens=8)
    assert second.usage_metadata["input_tokens"] > answer.usage_metadata["total_tokens"]


@pytest.mark.parametrize("tokenizer", ["remote", "huggingface"])
def test_lm_evaluation_harness_scores_as_transformers_does(request, tmp_path, monkeypatch, tokenizer):
    lm_eval = pytest.importorskip("lm_eval")
    import datasets
    import torch
    import transformers
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    task = {"task": "local", "output_type": "multiple_choice", "test_split": "test", "doc_to_text": "question"}
    task |= {"doc_to_choice": "choices", "doc_to_target": "label", "metric_list": [{"metric": "acc"}]}
    task["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(QUESTIONS)}
    options = {"model": "real", "base_url": f"{request.getfixturevalue('small')}/completions", "batch_size": 3}
    options |= {"tokenizer_backend": tokenizer} | ({"tokenizer": SMALL} if tokenizer == "huggingface" else {})
    tasks = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate("local-completions", options, [task], task_manager=tasks, bootstrap_iters=0)

    encode = transformers.AutoTokenizer.from_pretrained(SMALL).encode
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    differences = []
    for sample in found["samples"]["local"]:
        for (context, ending), (score, is_greedy) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
            ids, start = encode(context + ending), len(encode(context))
            with torch.no_grad():
                expected = model(torch.tensor([ids])).logits[0, start - 1 : -1].log_softmax(-1).numpy()
            differences.append(abs(score - expected[np.arange(len(expected)), ids[start:]].sum()))
            assert is_greedy == (expected.argmax(-1).tolist() == ids[start:])
    print(f"the largest of {len(differences)} differences is {max(differences):.1e}")
    assert (len(differences), max(differences) < 2e-3) == (9, True)


def test_smollm3_completes_a_tool_exchange():
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_temperature", "description": "Get a city's temperature now", "parameters": parameters}
    options = {"model": "real", "tools": [{"type": "function", "function": function}], "reasoning_effort": "none"}
    options |= {"temperature": 0, "max_tokens": 80, "timeout": 900}
    messages = [{"role": "user", "content": "What is the temperature in Oslo now?"}]
    sizes = ["target.quantization=int8", "engine.max_context=1024", "engine.max_concurrency=1", "forest.budget=7"]
    with served("--model", "HuggingFaceTB/SmolLM3-3B", "--drafter", "retrieval", *sizes) as url, connect(url) as client:
        first = client.chat.completions.create(**options, messages=messages).choices[0]
        print(first)
        (call,) = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "get_temperature")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
        chunks = [
            chunk.choices[0] for chunk in client.chat.completions.create(**options, messages=messages, stream=True)
        ]
    text = "".join(chunk.delta.content or "" for chunk in chunks)
    print(text)
    assert ("17" in text, chunks[-1].finish_reason) == (True, "stop")
