"""Renders a chat template as transformers does, in Jinja's sandbox."""

import datetime
import functools
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from forest_jax.errors import InputError, first_line

Messages = Sequence[Mapping[str, Any]]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # clients and templates differ on the name
_CUT = f"{secrets.randbelow(10**30):030}"  # marks where an open message ends


def render_chat(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    """The text that asks for the assistant's next turn, or with `continue_final_message` for the rest of the last."""
    plain = [_plain_message(message) for message in messages]
    variables = {"tools": None, "documents": None, **variables}
    open_key = variables.pop("continue_final_message", False)
    if not open_key:
        return _render(template, plain, {"add_generation_prompt": True, **variables})
    if variables.get("add_generation_prompt"):
        raise InputError("continue_final_message: cannot go with add_generation_prompt, which begins a new turn")

    plain[-1] = _with_cut(plain[-1], open_key if isinstance(open_key, str) else "content")
    text, found, rest = _render(template, plain, variables | {"add_generation_prompt": False}).rpartition(_CUT)
    if not found:
        raise InputError("continue_final_message: the chat template leaves the last message out")
    is_trimmed = not rest.startswith(" ")
    return text.rstrip() if is_trimmed else text


def check_syntax(template: str) -> None:
    """Refuse a template that is empty or does not compile."""
    if not template.strip():
        raise InputError("the chat template is empty")
    try:
        _compile(template)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"the chat template is wrong in line {error.lineno}: {error.message}") from None


def _plain_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates test for missing keys and not for nulls, and each reads the reasoning under one of its names."""
    plain = {key: value for key, value in message.items() if value is not None}
    if names := [key for key in REASONING_KEYS if key in plain]:
        plain["reasoning_content"] = plain[names[0]]
        plain.setdefault("thinking", plain[names[0]])
    return plain


def _with_cut(message: dict[str, Any], key: str) -> dict[str, Any]:
    """Mark the end of one of a message's texts. The space after the mark shows whether the template trims it."""
    match message.get(key):
        case str(text):
            names = REASONING_KEYS if key in REASONING_KEYS else (key,)
            return message | {name: f"{text}{_CUT} " for name in names if message.get(name) == text}
        case [*parts, {"text": str(text)} as last]:
            return message | {key: [*parts, {**last, "text": f"{text}{_CUT} "}]}
    raise InputError(f"continue_final_message: the last message has no {key:.60} to continue")


def _render(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    try:
        return _compile(template).render({**variables, "messages": messages})
    except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise InputError(f"the chat template failed: {first_line(error)}") from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | str | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.cache
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(template)
