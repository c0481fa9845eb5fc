"""Schemas, regular expressions, choices and grammars hold at every node, and make trees better."""

import calendar
import itertools
import json
import re
import threading

import jax
import jsonschema
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from forest_jax import Engine, InputError, SamplingParams, load_model
from forest_jax.config.files import load_config
from forest_jax.config.schema import parse
from forest_jax.engine.builder import build_engine
from forest_jax.engine.structured import compiler
from forest_jax.engine.structured.matcher import Matcher
from forest_jax.engine.structured.shaping import Candidates, Shaped, Tree, shape
from forest_jax.engine.warm_up import Job
from forest_jax.models.tokenization.tokenizer import Tokenizer
from tests.engine.schemas import random_schema
from tests.parsers.models import THINK, template
from tests.tiny import byte_tokenizer, random_prompts, token_ids, tokens_per_round, write_checkpoint

PROMPTS = random_prompts(3, longest=12)
PERSON = {
    "type": "object",
    "properties": {"given name": {"enum": ["Ada", "Grace"]}, "is retired": {"type": "boolean"}},
    "required": ["given name", "is retired"],
    "additionalProperties": False,
}
BYTES = byte_tokenizer()


def form(max_tokens=80, sampling=None, **outputs):
    return SamplingParams(structured_outputs=outputs, max_tokens=max_tokens, **sampling or {})


def run_to_the_end(engine):
    results = {}
    while engine.unfinished:
        results |= {update.index: update.result for update in engine.step() if update.result}
    return results


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 100), marks=pytest.mark.exhaustive)], ids=str)
def test_answers_validate_and_equal_those_of_plain_decoding(engine, plain, seeds):
    schemas = [random_schema(seed) for seed in seeds]
    params = [form(sampling={"temperature": 1, "seed": 3}, json=schema) for schema in schemas]
    prompts = random_prompts(len(schemas), longest=12)
    results = engine.generate(prompts, params)
    assert token_ids(results) == token_ids(plain.generate(prompts, params))
    assert {result.finish_reason for result in results} <= {"stop", "length"}
    ended = [
        (result, schema) for result, schema in zip(results, schemas, strict=True) if result.finish_reason == "stop"
    ]
    assert len(ended) > 0.7 * len(schemas)
    for result, schema in ended:
        jsonschema.validate(
            json.loads(result.text), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
        )


def test_greedy_tokens_are_the_best_that_keep_the_form(engine, naive):
    """The oracle knows no grammar: it tests whether the text still begins one of the choices."""
    choices = ["abc", "abd", "b", "café au lait", "cab"]
    spelt = [BYTES.encode(text).ids for text in choices]
    for prompt, result in zip(PROMPTS, engine.generate(PROMPTS, form(choice=choices)), strict=True):
        output = []
        while output not in spelt:
            allowed = [ids[len(output)] for ids in spelt if ids[: len(output)] == output]
            output.append(max(allowed, key=naive.logits(prompt + output).__getitem__))
        assert (result.token_ids, result.finish_reason) == (output, "stop")


@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        ({"guided_regex": "[a-f]{3}/[0-9]{2}"}, "[a-f]{3}/[0-9]{2}"),
        ({"guided_choice": ['a "b"', "🦔\n"]}, 'a "b"|🦔\n'),
        ({"guided_choice": ["\x7f\x00"]}, "\x7f\x00"),
        ({"guided_json": {"const": []}, "guided_whitespace_pattern": r"[\s]{1,9}"}, r"\[[ \t\r\n]*\]"),
        ({"guided_grammar": 'root ::= "(" [xy] [xy] ")"'}, r"\([xy]{2}\)"),
        ({"structured_outputs": {"grammar": 'start: "[" (A ",")~2 "]"\nA: /[0-3]/'}}, r"\[([0-3],){2}\]"),
        ({"guided_json": json.dumps({"enum": [[1, 2]]})}, r"\[1, 2\]"),
        ({"guided_json": {"enum": [[1, 2]]}, "guided_whitespace_pattern": "\t{1,2}"}, r"\[\t*1\t*,\t*2\t*\]"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 5}}}}, "5"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 2}, r'\{["}]'),
        (
            {
                "structured_outputs": {
                    "json": {"type": "object", "properties": {}},
                    "disable_additional_properties": True,
                }
            },
            "{}",
        ),
    ],
)
def test_each_spelling(engine, params, pattern):
    for result in engine.generate(PROMPTS, SamplingParams(temperature=1, **params)):
        assert re.fullmatch(pattern, result.text), result


