"""Reads the keywords of objects and strings, for the formats whose arguments are not JSON.

llguidance enforces a schema only on JSON. So these formats get rules of their own for objects and strings, and a
keyword that those rules do not cover is refused.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import llguidance

from forest_jax.config.enforceable import CALENDAR_FORMATS
from forest_jax.parsers.rules import ANY_TEXT, either
from forest_jax.parsers.unfolding import Schema, asserted, list_at, refuse

_HOST = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*(\.[A-Za-z0-9]+(-+[A-Za-z0-9]+)*)*"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    **CALENDAR_FORMATS,
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]+",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class Member(NamedTuple):
    """One key of an object. None stands for any number of keys that the schema does not name."""

    key: str | None
    schema: Any
    is_required: bool


def check_keywords(schema: Schema, *covered: str) -> None:
    """Refuse any keyword that asserts something of an alternative, besides its type and those that are covered."""
    for keyword in sorted(asserted(schema) - {"type", *covered}):
        if schema[keyword] is not False or keyword != "uniqueItems":
            refuse(keyword)


def members(schema: Schema) -> list[Member]:
    """An object's keys. If it lists any, the model gets no others."""
    check_keywords(schema, "properties", "required", "additionalProperties")
    listed = schema.get("properties", {})
    required = list_at(schema, "required")
    if not isinstance(listed, Mapping):
        refuse("properties", "must be an object")
    if not all(isinstance(key, str) for key in required):
        refuse("required", "must be a list of keys")
    others = schema.get("additionalProperties", "properties" not in schema or bool(required))
    needed = set(required)
    schemas = {**listed, **{key: others for key in required if key not in listed}}
    if not schemas and others is not False:
        return [Member(None, others, is_required=False)]
    return [Member(key, value, key in needed) for key, value in schemas.items() if value is not False or key in needed]


def string_terminal(schema: Schema) -> str:
    """The expression for a string's own characters, without quotes or escapes."""
    check_keywords(schema, "enum", "minLength", "maxLength", "pattern", "format")
    demands = []
    if "enum" in schema:
        demands.append(either(map(json.dumps, schema["enum"])))
    if schema.keys() & {"minLength", "maxLength"}:
        demands.append(f"/(?s:.{repeats(schema, 'minLength', 'maxLength')})/")
    if "pattern" in schema:
        demands.append(_search(schema["pattern"]))
    if "format" in schema:
        if str(schema["format"]) not in _FORMATS:
            refuse("format", f"must be one of {', '.join(_FORMATS)}, not {schema['format']!r:.60}")
        demands.append(regex_terminal(_FORMATS[schema["format"]]))
    return " & ".join(demands) or ANY_TEXT


def regex_terminal(regex: str) -> str:
    """A regular expression as Lark writes it."""
    return f"/{llguidance.regex_to_lark(regex, 'dw')}/"


def bounds(schema: Schema, least: str, most: str) -> tuple[int, int | None]:
    """The values of two keywords that bound a length."""
    for keyword in schema.keys() & {least, most}:
        if type(schema[keyword]) is not int or schema[keyword] < 0:
            refuse(keyword, f"must be a whole number, not {schema[keyword]!r:.60}")
    if most in schema and schema.get(least, 0) > schema[most]:
        refuse(least, f"is above {most}")
    return schema.get(least, 0), schema.get(most)


def repeats(schema: Schema, least: str, most: str) -> str:
    """The same as a quantifier."""
    low, high = bounds(schema, least, most)
    return f"{{{low},{'' if high is None else high}}}"


def _search(pattern: Any) -> str:
    """A pattern may match anywhere in a string, unless it is anchored."""
    if not isinstance(pattern, str):
        refuse("pattern", "must be text")
    if any(re.fullmatch(r"\\[1-9bB]|\(\?<?[=!]", piece) for piece in re.findall(r"\\.|\(\?<?[=!]", pattern)):
        refuse("pattern", "cannot be enforced with look-around, word boundaries or backreferences")
    ends = re.findall(r"\\.|.", pattern, re.DOTALL)[-1:] == ["$"]
    body = pattern.removeprefix("^").removesuffix("$" if ends else "")
    before = "" if pattern.startswith("^") else "(?s:.*)"
    return regex_terminal(f"{before}(?:{body}){'' if ends else '(?s:.*)'}")
