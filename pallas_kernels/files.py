"""Where the caches are, and how a file is replaced whole."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


def cache_root() -> Path:
    """The folder in which compiled code and measurements are kept between runs."""
    folder = os.environ.get("FOREST_JAX_CACHE")
    if folder:
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "forest-jax"


def make_writable(folder: Path) -> bool:
    """Create a folder if possible, and say whether files can be written there."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put this path in an `OSError`. A failed write names no file by itself."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def replace_file(path: Path, content: bytes) -> None:
    """Write a file whole or not at all. An existing file keeps its permissions, and a link stays a link."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")  # several hosts may share the folder
    try:
        with naming(path):
            partial.touch(path.stat().st_mode & 0o777 if path.exists() else 0o666)
            with partial.open("wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
