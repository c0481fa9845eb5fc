"""Gemma 4's calls, as in `<|tool_call>call:name{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>`.

They are like JSON, but keys have no quotes, and strings have a marker for a quote and no escapes.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from forest_jax.parsers import schemas
from forest_jax.parsers.calls.base import CallFormat, any_tool, escaped, read_name, repeated
from forest_jax.parsers.calls.xml_calls import as_json
from forest_jax.parsers.parts import Parts
from forest_jax.parsers.rules import Rules, either
from forest_jax.parsers.stream import END, MalformedError, Reading, Stream, Write
from forest_jax.parsers.tools import ToolUse
from forest_jax.parsers.unfolding import Schema, Unfolder, refuse

_CLOSER = "<tool_call|>"
_QUOTE = '<|"|>'
_CALL = "call:"
_KEY_CHARACTER = re.compile(r"[^:,{}\[\]]")
_WORD_CHARACTER = re.compile(r"[^,{}\[\]]")
_PLAIN_KEY = re.compile(r"[A-Za-z0-9_$.-]+")
_MOST_LEVELS = 100


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(CallFormat):
    """Turns the arguments into JSON as they come."""

    @property
    def markers(self) -> Sequence[str]:
        return [*self.openers, _CLOSER, _QUOTE]

    def read(self, opener: str, stream: Stream, parts: Parts, use: ToolUse) -> Reading[None]:
        def write(text: str) -> None:
            parts.add_arguments(text)
            stream.settle()

        yield from stream.expect(*_CALL)
        name = yield from read_name(stream)
        if (yield from stream.skip_space()) != "{":
            raise MalformedError
        parts.open_call(name)
        yield from _copy_value(stream, write, level=0)
        yield from stream.accept(_CLOSER)

    def rule(self, opener: str, rules: Rules, use: ToolUse) -> str:
        unfolder = Unfolder()
        function = any_tool(
            use, lambda tool: f"{rules.exactly(tool.name)} {_Values(rules, unfolder, tool.parameters).whole()}"
        )
        call = rules.rule(f"{rules.exactly(_CALL)} {function} {rules.exactly(_CLOSER)}")
        return repeated(call, f"{rules.exactly(opener)} {call}", use)


def _copy_value(stream: Stream, write: Write, level: int) -> Reading[None]:
    item = yield from stream.skip_space()
    if item == _QUOTE:
        yield from _copy_string(stream, write)
    elif item in ("{", "[") and level < _MOST_LEVELS:
        write(stream.take())
        closer = "}" if item == "{" else "]"
        separator = ""
        while not (yield from stream.accept(closer)):
            write(separator)
            if item == "{":
                yield from _copy_key(stream, write)
            yield from _copy_value(stream, write, level + 1)
            if (yield from stream.skip_space()) != closer:
                yield from stream.expect(",")
            separator = ", "
        write(closer)
    else:
        word = yield from stream.read_while(_WORD_CHARACTER)
        if not word:
            raise MalformedError
        write(as_json(word.strip(), types=()))


def _copy_key(stream: Stream, write: Write) -> Reading[None]:
    if (yield from stream.skip_space()) == _QUOTE:
        yield from _copy_string(stream, write)
        yield from stream.expect(":")
        write(": ")
    else:
        key = yield from stream.read_while(_KEY_CHARACTER)
        yield from stream.expect(":")
        write(f'"{escaped(key.strip())}": ')


def _copy_string(stream: Stream, write: Write) -> Reading[None]:
    stream.take()
    write('"')
    if (yield from stream.copy_until([_QUOTE], lambda text: write(escaped(text)))) == END:
        raise MalformedError
    stream.take()
    write('"')


@dataclass(frozen=True)
class _Values:
    """The rules for the values of one tool's schema."""

    rules: Rules
    unfolder: Unfolder
    root: Schema

    def whole(self) -> str:
        return self._value(self.root)

    def _value(self, schema: object) -> str:
        def build() -> str:
            found = self.unfolder.alternatives(schema, self.root) or refuse("type", "a value's schema allows nothing")
            return either(map(self._of_one_type, found))

        return self.rules.define(f"{id(self.root)} {json.dumps(schema)}", build)

    def _of_one_type(self, schema: Schema) -> str:
        match schema["type"]:
            case "string":
                return (
                    f"{self.rules.exactly(_QUOTE)} {self.rules.string_until(_QUOTE, schemas.string_terminal(schema))}"
                )
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
        if "oneOf" in schema:
            refuse("oneOf")
        return self.rules.json(self.unfolder.standalone(schema, self.root))

    def _items(self, schema: Schema) -> str:
        schemas.check_keywords(schema, "items", "minItems", "maxItems")
        least, most = schemas.bounds(schema, "minItems", "maxItems")
        if most == 0:
            return ""
        item = self._value(schema.get("items", True))
        further = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
        return f"({item} {further}){'' if least else '?'}"

    def _members(self, schema: Schema) -> str:
        """The keys are sorted, as the model's template has them. Only the first that is there has no comma."""
        whole = rest = ""  # for the members from here on: as the first, and after another
        for member in sorted(schemas.members(schema), key=lambda member: (member.key or "").lower(), reverse=True):
            pair = f'{self._key(member.key)} ":" {self._value(member.schema)}'
            if member.key is None:
                return f'({pair} ("," {pair})*)?'
            first = f"{pair} {rest}"
            if not member.is_required:
                first = either([first, whole]) if whole else f"({first})?"
            whole = self.rules.rule(first)
            rest = self.rules.rule(f'("," {pair}){"" if member.is_required else "?"} {rest}')
        return whole

    def _key(self, key: str | None) -> str:
        if key is None:
            return f"/{_PLAIN_KEY.pattern}/"
        return self.rules.exactly(key) if _PLAIN_KEY.fullmatch(key) else self.rules.exactly(_QUOTE, key, _QUOTE)
