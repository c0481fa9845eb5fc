"""All that retrieval has learnt, and the file that `drafter.table` names."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from forest_jax.drafters.retrieval.ranking import Ranker
from forest_jax.drafters.retrieval.successors import CONTEXTS, Entries, SuccessorTable
from forest_jax.errors import InputError, first_line

_FORMAT = "forest-jax successors"
_OF_AN_ENTRY = ("context", "key", "seen", "age")
_TENSORS = {"1": ("entry", "token", "probability"), "2": (*_OF_AN_ENTRY, "token", "probability", *Ranker._fields)}
_OLDEST = 2**30  # rounds

_Tensors = dict[str, np.ndarray]


class Memory(NamedTuple):
    """Retrieval's state."""

    table: SuccessorTable
    ranker: Ranker

    def to_bytes(self) -> bytes:
        """A safetensors file of the entries that are in use, and of the ranker. It has none of a salt's."""
        table, ranker = jax.device_get(self)
        words = table.words[: table.sizes.sum()]
        used = Entries.from_words(words).seen > 0
        tensors = ranker._asdict() | Entries.from_words(words[used])._asdict()
        del tensors["salt"]
        tensors["context"] = np.repeat(np.arange(len(table.contexts), dtype=np.int32), table.sizes)[used]
        tensors["age"] = np.minimum((table.clock - tensors.pop("written")).view(np.uint32), _OLDEST).view(np.int32)
        metadata = {"format": _FORMAT, "version": "2", "vocab_size": str(table.vocab_size)}
        return save({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, metadata=metadata)


def load_memory(path: str | None, vocab_size: int, successors: int, *, shares_outputs: bool = False) -> Memory:
    """Read a file to the host, or start afresh without a path.

    Entries are cut or padded to `successors`. Those of the long contexts are left out unless it `shares_outputs`.
    """
    table = SuccessorTable.empty(vocab_size, successors, shares_outputs=shares_outputs)
    if path is None:
        return Memory(table, Ranker.first())
    stored = _read(Path(path).expanduser(), vocab_size)
    wanted = stored["context"] < len(table.contexts)
    kind, key, seen, age = (stored[name][wanted] for name in _OF_AN_ENTRY)
    lists = [stored[name][wanted, :successors] for name in ("token", "probability")]
    lists = [np.pad(part, ((0, 0), (0, successors - part.shape[1]))) for part in lists]
    no_salt = np.zeros((len(key), 2), np.int32)
    table.words[table.place_of(kind, key)] = Entries._make([key, seen, -age, no_salt, *lists]).to_words()  # type: ignore[arg-type]
    return Memory(table, Ranker._make(stored[name] for name in Ranker._fields))


def _read(path: Path, vocab_size: int) -> _Tensors:
    """A file's tensors, as the newest version has them."""
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get("version", "")
            if metadata.get("format") != _FORMAT or version not in _TENSORS:
                raise InputError(f"drafter.table: {path} is no table of successors of version 1 or 2")
            stored = {name: file.get_tensor(name) for name in _TENSORS[version]}
    except (OSError, SafetensorError, TypeError) as error:  # the last for a dtype that NumPy lacks
        raise InputError(f"drafter.table: cannot read {path}: {first_line(error)}") from error
    size = metadata.get("vocab_size")
    if size != str(vocab_size):
        raise InputError(f"drafter.table: {path} is for a vocabulary of {size} tokens, not {vocab_size}")
    stored = _from_version_1(stored) if version == "1" else stored
    if not (_has_its_shapes(stored) and _is_in_range(stored, vocab_size)):
        raise InputError(f"drafter.table: {path} is damaged")
    return stored


def _from_version_1(stored: _Tensors) -> _Tensors:
    """It has contexts of one token, each as one row wrote it, and no ranker."""
    key = stored["entry"]
    entries = {"key": key, "token": stored["token"], "probability": stored["probability"].astype(np.float32)}
    for name, value in {"context": 0, "seen": 1, "age": _OLDEST}.items():
        entries[name] = np.full(key.shape, value, np.int32)
    return entries | Ranker.first()._asdict()


def _has_its_shapes(stored: _Tensors) -> bool:
    token = stored["token"]
    expected = dict.fromkeys(_OF_AN_ENTRY, (token.shape[:1], "int32"))
    expected |= {"token": (token.shape, "int32"), "probability": (token.shape, "float32")}
    expected |= dict.fromkeys(Ranker._fields, (Ranker.first().weights.shape, "float32"))
    return token.ndim == 2 and {name: (part.shape, part.dtype.name) for name, part in stored.items()} == expected


def _is_in_range(stored: _Tensors, vocab_size: int) -> bool:
    largest = np.finfo(np.float32).max
    bounds = [
        (stored["context"], len(CONTEXTS) - 1),
        (stored["key"][stored["context"] == 0], vocab_size - 1),
        (stored["seen"], np.inf),
        (stored["age"], _OLDEST),
        (stored["token"], vocab_size - 1),
        (stored["probability"], 1),
        (np.abs(stored["weights"]), largest),
        (stored["squares"], largest),
    ]
    return all(((values >= 0) & (values <= most)).all() for values, most in bounds)
