"""What every format of tool calls offers, and how calls stand among an answer's text."""

import abc
import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forest_jax.errors import InputError
from forest_jax.parsers.parts import Parts
from forest_jax.parsers.rules import ANY_TEXT, GAP, Rules, either
from forest_jax.parsers.schemas import regex_terminal
from forest_jax.parsers.stream import MalformedError, Reading, Stream
from forest_jax.parsers.tools import NAME, NAME_CHARACTER, Tool, ToolUse

BARE = ""  # in place of an opener, for calls that have none


@dataclass(frozen=True, kw_only=True)
class CallFormat(abc.ABC):
    """One way to write calls.

    Attributes:
        openers: the markers that begin calls, the usual one first.
        bare_start: the character with which calls may begin an answer without any marker.
        has_short_ids: whether the template wants ids of nine letters and digits.
        ends_reasoning: whether the model may begin a call without closing its reasoning.
    """

    openers: tuple[str, ...]
    bare_start: str | None = None
    has_short_ids: bool = False
    ends_reasoning: bool = False

    @property
    @abc.abstractmethod
    def markers(self) -> Sequence[str]:
        """All its markers."""

    @abc.abstractmethod
    def read(self, opener: str, stream: Stream, parts: Parts, use: ToolUse) -> Reading[None]:
        """Read what one opener begins. After a `MalformedError`, all that the stream has not settled is content."""

    @abc.abstractmethod
    def rule(self, opener: str, rules: Rules, use: ToolUse) -> str:
        """The expression for all calls of an answer, from after the first one's opener."""

    def read_answer(self, stream: Stream, parts: Parts, use: ToolUse) -> Reading[None]:
        """Read text and calls up to the end."""
        first = yield from stream.skip_space()
        parts.add_content(stream.settle())
        if first == self.bare_start:
            yield from self._read_or_keep(BARE, stream, parts, use)
        while opener := (yield from stream.copy_until(self.openers, parts.add_content)):
            stream.settle()
            stream.take()
            yield from self._read_or_keep(opener, stream, parts, use)

    def answer_rule(self, rules: Rules, use: ToolUse, content: str | None) -> str:
        """The expression for a whole answer. `content` is that for one without calls, if that is not free text."""
        openers = [opener for opener in self.openers if opener != BARE]
        if use.choice == "required":
            first = self.openers[0]
            return f"{GAP} {rules.exactly(first)} {self.rule(first, rules, use)}"
        calls = {opener: rules.rule(self.rule(opener, rules, use)) for opener in openers}
        answers = [f"{GAP} {self.rule(BARE, rules, use)}"] if self.bare_start else []
        if content is not None:
            answers += [content, *(f"{GAP} {rules.exactly(opener)} {calls[opener]}" for opener in openers)]
            return either(answers)
        text = ANY_TEXT
        if self.bare_start:
            text = regex_terminal(rf"\s*([^\s\{self.bare_start}](?s:.*))?")
        answers += [f"{rules.text_until(opener, text)} {calls[opener]}" for opener in openers]
        return either([*answers, rules.terminal(text)])

    def _read_or_keep(self, opener: str, stream: Stream, parts: Parts, use: ToolUse) -> Reading[None]:
        try:
            yield from self.read(opener, stream, parts, use)
        except MalformedError:
            for character in stream.settle():
                parts.add_content(character)
        else:
            taken = stream.settle()
            parts.add_content(taken[len(taken.rstrip()) :])


def any_tool(use: ToolUse, rule_for: Callable[[Tool], str]) -> str:
    """The expression for a call to any tool that is allowed. Only a forced or a strict one follows its schema."""
    expressions = []
    for tool in use.allowed.values():
        is_bound = tool.is_strict or use.choice == "required"
        try:
            expressions.append(rule_for(tool if is_bound else dataclasses.replace(tool, parameters={"type": "object"})))
        except InputError as error:
            raise InputError(f"the parameters of {tool.name}: {error}") from None
        except RecursionError:
            raise InputError(f"the parameters of {tool.name}: $ref: is nested too deeply") from None
    return either(expressions)


def repeated(first: str, further: str, use: ToolUse) -> str:
    """The expression for one call, and for more if they are allowed.

    Some models end their last call with a newline, which must not force them into another.
    """
    return f'{first} ({further})* "\\n"?' if use.is_parallel else first


def read_name(stream: Stream) -> Reading[str]:
    """A function's name, without quotes."""
    yield from stream.skip_space()
    name = yield from stream.read_while(NAME_CHARACTER)
    if not NAME.fullmatch(name):
        raise MalformedError
    return name


def escaped(text: str) -> str:
    """Some text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
