import functools
import gc
import os
from fnmatch import fnmatchcase

import jax
import jaxtyping
import pytest
from hypothesis import settings

from tests import shapes

shapes.enforce()  # before the package is imported

from forest_jax import Engine, load_model  # noqa: E402
from forest_jax.engine.compile_ahead import CompileAhead  # noqa: E402
from forest_jax.engine.executor import phases  # noqa: E402
from forest_jax.engine.executor.compilation import use_persistent_cache  # noqa: E402
from forest_jax.engine.llm_engine import LLMEngine  # noqa: E402
from forest_jax.round import draft  # noqa: E402
from tests.tiny import NaiveModel, write_checkpoint  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Tracing and compiling are nearly all of these tests' time, and the older code generator takes half as long. The tests
# on the newest JAX, which has no such flag, cover the other.
if jax.__version_info__ < (0, 11):
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 50, 100)
jax.config.update("jax_num_cpu_devices", 8)
use_persistent_cache()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the cases that are marked exhaustive")


def pytest_collection_modifyitems(config, items):
    def is_exhaustive(item):
        mark, case = item.get_closest_marker("exhaustive"), item.name.partition("[")[2][:-1]
        return mark and any(fnmatchcase(case, pattern) for pattern in mark.args or ["*"])

    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if is_exhaustive(item)])
        items[:] = [item for item in items if not is_exhaustive(item)]


@pytest.fixture(autouse=True, scope="module")
def _forget_programs():
    """Each compiled program holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()


def set_optimisations(module, wanted):
    """They are off on a CPU unless wanted, since compiling is most of the tests' time."""
    on_cpu = jax.default_backend() == "cpu" and not module.__name__.startswith("tests.accelerators")
    disabled = on_cpu and not wanted
    if disabled != jax.config.read("jax_disable_most_optimizations"):
        jax.clear_caches()  # the programs in memory are not keyed by this setting
        jax.config.update("jax_disable_most_optimizations", disabled)


def set_warm_up(wanted, warm_up=LLMEngine.warm_up, compile_ahead=CompileAhead.start):
    """Most engines compile only the programs that their test runs."""
    LLMEngine.warm_up = warm_up if wanted else lambda *_: None
    CompileAhead.start = compile_ahead if wanted else lambda *_: None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Before any fixture compiles. Neighbouring tests that are marked `optimised` share their programs."""
    wanted = item.get_closest_marker("optimised") is not None
    set_optimisations(item.module, wanted)
    set_warm_up(any(map(item.get_closest_marker, ("warmed_up", "real_weights"))))


@pytest.fixture
def _unchecked_shapes():
    """For a test of the errors that users get, whose annotations nothing enforces."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama with a byte tokenizer."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_drafter(tmp_path_factory):
    """The same with slightly other weights: often right, and often right only with its second or third guess."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny-drafter"), noise=0.12)


@pytest.fixture(scope="session")
def naive(tiny):
    return NaiveModel(tiny)


@pytest.fixture(scope="session")
def make_engine(tiny, tiny_drafter):
    """Engines on the tiny model. Most share their sizes, and so their compiled programs."""
    load = functools.cache(load_model)

    def make(kind="lm", *, forest=None, sampling=None, attention="auto", matmul="auto", **engine):
        target, small = (load(folder, attention=attention, matmul=matmul) for folder in (tiny, tiny_drafter))
        config = {"forest": {"budget": 22} | (forest or {}), "sampling": {"max_tokens": 24} | (sampling or {})}
        config["engine"] = {"max_concurrency": 3, "page_size": 4, "prefill_chunk": 16} | engine
        if not isinstance(kind, str):
            return Engine(target, config, drafter=kind)
        config["drafter"] = {"kind": kind, "depth": 5, "width": 3, "stop_below": 0}
        return Engine(target, config, drafter=small if kind == "lm" else None)

    return make


@pytest.fixture(scope="module")
def engine(make_engine):
    return make_engine()


@pytest.fixture(scope="module")
def plain(make_engine):
    return make_engine("none", max_concurrency=1)


@pytest.fixture
def pools_of(monkeypatch):
    """Runs an engine, and returns each (known text, {path: priority}) that its drafter was asked for and offered."""

    def run(engine, prompts, params=None):
        seen, executor = [], engine._engine.core.executor

        def spy(bucket, name, stage, *arguments, **options):
            result = stage(*arguments, **options)
            batch, pool = (arguments[2], result[0]) if stage is draft else (None, None)
            if arguments[-1] is phases.begin and bucket.budget:  # a split round
                batch, pool = result.new.batches[0], result.new.drafted.pool
            if pool is not None:
                for lane, length in enumerate(batch.length.tolist()):
                    tokens, parents, priorities = (a[lane].tolist() for a in (pool.token, pool.parent, pool.priority))
                    paths = []
                    for token, parent in zip(tokens, parents, strict=True):
                        paths.append((*paths[parent], token) if parent >= 0 else (token,))
                    offered = [(path, p) for path, p in zip(paths, priorities, strict=True) if p > float("-inf")]
                    assert len(dict(offered)) == len(offered), "equal siblings"
                    if length:
                        seen.append((tuple(batch.text[lane].tolist()[:length]), dict(offered)))
            return result

        with monkeypatch.context() as patch:
            patch.setattr(executor, "stage_hook", spy)
            engine.generate(prompts, params)
        return seen

    return run
