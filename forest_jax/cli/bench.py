"""Time plain decoding, chains, trees and forests side by side."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from forest_jax.benchmark.categories import group_by_category
from forest_jax.benchmark.comparison import Row, Workload, compare, poisson_arrivals
from forest_jax.benchmark.peers import Peer, ServerPeer, TransformersPeer
from forest_jax.cli import settings
from forest_jax.cli.bench_display import can_plot, plot, print_tables
from forest_jax.cli.outputs import check_writable, write_text
from forest_jax.cli.prompts import Entry, read_prompts, values_of
from forest_jax.cli.terminal import ProgressDisplay, say
from forest_jax.config.drafter import NoDrafter
from forest_jax.config.files import load_config
from forest_jax.config.sections import Config, SamplingParams
from forest_jax.distributed.mesh import pick_mesh
from forest_jax.drafters.registry import Weights, load_weights
from forest_jax.engine import setup
from forest_jax.engine.builder import build_engine
from forest_jax.engine.input_processor import Prompt
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.engine.warm_up import Job
from forest_jax.errors import InputError
from forest_jax.models.model import Model, Progress

# Each speculative arm's settings in the `forest` section.
_SPECULATIVE = {
    "chain": {"branching": False, "shared": False},
    "tree": {"branching": True, "shared": False},
    "forest": {"branching": True, "shared": True},
}
_ARMS = ("plain", *_SPECULATIVE)
_ARM_SECTIONS = {"drafter", "forest"}  # the sections that an arm brings
_ADDED_PARTS = {"graft", "calibrate"}  # the drafter's keys that a baseline lacks
_MODEL_TOKENS = 128  # where answers end under --model, since one that loops would run to the end of the context
OWN_PROMPTS = Path(__file__).with_name("bench_prompts.jsonl")
_WARM_UP_PROMPT = "Count upwards from {number} in words, with one remark about each number."
_WARM_UP = SamplingParams(max_tokens=16)
_PLOT_TYPES = (".png", ".svg", ".pdf")
_INSTALL_PLOT = "install forest-jax with the extra [plot]"


def positive(text: str) -> int:
    """The type of a flag that counts something."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _rate(text: str) -> float:
    if not 1e-3 <= float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 0.001 to 1,000,000 requests a second")
    return float(text)


def _peer(text: str) -> str:
    if text != "transformers" and not text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither 'transformers' nor a URL such as http://127.0.0.1:8080/v1"
        )
    return text


def _arm(text: str) -> str:
    if text not in _ARMS:
        raise argparse.ArgumentTypeError(f"unknown arm {text!r}; choose from {', '.join(_ARMS)}")
    return text


