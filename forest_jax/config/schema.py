"""Validated settings, with errors that fit on one line."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_args, get_origin

import pydantic
from pydantic_core import PydanticCustomError

from forest_jax.errors import InputError, nearest

INT32_MAX = 2**31 - 1
# Release 0.1 lacks these keys. A dump leaves them out at their defaults, so that it stays as that release wrote it.
_NEWER_KEYS = (
    *("plugins", "revision", "template_file", "template_name", "parse_special_tokens"),
    *("tool_parser", "reasoning_parser", "warm_up_all"),
    *("prompt_logprobs", "logit_bias", "min_tokens", "structured_outputs", "cache_salt"),
)

# For a size that follows the device or the model when it is `auto`.
AUTO = pydantic.BeforeValidator(lambda value: None if value == "auto" else value)


class Section(pydantic.BaseModel):
    """An immutable group of settings that refuses what it does not know."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for key, value in given.items():
            if key not in cls.model_fields:
                raise refusal(key, f"unknown key; {nearest(str(key), cls.model_fields)}")
            _refuse_booleans(key, value, cls.model_fields[key].annotation)
        return given

    @pydantic.model_serializer(mode="wrap")
    def _omit_unused_keys(self, dump: pydantic.SerializerFunctionWrapHandler) -> Any:
        fields = type(self).model_fields
        newer = fields.keys() & _NEWER_KEYS
        unused = {key for key in newer if getattr(self, key) == fields[key].get_default(call_default_factory=True)}
        return {key: value for key, value in dump(self).items() if key not in unused}


def _refuse_booleans(key: str, value: Any, annotation: Any) -> None:
    """Where a number is wanted, pydantic would read true as 1."""
    if bool in (annotation, *get_args(annotation)):
        return
    is_typed_mapping = get_origin(annotation) is dict and Any not in get_args(annotation)
    if isinstance(value, Mapping) and is_typed_mapping:
        items = [*value.keys(), *value.values()]
    elif isinstance(value, list | tuple):
        items = list(value)
    else:
        items = [value]
    for item in items:
        if isinstance(item, bool):
            raise refusal(key, f"cannot be {str(item).lower()}")


AnySection = TypeVar("AnySection", bound=Section)


def refusal(key: object, problem: str) -> PydanticCustomError:
    """The error for a validator to raise about one key of its section."""
    return PydanticCustomError("refusal", "{key}: {problem}", {"key": str(key), "problem": problem})


def parse(section: type[AnySection], given: Any, where: str = "") -> AnySection:
    """Validate, or raise an `InputError` that names the first wrong key by its dotted path."""
    try:
        return section.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        path = [str(part) for part in first["loc"]]
        if first["type"] == "refusal":
            path.append(first["ctx"]["key"])
            problem = first["ctx"]["problem"]
        elif first["type"] == "missing":
            problem = "is required"
        elif first["type"] == "model_type":
            problem = f"must be a mapping of keys to values, not {first['input']!r:.60}"
        else:
            problem = f"{first['msg'].removeprefix('Value error, ')}, not {first['input']!r:.60}"
        raise InputError(": ".join(filter(None, [where, ".".join(path), problem]))) from None
