"""Parses the command line, and turns errors into exit statuses."""

import argparse
import atexit
import gc
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from types import ModuleType
from typing import NoReturn

from forest_jax.cli import bench, bench_device, bench_kernels, bench_serve, chat, decode, plan, serve, settings, train
from forest_jax.cli.failures import report_failure
from forest_jax.cli.terminal import LogHandler
from forest_jax.errors import InputError, nearest

_COMMANDS = {
    "decode": decode,
    "chat": chat,
    "serve": serve,
    "bench": bench,
    "bench device": bench_device,
    "bench kernels": bench_kernels,
    "bench serve": bench_serve,
    "plan": plan,
    "train": train,
}
_WITHOUT_CONFIG = (bench_device, bench_kernels, bench_serve)
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see '{self.prog} --help')")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 on success, 2 for a wrong config or input, and 1 for any other failure."""
    # Tracing makes millions of objects, and each full collection would walk all that the imports have made.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or the interpreter's last collections would walk them all again
    loggers = [logging.getLogger("forest_jax"), logging.getLogger("pallas_kernels")]
    handler = LogHandler()
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except BrokenPipeError:  # the reader has had enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Exception, KeyboardInterrupt) as error:
        return report_failure(error)
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)


def _run(arguments: list[str]) -> int:
    name = arguments.pop(0) if arguments else "--help"
    if name in ("-h", "--help"):
        print("usage: forest-jax (COMMAND [--help] ... | --version)\n")
        for name, command in _COMMANDS.items():
            print(f"  {name:15}{command.__doc__}")
        return 0
    if name == "--version":
        print(f"forest-jax {version('forest-jax')} (JAX {version('jax')})")
        return 0
    if arguments and f"{name} {arguments[0]}" in _COMMANDS:
        name = f"{name} {arguments.pop(0)}"
    if name not in _COMMANDS:
        raise InputError(f"unknown command {name!r}; {nearest(name, _COMMANDS)}")
    command = _COMMANDS[name]
    return command.run(_parser(name, command).parse_intermixed_args(arguments))


def _parser(name: str, command: ModuleType) -> argparse.ArgumentParser:
    parser = _Parser(prog=f"forest-jax {name}", description=command.__doc__, allow_abbrev=False)
    if command not in _WITHOUT_CONFIG:
        settings.add_arguments(parser)
    command.add_arguments(parser)
    return parser
