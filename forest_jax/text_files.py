"""Reads the text files that users write, and replaces those that we write."""

import json
import os
import sys
import uuid
from pathlib import Path

from forest_jax.errors import InputError

STANDARD_INPUT = Path("-")
MOST_LEVELS = 32  # of nested lists and mappings


def read_text(path: Path, most_mebibytes: int = 1) -> str:
    """UTF-8, UTF-16 or UTF-32; lines end in a newline whatever the file used."""
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as stream:
            content = stream.read((most_mebibytes << 20) + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > most_mebibytes << 20:
        raise InputError(f"{name_of(path)} is larger than the limit of {most_mebibytes} MiB")
    encoding = json.detect_encoding(content)  # by a byte-order mark, or by the zeros in the first character
    try:
        text = content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(f"{name_of(path)}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name_of(path)}, line {line}: not text, since it has a zero byte")
    return text


def name_of(path: Path) -> str:
    """For a message."""
    return "standard input" if path == STANDARD_INPUT else str(path)


def check_nesting(value: object) -> None:
    """Refuse JSON that is too deep for the code that would go through it."""
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        if not (level := [child for children in containers for child in children]):
            return
    raise InputError(f"nested more than {MOST_LEVELS} levels deep")


def replace_file(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")  # several hosts may share the folder
    try:
        partial.touch(path.stat().st_mode & 0o777 if path.exists() else 0o666)
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
