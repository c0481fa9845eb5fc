"""The formats that are known, under vLLM's names, each with the signs of it in a chat template."""

from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple, TypeVar

from forest_jax.errors import InputError, nearest
from forest_jax.parsers.calls.base import BARE, CallFormat
from forest_jax.parsers.calls.gemma_calls import GemmaCalls
from forest_jax.parsers.calls.json_calls import MistralCalls, ObjectCalls
from forest_jax.parsers.calls.xml_calls import XmlCalls
from forest_jax.parsers.layouts import ReasoningTags

T = TypeVar("T")


class Known(NamedTuple, Generic[T]):
    """A format.

    Attributes:
        names: what it is called, the usual name first. Versions of one format share theirs.
        signs: the texts that a template for it holds.
        format: None for Harmony, which is a layout of its own.
    """

    names: tuple[str, ...]
    signs: tuple[str, ...]
    format: T | None


# For forced calls where no format is known. Any model can write JSON.
PLAIN_CALLS = ObjectCalls(openers=(BARE,), bare_start="[", is_list=True)

_QWEN_XML = XmlCalls(
    openers=("<tool_call>", "<function="),  # Qwen3-Coder sometimes leaves out the first
    function=("<function=", "</function>"),
    name_end=">",
    key=("<parameter=", ">"),
    value=("", "</parameter>"),
    pad="\n",
    ends_reasoning=True,
)
_GLM = XmlCalls(openers=("<tool_call>",), key=("<arg_key>", "</arg_key>"), value=("<arg_value>", "</arg_value>"))
_MISTRAL = MistralCalls(openers=("[TOOL_CALLS]",), has_short_ids=True)
_OLD_MISTRAL = ObjectCalls(openers=("[TOOL_CALLS]",), is_list=True, has_short_ids=True)
_NEMOTRON = ObjectCalls(openers=("<TOOLCALL>",), closer="</TOOLCALL>", is_list=True)
_PHI = ObjectCalls(openers=("<|tool_call|>",), closer="<|/tool_call|>", bare_start="[", is_list=True)
_PHI_IN_VLLM = ObjectCalls(openers=("functools",), is_list=True)
_GRANITE = ObjectCalls(openers=("<|tool_call|>", "<tool_call>"), bare_start="[", is_list=True)
_HERMES = ObjectCalls(openers=("<tool_call>",), closer="</tool_call>", pad="\n")
_LLAMA = ObjectCalls(openers=(BARE, "<|python_tag|>"), bare_start="{", arguments_key="parameters", has_one_call=True)

# The first whose signs are all there is taken, so the more particular come first.
CALL_FORMATS: Sequence[Known[CallFormat]] = (
    Known(("openai",), ("<|channel|>", "<|message|>"), None),
    Known(("gemma4",), ("<|tool_call>",), GemmaCalls(openers=("<|tool_call>",))),
    Known(("glm45", "glm47"), ("<tool_call>", "<arg_key>"), _GLM),
    Known(("qwen3_coder", "qwen3_xml"), ("<tool_call>", "<function=", "<parameter="), _QWEN_XML),
    Known(("mistral",), ("[TOOL_CALLS]", "[ARGS]"), _MISTRAL),
    Known(("mistral",), ("[TOOL_CALLS]",), _OLD_MISTRAL),
    Known(("nemotron_json",), ("<TOOLCALL>",), _NEMOTRON),
    Known(("phi4_mini_json",), ("functools[",), _PHI_IN_VLLM),
    Known(("phi4_mini_json",), ("<|tool|>",), _PHI),
    Known(("granite",), ("<|tool_call|>",), _GRANITE),
    Known(("hermes", "granite4"), ("<tool_call>",), _HERMES),
    Known(("llama3_json", "llama4_json"), ("<|start_header_id|>", "ipython"), _LLAMA),
)

_THINK = ReasoningTags("<think>", "</think>")
_GRANITE_THINK = ReasoningTags("<think>", "</think>", around_answer=("<response>", "</response>"))
_GRANITE_PHRASES = ReasoningTags("Here is my thought process:", "Here is my response:")

REASONING_FORMATS: Sequence[Known[ReasoningTags]] = (
    Known(("openai_gptoss",), ("<|channel|>", "<|message|>"), None),
    Known(("gemma4",), ("<|channel>", "<channel|>"), ReasoningTags("<|channel>", "<channel|>", label="thought\n")),
    Known(("mistral",), ("[THINK]",), ReasoningTags("[THINK]", "[/THINK]")),
    Known(("granite",), ("<think>", "<response>"), _GRANITE_THINK),
    Known(("granite",), ("Here is my thought process",), _GRANITE_PHRASES),
    Known(("qwen3", "deepseek_r1", "glm45", "nemotron_v3"), ("</think>",), _THINK),
    Known(("qwen3",), ("<think>",), _THINK),
)


def choose(
    table: Sequence[Known[T]], key: str, name: str, template: str, tokens: Collection[str] = ()
) -> Known[T] | None:
    """The format that a config's key asks for. A sign may also be one of some `tokens`."""
    if name == "none":
        return None
    named = [known for known in table if name == "auto" or name in known.names]
    if not named:
        names = {"auto", "none", *(each for known in table for each in known.names)}
        raise InputError(f"{key}: unknown format {name!r:.60}; {nearest(name, names)}")
    for others in ((), tokens):
        for known in named:
            if all(sign in template or sign in others for sign in known.signs):
                return known
    return None if name == "auto" else named[-1]
