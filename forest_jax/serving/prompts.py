"""Turns what a caller sent into token ids, at a cost that the model's context bounds."""

import json
from collections.abc import Iterable
from typing import Any

from forest_jax.engine.input_processor import InputProcessor
from forest_jax.errors import InputError
from forest_jax.models.tokenization.tokenizer import Tokenizer
from forest_jax.parsers import ToolUse, read_tools
from forest_jax.serving.protocol import Conversation

_SPARE_TOKENS = 1 << 17
_CHARACTERS_A_TOKEN = 8  # twice what usual text has
_PIECE = 1 << 14  # characters
_WIDEST_JSON = json.JSONEncoder(ensure_ascii=False, indent=4)  # as Llama 3's template writes tools


class PromptReader:
    """Encodes one model's prompts. Threads may share it."""

    def __init__(self, inputs: InputProcessor, tokenizer: Tokenizer) -> None:
        self._inputs = inputs
        self._tokenizer = tokenizer
        # More than the context, since a template may drop earlier reasoning, and harnesses tokenize whole documents.
        self._most_tokens = 2 * inputs.max_context + _SPARE_TOKENS

    def conversation(self, chat: Conversation) -> tuple[list[int], ToolUse | None]:
        """Return the tokens of a conversation, and how it may use tools."""
        if len(chat.messages) > self._inputs.max_context:
            raise self._too_long("messages")
        use = read_tools(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        variables = chat.variables | ({"tools": use.offered} if use else {})
        self._check_size("messages", _WIDEST_JSON.iterencode([*chat.messages, variables]))
        return self._inputs.encode(chat.messages, variables), use

    def prompt(self, prompt: Any, *, add_special_tokens: bool) -> list[int]:
        """Return the tokens of a text or of a list of ids, with no chat template."""
        if isinstance(prompt, str):
            self._check_size("prompt", [prompt])
            return self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        if not self._is_token_ids("prompt", prompt):
            raise InputError("prompt: must be a string, a list of token ids, or a list of those")
        return prompt

    def text(self, tokens: Any) -> str:
        """Return the text of some ids, with their special tokens."""
        if not self._is_token_ids("tokens", tokens):
            raise InputError("tokens: must be a list of token ids")
        size = max(self._inputs.model.architecture.vocab_size, self._tokenizer.size)
        for token in tokens:
            if not 0 <= token < size:
                raise InputError(f"tokens: the id {token!s:.20} is outside the vocabulary of {size}")
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _is_token_ids(self, key: str, value: Any) -> bool:
        if isinstance(value, list) and len(value) > self._most_tokens:
            raise self._too_long(key)
        return isinstance(value, list) and all(type(token) is int for token in value)

    def _check_size(self, key: str, parts: Iterable[str]) -> None:
        """A tokenizer takes hundreds of bytes for each token, so a long text is first counted in pieces."""
        text = ""
        for part in parts:
            text += part
            if len(text) > self._most_tokens * _CHARACTERS_A_TOKEN:
                raise self._too_long(key)
        if len(text.encode(errors="replace")) <= self._most_tokens:  # each byte may be a token
            return
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self._tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False))
            if count > self._most_tokens:
                raise self._too_long(key)

    def _too_long(self, key: str) -> InputError:
        return InputError(f"{key}: is far too long for engine.max_context={self._inputs.max_context}")
