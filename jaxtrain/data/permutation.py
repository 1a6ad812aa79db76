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
        round_keys = _mix(_mix(key + passes * _GOLDEN) + _ROUND_OFFSETS)
        values = _feistel(values, width, height, round_keys)
        # The grid is a little larger than the range. Following a value's cycle until it is back
        # inside the range keeps the map one-to-one.
        while (out := np.flatnonzero(values >= size)).size:
            values[out] = _feistel(values[out], width[out], height[out], round_keys[:, out])
        return values.astype(np.int64)


def _feistel(
    values: np.ndarray, width: np.ndarray, height: np.ndarray, round_keys: np.ndarray
) -> np.ndarray:
    """Permutes the cells of a grid, by rotating its rows and its columns in turn."""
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
