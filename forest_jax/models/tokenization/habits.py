"""What a chat template reads and what it leaves out, as trial conversations show."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forest_jax.errors import InputError
from forest_jax.models.tokenization.chat_template import Messages, render_chat
from forest_jax.models.tokenization.messages import SHORT_ID_LENGTH, Message, text_of, with_function

INSTRUCTION = "Some trial instruction"
QUESTION = "Which trial question"
ANSWER = "This trial answer"
RESULT = "That trial result"

_FUNCTION = "trial_function"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_LABEL = re.compile(r"trial_label_(\d+)_(\d+)")


@dataclass(frozen=True, eq=False)
class Habits:
    """One template's habits. Each is learnt when it is first needed."""

    template: str
    named_tokens: Mapping[str, str]

    @functools.cached_property
    def reads_strings(self) -> bool:
        """Whether it takes a content that is text."""
        return QUESTION in self.trial([{"role": "user", "content": QUESTION}])

    @functools.cached_property
    def reads_parts(self) -> bool:
        """Whether it takes a content that is a list of parts, which most templates would print as a list."""
        text = self.trial([{"role": "user", "content": [{"type": "text", "text": QUESTION}]}])
        return QUESTION in text and not any(f"{quote}{QUESTION}{quote}" in text for quote in "'\"")

    @functools.cached_property
    def knows_developer(self) -> bool:
        """Whether it names that role. One that prints any role as it comes was not trained on this one."""
        is_named = re.search(r"""["']developer["']""", self.template)
        return bool(is_named) and INSTRUCTION in self._instructed(self.message("developer", INSTRUCTION))

    @functools.cached_property
    def shows_system(self) -> bool:
        """Whether it shows a system message at the start."""
        return INSTRUCTION in self.with_system

    @functools.cached_property
    def with_system(self) -> str:
        """The text of a system message and a question."""
        return self._instructed(self.message("system", INSTRUCTION))

    def shows_all(self, roles: Sequence[str]) -> bool:
        """Whether it shows each of the instructions with which a conversation begins."""
        return self._instructed(*(self.message(role, INSTRUCTION) for role in roles)).count(INSTRUCTION) >= len(roles)

    @functools.cached_property
    def reads_tools(self) -> bool:
        """Whether it shows the variable `tools`."""
        return _FUNCTION in self._offering(description="A function")

    @functools.cached_property
    def needs_descriptions(self) -> bool:
        """Whether it fails on a tool without one, as gpt-oss's does."""
        return self.reads_tools and not self._offering()

    @functools.cached_property
    def reads_tools_from_system(self) -> bool:
        """Whether it takes the tools only as JSON in the system message, as Phi-4-mini's does."""
        system = self.message("system", INSTRUCTION) | {"tools": _FUNCTION}
        return not self.reads_tools and _FUNCTION in self._instructed(system)

    @functools.cached_property
    def drops_calls(self) -> bool:
        """Whether it shows a conversation with calls as if there were none."""
        return bool(self.exchange) and _FUNCTION not in self.exchange

    @functools.cached_property
    def needs_short_ids(self) -> bool:
        """Whether it refuses ids of calls that are as long as OpenAI's."""
        return bool(self.exchange) and not self._exchange("call_" + "a" * 24)

    @functools.cached_property
    def refuses_remarks(self) -> bool:
        """Whether it fails on calls that have both reasoning and content, as gpt-oss's does."""
        remarking = self._exchange("a" * SHORT_ID_LENGTH, ANSWER, reasoning_content=ANSWER)
        return bool(self.exchange) and not remarking

    @functools.cached_property
    def exchange(self) -> str:
        """The text of a call and its result."""
        return self._exchange("a" * SHORT_ID_LENGTH)

    def check_nothing_is_dropped(self, messages: Messages, variables: Mapping[str, Any], first: int) -> None:
        """Refuse a conversation that would lose a role or a call. `first` is its first message's number in an error.

        The conversation is tried with a label in place of each text.
        """
        if len(messages) == 1 and messages[0]["role"] == "user":
            return
        labelled = [self._labelled(message, index) for index, message in enumerate(messages)]
        text = self.trial(labelled, **{**variables, "continue_final_message": False})
        if not text:
            return
        shown = {(int(index), int(place)) for index, place in _LABEL.findall(text)}
        shown_roles = {message["role"] for index, message in enumerate(messages) if (index, 0) in shown}
        for index, message in enumerate(messages):
            where, role = f"messages[{first + index}]", message["role"]
            calls = range(len(message.get("tool_calls", ())))
            if missing := [place for place in calls if (index, place + 1) not in shown]:
                raise InputError(f"{where}.tool_calls[{missing[0]}]: the chat template would leave it out")
            # A template may choose among the turns, or show the system message only before a question, as Mistral's.
            is_turn = role in ("user", "assistant") and (role in shown_roles or not shown_roles)
            is_preamble = index == 0 and role == "system" and self.shows_system
            if text_of(message.get("content")) and not (calls or is_turn or is_preamble or (index, 0) in shown):
                raise InputError(f"{where}.role: the chat template would leave out this {role!r:.60} message")

    def message(self, role: str, text: str) -> Message:
        """A message whose content has a form that the template reads."""
        return {"role": role, "content": text if self.reads_strings else [{"type": "text", "text": text}]}

    def trial(self, messages: Messages, /, **variables: Any) -> str:
        """The text of a trial. A template that refuses it teaches nothing, and may still serve real conversations."""
        with contextlib.suppress(InputError):
            variables = {**self.named_tokens, "add_generation_prompt": False, **variables}
            return render_chat(self.template, messages, variables)
        return ""

    def _labelled(self, message: Mapping[str, Any], index: int) -> Message:
        labelled = dict(message)
        if message.get("content"):
            label = f"trial_label_{index}_0"
            labelled["content"] = label if isinstance(message["content"], str) else [{"type": "text", "text": label}]
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"], start=1)
            labelled["tool_calls"] = [with_function(call, name=f"trial_label_{index}_{place}") for place, call in calls]
        return labelled

    def _instructed(self, *instructions: Message) -> str:
        return self.trial([*instructions, self.message("user", QUESTION)])

    def _offering(self, **keys: str) -> str:
        tool = {"type": "function", "function": {"name": _FUNCTION, **keys, "parameters": _PARAMETERS}}
        return self.trial([self.message("user", QUESTION)], tools=[tool], add_generation_prompt=True)

    def _exchange(self, call_id: str, remark: str = "", **keys: str) -> str:
        call = {"id": call_id, "type": "function", "function": {"name": _FUNCTION, "arguments": {"key": "value"}}}
        calling = self.message("assistant", remark) | {"tool_calls": [call], **keys}
        result = self.message("tool", RESULT) | {"tool_call_id": call_id}
        return self.trial([self.message("user", QUESTION), calling, result])
