"""`train` on a tiny target, whose few answers a drafter can learn by heart."""

import errno
import json
import os
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from forest_jax import Engine, SamplingParams, load_model
from forest_jax.cli.main import main
from forest_jax.config.sections import TrainingConfig
from forest_jax.drafters.block.checkpoint import BlockSource
from forest_jax.drafters.block.config import parse_block
from forest_jax.models.model import inspect_model
from forest_jax.training import trainer as optimise
from forest_jax.training.export import new_config
from forest_jax.training.student import assemble, run_blocks
from tests.drafters.block_models import FAMILIES, HIDDEN, VOCAB, NaiveBlock, write_drafter
from tests.random_models import CONFIGS, write_model
from tests.tiny import token_ids, tokens_per_round, write_checkpoint
from tests.training.runs import ENGINE, PROMPTS, logged, losses, weights


@pytest.mark.parametrize(
    "settings",
    [
        {"family": "dflash"},
        {"family": "dflash2"},
        {"family": "dspark", "markov": "rnn", "draft_vocab_size": 80},
        {"family": "domino", "shifted": True, "state_size": 16},
        {"family": "treeflash"},
        {"family": "specblock", "layers": 2, "block_size": 2, "draft_vocab_size": 80, "export_head": False},
    ],
    ids=lambda settings: settings["family"],
)
@pytest.mark.exhaustive("dflash", "domino", "treeflash", "specblock")
def test_a_trained_drafter_is_accepted_through_the_engine(train, tiny, naive, tmp_path, settings, capsys):
    assert train("out", **settings) == 0
    assert "Step 150: held-out loss" in capsys.readouterr().err
    drafter = {"kind": "specblock" if "export_head" in settings else "block", "model": str(tmp_path / "out")}
    drafter |= {"width": 2, "children": 2}
    engine = Engine(load_model(tiny), {"drafter": drafter, "forest": {"budget": 6}, "engine": ENGINE})
    results = engine.generate(PROMPTS, SamplingParams(max_tokens=13))
    assert token_ids(results) == [naive.greedy(prompt, 13) for prompt in PROMPTS]
    learnt = sorted(results, key=lambda result: result.rounds)[:4]  # one text is held out
    assert tokens_per_round(learnt) > 2.4
    if settings["family"] == "dflash2":
        model, loading = pytest.importorskip("dflash.model").DFlash2DraftModel.from_pretrained(
            tmp_path / "out", output_loading_info=True
        )
        assert not any(loading.values())
        successors = model.candidate_selector.successor_codebook.weight.detach().float()
        np.testing.assert_array_equal(successors, weights(tmp_path / "out")["candidate_selector.successor_codebook"])
        assert successors.any()


@pytest.mark.parametrize("family", ["dflash", "dflash2"])
def test_training_runs_the_model_that_decoding_does(tmp_path, family):
    random, anchors = np.random.default_rng(0), np.array([[1, 6, 9], [4, 4, 2]])
    tables, streams = random.standard_normal((2, VOCAB, HIDDEN), np.float32), random.standard_normal((2, 3, 9, HIDDEN))
    tensors = load_file(f"{write_drafter(tmp_path, family)}/model.safetensors")
    tensors |= {"embed_tokens.weight": tables[0], "lm_head.weight": tables[1]}
    shape = parse_block(FAMILIES[family][0], family, 2)

    @jax.jit
    def logits(aux_hidden_states):
        drafter = assemble(tensors, shape, jnp.dtype("float32"), VOCAB)
        hidden = run_blocks(drafter.model.backbone, drafter.embed(jnp.arange(6)), aux_hidden_states, anchors)
        return drafter.read(hidden, jnp.int32(6)).logits

    found = logits(np.concatenate([streams[:, tap] for tap in shape.taps], axis=2))
    for block, (text, anchor) in enumerate(np.ndindex(anchors.shape)):
        naive = NaiveBlock(tmp_path, family, tables, streams[text, :, : anchors[text, anchor]], block)
        np.testing.assert_allclose(found[block], naive.base, atol=1e-4)


def tensorboard_scalars(folder, tag):
    """Each record is a length, a checksum, an event and another checksum. A later start's events come later."""
    scalars = {}
    for file in sorted(folder.glob("tensorboard/*")):
        content = file.read_bytes()
        while content:
            end = 12 + int.from_bytes(content[:8], "little")
            event = Event.FromString(content[12:end])
            scalars.update((event.step, value.simple_value) for value in event.summary.value if value.tag == tag)
            content = content[end + 4 :]
    return scalars


