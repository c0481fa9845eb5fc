"""Turns conversations into token ids with one template."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers

from forest_jax.errors import InputError
from forest_jax.models.tokenization import messages as forms
from forest_jax.models.tokenization.chat_template import Messages, render_chat
from forest_jax.models.tokenization.escaping import Escaper, check_unicode
from forest_jax.models.tokenization.habits import ANSWER, INSTRUCTION, QUESTION, RESULT, Habits
from forest_jax.models.tokenization.messages import Message

_INSTRUCTING_ROLES = ("system", "developer")
_PUNCTUATION = re.compile(r"[^\w\s]")


@dataclass(frozen=True, eq=False)
class ChatFormat:
    """A chat template, with the tokenizer that reads its text. `Tokenizer.chat_format` makes one."""

    template: str
    backend: tokenizers.Tokenizer
    named_tokens: Mapping[str, str]
    escaper: Escaper

    def encode(
        self, messages: Messages, variables: Mapping[str, Any], *, parse_special_tokens: bool = False
    ) -> list[int]:
        """The ids of a conversation. Without `parse_special_tokens`, what users, tools and documents spell is text."""
        reserved = frozenset() if parse_special_tokens else self.reserved
        try:
            prepared = [self._prepare(message, f"messages[{i}]", reserved) for i, message in enumerate(messages)]
            variables = self._prepare_variables(variables, reserved)
        except RecursionError:
            raise InputError("the messages or the template's variables are nested too deeply") from None
        arranged = self._arrange(prepared, variables)
        text = render_chat(self.template, arranged, variables)
        self._habits.check_nothing_is_dropped(arranged, variables, first=len(prepared) - len(arranged))
        check_unicode(text)
        has_results = any(message["role"] == "tool" for message in prepared)
        return self.escaper.encode(text, reserved | self._around_result if reserved and has_results else reserved)

    @property
    def shows_tools(self) -> bool:
        """Whether the model gets to see the variable `tools`."""
        return self._habits.reads_tools or self._habits.reads_tools_from_system

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The special token that the template puts right after the assistant's last answer."""
        token = self._added_token_beside(ANSWER, self._two_turns, is_before=False)
        return token if token is not None and self._added[token].special else None

    @functools.cached_property
    def reserved(self) -> frozenset[int]:
        """The special tokens, and those that begin and end turns, which some models do not mark as special."""
        return self._turn_markers | {index for index, token in self._added.items() if token.special}

    def awaits_answer(self, tokens: Sequence[int]) -> bool:
        """Whether some tokens end as the template's do when it asks for an answer."""
        return bool(self._answer_header) and list(tokens[-len(self._answer_header) :]) == self._answer_header

    def _prepare(self, given: Mapping[str, Any], where: str, reserved: frozenset[int]) -> Message:
        """Give a message the form that the template reads, and escape what is not trusted."""
        message = forms.with_parsed_calls(given, where)
        if not isinstance(role := message["role"], str):
            raise InputError(f"{where}.role: must be text, not {role!r:.60}")
        if role == "developer" and not self._habits.knows_developer:
            message["role"] = "system"
        if message.keys() & {"tool_calls", "tool_call_id"} and self._habits.needs_short_ids:
            message = forms.with_short_ids(message)
        if "tool_calls" in message:  # arguments often quote a user
            message["tool_calls"] = self.escaper.escape(message["tool_calls"], reserved)
        if role == "tool" and reserved:
            reserved |= self._around_result
        if role in _INSTRUCTING_ROLES:  # the operator may mean the tokens
            reserved = frozenset()
        if role == "assistant":  # it may mean those of calls and reasoning, but it may also be quoting a user
            reserved &= self._role_markers
            if "tool_calls" in message and self._habits.drops_calls:
                message = forms.with_calls_in_content(message, self.template)
            elif "tool_calls" in message and message["content"] and self._habits.refuses_remarks:
                message = forms.with_remark_in_reasoning(message)
        message["content"] = self._content(message.get("content"), reserved)
        return self.escaper.escape(message, reserved) if reserved else message

    def _content(self, content: Any, reserved: frozenset[int]) -> Any:
        if isinstance(content, list | tuple):
            joined = "".join(part["text"].strip() for part in content)
            # A template that joins the parts could complete a token that none of them spells.
            if self._habits.reads_parts and self.escaper.escape(joined, reserved) == joined:
                return [{"type": "text", **part} for part in content]
            content = forms.text_of(content)
        if isinstance(content, str) and not self._habits.reads_strings and self._habits.reads_parts:
            return [{"type": "text", "text": content}]
        return content

    def _prepare_variables(self, given: Mapping[str, Any], reserved: frozenset[int]) -> dict[str, Any]:
        variables = {**self.named_tokens, **given}
        for key in variables.keys() & {"documents", "tools"}:
            variables[key] = self.escaper.escape(variables[key], reserved)
        if isinstance(variables.get("tools"), list) and self._habits.needs_descriptions:
            variables["tools"] = [forms.with_description(tool) for tool in variables["tools"]]
        if variables.get("reasoning_effort") is not None:  # most templates have only a switch
            variables.setdefault("enable_thinking", variables["reasoning_effort"] != "none")
        return variables

    def _arrange(self, messages: list[Message], variables: Mapping[str, Any]) -> list[Message]:
        """Give the template the system message that it needs."""
        roles = list(itertools.takewhile(_INSTRUCTING_ROLES.__contains__, (message["role"] for message in messages)))
        if len(roles) > 1 and not self._habits.shows_all(roles):
            joined = "\n\n".join(forms.text_of(message["content"]) for message in messages[: len(roles)])
            messages = [self._habits.message(roles[0], joined), *messages[len(roles) :]]
        if variables.get("tools") and self._habits.reads_tools_from_system:
            system, *rest = messages if roles else [self._habits.message("system", ""), *messages]
            messages = [system | {"tools": forms.tools_as_json(variables["tools"])}, *rest]
        return messages

    @functools.cached_property
    def _habits(self) -> Habits:
        return Habits(self.template, self.named_tokens)

    @functools.cached_property
    def _added(self) -> dict[int, tokenizers.AddedToken]:
        return self.backend.get_added_tokens_decoder()

    @functools.cached_property
    def _turn_markers(self) -> frozenset[int]:
        """The added tokens that begin and end turns. Words and white space mark nothing, even as added tokens."""
        found = {
            self._added_token_beside(INSTRUCTION, self._habits.with_system, is_before=True),
            self._added_token_beside(QUESTION, self._two_turns, is_before=True),
            self._added_token_beside(QUESTION, self._two_turns, is_before=False),
            self._added_token_beside(ANSWER, self._two_turns, is_before=False),
            *self._tokens_before_next_turn("user"),
        }
        return frozenset(i for i, token in self._added.items() if i in found and _PUNCTUATION.search(token.content))

    @functools.cached_property
    def _role_markers(self) -> frozenset[int]:
        """The same, and the tokens that begin a tool's turn."""
        return self._turn_markers.union(self._tokens_before_next_turn("tool"))

    def _tokens_before_next_turn(self, role: str) -> list[int]:
        """What the template writes between an answer and the text of a message of this role."""
        turns = [("user", QUESTION), ("assistant", ANSWER), (role, RESULT)]
        text = self._habits.trial([self._habits.message(*turn) for turn in turns])
        between, found, _ = text.partition(ANSWER)[2].partition(RESULT)
        return self.backend.encode(between, add_special_tokens=False).ids if found else []

    @functools.cached_property
    def _around_result(self) -> frozenset[int]:
        """The tokens such as `<tool_response>`, with which a tool's result could pass for two."""
        tokens = [self._added_token_beside(RESULT, self._habits.exchange, is_before=side) for side in (True, False)]
        return frozenset(token for token in tokens if token is not None)

    @functools.cached_property
    def _answer_header(self) -> list[int]:
        """The last two tokens that follow a question."""
        text = self._habits.trial([self._habits.message("user", QUESTION)], add_generation_prompt=True)
        header = text.partition(QUESTION)[2]
        return self.backend.encode(header, add_special_tokens=False).ids[-2:]

    @functools.cached_property
    def _two_turns(self) -> str:
        return self._habits.trial([self._habits.message("user", QUESTION), self._habits.message("assistant", ANSWER)])

    def _added_token_beside(self, content: str, text: str, *, is_before: bool) -> int | None:
        """The added token, if any, that only spaces part from one of a trial's messages."""
        before, found, after = text.partition(content)
        touches = before.rstrip().endswith if is_before else after.lstrip().startswith
        lengths = {index: len(token.content) for index, token in self._added.items() if touches(token.content)}
        return max(lengths, key=lengths.__getitem__) if found and lengths else None
