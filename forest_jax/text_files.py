"""Reads the text files that users write."""

import io
import json
import sys
from pathlib import Path

from forest_jax.errors import InputError

STANDARD_INPUT = Path("-")
MOST_LEVELS = 32  # of nested lists and mappings


class NestingError(InputError):
    """JSON is too deep for the code that would go through it."""

    def __init__(self) -> None:
        super().__init__(f"nested more than {MOST_LEVELS} levels deep")


def read_text(path: Path, most_mebibytes: int = 1) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32. Its lines end in a newline, whatever the file used."""
    content = _read_bytes(path, most_mebibytes)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name_of(path)}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name_of(path)}, line {line}: not text, since it has a zero byte")
    return text


def _read_bytes(path: Path, most_mebibytes: int) -> bytes:
    if path == STANDARD_INPUT and sys.stdin.closed:
        raise InputError("standard input can be read only once, so only one argument can be -")
    most_bytes = most_mebibytes << 20
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as stream:
            content = stream.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > most_bytes:
        raise InputError(f"{name_of(path)} is larger than the limit of {most_mebibytes} MiB")
    return content


def name_of(path: Path) -> str:
    """What a message calls the file."""
    return "standard input" if path == STANDARD_INPUT else str(path)


def check_nesting(value: object) -> None:
    """Refuse a JSON value that has more than `MOST_LEVELS` levels."""
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        children: list[object] = []
        for item in level:
            if isinstance(item, dict):
                children.extend(item.values())
            elif isinstance(item, list):
                children.extend(item)
        if not children:
            return
        level = children
    raise NestingError
