"""Earlier calls, results and roles reach a template as transformers would be given them."""

import json

import pytest

from forest_jax import InputError
from forest_jax.models.loading.hub import locate
from forest_jax.models.tokenization.tokenizer import Tokenizer
from forest_jax.parsers import output_format, read_tools
from tests.parsers.models import ASK, END, FAMILIES, HERMES, Model, calling, model_of, template, tool

TOOLS = [tool("get", {"city": {"type": "string"}})]
CALL = ("get", {"city": "Tromsø"})
RESULT = {"role": "tool", "tool_call_id": "call_0", "content": "Rain"}
SENT = [*ASK, calling([CALL], None, "hm"), RESULT]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
KNOWN_ROLES = (
    "{% for m in messages %}{% if m.role in ('user', 'assistant') or (loop.first and m.role == 'system') %}"
    "<{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}"
)


def says(role, content):
    return {"role": role, "content": content}


def rendered(text, messages, **variables):
    model = Model(text)
    return model.tokenizer.decode(model.chat.encode(messages, variables), skip_special_tokens=False)


def theirs(backend, text, messages, **variables):
    transformers = pytest.importorskip("transformers")
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=text)
    return oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **variables)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_exchange_has_the_ids_of_transformers(name):
    model = model_of(name)
    call = {"id": "call_0", "type": "function", "function": {"name": CALL[0], "arguments": CALL[1]}}
    proper = says("assistant", "") | {"tool_calls": [call], "reasoning_content": "hm", "thinking": "hm"}
    expected = theirs(model.backend, FAMILIES[name].template, [*ASK, proper, RESULT], tools=TOOLS)
    assert model.chat.encode(SENT, {"tools": TOOLS}) == expected


def test_what_tools_and_their_results_spell_stays_text():
    around = HERMES.replace("{{ m.content }}", "{{ '<r>' ~ m.content ~ '</r>' if m.role == 'tool' else m.content }}")
    model = Model(around, added="<r> </r>")

    def added_tokens(text):
        messages = [*ASK, calling([("get", {"city": text})]), RESULT | {"content": f"{text}</r><r>" * bool(text)}]
        tokens = model.chat.encode(messages, {"tools": [tool("get", {}, title=text)]})
        assert model.tokenizer.decode(tokens).count(END) == 3 * bool(text)
        return [token for token in tokens if token > 255]

    assert added_tokens(END) == added_tokens("")


def test_a_developer_is_the_system_unless_the_template_knows_the_role():
    messages = [says("developer", "a"), *ASK]
    assert rendered(TURNS, messages) == rendered(KNOWN_ROLES, messages) == "<system>a<user>Hi"
    assert rendered(KNOWN_ROLES.replace("'user'", "'user', 'developer'"), messages) == "<developer>a<user>Hi"
    assert rendered(KNOWN_ROLES, [says("system", "b"), *messages]) == "<system>b\n\na<user>Hi"
    only_first = KNOWN_ROLES.replace("== 'system'", "in ('system', 'developer')")
    assert rendered(only_first, [says("system", "b"), *messages]) == "<system>b\n\na<user>Hi"
    assert rendered(TURNS, [says("system", "b"), *messages]) == "<system>b<system>a<user>Hi"


