"""Interrupted runs, damaged caches, and a lack of memory."""

import errno
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jinja2
import pytest
from scipy import special

from forest_jax import InputError, SamplingParams
from forest_jax.cli.main import main
from forest_jax.cli.prompts import Entry
from forest_jax.cli.results import ResultsFile
from forest_jax.config.files import load_config
from forest_jax.engine.executor.executor import Executor
from forest_jax.engine.request import Result
from forest_jax.models.loading.hub import ModelFiles
from forest_jax.models.loading.identity import identify
from tests.cli.test_decode import read_lines
from tests.tiny import byte_tokenizer, write_checkpoint

LINES = [{"prompt": f"p{index}", "max_tokens": 30 if index == 0 else 5} for index in range(6)]
KILL_AFTER_THREE = """
import os, signal, sys
from forest_jax.cli.main import main
from forest_jax.cli.results import ResultsFile
add = ResultsFile.add
ResultsFile.add = lambda self, *a: add(self, *a) or len(self.lines) < 3 or os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(f"target: {{model: {tiny}}}\nsampling: {{temperature: 1}}")
    (tmp_path / "in.json").write_text(json.dumps(LINES))
    return ["decode", "--config", "run.yaml", "engine.max_concurrency=2", "--prompts", "in.json", "--output"]


def test_resuming_after_a_kill_does_only_the_rest_and_mends_compiled_code(command, tmp_path):
    assert main([*command, "whole.jsonl"]) == 0
    own_cache = {"env": os.environ | {"FOREST_JAX_CACHE": str(tmp_path / "cache")}, "capture_output": True}
    command = [*command, "out.jsonl", "engine.attention=reference", "engine.matmul=xla"]
    assert subprocess.run([sys.executable, "-c", KILL_AFTER_THREE, *command], check=False, **own_cache).returncode == -9
    assert [line["id"] for line in read_lines(tmp_path / "out.jsonl")] == [1, 2, 3]
    with (tmp_path / "out.jsonl").open("a") as file:
        file.write('{"id": 4, "text": "cut sh')
    compiled = list(tmp_path.glob("cache/xla/*/jit__round-*-cache"))
    for file in compiled:
        file.write_bytes(file.read_bytes()[:99])

    resume = [sys.executable, "-m", "forest_jax", *command, "--resume", "--report", "report.json"]
    assert b"is damaged, and is compiled again" in subprocess.run(resume, check=True, **own_cache).stderr
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    assert json.loads((tmp_path / "report.json").read_text())["generated_tokens"] == 30 + 5 + 5
    assert not [file for file in compiled if file.exists() and file.stat().st_size == 99]


def test_an_interrupted_run_is_neither_mixed_with_another_nor_overwritten(command, tmp_path, monkeypatch, capsys):
    add = ResultsFile.add

    def interrupt(self, index, turns):
        add(self, index, turns)
        if len(self.lines) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ResultsFile, "add", interrupt)
        assert main([*command, "out.jsonl"]) == 130
    partial = (tmp_path / "out.jsonl").read_text()
    assert main([*command, "out.jsonl", "--resume", "sampling.seed=1"]) == 2
    assert "line 1: not a result of these prompts" in capsys.readouterr().err
    assert main([*command, "out.jsonl"]) == 0
    assert (tmp_path / "out.jsonl.previous").read_text() == partial
    assert set(partial.splitlines()) < set((tmp_path / "out.jsonl").read_text().splitlines())


def test_later_turns_follow_the_answers(command, tmp_path, naive):
    (tmp_path / "in.json").write_text('{"question_id": 81, "category": "a", "turns": ["Hi", "More"], "max_tokens": 4}')
    assert main([*command, "out.jsonl", "sampling.temperature=0", "--trace", "trace.html"]) == 0
    (line,) = read_lines(tmp_path / "out.jsonl")
    second = byte_tokenizer().encode(f"<user>Hi<assistant>{line['turns'][0]['text']}<user>More>").ids
    assert line["token_ids"] == line["turns"][1]["token_ids"] == naive.greedy(second, 4)
    assert (line["id"], line["category"]) == (81, "a")
    assert (tmp_path / "trace.html").read_text().count('"request": 0') == 8


def test_a_lack_of_memory_names_the_settings(command, monkeypatch, capsys):
    def exhaust(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 99 bytes.")

    monkeypatch.setattr(Executor, "launch", exhaust)
    assert main([*command, "out.jsonl"]) == 1
    assert "error: out of memory; lower engine.max_concurrency" in capsys.readouterr().err


def test_resuming_follows_the_weights_and_not_their_name(command, tmp_path, capsys):
    for run, noise in (("a", 0), ("b", 0.1), ("moved", 0)):
        (tmp_path / run).mkdir()
        write_checkpoint(tmp_path / run / ("final" if run != "moved" else "other"), noise=noise)
    assert main([*command, "out.jsonl", "target.model=a/final"]) == 0
    resume = [*command, "out.jsonl", "--resume"]
    for other in ("target.model=b/final", "target.quantization=int8", "engine.kv_dtype=int8"):
        assert main([*resume, "target.model=a/final", other]) == 2
        assert "not a result of these prompts" in capsys.readouterr().err
    assert main([*resume, "target.model=moved/other"]) == 0


def finish_without_decoding(folder, *overrides, entry=Entry(0, "Hi", None)):  # noqa: B008
    """How many results `--resume` keeps of `out.jsonl`, which then holds one."""
    file = ResultsFile(folder / "out.jsonl", [entry], load_config({"target": {"model": f"{folder}/model"}}, overrides))
    file.resume()
    kept = len(file.lines)
    if not kept:
        file.add(0, [Result("a", [1], "length", 1, 1)])
    return kept


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", "{{ messages[0].content }}"),
        ("tokenizer_config.json", '{"chat_template": "{{ messages[0].content }}"}'),
        ("tokenizer.json", byte_tokenizer(reverse=True).to_str()),
        ("generation_config.json", '{"eos_token_id": 5}'),
    ],
    ids=lambda value: value[:22],
)
@pytest.mark.exhaustive("tokenizer*")
def test_resuming_follows_the_tokenizer_and_the_template(tmp_path, name, text):
    write_checkpoint(tmp_path / "model")
    assert finish_without_decoding(tmp_path) == 0
    (tmp_path / "model/merges.txt").write_text("")  # a clone has files that a download leaves out
    assert finish_without_decoding(tmp_path) == 1
    (tmp_path / "model" / name).write_text(text)
    with pytest.raises(InputError, match="not a result of these prompts"):
        finish_without_decoding(tmp_path)


def test_resuming_notices_one_small_tensor_of_a_large_file(tmp_path):
    def tune_a_norm(tensors):
        tensors["model.layers.1.input_layernorm.weight"] += 0.1

    files = ModelFiles(Path(write_checkpoint(tmp_path / "model", vocab=60_000, tokenizer=False)))
    finish_without_decoding(tmp_path)
    evenly_sampled = identify(files)
    write_checkpoint(tmp_path / "model", vocab=60_000, tokenizer=False, edit=tune_a_norm)
    assert identify(files) == evenly_sampled
    with pytest.raises(InputError, match="not a result of these prompts"):
        finish_without_decoding(tmp_path)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"min_tokens": 0}),
        ({"logit_bias": {1: 2}}, {"logit_bias": {1: 3}}),
        ({"guided_json": {"properties": {"a": {}, "b": {}}}}, {"guided_json": {"properties": {"b": {}, "a": {}}}}),
    ],
)
def test_resuming_follows_the_newer_settings(tmp_path, first, second):
    write_checkpoint(tmp_path / "model", tokenizer=False)
    run = functools.partial(finish_without_decoding, tmp_path, "sampling.min_tokens=3")
    assert [run(entry=Entry(0, [1], SamplingParams(**first))) for _ in range(2)] == [0, 1]
    with pytest.raises(InputError, match="not a result of these prompts"):
        run(entry=Entry(0, [1], SamplingParams(**second)))


def test_a_file_of_the_first_release_still_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "model")
    (tmp_path / "run.yaml").write_text("target: {model: model}")
    (tmp_path / "in.jsonl").write_text('{"id": 1, "prompt": "Hi"}\n{"prompt": "Ho", "max_tokens": 2}')
    released = {"id": 1, "text": "kept", "version": 1, "request": "fc0241db685da9a1"}
    (tmp_path / "out.jsonl").write_text(json.dumps(released) + "\n")
    resume = ["decode", "--config", "run.yaml", "--prompts", "in.jsonl", "--output", "out.jsonl", "--resume"]
    assert main([*resume, "target.quantization=int8"]) == 2
    assert main(resume) == 0
    assert main(resume) == 0
    assert "2 of 2 requests are done" in capsys.readouterr().err
    assert read_lines(tmp_path / "out.jsonl")[0] == released


def test_a_full_disk_names_the_file_and_how_to_go_on(command, tmp_path, monkeypatch, capsys):
    synced = []

    def fill_up(descriptor):
        synced.append(descriptor)
        if len(synced) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        assert main([*command, "out.jsonl"]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: cannot write out.jsonl: No space left")
    assert message.endswith("--resume")
    assert main([*command, "out.jsonl", "--resume"]) == 0
    assert len(read_lines(tmp_path / "out.jsonl")) == len(LINES)


def test_a_large_file_is_encoded_as_it_is_decoded(command, tmp_path, monkeypatch):
    (tmp_path / "in.json").write_text(json.dumps([{"prompt": f"p{index}", "max_tokens": 1} for index in range(300)]))
    had_results, render = [], jinja2.Template.render

    def watched(*arguments, **variables):
        had_results.append((tmp_path / "out.jsonl").exists())
        return render(*arguments, **variables)

    monkeypatch.setattr(jinja2.Template, "render", watched)
    assert main([*command, "out.jsonl"]) == 0
    assert sum(had_results) > len(had_results) / 2
    assert [line["id"] for line in read_lines(tmp_path / "out.jsonl")] == list(range(300))


def test_a_files_own_keys_shape_the_answers_and_its_scores_are_written(command, tmp_path, naive, capsys):
    rows = ["prompt_token_ids;guided_choice;logit_bias;max_tokens;prompt_logprobs", '[5];["yes", "no"];;9;']
    (tmp_path / "in.csv").write_text("\n".join([*rows, '[5];;{"7": 100};2;', "[5, 6, 7];;;0;1"]))
    command = [*command[:4], "--prompts", "in.csv"]
    assert main(command) == 2
    assert "prompt_logprobs are written only to --output" in capsys.readouterr().err
    assert main([*command, "--output", "out.jsonl"]) == 0
    chosen, biased, scored = read_lines(tmp_path / "out.jsonl")
    assert (chosen["text"] in ("yes", "no"), biased["token_ids"], scored["token_ids"]) == (True, [7, 7], [])
    first, *others = scored["prompt_logprobs"]
    expected = [special.log_softmax(naive.logits([5, 6][:length]))[5 + length] for length in (1, 2)]
    assert (first, [each["logprob"] for each in others]) == (None, pytest.approx(expected, abs=1e-4))
    assert "prompt_logprobs" not in chosen
