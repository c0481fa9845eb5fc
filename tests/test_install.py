"""The package as its users install it.

With FOREST_JAX_TEST_PYTHON set, pip resolves the dependencies for that Python with no lock. Without it, they are
borrowed from the environment that runs the tests.
"""

import filecmp
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from forest_jax.models.loading.tensors import list_tensors
from forest_jax.models.quantization.schemes import parse_schemes

ROOT = Path(__file__).parents[1]
MEBIBYTE = 1 << 20


def test_every_dependency_has_both_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for requirement in map(Requirement, project["dependencies"] + extras["serve"] + extras["plot"]):
        assert {bound.operator for bound in requirement.specifier} == {">=", "<"}, requirement


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs a git checkout")
def test_the_tracked_files_stay_small():
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    files = [ROOT / name for name in names]
    assert 0 < sum(file.stat().st_size for file in files if file.is_file()) < 58 * MEBIBYTE


def test_packing_the_presets_shrinks_four_drafters_and_changes_nothing_else(tmp_path):
    configs = ROOT / "configs"
    presets = tmp_path / "presets"
    subprocess.run([sys.executable, ROOT / "scripts/pack_presets.py", configs, presets], check=True)

    files = [file.relative_to(configs) for file in configs.rglob("*") if file.is_file() and file.suffix != ".xz"]
    changed = {file.parent for file in files if not filecmp.cmp(configs / file, presets / file, shallow=False)}
    assert changed == {Path(f"drafters/smollm2-135m-{name}") for name in ("domino", "dspark", "specblock", "treeflash")}
    for folder in changed:
        config = json.loads((presets / folder / "config.json").read_text())
        packed = list_tensors(presets / folder, parse_schemes(config["quantization_config"]))
        original = list_tensors(configs / folder, None)
        (weights,) = (presets / folder).glob("model.*")
        assert weights.stat().st_size < 0.51 * sum(
            tensor.mapped().nbytes for tensor in original.values() if tensor.dtype == "BF16"
        )
        assert packed.keys() == original.keys()
        for name in original.keys() - {"t2d"}:
            values = original[name].whole()
            # FP8 keeps three bits after the leading one, and fewer of a value that is tiny for its block.
            smallest = np.abs(values).max() * 2**-18
            np.testing.assert_allclose(packed[name].whole(), values, rtol=2**-4, atol=smallest, err_msg=name)


def test_a_flax_that_does_not_import_is_explained(tmp_path):
    (tmp_path / "flax").mkdir()
    (tmp_path / "flax/__init__.py").write_text("from json import a_private_name_that_is_gone")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", "import forest_jax"]
    error = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True).stderr
    assert "does not work with JAX" in error.splitlines()[-1]


@pytest.mark.real_weights
def test_the_wheel_decodes_outside_the_checkout(tmp_path, tiny, naive):
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}  # they suit our JAX

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # an sdist, and the wheel from that
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 35 * MEBIBYTE
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"forest_jax/py.typed", "pallas_kernels/py.typed", "forest_jax/engine/trace.html"} <= names

    python = os.environ.get("FOREST_JAX_TEST_PYTHON")
    run(python or sys.executable, "-m", "venv", "--without-pip", "venv")
    install = (sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "-q", "--no-compile", wheel)
    if python:
        run(*install)
    else:  # the hook that points at the checkout is not borrowed with the packages
        run(*install, "--no-deps")
        (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    # Training imports its libraries late.
    assert str(tmp_path) in run("venv/bin/python", "-c", "import optax, orbax.checkpoint, forest_jax as f; print(f)")

    decode = ("venv/bin/forest-jax", "decode", "--config", "quickstart")
    assert "20 apples" in run(*decode, "--report", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["tokens_per_round"] > 1.5
    assert report["device"] != "cpu" or not shutil.which("c++") or set(report["backends"].values()) == {"native"}

    assert "20 apples" in run(
        "venv/bin/forest-jax", "decode", "--config", "pctree", "--report", "report.json"
    )  # in FP8
    assert json.loads((tmp_path / "report.json").read_text())["tokens_per_round"] > 1.5

    (tmp_path / "in.jsonl").write_text('{"prompt_token_ids": [1, 2, 3], "max_tokens": 24}')
    run(*decode, f"target.model={tiny}", "drafter.kind=none", "--prompts", "in.jsonl", "--output", "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["token_ids"] == naive.greedy([1, 2, 3], 24)
