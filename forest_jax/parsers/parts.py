"""The parts of an output as a parser finds them: reasoning, content and tool calls."""

import itertools
import secrets
import string
from dataclasses import dataclass

from forest_jax.models.tokenization.messages import SHORT_ID_LENGTH

_ID_LENGTH = 24


@dataclass(frozen=True)
class ToolCall:
    """One call, whose arguments are JSON unless the model broke off or wrote them wrongly."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class CallDelta:
    """More of a call's arguments. Only a call's first delta has its id and its name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Delta:
    """More of exactly one part."""

    reasoning: str = ""
    content: str = ""
    call: CallDelta | None = None


class Parts:
    """Collects what a parser finds. White space that only sets one part off from the next is left out.

    Attributes:
        reasoning_tokens: how many tokens lay between markers of reasoning that have ids.
        reasoning_since: the position of such a marker, until the reasoning that it opened is closed.
    """

    def __init__(self, *, expects_calls: bool, is_parallel: bool, has_short_ids: bool) -> None:
        self.reasoning_tokens = 0
        self.reasoning_since: int | None = None
        self._expects_calls = expects_calls
        self._is_parallel = is_parallel
        self._has_short_ids = has_short_ids
        self._calls: list[tuple[str, str]] = []  # the id and the name of each
        self._begun = 0  # calls, also those that are not reported
        self._announced = 0  # calls that have had a delta
        self._texts: dict[str | int, list[str]] = {"reasoning": [], "content": []}  # a call's key is its index
        self._fresh: list[tuple[str | int, str]] = []
        self._reasoning_space: list[str] = []
        self._content_space: list[str] = []

    def text(self, part: str | int) -> str:
        """All of the reasoning, of the content, or of one call's arguments."""
        return "".join(self._texts[part])

    @property
    def calls(self) -> list[ToolCall]:
        """The calls so far."""
        return [ToolCall(call_id, name, self.text(index)) for index, (call_id, name) in enumerate(self._calls)]

    def add_reasoning(self, text: str) -> None:
        """White space waits for the text after it, so none is left at either end."""
        if text.isspace():
            self._reasoning_space.append(text)
        elif text:
            space = "".join(self._reasoning_space) if self._texts["reasoning"] else ""
            self._reasoning_space.clear()
            self._add("reasoning", space + text)

    def close_reasoning(self, position: int) -> None:
        """Count the tokens of the reasoning that ends at a position."""
        if self.reasoning_since is not None:
            self.reasoning_tokens += position - self.reasoning_since - 1
        self.reasoning_since = None

    def add_content(self, text: str) -> None:
        """If a call may follow, white space waits for the text after it."""
        if text.isspace() and self._expects_calls:
            self._content_space.append(text)
        elif text:
            space = "".join(self._content_space) if self._texts["content"] or not self._begun else ""
            self._content_space.clear()
            self._add("content", space + text)

    def open_call(self, name: str) -> None:
        """Begin a call. Without parallel calls, only the first is reported."""
        self._begun += 1
        if self._is_parallel or not self._calls:
            self._texts[len(self._calls)] = []
            self._calls.append((_new_id(is_short=self._has_short_ids), name))
            self.add_arguments("")

    def add_arguments(self, text: str) -> None:
        """Add to the call that was opened last."""
        if self._begun == len(self._calls):
            self._add(self._begun - 1, text)

    def finish(self) -> None:
        """End the output."""
        if self._content_space and not self._begun:
            self._add("content", "".join(self._content_space))

    def take_deltas(self) -> list[Delta]:
        """What has been added since the last call."""
        runs = itertools.groupby(self._fresh, key=lambda piece: piece[0])
        self._fresh = []
        return [self._delta(part, "".join(text for _, text in pieces)) for part, pieces in runs]

    def _add(self, part: str | int, text: str) -> None:
        self._texts[part].append(text)
        self._fresh.append((part, text))

    def _delta(self, part: str | int, text: str) -> Delta:
        if isinstance(part, str):
            return Delta(reasoning=text) if part == "reasoning" else Delta(content=text)
        if part < self._announced:
            return Delta(call=CallDelta(part, text))
        self._announced += 1
        return Delta(call=CallDelta(part, text, *self._calls[part]))


def _new_id(*, is_short: bool) -> str:
    length = SHORT_ID_LENGTH if is_short else _ID_LENGTH
    letters = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))
    return letters if is_short else f"call_{letters}"
