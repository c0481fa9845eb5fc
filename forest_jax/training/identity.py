"""What a folder's contents follow from, in the form that its manifest keeps.

Manifests of every release must still match, so nothing here may depend on which settings exist today.
"""

import hashlib
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from forest_jax.config.drafter import DRAFTER_PATHS
from forest_jax.config.lasting import lasting_dump
from forest_jax.config.schema import Section
from forest_jax.config.sections import ChatConfig, Config, SamplingParams, TrainingConfig
from forest_jax.engine.input_processor import Prompt
from forest_jax.models.loading.hub import locate
from forest_jax.models.loading.identity import identify, identify_tensors, identify_tokenizer
from forest_jax.models.model import ModelInfo
from forest_jax.text_files import read_text
from forest_jax.training.texts import Text

# The keys that `SamplingParams` printed in release 0.1, in order.
_RELEASED_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("seed", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "logprobs"),
)
# These may change from one start to the next.
_FREE_KEYS = {"steps", "checkpoint_every", "remember_states"}


def assumed_settings() -> dict[str, Any]:
    """What a manifest means by lacking a key, which is how a run went before that key existed."""
    sections = {"sampling": _defaults(SamplingParams), "chat": _defaults(ChatConfig)}
    return _defaults(TrainingConfig) | sections | {"quantization": None, "kv_dtype": "auto", "conversations": None}


def text_settings(
    config: Config, target: ModelInfo, prompts: Sequence[Prompt], params: Sequence[SamplingParams | None]
) -> dict[str, Any]:
    """Everything that the target's answers and hidden states follow from."""
    assert config.target is not None
    assert target.files is not None
    checkpoint = target.open_weights()
    fingerprint = checkpoint.fingerprint()
    revision = config.target.revision
    # A prompt that sets a key to its default overrides the config, which the digest of the prompts does not show.
    own_keys = [sorted(own.model_fields_set) if own else [] for own in params]
    chat = config.chat.model_dump(mode="json")
    if config.chat.template_file:
        chat["template_file"] = _crc(read_text(Path(config.chat.template_file).expanduser()))
    return {
        "sampling": lasting_dump(config.sampling),
        "chat": chat,
        "target": fingerprint if revision is None else [fingerprint, revision],
        "target's files": identify(target.files),
        "target's tensors": identify_tensors(checkpoint),
        "target's tokenizer": identify_tokenizer(target),
        "dtype": config.target.dtype,
        "quantization": config.target.quantization,
        "kv_dtype": config.engine.kv_dtype,
        "prompts": _crc(f"({list(prompts)!r}, [{', '.join(map(_as_released, params))}])"),
        "prompts' settings": _crc(repr(own_keys)),
        **config.training.model_dump(mode="json", include={"invent", "openings"}),
    }


def training_settings(settings: TrainingConfig) -> dict[str, Any]:
    """The keys of `training` that a checkpoint follows from."""
    return settings.model_dump(mode="json", exclude=_FREE_KEYS)


def drafter_settings(config: Config) -> dict[str, Any]:
    """What the trees of the config's own drafter follow from. Its files count by their contents."""
    options = config.drafter.model_dump(mode="json", exclude_defaults=True, exclude={"adapt_output"})
    revision = options.pop("revision", None)
    for key in options.keys() & set(DRAFTER_PATHS):
        if key == "model":
            options[key] = identify(locate(options[key], revision))
        else:
            options[key] = zlib.crc32(Path(options[key]).expanduser().read_bytes())
    forest = config.forest.model_dump(mode="json", exclude_defaults=True)
    return {"drafter": options, "forest": forest, "max_concurrency": config.engine.max_concurrency}


def digest_answers(texts: Sequence[Text]) -> int:
    """Names generated texts, as release 0.1 printed them."""
    printed = (f"Text(tokens={text.tokens.tolist()}, prompt_length={text.answers[0].start})" for text in texts)
    return _crc(f"[{', '.join(printed)}]")


def digest_conversations(texts: Sequence[Text]) -> str | None:
    """Names ready-made texts by their tokens and their assistant's turns."""
    if not texts:
        return None
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.tokens.astype("<i4").tobytes())
        digest.update(json.dumps([(answer.start, answer.stop) for answer in text.answers]).encode())
    return digest.hexdigest()[:16]


def _as_released(params: SamplingParams | None) -> str:
    """Settings as release 0.1 printed them. A newer key is there only where it is in use."""
    if params is None:
        return "None"
    values = {key: getattr(params, key) for key in _RELEASED_SAMPLING}
    in_use = lasting_dump(params, exclude_defaults=True)
    values |= {key: in_use[key] for key in sorted(in_use.keys() - values.keys())}
    return f"SamplingParams({', '.join(f'{key}={value!r}' for key, value in values.items())})"


def _defaults(section: type[Section]) -> dict[str, Any]:
    fields = section.model_fields.items()
    return {key: to_jsonable_python(field.get_default(call_default_factory=True)) for key, field in fields}


def _crc(text: str) -> int:
    return zlib.crc32(text.encode())
