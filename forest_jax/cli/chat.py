"""Talk with a model in the terminal."""

import argparse
import contextlib
import importlib
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from forest_jax.cli import settings
from forest_jax.cli.terminal import ProgressDisplay, console, printable, say, write_output
from forest_jax.config.sections import Config
from forest_jax.engine.builder import load_engine
from forest_jax.engine.input_processor import InputProcessor
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.engine.setup import inspect_target
from forest_jax.engine.warm_up import Job
from forest_jax.errors import InputError
from forest_jax.parsers import Delta
from forest_jax.text_files import STANDARD_INPUT

_Message = dict[str, str]

_DEMAND = settings.Demand(concurrency=1)
_HELP = "End a line with \\ to go on. Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D leaves."
_ANSWER_SHARE = 4  # an answer gets this part of the context at least, unless its limit is lower


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of this command."""
    parser.add_argument("--system", metavar="TEXT", help="the system message")


def run(arguments: argparse.Namespace) -> int:
    """Answer each message with the conversation so far. Piped lines are messages too."""
    if settings.config_file(arguments) in (STANDARD_INPUT, Path("/dev/stdin")):
        raise InputError("--config: chat reads its messages from standard input, so give the config as a file")
    config = settings.read_config(arguments, _DEMAND)
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    _check(config, system)
    config = settings.settle(arguments, config, _DEMAND)
    with ProgressDisplay() as progress:
        engine = load_engine(config, progress, job=Job([("", None)], has_later_turns=True))
    settings.hint_at_a_drafter(config)

    turns: list[_Message] = []
    for text in _messages():
        if text == "/exit":
            break
        if text == "/clear":
            turns = []
            continue
        try:
            asked = _fitting(engine, system, [*turns, {"role": "user", "content": text}])
            turns = [*asked, _answer(engine, [*system, *asked])]
        except InputError as error:
            say(f"error: {error}")
    return 0


def _check(config: Config, system: list[_Message]) -> None:
    """Refuse a model that cannot converse, before its weights are loaded."""
    if config.mesh.hosts > 1:
        raise InputError("mesh.hosts: chat runs on one host, since only that has the terminal")
    info = inspect_target(config, config.mesh.data, config.mesh.tensor)
    InputProcessor(info, config, info.architecture.max_positions).encode([*system, {"role": "user", "content": "Hi"}])


def _messages() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and a history
        say(_HELP)
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if is_typed else "")
        except EOFError:
            yield from filter(str.strip, ["\n".join(lines)])
            return
        except UnicodeDecodeError:
            raise InputError("standard input is not UTF-8 text") from None
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield from filter(str.strip, ["\n".join(lines)])
            lines = []


def _fitting(engine: LLMEngine, system: list[_Message], turns: list[_Message]) -> list[_Message]:
    """Leave out the oldest exchanges until there is room for an answer."""
    inputs = engine.input_processor
    room = min(inputs.config.sampling.max_tokens, inputs.max_context // _ANSWER_SHARE)
    kept = turns
    while len(kept) > 1 and len(inputs.encode([*system, *kept])) + room > inputs.max_context:
        kept = kept[2:]
    inputs.check(inputs.encode([*system, *kept]), inputs.config.sampling)
    if len(kept) < len(turns):
        dropped = len(turns) - len(kept)
        say(f"warning: the {dropped} oldest messages are forgotten, to fit engine.max_context={inputs.max_context}")
    return kept


def _answer(engine: LLMEngine, messages: list[_Message]) -> _Message:
    """Print an answer as it comes. One that is interrupted stays in the conversation as far as it got."""
    inputs = engine.input_processor
    parser = inputs.output_format.parser(inputs.encode(messages), form=inputs.config.sampling.structured_outputs)
    is_reasoning = False
    result = None
    index = engine.submit(messages)
    with _noting_interrupts() as interrupted:
        while result is None and not interrupted.is_set():
            for update in engine.step():
                for delta in parser.feed(update):
                    _show(delta, follows_reasoning=is_reasoning)
                    is_reasoning = bool(delta.reasoning)
                result = update.result
    engine.abort(index)
    write_output("\n")
    if result and result.error:
        raise InputError(result.error)
    if result and result.finish_reason == "length":
        say("warning: the answer was cut off by sampling.max_tokens or engine.max_context")
    reasoning = {"reasoning_content": parser.reasoning} if parser.reasoning else {}
    return {"role": "assistant", "content": parser.content, **reasoning}


def _show(delta: Delta, *, follows_reasoning: bool) -> None:
    """Reasoning goes to standard error, so that a pipe gets only the answers."""
    if delta.reasoning:
        console.print(printable(delta.reasoning), style="dim", end="")
        return
    if follows_reasoning:
        console.print("\n")
    write_output(delta.content)


@contextlib.contextmanager
def _noting_interrupts() -> Iterator[threading.Event]:
    """A round that is cut short may have given its state to the device, so Ctrl-C waits for it. A second does not."""
    interrupted = threading.Event()
    before = signal.getsignal(signal.SIGINT)

    def note(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, before)

    signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)
