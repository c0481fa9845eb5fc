"""Schemas, tools and reasoning on the chat route, through the official client."""

import json
import re

import openai
import pytest

from tests.serving.agent import ASK, CALLS, END, TEMPLATE, Weather
from tests.serving.conftest import post
from tests.tiny import byte_tokenizer

TOOL = openai.pydantic_function_tool(Weather)
LOOSE_TOOL = {"type": "function", "function": {"name": "Weather", "parameters": Weather.model_json_schema()}}
EXPECTED = [{"city": "Oslo", "hourly": True}, {"city": "Zürich", "hourly": True}]
AT_ONCE = {"reasoning_effort": "none", "temperature": 1, "seed": 1}  # a random model would never end its reasoning


def test_parse_gets_its_type(agent_client):
    answer = agent_client.chat.completions.parse(**ASK, **AT_ONCE, response_format=Weather, n=2)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Weather] * 2
    with agent_client.chat.completions.stream(**ASK, **AT_ONCE, response_format=Weather) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == answer.choices[0].message.parsed


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"structured_outputs": {"grammar": 'start: "a" ("b" | "c")'}}, "a[bc]"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
    ],
)
def test_vllms_spellings(agent_client, body, pattern):
    chat = agent_client.chat.completions.create(**ASK, **AT_ONCE, extra_body=body).choices[0]
    text = agent_client.completions.create(model="tiny", prompt="a</think>", extra_body=body).choices[0]
    assert re.fullmatch(pattern, chat.message.content)
    assert re.fullmatch(pattern, text.text)
    assert chat.finish_reason == text.finish_reason == "stop"


def test_a_deep_schema_is_served_and_a_wrong_one_named(agent_client):
    schema = {"const": 1}
    for _ in range(15):
        schema = {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "deep", "schema": schema}}
    text = agent_client.chat.completions.create(**ASK, **AT_ONCE, response_format=form).choices[0].message.content
    assert re.sub(r"\s", "", text) == '{"a":' * 15 + "1" + "}" * 15
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        agent_client.chat.completions.create(**ASK, stream=True, extra_body={"guided_json": {"uniqueItems": True}})
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"uniqueItems": True}}}}}
    with pytest.raises(openai.BadRequestError, match=r"tools: .*uniqueItems"):
        agent_client.chat.completions.create(**ASK, tools=[tool], tool_choice="required")


def test_a_dead_end_fails_that_call_alone(agent_client):
    body = {"guided_grammar": 'start: "ab" NEVER\nNEVER: /c+/ & /c+d/'}
    other = agent_client.chat.completions.create(**ASK, max_tokens=200, stream=True, extra_body={"ignore_eos": True})
    with pytest.raises(openai.BadRequestError, match="grammar"):
        agent_client.chat.completions.create(**ASK, **AT_ONCE, extra_body=body)
    assert list(other)[-1].choices[0].finish_reason == "length"


def test_reasoning_text_and_calls_come_apart(agent_client, say):
    say(f"<think>Two cities.</think>One moment.{CALLS}")
    answer = agent_client.chat.completions.create(**ASK, tools=[LOOSE_TOOL])
    (choice,) = answer.choices
    message = choice.message
    assert (message.reasoning, message.reasoning_content, message.content) == (*["Two cities."] * 2, "One moment.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == EXPECTED
    assert (choice.finish_reason, len({call.id for call in message.tool_calls})) == ("tool_calls", 2)
    assert len("Two cities.") <= answer.usage.completion_tokens_details.reasoning_tokens <= len("Two cities.") + 2

    with agent_client.chat.completions.stream(**ASK, tools=[LOOSE_TOOL]) as stream:
        kinds = [event.type for event in stream]
        (streamed,) = stream.get_final_completion().choices
    assert kinds.count("tool_calls.function.arguments.delta") > 4
    assert kinds.count("tool_calls.function.arguments.done") == 2
    assert (streamed.message.reasoning, streamed.message.content) == (message.reasoning, message.content)
    functions = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert [(call.function.name, call.function.arguments) for call in streamed.message.tool_calls] == functions
    assert streamed.finish_reason == "tool_calls"


def test_the_options_of_tools_and_reasoning(agent_client, say):
    def ask(**options):
        return agent_client.chat.completions.create(**ASK, tools=[LOOSE_TOOL], extra_body=options).choices[0]

    prompts = say(f"<think>Hm.</think>{CALLS}")
    message = ask(parallel_tool_calls=False, include_reasoning=False).message
    assert (message.content, message.reasoning, len(message.tool_calls)) == (None, None, 1)
    unused = ask(tool_choice="none", reasoning_effort="high")
    assert (unused.finish_reason, unused.message.tool_calls) == ("stop", None)
    assert prompts[-1].endswith("(high)")
    assert ask(max_tokens=50).finish_reason == "length"


def test_an_answer_can_be_sent_back_with_its_tools_result(agent_client, say):
    prompts = say(f"<think>Hm.</think>{CALLS}")
    message = agent_client.chat.completions.create(**ASK, tools=[LOOSE_TOOL]).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in message.tool_calls]
    second = {"model": "tiny", "messages": [*ASK["messages"], message.model_dump(), *results], "tools": [LOOSE_TOOL]}
    agent_client.chat.completions.create(**second, max_tokens=1)
    turns = f"<think>Hm.</think>{CALLS}{END}\n" + f"<|im_start|>tool\nwet{END}\n" * 2 + "<|im_start|>assistant\n"
    assert prompts[1] == prompts[0] + turns
    tokens = post(agent_client, "/tokenize", second).json()["tokens"]
    assert post(agent_client, "/detokenize", {"tokens": tokens}).json() == {"prompt": prompts[1]}
    about = agent_client._client.get(agent_client.base_url.join("/tokenizer_info")).json()
    assert (about["eos_token"], about["chat_template"]) == (END, TEMPLATE)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Weather"}}])
def test_a_forced_call_fits_its_schema(agent_client, choice):
    options = ASK | AT_ONCE | {"tools": [TOOL], "tool_choice": choice, "parallel_tool_calls": False}
    with agent_client.chat.completions.stream(**options) as stream:
        (streamed,) = stream.get_final_completion().choices
    (call,) = streamed.message.tool_calls
    (same,) = agent_client.chat.completions.parse(**options).choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert (call.function.arguments, streamed.finish_reason) == (same.function.arguments, "tool_calls")


@pytest.mark.parametrize("others", [{}, {"additionalProperties": True}])
def test_a_forced_call_invents_no_arguments_unless_it_may(agent_client, others):
    parameters = {"properties": {"a": {"type": "null"}}, "required": ["a"], **others}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    (comma,) = byte_tokenizer().encode(",").ids
    options = {"tools": tools, "tool_choice": "required", "logit_bias": {str(comma): 100}, "max_tokens": 50}
    arguments = (
        agent_client.chat.completions.create(**ASK, **AT_ONCE, **options)
        .choices[0]
        .message.tool_calls[0]
        .function.arguments
    )
    assert arguments.startswith('{"a": null,' if others else '{"a": null}')
