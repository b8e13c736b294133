"""Arrays that stay in their files, and give copies of the rows that are asked for."""

import mmap
import os
import weakref
from contextlib import nullcontext
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np


class Header(NamedTuple):
    """How an array is laid out in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool = False

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Any, offset: int = 0) -> np.ndarray:
        """Return the array in a buffer, without a copy."""
        flat = np.frombuffer(buffer, self.dtype, prod(self.shape), offset)
        return flat.reshape(self.shape, order="F" if self.fortran_order else "C")


class Mapped:
    """An array in a file, which is memory-mapped for each read, so that its pages do not pile up in the process.

    Args:
        held: the open file, if it is never rewritten but may be deleted. Any other is opened for each read, since
            there may be more of them than a process can hold open, and must not change meanwhile.
    """

    def __init__(self, path: Path, header: Header, offset: int = 0, held: IO[bytes] | None = None) -> None:
        self.shape, self.dtype, self.ndim = header.shape, header.dtype, len(header.shape)
        self._path, self._header, self._offset, self._held = path, header, offset, held
        self._stamp = None if held else _stamp(path.stat())
        if held:
            weakref.finalize(self, held.close)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        with nullcontext(self._held) if self._held else self._path.open("rb") as file:
            if self._stamp and self._stamp != _stamp(os.fstat(file.fileno())):
                raise OSError(f"{self._path} has changed since it was loaded. Load it again.")
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.require(self._header.view(pages, self._offset)[index], requirements=["C", "O", "W"])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}  # a DataLoader's spawned worker opens the path


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class Joined:
    """Named arrays, mapped or not, read as one without being copied. Each example takes the first array's shape."""

    def __init__(self, pieces: dict[str, Any]) -> None:
        self.pieces, self._arrays = pieces, list(pieces.values())
        self._starts = np.cumsum([0, *map(len, self._arrays)])
        self.shape = (int(self._starts[-1]), *self._arrays[0].shape[1:])
        self.dtype = np.result_type(*(np.asarray(array[:0]).dtype for array in self._arrays))
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        owners = self._starts.searchsorted(rows, "right") - 1
        for owner in np.unique(owners):
            values = self._arrays[owner][rows[owners == owner] - self._starts[owner]]
            result[owners == owner] = np.asarray(values).reshape(-1, *self.shape[1:])
        return result


Array = np.ndarray | Mapped | Joined
