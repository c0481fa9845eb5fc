"""The commands with `--model`, `--drafter` and a piped config, and `chat`."""

import argparse
import io
import json
import os
import signal

import pytest

from forest_jax.cli import settings
from forest_jax.cli.main import main
from forest_jax.engine.core import EngineCore
from forest_jax.engine.llm_engine import LLMEngine
from tests.cli.test_decode import assert_refused, read_lines
from tests.tiny import byte_tokenizer, write_checkpoint

HI = byte_tokenizer().encode("<user>Hi>").ids


def test_a_model_alone_answers_and_records_its_drafter(tiny, tmp_path, naive, capsys):
    files = ["--output", str(tmp_path / "out.jsonl"), "--report", str(tmp_path / "report.json")]
    assert main(["decode", "--model", tiny, "--prompt", "Hi", *files]) == 0
    (line,) = read_lines(tmp_path / "out.jsonl")
    assert line["token_ids"] == naive.greedy(HI, 96 - len(HI))
    assert line["drafter"] == {"kind": "retrieval"}
    assert json.loads((tmp_path / "report.json").read_text())["drafter"]["kind"] == "retrieval"
    assert capsys.readouterr().err.count("Drafting with retrieval") == 1
    assert main(["decode", "--model", tiny, "--prompt", "Hi", *files[:2], "--resume", "--drafter", "none"]) == 0
    assert "1 of 1 requests are done" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_drafter_flag_replaces_a_configs_own(tiny, tiny_drafter, tmp_path):
    (tmp_path / "run.yaml").write_text(f"target: {{model: {tiny}}}\ndrafter: {{kind: retrieval, max_ngram: 3}}")
    flags = ["--drafter", tiny_drafter, "--prompt", "Hi", "--report", str(tmp_path / "report.json")]
    assert main(["decode", "--config", str(tmp_path / "run.yaml"), *flags, "forest.budget=15"]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["drafter"] == {"kind": "lm", "model": tiny_drafter}
    assert report["tokens_per_round"] > 2


@pytest.mark.parametrize("own", ["{model: a/b, revision: v1, depth: 3}", "{kind: auto, model: a/b, revision: v1}"])
@pytest.mark.parametrize(
    ("flag", "expected"),
    [("c/d", {"kind": "auto", "model": "c/d"}), ("auto", {"kind": "auto"}), ("self", {"kind": "self"})],
)
def test_the_drafter_flag_leaves_no_key_of_a_detected_drafter(tmp_path, own, flag, expected):
    (tmp_path / "run.yaml").write_text(f"drafter: {own}\nforest: {{budget: 7}}")
    arguments = argparse.Namespace(
        model=None, config=tmp_path / "run.yaml", drafter=flag, overrides=["drafter.width=2"]
    )
    assert settings.read_config(arguments).drafter.model_dump(exclude_unset=True) == expected | {"width": 2}


def test_a_piped_config_has_paths_from_here_and_gets_the_hint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "target")
    reader, writer = os.pipe()
    os.write(writer, b"target: {model: ./target}\nsampling: {max_tokens: 2}")
    os.close(writer)
    assert main(["decode", "--config", f"/dev/fd/{reader}", "--prompt", "Hi"]) == 0
    os.close(reader)
    assert "add --drafter auto" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "one of the arguments --model --config is required"),
        (["--model", "a", "--config", "b"], "not allowed with argument --model"),
        (["--model", "no such/folder"], "is neither a folder nor a hub id"),
        (["--model", "a/b", "drafter.depht=3"], "did you mean 'depth'"),
        (["--model", "a/b", "drafter.revision=v1"], "needs drafter.model"),
    ],
)
def test_wrong_flags(capsys, arguments, cause):
    assert_refused(capsys, arguments, cause)


@pytest.mark.parametrize(
    "arguments",
    [["decode", "--prompts=-"], ["bench", "--prompts=-"], ["train", "--prompts=-", "--output=out"], ["chat"]],
    ids=lambda arguments: arguments[0],
)
def test_a_config_on_standard_input_leaves_none_for_prompts(tiny, monkeypatch, capsys, arguments):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"target: {{model: {tiny}}}".encode())))
    assert main([*arguments, "--config=-"]) == 2
    assert "standard input" in capsys.readouterr().err


def test_a_piped_template_is_refused(tiny, tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(capsys, ["--model", tiny, f"chat.template_file={tmp_path}/pipe"], "a file and not a pipe")


def test_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("forest-jax 0.")


def test_chat_keeps_the_conversation_until_it_is_cleared_or_full(tiny, naive, monkeypatch, capsys):
    asked, submit = [], LLMEngine.submit
    monkeypatch.setattr(LLMEngine, "submit", lambda self, messages: asked.append(messages) or submit(self, messages))
    lines = ["Hi", "", "a\\", "b", "x" * 60, "y" * 200, "/clear", "Hi", "/exit", "unread"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", "--model", tiny, "--drafter", "none", "--system", "S", "sampling.max_tokens=3"]) == 0

    answer = byte_tokenizer().decode(naive.greedy(byte_tokenizer().encode("<system>S").ids + HI, 3))
    contents = [[message["content"] for message in messages] for messages in asked]
    assert contents == [["S", "Hi"], ["S", "Hi", answer, "a\nb"], ["S", "x" * 60], ["S", "Hi"]]
    out, err = capsys.readouterr()
    assert out.startswith(answer + "\n")
    assert "4 oldest messages are forgotten" in err
    assert "error: the prompt has" in err


def test_ctrl_c_stops_an_answer_only_between_rounds(tiny, naive, monkeypatch, capsys):
    rounds, update = [], EngineCore.update

    def interrupted_once(*arguments):
        rounds.append(True)
        if len(rounds) == 2:
            signal.raise_signal(signal.SIGINT)
        return update(*arguments)

    monkeypatch.setattr(EngineCore, "update", interrupted_once)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n/clear\nHi"))
    assert main(["chat", "--model", tiny, "--drafter", "none", "sampling.max_tokens=6"]) == 0
    stopped, whole = (byte_tokenizer().decode(naive.greedy(HI, count)) for count in (2, 6))
    out = capsys.readouterr().out
    assert out.endswith(f"\n{whole}\n")
    assert stopped.startswith(out.removesuffix(f"\n{whole}\n"))
    assert len(rounds) == 2 + 6
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
