"""Takes one output apart as it comes."""

from collections.abc import Callable, Sequence
from typing import Protocol

from forest_jax.models.tokenization.marks import Mark
from forest_jax.parsers.parts import Delta, Parts, ToolCall
from forest_jax.parsers.stream import Reading, Stream


class Ending(Protocol):
    """What a parser reads of the engine's `Result`."""

    @property
    def finish_reason(self) -> str: ...


class Piece(Protocol):
    """What a parser reads of the engine's `Update`."""

    @property
    def text(self) -> str: ...
    @property
    def marks(self) -> Sequence[Mark]: ...
    @property
    def token_ids(self) -> Sequence[int]: ...
    @property
    def result(self) -> Ending | None: ...


class OutputParser:
    """Finds the reasoning, the content and the calls of one output. `OutputFormat.parser` makes one."""

    def __init__(
        self, parts: Parts, stream: Stream, reading: Reading[None], count_tokens: Callable[[str], int]
    ) -> None:
        self._parts = parts
        self._stream = stream
        self._reading = reading
        self._count_tokens = count_tokens
        self._tokens = 0

    def feed(self, update: Piece) -> list[Delta]:
        """Read a request's next update. However the output is cut into updates, the deltas join to the same parts."""
        self._tokens += len(update.token_ids)
        self._stream.push(update.text, update.marks)
        if update.result is not None:
            self._stream.close(is_cut=update.result.finish_reason != "stop")
        next(self._reading, None)
        if update.result is not None:
            self._parts.close_reasoning(self._tokens)
            self._parts.finish()
        return self._parts.take_deltas()

    @property
    def reasoning(self) -> str:
        """The reasoning so far."""
        return self._parts.text("reasoning")

    @property
    def content(self) -> str:
        """The answer's text so far."""
        return self._parts.text("content")

    @property
    def calls(self) -> list[ToolCall]:
        """The calls so far."""
        return self._parts.calls

    @property
    def reasoning_tokens(self) -> int:
        """The tokens of the reasoning so far. Where its markers are only text, the reasoning is tokenized again."""
        since = self._parts.reasoning_since
        counted = self._parts.reasoning_tokens + (0 if since is None else self._tokens - since - 1)
        if not counted and (reasoning := self.reasoning):
            return min(self._count_tokens(reasoning), self._tokens)
        return counted
