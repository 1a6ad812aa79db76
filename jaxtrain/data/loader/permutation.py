"""Shuffles that are computed one element at a time, with no index in memory.

Stored runs resume through these functions, so their results must never change. That is why they
use integer arithmetic alone, and no random generator of NumPy's or Grain's.
"""

import hashlib
import json
import math
from collections.abc import Sequence

import numpy as np

_ROUNDS = 8
_SMALL = 64
_LAST = np.uint64(2**64 - 1)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)
_ROUND_OFFSETS = np.arange(1, _ROUNDS + 1, dtype=np.uint64)[:, None] * _GOLDEN


def hash_key(*parts: int | str) -> int:
    """A 64-bit key. Neighbouring seeds give unrelated keys."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest())


class Shuffles:
    """Endless sequences over several ranges: each pass over a range is a new permutation of it."""

    def __init__(self, sizes: Sequence[int], keys: Sequence[int]) -> None:
        widths = [math.isqrt(size - 1) + 1 for size in sizes]
        heights = [-(-size // width) for size, width in zip(sizes, widths, strict=True)]
        self._table = np.array([sizes, keys, widths, heights], np.uint64)

    def at(self, ranges: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Element `places[i]` of the sequence of range `ranges[i]`. All three are int64 [n]."""
        size, key, width, height = self._table[:, ranges]
        passes, values = np.divmod(places.astype(np.uint64), size)
        key = _mix(key + passes * _GOLDEN)
        small = size <= _SMALL
        if small.any():
            values[small] = _by_sorting(values[small], size[small], key[small])
        # The grid is a little larger than the range. Following a value's cycle until it is back
        # inside the range keeps the map one-to-one.
        todo = np.flatnonzero(~small)
        while todo.size:
            values[todo] = _feistel(values[todo], width[todo], height[todo], key[todo])
            todo = todo[values[todo] >= size[todo]]
        return values.astype(np.int64)


def _by_sorting(values: np.ndarray, size: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Orders a whole range by hash. On a tiny grid, `_feistel` would favour some orders."""
    members = np.arange(size.max(), dtype=np.uint64)
    hashes = np.where(members < size[:, None], _mix(key[:, None] + members * _GOLDEN), _LAST)
    return np.argsort(hashes, kind="stable")[np.arange(len(values)), values]


def _feistel(
    values: np.ndarray, width: np.ndarray, height: np.ndarray, key: np.ndarray
) -> np.ndarray:
    """Permutes the cells of a grid, by rotating its rows and its columns in turn."""
    round_keys = _mix(key + _ROUND_OFFSETS)
    y, x = np.divmod(values, width)
    for row_key, column_key in zip(round_keys[::2], round_keys[1::2], strict=True):
        x = (x + _mix(y + row_key) % width) % width
        y = (y + _mix(x + column_key) % height) % height
    return y * width + x


def _mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finalizer, on uint64."""
    x = (x ^ (x >> _SHIFTS[0])) * _MULTIPLIERS[0]
    x = (x ^ (x >> _SHIFTS[1])) * _MULTIPLIERS[1]
    return x ^ (x >> _SHIFTS[2])
