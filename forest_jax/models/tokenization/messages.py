"""Puts messages, as OpenAI's clients send them, into the form that chat templates read."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from forest_jax.errors import InputError
from forest_jax.models.tokenization.chat_template import REASONING_KEYS

Message = dict[str, Any]

SHORT_ID_LENGTH = 9  # Mistral's templates take no other

_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}")
# Some templates offer tools but never show a message's calls, and expect them in its content as the model wrote them.
# For a sign of such a template: what stands before the calls, between two of them, and after them.
_CALLS_IN_CONTENT = {
    "<|tool|>": ("<|tool_call|>[", ", ", "]<|/tool_call|>"),
    "<|tool_call|>": ("<|tool_call|>[", ", ", "]"),
    "<tool_call>": ("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
}


def with_parsed_calls(message: Mapping[str, Any], where: str) -> Message:
    """Templates take arguments as an object and content as text, and some take an empty list of calls for a call."""
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    calls = message.get("tool_calls")
    if not isinstance(calls, list | tuple | None):
        raise InputError(f"{where}.tool_calls: must be a list, not {calls!r:.60}")
    if not calls:
        return plain
    parsed = [_parsed_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return plain | {"content": message.get("content") or "", "tool_calls": parsed}


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """A call's name and arguments, which transformers also takes without the wrapping."""
    return call.get("function", call)


def with_function(call: Mapping[str, Any], **changes: Any) -> Message:
    """A call or a tool, with changes to its function."""
    return {**call, "function": {**call["function"], **changes}} if "function" in call else {**call, **changes}


def with_short_ids(message: Message) -> Message:
    """A conversation may have begun with another model. Equal ids stay equal."""
    message = dict(message)
    if "tool_call_id" in message:
        message["tool_call_id"] = _short_id(message["tool_call_id"])
    if "tool_calls" in message:
        message["tool_calls"] = [call | {"id": _short_id(call.get("id"))} for call in message["tool_calls"]]
    return message


def with_calls_in_content(message: Message, template: str) -> Message:
    """Write a message's calls after its text, if the template shows how the model writes them."""
    sign = next((sign for sign in _CALLS_IN_CONTENT if sign in template), None)
    if sign is None:
        return message
    before, between, after = _CALLS_IN_CONTENT[sign]
    functions = map(function_of, message["tool_calls"])
    calls = [json.dumps({key: each[key] for key in ("name", "arguments")}, ensure_ascii=False) for each in functions]
    content = "\n".join(filter(None, [text_of(message["content"]), before + between.join(calls) + after]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def with_remark_in_reasoning(message: Message) -> Message:
    """Move a message's content to the end of its reasoning, if it has any."""
    keys = [key for key in REASONING_KEYS if message.get(key)]
    if not keys:
        return message
    return message | {key: f"{message[key]}\n{text_of(message['content'])}" for key in keys} | {"content": ""}


def with_description(tool: Any) -> Any:
    """A tool whose description is text, even if an empty one."""
    function = function_of(tool) if isinstance(tool, Mapping) else None
    is_missing = isinstance(function, Mapping) and function.get("description") is None
    return with_function(tool, description="") if is_missing else tool


def tools_as_json(tools: Any) -> str:
    """The list of the tools' functions."""
    if isinstance(tools, list):
        tools = [function_of(tool) if isinstance(tool, Mapping) else tool for tool in tools]
    return json.dumps(tools, ensure_ascii=False, default=str)


def text_of(content: Any) -> str:
    """A content as one text."""
    return "\n".join(part["text"] for part in content) if isinstance(content, list | tuple) else content or ""


def _parsed_call(call: Any, where: str) -> Message:
    function = function_of(call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError(f"{where}: must name its function in function.name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise InputError(f"{where}.function.arguments: must be JSON, not {arguments!r:.60}") from None
    return with_function(call, arguments={} if arguments is None else arguments)


def _short_id(given: Any) -> str:
    if isinstance(given, str) and _SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:SHORT_ID_LENGTH]
