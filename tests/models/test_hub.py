"""Models from a mock hub, through the real client and in the caches that it makes."""

import hashlib
import importlib
import json
import os
import shutil
import threading
from pathlib import Path
from urllib.request import urlopen

import huggingface_hub
import jax
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from forest_jax import Engine, InputError, load_model
from forest_jax.cli.main import main
from forest_jax.cli.prompts import Entry
from forest_jax.cli.results import _request_key, _shared_settings
from forest_jax.config.files import load_config
from forest_jax.config.sections import MeshConfig
from forest_jax.distributed.mesh import pick_mesh
from forest_jax.engine import setup
from forest_jax.models.loading import checksums, snapshot
from forest_jax.models.loading.hub import _on_the_hub
from forest_jax.models.model import inspect_model, no_progress
from tests.drafters import block_models, eagle_models
from tests.drafters.test_everywhere import mtp_tensors
from tests.models.mock_hub import MockHub
from tests.random_models import CONFIGS, random_tensors, write_model
from tests.tiny import write_checkpoint

MODEL, DRAFTER, WEIGHTS = "someone/model", "someone/drafter", "model.safetensors"
PICKLE = "pytorch_model.bin"
GATED = 403, {"X-Error-Code": "GatedRepo"}
NVFP4 = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}


@pytest.fixture
def restart():
    """Forgets what a process would, and has the client read these variables."""

    def forget():
        importlib.reload(constants)
        huggingface_hub.close_session()
        _on_the_hub.cache_clear()
        checksums._sound.clear()

    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
                patch.delenv(name)

        def run(**variables):
            for name, value in variables.items():
                patch.setenv(name, str(value))
            forget()

        yield run
    forget()


@pytest.fixture
def hub(restart, tiny, tmp_path, monkeypatch):
    """Serves the tiny model."""
    server = MockHub()
    server.publish(MODEL, tiny)
    monkeypatch.setattr(snapshot, "_PAUSES", (0, 0))
    monkeypatch.setattr("forest_jax.models.loading.hub_notes.cache_root", lambda: tmp_path / "ours")
    monkeypatch.setattr(checksums, "cache_root", lambda: tmp_path / "ours")
    restart(HF_ENDPOINT=server.url, HF_HOME=tmp_path / "home", HF_HUB_DISABLE_XET=1, HF_HUB_DISABLE_TELEMETRY=1)
    yield server
    server.stop()


@pytest.fixture(params=["blobs", "shared store", "no links"])
def layout(request, hub, restart, monkeypatch):
    def fetch_plainly(*, incomplete_path, xet_file_data, **options):
        with urlopen(xet_file_data.refresh_route) as response:
            incomplete_path.write_bytes(response.read())

    def refuse(*arguments, **options):
        raise OSError("this file system has no links")

    if request.param == "shared store":
        if not hasattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS"):
            pytest.skip("this client has no shared store")
        # Only Xet's transport is replaced. The client files the result as it would.
        monkeypatch.setattr("huggingface_hub.file_download.xet_get", fetch_plainly)
        restart(HF_HUB_DISABLE_XET=0)
    if request.param == "no links":
        monkeypatch.setattr(os, "symlink", refuse)
        restart(HF_HUB_DISABLE_SYMLINKS_WARNING=1)
    return request.param


def fetch(revision=None):
    """The content of the files that a load would read."""
    info = inspect_model(MODEL, revision)
    info.open_weights()
    return contents(info.files.folder)


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def download_as_another_program(names):
    files = [Path(huggingface_hub.hf_hub_download(MODEL, name)) for name in names]
    return files[0].parent


def overwrite(file, change):
    before = file.stat()
    file.chmod(0o644)
    file.write_bytes(change(file.read_bytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))


def truncate(content):
    return content[:-9]


