"""Reads a file of prompts."""

import difflib
import functools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from forest_jax.cli.records import Cell, Keys, LineError, load_json, plain_key, read_records, unique_keys
from forest_jax.config.schema import parse
from forest_jax.config.sections import SAMPLING_KEYS, SamplingParams
from forest_jax.engine.input_processor import Prompt
from forest_jax.errors import InputError, nearest
from forest_jax.text_files import name_of, read_text

logger = logging.getLogger(__name__)

_MOST_MEBIBYTES = 256
# The keys that can hold the prompt, each with what its value must be.
_FORMS = {
    "prompt": "a string",
    "messages": "a list of objects with a role and content",
    "prompt_token_ids": "a list of integers",
    "turns": "a list of one or more strings",
}
_IDS = ("id", "question_id")
_CARRIED = ("category", "reference", "metadata")
_KEYS = {*_IDS, *_FORMS, *_CARRIED, *SAMPLING_KEYS}
_TEXT_COLUMNS = ("prompt", "cache_salt", "guided_regex", "guided_grammar", "guided_whitespace_pattern")
_JSON_COLUMNS = (
    *("messages", "prompt_token_ids", "turns"),
    *("stop_token_ids", "logit_bias", "structured_outputs", "response_format", "guided_json", "guided_choice"),
)
_MISSPELT = 0.82  # an unknown key that is this like one of ours was meant to be it


class Entry(NamedTuple):
    """One record. An `id` of None stands for the prompt's index in the run.

    `later_turns` are the user's messages after each answer, and `carried` goes to the result as it is.
    """

    id: Any
    prompt: Prompt
    params: SamplingParams | None
    later_turns: tuple[str, ...] = ()
    carried: Mapping[str, Any] = {}


def read_prompts(path: Path) -> list[Entry]:
    """An entry for every record that is not blank. The first wrong one is refused with its line."""
    text = read_text(path, _MOST_MEBIBYTES)
    entries = []
    unknown: dict[str, None] = {}  # in the file's order
    try:
        for line, record in read_records(text, path, Keys(_KEYS, _FORMS)):
            entry, others = _entry_at(line, record)
            entries.append(entry)
            unknown |= dict.fromkeys(others)
    except LineError as error:
        raise InputError(f"{name_of(path)}, {error}") from None
    if not entries:
        raise InputError(f"{name_of(path)} holds no prompts")
    if unknown:
        logger.warning("%s has keys that are ignored: %.200s", name_of(path), ", ".join(map(repr, unknown)))
    return entries


def read_first_turns(path: Path) -> list[Entry]:
    """Read prompts for a command that holds no conversations, and warn if any has later turns."""
    entries = read_prompts(path)
    if any(entry.later_turns for entry in entries):
        logger.warning("%s has conversations of several turns, and this command takes the first of each", name_of(path))
    return entries


def values_of(key: str, entries: Sequence[Entry], defaults: SamplingParams) -> list[Any]:
    """A sampling key's value for each entry. Without entries, there is only that of the config's `defaults`."""
    sources = [entry.params if entry.params and key in entry.params.model_fields_set else defaults for entry in entries]
    return [getattr(params, key) for params in sources or [defaults]]


def asks_for(key: str, entries: Sequence[Entry], defaults: SamplingParams) -> bool:
    """Whether one of those values is not None."""
    return any(value is not None for value in values_of(key, entries, defaults))


def _entry_at(line: int, record: Any) -> tuple[Entry, list[str]]:
    """A record's entry, and its keys that mean nothing to us."""
    try:
        if isinstance(record, str):
            return _entry({"prompt": record}), []
        if not isinstance(record, dict):
            raise InputError('expected a string, or an object such as {"prompt": "..."}')
        record = _with_plain_keys(record)
        unknown = [key for key in record if key not in _KEYS]
        for key in unknown:
            _refuse_misspelt(key, has_prompt=not record.keys().isdisjoint(_FORMS))
        return _entry(_fields(record)), unknown
    except InputError as error:
        raise LineError(line, error) from None


