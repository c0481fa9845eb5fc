"""The form that an answer must have, as vLLM and OpenAI spell it. docs/structured-output.md describes each key."""

import json
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from forest_jax.config.schema import Section, refusal

MOST_CHARACTERS = 256 << 10  # of a schema as JSON, a regular expression, a grammar, or all choices together
MOST_CHOICES = 10_000
MOST_LEVELS = 64  # of a schema's nested lists and mappings
# One line with one space after each comma and colon, so that all between two values is forced.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_SPACE = r"[ \t\r\n]|\\[ tnrs]|\\x(?:20|0[9aAdD])"
_OF_SPACES = re.compile(
    rf"(?:{_SPACE}|\[(?:{_SPACE})+\]|\(\?:|[()|?*+]|\{{\d+(?:,\d*)?\}})*"
)  # an expression of no other
_FORMS = ("json_schema", "json_object", "regex", "choice", "grammar")
_GUIDED = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_whitespace_pattern": "whitespace_pattern",
}
OTHER_SPELLINGS = ("response_format", *_GUIDED)  # of `structured_outputs`


class StructuredOutputs(Section):
    """One form, and how it is enforced.

    Attributes:
        json_schema: a JSON Schema, also written `json`, and also as text.
        json_object: any JSON object.
        regex: a regular expression that the whole answer matches.
        choice: the texts of which the answer is one.
        grammar: a grammar in Lark's or GBNF's notation.
        whitespace_pattern: a regular expression for the white space between JSON's tokens.
        disable_any_whitespace: if this is False, JSON may have any. By default it has `JSON_LAYOUT`.
        disable_additional_properties: objects have only the keys that they list, unless they say otherwise.
        enable_in_reasoning: bind the whole output, and not only the answer that follows a model's reasoning.
    """

    json_schema: dict[str, Any] | None = None
    json_object: bool = False
    regex: str | None = None
    choice: tuple[str, ...] | None = Field(default=None, min_length=1)
    grammar: str | None = None
    whitespace_pattern: str | None = Field(default=None, max_length=256)
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool = False
    enable_in_reasoning: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        given = {key: value for key, value in given.items() if value is not None}
        if "json" in given and "json_schema" not in given:
            given["json_schema"] = given.pop("json")
        for key in given.keys() & _FORMS:
            _check_size(key, given[key])
        if isinstance(given.get("json_schema"), str):
            given["json_schema"] = _from_json("json_schema", given["json_schema"])
        return given

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [name for name in _FORMS if getattr(self, name) not in (None, False)]
        if len(forms) != 1:
            raise ValueError(f"needs exactly one of {', '.join(_FORMS)}")
        if self.whitespace_pattern is not None and self.disable_any_whitespace:
            raise refusal("whitespace_pattern", "cannot go with disable_any_whitespace")
        if not _OF_SPACES.fullmatch(self.whitespace_pattern or ""):
            raise refusal("whitespace_pattern", "may match only spaces, tabs and line breaks")
        if self.form in ("regex", "choice", "grammar"):
            for key in ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
                if getattr(self, key) not in (None, False):
                    raise refusal(key, f"is for JSON, and cannot go with {self.form}")
        return self

    @property
    def form(self) -> str:
        """The name of the one form that is set."""
        return next(name for name in _FORMS if getattr(self, name) not in (None, False))


def in_our_spelling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Sampling keys, with `response_format` and the `guided_` keys as `structured_outputs`."""
    kept = {key: value for key, value in given.items() if key not in OTHER_SPELLINGS}
    asked = {"structured_outputs": given.get("structured_outputs")}
    guided = [key for key in _GUIDED if given.get(key) is not None]
    if guided:
        asked[guided[0]] = {_GUIDED[key]: given[key] for key in guided}
    if given.get("response_format") is not None:
        asked["response_format"] = _from_response_format(given["response_format"])
        kept["structured_outputs"] = None  # plain text goes over a config's form too
    keys = [key for key, value in asked.items() if value is not None]
    if len(keys) > 1:
        raise refusal(keys[1], f"cannot go with {keys[0]}")
    return kept | {"structured_outputs": asked[keys[0]]} if keys else kept


def _from_response_format(given: Any) -> dict[str, Any] | None:
    """A schema is always enforced, so `strict` asks for nothing more. Its name and description are only labels."""
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return {"json_schema": schema}
        case {"type": "json_schema"}:
            raise refusal("response_format", "the type json_schema needs a JSON Schema in json_schema.schema")
    raise refusal("response_format", "must be a mapping whose type is text, json_object or json_schema")


def _from_json(key: str, text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise refusal(key, "is text that cannot be read as JSON") from None
    _check_size(key, value)
    return value


def _check_size(key: str, value: Any) -> None:
    """Stops at the limit, so that a huge value costs no more than a large one."""
    if key == "choice" and isinstance(value, list | tuple) and len(value) > MOST_CHOICES:
        raise refusal(key, f"has more than {MOST_CHOICES} texts")
    size = 0
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        below: list[Any] = []
        for item in level:
            size += 1 + len(item if isinstance(item, str | Mapping | list | tuple) else str(item))
            if size > MOST_CHARACTERS:
                raise refusal(key, f"is larger than the limit of {MOST_CHARACTERS >> 10} KiB")
            if isinstance(item, Mapping):
                below += [*item.keys(), *item.values()]
            elif isinstance(item, list | tuple):
                below += item
        if not below:
            return
        level = below
    raise refusal(key, f"is nested more than {MOST_LEVELS} levels deep")
