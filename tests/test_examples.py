"""The files in examples/, and the package as its users install it."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import jax
import nbclient
import nbformat
import numpy as np
import pytest
from scipy import special

from examples import own_model
from examples.custom_drafter import Bigrams
from tests.tiny import token_ids, tokens_per_round

ROOT = Path(__file__).parents[1]


def naive_next(weights, text):
    x = weights.token[text] + weights.position[: len(text)]
    for qkv, out in zip(weights.qkv, weights.out, strict=True):
        queries, keys, values = np.einsum("rw,pwhd->phrd", x, qkv)
        scores = np.where(np.tri(len(text)), queries @ keys.swapaxes(1, 2) / own_model.HEAD_DIM**0.5, -np.inf)
        x = x + np.einsum("hrd,hdw->rw", special.softmax(scores, axis=-1) @ values, out)
    return int((x[-1] @ weights.head).argmax())


def test_an_outside_model_under_its_own_jit_and_mesh():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("heads",))
    texts, rounds = own_model.generate([1, 2, 3], 40, mesh, budget=18)
    weights = jax.tree.map(np.asarray, own_model.random_weights())
    assert texts == [[text[0], *(naive_next(weights, text[:end]) for end in range(1, 40))] for text in texts]
    assert rounds < 26


def test_the_custom_drafter_learns(make_engine, naive):
    engine = make_engine(Bigrams(vocab_size=256))
    first, again = (engine.generate([[1, 2, 3]]) for _ in range(2))
    assert token_ids(first) == token_ids(again) == [naive.greedy([1, 2, 3], 24)]
    assert tokens_per_round(again) > 1.5 * tokens_per_round(first)
    assert len((ROOT / "examples/custom_drafter.py").read_text().splitlines()) < 60


@pytest.mark.real_weights
def test_the_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "examples/colab.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert "".join(output.get("text", "") for output in outputs).count("same tokens: True") == 2
    assert any(output.get("data", {}).get("text/html", "").startswith("<iframe") for output in outputs)


@pytest.mark.real_weights
def test_the_wheel_decodes_outside_the_checkout(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"forest_jax/py.typed", "pallas_kernels/py.typed", "forest_jax/engine/trace.html"} <= names

    # The new environment borrows our dependencies, but not the hook that points at the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", wheel)
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(tmp_path) in run("venv/bin/python", "-c", "import importlib.util as u; print(u.find_spec('forest_jax'))")
    assert "20 apples" in run("venv/bin/forest-jax", "decode", "--config", "request-forest", "--report", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["tokens_per_round"] > 1.5
    assert report["device"] != "cpu" or not shutil.which("c++") or set(report["backends"].values()) == {"native"}
