"""JSON Lines files that gain a record at a time, so that a run which was killed can resume from them."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from forest_jax.errors import InputError
from pallas_kernels.files import naming, replace_file


class DamagedLineError(InputError):
    """A line is not JSON, and a kill does not explain it."""

    def __init__(self, path: Path, number: int) -> None:
        super().__init__(f"{path}, line {number}: not valid JSON")
        self.number = number


def to_line(record: Any) -> str:
    """The line that stands for a record."""
    return json.dumps(record) + "\n"


def read(path: Path, opening: bytes = b"") -> Iterator[tuple[int, Any]]:
    """Each record with its line number. A file that does not exist has none.

    A kill may have cut the last line short, and that line is left out. Where the file may be another program's,
    `opening` says how all of our lines begin, and a last line that begins otherwise counts as damaged.
    """
    try:
        lines = path.read_bytes().split(b"\n") if path.exists() else []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            written = line.rstrip(b"\0")  # after a power cut, a file may end in zeros
            if number == len(lines) and opening.startswith(written[: len(opening)]):
                return
            raise DamagedLineError(path, number) from None
        yield number, record


def write(path: Path, records: Iterable[Any]) -> None:
    """Replace the file, whole or not at all."""
    replace_file(path, "".join(map(to_line, records)).encode())


@contextlib.contextmanager
def appending(path: Path) -> Iterator[Callable[[Any], None]]:
    """Yield a function that adds a record to a file whose last line is whole.

    A record survives a kill as soon as it is added, and a power cut once the block has ended.
    """
    stream = path.open("ab")

    def append(record: Any) -> None:
        with naming(path):
            stream.write(to_line(record).encode())
            stream.flush()

    try:
        yield append
        with naming(path):
            os.fsync(stream.fileno())
    finally:
        with naming(path):
            stream.close()  # which tries a failed write again
