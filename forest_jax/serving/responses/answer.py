"""Turns the engine's updates into a response's items, and into the events that build them."""

import itertools
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from forest_jax.config.sections import SamplingParams
from forest_jax.engine.request import Result, TokenLogprob, Update
from forest_jax.parsers import CallDelta, Delta, OutputParser
from forest_jax.serving.answers import Answer, Updates, scored_output
from forest_jax.serving.json_text import Json
from forest_jax.serving.logprobs import Speller
from forest_jax.serving.responses.body import ResponsesBody

_Kind = Literal["reasoning", "message", "function_call"]

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


@dataclass
class _Item:
    """One item of the output. The `text` of a call is its arguments."""

    kind: _Kind
    id: str
    call: CallDelta | None
    text: str = ""
    scored: list[tuple[int, TokenLogprob]] = field(default_factory=list)
    status: str = "in_progress"


class ResponsesAnswer(Answer):
    """The response of `/v1/responses`. An item ends where the output changes its kind."""

    names_events = True

    def __init__(
        self, model: str, body: ResponsesBody, speller: Speller, settings: SamplingParams, parser: OutputParser
    ) -> None:
        self._head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        self._options = {"model": model} | _options(body, settings)
        self._speller = speller
        self._parser = parser
        self._items: list[_Item] = []
        self._numbers = itertools.count()
        self._has_begun = False
        self._scored: list[tuple[int, TokenLogprob]] = []  # the tokens whose text the parser still holds
        self._result: Result | None = None

    def whole(self, updates: Updates) -> Json:
        for index, update in updates:
            self.add(index, update)
        return self.end()[-1]["response"]

    def add(self, index: int, update: Update) -> list[Json]:
        events = self._begin()
        if update.logprobs:
            self._scored += scored_output(update)
        for delta in self._parser.feed(update):
            events += self._extend(delta)
        self._result = update.result
        return events

    def end(self) -> list[Json]:
        assert self._result is not None
        is_cut = self._result.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        events = [] if self._items else self._open("message", None)
        events += self._close(status)
        response = self._response(status) | {"usage": self._usage(self._result)}
        if is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*events, self._event(f"response.{status}", response=response)]

    def fail(self, body: Json) -> list[Json]:
        """OpenAI's client raises an error for an event that has the key `error`."""
        message = body["error"]["message"]
        response = self._response("failed") | {"error": {"code": "server_error", "message": message}}
        return [
            *self._begin(),
            self._event("error", code=body["error"]["code"], message=message, param=None, **body),
            self._event("response.failed", response=response),
        ]

    def is_small(self, index: int, update: Update) -> bool:
        return self._has_begun and update.logprobs is None  # an item's end repeats all of those

    def _begin(self) -> list[Json]:
        if self._has_begun:
            return []
        self._has_begun = True
        names = ("response.created", "response.in_progress")
        return [self._event(name, response=self._response("in_progress")) for name in names]

    def _take_scored(self, text: str) -> list[tuple[int, TokenLogprob]]:
        """The held tokens that spell a delta's text, without the markers and spaces that the parser left out.

        If they do not spell it exactly, as when a character is broken, it gets all but the markers.
        """
        vocabulary = self._speller.vocabulary
        wanted = text.encode()
        held = [(pair, vocabulary.bytes_of(pair[0])) for pair in self._scored]
        plain = [(pair, own) for pair, own in held if pair[0] not in vocabulary.added or own in wanted]
        spelt = b"".join(own for _, own in plain)
        start = spelt.find(wanted)
        start, end = (0, len(spelt)) if start < 0 else (start, start + len(wanted))
        taken = []
        self._scored = []
        at = 0
        for pair, own in plain:
            if at >= end:
                self._scored.append(pair)
            elif at + len(own) > start:
                taken.append(pair)
            at += len(own)
        return taken

    def _extend(self, delta: Delta) -> list[Json]:
        call = delta.call
        kind: _Kind = "function_call" if call else "reasoning" if delta.reasoning else "message"
        events = []
        if not self._items or self._items[-1].kind != kind or (call and call.name is not None):
            events += self._close("completed") + self._open(kind, call)
        item = self._items[-1]
        text = call.arguments if call else delta.reasoning or delta.content
        item.text += text
        content: Json = {"delta": text}
        scored = self._take_scored(text) if self._scored else []
        if kind == "message":
            item.scored += scored
            content["logprobs"] = list(self._speller.of_chat(scored))
        return [*events, self._text_event(f"response.{_TEXT_EVENTS[kind]}.delta", content)] if text else events

    def _open(self, kind: _Kind, call: CallDelta | None) -> list[Json]:
        item = _Item(kind, f"{_ID_PREFIXES[kind]}_{uuid.uuid4().hex}", call)
        self._items.append(item)
        if call:
            return [self._item_event("added", self._describe(item))]
        return [
            self._item_event("added", self._describe(item) | {"content": []}),
            self._text_event("response.content_part.added", {"part": self._part(item)}),
        ]

    def _close(self, status: str) -> list[Json]:
        if not self._items:
            return []
        item = self._items[-1]
        item.status = status
        content: Json = {"arguments": item.text, "name": item.call.name} if item.call else {"text": item.text}
        if item.kind == "message":
            content["logprobs"] = self._logprobs(item)
        events = [self._text_event(f"response.{_TEXT_EVENTS[item.kind]}.done", content)]
        if not item.call:
            events.append(self._text_event("response.content_part.done", {"part": self._part(item)}))
        return [*events, self._item_event("done", self._describe(item))]

    def _describe(self, item: _Item) -> Json:
        head = {"id": item.id, "type": item.kind, "status": item.status}
        if item.call:
            return head | {"call_id": item.call.id, "name": item.call.name, "arguments": item.text}
        own: Json = {"role": "assistant"} if item.kind == "message" else {"summary": []}
        return head | own | {"content": [self._part(item)]}

    def _part(self, item: _Item) -> Json:
        if item.kind == "reasoning":
            return {"type": "reasoning_text", "text": item.text}
        return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": self._logprobs(item)}

    def _logprobs(self, item: _Item) -> Iterable[Json]:
        return self._speller.of_chat(item.scored) if item.scored else []

    def _event(self, name: str, /, **content: object) -> Json:
        return {"type": name, "sequence_number": next(self._numbers), **content}

    def _item_event(self, step: str, item: Json) -> Json:
        return self._event(f"response.output_item.{step}", output_index=len(self._items) - 1, item=item)

    def _text_event(self, name: str, content: Json) -> Json:
        item = self._items[-1]
        place = {} if item.call else {"content_index": 0}
        return self._event(name, item_id=item.id, output_index=len(self._items) - 1, **place, **content)

    def _response(self, status: str) -> Json:
        output = [self._describe(item) for item in self._items]
        state = {"status": status, "output": output, "error": None, "incomplete_details": None, "usage": None}
        return {**self._head, **state, **self._options}

    def _usage(self, result: Result) -> Json:
        return {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(result.token_ids),
            "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens},
            "total_tokens": result.prompt_tokens + len(result.token_ids),
        }


def _options(body: ResponsesBody, settings: SamplingParams) -> Json:
    """A response repeats the options that it was made with."""
    return {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": None,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": False,
        "temperature": settings.temperature,
        "text": {"format": body.text.format},
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools or [],
        "top_logprobs": body.top_logprobs,
        "top_p": settings.top_p,
        "truncation": "disabled",
    }
