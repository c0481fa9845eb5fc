"""Other engines as arms of a benchmark: a server that speaks OpenAI's protocol, and transformers."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2

from forest_jax.benchmark.harness import Span, Trial
from forest_jax.config.sections import Config, SamplingParams
from forest_jax.config.structured import StructuredOutputs
from forest_jax.engine.conversation import next_turn
from forest_jax.engine.input_processor import InputProcessor, Prompt
from forest_jax.errors import InputError, first_line
from forest_jax.models.model import Model

_TIMEOUT = 900  # seconds without a byte
_ANY_CONTEXT = 1 << 30  # transformers has no limit on the context to check a prompt against


class Peer:
    """Another engine. It gets the config's sampling settings, under each prompt's own."""

    def __init__(self, name: str, config: Config) -> None:
        self.name = name
        self._config = config

    def run(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams | None],
        concurrency: int,
        arrivals: Sequence[float] | None,
        later_turns: Sequence[Sequence[str]] | None = None,
    ) -> Trial:
        """Time the prompts, as `run_trial` does for our own engine."""
        settings = [self._with_defaults(own) for own in params]
        start = time.perf_counter()
        due = [start + offset for offset in arrivals] if arrivals else None
        conversations = self._serve(prompts, later_turns or [()] * len(prompts), settings, concurrency, due)
        return Trial([], time.perf_counter() - start, [span for spans in conversations for span in spans])

    def _with_defaults(self, own: SamplingParams | None) -> SamplingParams:
        changes = {key: getattr(own, key) for key in own.model_fields_set} if own else {}
        return self._config.sampling.model_copy(update=changes)

    def _serve(
        self,
        prompts: Sequence[Prompt],
        later_turns: Sequence[Sequence[str]],
        settings: list[SamplingParams],
        concurrency: int,
        due: Sequence[float] | None,
    ) -> list[list[Span]]:
        """Each conversation's turns. It arrives when it is `due`, or else as soon as there is room."""
        raise NotImplementedError


