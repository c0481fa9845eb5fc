"""Calls with tags around each argument: those of Qwen3-Coder and of GLM-4.5.

A string stands there as it is, and any other value as JSON. So only the tool's schema tells 12 from "12".
"""

import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from forest_jax.errors import InputError
from forest_jax.parsers import schemas
from forest_jax.parsers.calls.base import CallFormat, any_tool, escaped, read_name, repeated
from forest_jax.parsers.parts import Parts
from forest_jax.parsers.rules import ANY_TEXT, Rules, either
from forest_jax.parsers.stream import END, MalformedError, Reading, Stream
from forest_jax.parsers.tools import Tool, ToolUse
from forest_jax.parsers.unfolding import Schema, Unfolder, asserted, refuse, type_of

_OPENER = "<tool_call>"
_CLOSER = "</tool_call>"
_KEY_CHARACTER = re.compile(r"[^<>\n]")
_KEY = re.compile(r"[^<>\s]([^<>\n]*[^<>\s])?")
_ANY_KEY = r"/[^<>\s]+/"
_NEWLINE = r'"\n"'
_OPTIONAL_NEWLINE = r'"\n"?'
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # some templates print values as Python does
_STEPS_FOR_A_KEY = 20_000
_EVERY_TYPE = frozenset(["string", "boolean", "number", "null", "array", "object"])


@dataclass(frozen=True, kw_only=True)
class XmlCalls(CallFormat):
    """Each pair has what comes before and after one piece of a call.

    Attributes:
        function: around the name and all arguments, if the opener's own pair is not enough.
        name_end: after the name.
        key: around a key.
        value: around a value.
        pad: between a value and its tags.
    """

    function: tuple[str, str] = ("", "")
    name_end: str = ""
    key: tuple[str, str]
    value: tuple[str, str]
    pad: str = ""

    @property
    def markers(self) -> Sequence[str]:
        return [tag for tag in (_OPENER, _CLOSER, *self.function, *self.key, *self.value) if len(tag) > 1]

    def read(self, opener: str, stream: Stream, parts: Parts, use: ToolUse) -> Reading[None]:
        if opener == _OPENER:
            yield from stream.expect(*filter(None, self.function[:1]))
        name = yield from read_name(stream)
        yield from stream.expect(*self.name_end)
        ends = [tag for tag in (self.function[1], _CLOSER) if tag]
        item = yield from stream.skip_space()
        if item not in (self.key[0], *ends) and (item != END or stream.is_cut):
            raise MalformedError
        parts.open_call(name)
        parts.add_arguments("{")
        stream.settle()

        separator = ""
        while (yield from stream.accept(self.key[0])):
            key = (yield from stream.read_while(_KEY_CHARACTER)).strip()
            yield from stream.expect(*filter(None, [self.key[1], self.value[0]]))
            parts.add_arguments(f'{separator}"{escaped(key)}": ')
            is_whole = yield from self._read_value(_types(use.allowed.get(name), key), stream, parts)
            stream.settle()
            if not is_whole:
                return
            separator = ", "
        item = yield from stream.skip_space()
        if item == END and stream.is_cut:
            return  # more arguments might have come, so these must not look whole
        parts.add_arguments("}")
        for end in ends:
            yield from stream.accept(end)

    def rule(self, opener: str, rules: Rules, use: ToolUse) -> str:
        newline = _NEWLINE if self.pad else _OPTIONAL_NEWLINE  # GLM-4.7 leaves out those of GLM-4.5
        unfolder = Unfolder()

        def argument(member: schemas.Member, tool: Tool) -> str:
            value = self._value_rule(member.schema, tool.parameters, rules, unfolder)
            return self._member_rule(member, value, rules, newline)

        def call(tool: Tool) -> str:
            objects = unfolder.alternatives(tool.parameters, tool.parameters) or refuse("type", "allows nothing")
            ways = [" ".join(argument(member, tool) for member in schemas.members(each)) for each in objects]
            return either(f"{rules.exactly(tool.name, self.name_end)} {newline} {way}" for way in ways)

        function = rules.rule(f"{any_tool(use, call)} {rules.exactly(self.function[1], self.pad)}")
        start = rules.exactly(self.pad, self.function[0])
        block = f"{function} {rules.exactly(_CLOSER)}"
        first = f"{start} {block}" if opener == _OPENER else block
        return repeated(first, f"{newline} {rules.exactly(_OPENER)} {start} {block}", use)

    def _read_value(self, types: Collection[str], stream: Stream, parts: Parts) -> Reading[bool]:
        """Hand on a value, a string as it comes and any other at its end. Return whether its closing tag came."""
        pieces: list[str] = []
        is_string = set(types) == {"string"}
        write = (lambda text: parts.add_arguments(escaped(text))) if is_string else pieces.append
        if is_string:
            parts.add_arguments('"')
        if self.pad and (yield from stream.peek()) == self.pad:
            stream.take()
        while (item := (yield from stream.copy_until((self.value[1], self.pad), write))) not in (self.value[1], END):
            stream.take()
            if (yield from stream.peek()) != self.value[1]:
                write(self.pad)
        if item == END:
            parts.add_arguments("".join(pieces))
            return False
        stream.take()
        parts.add_arguments('"' if is_string else as_json("".join(pieces), types))
        return True

    def _member_rule(self, member: schemas.Member, value: str, rules: Rules, newline: str) -> str:
        if member.key is not None and not _KEY.fullmatch(member.key):
            refuse("properties", f"the key {member.key!r:.60} cannot stand in a tag")
        key = _ANY_KEY if member.key is None else rules.exactly(member.key)
        start = f"{newline} {rules.exactly(self.value[0])}" if self.value[0] else rules.exactly(self.pad)
        argument = f"{rules.exactly(self.key[0])} {key} {rules.exactly(self.key[1])} {start} {value} {newline}"
        return f"({argument}){'*' if member.key is None else '' if member.is_required else '?'}"

    def _value_rule(self, schema: object, root: Schema, rules: Rules, unfolder: Unfolder) -> str:
        def as_it_is(each: object) -> str:
            return f"{rules.json(unfolder.standalone(each, root))} {rules.exactly(self.pad, self.value[1])}"

        def bare(each: Schema) -> str:
            string = schemas.string_terminal(each) if each["type"] == "string" else '"null"'
            return rules.string_until(self.value[1], string, self.pad)

        found = unfolder.alternatives(schema, root)
        strings = [schemas.string_terminal(each) for each in found if each["type"] == "string"]
        if not strings:
            words = [word for each in found for word in _python_words(each)]
            return either([as_it_is(schema), *(rules.exactly(word, self.pad, self.value[1]) for word in words)])
        if ANY_TEXT in strings:
            return rules.text_until(self.value[1])
        return either(bare(each) if each["type"] in ("string", "null") else as_it_is(each) for each in found)


