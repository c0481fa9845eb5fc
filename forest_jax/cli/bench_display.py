"""Shows a benchmark's results as tables and as a picture."""

import importlib.util
import io
import itertools
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import Console
from rich.table import Table

from forest_jax.cli.terminal import printable
from pallas_kernels.files import replace_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STAGES = ("draft", "grow", "pack", "verify", "accept", "commit", "round", "prefill")
_LATENCIES = {"first token": "first_token_milliseconds", "per token": "per_token_milliseconds"}

# The figures of one arm, on one file of prompts and at one concurrency.
Row = dict[str, Any]


def print_tables(rows: list[Row], file: TextIO) -> None:
    """Print a table for each file of prompts and concurrency, with a column for each arm, and one of its categories."""
    console = Console(file=file, markup=False, highlight=False, emoji=False)
    for title, group in itertools.groupby(rows, _load_title):
        arms = list(group)
        console.print(_table(title, arms))
        if "categories" in arms[0]:
            console.print(_category_table(f"{title}, by category", arms))
        for remark in _remarks(arms):
            console.print(printable(remark))


def _load_title(row: Row) -> str:
    return printable(f"{row['prompts']}, concurrency {row['concurrency']}")


def _empty_table(title: str, arms: list[Row]) -> Table:
    table = Table("", title=title, min_width=len(title))
    for row in arms:
        table.add_column(printable(row["arm"]), justify="right", overflow="fold")
    return table


def _table(title: str, arms: list[Row]) -> Table:
    table = _empty_table(title, arms)
    table.add_row("budget", *map(_budget, arms))
    table.add_row("tokens/s", *(f"{row['tokens_per_second']:.1f}" for row in arms))
    _add_spread(table, arms, "runs", digits=1)
    table.add_row("tokens a round", *(_number(row.get("tokens_per_round")) for row in arms))
    if any(row.get("looping_answers") for row in arms):
        table.add_row("  without loops", *(_number(row.get("tokens_per_round_without_loops")) for row in arms))
    for label, key in _LATENCIES.items():
        latencies = [row[key] or {} for row in arms]
        for statistic in ("median", "p99"):
            table.add_row(f"{label}, {statistic} ms", *(_number(each.get(statistic), 1) for each in latencies))
    if "ratio_to_plain" in arms[0]:
        table.add_row("ratio to plain", *map(_ratio, arms))
        _add_spread(table, arms, "ratio_runs", digits=2)
        table.add_row("same tokens as plain", *(f"{row['same_as_plain']:.0%}" for row in arms))
    table.add_section()
    for stage in _STAGES:
        times = [row.get("stage_milliseconds", {}).get(stage) for row in arms]
        if any(times):
            unit = "prompt" if stage == "prefill" else "round"
            table.add_row(f"{stage}, ms a {unit}", *map(_number, times))
    return table


def _category_table(title: str, arms: list[Row]) -> Table:
    table = _empty_table(title, arms)
    sections = [(name, [row["categories"][name] for row in arms]) for name in arms[0]["categories"]]
    for name, figures in [*sections, ("overall", [row["overall"] for row in arms])]:
        table.add_row(printable(f"{name} ({figures[0]['prompts']})"))
        if "ratio_to_plain" in figures[0]:
            table.add_row("  ratio to plain", *map(_ratio, figures))
            _add_spread(table, figures, "ratio_runs", digits=2)
        table.add_row("  tokens/s, each", *(f"{each['tokens_per_second']:.1f}" for each in figures))
        table.add_row("  tokens a round", *(_number(each.get("tokens_per_round")) for each in figures))
        table.add_section()
    return table


def _add_spread(table: Table, figures: list[Row], key: str, digits: int) -> None:
    """Add a row with the lowest and highest value of the repeats, if there were several."""
    if len(figures[0][key]) > 1:
        table.add_row("  spread", *(f"{min(each[key]):.{digits}f}-{max(each[key]):.{digits}f}" for each in figures))


def _ratio(figures: Row) -> str:
    return f"{'~' if _is_like_plain(figures) else ''}{figures['ratio_to_plain']:.2f}x"


def _is_like_plain(figures: Row) -> bool:
    return "plain" in (figures["within_spread_of"] or ())


def _remarks(arms: list[Row]) -> Iterator[str]:
    """Say which differences the repeats do not bear out."""
    if len(arms) > 1 and len(arms[0]["runs"]) == 1:
        yield "One repeat shows no spread, so any difference in speed may be noise. Use --repeats 3 or more."
        return
    for first, second in itertools.combinations(arms, 2):
        if second["arm"] in first["within_spread_of"]:
            yield f"The difference between {first['arm']} and {second['arm']} is within the spread."
    parts = [part for row in arms if "categories" in row for part in (row["overall"], *row["categories"].values())]
    if any(map(_is_like_plain, arms + parts)):
        yield "~ marks a ratio whose runs overlap those of plain decoding."


def _budget(row: Row) -> str:
    if row["arm"] == "plain" or not row["budget"]:
        return "-"
    return str(row["budget"])


def _number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def can_plot() -> bool:
    """Whether matplotlib is installed, which the extra `plot` brings."""
    return importlib.util.find_spec("matplotlib") is not None


def plot(rows: list[Row], title: str, path: Path) -> None:
    """Draw a panel for each file of prompts, with each arm's median speed and a dot for each run."""
    from matplotlib.figure import Figure  # optional, and slow to import

    files = _distinct(rows, "prompts")
    arms = _distinct(rows, "arm")
    concurrencies = _distinct(rows, "concurrency")
    figure = Figure(figsize=(3.5 * len(files) + 3, 4), layout="constrained")
    panels = figure.subplots(1, len(files), sharey=True, squeeze=False)[0]
    for axes, file in zip(panels, files, strict=True):
        _draw_panel(axes, [row for row in rows if row["prompts"] == file], arms, concurrencies)
        axes.set_title(printable(file), parse_math=False)
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("tokens a second, prefill included")
    figure.suptitle(title, parse_math=False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix.removeprefix("."), dpi=150)
    replace_file(path, content.getvalue())


def _distinct(rows: list[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def _draw_panel(axes: "Axes", rows: list[Row], arms: list[str], concurrencies: list[int]) -> None:
    """Each arm is a line against the concurrency, or a bar if there is only one concurrency."""
    has_lines = len(concurrencies) > 1
    for index, arm in enumerate(arms):
        own = sorted((row for row in rows if row["arm"] == arm), key=itemgetter("concurrency"))
        speeds = [row["tokens_per_second"] for row in own]
        label = arm.replace("$", r"\$")
        if has_lines:
            places = [row["concurrency"] for row in own]
            axes.plot(places, speeds, color=f"C{index}", label=label)
        else:
            places = [index]
            axes.bar(places, speeds, color=f"C{index}", label=label)
        for place, row in zip(places, own, strict=True):
            axes.plot([place] * len(row["runs"]), row["runs"], "k.", markersize=4)
    if has_lines:
        axes.set_xscale("log", base=2)
        axes.set_xticks(concurrencies, [str(concurrency) for concurrency in concurrencies])
        axes.set_xlabel("requests at once")
    else:
        axes.set_xticks([])
        axes.set_xlabel(f"concurrency {concurrencies[0]}")
