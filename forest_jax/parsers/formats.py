"""Chooses a model's formats, and makes the parser and the grammar for each request."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from forest_jax.config.schema import parse
from forest_jax.config.structured import StructuredOutputs
from forest_jax.errors import InputError
from forest_jax.models.tokenization.chat_format import ChatFormat
from forest_jax.models.tokenization.tokenizer import Tokenizer
from forest_jax.parsers.harmony import Harmony
from forest_jax.parsers.known import CALL_FORMATS, PLAIN_CALLS, REASONING_FORMATS, choose
from forest_jax.parsers.layouts import Layout, Start, Tagged
from forest_jax.parsers.parser import OutputParser
from forest_jax.parsers.parts import Parts
from forest_jax.parsers.rules import Rules, either
from forest_jax.parsers.schemas import regex_terminal
from forest_jax.parsers.stream import Markers, Stream
from forest_jax.parsers.tools import ToolUse


@dataclass(frozen=True)
class OutputFormat:
    """How one model writes its reasoning and its tool calls. Any thread may use it.

    Attributes:
        tool_parser: the name of the format of its calls, if one is known.
        reasoning_parser: the same for its reasoning.
        tool_chat: the template that a request with tools goes through. None refuses them.
    """

    tool_parser: str | None
    reasoning_parser: str | None
    tokenizer: Tokenizer | None
    chat: ChatFormat | None
    tool_chat: ChatFormat | None
    layout: Layout
    markers: Markers

    def parser(
        self, prompt: Sequence[int], use: ToolUse | None = None, form: StructuredOutputs | None = None
    ) -> OutputParser:
        """A parser for one output. `form` is what the caller asked for, and not the grammar that it became."""
        if use and use.choice == "none":
            use = None
        parts = Parts(
            expects_calls=use is not None,
            is_parallel=use is None or use.is_parallel,
            has_short_ids=isinstance(self.layout, Tagged) and self.layout.calls.has_short_ids,
        )
        stream = Stream(self.markers)
        reading = self.layout.read(self._start(prompt, form), stream, parts, use)
        return OutputParser(parts, stream, reading, self._count_tokens)

    def before_answer(self, prompt: Sequence[int]) -> str | None:
        """Lark rules, of which `before_answer` matches what may come before the answer. None if nothing may."""
        rules = Rules(self.markers, "before")
        expression = self.layout.before_answer(self._start(prompt), rules)
        return rules.text("before_answer", expression) if expression else None

    def structured_outputs(
        self, prompt: Sequence[int], use: ToolUse | None, form: StructuredOutputs | None = None
    ) -> StructuredOutputs | None:
        """What binds an output, given a request's tools and form. Tools that cannot work are refused."""
        if use is None:
            return form
        self._check_tools(use)
        is_bound = form or use.is_narrowed or any(tool.is_strict for tool in use.allowed.values())
        if use.choice == "none" or (use.choice == "auto" and not is_bound):
            return form
        rules = Rules(self.markers, "part")
        try:
            content = _content_rule(form, rules) if form and use.choice == "auto" else None
            whole = self.layout.output_rule(self._start(prompt, form), rules, use, content)
            return parse(StructuredOutputs, {"grammar": rules.text("start", whole), "enable_in_reasoning": True})
        except InputError as error:
            raise InputError(f"tools: {error}") from None

    def _check_tools(self, use: ToolUse) -> None:
        if self.tool_chat is None and self.chat is not None:
            raise InputError("tools: are turned off by chat.tool_parser=none")
        if self.tool_chat is None or not self.tool_chat.shows_tools:
            raise InputError("tools: the model's chat template does not show them; chat.template_file can name another")
        if self.tool_parser is None and use.choice == "auto":
            raise InputError("tool_choice: auto needs the model's format of calls; name it in chat.tool_parser")

    def _start(self, prompt: Sequence[int], form: StructuredOutputs | None = None) -> Start:
        binds_all = form is not None and form.enable_in_reasoning and form.grammar is None
        if self.tokenizer is None or binds_all or (isinstance(self.layout, Tagged) and self.layout.tags is None):
            return Start.ANSWER
        boundaries = self.chat.reserved if self.chat else frozenset(self.tokenizer.special_ids.values())
        begin = len(prompt)
        while begin and (prompt[begin - 1] not in boundaries or prompt[begin - 1] in self.markers.names):
            begin -= 1
        turn = self.tokenizer.decode(prompt[begin:], skip_special_tokens=False)
        return self.layout.start(turn, awaits_answer=self.chat is not None and self.chat.awaits_answer(prompt))

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False)) if self.tokenizer else 0


def output_format(
    tokenizer: Tokenizer | None, chat: ChatFormat | None, tool_parser: str = "auto", reasoning_parser: str = "auto"
) -> OutputFormat:
    """The formats that the two names ask for. `auto` goes by the chat template and the vocabulary."""
    tool_chat = chat
    if tokenizer and "tool_use" in tokenizer.templates and (chat is None or chat.template == tokenizer.chat_template):
        tool_chat = tokenizer.chat_format(tokenizer.templates["tool_use"])
    tokens = tokenizer.added_ids if tokenizer and chat else {}
    calls = choose(CALL_FORMATS, "chat.tool_parser", tool_parser, tool_chat.template if tool_chat else "")
    tags = choose(REASONING_FORMATS, "chat.reasoning_parser", reasoning_parser, chat.template if chat else "", tokens)

    chosen = [known for known in (calls, tags) if known]
    layout: Layout = Tagged(tags.format if tags else None, (calls.format if calls else None) or PLAIN_CALLS)
    if any(known.format is None for known in chosen):
        if not all(known.format is None for known in chosen):
            raise InputError("chat.tool_parser=openai and chat.reasoning_parser=openai_gptoss go with no other format")
        layout = Harmony(splits_reasoning=tags is not None)
    return OutputFormat(
        tool_parser=calls.names[0] if calls else None,
        reasoning_parser=tags.names[0] if tags else None,
        tokenizer=tokenizer,
        chat=chat,
        tool_chat=None if tool_parser == "none" else tool_chat,
        layout=layout,
        markers=Markers(layout.markers, tokenizer),
    )


def _content_rule(form: StructuredOutputs, rules: Rules) -> str:
    """The expression for an answer that has a form, where the model may make calls instead."""
    for key in ("grammar", "whitespace_pattern", "disable_additional_properties"):
        if getattr(form, key) not in (None, False):
            raise InputError(f"cannot go with structured_outputs.{key}, unless tool_choice is none")
    if form.disable_any_whitespace is False:
        raise InputError("cannot go with structured_outputs.disable_any_whitespace=false, unless tool_choice is none")
    if form.regex is not None:
        return rules.terminal(regex_terminal(form.regex))
    if form.choice is not None:
        return rules.terminal(either(map(json.dumps, form.choice)))
    return rules.json({"type": "object"} if form.json_schema is None else form.json_schema)
