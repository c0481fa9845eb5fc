"""Checks and writes the files that a command puts out."""

import os
from collections.abc import Iterable
from pathlib import Path

from forest_jax.errors import InputError
from pallas_kernels.files import naming, replace_file


def check_writable(outputs: dict[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before a long run, an output that cannot be written or that would replace another file of the run."""
    taken = {path.resolve() for path in inputs if path is not None}
    for flag, path in outputs.items():
        if path is None or is_stream(path):
            continue
        if path.resolve() in taken:
            raise InputError(f"{flag} {path} is also another file of this run, which it would replace")
        taken.add(path.resolve())
        if path.is_dir():
            raise InputError(f"{flag} {path} is a folder")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{flag} {path}: cannot make its folder: {error.strerror}") from error
        if not os.access(path.resolve().parent, os.W_OK):
            raise InputError(f"{flag} {path}: its folder is not writable")


def write_text(path: Path, text: str) -> None:
    """Replace a file whole or not at all, or else write to a stream."""
    content = text.encode(errors="backslashreplace")  # in JSON, that is also the escape for a lone surrogate
    if is_standard_output(path):
        # Opened again by name, it would get an offset of its own and overwrite what is printed.
        with naming(path), os.fdopen(os.dup(1), "wb") as stream:
            stream.write(content)
    elif is_stream(path):
        with naming(path), path.open("ab") as stream:
            stream.write(content)
    else:
        replace_file(path, content)


def is_standard_output(path: Path | None) -> bool:
    """Whether a path names the process's own standard output."""
    return str(path) in ("/dev/stdout", "/dev/fd/1")


def is_stream(path: Path) -> bool:
    """Whether a path names a pipe or a device, which can only be written to from start to end."""
    return path.is_fifo() or path.is_char_device() or str(path).startswith(("/dev/std", "/dev/fd/"))
