"""A model's tokenizer, with its chat template and special tokens."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from forest_jax.errors import InputError, nearest
from forest_jax.models.loading.hub import ModelFiles
from forest_jax.models.tokenization.chat_format import ChatFormat
from forest_jax.models.tokenization.chat_template import Messages
from forest_jax.models.tokenization.escaping import Escaper, check_unicode, tokenize
from forest_jax.models.tokenization.files import TokenizerParts, read_tokenizer

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    """Text to token ids and back."""

    def __init__(self, source: Path | TokenizerParts) -> None:
        parts = read_tokenizer(ModelFiles(source)) if isinstance(source, Path) else source
        if parts is None:
            raise InputError(f"{source} has no tokenizer")
        self._tokenizer, self.named_tokens, self.templates = parts
        self._formats: dict[str, ChatFormat] = {}
        self.chat_template = self.templates.get("default")
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab(with_added_tokens=True)
        self.size = max(self.vocabulary.values(), default=-1) + 1
        self.longest = max(map(len, self.vocabulary), default=1)  # no token stands for more characters
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids: dict[str, int] = {token.content: i for i, token in self._added.items() if token.special}
        self.added_ids: dict[str, int] = {token.content: i for i, token in self._added.items()}
        # How many characters of a decoded text each added token takes.
        self.added_widths = {i: 0 if token.special else len(token.content) for i, token in self._added.items()}
        self.eos_id = self.vocabulary.get(self.named_tokens.get("eos_token", ""))

    @classmethod
    def load(cls, files: ModelFiles) -> "Tokenizer | None":
        """A model's tokenizer, if it has one."""
        parts = read_tokenizer(files)
        return None if parts is None else cls(parts)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, in which a special token's name stands for that token."""
        check_unicode(text)
        return tokenize(self._tokenizer, text, add_special_tokens=add_special_tokens).ids

    def offsets(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Where each token of a text begins in it. Normalisation may have given the tokens other characters."""
        starts = []
        reached = 0
        for start, end in tokenize(self._tokenizer, text, add_special_tokens=add_special_tokens).offsets:
            # A token that the tokenizer adds has an empty span, and some spans leave out their token's first space.
            starts.append(reached if start == end or text[reached:start].isspace() else start)
            reached = max(reached, end)
        return starts

    def to_json(self) -> str:
        """A `tokenizer.json` that needs no other file."""
        return self._tokenizer.to_str()

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any]) -> list[int]:
        """The ids of a conversation under the model's own template, ready for the assistant's answer."""
        return self.chat_format(self.template_for(variables)).encode(messages, variables)

    def template_for(self, variables: Mapping[str, Any], name: str | None = None) -> str:
        """The text of one of the model's templates. Without a name it is the usual one, or the one for tools."""
        if not self.templates:
            raise InputError("the model has no chat template, so messages need one from chat.template_file")
        if name is None:
            has_tools = variables.get("tools") is not None and "tool_use" in self.templates
            name = "tool_use" if has_tools else "default"
        if name not in self.templates:
            raise InputError(f"chat.template_name: the model has no template {name!r}; {nearest(name, self.templates)}")
        return self.templates[name]

    def chat_format(self, template: str) -> ChatFormat:
        """What encodes conversations with a template's text."""
        if template not in self._formats:
            self._formats[template] = ChatFormat(template, self._tokenizer, self.named_tokens, self._escaper)
        return self._formats[template]

    @functools.cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self._tokenizer)

    @functools.cached_property
    def mid_text(self) -> tuple[int, ...]:
        """A token to decode before those that continue a text, if the decoder strips the space that begins a text."""
        ids = self.encode("a b", add_special_tokens=False)
        first, rest = ids[:1], ids[1:]
        strips = self._tokenizer.decoder is not None and self.decode(ids) == "a b" and self.decode(rest) == "b"
        return tuple(first) if strips else ()

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """The text of some ids."""
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """The bytes of one token, which may be part of a character. A special token has those of its name."""
        # Some decoders strip the space that begins a text.
        once = self._tokenizer.decode([token], skip_special_tokens=False)
        twice = self._tokenizer.decode([token, token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" not in once:
            return twice[len(once) :].encode()
        piece = self._tokenizer.id_to_token(token) or ""
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        if all(character in _BYTES for character in piece):
            return bytes(_BYTES[character] for character in piece)
        return once.encode()

    def spell(self, token: int) -> str:
        """One token as text, with an escape for each byte that is no whole character."""
        return self.token_bytes(token).decode(errors="backslashreplace")

    def difference_from(self, other: "Tokenizer") -> str | None:
        """A token that the two number differently.

        Extra tokens after the other's last one do no harm, nor does one that a fine-tune has added in a spare place.
        """
        ours = {index: token for token, index in self.vocabulary.items()}
        theirs = {index: token for token, index in other.vocabulary.items()}
        renamable = self._added.keys() | other._added.keys()
        for index in range(min(self.size, other.size)):
            if ours.get(index) != theirs.get(index) and index not in renamable:
                return f"id {index} is {ours.get(index)!r} in one and {theirs.get(index)!r} in the other"
        return None
