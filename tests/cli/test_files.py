"""Configs and prompts as people save them."""

import pytest

from forest_jax import InputError, SamplingParams
from forest_jax.cli.prompts import Entry, read_prompts
from forest_jax.config.files import load_config

CONFIG = "target: {model: org/a}\ndrafter: {kind: lm, model: org/b, depth: 3}\nsampling:\n  min_p: 1e-4\nengine:\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    path = tmp_path / "file"
    path.write_text(
        '{"prompt": "é\u2028x", "top_k": 2, "seed": null}\n\n{"prompt_token_ids": [1], "id": "b"}',
        encoding,
        newline=newline,
    )
    assert read_prompts(path) == [Entry(None, "é\u2028x", SamplingParams(top_k=2)), Entry("b", [1], SamplingParams())]
    path.write_text(CONFIG, encoding, newline=newline)
    assert load_config(path).sampling.min_p == 1e-4


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b"3", "expected a string, or an object"),
        (b'{"promt": "a"}', "did you mean 'prompt'"),
        (b'{"prompt": "a", "prompt": "b"}', "appears twice"),
        (b'{"prompt": "a", "prompt_token_ids": [1]}', "exactly one of"),
        (b'{"prompt": 3}', "must be a string"),
        (b'{"messages": [{"text": "a"}]}', "role and content"),
        (b'{"prompt": "a", "top_p": 0}', "top_p"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, line, cause):
    (tmp_path / "in.jsonl").write_bytes(b'{"prompt": "fine"}\n' + line)
    with pytest.raises(InputError, match=rf"in\.jsonl, line 2: .*{cause}"):
        read_prompts(tmp_path / "in.jsonl")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("forest: {budget: 1}\nforest: {budget: 2}", "line 2: the key 'forest' appears twice"),
        ("forest:\n\tbudget: 1", "line 2"),
        ("", "must hold a mapping"),
        ("target: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("drafter: {depth: 2}", r"drafter\.kind: is required"),
        ("target: {dtype: float32}", r"target\.model: is required"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, text, cause):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path / "run.yaml")


def test_overrides(tmp_path):
    (tmp_path / "run.yaml").write_text(CONFIG)

    def load(*overrides):
        return load_config(tmp_path / "run.yaml", overrides)

    assert load("drafter.kind=none").drafter.kind == load("drafter.depth=2", "drafter.kind=none").drafter.kind == "none"
    assert load("drafter.kind=lm").drafter.depth == 3
    assert load("drafter.width=2", "drafter.kind=retrieval").drafter.model_dump(exclude_unset=True) == {
        "kind": "retrieval",
        "width": 2,
        "calibrate": True,
    }
    assert [load(f"sampling.stop={stop}").sampling.stop for stop in ("###", "Q:", '["\\n", a]')] == [
        ("###",),
        ("Q:",),
        ("\n", "a"),
    ]
    assert load("chat.variables.enable_thinking=false").chat.variables == {"enable_thinking": False}
    assert load("sampling.cache_salt=007").sampling.cache_salt == "007"
    for key in ("guided_regex", "structured_outputs.regex"):
        for regex in ("[0-9]", "a #b", '"[a-z]+"', "1"):
            assert load(f"sampling.{key}={regex}").sampling.structured_outputs.regex == regex


def test_an_empty_kind_does_not_turn_the_drafter_off():
    assert load_config({"drafter": {"kind": None, "model": "some/drafter"}}).drafter.kind == "auto"


def test_a_method_yields_to_the_keys_beside_it_and_replaces_those_before_it(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("method: treespark\ndrafter: {model: org/b, width: 2}\nforest: {budget: 40, threshold: 0.1}")

    def settings(*overrides):
        config = load_config(path, overrides)
        return config.drafter.model_dump(exclude_unset=True) | config.forest.model_dump(exclude_unset=True)

    own = {"kind": "block", "model": "org/b", "budget": 40, "shared": False}
    treespark = {"min_width": 8, "survivors_only": True, "calibrate": True, "rule": "recursive_rejection"}
    assert settings() == own | treespark | {"width": 2, "threshold": 0.1}
    assert settings("drafter.width=3", "method=pctree") == own | {"width": 3, "children": 4}
    assert settings("drafter.kind=retrieval") == {"kind": "retrieval", "budget": 40, "threshold": 0.1}
    assert settings("drafter.kind=retrieval", "method=pctree")["children"] == 4
    assert settings("forest={budget: 7}")["threshold"] == 0.02
    assert settings("method=pctree", "drafter={model: org/b, width: 3}") == own | {"width": 3, "children": 4}
    assert load_config(path, ["drafter.kind=none"]).drafter.kind == "none"
    with pytest.raises(InputError, match="did you mean 'pctree'"):
        settings("method=pc-tree")
    with pytest.raises(InputError, match=r"drafter\.shortlist"):
        settings("method=dartree", "drafter.kind=retrieval")
