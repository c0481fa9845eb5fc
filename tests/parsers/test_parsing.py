"""Outputs come apart into what their templates would put together again."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forest_jax import InputError
from forest_jax.models.tokenization.files import TokenizerParts
from forest_jax.models.tokenization.tokenizer import Tokenizer
from forest_jax.parsers import output_format, read_tools
from tests.parsers.models import (
    ASK,
    FAMILIES,
    HERMES,
    THINK,
    Model,
    calling,
    calls_of,
    model_of,
    parts,
    template,
    tool,
)

PROPERTIES = {
    "a_text": {"type": "string"},
    "b_count": {"type": "integer"},
    "c_maybe": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "d_tree": {"$ref": "#/$defs/tree"},
}
TOOLS = [tool("get", PROPERTIES, **{"$defs": {"tree": {"type": "object"}}}), tool("get.more", PROPERTIES), tool("now")]
USE = read_tools(TOOLS)

TEXTS = st.text('a1 \n"\\{}[],:<>/é🦔', max_size=8) | st.sampled_from(["12", "null", "true", '{"a": 1}'])
VALUES = st.recursive(
    TEXTS | st.integers() | st.booleans() | st.none() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "y", "name"]), inner),
    max_leaves=4,
)
OPTIONAL = {"a_text": TEXTS, "b_count": st.integers(), "c_maybe": st.booleans() | st.none()}
ARGUMENTS = st.fixed_dictionaries({}, optional=OPTIONAL | {"d_tree": st.fixed_dictionaries({"x": VALUES})})
CALLS = st.tuples(st.just("get"), ARGUMENTS) | st.tuples(st.sampled_from(["get.more", "now"]), st.just({}))
WORDS = st.sampled_from(["", "So", "a < b\n\n[c] é🦔 {d}"])
SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=4)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_formats_are_chosen_by_the_template(name):
    chosen = model_of(name).format
    assert (chosen.tool_parser, chosen.reasoning_parser) == FAMILIES[name].parsers


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=25)
@given(reasoning=WORDS, content=WORDS, calls=st.lists(CALLS, max_size=3), sizes=SIZES)
def test_a_message_comes_back_from_its_template(name, reasoning, content, calls, sizes):
    model, family = model_of(name), FAMILIES[name]
    reasoning = reasoning if family.parsers[1] else ""
    calls = calls[: family.most_calls]
    content = content if family.has_text_with_calls or not calls else ""
    parser = model.parse(model.writes(calling(calls, content, reasoning)), USE, sizes=sizes)
    assert (parser.reasoning, parser.content, calls_of(parser)) == (reasoning, content, calls)
    assert len({call.id for call in parser.calls}) == len(calls)
    assert all(re.fullmatch(r"[A-Za-z0-9]{9}" if "mistral" in name else r"call_\w{24}", c.id) for c in parser.calls)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=40)
@given(data=st.data(), sizes=SIZES, is_cut=st.booleans())
def test_a_damaged_output_gives_the_same_parts_however_it_is_cut(name, data, sizes, is_cut):
    model = model_of(name)
    calls = [("get", {"a_text": "x\ny", "b_count": 1, "d_tree": {"x": ["é"]}}), ("now", {})]
    output = model.writes(calling(calls[: FAMILIES[name].most_calls], "So", "hm"))
    places = st.integers(1, len(output))
    for _ in range(data.draw(st.integers(1, 2))):
        start = data.draw(places)
        output = output[: data.draw(places)] + output[start : start + data.draw(places)]
    cut, whole = (model.parse(output, USE, sizes=each, is_cut=is_cut) for each in (sizes, [10**9]))
    assert (parts(cut), cut.reasoning_tokens) == (parts(whole), whole.reasoning_tokens)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_text_is_lost_wherever_an_output_ends_or_goes_wrong(name):
    """Only the letter Ж is the model's own, so it can be counted."""
    model = model_of(name)
    output = model.writes(calling([("get", {"a_text": "Ж", "d_tree": {"Ж": ["Ж"]}})], "Ж", "Ж"))
    for end in range(1, len(output)):
        damaged = [] if name == "gpt-oss" else [output[:end] + model.ids("Ж") + output[end:]]  # not into a header
        for ids in [output[:end], *damaged]:
            parser = model.parse(ids, USE, is_cut=len(ids) == end)
            assert repr(parts(parser)).count("Ж") == model.tokenizer.decode(ids).count("Ж"), parts(parser)


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_are_streamed_and_do_not_look_whole_if_cut_off(name):
    model = model_of(name)
    output = model.writes(calling([("get", {"a_text": "x" * 50, "b_count": 7})]))
    parser = model.parse(output[: output.index(model.ids("7")[0])], USE, sizes=[1], is_cut=True)
    assert sum("x" in delta.call.arguments for delta in parser.deltas if delta.call) == 51
    with pytest.raises(json.JSONDecodeError):
        calls_of(parser)


