"""The grammars for calls and for reasoning, run by llguidance."""

import json
import random

import jsonschema
import pytest

from forest_jax import InputError
from forest_jax.config.structured import StructuredOutputs
from forest_jax.parsers import read_tools
from tests.parsers.models import FAMILIES, HERMES, THINK, Model, calling, calls_of, model_of, template, tool

NODE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}, "tag": {"const": "leaf"}},
    "required": ["tag"],
    "additionalProperties": False,
}
PROPERTIES = {
    "city": {"type": "string", "minLength": 2, "maxLength": 6},
    "code": {"type": ["string", "null"], "pattern": r"^[a-c]/\d$"},
    "day": {"type": "string", "format": "date"},
    "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 7}, "minItems": 1, "maxItems": 3},
    "node": {"$ref": "#/$defs/node", "description": "A chain"},
    "note": {"type": "string"},
    "unit": {"enum": ["c", "celsius", 5]},
}
WEATHER = tool("get", PROPERTIES, ["city", "unit"], True, additionalProperties=False, **{"$defs": {"node": NODE}})
TOOLS = [WEATHER, tool("get_time", strict=True)]
GOOD = {"city": "Oslo", "code": None, "day": "2024-02-29", "days": [1, 7], "node": {"tag": "leaf"}, "unit": "c"}
BAD = [
    {"city": "O"},
    {"code": "d/1"},
    {"day": "2023-02-30"},
    {"days": []},
    {"days": [8]},
    {"node": {}},
    {"unit": "f"},
    {"zone": 1},
]
NOW = ("get_time", {})
ANSWER = StructuredOutputs(json={"properties": {"n": {"type": "integer"}}, "required": ["n"], "type": "object"})


def said(name, calls=(), content=None):
    return model_of(name).writes(calling(calls, content, "hm"))


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_in_the_models_own_form_is_allowed_only_if_it_follows_its_schema(name, choice):
    model, family = model_of(name), FAMILIES[name]
    grammar = model.grammar(TOOLS, choice)
    calls = [("get", GOOD), NOW][: family.most_calls]
    assert model.allows(grammar, said(name, calls))
    assert model.allows(grammar, model.writes(calling([NOW])))
    for wrong in [*(("get", GOOD | change) for change in BAD), ("get", {"city": "Oslo"}), ("got", GOOD)]:
        assert not model.allows(grammar, said(name, [wrong])), wrong
    assert model.allows(grammar, said(name, content="Just [text]")) == (choice == "auto")
    if family.has_text_with_calls:
        assert model.allows(grammar, said(name, calls, "Wait")) == (choice == "auto")
    if family.most_calls > 1:
        assert not model.allows(model.grammar(TOOLS, choice, parallel=False), said(name, calls))


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_grammar_allows_is_parsed_into_valid_calls(name):
    model = model_of(name)
    start, rng = model.matcher(model.grammar(TOOLS, "required")), random.Random(0)
    schemas = {"get": WEATHER["function"]["parameters"], "get_time": {"const": {}}}
    closers = [marker for marker in model.format.layout.markers if marker not in model.format.markers.ids]
    names = []
    for _ in range(12):
        matcher, output = start.deep_copy(), []
        while model.end not in output:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            step = [rng.choice(allowed)]
            if len(allowed) > 100 and rng.random() < 0.5:  # free text would hardly ever end by chance
                endings = [[token] for token in allowed if token > 255] + [*map(model.spelt, ['"', *closers])]
                step = rng.choice([step, *(ids for ids in endings if matcher.validate_tokens(ids) == len(ids))])
            assert step == [model.end] or matcher.consume_tokens(step), matcher.get_error()
            output += step
        parser = model.parse(output[:-1], read_tools(TOOLS, "required"))
        assert parser.calls
        assert not parser.content
        for called, arguments in calls_of(parser):
            jsonschema.validate(arguments, schemas[called], format_checker=jsonschema.FormatChecker())
            names.append(called)
    assert "get" in names


@pytest.mark.parametrize("name", FAMILIES)
def test_with_a_response_format_the_answer_is_that_or_a_call(name):
    model = model_of(name)
    grammar = model.grammar([tool("free", {"a": {"not": {}}})], form=ANSWER)
    assert model.allows(grammar, said(name, content='{"n": 1}'))
    assert model.allows(grammar, said(name, [("free", {"any": ["thing", {"at": 1}]})]))
    assert not model.allows(grammar, said(name, content='{"n": true}'))
    assert not model.allows(grammar, said(name, content="Text"))


def test_qwens_grammar_allows_pythons_words_and_a_last_newline():
    model = model_of("qwen3.5")
    grammar = model.grammar([tool("f", {"on": {"const": True}})], "required")
    output = "<tool_call>\n<function=f>\n<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
    assert model.allows(grammar, output)
    assert not model.allows(grammar, output.replace("True", "False"))


def test_descriptions_do_not_count_in_a_grammars_size():
    model, value = model_of("qwen3"), {"description": "kept"}
    tools = [tool("f", {"description": {"const": value, "description": "x" * 2**18}}, ["description"])]
    grammar = model.grammar(tools, "required")
    assert model.allows(grammar, said("qwen3", [("f", {"description": value})]))
    assert not model.allows(grammar, said("qwen3", [("f", {"description": {}})]))


