"""Tells models apart by their contents, since a folder may be moved, renamed or filled anew."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from forest_jax.models.loading.checkpoint import Checkpoint
from forest_jax.models.loading.hub import TEXT_TENSORS, ModelFiles, read_json, weight_files
from forest_jax.models.model import ModelInfo

_PROBES = 256  # of each file, spread evenly
_PROBE_BYTES = 4096
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "linked_backbone")
# The first of these that a folder has is its vocabulary. Others may lie beside it, and a download leaves them out.
_VOCABULARIES = (("tokenizer.json",), ("tokenizer.model", "vocab.json", "merges.txt", "tekken.json"))


def identify(files: ModelFiles) -> str:
    """A hash of a model's config and of samples from all over its weights, which are downloaded if need be.

    Files keep it, so it must not change.
    """
    folder = files.with_weights()
    config = {key: value for key, value in read_json(folder / "config.json").items() if key not in _INCIDENTAL_KEYS}
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name in weight_files(folder, TEXT_TENSORS):
        size = (folder / name).stat().st_size
        digest.update(_sample(folder / name, (probe * size // _PROBES for probe in range(_PROBES))))
    return digest.hexdigest()[:16]


def identify_tensors(checkpoint: Checkpoint) -> str:
    """A hash of the bytes around each tensor's start. A fine-tune of a few small tensors may escape `identify`."""
    places = defaultdict(set)
    for tensor in checkpoint.stored.values():
        places[tensor.file].add(max(tensor.start - _PROBE_BYTES // 2, 0))
    digest = hashlib.sha256()
    for file in sorted(places):
        digest.update(_sample(file, sorted(places[file])))
    return digest.hexdigest()[:16]


def identify_tokenizer(info: ModelInfo) -> str:
    """A hash of what turns a prompt into tokens and ends an answer. No library's version is part of it."""
    digest = hashlib.sha256(repr(sorted(info.eos_ids)).encode())
    if info.tokenizer is not None and info.files is not None:
        folder = info.files.folder
        settings = read_json(folder / "tokenizer_config.json", required=False)
        for key in (*_INCIDENTAL_KEYS, "chat_template"):  # the template counts wherever it is kept
            settings.pop(key, None)
        named = read_json(folder / "special_tokens_map.json", required=False)
        parts = [settings, named, info.tokenizer.vocabulary, dict(info.tokenizer.templates)]
        digest.update(json.dumps(parts, sort_keys=True).encode())
        present = ([folder / name for name in names if (folder / name).exists()] for names in _VOCABULARIES)
        for file in next(filter(None, present), []):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _sample(file: Path, places: Iterable[int]) -> bytes:
    probes = []
    with file.open("rb") as stream:
        for place in places:
            stream.seek(place)
            probes.append(stream.read(_PROBE_BYTES))
    return b"".join(probes)
