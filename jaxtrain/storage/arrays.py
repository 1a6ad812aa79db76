"""The one store of arrays: written a shard at a time into the cache, and read as if whole.

Tokens, pictures, latents, captions and indexes all lie here. An array is read from its files as it
is used, keeps no file open, and pickles as its paths, so that worker processes share the pages.
"""

import array
import bisect
import contextlib
import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import ml_dtypes  # noqa: F401 - it teaches NumPy bfloat16.
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxtrain.storage.cache import CacheEntry

# Linux allows a process 65,530 maps.
_MOST_MAPS = 4096

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@dataclass(frozen=True)
class ArrayFile:
    """An array that lies in a file, in row-major order, from byte `offset` on."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0

    def map(self) -> np.ndarray:
        """The read-only array. Before Python 3.13, its own `mmap` would hold the file open."""
        if not (count := math.prod(self.shape)):
            return np.zeros(self.shape, self.dtype)
        with self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self.path))
        memory = (ctypes.c_char * size).from_address(address)
        # Not at exit, when a loader's threads may still be reading.
        weakref.finalize(memory, _libc.munmap, address, size).atexit = False
        flat = np.frombuffer(memoryview(memory).toreadonly(), self.dtype, count, self.offset)
        return flat.reshape(self.shape)


@dataclass(frozen=True)
class Array:
    """The arrays of one or more `files`, joined along the first axis."""

    files: tuple[ArrayFile, ...]

    @classmethod
    def of(cls, entries: Sequence[CacheEntry], name: str) -> "Array":
        """What an `ArrayWriter` wrote under `name` into each of these entries."""
        files = []
        for entry in entries:
            path, dtype, shape, offset = entry.metadata["arrays"][name]
            kind = np.lib.format.descr_to_dtype(dtype)
            # The path of an array that stays in the user's file is absolute, and so wins the join.
            files.append(ArrayFile(entry.folder / path, kind, tuple(shape), offset))
        return cls(tuple(files))

    @cached_property
    def firsts(self) -> np.ndarray:
        """`[files + 1]`: the number of each file's first row, and then that of all rows."""
        return np.cumsum([0, *(file.shape[0] for file in self.files)])

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole."""
        return len(self), *self.files[0].shape[1:]

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """The rows at `numbers`, an array of any shape."""
        if len(self.files) == 1 or not numbers.size:
            return self._map(0)[numbers]
        flat = numbers.ravel()
        order = np.argsort(flat, kind="stable") if (flat[1:] < flat[:-1]).any() else slice(None)
        ascending = flat[order]
        ends = np.searchsorted(ascending, self.firsts)
        if ends[-1] - ends[0] != len(flat):
            raise IndexError(f"a number is outside an array of {len(self)} rows")
        rows = np.empty((len(flat), *self.shape[1:]), self.files[0].dtype)
        rows[order] = np.concatenate(
            [
                self._map(file)[ascending[ends[file] : ends[file + 1]] - self.firsts[file]]
                for file in np.flatnonzero(np.diff(ends)).tolist()
            ]
        )
        return rows.reshape(*numbers.shape, *rows.shape[1:])

    def between(self, start: int, stop: int) -> np.ndarray:
        """The rows from `start` to `stop`. Within one file they are not copied."""
        pieces = self._pieces(start, stop) or [self._map(0)[:0]]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def whole(self) -> np.ndarray:
        """All rows."""
        return self.between(0, len(self))

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """`[len(starts), width]` of a flat array, from each start on, with zeros past the end."""
        dtype, size, pieces = self.files[0].dtype, len(self), list[Any]()
        if len(self.files) == 1 and starts.size and starts.max() + width <= size:
            return sliding_window_view(self._map(0), width)[starts]
        for start in starts.tolist():
            pieces += self._pieces(start, start + width)
            if start + width > size:
                pieces.append(np.zeros(min(start + width - size, width), dtype))
        # Bytes are joined without letting go of Python's lock for each piece, as NumPy would.
        return np.frombuffer(b"".join(pieces), dtype).reshape(-1, width)

    def _pieces(self, start: int, stop: int) -> list[np.ndarray]:
        firsts, pieces = self._firsts_as_list, []
        file = bisect.bisect(firsts, start) - 1
        while start < stop and file < len(self.files):
            pieces.append(self._map(file)[start - firsts[file] : stop - firsts[file]])
            start, file = firsts[file + 1], file + 1
        return pieces

    def _map(self, file: int) -> np.ndarray:
        if (mapped := self._maps.get(file)) is None:
            if len(self._maps) >= _MOST_MAPS:
                self._maps.clear()
            mapped = self._maps[file] = self.files[file].map()
        return mapped

    @cached_property
    def _firsts_as_list(self) -> list[int]:
        return self.firsts.tolist()

    @cached_property
    def _maps(self) -> dict[int, np.ndarray]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {"files": self.files}


@dataclass(frozen=True)
class Ragged:
    """Items of different lengths, which lie end to end in `values`.

    Each file of `starts` has the first row of each item in that file of `values`, and then its end.
    """

    values: Array
    starts: Array

    @classmethod
    def of(cls, entries: Sequence[CacheEntry], name: str) -> "Ragged":
        """The items that an `ArrayWriter` appended under `name` in each of these entries."""
        return cls(Array.of(entries, name), Array.of(entries, f"{name}.starts"))

    def __len__(self) -> int:
        return len(self.starts) - len(self.starts.files)

    def __getitem__(self, number: int) -> np.ndarray:
        if not 0 <= number < len(self):
            raise IndexError(f"item {number} is outside an array of {len(self)} items")
        starts, lengths = self.spans(np.array([number]))
        return self.values.between(int(starts[0]), int(starts[0] + lengths[0]))

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These items' first rows in `values`, and their lengths."""
        file = np.searchsorted(self._first_items, numbers, "right") - 1
        starts, stops = self.starts.take((numbers + file)[:, None] + np.arange(2)).T
        return self.values.firsts[file] + starts, stops - starts

    def padded(self, numbers: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """These items as `[n, length, ...]`, padded with zeros, and `[n, length]` of real rows."""
        starts, lengths = self.spans(numbers)
        real = np.arange(length) < lengths[:, None]
        rows = np.zeros((*real.shape, *self.values.shape[1:]), self.values.files[0].dtype)
        rows[real] = self.values.take((starts[:, None] + np.arange(length))[real])
        return rows, real

    @cached_property
    def _first_items(self) -> np.ndarray:
        return self.starts.firsts - np.arange(len(self.starts.firsts))


class ArrayWriter:
    """Writes named arrays into a cache entry's folder. `writing_arrays` provides one."""

    def __init__(self, folder: Path, closing: contextlib.ExitStack) -> None:
        self.folder, self._closing = folder, closing
        self._files: dict[str, IO[bytes]] = {}
        self._starts: dict[str, array.array[int]] = {}
        self._arrays: dict[str, list[Any]] = {}

    def extend(self, name: str, rows: np.ndarray) -> None:
        """Adds rows to an `Array`. The first call, even with no rows, sets its type and shape."""
        if name not in self._files:
            self._files[name] = self._closing.enter_context((self.folder / name).open("wb"))
            self._arrays[name] = [name, _described(rows.dtype), [0, *rows.shape[1:]], 0]
        self._files[name].write(rows.tobytes())
        self._arrays[name][2][0] += len(rows)

    def append(self, name: str, item: np.ndarray | bytes) -> None:
        """Adds one item to a `Ragged`."""
        self.extend_ragged(name, np.frombuffer(item, "u1") if isinstance(item, bytes) else item)

    def extend_ragged(
        self, name: str, rows: np.ndarray, lengths: Sequence[int] | None = None
    ) -> None:
        """Adds items of these `lengths`, which lie end to end in `rows`. By default it is one."""
        self.extend(name, rows)
        starts = self._starts.setdefault(name, array.array("q", [0]))
        for length in [len(rows)] if lengths is None else lengths:
            starts.append(starts[-1] + length)

    def link(self, name: str, file: ArrayFile) -> None:
        """Makes an `Array` of a file that is in place already."""
        path = file.path.name if file.path.parent == self.folder else str(file.path.resolve())
        self._arrays[name] = [path, _described(file.dtype), file.shape, file.offset]

    def finish(self) -> dict[str, list[Any]]:
        """Completes the files, and says where each array is."""
        while self._starts:
            name, starts = self._starts.popitem()
            self.extend(f"{name}.starts", np.array(starts, "<i8"))
        self._closing.close()
        return self._arrays


def writing_arrays(
    build: Callable[[ArrayWriter], dict[str, Any]],
) -> Callable[[Path], dict[str, Any]]:
    """A builder for `cached`, from one that writes arrays and gives any other metadata."""

    def build_entry(folder: Path) -> dict[str, Any]:
        with contextlib.ExitStack() as closing:
            writer = ArrayWriter(folder, closing)
            return build(writer) | {"arrays": writer.finish()}

    return build_entry


def _described(dtype: np.dtype) -> Any:
    return dtype.name if dtype.name == "bfloat16" else np.lib.format.dtype_to_descr(dtype)