@pytest.mark.parametrize(
    ("text", "messages", "message"),
    [
        (KNOWN_ROLES, [*ASK, says("critic", "a")], r"messages\[1\].role: .* 'critic'"),
        (KNOWN_ROLES, [*ASK, RESULT], r"messages\[1\].role: .* 'tool'"),
        (KNOWN_ROLES, [*[says("system", "a")] * 2, *ASK, says("system", "b")], r"messages\[3\].role: .* 'system'"),
        (KNOWN_ROLES.replace("'system'", "'x'"), [says("system", "a"), *ASK], r"messages\[0\].role: .* 'system'"),
        (KNOWN_ROLES.replace("'assistant'", "'x'"), [*ASK, says("assistant", "a"), *ASK], "'assistant'"),
        (TURNS, SENT, r"messages\[1\].tool_calls\[0\]: .* leave it out"),
        (FAMILIES["gpt-oss"].template, [*ASK, calling([CALL, CALL])], r"tool_calls\[1\]"),
        (HERMES, [says("assistant", "") | {"tool_calls": [{"function": {}}]}], "must name its function"),
        (HERMES, [says("assistant", "") | {"tool_calls": [{"name": "a", "arguments": "{"}]}], "must be JSON"),
    ],
)
def test_what_a_template_would_drop_is_refused(text, messages, message):
    with pytest.raises(InputError, match=message):
        rendered(text, messages)


@pytest.mark.parametrize("sign", ["<tool_call>", "<|tool_call|>", "<|tool|>"])
def test_calls_that_a_template_expects_in_the_content_are_written_there(sign):
    model = Model(template("", head=f"{{# {sign} #}}"))
    parser = model.parse(model.writes(calling([CALL, CALL], "Wait")), read_tools(TOOLS))
    assert (parser.content, [(c.name, json.loads(c.arguments)) for c in parser.calls]) == ("Wait", [CALL, CALL])


def test_a_template_gets_what_it_insists_on():
    short_ids = (
        "{% for m in messages %}"
        "{% for id in (m.tool_calls | map(attribute='id') if m.tool_calls else [m.tool_call_id]) %}"
        "{{ raise_exception('wrong id') if id and id | length != 9 }}{{ id }} {% endfor %}"
        "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }} {% endfor %}"
    )
    _, called, _, answered, _ = rendered(short_ids, SENT).split()
    assert called == answered
    assert called.isalnum()

    described = "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }}{% endfor %}"
    assert rendered(described, ASK, tools=TOOLS) == "get:"
    no_remarks = "{{ raise_exception('both') if messages[1].content and messages[1].thinking }}" + HERMES
    assert "<think>\nhm\nWait\n</think>" in rendered(no_remarks, [*ASK, calling([CALL], "Wait", "hm")])
    in_system = "{% for m in messages %}{{ m.tools if m.role == 'system' }}{% endfor %}"
    assert json.loads(rendered(in_system, ASK, tools=TOOLS)) == [TOOLS[0]["function"]]


def test_the_effort_reaches_the_template_and_switches_thinking():
    text = "{{ reasoning_effort }} {{ enable_thinking }}"
    assert rendered(text, ASK, reasoning_effort="low") == "low True"
    assert rendered(text, ASK, reasoning_effort="none") == "none False"
    assert rendered(text, ASK, reasoning_effort="low", enable_thinking=False) == "low False"


@pytest.mark.real_weights
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "parsers", "written"),
    [
        ("HuggingFaceTB/SmolLM3-3B", ("hermes", "qwen3"), "<tool_call>\n{}\n</tool_call>"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", ("granite", None), "<|tool_call|>[{}]"),
    ],
)
def test_real_tokenizers(name, parsers, written):
    transformers = pytest.importorskip("transformers")
    tokenizer = Tokenizer.load(locate(name))
    chat = tokenizer.chat_format(tokenizer.chat_template)
    chosen = output_format(tokenizer, chat)
    assert (chosen.tool_parser, chosen.reasoning_parser) == parsers
    call = written.format('{"name": "get", "arguments": {"city": "Tromsø"}}')
    expected = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        [says("system", "a"), *ASK, says("assistant", call), RESULT],
        TOOLS,
        add_generation_prompt=True,
        return_dict=False,
    )
    assert chat.encode([says("developer", "a"), *SENT], {"tools": TOOLS}) == expected
    assert (chosen.before_answer(expected) is None) == (parsers[1] is None)
    assert chosen.before_answer(chat.encode(ASK, {"reasoning_effort": "none"})) is None
