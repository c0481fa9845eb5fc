"""Turns the engine's updates into the responses of the two completion routes."""

import abc
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from forest_jax.config.sections import SamplingParams
from forest_jax.engine.request import Result, TokenLogprob, Update
from forest_jax.parsers import Delta, OutputParser
from forest_jax.serving.json_text import Json
from forest_jax.serving.logprobs import Offsets, Placed, Scored, Speller
from forest_jax.serving.protocol import ChatBody, Choices, CompletionBody

Updates = Sequence[tuple[int, Update]]  # each with the index of its choice


class Answer(abc.ABC):
    """One call's response, whole or as the events of a stream. One thread uses it at a time."""

    names_events: ClassVar[bool] = False  # with their `type`, and else the stream ends with [DONE]

    @abc.abstractmethod
    def whole(self, updates: Updates) -> Json:
        """Return the response to a call that does not stream."""

    @abc.abstractmethod
    def add(self, index: int, update: Update) -> list[Json]:
        """Return the events for what a round added to one choice."""

    @abc.abstractmethod
    def end(self) -> list[Json]:
        """Return the events that follow the last choice's end."""

    @abc.abstractmethod
    def fail(self, body: Json) -> list[Json]:
        """Return the events that tell of an error, from the body that it has outside a stream."""

    @abc.abstractmethod
    def is_small(self, index: int, update: Update) -> bool:
        """Whether this update's events tell only of its own few tokens, and so are quickly written."""


@dataclass
class _Progress:
    """How far one choice has come."""

    prompt: list[int]
    has_begun: bool = False
    generated: int = 0
    result: Result | None = None


