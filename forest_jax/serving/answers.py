"""From the engine's updates to the protocol's objects."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forest_jax.engine.request import Result, TokenLogprob, Update

Json = dict[str, Any]

_LOWEST = -9999.0  # JSON has no infinity


class Answer:
    """One call's response, whole or in chunks. Choices count through each prompt's `n` in turn."""

    whole_kind = chunk_kind = "text_completion"
    prefix = "cmpl"

    def __init__(self, model: str, token_bytes: Callable[[int], bytes], n: int) -> None:
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._token_bytes, self._n = token_bytes, n
        self._spelt: dict[int, int] = {}  # characters of each choice

    def whole(self, results: Mapping[int, Result]) -> Json:
        """The response to a call that does not stream."""
        choices = [
            self._choice(index, result, result.finish_reason) | self._whole_text(result.text)
            for index, result in sorted(results.items())
        ]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage(results)}

    def chunk(self, index: int, update: Update) -> Json:
        """What a round added to one choice."""
        choice = self._new_text(index, update.text)
        choice |= self._choice(index, update, update.result.finish_reason if update.result else None)
        return {**self._head, "object": self.chunk_kind, "choices": [choice]}

    def usage_chunk(self, results: Mapping[int, Result]) -> Json:
        """The last one, if it was asked for."""
        return {**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage(results)}

    def _choice(self, index: int, part: Result | Update, finish_reason: str | None) -> Json:
        self._spelt.setdefault(index, 0)
        logprobs = None if part.logprobs is None else self._logprobs(index, part.token_ids, part.logprobs)
        return {"index": index, "logprobs": logprobs, "finish_reason": finish_reason}

    def _usage(self, results: Mapping[int, Result]) -> Json:
        firsts = [result for index, result in results.items() if index % self._n == 0]
        prompt, made = sum(r.prompt_tokens for r in firsts), sum(len(r.token_ids) for r in results.values())
        usage = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        return usage | {"prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in firsts)}}

    def _spell(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="backslashreplace")

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _new_text(self, index: int, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, tokens: Sequence[int], entries: Sequence[TokenLogprob]) -> Json:
        words, offsets = [self._spell(token) for token in tokens], []
        for word in words:
            offsets.append(self._spelt[index])
            self._spelt[index] += len(word)
        return {
            "tokens": words,
            "token_logprobs": [max(entry.logprob, _LOWEST) for entry in entries],
            "top_logprobs": [{self._spell(t): max(value, _LOWEST) for t, value in entry.top} for entry in entries],
            "text_offset": offsets,
        }


class ChatAnswer(Answer):
    """The same for a conversation."""

    whole_kind, chunk_kind, prefix = "chat.completion", "chat.completion.chunk", "chatcmpl"

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _new_text(self, index: int, text: str) -> Json:
        return {"delta": ({} if index in self._spelt else {"role": "assistant"}) | {"content": text}}

    def _logprobs(self, index: int, tokens: Sequence[int], entries: Sequence[TokenLogprob]) -> Json:
        def describe(token: int, logprob: float) -> Json:
            return {"token": self._spell(token), "logprob": max(logprob, _LOWEST), "bytes": [*self._token_bytes(token)]}

        return {
            "content": [
                describe(token, entry.logprob) | {"top_logprobs": [describe(*other) for other in entry.top]}
                for token, entry in zip(tokens, entries, strict=True)
            ]
        }
