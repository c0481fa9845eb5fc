"""Asks grammars and callers' constraints which tokens may follow each row of the running round."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import UInt32
from numpy.typing import ArrayLike

from forest_jax.engine.request import Request
from forest_jax.engine.structured.matcher import Mask, Path, mask_bytes
from forest_jax.errors import first_line

_REQUESTS_FOR_THREADS = 4


class Constraints:
    """Makes the masks of one engine. The first mask of a round allows every token."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._everything = self._packed(np.ones(vocab_size, bool))
        self._nothing = np.zeros_like(self._everything)
        self._threads = ThreadPoolExecutor(thread_name_prefix="forest-jax-masks")

    def masks(
        self, requests: Sequence[Request], paths: Sequence[Sequence[Path]]
    ) -> tuple[UInt32[np.ndarray, "masks words"], list[list[int]]]:
        """The different masks that follow each request's paths, and which one follows each. Parents come first."""
        # llguidance works without Python's lock, but a caller's function need not be safe on several threads.
        in_parallel = len(requests) >= _REQUESTS_FOR_THREADS and all(each.constraint is None for each in requests)
        found = (self._threads.map if in_parallel else map)(self._along, requests, paths)
        numbers = {self._everything.tobytes(): 0}
        of_paths = [[numbers.setdefault(mask.tobytes(), len(numbers)) for mask in masks] for masks in found]
        return np.frombuffer(b"".join(numbers), np.uint32).reshape(len(numbers), -1), of_paths

    def _along(self, request: Request, paths: Sequence[Path]) -> list[Mask]:
        """Nobody is asked about a path that has been ruled out or has ended, or twice about one."""
        masks: dict[Path, Mask] = {}
        for path in paths:
            if path not in masks:
                is_open = not path or self._leads_on(request, masks[path[:-1]], path[-1])
                masks[path] = self._ask(request, path) if is_open else self._nothing
        return [masks[path] for path in paths]

    def _leads_on(self, request: Request, above: Mask, token: int) -> bool:
        is_token = 0 <= token < self._vocab_size  # a drafter may offer anything
        return is_token and bool(above[token // 8] >> token % 8 & 1) and token not in request.stop_ids

    def _ask(self, request: Request, path: Path) -> Mask:
        mask = self._everything
        if request.matcher is not None:
            mask = request.matcher.mask(path)
            if not mask.any():
                request.dead_ends[(*request.output, *path)] = request.matcher.problem
                return mask
        if request.constraint is None:
            return mask
        output = (*request.output, *path)
        try:
            answer = request.constraint(output)
            mask = mask if answer is None else mask & self._as_mask(answer)
        except Exception as error:  # the caller's own, which must not fail the other requests
            request.dead_ends[output] = f"the constraint failed: {type(error).__name__}: {first_line(error)}"
            return self._nothing
        if not mask.any():
            request.dead_ends[output] = "the constraint allows no token"
        return mask

    def _as_mask(self, answer: ArrayLike) -> Mask:
        """A constraint may answer with a flag for each token, or with token ids."""
        given = np.asarray(answer)
        flags = np.zeros(self._vocab_size, bool)
        if given.dtype == bool:
            flags[:] = given[: self._vocab_size]  # a model's vocabulary may be padded
        elif given.size:
            if given.min() < 0:
                raise IndexError(f"token id {given.min()} is negative")
            flags[given] = True
        return self._packed(flags)

    def _packed(self, flags: np.ndarray) -> Mask:
        return np.packbits(np.pad(flags, (0, 8 * mask_bytes(self._vocab_size) - len(flags))), bitorder="little")
