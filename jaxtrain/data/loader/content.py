"""Checksums of a sample of a source's rows, by which a resume notices changed data."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxtrain.data.loader.columns import Columns
from jaxtrain.data.loader.seeding import seeded
from jaxtrain.data.mapped_rows import MappedRows
from jaxtrain.tensors import from_torch, is_torch

_ROWS, _ROWS_IN_MEMORY = 8, 64


def content_sums(source: Any) -> list[list[float]] | None:
    """For each sampled row, a weighted sum and its scale.

    None for a source that cannot be indexed, that gives other rows at every reading, or that has a
    fingerprint of its own.
    """
    if isinstance(source, MappedRows) or not hasattr(source, "__getitem__"):
        return None
    is_in_memory = isinstance(source, list | tuple | Columns)
    try:
        size = len(source)
        count = min(size, _ROWS_IN_MEMORY if is_in_memory else _ROWS)
        rows = np.linspace(0, size - 1, count).astype(int).tolist()
        sums = _sums(source, rows)
        return sums if is_in_memory or sums == _sums(source, rows) else None
    except Exception:  # A row that cannot be read is reported when a batch meets it.
        return None


def is_other(now: list[list[float]] | None, stored: list[list[float]] | None) -> bool:
    """Whether two results of `content_sums` differ by more than another machine's rounding."""
    if now is None or stored is None or len(now) != len(stored):
        return False
    return any(abs(a - b) > 1e-5 * scale for (a, scale), (b, _) in zip(now, stored, strict=True))


def _sums(source: Any, rows: list[int]) -> list[list[float]]:
    with seeded(0):
        values = [np.concatenate([[0], *_numbers(source[row])]) for row in rows]
    return [[float(x @ np.cos(np.arange(len(x)))), float(np.linalg.norm(x))] for x in values]


def _numbers(value: Any) -> Iterator[np.ndarray]:
    """Text is left out, unless it is all that a row has: a file's name moves with its folder."""
    if isinstance(value, Mapping | tuple | list):
        parts = [value[key] for key in sorted(value)] if isinstance(value, Mapping) else value
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) == len(parts):
            yield np.array([zlib.crc32(text.encode(errors="replace")) for text in texts], float)
        for part in parts:
            yield from _numbers(part)
    elif (
        array := np.asarray(from_torch(value) if is_torch(value) else value)
    ).dtype.kind in "biuf":
        yield np.nan_to_num(array.astype(float).ravel(), posinf=0, neginf=0)