def test_a_killed_run_resumes_to_the_same_weights_even_on_another_mesh(train, tmp_path, monkeypatch, capsys):
    settings = ("sampling.temperature=1", "training.steps=6", "training.checkpoint_every=2", "training.batch=8")
    assert train("whole", *settings) == 0
    chosen = optimise.Trainer._chosen

    def interrupt(self, step, texts):
        if step == 3:
            raise KeyboardInterrupt
        return chosen(self, step, texts)

    with monkeypatch.context() as patch:
        patch.setattr(optimise.Trainer, "_chosen", interrupt)
        assert train("killed", *settings) == 130
    answers = tmp_path / "killed/answers.jsonl"
    answers.write_bytes(answers.read_bytes()[:-200])
    shutil.copytree(tmp_path / "killed", tmp_path / "mesh")
    capsys.readouterr()
    assert train("killed", *settings) == 0
    assert [line[:6] for line in capsys.readouterr().err.splitlines() if line[:4] == "Step"] == ["Step 4", "Step 6"]
    np.testing.assert_equal(weights(tmp_path / "killed"), weights(tmp_path / "whole"))
    assert losses(tmp_path / "killed") == losses(tmp_path / "whole")
    assert list(logged(tmp_path / "killed", "held_out")) == [2, 4, 6]
    for figure in ("loss", "seconds"):
        expected = {step: record[figure] for step, record in logged(tmp_path / "killed").items()}
        assert tensorboard_scalars(tmp_path / "killed", f"train/{figure}") == pytest.approx(expected)

    assert train("killed", *settings, learning_rate=0.5) == 2
    assert "from a run with another 'learning_rate'" in capsys.readouterr().err

    assert train("mesh", *settings, "mesh.data=4", "mesh.tensor=2", remember_states=False) == 0
    assert "Step 2" not in capsys.readouterr().err
    np.testing.assert_allclose(losses(tmp_path / "mesh"), losses(tmp_path / "whole"), rtol=1e-3)
    for name, tensor in weights(tmp_path / "mesh").items():
        assert np.abs(tensor - weights(tmp_path / "whole")[name]).mean() < 1e-3

    before = logged(tmp_path / "mesh")
    assert train("mesh", *settings, steps=8) == 0  # more steps, and back on one device
    after = logged(tmp_path / "mesh")
    assert after == before | {7: after[7], 8: after[8]}
    assert after[8]["loss"] < after[3]["loss"]


# The error that Orbax raised on a full tmpfs.
NO_ROOM = "RESOURCE_EXHAUSTED: Failed writing: Failed to write 2224 bytes to file 22: No space left on device"


@pytest.mark.parametrize(
    ("writer", "method", "error"),
    [
        (ocp.CheckpointManager, "save", ValueError(NO_ROOM)),
        (RecordWriter, "flush", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))),
    ],
    ids=["checkpoint", "tensorboard"],
)
def test_a_full_disk_ends_a_run_that_then_goes_on(train, tmp_path, monkeypatch, capsys, writer, method, error):
    def fail(*arguments, **options):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(writer, method, fail)
        assert train("out", steps=6) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith(f"error: cannot write {tmp_path}/out")
    assert "No space left on device; make room" in message
    assert train("out", steps=6) == 0
    assert list(logged(tmp_path / "out")) == [1, 2, 3, 4, 5, 6]


def test_a_head_on_a_frozen_backbone(train, tmp_path):
    assert train("base", family="dflash", steps=2) == 0
    assert train("head", family="treeflash", steps=3, backbone=tmp_path / "base", freeze_backbone=True) == 0
    base, head = weights(tmp_path / "base"), weights(tmp_path / "head")
    np.testing.assert_equal({name: head[f"model.{name}"] for name in base}, base)
    assert head["ar_approximation.d.weight"].any()
    assert train("other", family="domino", shifted=True, backbone=tmp_path / "base") == 2


@pytest.mark.parametrize(("family", "head"), [("dflash", "dflash2"), ("dspark-rnn-reduced", "domino")])
def test_a_published_backbone_keeps_its_windows_masks_and_scales(tmp_path, family, head):
    target = inspect_model(write_model(tmp_path / "target", CONFIGS["dense"]))
    start = BlockSource.inspect(write_drafter(tmp_path / "start", family), target)
    shape = parse_block(new_config(TrainingConfig(family=head), target, start), "new", 2)
    own = {key: getattr(start.shape, key) for key in ("head", "convolution", "target_layers")}
    assert replace(shape, **own, body=replace(shape.body, stored_dtype=start.shape.body.stored_dtype)) == start.shape