def test_forced_tokens_cost_no_round_even_if_the_drafter_knows_nothing(make_engine, plain):
    results = make_engine("retrieval", max_concurrency=1).generate(PROMPTS, form(json=PERSON))
    assert token_ids(results) == token_ids(plain.generate(PROMPTS, form(json=PERSON)))
    assert tokens_per_round(results) > 4.5  # of at most 6, and the prompt's round gives one


def test_the_drafter_goes_on_from_forced_tokens(engine):
    """Two forced tokens and then a free one, which only a drafter that has read those two can guess."""
    results = engine.generate(PROMPTS, form(regex="(--[a-zA-Z0-9]){16}"))
    assert tokens_per_round(results) > 3.6


def test_no_forbidden_node_is_verified(engine):
    with engine.trace() as trace:
        engine.generate(PROMPTS, form(regex="[a-zA-Z]{20}"))
    drafted = [token for step in trace._rounds for tree in step["trees"] for token in tree["token"][1:]]
    assert len(drafted) > 20
    assert all(BYTES.decode([token]).isalpha() for token in drafted)


def test_it_ends_on_a_stop_token_only_where_the_form_is_whole(engine):
    (end,) = BYTES.encode("$").ids
    params = form(regex="[0-9]{4,}", sampling={"stop_token_ids": [end], "logit_bias": {end: 100}})
    for result in engine.generate(PROMPTS, params):
        assert (len(result.text), result.token_ids[-1], result.finish_reason) == (4, end, "stop")


def test_a_constraint_holds_beside_it(engine):
    odd = BYTES.encode("13579").ids
    results = engine.generate(PROMPTS, form(regex="[0-4]{9}"), constraint=lambda _: odd)
    assert {digit for result in results for digit in result.text} == {"1", "3"}


