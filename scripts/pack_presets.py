"""Copies the presets for a wheel, with the drafters that no default needs in FP8.

`hatch_build.py` runs this as `pack_presets.py CONFIGS DESTINATION` while a wheel is built, where JAX is not installed.
"""

import json
import lzma
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save

# smollm2-135m-dflash2 must stay as it is: it is the default, and users' linked heads hold its fingerprint.
SHRUNK = ("smollm2-135m-domino", "smollm2-135m-dspark", "smollm2-135m-specblock", "smollm2-135m-treeflash")
BLOCK = 128  # rows and columns that share a scale
FP8 = ml_dtypes.float8_e4m3fn


def pack_presets(configs: Path, destination: Path) -> None:
    """Copy `configs` to a folder that does not exist yet, and shrink the drafters there."""
    shutil.copytree(configs, destination, copy_function=shutil.copyfile)  # a read-only source gives writable copies
    for name in SHRUNK:
        _shrink(destination / "drafters" / name)


def _shrink(folder: Path) -> None:
    """Rewrite a checkpoint in the format of the hub's FP8 models. Vectors and small matrices stay as they are."""
    weights = folder / "model.safetensors"
    compressed = folder / "model.safetensors.xz"
    if compressed.exists():
        weights.write_bytes(lzma.decompress(compressed.read_bytes()))
        compressed.unlink()
    tensors = {}
    for name, values in load_file(weights).items():
        if values.ndim == 2 and values.size >= BLOCK * BLOCK:
            tensors[name], tensors[f"{name}_scale_inv"] = _quantise(values.astype(np.float32))
        else:
            tensors[name] = values
    weights.write_bytes(save(tensors, metadata={"format": "pt"}))

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _quantise(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix in FP8, and for each block the scale that restores it."""
    rows, columns = matrix.shape
    largest = np.maximum.reduceat(np.abs(matrix), np.arange(0, rows, BLOCK), axis=0)
    largest = np.maximum.reduceat(largest, np.arange(0, columns, BLOCK), axis=1)
    scales = np.where(largest > 0, largest / float(ml_dtypes.finfo(FP8).max), 1)
    spread = scales.repeat(BLOCK, axis=0).repeat(BLOCK, axis=1)[:rows, :columns]
    return (matrix / spread).astype(FP8), scales


if __name__ == "__main__":
    pack_presets(Path(sys.argv[1]), Path(sys.argv[2]))