class ServerPeer(Peer):
    """A server that speaks OpenAI's protocol.

    `name` is its base URL, with the model after a `#` if that is not the first one that the server lists.
    """

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        url, _, model = name.partition("#")
        with self._explain_faults():
            self._client = _make_client(url)
        self._model = model or self._first_model()

    def _first_model(self) -> str:
        with self._explain_faults():
            response = self._client.get("models")
            self._check_status(response)
        try:
            return response.json()["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise InputError(f"--peer {self.name} lists no model; the URL should end in /v1") from None

    def _serve(
        self,
        prompts: Sequence[Prompt],
        later_turns: Sequence[Sequence[str]],
        settings: list[SamplingParams],
        concurrency: int,
        due: Sequence[float] | None,
    ) -> list[list[Span]]:
        pool = ThreadPoolExecutor(concurrency)
        try:
            return list(pool.map(self._converse, prompts, later_turns, settings, due or [None] * len(prompts)))
        finally:
            pool.shutdown(cancel_futures=True)

    def _converse(self, prompt: Prompt, later: Sequence[str], params: SamplingParams, due: float | None) -> list[Span]:
        spans = [self._complete(prompt, params, due)]
        for _ in later:
            spans.append(self._complete(next_turn(prompt, later, [span.text for span in spans]), params, None))
        return spans

    def _complete(self, prompt: Prompt, params: SamplingParams, due: float | None) -> Span:
        arrival = time.perf_counter() if due is None else due
        _sleep_until(arrival)
        route, body = self._request(prompt, params)
        first_token_at = None
        tokens = None
        text = ""
        try:
            for data in self._stream(route, body):
                chunk = json.loads(data)
                text += _text_of(chunk)
                if text and first_token_at is None:
                    first_token_at = time.perf_counter()
                usage = chunk.get("usage") or {}
                tokens = usage.get("completion_tokens", tokens)
        except (json.JSONDecodeError, AttributeError, TypeError):
            raise InputError(f"--peer {self.name} does not stream as OpenAI's protocol does") from None
        if not isinstance(tokens, int):
            raise InputError(f"--peer {self.name} reported no usage, so its tokens cannot be counted")
        end = time.perf_counter()
        return Span(arrival, first_token_at or end, end, tokens, text)

    def _request(self, prompt: Prompt, params: SamplingParams) -> tuple[str, dict[str, Any]]:
        """The route and the body that ask for a prompt's completion."""
        body = params.model_dump(exclude_defaults=True, exclude={"structured_outputs"})
        if params.structured_outputs is not None:
            body |= as_servers_spell(params.structured_outputs)
        # A server's defaults may differ from ours, so the usual keys are always sent.
        body |= params.model_dump(include={"temperature", "top_p", "max_tokens"})
        body |= {"model": self._model, "stream": True, "stream_options": {"include_usage": True}}
        chat = self._config.chat
        if isinstance(prompt, str) and chat.template:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str) or isinstance(prompt[0], int):
            return "completions", body | {"prompt": prompt}
        body["messages"] = prompt
        if chat.variables:
            body["chat_template_kwargs"] = chat.variables
        return "chat/completions", body

    def _stream(self, route: str, body: dict[str, Any]) -> Iterator[str]:
        """The data of each event that the server answers with."""
        with self._explain_faults(), self._client.sse(route, method="POST", json=body) as events:
            self._check_status(events.response)
            # httpx2 insists on this type, which OpenAI's own client does not, so a server may leave it out.
            events.response.headers["Content-Type"] = "text/event-stream"
            for event in events:
                if event.data.strip() not in ("", "[DONE]"):
                    yield event.data

    def _check_status(self, response: httpx2.Response) -> None:
        if not response.is_success:
            response.read()
            status = f"HTTP Error {response.status_code}: {response.reason_phrase}"
            raise InputError(f"--peer {self.name}: {status}: {response.text[:200]}")

    @contextlib.contextmanager
    def _explain_faults(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise InputError(f"--peer {self.name}: {first_line(error)}") from None


def as_servers_spell(form: StructuredOutputs) -> dict[str, Any]:
    """OpenAI's key where it can say all of this, since more servers know it, and else vLLM's."""
    keys = form.model_dump(exclude_defaults=True)
    if keys.keys() == {"json_object"}:
        return {"response_format": {"type": "json_object"}}
    if keys.keys() == {"json_schema"}:
        schema = {"name": "answer", "schema": form.json_schema}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}
    if "json_schema" in keys:
        keys["json"] = keys.pop("json_schema")
    return {"structured_outputs": keys}


def _make_client(url: str) -> httpx2.Client:
    headers = {"Accept-Encoding": "identity"}  # compression would hold tokens back
    key = os.environ.get("FOREST_JAX_PEER_KEY")
    if key:
        headers["Authorization"] = f"Bearer {key}"
    # Each request has a connection of its own, so none waits for another's, and none stays open afterwards.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx2.Client(
        base_url=url,
        headers=headers,
        timeout=_TIMEOUT,
        follow_redirects=False,  # a redirect would take the request to another address
        transport=httpx2.HTTPTransport(limits=limits),  # bypasses any proxy, whose time would count against the peer
    )


def _text_of(chunk: dict[str, Any]) -> str:
    """The new text in a chunk of a completion or of a chat."""
    text = ""
    for choice in chunk.get("choices") or []:
        delta = choice.get("delta") or {}
        text += choice.get("text") or delta.get("content") or ""
    return text


def _sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.perf_counter(), 0))


