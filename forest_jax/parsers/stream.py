"""An output as a stream of items, for parsers that wait for the next one.

An item is one character, one whole marker such as `<tool_call>`, or `END`. A parser is a generator that yields whenever
the stream has run dry. So it reads like one for a whole text, and cannot tell where the text was cut.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import TypeVar

from forest_jax.models.tokenization.marks import Mark
from forest_jax.models.tokenization.tokenizer import Tokenizer

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

END = ""


class MalformedError(Exception):
    """What began as a tool call does not go on as one."""


class Markers:
    """A format's markers in one vocabulary. One that has a token is known by its id alone, and others by their text."""

    def __init__(self, names: Iterable[str], tokenizer: Tokenizer | None) -> None:
        names = set(names)
        added, special = (tokenizer.added_ids, tokenizer.special_ids) if tokenizer else ({}, {})
        # These are the tokens that llguidance keeps out of free text, so parsers and grammars agree.
        bracketed = {name for name in names & added.keys() if name[0] + name[-1] == "<>"}
        self.hidden = names & special.keys()
        self.ids = {name: added[name] for name in self.hidden | bracketed}
        self.names = {token: name for name, token in self.ids.items()}
        spelt = sorted(names - self.ids.keys())
        beginnings = {name[:size] for name in spelt for size in range(1, len(name))}
        self.whole = re.compile(f"({_any_of(spelt)})")
        self.unfinished = re.compile(rf"(?:{_any_of(beginnings)})\Z")


class Stream:
    """The items that have come and are not yet taken.

    Attributes:
        position: how many of the output's tokens came before the last marker taken that has an id.
        is_cut: whether the output ended before the model was done.
    """

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.position = -1
        self.is_cut = False
        self._items: deque[str] = deque()
        self._positions: deque[int] = deque()
        self._held = ""  # it may become a marker
        self._taken: list[str] = []

    def push(self, text: str, marks: Sequence[Mark]) -> None:
        """Add the next piece of the output."""
        done = 0
        for mark in marks:
            if name := self.markers.names.get(mark.token):
                self._push_text(text[done : mark.start])
                self._push_behind_held(name)
                self._positions.append(mark.position)
                done = mark.end
        self._push_text(text[done:])

    def close(self, *, is_cut: bool) -> None:
        """End the output."""
        self.is_cut = is_cut
        self._push_behind_held(END)

    def peek(self) -> Reading[str]:
        """The next item, which stays in the stream."""
        while not self._items:
            yield
        return self._items[0]

    def take(self) -> str:
        """Remove the item that was peeked at, and return it as the output's text shows it."""
        item = self._items.popleft()
        if item in self.markers.ids:
            self.position = self._positions.popleft()
        shown = "" if item in self.markers.hidden else item
        self._taken.append(shown)
        return shown

    def next_position(self) -> int:
        """The `position` of the next marker with an id, if it has come, and else that of the last."""
        return self._positions[0] if self._positions else self.position

    def settle(self) -> str:
        """Return the text taken since the last call. A parser calls this once it has accounted for that text."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def skip_space(self) -> Reading[str]:
        """Take any white space, and return the item after it."""
        while (item := (yield from self.peek())).isspace():
            self.take()
        return item

    def accept(self, item: str | None) -> Reading[bool]:
        """Take an item if it is the next after any white space."""
        if item is None or item != (yield from self.skip_space()):
            return False
        self.take()
        return True

    def expect(self, *items: str) -> Reading[None]:
        """Take some items, each after any white space."""
        for item in items:
            if not (yield from self.accept(item)):
                raise MalformedError

    def copy_until(self, stops: Collection[str], write: Write) -> Reading[str]:
        """Hand on all up to one of the `stops` or the end, and return that, which is not taken."""
        while (item := (yield from self.peek())) != END and item not in stops:
            write(self.take())
        return item

    def read_while(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Take the characters that match a pattern."""
        characters = []
        while len(item := (yield from self.peek())) == 1 and pattern.match(item):
            characters.append(self.take())
        return "".join(characters)

    def _push_text(self, text: str) -> None:
        *pieces, rest = self.markers.whole.split(self._held + text)
        for plain, marker in zip(pieces[::2], pieces[1::2], strict=True):
            self._items.extend([*plain, marker])
        unfinished = self.markers.unfinished.search(rest)
        self._held = unfinished[0] if unfinished else ""
        self._items.extend(rest.removesuffix(self._held))

    def _push_behind_held(self, item: str) -> None:
        self._items.extend([*self._held, item])
        self._held = ""


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
