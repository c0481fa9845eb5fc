"""Train a block drafter for the config's target."""

import argparse
from pathlib import Path

from forest_jax.cli.prompts import read_prompts
from forest_jax.cli.terminal import ProgressDisplay, say
from forest_jax.config_file import load_config
from forest_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of this command."""
    add = parser.add_argument
    add("--prompts", action="append", default=[], type=Path, metavar="FILE", help="JSON Lines; may be repeated")
    add("--output", required=True, type=Path, metavar="FOLDER", help="for the drafter, and to resume from")
    add("--texts", type=Path, metavar="FOLDER", help="for the target's answers; default: the output folder")


def run(arguments: argparse.Namespace) -> int:
    """The same command resumes a run that was stopped."""
    from forest_jax.training.run import train  # Optax and Orbax are slow to import, and no other command needs them

    config = load_config(arguments.config, arguments.overrides)
    entries = [entry for path in arguments.prompts for entry in read_prompts(path)]
    if not entries and not config.training.invent:
        raise InputError("give --prompts, or set training.invent")

    def report(step: int, loss: float, tokens_per_round: float) -> None:
        say(f"Step {step}: held-out loss {loss:.3f}, {tokens_per_round:.2f} tokens a round as a chain")

    with ProgressDisplay() as progress:
        prompts, params = [entry.prompt for entry in entries], [entry.params for entry in entries]
        train(config, prompts, params, arguments.output, arguments.texts or arguments.output, progress, report)
    say(f"Wrote the drafter. To use it: drafter.kind=block drafter.model={arguments.output}")
    return 0
