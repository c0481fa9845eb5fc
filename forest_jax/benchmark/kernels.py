"""Checks, tunes and times the kernels on the device that is there."""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from forest_jax.benchmark.cases import Case
from forest_jax.errors import first_line
from pallas_kernels import gpus, tiles
from pallas_kernels.choice import preferred_backend, relative_error, tolerance

# The makers' figures, in GB/s, by the start of the device's kind. The first that matches counts.
_PEAKS = {
    "NVIDIA A100-SXM4-80GB": 2039,
    "NVIDIA A100 80GB": 1935,
    "NVIDIA A100": 1555,
    "NVIDIA H100 80GB HBM3": 3350,
    "NVIDIA H100 PCIe": 2000,
    "NVIDIA H200": 4800,
    "NVIDIA B200": 8000,
    "NVIDIA GB200": 8000,
    "NVIDIA L40": 864,
    "NVIDIA L4": 300,
    "Tesla T4": 320,
    "TPU v4 lite": 614,
    "TPU v4": 1200,
    "TPU v5 lite": 819,
    "TPU v5e": 819,
    "TPU v5": 2765,
    "TPU v6": 1640,
    "TPU8t": 6400,
    # JAX shows a chip of these as two devices.
    "TPU8i": 8600 // 2,
    "TPU7": 7380 // 2,
}
_GAIN = 0.97  # another size must take this share of the time or less, so that noise changes nothing

Row = dict[str, Any]


class _Run(NamedTuple):
    """What was timed. The tile sizes are given by their `repr`."""

    kernel: str
    load: str
    backend: str
    sizes: str


def peak_bandwidth(device: jax.Device) -> tuple[float, str]:
    """Return the memory's bandwidth in GB/s, and where that figure comes from."""
    for name, peak in _PEAKS.items():
        if device.device_kind.startswith(name):
            return peak, "the maker's figure"
    array = jnp.ones((8192, 8192), jnp.float32)
    seconds = _seconds(functools.partial(jax.jit(jnp.sum), array))
    return array.nbytes / seconds / 1e9, "measured by a sum in XLA"


def backends_for(kernel: str, device: jax.Device) -> list[str]:
    """List our back ends for a kernel on this device, the best known first."""
    own = preferred_backend(device)
    if own == "reference":
        return []
    if own == "native":
        return [] if kernel == "scan" else [own]
    if kernel == "matmul":
        return []
    return gpus.backends(kernel, device) if own == "gpu" else [own]


def check_case(case: Case, backend: str) -> Row:
    """Return one back end's error and time, with the tile sizes in force."""
    return _try(case, backend, *_arrays_and_answer(case))


