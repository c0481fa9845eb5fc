"""Follows one request's grammar along its output, and down and up its trees."""

import functools
from collections.abc import Collection

import llguidance
import numpy as np
from jaxtyping import UInt8

from forest_jax.engine.structured.compiler import Grammar, problem_of

Path = tuple[int, ...]  # the drafted tokens from a request's anchor down to a node
Mask = UInt8[np.ndarray, "bytes"]  # a bit for each token, lowest first

_FEW_TOKENS = 96


def mask_bytes(vocab_size: int) -> int:
    """The length of a mask, which is whole words of 32 bits."""
    return 4 * -(-vocab_size // 32)


class Matcher:
    """Answers about the nodes below a request's anchor. It is fastest when they come in depth-first order.

    The `stop_ids` are allowed wherever the grammar may end.
    """

    def __init__(self, grammar: Grammar, stop_ids: Collection[int]) -> None:
        self._start, self._vocabulary, self._vocab_size = grammar
        self._stop_ids = stop_ids
        self._output: list[int] = []
        self._path: Path = ()  # what llguidance has read after the output
        self._llguidance: llguidance.LLMatcher | None = None

    def advance(self, token: int) -> bool:
        """Add a token that the mask allowed to the output. That fails only at one of llguidance's limits."""
        if self._move_to((token,)) is None:
            return False
        self._output.append(token)
        self._path = ()
        return True

    @property
    def is_complete(self) -> bool:
        """Whether the output has the grammar's form, and nothing more may follow."""
        matcher = self._move_to(())
        return matcher is not None and matcher.is_stopped() and matcher.is_accepting()

    def allows(self, path: Path, token: int) -> bool:
        """Whether a node may have this child."""
        matcher = self._move_to(path)
        if matcher is None:
            return False
        if token in self._stop_ids and matcher.is_accepting():
            return True
        return self._is_token(token) and matcher.validate_tokens([token]) == 1

    def forced(self, path: Path) -> list[int]:
        """The tokens that are the only ones allowed after a node, one after another."""
        matcher = self._move_to(path)
        return [] if matcher is None else matcher.compute_ff_tokens()

    def likely(self, path: Path) -> list[int]:
        """Where the grammar leaves little choice, each way to go on: the tokens that begin no longer allowed one."""
        matcher = self._move_to(path)
        if matcher is None:
            return []
        # The end of a forced text is no forced token if it could also begin a longer one, but it usually is the token.
        if text := matcher.compute_ff_bytes():
            usual = self._vocabulary.tokenize_bytes(text)[:1]  # a vocabulary may lack a byte
            if usual and self.allows(path, usual[0]):
                return usual
        mask = self.mask(path)
        if np.bitwise_count(mask).sum() > _FEW_TOKENS:
            return []
        tokens = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
        spelt = sorted((self._vocabulary.decode_bytes([token]), token) for token in tokens)
        following = [*(text for text, _ in spelt[1:]), b""]
        return [token for (text, token), after in zip(spelt, following, strict=False) if not after.startswith(text)]

    def mask(self, path: Path) -> Mask:
        """The tokens that may follow a node."""
        mask = np.zeros_like(self._tokens)
        matcher = self._move_to(path)
        if matcher is None:
            return mask
        may_end = matcher.is_accepting()
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(mask)) & self._tokens
        for token in filter(self._is_token, self._stop_ids if may_end else ()):
            mask[token // 8] |= 1 << token % 8
        return mask

    @property
    def problem(self) -> str:
        """Why the latest mask allows nothing, or the latest token was not taken."""
        assert self._llguidance is not None
        said = problem_of(self._llguidance)
        return "the grammar allows no token" if not said or "NoExtension" in said else f"the grammar failed ({said})"

    @functools.cached_property
    def _tokens(self) -> Mask:
        token = np.arange(8 * mask_bytes(self._vocab_size))
        return np.packbits((token < self._vocab_size) & (token != self._vocabulary.eos_token), bitorder="little")

    def _is_token(self, token: int) -> bool:
        return 0 <= token < self._vocab_size and token != self._vocabulary.eos_token

    def _move_to(self, path: Path) -> llguidance.LLMatcher | None:
        """llguidance's matcher at a node, or None if the grammar has no such node."""
        # An error lasts, but one on a branch that the target does not take must not fail the request.
        if self._llguidance is None or self._llguidance.is_error():
            self._llguidance = self._start.deep_copy()
            self._llguidance.try_consume_tokens(self._output)
            self._path = ()
        if path == self._path:
            return self._llguidance
        shared = min(len(path), len(self._path))
        while path[:shared] != self._path[:shared]:
            shared -= 1
        self._llguidance.rollback(len(self._path) - shared)
        rest = list(path[shared:])
        read = self._llguidance.try_consume_tokens(rest) if all(map(self._is_token, rest)) else 0
        self._path = path[: shared + read]
        return self._llguidance if self._path == path else None
