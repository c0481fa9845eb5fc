"""Send calls to any OpenAI endpoint at a rate, and report its latencies and throughput."""

import argparse
import asyncio
import dataclasses
import itertools
import json
import math
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
from rich.console import Console
from rich.table import Table

from forest_jax.benchmark.peers import as_servers_spell
from forest_jax.benchmark.traffic import Endpoint, Json, arrival_times, first_model, send_all
from forest_jax.benchmark.traffic_figures import PERCENTILES, traffic_figures
from forest_jax.cli.bench import OWN_PROMPTS, positive
from forest_jax.cli.outputs import check_writable, is_standard_output, write_text
from forest_jax.cli.prompts import Entry, read_first_turns
from forest_jax.cli.terminal import ProgressDisplay, printable, say
from forest_jax.config.sections import SamplingParams
from forest_jax.engine.leading import set_keys
from forest_jax.errors import InputError

_ROUTES = {"chat": "chat/completions", "completions": "completions"}
_OUR_KEYS = ("model", "prompt", "messages", "stream")
_LATENCIES = {
    "time to first token": "first_token_milliseconds",
    "time per output token": "per_token_milliseconds",
    "between chunks": "between_chunks_milliseconds",
    "end to end": "end_to_end_milliseconds",
    "held back before sending": "held_back_milliseconds",
}
_MOST_REQUESTS = 1_000_000
_MOST_SHOWN_CAUSES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of this command."""
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000/v1", help="default: http://127.0.0.1:8000/v1")
    add("--api-key", metavar="KEY", help="default: FOREST_JAX_PEER_KEY, or none")
    add("--model", metavar="NAME", help="default: the first that the server lists")
    add("--endpoint", choices=_ROUTES, default="chat", help="default: chat")
    add("--prompts", type=Path, default=OWN_PROMPTS, metavar="FILE", help="default: 16 built-in prompts")
    add("--requests", type=positive, metavar="N", help="default: one for each prompt")
    add("--rate", type=float, default=math.inf, metavar="R", help="Poisson arrivals, R a second; default: all at once")
    add("--concurrency", type=positive, metavar="N", help="the most calls under way; default: no limit")
    add("--seed", type=int, default=0, metavar="N", help="of the arrivals; default: 0")
    add("--max-tokens", type=positive, default=128, metavar="N", help="default: 128")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0")
    add("--ignore-eos", action="store_true", help="ask for answers of --max-tokens exactly")
    add("--extra-body", type=_json_object, default={}, metavar="JSON", help="further keys; null leaves one out")
    add("--timeout", type=float, default=600, metavar="S", help="that the server may send nothing; default: 600")
    add("--output", type=Path, default=Path("bench-serve.json"), metavar="FILE", help="default: bench-serve.json")


def run(arguments: argparse.Namespace) -> int:
    """The status is 1 if every call failed."""
    _check_flags(arguments)
    key = os.environ.get("FOREST_JAX_PEER_KEY") if arguments.api_key is None else arguments.api_key
    endpoint = Endpoint(_base_url(arguments.url), _checked_key(key), arguments.timeout)
    entries = read_first_turns(arguments.prompts)
    count = arguments.requests or len(entries)
    bodies = [_body(entry, arguments) for entry in entries[:count]]
    check_writable({"--output": arguments.output}, [arguments.prompts])
    if count > len(entries):
        say(f"warning: {count} requests repeat {len(entries)} prompts, which flatters a server that caches them")

    model = arguments.model or asyncio.run(first_model(endpoint))
    bodies = list(itertools.islice(itertools.cycle([body | {"model": model} for body in bodies]), count))
    arrivals = arrival_times(arguments.rate, count, arguments.seed)
    _allow_many_connections()
    with ProgressDisplay() as progress:
        ended = itertools.count(1)

        def on_end() -> None:
            progress("Sending", next(ended), count)

        progress("Sending", 0, count)
        route = _ROUTES[arguments.endpoint]
        samples = asyncio.run(send_all(endpoint, route, bodies, arrivals, arguments.concurrency, on_end))

    figures = traffic_figures(samples)
    report = {"version": 1, "settings": _settings(arguments, endpoint, model), **figures}
    write_text(arguments.output, json.dumps(report | {"calls": list(map(dataclasses.asdict, samples))}) + "\n")
    _show(figures, f"{model} at {endpoint.url}", is_aside=is_standard_output(arguments.output))
    return 0 if figures["succeeded"] else 1


def _json_object(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
        if isinstance(value, dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r:.60} is not a JSON object")


def _check_flags(arguments: argparse.Namespace) -> None:
    for flag, is_right, wanted in (
        ("rate", arguments.rate >= 1e-3, "at least 0.001 requests a second, or inf"),
        ("requests", (arguments.requests or 0) <= _MOST_REQUESTS, f"at most {_MOST_REQUESTS}"),
        ("seed", arguments.seed >= 0, "0 or more"),
        ("temperature", 0 <= arguments.temperature < math.inf, "a number from 0 up"),
        ("timeout", 0 < arguments.timeout < math.inf, "a number of seconds above 0"),
    ):
        if not is_right:
            raise InputError(f"--{flag} must be {wanted}, not {getattr(arguments, flag)}")
    if taken := [key for key in _OUR_KEYS if key in arguments.extra_body]:
        raise InputError(f"--extra-body cannot set {taken[0]!r}, which this command sets itself")
    if arguments.extra_body.get("n") not in (None, 1):
        raise InputError("--extra-body cannot set 'n', since the latencies are those of one answer")


def _base_url(given: str) -> str:
    """A URL without a path gets `/v1`."""
    with suppress(httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL(given)
        if url.userinfo or url.query or url.fragment:
            raise InputError("--url cannot have a user, a query or a fragment; give a key with --api-key")
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536:
            return str(url).rstrip("/") + ("" if url.path.strip("/") else "/v1")
    raise InputError(f"--url {given!r:.100} is not a URL such as http://127.0.0.1:8000/v1")


def _checked_key(key: str | None) -> str | None:
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        raise InputError("the API key must be printable ASCII, with no space at its ends")
    return key


def _body(entry: Entry, arguments: argparse.Namespace) -> Json:
    """A record's own settings go over `--extra-body`, and that over the other flags."""
    is_chat = arguments.endpoint == "chat"
    body: Json = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    body |= {"ignore_eos": arguments.ignore_eos or None, "stream": True, "stream_options": {"include_usage": True}}
    body |= arguments.extra_body
    body |= _own_keys(entry.params, is_chat=is_chat) if entry.params else {}
    body = {key: value for key, value in body.items() if value is not None}

    prompt = entry.prompt
    if isinstance(prompt, str):
        return body | ({"messages": [{"role": "user", "content": prompt}]} if is_chat else {"prompt": prompt})
    has_messages = any(isinstance(part, dict) for part in prompt)
    if has_messages != is_chat:
        form, endpoint = ("messages", "chat") if has_messages else ("token ids", "completions")
        raise InputError(f"{arguments.prompts} has {form}, which need --endpoint {endpoint}")
    return body | {"messages" if is_chat else "prompt": prompt}