@pytest.mark.parametrize("name", ["qwen3", "mistral", "gemma"])
def test_a_marker_that_is_only_spelt_is_text(name):
    model = model_of(name)
    text = model.tokenizer.decode(model.writes(calling([("now", {})], "So", "hm")), skip_special_tokens=False)
    assert parts(model.parse(model.spelt(text), USE)) == ("", text, [])


GET = '{"name": "get", "arguments": {"b_count": 1}}'
ONE = [("get", {"b_count": 1})]


@pytest.mark.parametrize(
    ("name", "output", "content", "calls"),
    [
        ("qwen3", '<tool_call>{"arguments":{"b_count":1},"name":"get"}</tool_call>', "", ONE),
        ("qwen3", '<tool_call>{"name": "get", "arguments": "{\\"b_count\\": 1}"}', "", ONE),
        ("qwen3", f"<tool_call>[{GET}, {GET}]</tool_call>", "", ONE * 2),
        ("qwen3", f"A\n<tool_call>{GET[:-1]}\n</tool_call>\nB", "A\n\nB", ONE),
        ("qwen3", '<tool_call>{"name": "other"}</tool_call>', "", [("other", {})]),
        ("qwen3", '<tool_call>{"name":"f","arguments":{"a":"\n</tool_call>"}}', "", [("f", {"a": "\n</tool_call>"})]),
        ("qwen3", "Use <tool_call> tags </think>\n", "Use <tool_call> tags </think>\n", []),
        ("qwen3", "\n  indented \n", "\n  indented \n", []),
        ("llama", f"<|python_tag|>{GET}; {GET}", "", ONE * 2),
        ("llama", '{"type": "function", "name": "get", "parameters": {"b_count": 1}}', "", ONE),
        ("llama", '{"name": "Ada", "parameters": {}}', '{"name": "Ada", "parameters": {}}', []),
        ("llama", '{"name": "get"}', '{"name": "get"}', []),
        ("old mistral", f'[TOOL_CALLS] [{GET[:-1]}, "id": "abcdefghi"}}]', "", ONE),
        ("mistral", '[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]{"b_count": 1}', "", ONE),
        ("granite", f"<tool_call>[{GET}]", "", ONE),
        ("granite", f" [{GET}]", "", ONE),
        ("granite", "[a link](b)", "[a link](b)", []),
        ("qwen3.5", "<function=get><parameter=b_count>1</parameter></function></tool_call>", "", ONE),
        ("qwen3.5", "<function=get><parameter=c_maybe>\nTrue\n</parameter>", "", [("get", {"c_maybe": True})]),
        ("qwen3.5", "<function=get><parameter=b_count>NaN</parameter>", "", [("get", {"b_count": "NaN"})]),
        ("qwen3.5", "<think>hm<tool_call><function=now></function></tool_call>", "", [("now", {})]),
        ("glm", "<tool_call>get<arg_key>b_count</arg_key><arg_value>1</arg_value></tool_call>", "", ONE),
        ("gemma", '<|tool_call>call:get{ <|"|>b_count<|"|>: 1, }<tool_call|>', "", ONE),
        ("gpt-oss", ' to=functions.get<|channel|>commentary json<|message|>{"b_count": 1}', "", ONE),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant<|channel|>analysis to=get<|message|>{}",
            "Wait",
            [("get", {})],
        ),
        ("gpt-oss", "no header", "no header", []),
    ],
)
def test_what_models_write_beside_the_usual_form(name, output, content, calls):
    parser = model_of(name).parse(output, USE, sizes=[1])
    assert (parser.content, calls_of(parser)) == (content, calls)


