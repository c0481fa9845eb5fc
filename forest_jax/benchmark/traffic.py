"""Sends streamed calls to a server that speaks OpenAI's protocol, at a rate, and notes when their output comes."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx2
import numpy as np

from forest_jax.errors import InputError, first_line

Json = dict[str, Any]

_OUTPUT_KEYS = ("content", "reasoning", "reasoning_content", "tool_calls", "refusal")  # of a chat's delta
_MOST_QUOTED = 200  # characters of a server's error
_MOST_ERROR_BYTES = 1 << 16
# An idle connection is given up long before a server would close it, so that no call fails for a race with that.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=1)
_NOT_THE_PROTOCOL = (ValueError, AttributeError, TypeError, LookupError, RecursionError)


class Endpoint(NamedTuple):
    """A base URL such as `http://127.0.0.1:8000/v1`, its key, and the seconds that it may send nothing."""

    url: str
    api_key: str | None
    timeout: float


@dataclass
class Sample:
    """One call. Times are in seconds from the start of the run.

    Attributes:
        due: when it arrived. It was `sent` later if the cap on concurrency held it back.
        chunks: when each chunk with output came. One may hold several tokens, so the counts are the server's `usage`.
        error: why it failed, if it did.
    """

    due: float
    sent: float = 0.0
    ended: float = 0.0
    chunks: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class _Failure(Exception):
    """A call that gave no whole answer. The message is one line."""


def arrival_times(rate: float, count: int, seed: int) -> list[float]:
    """Return a Poisson process of `rate` calls a second, from a first call at 0. At an infinite rate, all are at 0."""
    if math.isinf(rate):
        return [0.0] * count
    return [0.0, *np.random.default_rng(seed).exponential(1 / rate, count - 1).cumsum().tolist()]


async def first_model(endpoint: Endpoint) -> str:
    """Return the first model that the server lists."""
    try:
        async with _make_client(endpoint) as client, client.stream("GET", "models") as response:
            await _check_status(response)
            return str(json.loads(await response.aread())["data"][0]["id"])
    except (_Failure, httpx2.HTTPError) as error:
        raise InputError(f"cannot list the models of {endpoint.url}: {_describe(error, endpoint)}") from None
    except _NOT_THE_PROTOCOL:
        raise InputError(f"{endpoint.url} lists no model; check the URL, or name one with --model") from None


async def send_all(
    endpoint: Endpoint,
    route: str,
    bodies: Sequence[Json],
    arrivals: Sequence[float],
    concurrency: int | None,
    on_end: Callable[[], None],
) -> list[Sample]:
    """Send each body when it is due and there is room, in order. A call that fails disturbs no other."""
    room = asyncio.Semaphore(concurrency or len(bodies))
    samples = [Sample(due) for due in arrivals]

    def clock() -> float:
        return time.perf_counter() - start

    async def send(body: Json, sample: Sample) -> None:
        sample.sent = clock()
        try:
            await _stream(client, route, body, sample, clock)
        except (_Failure, httpx2.HTTPError) as error:
            sample.error = _describe(error, endpoint)
        except _NOT_THE_PROTOCOL:
            sample.error = "the stream does not follow OpenAI's protocol"
        sample.ended = clock()
        room.release()
        on_end()

    async with _make_client(endpoint) as client, asyncio.TaskGroup() as calls:
        start = time.perf_counter()
        for body, sample in zip(bodies, samples, strict=True):
            await asyncio.sleep(sample.due - clock())
            await room.acquire()
            calls.create_task(send(body, sample))
    return samples


async def _stream(
    client: httpx2.AsyncClient, route: str, body: Json, sample: Sample, clock: Callable[[], float]
) -> None:
    usage: Json = {}
    has_ended = False
    content = json.dumps(body)  # in ASCII, which can carry any prompt
    async with client.sse(route, method="POST", content=content) as events:
        await _check_status(events.response)
        events.response.headers["Content-Type"] = "text/event-stream"  # httpx2 insists on it, and OpenAI's client not
        async for event in events:
            if event.data.strip() in ("", "[DONE]"):
                has_ended |= bool(event.data.strip())
                continue
            now = clock()
            chunk = json.loads(event.data)
            if chunk.get("error"):
                raise _Failure(f"an error in the stream: {_message_of(event.data)}")
            choices = chunk.get("choices") or []
            if any(map(_has_output, choices)):
                sample.chunks.append(now)
            has_ended |= any(choice.get("finish_reason") for choice in choices)
            usage = chunk.get("usage") or usage
    if not has_ended:
        raise _Failure("the stream stopped before the answer's end")
    counts: list[Any] = [usage.get("prompt_tokens", 0), usage.get("completion_tokens")]
    if not all(type(count) is int and 0 <= count < 1 << 40 for count in counts):
        raise _Failure("the server reported no usage, so its tokens cannot be counted")
    sample.prompt_tokens, sample.output_tokens = counts


def _has_output(choice: Json) -> bool:
    """Many servers send the role alone before they have a token."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(delta.get(key) for key in _OUTPUT_KEYS)


async def _check_status(response: httpx2.Response) -> None:
    if response.is_success:
        return
    content = b""
    async for piece in response.aiter_bytes():
        content += piece
        if len(content) > _MOST_ERROR_BYTES:
            break
    raise _Failure(f"HTTP {response.status_code}: {_message_of(content.decode(errors='replace'))}")


def _message_of(text: str) -> str:
    """The message of an error in the protocol's form, or else the text as it is."""
    try:
        message = str(json.loads(text)["error"]["message"])
    except _NOT_THE_PROTOCOL:
        message = text
    return " ".join(message.split())


def _describe(error: Exception, endpoint: Endpoint) -> str:
    if isinstance(error, httpx2.TimeoutException):
        return f"nothing came for {endpoint.timeout:g} s"
    cause = str(error) if isinstance(error, _Failure) else f"{type(error).__name__}: {first_line(error)}"
    if endpoint.api_key and cause.startswith(("HTTP 401", "HTTP 403")):  # a server may quote it, and reports are shared
        cause = cause.replace(endpoint.api_key, "...")
    return cause[:_MOST_QUOTED]


def _make_client(endpoint: Endpoint) -> httpx2.AsyncClient:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}  # compression would hold tokens back
    if endpoint.api_key:
        headers["Authorization"] = f"Bearer {endpoint.api_key}"
    # A transport of our own bypasses any proxy, whose time would count against the server.
    transport = httpx2.AsyncHTTPTransport(limits=_LIMITS)
    return httpx2.AsyncClient(base_url=endpoint.url, headers=headers, timeout=endpoint.timeout, transport=transport)