def test_a_failed_start_can_be_corrected_and_new_weights_are_noticed(train, tmp_path, capsys):
    target = f"target.model={write_checkpoint(tmp_path / 'target')}"
    assert train("out", target, "engine.max_context=2", family="dflash", steps=2) == 2
    assert train("out", target, family="dflash", steps=1) == 0
    write_checkpoint(tmp_path / "target", noise=0.1)
    assert train("out", target, family="dflash", steps=1) == 2
    assert "from a run with another 'target'" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_linked_head_takes_its_sizes_and_tensors_from_the_backbones_folder(train, tiny, tmp_path):
    assert train("base", family="dflash2", shifted=True, kv_heads=4, draft_vocab_size=80, steps=60) == 0
    head = {"family": "treeflash", "steps": 3, "backbone": tmp_path / "base", "freeze_backbone": True}
    assert train("copied", f"--texts={tmp_path / 'base'}", **head) == 0
    assert train("linked", f"--texts={tmp_path / 'base'}", **head, link_backbone=True) == 0
    assert all(name.startswith("ar_approximation.") for name in weights(tmp_path / "linked"))
    for name in ("base", "linked"):
        shutil.move(tmp_path / name, tmp_path / "moved" / name)
    copied, linked = (
        Engine(
            load_model(tiny),
            {
                "method": "treeflash",
                "forest": {"budget": 15},
                "drafter": {"model": str(tmp_path / name)},
                "engine": ENGINE,
            },
        )
        for name in ("copied", "moved/linked")
    )
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(e._engine.core.executor.models.drafter)) for e in (copied, linked))
    )
    assert tokens_per_round(linked.generate(PROMPTS, SamplingParams(max_tokens=13))) > 1.5


@pytest.mark.exhaustive
@pytest.mark.usefixtures("train")
def test_a_model_id_is_enough(tiny, tmp_path):
    files = [f"--model={tiny}", f"--prompts={tmp_path}/in.jsonl"]
    assert main(["train", *files, f"--output={tmp_path}/out", "training.steps=2"]) == 0
    assert list(logged(tmp_path / "out")) == [1, 2]


def test_a_batch_that_the_devices_cannot_share_is_refused(train, capsys):
    assert train("out", "mesh.data=8", batch=3) == 2
    assert "make the batch a multiple of 8, or the anchors a multiple of 8" in capsys.readouterr().err


def test_the_target_invents_prompts(train, tmp_path):
    talker = write_checkpoint(tmp_path / "talker", eos_token_id=list(range(0, 256, 12)))
    biased = "sampling.logit_bias={7: 100}"  # for the answers alone
    assert train("out", f"target.model={talker}", biased, family="dflash", steps=1, invent=6, openings='["", Why]') == 0
    invented, answers = (
        [json.loads(line) for line in (tmp_path / f"out/{name}.jsonl").read_text().splitlines()]
        for name in ("invented", "answers")
    )
    assert {load_model(talker).info.tokenizer.decode(line["prompt_token_ids"]) for line in invented} == {
        "<user>",
        "<user>Why",
    }
    assert len({tuple(line["token_ids"]) for line in invented}) == 6
    assert {token for line in answers for token in line["token_ids"]} == {7}
    assert any(
        load_model(talker).info.tokenizer.decode(line["prompt_token_ids"])[:9] == "<user>Why" for line in answers
    )


@pytest.mark.parametrize(
    ("folder", "settings", "message"),
    [
        ("out", {"family": "dflash", "rank": 4}, "training.rank: is not a setting of dflash"),
        ("out", {"freeze_backbone": True}, "needs training.backbone"),
        ("out", {"link_backbone": True}, "needs training.freeze_backbone"),
        ("out", {"openings": "[Why]"}, "needs training.invent"),
        ("out", {"target_layers": "[0,2]"}, "must be below the 2 layers"),
        ("out", {"family": "eagle3"}, "training.block_size: is not a setting of eagle3"),
        ("out", {"family": "specblock", "draft_vocab_size": 8}, "must be 20 or more"),
        ("model", {}, "already has config.json, which training would replace"),
    ],
)
def test_refusals(train, tiny, tmp_path, folder, settings, message, capsys):
    shutil.copytree(tiny, tmp_path / "model")
    assert train(folder, **settings) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / folder / "answers.jsonl").exists()
