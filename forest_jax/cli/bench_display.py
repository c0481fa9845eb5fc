"""A benchmark's results as tables and as a picture."""

import itertools
from operator import itemgetter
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
            table.add_column(printable(row["arm"]), justify="right", overflow="fold")
        table.add_row("budget", *("-" if row["arm"] == "plain" else str(row["budget"] or "-") for row in arms))
        table.add_row("tokens/s", *(f"{row['tokens_per_second']:.1f}" for row in arms))
        table.add_row("tokens a round", *(_figure(row.get("tokens_per_round")) for row in arms))
        if any(row.get("looping_answers") for row in arms):
            table.add_row("  without loops", *(_figure(row.get("tokens_per_round_without_loops")) for row in arms))
        for label, key in (("first token", "first_token_milliseconds"), ("per token", "per_token_milliseconds")):
            for part in ("median", "p99"):
                table.add_row(f"{label}, {part} ms", *(_figure((row[key] or {}).get(part), 1) for row in arms))
        if "ratio_to_plain" in arms[0]:
            table.add_row("ratio to plain", *(f"{row['ratio_to_plain']:.2f}x" for row in arms))
            table.add_row("same tokens as plain", *(f"{row['same_as_plain']:.0%}" for row in arms))
        table.add_section()
        for stage in _STAGES:
            times = [row.get("stage_milliseconds", {}).get(stage) for row in arms]
            if not any(times):
                continue
            label = f"{stage}, ms a {'prompt' if stage == 'prefill' else 'round'}"
            table.add_row(label, *map(_figure, times))
        console.print(table)


def _figure(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def plot(rows: list[Row], title: str, path: Path) -> None:
    """For each file of prompts, the median speeds with a dot for each run: against the concurrency, or else as bars."""
    from matplotlib.figure import Figure  # slow to import

    files, arms, loads = (list(dict.fromkeys(row[key] for row in rows)) for key in ("prompts", "arm", "concurrency"))
    figure = Figure(figsize=(3.5 * len(files) + 3, 4), layout="constrained")
    panels = figure.subplots(1, len(files), sharey=True, squeeze=False)[0]
    for axes, file in zip(panels, files, strict=True):
        for index, arm in enumerate(arms):
            own = sorted(
                (row for row in rows if (row["prompts"], row["arm"]) == (file, arm)), key=itemgetter("concurrency")
            )
            places = [row["concurrency"] for row in own] if len(loads) > 1 else [index]
            style = {"color": f"C{index}", "label": arm.replace("$", r"\$") if file == files[0] else None}
            (axes.plot if len(loads) > 1 else axes.bar)(places, [row["tokens_per_second"] for row in own], **style)
            for place, row in zip(places, own, strict=True):
                axes.plot([place] * len(row["runs"]), row["runs"], "k.", markersize=4)
        if len(loads) > 1:
            axes.set_xscale("log", base=2)
        axes.set_xticks(loads * (len(loads) > 1), [str(load) for load in loads] * (len(loads) > 1))
        axes.set_xlabel("requests at once" if len(loads) > 1 else f"concurrency {loads[0]}")
        axes.set_title(printable(file), parse_math=False)
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("tokens a second, prefill included")
    figure.suptitle(title, parse_math=False)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=150)
