"""Turns a caller's prompt and settings into a request."""

import functools
import itertools
import numbers
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from forest_jax.config.sections import Config, SamplingParams
from forest_jax.engine.detokenizer import Detokenizer
from forest_jax.engine.request import Constraint, Request, Update
from forest_jax.engine.structured.compiler import Grammar, GrammarCompiler
from forest_jax.errors import InputError
from forest_jax.forest.batch import MAX_BANNED_STOPS
from forest_jax.models.model import ModelInfo
from forest_jax.models.tokenization.chat_format import ChatFormat
from forest_jax.models.tokenization.chat_template import Messages, check_syntax
from forest_jax.models.tokenization.tokenizer import Tokenizer
from forest_jax.parsers import OutputFormat, output_format
from forest_jax.text_files import read_text

Prompt = str | Messages | Sequence[int]

_ALWAYS_TOKENIZED = 100_000  # characters


@dataclass(frozen=True)
class InputProcessor:
    """Makes requests for one model and config."""

    model: ModelInfo
    config: Config
    max_context: int
    _serial: Iterator[int] = field(default_factory=itertools.count)

    def __post_init__(self) -> None:
        """Refuse a wrong choice of template or parser now, and not with every request."""
        if self._chosen_template is not None:
            check_syntax(self._chosen_template)
        if {self.config.chat.tool_parser, self.config.chat.reasoning_parser} != {"auto"}:
            _ = self.output_format

    def request(
        self,
        index: int,
        prompt: Prompt,
        own: SamplingParams | None,
        outbox: deque[Update],
        constraint: Constraint | None = None,
    ) -> Request:
        """Make a request. If the prompt cannot be served, the request has failed already, and disturbs no other."""
        if not (constraint is None or callable(constraint)):
            raise InputError(f"constraint must be a function, not {type(constraint).__name__}")
        params = self.settings(own)
        tokens: list[int] = []
        grammar = None
        try:
            tokens = self.encode(prompt)
            self._check_at_once(tokens, params)
            grammar = self.grammar(tokens, params)
            problem = None
        except InputError as error:
            problem = str(error)
        request = Request(
            index=index,
            tokens=tokens,
            params=params,
            seed=self._seed(own.seed if own else None, index),
            limit=min(len(tokens) + params.max_tokens, self.max_context),
            stop_ids=self._stop_ids(params),
            detokenizer=self._detokenizer(tokens, params),
            outbox=outbox,
            constraint=constraint,
            grammar=grammar,
        )
        if problem:
            request.finish("error", problem)
        else:
            request.end_if_scored()  # one token has no score
        if request.finished:
            request.publish()
        return request

    def settings(self, own: SamplingParams | None) -> SamplingParams:
        """Return the config's sampling settings, overridden by those that a request sets."""
        return self.config.sampling.model_copy(
            update={key: getattr(own, key) for key in own.model_fields_set} if own else {}
        )

    @functools.cached_property
    def _chosen_template(self) -> str | None:
        """The text of the template that the config asks for, if it asks for one."""
        chat = self.config.chat
        if not (chat.template_file or chat.template_name):
            return None
        if self.model.tokenizer is None:
            raise InputError(f"{self.model.name} has no tokenizer, so it cannot use a chat template")
        if chat.template_file:
            return read_text(Path(chat.template_file).expanduser())
        return self.model.tokenizer.template_for({}, chat.template_name)

    @functools.cached_property
    def chat_format(self) -> ChatFormat | None:
        """What text prompts are put in: the config's template, or else the model's if it has one."""
        tokenizer = self.model.tokenizer
        if tokenizer is None:
            return None
        template = tokenizer.chat_template if self._chosen_template is None else self._chosen_template
        return None if template is None else tokenizer.chat_format(template)

    @functools.cached_property
    def output_format(self) -> OutputFormat:
        """How the model writes its reasoning and its tool calls."""
        chat = self.config.chat
        return output_format(self.model.tokenizer, self.chat_format, chat.tool_parser, chat.reasoning_parser)

    @functools.cached_property
    def eos_ids(self) -> frozenset[int]:
        """The model's end-of-sequence tokens, and the one that ends a turn in a template that the user brought."""
        brought = self.chat_format if self.config.chat.template_file else None
        if brought is None or brought.end_of_turn is None:
            return self.model.eos_ids
        return self.model.eos_ids | {brought.end_of_turn}

    def _detokenizer(self, prompt: list[int], params: SamplingParams) -> Detokenizer:
        tokenizer = self.model.tokenizer
        if tokenizer is None:
            return Detokenizer(lambda ids: "", params.stop)
        special = tokenizer.special_ids if params.stop else {}
        spellings = {index: name for name, index in special.items() if any(name in stop for stop in params.stop)}
        outputs = params.structured_outputs
        # A form counts a space at the start. The grammar of tools, which binds reasoning too, leaves such text free.
        counts_spaces = outputs is not None and not (outputs.grammar and outputs.enable_in_reasoning)
        keeps_space = tokenizer.mid_text and (counts_spaces or self._ends_in_text(prompt, tokenizer))
        context = tokenizer.mid_text if keeps_space else ()
        return Detokenizer(
            tokenizer.decode, params.stop, spellings, context, tokenizer.added_widths, min_tokens=params.min_tokens
        )

    def _ends_in_text(self, prompt: list[int], tokenizer: Tokenizer) -> bool:
        """Whether the output goes on with the prompt's own text, and so keeps a space at its start."""
        if not prompt or prompt[-1] in tokenizer.special_ids.values():
            return False
        return not (self.chat_format and self.chat_format.awaits_answer(prompt))

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        """Special tokens never reach the text, so a stop string that is one stops by its id."""
        special = self.model.tokenizer.special_ids if self.model.tokenizer else {}
        named = [special[stop] for stop in params.stop if stop in special]
        eos_ids = () if params.ignore_eos else self.eos_ids
        return frozenset([*params.stop_token_ids, *named, *eos_ids])

    def _seed(self, own: int | None, index: int) -> tuple[int, int]:
        if own is None:
            seed = self.config.sampling.seed or 0
            key = [index]
        else:
            seed = own
            key = []
        if self.config.drafter.draws:
            # Other requests' draws decide which of this one's are verified, so no two may have the same.
            key.append(next(self._serial))
        first, second = np.random.SeedSequence(seed, spawn_key=key).generate_state(2).tolist()
        return first, second

    def encode(self, prompt: Any, variables: Mapping[str, Any] | None = None, *, is_raw: bool = False) -> list[int]:
        """Return the tokens that the target reads. `variables` go to the chat template, over the config's."""
        parts: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(parts, str | list | tuple | range):
            raise InputError(f"a prompt is text, a list of messages or of token ids, not {type(prompt).__name__}")
        if not isinstance(parts, str) and all(issubclass(kind, numbers.Integral) for kind in set(map(type, parts))):
            return list(map(int, parts))
        tokenizer = self.model.tokenizer
        chat = self.config.chat
        if tokenizer is None:
            raise InputError(f"{self.model.name} has no tokenizer, so it takes only token ids")
        if isinstance(parts, str):
            self._check_length(len(parts), tokenizer)
            has_template = self._chosen_template or tokenizer.templates
            if is_raw or not chat.template or not has_template:
                return tokenizer.encode(parts)
            parts = [{"role": "user", "content": parts}]
        if not all(isinstance(part, Mapping) and "role" in part for part in parts):
            raise InputError("a prompt that is a list must hold either token ids, or messages with a role and content")
        self._check_length(sum(map(_content_length, parts)), tokenizer)
        variables = {**chat.variables, **(variables or {})}
        template = tokenizer.template_for(variables) if self._chosen_template is None else self._chosen_template
        return tokenizer.chat_format(template).encode(parts, variables, parse_special_tokens=chat.parse_special_tokens)

    def _check_length(self, characters: int, tokenizer: Tokenizer) -> None:
        """Refuse a huge text without the time and memory that tokenizing it would take."""
        if characters > max(self.max_context * tokenizer.longest, _ALWAYS_TOKENIZED):
            raise InputError(
                f"the prompt has {characters} characters, too many for engine.max_context={self.max_context}"
            )

    def check(self, tokens: list[int], params: SamplingParams) -> None:
        """Refuse what cannot be served. This waits for the grammar, if there is one."""
        self._check_at_once(tokens, params)
        if grammar := self.grammar(tokens, params):
            grammar.result()

    def grammar(self, tokens: list[int], params: SamplingParams) -> Future[Grammar] | None:
        """Begin to compile the grammar of the output after this prompt, if the settings ask for one."""
        outputs = params.structured_outputs
        if outputs is None:
            return None
        before_answer = None if outputs.enable_in_reasoning else self.output_format.before_answer(tokens)
        return self._grammars.compile(outputs, before_answer, params.cache_salt)

    @functools.cached_property
    def _grammars(self) -> GrammarCompiler:
        if self.model.tokenizer is None:
            raise InputError(f"structured_outputs: {self.model.name} has no tokenizer, which they need")
        return GrammarCompiler(self.model.tokenizer, self.model.vocab_size)

    def _check_at_once(self, tokens: list[int], params: SamplingParams) -> None:
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) + min(params.max_tokens, 1) > self.max_context:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, which leaves no room in engine.max_context={self.max_context}"
            )
        size = self.model.architecture.vocab_size
        for kind, ids in (("prompt", tokens), ("stop", params.stop_token_ids), ("logit_bias", params.logit_bias)):
            if outside := [token for token in ids if not 0 <= token < size]:
                raise InputError(f"{kind} token id {outside[0]} is outside the vocabulary of {size}")
        if params.stop and self.model.tokenizer is None:
            raise InputError(f"{self.model.name} has no tokenizer, so it cannot look for stop strings")
        if params.min_tokens:
            self._check_min_tokens(len(tokens), params)

    def _check_min_tokens(self, prompt_length: int, params: SamplingParams) -> None:
        wanted = f"min_tokens: {params.min_tokens}"
        if params.min_tokens > params.max_tokens:
            raise InputError(f"{wanted} is above max_tokens={params.max_tokens}; set a max_tokens of at least as many")
        if prompt_length + params.min_tokens > self.max_context:
            raise InputError(
                f"{wanted} does not fit after {prompt_length} prompt tokens in engine.max_context={self.max_context}"
            )
        if (stops := len(self._stop_ids(params))) > MAX_BANNED_STOPS:
            raise InputError(f"{wanted} can ban at most {MAX_BANNED_STOPS} stop tokens, and the request has {stops}")


def _content_length(message: Mapping[str, Any]) -> int:
    """The characters of a content, which OpenAI's protocol also writes as a list of parts."""
    match content := message.get("content"):
        case str() | None:
            return len(content or "")
        case list() | tuple() if all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
            return sum(len(part["text"]) + 1 for part in content)
    raise InputError(f"a message's content must be text, or a list of text parts, not {content!r:.60}")
