"""Takes JSON Schemas apart, for the formats whose arguments are not JSON.

llguidance enforces a schema only on JSON. So these formats get rules of their own for objects and strings, and a
keyword that those rules do not cover is refused.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import llguidance

from forest_jax.errors import InputError
from forest_jax.parsers.rules import ANY_TEXT, either

Schema = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
_MOST_STEPS = 2000
_DEFINITIONS = ("$defs", "definitions")
_REFERENCE = re.compile(r"#/(\$defs|definitions)/([^/]+)")

# The keywords that assert something. Any other is only a note.
_OF_ALL_TYPES = {"type", "enum", "const", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"}
_OF_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties"),
        *("maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    },
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_ASSERTIONS = _OF_ALL_TYPES.union(*_OF_TYPE.values())

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOST = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*(\.[A-Za-z0-9]+(-+[A-Za-z0-9]+)*)*"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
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


def type_of(value: Any) -> str:
    """The name that JSON Schema has for a value's type."""
    return _TYPES[type(value)]


def refuse(keyword: str, why: str = "cannot be enforced in this model's format of tool calls") -> NoReturn:
    """Name a keyword that stands in the way."""
    raise InputError(f"{keyword}: {why}")


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of one type each, whose values together are those of `schema`. `root` holds its definitions."""
    found: list[Schema] = []
    unseen = [schema]
    for _ in range(_MOST_STEPS):
        if not unseen:
            return found
        schema = unseen.pop()
        if not isinstance(schema, Mapping):
            unseen += [{}] if schema is True else []
        elif "$ref" in schema:
            unseen.append(_merged(schema, "$ref", _definition(schema["$ref"], root)))
        elif len(_listed(schema, "allOf")) == 1:
            unseen.append(_merged(schema, "allOf", schema["allOf"][0]))
        elif branches := _listed(schema, "anyOf"):
            unseen += [_merged(schema, "anyOf", branch) for branch in branches[:_MOST_STEPS]]
        elif branches := _listed(schema, "oneOf"):
            # The keyword stays, for `check_keywords` to refuse: nothing here keeps a value out of two branches.
            unseen += [_merged(schema, "oneOf", branch, oneOf=[]) for branch in branches[:_MOST_STEPS]]
        else:
            found += _by_type(schema)
    refuse("$ref or anyOf", f"takes more than {_MOST_STEPS} steps to unfold")


def asserted(schema: Schema) -> set[str]:
    """The keywords of an alternative that bind a value of its type."""
    return schema.keys() & _OF_ALL_TYPES.union(_OF_TYPE.get(schema["type"], ()))


def check_keywords(schema: Schema, *covered: str) -> None:
    """Refuse any keyword that asserts something of an alternative, besides its type and those that are covered."""
    for keyword in sorted(asserted(schema) - {"type", *covered}):
        if schema[keyword] is not False or keyword != "uniqueItems":
            refuse(keyword)


def members(schema: Schema) -> list[Member]:
    """An object's keys. If it lists any, the model gets no others."""
    check_keywords(schema, "properties", "required", "additionalProperties")
    listed = schema.get("properties", {})
    required = _listed(schema, "required")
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
    check_keywords(schema, "enum", *_OF_TYPE["string"])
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


def standalone(schema: Any, root: Schema) -> Schema:
    """A part of a schema, with the definitions that it needs."""
    whole = dict(schema) if isinstance(schema, Mapping) else {"allOf": [schema]}
    kept: dict[str, dict[str, Any]] = {section: {} for section in _DEFINITIONS}
    unseen: list[Any] = [whole]
    while unseen:
        value = unseen.pop()
        if isinstance(value, list):
            unseen += value
        elif isinstance(value, Mapping):
            unseen += value.values()
            if isinstance(reference := value.get("$ref"), str):
                section, name = _place(reference, root)
                if name not in kept[section]:
                    kept[section][name] = root[section][name]
                    unseen.append(root[section][name])
    return whole | {section: definitions for section, definitions in kept.items() if definitions}


def _by_type(schema: Schema) -> list[Schema]:
    implied = "object" if "properties" in schema else "array" if "items" in schema else list(_TYPES.values())
    types = schema.get("type", implied)
    types = types if isinstance(types, list) else [types]
    if not all(name in _TYPES.values() for name in types):
        refuse("type", f"is unknown: {schema['type']!r:.60}")
    if not schema.keys() & {"const", "enum"}:
        return [{**schema, "type": name} for name in dict.fromkeys(types)]
    values = _listed(schema, "enum") if "enum" in schema else [schema["const"]]
    by_type: dict[str, list[Any]] = {}
    for value in values:
        is_allowed = type_of(value) in types or (type_of(value) == "integer" and "number" in types)
        if is_allowed and schema.get("const", value) == value:
            by_type.setdefault(type_of(value), []).append(value)
    rest = {keyword: value for keyword, value in schema.items() if keyword != "const"}
    return [{**rest, "type": name, "enum": values} for name, values in by_type.items()]


def _listed(schema: Schema, keyword: str) -> list[Any]:
    if not isinstance(schema.get(keyword, []), list):
        refuse(keyword, "must be a list")
    return schema.get(keyword, [])


def _merged(schema: Schema, keyword: str, part: Any, **extra: Any) -> Any:
    """A schema in which one keyword has given way to the part that it stands for."""
    if part is not True and not isinstance(part, Mapping):
        return False
    outer = {key: schema[key] for key in schema if key in _ASSERTIONS and key != keyword}
    inner = {} if part is True else {key: part[key] for key in part if key in _ASSERTIONS}
    for key in outer.keys() & inner.keys():
        if outer[key] != inner[key]:
            refuse(keyword, f"cannot be enforced beside another {key}")
    return extra | outer | inner


def _definition(reference: Any, root: Schema) -> Any:
    if reference == "#":
        return root
    section, name = _place(reference, root)
    return root[section][name]


def _place(reference: Any, root: Schema) -> tuple[str, str]:
    if found := _REFERENCE.fullmatch(str(reference)):
        section, name = found[1], found[2].replace("~1", "/").replace("~0", "~")
        if isinstance(root.get(section), Mapping) and name in root[section]:
            return section, name
    refuse("$ref", f"must name one of the tool's $defs or definitions, not {reference!r:.60}")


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