class TransformersPeer(Peer):
    """Runs transformers' `generate` on the same weights and tokens, in batches of the requests that have arrived."""

    def __init__(self, name: str, config: Config, target: Model) -> None:
        super().__init__(name, config)
        try:
            import torch
            import transformers
        except ImportError as error:
            raise InputError(f"--peer transformers needs the package {error.name}") from None
        self._torch = torch
        self._info = target.info
        self._input_processor = InputProcessor(target.info, config, _ANY_CONTEXT)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            target.info.name, revision=target.info.commit, dtype=target.decoder.dtype.name
        )
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu")

    def _serve(
        self,
        prompts: Sequence[Prompt],
        later_turns: Sequence[Sequence[str]],
        settings: list[SamplingParams],
        concurrency: int,
        due: Sequence[float] | None,
    ) -> list[list[Span]]:
        if len({params.model_copy(update={"seed": None}) for params in settings}) > 1:
            raise InputError("--peer transformers needs the same sampling settings for every prompt")
        conversations: list[list[Span]] = []
        while len(conversations) < len(prompts):
            done = len(conversations)
            room = min(concurrency, len(prompts) - done)
            if due:
                _sleep_until(due[done])
                now = time.perf_counter()
                arrivals = [moment for moment in due[done : done + room] if moment <= now]
            else:
                arrivals = [time.perf_counter()] * room
            batch = slice(done, done + len(arrivals))
            conversations += self._converse(prompts[batch], later_turns[batch], settings[0], arrivals)
        return conversations

    def _converse(
        self, prompts: Sequence[Prompt], later: Sequence[Sequence[str]], params: SamplingParams, arrivals: list[float]
    ) -> list[list[Span]]:
        """Run one batch's conversations to their ends, a turn of each at a time."""
        turns = [[span] for span in self._generate(prompts, params, arrivals)]
        while going_on := [place for place, spans in enumerate(turns) if len(spans) <= len(later[place])]:
            batch = [next_turn(prompts[i], later[i], [span.text for span in turns[i]]) for i in going_on]
            spans = self._generate(batch, params, [turns[place][-1].end for place in going_on])
            for place, span in zip(going_on, spans, strict=True):
                turns[place].append(span)
        return turns

    def _generate(self, batch: Sequence[Prompt], params: SamplingParams, arrivals: list[float]) -> list[Span]:
        prompts = [self._input_processor.encode(prompt) for prompt in batch]
        stop_ids = list(params.stop_token_ids)
        if not params.ignore_eos:
            stop_ids += self._input_processor.eos_ids
        options = _generation_options(params, stop_ids)
        width = max(map(len, prompts))
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts]
        tokens = self._torch.tensor(padded).to(self._model.device)
        step_times = []

        def note_time(texts: Any, *_: Any, **__: Any) -> Any:
            """A stopping criterion that stops nothing. transformers calls it after each step."""
            step_times.append(time.perf_counter())
            return texts[:, 0] < 0

        outputs = self._model.generate(
            tokens.clamp(0), attention_mask=tokens >= 0, stopping_criteria=[note_time], **options
        )
        tokenizer = self._info.tokenizer
        spans = []
        for arrival, output in zip(arrivals, outputs[:, width:].tolist(), strict=True):
            end = next((place for place, token in enumerate(output) if token in stop_ids), len(output))
            count = min(end + 1, len(output))  # a stop token counts, though the text leaves it out
            text = tokenizer.decode(output[:end]) if tokenizer else ""
            spans.append(Span(arrival, step_times[0], step_times[count - 1], count, text))
        return spans


def _generation_options(params: SamplingParams, stop_ids: list[int]) -> dict[str, Any]:
    """Our sampling settings, as transformers' `generate` takes them."""
    changed = params.model_dump(exclude_defaults=True)
    for key in ("presence_penalty", "frequency_penalty", "stop", "logit_bias", "structured_outputs", "prompt_logprobs"):
        if key in changed:
            raise InputError(f"--peer transformers has no sampling.{key}")
    options: dict[str, Any] = {
        "do_sample": params.temperature > 0,
        "repetition_penalty": params.repetition_penalty,
        "max_new_tokens": params.max_tokens,
        "min_new_tokens": min(params.min_tokens, params.max_tokens) or None,
        "eos_token_id": stop_ids or None,
        "pad_token_id": 0,
    }
    if params.temperature > 0:
        options |= params.model_dump(include={"temperature", "top_k", "top_p", "min_p"})
    return options