def _own_keys(params: SamplingParams, *, is_chat: bool) -> Json:
    """A record's settings, as OpenAI spells them, or else as vLLM does."""
    keys = set_keys(params)
    if is_chat and params.logprobs is not None:
        keys |= {"logprobs": True, "top_logprobs": params.logprobs}
    keys.pop("structured_outputs", None)
    return keys | (as_servers_spell(params.structured_outputs) if params.structured_outputs else {})


def _allow_many_connections() -> None:
    """Each call under way holds a file descriptor, and the usual soft limit is 1,024."""
    with suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _settings(arguments: argparse.Namespace, endpoint: Endpoint, model: str) -> Json:
    flags = ("endpoint", "concurrency", "seed", "max_tokens", "temperature", "ignore_eos", "extra_body")
    return {
        "url": endpoint.url,
        "model": model,
        "prompts": arguments.prompts.name,
        "rate": None if math.isinf(arguments.rate) else arguments.rate,
        **{flag: getattr(arguments, flag) for flag in flags},
    }


def _show(figures: dict[str, Any], title: str, *, is_aside: bool) -> None:
    """The table goes `is_aside`, to standard error, when the JSON has standard output."""
    console = Console(file=sys.stderr if is_aside else sys.stdout, markup=False, highlight=False, emoji=False)
    lines = [
        title,
        f"{figures['succeeded']} of {figures['requests']} requests succeeded in {figures['seconds']:.2f} s,"
        f" with at most {figures['peak_concurrency']} at once",
    ]
    if figures["succeeded"]:
        lines += [
            f"Tokens: {figures['prompt_tokens']} of prompts and {figures['output_tokens']} of output,"
            f" {figures['tokens_per_chunk'] or 0:.2f} a chunk",
            f"Throughput: {figures['requests_per_second']:.2f} requests/s,"
            f" {figures['output_tokens_per_second']:.1f} output tokens/s,"
            f" {figures['total_tokens_per_second']:.1f} total tokens/s",
        ]
    lines += [f"{each['count']} failed: {each['cause']}" for each in figures["failures"][:_MOST_SHOWN_CAUSES]]
    if others := figures["failures"][_MOST_SHOWN_CAUSES:]:
        lines.append(f"{sum(each['count'] for each in others)} failed for other causes, which the JSON lists")
    for line in lines:
        console.print(printable(line).encode(errors="replace").decode(), soft_wrap=True)
    if figures["succeeded"]:
        console.print(_latency_table(figures))


def _latency_table(figures: dict[str, Any]) -> Table:
    table = Table("milliseconds", box=None, pad_edge=False)
    for column in ("mean", *PERCENTILES):
        table.add_column(column, justify="right", no_wrap=True)
    for label, key in _LATENCIES.items():
        if figures[key] is not None:
            table.add_row(label, *(f"{value:.1f}" for value in figures[key].values()))
    return table