def flip(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def assert_same_weights(model, folder):
    for ours, theirs in zip(jax.tree.leaves(model.decoder), jax.tree.leaves(load_model(folder).decoder), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def load_target(**sections):
    config = load_config({"target": {"model": MODEL}, "engine": {"compilation_cache": False}} | sections)
    setup.load_target(config, pick_mesh(MeshConfig()), no_progress)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_model_loads_though_the_listing_fails_and_then_offline(hub, restart, tiny, is_mirror, caplog):
    hub.is_mirror = is_mirror
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError):
        huggingface_hub.HfApi(hub.url).model_info(MODEL)
    assert_same_weights(load_model(MODEL), tiny)
    restart(HF_HUB_OFFLINE=1)
    hub.requests.clear()
    assert fetch() == contents(tiny)
    assert not hub.requests
    assert not caplog.text


@pytest.mark.parametrize("failure", [500, 503, 429, 403, 401, 404, 200, "refused", "silent", "proxy"])
def test_a_cached_model_loads_when_every_request_fails(hub, restart, tiny, failure, caplog):
    fetch()
    hub.requests.clear()
    hub.interfere = lambda request: (failure, {})
    restart()
    if failure == "refused":
        hub.stop()
    elif failure == "silent":
        hub.interfere = lambda request: hub.stopped.wait() and None
        restart(HF_HUB_ETAG_TIMEOUT=1)
    elif failure == "proxy":
        restart(HF_ENDPOINT=hub.url.replace("http", "https"), HTTPS_PROXY=hub.url)
    assert fetch() == contents(tiny)
    assert len(hub.requests) <= 1
    assert f"{MODEL} is read from the cache" in caplog.text


def test_another_programs_cache_loads_offline_and_names_a_truncated_file(layout, restart, tiny, caplog):
    weights = download_as_another_program(contents(tiny)) / WEIGHTS
    if layout == "shared store":
        assert weights.resolve().name == hashlib.sha3_256(weights.read_bytes()).hexdigest()
    assert weights.is_symlink() == (layout != "no links")
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        download_as_another_program(["special_tokens_map.json"])
    restart(HF_HUB_OFFLINE=1)
    assert_same_weights(load_model(MODEL), tiny)
    assert "chat_template.jinja: only the hub can tell" in caplog.text
    assert "special_tokens_map.json" not in caplog.text
    overwrite(weights, truncate)
    with pytest.raises(InputError, match=f"{weights} is damaged, and HF_HUB_OFFLINE is set"):
        fetch()


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
@pytest.mark.parametrize("damage", [truncate, flip])
def test_damage_is_named_offline_and_mended_online(layout, restart, tiny, name, damage, caplog):
    fetch()
    overwrite(file := inspect_model(MODEL).files.folder / name, damage)
    restart(HF_HUB_OFFLINE=1)
    with pytest.raises(InputError, match=f"{file} is damaged"):
        fetch()
    restart(HF_HUB_OFFLINE=0)
    assert fetch() == contents(tiny)
    assert f"{file} is damaged, and is downloaded again" in caplog.text


def test_damage_in_another_programs_cache_is_mended(layout, tiny):
    overwrite(download_as_another_program(contents(tiny)) / WEIGHTS, flip)
    assert fetch() == contents(tiny)


def test_a_hub_that_sends_damage_is_named(hub):
    hub.corrupt = flip
    with pytest.raises(InputError, match=f"{WEIGHTS} does not have the checksum"):
        fetch()


def test_an_unchanged_file_is_neither_hashed_nor_sent_again(layout, hub, restart, monkeypatch):
    fetch()
    restart()
    hub.requests.clear()
    monkeypatch.delattr(hashlib, "file_digest")
    fetch()
    assert {request.method for request in hub.requests} == {"HEAD"}


def test_our_own_cache_may_be_damaged_or_unwritable(hub, restart, tiny, tmp_path):
    fetch()
    for note in tmp_path.glob("ours/hub-*/*/*"):
        note.write_bytes(b"\xff")
    restart(HF_HUB_OFFLINE=1)
    assert fetch() == contents(tiny)
    shutil.rmtree(tmp_path / "ours")
    (tmp_path / "ours").touch()
    restart(HF_HUB_OFFLINE=0, HF_HOME=tmp_path / "empty")
    assert fetch() == contents(tiny)


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_an_optional_file_whose_request_fails_is_not_taken_for_absent(hub, restart, tiny, method):
    download_as_another_program(["config.json", WEIGHTS])
    hub.interfere = lambda request: (request.method, request.name) == (method, "tokenizer.json") and (500, {})
    with pytest.raises(InputError, match=r"tokenizer\.json.*500"):
        fetch()
    if method == "GET":
        restart(HF_HUB_OFFLINE=1)
        with pytest.raises(InputError, match=r"tokenizer\.json of someone/model is not in the cache"):
            fetch()
        hub.interfere = lambda request: request.name == "tokenizer.json" and (404, {})
        for offline in (0, 1):
            restart(HF_HUB_OFFLINE=offline)
            with pytest.raises(InputError, match=r"tokenizer\.json of someone/model is not in the cache"):
                fetch()


def test_a_passing_failure_is_tried_again(hub, tiny):
    hub.interfere = lambda request: request.method == "HEAD" and len(hub.requests) <= 2 and (503, {})
    assert fetch() == contents(tiny)


def test_a_file_that_a_mirror_lacked_is_fetched_when_it_has_it(hub, restart, tiny):
    hub.interfere = lambda request: request.name == "tokenizer.json" and (404, {})
    assert inspect_model(MODEL).tokenizer is None
    hub.interfere = lambda request: None
    restart()
    assert fetch() == contents(tiny)


def test_all_files_are_of_one_commit_though_the_branch_moves(hub, restart, tiny, tiny_drafter):
    inspect_model(MODEL)
    hub.publish(MODEL, tiny_drafter)
    assert fetch() == contents(tiny)
    restart()
    hub.interfere = lambda request: request.name == WEIGHTS and (503, {})
    with pytest.raises(InputError, match=WEIGHTS):
        fetch()
    restart(HF_HUB_OFFLINE=1)
    assert fetch() == contents(tiny)
    restart(HF_HUB_OFFLINE=0)
    hub.interfere = lambda request: None
    assert fetch() == contents(tiny_drafter)


def test_offline_no_file_is_taken_from_another_commit(hub, restart, tiny, tiny_drafter):
    download_as_another_program(contents(tiny))
    hub.publish(MODEL, tiny_drafter)
    download_as_another_program(["config.json"])
    restart(HF_HUB_OFFLINE=1)
    with pytest.raises(InputError, match=f"{WEIGHTS} of {MODEL} is not in the cache"):
        fetch()


def write_sharded(folder, tensors, file_of):
    write_model(folder, CONFIGS["hybrid"])
    (folder / WEIGHTS).rename(folder / "consolidated.safetensors")
    places = {name: f"{file_of(name)}.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def test_the_shards_that_the_index_names_are_downloaded_together(hub, tmp_path):
    def file_of(name):
        return "layers-0" if ".layers." in name else "mtp" if "mtp" in name else "out[side]"

    def wait_for_the_other(request):
        if request.method == "GET" and request.name.endswith(".safetensors"):
            both.wait(timeout=30)

    tensors, both = random_tensors(CONFIGS["hybrid"]) | {"mtp.fc.weight": np.zeros(1)}, threading.Barrier(2)
    hub.publish(MODEL, write_sharded(tmp_path / "sharded", tensors, file_of))
    hub.interfere = wait_for_the_other
    assert_same_weights(load_model(MODEL), write_model(tmp_path / "whole", CONFIGS["hybrid"]))
    assert hub.weights_sent() == {"layers-0.safetensors", "out[side].safetensors"}


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (None, "and no pytorch_model.bin"),
        ("lost.safetensors", "lost.safetensors of someone/model .* the hub has no such file"),
        ("../other.safetensors", "which is outside it"),
    ],
)
def test_weights_that_are_not_there_are_named(hub, tmp_path, shard, message):
    folder = Path(write_model(tmp_path / "model", CONFIGS["dense"]))
    (folder / WEIGHTS).rename(folder / "pytorch_model-00001-of-00001.bin")
    if shard:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
    hub.publish(MODEL, folder)
    with pytest.raises(InputError, match=message):
        fetch()


