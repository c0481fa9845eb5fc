"""Reads and checks the tools that a caller offers, as OpenAI's chat completions spell them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from forest_jax.config.structured import MOST_LEVELS
from forest_jax.errors import InputError, nearest

MOST_TOOLS = 512
MOST_CHARACTERS = 1 << 20  # of all tools together
LONGEST_NAME = 128
NAME_CHARACTER = re.compile(r"[A-Za-z0-9_.:/-]")
NAME = re.compile(f"{NAME_CHARACTER.pattern}{{1,{LONGEST_NAME}}}")

_LEVELS_AROUND_A_SCHEMA = 3
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}

Choice = Literal["none", "auto", "required"]


@dataclass(frozen=True)
class Tool:
    """A function, with the JSON Schema of its arguments."""

    name: str
    parameters: Mapping[str, Any]
    is_strict: bool


@dataclass(frozen=True)
class ToolUse:
    """The tools of one request.

    Attributes:
        offered: all of them as they were sent, for the chat template.
        allowed: those that the model may call, by name.
        choice: whether it calls none, any or at least one.
        is_parallel: whether it may make several calls.
    """

    offered: Sequence[Mapping[str, Any]]
    allowed: Mapping[str, Tool]
    choice: Choice
    is_parallel: bool

    @property
    def is_narrowed(self) -> bool:
        """Whether the model is shown tools that it may not call."""
        return len(self.allowed) < len(self.offered)


def read_tools(tools: Any, tool_choice: Any = None, parallel_tool_calls: Any = None) -> ToolUse | None:
    """Check the three keys of a request. Without tools there is nothing to return."""
    if not isinstance(parallel_tool_calls, bool | None):
        raise InputError(f"parallel_tool_calls: must be true or false, not {parallel_tool_calls!r:.60}")
    if not isinstance(tools, list | tuple | None):
        raise InputError(f"tools: must be a list, not {tools!r:.60}")
    if not tools:
        if tool_choice not in (None, "none", "auto"):
            raise InputError("tool_choice: needs tools")
        return None
    _check_size(tools)
    known: dict[str, Tool] = {}
    for index, given in enumerate(tools):
        tool = _tool(given, f"tools[{index}]")
        if known.setdefault(tool.name, tool) is not tool:
            raise InputError(f"tools[{index}].function.name: another tool is named {tool.name!r} too")

    is_parallel = parallel_tool_calls is not False
    match tool_choice:
        case None | "none" | "auto" | "required":
            return ToolUse(tools, known, tool_choice or "auto", is_parallel)
        case {"type": "function"}:
            return ToolUse(tools, _chosen([tool_choice], known), "required", is_parallel=False)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as some},
        }:
            return ToolUse(tools, _chosen(some, known), mode, is_parallel)
    raise InputError(f"tool_choice: must be none, auto, required, a function or allowed_tools, not {tool_choice!r:.60}")


def _tool(given: Any, where: str) -> Tool:
    if not isinstance(given, Mapping):
        raise InputError(f"{where}: must be an object, not {given!r:.60}")
    if given.get("type", "function") != "function":
        raise InputError(f"{where}.type: only function is supported, not {given['type']!r:.60}")
    function = given.get("function")
    if not isinstance(function, Mapping):
        raise InputError(f"{where}.function: must be an object, not {function!r:.60}")
    name = function.get("name")
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        rule = f"1 to {LONGEST_NAME} letters, digits and any of _-.:/"
        raise InputError(f"{where}.function.name: must be {rule}, not {name!r:.60}")
    for key, kind, wanted in (("description", str, "text"), ("parameters", Mapping, "a schema"), ("strict", bool, "")):
        if not (function.get(key) is None or isinstance(function[key], kind)):
            raise InputError(f"{where}.function.{key}: must be {wanted or 'true or false'}, not {function[key]!r:.60}")
    parameters = function.get("parameters") or _NO_PARAMETERS
    types = parameters.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise InputError(f"{where}.function.parameters.type: must be object, not {types!r:.60}")
    closed = {"additionalProperties": False} if _lists_its_keys(parameters) else {}
    return Tool(name, {**closed, **parameters, "type": "object"}, bool(function.get("strict")))


def _lists_its_keys(parameters: Mapping[str, Any]) -> bool:
    """A function takes no other arguments, but a schema allows them, and a forced model may invent them without end."""
    match parameters.get("properties"), parameters.get("required", []):
        case Mapping() as listed, list() as required if parameters.keys() <= _PLAIN_KEYWORDS:
            return all(isinstance(key, str) and key in listed for key in required)
    return False


def _chosen(choices: Sequence[Any], known: Mapping[str, Tool]) -> dict[str, Tool]:
    chosen = {}
    for choice in choices:
        match choice:
            case {"function": {"name": str(name)}} if name in known:
                chosen[name] = known[name]
            case {"function": {"name": str(name)}}:
                hint = nearest(name[:LONGEST_NAME], known)
                raise InputError(f"tool_choice: no tool is named {name!r:.60}; {hint:.200}")
            case _:
                raise InputError(f"tool_choice: must name a tool in function.name, not {choice!r:.60}")
    return chosen


def _check_size(tools: Sequence[Any]) -> None:
    """Stops at the limit, so that huge tools cost no more than large ones."""
    if len(tools) > MOST_TOOLS:
        raise InputError(f"tools: has {len(tools)} tools, and the limit is {MOST_TOOLS}")
    size = 0
    unseen: list[tuple[Any, int]] = [(tools, -_LEVELS_AROUND_A_SCHEMA)]
    while unseen:
        value, level = unseen.pop()
        size += 1 + (len(value) if isinstance(value, str | Mapping | list | tuple) else 0)
        if size > MOST_CHARACTERS:
            raise InputError(f"tools: is larger than the limit of {MOST_CHARACTERS >> 20} MiB")
        if level > MOST_LEVELS:
            raise InputError(f"tools: a schema is nested more than {MOST_LEVELS} levels deep")
        if isinstance(value, Mapping | list | tuple):
            items = [*value, *value.values()] if isinstance(value, Mapping) else value
            unseen += [(item, level + 1) for item in items]
