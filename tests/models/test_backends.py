import dataclasses

import jax
import jax.numpy as jnp
import pytest

from forest_jax import InputError, load_model
from forest_jax.models import kernel_trials
from forest_jax.models.backends import Backends
from pallas_kernels import choice, native
from pallas_kernels.native import build
from pallas_kernels.tree_scan import reference, tpu
from pallas_kernels.tree_scan.trial import ScanTrial

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the choices on a CPU")


@pytest.fixture(autouse=True)
def _warn_again():
    choice.warn_once.cache_clear()


@pytest.fixture
def _no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("FOREST_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "_register", build._register.__wrapped__)


def test_the_native_kernels_are_the_default(tiny):
    assert load_model(tiny).decoder.backends == Backends("native", "native")


@pytest.mark.usefixtures("_no_compiler")
def test_without_a_compiler_one_line_says_so(tiny, caplog):
    assert load_model(tiny).decoder.backends == load_model(tiny).decoder.backends == Backends("reference", "xla")
    assert caplog.messages == ["no C++ compiler found (tried no-such-compiler); using XLA's slower CPU kernels"]


@pytest.mark.usefixtures("_no_compiler")
def test_a_forced_kernel_never_falls_back(tiny):
    with pytest.raises(InputError, match=r"engine\.matmul=native: no C\+\+ compiler"):
        load_model(tiny, matmul="native")
    with pytest.raises(InputError, match="needs a gpu device"):
        load_model(tiny, attention="gpu")
    with pytest.raises(InputError, match="needs a head size"):
        load_model(tiny, attention="tpu_interpret")


@pytest.mark.parametrize(
    "fault", [lambda queries, *_: queries, lambda queries, *_: queries * jnp.nan, lambda *_: 1 / 0]
)
def test_a_faulty_kernel_is_caught_at_start_up(tiny, monkeypatch, caplog, fault):
    monkeypatch.setattr(native, "attend", fault)
    assert load_model(tiny).decoder.backends == Backends("reference", "native")
    assert "in place of the native attention kernel" in caplog.text


@pytest.mark.parametrize("backend", ["tpu_interpret", "gpu_interpret"])
@pytest.mark.exhaustive
def test_sound_kernels_pass_their_trials(backend):
    assert ScanTrial(2, 1, 16, 16, has_beta=True).relative_error(backend) < 1e-5
    assert kernel_trials.experts_error(backend, 200, 72, jnp.dtype("bfloat16")) < 0.01


def test_the_trial_catches_a_scan_that_treats_trees_as_chains(monkeypatch):
    def scan(operands, state, layout, interpret):
        return reference.scan(operands, state, dataclasses.replace(layout, end=layout.offsets[layout.request + 1]))

    monkeypatch.setattr(tpu, "scan", scan)
    assert ScanTrial(2, 1, 16, 16, has_beta=True).relative_error("tpu_interpret") > 0.02