@functools.lru_cache
def _refuse_misspelt(key: str, *, has_prompt: bool) -> None:
    """Refuse an unknown key that was meant as the prompt or a setting. Ignoring it would change the answers."""
    wanted = [*SAMPLING_KEYS, *(() if has_prompt else _FORMS)]
    begin_alike = [name for name in wanted if name[:2] == key[:2]]  # `speed` is no `seed`, nor `n_tokens` `min_tokens`
    if difflib.get_close_matches(key, begin_alike, cutoff=_MISSPELT):
        raise InputError(f"unknown key {key!r}; {nearest(key, begin_alike)}")


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """The values of a record's known keys, as JSON would hold them."""
    fields = {}
    for key, value in record.items():
        if key not in _KEYS or value is None:  # tables export their gaps as null
            continue
        if not isinstance(value, Cell):
            fields[key] = value
        elif value.text.strip() or key in (*_TEXT_COLUMNS, "stop"):
            fields[key] = _cell_value(key, value)
    return fields


def _with_plain_keys(record: dict[str, Any]) -> dict[str, Any]:
    return unique_keys((plain_key(key), value) for key, value in record.items())


def _entry(fields: dict[str, Any]) -> Entry:
    forms = [form for form in _FORMS if form in fields]
    if len(forms) != 1:
        raise InputError(f"needs exactly one of {', '.join(_FORMS)}")
    form = forms[0]
    prompt, later_turns = _parse_prompt(form, fields[form])

    carried = {key: fields[key] for key in _CARRIED if key in fields}
    identifier = fields.get("id", fields.get("question_id"))
    if "id" in fields and "question_id" in fields:
        carried["question_id"] = fields["question_id"]
    try:
        json.dumps([identifier, carried], allow_nan=False)
    except ValueError:
        raise InputError("a number is too large to be written as JSON") from None

    sampling = {key: value for key, value in fields.items() if key in SAMPLING_KEYS}
    return Entry(identifier, prompt, parse(SamplingParams, sampling), later_turns, carried)


def _parse_prompt(form: str, value: Any) -> tuple[Prompt, tuple[str, ...]]:
    """The prompt that one of the forms holds, and the user's later turns."""
    if form == "prompt" and isinstance(value, str):
        return value, ()
    if form == "prompt_token_ids" and _is_list_of(int, value):
        return value, ()
    if form == "turns" and _is_list_of(str, value) and value:
        return value[0], tuple(value[1:])
    if form == "messages" and _is_list_of(dict, value):
        messages = [_with_plain_keys(message) for message in value]
        if all(map(_is_message, messages)):
            return [message | {"role": message["role"].strip().lower()} for message in messages], ()
    raise InputError(f"{form} must be {_FORMS[form]}")


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)  # isinstance takes True for an int


def _is_message(message: dict[str, Any]) -> bool:
    return isinstance(message.get("role"), str) and ("content" in message or "tool_calls" in message)


def _cell_value(column: str, cell: Cell) -> Any:
    """A table holds only text, so the column says what a cell means."""
    if column in _IDS:
        is_integer = re.fullmatch(r"0|[1-9][0-9]{0,17}", cell.text)
        return int(cell.text) if is_integer else cell.text
    if column in (*_TEXT_COLUMNS, *_CARRIED):
        return cell.text
    if column == "stop":
        return _stop_strings(cell.text)
    if column in _JSON_COLUMNS:
        try:
            return load_json(cell.text)
        except ValueError as error:
            raise InputError(f"{column} must be written as JSON ({error})") from None
    return _setting_text(column, cell)


def _stop_strings(text: str) -> str | list[Any]:
    """A JSON list holds several stop strings, and any other text is one."""
    try:
        value = load_json(text)
    except ValueError:
        return text
    return value if isinstance(value, list) else text


def _setting_text(column: str, cell: Cell) -> str:
    """A number or a flag, which stays text for `SamplingParams` to read."""
    text = cell.text.strip()
    if SamplingParams.model_fields[column].annotation is float:
        return text.replace(",", ".") if cell.has_decimal_comma else text
    if re.fullmatch(r"[0-9]{1,3}\.000", text):
        whole = text.removesuffix(".000")
        raise InputError(f"{column}: {text} could be {whole} or {whole}000; write it without the point")
    return text
