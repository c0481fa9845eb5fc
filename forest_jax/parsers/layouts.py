"""How an output is laid out in reasoning and an answer, and what the prompt has already written of it."""

import abc
import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass

from forest_jax.parsers.calls.base import CallFormat
from forest_jax.parsers.parts import Parts
from forest_jax.parsers.rules import GAP, Rules
from forest_jax.parsers.stream import END, Reading, Stream
from forest_jax.parsers.tools import ToolUse

_ROLE = r"\s*(?:assistant|model)?\s*"  # what may stand between a turn's token and its text
_NEWLINE = re.compile(r"\n")


class Start(enum.Enum):
    """Where the prompt leaves the model."""

    FRESH = enum.auto()  # it may reason, or answer at once
    REASONING = enum.auto()
    ANSWER = enum.auto()


class Layout(abc.ABC):
    """One way to lay out an output."""

    @property
    @abc.abstractmethod
    def markers(self) -> Sequence[str]:
        """All its markers."""

    @abc.abstractmethod
    def start(self, turn: str, *, awaits_answer: bool) -> Start:
        """`turn` is the prompt's text after its last token that sets off turns."""

    @abc.abstractmethod
    def read(self, start: Start, stream: Stream, parts: Parts, use: ToolUse | None) -> Reading[None]:
        """Read a whole output. Calls are looked for only if there is a `use`."""

    @abc.abstractmethod
    def before_answer(self, start: Start, rules: Rules) -> str:
        """The expression for what comes before an answer without calls. It is empty if nothing does."""

    @abc.abstractmethod
    def output_rule(self, start: Start, rules: Rules, use: ToolUse, content: str | None) -> str:
        """The expression for a whole output. `content` is that for an answer without calls, if that is not free."""


@dataclass(frozen=True)
class ReasoningTags:
    """The markers around reasoning.

    Attributes:
        opener: before it.
        closer: after it.
        label: a word that follows the opener, and is not reasoning.
        around_answer: the markers before and after an answer that follows reasoning, if there are any.
    """

    opener: str
    closer: str
    label: str = ""
    around_answer: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tagged(Layout):
    """Reasoning between two markers at the very start, and then text with calls in it."""

    tags: ReasoningTags | None
    calls: CallFormat

    @property
    def markers(self) -> Sequence[str]:
        tags = [self.tags.opener, self.tags.closer, *self.tags.around_answer] if self.tags else []
        return [*tags, *self.calls.markers]

    def start(self, turn: str, *, awaits_answer: bool) -> Start:
        if self.tags is None or turn.rstrip().endswith(self.tags.closer):
            return Start.ANSWER
        is_opened = re.match(_ROLE + re.escape(self.tags.opener), turn, re.IGNORECASE)
        if turn.rstrip().endswith(self.tags.opener) or (is_opened and self.tags.closer not in turn):
            return Start.REASONING
        return Start.FRESH if awaits_answer or re.fullmatch(_ROLE, turn, re.IGNORECASE) else Start.ANSWER

    def read(self, start: Start, stream: Stream, parts: Parts, use: ToolUse | None) -> Reading[None]:
        tags = self.tags if start is not Start.ANSWER else None
        if tags and (start is Start.REASONING or (yield from stream.accept(tags.opener))):
            interruptions = self.calls.openers[:1] if use and self.calls.ends_reasoning else ()
            yield from _read_reasoning(tags, start, interruptions, stream, parts)
            if tags.around_answer and (yield from stream.accept(tags.around_answer[0])):
                yield from stream.copy_until(tags.around_answer[1:], parts.add_content)
                yield from stream.accept(tags.around_answer[1])
                stream.settle()
        parts.add_content(stream.settle())
        if use:
            yield from self.calls.read_answer(stream, parts, use)
        else:
            yield from stream.copy_until((), parts.add_content)

    def before_answer(self, start: Start, rules: Rules) -> str:
        if self.tags is None or start is Start.ANSWER:
            return ""
        reasoning = rf"{rules.text_until(self.tags.closer)} /\n{{1,2}}/?"
        if self.tags.around_answer:
            reasoning += f" {rules.exactly(self.tags.around_answer[0])}?"
        return reasoning if start is Start.REASONING else f"({GAP} {rules.exactly(self.tags.opener)} {reasoning})?"

    def output_rule(self, start: Start, rules: Rules, use: ToolUse, content: str | None) -> str:
        return f"{self.before_answer(start, rules)} {self.calls.answer_rule(rules, use, content)}"


def _read_reasoning(
    tags: ReasoningTags, start: Start, interruptions: Sequence[str], stream: Stream, parts: Parts
) -> Reading[None]:
    """Read from after the opener to the answer's first character."""
    if tags.closer in stream.markers.ids:
        parts.reasoning_since = stream.position
    stream.settle()
    if start is Start.FRESH:
        for character in tags.label:
            if (yield from stream.peek()) != character:
                parts.add_reasoning(stream.settle())
                break
            stream.take()
    stops = [tags.closer, *stream.markers.ids.keys() & interruptions]  # a grammar lets reasoning spell any text
    stop = yield from stream.copy_until(stops, parts.add_reasoning)
    if stop != END:
        parts.close_reasoning(stream.next_position())
    if stop == tags.closer:
        stream.take()
        yield from stream.read_while(_NEWLINE)
    stream.settle()