def test_a_form_binds_only_what_follows_the_reasoning(tmp_path):
    folder = write_checkpoint(tmp_path, vocab=258)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(f"{folder}/tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template("", THINK, cue="<think>")}))
    engine = Engine(load_model(folder))
    thought = tokenizer.encode("hm, {so}</think>").ids

    def thinks_briefly(output):
        return thought[len(output) :][:1] or None

    for outputs, answer in [({"json": {"const": [1, 2]}}, "[1, 2]"), ({"choice": ["a b"]}, "a b")]:
        (result,) = engine.generate("Hi", form(**outputs), constraint=thinks_briefly)
        assert re.fullmatch(r"hm, \{so\}</think>\s*" + re.escape(answer), result.text), result
        assert engine.generate("Hi", form(**outputs, enable_in_reasoning=True))[0].text == answer


def test_a_dead_end_or_a_refused_form_fails_that_request_alone(engine, naive):
    params = [form(grammar='start: "ab" /[a&&b]/'), form(json={"type": "array", "uniqueItems": True}), None]
    dead, refused, free = engine.generate(PROMPTS, params)
    assert (dead.text, dead.error) == ("ab", "the grammar allows no token after 2 tokens")
    assert "uniqueItems" in refused.error
    assert free.token_ids == naive.greedy(PROMPTS[2], 24)


def test_other_requests_end_while_a_grammar_compiles(engine, naive, monkeypatch):
    may_end = threading.Event()
    monkeypatch.setattr(compiler, "_try_apart", lambda text: may_end.wait(60) and text)
    slow, dropped = (engine.submit(PROMPTS[0], form(choice=[word])) for word in ("slow", "dropped"))
    free = engine.submit(PROMPTS[1])
    engine.abort(dropped)
    results = {}
    while free not in results:
        results |= {update.index: update.result for update in engine.step() if update.result}
    assert (list(results), results[free].token_ids) == ([free], naive.greedy(PROMPTS[1], 24))
    may_end.set()
    assert {index: result.text for index, result in run_to_the_end(engine).items()} == {slow: "slow"}


def test_a_failure_to_compile_is_not_kept(plain, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(compiler.sys, "executable", "/missing/python")
        assert "/missing/python" in plain.generate(PROMPTS[:1], form(choice=["again"]))[0].error
    assert plain.generate(PROMPTS[:1], form(choice=["again"]))[0].text == "again"


def test_preemption_keeps_the_place_in_the_grammar(engine, plain):
    index = engine.submit(PROMPTS[0], form(regex="[a-z]{9}[0-9]{30}"))
    scheduler = engine._engine.core.scheduler
    while not scheduler.running or len(scheduler.running[0].output) < 6:
        engine.step()
    scheduler.preempt(scheduler.running[0])
    (expected,) = plain.generate(PROMPTS[:1], form(regex="[a-z]{9}[0-9]{30}"))
    assert run_to_the_end(engine)[index].token_ids == expected.token_ids


CHAIN = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(4000)} | {"d4000": {}}


@pytest.mark.parametrize(
    ("outputs", "named"),
    [
        ({"json": {"properties": {"a": {"contains": {}}}}}, "contains"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json": {"type": "string", "format": "sonnet"}}, "format: sonnet"),
        ({"json": {"type": "string", "pattern": "(?=a)"}}, "pattern: .*look-around"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"$ref": "#/$defs/d0", "$defs": CHAIN}}, r"\$ref .* nested too deeply"),
        ({"json": {"const": float("nan")}}, "JSON"),
        ({"json": {"type": "array", "x-guidance": {"item_separator": ";"}}}, "x-guidance"),
        ({"json": {"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 3}}, r"\$schema"),
        ({"json": {"prefixItems": [{"type": "null"}], "additionalItems": False}}, "additionalItems"),
        ({"json": {"properties": {"default": {"minProperties": 2}}}}, "minProperties"),
        ({"json": {"$ref": "#/components/id", "components": {"id": {"enum": [[2**53 + 1]]}}}}, "enum"),
        ({"json": {"anyOf": [{"minimum": 2**53 + 1}]}}, "minimum"),
        ({"json": {"properties": {"a": {"const": "b\x01"}}}}, "const: a control character"),
        ({"regex": "("}, "regex: .*unclosed"),
        ({"grammar": 'start: "a" missing'}, "missing"),
        ({"grammar": 'root ::= "a" missing'}, "nor GBNF: Rule 'missing' not found"),
        ({"grammar": "\n" * 250_000 + "x"}, "longer than the limit"),
        ({"grammar": 'start: word "."\nword[stop="z"]: /.*/'}, "stop="),
        ({"grammar": 'start: loop\nloop: loop "x"'}, "no text|no token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(plain, outputs, named):
    with pytest.raises(InputError, match=f"^structured_outputs.*{named}"):
        plain._engine.input_processor.check([1], form(**outputs))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"structured_outputs": {}}, "exactly one"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "exactly one"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format: cannot go with"),
        ({"response_format": {"type": "yaml"}}, "response_format: must be"),
        ({"guided_json": {}, "guided_whitespace_pattern": "[ *]+"}, "whitespace_pattern: may match only"),
        ({"guided_json": "{"}, "cannot be read as JSON"),
        ({"guided_choice": ["a"] * 10_001}, "more than 10000"),
        ({"guided_json": {"enum": [0] * 300_000}}, "256 KiB"),
        ({"guided_json": {"examples": [10**99] * 3000}}, "256 KiB"),
        ({"guided_json": "[" * 70 + "]" * 70}, "64 levels"),
        ({"structured_outputs": {"regex": "a", "disable_any_whitespace": True}}, "is for JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_settings(given, message):
    with pytest.raises(InputError, match=message):
        parse(SamplingParams, given)


def test_settings_with_mappings_still_hash_by_value():
    one, other = (form(json=schema) for schema in ({"a": 1, "b": [2]}, {"b": [2], "a": 1}))
    assert len({one, other, form(json={"a": 2})}) == 2


def test_the_order_of_properties_is_each_schemas_own(engine):
    for names in ("ab", "ba"):
        schema = {"type": "object", "properties": {name: {"const": 1} for name in names}, "required": ["a", "b"]}
        (result,) = engine.generate(PROMPTS[:1], form(json=schema | {"additionalProperties": False}))
        assert "".join(json.loads(result.text)) == names


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A tokenizer with merges, so that forced text has several spellings, and with a special token."""
    tokenizer = byte_tokenizer()
    texts = [
        json.dumps({"given name": name, "is retired": flag}) for name in ("Ada", "Grace") for flag in (True, False)
    ]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    folder = tmp_path_factory.mktemp("words")
    write_checkpoint(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def grammars(words):
    compile_ = compiler.GrammarCompiler(words, words.size).compile
    forms = [{"json": PERSON}, {"json_object": True}, {"grammar": 'start: /[a-e]{0,3}/ <[0]> "given" /[a-z ]+/'}]
    return [compile_(form(**outputs).structured_outputs, None, None).result() for outputs in forms]


@given(st.integers(0, 2), st.randoms(use_true_random=True))
def test_a_mask_is_that_of_a_new_matcher_whatever_was_asked_before(grammars, which, random):
    grammar = grammars[which]
    matcher = Matcher(grammar, ())
    output, paths = [], [()]
    for _ in range(60):
        path = random.choice(paths[-4:] if random.random() < 0.7 else paths)
        random.choice([matcher.forced, matcher.likely])(random.choice(paths))
        matcher.allows(random.choice(paths), random.randrange(-2, grammar.vocab_size + 3))
        new = grammar.start.deep_copy()
        assert new.consume_tokens([*output, *path])
        expected = np.flatnonzero(np.frombuffer(new.compute_logit_bias(), np.uint8)[: grammar.vocab_size]).tolist()
        assert np.flatnonzero(np.unpackbits(matcher.mask(path), bitorder="little")).tolist() == expected
        if expected:
            paths.append((*path, random.choice(expected)))
        if path and random.random() < 0.1:
            assert matcher.advance(path[0])
            output, paths = [*output, path[0]], [()]


@pytest.mark.parametrize(
    ("others", "text", "is_allowed"),
    [(True, '{"b": 1}', True), (True, r'{"\u0061": 1}', False), (False, r'{"a": "\u00e9"}', True)],
)
def test_an_escape_cannot_disguise_a_listed_key(words, others, text, is_allowed):
    schema = {"properties": {"a": {"type": "string"}}, "additionalProperties": others}
    grammar = compiler.GrammarCompiler(words, words.size).compile(form(json=schema).structured_outputs, None, None)
    assert all(map(Matcher(grammar.result(), ()).advance, words.encode(text))) == is_allowed


def allows(words, schema):
    grammar = compiler.GrammarCompiler(words, words.size).compile(form(json=schema).structured_outputs, None, None)
    return lambda value: all(map(Matcher(grammar.result(), ()).advance, words.encode(json.dumps(value))))


@pytest.mark.parametrize(("name", "time"), [("date", ""), ("date-time", "T23:59:59.5+01:00")])
def test_a_date_is_one_that_the_calendar_has(words, name, time):
    is_allowed = allows(words, {"items": {"type": "string", "format": name}})
    for year, month, day in itertools.product((0, 1, 1900, 2000, 2023, 2024), range(1, 13), range(28, 33)):
        is_real = year > 0 and day <= calendar.monthrange(year, month)[1]
        assert is_allowed([f"{year:04}-{month:02}-{day}{time}"]) == is_real


def test_a_time_keeps_the_keywords_beside_its_format(words):
    schema = {"type": ["string", "null"], "format": "time", "pattern": "^1", "allOf": [{"pattern": "Z$"}]}
    is_allowed = allows(words, schema)
    assert all(map(is_allowed, ["12:00:59Z", None]))
    assert not any(map(is_allowed, ["12:00:60Z", "02:00:00Z", "12:00:00+01:00"]))
    assert schema["format"] == "time"


def test_shaping_gives_forbidden_chance_to_siblings_and_adds_what_is_forced(words):
    grammar = compiler.GrammarCompiler(words, words.size).compile(
        form(regex="[1-9]!!;?").structured_outputs, None, None
    )
    one, two, letter, bang = (words.vocabulary[text] for text in "12x!")
    token, parent = np.array([letter, one, two, one]), np.array([-1, -1, -1, 0])
    drafted = Candidates(token, parent, np.log([0.2, 0.6, 0.1, 0.2]))
    shaped = jax.tree.map(lambda values: values[0], Shaped.empty(1, 2, 6))
    shape({1: Tree(Matcher(grammar.result(), ()), 3, drafted)}, shaped, 4, shared=True, branching=True)
    assert shaped.has_grammar.tolist() == [0, 1]
    assert shaped.candidates.token[1, :4].tolist() == [one, bang, bang, two]
    assert shaped.candidates.parent[1, :4].tolist() == [-1, 0, 1, -1]
    np.testing.assert_allclose(np.exp(shaped.candidates.priority[1]), [0.75, 0.75, 0.75, 0.125, 0, 0], rtol=1e-5)


@pytest.mark.warmed_up
@pytest.mark.parametrize("when", ["in the background", pytest.param("for a job", marks=pytest.mark.exhaustive)])
def test_no_round_waits_for_the_compiler(tiny, tiny_drafter, when):
    config = {"drafter": {"kind": "lm", "model": tiny_drafter, "depth": 2}, "forest": {"budget": 5}}
    config = load_config(config | {"sampling": {"temperature": 1}, "engine": {"prefill_chunk": 8}})
    params = form(json=PERSON, sampling={"prompt_logprobs": 1})
    job = Job([(prompt, params) for prompt in PROMPTS]) if when == "for a job" else None
    engine = build_engine(load_model(tiny), config, job=job)
    assert {result.finish_reason for result in engine.generate(PROMPTS, params)} == {"stop"}
    assert engine.report()["compiles_after_warmup"] == 0


@pytest.mark.skipif(len(jax.devices()) < 4, reason="this needs the virtual devices")
@pytest.mark.exhaustive("*auto*")
@pytest.mark.parametrize("budget", [16, "auto"])
def test_on_a_mesh_with_scores(tiny, tiny_drafter, plain, budget):
    config = {"drafter": {"kind": "lm", "model": tiny_drafter, "depth": 3}, "forest": {"budget": budget}}
    config["engine"] = {"max_concurrency": 4, "page_size": 4, "prefill_chunk": 16}
    engine = Engine(load_model(tiny, mesh=jax.make_mesh((2, 2), ("data", "tensor"))), config)
    prompts = random_prompts(6, longest=20)
    params = [form(sampling={"prompt_logprobs": 0}, json=schema) for schema in (PERSON, *map(random_schema, range(5)))]
    ours, expected = (each.generate(prompts, params) for each in (engine, plain))
    assert token_ids(ours) == token_ids(expected)
    for result, other in zip(ours, expected, strict=True):
        scores = [[entry.logprob for entry in each.prompt_logprobs[1:]] for each in (result, other)]
        np.testing.assert_allclose(*scores, atol=1e-4)
    assert budget == "auto" or tokens_per_round(ours) > 2
