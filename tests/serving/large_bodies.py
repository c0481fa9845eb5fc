"""Bodies that are under the size limit, and would take long to read or to refuse."""

import json

MANY, LONG = 10**6, 7 * 10**6
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HI = [{"role": "user", "content": "Hi"}]


def tool(**function):
    return [{"type": "function", "function": {"name": "f", **function}}]


def called(arguments):
    return [*HI, {"role": "assistant", "tool_calls": tool(arguments=arguments)}]


# By name: the route, the option that the refusal names, and what makes its value.
WRONG = {
    "empty stops": (CHAT, "stop", lambda: [""] * MANY),
    "role": (CHAT, "messages", lambda: [{"role": "a" * LONG, "content": "Hi"}]),
    "numbers for messages": (CHAT, "messages", lambda: [1] * MANY),
    "empty messages": (CHAT, "messages", lambda: [{}] * 2 * MANY),
    "many messages": (CHAT, "messages", lambda: HI * 15_000),
    "content": (CHAT, "messages", lambda: [{"role": "user", "content": "a " * (LONG // 2)}]),
    "content of a megabyte": (CHAT, "messages", lambda: [{"role": "user", "content": "a " * (MANY // 2)}]),
    "emoji": (CHAT, "messages", lambda: [{"role": "user", "content": "🦔" * 130_000}]),
    "name": (CHAT, "messages", lambda: [HI[0] | {"name": "a" * LONG}]),
    "escapes": (CHAT, "messages", lambda: [{"role": "user", "content": '"' * 3 * MANY}]),
    "stop ids": (CHAT, "stop_token_ids", lambda: [-1] * MANY),
    "biases": (CHAT, "logit_bias", lambda: dict.fromkeys(range(MANY // 2), 999)),
    "key": (CHAT, "stream_options", lambda: {"a" * LONG: 1}),
    "fractions": (CHAT, "temperature", lambda: [0.5] * (3 * MANY // 2)),
    "digits": (CHAT, "stop", lambda: [10**4000] * 2000),
    "tiny fractions": (CHAT, "temperature", lambda: [1e-308] * MANY),
    "numbers in a call": (CHAT, "messages", lambda: called({"a": [10**59] * 120_000})),
    "numbers in a schema": (CHAT, "guided_json", lambda: {"examples": [10**59] * 120_000}),
    "depth in a call": (CHAT, "messages", lambda: called(json.loads('{"a":' * 25 + str([0] * 100_000) + "}" * 25))),
    "tools": (CHAT, "tools", lambda: [1] * MANY),
    "description": (CHAT, "tools", lambda: tool(description="a" * LONG)),
    "choices": (CHAT, "guided_choice", lambda: [1] * MANY),
    "schema as text": (CHAT, "guided_json", lambda: json.dumps([[]] * MANY)),
    "prompts": (TEXT, "prompt", lambda: [[]] * 2 * MANY),
    "token ids": (TEXT, "prompt", lambda: [999] * (3 * MANY // 2)),
    "more token ids": (TEXT, "prompt", lambda: [1] * 4 * MANY),
    "items": (RESPONSES, "input", lambda: [1] * MANY),
    "include": (RESPONSES, "include", lambda: [1] * MANY),
    "text to tokenize": ("/tokenize", "prompt", lambda: "a " * (LONG // 2)),
    "ids to detokenize": ("/detokenize", "tokens", lambda: [1] * 2 * MANY),
}


def wrong_body(name):
    """The route, the wrong option and the body."""
    route, option, make = WRONG[name]
    rest = {CHAT: {"messages": HI}, RESPONSES: {"input": "Hi"}}.get(route, {})
    return route, option, json.dumps(rest | {option: make()}, separators=(",", ":")).encode()