def _list_of(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: list(dict.fromkeys(item(part.strip()) for part in text.split(",")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of this command."""
    add = parser.add_argument
    add("--prompts", action="append", type=Path, metavar="FILE", help="may be repeated; default: 16 built-in prompts")
    add("--first-turns", action="store_true", help="time only the first turn of each conversation")
    add("--arms", type=_list_of(_arm), metavar="A,B", help=f"default: {','.join(_ARMS)}; with --with, plain")
    add("--with", dest="others", type=_list_of(str), default=[], metavar="A,B", help="other configs, each as an arm")
    add("--budgets", type=_list_of(positive), default=[], metavar="N,M", help="an arm for each of these fixed budgets")
    add("--peer", type=_peer, action="append", default=[], metavar="URL", help="an OpenAI server, or 'transformers'")
    add("--rate", type=_rate, metavar="R", help="Poisson arrivals, R a second; default: whenever there is room")
    add("--concurrency", type=_list_of(positive), metavar="N,M", help="default: the config's, if the prompts fill it")
    add("--nodes-per-request", type=positive, metavar="N", help="set forest.budget to N times the concurrency")
    add("--repeats", type=positive, default=3, metavar="N", help="timed runs of each arm; default: 3")
    add("--output", type=Path, default=Path("bench.json"), metavar="FILE", help="default: bench.json")
    add("--plot", type=Path, metavar="FILE", help="PNG, SVG or PDF; default: a PNG beside the output")


@dataclass(frozen=True)
class _Models:
    """The target, and the weights of each arm's drafter. Arms with the same checkpoint share one copy."""

    target: Model
    weights: dict[str, Weights]


def run(arguments: argparse.Namespace) -> int:
    """Time every arm under every load. The JSON is written after each, so an interrupted run keeps what it measured."""
    if arguments.nodes_per_request:
        # Set before the configs are read, a fixed budget keeps off the parts that an automatic one turns on.
        arguments.overrides = [*arguments.overrides, f"forest.budget={arguments.nodes_per_request}"]
    config = settings.read_config(arguments, settings.Demand(max_tokens=_MODEL_TOKENS))
    files = {path: _read(path, arguments.first_turns) for path in arguments.prompts or [OWN_PROMPTS]}
    concurrencies = arguments.concurrency or [min(config.engine.max_concurrency, *map(len, files.values()))]
    others = {name: load_config(name, arguments.overrides) for name in arguments.others}
    _check_prompts(files, max(concurrencies), config.sampling)
    picture = _picture(arguments)
    inputs = [settings.config_file(arguments), *map(Path, others), *files]
    check_writable({"--output": arguments.output, "--plot": picture}, inputs)

    asks = settings.asks_of(entry for entries in files.values() for entry in entries)
    demand = settings.Demand(asks, max(concurrencies))
    config = _as_asked(arguments, config, settings.settle(arguments, config, demand))
    arms = _arms(arguments, config, others)
    arms = {name: _as_asked(arguments, arm, settings.settle_drafter(arm)) for name, arm in arms.items()}
    peers: list[Peer] = [ServerPeer(name, config) for name in arguments.peer if name != "transformers"]

    rows: list[Row] = []
    with contextlib.ExitStack() as stack:
        stack.callback(print_tables, rows, sys.stdout)  # also when the report cannot be written
        progress = stack.enter_context(ProgressDisplay())
        models = _load_models(config, arms, progress)
        if "transformers" in arguments.peer:
            peers.append(TransformersPeer("transformers", config, models.target))
        for concurrency in concurrencies:
            sized = {name: _sized(arm, concurrency, arguments.nodes_per_request) for name, arm in arms.items()}
            for peer in peers:
                peer.run(_warm_up_prompts(models.target, concurrency), [_WARM_UP] * concurrency, concurrency, None)
            engines = {
                name: _engine(arm, models.target, models.weights[name], files, progress) for name, arm in sized.items()
            }
            for label, entries in _labelled(files).items():
                workload = _workload(entries, concurrency, arguments.rate)
                load = {"prompts": label, "concurrency": concurrency, "rate": arguments.rate}
                for row in compare(engines, peers, workload, arguments.repeats, progress):
                    rows.append(load | {"budget": _budget_of(sized.get(row["arm"]))} | row)
                _write_report(arguments.output, config, others, arms, next(iter(engines.values())), rows)

    if picture is None:
        say(f"Wrote {arguments.output}; for a picture too, {_INSTALL_PLOT}")
    else:
        plot(rows, f"{models.target.info.name} on {models.target.mesh.local_devices[0].device_kind}", picture)
        say(f"Wrote {arguments.output} and {picture}")
    return 0


def _read(path: Path, only_first_turns: bool) -> list[Entry]:
    entries = read_prompts(path)
    return [entry._replace(later_turns=()) for entry in entries] if only_first_turns else entries


def _arms(arguments: argparse.Namespace, config: Config, others: dict[str, Config]) -> dict[str, Config]:
    """Return each arm's config. They differ in their drafter and forest alone."""
    default_names = ["plain"] if others else list(_ARMS)
    names = arguments.arms or default_names
    has_drafter = not isinstance(config.drafter, NoDrafter)
    if not has_drafter and names != ["plain"]:
        raise InputError("the config has no drafter, so only --arms plain can run; --drafter auto chooses one")
    arms = {name: _built_in_arm(config, name) for name in names}

    for name, other in others.items():
        if name in arms:
            raise InputError(f"--with {name} has the name of an arm in --arms")
        for key in ("model", "revision"):
            if other.target and config.target and getattr(other.target, key) != getattr(config.target, key):
                raise InputError(f"--with {name} has another target.{key} than --config, so it would not compare")
        arms[name] = config.model_copy(update={section: getattr(other, section) for section in _ARM_SECTIONS})

    if arguments.budgets and (arguments.nodes_per_request or not has_drafter):
        raise InputError("--budgets needs a drafter, and cannot go with --nodes-per-request")
    for budget in arguments.budgets:
        arms[f"budget {budget}"] = _with_forest(config, budget=budget)
    if any(getattr(arm.drafter, "adapt_output", None) for arm in arms.values()):
        raise InputError("drafter.adapt_output: bench starts every run from the same drafter, so it saves none")
    return arms


def _built_in_arm(config: Config, name: str) -> Config:
    if name == "plain":
        return config.model_copy(update={"drafter": NoDrafter()})
    if name == "chain":
        config = _without(config, _ADDED_PARTS)
    return _with_forest(config, **_SPECULATIVE[name])


def _as_asked(arguments: argparse.Namespace, given: Config, settled: Config) -> Config:
    """A chosen drafter comes with parts that --nodes-per-request leaves off, unless the user named them."""
    if not arguments.nodes_per_request:
        return settled
    return _without(settled, _ADDED_PARTS - given.drafter.model_dump(exclude_unset=True).keys())


def _without(config: Config, parts: set[str]) -> Config:
    off = {key: False for key in parts if getattr(config.drafter, key, False)}
    return config.model_copy(update={"drafter": config.drafter.model_copy(update=off)})


def _with_forest(config: Config, **changes: Any) -> Config:
    return config.model_copy(update={"forest": config.forest.model_copy(update=changes)})


def _sized(arm: Config, concurrency: int, nodes_per_request: int | None) -> Config:
    """Return an arm's config for one concurrency."""
    if nodes_per_request:
        arm = _with_forest(arm, budget=nodes_per_request * concurrency)
    return arm.model_copy(update={"engine": arm.engine.model_copy(update={"max_concurrency": concurrency})})


def _budget_of(arm: Config | None) -> int | str:
    """A peer has no config, and is listed with a budget of 0."""
    if arm is None:
        return 0
    return "auto" if arm.forest.budget is None else arm.forest.budget


def _check_prompts(files: dict[Path, list[Entry]], concurrency: int, defaults: SamplingParams) -> None:
    for path, entries in files.items():
        if 0 in values_of("max_tokens", entries, defaults):
            raise InputError(f"{path.name} has a prompt with max_tokens 0, which leaves no decoding to time")
        if len(entries) < concurrency:
            raise InputError(f"{path.name} has {len(entries)} prompts, too few for a concurrency of {concurrency}")


def _picture(arguments: argparse.Namespace) -> Path | None:
    """Return the file to plot to. Without matplotlib there is none, and one that was asked for is refused."""
    if arguments.plot is None:
        return arguments.output.parent / f"{arguments.output.stem}.png" if can_plot() else None
    if arguments.plot.suffix.lower() not in _PLOT_TYPES:
        raise InputError(f"--plot {arguments.plot} must end in one of {', '.join(_PLOT_TYPES)}")
    if not can_plot():
        raise InputError(f"--plot needs matplotlib; {_INSTALL_PLOT}")
    return arguments.plot


def _labelled(files: dict[Path, list[Entry]]) -> dict[str, list[Entry]]:
    """Files go by their names, or by their paths if two have the same name."""
    by_name = {path.name: entries for path, entries in files.items()}
    if len(by_name) == len(files):
        return by_name
    return {str(path): entries for path, entries in files.items()}


def _workload(entries: list[Entry], concurrency: int, rate: float | None) -> Workload:
    later_turns = [entry.later_turns for entry in entries]
    return Workload(
        prompts=[entry.prompt for entry in entries],
        params=[entry.params for entry in entries],
        concurrency=concurrency,
        arrivals=poisson_arrivals(rate, len(entries)) if rate else None,
        later_turns=later_turns,
        categories=group_by_category([entry.carried.get("category") for entry in entries], later_turns),
    )


def _load_models(config: Config, arms: dict[str, Config], progress: Progress) -> _Models:
    """Every arm is checked before anything is downloaded."""
    mesh = pick_mesh(config.mesh)
    for arm in arms.values():
        setup.check_models(arm, mesh)
    target = setup.load_target(config, mesh, progress)
    loader = setup.make_loader(config.engine, mesh, progress)
    drafters = {arm.drafter.source: arm.drafter for arm in arms.values()}
    by_source = {source: load_weights(drafter, target, loader) for source, drafter in drafters.items()}
    return _Models(target, {name: by_source[arm.drafter.source] for name, arm in arms.items()})


def _warm_up_prompts(target: Model, count: int) -> list[Prompt]:
    return [_WARM_UP_PROMPT.format(number=i) if target.info.tokenizer else [0] for i in range(count)]


def _engine(
    config: Config, target: Model, drafter: Weights, files: dict[Path, list[Entry]], progress: Progress
) -> LLMEngine:
    """Return an engine that has compiled, has run on other prompts than the benchmark's, and holds no state."""
    prompts = _warm_up_prompts(target, config.engine.max_concurrency)
    requests: list[tuple[Prompt, SamplingParams | None]] = [(prompt, _WARM_UP) for prompt in prompts]
    entries = [entry for entries in files.values() for entry in entries]
    requests += [(entry.prompt, entry.params) for entry in entries]
    job = Job(requests, has_later_turns=any(entry.later_turns for entry in entries))
    engine = build_engine(target, config, drafter=drafter, progress=progress, job=job)
    engine.generate(prompts, _WARM_UP)
    engine.core.reset()
    return engine


def _write_report(
    path: Path, config: Config, others: dict[str, Config], arms: dict[str, Config], engine: LLMEngine, rows: list[Row]
) -> None:
    setting = engine.report()
    report = {
        "version": 1,
        "jax": jax.__version__,
        "config": _loadable(config),
        **{key: setting[key] for key in ("device", "mesh", "dtype", "backends")},
        "with": {name: _loadable(other, _ARM_SECTIONS) for name, other in others.items()},
        "arms": {name: _loadable(arm, _ARM_SECTIONS) for name, arm in arms.items()},
        "results": rows,
    }
    write_text(path, json.dumps(report, indent=2, ensure_ascii=False) + "\n")  # YAML misreads JSON's surrogate pairs


def _loadable(config: Config, sections: set[str] | None = None) -> dict[str, Any]:
    """A dump that loads as the same config. Two sections act on which keys are set, so their others are left out."""
    dump = config.model_dump(mode="json")
    dump["drafter"] = {"kind": config.drafter.kind} | config.drafter.model_dump(mode="json", exclude_unset=True)
    dump["training"] = config.training.model_dump(mode="json", exclude_unset=True)
    return {key: value for key, value in dump.items() if sections is None or key in sections}
