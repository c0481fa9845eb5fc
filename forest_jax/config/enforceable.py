"""Keeps llguidance from the cases in which it would let through an answer that breaks its JSON schema."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from forest_jax.errors import InputError

NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")  # keywords that map names to schemas

_YEAR = r"[0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DATE = f"(({_YEAR})-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
# llguidance's own allow 29 February in any year, and a leap second in any minute.
CALENDAR_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}

_DATA = ("const", "enum", "default", "examples")
_LISTS_KEYS = {"properties", "patternProperties", "required"}
_NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_NEEDS_UNICODE_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_ALL_ESCAPES = {"json_allow_general_unicode_escapes": True}  # else a `\u00` could end only as a control character
_EXACT = 2**53  # llguidance reads every number as a float
_UNBOUNDED = 2**63 - 1  # it writes no larger integer than this


def enforceable(schema: Mapping[str, Any], layout: Mapping[str, Any]) -> dict[str, Any]:
    """The schema with llguidance's options, or an `InputError` that names a keyword."""
    _check(schema)
    schema = _with_real_dates(schema)
    if not any(map(_is_open, _parts(schema))):
        return {**schema, "x-guidance": {**layout, **_ALL_ESCAPES}}
    # A listed key that is spelt with `\u` would pass for an additional one, and so escape its own schema.
    for part in _parts(schema):
        for keyword, value in _fixed_values(part):
            if isinstance(value, str) and _NEEDS_UNICODE_ESCAPE.search(value):
                raise InputError(f"{keyword}: a control character needs additionalProperties: false in all objects")
    return {**schema, "x-guidance": {**layout, **_NO_UNICODE_ESCAPES}}


def _with_real_dates(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """A copy in which patterns stand for the formats of dates and times."""
    schema = copy.deepcopy(schema)
    for part in list(_parts(schema)):
        if isinstance(part, dict) and (pattern := CALENDAR_FORMATS.get(str(part.get("format")))):
            del part["format"]
            part["allOf"] = [{"allOf": part.get("allOf", [True])}, {"pattern": f"^{pattern}$"}]
    return schema


def _is_open(schema: Mapping[str, Any]) -> bool:
    """Whether it lists keys, and allows others too."""
    return bool(schema.keys() & _LISTS_KEYS) and schema.get("additionalProperties") is not False


def _check(schema: Mapping[str, Any]) -> None:
    if "x-guidance" in schema:
        raise InputError("x-guidance: is not taken; whitespace_pattern beside the schema sets the layout")
    if "draft-03" in str(schema.get("$schema")):
        raise InputError("$schema: must be draft 4 or a later one")
    for part in _parts(schema):
        if "prefixItems" in part and "additionalItems" in part:
            raise InputError("additionalItems: cannot go with prefixItems")
        _check_numbers(part)
        least, required = part.get("minProperties"), part.get("required")
        if isinstance(least, int) and least > 1 + (len(required) if isinstance(required, list | tuple) else 0):
            raise InputError("minProperties: may ask for only one key beyond the required, since a key could repeat")


def _check_numbers(schema: Mapping[str, Any]) -> None:
    for keyword, value in _fixed_values(schema):
        if isinstance(value, int) and abs(value) > _EXACT:
            raise InputError(f"{keyword}: has an integer beyond 2^53, which would be rounded")
    for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        bound = schema.get(keyword)
        is_large = isinstance(bound, int | float) and _EXACT <= abs(bound) < _UNBOUNDED
        if is_large and (keyword.startswith("exclusive") or float(schema[keyword]) != bound):
            raise InputError(f"{keyword}: is beyond 2^53, and would be rounded")


def _parts(value: Any) -> Iterator[Mapping[str, Any]]:
    """All that may be a schema. A `$ref` can point below any key, such as OpenAPI's `components`."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, Mapping):
        yield value
        for keyword, item in value.items():
            if keyword in NAMED_SCHEMAS and isinstance(item, Mapping):
                yield from _parts(list(item.values()))
            elif keyword not in _DATA:
                yield from _parts(item)


def _fixed_values(schema: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """All that is in its `const` and its `enum`, at any depth, with that keyword."""
    for keyword in ("const", "enum"):
        unseen = [schema.get(keyword)]
        while unseen:
            value = unseen.pop()
            if isinstance(value, Mapping | list | tuple):
                unseen += value.values() if isinstance(value, Mapping) else value
            yield keyword, value
