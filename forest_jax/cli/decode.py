"""Decode prompts."""

import argparse
import contextlib
import json
import select
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forest_jax.cli import settings
from forest_jax.cli.outputs import check_writable, is_standard_output, write_text
from forest_jax.cli.prompts import Entry, asks_for, read_prompts
from forest_jax.cli.results import ResultsFile
from forest_jax.cli.terminal import ProgressDisplay, console, say, write_output
from forest_jax.config.sections import Config
from forest_jax.engine.builder import load_engine
from forest_jax.engine.conversation import next_turn
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.engine.request import Result
from forest_jax.engine.warm_up import Job
from forest_jax.errors import InputError
from forest_jax.text_files import STANDARD_INPUT

_EXAMPLE = "Sara has 12 apples and buys 8 more. How many apples does she have now?"
_SECONDS_FOR_A_PIPE = 2  # some programs leave one open and never write to it


class _Piece(NamedTuple):
    """Some new text of one entry. Its last piece comes with the results of all its turns."""

    entry_index: int
    text: str
    results: list[Result] | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of this command."""
    add = parser.add_argument
    formats = "JSON Lines, a JSON list, CSV or text; - is standard input"
    add("--prompt", action="append", default=[], metavar="TEXT", help="a prompt; may be repeated")
    add("--prompts", action="append", default=[], type=Path, metavar="FILE", help=formats)
    add("--output", type=Path, metavar="FILE", help="write the results as JSON Lines, each as it finishes")
    add("--resume", action="store_true", help="decode only what the output file lacks")
    add("--report", type=Path, metavar="FILE", help="write the run's figures as JSON")
    add("--trace", type=Path, metavar="FILE", help="write an HTML page that steps through the rounds")
    add("--save-table", type=Path, metavar="FILE", help="write retrieval's table, for drafter.table")


def run(arguments: argparse.Namespace) -> int:
    """Decode the prompts. A failed request gets a warning, and the run fails only if every request does."""
    config = settings.read_config(arguments)
    entries = _entries(arguments)
    _check(arguments, config, entries)
    is_example = not entries
    if is_example:
        entries = [Entry(0, _EXAMPLE, None)]
    due = dict(enumerate(entries))
    file = ResultsFile(arguments.output, entries, config) if arguments.output else None
    if file and arguments.resume:
        file.resume()
        say(f"{len(file.lines)} of {len(entries)} requests are done already")
        due = {index: entry for index, entry in due.items() if index not in file.lines}
        if not (due or arguments.report or arguments.trace or arguments.save_table):
            file.finish()
            return 0

    # A resumed run is sized for all entries, so that its answers end where the first run's would have.
    settled = settings.settle(arguments, config, settings.Demand(settings.asks_of(entries)))
    if arguments.save_table and not settled.drafter.retrieves:
        raise InputError("--save-table needs a drafter that retrieves, such as one with drafter.graft=true")
    if file and config.drafter.kind == "auto":
        file.note_drafter(settled.drafter)
    with ProgressDisplay() as progress:
        engine = load_engine(settled, progress, job=_job(due, is_traced=arguments.trace is not None))
    settings.hint_at_a_drafter(config)
    if is_example:
        say(f"No --prompt or --prompts was given, so here is an example: {_EXAMPLE}")
    with contextlib.ExitStack() as stack:  # an interrupted run keeps what it finished
        if arguments.trace:
            trace = stack.enter_context(engine.trace())
            stack.callback(lambda: write_text(arguments.trace, trace.html()))
        if file:
            stack.callback(file.finish)
        printer = _Printer(due) if _shows_text(arguments, len(entries)) else None
        failures = _decode(engine, due, file, printer)
    return _conclude(arguments, engine, entries, failures)


def _job(due: Mapping[int, Entry], *, is_traced: bool) -> Job:
    requests = [(entry.prompt, entry.params) for entry in due.values()]
    return Job(requests, any(entry.later_turns for entry in due.values()), is_traced)


def _check(arguments: argparse.Namespace, config: Config, entries: list[Entry]) -> None:
    outputs = {
        "--output": arguments.output,
        "--report": arguments.report,
        "--trace": arguments.trace,
        "--save-table": arguments.save_table,
    }
    check_writable(outputs, [settings.config_file(arguments), *arguments.prompts])
    if config.target is None:
        raise InputError("target.model: is required")
    if arguments.resume and not arguments.output:
        raise InputError("--resume needs the --output of the run that it continues")
    if not arguments.output and asks_for("prompt_logprobs", entries, config.sampling):
        raise InputError("prompt_logprobs are written only to --output; give a file, or /dev/stdout")


def _shows_text(arguments: argparse.Namespace, entries: int) -> bool:
    """Many results that go to a file get a progress bar in place of their text."""
    if any(map(is_standard_output, (arguments.output, arguments.report, arguments.trace))):
        return False
    return not arguments.output or entries == 1


def _conclude(
    arguments: argparse.Namespace, engine: LLMEngine, entries: list[Entry], failures: Mapping[int, Result]
) -> int:
    """Write the table and the report, say how the run went, and return the exit status."""
    if arguments.save_table:
        engine.save_table(arguments.save_table)
    all_failed = len(failures) == len(entries)
    severity = "error" if all_failed else "warning"
    for index, result in sorted(failures.items()):
        say(f"{severity}: request {entries[index].id} failed: {result.error}")
    report = engine.report()
    if arguments.report:
        write_text(arguments.report, json.dumps(report, indent=2) + "\n")
    if all_failed:
        any_was_valid = any(result.rounds for result in failures.values())
        return 1 if any_was_valid else 2
    say(_summary(report))
    return 0


def _entries(arguments: argparse.Namespace) -> list[Entry]:
    paths = arguments.prompts
    if not paths and not arguments.prompt and _is_piped():
        paths = [STANDARD_INPUT]
    entries = [Entry(None, text, None) for text in arguments.prompt]
    entries += [entry for path in paths for entry in read_prompts(path)]
    return [entry._replace(id=index) if entry.id is None else entry for index, entry in enumerate(entries)]


def _is_piped() -> bool:
    try:
        is_ready = not sys.stdin.isatty() and select.select([sys.stdin], [], [], _SECONDS_FOR_A_PIPE)[0]
        return bool(is_ready and sys.stdin.buffer.peek(1))  # type: ignore[union-attr]
    except (OSError, ValueError, AttributeError):  # there is none, or it is no file
        return False


def _decode(
    engine: LLMEngine, due: Mapping[int, Entry], file: ResultsFile | None, printer: "_Printer | None"
) -> dict[int, Result]:
    """Decode the entries that are due, and return the results of those that failed."""
    failures = {}
    done = 0
    shows_progress = not printer or (console.is_terminal and not sys.stdout.isatty())
    with ProgressDisplay() as progress:
        for index, text, results in _converse(engine, due):
            if results is not None:
                done += 1
                if file:
                    file.add(index, results)
                if results[-1].error:
                    failures[index] = results[-1]
            if printer:
                printer.show(index, text, is_last=results is not None)
            if shows_progress:
                progress("Decoding", done, len(due))
    return failures


def _converse(engine: LLMEngine, due: Mapping[int, Entry]) -> Iterator[_Piece]:
    """Run every turn of every entry, and yield the text as it comes."""
    unsent = ((index, (entry.prompt, entry.params)) for index, entry in due.items())
    answers: dict[int, list[Result]] = defaultdict(list)
    while True:
        if inputs := engine.due_inputs(unsent, engine.unfinished):
            engine.add_requests(inputs)
        if not engine.unfinished:
            return
        for update in engine.step():
            index = update.index
            if update.result is None:
                yield _Piece(index, update.text)
                continue
            entry = due[index]
            answers[index].append(update.result)
            if update.result.error or len(answers[index]) > len(entry.later_turns):
                yield _Piece(index, update.text, answers.pop(index))
                continue
            messages = next_turn(entry.prompt, entry.later_turns, [answer.text for answer in answers[index]])
            # The next turn goes first, while its pages are still cached.
            engine.add_requests({index: (messages, entry.params)}, first=True)
            yield _Piece(index, update.text + "\n\n")


class _Printer:
    """Streams one request at a time to standard output, in input order, and holds the later ones until their turn."""

    def __init__(self, due: Mapping[int, Entry]) -> None:
        self._order = deque(due)
        self._ended: set[int] = set()
        self._held = {index: f"--- {entry.id} ---\n" if len(due) > 1 else "" for index, entry in due.items()}

    def show(self, index: int, text: str, *, is_last: bool) -> None:
        self._held[index] += text
        if is_last:
            self._held[index] += "\n"
            self._ended.add(index)
        while self._order:
            current = self._order[0]
            write_output(self._held[current])
            self._held[current] = ""
            if current not in self._ended:
                return
            self._order.popleft()


def _summary(report: dict[str, Any]) -> str:
    kernels = ", ".join(f"{backend} {kernel}" for kernel, backend in report["backends"].items())
    dtype = f"{report['dtype']} quantised to {report['quantization']}" if report["quantization"] else report["dtype"]
    return (
        f"{report['generated_tokens']} tokens in {report['generate_seconds']:.1f} s: "
        f"{report['tokens_per_second']:.1f} tokens/s, {report['tokens_per_round']:.2f} tokens a round "
        f"({report['device']}, {dtype}, {kernels}; start-up {report['startup_seconds']:.1f} s)"
    )
