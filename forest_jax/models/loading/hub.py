"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forest_jax.errors import InputError, first_line
from forest_jax.models.architecture import TensorNames
from forest_jax.models.loading.hub_notes import Note

if TYPE_CHECKING:
    from forest_jax.models.loading.snapshot import Snapshot

_SETTINGS = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
PICKLE = "pytorch_model.bin"  # read only where there are no safetensors
COMPRESSED = "model.safetensors.xz"  # in a folder only, and for small models, since it is read into memory whole
_PICKLE_INDEX = "pytorch_model.bin.index.json"
TEXT_TENSORS = TensorNames().wanted  # for files whose family is not known


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder, which holds its settings. If it is from the hub, all its files are of one commit."""

    folder: Path
    revision: str | None = None
    snapshot: "Snapshot | None" = None

    def has(self, name: str) -> bool:
        """Whether the model is known to have a file, which need not have been downloaded."""
        return bool(self.snapshot.has(name)) if self.snapshot else (self.folder / name).exists()

    def with_weights(self, tensors: re.Pattern[str] = TEXT_TENSORS) -> Path:
        """The folder, once the files that hold these tensors are in it."""
        snapshot = self.snapshot
        if snapshot is None:
            return self.folder
        if not (self.folder / _WEIGHTS).exists() and snapshot.has(_INDEX):
            snapshot.fetch([_INDEX])
        names = weight_files(self.folder, tensors)
        # The cache may hold a pickle that another program fetched, though the commit has safetensors too.
        is_unsettled = names == [_WEIGHTS] or any(map(is_pickle, names))
        if is_unsettled and (has_safetensors := snapshot.has(_WEIGHTS)) is not None:
            names = [_WEIGHTS if has_safetensors else PICKLE]
        if names == [PICKLE] and snapshot.has(PICKLE) is False:
            if not snapshot.has(_PICKLE_INDEX):
                return self.folder  # its reader says that there are no weights
            snapshot.fetch([_PICKLE_INDEX])
            names = weight_files(self.folder, tensors)
        snapshot.fetch(names)
        if _has_weights(self.folder):
            Note.of_revision(snapshot.model, self.revision).write(snapshot.commit)
        return self.folder


def locate(model: str, revision: str | None = None) -> ModelFiles:
    """A folder, or a hub id, whose settings are downloaded."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise InputError(f"revision {revision!r} is for a hub id, but model {model!r} is a folder")
        return ModelFiles(folder)
    if folder.exists():
        raise InputError(f"model {model!r} is a file; give the folder that holds config.json and the weights")
    return _on_the_hub(model, revision)


@functools.cache
def _on_the_hub(model: str, revision: str | None) -> ModelFiles:
    """Once in a process, so that every step of a run reads the same commit even if the branch moves."""
    # The client is slow to import, and a folder does not need it.
    from forest_jax.models.loading.snapshot import Snapshot

    snapshot = Snapshot.open(model, revision, _has_weights)
    snapshot.fetch_any(_SETTINGS)
    return ModelFiles(snapshot.folder, revision, snapshot)


def _has_weights(folder: Path) -> bool:
    try:
        return all((folder / name).exists() for name in weight_files(folder, TEXT_TENSORS))
    except InputError:  # a damaged index, which is mended or named when the weights are asked for
        return False


def weight_files(folder: Path, tensors: re.Pattern[str]) -> list[str]:
    """The names of the files that hold these tensors, whether or not they are there yet."""
    names = (_WEIGHTS, _INDEX, PICKLE, _PICKLE_INDEX, COMPRESSED)
    first = next((name for name in names if (folder / name).exists()), _WEIGHTS)
    if first in (_WEIGHTS, PICKLE, COMPRESSED):
        return [first]
    index = folder / first
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise InputError(f"{index} has no weight_map from tensors to files")
    return sorted({str(file) for tensor, file in places.items() if tensors.match(tensor)})


def is_pickle(name: str) -> bool:
    """Whether a file of weights is from `torch.save`."""
    return name.endswith(".bin")


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """A JSON object from a model's folder; empty if an optional file is absent."""
    if not path.exists():
        if required:
            raise InputError(f"{path.parent} has no {path.name}")
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content
