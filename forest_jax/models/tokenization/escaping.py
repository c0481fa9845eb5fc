"""Keeps the special tokens that a user spells from being read as tokens.

A template mixes its own text with the user's, so the two are told apart before it runs. `escape` swaps each spelt token
for a number that no user can guess, and `encode` reads those numbers as the text that they stand for.
"""

import re
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tokenizers

from forest_jax.errors import InputError

# Digits pass unchanged through a template's filters.
_ESCAPE = f"{secrets.randbelow(10**30):030}"
_ALIAS = f"{secrets.randbelow(10**30):030}"
_ID_DIGITS = 10
_LONG_TEXT = 10_000  # characters
_ESCAPED = re.compile(f"{_ESCAPE}([0-9]{{{_ID_DIGITS}}})")


class Escaper:
    """Escapes one tokenizer's added tokens. Its methods change no state, so threads may share it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._ids = {token.content: index for index, token in self._added.items()}
        self._unknown = self._ids.get(getattr(backend.model, "unk_token", None) or "")

        self._finder = _Finder(self._ids)
        # A token that is matched after normalisation has other spellings too, as in full-width letters under NFKC.
        normalized = {token.content: index for index, token in self._added.items() if token.normalized}
        has_others = normalized and backend.normalizer is not None
        self._finders = [self._finder, *([_Finder(normalized, backend.normalizer)] if has_others else [])]

        # This one shares the model, but knows the added tokens only by their aliases.
        self._aliased = tokenizers.Tokenizer(backend.model)
        if backend.normalizer is not None:
            self._aliased.normalizer = backend.normalizer
        if backend.pre_tokenizer is not None:
            self._aliased.pre_tokenizer = backend.pre_tokenizer
        self._aliased.add_tokens(
            [
                tokenizers.AddedToken(_numbered(_ALIAS, index), lstrip=old.lstrip, rstrip=old.rstrip, normalized=False)
                for index, old in self._added.items()
            ]
        )
        self._behind_alias = {self._aliased.token_to_id(_numbered(_ALIAS, index)): index for index in self._added}

    def escape(self, value: Any, reserved: Collection[int]) -> Any:
        """A copy of some JSON, in whose strings the `reserved` tokens are escaped."""
        match value:
            case str():
                for finder in self._finders:
                    value = finder.replace(value, lambda i: _numbered(_ESCAPE, i) if i in reserved else None)
            case Mapping():
                return {self.escape(key, reserved): self.escape(item, reserved) for key, item in value.items()}
            case list() | tuple():
                return [self.escape(item, reserved) for item in value]
        return value

    def encode(self, text: str, reserved: Collection[int]) -> list[int]:
        """The ids of a text with escapes, each of which is tokenized with its neighbours as any other text is."""
        if _ESCAPE not in text:
            return tokenize(self._backend, text).ids
        text = self._finder.replace(text, lambda index: _numbered(_ALIAS, index))
        text = _ESCAPED.sub(lambda found: self._added[int(found[1])].content, text)
        ids = []
        for index in tokenize(self._aliased, text).ids:
            if index in self._behind_alias:
                ids.append(self._behind_alias[index])
            elif index in reserved and index != self._unknown:  # the merges have built it from plain text
                characters = self._added[index].content
                ids += [token.id for character in characters for token in self._backend.model.tokenize(character)]
            else:
                ids.append(index)
        return ids


class _Finder:
    """Finds added tokens in a text. Some models have thousands, too many for a regular expression."""

    def __init__(self, ids: Mapping[str, int], normalizer: Any = None) -> None:
        self._backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        if normalizer is not None:
            self._backend.normalizer = normalizer
        self._backend.add_tokens([tokenizers.AddedToken(content, normalized=normalizer is not None) for content in ids])
        self._ids = {self._backend.token_to_id(content): index for content, index in ids.items()}

    def replace(self, text: str, spell: Callable[[int], str | None]) -> str:
        """Respell each added token in a text, unless `spell` gives None for its id."""
        check_unicode(text)
        pieces = []
        done = 0
        found = tokenize(self._backend, text)
        for own_id, (start, end) in zip(found.ids, found.offsets, strict=True):
            index = self._ids.get(own_id)
            if index is not None and (spelling := spell(index)):
                pieces += [text[done:start], spelling]
                done = end
        return "".join([*pieces, text[done:]])


def tokenize(backend: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool = False) -> tokenizers.Encoding:
    """Only a batch lets other threads run meanwhile, so a long text goes as a batch of one."""
    if len(text) < _LONG_TEXT:
        return backend.encode(text, add_special_tokens=add_special_tokens)
    return backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]


def check_unicode(text: str) -> None:
    """Refuse a lone surrogate, which JSON can carry and a tokenizer cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid Unicode at character {error.start}") from None


def _numbered(prefix: str, index: int) -> str:
    return f"{prefix}{index:0{_ID_DIGITS}}"
