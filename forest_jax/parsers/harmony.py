"""OpenAI's Harmony format, which gpt-oss writes: an output is several messages, each with a header.

The header names a channel. `analysis` has the reasoning, `final` the answer, and `commentary` a remark to the user or,
if the header has a recipient, a call.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from forest_jax.parsers.calls.base import any_tool
from forest_jax.parsers.calls.json_calls import stream_arguments
from forest_jax.parsers.layouts import Layout, Start
from forest_jax.parsers.parts import Parts
from forest_jax.parsers.rules import ANY_TEXT, Rules, either
from forest_jax.parsers.stream import END, Reading, Stream
from forest_jax.parsers.tools import NAME, Tool, ToolUse

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_ENDS = (_END, "<|call|>", "<|return|>", _START)
_FUNCTIONS = "functions."
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ANALYSIS = re.compile(rf"{re.escape(_CHANNEL)}\s*analysis")
_LONGEST_HEADER = 256


@dataclass(frozen=True)
class Harmony(Layout):
    """Without `splits_reasoning`, the analysis is content too."""

    splits_reasoning: bool

    @property
    def markers(self) -> Sequence[str]:
        return [_CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS]

    def start(self, turn: str, *, awaits_answer: bool) -> Start:
        message = re.split("|".join(map(re.escape, _ENDS)), turn)[-1]
        header, has_begun, _ = message.partition(_MESSAGE)
        if has_begun:
            return Start.REASONING if _ANALYSIS.search(header) else Start.ANSWER
        return Start.FRESH if turn.endswith(f"{_START}assistant") else Start.ANSWER

    def read(self, start: Start, stream: Stream, parts: Parts, use: ToolUse | None) -> Reading[None]:
        header = {Start.FRESH: None, Start.REASONING: f"{_CHANNEL}analysis", Start.ANSWER: ""}[start]
        while True:
            if header is None:
                header = yield from _read_header(stream, parts)
            yield from self._read_message(header, stream, parts, use)
            while (item := (yield from stream.peek())) in _ENDS:
                stream.take()
            if item == END:
                return
            header = None

    def before_answer(self, start: Start, rules: Rules) -> str:
        if start is Start.ANSWER:
            return ""
        return f"{self._analysis(start, rules)} {self._final(rules)}"

    def output_rule(self, start: Start, rules: Rules, use: ToolUse, content: str | None) -> str:
        def call(tool: Tool) -> str:
            recipient = rules.exactly(f" to={_FUNCTIONS}{tool.name}")
            header = either([f"{commentary} {recipient}", f"{recipient} {commentary}"])
            return f"{header} {self._type(rules)} {rules.json(tool.parameters)}"

        commentary = rules.exactly(_CHANNEL, "commentary")
        calls = any_tool(use, call)  # the model stops after one
        text = content or rules.terminal(ANY_TEXT)
        if start is Start.ANSWER:
            return text if use.choice == "auto" else f"{self._rest_of_message(rules)} {calls}"
        if use.choice == "auto" and content is None:
            calls = f"({commentary} {rules.exactly(_MESSAGE)} {self._rest_of_message(rules)})? {calls}"
        answers = [calls] if use.choice == "required" else [calls, f"{self._final(rules)} {text}"]
        return f"{self._analysis(start, rules)} {either(answers)}"

    def _read_message(self, header: str, stream: Stream, parts: Parts, use: ToolUse | None) -> Reading[None]:
        recipient = found[1] if (found := _RECIPIENT.search(header)) else ""
        name = recipient.removeprefix(_FUNCTIONS)
        # Other recipients are tools that the model was trained with, such as its browser.
        is_function = use and (name != recipient or name in use.allowed) and NAME.fullmatch(name)
        if is_function and (item := (yield from stream.skip_space())) in ("{", *_ENDS):
            if item == "{":
                yield from stream_arguments(name, stream, parts, _ENDS)
            else:
                parts.open_call(name)
                parts.add_arguments("{}")
        elif self.splits_reasoning and _ANALYSIS.search(header):
            parts.reasoning_since = stream.position if _END in stream.markers.ids else None
            parts.add_reasoning("\n")  # between two messages
            if (yield from stream.copy_until(_ENDS, parts.add_reasoning)) != END:
                parts.close_reasoning(stream.next_position())
        yield from stream.copy_until(_ENDS, parts.add_content)

    def _analysis(self, start: Start, rules: Rules) -> str:
        rest = self._rest_of_message(rules)
        return rest if start is Start.REASONING else f"({rules.exactly(_CHANNEL, 'analysis', _MESSAGE)} {rest})?"

    def _final(self, rules: Rules) -> str:
        return f"{rules.exactly(_CHANNEL, 'final')} {self._type(rules)}"

    @staticmethod
    def _rest_of_message(rules: Rules) -> str:
        return f"{rules.text_until(_END)} {rules.exactly(_START, 'assistant')}"

    @staticmethod
    def _type(rules: Rules) -> str:
        """The end of a header, which may say that JSON follows."""
        return rules.rule(f'(" " {rules.exactly(_CONSTRAIN)}? "json")? {rules.exactly(_MESSAGE)}')


def _read_header(stream: Stream, parts: Parts) -> Reading[str]:
    """Read up to a message's text. What turns out to be no header is content."""
    stream.settle()
    items: list[str] = []
    while (item := (yield from stream.peek())) not in (_MESSAGE, END, *_ENDS) and len(items) < _LONGEST_HEADER:
        stream.take()
        items.append(item)
    header = "".join(items)
    if item == _MESSAGE:
        stream.take()
        return header
    is_cut_header = item == END and stream.is_cut and (_CHANNEL in header or "assistant".startswith(header))
    if not is_cut_header:
        parts.add_content(stream.settle())
    return ""
