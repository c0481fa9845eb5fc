"""Which runs a folder takes for its own."""

import json
import shutil
from pathlib import Path

import pytest
from pydantic import create_model

from forest_jax import SamplingParams, json_lines
from forest_jax.cli import prompts
from forest_jax.engine import setup
from forest_jax.training import identity
from forest_jax.training.texts import Text
from tests.tiny import TEMPLATE, write_checkpoint

CLAIMED = 130
# What release 0.1 wrote for the fixture's run, but for the target's fingerprint.
TEXTS = json.loads("""
    {"version": 1, "chat": {"template": true, "variables": {}}, "dtype": "auto", "prompts": 3691387254, "invent": 0,
     "openings": [""], "sampling": {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": null,
     "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "max_tokens": 13, "stop": [],
     "stop_token_ids": [], "ignore_eos": false, "logprobs": null}}
""")
TRAINING = json.loads("""
    {"family": "dflash2", "layers": 1, "mlp_size": null, "kv_heads": null, "block_size": 4, "shifted": null,
     "target_layers": null, "rank": 32, "markov": "vanilla", "state_size": 128, "draft_vocab_size": null,
     "backbone": null, "freeze_backbone": false, "link_backbone": false, "steps": 150, "batch": 4, "anchors": 12,
     "learning_rate": 0.01, "decay": 4.0, "seed": 0, "held_out": 1, "unroll": null, "export_head": true, "patterns": 8}
""")
RELEASED = {"texts.json": TEXTS, "training.json": TEXTS | TRAINING}


@pytest.fixture(autouse=True)
def _stop_once_the_folder_is_claimed(monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(setup, "load_target", stop)


@pytest.fixture
def released(train, tmp_path):
    """A folder with a checkpoint and answers, and with the manifests of release 0.1."""
    assert train("out") == CLAIMED
    target = json.loads((tmp_path / "out/texts.json").read_text())["target"]
    for name, settings in RELEASED.items():
        (tmp_path / "out" / name).write_text(json.dumps(settings | {"target": target}))
    (tmp_path / "out/answers.jsonl").write_text("{}\n")
    (tmp_path / "out/checkpoints/100").mkdir(parents=True)


@pytest.mark.usefixtures("released")
def test_a_new_sampling_option_locks_nobody_out(train, tmp_path, monkeypatch, capsys):
    newer = create_model("SamplingParams", __base__=SamplingParams, typical_p=(float, 1.0))
    for module in (identity, prompts):
        monkeypatch.setattr(module, "SamplingParams", newer)
    text_settings = identity.text_settings

    def with_option(value):
        def settings(*arguments):
            own = text_settings(*arguments)
            return own | {"sampling": own["sampling"] | {"typical_p": value}}

        monkeypatch.setattr(identity, "text_settings", settings)

    with_option(0.5)
    assert train("out") == 2
    assert "another 'sampling'" in capsys.readouterr().err
    with_option(1.0)
    assert train("out") == CLAIMED


@pytest.mark.usefixtures("released")
def test_a_folder_from_before_an_option_had_its_default(train, tmp_path):
    for name in RELEASED:
        manifest = json.loads((tmp_path / "out" / name).read_text())
        del manifest["sampling"]["min_p"]
        (tmp_path / "out" / name).write_text(json.dumps(manifest))
    assert [train("out", "sampling.min_p=0.1"), train("out")] == [2, CLAIMED]


@pytest.mark.usefixtures("released")
def test_more_steps_extend_a_run(train):
    assert train("out", steps=999) == CLAIMED


@pytest.mark.usefixtures("released")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("target.quantization=int8", "another 'quantization'"),
        ("engine.kv_dtype=int8", "another 'kv_dtype'"),
        ("sampling.top_k=5", "another 'sampling'"),
        ("training.steps=99", "is already at step 100"),
    ],
)
def test_a_released_folder_takes_no_other_change(train, override, message, capsys):
    assert train("out", override) == 2
    assert message in capsys.readouterr().err


def test_answers_keep_their_released_digest():
    assert identity.digest_answers([Text.answering([1, 2], [3, 4]), Text.answering([5], [6, 7])]) == 1138453447


def test_a_target_counts_by_its_contents(train, tiny, tmp_path, capsys):
    assert train("out") == CLAIMED
    (tmp_path / "out/answers.jsonl").write_text("{}\n")
    moved = shutil.copytree(tiny, tmp_path / "moved")
    assert train("out", f"target.model={moved}") == CLAIMED

    def tune_later_rows(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][5:] += 0.01

    for change in ({"edit": tune_later_rows}, {"rope_theta": 500.0}):
        write_checkpoint(moved, **change)
        assert train("out", f"target.model={moved}") == 2
        assert 'from a run with another "target\'s files"' in capsys.readouterr().err


def test_a_template_counts_by_its_contents(train, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).write_text(TEMPLATE)
    assert train("out", f"chat.template_file={tmp_path}/first") == CLAIMED
    (tmp_path / "out/answers.jsonl").write_text("{}\n")
    assert train("out", f"chat.template_file={tmp_path}/second") == CLAIMED
    (tmp_path / "second").write_text(f"Hello {TEMPLATE}")
    assert train("out", f"chat.template_file={tmp_path}/second") == 2


def test_the_targets_own_template_counts(train, tiny, tmp_path, capsys):
    moved = shutil.copytree(tiny, tmp_path / "moved")
    assert train("out", f"target.model={moved}") == CLAIMED
    (tmp_path / "out/answers.jsonl").write_text("{}\n")
    (moved / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert train("out", f"target.model={moved}") == 2
    assert "target's tokenizer" in capsys.readouterr().err


def test_a_schema_counts_with_the_order_of_its_keys(train, tmp_path):
    first, second = (f"sampling.guided_json={{properties: {{{a}: {{}}, {b}: {{}}}}}}" for a, b in ("ab", "ba"))
    assert train("out", first) == CLAIMED
    (tmp_path / "out/answers.jsonl").write_text("{}\n")
    assert [train("out", first), train("out", second), train("out")] == [CLAIMED, 2, 2]


@pytest.mark.parametrize(("family", "key"), [("dflash2", "prompt_logprobs"), ("graft", "cache_salt")])
def test_a_setting_that_training_cannot_honour_is_refused(train, tmp_path, capsys, family, key):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "a", key: "1"}))
    assert train("out", "training={}", family=family) == 2
    assert f"has no use for {key}" in capsys.readouterr().err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_names_the_file_and_how_to_go_on(train, monkeypatch, capsys):
    def write_an_answer(*_):
        with json_lines.appending(Path("/dev/full")) as append:
            append({"index": 0})

    monkeypatch.setattr(setup, "load_target", write_an_answer)
    assert train("out") == 1
    assert "cannot write /dev/full: No space left on device; make room, and the same" in capsys.readouterr().err
