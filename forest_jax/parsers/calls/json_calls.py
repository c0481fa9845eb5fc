"""Calls whose arguments are JSON: those of Hermes, Llama 3, Granite, Phi-4, Nemotron and Mistral."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from forest_jax.parsers.calls.base import BARE, CallFormat, any_tool, escaped, read_name, repeated
from forest_jax.parsers.parts import Parts
from forest_jax.parsers.rules import Rules
from forest_jax.parsers.stream import END, MalformedError, Reading, Stream, Write
from forest_jax.parsers.tools import NAME, Tool, ToolUse

_ARGUMENT_KEYS = ("arguments", "parameters")
_UNUSED_KEYS = ("id", "type")
_CALL_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"


@dataclass(frozen=True, kw_only=True)
class ObjectCalls(CallFormat):
    """Each call is an object with a name and arguments. The parser takes them alone or in a list, whatever is usual.

    Attributes:
        closer: the marker after the calls, if there is one.
        is_list: whether the calls are usually one list, or else each has its own markers.
        arguments_key: the usual key of the arguments.
        pad: what usually stands between a marker and the JSON.
        has_one_call: whether the model's template takes only one call in a message.
    """

    closer: str | None = None
    is_list: bool = False
    arguments_key: str = "arguments"
    pad: str = ""
    has_one_call: bool = False

    @property
    def markers(self) -> Sequence[str]:
        return [marker for marker in (*self.openers, self.closer) if marker]

    def read(self, opener: str, stream: Stream, parts: Parts, use: ToolUse) -> Reading[None]:
        is_list = yield from stream.accept("[")
        while True:
            yield from self._read_call(stream, parts, use.allowed if opener == BARE else None)
            item = yield from stream.skip_space()
            if item in (",", ";"):
                stream.take()
            elif item != "{":
                break
        if is_list:
            yield from stream.accept("]")
        yield from stream.accept(self.closer)

    def rule(self, opener: str, rules: Rules, use: ToolUse) -> str:
        def arguments(tool: Tool) -> str:
            # llguidance's lexer never goes back, so these are cut as the lexemes of an answer in JSON would be.
            key = json.dumps(self.arguments_key)
            return f"{rules.exactly(json.dumps(tool.name), ', ', key, ': ')} {rules.json(tool.parameters)}"

        start = rules.exactly("{", '"name"', ": ")
        call = rules.rule(f"{start} {any_tool(use, arguments)} {rules.exactly('}')}")
        pad = rules.exactly(self.pad)
        end = f"{pad} {rules.exactly(self.closer)}" if self.closer and opener != BARE else ""
        if self.is_list:
            calls = f"{call} ({rules.exactly(', ')} {call})*" if use.is_parallel else call
            return f"{pad} {rules.exactly('[')} {calls} {rules.exactly(']')} {end}"
        block = f"{pad} {call} {end}"
        return block if self.has_one_call else repeated(block, f"{pad} {rules.exactly(opener)} {block}", use)

    def _read_call(self, stream: Stream, parts: Parts, known: Collection[str] | None) -> Reading[None]:
        """With no marker before it, an object is a call only if it names a `known` tool and has arguments."""
        name = arguments = None
        is_open = False
        yield from stream.expect("{")
        while True:
            key = yield from _read_string(stream)
            yield from stream.expect(":")
            if key in _UNUSED_KEYS:
                yield from _read_string(stream)
            elif key == "name" and name is None:
                name = yield from _read_string(stream)
                if not NAME.fullmatch(name) or (known is not None and name not in known):
                    raise MalformedError
            elif key not in _ARGUMENT_KEYS or is_open or arguments is not None:
                raise MalformedError
            elif name is not None and (yield from stream.skip_space()) == "{":
                is_open = True
                yield from stream_arguments(name, stream, parts, self.markers)
            else:
                arguments = yield from self._read_arguments(stream)
            if not (yield from stream.accept(",")):
                break
        is_closed = yield from stream.accept("}")
        if not is_open:
            if not is_closed or name is None or (known is not None and arguments is None):
                raise MalformedError
            parts.open_call(name)
            parts.add_arguments(arguments or "{}")
        if is_closed:
            stream.settle()

    def _read_arguments(self, stream: Stream) -> Reading[str]:
        """Arguments that cannot be streamed, since they come before the name or inside a string."""
        if (yield from stream.skip_space()) == "{":
            pieces: list[str] = []
            yield from _copy_json(stream, pieces.append, self.markers)
            return "".join(pieces)
        text = yield from _read_string(stream)
        return text.encode(errors="backslashreplace").decode()  # a lone surrogate stays an escape


@dataclass(frozen=True, kw_only=True)
class MistralCalls(CallFormat):
    """`[TOOL_CALLS]name[ARGS]{...}`, from version 11 of Mistral's tokenizers on. That one has an id before `[ARGS]`."""

    @property
    def markers(self) -> Sequence[str]:
        return [*self.openers, _CALL_ID, _ARGUMENTS]

    def read(self, opener: str, stream: Stream, parts: Parts, use: ToolUse) -> Reading[None]:
        name = yield from read_name(stream)
        if (yield from stream.accept(_CALL_ID)):
            yield from read_name(stream)
        yield from stream.accept(_ARGUMENTS)
        if (yield from stream.skip_space()) != "{":
            raise MalformedError
        yield from stream_arguments(name, stream, parts, self.markers)

    def rule(self, opener: str, rules: Rules, use: ToolUse) -> str:
        between = f"({rules.exactly(_CALL_ID)} /[A-Za-z0-9]{{9}}/)? {rules.exactly(_ARGUMENTS)}"
        call = rules.rule(
            any_tool(use, lambda tool: f"{rules.exactly(tool.name)} {between} {rules.json(tool.parameters)}")
        )
        return repeated(call, f"{rules.exactly(opener)} {call}", use)


def stream_arguments(name: str, stream: Stream, parts: Parts, stops: Collection[str]) -> Reading[None]:
    """Open a call, and hand on its object of arguments as it comes."""
    parts.open_call(name)
    yield from _copy_json(stream, parts.add_arguments, stops)
    stream.settle()


def _copy_json(stream: Stream, write: Write, stops: Collection[str] = ()) -> Reading[None]:
    """Hand on an object or a string. It also ends at one of the `stops`, unless that is inside a string."""
    depth = 0
    is_in_string = is_escaped = False
    while (item := (yield from stream.peek())) != END and (is_in_string or item not in stops):
        text = stream.take()
        is_raw_control = is_in_string and not is_escaped and item < " "  # models often break a line inside a string
        write(escaped(text) if is_raw_control else text)
        if item == '"' and not is_escaped:
            is_in_string = not is_in_string
        elif not is_in_string:
            depth += (item in ("{", "[")) - (item in ("}", "]"))
        is_escaped = is_in_string and not is_escaped and item == "\\"
        if not depth and not is_in_string:
            return


def _read_string(stream: Stream) -> Reading[str]:
    if (yield from stream.skip_space()) != '"':
        raise MalformedError
    pieces: list[str] = []
    yield from _copy_json(stream, pieces.append)
    try:
        return json.loads("".join(pieces))
    except ValueError:
        raise MalformedError from None
