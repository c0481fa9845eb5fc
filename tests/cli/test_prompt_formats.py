"""However prompts were saved, they give the same requests, or a message with the file, the line and the cause."""

import csv
import io
import itertools
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forest_jax import InputError, SamplingParams
from forest_jax.cli.prompts import Entry, read_prompts
from forest_jax.config.files import load_config
from forest_jax.config.sections import SAMPLING_KEYS
from forest_jax.text_files import STANDARD_INPUT

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
TEXTS = ['Say "é", twice', "[INST] b; c"]
OBJECTS = [{"id": 1, "prompt": TEXTS[0], "temperature": 0.5}, {"id": "b", "prompt": TEXTS[1]}]
FULL = [Entry(1, TEXTS[0], SamplingParams(temperature=0.5)), Entry("b", TEXTS[1], SamplingParams())]
BARE = [Entry(None, text, SamplingParams()) for text in TEXTS]
FILES = {
    "lines.jsonl": ("\n" + "\n \n".join(map(json.dumps, OBJECTS)), FULL),
    "list.json": (json.dumps(OBJECTS, indent=2).replace("prompt", "Prompt"), FULL),
    "strings.json": (json.dumps(TEXTS), BARE),
    "comma.csv": ('id,prompt,temperature\n1,"Say ""é"", twice",5e-1\n,,\n\nb,[INST] b; c,\n', FULL),
    "excel.csv": ('sep=;\nID;Prompt;Temperature;\n1;"Say ""é"", twice";0,5;\nb;"[INST] b; c";;\n', FULL),
    "pandas.tsv": ('\tid\tprompt\ttemperature\n0\t1\t"Say ""é"", twice"\t0.5\n1\tb\t[INST] b; c\t\n', FULL),
    "column.csv": ("prompt\n" + "\n".join(TEXTS), BARE),
    "plain.txt": (f"{TEXTS[0]}\n\n{TEXTS[1]} \n", BARE),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_in_every_encoding_and_on_standard_input(tmp_path, monkeypatch, name):
    text, expected = FILES[name]
    for encoding, newline in itertools.product(ENCODINGS, ["\n", "\r\n", "\r"]):
        (tmp_path / name).write_text(text, encoding, newline=newline)
        assert read_prompts(tmp_path / name) == expected
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / name).read_bytes())))
        assert read_prompts(STANDARD_INPUT) == expected


