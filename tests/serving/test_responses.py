"""`/v1/responses`, through the official client, whose types check every event."""

import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.serving.agent import CALLS, END, Weather
from tests.serving.conftest import post

TOOL = {"type": "function", "name": "Weather", "parameters": Weather.model_json_schema(), "strict": False}
PLAIN = dict.fromkeys(map(str, range(94, 264)), -100)  # leaves the printable characters
AT_ONCE = {"model": "tiny", "input": "Rain?", "reasoning": {"effort": "none"}}


def events_of(client, body):
    blocks = post(client, "/v1/responses", body | {"stream": True}).text.removesuffix("\n\n").split("\n\n")
    events = []
    for name, data in (block.split("\n") for block in blocks):
        events.append(pydantic.TypeAdapter(ResponseStreamEvent).validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


@pytest.mark.exhaustive
def test_an_answer_equals_the_chat_routes(agent_client):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
    chat = agent_client.chat.completions.create(
        model="tiny",
        messages=messages,
        max_tokens=9,
        logprobs=True,
        top_logprobs=2,
        reasoning_effort="none",
        logit_bias=PLAIN,
    )
    body = AT_ONCE | {"instructions": "Be brief.", "max_output_tokens": 9, "top_logprobs": 2, "metadata": {"a": "b"}}
    body["logit_bias"] = PLAIN
    response = Response.model_validate(post(agent_client, "/v1/responses", body).json())
    assert response.output_text == chat.choices[0].message.content
    ours, theirs = response.output[0].content[0].logprobs, chat.choices[0].logprobs.content
    assert [[top.token for top in e.top_logprobs] for e in ours] == [
        [top.token for top in e.top_logprobs] for e in theirs
    ]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.total_tokens, response.metadata) == (chat.usage.total_tokens, {"a": "b"})
    last = events_of(agent_client, body)[-1]
    assert (last.type, last.response.output_text) == ("response.incomplete", response.output_text)


def test_the_events_build_the_items(agent_client, say):
    say(f"<think>Two cities.</think>One moment.{CALLS}")
    body = {"model": "tiny", "input": "Rain?", "tools": [TOOL]}
    whole = agent_client.responses.create(**body)
    reasoning, message, *calls = whole.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Two cities.", "One moment.")
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Zürich"]

    events = events_of(agent_client, body)
    steps = {
        text: [
            "output_item.added",
            "content_part.added",
            f"{text}.delta",
            f"{text}.done",
            "content_part.done",
            "output_item.done",
        ]
        for text in ("reasoning_text", "output_text")
    }
    call = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]
    order = ["created", "in_progress", *steps["reasoning_text"], *steps["output_text"], *call, *call, "completed"]
    assert [name for name, _ in itertools.groupby(event.type.removeprefix("response.") for event in events)] == order
    texts = ["".join(e.delta for e in events if e.type.endswith("delta") and e.output_index == i) for i in range(4)]
    assert texts == ["Two cities.", "One moment.", *(call.arguments for call in calls)]
    assert without_ids(events[-1].response) == without_ids(whole)
    with agent_client.responses.stream(**body) as stream:
        assert without_ids(stream.get_final_response()) == without_ids(whole)


def test_only_the_answers_tokens_have_logprobs(agent_client, say):
    say("<think>Hm, think.</think>\n\nthin")
    response = agent_client.responses.create(model="tiny", input="a", include=["message.output_text.logprobs"])
    assert [entry.token for entry in response.output[1].content[0].logprobs] == [*"thin"]


def test_items_can_be_sent_back_with_their_outputs(agent_client, say):
    prompts = say(f"<think>Hm.</think>Wait.{CALLS}")
    items = [{"role": "developer", "content": "B"}, {"role": "user", "content": [{"type": "input_text", "text": "a"}]}]
    options = {"model": "tiny", "tools": [TOOL], "instructions": "A", "store": False}
    first = agent_client.responses.create(**options, input=items)
    outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": "wet"} for call in first.output[2:]]
    agent_client.responses.create(**options, input=[*items, *first.output, *outputs], max_output_tokens=1)
    assert prompts[0].endswith(f"system\nA\n\nB{END}\n<|im_start|>user\na{END}\n<|im_start|>assistant\n")
    turns = f"<think>Hm.</think>Wait.{CALLS}{END}\n" + f"<|im_start|>tool\nwet{END}\n" * 2 + "<|im_start|>assistant\n"
    assert prompts[1] == prompts[0] + turns


def test_formats_and_forced_calls(agent_client):
    assert isinstance(agent_client.responses.parse(**AT_ONCE, text_format=Weather).output_parsed, Weather)
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "Weather"}]}
    for choice in ({"type": "function", "name": "Weather"}, allowed):
        tools = [openai.pydantic_function_tool(Weather)]
        (call,) = agent_client.responses.parse(
            **AT_ONCE, tools=tools, tool_choice=choice, parallel_tool_calls=False
        ).output
        assert isinstance(call.parsed_arguments, Weather)


def test_what_needs_state_is_refused_by_name(agent_client):
    for body, cause in [
        ({"previous_response_id": "resp_1"}, "previous_response_id: .* stores nothing"),
        ({"conversation": "conv_1"}, "conversation: "),
        ({"background": True}, "background: "),
        ({"truncation": "auto"}, "truncation: "),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, r"input\[0\].content: "),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\]: "),
        ({"reasoning": {"summary": "detailed"}}, "reasoning.summary: "),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format: "),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            agent_client.responses.create(**AT_ONCE, extra_body=body)
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        agent_client.responses.retrieve("resp_1")


def test_a_failure_is_an_event(agent_client, agent_engine, monkeypatch):
    monkeypatch.setattr(agent_engine._engine.core.executor, "launch", lambda *_: 1 / 0)
    assert [event.type for event in events_of(agent_client, AT_ONCE)][-2:] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="division by zero"):
        list(agent_client.responses.create(**AT_ONCE, stream=True))
