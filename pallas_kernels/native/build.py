"""Compiles the C++ kernels for this processor, caches the library and registers it with JAX."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path

import jax
import jaxlib

from pallas_kernels.files import cache_root, make_writable, replace_file

_SOURCES = Path(__file__).parent / "csrc"
_KERNELS = (
    "matmul",
    "quantized_matmul",
    "grouped_matmul",
    "attention",
    "split_heads",
    "rms_norm",
    "swiglu",
    "softmax",
    "weighted_sum",
)
_COMMON_FLAGS = ("-std=c++17", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=fast", "-w")

# The handlers only check arguments, and optimising them fully would take as long as all the kernels.
_UNITS = {"kernels.cc": "-O3", "bindings.cc": "-O1"}
_QUANTIZED_UNITS = {"quantized.cc": "-O3"}

_AVX512 = ("avx512f", "avx512bw", "avx512vl", "fma", "f16c")
# Best first, each with the processor features that it needs.
_INSTRUCTION_SETS = {
    "avx512_bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": ("avx2", "fma", "f16c"),
    "neon_dotprod": ("asimddp",),
    "portable": (),  # on Arm this has NEON's other instructions
}
_FLAGS = {"asimddp": "-march=armv8.2-a+dotprod"}  # x86's are named after their features
_BUILD_LOCK = threading.Lock()
_QUANTIZED_LOCK = threading.Lock()  # so that the two libraries can build side by side
_BUILDS = ContextVar("builds", default=True)


class BuildError(RuntimeError):
    """The native kernels cannot be built or loaded here. The message is one line."""


@functools.cache
def _processor_features() -> frozenset[str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return frozenset(next((line.split() for line in lines if line.startswith(("flags", "Features"))), ()))


def processor_id() -> str:
    """A name that differs between processors which cannot share machine code."""
    return f"{platform.machine()}-{hashlib.sha256(repr(sorted(_processor_features())).encode()).hexdigest()[:8]}"


def supported_instruction_sets() -> tuple[str, ...]:
    """The forms of the kernels that this processor can run, best first."""
    return tuple(name for name, needs in _INSTRUCTION_SETS.items() if _processor_features().issuperset(needs))


def load(*, quantized: bool = False) -> str:
    """Make the kernels callable, and return the instruction set in use. `FOREST_JAX_ISA` forces one.

    The quantised matmul is built only when it is asked for.
    """
    supported = supported_instruction_sets()
    instruction_set = os.environ.get("FOREST_JAX_ISA") or supported[0]
    if instruction_set not in supported:
        raise BuildError(f"FOREST_JAX_ISA is {instruction_set!r}, but this processor runs {', '.join(supported)}")
    if _BUILDS.get() and quantized:
        with _QUANTIZED_LOCK:
            _add_quantized(instruction_set)
    elif _BUILDS.get():
        with _BUILD_LOCK:
            _register(instruction_set)
    return instruction_set


@contextlib.contextmanager
def without_building() -> Iterator[None]:
    """Let this thread trace the kernels without waiting for them. They must be loaded before anything is compiled."""
    token = _BUILDS.set(False)
    try:
        yield
    finally:
        _BUILDS.reset(token)


def target_name(kernel: str) -> str:
    """The name under which `jax.ffi` knows a kernel."""
    return f"forest_{kernel}_{load(quantized=kernel == 'quantized_matmul')}"


@functools.cache
def _register(instruction_set: str) -> ctypes.CDLL:
    library = _open(instruction_set, _UNITS)
    for kernel in _KERNELS:
        handler = jax.ffi.pycapsule(getattr(library, f"forest_{kernel}"))
        jax.ffi.register_ffi_target(f"forest_{kernel}_{instruction_set}", handler, platform="cpu")
    return library


@functools.cache
def _add_quantized(instruction_set: str) -> None:
    kernel_on = _open(instruction_set, _QUANTIZED_UNITS).forest_quantized_on
    with _BUILD_LOCK:
        _register(instruction_set).forest_add_quantized(kernel_on)


def _open(instruction_set: str, units: Mapping[str, str]) -> ctypes.CDLL:
    """The library of some source files, each with its level of optimisation. It is built unless the cache has it."""
    features = _INSTRUCTION_SETS[instruction_set]
    flags = [*_COMMON_FLAGS, *(_FLAGS.get(feature, f"-m{feature.replace('_', '')}") for feature in features)]
    digest = hashlib.sha256(repr((flags, units, jaxlib.__version__, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    path = cache_root() / "native" / f"{instruction_set}-{digest.hexdigest()[:16]}.so"
    try:
        with contextlib.ExitStack() as cleanup:
            if not _is_intact(path):
                if not make_writable(path.parent):  # build for this process alone
                    path = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / path.name
                _compile(flags, units, path)
            return ctypes.CDLL(str(path))
    except (OSError, ValueError) as error:
        raise BuildError(f"cannot build or load {path}: {error}") from error


def _is_intact(path: Path) -> bool:
    """A library ends in its own checksum, since loading a truncated one kills the process."""
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _compile(flags: list[str], units: Mapping[str, str], path: Path) -> None:
    candidates = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    compiler = next((words for words in map(shlex.split, candidates) if shutil.which(words[0])), None)
    if compiler is None:
        raise BuildError(f"no C++ compiler found (tried {', '.join(candidates)})")

    def make(output: Path, *arguments: str) -> str:
        command = [*compiler, *flags, *arguments, "-o", str(output)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode or not output.exists():
            cause = next((line for line in result.stderr.splitlines() if "error" in line), f"exit {result.returncode}")
            raise BuildError(f"{compiler[0]} failed: {cause}")
        return str(output)

    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, ThreadPoolExecutor() as pool:
        objects = [
            pool.submit(
                make, Path(scratch, f"{unit}.o"), level, "-I", jax.ffi.include_dir(), "-c", str(_SOURCES / unit)
            )
            for unit, level in units.items()
        ]
        library = Path(scratch, path.name)
        make(library, "-shared", *(each.result() for each in objects))
        content = library.read_bytes()
    replace_file(path, content + hashlib.sha256(content).digest())