@pytest.mark.parametrize("name", ["a.txt", "a", "-"])
@pytest.mark.parametrize(
    "text",
    [
        "Compare emails, messages, and calls\nWhy?",
        "Explain prompt; turns; and the rest",
        '{"name": "Bob"} convert to YAML',
        '{"name": "Bob"}\nconvert to YAML',
        '["a", "b"] sort this',
        '"To be" is from which play?',
        '"cats", "dogs"',
        "[1, 2, 3]",
        "42\ntrue",
        '"a"\nNaN',
        "[" * 5000,
    ],
    ids=lambda text: text[:24],
)
def test_text_that_only_begins_like_a_table_or_json_is_text(tmp_path, monkeypatch, caplog, name, text):
    (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    entries = read_prompts(STANDARD_INPUT if name == "-" else tmp_path / name)
    assert [entry.prompt for entry in entries] == text.split("\n")
    assert not caplog.text


@pytest.mark.parametrize("name", FILES)
def test_a_txt_file_that_is_all_json_or_has_our_header_is_read_so(tmp_path, name):
    text, expected = FILES[name]
    (tmp_path / "a.txt").write_text(text)
    assert read_prompts(tmp_path / "a.txt") == expected


@pytest.mark.parametrize(
    ("text", "warning"),
    [('{"prompt": "a"}\n{"prompt": "b', "line 2: not valid JSON"), ("id,prompt,remarks\n1,a,b", "'remarks' is none")],
)
def test_what_was_probably_not_meant_as_text_gets_a_warning(tmp_path, caplog, text, warning):
    (tmp_path / "a.txt").write_text(text)
    assert [entry.prompt for entry in read_prompts(tmp_path / "a.txt")] == text.split("\n")
    assert warning in caplog.text


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("prompt", ['"To be, or not to be" is from which play?', '"Hi" she said. "Bye"', 'a "b"'])
def test_a_cell_may_begin_with_a_quotation(tmp_path, separator, prompt):
    rows = [["prompt", "id"], [prompt, '"x ""y"""'], ['"two\nlines"', "2"]]
    (tmp_path / "a.csv").write_text("\n".join(map(separator.join, rows)))
    assert [entry[:2] for entry in read_prompts(tmp_path / "a.csv")] == [('x "y"', prompt), (2, "two\nlines")]


def test_tabs_part_cells_though_a_quote_is_open(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tid\n"Tis true\t1\nb\t2\n')
    assert [entry[:2] for entry in read_prompts(tmp_path / "a.tsv")] == [(1, '"Tis true'), (2, "b")]


def test_spaces_in_quotes_are_a_stop_string(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,stop,top_k\na,"\n",\nb," "," "\nc,  ,\nd,"\n\n",\n" "," ",""\n')
    assert [entry.params.stop for entry in read_prompts(tmp_path / "a.csv")] == [("\n",), (" ",), (), ("\n\n",)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "prompt;Remarks\na;x\nb;y"),
        ("a.jsonl", '{"prompt": "a", "remarks": 1, "n_tokens": 1}\n{"prompt": "b", "remarks": []}'),
    ],
)
def test_another_column_is_ignored_with_one_warning(tmp_path, caplog, name, text):
    (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path / name) == [Entry(None, prompt, SamplingParams()) for prompt in "ab"]
    assert caplog.text.count("ignored: 'remarks'") == 1


@pytest.mark.parametrize("column", ["speed", "top", "input_tokens", "num_tokens", "response_a"])
def test_a_data_sets_column_is_not_taken_for_a_misspelt_setting(tmp_path, column):
    (tmp_path / "a.csv").write_text(f"prompt,{column}\na,1")
    assert read_prompts(tmp_path / "a.csv") == [Entry(None, "a", SamplingParams())]


@given(st.lists(st.lists(st.text('ab ,;\t"\n', min_size=1).filter(str.strip), min_size=2, max_size=2), min_size=1))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    for separator in "\t,;":
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([["prompt", "category"], *rows])
        assert [[entry.prompt, entry.carried["category"]] for entry in read_prompts(path)] == rows


SCHEMA = {"type": "object", "properties": {"b": {"enum": ['x, "y"; z']}, "A Key": {"type": "null"}}}
# A record's keys, and the form that they ask for.
FORMS = [
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, {"json_schema": SCHEMA}),
    ({"response_format": {"type": "json_object"}}, {"json_object": True}),
    ({"structured_outputs": {"json": SCHEMA}}, {"json_schema": SCHEMA}),
    ({"guided_json": SCHEMA, "guided_whitespace_pattern": "  "}, {"json_schema": SCHEMA, "whitespace_pattern": "  "}),
    ({"guided_regex": '[0-9]{1,3} "a" '}, {"regex": '[0-9]{1,3} "a" '}),
    ({"guided_regex": "[1]"}, {"regex": "[1]"}),
    ({"guided_choice": ["yes", "no, never"]}, {"choice": ["yes", "no, never"]}),
    ({"guided_grammar": 'start: a "|"\na: "b"'}, {"grammar": 'start: a "|"\na: "b"'}),
]
OTHER_KEYS = {
    **{"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 7, "max_tokens": 0, "ignore_eos": True},
    **{"repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 1, "stop": ["a"], "stop_token_ids": [2]},
    **{"logprobs": 0, "prompt_logprobs": 0, "logit_bias": {5: -100, 7: 0.5}, "min_tokens": 3, "cache_salt": "1.000"},
}
RECORDS = [{"prompt": "a"} | keys for keys in (OTHER_KEYS, *(keys for keys, _ in FORMS))]


def written(records, suffix):
    """The text of a file of records. `suffix` may also be a table's separator."""
    if suffix in (".json", ".jsonl"):
        return json.dumps(records, indent=1) if suffix == ".json" else "\n".join(map(json.dumps, records))
    table = io.StringIO()
    columns = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.DictWriter(table, columns, delimiter=suffix, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writeheader()
    for record in records:
        writer.writerow({key: value if isinstance(value, str) else json.dumps(value) for key, value in record.items()})
    return table.getvalue()


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ",", ";", "\t"])
def test_every_sampling_key_in_every_spelling_and_format(tmp_path, caplog, suffix):
    assert {key for record in RECORDS for key in record} == {"prompt", *SAMPLING_KEYS}
    (tmp_path / "a").write_text(written(RECORDS, suffix))
    found = [entry.params for entry in read_prompts(tmp_path / "a")]
    assert found == [SamplingParams(**OTHER_KEYS), *(SamplingParams(structured_outputs=form) for _, form in FORMS)]
    assert list(found[1].structured_outputs.json_schema["properties"]) == ["b", "A Key"]
    assert not caplog.text


def test_conversations(tmp_path):
    lines = [
        {"question_id": 81, "category": "writing", "turns": ["a", "b"]},
        {"Messages": [{"Role": "User", "Content": "a"}]},
    ]
    (tmp_path / "in.json").write_text(json.dumps(lines))
    assert read_prompts(tmp_path / "in.json") == [
        Entry(81, "a", SamplingParams(), ("b",), {"category": "writing"}),
        Entry(None, [{"role": "user", "content": "a"}], SamplingParams()),
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '[\n"a"\n"b"]', ", line 3: .*lacks its comma"),
        ("a.json", '[\n"a",\n', ", line 3: the list must end"),
        ("a.json", '[\n"a",\n{"prompt": "b", "top_k": -1}]', ", line 3: top_k"),
        ("a.json", "[]", " holds no prompts"),
        ("a.jsonl", '"a"\n' + '{"metadata": ' * 40 + "1" + "}" * 40, ", line 2: nested more than 32"),
        ("a.jsonl", '"a"\n' + "[" * 10**6, ", line 2: nested more than 32"),
        ("a.csv", "question\nWhy?", ", line 1: the first row must name the columns"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,a, b\n', ", line 4: cell 3 has no column"),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n', ", line 2: a quoted cell does not end"),
        ("a.csv", "prompt,Prompt\na,b", ", line 1: the column 'prompt' appears twice"),
        ("a.csv", "prompt;max_tokens\na;2.000", ", line 2: max_tokens: 2.000 could be 2 or 2000"),
        ("a.csv", "prompt;logit_bias\na;{5: 1}", ", line 2: logit_bias must be written as JSON"),
        ("a.csv", "prompt,guided_regexp\na,b", ", line 2: .*did you mean 'guided_regex'"),
        ("a.jsonl", '{"prompt": "a", "guided_regex": "a", "guided_choice": ["a"]}', ", line 1: .*exactly one of"),
        ("a.csv", "prompt,max_new_tokens\na,1", ", line 2: .*did you mean 'max_tokens'"),
        ("a.csv", "prompt,temprature\na,1", ", line 2: .*did you mean 'temperature'"),
        ("a.txt", '{"prompt": "a"}\n{"prompt": "a", "prompt": "b"}', ", line 2: the key 'prompt' appears twice"),
        ("a.tsv", 'prompt\ttop_k\n"a" b\t1\n"c\nd"\t2\ne\t-1', ", line 5: top_k"),
        ("a.tsv", "prompt\tid\n" + 'x"\t"a\n' * 5000, r", line \d+: a quoted cell does not end"),
        ("a.txt", "hello\nb\0", ", line 2: not text"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_file_is_named(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=name + cause):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * (2 << 20), "larger than the limit of 1 MiB"),
        ("chat: " + "[" * 5000, "line 1: nested more than 32"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "more than 10,000"),
        ("chat: &a {variables: *a}", "more than 10,000"),
        ("forest:\n  shared: true\n  budget: -1", "line 3: forest.budget"),
    ],
    ids=["size", "depth", "aliases", "cycle", "line"],
)
def test_a_configs_limits(tmp_path, text, cause):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path / "run.yaml")
