"""Spells tokens and their log probabilities as the protocol does. Long lists are iterators, which `write` takes."""

import codecs
import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forest_jax.engine.request import TokenLogprob
from forest_jax.models.tokenization.tokenizer import Tokenizer
from forest_jax.serving.json_text import Json

_LOWEST = -9999.0  # JSON has no infinity
_REACH = 8  # characters by which a text may be ahead of its tokens' bytes

Scored = tuple[int, TokenLogprob | None]  # a prompt's first token has no log probability


class Vocabulary:
    """The bytes of each token, which are worked out once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.bytes_of = functools.cache(tokenizer.token_bytes)
        self.offsets_in = tokenizer.offsets
        self.special = frozenset(tokenizer.special_ids.values())
        self.added = frozenset(tokenizer.added_ids.values())

    def spell(self, token: int) -> str:
        """One token as text, with an escape for each byte that is no whole character."""
        return self.bytes_of(token).decode(errors="backslashreplace")


class Placed(NamedTuple):
    """A token, and the index in the text of the character that holds its first byte."""

    token: int
    entry: TokenLogprob | None
    offset: int


class Offsets:
    """Places tokens in their text as both arrive. A token waits for its text, which a stop string may yet cut.

    The text is nearly the tokens' bytes. But it may lack special tokens and a first space, and decoders differ in how
    many replacement characters they write for broken bytes.
    """

    def __init__(self, vocabulary: Vocabulary, start: int = 0, *, has_special: bool = False) -> None:
        self._vocabulary = vocabulary
        self._start = start
        self._has_special = has_special
        self._text = ""
        self._waiting: deque[Scored] = deque()
        self._at = 0
        self._partial = b""  # of the character at `_at`

    def place(self, tokens: Iterable[Scored], text: str, *, is_last: bool) -> list[Placed]:
        """Take more tokens and more text, and return the tokens whose places are now known."""
        self._text += text
        self._waiting += tokens
        placed = []
        while self._waiting and (offset := self._advance(self._waiting[0][0], is_last)) is not None:
            placed.append(Placed(*self._waiting.popleft(), self._start + min(offset, len(self._text))))
        return placed

    def _advance(self, token: int, is_last: bool) -> int | None:
        own = self._vocabulary.bytes_of(token)
        if not own or (token in self._vocabulary.special and not self._has_special):
            is_end = is_last and len(self._waiting) == 1  # and so it follows even an unfinished character
            return len(self._text) if is_end else self._at

        data = self._partial + own
        word, used = codecs.utf_8_decode(data, "replace", False)
        at = self._at
        if not self._text.startswith(word, at):
            reach = at + len(word) + _REACH
            if len(self._text) < reach and not is_last:
                return None
            if self._text.startswith(word.removeprefix(" "), at):
                word = word[1:]
            else:
                at = max(at, self._text.find(word, at, reach))
        # An unfinished character that this token does not go on with comes before it.
        abandoned = len((self._partial + own[:1]).decode(errors="replace")) - 1
        self._at = at + len(word)
        self._partial = data[used:]
        return at + abandoned


@dataclass(frozen=True)
class Speller:
    """Writes one call's log probabilities, with tokens as their text, or `by_id` as vLLM can."""

    vocabulary: Vocabulary
    by_id: bool = False

    def of_completion(self, placed: Sequence[Placed], most: int) -> Json:
        """The form of `/v1/completions`, with the `most` likeliest tokens at each place."""
        return {
            "tokens": (self._name(token) for token, _, _ in placed),
            "token_logprobs": (entry and max(entry.logprob, _LOWEST) for _, entry, _ in placed),
            "top_logprobs": (entry and self._by_name(token, entry, most) for token, entry, _ in placed),
            "text_offset": [offset for _, _, offset in placed],
        }

    def of_chat(self, scored: Iterable[tuple[int, TokenLogprob]]) -> Iterator[Json]:
        """The form of the chat and the responses routes."""
        for token, entry in scored:
            others = [self._describe(*other) for other in entry.top]
            yield self._describe(token, entry.logprob) | {"top_logprobs": others}

    def of_prompt(self, scored: Iterable[Scored], most: int) -> Iterator[Json | None]:
        """vLLM's `prompt_logprobs`. The rank of a token that is not among the likeliest is null."""
        for token, entry in scored:
            if entry is None:
                yield None
                continue
            ranks = {other: rank for rank, (other, _) in enumerate(entry.top, 1)}
            yield {
                str(other): {
                    "logprob": max(value, _LOWEST),
                    "rank": ranks.get(other),
                    "decoded_token": self._name(other),
                }
                for other, value in [(token, entry.logprob), *entry.top[:most]]
            }

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self.by_id else self.vocabulary.spell(token)

    def _describe(self, token: int, logprob: float) -> Json:
        return {
            "token": self._name(token),
            "logprob": max(logprob, _LOWEST),
            "bytes": [*self.vocabulary.bytes_of(token)],
        }

    def _by_name(self, token: int, entry: TokenLogprob, most: int) -> dict[str, float]:
        """The token itself is always there, as in OpenAI's answers. Of two that are spelt alike, the likelier stays."""
        named: dict[str, float] = {}
        for other, value in [*entry.top[:most], (token, entry.logprob)]:
            named.setdefault(self._name(other), max(value, _LOWEST))
        return named
