"""Unfolds a JSON Schema's references and unions into alternatives of one type each."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from forest_jax.errors import InputError

Schema = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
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
_ASSERTIONS = sorted(_OF_ALL_TYPES.union(*_OF_TYPE.values()))


class Unfolder:
    """References can make a small schema endless, so all the work of one unfolder together has a limit."""

    def __init__(self, most_steps: int = 300_000) -> None:
        self._steps_left = most_steps

    def alternatives(self, schema: Any, root: Schema) -> list[Schema]:
        """Schemas of one type each, whose values together are those of `schema`. `root` holds its definitions."""
        found: list[Schema] = []
        unseen = [schema]
        while unseen:
            schema = unseen.pop()
            if not isinstance(schema, Mapping):
                unseen += [{}] if schema is True else []
                continue
            self._spend(len(schema) + sum(len(value) for value in schema.values() if isinstance(value, list | dict)))
            if "$ref" in schema:
                unseen.append(_merged(schema, "$ref", _definition(schema["$ref"], root)))
            elif len(list_at(schema, "allOf")) == 1:
                unseen.append(_merged(schema, "allOf", schema["allOf"][0]))
            elif branches := list_at(schema, "anyOf"):
                unseen += [_merged(schema, "anyOf", branch) for branch in branches]
            elif branches := list_at(schema, "oneOf"):
                # The keyword stays, to be refused: nothing here keeps a value out of two branches.
                unseen += [_merged(schema, "oneOf", branch, oneOf=[]) for branch in branches]
            else:
                found += _by_type(schema)
        return found

    def standalone(self, schema: Any, root: Schema) -> Schema:
        """A part of a schema, with the definitions that it needs."""
        whole = dict(schema) if isinstance(schema, Mapping) else {"allOf": [schema]}
        kept: dict[str, dict[str, Any]] = {section: {} for section in _DEFINITIONS}
        unseen: list[Any] = [whole]
        while unseen:
            self._spend(1)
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

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            refuse("$ref or anyOf", "takes too many steps to unfold")


def type_of(value: Any) -> str:
    """The name that JSON Schema has for a value's type."""
    return _TYPES[type(value)]


def refuse(keyword: str, why: str = "cannot be enforced in this model's format of tool calls") -> NoReturn:
    """Name a keyword that stands in the way."""
    raise InputError(f"{keyword}: {why}")


def asserted(schema: Schema) -> set[str]:
    """The keywords of an alternative that bind a value of its type."""
    return schema.keys() & _OF_ALL_TYPES.union(_OF_TYPE.get(schema["type"], ()))


def _by_type(schema: Schema) -> list[Schema]:
    implied = "object" if "properties" in schema else "array" if "items" in schema else list(_TYPES.values())
    types = schema.get("type", implied)
    types = types if isinstance(types, list) else [types]
    if not all(name in _TYPES.values() for name in types):
        refuse("type", f"is unknown: {schema['type']!r:.60}")
    if not schema.keys() & {"const", "enum"}:
        return [{**schema, "type": name} for name in dict.fromkeys(types)]
    values = list_at(schema, "enum") if "enum" in schema else [schema["const"]]
    by_type: dict[str, list[Any]] = {}
    for value in values:
        is_allowed = type_of(value) in types or (type_of(value) == "integer" and "number" in types)
        if is_allowed and schema.get("const", value) == value:
            by_type.setdefault(type_of(value), []).append(value)
    rest = {keyword: value for keyword, value in schema.items() if keyword != "const"}
    return [{**rest, "type": name, "enum": values} for name, values in by_type.items()]


def list_at(schema: Schema, keyword: str) -> list[Any]:
    """The list that a keyword has, or an empty one."""
    if not isinstance(schema.get(keyword, []), list):
        refuse(keyword, "must be a list")
    return schema.get(keyword, [])


def _merged(schema: Schema, keyword: str, part: Any, **extra: Any) -> Any:
    """A schema in which one keyword has given way to the part that it stands for."""
    if part is not True and not isinstance(part, Mapping):
        return False
    outer = {key: schema[key] for key in _ASSERTIONS if key in schema and key != keyword}
    inner = {} if part is True else {key: part[key] for key in _ASSERTIONS if key in part}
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
