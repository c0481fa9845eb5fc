"""What the routes share: the engine and its queue's limit."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from forest_jax.config.sections import SamplingParams
from forest_jax.engine.async_engine import AsyncEngine
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.errors import InputError
from forest_jax.serving.answers import Answer, ChatAnswer
from forest_jax.serving.calls import Call, Refusal
from forest_jax.serving.protocol import ChatBody, CompletionBody, Settings


@dataclass(frozen=True)
class Options:
    """The name that clients ask for, the key that `/v1` requires, and how many choices may wait for a slot."""

    model: str
    api_key: str | None = None
    max_queue: int = 256


class Service:
    """One served model."""

    def __init__(self, engine: LLMEngine, options: Options, served: AsyncEngine) -> None:
        tokenizer = engine.input_processor.model.tokenizer
        if tokenizer is None:
            raise InputError(f"{options.model} has no tokenizer, which serve needs")
        self.options = options
        self.tokenizer = tokenizer
        self.input_processor = engine.input_processor
        self.engine = served
        self.model_card = {
            "id": options.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "forest-jax",
            "max_model_len": self.input_processor.max_context,
        }
        self._most_choices = engine.core.scheduler.max_concurrency + options.max_queue
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references

    def check_model(self, name: str | None) -> None:
        """Refuse a call for another model. The name may leave out its organisation."""
        served = self.options.model
        if name not in (None, served, served.rpartition("/")[2]):
            raise Refusal(404, f"the model {name!r:.100} is not served; {served!r} is", "model_not_found", "model")

    async def start_call(
        self, body: ChatBody | CompletionBody, settings: Settings, disconnected: Callable[[], Awaitable[None]]
    ) -> Call:
        """Check a call, and submit all its choices or none."""
        self.check_model(body.model)
        count = body.n if isinstance(body, ChatBody) else body.n * len(body.prompts)
        if count > self._most_choices:
            raise InputError(f"n: this call has {count} choices, and the server holds at most {self._most_choices}")
        prompts = await asyncio.to_thread(self._encode, body, settings.params)
        if self.engine.unfinished + count > self._most_choices:
            raise Refusal(429, "the queue is full; try again soon", "queue_full")

        choices = [self.engine.submit(tokens, settings.of_choice(i)) for tokens in prompts for i in range(body.n)]
        answer_class = ChatAnswer if isinstance(body, ChatBody) else Answer
        answer = answer_class(self.options.model, self.tokenizer.token_bytes, body.n)
        call = Call(choices, answer, disconnected)
        self._tasks.add(call.task)
        call.task.add_done_callback(self._tasks.discard)
        return call

    def _encode(self, body: ChatBody | CompletionBody, params: SamplingParams) -> list[list[int]]:
        if isinstance(body, ChatBody):
            prompts = [self.input_processor.encode(body.messages, body.variables)]
        else:
            prompts = [self.input_processor.encode(prompt, is_raw=True) for prompt in body.prompts]
        for tokens in prompts:
            self.input_processor.check(tokens, self.input_processor.settings(params))
        return prompts
