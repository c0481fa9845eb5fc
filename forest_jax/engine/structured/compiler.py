"""Compiles grammars on threads of their own, and keeps the latest."""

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

from forest_jax.config.structured import StructuredOutputs
from forest_jax.engine.structured.definitions import definition
from forest_jax.engine.structured.vocabulary import vocabulary_of
from forest_jax.errors import InputError
from forest_jax.models.tokenization.tokenizer import Tokenizer

MOST_SECONDS = 1  # of processor time, for compiling one grammar

_KEPT = 64
_THREADS = 2
_TRIAL = Path(__file__).with_name("trial.py")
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


class _Key(NamedTuple):
    """What a compiled grammar is kept under.

    Attributes:
        form: as text, since the order of a schema's keys is that of the answer's.
        salt: the speed of a hit would show that another caller had the same schema.
    """

    form: str
    before_answer: str | None
    salt: str | None


class GrammarCompiler:
    """The grammars of one tokenizer. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "forest-jax-grammar")
        self._kept: dict[_Key, Future[Grammar]] = {}  # the latest used comes last
        self._kept_lock = threading.Lock()

    def compile(self, outputs: StructuredOutputs, before_answer: str | None, salt: str | None) -> Future[Grammar]:
        """Begin to compile, unless that has been done. A grammar that cannot be enforced ends in an `InputError`."""
        key = _Key(repr(outputs), before_answer, salt)
        with self._kept_lock:
            grammar = self._kept.pop(key, None)
            # The cause of a failure may have passed, as a lack of memory does.
            if grammar is None or (grammar.done() and grammar.exception()):
                grammar = self._threads.submit(self._compile, outputs, before_answer)
            self._kept[key] = grammar
            if len(self._kept) > _KEPT:
                del self._kept[next(iter(self._kept))]
        return grammar

    def _compile(self, outputs: StructuredOutputs, before_answer: str | None) -> Grammar:
        try:
            text = _try_apart(definition(outputs, before_answer))
            vocabulary = self._read_vocabulary()
            return Grammar(_checked(text, vocabulary), vocabulary, self._vocab_size)
        except InputError as error:
            raise InputError(f"structured_outputs.{outputs.form}: cannot be enforced: {error}") from None

    def _read_vocabulary(self) -> llguidance.LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = vocabulary_of(self._tokenizer, self._vocab_size)
            return self._vocabulary


def problem_of(matcher: llguidance.LLMatcher) -> str:
    """A matcher's error on one line, without the lines that quote the grammar or point into it."""
    lines = [line.strip() for line in matcher.get_error().splitlines()]
    said = " ".join(line for line in lines if not re.fullmatch(r"|\^+|\d+ \|.*|<non-verbose/>", line))
    half = _LONGEST_ERROR // 2
    return said if len(said) <= _LONGEST_ERROR else f"{said[:half]} ... {said[-half:]}"


def _try_apart(text: str) -> str:
    """Return a grammar without GBNF. Refuse one whose compiling would crash this process, or keep a thread for long."""
    trial = subprocess.run(
        [sys.executable, "-S", "-P", _TRIAL, str(MOST_SECONDS)],
        input=text.encode(),
        env=os.environ | {"PYTHONPATH": str(Path(llguidance.__file__).parent.parent)},
        capture_output=True,
        start_new_session=True,  # a server finishes its calls after Ctrl-C
    )
    status = trial.returncode
    if status == -signal.SIGXCPU:
        raise InputError(f"compiling it takes longer than the limit of {MOST_SECONDS} s")
    if status in (-signal.SIGSEGV, -signal.SIGBUS):
        raise InputError("its rules, or the $ref of its schemas, are nested too deeply")
    if status:
        said = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(said[:_LONGEST_ERROR] or f"llguidance ended with status {status}")
    return trial.stdout.decode()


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