@pytest.mark.parametrize(
    ("model", "revision", "answer", "message"),
    [
        (MODEL, None, GATED, r"is gated; ask for access at http://[\d.:]+/someone/model, then run `hf auth login`"),
        ("someone/else", None, None, "check the spelling, or if it is private, run `hf auth login` or set HF_TOKEN"),
        (MODEL, "v9", None, "has no revision 'v9'; give a branch, tag or commit"),
        (MODEL, None, (401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "refused the token"),
        (MODEL, None, (403, {}), "check the proxy, and that your token may read"),
        (MODEL, "v9", (404, {}), "no config.json for it at revision 'v9'"),
        (MODEL, None, (503, {}), "not a folder or in the cache, and the request to the hub failed: .*503"),
        ("./no/such/folder", None, None, "neither a folder nor a hub id"),
        (".", "v9", None, "revision 'v9' is for a hub id, but model '.' is a folder"),
        (MODEL, 1.10, None, "revision: must be text, so put it in quotes"),
        (MODEL, "", None, "revision: must be a branch, a tag or a commit"),
    ],
)
def test_a_model_that_cannot_be_had_says_what_to_do(hub, model, revision, answer, message):
    hub.interfere = lambda request: answer
    with pytest.raises(InputError, match=message) as caught:
        load_model(model, revision=revision)
    assert "\n" not in str(caught.value)
    assert len(hub.requests) <= 3


def test_a_revision_is_a_branch_or_a_commit_also_offline(hub, restart, tiny, tiny_drafter):
    commit = hub.publish(MODEL, tiny_drafter, "refs/pr/1")
    assert_same_weights(load_model(MODEL, revision="refs/pr/1"), tiny_drafter)
    assert fetch() == contents(tiny)
    restart(HF_HUB_OFFLINE=1)
    assert fetch("refs/pr/1") == fetch(commit) == contents(tiny_drafter)
    assert fetch() == contents(tiny)
    with pytest.raises(InputError, match="not a folder or in the cache, and HF_HUB_OFFLINE is set"):
        fetch("v9")


def write_pair(kind, folder, options=None):
    """A target and a drafter for it."""
    if kind == "lm":
        return write_checkpoint(folder / "target"), write_checkpoint(folder / "drafter", **options or {})
    target = write_model(folder / "target", CONFIGS["dense"])
    if kind == "block":
        return target, block_models.write_drafter(folder / "drafter", "dflash", options)
    return target, eagle_models.write_eagle(folder / "drafter", next(iter(eagle_models.LAYOUTS)), options)


@pytest.mark.parametrize("kind", ["lm", "block", "eagle3"])
def test_the_target_and_the_drafter_each_have_their_revision(hub, kind, tmp_path):
    target, drafter = write_pair(kind, tmp_path)
    commits = {(MODEL, hub.publish(MODEL, target, "v1")), (DRAFTER, hub.publish(DRAFTER, drafter, "v2"))}
    load_target(target={"model": MODEL, "revision": "v1"}, drafter={"kind": kind, "model": DRAFTER, "revision": "v2"})
    assert {(request.model, request.revision) for request in hub.requests if request.name == WEIGHTS} == commits


@pytest.mark.parametrize("keys", [{}, {"model": MODEL}, {"revision": "v2"}])
def test_an_mtp_head_is_of_the_targets_commit_unless_it_has_a_revision(hub, keys, tmp_path):
    folder = write_sharded(tmp_path / "model", mtp_tensors(CONFIGS["hybrid"]), lambda name: name[:3])
    commits = {branch: hub.publish(MODEL, folder, branch) for branch in ("v1", "v2")}
    load_target(target={"model": MODEL, "revision": "v1"}, drafter={"kind": "mtp"} | keys)
    asked = {request.revision for request in hub.requests if request.name == "mtp.safetensors"}
    assert asked == {commits[keys.get("revision", "v1")]}


def test_a_passed_drafter_must_be_of_the_configs_revision(hub):
    model = load_model(MODEL)
    with pytest.raises(InputError, match=r"drafter\.revision is not that of someone/model"):
        Engine(model, {"drafter": {"kind": "lm", "revision": "v2"}}, drafter=model)


def test_a_revision_stays_text_outlasts_a_method_and_tells_weights_apart():
    file = {"target": {"model": MODEL}, "drafter": {"kind": "block", "model": DRAFTER, "revision": "v2"}}
    config = load_config(file, ["target.revision=1234567", "drafter.revision=0123e45"])
    assert (config.target.revision, config.drafter.revision) == ("1234567", "0123e45")
    assert load_config(file, ["method=ddtree"]).drafter.revision == "v2"
    assert load_config(file).drafter.source != config.drafter.source


@pytest.mark.parametrize("kind", ["lm", "block", "eagle3"])
@pytest.mark.parametrize("culprit", ["target", "drafter"])
@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json"])
def test_what_the_settings_rule_out_is_refused_before_any_weights_are_sent(hub, kind, culprit, file, tmp_path):
    target, drafter = write_pair(kind, tmp_path)
    path = tmp_path / culprit / file
    hqq = {"quantization_config": {"quant_method": "hqq"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | hqq if path.exists() else NVFP4))
    hub.publish(MODEL, target)
    hub.publish(DRAFTER, drafter)
    with pytest.raises(InputError, match="quantization_config" if file == "config.json" else "quant_algo='NVFP4'"):
        load_target(drafter={"kind": kind, "model": DRAFTER})
    assert not hub.weights_sent()


def write_pickled(folder):
    torch, tensors = pytest.importorskip("torch"), random_tensors(CONFIGS["dense"])
    write_model(folder, CONFIGS["dense"], tensors)
    torch.save({name: torch.tensor(tensor) for name, tensor in tensors.items()}, folder / PICKLE)
    return folder


def test_a_pickle_alone_is_downloaded_and_then_loads_with_the_hub_down(hub, restart, tmp_path):
    (write_pickled(tmp_path / "model") / WEIGHTS).unlink()
    hub.publish(MODEL, tmp_path / "model")
    fetch()
    hub.interfere = lambda request: (503, {})
    restart()
    assert_same_weights(load_model(MODEL), write_model(tmp_path / "whole", CONFIGS["dense"]))


def test_several_pickles_are_downloaded_and_then_load_with_the_hub_down(hub, restart, tmp_path):
    torch, tensors = pytest.importorskip("torch"), random_tensors(CONFIGS["dense"])
    folder = Path(write_model(tmp_path / "model", CONFIGS["dense"], tensors))
    (folder / WEIGHTS).unlink()
    places = {name: f"pytorch_model-{place % 2}.bin" for place, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: torch.tensor(tensors[name]) for name in tensors if places[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    hub.publish(MODEL, folder)
    fetch()
    hub.interfere = lambda request: (503, {})
    restart()
    assert_same_weights(load_model(MODEL), write_model(tmp_path / "whole", CONFIGS["dense"]))


@pytest.mark.parametrize("cached", [False, True])
def test_a_pickle_beside_safetensors_is_left_alone(hub, tmp_path, cached):
    hub.publish(MODEL, write_pickled(tmp_path / "model"))
    if cached:
        huggingface_hub.hf_hub_download(MODEL, PICKLE)
    (file,) = {tensor.file for tensor in inspect_model(MODEL).open_weights().stored.values()}
    assert (file.name, file.with_name(PICKLE).exists()) == (WEIGHTS, cached)


def test_a_mask_embedding_is_refused_without_being_downloaded(hub, tmp_path):
    target, drafter = write_pair("block", tmp_path)
    Path(drafter, "mask_embedding.pt").write_bytes(b"a pickle")
    hub.publish(MODEL, target)
    hub.publish(DRAFTER, drafter)
    with pytest.raises(InputError, match=r"has a mask_embedding\.pt"):
        load_target(drafter={"kind": "block", "model": DRAFTER})
    assert not hub.weights_sent()


def test_only_a_revision_that_is_set_changes_the_keys_of_results():
    def key(**target):
        return _request_key(
            0, Entry(1, "Hi", None), _shared_settings(load_config({"target": {"model": MODEL} | target}), 1)
        )

    assert key() == "fc0241db685da9a1"  # as releases without the setting wrote it
    assert len({key(), key(revision="v1"), key(revision="v2")}) == 3


@pytest.fixture
def train(hub, tmp_path, monkeypatch):
    """Runs `train` until it has claimed its folder."""

    def stop(*arguments):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(setup, "load_target", stop)
    Path("run.yaml").write_text(f"target: {{model: {MODEL}}}\ntraining: {{invent: 2}}")
    return lambda *overrides: main(["train", "--config", "run.yaml", *overrides, "--output", "out"])


def test_only_a_revision_that_is_set_changes_the_claims_of_training(hub, train, tiny, capsys):
    hub.publish(MODEL, tiny, "v1")
    assert train() == 130
    claim = json.loads(Path("out/texts.json").read_text())
    assert claim["target"] == inspect_model(tiny).open_weights().fingerprint()  # as releases without the setting did
    Path("out/answers.jsonl").write_text("{}\n")
    assert train() == 130
    assert train("target.revision=v1") == 2
    assert "another 'target'" in capsys.readouterr().err


def test_training_refuses_its_drafter_before_any_weights_are_sent(hub, train, capsys):
    assert train("drafter.kind=lm", f"drafter.model={DRAFTER}") == 2
    assert "no such model" in capsys.readouterr().err
    assert not hub.weights_sent()
