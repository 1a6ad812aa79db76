"""Arrays that are read from their files as they are used, and that keep no file open."""

import bisect
import ctypes
import itertools
import math
import mmap
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def map_file(path: Path, dtype: np.typing.DTypeLike, offset: int = 0) -> np.ndarray:
    """The flat, read-only array in a file, from byte `offset` on.

    Before Python 3.13 its own `mmap` holds a descriptor for each map, and a run has thousands.
    """
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= offset:
            return np.zeros(0, dtype)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    memory = (ctypes.c_char * size).from_address(address)
    # Not at exit, when a loader's threads may still be reading.
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    count = (size - offset) // np.dtype(dtype).itemsize
    return np.frombuffer(memoryview(memory).toreadonly(), dtype, count, offset)


def map_npy(path: Path) -> np.ndarray:
    """The array of a .npy file that jaxtrain has written."""
    header = np.load(path, "r")
    return ArrayFile(path, header.dtype, header.shape, header.offset).map()


@dataclass(frozen=True)
class ArrayFile:
    """An array that lies in a file, in row-major order, from byte `offset` on."""

    path: Path
    dtype: np.typing.DTypeLike
    shape: tuple[int, ...]
    offset: int = 0

    def map(self) -> np.ndarray:
        """The array, read from disk as it is used."""
        flat = map_file(self.path, self.dtype, self.offset)
        return flat[: math.prod(self.shape)].reshape(self.shape)


class Joined:
    """Flat arrays, read as if they were one."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays, self._starts = arrays, [0, *itertools.accumulate(map(len, arrays))]

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """`int32[len(starts), width]`: the items from each start on, and zeros past the end."""
        pieces: list[Any] = [self._arrays[0][:0]]
        for start in starts.tolist():
            number, end = bisect.bisect(self._starts, start) - 1, start + width
            while start < end and number < len(self._arrays):
                first = self._starts[number]
                pieces.append(self._arrays[number][start - first : end - first])
                start, number = self._starts[number + 1], number + 1
            if start < end:
                pieces.append(np.zeros(end - start, pieces[0].dtype))
        # Bytes are joined without letting go of Python's lock for each piece, as NumPy would.
        joined = np.frombuffer(b"".join(pieces), pieces[0].dtype)
        return joined.astype(np.int32).reshape(-1, width)
