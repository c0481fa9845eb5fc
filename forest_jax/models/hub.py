"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import functools
import glob
import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

from forest_jax.errors import InputError, first_line
from pallas_kernels.native.build import cache_root, make_writable

logger = logging.getLogger(__name__)

_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
)
# Neither the vision tower, nor the built-in drafter, nor old copies of the rotary frequencies.
TEXT_TENSORS = re.compile(r"(?!(model\.)?(visual|mtp)\.|.*rotary_emb\.inv_freq$)")


def locate(model: str, *, weights: bool, tensors: re.Pattern[str] = TEXT_TENSORS) -> Path:
    """The folder of a model, downloading its settings, and its weights if asked, when it is a hub id."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise InputError(f"model {model!r} is a file; give the folder that holds config.json and the weights")
    folder = _download(model, _SETTINGS)
    return _download(model, (*_SETTINGS, *map(glob.escape, weight_files(folder, tensors)))) if weights else folder


def weight_files(folder: Path, tensors: re.Pattern[str]) -> list[str]:
    """The names of the files that hold these tensors, whether or not they are there yet."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return ["model.safetensors"]
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise InputError(f"{index} has no weight_map from tensors to files")
    return sorted({str(file) for tensor, file in places.items() if tensors.match(tensor)})


@functools.cache
def _download(model: str, patterns: tuple[str, ...]) -> Path:
    # Slow to import, and a folder does not need it.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class PatientBar(tqdm):
        """Shows only when there is something to wait for."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "delay": 2, "leave": False})

    download = functools.partial(snapshot_download, model, tqdm_class=PatientBar)
    try:
        folder = Path(download(allow_patterns=list(patterns)))
        for file in (file for pattern in patterns for file in folder.glob(pattern) if _is_damaged(file)):
            logger.warning("%s is damaged, and is downloaded again", file)
            download(allow_patterns=[glob.escape(str(file.relative_to(folder)))], force_download=True)
            if _is_damaged(file):
                raise InputError(f"{file} does not have the checksum that the hub gives for it")
        return folder
    except errors.HFValidationError:
        raise InputError(f"model {model!r} is neither a folder nor a hub id") from None
    except (OSError, errors.HfHubHTTPError) as error:
        raise InputError(
            f"model {model!r} is not a folder, and the hub did not give it: {first_line(error)}"
        ) from error


def _is_damaged(file: Path) -> bool:
    """The hub's cache names a file by its hash: SHA-256 if it is large, else git's. An unchanged one is read once."""
    name, facts = file.resolve().name, file.stat()
    stamp = cache_root() / "checked" / f"{name}-{facts.st_size}-{facts.st_mtime_ns}"
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", name) or stamp.exists():
        return False
    digest = hashlib.sha256() if len(name) == 64 else hashlib.sha1(b"blob %d\0" % facts.st_size, usedforsecurity=False)
    with file.open("rb") as stream:
        if hashlib.file_digest(stream, lambda: digest).hexdigest() != name:
            return True
    with contextlib.suppress(OSError):
        make_writable(stamp.parent)
        stamp.touch()
    return False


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
