"""Valid bodies with random changes, on every POST route and through to the engine. None may crash, hang or get a 500.

`FUZZ_SECONDS=600 pytest -s --quick tests/serving/test_fuzz.py` goes on for that long, from a new seed.
"""

import collections
import copy
import json
import os
import random
import time

import pytest

from tests.serving import agent
from tests.serving.conftest import post, serving, wait_until

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"$ref": "#/$defs/b"},
        "c": {"anyOf": [{"enum": [1, "x"]}, {"type": "string", "pattern": "^a"}]},
    },
    "$defs": {"b": {"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": 2}},
    "required": ["a"],
}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}, {"type": "function", "function": {"name": "g"}}]
NAMED = {"type": "function", "function": {"name": "f"}}
CALL = {"name": "f", "arguments": '{"a": [1]}'}
HI = [{"role": "user", "content": "Hi"}]
TURNS = [
    {"role": "developer", "content": "a"},
    {"role": "user", "content": [{"type": "text", "text": "b"}], "name": "c"},
    {
        "role": "assistant",
        "content": None,
        "reasoning": "r",
        "tool_calls": [{"id": "1", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "d"},
]
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "r"}]},
    {"type": "function_call", "call_id": "1", **CALL},
    {"type": "function_call_output", "call_id": "1", "output": "d"},
]
SAMPLING = {"temperature": 1, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "seed": 1, "stop": ["a"], "stop_token_ids": [1]}
SAMPLING |= {"logit_bias": {"258": 9, "260": 9}, "min_tokens": 2, "repetition_penalty": 1.1, "presence_penalty": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
BODIES = {
    "/v1/chat/completions": [
        {"messages": HI, "n": 2, "logprobs": True, "top_logprobs": 1, "cache_salt": "s", **SAMPLING},
        {"messages": TURNS, "tools": TOOLS, "tool_choice": NAMED, "reasoning_effort": "none", **STREAM},
        {"messages": TURNS, "tools": TOOLS[1:], "parallel_tool_calls": False, "logit_bias": {"260": 9}},
        {
            "messages": HI,
            "tools": TOOLS,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}},
        },
        {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
        {
            "messages": HI,
            "continue_final_message": True,
            "chat_template_kwargs": {"enable_thinking": False, "tools": TOOLS},
        },
        {"messages": HI, "documents": [{"text": "a"}], "prompt_logprobs": 1, "max_completion_tokens": 2, **STREAM},
    ],
    "/v1/completions": [
        {"prompt": ["a🦔", [1, 257, 263]], "echo": True, "logprobs": 2, "max_tokens": 0, "prompt_logprobs": 1},
        {"prompt": "a", "echo": True, "logprobs": 0, "return_token_ids": True, **SAMPLING, **STREAM},
        {"prompt": [1], "structured_outputs": {"json": SCHEMA, "whitespace_pattern": " ?"}, "min_tokens": 1},
        {"prompt": "a", "guided_regex": "a+b", "ignore_eos": True, "model": "tiny"},
        {"prompt": "a", "guided_choice": ["a", "b"], "metadata": {"a": "b"}},
        {"prompt": "a", "guided_grammar": 'start: "a" B\nB: /b+/'},
        {"prompt": "a", "guided_grammar": 'root ::= "a" b\nb ::= [b]+'},
        {"prompt": "a", "guided_json": {"type": "string", "format": "date", "allOf": [{"pattern": "^2"}]}},
        {"prompt": "a", "response_format": {"type": "json_object"}},
    ],
    "/v1/responses": [
        {"input": "a", "instructions": "b", "top_logprobs": 1, "include": ["message.output_text.logprobs"], **SAMPLING},
        {
            "input": ITEMS,
            "tools": [{"type": "function", **FUNCTION}],
            "tool_choice": {"type": "function", "name": "f"},
            **STREAM,
        },
        {"input": HI, "text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "reasoning": {"effort": "none"}},
    ],
    "/tokenize": [
        {"prompt": "a", "add_special_tokens": False, "return_token_strs": True},
        {"messages": TURNS, "tools": TOOLS},
    ],
    "/detokenize": [{"tokens": [1, 257, 263], "model": "tiny"}],
}
ODD = [None, True, False, 0, 1, -1, 2, 20, 257, 263, 264, 2**31 - 1, 2**31, 2**64, -(10**400), 0.5, 1e-300, 1e308]
ODD += [float("nan"), float("inf"), "", " ", "a", "0", "\ud800", "\0", "🦔", '"', "\\", "{", "(", "#", "{}", "[" * 2000]
ODD += [agent.END, "<think>", "<tool_call>", "assistant", "tool", "required", "a" * 600, [], {}, [[]], [None], {"": {}}]


def places(value):
    """Each (container, key) within a value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


DONORS = [(key, holder[key]) for holder, key in places([body for group in BODIES.values() for body in group])]


def changed(body, chance):
    body = json.loads(json.dumps(body))
    for _ in range(chance.choice([1, 1, 1, 2, 4])):
        holder, key = chance.choice([*places(body)] or [({"": 0}, "")])
        donor_key, donor = copy.deepcopy(chance.choice(DONORS))
        alike = [odd for odd in ODD if type(odd) is type(holder[key])]
        match chance.randrange(8):
            case 0:
                del holder[key]
            case 1:
                holder[key] = donor
            case 2:
                holder[key] = [holder[key], copy.deepcopy(holder[key])]
            case 3 if isinstance(holder, dict):
                holder[chance.choice([str(donor_key), str(chance.choice(ODD))])] = donor
            case 4:
                other = chance.choice(chance.choice(list(BODIES.values())))
                body.update([copy.deepcopy(chance.choice(list(other.items())))])
            case 5 | 6:
                holder[key] = copy.deepcopy(chance.choice(alike))
            case _:
                holder[key] = copy.deepcopy(chance.choice(ODD))
    content = bytearray(json.dumps(body).encode())
    if chance.random() < 0.05:
        place = chance.randrange(len(content))
        content[place : place + chance.choice([0, 1, 9999])] = chance.randbytes(1)
    return bytes(content)


def problem_with(response):
    if response.status_code not in (200, 400, 404):
        return response.text
    is_stream = response.headers["content-type"].startswith("text/event-stream")
    texts = (
        [line[6:] for line in response.text.split("\n") if line.startswith("data: {")] if is_stream else [response.text]
    )
    errors = [json.loads(text).get("error") for text in texts]
    return next((error for error in errors if error and error["type"] != "invalid_request_error"), None)


@pytest.mark.parametrize("count", [80, 2000])
@pytest.mark.exhaustive("2000")
def test_no_body_breaks_the_server(agent_folder, count):
    seconds = float(os.environ.get("FUZZ_SECONDS", 0))
    seed = random.randrange(2**32) if seconds else count
    chance, statuses, problems = random.Random(seed), collections.Counter(), []
    valid = [(route, body) for route, group in BODIES.items() for body in group]
    with serving(engine := agent.make_engine(agent_folder, max_tokens=6)) as client:
        for route, body in valid:
            assert (response := post(client, route, body)).status_code == 200, response.text
        end = time.monotonic() + seconds
        while statuses.total() < count or time.monotonic() < end:
            route, body = chance.choice(valid)
            response = post(client, route, content := changed(body, chance))
            statuses[response.status_code] += 1
            if problem := problem_with(response):
                problems.append((route, content, problem))
        wait_until(lambda: not engine.unfinished)
    print(f"seed {seed}: {dict(statuses)}", *problems, sep="\n")
    assert not problems
    assert min(statuses[200], statuses[400]) > count // 8
