"""A tensor in a file or in memory, of which any rows and columns can be read alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from forest_jax.models.loading.weights import Rows

FLOAT_TYPES = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
INTEGER_TYPES = {"I32": np.int32, "I64": np.int64}
FP8 = "F8_E4M3"
_NUMPY_TYPES: dict[str, Any] = {**FLOAT_TYPES, **INTEGER_TYPES, FP8: jnp.float8_e4m3fn, "I8": np.int8, "U8": np.uint8}

View = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, or a view of one.

    Attributes:
        name: its name there.
        file: the file.
        start: its first byte.
        dtype: its type, as safetensors names it.
        shape: its shape.
        source: the tensor that it is a view of, if any, and that view.
    """

    name: str
    file: Path
    start: int
    dtype: str
    shape: tuple[int, ...]
    source: "tuple[Stored, View] | None" = None

    def read(self, rows: Rows, columns: slice = slice(None)) -> np.ndarray:
        """Its values. The file is mapped only while they are in use, so it never counts as a copy of the model."""
        whole = self.mapped()
        is_run = whole.ndim > 1 and isinstance(rows, range) and rows.step == 1  # then a slice copies nothing
        chosen = whole[rows[0] : rows[-1] + 1] if is_run else whole[rows]
        return chosen[..., columns]

    def whole(self, dtype: type = np.float32) -> np.ndarray:
        """A copy of all its values."""
        return np.array(self.read(range(self.shape[0])), dtype)

    def mapped(self) -> np.ndarray:
        """All its values, of which none is read yet."""
        if self.source is None:
            return np.memmap(self.file, _NUMPY_TYPES[self.dtype], "r", self.start, self.shape or 1).reshape(self.shape)
        tensor, view = self.source
        return view(tensor.mapped())

    def viewed(self, view: View) -> "Stored":
        """A part or another arrangement of it."""
        return replace(self, shape=view(np.broadcast_to(False, self.shape)).shape, source=(self, view))

    def of_expert(self, expert: int, rows: slice) -> "Stored":
        """Some rows of one matrix of a stack."""
        return self.viewed(lambda stack: stack[expert, rows])


class Held(Stored):
    """A tensor in memory, which reads like one in a file."""

    def __init__(self, name: str, values: np.ndarray, file: Path = Path()) -> None:
        types = {np.dtype(dtype): stored for stored, dtype in _NUMPY_TYPES.items()}
        super().__init__(name, file, 0, types[values.dtype], values.shape)
        self._values = values

    @classmethod
    def of_bytes(cls, name: str, file: Path, *, data: bytes, dtype: str, shape: list[int]) -> "Held":
        """A tensor as safetensors gives it from a file's content."""
        return cls(name, np.frombuffer(data, _NUMPY_TYPES[dtype]).reshape(shape), file)

    def mapped(self) -> np.ndarray:
        return self._values
