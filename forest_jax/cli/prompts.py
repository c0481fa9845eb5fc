"""Reads a file of prompts in JSON Lines."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from forest_jax.config import SamplingParams
from forest_jax.engine.intake import Prompt
from forest_jax.errors import InputError, nearest
from forest_jax.schema import parse
from forest_jax.text_files import read_text

_FORMS = {
    "prompt": "a string",
    "messages": "a list of objects with a role and content",
    "prompt_token_ids": "a list of integers",
}
_KEYS = {"id", *_FORMS, *SamplingParams.model_fields}


class Entry(NamedTuple):
    """One line. An `id` of None stands for the prompt's index in the run."""

    id: Any
    prompt: Prompt
    params: SamplingParams | None


def read_prompts(path: Path) -> list[Entry]:
    """Every line that is not blank. The first wrong one is refused with its number."""
    lines = enumerate(read_text(path).split("\n"), start=1)  # `splitlines` would also split inside JSON strings
    entries = [_parse_line(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not entries:
        raise InputError(f"{path} holds no prompts")
    return entries


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise InputError(f"the key {key!r} appears twice")
        content[key] = value
    return content


def _parse_line(line: str, where: str) -> Entry:
    try:
        content = json.loads(line, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        raise InputError(f"{where}: not one JSON object a line ({error.msg} at column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f'{where}: expected an object such as {{"prompt": "..."}}')
    for key in content:
        if key not in _KEYS:
            raise InputError(f"{where}: unknown key {key!r}; {nearest(key, _KEYS)}")
    content = {key: value for key, value in content.items() if value is not None}  # tables export gaps as null
    forms = [form for form in _FORMS if form in content]
    if len(forms) != 1:
        raise InputError(f"{where}: needs exactly one of {', '.join(_FORMS)}")
    prompt = content.pop(forms[0])
    if not _has_form(forms[0], prompt):
        raise InputError(f"{where}: {forms[0]} must be {_FORMS[forms[0]]}")
    identifier = content.pop("id", None)
    if isinstance(identifier, float) and not math.isfinite(identifier):
        raise InputError(f"{where}: the id {identifier} cannot be written as JSON")
    return Entry(identifier, prompt, parse(SamplingParams, content, where))


def _has_form(form: str, prompt: Any) -> bool:
    if form == "prompt":
        return isinstance(prompt, str)
    if not isinstance(prompt, list):
        return False
    if form == "messages":
        return all(
            isinstance(message, dict) and "role" in message and message.keys() & {"content", "tool_calls"}
            for message in prompt
        )
    return all(type(token) is int for token in prompt)
