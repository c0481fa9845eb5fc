"""Train a drafter, or fit Graft or TreeGraft, for the config's target."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from forest_jax.cli import settings
from forest_jax.cli.conversations import read_conversations
from forest_jax.cli.prompts import asks_for, read_first_turns
from forest_jax.cli.terminal import ProgressDisplay, say
from forest_jax.drafters.registry import kind_for_family
from forest_jax.errors import InputError

if TYPE_CHECKING:
    from forest_jax.training.trainer import Summary

DEMAND = settings.Demand(context=2048, drafts=False)  # under --model; many answers at once gain little from a drafter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of this command."""
    add = parser.add_argument
    add("--prompts", action="append", default=[], type=Path, metavar="FILE", help="as for decode; may be repeated")
    ready_made = "OpenAI messages or ShareGPT, with their answers; may be repeated"
    add("--conversations", action="append", default=[], type=Path, metavar="FILE", help=ready_made)
    add("--output", required=True, type=Path, metavar="FOLDER", help="for the drafter, and to resume from")
    add("--texts", type=Path, metavar="FOLDER", help="for the target's answers; default: the output folder")


def run(arguments: argparse.Namespace) -> int:
    """The same command resumes a run that was stopped."""
    # Optax and Orbax are slow to import, and no other command needs them.
    from forest_jax.training.pruning import fit_pruning
    from forest_jax.training.run import Sources, train
    from forest_jax.training.scheduling import fit_scheduler

    config = settings.read_config(arguments, DEMAND)
    entries = [entry for path in arguments.prompts for entry in read_first_turns(path)]
    family = config.training.family
    fitters = {"graft": fit_pruning, "treegraft": fit_scheduler}
    for flag in ("texts", "conversations"):
        if family in fitters and getattr(arguments, flag):
            raise InputError(f"--{flag} has nothing that training.family={family} reads")
    # A fit compares the drafter's own trees, which no grammar has cut, and writes one table for all requests.
    for key in ("prompt_logprobs", *(("structured_outputs", "cache_salt") if family in fitters else ())):
        if asks_for(key, entries, config.sampling) or (config.training.invent and asks_for(key, [], config.sampling)):
            raise InputError(f"training.family={family} has no use for {key}; take it out of the prompts and config")
    conversations = [conversation for path in arguments.conversations for conversation in read_conversations(path)]
    if not entries and not conversations and not config.training.invent:
        raise InputError("give --prompts or --conversations, or set training.invent")
    config = settings.settle(arguments, config, DEMAND)
    prompts = [entry.prompt for entry in entries]
    params = [entry.params for entry in entries]
    with _resumable(arguments.output), ProgressDisplay() as progress:
        if family in fitters:
            message = fitters[family](config, prompts, params, arguments.output, progress)
        else:
            texts_folder = arguments.texts or arguments.output
            train(config, Sources(prompts, params, conversations), arguments.output, texts_folder, progress, _report)
            kind = kind_for_family(family)
            message = f"Wrote the drafter. To use it: drafter.kind={kind} drafter.model={arguments.output}"
    say(message)
    return 0


@contextlib.contextmanager
def _resumable(output: Path) -> Iterator[None]:
    """Say where a write failed, and how to go on."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(output)
        error.add_note("make room, and the same command goes on from what is saved")
        raise


def _report(summary: "Summary") -> None:
    say(
        f"Step {summary.step}: held-out loss {summary.held_out_loss:.3f}, {summary.tokens_per_round:.2f} tokens a round"
        f" as a chain; training loss {summary.loss:.3f}, {summary.seconds:.3g} s a step"
    )