def test_the_request_decides_which_calls_count():
    model = model_of("qwen3")
    output = model.writes(calling([("now", {}), *ONE]))
    assert calls_of(model.parse(output, read_tools(TOOLS, None, False))) == [("now", {})]
    for use in (None, read_tools(TOOLS, "none")):
        assert parts(model.parse(output, use)) == ("", model.tokenizer.decode(output), [])


@pytest.mark.parametrize("sizes", [[1], [100]])
def test_stop_strings_cut_an_output_with_markers(sizes):
    output = '[THINK]a[/THINK]b ST[TOOL_CALLS]now[ARGS]{} STOP c[TOOL_CALLS]get[ARGS]{"b_count": 1}'
    assert parts(model_of("mistral").parse(output, USE, sizes=sizes, stop=["STOP"])) == ("a", "b ST", [("now", "{}")])
    output = f"<tool_call>{GET}</tool_call><tool_call>{GET}</tool_call>"
    for stop in ("</tool_call>", "call><"):
        parser = model_of("qwen3").parse(output, USE, sizes=sizes, stop=[stop])
        assert calls_of(parser) == ONE


@pytest.mark.parametrize("added", ["", "<think> </think>"])
@pytest.mark.parametrize(
    ("cue", "output", "expected"),
    [
        ("\n", "<think>abc</think>\nd", ("abc", "d")),
        ("\n<think>\n", "abc</think>\nd", ("abc", "d")),
        ("\n<think>\n", "abc", ("abc", "")),
        ("\n<think>\n\n</think>\n", "<think>a</think>d", ("", "<think>a</think>d")),
    ],
)
def test_the_prompt_may_open_or_close_the_reasoning(added, cue, output, expected):
    model = Model(template("", THINK, cue=cue), added=added)
    prompt = model.chat.encode([{"role": "user", "content": "<think>"}], {})
    parser = model.parse(output, prompt=prompt, is_cut=True)
    assert (parser.reasoning, parser.content, parser.reasoning_tokens) == (*expected, len(expected[0]))


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
def test_a_continued_message_goes_on_in_its_part(name):
    model = model_of(name)
    begun = [*ASK, {"role": "assistant", "content": "So", "reasoning_content": "hm"}]
    for key, expected in (("content", ("", "on", [])), ("reasoning_content", ("on", "", []))):
        prompt = model.chat.encode(begun, {"continue_final_message": key})
        assert parts(model.parse("on", prompt=prompt)) == expected


def test_granites_answer_loses_its_tags():
    model = Model(template("", "<think>...</think><response></response>"))
    assert parts(model.parse("<think>a</think><response>b</response>", sizes=[1])) == ("a", "b", [])


def test_the_config_overrides_the_choice():
    output = f"<think>a</think><tool_call>{GET}</tool_call>"
    assert Model(HERMES, reasoning_parser="none").parse(output, USE).content == "<think>a</think>"
    named = Model(template(""), tool_parser="hermes", reasoning_parser="deepseek_r1").parse(output, USE)
    assert (named.reasoning, calls_of(named)) == ("a", ONE)
    assert Model(template(""), added="<think> </think>").format.reasoning_parser == "qwen3"
    with pytest.raises(InputError, match=r"chat\.tool_parser: .* did you mean 'hermes'"):
        Model(HERMES, tool_parser="hermos")
    with pytest.raises(InputError, match="go with no other format"):
        Model(HERMES, tool_parser="openai")


def test_the_format_of_calls_comes_from_the_template_for_tools():
    plain = "{{ messages[0].content }}"
    tokenizer = Tokenizer(TokenizerParts(model_of("qwen3").backend, {}, {"default": plain, "tool_use": HERMES}))
    chosen = output_format(tokenizer, tokenizer.chat_format(plain))
    assert (chosen.tool_parser, chosen.structured_outputs([1], USE)) == ("hermes", None)
