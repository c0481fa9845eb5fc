"""The body of `/v1/responses`, and the conversation that it stands for."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from forest_jax.config.schema import parse
from forest_jax.config.sections import MAX_LOGPROBS
from forest_jax.errors import InputError
from forest_jax.serving.json_text import Json, without_nulls
from forest_jax.serving.protocol import Conversation, Effort, Generation, Part, with_limit

_LOGPROBS = "message.output_text.logprobs"
_STATELESS = "it stores nothing, so send the whole conversation as input"
_INSTRUCTING_ROLES = ("system", "developer")


class Reasoning(Part):
    """How much the model reasons. Its reasoning is returned whole, so `auto` chooses no summary."""

    effort: Effort | None = None
    summary: Literal["auto"] | None = None


class Text(Part):
    """The form of the answer."""

    format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})
    verbosity: Literal["medium"] = "medium"


class ResponsesBody(Generation):
    """The body of `/v1/responses`."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Generation.unsupported,
        "background": (False,),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
        "truncation": ("disabled",),
    }
    hints: ClassVar[Mapping[str, str]] = dict.fromkeys(("conversation", "previous_response_id", "prompt"), _STATELESS)

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None  # limits only built-in tools, of which there are none
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    # Reasoning comes back in the clear, and may be sent again as it is, so nothing needs encrypting.
    include: tuple[Literal["message.output_text.logprobs", "reasoning.encrypted_content"], ...] = ()
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    metadata: dict[str, Any] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def sampling(self, given: Json) -> Json:
        for key in sorted(given.keys() & {"logprobs", "prompt_logprobs", "response_format"}):
            raise InputError(f"{key}: is not an option of /v1/responses, which has include and text.format")
        has_logprobs = _LOGPROBS in self.include or self.top_logprobs > 0
        own: Json = {"logprobs": self.top_logprobs if has_logprobs else None, "prompt_logprobs": None}
        if "format" in self.text.model_fields_set:
            own["response_format"] = _response_format(self.text.format)
        return with_limit(given, "max_output_tokens", self.max_output_tokens) | own

    def conversation(self) -> Conversation:
        """Return the same call as the chat route spells it."""
        chat = {
            "messages": _with_instructions(_messages(self.input), self.instructions),
            "tools": _nested_tools(self.tools, "tools"),
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return parse(Conversation, chat)


def _response_format(given: Json) -> Json:
    match given:
        case {"type": "text" | "json_object"}:
            return given
        case {"type": "json_schema", "schema": dict()}:
            return {"type": "json_schema", "json_schema": given}
    raise InputError("text.format: its type must be text, json_object, or json_schema with a schema")


def _nested_tools(tools: Any, where: str) -> Any:
    """Chat puts a function's keys one level further down. What is no list is left for `read_tools` to refuse."""
    if not isinstance(tools, list):
        return tools
    return [_nested(tool, f"{where}[{place}]") for place, tool in enumerate(tools)]


def _nested(tool: Any, where: str) -> Json:
    match tool:
        case {"type": "function", "name": _}:
            return {"type": "function", "function": without_nulls(tool | {"type": None})}
    raise InputError(f"{where}: must have the type function and a name; this server has no other kind of tool")


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools"}:
            allowed = {"mode": choice.get("mode"), "tools": _nested_tools(choice.get("tools"), "tool_choice.tools")}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case dict():
            return _nested(choice, "tool_choice")
    return choice


def _with_instructions(messages: list[Json], instructions: str | None) -> list[Json]:
    """Many templates take only one system message, so the instructions join one that the input begins with."""
    if not instructions:
        return messages
    if messages[0]["role"] in _INSTRUCTING_ROLES:
        return [{"role": "system", "content": f"{instructions}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def _messages(items: Any) -> list[Json]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not (isinstance(items, list) and items):
        raise InputError("input: must be a string, or a list of at least one item")
    messages: list[Json] = []
    for place, item in enumerate(items):
        message = _message(item, f"input[{place}]")
        if messages and _goes_on(messages[-1], message):
            calls = messages[-1].get("tool_calls", [])
            calls += message.get("tool_calls", [])
            messages[-1] |= message | ({"tool_calls": calls} if calls else {})
        else:
            messages.append(message)
    return [{"content": ""} | message for message in messages]


def _goes_on(turn: Json, message: Json) -> bool:
    """An assistant's turn comes as several items: its reasoning, its text and each of its calls."""
    if not turn["role"] == message["role"] == "assistant" or "reasoning_content" in message:
        return False
    return not ("content" in turn and "content" in message)


def _message(item: Any, where: str) -> Json:
    match item:
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call"}:
            raise InputError(f"{where}: a function_call needs call_id, name and arguments, as strings")
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": _text(output, f"{where}.output")}
        case {"type": "function_call_output"}:
            raise InputError(f"{where}: a function_call_output needs call_id and output")
        case {"type": "reasoning"}:
            parts = item.get("content") or item.get("summary") or []
            return {"role": "assistant", "reasoning_content": _text(parts, f"{where}.content")}
        case {"type": "item_reference"}:
            raise InputError(f"{where}: an item_reference is not supported by this server; {_STATELESS}")
        case {"type": str(kind)} if kind != "message":
            raise InputError(f"{where}: the type {kind[:60]!r} is not supported by this server")
        case {"role": str(role), "content": content}:
            return {"role": role, "content": _text(content, f"{where}.content")}
    raise InputError(f"{where}: a message needs a role and content")


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "\n".join(part["text"] for part in content)
    raise InputError(f"{where}: must be text, or a list of text parts")
