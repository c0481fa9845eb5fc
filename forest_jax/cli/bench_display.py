"""A benchmark's results as tables and as a picture."""

import itertools
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table

from forest_jax.cli.terminal import printable

_STAGES = ("draft", "grow", "pack", "verify", "accept", "commit", "round", "prefill")

Row = dict[str, Any]


def _loads(rows: list[Row]) -> list[tuple[str, list[Row]]]:
    def name(row: Row) -> str:
        return printable(f"{row['prompts']}, concurrency {row['concurrency']}")

    return [(load, list(arms)) for load, arms in itertools.groupby(rows, name)]


def print_tables(rows: list[Row], file: TextIO) -> None:
    """One table for each file of prompts and concurrency, with a column for each arm."""
    console = Console(file=file, markup=False, highlight=False, emoji=False)
    for load, arms in _loads(rows):
        table = Table("", title=load, min_width=len(load))
        for row in arms:
            table.add_column(row["arm"], justify="right")
        table.add_row("budget", *("-" if row["arm"] == "plain" else str(row["budget"]) for row in arms))
        table.add_row("tokens/s", *(f"{row['tokens_per_second']:.1f}" for row in arms))
        table.add_row("tokens a round", *(f"{row['tokens_per_round']:.2f}" for row in arms))
        if any(row["looping_answers"] for row in arms):
            figures = (row["tokens_per_round_without_loops"] for row in arms)
            table.add_row("  without looping answers", *("-" if value is None else f"{value:.2f}" for value in figures))
        if "ratio_to_plain" in arms[0]:
            table.add_row("ratio to plain", *(f"{row['ratio_to_plain']:.2f}x" for row in arms))
            table.add_row("same tokens as plain", *(f"{row['same_as_plain']:.0%}" for row in arms))
        table.add_section()
        for stage in _STAGES:
            times = [row["stage_milliseconds"].get(stage) for row in arms]
            if not any(times):
                continue
            label = f"{stage}, ms a {'prompt' if stage == 'prefill' else 'round'}"
            table.add_row(label, *("-" if time is None else f"{time:.2f}" for time in times))
        console.print(table)


def plot(rows: list[Row], title: str, path: Path) -> None:
    """Bars for the median speeds, with a dot for each run."""
    from matplotlib.figure import Figure  # slow to import

    loads = _loads(rows)
    figure = Figure(figsize=(max(6.0, 2.4 * len(loads) + 1.5), 4), layout="constrained")
    axes = figure.subplots()
    for place, (_, arms) in enumerate(loads):
        width = 0.8 / len(arms)
        for index, row in enumerate(arms):
            x = place - 0.4 + (index + 0.5) * width
            axes.bar(x, row["tokens_per_second"], 0.95 * width, color=f"C{index}", label=None if place else row["arm"])
            axes.plot([x] * len(row["runs"]), row["runs"], "k.", markersize=4)
    axes.set_xticks(range(len(loads)), [load.replace(", ", "\n") for load, _ in loads], parse_math=False)
    axes.set_ylabel("tokens a second, prefill included")
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=150)
