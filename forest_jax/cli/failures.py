"""Turns whatever ended a command into one line and an exit status."""

import errno
import os
import traceback

from forest_jax.cli.terminal import say
from forest_jax.distributed.links import HostError
from forest_jax.errors import InputError, first_line


def report_failure(error: BaseException) -> int:
    """Print the cause, and return the status: 2 for a wrong config or input, 130 after Ctrl-C, and otherwise 1."""
    if isinstance(error, KeyboardInterrupt):
        say("interrupted")
        return 130
    if isinstance(error, InputError | HostError):
        say(f"error: {error}")
    elif isinstance(error, MemoryError):
        say(f"error: {str(error) or 'out of memory'}")
    elif os.environ.get("FOREST_JAX_DEBUG"):
        traceback.print_exception(error)
    else:
        say(f"error: {_explain(error)}")
    return 2 if isinstance(error, InputError) else 1


def _explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        failure = f"cannot write {error.filename or 'the output'}: {error.strerror}"
        return "; ".join([failure, *dict.fromkeys(getattr(error, "__notes__", ()))])
    return f"{type(error).__name__}: {first_line(error)} (FOREST_JAX_DEBUG=1 shows the traceback)"
