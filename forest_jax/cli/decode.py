"""Decode prompts with the model that a config names."""

import argparse
import json
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from forest_jax.cli.outputs import check_writable, is_standard_output, write_text
from forest_jax.cli.prompts import Entry, read_prompts
from forest_jax.cli.terminal import ProgressDisplay, console, printable, say
from forest_jax.config_file import load_config
from forest_jax.engine.engine import Engine
from forest_jax.engine.request import Result, Update
from forest_jax.errors import InputError

_EXAMPLE = "Write a Python function that checks whether a number is prime."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of this command."""
    parser.add_argument("--prompt", action="append", default=[], metavar="TEXT", help="a prompt; may be repeated")
    parser.add_argument(
        "--prompts", action="append", default=[], type=Path, metavar="FILE", help="prompts as JSON Lines"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the results as JSON Lines")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the run's figures as JSON")
    parser.add_argument("--save-table", type=Path, metavar="FILE", help="write retrieval's table, for drafter.table")


def run(arguments: argparse.Namespace) -> int:
    """A failed request gets a warning. The run fails only if every request does."""
    entries = [Entry(None, text, None) for text in arguments.prompt]
    entries += [entry for path in arguments.prompts for entry in read_prompts(path)]
    outputs = {"--output": arguments.output, "--report": arguments.report}
    check_writable(outputs | {"--save-table": arguments.save_table}, [Path(arguments.config), *arguments.prompts])
    if arguments.save_table and not load_config(arguments.config, arguments.overrides).drafter.retrieves:
        raise InputError("--save-table needs a drafter that retrieves, such as one with drafter.graft=true")
    with ProgressDisplay() as progress:
        engine = Engine.from_config(arguments.config, arguments.overrides, progress=progress)
    if not entries:
        say(f"No --prompt was given, so here is an example: {_EXAMPLE}")
        entries = [Entry(None, _EXAMPLE, None)]
    ids = [index if entry.id is None else entry.id for index, entry in enumerate(entries)]

    results: dict[int, Result] = {}
    # Many results that go to a file get a progress bar in place of their text.
    shows_text = arguments.output is None or len(entries) == 1
    printer = _Printer(ids) if shows_text and not any(map(is_standard_output, outputs.values())) else None
    try:
        with ProgressDisplay() as progress:
            for update in engine.stream([entry.prompt for entry in entries], [entry.params for entry in entries]):
                if update.result:
                    results[update.index] = update.result
                if printer:
                    printer.show(update)
                if not printer or (console.is_terminal and not sys.stdout.isatty()):
                    progress("Decoding", len(results), len(entries))
    finally:  # an interrupted run keeps what it finished
        if arguments.output and results:
            write_text(arguments.output, "".join(_line(ids[index], results[index]) for index in sorted(results)))

    if arguments.save_table:
        engine.save_table(arguments.save_table)
    failures = {index: result for index, result in sorted(results.items()) if result.error}
    all_failed = len(failures) == len(entries)
    for index, result in failures.items():
        say(f"{'error' if all_failed else 'warning'}: request {ids[index]} failed: {result.error}")
    report = engine.report()
    if arguments.report:
        write_text(arguments.report, json.dumps(report, indent=2) + "\n")
    if all_failed:
        return 1 if any(result.rounds for result in failures.values()) else 2
    say(_summary(report))
    return 0


class _Printer:
    """Streams one request at a time to standard output, in input order, and holds the later ones until their turn."""

    def __init__(self, ids: list[Any]) -> None:
        self._ids = ids
        self._held: dict[int, list[Update]] = defaultdict(list)
        self._current, self._started = 0, False

    def show(self, update: Update) -> None:
        self._held[update.index].append(update)
        while updates := self._held.pop(self._current, None):
            heading = f"--- {self._ids[self._current]} ---\n" if len(self._ids) > 1 and not self._started else ""
            finished = updates[-1].result is not None
            text = heading + "".join(update.text for update in updates) + "\n" * finished
            encoding = sys.stdout.encoding or "utf-8"
            text = (printable(text) if sys.stdout.isatty() else text).encode(encoding, "replace").decode(encoding)
            print(text, end="", flush=True)
            self._current, self._started = self._current + finished, not finished


def _line(identifier: Any, result: Result) -> str:
    fields = {key: value for key, value in asdict(result).items() if value is not None}
    return json.dumps({"id": identifier, **fields}) + "\n"


def _summary(report: dict[str, Any]) -> str:
    kernels = ", ".join(f"{backend} {kernel}" for kernel, backend in report["backends"].items())
    return (
        f"{report['generated_tokens']} tokens in {report['generate_seconds']:.1f} s: "
        f"{report['tokens_per_second']:.1f} tokens/s, {report['tokens_per_round']:.2f} tokens a round "
        f"({report['device']}, {report['dtype']}, {kernels}; start-up {report['startup_seconds']:.1f} s)"
    )
