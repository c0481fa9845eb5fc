"""The upkeep of the compilation cache's folder. `test_nothing_lost.py` does the same to entries that JAX wrote."""

import os
import shutil
import subprocess
import sys
import zlib

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from forest_jax.engine.executor import compilation

WHOLE = zlib.compress(bytes(range(256)) * 9)


def entries(folder):
    return sorted(path.name for path in folder.glob("*-cache"))


@pytest.mark.parametrize("length", [0, 1, len(WHOLE) - 1])
def test_an_entry_that_was_cut_short_is_removed_even_if_it_was_whole_before(tmp_path, caplog, length):
    for name in ("jit_draft-1a-cache", "jit_verify-2b-cache"):
        (tmp_path / name).write_bytes(WHOLE)
    compilation.remove_damaged_entries(tmp_path)
    assert len(entries(tmp_path)) == 2

    (tmp_path / "jit_verify-2b-cache").write_bytes(WHOLE[:length])
    compilation.remove_damaged_entries(tmp_path)
    assert entries(tmp_path) == ["jit_draft-1a-cache"]
    assert "jit_verify in" in caplog.text


def test_an_entry_is_read_only_once(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(compilation, "_decompresses", lambda content: read.append(content) or True)
    (tmp_path / "checked.json").write_text("[1")
    for name in ("old", "new"):
        (tmp_path / f"{name}-1a-cache").write_text(name)
        compilation.remove_damaged_entries(tmp_path)
    assert read == [b"old", b"new"]


@pytest.fixture
def hits():
    """The programs that are found in a cache. Afterwards, the suite has its own cache again."""
    keys = ("compilation_cache_dir", "persistent_cache_min_compile_time_secs", "persistent_cache_enable_xla_caches")
    before = {f"jax_{key}": getattr(jax.config, f"jax_{key}") for key in keys}
    found = []

    def listen(event, **_):
        found.extend([event] if event.endswith("/cache_hits") else [])

    jax.monitoring.register_event_listener(listen)
    yield found
    jax.monitoring.unregister_event_listener(listen)
    for key, value in before.items():
        jax.config.update(key, value)
    compilation_cache.reset_cache()


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_copy_of_the_folder_serves(tmp_path, monkeypatch, hits, is_writable):
    def start(root):
        monkeypatch.setenv("FOREST_JAX_CACHE", str(root))
        jax.config.update("jax_compilation_cache_dir", None)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "xla_gpu_per_fusion_autotune_cache_dir")
        compilation.use_persistent_cache.__wrapped__()

    def run():
        assert jax.jit(lambda x: x * 3)(np.int32(2)) == 6

    start(tmp_path / "built")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    run()
    assert not hits
    shutil.copytree(tmp_path / "built", tmp_path / "copy")
    monkeypatch.setattr(compilation, "make_writable", lambda _: is_writable)
    start(tmp_path / "copy")
    run()
    assert hits


DECODE = """
import sys
import jax
from forest_jax import Engine

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
config = {"target": {"model": sys.argv[1]}, "sampling": {"max_tokens": 2}, "engine": {"max_concurrency": 1}}
Engine.from_config(config).generate("Hello")
print(sum(hits))
"""


@pytest.mark.exhaustive
def test_an_engine_starts_from_a_copy_of_the_folder_without_compiling(tiny, tmp_path):
    def programs_found_in(root):
        environment = os.environ | {"FOREST_JAX_CACHE": str(root)}
        return int(subprocess.check_output([sys.executable, "-c", DECODE, tiny], env=environment))

    def libraries_in(root):
        return {path.name: path.stat().st_mtime_ns for path in root.rglob("*.so")}

    built, copy = tmp_path / "built", tmp_path / "copy"
    programs_found_in(built)
    shutil.copytree(built, copy)
    assert programs_found_in(copy) >= len(list(built.rglob("*-cache"))) > 0
    assert libraries_in(copy) == libraries_in(built) != {}
