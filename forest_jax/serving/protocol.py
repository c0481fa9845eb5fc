"""The bodies that the server takes. An option is honoured, or refused by name."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, model_validator

from forest_jax.config.schema import Section, parse, refusal
from forest_jax.config.sections import MAX_LOGPROBS, SAMPLING_KEYS, SamplingParams
from forest_jax.errors import InputError, nearest
from forest_jax.serving.json_text import SCHEMA_KEYS, Json, is_larger, read_object, without_nulls

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_MOST_STOPS = 32
_LONGEST_STOP = 256
_LONGEST_ROLE = 256

# Validation takes time and memory for each item, so an option is measured first, in characters and items.
_LARGEST_OPTION = 1 << 15
_LARGEST_FORM = 1 << 20  # the readers of schemas, grammars and tools have tighter limits of their own
_FORM_KEYS = SCHEMA_KEYS | {"tool_choice", "guided_regex", "guided_choice", "guided_grammar"}
_PROMPT_KEYS = {"prompt", "messages", "input", "instructions", "chat_template_kwargs", "documents", "tokens"}

# Options that do not change the answer, with their types. They are taken, and nothing is kept of them.
_LABELS: dict[str, type] = {
    "client_metadata": dict,
    "metadata": dict,
    "prompt_cache_key": str,
    "prompt_cache_options": dict,
    "prompt_cache_retention": str,
    "safety_identifier": str,
    "service_tier": str,
    "store": bool,
    "user": str,
}
_TYPE_NAMES = {dict: "an object", str: "a string", bool: "true or false"}

# Options that a route may lack, with the values that ask for nothing. Many clients send those unasked.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "prediction": (),
    "priority": (0,),
    "reasoning_effort": (),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


class Part(Section):
    """An object in a body. A key whose value is null counts as left out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return without_nulls(given) if isinstance(given, dict) else given


class Body(Section):
    """What every route takes."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = _UNSUPPORTED
    hints: ClassVar[Mapping[str, str]] = {}  # what to do instead of an unsupported option

    model: str | None = None


class StreamOptions(Part):
    """What a stream holds besides the text."""

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # only allows padding, of which there is none


class Generation(Body):
    """What the routes that generate take, besides the sampling keys."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self, given: Json) -> Json:
        """Return the call's sampling keys, with those that this route spells in its own way."""
        return given


class Choices(Generation):
    """What both completion routes take."""

    n: int = Field(default=1, ge=1, le=128)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="after")
    def _streams_usage(self) -> Self:
        if self.stream_options.include_usage and not self.stream:
            raise refusal("stream_options", "needs stream to be true")
        return self

    def sampling(self, given: Json) -> Json:
        return with_limit(given, "max_completion_tokens", self.max_completion_tokens)


class Conversation(Body):
    """What the chat template makes a prompt of. The tools are checked by `read_tools`."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = _UNSUPPORTED | {"add_special_tokens": (False,)}

    messages: Any
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    documents: Any = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @model_validator(mode="after")
    def _has_messages(self) -> Self:
        if not (isinstance(self.messages, list) and self.messages):
            raise refusal("messages", "must be a list of at least one message")
        for place, message in enumerate(self.messages):
            if not _is_message(message):
                raise refusal("messages", f"each needs a role and content, and messages[{place}] lacks one")
            if len(message["role"]) > _LONGEST_ROLE:
                raise refusal("messages", f"the role of messages[{place}] is longer than {_LONGEST_ROLE} characters")
        return self

    @property
    def variables(self) -> Json:
        """What the chat template gets, but for the tools. The body's own keys go over `chat_template_kwargs`."""
        own = ("add_generation_prompt", "continue_final_message", "documents", "reasoning_effort")
        # An effort goes over a config that turns thinking on or off.
        thinking = {} if self.reasoning_effort is None else {"enable_thinking": self.reasoning_effort != "none"}
        return thinking | self.chat_template_kwargs | without_nulls({key: getattr(self, key) for key in own})


class ChatBody(Conversation, Choices):
    """The body of `/v1/chat/completions`."""

    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    include_reasoning: bool = True

    def sampling(self, given: Json) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs: needs logprobs to be true")
        return super().sampling(given) | {"logprobs": self.top_logprobs if self.logprobs else None}