class Bench:
    """Times each (case, back end, tile sizes) once. A result that is wrong, or does not compile, has no time."""

    def __init__(self, device: jax.Device, deadline: float) -> None:
        self._device = device
        self._deadline = deadline
        self._rows: dict[_Run, Row] = {}

    def measure(self, case: Case) -> None:
        """Time every back end with the tile sizes in force, and with the other candidates while there is time."""
        arrays, expected = _arrays_and_answer(case)
        backends = ["reference", *backends_for(case.kernel, self._device)]
        if case.kernel == "attention":
            backends.append("jax")
        for backend in backends:
            name = f"{case.kernel}.{backend}"
            for sizes in self._sizes_to_try(name, tunes=case.tunes and self._is_worth_tuning(backend)):
                with tiles.trying(name, sizes):
                    row = _try(case, backend, arrays, expected)
                self._rows[_Run(case.kernel, case.load, backend, repr(sizes))] = row | {"sizes": sizes}

    def tuned(self, cases: list[Case]) -> dict[str, Any]:
        """Choose the sizes, and the GPU's back ends, with the least geometric mean of the tuning cases' times."""
        chosen = {}
        best_times = {}
        for name, candidates in tiles.CANDIDATES.items():
            if times := self._mean_times(name, cases):
                fastest = min(times, key=times.__getitem__)
                chosen[name] = candidates[fastest]
                best_times[name] = times[fastest]

        faulty = {(row["kernel"], row["backend"]) for row in self.rows() if row["problem"]}
        for kernel in {case.kernel for case in cases}:
            rivals = {
                backend: best_times[f"{kernel}.{backend}"]
                for backend in tiles.CANDIDATES.get(kernel, [])
                if f"{kernel}.{backend}" in best_times and (kernel, backend) not in faulty
            }
            if rivals:
                chosen[kernel] = min(rivals, key=rivals.__getitem__)
        return chosen

    def rows(self) -> Iterator[Row]:
        """Yield a row for each case and back end, with the sizes that are now in force if those were timed."""
        timed = defaultdict(list)
        for run, row in self._rows.items():
            timed[run.kernel, run.load, run.backend].append(row)
        for (kernel, _, backend), rows in timed.items():
            in_force = _sizes_in_force(f"{kernel}.{backend}")
            yield next((row for row in rows if row["sizes"] == in_force), rows[0])

    def _is_worth_tuning(self, backend: str) -> bool:
        """On an accelerator XLA's path only stands by, and is not worth its compiles."""
        return backend != "reference" or preferred_backend(self._device) in ("native", "reference")

    def _sizes_to_try(self, name: str, *, tunes: bool) -> Iterator[Any]:
        in_force = _sizes_in_force(name)
        yield in_force
        if tunes:
            for sizes in tiles.CANDIDATES.get(name, []):
                if sizes != in_force and time.monotonic() < self._deadline:
                    yield sizes

    def _mean_times(self, name: str, cases: list[Case]) -> dict[int, float]:
        """The score of each candidate that has a time in all the tuning cases, by its place among the candidates."""
        kernel, _, backend = name.partition(".")
        loads = [case.load for case in cases if case.kernel == kernel and case.tunes]
        if not backend or not loads:
            return {}
        means = {}
        for index, sizes in enumerate(tiles.CANDIDATES[name]):
            rows = [self._rows.get(_Run(kernel, load, backend, repr(sizes)), {}) for load in loads]
            if all("microseconds" in row for row in rows):
                means[index] = statistics.geometric_mean(row["microseconds"] for row in rows)
                if sizes == tiles.lookup(name):
                    means[index] *= _GAIN
        return means


def _sizes_in_force(name: str) -> Any:
    """None for a back end that has no tile sizes."""
    return tiles.lookup(name) if name in tiles.CANDIDATES else None


def _arrays_and_answer(case: Case) -> tuple[tuple[Any, ...], jax.Array]:
    arrays = case.arrays()
    return arrays, jax.jit(functools.partial(case.run, "reference"))(*arrays)


def _try(case: Case, backend: str, arrays: tuple[Any, ...], expected: jax.Array) -> Row:
    row: Row = {"kernel": case.kernel, "load": case.load, "backend": backend, "problem": None}
    run = functools.partial(jax.jit(functools.partial(case.run, backend)), *arrays)
    try:
        error = relative_error(run(), expected)
    except Exception as failure:  # a compiler's or a driver's; the other kernels can still be timed
        return row | {"problem": first_line(failure)}
    if not error < tolerance(case.kernel, full_size=True):
        return row | {"relative_error": float(np.nan_to_num(error, nan=1)), "problem": f"it is off by {error:.2g}"}
    seconds = _seconds(run) / case.calls
    return row | {
        "relative_error": error,
        "microseconds": 1e6 * seconds,
        "gigabytes_per_second": case.bytes / seconds / 1e9,
    }


def _seconds(run: Callable[[], jax.Array]) -> float:
    """The median time of one call, when several are queued back to back."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready([run() for _ in range(4)])
        times.append((time.perf_counter() - start) / 4)
    return statistics.median(times[1:])
