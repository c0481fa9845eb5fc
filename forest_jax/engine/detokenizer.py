"""Turns tokens into text as they arrive, and finds stop strings in it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

from forest_jax.models.tokenization.marks import Mark

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_LONGEST_PARTIAL = 3  # bytes of an unfinished UTF-8 character, each of which may decode to a replacement


class Detokenizer:
    """Decodes one request's tokens incrementally. Its `text` only grows, until a stop string cuts it.

    `spellings` names the special tokens that are parts of stop strings, since `decode` leaves them out. `context` is
    decoded before the first token, and is not part of the text. `added_widths` has the tokens to mark, each with the
    number of characters that it shows. A stop string that ends within the first `min_tokens` tokens is only text.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop: Sequence[str],
        spellings: Mapping[int, str] | None = None,
        context: Sequence[int] = (),
        added_widths: Mapping[int, int] | None = None,
        min_tokens: int = 0,
    ) -> None:
        self.text = ""
        self.stopped = False
        self._decode = decode
        self._stop = stop
        self._min_tokens = min_tokens
        self._spellings = spellings or {}
        self._spelt_stop = [stop for stop in stop if any(name in stop for name in self._spellings.values())]
        self._spelt = ""  # the text with those special tokens in it
        self._places: list[int] = []  # in `text`, of each of its characters
        self._taken = 0  # characters that `take` has handed out
        # A token's text depends on the tokens before it, so the last settled ones are decoded again with it.
        self._settled = list(context)
        self._unsettled: list[int] = []
        self._settled_text = decode(context) if context else ""
        self._shown = 0  # characters of the unsettled tokens that are in `text` already
        self._added_widths = added_widths or {}
        self._marks: deque[Mark] = deque()  # not yet handed out
        self._count = 0  # of tokens

    def add(self, token: int) -> None:
        """Take one more token."""
        before = len(self.text)
        self._count += 1
        self._add(token)
        width = self._added_widths.get(token)
        if width is not None and not self.stopped and len(self.text) - width >= before:
            self._marks.append(Mark(len(self.text) - width, len(self.text), token, self._count - 1))

    def add_stop_token(self, token: int) -> None:
        """Take the token that ends the output. It is no part of the text, but may complete a stop string."""
        if token in self._spellings:
            self._count += 1
            self._add(token)

    def _add(self, token: int) -> None:
        if token in self._spellings:
            self.flush()  # an unfinished character belongs before it
            self._unsettled = []
            self._shown = 0
            name = self._spellings[token]
            self._spell(name, [len(self.text)] * len(name))
            return
        self._unsettled.append(token)
        fresh = self._fresh_text()
        held = min(len(fresh) - len(fresh.rstrip(_REPLACEMENT)), _LONGEST_PARTIAL)
        self._show(fresh[: len(fresh) - held])
        if fresh and not held:
            self._settled = self._unsettled
            self._unsettled = []
            self._shown = 0
            self._settled_text = self._decode(self._settled)

    def flush(self) -> None:
        """End the text. No more tokens will come, so an unfinished character stays a replacement."""
        if self._unsettled and not self.stopped:
            self._show(self._fresh_text())

    def take(self, *, final: bool) -> str:
        """Return the new text. Unless it is `final`, a tail that might begin a stop string is held back."""
        return self.take_marked(final=final)[0]

    def take_marked(self, *, final: bool) -> tuple[str, list[Mark]]:
        """The same, with the added tokens in that text."""
        start = self._taken
        end = len(self.text) if final or not self._stop else self._safe_length()
        marks = []
        while self._marks and self._marks[0].end <= end:
            mark = self._marks.popleft()
            marks.append(mark._replace(start=mark.start - start, end=mark.end - start))
        if self._marks and not final:
            end = min(end, self._marks[0].start)  # a token's text goes out with its mark
        self._taken = max(end, start)
        return self.text[start:end], marks

    def _fresh_text(self) -> str:
        joined = self._decode(self._settled + self._unsettled)
        if joined.startswith(self._settled_text):
            return joined[len(self._settled_text) :]
        return self._decode(self._unsettled)  # byte-fallback decoders garble whole characters before a partial one

    def _show(self, fresh: str) -> None:
        before = len(self.text)
        self.text += fresh[self._shown :]
        self._shown = max(self._shown, len(fresh))
        if self._spelt_stop:
            self._spell(self.text[before:], range(before, len(self.text)))
        if self._stop and (start := _first_stop(self.text, self._stop, before)) is not None:
            self._cut(start)

    def _spell(self, piece: str, places: Sequence[int]) -> None:
        before = len(self._spelt)
        self._spelt += piece
        self._places += places
        if (start := _first_stop(self._spelt, self._spelt_stop, before)) is not None:
            self._cut(self._places[start])

    def _cut(self, length: int) -> None:
        if self._count > self._min_tokens:
            self.text = self.text[:length]
            self.stopped = True

    def _safe_length(self) -> int:
        """How much of the text no stop string can take away."""
        length = len(self.text) - _partial_stop(self.text, self._stop)
        if held := _partial_stop(self._spelt, self._spelt_stop):
            return min(length, self._places[-held])
        return length


def _first_stop(text: str, stops: Sequence[str], searched: int) -> int | None:
    """Where the first stop string begins, of those that end after the first `searched` characters."""
    starts = [text.find(stop, max(searched - len(stop) + 1, 0)) for stop in stops]
    return min((start for start in starts if start >= 0), default=None)


def _partial_stop(text: str, stops: Sequence[str]) -> int:
    """The length of the longest start of a stop string that the text ends with."""
    return max((size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])), default=0)
