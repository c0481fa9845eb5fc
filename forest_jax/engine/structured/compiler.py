"""Compiles grammars on threads of their own, and keeps the latest."""

import functools
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import llguidance
import tokenizers

from forest_jax.config.structured import StructuredOutputs
from forest_jax.engine.structured.definitions import definition
from forest_jax.errors import InputError, first_line
from forest_jax.models.tokenization.tokenizer import Tokenizer

MOST_SECONDS = 1  # of processor time, for compiling one grammar

_KEPT = 64
_THREADS = 2
_TRIAL = Path(__file__).with_name("trial.py")
_END = "<end of grammar>"
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # a verbose error would hold the output's text
_LONGEST_ERROR = 300


class Grammar(NamedTuple):
    """A compiled grammar.

    Attributes:
        start: a matcher that has read nothing. It is only ever copied.
        vocabulary: the tokenizer, whose end token is none of the model's. So each request can end in its own way.
        vocab_size: how many tokens the model has.
    """

    start: llguidance.LLMatcher
    vocabulary: llguidance.LLTokenizer
    vocab_size: int


class GrammarCompiler:
    """The grammars of one tokenizer. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "forest-jax-grammar")
        self._submit = functools.lru_cache(_KEPT)(lambda *key: self._threads.submit(self._compile, *key))

    def compile(self, outputs: StructuredOutputs, before_answer: str | None, salt: str | None) -> Future[Grammar]:
        """Begin to compile, unless that has been done. A grammar that cannot be enforced ends in an `InputError`."""
        return self._submit(_Source(outputs), before_answer, salt)

    def _compile(self, source: "_Source", before_answer: str | None, salt: str | None) -> Grammar:
        """`salt` is only a part of the key, since the speed of a hit shows that another caller had the same schema."""
        try:
            text = definition(source.outputs, before_answer)
            _try_apart(text)
            vocabulary = self._read_vocabulary()
            return Grammar(_checked(text, vocabulary), vocabulary, self._vocab_size)
        except InputError as error:
            raise InputError(f"structured_outputs.{source.outputs.form}: cannot be enforced: {error}") from None

    def _read_vocabulary(self) -> llguidance.LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = _vocabulary_of(self._tokenizer, self._vocab_size)
            return self._vocabulary


class _Source:
    """Equal to another only with its keys in the same order, which is that of the answer's."""

    def __init__(self, outputs: StructuredOutputs) -> None:
        self.outputs = outputs
        self._text = repr(outputs)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Source) and self._text == other._text


def problem_of(matcher: llguidance.LLMatcher) -> str:
    """A matcher's error on one line, without the lines that quote the grammar or point into it."""
    lines = [line.strip() for line in matcher.get_error().splitlines()]
    said = " ".join(line for line in lines if not re.fullmatch(r"|\^+|\d+ \|.*|<non-verbose/>", line))
    half = _LONGEST_ERROR // 2
    return said if len(said) <= _LONGEST_ERROR else f"{said[:half]} ... {said[-half:]}"


def _vocabulary_of(tokenizer: Tokenizer, vocab_size: int) -> llguidance.LLTokenizer:
    extended = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    extended.add_special_tokens([_END])
    end = extended.token_to_id(_END)
    assert end is not None
    try:
        return llguidance.LLTokenizer(extended.to_str(), max(vocab_size, tokenizer.size, end + 1), end)
    except ValueError as error:
        raise InputError(f"llguidance cannot read the model's tokenizer: {first_line(error)}") from None


def _try_apart(text: str) -> None:
    """Refuse a grammar whose compiling would crash this process, or keep a thread for long."""
    status = subprocess.run(
        [sys.executable, "-S", "-P", _TRIAL, str(MOST_SECONDS)],
        input=text.encode(),
        env=os.environ | {"PYTHONPATH": str(Path(llguidance.__file__).parent.parent)},
        capture_output=True,
        start_new_session=True,  # a server finishes its calls after Ctrl-C
    ).returncode
    if status == -signal.SIGXCPU:
        raise InputError(f"compiling it takes longer than the limit of {MOST_SECONDS} s")
    if status in (-signal.SIGSEGV, -signal.SIGBUS):
        raise InputError("its rules, or the $ref of its schemas, are nested too deeply")
    if status:
        raise InputError(f"llguidance ended with status {status}")


def _checked(text: str, vocabulary: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(vocabulary, text, log_level=0, limits=_LIMITS)
    if warnings := matcher.get_grammar_warnings():
        raise InputError(warnings[0])
    # One step there and back shows a grammar that allows nothing, and one that cannot go back up a tree.
    allowed = int.from_bytes(matcher.compute_bitmask(), "little") & ~(1 << vocabulary.eos_token)
    probe = matcher.deep_copy()
    if allowed:
        probe.rollback(probe.try_consume_tokens([allowed.bit_length() - 1]))
    if probe.is_error():
        problem = problem_of(probe).replace("NoExtensionBias", "no text has this form")
        raise InputError(f"pattern: {problem}" if '"json_schema"' in text and "regex parse" in problem else problem)
    if not allowed and not matcher.is_accepting():
        raise InputError("no text has this form")
    return matcher
