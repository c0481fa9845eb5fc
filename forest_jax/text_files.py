"""Reads the text files that users write."""

import codecs
import uuid
from pathlib import Path

from forest_jax.errors import InputError


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark; lines end in a newline whatever the file used."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def replace_file(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")  # several hosts may share the folder
    partial.touch(path.stat().st_mode & 0o777 if path.exists() else 0o666)
    partial.write_bytes(content)
    partial.replace(path)
