"""The settings of a run. docs/configuration.md describes each key."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forest_jax.config.drafter import DrafterConfig, NoDrafter
from forest_jax.config.revision import Revision
from forest_jax.config.schema import AUTO, INT32_MAX, Section, refusal
from forest_jax.config.structured import OTHER_SPELLINGS, StructuredOutputs, in_our_spelling
from forest_jax.config.training import TrainingConfig as TrainingConfig
from pallas_kernels.tree_attention.backends import AttentionBackend, Backend
from pallas_kernels.tree_scan.backends import ScanBackend

MAX_LOGPROBS = 20  # the most alternatives that are reported for a token
MAX_BIASES = 300  # tokens in a request's `logit_bias`

DType = Literal["auto", "bfloat16", "float16", "float32"]
Quantization = Literal["int8", "int4", "fp8"]
KVDType = Literal["auto", "int8"]
MatmulBackend = Literal["native", "xla"]


def _as_list(value: Any) -> Any:
    if value is None:
        return ()
    return [value] if isinstance(value, str | int) else value


def _hashable(value: Any) -> Hashable:
    if isinstance(value, Section | Mapping):
        return frozenset((key, _hashable(item)) for key, item in dict(value).items())
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


_ONE_OR_MANY = BeforeValidator(_as_list)
_Texts = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _ONE_OR_MANY]
_TokenIds = Annotated[tuple[Annotated[int, Field(ge=0)], ...], _ONE_OR_MANY]
_Biases = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
_AutoSize = Annotated[Annotated[int, Field(ge=1, le=INT32_MAX)] | None, AUTO]


class SamplingParams(Section):
    """How one request is decoded. What is left unset follows the `sampling` section of the engine's config.

    Attributes:
        temperature: 0 is greedy.
        top_k: keep this many of the likeliest tokens; 0 keeps all.
        top_p: keep the fewest likeliest tokens that reach this probability.
        min_p: keep the tokens that are at least this likely, relative to the best.
        repetition_penalty: divides the positive, and multiplies the negative, logits of tokens in prompt or output.
        presence_penalty: subtracted from the logits of tokens in the output.
        frequency_penalty: subtracted once for each time that the token is in the output.
        seed: the same seed gives the same tokens. If unset, it derives from the config's seed and the prompt's index.
        max_tokens: the most tokens to generate. It may be 0 with `prompt_logprobs`.
        stop: strings that end the text, and are left out of it.
        stop_token_ids: tokens that end it, besides the model's end-of-sequence tokens.
        ignore_eos: go on past the model's end-of-sequence tokens.
        logprobs: report each token's log probability, and those of this many likeliest tokens.
        prompt_logprobs: the same for each token of the prompt but the first.
        logit_bias: added to the logits of these token ids, before the penalties.
        min_tokens: no stop token is picked, and no stop string ends the text, before this many tokens.
        structured_outputs: the form that the answer must have. It is also spelt `response_format`, as OpenAI does.
        cache_salt: requests with different salts share neither cached prefixes nor what retrieval has learnt.
    """

    temperature: float = Field(default=0, ge=0, le=1e6)
    top_k: int = Field(default=0, ge=0, le=INT32_MAX)
    top_p: float = Field(default=1, gt=0, le=1)
    min_p: float = Field(default=0, ge=0, le=1)
    repetition_penalty: float = Field(default=1, ge=1e-6, le=1e6)
    presence_penalty: float = Field(default=0, ge=-1e6, le=1e6)
    frequency_penalty: float = Field(default=0, ge=-1e6, le=1e6)
    seed: int | None = Field(default=None, ge=0)
    max_tokens: int = Field(default=128, ge=0)
    stop: _Texts = ()
    stop_token_ids: _TokenIds = ()
    ignore_eos: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    logit_bias: _Biases = Field(default_factory=dict)
    min_tokens: int = Field(default=0, ge=0, le=INT32_MAX)
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        if isinstance(biases := given.get("logit_bias"), Mapping) and len(biases) > MAX_BIASES:
            raise refusal("logit_bias", f"has {len(biases)} tokens, and the limit is {MAX_BIASES}")
        return in_our_spelling(given)

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise refusal("max_tokens", "must be at least 1, unless prompt_logprobs is set")
        return self

    def __hash__(self) -> int:
        return hash(_hashable(self))


SAMPLING_KEYS = frozenset([*SamplingParams.model_fields, *OTHER_SPELLINGS])


class TargetConfig(Section):
    """The model whose output is wanted."""

    model: str = Field(min_length=1)
    revision: Revision = None
    dtype: DType = "auto"
    quantization: Quantization | None = None


class ForestConfig(Section):
    """How candidates are chosen."""

    budget: Annotated[Annotated[int, Field(ge=0, le=8192)] | None, AUTO] = None
    shared: bool = True
    branching: bool = True
    threshold: float = Field(default=0, ge=0, le=1)


class EngineConfig(Section):
    """Sizes and kernels. Only `kv_dtype` changes the tokens."""

    max_concurrency: int = Field(default=1, ge=1, le=4096)
    max_context: _AutoSize = None
    page_size: int = Field(default=64, ge=1, le=4096)
    pages: _AutoSize = None
    window_pages: _AutoSize = None
    prefill_chunk: Annotated[Annotated[int, Field(ge=1, le=65536)] | None, AUTO] = None
    prefix_cache: Annotated[bool | None, AUTO] = None
    saved_states: int = Field(default=8, ge=1, le=65536)
    attention: Literal["auto", AttentionBackend] = "auto"
    matmul: Literal["auto", MatmulBackend] = "auto"
    scan: Literal["auto", ScanBackend] = "auto"
    experts: Literal["auto", Backend] = "auto"
    quantized: Literal["auto", Backend] = "auto"
    kv_dtype: KVDType = "auto"
    compilation_cache: bool = True
    async_scheduling: bool = True
    warm_up_all: bool = False

    @property
    def kernels(self) -> dict[str, str]:
        """The back end that is asked for, by key."""
        return self.model_dump(include={"attention", "matmul", "scan", "experts", "quantized"})


class MeshConfig(Section):
    """The devices to spread over."""

    data: int = Field(default=1, ge=1, le=65536)
    tensor: int = Field(default=1, ge=1, le=65536)
    hosts: int = Field(default=1, ge=1, le=65536)
    coordinator: str | None = None
    host: int | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _hosts_agree(self) -> Self:
        if self.coordinator is not None:
            address = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", self.coordinator)
            if not address or not 0 < int(address[1]) < 65536:
                raise refusal("coordinator", f"must be host:port, not {self.coordinator!r:.60}")
            if self.hosts == 1:
                raise refusal("coordinator", "needs mesh.hosts above 1")
        if (self.coordinator is None) != (self.host is None):
            raise refusal("host", "and mesh.coordinator go together")
        if self.host is not None and self.host >= self.hosts:
            raise refusal("host", f"must be below mesh.hosts={self.hosts}, not {self.host}")
        if self.data * self.tensor % self.hosts:
            raise refusal("hosts", f"{self.hosts} cannot share the {self.data}x{self.tensor} devices of the mesh")
        return self


class ChatConfig(Section):
    """How prompts become tokens."""

    template: bool = True
    template_file: str | None = Field(default=None, min_length=1)
    template_name: str | None = Field(default=None, min_length=1)
    variables: dict[str, Any] = Field(default_factory=dict)
    parse_special_tokens: bool = False
    tool_parser: str = "auto"
    reasoning_parser: str = "auto"

    @model_validator(mode="after")
    def _has_one_template(self) -> Self:
        if self.template_file and self.template_name:
            raise refusal("template_name", "cannot go with chat.template_file")
        if self.template_file and Path(self.template_file).is_fifo():
            raise refusal("template_file", "is read more than once, so it must be a file and not a pipe")
        return self


class PluginsConfig(Section):
    """The part of a config that is read first, since its plugins add to what the rest may say."""

    plugins: _Texts = ()


class Config(PluginsConfig):
    """A whole run."""

    version: Literal[1] = 1
    method: str | None = None
    target: TargetConfig | None = None
    drafter: DrafterConfig = NoDrafter()
    forest: ForestConfig = ForestConfig()
    sampling: SamplingParams = SamplingParams()
    engine: EngineConfig = EngineConfig()
    mesh: MeshConfig = MeshConfig()
    chat: ChatConfig = ChatConfig()
    training: TrainingConfig = TrainingConfig()