def as_json(text: str, types: Collection[str] = _EVERY_TYPE) -> str:
    """The JSON for a value's text: the text itself if it is JSON of one of the types, and else a string."""
    word = _PYTHON_WORDS.get(text.strip(), text.strip())
    with contextlib.suppress(ValueError, RecursionError):
        kind = type_of(json.loads(word, parse_constant=_refuse_constant))
        is_wanted = kind in types or (kind == "integer" and "number" in types)
        if "string" not in types or (is_wanted and kind != "string"):
            return word
    return f'"{escaped(text)}"'


def _python_words(schema: Schema) -> list[str]:
    """Those of True, False and None that an alternative is sure to allow."""
    if not asserted(schema) <= {"type", "enum"}:
        return []
    values: list[object] = [True, False] if schema["type"] == "boolean" else [None] if schema["type"] == "null" else []
    return [str(value) for value in values if value in schema.get("enum", values)]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON")


def _types(tool: Tool | None, key: str) -> Collection[str]:
    """The types that a tool's schema allows for a key. One that cannot be understood allows all."""
    root = tool.parameters if tool else {}
    unfolder = Unfolder(_STEPS_FOR_A_KEY)
    found: set[str] = set()
    with contextlib.suppress(InputError):
        for each in unfolder.alternatives(root, root):
            listed = each.get("properties")
            schema = listed.get(key) if isinstance(listed, Mapping) else None
            schema = each.get("additionalProperties") if schema is None else schema
            found |= {value["type"] for value in unfolder.alternatives(schema, root)}
    return found or _EVERY_TYPE
