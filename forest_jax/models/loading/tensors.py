"""Lists the tensors in a folder's weight files, under the names that the layers ask for."""

import json
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError, deserialize, safe_open

from forest_jax.errors import InputError, first_line
from forest_jax.models.loading.hub import COMPRESSED, PICKLE, TEXT_TENSORS, is_pickle, weight_files
from forest_jax.models.loading.quantized_tensors import QuantizedTensor, join_quantized
from forest_jax.models.loading.stored import FLOAT_TYPES
from forest_jax.models.loading.stored import Held as Held
from forest_jax.models.loading.stored import Stored as Stored
from forest_jax.models.loading.torch_file import read_torch_file
from forest_jax.models.quantization.schemes import Schemes

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj(_bias)?")


def list_tensors(
    folder: Path,
    schemes: Schemes | None,
    tensors: re.Pattern[str] = TEXT_TENSORS,
    rename: Callable[[str], str] = str,
    *,
    interleaved_experts: bool = False,
) -> dict[str, Stored]:
    """The tensors whose names match, from the headers alone. Stacked experts are listed as if stored apart."""
    found: dict[str, Stored] = {}
    for file in _files(folder, tensors):
        for tensor in _read_header(file):
            if not tensors.match(tensor.name):
                continue
            name = rename(tensor.name)
            if name in found and found[name].name != tensor.name:
                raise InputError(f"{folder} has both tensor {tensor.name} and tensor {found[name].name}")
            found[name] = tensor
    listed: dict[str, Stored] = {}
    for name, tensor in join_quantized(found, schemes).items():
        for view_name, view in _unstack(name, tensor, interleaved_experts):
            if view_name in listed:
                raise InputError(f"{folder} has both tensor {name} and tensor {listed[view_name].name}")
            listed[view_name] = view
    return listed


def _files(folder: Path, tensors: re.Pattern[str]) -> list[Path]:
    names = weight_files(folder, tensors)
    if names == ["model.safetensors"] and not (folder / names[0]).exists():
        raise InputError(f"{folder} has no model.safetensors or model.safetensors.index.json, and no {PICKLE}")
    return [folder / name for name in names]


def _read_header(file: Path) -> Iterator[Stored]:
    if is_pickle(file.name):
        yield from (Stored(name, file, *entry) for name, entry in read_torch_file(file).items())
        return
    if file.name == COMPRESSED:
        yield from _decompressed(file)
        return
    # The library validates the file, but it neither tells where a tensor lies nor reads FP8 into NumPy.
    try:
        with safe_open(file, framework="numpy"), file.open("rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(size))
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from error
    header.pop("__metadata__", None)
    for name, entry in header.items():
        yield Stored(name, file, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))


def _decompressed(file: Path) -> list[Stored]:
    try:
        return [Held.of_bytes(name, file, **entry) for name, entry in deserialize(lzma.decompress(file.read_bytes()))]
    except (OSError, lzma.LZMAError, SafetensorError, KeyError) as error:  # the last for an unknown dtype
        raise InputError(f"cannot read {file}: {first_line(error)}") from error


def _unstack(name: str, tensor: Stored, interleaved: bool) -> Iterator[tuple[str, Stored]]:
    stacked = _STACKED.fullmatch(name)
    is_bias = name.endswith("_bias")
    if not stacked or len(tensor.shape) != (2 if is_bias else 3) or tensor.dtype not in FLOAT_TYPES:
        yield name, tensor
        return
    if interleaved and not is_bias and not isinstance(tensor, QuantizedTensor):
        tensor = tensor.viewed(lambda stack: stack.swapaxes(1, 2))
    kinds = stacked[2].split("_")
    size, odd = divmod(tensor.shape[1], len(kinds))
    if odd:
        raise InputError(f"{tensor.file.parent}: tensor {name} has shape {tensor.shape}, which has no two halves")
    for half, kind in enumerate(kinds):
        rows = slice(half, None, len(kinds)) if interleaved else slice(half * size, (half + 1) * size)
        for expert in range(tensor.shape[0]):
            yield f"{stacked[1]}.{expert}.{kind}_proj.{'bias' if is_bias else 'weight'}", tensor.of_expert(expert, rows)