class _Completions(Answer):
    """What the two routes' responses share. Choices count through each prompt's `n` in turn."""

    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    prefix: ClassVar[str]

    def __init__(self, model: str, body: Choices, speller: Speller, prompts: Sequence[list[int]]) -> None:
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._n = body.n
        self._options = body.stream_options
        self._with_ids = body.return_token_ids
        self._speller = speller
        self._choices = [_Progress(prompt) for prompt in prompts for _ in range(body.n)]

    def end(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [{**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}]

    def fail(self, body: Json) -> list[Json]:
        return [body]

    def is_small(self, index: int, update: Update) -> bool:
        return self._choices[index].has_begun  # the first may repeat the prompt

    def _count(self, index: int, update: Update) -> None:
        progress = self._choices[index]
        progress.has_begun = True
        progress.generated += len(update.token_ids)
        progress.result = update.result

    def _results(self) -> list[Result]:
        return [progress.result for progress in self._choices if progress.result]

    def _response(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def _chunk(self, choice: Json) -> Json:
        chunk: Json = {**self._head, "object": self.chunk_kind, "choices": [choice]}
        if self._options.continuous_usage_stats:  # of this choice alone, as vLLM counts
            progress = self._choices[choice["index"]]
            chunk["usage"] = _usage(len(progress.prompt), progress.generated)
        elif self._options.include_usage:
            chunk["usage"] = None
        return chunk

    def _choice(self, index: int, tokens: list[int], logprobs: Json | None, finish_reason: str | None) -> Json:
        choice = {"index": index, "logprobs": logprobs, "finish_reason": finish_reason}
        return choice | {"token_ids": tokens} if self._with_ids else choice

    def _usage(self) -> Json:
        results = self._results()
        firsts = results[:: self._n]
        usage = _usage(sum(r.prompt_tokens for r in firsts), sum(len(r.token_ids) for r in results))
        return usage | {"prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)}}

    def _about_prompt(self, index: int, part: Result | Update, most_logprobs: int | None) -> Json:
        """vLLM's keys that describe the prompt, if they were asked for."""
        prompt = self._choices[index].prompt
        about: Json = {"prompt_token_ids": prompt} if self._with_ids else {}
        if most_logprobs is not None:
            about["prompt_logprobs"] = self._speller.of_prompt(_scored_prompt(prompt, part), most_logprobs)
        return about


class CompletionAnswer(_Completions):
    """The response to prompts. `echoes` has the text that goes before each prompt's choices, if there is any."""

    whole_kind = "text_completion"
    chunk_kind = "text_completion"
    prefix = "cmpl"

    def __init__(
        self,
        model: str,
        body: CompletionBody,
        speller: Speller,
        prompts: Sequence[list[int]],
        settings: SamplingParams,
        echoes: Sequence[str] | None,
    ) -> None:
        super().__init__(model, body, speller, prompts)
        self._settings = settings
        self._echoes = echoes
        self._body = body
        self._offsets: dict[int, Offsets] = {}

    def whole(self, updates: Updates) -> Json:
        for index, update in updates:
            self._count(index, update)
        results = enumerate(self._results())
        return self._response([self._part(index, result, result, is_first=True) for index, result in results])

    def add(self, index: int, update: Update) -> list[Json]:
        is_first = not self._choices[index].has_begun
        self._count(index, update)
        return [self._chunk(self._part(index, update, update.result, is_first=is_first))]

    def _part(self, index: int, part: Result | Update, result: Result | None, *, is_first: bool) -> Json:
        echo = self._echoes[index // self._n] if self._echoes and is_first else ""
        logprobs = None
        if self._settings.logprobs is not None:
            placed = self._begin_offsets(index, part, echo) if is_first else []
            placed += self._offsets[index].place(scored_output(part), part.text, is_last=result is not None)
            logprobs = self._speller.of_completion(placed, self._settings.logprobs)
        choice = self._choice(index, part.token_ids, logprobs, result.finish_reason if result else None)
        choice["text"] = echo + part.text
        return choice | self._about_prompt(index, part, self._settings.prompt_logprobs) if is_first else choice

    def _begin_offsets(self, index: int, part: Result | Update, echo: str) -> list[Placed]:
        """Return the prompt's tokens, if they are echoed."""
        vocabulary = self._speller.vocabulary
        self._offsets[index] = Offsets(vocabulary, len(echo))
        if not self._echoes:
            return []
        scored = _scored_prompt(self._choices[index].prompt, part)
        if not isinstance(self._body.prompts[index // self._n], str):
            return Offsets(vocabulary, has_special=True).place(scored, echo, is_last=True)
        starts = vocabulary.offsets_in(echo, add_special_tokens=self._body.add_special_tokens)
        return [Placed(*pair, start) for pair, start in zip(scored, starts, strict=True)]


class ChatAnswer(_Completions):
    """The response to a conversation. Each choice has a parser, which tells reasoning, text and tool calls apart."""

    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    prefix = "chatcmpl"

    def __init__(
        self,
        model: str,
        body: ChatBody,
        speller: Speller,
        prompt: list[int],
        settings: SamplingParams,
        parsers: Sequence[OutputParser],
    ) -> None:
        super().__init__(model, body, speller, [prompt])
        self._settings = settings
        self._with_reasoning = body.include_reasoning
        self._parsers = parsers
        self._opened = 0  # the choices whose role has been sent

    def whole(self, updates: Updates) -> Json:
        for index, update in updates:
            self._count(index, update)
            self._parsers[index].feed(update)
        results = self._results()
        choices = [
            self._ending(index, result, result) | {"message": self._message(self._parsers[index])}
            for index, result in enumerate(results)
        ]
        return self._response(choices) | self._about_prompt(0, results[0], self._settings.prompt_logprobs)

    def add(self, index: int, update: Update) -> list[Json]:
        chunks = self._open(index, update)
        self._count(index, update)
        parsed = self._parsers[index].feed(update)
        deltas = [_delta(delta) for delta in parsed if self._with_reasoning or not delta.reasoning]
        tells_of_tokens = update.logprobs or self._with_ids or self._options.continuous_usage_stats
        if deltas or update.result or tells_of_tokens:
            *earlier, last = deltas or [{"content": ""}]
            chunks += [self._bare_chunk(index, delta) for delta in earlier]
            chunks.append(self._chunk(self._ending(index, update, update.result) | {"delta": last}))
        return chunks

    def _open(self, index: int, update: Update) -> list[Json]:
        """OpenAI's client needs the choices to begin in order, which the engine does not promise."""
        chunks = [self._bare_chunk(i, {"role": "assistant", "content": ""}) for i in range(self._opened, index + 1)]
        if not self._opened:
            chunks[0] |= self._about_prompt(index, update, self._settings.prompt_logprobs)
        self._opened += len(chunks)
        return chunks

    def _bare_chunk(self, index: int, delta: Json) -> Json:
        logprobs: Json | None = None if self._settings.logprobs is None else {"content": []}
        return self._chunk(self._choice(index, [], logprobs, None) | {"delta": delta})

    def _ending(self, index: int, part: Result | Update, result: Result | None) -> Json:
        logprobs = None if part.logprobs is None else {"content": self._speller.of_chat(scored_output(part))}
        reason: str | None = result.finish_reason if result else None
        if reason == "stop" and self._parsers[index].calls:
            reason = "tool_calls"
        return self._choice(index, part.token_ids, logprobs, reason)

    def _message(self, parser: OutputParser) -> Json:
        reasoning = parser.reasoning if parser.reasoning and self._with_reasoning else None
        message: Json = {"role": "assistant", "content": parser.content, **_reasoning(reasoning)}
        if parser.calls:
            message["content"] = parser.content or None
            message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in parser.calls]
        return message

    def _usage(self) -> Json:
        reasoning_tokens = sum(parser.reasoning_tokens for parser in self._parsers)
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}


def scored_output(part: Result | Update) -> Iterator[tuple[int, TokenLogprob]]:
    """The generated tokens, each with its log probabilities."""
    return zip(part.token_ids, part.logprobs or [], strict=True)


def _scored_prompt(prompt: list[int], part: Result | Update) -> Iterator[Scored]:
    return zip(prompt, part.prompt_logprobs or [], strict=True)


def _usage(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def _reasoning(text: str | None) -> Json:
    """Clients differ on the name."""
    return {"reasoning_content": text, "reasoning": text}


def _call(call_id: str | None, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _delta(delta: Delta) -> Json:
    call = delta.call
    if call is None:
        return _reasoning(delta.reasoning) if delta.reasoning else {"content": delta.content}
    if call.name is None:
        return {"tool_calls": [{"index": call.index, "function": {"arguments": call.arguments}}]}
    return {"tool_calls": [{"index": call.index, **_call(call.id, call.name, call.arguments)}]}