class CompletionBody(Choices):
    """The body of `/v1/completions`."""

    prompt: Any
    echo: bool = False
    add_special_tokens: bool = True
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    @property
    def prompts(self) -> list[Any]:
        """What was sent as one prompt, or as several."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if several else [self.prompt]

    def sampling(self, given: Json) -> Json:
        given = super().sampling(given)
        if self.prompt_logprobs is not None:
            return given | {"prompt_logprobs": self.prompt_logprobs}
        if self.echo and given.get("max_tokens") == 0:  # the engine takes no request that asks for nothing
            return given | {"prompt_logprobs": 0}
        return given


class TokenizeText(Body):
    """The body of `/tokenize`, with a prompt."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation):
    """The body of `/tokenize`, with messages."""

    return_token_strs: bool = False


class DetokenizeBody(Body):
    """The body of `/detokenize`."""

    tokens: Any


AnyBody = TypeVar("AnyBody", bound=Body)
AnyGeneration = TypeVar("AnyGeneration", bound=Generation)


def read_generation(kind: type[AnyGeneration], content: bytes) -> tuple[AnyGeneration, SamplingParams]:
    """Read and check a body that has sampling keys. An `InputError`'s message begins with the option that is wrong."""
    given = read_object(content)
    body = read_body(kind, given, SAMPLING_KEYS)
    sampling = {key: value for key, value in given.items() if key in SAMPLING_KEYS and key not in kind.model_fields}
    return body, _sampling_params(body.sampling(sampling))


def read_body(kind: type[AnyBody], given: Json, other_keys: frozenset[str] = frozenset()) -> AnyBody:
    """Check a body, which may also have `other_keys`."""
    known = other_keys | kind.model_fields.keys()
    for key, value in given.items():
        if key in known:
            _check_size(key, value)
        elif key in _LABELS:
            if not isinstance(value, _LABELS[key]):
                raise InputError(f"{key}: must be {_TYPE_NAMES[_LABELS[key]]}")
        elif key not in kind.unsupported:
            raise InputError(f"{key:.100}: is not supported by this server; {nearest(key[:100], known)}")
        elif value not in kind.unsupported[key]:
            hint = f"; {kind.hints[key]}" if key in kind.hints else ""
            raise InputError(f"{key}: is not supported by this server{hint}")
    return parse(kind, {key: value for key, value in given.items() if key in kind.model_fields})


def with_limit(sampling: Json, key: str, limit: int | None) -> Json:
    """Return sampling keys with `max_tokens`, which the body calls `key`."""
    if limit is None:
        return sampling
    if sampling.get("max_tokens", limit) != limit:
        raise InputError(f"{key}: differs from max_tokens; send one of them")
    return sampling | {"max_tokens": limit}


def _check_size(key: str, value: Any) -> None:
    if key == "stop":
        stops = value if isinstance(value, list) else [value]
        if len(stops) > _MOST_STOPS or any(is_larger(stop, _LONGEST_STOP) for stop in stops):
            raise InputError(f"stop: at most {_MOST_STOPS} strings, of up to {_LONGEST_STOP} characters")
    elif key not in _PROMPT_KEYS:  # their limit follows the model's context
        limit = _LARGEST_FORM if key in _FORM_KEYS else _LARGEST_OPTION
        if is_larger(value, limit):
            raise InputError(f"{key}: has more characters and items than the limit of {limit}")


def _sampling_params(given: Json) -> SamplingParams:
    """Clients have ways to say "off" and "greedy" that the library does not take."""
    sampling = dict(given)
    if sampling.get("top_k") == -1:
        sampling["top_k"] = 0
    if type(sampling.get("seed")) is int and sampling["seed"] < 0:
        sampling["seed"] %= 2**64
    if isinstance(stop := sampling.get("stop"), str | list):
        sampling["stop"] = [text for text in ([stop] if isinstance(stop, str) else stop) if text != ""]
    if type(sampling.get("top_p")) in (int, float) and sampling["top_p"] == 0:
        return parse(SamplingParams, sampling | {"top_p": 1}).model_copy(update={"top_k": 1})
    return parse(SamplingParams, sampling)


def _is_message(message: Any) -> bool:
    """An answer that only calls tools, or that ended while it reasoned, has no content."""
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return message.get("content") is not None or any(
        message.get(key) for key in ("tool_calls", "reasoning_content", "reasoning")
    )
