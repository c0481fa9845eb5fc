"""Writes each form of structured output in llguidance's own notation."""

import json
from typing import Any

import llguidance

from forest_jax.config.enforceable import NAMED_SCHEMAS, enforceable
from forest_jax.config.structured import JSON_LAYOUT, StructuredOutputs
from forest_jax.errors import InputError, first_line

Grammars = list[dict[str, Any]]  # the first is the whole, and may refer to the others by name

_SPACE = r"[ \t\r\n]"  # JSON has no other
_FREE_LAYOUT = {"whitespace_pattern": _SPACE + "{1,32}"}  # bounded, or a model might never leave the white space
# The keywords whose value is a schema, or a list of them.
_SCHEMAS = ("items", "additionalProperties", "additionalItems", "anyOf", "oneOf", "allOf", "prefixItems")


def definition(outputs: StructuredOutputs, before_answer: str | None) -> str:
    """The grammar of a whole output. `before_answer` has the Lark rule of that name, if anything may come first."""
    try:
        answer, *parts = _answer(outputs)
        grammars = [answer | {"name": "answer"}, *parts]
        if before_answer is not None:
            grammars.insert(0, {"name": "output", "lark_grammar": f"start: before_answer @answer\n{before_answer}"})
        return json.dumps({"grammars": grammars}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(first_line(error)) from None


def _answer(outputs: StructuredOutputs) -> Grammars:
    if outputs.regex is not None:
        return json.loads(llguidance.grammar_from("regex", outputs.regex))["grammars"]
    if outputs.choice is not None:
        texts = " | ".join(json.dumps(text, ensure_ascii=False) for text in outputs.choice)
        texts = texts.replace("\x7f", r"\u007f")  # the one character that Lark escapes and JSON does not
        return [{"lark_grammar": f"start: CHOICE\nCHOICE: {texts}"}]
    if outputs.grammar is not None:
        return [{"lark_grammar": outputs.grammar}]  # or GBNF, which the trial rewrites
    schema = {"type": "object"} if outputs.json_schema is None else outputs.json_schema
    return [{"json_schema": _with_options(schema, outputs)}]


def _with_options(schema: dict[str, Any], outputs: StructuredOutputs) -> dict[str, Any]:
    layout: dict[str, Any] = JSON_LAYOUT
    if outputs.whitespace_pattern is not None:
        layout = {"whitespace_pattern": outputs.whitespace_pattern.replace(r"\s", _SPACE)}
    elif outputs.disable_any_whitespace is False:
        layout = _FREE_LAYOUT
    if outputs.disable_additional_properties:
        schema = _closed(schema)
    return enforceable(schema, layout)


def _closed(schema: Any) -> Any:
    """The schema with `additionalProperties: false` wherever it lists properties and does not say."""
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMAS:
            closed[keyword] = _closed(value)
        elif keyword in NAMED_SCHEMAS and isinstance(value, dict):
            closed[keyword] = {name: _closed(each) for name, each in value.items()}
    if "properties" in schema or "patternProperties" in schema:
        closed.setdefault("additionalProperties", False)
    return closed