def test_which_tools_a_choice_leaves():
    model, loose = model_of("qwen3"), [tool("a", {"n": {"type": "integer"}}), tool("b")]
    named = model.grammar(loose, {"type": "function", "function": {"name": "a"}})
    assert model.allows(named, said("qwen3", [("a", {"n": 1})]))
    for calls in ([("b", {})], [("a", {"n": "x"})], [("a", {})] * 2):
        assert not model.allows(named, said("qwen3", calls))
    only_a = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("a")]}}
    assert model.allows(model.grammar(loose, only_a), said("qwen3", [("a", {"n": "x"})]))
    assert not model.allows(model.grammar(loose, only_a), said("qwen3", [("b", {})]))
    assert model.format.structured_outputs(model.prompt, read_tools(loose)) is None
    assert model.format.structured_outputs(model.prompt, read_tools(TOOLS, "none"), ANSWER) is ANSWER


def test_a_call_can_be_forced_where_no_format_is_known():
    model, output = Model(template("")), '[{"name": "get_time", "arguments": {}}]'
    assert model.allows(model.grammar(TOOLS, "required"), output)
    assert calls_of(model.parse(output, read_tools(TOOLS, "required"))) == [NOW]


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.parsers[1]])
def test_a_form_binds_only_the_answer(name):
    model = model_of(name)
    grammar = f'start: before_answer "yes"\n{model.format.before_answer(model.prompt)}'
    assert model.allows(grammar, said(name, content="yes"))
    assert model.allows(grammar, model.writes(calling([], "yes")))
    assert not model.allows(grammar, said(name, content="no"))


def test_reasoning_that_the_prompt_has_opened_must_be_closed_and_closed_reasoning_stays_so():
    opened = Model(template("", THINK, cue="\n<think>\n"), added="<think> </think>")
    grammar = f'start: before_answer "yes"\n{opened.format.before_answer(opened.prompt)}'
    assert opened.allows(grammar, "hm</think>\n\nyes")
    assert not opened.allows(grammar, "yes")
    closed = Model(template("", THINK, cue="\n<think></think>"), added="<think> </think>")
    assert closed.format.before_answer(closed.prompt) is None
    for name in ("qwen3", "gpt-oss", "llama"):
        assert model_of(name).format.before_answer(model_of(name).ids("A plain text goes on")) is None


@pytest.mark.parametrize("name", ["qwen3.5", "gemma"])
@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"minProperties": 1}, "minProperties"),
        ({"properties": {"a": {"type": "string", "not": {"const": "b"}}}}, "not"),
        ({"properties": {"a": {"oneOf": [{"type": "string"}, {"type": "null"}]}}}, "oneOf"),
        ({"properties": {"a": {"type": "string", "format": "colour"}}}, "format"),
        ({"properties": {"a": {"type": "string", "pattern": "(?=a)"}}}, "pattern"),
        ({"properties": {"a": {"type": "string", "maxLength": "2"}}}, "maxLength"),
        ({"properties": {"a": {"type": "text"}}}, "type"),
        ({"properties": {"a": {"$ref": "#/$defs/none"}}}, r"\$ref"),
        ({"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}] * 2}}, "$ref": "#/$defs/a"}, r"\$ref or anyOf"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named(name, keywords, named):
    tools = [{"type": "function", "function": {"name": "f", "parameters": keywords}}]
    with pytest.raises(InputError, match=f"tools: the parameters of f: {named}: "):
        model_of(name).grammar(tools, "required")


def nested(levels):
    return json.loads('{"items": ' * levels + "{}" + "}" * levels)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({},), "tools: must be a list"),
        (([{"type": "web_search"}],), r"tools\[0\].type: only function"),
        (([{"type": "function"}],), r"tools\[0\].function: must be an object"),
        (([tool("a b")],), r"tools\[0\].function.name: must be"),
        (([tool("a" * 129)],), "1 to 128"),
        (([tool("a"), tool("a")],), r"tools\[1\].function.name: another tool"),
        (([tool("a", strict="yes")],), "strict: must be true or false"),
        (([tool("a", {}, type="array")],), "parameters.type: must be object"),
        (([tool("a")] * 513,), "the limit is 512"),
        (([tool("a", {}, title="x" * 2**20)],), "limit of 1 MiB"),
        (([tool("a", nested(70))],), "nested more than"),
        (([], "required"), "tool_choice: needs tools"),
        ((TOOLS, "any"), "tool_choice: must be none, auto"),
        ((TOOLS, {"type": "function", "function": {"name": "got"}}), "did you mean 'get'"),
        ((TOOLS, None, "no"), "parallel_tool_calls: must be"),
    ],
)
def test_wrong_tools_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        read_tools(*arguments)


def test_tools_are_refused_where_they_cannot_work():
    for model, message in [
        (Model("{{ messages[0].content }}<tool_call>"), "chat template does not show them"),
        (Model(HERMES, tool_parser="none"), "turned off"),
        (Model(template("")), "auto needs the model's format"),
    ]:
        with pytest.raises(InputError, match=message):
            model.grammar(TOOLS)
    with pytest.raises(InputError, match=r"cannot go with structured_outputs\.grammar"):
        model_of("qwen3").grammar(TOOLS, form=StructuredOutputs(grammar='start: "a"'))
    with pytest.raises(InputError, match="limit of 256 KiB"):
        model_of("qwen3").grammar([tool("a", {}, title="x" * 2**18)], "required")
