"""What each POST route does with its body before the engine sees it. All of it runs off the event loop."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from forest_jax.config.sections import SamplingParams
from forest_jax.engine.input_processor import InputProcessor
from forest_jax.errors import InputError
from forest_jax.models.tokenization.tokenizer import Tokenizer
from forest_jax.parsers import OutputParser
from forest_jax.serving.answers import Answer, ChatAnswer, CompletionAnswer
from forest_jax.serving.calls import Refusal
from forest_jax.serving.json_text import read_object, write
from forest_jax.serving.logprobs import Speller, Vocabulary
from forest_jax.serving.prompts import PromptReader
from forest_jax.serving.protocol import (
    ChatBody,
    CompletionBody,
    Conversation,
    DetokenizeBody,
    TokenizeChat,
    TokenizeText,
    read_body,
    read_generation,
)
from forest_jax.serving.responses.answer import ResponsesAnswer
from forest_jax.serving.responses.body import ResponsesBody

_MOST_PROMPT_LOGPROBS = 1 << 22  # of all of a call's choices, alternatives included


class Job(NamedTuple):
    """A checked call: the prompt and the settings of each choice, what begins their grammars, and the answer."""

    choices: list[tuple[list[int], SamplingParams]]
    begin_grammars: Callable[[], list[Future[Any]]] | None
    answer: Answer
    stream: bool
    has_tools: bool = False  # whether its grammar was made from its tools

    async def compile(self) -> None:
        """Compile the grammars, and refuse one that cannot be enforced."""
        if self.begin_grammars is None:
            return
        try:
            for grammar in await asyncio.to_thread(self.begin_grammars):
                await asyncio.shield(asyncio.wrap_future(grammar))  # other calls may wait for the same one
        except InputError as error:
            problem = str(error)
            if self.has_tools:
                problem = f"tools: {problem.removeprefix('structured_outputs.grammar: ')}"
            raise InputError(problem) from None


class Handlers:
    """Reads the bodies for one served model. Threads may share it."""

    def __init__(self, model: str, inputs: InputProcessor, tokenizer: Tokenizer, most_choices: int) -> None:
        self._model = model
        self._inputs = inputs
        self._most_choices = most_choices
        self._reader = PromptReader(inputs, tokenizer)
        self._vocabulary = Vocabulary(tokenizer)

    def check_model(self, name: str | None) -> None:
        """Refuse a call for another model. The name may leave out its organisation."""
        if name not in (None, self._model, self._model.rpartition("/")[2]):
            raise Refusal(404, f"the model {name!r:.100} is not served; {self._model!r} is", "model_not_found", "model")

    def completions(self, content: bytes) -> Job:
        """Read a call of `/v1/completions`."""
        body, own = read_generation(CompletionBody, content)
        self.check_model(body.model)
        self._check_count(body.n * len(body.prompts))
        params = own
        shown = self._inputs.settings(own)
        if body.echo:
            shown = shown.model_copy(update={"prompt_logprobs": body.prompt_logprobs})
            if shown.logprobs is not None:
                params = own.model_copy(update={"prompt_logprobs": max(shown.logprobs, body.prompt_logprobs or 0)})

        prompts = []
        for prompt in body.prompts:
            prompts.append(self._reader.prompt(prompt, add_special_tokens=body.add_special_tokens))
            self._check(prompts[-1], params)
        echoes = [p if isinstance(p, str) else self._reader.text(p) for p in body.prompts] if body.echo else None
        speller = Speller(self._vocabulary, body.return_tokens_as_token_ids)
        answer = CompletionAnswer(self._model, body, speller, prompts, shown, echoes)
        return self._job(prompts, params, body.n, answer, body.stream)

    def chat(self, content: bytes) -> Job:
        """Read a call of `/v1/chat/completions`."""
        body, own = read_generation(ChatBody, content)
        self.check_model(body.model)
        self._check_count(body.n)
        prompt, params, parsers = self._converse(body, own, body.n)
        speller = Speller(self._vocabulary, body.return_tokens_as_token_ids)
        answer = ChatAnswer(self._model, body, speller, prompt, self._inputs.settings(own), parsers)
        job = self._job([prompt], params, body.n, answer, body.stream)
        return job._replace(has_tools=params is not own)

    def responses(self, content: bytes) -> Job:
        """Read a call of `/v1/responses`."""
        body, own = read_generation(ResponsesBody, content)
        self.check_model(body.model)
        prompt, params, (parser,) = self._converse(body.conversation(), own, 1)
        answer = ResponsesAnswer(self._model, body, Speller(self._vocabulary), self._inputs.settings(own), parser)
        job = self._job([prompt], params, 1, answer, body.stream)
        return job._replace(has_tools=params is not own)

    def tokenize(self, content: bytes) -> bytes:
        """Answer `/tokenize` with the tokens that the same prompt or messages have in a completion."""
        given = read_object(content)
        body = read_body(TokenizeChat, given) if "messages" in given else read_body(TokenizeText, given)
        self.check_model(body.model)
        if isinstance(body, TokenizeChat):
            tokens, _ = self._reader.conversation(body)
        else:
            tokens = self._reader.prompt(body.prompt, add_special_tokens=body.add_special_tokens)
        names = map(self._vocabulary.spell, tokens) if body.return_token_strs else None
        context = self._inputs.max_context
        return write({"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": names})

    def detokenize(self, content: bytes) -> bytes:
        """Answer `/detokenize`."""
        body = read_body(DetokenizeBody, read_object(content))
        self.check_model(body.model)
        return write({"prompt": self._reader.text(body.tokens)})

    def _converse(
        self, chat: Conversation, own: SamplingParams, n: int
    ) -> tuple[list[int], SamplingParams, list[OutputParser]]:
        """Return a conversation's tokens, its settings with the grammar that its tools need, and `n` parsers."""
        prompt, use = self._reader.conversation(chat)
        output_format = self._inputs.output_format
        asked = self._inputs.settings(own).structured_outputs
        form = output_format.structured_outputs(prompt, use, asked)
        params = own if form is asked else own.model_copy(update={"structured_outputs": form})
        self._check(prompt, params)
        return prompt, params, [output_format.parser(prompt, use, asked) for _ in range(n)]

    def _check(self, prompt: list[int], params: SamplingParams) -> None:
        """Check all but the grammar, whose compiling must not hold a thread that every call needs."""
        self._inputs.check(prompt, self._inputs.settings(params).model_copy(update={"structured_outputs": None}))

    def _check_count(self, count: int) -> None:
        if count > self._most_choices:
            raise InputError(f"n: this call has {count} choices, and the server holds at most {self._most_choices}")

    def _job(self, prompts: Sequence[list[int]], params: SamplingParams, n: int, answer: Answer, stream: bool) -> Job:
        settings = self._inputs.settings(params)
        alternatives = settings.prompt_logprobs
        if alternatives is not None and n * sum(map(len, prompts)) * (alternatives + 1) > _MOST_PROMPT_LOGPROBS:
            raise InputError(f"the prompts of one call may have at most {_MOST_PROMPT_LOGPROBS} log probabilities")

        def begin_grammars() -> list[Future[Any]]:
            return [grammar for prompt in prompts if (grammar := self._inputs.grammar(prompt, settings))]

        seeded = [params.model_copy(update={"seed": seed}) for seed in _seeds(params.seed, n)]
        choices = [(prompt, own) for prompt in prompts for own in seeded]
        return Job(choices, begin_grammars if settings.structured_outputs else None, answer, stream)


def _seeds(given: int | None, n: int) -> list[int]:
    """The first choice keeps the call's seed, so that it equals the library's answer."""
    first = secrets.randbits(64) if given is None else given
    sequences = [np.random.SeedSequence(first, spawn_key=[choice]) for choice in range(1, n)]
    return [first, *(sequence.generate_state(1, np.uint64).item() for sequence in sequences)]
