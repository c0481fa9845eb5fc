"""Reads a folder's tokenizer as transformers does, by letting transformers read it once.

`tokenizer.json` alone does not give transformers' ids: each of its classes replaces parts of that file, and other files
add tokens. But its import takes seconds, and brings PyTorch's CUDA libraries into JAX's process. So it runs in a
process of its own, and the result is cached under a hash of all that it saw.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import tokenizers

from forest_jax.errors import InputError, first_line
from forest_jax.models.loading.hub import ModelFiles, read_json
from forest_jax.text_files import read_text
from pallas_kernels.files import cache_root, make_writable, replace_file

logger = logging.getLogger(__name__)

_VERSION = 1
_SCRIPT = Path(__file__).with_name("convert.py")
_WHOLE = "tokenizer.json"
_OTHER_VOCABULARIES = (
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
)
_BESIDE_A_VOCABULARY = ("merges.txt", "added_tokens.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates"
_USUAL_TEMPLATE_NAMES = ("tool_use", "rag")  # the hub is never asked for a listing
_PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR_SETTINGS = "processor_config.json"
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")  # that bear on a tokenizer


class TokenizerParts(NamedTuple):
    """A tokenizer that has been read.

    Attributes:
        backend: is shared by all folders with the same files, so it must not be changed.
        named_tokens: `bos_token` and its like, which a template may use.
        templates: the chat templates by name. The usual one is `default`.
    """

    backend: tokenizers.Tokenizer
    named_tokens: Mapping[str, str]
    templates: Mapping[str, str]


@dataclass(frozen=True)
class _Sources:
    """A folder's tokenizer files. Two with the same digest give the same tokenizer."""

    digest: str
    folder: Path = field(compare=False)
    name: str = field(compare=False)


def read_tokenizer(files: ModelFiles) -> TokenizerParts | None:
    """A model's tokenizer, if it has one. Files that few models have are downloaded only where they would matter."""
    folder = files.folder
    if not (folder / _WHOLE).exists():
        _download(files, *_OTHER_VOCABULARIES, *_BESIDE_A_VOCABULARY)
        if not any((folder / name).exists() for name in _OTHER_VOCABULARIES):
            return None
    if (folder / _TEMPLATE).exists():
        _download(files, *(f"{_NAMED_TEMPLATES}/{name}.jinja" for name in _USUAL_TEMPLATE_NAMES))

    # transformers knows some models by their hub id.
    name = files.snapshot.model if files.snapshot else "model"
    try:
        parts = _read(_Sources(_digest(name, _contents(folder)), folder, name))
    except InputError as error:
        if (folder / _WHOLE).exists():
            raise
        logger.warning("%s; the model takes only token ids", error)  # the other files' names have many formats
        return None
    if parts.templates:
        return parts
    if files.snapshot:
        files.snapshot.fetch_any([_PROCESSOR_TEMPLATE])  # offline, it warns if the model may have one
    _download(files, _PROCESSOR_SETTINGS)
    return parts._replace(templates=_processor_templates(folder))


def _download(files: ModelFiles, *names: str) -> None:
    """Offline, the cache is taken to hold all that the model has of these."""
    if files.snapshot and files.snapshot.is_online:
        files.snapshot.fetch_any(names)


def _processor_templates(folder: Path) -> dict[str, str]:
    """Multimodal checkpoints may keep their template with their processor, and not with their tokenizer."""
    path = folder / _PROCESSOR_SETTINGS
    if read_json(path, required=False).get("chat_template") is None:
        path = folder / _PROCESSOR_TEMPLATE
    if not path.exists():
        return {}
    template = read_json(path).get("chat_template")
    if not isinstance(template, str):
        raise InputError(f"{path}: chat_template must be a template's text")
    return {"default": template}


def _contents(folder: Path) -> dict[str, bytes]:
    """All that transformers is shown of a folder. The files that people edit become UTF-8, which it insists on."""
    config = read_json(folder / "config.json", required=False)
    config = {key: config[key] for key in _CONFIG_KEYS if key in config}
    contents = {"config.json": json.dumps(config).encode()}
    for name in _SETTINGS:
        if (folder / name).exists():
            contents[name] = json.dumps(read_json(folder / name)).encode()
    for path in [*folder.glob(_TEMPLATE), *sorted(folder.glob(f"{_NAMED_TEMPLATES}/*.jinja"))]:
        contents[path.relative_to(folder).as_posix()] = read_text(path).encode()
    vocabularies = [_WHOLE] if (folder / _WHOLE).exists() else _OTHER_VOCABULARIES
    for name in (*vocabularies, *_BESIDE_A_VOCABULARY):
        try:
            contents[name] = (folder / name).read_bytes()
        except FileNotFoundError:
            continue
        except OSError as error:
            raise InputError(f"cannot read {folder / name}: {error.strerror}") from error
    return contents


def _digest(name: str, contents: Mapping[str, bytes]) -> str:
    versions = [importlib.metadata.version("transformers"), tokenizers.__version__]
    hashes = {file: hashlib.sha256(content).hexdigest() for file, content in contents.items()}
    return hashlib.sha256(json.dumps([versions, name, hashes]).encode()).hexdigest()


@functools.lru_cache(maxsize=4)
def _read(sources: _Sources) -> TokenizerParts:
    entry = cache_root() / f"tokenizers-{_VERSION}" / f"{sources.digest}.jsonl"
    with contextlib.suppress(Exception):  # missing or damaged; `tokenizers` raises nothing narrower
        return _parse(entry.read_bytes())
    converted = _convert(sources)
    if make_writable(entry.parent):
        with contextlib.suppress(OSError):
            replace_file(entry, converted)
    return _parse(converted)


def _parse(converted: bytes) -> TokenizerParts:
    first, _, second = converted.partition(b"\n")
    settings = json.loads(first)
    backend = tokenizers.Tokenizer.from_buffer(second)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = settings["split_special_tokens"]
    return TokenizerParts(backend, settings["named_tokens"], settings["templates"])


def _convert(sources: _Sources) -> bytes:
    contents = _contents(sources.folder)
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in contents.items():
            copy = Path(scratch, sources.name, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        try:
            return _run_script(Path(scratch), sources.name)
        except InputError as error:
            for name in contents:
                if name.endswith(".json"):
                    read_json(sources.folder / name, required=False)  # names the file, if it is no JSON
            raise InputError(f"cannot read the tokenizer in {sources.folder}: {first_line(error):.300}") from None


def _run_script(scratch: Path, name: str) -> bytes:
    # It runs in another folder, and must find the packages that this process does.
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    ended = subprocess.run(
        [sys.executable, "-P", _SCRIPT, name],  # -P keeps the script's neighbours from shadowing other modules
        cwd=scratch,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": search_path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if ended.returncode:
        said = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(said or f"transformers ended with status {ended.returncode}")
    return ended.stdout
