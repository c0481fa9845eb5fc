"""Keeps llguidance from the cases in which it would let through an answer that breaks its JSON schema."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from forest_jax.errors import InputError

NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")  # keywords that map names to schemas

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
    if not any(map(_is_open, _parts(schema))):
        return {**schema, "x-guidance": {**layout, **_ALL_ESCAPES}}
    # A listed key that is spelt with `\u` would pass for an additional one, and so escape its own schema.
    for part in _parts(schema):
        for keyword, value in _fixed_values(part):
            if isinstance(value, str) and _NEEDS_UNICODE_ESCAPE.search(value):
                raise InputError(f"{keyword}: a control character needs additionalProperties: false in all objects")
    return {**schema, "x-guidance": {**layout, **_NO_UNICODE_ESCAPES}}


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
